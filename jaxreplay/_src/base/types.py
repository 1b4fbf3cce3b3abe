"""Names for the kinds of value that functions take and return."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

# Nested containers of arrays. Type checkers can't describe these.
PyTree = Any
# A function of one value, such as a codec's `encode`.
Function = Callable[[PyTree], PyTree]
# An array on a device, or a tracer of one.
Array = jax.Array
# An array on a device or on the host.
AnyArray = jax.Array | np.ndarray
# One number: a Python or NumPy number, or an array of shape `()`, which may be traced.
Scalar = jax.typing.ArrayLike
# What users may pass for an array: an array, one number, or lists of numbers.
ArrayLike = jax.typing.ArrayLike | Sequence[Scalar] | Sequence[Sequence[Scalar]]
DType = jax.typing.DTypeLike
Shape = tuple[int, ...]
# The mesh axes that a buffer is split over, or None if it is on one device.
MeshAxes = tuple[str, ...] | None
PathLike = str | os.PathLike[str]
# An object in a JSON file.
Json = dict[str, Any]
# A pytree's structure. Type checkers can't see JAX's own class for it.
PyTreeDef = Any
