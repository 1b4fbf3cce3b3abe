"""The sum tree for a CPU: narrow, and walked by loops over one array of inner nodes."""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src import draws
from jaxreplay._src.arrays import arange, loop, put, take
from jaxreplay._src.platforms import Platform
from jaxreplay._src.settings import pytree
from jaxreplay._src.sum_tree.base import SumTree, depth_for
from jaxreplay._src.sum_tree.beam import Beam
from jaxreplay._src.sum_tree.rows import pick, row_sum, split, step_down, to_entry, to_mass

_WIDEST_ROOT = 32


@pytree
class HeapTree(SumTree):
    """`inner` is int32 `[nodes above the last level, fan-out]`.

    Nodes are numbered from the root, 0, level by level, and row `n` of `inner` holds the children
    of node `n`. The last level has one node for each block. The leaves are an array of their own
    because XLA hands any kernel on a large array to other threads, which costs more than a level.

    The first few levels are not used: the deepest level of up to 32 nodes acts as one wide root.
    """

    @classmethod
    def empty(cls, num_leaves: int, platform: Platform) -> Self:
        fan_out, num_blocks = platform.fan_out, -(-num_leaves // platform.leaf_block)
        depth = depth_for(num_blocks, fan_out)
        num_rows = (fan_out ** (depth - 1) - 1) // (fan_out - 1) + -(-num_blocks // fan_out)
        leaves = jnp.zeros((num_blocks, platform.leaf_block), jnp.int32)
        inner = jnp.zeros((num_rows, fan_out), jnp.int32)
        return cls(leaves, inner, jnp.zeros((), jnp.float32), platform)

    @property
    def _depth(self) -> int:
        return depth_for(len(self.leaves), self.platform.fan_out)

    def _first_node(self, level: int) -> int:
        return int((self.platform.fan_out**level - 1) // (self.platform.fan_out - 1))

    def _num_nodes(self, level: int) -> int:
        return int(-(-len(self.leaves) // self.platform.fan_out ** (self._depth - level)))

    @property
    def _top(self) -> int:
        """The level whose nodes are the children of the root."""
        return max(n for n in range(1, self._depth + 1) if self._num_nodes(n) <= _WIDEST_ROOT)

    def _rows(self, inner: jax.Array, level: int) -> jax.Array:
        return inner[self._first_node(level) : self._first_node(level) + self._num_nodes(level)]

    def _root(self, inner: jax.Array) -> jax.Array:
        """`[1, n]`, the entries for those nodes."""
        return self._rows(inner, self._top - 1).reshape(1, -1)[:, : self._num_nodes(self._top)]

    def _block(self, node: jax.Array) -> jax.Array:
        return jnp.clip(node - self._first_node(self._depth), 0, len(self.leaves) - 1)

    def refresh(self, leaf: jax.Array) -> Self:
        def climb(_: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            inner, node = carry
            parent, column = split(node - 1, self.platform.fan_out)
            sums = row_sum(to_mass(take(inner, node)))
            return put(inner, (parent, column), to_entry(sums)), parent

        block, _ = self._place(leaf.ravel())
        parent, column = split(block + self._first_node(self._depth) - 1, self.platform.fan_out)
        sums = row_sum(to_mass(take(self.leaves, block)))
        carry = put(self.inner, (parent, column), to_entry(sums)), parent
        # Where a level has fewer nodes than there are leaves, adding up all of them is less work.
        narrow = [n for n in range(self._top, self._depth) if self._num_nodes(n) <= len(block)]
        inner, _ = loop(self._depth - self._top - len(narrow), climb, carry, ())
        rows = self._rows(inner, max(narrow, default=0))
        for level in reversed(narrow):
            sums, fan_out = to_entry(row_sum(to_mass(rows))), self.platform.fan_out
            rows = jnp.pad(sums, (0, -len(sums) % fan_out)).reshape(-1, fan_out)
            inner = lax.dynamic_update_slice_in_dim(inner, rows, self._first_node(level - 1), 0)
        return dataclasses.replace(self, inner=inner, total=row_sum(to_mass(self._root(inner)))[0])

    def _descend(self, seed: jax.Array, interval: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        def descend(
            level: jax.Array, carry: tuple[jax.Array, list[jax.Array]]
        ) -> tuple[jax.Array, list[jax.Array]]:
            node, interval = carry
            masses = to_mass(take(self.inner, node))
            child, interval = step_down(masses, draws.word(seed, level), interval)
            return node * self.platform.fan_out + child + 1, interval

        root = to_mass(self._root(self.inner))
        root = jnp.broadcast_to(root, (seed.shape[1], root.shape[1]))
        child, interval = step_down(root, draws.word(seed, jnp.int32(self._depth + 1)), interval)
        start = child + self._first_node(self._top), interval
        node, interval = loop(self._depth - self._top, descend, start, (self.inner, seed))
        block, width = self._block(node), self.platform.leaf_block
        masses = to_mass(take(self.leaves, block))
        column, _ = step_down(masses, draws.word(seed, jnp.int32(self._depth)), interval)
        # Picked, not computed, so that XLA doesn't repeat the choice in each kernel that uses it.
        leaf = pick(block[:, None] * width + arange(width)[None], column)
        return leaf, pick(masses, self._place(leaf)[1])

    def draw_distinct(self, seed: jax.Array) -> Beam:
        size, depth = seed.shape[1], self._depth
        # The search begins among the children of the deepest level that fits the beam whole.
        fitting = [level for level in range(self._top, depth) if self._num_nodes(level) <= size]
        top = max(fitting, default=self._top - 1)
        rows = self._rows(self.inner, top) if fitting else self._root(self.inner)
        beam = Beam.among(rows, seed, top)

        def descend(i: jax.Array, beam: Beam) -> Beam:
            rows = take(self.inner, jnp.where(beam.mass > 0, beam.node, 0))
            beam = beam.children(rows, seed, top + 1 + i, self.platform)
            return beam._replace(node=jnp.where(beam.mass > 0, beam.node + 1, 0))

        beam = beam._replace(node=beam.node + self._first_node(top + 1))
        beam = loop(depth - top - 1, descend, beam, (self.inner, seed))
        beam = beam._replace(node=self._block(beam.node))
        rows = take(self.leaves, beam.node)
        return beam.children(rows, seed, jnp.int32(depth), self.platform).padded(size)
