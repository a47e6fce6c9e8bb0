"""Actor-based multi-GPU workers. The names are those of the C++ library."""

import typing as _typing

from troupe import _habits, _keywords, _methods
from troupe._core import *  # noqa: F403
from troupe._torch import from_torch as from_torch

_methods.add_to_tensor()
_habits.add_to_classes()
if not _typing.TYPE_CHECKING:
    globals().update(_keywords.FUNCTIONS)
    __getattr__ = _habits.module_attribute
