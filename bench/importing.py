"""Hugging Face's own modules, imported, beside torch.compile and AOTInductor on the same modules.

The sizes are those of troupe's hand-written models in `gpt` and `resnet`. It fails if the results
of the two sides differ. With --small it takes tiny models on the CPU, and only checks that.
"""

import copy
import functools
import gc
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
import troupe
from reporting import report
from torch import nn
from torch_peer import as_graph, wall_seconds

IS_SMALL = "--small" in sys.argv
DEVICE = "cpu" if IS_SMALL else "cuda"
# At ten times that, BERT overshoots, and other masks for dropout give quite other losses.
RATE = 1e-5
SMALL = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1, "vocab_size": 1000}
SMALL |= {"num_attention_heads": 8}


@dataclass
class Workload:
    module: nn.Module
    inputs: tuple[torch.Tensor, ...]
    labels: torch.Tensor
    is_convolutional: bool = False
    # Two sides draw other masks for dropout.
    tolerance: float = 0.01


def configured(kind: str, **sizes: object) -> object:
    return transformers.AutoConfig.for_model(kind, **(sizes | SMALL if IS_SMALL else sizes))


def tokens(rows: int, length: int) -> torch.Tensor:
    return torch.randint(1000, (4, 16) if IS_SMALL else (rows, length))


def padded(rows: int, length: int) -> tuple[torch.Tensor, ...]:
    """Tokens, and a mask that leaves all to half of each row."""
    ids = tokens(rows, length)
    lengths = torch.linspace(1, 0.5, len(ids))[:, None] * ids.size(1)
    return ids, (torch.arange(ids.size(1)) < lengths).long()


