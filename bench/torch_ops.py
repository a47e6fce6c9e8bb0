"""PyTorch eager's side of ops.cpp. It reads that program's output, checks it, and times each case.

With --small, it takes what `ops --small` prints, and runs on the CPU.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as functional
from reporting import report
from torch_inputs import Case, InputMaker, is_right, read_cases

aten = torch.ops.aten
Tensors = list[torch.Tensor]
Work = Callable[[], Any]
DENSE = torch.contiguous_format


def quantized(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    scale = x.abs().max().float() / 448
    return (x.float() * (1 / scale)).to(torch.float8_e4m3fn), scale


def in_8_bits(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    (a, scale_a), (b, scale_b) = quantized(x), quantized(weight)
    return torch._scaled_mm(a, b.T, scale_a, scale_b, out_dtype=x.dtype)


# These take the tensors alone.
PLAIN: dict[str, Callable[..., Any]] = (
    {
        name: getattr(torch, name)
        for name in """neg abs exp sin cos erf relu sigmoid tanh log sqrt rsqrt add sub mul div pow
    maximum minimum not_equal less less_equal greater greater_equal logical_and logical_or
    logical_not where clone matmul sign floor ceil round trunc log1p expm1 reciprocal isnan
    floor_divide remainder tril triu""".split()
    }
    | {name: getattr(torch.Tensor, name) for name in "add_ sub_ mul_ div_ copy_ contiguous".split()}
    | {name: getattr(functional, name) for name in "leaky_relu elu softplus hardswish".split()}
    | {
        "equal": torch.eq,
        "masked_fill": lambda x, mask: x.masked_fill(mask, 3),
        "mse_loss": lambda x, y: functional.mse_loss(x, y, reduction="none"),
        "binary_cross_entropy_with_logits": lambda x, y: (
            functional.binary_cross_entropy_with_logits(x, y, reduction="none")
        ),
        "linear_cross_entropy": lambda x, weight, labels: functional.cross_entropy(
            functional.linear(x, weight), labels, reduction="none"
        ),
        "pad": lambda x: functional.pad(x, (1, 2, 3, 4)),
        "pad reflect": lambda x: functional.pad(x, (1, 2, 3, 4), "reflect"),
        "repeat": lambda x: x.repeat(1, 2, 1),
        "sum over two": lambda x: x.sum((0, 2)),
        "gather": lambda x, places: x.gather(1, places),
        "scatter_add": lambda x, places, values: x.scatter_add(1, places, values),
        "index_select": lambda x, places: x.index_select(1, places),
        "index_by": lambda x, i, j: x[i, j],
        "index_put_": lambda x, i, values: x.index_put_((i,), values),
        "quantize": lambda x: quantized(x)[0],
        "scaled_matmul": in_8_bits,
        "einsum": lambda q, k: torch.einsum("bqhd,bkhd->bhqk", q, k),
        "gelu": lambda x: functional.gelu(x, approximate="tanh"),
        "exact_gelu": functional.gelu,
        "silu": functional.silu,
        "clamp": lambda x: x.clamp(-1, 1),
        "log_floored": lambda x: x.clamp_min(2.0**-126).log_(),
        "axpby": lambda x, y: torch.add(x, y, alpha=0.5),
        "relu_grad": lambda error, y: aten.threshold_backward(error, y, 0),
        "sigmoid_grad": aten.sigmoid_backward,
        "tanh_grad": aten.tanh_backward,
        "gelu_grad": lambda error, x: aten.gelu_backward(error, x, approximate="tanh"),
        "exact_gelu_grad": aten.gelu_backward,
        "silu_grad": aten.silu_backward,
        "sin_grad": lambda error, x: error * x.cos(),
        "cos_grad": lambda error, x: error * x.sin().neg_(),
        "erf_grad": lambda error, x: error * x.square().neg_().exp_().mul_(1.1283791670955126),
        "rsqrt_grad": lambda error, y: error * y.pow(3).mul_(-0.5),
        "dropout_grad": lambda error, mask: aten.native_dropout_backward(error, mask, 4 / 3),
        "sgd_": lambda x, speed, slope: (
            x.sub_(torch.add(slope, speed, alpha=0.5, out=speed), alpha=0.125),
            speed,
        ),
        "cast": lambda x: x.to(
            torch.bfloat16 if x.dtype == torch.float32 else torch.float32, memory_format=DENSE
        ),
        "fill_": lambda x: x.fill_(3),
        "arange_": lambda x: torch.arange(0, x.numel() / 2, 0.5, out=x.view(-1)),
        "softmax": lambda x: x.softmax(-1),
        "log_softmax": lambda x: x.log_softmax(-1),
        "softmax_grad": lambda error, y: aten._softmax_backward_data(error, y, -1, y.dtype),
        "log_softmax_grad": lambda error, y: aten._log_softmax_backward_data(error, y, -1, y.dtype),
        "layer_norm": lambda x, gain, bias: functional.layer_norm(x, gain.shape, gain, bias),
        "rms_norm": lambda x, gain: functional.rms_norm(x, gain.shape, gain, 1e-5),
        "sum into f32": lambda x: x.sum(0, dtype=torch.float32),
        "gather_rows": lambda table, indices: table.index_select(0, indices),
        "scatter_add_rows_": lambda table, indices, rows: table.index_add_(0, indices, rows),
        "scatter_rows_": lambda table, indices, rows: table.index_copy_(0, indices, rows),
        "one_hot": lambda out, labels: out.zero_().scatter_(1, labels[:, None], 1),
        "linear": functional.linear,
        "conv2d depthwise": lambda x, w: functional.conv2d(x, w, padding=1, groups=96),
        "conv_transpose2d": lambda x, w: functional.conv_transpose2d(x, w, None, 2, 1),
        "conv1d": lambda x, w, bias: functional.conv1d(x, w, bias, 2, 1),
        "conv_transpose1d": lambda x, w: functional.conv_transpose1d(x, w, None, 2),
        "max_pool1d": lambda x: functional.max_pool1d(x, 2),
        "avg_pool1d": lambda x: functional.avg_pool1d(x, 3, 2, 1),
        "adaptive_avg_pool1d": lambda x: functional.adaptive_avg_pool1d(x, 100),
        "adaptive_max_pool1d": lambda x: functional.adaptive_max_pool1d(x, 100),
        "max_pool2d": lambda x: functional.max_pool2d(x, 3, 2, 1),
        "avg_pool2d": lambda x: functional.avg_pool2d(x, 2),
        "adaptive_avg_pool2d": lambda x: functional.adaptive_avg_pool2d(x, 1),
        "adaptive_max_pool2d": lambda x: functional.adaptive_max_pool2d(x, 7),
        "interpolate": lambda x: functional.interpolate(x, scale_factor=2),
        "interpolate bilinear": lambda x: functional.interpolate(x, None, 1.5, "bilinear"),
        "batch_norm": lambda x, a, b: functional.batch_norm(x, a, b, a, b),
        "batch_norm in training": lambda x, a, b: functional.batch_norm(x, None, None, a, b, True),
        "group_norm": lambda x, a, b: functional.group_norm(x, 4, a, b),
    }
)

RANDOM: dict[str, Callable[..., Any]] = {
    "random_ uniform": torch.Tensor.uniform_,
    "random_ normal": torch.Tensor.normal_,
    "random_ log-normal": lambda x: x.log_normal_(0, 0.5),
    "random_ Bernoulli": lambda x: x.bernoulli_(0.5),
    "random_ exponential": torch.Tensor.exponential_,
    "random_ geometric": lambda x: x.geometric_(0.5),
    "random_ Cauchy": torch.Tensor.cauchy_,
    "dropout": lambda x: torch.native_dropout(x, 0.25, True),
    "sample": lambda x: (x / 0.8).softmax(-1).multinomial(1),
    "sample of 50": lambda x: (best := x.topk(min(50, x.shape[1]))).indices.gather(
        1, (best.values / 0.8).softmax(-1).multinomial(1)
    ),
}

# These take one tensor and the case's number.
NUMBERED: dict[str, Callable[..., Any]] = {
    name: getattr(torch, name)
    for name in "sum mean argmax argmin cumsum var logsumexp any all".split()
} | {
    "norm": lambda x, axis: torch.linalg.vector_norm(x, dim=axis),
    "max": torch.amax,
    "min": torch.amin,
    "max_with_position": torch.max,
    "top_k": torch.topk,
    "stddev": torch.std,
    "sort": lambda x, axis: x.sort(dim=axis, stable=True),
    "argsort": lambda x, axis: x.argsort(dim=axis, stable=True),
    "flip": lambda x, axis: x.flip(axis),
    "roll": lambda x, axis: x.roll(3, axis),
    "rearrange_frames": lambda x, step: x.view(len(x), step, -1).mT.contiguous(),
}


def norm_grad(op: str, x: Tensors) -> Work:
    inputs = [x[1].requires_grad_(), x[2].requires_grad_()]
    if op == "layer_norm":
        inputs.append(torch.zeros_like(x[2], requires_grad=True))
    y = PLAIN[op](*inputs)
    return lambda: torch.autograd.grad(y, inputs, x[0], retain_graph=True)


def cross_entropy(x: Tensors, _: int) -> Work:
    logits = x[0].requires_grad_()
    ones = logits.new_ones(len(logits))

    def both() -> object:
        losses = functional.cross_entropy(logits, x[1], reduction="none")
        return *torch.autograd.grad(losses, logits, ones), losses

    return both


def rotary(x: Tensors, sign: int) -> Work:
    """As Hugging Face's Llama, with its tables made beforehand."""
    pairs = x[0].shape[-1] // 2
    angles = x[1][:, None, None] * 1e4 ** (
        -torch.arange(pairs, device=x[0].device).double() / pairs
    )
    cosines = angles.cos().repeat(1, 1, 2).to(x[0].dtype)
    sines = torch.cat([-sign * angles.sin(), sign * angles.sin()], -1).to(x[0].dtype)
    return lambda: torch.addcmul(x[0] * cosines, x[0].roll(pairs, -1), sines)


