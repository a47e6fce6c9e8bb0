"""Lets troupe's functions take the keywords of PyTorch and NumPy, where they mean the same."""

import functools
from collections.abc import Callable
from typing import Any

from troupe import _core

Function = Callable[..., Any]
AXIS = {"dim": "axis", "dims": "axis", "keepdim": "keep", "keepdims": "keep"}
OF_NORMS = {"eps": "epsilon", "weight": "gain"}
RENAMED = dict.fromkeys(
    """sum mean norm max min argmax argmin logsumexp any all cumsum top_k concatenate
    squeeze unsqueeze flip roll gather scatter_add index_select""".split(),
    AXIS,
) | {
    "permute": {"dims": "axes"},
    "transpose": {"dim0": "first", "dim1": "second"},
    "tril": {"k": "diagonal"},
    "triu": {"k": "diagonal"},
    "one_hot": {"num_classes": "classes"},
    "layer_norm": OF_NORMS,
    "rms_norm": OF_NORMS,
    "cross_entropy": {"ignore_index": "ignore"},
    "linear_cross_entropy": {"ignore_index": "ignore"},
    "attention": {"is_causal": "causal", "dropout_p": "dropout", "softcap": "soft_cap"},
    "batch_norm": {"eps": "epsilon"},
    "group_norm": {"eps": "epsilon"},
    "max_pool2d": {},
    "interpolate": {},
}
OF_PAIRS = "gives only the values: write axis=, and for the positions use arg{}"
# By function and keyword. With these, the caller expects something that troupe does not do.
REFUSED = {
    ("max", "dim"): OF_PAIRS.format("max or max_with_position"),
    ("min", "dim"): OF_PAIRS.format("min"),
    ("norm", "p"): "is Euclidean; for another, write sum(abs(x) ** p) ** (1 / p)",
    ("norm", "ord"): "is Euclidean; for another, write sum(abs(x) ** p) ** (1 / p)",
    ("top_k", "largest"): "gives the greatest; for the least, use it on -x",
    ("attention", "attn_mask"): "takes a bool mask=, or a bias= that is added to the scores",
    ("max_pool2d", "return_indices"): "gives only the values",
    ("interpolate", "antialias"): "does not filter; to shrink smoothly, use adaptive_avg_pool2d",
    ("interpolate", "recompute_scale_factor"): "uses the factor as it is; give a size instead",
}


def translated(name: str, names: dict[str, str], given: dict[str, Any]) -> dict[str, Any]:
    ours = {}
    for key, value in given.items():
        if (name, key) in REFUSED:
            raise TypeError(f"{name} has no {key}=. It {REFUSED[name, key]}")
        if names.get(key, key) in ours:
            raise TypeError(f"{name}: {names.get(key, key)} is given twice")
        ours[names.get(key, key)] = value
    return ours


def taking(name: str, names: dict[str, str], function: Function) -> Function:
    foreign = {*names, *(key for owner, key in REFUSED if owner == name)}

    @functools.wraps(getattr(_core, name))
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not foreign.isdisjoint(keywords):
            keywords = translated(name, names, keywords)
        return function(*arguments, **keywords)

    # So that pickle finds it.
    call.__module__ = "troupe"
    return call


def along_any_axis(function: Function) -> Function:
    def call(x: _core.Tensor, axis: int = -1, *, out: _core.Tensor | None = None) -> Any:
        if axis == -1:
            return function(x, out=out)
        swapped = None if out is None else _core.transpose(out, axis, -1)
        return _core.transpose(function(_core.transpose(x, axis, -1), out=swapped), axis, -1)

    return call


def clamp(x: _core.Tensor, low: Any = None, high: Any = None, **keywords: Any) -> _core.Tensor:
    if low is None and high is None:
        raise TypeError("clamp needs a low or a high bound")
    if low is None or high is None:
        one_sided = _core.minimum if low is None else _core.maximum
        return one_sided(x, high if low is None else low, **keywords)
    return _core.clamp(x, low, high, **keywords)


def split(*arguments: Any, **keywords: Any) -> Any:
    if "dim" in keywords and any(isinstance(each, int) for each in arguments):
        raise TypeError(
            "split takes a number of parts, where PyTorch's takes their size: write axis=, or "
            "give a list of sizes"
        )
    return _core.split(*arguments, **translated("split", AXIS, keywords))


def stable(function: Function) -> Function:
    def call(*arguments: Any, stable: bool = True, **keywords: Any) -> Any:
        return function(*arguments, **keywords)

    return call


def spread(name: str) -> Function:
    def call(x: _core.Tensor, axis: Any = None, **keywords: Any) -> Any:
        if isinstance(axis, bool):
            raise TypeError(f"{name} takes an axis there; write correction={int(axis)}")
        return getattr(_core, name)(x, axis, **keywords)

    return taking(name, AXIS | {"ddof": "correction", "unbiased": "correction"}, call)


def stack(parts: Any, *arguments: Any, **keywords: Any) -> Any:
    if isinstance(parts, _core.Tensor):
        raise TypeError("stack takes a list of tensors")
    return _core.stack(parts, *arguments, **keywords)


BOUNDS = {"min": "low", "max": "high", "a_min": "low", "a_max": "high"}
FUNCTIONS = {name: taking(name, names, getattr(_core, name)) for name, names in RENAMED.items()} | {
    "softmax": taking("softmax", AXIS, along_any_axis(_core.softmax)),
    "log_softmax": taking("log_softmax", AXIS, along_any_axis(_core.log_softmax)),
    "clamp": taking("clamp", BOUNDS, clamp),
    "sort": taking("sort", AXIS, stable(_core.sort)),
    "argsort": taking("argsort", AXIS, stable(_core.argsort)),
    "var": spread("var"),
    "std": spread("std"),
    "stack": taking("stack", AXIS, stack),
    "split": taking("split", {}, split),
}
# Their names for functions that are also methods.
ALIASES = {
    "clip": "clamp",
    "amax": "max",
    "amin": "min",
    "swapaxes": "transpose",
    "mm": "matmul",
    "bmm": "matmul",
    "eq": "equal",
    "ne": "not_equal",
    "lt": "less",
    "le": "less_equal",
    "gt": "greater",
    "ge": "greater_equal",
}


def in_module(name: str) -> Any:
    """What `troupe` has under this name."""
    return FUNCTIONS.get(name) or getattr(_core, name)
