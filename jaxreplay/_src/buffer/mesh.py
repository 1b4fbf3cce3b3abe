"""Runs a sharded buffer's operations on each device of its mesh.

Each device holds the state of an ordinary buffer with its own envs. The arrays of those states are
stacked along a first, sharded axis, and every operation runs under `shard_map`.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay._src.base import Array, MeshAxes, PyTree
from jaxreplay._src.base.arrays import from_bits, int32, to_bits, unless_in_grad, zeroed
from jaxreplay._src.buffer.engine import OWN_ITEMS, Engine, Pool, Request
from jaxreplay._src.buffer.state import State, map_states
from jaxreplay._src.compute.platforms import platform_of
from jaxreplay._src.steps import Batch, Index, Rows, Schema


def first_env(engine: Engine) -> Array:
    return lax.axis_index(engine.mesh_axes) * (engine.num_envs // engine.num_shards)


def _own_rows(engine: Engine, index: Index) -> Index:
    """Numbers the envs of `index` from this device's first, and marks other devices' rows invalid.

    Envs that don't exist go to the first device, so that they are counted once as stale.
    """
    env, num_envs = index.env - first_env(engine), engine.num_envs // engine.num_shards
    is_unknown = (index.env < -1) | (index.env >= engine.num_envs)
    other = jnp.where(is_unknown & (first_env(engine) == 0), num_envs, -1)
    return Index(jnp.where((env >= 0) & (env < num_envs), env, int32(other)), index.t)


def globalized(engine: Engine, state: State, batch: Batch, pool: Pool | None = OWN_ITEMS) -> Batch:
    """Gives a device's batch global env numbers and, if it is from a `pool`, probabilities."""
    if not engine.mesh:
        return batch
    index = Index(jnp.where(batch.valid, batch.index.env + first_env(engine), -1), batch.index.t)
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


def _spec(mesh_axes: MeshAxes, axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, mesh_axes or None)


def _axis_of(arg: PyTree, state: State, is_split: bool) -> int | None:
    """The axis that has an argument's envs or rows. None gives each device a copy."""
    if isinstance(arg, Rows):
        return len(arg.leading_shape(state.schema)) - 1
    if isinstance(arg, Request):
        return None
    return 0 if is_split and any(leaf.ndim for leaf in jax.tree.leaves(arg)) else None


def _stacked(state: State) -> State:
    """Gives a device's state its device axis."""
    # Not at the top, since the oldest versions of JAX that import this module don't have them.
    from jax.experimental.layout import Layout, with_layout_constraint

    def with_device_axis(leaf: Array) -> Array:
        if state.ring.platform.tile_width:  # A TPU chooses the order of its own arrays' axes.
            return leaf[None]
        # Otherwise XLA may reorder the axes of size 1, and then copy the array to put them back.
        return with_layout_constraint(leaf[None], Layout(tuple(range(leaf.ndim + 1))))

    return jax.tree.map(with_device_axis, state)


def _resharded(engine: Engine, tree: PyTree, axis: int | None) -> PyTree:
    """`shard_map` moves its arguments along automatic axes, but not along explicit ones."""
    types = zip(engine.mesh.axis_names, engine.mesh.axis_types, strict=True)
    if not (explicit := [name for name, x in types if x == jax.sharding.AxisType.Explicit]):
        return tree
    own = tuple(name for name in engine.mesh_axes or () if name in explicit)
    return jax.reshard(tree, NamedSharding(engine.mesh, _spec(own, axis)))


@functools.partial(jax.jit, static_argnums=(0, 1, 2, 3))
def on_every_device(
    function: Callable[..., PyTree],
    static: object,
    splits_args: bool,
    splits_result: bool,
    *args: PyTree,
) -> PyTree:
    """Maps `function(static, engine, state, ...)` over the mesh. What isn't split is copied."""

    def on_device(engine: Engine, stacked: State, *rest: PyTree) -> PyTree:
        own = (_own_rows(engine, x) if isinstance(x, Index) else x for x in rest)
        result = function(static, engine, jax.tree.map(lambda leaf: leaf[0], stacked), *own)
        if not (splits_args or splits_result):  # Each row is from the one device that has it.
            return added_up(engine, result)
        return map_states(_stacked, result)

    engine, state, *rest = args
    # The arguments before an index are a write's reads, which are always split.
    index = next((i for i, arg in enumerate(rest) if isinstance(arg, Index)), 0)
    axes = None, 0, *(_axis_of(x, state, splits_args or i < index) for i, x in enumerate(rest))
    specs = tuple(_spec(engine.mesh_axes, axis) for axis in axes)
    out = _spec(engine.mesh_axes, 0 if splits_result else None)
    mapped = jax.shard_map(on_device, mesh=engine.mesh, in_specs=specs, out_specs=out)
    return mapped(*map(functools.partial(_resharded, engine), args, axes))


@functools.partial(jax.jit, static_argnums=1)
def sharded_state(engine: Engine, schema: Schema) -> State:
    def on_device(engine: Engine) -> State:
        return _stacked(engine.empty_state(schema, platform_of(engine.mesh.devices.flat[0])))

    copied, split = PartitionSpec(), _spec(engine.mesh_axes, 0)
    return jax.shard_map(on_device, mesh=engine.mesh, in_specs=copied, out_specs=split)(engine)
