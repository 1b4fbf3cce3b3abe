"""The leaves of a sum tree, and what its inner nodes must provide.

Parents are always recomputed from their children, never adjusted by a difference, so rounding
errors don't add up and an emptied subtree has a sum of exactly zero.

XLA copies an array unless its next write depends on every read of it. So a draw reads the tree
only on its way down, and takes the drawn masses from there.
"""

import abc
import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp

from jaxreplay._src.base.arrays import put, put_distinct, take
from jaxreplay._src.base.platforms import Platform
from jaxreplay._src.base.settings import static
from jaxreplay._src.samplers.sum_tree.beam import Beam
from jaxreplay._src.samplers.sum_tree.rows import HELD_BACK, split


@dataclasses.dataclass(frozen=True)
class SumTree(abc.ABC):
    leaves: jax.Array  # int32 [blocks, leaves in a block]
    inner: Any
    total: jax.Array  # float32 []
    platform: Platform = static()

    @property
    def large_arrays(self) -> list[jax.Array]:
        return jax.tree.leaves((self.leaves, self.inner))

    def _place(self, leaf: jax.Array) -> tuple[jax.Array, jax.Array]:
        return split(leaf, self.platform.leaf_block)

    def _after_refresh(self, mask: jax.Array) -> jax.Array:
        """The same mask, but a write with it waits for the reads of the last `refresh`."""
        return mask & (self.total >= 0)

    def entries(self, leaf: jax.Array) -> jax.Array:
        return take(self.leaves, self._place(leaf))

    def set(self, leaf: jax.Array, entry: jax.Array | int, mask: jax.Array) -> Self:
        """Sets distinct leaves. The sums are out of date until `refresh`."""
        leaves = put_distinct(self.leaves, self._place(leaf), entry, self._after_refresh(mask))
        return dataclasses.replace(self, leaves=leaves)

    def set_largest(self, leaf: jax.Array, entry: jax.Array, mask: jax.Array) -> Self:
        """As `set`, where a leaf that is named twice gets the larger entry."""
        block, column = self._place(leaf)
        place = jnp.where(self._after_refresh(mask), block, len(self.leaves)), column
        cleared = put(self.leaves, place, HELD_BACK)
        leaves = cleared.at[place].max(entry, mode="drop", wrap_negative_indices=False)
        return dataclasses.replace(self, leaves=leaves)

    @abc.abstractmethod
    def refresh(self, leaf: jax.Array) -> Self:
        """Recomputes the ancestors of `leaf`, which may name leaves twice, or unchanged ones."""

    def draw(self, seed: jax.Array, stratum: jax.Array | None) -> tuple[jax.Array, jax.Array]:
        """`[B]` leaves and their masses, which are zero only if the tree is empty.

        Each level takes fresh random bits, since one float can't tell a million leaves apart.
        With `stratum`, row `i` draws from that `B`-th of the total: an interval, which is cut
        down to the chosen child at each level.
        """
        edges = () if stratum is None else (stratum, stratum + 1)
        return self._descend(seed, [edge.astype(jnp.float32) / seed.shape[1] for edge in edges])

    @abc.abstractmethod
    def _descend(self, seed: jax.Array, interval: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """As `draw`, within `interval`, or within the whole if that is empty."""

    @abc.abstractmethod
    def draw_distinct(self, seed: jax.Array) -> Beam:
        """`[B]` leaves, distributed as successive draws without replacement."""


def depth_for(num_blocks: int, fan_out: int) -> int:
    """How many levels of inner nodes there are above so many blocks of leaves."""
    depth = 1
    while fan_out**depth < num_blocks:
        depth += 1
    return depth
