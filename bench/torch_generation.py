"""A step of generation.cpp in PyTorch. It reads that program's output."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from reporting import report
from torch_inputs import Case, read_cases
from torch_peer import as_graph, wall_seconds

DEVICE = "cuda"
Tensors = list[torch.Tensor]


class Decoder:
    """One greedy step. q, k and v are one product, and so are gate and up. It needs no mask."""

    def __init__(self, case: Case) -> None:
        config, self.cached = case["config"], case["lengths"][0][0]
        width, hidden = config["hidden_size"], config["intermediate_size"]
        self.heads, self.key_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.size = config["head_dim"]
        all_heads = (self.heads + 2 * self.key_heads) * self.size
        matrices = [
            (all_heads, width),
            (width, self.heads * self.size),
            (2 * hidden, width),
            (width, hidden),
        ]
        cache = (1, self.key_heads, self.cached, self.size)
        self.layers = [
            [self.draw(*shape) for shape in (*matrices, cache, cache)]
            + [1 + self.draw(width) for _ in range(2)]
            for _ in range(config["num_hidden_layers"])
        ]
        self.table, self.gain = self.draw(config["vocab_size"], width), 1 + self.draw(width)
        self.token = torch.zeros(1, dtype=torch.long, device=DEVICE)
        self.position = self.token + self.cached - 1
        self.frequencies = 10_000 ** (-torch.arange(0, self.size, 2, device=DEVICE) / self.size)

    @staticmethod
    def draw(*shape: int) -> torch.Tensor:
        return 0.02 * torch.randn(shape, dtype=torch.bfloat16, device=DEVICE)

    def start(self) -> Tensors:
        angles = self.position * self.frequencies
        x = self.table[self.token]
        return [x, torch.zeros_like(x), angles.cos(), angles.sin()]

    def block(self, flow: Tensors, layer: Tensors) -> Tensors:
        """It leaves its last addition to the next norm's kernel."""
        x, branch, cos, sin = flow
        qkv, out, up, down, keys, values, first_gain, second_gain = layer
        x = x + branch
        heads = F.linear(F.rms_norm(x, first_gain.shape, first_gain), qkv).view(1, -1, 1, self.size)
        turned, v = heads.split([self.heads + self.key_heads, self.key_heads], 1)
        a, b = turned.chunk(2, 3)
        turned = torch.cat([a * cos - b * sin, b * cos + a * sin], 3).bfloat16()
        q, k = turned.split([self.heads, self.key_heads], 1)
        keys[:, :, self.position], values[:, :, self.position] = k, v
        y = F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)
        x = x + F.linear(y.reshape(1, -1), out)
        gate, gated = F.linear(F.rms_norm(x, second_gain.shape, second_gain), up).chunk(2, 1)
        return [x, F.linear(F.silu(gate) * gated, down)]

    def finish(self, flow: Tensors) -> Tensors:
        logits = F.linear(F.rms_norm(flow[0] + flow[1], self.gain.shape, self.gain), self.table)
        return [logits, logits.argmax(1)]


def measure_decoding(case: Case) -> None:
    model = Decoder(case)
    plain: list[Callable[..., Tensors]] = [model.start, model.block, model.finish]
    options: dict[str, str | int | bool] = {"coordinate_descent_tuning": True}
    compiled = [
        torch.compile(each, dynamic=False, fullgraph=True, options=options) for each in plain
    ]

    def step(is_compiled: bool = True) -> Tensors:
        start, block, finish = compiled if is_compiled else plain
        flow = start()
        for layer in model.layers:
            flow[:2] = block(flow, layer)
        return finish(flow[:2])

    def take_token() -> None:
        model.token.copy_(step()[1])

    wanted = step(is_compiled=False)[0].float()
    if not (step()[0] - wanted).norm() < 0.1 * wanted.norm():
        raise RuntimeError(f"wrong result: {case['case']}")
    graph = as_graph(take_token)
    samples = [wall_seconds(graph, 64) * 1e6 for _ in range(5)]
    report(case["case"], "torch compiled graph", "us a step", samples)


def main() -> None:
    if not torch.cuda.is_available():
        return
    for case in read_cases():
        with torch.no_grad():
            if case["case"].startswith("decoding"):
                measure_decoding(case)


if __name__ == "__main__":
    main()
