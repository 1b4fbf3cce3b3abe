"""Describes a state to the kernel, as the structs of `kernel/c/arguments.h`."""

import math

import chex
import numpy as np

from jaxreplay._src.buffer.engine import Engine
from jaxreplay._src.buffer.state import State
from jaxreplay._src.kernel.calls import Address, Call, Members, Operand
from jaxreplay._src.rings.starts import BootstrappedWindows, CrossingWindows
from jaxreplay._src.samplers.sum_tree.heap import HeapTree
from jaxreplay._src.storage.storage import MARKS, Entry

_CURSORS = ("end", "end_wraps", "cursor", "size", "episode", "episode_steps")


class StateMembers:
    """Passes a state's arrays to one call, which may change its `steps` and its `priorities`."""

    def __init__(
        self,
        call: Call,
        engine: Engine,
        state: State,
        *,
        steps: bool = False,
        priorities: bool = False,
    ):
        self._call, self._engine, self._state = call, engine, state
        self._writes_steps, self._writes_priorities = steps, priorities
        self.storage = engine.storage(state)
        # Each leaf but the flags is a column of its own, since there are no codecs.
        numbers = {path: i for i, path in enumerate(state.schema.paths)}
        columns = enumerate(self.storage.columns)
        self.entries = {numbers[column.paths[0]]: (i, 0, 0) for i, column in columns}

    def _for_each_env(self, array: Operand, size: int = 1) -> Address:
        size *= self._engine.num_envs
        return self._call.address(array, size, np.int32, is_written=self._writes_steps)

    def scalar(self, array: Operand, dtype: type = np.float32) -> Address:
        """Passes a scalar of the sampler's, or a counter."""
        return self._call.address(array, 1, dtype, is_written=self._writes_priorities)

    def records(self, array: int) -> Address:
        """Passes one array of the table."""
        spec = self.storage.table.specs[array]
        records = self._state.arrays.records[array]
        return self._call.address(records, spec.size, spec.dtype, is_written=self._writes_steps)

    def column(self, entry: Entry) -> Members:
        """Where a table entry is, as the first members of a `Column`."""
        place = self.storage.table.bytes_of(entry)
        return {
            "stored": self.records(place.array).plus(place.offset),
            "env_stride": place.env_stride,
            "slot_stride": place.slot_stride,
            "size": place.size,
        }

    def shared(self, *, with_marks: bool = True) -> dict[str, Members]:
        """The members that every operation has."""
        ring = self._state.ring
        rings: dict[str, object] = {x: self._for_each_env(getattr(ring, x)) for x in _CURSORS}
        rings |= {"num_envs": self._engine.num_envs, "length": self._engine.length}
        if with_marks:
            marks = self.column(MARKS)
            rings |= {"marks": marks["stored"], "record_words": marks["slot_stride"] // 4}
        return {"rings": rings, "starts": self._starts(), "tree": self._tree()}

    def _starts(self) -> Members:
        starts, listed = self._engine.starts, self._state.listed
        members: dict[str, object] = {
            "window": starts.length,
            "stride": starts.stride,
            "before": starts.before,
            "crosses_episodes": isinstance(starts, CrossingWindows),
            "bootstraps": isinstance(starts, BootstrappedWindows),
        }
        if listed is not None:
            members["listed_t"] = self._for_each_env(listed.t, self._engine.length)
            members["listed_position"] = self._for_each_env(listed.position, self._engine.length)
            members["listed_head"] = self._for_each_env(listed.head)
            members["listed_count"] = self._for_each_env(listed.count)
        return members

    def _tree(self) -> Members:
        if (priorities := self._state.sampler_state) is None:
            return {}
        capacity, tree = self._engine.num_envs * self._engine.length, priorities.tree
        shapes = HeapTree.shapes(capacity, tree.platform)
        leaves, inner = (
            self._call.address(x, math.prod(shape), np.int32, is_written=self._writes_priorities)
            for x, shape in zip((tree.leaves, tree.inner), shapes, strict=True)
        )
        chex.assert_shape(tree.leaves, shapes[0])
        # Only a write of steps may change the rule, which a new state takes from its first.
        alpha, eps = (
            self._call.address(x, 1, np.float32, is_written=self._writes_steps)
            for x in (priorities.rule.alpha, priorities.rule.eps)
        )
        return {
            "leaves": leaves,
            "inner": inner,
            "total": self.scalar(tree.total),
            "num_blocks": len(tree.leaves),
            "depth": tree.depth,
            "top": tree.top,
            "largest": self.scalar(priorities.largest),
            "alpha": alpha,
            "eps": eps,
        }
