"""The way from a PyTorch module to an ImportedModel, and back. Only these calls import torch."""

import importlib
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from troupe._core import ImportedModel, import_model
from troupe._export_watch import ExportWatch


def from_torch(
    module: object,
    example_inputs: object = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dynamic_shapes: object = None,
) -> ImportedModel:
    """Exports the module, in training or evaluation mode as it is now, and imports that.

    The arguments are those of `torch.export.export`. By default, each tensor's first axis is
    dynamic, and so is the second of one that holds integers or bools, where the module allows that.
    """
    torch = importlib.import_module("torch")
    if isinstance(example_inputs, Mapping):
        kwargs = {**example_inputs, **(kwargs or {})}
        example_inputs = ()
    listed = example_inputs if isinstance(example_inputs, (list, tuple)) else [example_inputs]
    # The export would take one tensor in two places for one input.
    arguments, kwargs = torch.utils._pytree.tree_map_only(
        torch.Tensor,
        lambda each: each.detach().clone(),
        (tuple(listed), dict(kwargs or {})),
    )
    if dynamic_shapes is None:
        dynamic_shapes = free = torch.export.ShapesCollection()
        for each in filter(torch.is_tensor, torch.utils._pytree.tree_leaves((arguments, kwargs))):
            axes = range(min(each.dim(), 1 if each.is_floating_point() else 2))
            free[each] = dict.fromkeys(axes, torch.export.Dim.AUTO)
    watch = ExportWatch()
    with watch.watching():
        exported = torch.export.export(module, arguments, kwargs, dynamic_shapes=dynamic_shapes)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"{type(module).__name__}.pt2"
        torch.export.save(exported, path, extra_files=watch.extra_files())
        return import_model(path)


def as_torch(arrays: Mapping[str, NDArray[Any]]) -> dict[str, Any]:
    torch = importlib.import_module("torch")
    return {
        name: torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
        if array.dtype.name == "bfloat16"
        else torch.from_numpy(array)
        for name, array in arrays.items()
    }
