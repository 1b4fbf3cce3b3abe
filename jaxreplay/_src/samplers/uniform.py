"""The sampler that gives every item the same probability."""

import jax.numpy as jnp

from jaxreplay._src.base import Array
from jaxreplay._src.base.arrays import arange
from jaxreplay._src.base.settings import settings
from jaxreplay._src.compute import draws
from jaxreplay._src.rings import Items, Position
from jaxreplay._src.samplers.base import Draw, Sampler


@settings
class Uniform(Sampler):
    """Every drawable item is equally likely, even if some envs have more steps than others.

    This is the replay of DQN ([Mnih et al., 2013](https://arxiv.org/abs/1312.5602)). It accepts and
    ignores `priority` and `beta`, so that you can swap samplers without other changes. Under
    `Sharded` or in a `Mixture`, `beta` does set the weights.
    """

    beta = None
    _saved_as = "Uniform"

    def total(self, state: None, items: Items) -> Array:
        return items.total.astype(jnp.float32)

    def probability(self, state: None, items: Items, at: Position) -> Array:
        return jnp.broadcast_to(1 / jnp.maximum(self.total(state, items), 1), at.env.shape)

    def draw(self, state: None, items: Items, key: Array, size: int, replace: bool) -> Draw:
        seed, total, arrival = draws.seeds(key, size), items.total, None
        if replace:
            rank, valid = draws.below(seed, total), jnp.broadcast_to(total > 0, (size,))
        else:
            valid = arange(size) < total
            rank = jnp.where(valid, draws.distinct_below(seed, total, items.ring.platform), 0)
            remaining = jnp.maximum(total - arange(size), 1).astype(jnp.float32)
            arrival = jnp.cumsum(draws.exponential(draws.word(seed, jnp.int32(1))) / remaining)
        at = items.nth(rank)
        return Draw(at, valid, self.probability(state, items, at), arrival)
