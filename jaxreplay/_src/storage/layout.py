"""Decides, from the example and the codecs, which columns a buffer stores."""

import dataclasses
from collections.abc import Hashable, Iterator, Mapping
from typing import Protocol

import jax
import jax.numpy as jnp

from jaxreplay._src.base import PyTree
from jaxreplay._src.base.arrays import structure
from jaxreplay._src.rings import GridSize, Position
from jaxreplay._src.steps import Path, Schema, show
from jaxreplay._src.storage.columns import Column, Transform
from jaxreplay._src.storage.holders import AtStarts, Holder


class ColumnCodec(Hashable, Protocol):
    """What the layout needs of a codec. `codecs/base.py` explains each member."""

    joins_next: bool

    def next_field_of(self, schema: Schema, name: str) -> str | None: ...

    def apply(self, column: Column) -> Column: ...


Chain = tuple[ColumnCodec, ...]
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
