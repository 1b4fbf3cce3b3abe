"""The sampler that gives every item the same chance."""

from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._src.base import draws
from jaxreplay._src.base.arrays import arange
from jaxreplay._src.base.settings import settings
from jaxreplay._src.rings.items import Items
from jaxreplay._src.rings.ring import Position
from jaxreplay._src.samplers.base import Draw, Sampler


@settings
class Uniform(Sampler):
    """Every drawable item is equally likely, however unevenly the envs have advanced.

    It accepts and ignores `priority` and `beta`, so that samplers can be swapped.
    """

    def total(self, masses: None, items: Items) -> jax.Array:
        return items.total.astype(jnp.float32)

    def probability(self, masses: None, items: Items, at: Position) -> jax.Array:
        return jnp.broadcast_to(1 / jnp.maximum(self.total(masses, items), 1), at.env.shape)

    def draw(self, masses: None, items: Items, key: jax.Array, size: int, replace: bool) -> Draw:
        seed, total = draws.seeds(key, size), items.total
        if replace:
            rank, valid = draws.below(seed, total), jnp.broadcast_to(total > 0, (size,))
        else:
            valid = arange(size) < total
            rank = jnp.where(valid, draws.distinct_below(seed, total, items.ring.platform), 0)
        at = items.nth(rank)
        return Draw(at, valid, self.probability(masses, items, at))

    def arrivals(self, masses: Any, items: Items, key: jax.Array, size: int) -> jax.Array:
        left = jnp.maximum(items.total - arange(size), 1).astype(jnp.float32)
        words = draws.word(draws.seeds(key, size), jnp.int32(1))
        return jnp.cumsum(draws.exponential(words) / left)
