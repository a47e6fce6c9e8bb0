"""Names from PyTorch and NumPy. Each works, or its error says what troupe has in its place."""

import difflib
from typing import Any, NoReturn

from troupe import _core
from troupe._keywords import ALIASES, in_module

SAME = ALIASES | {
    "cat": "concatenate",
    "concat": "concatenate",
    "topk": "top_k",
    "expand_dims": "unsqueeze",
    "tile": "repeat",
    "subtract": "sub",
    "multiply": "mul",
    "divide": "div",
    "power": "pow",
    "mod": "remainder",
    "negative": "neg",
    "absolute": "abs",
    "float16": "f16",
    "half": "f16",
    "bfloat16": "bf16",
    "float8_e4m3fn": "e4m3",
    "float8_e5m2": "e5m2",
    "float32": "f32",
    "float64": "f64",
    "double": "f64",
    "uint8": "u8",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "long": "i64",
    "bool": "boolean",
}
ADVICE = {
    name: advice
    for names, advice in {
        "tensor array asarray as_tensor from_numpy": "use worker.upload(values)",
        "zeros empty full arange": "a worker makes tensors: worker.{name}(...)",
        "ones new_ones": "use worker.full(shape, 1)",
        "zeros_like new_zeros": "use fill_(empty_like(x), 0)",
        "ones_like full_like": "use fill_(empty_like(x), value)",
        "eye linspace randperm": "make it with NumPy, and use worker.upload",
        "rand rand_like randint random": "use worker.random(shape, Uniform())",
        "randn randn_like normal": "use worker.random(shape, Normal())",
        "manual_seed": "use runtime.seed(n), or a Generator",
        "multinomial": "use sample(logits)",
        "device": "a Worker stands for a GPU: runtime.worker(0), x.worker",
        "cuda": "a Runtime has a worker for each GPU: use x.to(worker), and gpu_count()",
        "cpu": "use x.numpy(), which waits",
        "backward grad requires_grad requires_grad_ autograd grad_fn": (
            "value_and_grad(function, inputs) gives gradients, and DataParallel trains"
        ),
        "no_grad inference_mode": "only value_and_grad and trainers take gradients",
        "data": "use x itself, or stop_gradient(x)",
        "nn functional": "a model is a function of its weights: use linear, relu and so on",
        "optim Adam SGD": "use AdamW or Sgd, with a DataParallel or an Optimizer",
        "save load": "use save_safetensors and SafetensorsFile, or save_checkpoint",
        "compile jit": "use record, or a RecordedFunction",
        "embedding": "use gather_rows(table, ids)",
        "scaled_dot_product_attention": "use attention, which takes (batch, tokens, heads, size)",
        "conv3d conv_transpose3d max_pool3d avg_pool3d": "there are only 1d and 2d ones",
        "instance_norm": "use group_norm, with a group for each channel",
        "upsample": "use interpolate",
        "dot inner": "use a @ b",
        "outer": "use a[:, None] * b",
        "square": "use x * x",
        "flatten ravel": "use x.flatten()",
        "chunk": "use x.chunk(n), or split",
        "tile": "use x.repeat(counts)",
        "narrow": "use slice, or x[a:b]",
        "hstack vstack": "use concatenate",
        "moveaxis movedim": "use permute",
        "take take_along_axis take_along_dim": "use gather, index_select or x[indices]",
        "scatter scatter_ index_put index_add": "use x[indices] = values, or scatter_add",
        "repeat_interleave": "use index_select, with arange(n * times) // times",
        "masked_fill_": "use x[mask] = value",
        "masked_select nonzero unique": "its size depends on the values, so use NumPy, or where",
        "isinf isfinite": "compare abs(x) with math.inf",
        "allclose array_equal equal": "compare x.numpy(), or use all(a == b)",
        "type": "use x.dtype, or cast(x, dtype)",
    }.items()
    for name in names.split()
}


def missing(owner: object, title: str, name: str) -> NoReturn:
    if name in ADVICE:
        hint = ": " + ADVICE[name].format(name=name)
    elif owner is not _core and hasattr(_core, name) and not name.startswith("_"):
        hint = f": use troupe.{name}(x, ...)"
    else:
        near = [] if name.startswith("_") else difflib.get_close_matches(name, dir(owner), 1, 0.75)
        hint = f": is {near[0]} meant?" if near else ""
    raise AttributeError(f"{title} has no {name!r}{hint}")


def module_attribute(name: str) -> Any:
    if name not in SAME:
        missing(_core, "troupe", name)
    return in_module(SAME[name])


def add_to_classes() -> None:
    def of_ranked(self: _core.Ranked, name: str) -> _core.Tensor:
        return self.positions if name == "indices" else missing(_core.Ranked, "a Ranked", name)

    def of_tensor(_: _core.Tensor, name: str) -> NoReturn:
        missing(_core.Tensor, "a Tensor", name)

    for owner, function in ((_core.Ranked, of_ranked), (_core.Tensor, of_tensor)):
        setattr(owner, "__getattr__", function)  # noqa: B010
