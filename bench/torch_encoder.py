"""PyTorch's side of encoder.cpp. Its batches are ready on the GPU, and it replays CUDA graphs.

Packed batches have flash attention and `torch.compile`, and leave out the pooling.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from reporting import report
from torch_peer import ROUNDS, as_graph, require_close, wall_seconds

LAYERS, HEADS, WIDTH, VOCABULARY, SHORTEST, LONGEST = 6, 12, 384, 30_522, 8, 128
Pair = tuple[torch.Tensor, torch.Tensor]
Attend = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def drawn(*shape: int, mean: float = 0) -> torch.Tensor:
    return (mean + 0.05 * torch.randn(shape, device="cuda")).half()


def dense(outputs: int, inputs: int) -> Pair:
    return drawn(outputs, inputs), drawn(outputs)


def norm() -> Pair:
    return drawn(WIDTH, mean=1), drawn(WIDTH)


def packed(projected: torch.Tensor, starts: torch.Tensor) -> torch.Tensor:
    q, k, v = projected.unflatten(1, [3, HEADS, -1]).unbind(1)
    flash = torch.ops.aten._flash_attention_forward
    y: torch.Tensor = flash(q, k, v, starts, starts, LONGEST, LONGEST, 0.0, False, False)[0]
    return y.flatten(1)


def padded(projected: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    q, k, v = projected.unflatten(1, [3, HEADS, -1]).permute(1, 2, 0, 3)[:, None]
    return F.scaled_dot_product_attention(q, k, v, mask)[0].transpose(0, 1).flatten(1)


def embedded(
    tokens: torch.Tensor, positions: torch.Tensor, tables: Pair, first_norm: Pair
) -> torch.Tensor:
    x = F.embedding(tokens, tables[0]) + F.embedding(positions, tables[1])
    return F.layer_norm(x, [WIDTH], *first_norm, 1e-12)


def layer(x: torch.Tensor, weights: list[Pair], attend: Attend, mask: torch.Tensor) -> torch.Tensor:
    qkv, out, first_norm, up, down, second_norm = weights
    x = x + F.linear(attend(F.linear(x, *qkv), mask), *out)
    x = F.layer_norm(x, [WIDTH], *first_norm, 1e-12)
    x = x + F.linear(F.gelu(F.linear(x, *up)), *down)
    return F.layer_norm(x, [WIDTH], *second_norm, 1e-12)


class Encoder:
    def __init__(self) -> None:
        self.first = (drawn(VOCABULARY, WIDTH), drawn(LONGEST, WIDTH)), norm()
        self.layers = [
            [dense(3 * WIDTH, WIDTH), dense(WIDTH, WIDTH), norm()]
            + [dense(4 * WIDTH, WIDTH), dense(WIDTH, 4 * WIDTH), norm()]
            for _ in range(LAYERS)
        ]
        # Nothing fuses across a layer's end, so each part is compiled by itself.
        self.parts: dict[bool, list[Callable[..., torch.Tensor]]] = {False: [embedded, layer]}
        self.parts[True] = [torch.compile(part, dynamic=False) for part in self.parts[False]]

    def __call__(
        self, inputs: Pair, attend: Attend, mask: torch.Tensor, compiled: bool
    ) -> torch.Tensor:
        embed, step = self.parts[compiled]
        x = embed(*inputs, *self.first)
        for weights in self.layers:
            x = step(x, weights, attend, mask)
        return x


def inputs_of(lengths: list[int]) -> Pair:
    positions = torch.cat([torch.arange(length, device="cuda") for length in lengths])
    return torch.randint_like(positions, VOCABULARY), positions


def measure_batch(encoder: Encoder, workload: str, count: int) -> None:
    lengths = [SHORTEST + 37 * i % (LONGEST - SHORTEST + 1) for i in range(count)]
    inputs = inputs_of(lengths)
    starts = torch.tensor([0, *lengths], device="cuda").cumsum(0).int()
    last = inputs[0][-lengths[-1] :], inputs[1][-lengths[-1] :]
    alone = encoder(last, padded, drawn(1, lengths[-1]) * 0, False)
    require_close(encoder(inputs, packed, starts, True)[-lengths[-1] :], alone.double(), 0.01)
    graph = as_graph(lambda: encoder(inputs, packed, starts, True))
    rates = [count / wall_seconds(graph, 20) for _ in range(ROUNDS)]
    report(workload, "torch compiled graph", "requests/s", rates)


def measure_one(encoder: Encoder, compiled: bool) -> None:
    inputs, length = inputs_of([LONGEST]), (SHORTEST + LONGEST) // 2
    shares = ((inputs[1] < length) / length).half()[None]
    mask = (shares > 0).half().log()
    graph = as_graph(lambda: shares @ encoder(inputs, padded, mask, compiled))
    times = [wall_seconds(graph, 1) * 1e6 for _ in range(500)]
    report("encoder 1 p50", "torch compiled graph" if compiled else "torch graph", "us", times)


def main() -> None:
    if not torch.cuda.is_available():
        return
    with torch.no_grad():
        encoder = Encoder()
        measure_batch(encoder, "encoder 512", 256)
        measure_batch(encoder, "encoder 64", 64)
        for compiled in (False, True):
            measure_one(encoder, compiled)


if __name__ == "__main__":
    main()
