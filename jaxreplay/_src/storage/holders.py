"""Holders, which decide where the encoded values of a column are kept.

A holder turns each value into a record, which the storage keeps in the step's own slot. The plain
holder's record is the value itself. One with arrays of its own makes the record point into them.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, PyTree, pytree
from jaxreplay._src.base.arrays import from_bits, take, to_bits, with_axes, wrap, zeroed
from jaxreplay._src.base.display import Row
from jaxreplay._src.compute import after
from jaxreplay._src.rings import GridSize, Position, WritePlan
from jaxreplay._src.storage.part import Saved, nothing_to_save
from jaxreplay._src.storage.table import RecordTable


class Usage(NamedTuple):
    """Where some steps are in a ring of entries that they share. Positions count modulo 2^32."""

    begin: Array  # The position of each step's first entry.
    end: Array  # The next entry's position: now, or in a write after the step's own row.
    room: int  # How many of the newest entries can be read.


class Written(NamedTuple):
    """The result of writing `[T, E]` values."""

    arrays: PyTree
    records: list[PyTree]  # One for each of the column's paths.
    unshared: Array | None = None  # [T, E], true where a step should have shared, but didn't.
    usage: tuple[Usage, ...] = ()


class Holder:
    """Keeps each value in its step's slot. Subclasses keep it in arrays of their own.

    In a checkpoint, the head has what is kept once for each env, and each chunk has a range of
    ages. Every saved array has the env axis first. Loading starts from the arrays of `init`.
    """

    def __init__(self, spec: PyTree, size: GridSize):
        self.spec, self.size, self.num_envs, self.length = spec, size, size.num_envs, size.length

    @property
    def record(self) -> PyTree:
        """The shapes and dtypes of one step's record."""
        return self.spec

    @property
    def stored(self) -> PyTree:
        """The shapes and dtypes of what one env stores."""
        return with_axes((self.length,), self.spec)

    def check_holds(self, item_steps: int) -> None:
        """Raises if there is too little room for an item of this many steps."""

    def init(self) -> PyTree:
        """Returns the holder's own arrays, empty."""
        return None

    def write(self, arrays: PyTree, values: list[PyTree], plan: WritePlan) -> Written:
        """Stores `[T, E]` values, given for each of the column's paths."""
        return Written(arrays, values)

    def read(self, arrays: PyTree, record: PyTree, env: Array) -> PyTree:
        """Returns the values that the records stand for."""
        return record

    def rewrite(
        self, arrays: PyTree, record: PyTree, value: PyTree, env: Array, mask: Array
    ) -> tuple[PyTree, PyTree]:
        """Replaces values. Returns the arrays, and the new records or None if they are the same."""
        return arrays, value

    def save_head(self, arrays: PyTree, oldest: PyTree, num_steps: Array) -> Saved:
        """What to save once for each env, given its oldest step's record.

        Chunks cover the ages of the stored steps. To get older ones too, return their number under
        a name that begins with `num_entries`.
        """
        return {}

    def load_head(self, arrays: PyTree, saved: Saved) -> PyTree:
        return arrays

    def save_chunk(self, arrays: PyTree, head: Saved, at: Position) -> Saved:
        """What to save of the holder's own arrays for the `[E, width]` ages of `at`."""
        return nothing_to_save(self, arrays)

    def load_chunk(self, arrays: PyTree, saved: Saved, at: Position) -> PyTree:
        return arrays

    def shrinking(self, arrays: PyTree, saved_steps: int | None) -> PyTree:
        """Prepares to load a checkpoint of longer rings, of `saved_steps`. None ends that."""
        return arrays

    def save_record(self, arrays: PyTree, record: PyTree, at: Position) -> Saved:
        """The records of the steps `at`, in terms that don't depend on the capacity."""
        return {"values": jax.tree.map(to_bits, record)}

    def load_record(self, saved: Saved, at: Position) -> PyTree:
        return _from_bits(saved["values"], self.spec)


def _from_bits(bits: PyTree, spec: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf, like: from_bits(leaf, like.dtype), bits, spec)


