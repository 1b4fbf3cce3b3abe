"""Turns one device's rows into those of a whole sharded buffer, and back, under `shard_map`."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base import Array, PyTree
from jaxreplay._src.base.arrays import from_bits, int32, to_bits, unless_in_grad, zeroed
from jaxreplay._src.buffer.engine import OWN_ITEMS, Engine, Pool
from jaxreplay._src.buffer.state import State
from jaxreplay._src.steps import Batch, Index


def _first_env(engine: Engine) -> Array:
    return lax.axis_index(engine.mesh_axes) * (engine.num_envs // engine.num_shards)


def own_rows(engine: Engine, index: Index) -> Index:
    """Numbers the envs of `index` from this device's first, and marks other devices' rows invalid.

    Envs that don't exist go to the first device, so that they are counted once as stale.
    """
    env, num_envs = index.env - _first_env(engine), engine.num_envs // engine.num_shards
    is_unknown = (index.env < -1) | (index.env >= engine.num_envs)
    other = jnp.where(is_unknown & (_first_env(engine) == 0), num_envs, -1)
    return Index(jnp.where((env >= 0) & (env < num_envs), env, int32(other)), index.t)


def globalized(engine: Engine, state: State, batch: Batch, pool: Pool | None = OWN_ITEMS) -> Batch:
    """Gives a device's batch global env numbers and, if it is from a `pool`, probabilities."""
    if not engine.mesh:
        return batch
    index = Index(jnp.where(batch.valid, batch.index.env + _first_env(engine), -1), batch.index.t)
    drawing = lax.psum(int32(engine.total(state, pool) > 0), engine.mesh_axes) if pool else 1
    probability = batch.probability / jnp.maximum(drawing, 1).astype(jnp.float32)
    return dataclasses.replace(batch, index=index, probability=probability)


def added_up(engine: Engine, read: PyTree, *, scatter: bool = False) -> PyTree:
    """Joins all devices' batches or episode spans, given that each row is valid on at most one.

    With `scatter`, each device gets an equal part of the rows.
    """
    add = functools.partial(lax.psum_scatter, tiled=True) if scatter else lax.psum
    add = functools.partial(add, axis_name=engine.mesh_axes)
    if not isinstance(read, Batch):
        first, end, ended = add((read[0], read[1] + 1, int32(read[2])))
        return first, end - 1, ended > 0

    def merge(leaf: Array) -> Array:
        bits = zeroed(read.valid, to_bits(leaf))
        is_word = jnp.issubdtype(bits.dtype, jnp.unsignedinteger) and bits.dtype.itemsize >= 4
        exact = from_bits(add(bits if is_word else int32(bits)).astype(bits.dtype), leaf.dtype)
        if not jnp.issubdtype(leaf.dtype, jnp.inexact):
            return exact
        return unless_in_grad(exact, add(zeroed(read.valid, leaf)))

    merged = jax.tree.map(merge, read)
    index = Index(jnp.where(merged.valid, merged.index.env, -1), merged.index.t)
    return dataclasses.replace(merged, index=index)
