"""How one part of a step is held: what codecs build, and what the storage works with.

A column encodes each value, and hands it to a holder. The holder turns it into a record, which
the storage keeps with the step. A holder with arrays of its own makes the record point into them.
"""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._src.base.arrays import take, wrap
from jaxreplay._src.base.schema import Path, Schema
from jaxreplay._src.base.settings import pytree
from jaxreplay._src.base.types import PyTree
from jaxreplay._src.rings.grids import GridSize
from jaxreplay._src.rings.ring import Position, WritePlan
from jaxreplay._src.storage.table import Table

POINTER = jax.ShapeDtypeStruct((), jnp.int32)


def led_by(lead: tuple[int, ...], spec: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(lead + leaf.shape, leaf.dtype), spec)


@dataclasses.dataclass(frozen=True)
class Transform:
    """Pairs of functions on one value, applied to values with any number of leading axes."""

    spec: PyTree  # Of one encoded value.
    pairs: tuple[tuple[Callable[[PyTree], PyTree], Callable[[PyTree], PyTree]], ...] = ()

    def then(
        self, encode: Callable[[PyTree], PyTree], decode: Callable[[PyTree], PyTree]
    ) -> "Transform":
        def plain(leaf: Any) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype)

        spec = jax.tree.map(plain, jax.eval_shape(encode, self.spec))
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


def _over_axes(function: Callable[[PyTree], PyTree], num_axes: int) -> Callable[[PyTree], PyTree]:
    return _over_axes(jax.vmap(function), num_axes - 1) if num_axes else function


class Written(NamedTuple):
    """The outcome of writing `[T, E]` values."""

    arrays: Any
    records: list[PyTree]  # One for each of the column's paths.
    unshared: jax.Array | None = None  # [T, E], steps that could not share as they should.


class Holder:
    """Keeps each value with its step: the record is the value. Subclasses hold it elsewhere."""

    # Steps share what they hold, so one can't be rewritten, and may leave the ring early.
    is_shared = False

    def __init__(self, spec: PyTree, size: GridSize):
        self.spec, self.size, self.num_envs, self.length = spec, size, size.num_envs, size.length

    @property
    def record(self) -> PyTree:
        return self.spec

    @property
    def stored(self) -> PyTree:
        """The shapes and dtypes in memory, led by `[num_envs, length]`."""
        return led_by((self.num_envs, self.length), self.spec)

    def init(self) -> Any:
        return None

    def write(self, arrays: Any, values: list[PyTree], write: WritePlan) -> Written:
        return Written(arrays, values)

    def read(self, arrays: Any, record: PyTree, env: jax.Array) -> PyTree:
        return record

    def has(self, record: PyTree) -> jax.Array | None:
        """Whether the step of `record` has a value. None if every step does."""
        return None

    def rewrite(
        self, arrays: Any, record: PyTree, value: PyTree, env: jax.Array, mask: jax.Array
    ) -> tuple[Any, PyTree]:
        """Replaces values. Gives the arrays, and the new records or None if those stay."""
        return arrays, value


class RingHolder(Holder, abc.ABC):
    """A holder with a ring of its own. Its arrays have `values` and `cursor`.

    Files locate its entries as they do steps, by age: the newest has age 1.
    """

    table: Table

    @property
    def record(self) -> PyTree:
        return POINTER

    @abc.abstractmethod
    def age(self, arrays: Any, record: jax.Array, env: jax.Array) -> jax.Array:
        """The age of the entry that `record` points to, or 0 if none."""

    @abc.abstractmethod
    def pointing_to(self, age: jax.Array) -> jax.Array:
        """The record for an age, in arrays that are fresh from `init`."""

    @abc.abstractmethod
    def num_needed(self, arrays: Any, oldest: jax.Array, size: jax.Array) -> jax.Array:
        """`[E]`, the entries to keep for `size` steps, of which the oldest has that record."""

    def summary(self, arrays: Any) -> dict[str, PyTree]:
        """What else a file must keep of `arrays`, led by `[E]`, under its names there."""
        return {}

    def with_summary(self, arrays: Any, summary: dict[str, PyTree]) -> Any:
        """The inverse of `summary`."""
        return arrays