def expand_frames(x: Tensors, context: int) -> Work:
    rows = torch.arange(len(x[0]))[:, None] + torch.arange(-context, context + 1)
    rows = rows.clamp(0, len(x[0]) - 1).view(-1).to(x[0].device)
    return lambda: x[0].index_select(0, rows)


def pool_sequences(x: Tensors, length: int) -> Work:
    starts = torch.arange(0, len(x[0]) + 1, length, device=x[0].device)
    return lambda: torch.segment_reduce(x[0], "mean", offsets=starts, unsafe=True)


# These do what they can beforehand, and return the rest.
PREPARED: dict[str, Callable[[Tensors, int], Work]] = {
    "layer_norm_grad": lambda x, _: norm_grad("layer_norm", x),
    "rms_norm_grad": lambda x, _: norm_grad("rms_norm", x),
    "cross_entropy": cross_entropy,
    "rotary": lambda x, _: rotary(x, 1),
    "rotary_grad": lambda x, _: rotary(x, -1),
    "expand_frames": expand_frames,
    "pool_sequences": pool_sequences,
    "conv2d": lambda x, step: lambda: functional.conv2d(x[0], x[1], None, step, x[1].shape[2] // 2),
    "stack": lambda x, axis: lambda: torch.stack(x, axis),
    "concatenate": lambda x, axis: lambda: torch.cat(x, axis),
}


def work_of(case: Case, x: Tensors) -> Work:
    op, number = case["op"], case["n"]
    if op in PREPARED:
        return PREPARED[op](x, number)
    if op in NUMBERED:
        numbered = NUMBERED[op]
        return lambda: numbered(x[0], number)
    plain = (PLAIN | RANDOM)[op]
    return lambda: plain(*x)


def microseconds(work: Work, rounds: int = 3, calls: int = 4) -> list[float]:
    events = [torch.cuda.Event(enable_timing=True) for _ in range(rounds + 1)]
    work()
    work()
    events[0].record()
    for event in events[1:]:
        for _ in range(calls):
            work()
        event.record()
    events[-1].synchronize()
    return [a.elapsed_time(b) * 1e3 / calls for a, b in zip(events, events[1:], strict=False)]


def main() -> None:
    is_small = "--small" in sys.argv
    if not is_small and not torch.cuda.is_available():
        return
    # troupe's f32 is in full, and this lets cuDNN try its kernels.
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    maker = InputMaker("cpu", 1 << 23) if is_small else InputMaker("cuda", 1 << 27)
    all_right = True
    for case in read_cases():
        wanted = work_of(case, maker.make(case, widen=True))()
        results = [wanted] if isinstance(wanted, torch.Tensor) else wanted
        all_right &= is_right(case, results, case["op"] in RANDOM)
        if not is_small:
            report(case["case"], "torch", "us", microseconds(work_of(case, maker.make(case))))
    sys.exit(0 if all_right else 1)


if __name__ == "__main__":
    main()
