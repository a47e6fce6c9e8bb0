"""troupe from Python: sending a small op, the `small` training step, and recorded `gpt2`.

The last has the model, the weights and the data of gpt.cpp.
"""

import time
from collections.abc import Callable

import numpy as np
import troupe
from reporting import report
from troupe import Tensor, Weights

LAYERS, HEADS, WIDTH, VOCABULARY, POSITIONS = 12, 12, 768, 50_304, 1024


def microseconds(work: Callable[[], object], calls: int, wait: Callable[[], object]) -> float:
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return 1e6 * (time.perf_counter() - start) / calls


def require(holds: bool, what: str) -> None:
    if not holds:
        raise RuntimeError(f"wrong result: {what}")


def measure_sending(worker: troupe.Worker) -> None:
    x, y = worker.zeros(1024), worker.full(1024, 1)
    times = []
    for _ in range(200):
        start = time.perf_counter()
        for _ in range(200):
            x + y
        times.append(1e6 * (time.perf_counter() - start) / 200)
        worker.synchronize()
    require(bool(((x + y).numpy() == 1).all()), "a sum")
    report("python send", "troupe", "us an op", times)


def measure_training(worker: troupe.Worker) -> None:
    parameters = []
    for inputs, outputs in ((784, 512), (512, 512), (512, 10)):
        weight = worker.random((outputs, inputs), troupe.Normal(0, (2 / inputs) ** 0.5))
        parameters += [weight, worker.zeros(outputs)]
    velocities = [worker.zeros(parameter.shape) for parameter in parameters]
    x = worker.random((256, 784), troupe.Normal())
    labels = worker.upload(np.random.default_rng(0).integers(10, size=256))
    relu = troupe.Activation.relu

    def loss(w: list[Tensor]) -> Tensor:
        hidden = troupe.linear(troupe.linear(x, w[0], w[1], relu), w[2], w[3], relu)
        return troupe.mean(troupe.cross_entropy(troupe.linear(hidden, w[4], w[5]), labels).loss)

    def step() -> None:
        gradients = troupe.value_and_grad(loss, parameters).gradients
        for parameter, velocity, gradient in zip(parameters, velocities, gradients, strict=True):
            troupe.sgd_(parameter, velocity, gradient, 0.01, 0.9)

    before = loss(parameters).item()
    times = [microseconds(step, 1000, worker.synchronize) for _ in range(8)]
    require(loss(parameters).item() < 0.01 * before, "the small network has not learnt")
    report("python train small", "troupe", "us a step", times[1:])


def gpt_losses(weights: Weights, shard: list[Tensor]) -> Tensor:
    def dense(x: Tensor, name: str, then: troupe.Activation = troupe.Activation.none) -> Tensor:
        return troupe.linear(x, weights[name + ".weight"].T, weights[name + ".bias"], then)

    def norm(x: Tensor, name: str) -> Tensor:
        return troupe.layer_norm(x, weights[name + ".weight"], weights[name + ".bias"])

    x = troupe.gather_rows(weights["wte"], shard[0][:, :-1]) + weights["wpe"]
    for at in (f"h.{layer}." for layer in range(LAYERS)):
        heads = troupe.reshape(
            dense(norm(x, at + "ln_1"), at + "qkv"), (*x.shape[:2], 3 * HEADS, -1)
        )
        q, k, v = troupe.split(heads, 3, axis=2)
        x = x + dense(troupe.reshape(troupe.attention(q, k, v, causal=True), x.shape), at + "out")
        x = x + dense(dense(norm(x, at + "ln_2"), at + "up", troupe.Activation.gelu), at + "down")
    return troupe.cross_entropy(
        troupe.linear(norm(x, "ln_f"), weights["wte"]), shard[0][:, 1:]
    ).loss


def scrambled(worker: troupe.Worker, first: int, count: int) -> Tensor:
    steps = worker.arange(first, first + count) * 0x1E3779B97F4A7C15
    return steps * (steps + 0x2545F4914F6CDD1D)


def gpt_parameters(worker: troupe.Worker) -> dict[str, Tensor]:
    shapes: dict[str, tuple[int, ...]] = {"wte": (VOCABULARY, WIDTH), "wpe": (POSITIONS, WIDTH)}
    block = {"ln_1": (1,), "qkv": (1, 3), "out": (1, 1), "ln_2": (1,), "up": (1, 4), "down": (4, 1)}
    parts = {f"h.{i}.{name}": widths for i in range(LAYERS) for name, widths in block.items()}
    for name, widths in (parts | {"ln_f": (1,)}).items():
        shapes[name + ".weight"] = tuple(WIDTH * times for times in widths)
        shapes[name + ".bias"] = (WIDTH * widths[-1],)
    parameters, drawn = {}, 0
    for name, shape in shapes.items():
        parameters[name] = values = worker.full(shape, name.endswith(".weight"))
        if len(shape) == 2:
            draws = troupe.cast(scrambled(worker, drawn, values.count), troupe.f32)
            troupe.mul(draws, 2.0**-68, out=troupe.reshape(values, -1))
            drawn += values.count
    return parameters


def measure_gpt(worker: troupe.Worker) -> None:
    draws = (scrambled(worker, 0, 200 * 8 * (POSITIONS + 1)).numpy() >> 40) & 0xFFF
    tokens = (draws**3 * VOCABULARY) >> 36
    tokens[1::2] = (7 * tokens[::2] + 1) % VOCABULARY
    batches = worker.upload(tokens.reshape(200, 8, -1))
    trainer = troupe.DataParallel(
        worker,
        gpt_parameters(worker),
        gpt_losses,
        optimizer=troupe.AdamW(beta2=0.95, weight_decay=0.1),
        compute=troupe.bf16,
        clip_norm=1,
        groups=[troupe.ParameterGroup(["*.bias", "*ln_*"], weight_decay=0)],
    )
    steps, losses = iter(range(1000)), []

    def step() -> None:
        number = next(steps)
        trainer.step([batches[number % 200]], 3e-4 * min(1, (number + 1) / 50))

    # gpt.cpp starts timing after as many steps.
    times = [
        microseconds(step, 10, lambda: losses.append(trainer.take_loss().get())) for _ in range(38)
    ]
    require(losses[-1] < 0.6 * losses[0], f"gpt2's loss has gone from {losses[0]} to {losses[-1]}")
    report("gpt2", "troupe from Python", "us a step", times[-5:])


def main() -> None:
    for measure in (measure_sending, measure_training, measure_gpt):
        with troupe.Runtime(1, backend=troupe.Backend.cuda, tf32=True) as runtime:
            measure(runtime.worker(0))


if __name__ == "__main__":
    main()
