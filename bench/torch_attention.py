"""PyTorch's side of attention.cpp. It reads that program's output, checks it, and times each case.

Each pass counts with the fastest of PyTorch's kernels for it, whether or not that repeats exactly.
"""

import contextlib
import sys
import warnings

import torch
from reporting import report
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch_inputs import Case, InputMaker, is_right, read_cases
from torch_peer import Work, as_graph, device_seconds

KERNELS = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


class Attention:
    def __init__(self, case: Case, x: list[torch.Tensor]) -> None:
        self.causal = case["causal"]
        self.starts = torch.tensor(case["starts"], dtype=torch.int32, device=x[0].device)
        self.longest = int(self.starts.diff().max()) if case["starts"] else 0
        self.has_grads = len(case["samples"]) > 1
        self.inputs = [each.requires_grad_(self.has_grads) for each in x[:3]]
        self.error = x[3]
        self.mask = x[4] if len(x) > 4 else None
        self.window = case["window"]

    def forward(self) -> torch.Tensor:
        q, k, v = self.inputs
        flash = torch.ops.aten._flash_attention_forward
        if self.window:
            sides = {"window_size_left": self.window - 1, "window_size_right": 0}
            return flash(q, k, v, None, None, q.shape[1], k.shape[1], 0.0, True, False, **sides)[0]
        if len(self.starts) > 0:
            packing = (self.starts, self.starts, self.longest, self.longest)
            return flash(q, k, v, *packing, 0.0, self.causal, False)[0]
        group = q.shape[2] // k.shape[2]
        if q.dtype == torch.float32 and group > 1:
            # Its one fused kernel for f32 takes no groups.
            k, v = (each.repeat_interleave(group, 2) for each in (k, v))
        return torch.nn.functional.scaled_dot_product_attention(
            *(each.transpose(1, 2) for each in (q, k, v)),
            attn_mask=self.mask,
            is_causal=self.causal,
            enable_gqa=k.shape[2] < q.shape[2],
        ).transpose(1, 2)

    def both(self) -> list[torch.Tensor]:
        y = self.forward()
        return [y, *torch.autograd.grad(y, self.inputs, self.error)] if self.has_grads else [y]


def microseconds(work: Work, repeats: int) -> float:
    def several() -> None:
        for _ in range(repeats):
            work()

    graph = as_graph(several)
    return sorted(device_seconds(graph, 2) for _ in range(3))[1] * 1e6 / repeats


def main() -> None:
    if not torch.cuda.is_available():
        return
    warnings.simplefilter("ignore")
    maker = InputMaker("cuda", 1 << 28)
    all_right = True
    best: dict[str, dict[str, float]] = {}
    for case in read_cases():
        attention = Attention(case, maker.make(case))
        all_right &= is_right(case, attention.both())
        tokens = case["inputs"][0][0][1]
        times = best.setdefault(case["case"].replace(" own", ""), {})
        # The last is far behind on long sequences of a half type.
        for kernel in [] if times else KERNELS[: 2 if tokens > 8192 else 3]:
            with contextlib.suppress(RuntimeError), sdpa_kernel(kernel):
                repeats = 1 if tokens > 8192 else 10
                passes = {"forward": microseconds(attention.forward, repeats)}
                if attention.has_grads:
                    passes["backward"] = microseconds(attention.both, repeats) - passes["forward"]
                times.update(
                    {name: min(time, times.get(name, time)) for name, time in passes.items()}
                )
        for name, time in times.items():
            report(f"{case['case']}, {name}", "torch", "us", [time])
    sys.exit(0 if all_right else 1)


if __name__ == "__main__":
    main()
