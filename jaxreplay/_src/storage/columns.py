"""Divides a step into columns: parts that each have their codecs, and a holder for the result."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Function, PyTree
from jaxreplay._src.base.arrays import structure, with_axes
from jaxreplay._src.rings import GridSize, Position
from jaxreplay._src.steps import Path, Schema, show
from jaxreplay._src.storage.holders import AtStarts, Holder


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
        if then := getattr(self.holder, "then", None):  # It applies codecs to its own entries.
            return dataclasses.replace(self, holder=then(encode, decode))
        transform = self.transform.then(encode, decode)
        holder = Holder(transform.spec, self.holder.size)
        return dataclasses.replace(self, transform=transform, holder=holder)

    def read(self, arrays: PyTree, record: PyTree, at: Position) -> PyTree:
        return self.transform.decode(self.holder.read(arrays, record, at.env), at.env.ndim)


class BaseCodec(abc.ABC):
    """A codec changes how a column is stored. Subclassing is not part of the API."""

    # Whether it needs `obs` and `next_obs` in one column. Otherwise each gets its own.
    joins_next = False

    def next_field_of(self, schema: Schema, name: str) -> str | None:
        """Returns the field that holds the next value of the field `name`, if this codec knows."""
        return None

    @abc.abstractmethod
    def apply(self, column: Column) -> Column:
        """Returns `column` with this codec at the end of its chain, or raises if it can't be."""


Chain = tuple[BaseCodec, ...]
Codecs = tuple[tuple[Path, Chain], ...]


def numbered(schema: Schema, path: Path) -> PyTree:
    """Returns the numbers of the leaves under `path`. The path of a bare-array step is empty."""
    return schema.find(path, "`codecs`") if path else 0


def _coded(schema: Schema, codecs: Codecs) -> Iterator[tuple[tuple[Path, ...], Chain]]:
    """Yields the paths of each column that has codecs, with those codecs."""
    fields = schema.fields
    for path, chain in codecs:
        if path[0] in schema.flags:
            raise ValueError(f"`{path[0]}` takes one bit a step as it is. Remove its codec.")
        if not jax.tree.leaves(numbered(schema, path)):
            continue
        paths = [path]
        paired = (codec.next_field_of(schema, path[0]) for codec in chain)
        ahead = next(filter(None, paired), fields.next_obs if path[0] == fields.obs else None)
        if ahead and jax.tree.leaves(schema.numbered.get(ahead)):
            paths.append((ahead, *path[1:]))
        if any(codec.joins_next for codec in chain):
            yield tuple(paths), chain
        else:
            yield from (((each,), chain) for each in paths)


def _column(schema: Schema, paths: tuple[Path, ...], size: GridSize) -> Column:
    spec, *others = (schema.spec(numbered(schema, path)) for path in paths)
    if others and others[0] != spec:
        raise ValueError(
            f"`{show(paths[0])}` and `{show(paths[1])}` share storage, so they must have the same "
            f"shapes and dtypes. Got {spec} and {others[0]}. Make them match in the example."
        )
    return Column(schema, paths, Transform(spec), Holder(spec, size), size.length)


def _check_decodes(column: Column) -> None:
    def read_one(record: PyTree) -> PyTree:
        zero = jnp.zeros((), jnp.int32)
        return column.read(column.holder.init(), record, Position(zero, zero, zero))

    wanted = structure(numbered(column.schema, column.paths[0]))
    found = structure(jax.eval_shape(read_one, column.holder.record))
    if found != wanted:
        raise ValueError(
            f"Decoding `{show(column.paths[0])}` must give the structure that was added, {wanted}, "
            f"got {found}. Shapes and dtypes may differ; change `decode` to match the rest."
        )


def columns_of(
    schema: Schema, codecs: Codecs, sparse: Mapping[str, int], size: GridSize
) -> list[Column]:
    """Returns columns that cover each leaf but the flags once. `sparse` has fields' strides."""
    columns, covered = [], set[int]()
    for paths, chain in _coded(schema, codecs):
        column = _column(schema, paths, size)
        for codec in chain:
            column = codec.apply(column)
        _check_decodes(column)
        columns.append(column)
        for path in paths:
            leaves = set(jax.tree.leaves(numbered(schema, path)))
            if leaves & covered:
                raise ValueError(
                    f"Two entries of `codecs` cover `{show(schema.paths[min(leaves & covered)])}` "
                    "(a codec on an observation covers the next observation too). "
                    "Give each part one entry, with a tuple of codecs if it needs several."
                )
            covered |= leaves
    for i, path in enumerate(schema.paths):
        if i not in covered and not (path and path[0] in schema.flags):
            columns.append(_column(schema, (path,), size))

    for i, column in enumerate(columns):
        stride = sparse.get("".join(column.paths[0][:1]), 1)
        if stride > 1 and type(column.holder) is Holder:
            holder = AtStarts(column.holder.spec, size, stride)
            columns[i] = dataclasses.replace(column, holder=holder)
    return columns