class SharedHolder(RingHolder):
    """A holder whose room depends on the values, and not only on the number of steps."""

    is_shared = True

    @abc.abstractmethod
    def then(
        self, encode: Callable[[PyTree], PyTree], decode: Callable[[PyTree], PyTree]
    ) -> "Holder":
        """The same holder, passing what it stores through one more pair of functions."""

    @abc.abstractmethod
    def most_evicted(self, num_rows: int) -> int:
        """The most steps of one env that a write of `num_rows` can push out."""

    @abc.abstractmethod
    def retains(self, arrays: Any, record: PyTree, env: jax.Array) -> jax.Array:
        """Whether all that `record` points to is still held."""

    @abc.abstractmethod
    def has_room(
        self, arrays: Any, values: list[PyTree], write: WritePlan, oldest: PyTree
    ) -> jax.Array:
        """`[T, E]`, the leading rows that fit without pushing out the step of record `oldest`."""


@pytree
class StartValues:
    values: list[jax.Array]
    cursor: jax.Array  # [E]


class AtStarts(RingHolder):
    """Holds a value only for every `stride`-th step. The record is its slot, or -1."""

    def __init__(self, spec: PyTree, steps: GridSize, stride: int):
        super().__init__(spec, steps._replace(length=-(-steps.length // stride)))
        self.stride = stride
        self.table = Table.of_tree(spec, self.size)

    def age(self, arrays: StartValues, record: jax.Array, env: jax.Array) -> jax.Array:
        return jnp.where(
            record < 0, 0, wrap(take(arrays.cursor, env) - record - 1, self.length) + 1
        )

    def pointing_to(self, age: jax.Array) -> jax.Array:
        return jnp.where(age == 0, -1, self.length - age)

    def num_needed(self, arrays: StartValues, oldest: jax.Array, size: jax.Array) -> jax.Array:
        return (size + self.stride - 1) // self.stride

    def init(self) -> StartValues:
        return StartValues(self.table.init(), jnp.zeros(self.num_envs, jnp.int32))

    def write(self, arrays: StartValues, values: list[PyTree], write: WritePlan) -> Written:
        on_stride = (write.before.phase(self.stride)[None] + write.offset) % self.stride == 0
        is_start = write.keep & on_stride
        added = self.size.platform.running_sum(is_start)
        slot = wrap(arrays.cursor[None] + added - 1, self.length)
        env = write.at(write.offset).env
        stored = self.table.write_tree(arrays.values, values[0], env, slot, is_start & write.stored)
        cursor = wrap(arrays.cursor + added[-1], self.length)
        return Written(StartValues(stored, cursor), [jnp.where(is_start, slot, -1)])

    def read(self, arrays: StartValues, record: jax.Array, env: jax.Array) -> PyTree:
        return self.table.read_tree(arrays.values, self.spec, env, jnp.maximum(record, 0))

    def has(self, record: jax.Array) -> jax.Array:
        return record >= 0

    def rewrite(
        self, arrays: StartValues, record: jax.Array, value: PyTree, env: jax.Array, mask: jax.Array
    ) -> tuple[StartValues, None]:
        values = self.table.write_tree(arrays.values, value, env, record, mask & self.has(record))
        # No record is below -1. This makes the next add wait until they have been read.
        return StartValues(values, jnp.where(record.min() < -1, 0, arrays.cursor)), None


@dataclasses.dataclass(frozen=True)
class Column:
    """The values at one path of a step, or at the same path in both `obs` and `next_obs`."""

    schema: Schema
    paths: tuple[Path, ...]
    transform: Transform
    holder: Holder

    def then(
        self, encode: Callable[[PyTree], PyTree], decode: Callable[[PyTree], PyTree]
    ) -> "Column":
        """The column with a pair of functions on one value added to the end of its chain."""
        if isinstance(self.holder, SharedHolder):
            return dataclasses.replace(self, holder=self.holder.then(encode, decode))
        transform = self.transform.then(encode, decode)
        holder = Holder(transform.spec, self.holder.size)
        return dataclasses.replace(self, transform=transform, holder=holder)

    def read(self, arrays: Any, record: PyTree, at: Position) -> PyTree:
        return self.transform.decode(self.holder.read(arrays, record, at.env), at.env.ndim)


class BaseCodec(abc.ABC):
    """A codec changes how a column is held. Subclassing is not API."""

    # Whether it needs `obs` and `next_obs` in one column, where others get a column for each.
    joins_next = False

    @abc.abstractmethod
    def apply(self, column: Column) -> Column:
        """`column` with this codec at the end of its chain. Raises if it can't work there."""
