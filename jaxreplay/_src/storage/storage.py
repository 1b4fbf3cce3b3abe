"""Writes steps into their columns, and reads them back by field."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base import Array, PyTree, pytree, static
from jaxreplay._src.base.arrays import (
    arange,
    count,
    int32,
    select,
    structure,
    take,
    to_bits,
    with_axes,
)
from jaxreplay._src.base.display import Row, array_type
from jaxreplay._src.rings import GridSize, Position, Ring, WritePlan
from jaxreplay._src.steps import FLAGS, Schema, functions_of, show
from jaxreplay._src.storage.columns import Column, numbered
from jaxreplay._src.storage.frame_stream import FrameStream
from jaxreplay._src.storage.holders import AtStarts, RingArrays, Usage
from jaxreplay._src.storage.table import RecordTable

# The table entry with each step's marks, in one int32: its two flags, whether it is an episode's
# first step, and the low 29 bits of that episode's number.
MARKS = (-1, 0, 0)
_TERMINATED, _TRUNCATED, _FIRST, _EPISODE_SHIFT = 1, 2, 4, 3
MARK_BITS = {"terminated": _TERMINATED, "truncated": _TRUNCATED, "first": _FIRST}

# Up to this length, looking at every step of a window costs less than a binary search.
_SHORT_WINDOW = 16

# Names a table entry by three numbers: a column, which of its paths (the "role"), and a leaf of
# that path's record.
Entry = tuple[int, int, int]


class Marks(NamedTuple):
    """What is known about each step's place in its episode."""

    terminated: Array
    truncated: Array
    first: Array
    episode: Array

    @property
    def done(self) -> Array:
        return self.terminated | self.truncated

    def packed(self) -> Array:
        flags = int32(self.terminated) * _TERMINATED + int32(self.truncated) * _TRUNCATED
        return (self.episode << _EPISODE_SHIFT) + int32(self.first) * _FIRST + flags


@pytree
class StorageArrays:
    records: list[Array]
    held: list[PyTree]  # The arrays of each column's holder.
    encodings: tuple[str, ...] = static()  # The dtypes and shapes that each column's codecs give.
    record_names: tuple[str, ...] = static()  # For each array, the fields in it.
    held_names: tuple[str, ...] = static()

    def summary(self) -> list[Row]:
        """What the holders add to a printed state."""
        return [row for each in self.held if isinstance(each, RingArrays) for row in each.summary()]