def llama1b() -> Workload:
    sizes = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16}
    sizes |= {"num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128_256}
    config = configured("llama", **sizes, tie_word_embeddings=True, use_cache=False)
    return Workload(transformers.LlamaForCausalLM(config), (tokens(4, 2048),), tokens(4, 2048))


def bert() -> Workload:
    config, inputs = configured("bert", attention_probs_dropout_prob=0.0), padded(64, 384)
    module = transformers.BertForSequenceClassification(config)
    return Workload(module, inputs, inputs[0][:, 0] % 2, tolerance=0.1)


def resnet50() -> Workload:
    sizes = {"depths": [1, 1], "hidden_sizes": [16, 32]} if IS_SMALL else {}
    config = transformers.ResNetConfig(num_labels=1000, **sizes)
    images = torch.randn((4, 3, 32, 32) if IS_SMALL else (128, 3, 224, 224))
    module = transformers.ResNetForImageClassification(config)
    return Workload(module, (images,), torch.randint(1000, (len(images),)), is_convolutional=True)


def exported(module: nn.Module, inputs: tuple[torch.Tensor, ...], path: Path) -> Path:
    torch.export.save(torch.export.export(module, inputs), path)
    return path


def samples(work: Callable[[], object], wait: Callable[[], object], calls: int) -> list[float]:
    def one() -> float:
        start = time.perf_counter()
        for _ in range(calls):
            work()
        wait()
        return (time.perf_counter() - start) / calls * 1e6

    # troupe compiles fused kernels in the background.
    warm = time.perf_counter() + 2
    while time.perf_counter() < warm:
        one()
    return [one() for _ in range(5)]


def resident_bytes() -> int:
    """Without mapped files."""
    _, resident, shared = map(int, Path("/proc/self/statm").read_text().split()[:3])
    return (resident - shared) * os.sysconf("SC_PAGE_SIZE")


def train_imported(name: str, workload: Workload, path: Path) -> list[float]:
    """Returns the losses of the first steps."""
    with troupe.Runtime(workers=1) as runtime:
        worker, start, earlier_bytes = runtime.worker(0), time.perf_counter(), resident_bytes()
        model = troupe.import_model(path)
        parameters, buffers = model.parameters(), model.buffers()
        grown = resident_bytes() - earlier_bytes
        trainer = troupe.DataParallel(
            worker,
            parameters,
            lambda w, shard: troupe.cross_entropy(model(w, shard[:-1])[0], shard[-1]).loss,
            buffers=buffers,
            compute=troupe.f32 if IS_SMALL else troupe.bf16,
            optimizer=troupe.Sgd() if workload.is_convolutional else troupe.AdamW(),
            clip_norm=None if workload.is_convolutional else 1,
        )
        batch = [[worker.upload(each.numpy()) for each in (*workload.inputs, workload.labels)]]
        losses, seconds = [], []
        for _ in range(3):
            trainer.step(batch, RATE)
            losses.append(trainer.take_loss().get())
            seconds.append(time.perf_counter() - start)
        if not IS_SMALL:
            step = functools.partial(trainer.step, batch, RATE)
            report(name, "troupe imported", "us a step", samples(step, worker.synchronize, 5))
            report(f"{name} first step", "troupe imported", "s", seconds[:1])
            report(f"{name} host memory", "troupe imported", "MiB", [grown / 2**20])
            report(f"{name} host memory", "the file", "MiB", [path.stat().st_size / 2**20])
        return losses


def train_compiled(workload: Workload, autocast: bool, wanted: list[float]) -> list[list[float]]:
    """Returns samples of a step's time, and of the first step's. Without autocast, all is bf16."""
    order = torch.channels_last if workload.is_convolutional else torch.preserve_format
    module = copy.deepcopy(workload.module).to(DEVICE, memory_format=order)
    inputs = tuple(each.to(DEVICE, memory_format=order) for each in workload.inputs)
    labels, last_loss = workload.labels.to(DEVICE), torch.zeros([], device=DEVICE)
    start, weights = time.perf_counter(), dict(module.named_parameters())
    optimiser = (
        torch.optim.SGD(weights.values(), RATE, momentum=0.9, fused=True)
        if workload.is_convolutional
        else torch.optim.AdamW(weights.values(), RATE, fused=True, capturable=not IS_SMALL)
    )

    def loss() -> torch.Tensor:
        halves = {} if autocast else {name: each.bfloat16() for name, each in weights.items()}
        with torch.autocast(DEVICE, torch.bfloat16, enabled=autocast and not IS_SMALL):
            logits = torch.func.functional_call(module, halves, inputs).logits
        return nn.functional.cross_entropy(logits.flatten(0, -2).float(), labels.flatten())

    forward = loss if IS_SMALL else torch.compile(loss, dynamic=False)

    def step() -> None:
        value = forward()
        value.backward()
        if not workload.is_convolutional:
            nn.utils.clip_grad_norm_(weights.values(), 1)
        optimiser.step()
        optimiser.zero_grad()
        last_loss.copy_(value.detach())

    work = step if IS_SMALL else as_graph(step)
    first_step = time.perf_counter() - start
    for number, ours in enumerate(wanted):
        if IS_SMALL or number > 0:
            work()
        if not abs(ours / float(last_loss) - 1) < workload.tolerance:
            raise RuntimeError(f"wrong result: loss {number} is {ours}, and {last_loss} in PyTorch")
    return [] if IS_SMALL else [[wall_seconds(work, 5) * 1e6 for _ in range(5)], [first_step]]


def train(make: Callable[[], Workload], folder: Path) -> None:
    name, workload = make.__name__, make()
    path = exported(workload.module.train(), workload.inputs, folder / "trained.pt2")
    losses, both = train_imported(name, workload, path), []
    for autocast in (True,) if workload.is_convolutional else (True, False):
        both.append(train_compiled(workload, autocast, losses))
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    for at, (suffix, unit) in enumerate(
        [] if IS_SMALL else [("", "us a step"), (" first step", "s")]
    ):
        best = min((each[at] for each in both), key=statistics.median)
        report(name + suffix, "torch compiled module", unit, best)


class Hidden(nn.Module):  # type: ignore[misc]
    """MiniLM's last hidden states."""

    def __init__(self) -> None:
        super().__init__()
        sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
        self.bert = transformers.BertModel(configured("bert", **sizes), add_pooling_layer=False)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        return self.bert(ids, mask).last_hidden_state


@torch.no_grad()  # type: ignore[untyped-decorator]
def serve(rows: int, folder: Path) -> None:
    name, inputs = f"minilm serving {rows}", padded(rows, 128)
    module = Hidden().eval().to(torch.float32 if IS_SMALL else torch.float16)
    model = troupe.import_model(exported(module, inputs, folder / f"served{rows}.pt2"))
    with troupe.Runtime(workers=1) as runtime:
        worker, outputs = runtime.worker(0), []
        weights, given = model.weights(worker), [worker.upload(each.numpy()) for each in inputs]
        program = troupe.record(lambda: outputs.extend(model(weights, given)))
        program.run()
        ours = torch.from_numpy(outputs[0].numpy())
        if not IS_SMALL:
            report(name, "troupe imported", "us", samples(program.run, worker.synchronize, 100))
    module, inputs = module.to(DEVICE), tuple(each.to(DEVICE) for each in inputs)
    torch.testing.assert_close(ours, module(*inputs).cpu(), rtol=0, atol=1e-4 if IS_SMALL else 0.05)
    if IS_SMALL:
        return
    package = torch._inductor.aoti_compile_and_package(torch.export.export(module, inputs))
    ahead = torch._inductor.aoti_load_package(package, run_single_threaded=True)
    peers = (ahead, torch.compile(module, dynamic=False))
    graphs = [as_graph(functools.partial(each, *inputs)) for each in peers]
    both = [samples(graph, torch.cuda.synchronize, 100) for graph in graphs]
    report(name, "torch compiled module", "us", min(both, key=statistics.median))


def main() -> None:
    if not IS_SMALL and not torch.cuda.is_available():
        return
    torch.manual_seed(0)
    torch.backends.cudnn.benchmark = True
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(TORCHINDUCTOR_CACHE_DIR=folder, TRITON_CACHE_DIR=folder, TROUPE_CACHE="")
        for make in (llama1b, bert, resnet50):
            train(make, Path(folder))
        for rows in (1, 64):
            serve(rows, Path(folder))


if __name__ == "__main__":
    main()
