"""Names for the kinds of value that functions take and return."""

import os
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

# Nested containers of arrays. Type checkers can't describe these.
PyTree = Any
# An array on a device or on the host.
Array = jax.Array | np.ndarray
# One number: a Python or NumPy number, or an array of shape `()`, which may be traced.
Scalar = jax.typing.ArrayLike
# What users may pass for an array: an array, one number, or lists of numbers.
ArrayLike = jax.typing.ArrayLike | Sequence[Scalar] | Sequence[Sequence[Scalar]]
DType = jax.typing.DTypeLike
Shape = tuple[int, ...]
# The mesh axes that a buffer is split over, or None if it is on one device.
MeshAxes = tuple[str, ...] | None
PathLike = str | os.PathLike[str]