@pytree
class RingArrays:
    values: list[Array]
    cursor: Array  # [E], the slot of each env's next entry.

    @property
    def large_arrays(self) -> list[Array]:
        return self.values

    @property
    def results_of_write(self) -> PyTree:
        return self.cursor

    def summary(self) -> list[Row]:
        """What a printed state says about these arrays."""
        return []


class RingHolder(Holder):
    """A holder with a ring of entries for each env. A record is one int32 that points into it.

    Checkpoints locate entries as they do steps, by age: the newest has age 1.
    """

    record = jax.ShapeDtypeStruct((), jnp.int32)

    def __init__(self, spec: PyTree, size: GridSize, entry: PyTree = None):
        """An entry is an encoded value, unless `entry` gives other shapes and dtypes."""
        super().__init__(spec, size)
        self.entry = spec if entry is None else entry
        self.table = RecordTable.of_tree(self.entry, size)

    def _entries_at(self, arrays: RingArrays, env: Array, slot: Array) -> PyTree:
        return self.table.read_tree(arrays.values, self.entry, env, slot)

    def save_chunk(self, arrays: RingArrays, head: Saved, at: Position) -> Saved:
        slot = wrap(take(arrays.cursor, at.env) - jnp.minimum(at.age, self.length), self.length)
        bits = jax.tree.map(to_bits, self._entries_at(arrays, at.env, slot))
        return {"entries": zeroed(at.age <= head["num_entries"][:, None], bits)}

    def load_chunk(self, arrays: RingArrays, saved: Saved, at: Position) -> RingArrays:
        place = at.env, jnp.maximum(self.length - at.age, 0), at.age <= self.length
        values = self.table.write_tree(
            arrays.values, _from_bits(saved["entries"], self.entry), *place
        )
        return dataclasses.replace(arrays, values=values)


class AtStarts(RingHolder):
    """Holds a value only for every `stride`-th step. The record is its slot, or -1 for none."""

    def __init__(self, spec: PyTree, steps: GridSize, stride: int):
        super().__init__(spec, steps._replace(length=-(-steps.length // stride)))
        self.stride = stride

    def init(self) -> RingArrays:
        return RingArrays(self.table.init(), jnp.zeros(self.num_envs, jnp.int32))

    def write(self, arrays: RingArrays, values: list[PyTree], plan: WritePlan) -> Written:
        on_stride = (plan.before.phase(self.stride)[None] + plan.offset) % self.stride == 0
        is_start = plan.keep & on_stride
        added = self.size.platform.running_sum(is_start)
        slot = wrap(arrays.cursor[None] + added - 1, self.length)
        env = plan.at(plan.offset).env
        stored = self.table.write_tree(arrays.values, values[0], env, slot, is_start & plan.stored)
        cursor = wrap(arrays.cursor + added[-1], self.length)
        return Written(RingArrays(stored, cursor), [jnp.where(is_start, slot, -1)])

    def read(self, arrays: RingArrays, record: Array, env: Array) -> PyTree:
        return self._entries_at(arrays, env, jnp.maximum(record, 0))

    def rewrite(
        self, arrays: RingArrays, record: Array, value: PyTree, env: Array, mask: Array
    ) -> tuple[RingArrays, None]:
        values = self.table.write_tree(arrays.values, value, env, record, mask & (record >= 0))
        # The next add overwrites records, so it must wait until all of these have been read.
        return RingArrays(values, after(record.min(), arrays.cursor)), None

    def save_head(self, arrays: RingArrays, oldest: Array, num_steps: Array) -> Saved:
        return {"num_entries": (num_steps + self.stride - 1) // self.stride}

    def save_record(self, arrays: RingArrays, record: Array, at: Position) -> Saved:
        age = wrap(take(arrays.cursor, at.env) - record - 1, self.length) + 1
        return {"entry_age": jnp.where(record < 0, 0, age)}

    def load_record(self, saved: Saved, at: Position) -> Array:
        return jnp.where(saved["entry_age"] == 0, -1, self.length - saved["entry_age"])
