"""Makes the inputs that op_inputs.hpp describes, and checks the samples of troupe's results."""

import json
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch

Case = dict[str, Any]
TYPES = {"f32": torch.float32, "bf16": torch.bfloat16, "f16": torch.float16}
DENSE, UNALIGNED, PADDED, TRANSPOSED, PERMUTED = range(5)
REAL, POSITIVE, MASK, INDICES, SKEWED, DISTINCT = range(6)
SPACING = 1024


def read_cases() -> Iterator[Case]:
    """From what the C++ program has printed, on standard input."""
    return (json.loads(line) for line in sys.stdin if line.startswith('{"case"'))


def scrambled(first: int, count: int, device: str) -> torch.Tensor:
    """Integers that wrap, which troupe can make too."""
    steps = torch.arange(first, first + count, device=device) * 0x1E3779B97F4A7C15
    return steps * (steps + 0x2545F4914F6CDD1D)


class InputMaker:
    def __init__(self, device: str, most_elements: int) -> None:
        self.pool = scrambled(0, most_elements + 64 * SPACING, device).float() * 2.0**-62

    def make(self, case: Case, widen: bool = False) -> list[torch.Tensor]:
        """With `widen`, the same values in f32."""
        return [
            self.one(at, shape, form, values, limit, TYPES[case["type"]], widen)
            for at, (shape, form, values, limit) in enumerate(case["inputs"])
        ]

    def one(
        self,
        number: int,
        shape: list[int],
        form: int,
        values: int,
        limit: int,
        dtype: torch.dtype,
        widen: bool,
    ) -> torch.Tensor:
        stored = list(shape)
        swapped = -1 if form == TRANSPOSED else -2
        if form in (TRANSPOSED, PERMUTED):
            stored[swapped], stored[swapped - 1] = stored[swapped - 1], stored[swapped]
        stored[-1] += 3 * (form == PADDED)
        skipped = int(form == UNALIGNED)
        flat = self.pool[number * SPACING :][: torch.Size(stored).numel() + skipped]
        if values in (REAL, POSITIVE):
            flat = (flat if values == REAL else flat.abs() + 0.25).to(dtype, copy=True)
            flat = flat.float() if widen else flat
        elif values == MASK:
            flat = flat > 0
        elif values == DISTINCT:
            flat = flat.argsort(descending=True, stable=True)
        else:
            flat = ((flat.relu() if values == SKEWED else flat.abs()) * (limit / 2.001)).long()
        whole = flat[skipped:].view(stored)
        if form in (TRANSPOSED, PERMUTED):
            return whole.transpose(swapped, swapped - 1)
        return whole[..., : shape[-1]]


def is_right(case: Case, results: Sequence[torch.Tensor], is_random: bool = False) -> bool:
    """Says so on stderr if it is not. Of random results, only the size can be compared."""
    for samples, result in zip(case["samples"], results, strict=False):
        flat = result.detach().reshape(-1)
        wanted = flat[:: flat.numel() // 61 | 1].double().cpu()
        got = torch.tensor(samples, dtype=torch.float64)
        if is_random:
            sizes = [float(each.abs().add(1).log().mean()) for each in (got, wanted)]
            alike = len(got) < 30 or sizes[0] / 3 <= sizes[1] <= sizes[0] * 3
            right = got.shape == wanted.shape and alike
        else:
            share = 1e-3 if case["type"] == "f32" and "cast" not in case["case"] else 2e-2
            right = got.shape == wanted.shape and bool(
                (got - wanted).norm() <= share * wanted.norm()
            )
        if not right:
            print(f"wrong result: {case['case']}: {got[:4]} against {wanted[:4]}", file=sys.stderr)
            return False
    return True