class Storage:
    """The layout of all the steps. The `StorageArrays` themselves are passed in and out."""

    def __init__(self, schema: Schema, columns: list[Column], size: GridSize, time_major: bool):
        self.schema, self.columns, self.length = schema, columns, size.length
        specs = {MARKS: jax.ShapeDtypeStruct((), jnp.int32)}
        for i, column in enumerate(columns):
            for role in range(len(column.paths)):
                specs |= self.entries(i, role, column.holder.record)
        self.table = RecordTable(specs, size, time_major)

    @staticmethod
    def entries(column: int, role: int, record: PyTree) -> dict[Entry, PyTree]:
        return {(column, role, i): leaf for i, leaf in enumerate(jax.tree.leaves(record))}

    def init(self) -> StorageArrays:
        def name(entry: Entry) -> str:
            column, role, _ = entry
            return "episode flags" if entry == MARKS else show(self.columns[column].paths[role])

        of_records = tuple(", ".join(map(name, group)) for group in self.table.groups)
        held, of_held = [x.holder.init() for x in self.columns], tuple(x.name for x in self.columns)
        return StorageArrays(self.table.init(), held, self._encodings, of_records, of_held)

    @functools.cached_property
    def _encodings(self) -> tuple[str, ...]:
        return tuple(str(jax.tree.map(array_type, column.holder.spec)) for column in self.columns)

    def check(self, arrays: StorageArrays) -> None:
        """Checks the codecs of a state by their output, since functions can't be compared."""
        pairs = zip(self.columns, arrays.encodings, self._encodings, strict=True)
        for column, theirs, ours in pairs:
            if theirs != ours:
                raise ValueError(
                    f"This state holds `{column.name}` as {theirs}, where this buffer's codecs "
                    f"give {ours}. Use it with the buffer whose `init` made it."
                )

    def columns_of_field(self, name: str) -> Iterator[tuple[int, int]]:
        """Yields each column that holds part of a top-level field, and which of its paths does."""
        for i, column in enumerate(self.columns):
            for role, path in enumerate(column.paths):
                if "".join(path[:1]) == name:
                    yield i, role

    def pairs(self, name: str, next_name: str) -> bool:
        """Whether all of two top-level fields is in columns that they share."""
        columns = (self.columns[i] for i, _ in self.columns_of_field(name))
        return all([path[0] for path in x.paths] == [name, next_name] for x in columns)

    def record(self, arrays: StorageArrays, column: int, role: int, at: Position) -> PyTree:
        spec = self.columns[column].holder.record
        entries = self.entries(column, role, spec)
        leaves = [self.table.read(arrays.records, entry, at.env, at.slot) for entry in entries]
        return structure(spec).unflatten(leaves)

    def flag(self, leaves: list[Array], role: str, like: Array) -> Array:
        """Returns a flag of `[T, E]` steps, which is false if they don't have it."""
        name = getattr(self.schema.fields, role)
        if callable(name):
            return jax.vmap(jax.vmap(functools.partial(self.schema.computed_flag, role)))(leaves)
        if name in self.schema.flags:
            return leaves[self.schema.numbered[name]].astype(bool)
        return jnp.zeros_like(like, bool)

    def is_zero_padding(self, leaves: list[Array], like: Array) -> Array:
        """Finds the `[T, E]` rows that are all zeros, if a flag's function is true of those.

        `discount == 0` is. For any other flags, XLA finds this false without reading the rows.
        """
        if not functions_of(self.schema.fields):
            return jnp.zeros_like(like, bool)
        zeros = [jnp.zeros_like(leaf) for leaf in with_axes((1, 1), list(self.schema.leaves))]
        terminated, truncated = (self.flag(zeros, role, like) for role in FLAGS)
        nonzero = (bits.astype(bool).any(range(2, bits.ndim)) for bits in map(to_bits, leaves))
        return (terminated | truncated) & ~functools.reduce(jnp.logical_or, nonzero)

    def _shared(self) -> Iterator[tuple[int, FrameStream]]:
        for i, column in enumerate(self.columns):
            if isinstance(column.holder, FrameStream):
                yield i, column.holder

    def _encoded(self, column: Column, role: int, leaves: PyTree, num_axes: int) -> PyTree:
        value = jax.tree.map(leaves.__getitem__, numbered(self.schema, column.paths[role]))
        return column.transform.encode(value, num_axes)

    def _values(self, column: Column, leaves: list[Array]) -> list[PyTree]:
        return [self._encoded(column, role, leaves, 2) for role in range(len(column.paths))]

    def most_evicted_early(self, num_rows: int) -> int:
        """The most steps of one env that a write can evict before their slots are reused."""
        most = max((holder.most_evicted(num_rows) for _, holder in self._shared()), default=0)
        return min(most, self.length)

    @property
    def always_held(self) -> int:
        """How many of an env's newest steps are sure to be kept, even if they share no frames."""
        return min([self.length, *(holder.always_held for _, holder in self._shared())])

    def has_room(self, arrays: StorageArrays, leaves: list[Array], plan: WritePlan) -> Array:
        """Returns `[T, E]`, true for the rows that can be added without evicting a step."""
        ring = plan.before
        fits = plan.added <= (ring.length - ring.size)[None]
        for i, holder in self._shared():
            oldest = self.record(arrays, i, 0, ring.each_env(ring.size))
            values = self._values(self.columns[i], leaves)
            fits &= holder.has_room(arrays.held[i], values, plan, oldest)
        return fits

    def _usage(self, arrays: StorageArrays, at: Position) -> Iterator[Usage]:
        for i, holder in self._shared():
            yield from holder.usage(arrays.held[i], self.record(arrays, i, 0, at), at.env)

    def episode_begins(self, arrays: StorageArrays, ring: Ring) -> list[Array]:
        """For each ring of shared entries, `[E]`: where those of the episode in progress begin."""
        return [usage.begin for usage in self._usage(arrays, ring.each_env(ring.episode_steps))]

    def write(
        self, arrays: StorageArrays, leaves: list[Array], plan: WritePlan, begins: list[Array]
    ) -> tuple[StorageArrays, WritePlan, Array]:
        """Stores `[T, E]` steps. Given `episode_begins`, it also computes `WritePlan.outgrown`.

        Returns the new arrays, the plan without the steps evicted early, and the number of steps
        whose observation could not share frames with the one before.
        """
        marks = Marks(plan.terminated, plan.truncated, plan.episode_length == 1, plan.episode)
        only_marks = None
        if plan.cut is not None and plan.num_rows == 1:
            # A masked-out row points at the step before it, so one scatter can mark that one too.
            terminated, truncated = plan.terminated & plan.keep, plan.truncated | plan.cut
            marks = marks._replace(terminated=terminated, truncated=truncated)
            only_marks = plan.cut & plan.survives(plan.offset)
        entries = {MARKS: marks.packed()}
        held, usage, unshared = [], list[Usage](), jnp.zeros_like(plan.keep)
        for i, column in enumerate(self.columns):
            outcome = column.holder.write(arrays.held[i], self._values(column, leaves), plan)
            held.append(outcome.arrays)
            usage += outcome.usage
            for role, record in enumerate(outcome.records):
                entries |= self.entries(i, role, record)
            if outcome.unshared is not None:
                unshared |= outcome.unshared
        at = plan.at(plan.offset)
        records = self.table.write(arrays.records, entries, *at[:2], plan.stored, only_marks)
        arrays = dataclasses.replace(arrays, records=records, held=held)
        arrays = self.mark_cuts(arrays, plan) if only_marks is None else arrays
        if begins:
            pairs = zip(usage, begins, strict=True)
            over = (x.end - plan.at_episode_start(x.begin, begin) > x.room for x, begin in pairs)
            plan = dataclasses.replace(plan, outgrown=functools.reduce(jnp.logical_or, over))
        return arrays, self._evict_steps_missing_frames(arrays, plan), count(unshared)

    def mark_cuts(self, arrays: StorageArrays, plan: WritePlan) -> StorageArrays:
        """Flags as truncated the last step of each episode that ends without a flag."""
        if plan.cut is None:
            return arrays
        never = jnp.zeros_like(plan.cut)
        marks = Marks(never, ~never, plan.episode_length == 1, plan.episode)
        at, mask = plan.at(plan.offset), plan.cut & plan.survives(plan.offset)
        records = self.table.write(arrays.records, {MARKS: marks.packed()}, at.env, at.slot, mask)
        return dataclasses.replace(arrays, records=records)

    def _evict_steps_missing_frames(self, arrays: StorageArrays, plan: WritePlan) -> WritePlan:
        most = self.most_evicted_early(plan.num_rows)
        if not most:
            return plan
        size = plan.after.size
        oldest = plan.after.each_env(size[None] - arange(most)[:, None])
        gone = (oldest.age >= 1) & ~self._retains(arrays, oldest)
        return plan.shrunk(size - count(gone, 0))

    def _retains(self, arrays: StorageArrays, at: Position) -> Array:
        """Whether the holders still have all that the steps `at` point to."""
        retained = (usage.end - usage.begin <= usage.room for usage in self._usage(arrays, at))
        return functools.reduce(jnp.logical_and, retained, jnp.ones_like(at.env, bool))

    def num_retained(self, arrays: StorageArrays, ring: Ring) -> Array:
        """Returns `[E]`, how many of the ring's newest steps the holders have all the values of."""

        def has_step(age: Array) -> Array:
            return (age <= ring.size) & self._retains(arrays, ring.each_env(age))

        return ring.platform.largest_where(has_step, ring.length, ring.size, ring.cursor)

    def rewrite(
        self, arrays: StorageArrays, name: str, leaves: dict[int, Array], at: Position, mask: Array
    ) -> StorageArrays:
        """Overwrites one field of the steps `at` where `mask` is true. No step may repeat."""
        records, held = arrays.records, list(arrays.held)
        for i, role in self.columns_of_field(name):
            column = self.columns[i]
            value = self._encoded(column, role, leaves, mask.ndim)
            old = self.record(arrays, i, role, at)
            held[i], new = column.holder.rewrite(held[i], old, value, at.env, mask)
            records = self.table.write(records, self.entries(i, role, new), at.env, at.slot, mask)
        return dataclasses.replace(arrays, records=records, held=held)


