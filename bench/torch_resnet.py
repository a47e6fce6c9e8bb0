"""PyTorch's side of resnet.cpp. It reads that program's output, checks it, and times the same work.

With --small, it takes what `resnet --small` prints, and only checks that, on the CPU.
"""

import copy
import functools
import os
import sys
import tempfile
import time

import torch
from reporting import report
from torch import nn
from torch_inputs import Case, read_cases, scrambled
from torch_peer import as_graph, device_seconds, wall_seconds

IS_SMALL = "--small" in sys.argv
DEVICE, TYPE = ("cpu", torch.float32) if IS_SMALL else ("cuda", torch.bfloat16)
LAST = torch.channels_last


def values(*shape: int) -> torch.Tensor:
    return (scrambled(0, torch.Size(shape).numel(), DEVICE).float() * 2.0**-62).view(shape)


def drawn(layer: nn.Conv2d | nn.Linear) -> nn.Module:
    layer.weight.data = values(*layer.weight.shape) * (0.75 / layer.weight[0].numel()) ** 0.5
    if layer.bias is not None:
        nn.init.zeros_(layer.bias)
    return layer


def unit(inputs: int, outputs: int, kernel: int, stride: int = 1, gain: float = 1) -> nn.Sequential:
    norm = nn.BatchNorm2d(outputs)
    nn.init.constant_(norm.weight, gain)
    convolution = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(drawn(convolution), norm)


class Block(nn.Module):  # type: ignore[misc]
    def __init__(self, inputs: int, width: int, stride: int) -> None:
        super().__init__()
        first, middle = unit(inputs, width, 1), unit(width, width, 3, stride)
        self.path = nn.Sequential(
            first, nn.ReLU(), middle, nn.ReLU(), unit(width, 4 * width, 1, gain=0.25)
        )
        self.skip = nn.Identity() if inputs == 4 * width else unit(inputs, 4 * width, 1, stride)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return (self.path(x) + self.skip(x)).relu()


def resnet50() -> nn.Module:
    layers, inputs = [unit(3, 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)], 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Block(inputs, width, 2 if block == 0 and width > 64 else 1))
            inputs = 4 * width
    layers += [nn.AdaptiveAvgPool2d(1), nn.Flatten(), drawn(nn.Linear(2048, 1000))]
    return nn.Sequential(*layers).to(DEVICE, memory_format=LAST)


def require_near(what: str, ours: float, theirs: float) -> None:
    if not abs(ours / theirs - 1) < (1e-3 if IS_SMALL else 0.02):
        raise RuntimeError(f"wrong result: {what} is {ours} in troupe, and {theirs} in PyTorch")


def images(case: Case, batch: int) -> torch.Tensor:
    return values(batch, 3, case["side"], case["side"]).to(TYPE, memory_format=LAST)


def train(case: Case) -> None:
    x, labels = images(case, case["batch"]), torch.arange(case["batch"], device=DEVICE) * 7 % 1000
    start = time.perf_counter()
    model, last_loss = resnet50(), torch.zeros([], device=DEVICE)
    optimiser = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9, fused=True)

    def loss() -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=not IS_SMALL):
            return nn.functional.cross_entropy(model(x), labels)

    forward = loss if IS_SMALL else torch.compile(loss, dynamic=False, fullgraph=True)

    def step() -> None:
        value = forward()
        value.backward()
        optimiser.step()
        optimiser.zero_grad()
        last_loss.copy_(value.detach())

    work = step if IS_SMALL else as_graph(step)
    first_step = time.perf_counter() - start
    for number, wanted in enumerate(case["losses"]):
        if IS_SMALL or number > 0:
            work()
        require_near(f"the loss of step {number}", wanted, float(last_loss))
    if not IS_SMALL:
        put = functools.partial(report, peer="torch compiled graph")
        put("resnet50 first step", unit="s", samples=[first_step])
        put("resnet50", unit="us a step", samples=[wall_seconds(work, 10) * 1e6 for _ in range(5)])
        put("resnet50 memory", unit="GiB", samples=[torch.cuda.max_memory_allocated() / 2**30])


def serve(case: Case) -> None:
    model = resnet50().eval()
    for each in list(model.modules()):
        if isinstance(each, nn.Sequential) and isinstance(each[0], nn.Conv2d):
            each[0], each[1] = nn.utils.fuse_conv_bn_eval(each[0], each[1]), nn.Identity()
    for batch, size in case["served"]:
        own, x = copy.deepcopy(model).to(TYPE, memory_format=LAST), images(case, batch)
        forward = own if IS_SMALL else torch.compile(own, dynamic=False, fullgraph=True)
        with torch.no_grad():
            require_near("a logit's size", size, float(forward(x).double().abs().mean()))
            if not IS_SMALL:
                graph = as_graph(functools.partial(forward, x))
                samples = [device_seconds(graph, 20) * 1e6 for _ in range(7)]
                report(f"resnet50 serving {batch}", "torch compiled graph", "us", samples)


def main() -> None:
    if not IS_SMALL and not torch.cuda.is_available():
        return
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as caches:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=caches, TRITON_CACHE_DIR=caches)
        (case,) = read_cases()
        train(case)
        serve(case)


if __name__ == "__main__":
    main()
