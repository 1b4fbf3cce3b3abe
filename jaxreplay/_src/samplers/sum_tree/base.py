"""The leaves of a sum tree, and what its inner nodes must provide.

Parents are always recomputed from their children, never adjusted by a difference, so rounding
errors don't add up and an emptied subtree has a sum of exactly zero.

XLA copies an array unless its next write depends on every read of it. So a draw reads the tree
only on its way down, and takes the drawn masses from there. A write waits for `total`, which
depends on all that the last `refresh` read.
"""

import abc
import dataclasses
from typing import Self

import chex
import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, PyTree, static
from jaxreplay._src.base.arrays import arange, put, put_distinct, take
from jaxreplay._src.base.jax_internals import NO_WRAPPING
from jaxreplay._src.compute import after
from jaxreplay._src.compute.platforms import Platform
from jaxreplay._src.samplers.sum_tree.beam import Beam
from jaxreplay._src.samplers.sum_tree.rows import PENDING, leaf_mass, split


@dataclasses.dataclass(frozen=True)
class SumTree(abc.ABC):
    leaves: Array  # int32 [blocks, leaves in a block]
    inner: PyTree
    total: Array  # float32 []
    platform: Platform = static()

    @property
    def large_arrays(self) -> list[Array]:
        return jax.tree.leaves((self.leaves, self.inner))

    def _place(self, leaf: Array) -> tuple[Array, Array]:
        return split(leaf, self.platform.leaf_block)

    def entries(self, leaf: Array) -> Array:
        return take(self.leaves, self._place(leaf))

    def masses(self, leaf: Array) -> Array:
        return leaf_mass(self.entries(leaf))

    @property
    def every_leaf(self) -> Array:
        """The number of each entry of `leaves`. The last may be padding, which must stay zero."""
        return arange(self.leaves.size).reshape(self.leaves.shape)

    def with_leaves(self, leaves: Array) -> Self:
        """Replaces all the leaves, and recomputes all the sums."""
        return dataclasses.replace(self, leaves=leaves).refresh(self.every_leaf[:, 0])

    def set(self, leaf: Array, entry: Array | int, mask: Array) -> Self:
        """Sets leaves, none of them twice. The sums are out of date until `refresh`."""
        chex.assert_equal_shape([leaf, mask])
        leaves = put_distinct(self.leaves, self._place(leaf), entry, after(self.total, mask))
        return dataclasses.replace(self, leaves=leaves)

    def set_largest(self, leaf: Array, entry: Array, mask: Array) -> Self:
        """Like `set`, but a leaf may appear twice, and then gets the larger entry."""
        chex.assert_equal_shape([leaf, entry, mask])
        block, column = self._place(leaf)
        place = jnp.where(after(self.total, mask), block, len(self.leaves)), column
        cleared = put(self.leaves, place, PENDING)
        leaves = cleared.at[place].max(entry, mode="drop", **NO_WRAPPING)
        return dataclasses.replace(self, leaves=leaves)

    @abc.abstractmethod
    def refresh(self, leaf: Array) -> Self:
        """Recomputes the ancestors of `leaf`, which may include repeats and unchanged leaves."""

    def draw(self, seed: Array, stratum: Array | None) -> tuple[Array, Array]:
        """Samples `[B]` leaves, and returns them with their masses, zero only in an empty tree.

        Each level takes fresh random bits, since one float32 can't tell a million leaves apart.
        With `stratum`, row `i` samples from part `stratum[i]` of `B` equal parts of the total. That
        interval is narrowed to the chosen child at each level.
        """
        chex.assert_shape(seed, (2, None))
        edges = () if stratum is None else (stratum, stratum + 1)
        return self._descend(seed, [edge.astype(jnp.float32) / seed.shape[1] for edge in edges])

    @abc.abstractmethod
    def _descend(self, seed: Array, interval: list[Array]) -> tuple[Array, Array]:
        """Like `draw`, within `interval`, or over all the mass if that list is empty."""

    @abc.abstractmethod
    def draw_distinct(self, seed: Array) -> Beam:
        """Samples `[B]` leaves without replacement, as successive draws would."""


def depth_for(num_blocks: int, fan_out: int) -> int:
    """Returns the number of levels of inner nodes above so many blocks of leaves."""
    depth = 1
    while fan_out**depth < num_blocks:
        depth += 1
    return depth