@dataclasses.dataclass(frozen=True)
class StoredSteps:
    """What views read from. Reading a step that isn't stored returns arbitrary values."""

    storage: Storage
    arrays: StorageArrays
    ring: Ring
    hidden: frozenset[str] = frozenset()  # Fields that are stored only at some steps.

    @property
    def schema(self) -> Schema:
        return self.storage.schema

    def _word(self, at: Position) -> Array:
        return self.storage.table.read(self.arrays.records, MARKS, at.env, at.slot)

    def marks(self, at: Position) -> Marks:
        word, latest = self._word(at), take(self.ring.episode, at.env)
        difference = (latest << _EPISODE_SHIFT) - (word & -(1 << _EPISODE_SHIFT))
        episodes_since = lax.shift_right_logical(difference, jnp.int32(_EPISODE_SHIFT))
        flags = (word & bit != 0 for bit in MARK_BITS.values())
        return Marks(*flags, latest - episodes_since)  # type: ignore[call-arg]

    def field(self, name: str, at: Position, ahead: Array | None = None) -> PyTree:
        """Returns a top-level field, decoded, with the leading shape of `at`.

        Where `ahead` is true, it returns the field that `Storage.pairs` with it instead.
        """
        schema, storage = self.schema, self.storage
        if name in schema.flags:
            return self.flag_field(name, self.marks(at))
        leaves: dict[int, Array] = {}
        for i, role in storage.columns_of_field(name):
            column, record = storage.columns[i], storage.record(self.arrays, i, role, at)
            if ahead is not None:
                record = select(ahead, storage.record(self.arrays, i, 1, at), record)
            value = column.read(self.arrays.held[i], record, at)
            positions = jax.tree.leaves(numbered(schema, column.paths[role]))
            leaves.update(zip(positions, jax.tree.leaves(value), strict=True))
        return jax.tree.map(leaves.__getitem__, schema.numbered[name])

    def flag_field(self, name: str, marks: Marks) -> Array:
        """Returns a flag's field for steps with these marks, in the dtype that it was added in."""
        dtype = self.schema.spec(self.schema.numbered[name]).dtype
        return getattr(marks, self.schema.flags[name]).astype(dtype)

    def fields(self, at: Position) -> dict[str, PyTree]:
        """Returns every top-level field, with None for those stored only at some steps."""
        names = self.schema.numbered
        return {name: None if name in self.hidden else self.field(name, at) for name in names}

    def has(self, name: str, at: Position) -> Array:
        """Whether the steps `at` have the field `name`."""
        found = jnp.ones_like(at.env, bool)
        for i, role in self.storage.columns_of_field(name):
            if isinstance(self.storage.columns[i].holder, AtStarts):
                found &= self.storage.record(self.arrays, i, role, at) >= 0
        return found

    def _same_episode(self, word: Array, at: Position) -> Array:
        return self.ring.holds(at) & ((self._word(at) ^ word) >> _EPISODE_SHIFT == 0)

    def run_length(self, at: Position, limit: int) -> Array:
        """Counts the stored steps from `at` to its episode's end: at least 1, at most `limit`."""
        limit, word = min(limit, self.ring.length), self._word(at)
        if limit <= _SHORT_WINDOW:
            if limit == 1:
                return jnp.ones_like(at.age)
            words = self._word(self.ring.window(at, limit))
            same = (words ^ words[..., :1]) >> _EPISODE_SHIFT == 0
            later = (int32(same[..., i] & (i < at.age)) for i in range(1, limit))
            return sum(later, jnp.ones_like(at.age))
        return 1 + self.ring.platform.largest_where(
            lambda n: self._same_episode(word, self.ring.later(at, n)), limit - 1, word, at
        )

    def steps_before(self, at: Position, limit: int) -> Array:
        """Counts the stored steps of the same episode that precede `at`, up to `limit`."""
        word, ring = self._word(at), self.ring
        limit = min(limit, ring.length - 1)
        return ring.platform.largest_where(
            lambda n: self._same_episode(word, ring.later(at, -n)), limit, word, at
        )

    def earliest_of_episode(self, at: Position) -> Position:
        """Returns the oldest stored step of the episode that each of `at` is in."""
        return self.ring.later(at, -self.steps_before(at, self.ring.length))
