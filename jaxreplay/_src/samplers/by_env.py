"""Draws each row of a batch from an env that the caller names."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._src.base import Array
from jaxreplay._src.base.arrays import arange, int32, put_distinct, take
from jaxreplay._src.compute import draws
from jaxreplay._src.compute.platforms import Platform
from jaxreplay._src.rings import Items
from jaxreplay._src.samplers.base import Draw


def _earlier_rows(env: Array, num_rows: Array, platform: Platform) -> Array:
    """Counts each row's predecessors with the same env, given every env's number of rows."""
    row = arange(len(env))
    sorted_env, order = lax.sort((env, row), num_keys=2)
    first = take(platform.running_sum(num_rows) - num_rows, sorted_env)
    return put_distinct(row, (order,), row - first, np.True_)


def draw_from(items: Items, env: Array, first_env: Array | int, key: Array, replace: bool) -> Draw:
    """Samples uniformly from each of the `[B]` envs. Those of `items` count from `first_env`.

    A row's random numbers depend on `env` itself, so a key draws the same on any mesh.
    """
    ring, size, own = items.ring, len(env), env - first_env
    is_own = (own >= 0) & (own < ring.num_envs)
    own = jnp.where(is_own, own, ring.num_envs)  # All other rows go to one more env, with no items.
    count = take(jnp.pad(items.counts, (0, 1)), own)
    num_rows = jnp.zeros(ring.num_envs + 1, jnp.int32).at[own].add(jnp.ones_like(own))
    if replace:
        rank, valid = draws.below(draws.seeds(key, size), count), count > 0
    else:

        def shuffled(env: Array, position: Array, count: Array) -> Array:
            of_env = jax.random.fold_in(jax.random.fold_in(key, 0), env)
            return draws.shuffled(of_env, position, count, ring.platform)

        position = _earlier_rows(own, num_rows, ring.platform)
        rank, valid = jax.vmap(shuffled)(env, position, count), position < count
    share = take(num_rows, own).astype(jnp.float32) / size
    own *= int32(is_own)
    at = ring.at(own, items.age(own, rank))
    return Draw(at, valid, share / jnp.maximum(count, 1).astype(jnp.float32))
