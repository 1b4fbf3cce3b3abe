"""The sum tree for an accelerator: wide, with an array for each level.

A kernel can't read the array that it scatters into. With the levels apart, one kernel both adds up
rows of one level and writes their sums into the next.
"""

import dataclasses
import math
from typing import Self

import jax.numpy as jnp

from jaxreplay._src.base import Array, pytree
from jaxreplay._src.base.arrays import put, take
from jaxreplay._src.compute import draws
from jaxreplay._src.compute.platforms import Platform
from jaxreplay._src.samplers.sum_tree.base import SumTree, depth_for
from jaxreplay._src.samplers.sum_tree.beam import Beam
from jaxreplay._src.samplers.sum_tree.rows import (
    as_counted,
    choose_leaf,
    leaf_mass,
    row_sum,
    split,
    step_down,
    to_entry,
    to_mass,
)

_SMALL_LEVEL = 2**17  # Entries.


@pytree
class LevelTree(SumTree):
    """`inner` lists int32 `[nodes, fan-out]` arrays, from the root down.

    Entry `n` of one level, counted along its rows, is the sum of row `n` of the next.
    """

    @classmethod
    def empty(cls, num_leaves: int, platform: Platform) -> Self:
        fan_out, num_blocks = platform.fan_out, -(-num_leaves // platform.leaf_block)
        sizes = [-(-num_blocks // fan_out**n) for n in range(depth_for(num_blocks, fan_out), 0, -1)]
        inner = [jnp.zeros((platform.whole_tiles(size), fan_out), jnp.int32) for size in sizes]
        leaves = jnp.zeros((platform.whole_tiles(num_blocks), platform.leaf_block), jnp.int32)
        return cls(leaves, inner, jnp.zeros((), jnp.float32), platform)

    @property
    def large_arrays(self) -> list[Array]:
        # A small level is rewritten entirely on purpose, so that is not an unwanted copy.
        wide = (level for level in self.inner if math.prod(level.shape[-2:]) > _SMALL_LEVEL)
        return [self.leaves, *wide]

    def _sums(self, level: Array, row: Array | None = None) -> Array:
        """Adds up some rows of a level, or all, as entries for the level above."""
        rows = level if row is None else take(level, row)
        return to_entry(
            row_sum(rows, leaf_mass) if level is self.leaves else row_sum(to_mass(rows))
        )

    def refresh(self, leaf: Array) -> Self:
        below, (row, _), inner = self.leaves, self._place(leaf.ravel()), list(self.inner)
        for depth, level in reversed(list(enumerate(inner))):
            parent, column = split(row, self.platform.fan_out)
            if len(below) <= len(row):  # Adding up every row is then less work.
                sums = self._sums(below)[: level.size]
                below = jnp.pad(sums, (0, level.size - len(sums))).reshape(level.shape)
            else:
                below = put(level, (parent, column), self._sums(below, row))
            inner[depth], row = below, parent
        return dataclasses.replace(self, inner=inner, total=row_sum(to_mass(below[0])))

    def _descend(self, seed: Array, interval: list[Array]) -> tuple[Array, Array]:
        node = jnp.zeros(seed.shape[1], jnp.int32)
        for depth, level in enumerate(self.inner):
            masses = to_mass(take(level, node))
            child, interval = step_down(masses, draws.word(seed, jnp.int32(depth)), interval)
            node, interval = self.platform.computed_once((node * level.shape[1] + child, interval))
        words = draws.word(seed, jnp.int32(len(self.inner)))
        node = node * self.leaves.shape[1] + choose_leaf(take(self.leaves, node), words, interval)
        # Otherwise a later kernel might read the leaves again, after they should be overwritten.
        return self.platform.computed_once((node, self.masses(node)))

    def draw_distinct(self, seed: Array) -> Beam:
        size, levels = seed.shape[1], [self.inner[0][:1], *self.inner[1:], self.leaves]
        # The search starts below the deepest level whose nodes all fit in the beam.
        top = max(depth for depth, level in enumerate(levels) if len(level) <= size)

        def counted(depth: int, rows: Array) -> Array:
            return as_counted(rows) if depth == len(self.inner) else rows

        beam = Beam.among(counted(top, levels[top]), seed, top)
        for depth in range(top + 1, len(levels)):
            rows = take(levels[depth], jnp.where(beam.mass > 0, beam.node, 0))
            beam = beam.children(counted(depth, rows), seed, jnp.int32(depth), self.platform)
        return beam.padded(size)
