"""Frame stacks that are built only when they are read."""

import math
from typing import Any

import numpy as np

from jaxreplay._src.base import DType

_LARGEST_BUILT = 2**24  # Stacks of up to this many bytes are built at once, as an ordinary array.


class Stacks(np.lib.mixins.NDArrayOperatorsMixin):
    """A lazy, read-only `[T, depth, ...]` array. Indexing builds only the requested rows."""

    def __init__(self, frames: np.ndarray, index: np.ndarray):
        self._frames, self._index = frames, index
        self.shape, self.dtype = index.shape + frames.shape[1:], frames.dtype
        self.ndim, self.size = len(self.shape), math.prod(self.shape)
        self.nbytes = self.size * self.dtype.itemsize

    def __repr__(self) -> str:
        return f"Stacks(shape={self.shape}, dtype={self.dtype})"

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> np.ndarray:
        first, *rest = (key or (...,)) if isinstance(key, tuple) else (key,)
        if first is None or first is Ellipsis:
            return self[:][key]
        if isinstance(first, slice):
            return self._build(self._index[first])[(slice(None), *rest)]
        # The built rows get an index of the same shape, so NumPy's advanced indexing rules apply.
        rows = np.arange(len(self))[first] if np.asarray(first).dtype == bool else np.asarray(first)
        built = self._build(self._index[rows.ravel() if rows.size else []])
        return built[(np.arange(rows.size).reshape(rows.shape), *rest)]

    def __array__(self, dtype: DType | None = None, copy: bool | None = None) -> np.ndarray:
        if copy is False:
            raise ValueError("These frame stacks are built when read. Leave out `copy=False`.")
        return np.asarray(self._build(self._index), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, /, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(out, Stacks) for out in options.get("out", ())):
            raise TypeError("These stacks are read-only. Build them first, with `np.asarray`.")
        arrays = (x[:] if isinstance(x, Stacks) else x for x in inputs)
        return getattr(ufunc, method)(*arrays, **options)

    def _build(self, index: np.ndarray) -> np.ndarray:
        stacks = self._frames[index]
        stacks[index < 0] = 0
        return stacks


def stacks(frames: np.ndarray, index: np.ndarray) -> np.ndarray | Stacks:
    """Returns `frames[index]`, lazily if it is large, with zeros where the index is -1."""
    lazy = Stacks(frames, index)
    return lazy[:] if lazy.nbytes <= _LARGEST_BUILT else lazy
