"""PyTorch's side of the benchmarks, with the same work as the C++ programs of the same names.

It takes those names as arguments, and prints a line of JSON for each measurement.
Without a GPU it prints nothing.
"""

import copy
import sys
import time
from collections.abc import Callable

import torch
from reporting import report

Work = Callable[[], object]
ROUNDS = 7


def require_close(got: torch.Tensor, wanted: torch.Tensor, share: float) -> None:
    error = float((got.double() - wanted).norm() / wanted.norm())
    if not error < share:
        raise RuntimeError(f"wrong result: PyTorch is off by {error}")


def wall_seconds(work: Work, calls: int) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    torch.cuda.synchronize()
    return (time.perf_counter() - start) / calls


def device_seconds(work: Work, calls: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    work()
    start.record()
    for _ in range(calls):
        work()
    end.record()
    end.synchronize()
    return float(start.elapsed_time(end)) / 1e3 / calls


def as_graph(work: Work) -> Work:
    """Calls `work` once to warm it up, and then captures it."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        work()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=stream):
        work()
    replay: Work = graph.replay
    return replay


def chain(x: torch.Tensor, y: torch.Tensor) -> None:
    for _ in range(4000):
        x.add_(y).mul_(0.9995).sub_(0.25).abs_()
        torch.maximum(x, y, out=x)


def mixed(x: torch.Tensor, y: torch.Tensor) -> None:
    for cycle in range(6668):
        torch.softmax((x.add_(y) if cycle % 2 else x.mul_(2)) @ y, 1, out=x)


def small_ops_of(
    run: Callable[[torch.Tensor, torch.Tensor], None], shape: list[int], ops: int
) -> None:
    x, y = torch.rand(shape).cuda(), torch.rand(shape).cuda()
    wanted = x.double()
    run(wanted, y.double())
    run(x, y)
    require_close(x, wanted, 1e-3)
    peers = {"torch": lambda: run(x, y), "torch graph": as_graph(lambda: run(x, y))}
    for peer, work in peers.items():
        times = [wall_seconds(work, 1) * 1e6 / ops for _ in range(3)]
        report(run.__name__, peer, "us an op", times)


def small_ops() -> None:
    with torch.inference_mode():
        small_ops_of(chain, [1024], 20_000)
        small_ops_of(mixed, [64, 64], 20_004)


def training_step(
    model: torch.nn.Module, x: torch.Tensor, labels: torch.Tensor, compiled: bool
) -> Work:
    optimiser = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, fused=True)

    def loss() -> torch.Tensor:
        return torch.nn.functional.cross_entropy(model(x), labels)

    forward = torch.compile(loss, dynamic=False) if compiled else loss

    def step() -> None:
        optimiser.zero_grad()
        forward().backward()
        optimiser.step()

    return step


def train_network(name: str, widths: list[int], sigmoid: bool, only_eager: bool = False) -> None:
    start = torch.nn.Sequential()
    for inputs, outputs in zip(widths, widths[1:], strict=False):
        if len(start) > 0:
            start.append(torch.nn.Sigmoid() if sigmoid else torch.nn.ReLU())
        start.append(torch.nn.Linear(inputs, outputs, device="cuda"))
        torch.nn.init.normal_(start[-1].weight, 0, ((16 if sigmoid else 2) / inputs) ** 0.5)
    x = torch.randn(256, widths[0]).cuda()
    labels = torch.randint(widths[-1], [256]).cuda()

    def movement(model: torch.nn.Module) -> torch.Tensor:
        flat = torch.nn.utils.parameters_to_vector
        return (flat(model.parameters()) - flat(start.parameters())).detach()

    exact = copy.deepcopy(start).double()
    wall_seconds(training_step(exact, x.double(), labels, compiled=False), 3)
    for peer in ["torch"] if only_eager else ["torch", "torch graph", "torch compiled graph"]:
        model = copy.deepcopy(start)
        step = training_step(model, x, labels, compiled="compiled" in peer)
        work = as_graph(step) if "graph" in peer else step
        wall_seconds(work, 2 if "graph" in peer else 3)
        require_close(movement(model), movement(exact), 0.05)
        calls = 300 if "graph" in peer else 50
        times = [wall_seconds(work, calls) * 1e6 for _ in range(ROUNDS)]
        report(name, peer, "us a step", times)


def train() -> None:
    torch.backends.cuda.matmul.allow_tf32 = True
    train_network("train small", [784, 512, 512, 10], sigmoid=False)
    train_network("train speech", [440, *[2048] * 6, 3000], sigmoid=True)
    torch.backends.cuda.matmul.allow_tf32 = False


def python() -> None:
    x, y = torch.zeros(1024).cuda(), torch.ones(1024).cuda()
    times = []
    with torch.inference_mode():
        for _ in range(200):
            start = time.perf_counter()
            for _ in range(200):
                x + y
            times.append(1e6 * (time.perf_counter() - start) / 200)
            torch.cuda.synchronize()
    report("python send", "torch", "us an op", times)
    torch.backends.cuda.matmul.allow_tf32 = True
    train_network("python train small", [784, 512, 512, 10], sigmoid=False, only_eager=True)


def kernel(op: str, x: torch.Tensor) -> tuple[Work, torch.Tensor]:
    """Returns the op and its output, which is allocated beforehand as troupe's is."""
    if op == "transpose":
        y = x.t().contiguous()
        return lambda: y.copy_(x.t()), y
    function, *axis = {
        "sigmoid": [torch.sigmoid],
        "softmax": [torch.softmax, 1],
        "row_sum": [torch.sum, 1],
        "column_sum": [torch.sum, 0],
        "row_argmax": [torch.argmax, 1],
    }[op]
    y = function(x, *axis)
    return lambda: function(x, *axis, out=y), y


def kernels() -> None:
    ops = ("sigmoid", "softmax", "row_sum", "column_sum", "row_argmax", "transpose")
    shapes = ((65_536, 4096), (262_144, 1000), (16_777_216, 10), (64, 4_194_304))
    for name, dtype in (("f32", torch.float32), ("bf16", torch.bfloat16)):
        for rows, columns in shapes:
            x = torch.randn(rows, columns, dtype=dtype, device="cuda")
            for op in ops:
                work, y = kernel(op, x)
                size = (x.nbytes + y.nbytes) / 1e9
                rates = [size / device_seconds(work, 10) for _ in range(ROUNDS)]
                report(f"kernel {op} {name} {rows}x{columns}", "torch", "GB/s", rates)


def main() -> None:
    if not torch.cuda.is_available():
        return
    parts = {part.__name__: part for part in (small_ops, train, python, kernels)}
    for name in sys.argv[1:]:
        if name in parts:
            parts[name]()


if __name__ == "__main__":
    main()
