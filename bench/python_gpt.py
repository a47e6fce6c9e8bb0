"""GPT-2 on troupe from Python, with the model and the weights of gpt.cpp."""

from dataclasses import dataclass
from functools import partial

import troupe
from troupe import Tensor, Weights


def scrambled(worker: troupe.Worker, first: int, count: int) -> Tensor:
    steps = worker.arange(first, first + count) * 0x1E3779B97F4A7C15
    return steps * (steps + 0x2545F4914F6CDD1D)


def dense(
    w: Weights, name: str, x: Tensor, then: troupe.Activation = troupe.Activation.none
) -> Tensor:
    return troupe.linear(x, w[name + ".weight"].T, w[name + ".bias"], then)


def norm(w: Weights, name: str, x: Tensor) -> Tensor:
    return troupe.layer_norm(x, w[name + ".weight"], w[name + ".bias"])


def embed(w: Weights, inputs: list[Tensor]) -> list[Tensor]:
    return [troupe.gather_rows(w["wte"], inputs[0][:, :-1]) + w["wpe"], inputs[0][:, 1:]]


def block(at: str, heads: int, w: Weights, inputs: list[Tensor]) -> list[Tensor]:
    x, labels = inputs
    qkv = dense(w, at + "qkv", norm(w, at + "ln_1", x))
    q, k, v = troupe.split(troupe.reshape(qkv, (*x.shape[:2], 3 * heads, -1)), 3, axis=2)
    x = x + dense(w, at + "out", troupe.reshape(troupe.attention(q, k, v, causal=True), x.shape))
    hidden = dense(w, at + "up", norm(w, at + "ln_2", x), troupe.Activation.gelu)
    return [x + dense(w, at + "down", hidden), labels]


def head(w: Weights, inputs: list[Tensor]) -> Tensor:
    return troupe.cross_entropy(troupe.linear(norm(w, "ln_f", inputs[0]), w["wte"]), inputs[1]).loss


@dataclass(frozen=True)
class Gpt:
    layers: int
    heads: int
    width: int
    vocabulary: int
    positions: int

    def parameters(self, worker: troupe.Worker) -> dict[str, Tensor]:
        shapes: dict[str, tuple[int, ...]] = {
            "wte": (self.vocabulary, self.width),
            "wpe": (self.positions, self.width),
        }
        each = {
            "ln_1": (1,),
            "qkv": (1, 3),
            "out": (1, 1),
            "ln_2": (1,),
            "up": (1, 4),
            "down": (4, 1),
        }
        parts = {
            f"h.{i}.{name}": widths for i in range(self.layers) for name, widths in each.items()
        }
        for name, widths in (parts | {"ln_f": (1,)}).items():
            shapes[name + ".weight"] = tuple(self.width * times for times in widths)
            shapes[name + ".bias"] = (self.width * widths[-1],)
        parameters, drawn = {}, 0
        for name, shape in shapes.items():
            parameters[name] = values = worker.full(shape, name.endswith(".weight"))
            if len(shape) == 2:
                draws = troupe.cast(scrambled(worker, drawn, values.count), troupe.f32)
                troupe.mul(draws, 2.0**-68, out=troupe.reshape(values, -1))
                drawn += values.count
        return parameters

    def trainer(
        self, stages: troupe.Group, record: bool = True, fp8: bool = False
    ) -> troupe.DataParallel:
        """With `fp8`, every product of a weight is in 8 bits."""
        layer = troupe.DataParallel.Layer
        blocks = [
            layer([f"h.{i}.*"], partial(block, f"h.{i}.", self.heads)) for i in range(self.layers)
        ]
        return troupe.DataParallel(
            stages,
            self.parameters(stages.workers()[0]),
            [layer(["wte", "wpe"], embed), *blocks, layer(["ln_f.*", "wte"], head)],
            optimizer=troupe.AdamW(beta2=0.95, weight_decay=0.1),
            compute=troupe.bf16,
            clip_norm=1,
            groups=[troupe.ParameterGroup(["*.bias", "*ln_*"], weight_decay=0)],
            record=record,
            stages=stages.size,
            fp8=fp8,
            fp8_least_size=self.width,
        )


GPT2, TINY = Gpt(12, 12, 768, 50_304, 1024), Gpt(4, 4, 128, 256, 64)
