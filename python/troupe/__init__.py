"""Actor-based multi-GPU workers. The names are those of the C++ library."""

from troupe._core import *  # noqa: F403
