"""Decides, from the example and the codecs, which columns a buffer stores."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._src.base.arrays import structure
from jaxreplay._src.base.schema import Path, Schema, show
from jaxreplay._src.base.types import PyTree
from jaxreplay._src.rings.grids import GridSize
from jaxreplay._src.rings.ring import Position
from jaxreplay._src.storage.columns import AtStarts, BaseCodec, Column, Holder, Transform

Codecs = tuple[tuple[Path, tuple[BaseCodec, ...]], ...]


def parse_codecs(codecs: Any) -> Codecs:
    """The `codecs` argument in a hashable form, which this function accepts too."""
    is_parsed = isinstance(codecs, tuple) and all(isinstance(pair, tuple) for pair in codecs)
    if not (codecs is None or is_parsed or isinstance(codecs, Mapping)):
        raise ValueError(
            f"`codecs` must map fields to codecs, as in {{'obs': FrameStack(4)}}, got {codecs!r}."
        )
    parsed = []
    for key, value in dict(codecs or {}).items():
        path = tuple(map(str, key)) if isinstance(key, tuple) else (str(key),)
        chain = tuple(value) if isinstance(value, tuple | list) else (value,)
        if not path or not all(isinstance(codec, BaseCodec) for codec in chain):
            raise ValueError(
                f"`codecs[{key!r}]` must be a codec, such as `Cast(jnp.float16)`, or a tuple of "
                f"codecs, under a field's name or path. Got {value!r}."
            )
        parsed.append((path, chain))
    return tuple(sorted(parsed, key=lambda pair: pair[0]))


def numbered(schema: Schema, path: Path) -> PyTree:
    """The positions of the leaves under `path`, which is empty for a step that is one array."""
    return schema.find(path, "`codecs`") if path else 0


def _coded(
    schema: Schema, codecs: Codecs
) -> Iterator[tuple[tuple[Path, ...], tuple[BaseCodec, ...]]]:
    """The paths of each column that has codecs, with those codecs."""
    fields = schema.fields
    for path, chain in codecs:
        if path[0] in schema.flags:
            raise ValueError(f"`{path[0]}` takes one bit a step as it is. Remove its codec.")
        if not jax.tree.leaves(numbered(schema, path)):
            continue
        paths = [path]
        if path[0] == fields.obs and jax.tree.leaves(schema.numbered.get(fields.next_obs)):
            paths.append((fields.next_obs, *path[1:]))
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
    return Column(schema, paths, Transform(spec), Holder(spec, size))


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
    """Columns that cover every leaf but the flags once. `sparse` gives fields their stride."""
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
                    f"(a codec on `{schema.fields.obs}` covers `{schema.fields.next_obs}` too). "
                    "Give each part one entry, with a tuple of codecs if it needs several."
                )
            covered |= leaves
    for i, path in enumerate(schema.paths):
        if i not in covered and not (path and path[0] in schema.flags):
            columns.append(_column(schema, (path,), size))

    for i, column in enumerate(columns):
        stride = sparse.get("".join(column.paths[0][:1]), 1)
        if stride > 1 and not column.holder.is_shared:
            holder = AtStarts(column.holder.spec, size, stride)
            columns[i] = dataclasses.replace(column, holder=holder)
    return columns
