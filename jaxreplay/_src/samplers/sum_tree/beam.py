"""Draws without replacement from a sum tree, by stochastic beam search.

Let each leaf arrive after an exponential time at the rate of its mass: the order of arrival is the
order of successive draws. A node arrives with its first leaf, so times can be drawn from the root
down, and only the `B` earliest nodes of a level can hold the `B` earliest leaves (Kool, van Hoof
and Welling, 2019).
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._src.base import Array
from jaxreplay._src.base.arrays import arange, put_distinct, take
from jaxreplay._src.compute import draws
from jaxreplay._src.compute.platforms import Platform
from jaxreplay._src.samplers.sum_tree.rows import split, step_down, to_mass

_FLOAT32_MAX = float(jnp.finfo(jnp.float32).max)


def _arrival_times(since: Array | float, masses: Array, seed: Array, level: Array) -> Array:
    """Returns each child's arrival time: an exponential wait whose rate is its `[N, F]` mass."""
    counter = level * 2**16 + 1 + arange(masses.shape[1])[None]
    wait = draws.exponential(draws.word(seed[:, : len(masses), None], counter))
    time = jnp.minimum(since + wait / jnp.where(masses > 0, masses, 1), _FLOAT32_MAX)
    return jnp.where(masses > 0, time, jnp.inf)


class Beam(NamedTuple):
    """The nodes of one level that arrive first, at most `B`. Unused entries have mass 0."""

    node: Array
    mass: Array
    time: Array

    @classmethod
    def _earliest(cls, times: Array, place: Array, masses: Array, size: int) -> "Beam":
        """Keeps the `size` earliest `times`. Each is of the node at its `place` in `masses`."""
        negated, kept = lax.top_k(-times, min(size, masses.size))
        arrives, place = negated > -jnp.inf, take(place, kept)
        return cls(place, jnp.where(arrives, take(masses.ravel(), place), 0.0), -negated)

    @classmethod
    def among(cls, rows: Array, seed: Array, level: int) -> "Beam":
        """Returns the first beam, from all the children of a level that has at most `B` rows."""
        masses = to_mass(rows)
        times = _arrival_times(0.0, masses, seed, jnp.int32(level)).ravel()
        return cls._earliest(times, arange(masses.size), masses, seed.shape[1])

    def children(self, rows: Array, seed: Array, level: Array, platform: Platform) -> "Beam":
        """Returns the next level's beam, given the row of children of each node in this one."""
        width, row = rows.shape[1], arange(len(rows))
        masses = jnp.where(self.mass[:, None] > 0, to_mass(rows), 0.0)
        first, _ = step_down(masses, draws.word(seed[:, : len(rows)], level * 2**16), [])
        # The other children arrive later, and exponential waits are memoryless.
        later = _arrival_times(self.time[:, None], masses, seed, level)
        if platform.saves_kernels:
            is_first = arange(width)[None] == platform.computed_once(first)[:, None]
            times, place = jnp.where(is_first, self.time[:, None], later).ravel(), arange(rows.size)
        else:
            # A `where` would be fused into the concatenation, which is slow.
            later = put_distinct(later, (row, first), jnp.inf, np.True_)
            # The first arrivals go in front, since `top_k` is fastest when few later entries beat
            # them.
            times = jnp.concatenate([self.time, later.ravel()])
            place = jnp.concatenate([row * width + first, arange(rows.size)])
        beam = Beam._earliest(times, place, masses, seed.shape[1])
        parent, child = split(beam.node, width)
        return beam._replace(node=take(self.node, parent) * width + child)

    def padded(self, size: int) -> "Beam":
        """Pads the beam to `size` entries, with node 0 in the unused ones."""
        found = self._replace(node=jnp.where(self.mass > 0, self.node, 0))
        return Beam(*(jnp.pad(part, (0, size - len(part))) for part in found))
