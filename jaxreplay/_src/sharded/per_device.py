"""The reads that differ on a mesh. Each runs on every device, under `shard_map`."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base import Array, PyTree
from jaxreplay._src.base.arrays import from_bits, int32, to_bits, unless_in_grad, zeroed
from jaxreplay._src.buffer import Config, State, reading, writing
from jaxreplay._src.steps import Batch, Index
from jaxreplay._src.views.base import View


def _first_env(config: Config) -> Array:
    return lax.axis_index(config.mesh_axes) * config.num_envs


def own_rows(config: Config, index: Index) -> Index:
    """Numbers the envs of `index` from this device's first, and marks other devices' rows invalid.

    Envs that don't exist go to the first device, so that they are counted once as stale.
    """
    env, num_envs = index.env - _first_env(config), config.num_envs
    is_unknown = (index.env < -1) | (index.env >= num_envs * lax.axis_size(config.mesh_axes))
    other = jnp.where(is_unknown & (_first_env(config) == 0), num_envs, -1)
    return Index(jnp.where((env >= 0) & (env < num_envs), env, int32(other)), index.t)


def _globalized(config: Config, batch: Batch, total: Array | None) -> Batch:
    """Gives a device's batch global env numbers and, given its `total` mass, probabilities."""
    index = Index(jnp.where(batch.valid, batch.index.env + _first_env(config), -1), batch.index.t)
    drawing = 1 if total is None else jnp.maximum(lax.psum(int32(total > 0), config.mesh_axes), 1)
    probability = batch.probability / jnp.asarray(drawing, jnp.float32)
    return dataclasses.replace(batch, index=index, probability=probability)


def _merged(batch: Batch, add: Callable[[Array], Array]) -> Batch:
    """Adds up the batches of all devices, given that each row is valid on at most one."""

    def merge(leaf: Array) -> Array:
        bits = zeroed(batch.valid, to_bits(leaf))
        is_word = jnp.issubdtype(bits.dtype, jnp.unsignedinteger) and bits.dtype.itemsize >= 4
        exact = from_bits(add(bits if is_word else int32(bits)).astype(bits.dtype), leaf.dtype)
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return exact
        return unless_in_grad(exact, add(zeroed(batch.valid, leaf)))

    merged = jax.tree.map(merge, batch)
    index = Index(jnp.where(merged.valid, merged.index.env, -1), merged.index.t)
    return dataclasses.replace(merged, index=index)


def sample(config: Config, state: State, key: Array, request: reading.Request) -> Batch:
    batch = reading.sample(config, state, key, request)
    return _globalized(config, batch, config.total(state, request.pool))


def get(config: Config, state: State, index: Index, view: View | None, is_split: bool) -> Batch:
    batch = _globalized(config, reading.get(config, state, index, view), config.total(state))
    return batch if is_split else _merged(batch, lambda x: lax.psum(x, config.mesh_axes))


def episode_span(config: Config, state: State, index: Index, is_split: bool) -> reading.EpisodeSpan:
    first, last, ended = reading.episode_span(config, state, index)
    if is_split:
        return first, last, ended
    # Only one device has each step, and the others add zeros.
    first, end, ended = lax.psum((first, last + 1, int32(ended)), config.mesh_axes)
    return first, end - 1, ended > 0


def pop(config: Config, state: State, reads: PyTree) -> tuple[State, Batch]:
    rest, batch = writing.pop(config, state, reads)
    return rest, _globalized(config, batch, config.total(state))


def epoch(config: Config, state: State, key: Array, i: Array, size: int) -> Batch:
    counts = lax.all_gather(config.items(state).total, config.mesh_axes)
    before = (jnp.cumsum(counts, dtype=jnp.int32) - counts)[lax.axis_index(config.mesh_axes)]
    batch = reading.epoch(config, state, key, i, size, (before, counts.sum(dtype=jnp.int32)))
    scatter = functools.partial(lax.psum_scatter, axis_name=config.mesh_axes, tiled=True)
    return _merged(_globalized(config, batch, None), scatter)
