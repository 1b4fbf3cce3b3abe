"""Writes steps into their columns, and reads them back by field."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base.arrays import arange, count, int32, structure, take
from jaxreplay._src.base.display import form
from jaxreplay._src.base.schema import Schema, show
from jaxreplay._src.base.settings import pytree, static
from jaxreplay._src.base.types import PyTree
from jaxreplay._src.rings.grids import GridSize
from jaxreplay._src.rings.ring import Position, Ring, WritePlan
from jaxreplay._src.storage.columns import Column, SharedHolder
from jaxreplay._src.storage.layout import numbered
from jaxreplay._src.storage.table import Table

# One word a step: its two flags, whether it begins an episode, and that episode's low 29 bits.
MARKS = (-1, 0, 0)
_TERMINATED, _TRUNCATED, _FIRST, _EPISODE_SHIFT = 1, 2, 4, 3

# Up to this length, looking at every step of a window costs less than a binary search.
_SHORT_WINDOW = 16

# A column, one of its paths, and a leaf of that path's record.
Entry = tuple[int, int, int]


class Marks(NamedTuple):
    terminated: jax.Array
    truncated: jax.Array
    first: jax.Array
    episode: jax.Array

    @property
    def done(self) -> jax.Array:
        return self.terminated | self.truncated

    def packed(self) -> jax.Array:
        flags = int32(self.terminated) * _TERMINATED + int32(self.truncated) * _TRUNCATED
        return (self.episode << _EPISODE_SHIFT) + int32(self.first) * _FIRST + flags


@pytree
class StorageArrays:
    records: list[jax.Array]
    held: list[Any]  # Each column's own arrays.
    record_names: tuple[str, ...] = static()  # The fields in each array, for messages.
    column_names: tuple[str, ...] = static()
    encodings: tuple[str, ...] = static()  # What each column's codecs give, in words.


class Storage:
    """The layout of all the steps. Their `StorageArrays` are passed in and out."""

    def __init__(self, schema: Schema, columns: list[Column], size: GridSize, time_major: bool):
        self.schema, self.columns, self.length = schema, columns, size.length
        specs = {MARKS: jax.ShapeDtypeStruct((), jnp.int32)}
        for i, column in enumerate(columns):
            for role in range(len(column.paths)):
                specs |= self.entries(i, role, column.holder.record)
        self.table = Table(specs, size, time_major)

    @staticmethod
    def entries(column: int, role: int, record: PyTree) -> dict[Entry, Any]:
        return {(column, role, i): leaf for i, leaf in enumerate(jax.tree.leaves(record))}

    def init(self) -> StorageArrays:
        def name(entry: Entry) -> str:
            return (
                "episode flags" if entry == MARKS else show(self.columns[entry[0]].paths[entry[1]])
            )

        return StorageArrays(
            records=self.table.init(),
            held=[column.holder.init() for column in self.columns],
            record_names=tuple(", ".join(map(name, group)) for group in self.table.groups),
            column_names=tuple(", ".join(map(show, column.paths)) for column in self.columns),
            encodings=self._encodings,
        )

    @functools.cached_property
    def _encodings(self) -> tuple[str, ...]:
        return tuple(str(jax.tree.map(form, column.holder.spec)) for column in self.columns)

    def check(self, arrays: StorageArrays) -> None:
        """A `Codec`'s functions can't be compared, but what they give can."""
        pairs = zip(arrays.column_names, arrays.encodings, self._encodings, strict=True)
        for name, theirs, ours in pairs:
            if theirs != ours:
                raise ValueError(
                    f"This state holds `{name}` as {theirs}, where this buffer's codecs give "
                    f"{ours}. Use it with the buffer whose `init` made it."
                )

    def parts(self, name: str) -> Iterator[tuple[int, int]]:
        """The columns that hold the top-level field `name`, each with the role that it has."""
        for i, column in enumerate(self.columns):
            for role, path in enumerate(column.paths):
                if "".join(path[:1]) == name:
                    yield i, role

    def record(self, arrays: StorageArrays, column: int, role: int, at: Position) -> PyTree:
        spec = self.columns[column].holder.record
        entries = self.entries(column, role, spec)
        leaves = [self.table.read(arrays.records, entry, at.env, at.slot) for entry in entries]
        return structure(spec).unflatten(leaves)

    def flag(self, leaves: list[jax.Array], role: str, like: jax.Array) -> jax.Array:
        name = getattr(self.schema.fields, role)
        is_given = name in self.schema.flags
        return leaves[self.schema.numbered[name]] if is_given else jnp.zeros_like(like, bool)

    def _shared(self) -> Iterator[tuple[int, SharedHolder]]:
        for i, column in enumerate(self.columns):
            if isinstance(column.holder, SharedHolder):
                yield i, column.holder

    def _encoded(self, column: Column, role: int, leaves: Any, num_axes: int) -> PyTree:
        value = jax.tree.map(leaves.__getitem__, numbered(self.schema, column.paths[role]))
        return column.transform.encode(value, num_axes)

    def _values(self, column: Column, leaves: list[jax.Array]) -> list[PyTree]:
        return [self._encoded(column, role, leaves, 2) for role in range(len(column.paths))]

    def most_evicted_early(self, num_rows: int) -> int:
        """The most steps of one env that a write can push out before their slots are reused."""
        most = max((holder.most_evicted(num_rows) for _, holder in self._shared()), default=0)
        return min(most, self.length)

    @property
    def always_held(self) -> int:
        """How many of an env's newest steps are kept, however little they share."""
        return min([self.length, *(h.length // h.most_evicted(1) for _, h in self._shared())])

    def has_room(
        self, arrays: StorageArrays, leaves: list[jax.Array], write: WritePlan
    ) -> jax.Array:
        """`[T, E]`, the leading rows of `write` that push no step out."""
        ring = write.before
        fits = write.added <= (ring.length - ring.size)[None]
        for i, holder in self._shared():
            oldest = self.record(arrays, i, 0, ring.each_env(ring.size))
            values = self._values(self.columns[i], leaves)
            fits &= holder.has_room(arrays.held[i], values, write, oldest)
        return fits

    def write(
        self, arrays: StorageArrays, leaves: list[jax.Array], write: WritePlan
    ) -> tuple[StorageArrays, WritePlan, jax.Array]:
        """Stores `[T, E]` steps. Gives too the write less early leavers, and the unshared count."""
        terminated, truncated = (self.flag(leaves, role, write.keep) for role in Marks._fields[:2])
        marks = Marks(terminated, truncated, write.episode_length == 1, write.episode)
        entries = {MARKS: marks.packed()}
        held, unshared = [], jnp.zeros_like(write.keep)
        for i, column in enumerate(self.columns):
            outcome = column.holder.write(arrays.held[i], self._values(column, leaves), write)
            held.append(outcome.arrays)
            for role, record in enumerate(outcome.records):
                entries |= self.entries(i, role, record)
            if outcome.unshared is not None:
                unshared |= outcome.unshared
        at = write.at(write.offset)
        records = self.table.write(arrays.records, entries, at.env, at.slot, write.stored)
        arrays = self.mark_cuts(dataclasses.replace(arrays, records=records, held=held), write)
        return arrays, self._without_early_leavers(arrays, write), count(unshared)

    def mark_cuts(self, arrays: StorageArrays, write: WritePlan) -> StorageArrays:
        """Flags the last step of each episode that `write` ends from outside as truncated."""
        if write.cut is None:
            return arrays
        never = jnp.zeros_like(write.cut)
        marks = Marks(never, ~never, write.episode_length == 1, write.episode)
        at, mask = write.at(write.offset), write.cut & write.survives(write.offset)
        records = self.table.write(arrays.records, {MARKS: marks.packed()}, at.env, at.slot, mask)
        return dataclasses.replace(arrays, records=records)

    def _without_early_leavers(self, arrays: StorageArrays, write: WritePlan) -> WritePlan:
        most = self.most_evicted_early(write.num_rows)
        if not most:
            return write
        size = write.after.size
        oldest = write.after.each_env(size[None] - arange(most)[:, None])
        retained = [
            holder.retains(arrays.held[i], self.record(arrays, i, 0, oldest), oldest.env)
            for i, holder in self._shared()
        ]
        gone = (oldest.age >= 1) & ~functools.reduce(jnp.logical_and, retained)
        return write.shrunk(size - count(gone, 0))

    def rewrite(
        self,
        arrays: StorageArrays,
        name: str,
        leaves: dict[int, jax.Array],
        at: Position,
        mask: jax.Array,
    ) -> StorageArrays:
        """Overwrites one field at the places where `mask` is set, no two of which are the same."""
        records, held = arrays.records, list(arrays.held)
        for i, role in self.parts(name):
            column = self.columns[i]
            value = self._encoded(column, role, leaves, mask.ndim)
            old = self.record(arrays, i, role, at)
            held[i], new = column.holder.rewrite(held[i], old, value, at.env, mask)
            records = self.table.write(records, self.entries(i, role, new), at.env, at.slot, mask)
        return dataclasses.replace(arrays, records=records, held=held)


@dataclasses.dataclass(frozen=True)
class StoredSteps:
    """What views read from. Places that are not stored give junk, never an error."""

    storage: Storage
    arrays: StorageArrays
    ring: Ring
    hidden: frozenset[str] = frozenset()  # Fields that not every step has.

    @property
    def schema(self) -> Schema:
        return self.storage.schema

    def _word(self, at: Position) -> jax.Array:
        return self.storage.table.read(self.arrays.records, MARKS, at.env, at.slot)

    def marks(self, at: Position) -> Marks:
        word, latest = self._word(at), take(self.ring.episode, at.env)
        episodes_since = lax.shift_right_logical(
            (latest << _EPISODE_SHIFT) - (word & -(1 << _EPISODE_SHIFT)), jnp.int32(_EPISODE_SHIFT)
        )
        flags = (word & bit != 0 for bit in (_TERMINATED, _TRUNCATED, _FIRST))
        return Marks(*flags, latest - episodes_since)  # type: ignore[call-arg]

    def field(self, name: str, at: Position) -> PyTree:
        """A top-level field, decoded and led by the shape of `at`."""
        schema, storage = self.schema, self.storage
        if name in schema.flags:
            dtype = schema.spec(schema.numbered[name]).dtype
            return getattr(self.marks(at), schema.flags[name]).astype(dtype)
        leaves: dict[int, jax.Array] = {}
        for i, role in storage.parts(name):
            column = storage.columns[i]
            value = column.read(self.arrays.held[i], storage.record(self.arrays, i, role, at), at)
            positions = jax.tree.leaves(numbered(schema, column.paths[role]))
            leaves.update(zip(positions, jax.tree.leaves(value), strict=True))
        return jax.tree.map(leaves.__getitem__, schema.numbered[name])

    def fields(self, at: Position) -> dict[str, PyTree]:
        """Every top-level field, with None for those that not every step has."""
        names = self.schema.numbered
        return {name: None if name in self.hidden else self.field(name, at) for name in names}

    def has(self, name: str, at: Position) -> jax.Array:
        """Whether the steps `at` have the field `name`."""
        found = jnp.ones_like(at.env, bool)
        for i, role in self.storage.parts(name):
            has = self.storage.columns[i].holder.has(self.storage.record(self.arrays, i, role, at))
            found = found if has is None else found & has
        return found

    def _same_episode(self, word: jax.Array, at: Position) -> jax.Array:
        return self.ring.holds(at) & ((self._word(at) ^ word) >> _EPISODE_SHIFT == 0)

    def run_length(self, at: Position, limit: int) -> jax.Array:
        """How many stored steps of one episode run from `at` on: at least 1, at most `limit`."""
        limit, word = min(limit, self.ring.length), self._word(at)
        if limit <= _SHORT_WINDOW:
            if limit == 1:
                return jnp.ones_like(at.age)
            words = self._word(self.ring.window(at, limit))
            same = (words ^ words[..., :1]) >> _EPISODE_SHIFT == 0
            return sum(
                (int32(same[..., i] & (i < at.age)) for i in range(1, limit)), jnp.ones_like(at.age)
            )
        return 1 + self.ring.platform.largest_where(
            lambda n: self._same_episode(word, self.ring.later(at, n)), limit - 1, word, at
        )

    def earliest_of_episode(self, at: Position) -> Position:
        """The oldest stored step of the episode that each of `at` is in."""
        word, ring = self._word(at), self.ring
        steps_back = ring.platform.largest_where(
            lambda n: self._same_episode(word, ring.later(at, -n)), ring.length - 1, word, at
        )
        return ring.later(at, -steps_back)
