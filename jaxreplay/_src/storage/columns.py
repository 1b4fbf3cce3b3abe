"""A column is one part of a step, with its codecs and the holder that keeps its encoded values."""

import dataclasses

import jax

from jaxreplay._src.base import Function, PyTree
from jaxreplay._src.base.arrays import with_axes
from jaxreplay._src.rings import Position
from jaxreplay._src.steps import Path, Schema, show
from jaxreplay._src.storage.holders import Holder, SharedHolder


@dataclasses.dataclass(frozen=True)
class Transform:
    """A chain of `(encode, decode)` functions of one value, mapped over any leading axes."""

    spec: PyTree  # The shapes and dtypes of one encoded value.
    pairs: tuple[tuple[Function, Function], ...] = ()

    def then(self, encode: Function, decode: Function) -> "Transform":
        spec = with_axes((), jax.eval_shape(encode, self.spec))  # Drops weak types.
        return Transform(spec, (*self.pairs, (encode, decode)))

    def encode(self, values: PyTree, num_axes: int) -> PyTree:
        for encode, _ in self.pairs:
            values = _over_axes(encode, num_axes)(values)
        return values

    def decode(self, values: PyTree, num_axes: int) -> PyTree:
        for _, decode in reversed(self.pairs):
            values = _over_axes(decode, num_axes)(values)
        # A weakly typed leaf would change the dtype of a user's carry.
        return jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), values)


def _over_axes(function: Function, num_axes: int) -> Function:
    return _over_axes(jax.vmap(function), num_axes - 1) if num_axes else function


@dataclasses.dataclass(frozen=True)
class Column:
    """The values at one path of a step, or at the same path in both `obs` and `next_obs`."""

    schema: Schema
    paths: tuple[Path, ...]
    transform: Transform
    holder: Holder
    num_steps: int  # In each env's ring. A holder's own arrays may have another length.

    @property
    def name(self) -> str:
        return ", ".join(map(show, self.paths))

    def then(self, encode: Function, decode: Function) -> "Column":
        """Returns the column with one more `(encode, decode)` pair at the end of its chain."""
        if isinstance(self.holder, SharedHolder):
            return dataclasses.replace(self, holder=self.holder.then(encode, decode))
        transform = self.transform.then(encode, decode)
        holder = Holder(transform.spec, self.holder.size)
        return dataclasses.replace(self, transform=transform, holder=holder)

    def read(self, arrays: PyTree, record: PyTree, at: Position) -> PyTree:
        return self.transform.decode(self.holder.read(arrays, record, at.env), at.env.ndim)
