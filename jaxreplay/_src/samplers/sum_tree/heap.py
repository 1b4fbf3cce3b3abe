"""The sum tree for a CPU: narrow, and walked by loops over one array of inner nodes."""

import dataclasses
from typing import Self

import jax.numpy as jnp

from jaxreplay._src.base import Array, Shape, pytree
from jaxreplay._src.base.arrays import arange, loop, put, take
from jaxreplay._src.compute import draws
from jaxreplay._src.compute.platforms import Platform
from jaxreplay._src.samplers.sum_tree.base import SumTree, depth_for
from jaxreplay._src.samplers.sum_tree.beam import Beam
from jaxreplay._src.samplers.sum_tree.rows import (
    as_counted,
    choose_leaf,
    leaf_mass,
    pick,
    row_sum,
    split,
    step_down,
    to_entry,
    to_mass,
)

_WIDEST_ROOT = 32


@pytree
class HeapTree(SumTree):
    """`inner` is int32 `[nodes above the last level, fan-out]`.

    Nodes are numbered from the root, 0, level by level, and row `n` of `inner` holds the children
    of node `n`. The last level has one node for each block. The leaves are an array of their own
    because XLA hands any kernel on a large array to other threads, which costs more than a level.
    """

    @staticmethod
    def shapes(num_leaves: int, platform: Platform) -> tuple[Shape, Shape]:
        """Of `leaves` and of `inner`."""
        fan_out, num_blocks = platform.fan_out, -(-num_leaves // platform.leaf_block)
        depth = depth_for(num_blocks, fan_out)
        num_rows = (fan_out ** (depth - 1) - 1) // (fan_out - 1) + -(-num_blocks // fan_out)
        return (num_blocks, platform.leaf_block), (num_rows, fan_out)

    @classmethod
    def empty(cls, num_leaves: int, platform: Platform) -> Self:
        shapes = cls.shapes(num_leaves, platform)
        leaves, inner = (jnp.zeros(shape, jnp.int32) for shape in shapes)
        return cls(leaves, inner, jnp.zeros((), jnp.float32), platform)

    @property
    def depth(self) -> int:
        return depth_for(len(self.leaves), self.platform.fan_out)

    def _first_node(self, level: int) -> int:
        return int((self.platform.fan_out**level - 1) // (self.platform.fan_out - 1))

    def _num_nodes(self, level: int) -> int:
        return int(-(-len(self.leaves) // self.platform.fan_out ** (self.depth - level)))

    @property
    def top(self) -> int:
        """The deepest level with few nodes. Sampling starts there, as if from a wide root."""
        return max(n for n in range(1, self.depth + 1) if self._num_nodes(n) <= _WIDEST_ROOT)

    def _rows(self, level: int) -> Array:
        first = self._first_node(level)
        return self.inner[first : first + self._num_nodes(level)]

    def _block(self, node: Array) -> Array:
        return jnp.clip(node - self._first_node(self.depth), 0, len(self.leaves) - 1)

    def refresh(self, leaf: Array) -> Self:
        def climb(_: Array, carry: tuple[Array, ...]) -> tuple[Array, ...]:
            inner, node, sums = carry
            parent, column = split(node - 1, self.platform.fan_out)
            inner = put(inner, (parent, column), to_entry(sums))
            return inner, parent, row_sum(to_mass(take(inner, parent)))

        block, _ = self._place(leaf.ravel())
        sums = row_sum(take(self.leaves, block), leaf_mass)
        carry = self.inner, block + self._first_node(self.depth), sums
        # Once a level has fewer nodes than there are changed leaves, recomputing all is less work.
        narrow = max(n for n in range(self.depth) if self._num_nodes(n) <= len(block))
        inner, _, sums = loop(self.depth - narrow, climb, carry, ())
        if narrow:
            node = self._first_node(narrow) + arange(self._num_nodes(narrow))
            carry = inner, node, row_sum(to_mass(take(inner, node)))
            inner, _, sums = loop(narrow, climb, carry, ())
        return dataclasses.replace(self, inner=inner, total=sums[0])

    def _descend(self, seed: Array, interval: list[Array]) -> tuple[Array, Array]:
        def descend(level: Array, carry: tuple[Array, list[Array]]) -> tuple[Array, list[Array]]:
            node, interval = carry
            masses = to_mass(take(self.inner, node))
            child, interval = step_down(masses, draws.word(seed, level), interval)
            return node * self.platform.fan_out + child + 1, interval

        root = to_mass(self._rows(self.top - 1)).ravel()[: self._num_nodes(self.top)]
        root = jnp.broadcast_to(root, (seed.shape[1], len(root)))
        child, interval = step_down(root, draws.word(seed, jnp.int32(self.depth + 1)), interval)
        start = child + self._first_node(self.top), interval
        node, interval = loop(self.depth - self.top, descend, start, (self.inner, seed))
        block, width = self._block(node), self.platform.leaf_block
        leaves = take(self.leaves, block)
        column = choose_leaf(leaves, draws.word(seed, jnp.int32(self.depth)), interval)
        # A gather, not a sum, so that XLA doesn't repeat the choice in each kernel that uses it.
        leaf = pick(block[:, None] * width + arange(width)[None], column)
        return leaf, leaf_mass(pick(leaves, self._place(leaf)[1]))

    def draw_distinct(self, seed: Array) -> Beam:
        size, depth = seed.shape[1], self.depth
        # The search starts below the deepest level whose nodes all fit in the beam.
        top = max(level for level in range(depth) if self._num_nodes(level) <= size)
        beam = Beam.among(self._rows(top), seed, top)

        def descend(i: Array, beam: Beam) -> Beam:
            rows = take(self.inner, jnp.where(beam.mass > 0, beam.node, 0))
            beam = beam.children(rows, seed, top + 1 + i, self.platform)
            return beam._replace(node=jnp.where(beam.mass > 0, beam.node + 1, 0))

        beam = beam._replace(node=beam.node + self._first_node(top + 1))
        beam = loop(depth - top - 1, descend, beam, (self.inner, seed))
        beam = beam._replace(node=self._block(beam.node))
        rows = as_counted(take(self.leaves, beam.node))
        return beam.children(rows, seed, jnp.int32(depth), self.platform).padded(size)
