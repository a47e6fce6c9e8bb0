"""The models of models.cpp and of the example's GPT-2, with their weights in the same order."""

import functools
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch_inputs import Case, scrambled

DEVICE = "cuda"
Tensors = list[torch.Tensor]
compiled = functools.partial(torch.compile, dynamic=False, fullgraph=True)


class Model:
    """It has the weights of gpt.cpp's."""

    def __init__(self, case: Case, autocast: bool) -> None:
        self.autocast = autocast
        self.layers, self.heads, self.width, self.vocabulary, *llama = case["sizes"]
        self.key_heads, self.head_size, self.hidden = llama
        self.positions = case["batches"][2] - 1
        self.parameters: list[torch.Tensor] = []
        self.drawn = 0

    def keep(self, values: torch.Tensor) -> torch.Tensor:
        self.parameters.append(torch.nn.Parameter(values.contiguous()))
        return self.parameters[-1]

    def vector(self, size: int, value: float) -> torch.Tensor:
        return self.keep(torch.full([size], value, device=DEVICE))

    def norm(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.vector(self.width, 1.0), self.vector(self.width, 0.0)

    def matrix(self, rows: int, columns: int, transposed: bool = False) -> torch.Tensor:
        values = (
            scrambled(self.drawn, rows * columns, DEVICE).float().view(rows, columns) * 2.0**-68
        )
        self.drawn += rows * columns
        return self.keep(values.t() if transposed else values)

    def seen(self, *weights: torch.Tensor) -> list[torch.Tensor]:
        return [each if self.autocast else each.bfloat16() for each in weights]

    def attend(self, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
        by_head = (each.transpose(1, 2) for each in (q, k, v))
        y = F.scaled_dot_product_attention(*by_head, is_causal=True, enable_gqa=self.key_heads > 0)
        return y.transpose(1, 2).flatten(2)

    def turned(self, x: torch.Tensor) -> torch.Tensor:
        a, b = x.chunk(2, 3)
        return torch.cat([a * self.cos - b * self.sin, b * self.cos + a * self.sin], 3).to(x.dtype)

    def tabulate_angles(self) -> None:
        size = self.head_size
        frequencies = 10_000 ** (-torch.arange(0, size, 2, device=DEVICE) / size)
        angles = torch.arange(self.positions, device=DEVICE)[:, None, None] * frequencies
        self.cos, self.sin = angles.cos(), angles.sin()

    def compiled_loss(self) -> Callable[[torch.Tensor], torch.Tensor]:
        loss: Callable[[torch.Tensor], torch.Tensor] = compiled(self.loss)
        return loss

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def loss(self, tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.autocast):
            logits = self.logits(tokens[:, :-1])
            losses = F.cross_entropy(
                logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none"
            )
            return losses.float().mean()


class Gpt(Model):
    def __init__(self, case: Case, autocast: bool) -> None:
        super().__init__(case, autocast)
        width = self.width
        self.tokens = self.matrix(self.vocabulary, width)
        self.places = self.matrix(self.positions, width)
        shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
        self.blocks = [
            [self.norm(), self.norm()]
            + [
                (self.matrix(*shape, transposed=True), self.vector(shape[1], 0.0))
                for shape in shapes
            ]
            for _ in range(self.layers)
        ]
        self.last_norm = self.norm()

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        # As in troupe, the rows' gradients are added up in f32.
        rows = F.embedding(tokens, self.tokens)
        rows, table, places, *last_norm = self.seen(rows, self.tokens, self.places, *self.last_norm)
        x = rows + places
        for block in self.blocks:
            first_norm, second_norm, qkv, out, up, down = (self.seen(*pair) for pair in block)
            projected = F.linear(F.layer_norm(x, [self.width], *first_norm), *qkv)
            x = x + F.linear(
                self.attend(*projected.unflatten(2, [3 * self.heads, -1]).chunk(3, 2)), *out
            )
            hidden = F.linear(F.layer_norm(x, [self.width], *second_norm), *up)
            x = x + F.linear(F.gelu(hidden, approximate="tanh"), *down)
        return F.linear(F.layer_norm(x, [self.width], *last_norm), table)


class FusedLlama(Model):
    def __init__(self, case: Case, autocast: bool) -> None:
        super().__init__(case, autocast)
        width, hidden, size = self.width, self.hidden, self.head_size
        self.tokens = self.matrix(self.vocabulary, width)
        projected = width + 2 * self.key_heads * size
        shapes = [(projected, width), (width, width), (2 * hidden, width), (width, hidden)]
        self.blocks = [
            [self.vector(width, 1.0), self.vector(width, 1.0)]
            + [self.matrix(*shape) for shape in shapes]
            for _ in range(self.layers)
        ]
        self.last_norm = self.vector(width, 1.0)
        self.head = self.matrix(self.vocabulary, width)
        self.tabulate_angles()

    def logits(self, tokens: torch.Tensor) -> torch.Tensor:
        x, last_norm, head = self.seen(F.embedding(tokens, self.tokens), self.last_norm, self.head)
        heads = [self.heads, self.key_heads, self.key_heads]
        for block in self.blocks:
            first_norm, second_norm, qkv, out, gate_and_up, down = self.seen(*block)
            projected = F.linear(F.rms_norm(x, [self.width], first_norm, 1e-5), qkv)
            q, k, v = projected.unflatten(2, [sum(heads), -1]).split(heads, 2)
            x = x + F.linear(self.attend(self.turned(q), self.turned(k), v), out)
            both = F.linear(F.rms_norm(x, [self.width], second_norm, 1e-5), gate_and_up)
            gate, up = both.chunk(2, 2)
            x = x + F.linear(F.silu(gate) * up, down)
        return F.linear(F.rms_norm(x, [self.width], last_norm, 1e-5), head)


class Stack(Model):
    """Its blocks are alike, so PyTorch compiles one of them, and the loss."""

    def __init__(self, case: Case, autocast: bool) -> None:
        super().__init__(case, autocast)
        self.name = case["case"]
        self.blocks: list[Tensors] = []
        self.last: Tensors = []
        self.run_block, self.run_head = self.block, self.head

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def block(self, x: torch.Tensor, weights: Tensors) -> torch.Tensor:
        raise NotImplementedError

    def head(self, x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        raise NotImplementedError

    def by_head(self, x: torch.Tensor) -> torch.Tensor:
        return x.unflatten(2, [-1, self.head_size])

    def compiled_loss(self) -> Callable[[torch.Tensor], torch.Tensor]:
        self.run_block, self.run_head = compiled(self.block), compiled(self.head)
        return self.loss

    def loss(self, tokens: torch.Tensor) -> torch.Tensor:
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.autocast):
            x = self.embed(tokens)
            for weights in self.blocks:
                x = self.run_block(x, weights)
            return self.run_head(x, tokens).float().mean()


class Decoder(Stack):
    def __init__(self, case: Case, autocast: bool) -> None:
        super().__init__(case, autocast)
        width, hidden, size = self.width, self.hidden, self.head_size
        queries, keys = self.heads * size, self.key_heads * size
        self.tokens = self.matrix(self.vocabulary, width)
        shapes = [(queries, width), (keys, width), (keys, width), (width, queries)]
        shapes += [(hidden, width), (hidden, width), (width, hidden)]
        gains = [width, width] + [size, size] * self.name.startswith("qwen")
        self.blocks = [
            [self.matrix(*shape) for shape in shapes] + [self.vector(each, 1.0) for each in gains]
            for _ in range(self.layers)
        ]
        head = self.matrix(self.vocabulary, width) if "llama8b" in self.name else self.tokens
        self.last = [self.vector(width, 1.0), head]
        self.tabulate_angles()

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        return self.seen(F.embedding(tokens[:, :-1], self.tokens))[0]

    def block(self, x: torch.Tensor, weights: Tensors) -> torch.Tensor:
        first_norm, second_norm, *head_norms = self.seen(*(w for w in weights if w.dim() == 1))
        normalised = F.rms_norm(x, [self.width], first_norm, 1e-5)
        q, k, v = (self.by_head(self.dense(normalised, weights, i)) for i in range(3))
        if head_norms:
            q = F.rms_norm(q, [self.head_size], head_norms[0].to(q.dtype), 1e-5)
            k = F.rms_norm(k, [self.head_size], head_norms[1].to(k.dtype), 1e-5)
        x = x + self.dense(self.attend(self.turned(q), self.turned(k), v), weights, 3)
        normalised = F.rms_norm(x, [self.width], second_norm, 1e-5)
        gate, up = (self.dense(normalised, weights, i) for i in (4, 5))
        return x + self.dense(F.silu(gate) * up, weights, 6)

    def dense(self, x: torch.Tensor, weights: Tensors, number: int) -> torch.Tensor:
        """The products go by number: q, k, v, out, gate, up and down."""
        return self.product(x, self.seen(weights[number])[0])

    def product(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return F.linear(x, weight)

    def head(self, x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        gain, table = self.seen(*self.last)
        logits = self.product(F.rms_norm(x, [self.width], gain, 1e-5), table)
        return F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten(), reduction="none")


class Float8Decoder(Decoder):
    """Each product is torchao's, with one scale for each tensor, which is its fastest recipe."""

    def __init__(self, case: Case, autocast: bool) -> None:
        from torchao.float8 import convert_to_float8_training

        super().__init__(case, autocast)
        self.layer = convert_to_float8_training(torch.nn.Linear(16, 16, bias=False))

    def product(self, x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        y: torch.Tensor = torch.func.functional_call(self.layer, {"weight": weight}, x)
        return y


class AdaptedDecoder(Decoder):
    """Its own weights are frozen in bf16, and each product of a block has an adapter."""

    RANK = 16

    def __init__(self, case: Case, autocast: bool) -> None:
        super().__init__(case, autocast)
        for each in self.parameters:
            each.requires_grad_(False).data = each.bfloat16()
        self.parameters = []
        for weights in self.blocks:
            for outputs, inputs in [each.shape for each in weights[:7]]:
                weights += [self.matrix(self.RANK, inputs), self.matrix(outputs, self.RANK)]

    def dense(self, x: torch.Tensor, weights: Tensors, number: int) -> torch.Tensor:
        a, b = self.seen(*weights[-14:][2 * number : 2 * number + 2])
        return F.linear(x, weights[number]) + F.linear(F.linear(x, a), b)


class Encoder(Stack):
    def __init__(self, case: Case, autocast: bool) -> None:
        super().__init__(case, autocast)
        width, hidden, length, batch = self.width, self.hidden, self.positions, case["batches"][1]
        self.is_bert = self.name == "bert"
        self.mask = None
        if self.is_bert:
            self.first = [self.matrix(self.vocabulary, width)]
            lengths = length - torch.arange(batch, device=DEVICE) * length // (2 * batch)
            self.mask = (torch.arange(length, device=DEVICE) < lengths[:, None])[:, None, None]
        else:
            self.first = [*self.dense(width, width), self.matrix(1, width)]
            values = scrambled(0, batch * (length - 1) * width, DEVICE).float() * 2.0**-62
            self.patches = values.bfloat16().view(batch, length - 1, width)
        self.places = self.matrix(length, width)
        shapes = [(width, width)] * 4 + [(hidden, width), (width, hidden)]
        self.blocks = [
            [*self.norm(), *self.norm(), *(each for shape in shapes for each in self.dense(*shape))]
            for _ in range(self.layers)
        ]
        self.last = [*self.norm(), *self.dense(2 if self.is_bert else self.vocabulary, width)]

    def dense(self, outputs: int, inputs: int) -> Tensors:
        return [self.matrix(outputs, inputs), self.vector(outputs, 0.0)]

    def embed(self, tokens: torch.Tensor) -> torch.Tensor:
        if self.is_bert:
            rows, places = self.seen(F.embedding(tokens[:, :-1], self.first[0]), self.places)
            return rows + places
        weight, bias, class_token, places = self.seen(*self.first, self.places)
        x = F.linear(self.patches, weight, bias)
        return torch.cat([class_token.expand(len(x), 1, -1), x], 1) + places

    def block(self, x: torch.Tensor, weights: Tensors) -> torch.Tensor:
        own = self.seen(*weights)
        first_norm, second_norm, *qkv, out, up, down = zip(own[::2], own[1::2], strict=True)
        dropout = 0.1 * self.is_bert
        normalised = F.layer_norm(x, [self.width], *first_norm)
        heads = (self.by_head(F.linear(normalised, *each)).transpose(1, 2) for each in qkv)
        y = F.scaled_dot_product_attention(*heads, attn_mask=self.mask)
        x = x + F.dropout(F.linear(y.transpose(1, 2).flatten(2), *out), dropout)
        hidden = F.gelu(F.linear(F.layer_norm(x, [self.width], *second_norm), *up))
        return x + F.dropout(F.linear(hidden, *down), dropout)

    def head(self, x: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        gain, bias, *classes = self.seen(*self.last)
        logits = F.linear(F.layer_norm(x, [self.width], gain, bias)[:, 0], *classes)
        labels = (tokens[:, 0] >= 4000).long() if self.is_bert else tokens[:, 0]
        return F.cross_entropy(logits, labels, reduction="none")


MODELS: dict[str, type[Model]] = {
    "gpt2": Gpt,
    "tiny": Gpt,
    "llama": FusedLlama,
    "vit": Encoder,
    "bert": Encoder,
    "llama1b": Decoder,
    "llama1b fp8": Float8Decoder,
    "llama8b layers": Decoder,
    "llama1b muon": Decoder,
    "llama1b lora": AdaptedDecoder,
    "qwen06b": Decoder,
}
