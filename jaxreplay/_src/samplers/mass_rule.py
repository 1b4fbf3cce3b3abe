"""Turns priorities into the entries of the sum tree's leaves, and back.

The tree holds only masses, since a second array would slow every write. With `alpha` 0 every mass
is 1, which would lose the priorities. So a leaf then stores its priority, less the last 3 bits, in
the bit patterns above `MAX_MASS`, all of which read as mass 1.
"""

import jax.numpy as jnp

from jaxreplay._src.base import Array, Scalar, pytree
from jaxreplay._src.samplers.sum_tree.rows import MAX_MASS, UNIT_MASS, to_entry, to_mass

_FLOAT32_MAX = float(jnp.finfo(jnp.float32).max)
_DROPPED_BITS = 3
# A smaller `alpha` counts as 0. Its masses would all be about 1, and would blur the priorities.
_SMALLEST_ALPHA = 1e-5
_ROUNDING = 4  # How far two kernels' results for one power may be apart, in units of the last bit.


@pytree
class MassRule:
    """`mass = (abs(priority) + eps) ** alpha`. Entries sort in the order of their priorities."""

    alpha: Array
    eps: Array

    @classmethod
    def of(cls, alpha: Scalar, eps: Scalar) -> "MassRule":
        return cls(jnp.asarray(alpha, jnp.float32), jnp.asarray(eps, jnp.float32))

    @classmethod
    def unset(cls) -> "MassRule":
        return cls.of(-1.0, -1.0)

    @property
    def _is_uniform(self) -> Array:
        return self.alpha < _SMALLEST_ALPHA

    def entry(self, priority: Array) -> Array:
        size = jnp.abs(priority)
        usual = to_entry(jnp.minimum((size + self.eps) ** self.alpha, MAX_MASS))
        return jnp.where(self._is_uniform, UNIT_MASS + (to_entry(size) >> _DROPPED_BITS), usual)

    def priority(self, entry: Array) -> Array:
        """The inverse of `entry`, up to rounding. A priority of 0 comes back exactly."""
        root = to_mass(entry) ** (1 / jnp.where(self._is_uniform, 1, self.alpha))
        is_zero = entry - _ROUNDING <= self.entry(jnp.float32(0))
        derived = jnp.where(is_zero, 0, jnp.clip(root - self.eps, 0, _FLOAT32_MAX))
        # A checkpoint of format 1 has plain masses of 1, and no priorities.
        kept = jnp.where(entry >= UNIT_MASS, to_mass((entry - UNIT_MASS) << _DROPPED_BITS), 1)
        return jnp.where(self._is_uniform, kept, derived)
