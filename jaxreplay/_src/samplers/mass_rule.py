"""Turns priorities into the entries of the sum tree's leaves, and back.

The tree holds only masses, since a second array would slow every write. With an `alpha` of 0 all
masses are 1, which would lose the priorities. An entry is then a number above 1 that encodes its
priority, and the tree's ceiling makes it count as 1.
"""

import jax.numpy as jnp

from jaxreplay._src.base import Array, Scalar, pytree
from jaxreplay._src.samplers.sum_tree.rows import to_entry, to_mass

# Even with this mass in each of 2^30 slots, the most that a buffer has, the total is finite.
MAX_MASS = 2.0**96
_FLOAT32_MAX = float(jnp.finfo(jnp.float32).max)
_ONE = 0x3F800000  # The bits of 1.0.
_ROUNDING = 4  # How far two kernels' results for one power may be apart, in units of the last bit.


@pytree
class MassRule:
    """`mass = (abs(priority) + eps) ** alpha`. Entries sort in the order of their priorities."""

    alpha: Array
    eps: Array

    @classmethod
    def of(cls, alpha: Scalar, eps: Scalar) -> "MassRule":
        return cls(jnp.asarray(alpha, jnp.float32), jnp.asarray(eps, jnp.float32))

    @property
    def ceiling(self) -> Array:
        return to_entry(jnp.where(self.alpha == 0, jnp.float32(1), MAX_MASS))

    def entry(self, priority: Array) -> Array:
        size = jnp.abs(priority)
        mass = jnp.minimum((size + self.eps) ** self.alpha, _FLOAT32_MAX)
        return jnp.where(self.alpha == 0, _ONE + (to_entry(size) >> 1), to_entry(mass))

    def priority(self, entry: Array) -> Array:
        """The inverse of `entry`, up to rounding. A priority of 0 comes back exactly."""
        is_flat = self.alpha == 0
        root = to_mass(entry) ** (1 / jnp.where(is_flat, 1, self.alpha))
        is_zero = entry - _ROUNDING <= self.entry(jnp.float32(0))
        derived = jnp.where(is_zero, 0, jnp.clip(root - self.eps, 0, _FLOAT32_MAX))
        return jnp.where(is_flat, to_mass(jnp.maximum(entry - _ONE, 0) << 1), derived)
