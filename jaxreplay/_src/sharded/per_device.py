"""The compiled functions behind `Sharded`: a buffer's own methods, run on each device's part."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental.layout import Layout, with_layout_constraint
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec

from jaxreplay._src.base.arrays import (
    arange,
    count,
    int32,
    saturating_sum,
    unless_differentiated,
    zeroed,
)
from jaxreplay._src.base.batch import Batch, Index, importance_weights
from jaxreplay._src.base.platforms import platform_of
from jaxreplay._src.base.schema import Schema
from jaxreplay._src.base.settings import pytree, static
from jaxreplay._src.base.types import PyTree, Scalar
from jaxreplay._src.buffer import ordering, reading, summaries
from jaxreplay._src.buffer.buffer import Buffer
from jaxreplay._src.buffer.state import Signature, State, empty_state
from jaxreplay._src.storage.table import from_bits, to_bits
from jaxreplay._src.views.base import View

# Which axis of an argument or a result is split over the devices. None for one that is copied.
Split = int | None


@pytree
class Devices:
    local: Buffer  # One device's buffer.
    mesh: Mesh = static()
    names: tuple[str, ...] = static()
    size: int = static()

    def spec(self, split: Split) -> PartitionSpec:
        return PartitionSpec() if split is None else PartitionSpec(*[None] * split, self.names)

    def _placed(self, tree: PyTree, split: Split) -> PyTree:
        """`shard_map` moves its arguments along automatic axes, but not along explicit ones."""
        types = dict(zip(self.mesh.axis_names, self.mesh.axis_types, strict=True))
        explicit = tuple(name for name in self.names if types[name] == AxisType.Explicit)
        if AxisType.Explicit not in types.values():
            return tree
        spec = dataclasses.replace(self, names=explicit).spec(split if explicit else None)
        return jax.reshard(tree, NamedSharding(self.mesh, spec))

    def run(
        self,
        function: Callable[..., Any],
        state: State,
        *args: tuple[PyTree, Split],
        out: Split | tuple[Split, ...],
    ) -> Any:
        """`function(buffer, state, *args)` on each device. States in its result are restacked."""

        def on_device(buffer: Buffer, stacked: State, *args: PyTree) -> Any:
            local = jax.tree.map(lambda leaf: leaf[0], stacked)
            result = function(
                buffer, dataclasses.replace(local, signature=buffer._signature), *args
            )
            return jax.tree.map(
                lambda part: _stacked(part, state.signature) if isinstance(part, State) else part,
                result,
                is_leaf=lambda part: isinstance(part, State),
            )

        everything = [(self.local, None), (state, 0), *args]
        return jax.shard_map(
            on_device,
            mesh=self.mesh,
            in_specs=tuple(self.spec(split) for _, split in everything),
            out_specs=tuple(map(self.spec, out)) if isinstance(out, tuple) else self.spec(out),
        )(*(self._placed(tree, split) for tree, split in everything))

    @property
    def first_env(self) -> jax.Array:
        return lax.axis_index(self.names) * self.local._parts.num_envs

    def own_rows(self, index: Index) -> Index:
        """`index` in this device's terms. The first device also takes, to count, unknown envs."""
        num_envs = self.local._parts.num_envs
        env = index.env - self.first_env
        is_unknown = (index.env < -1) | (index.env >= num_envs * self.size)
        other = jnp.where(is_unknown & (self.first_env == 0), num_envs, -1)
        return Index(jnp.where((env >= 0) & (env < num_envs), env, int32(other)), index.t)

    def globalized(self, batch: Batch, total: jax.Array | None) -> Batch:
        """A device's batch with global envs, and its share of the draws if it has `total` mass."""
        index = Index(jnp.where(batch.valid, batch.index.env + self.first_env, -1), batch.index.t)
        drawing = 1 if total is None else jnp.maximum(lax.psum(int32(total > 0), self.names), 1)
        probability = batch.probability / jnp.asarray(drawing, jnp.float32)
        return dataclasses.replace(batch, index=index, probability=probability)

    def merged(self, batch: Batch, add: Callable[[jax.Array], jax.Array]) -> Batch:
        """One batch from those of all devices, in which each row is valid on at most one."""

        def merge(leaf: jax.Array) -> jax.Array:
            bits = zeroed(batch.valid, to_bits(leaf))
            is_word = jnp.issubdtype(bits.dtype, jnp.unsignedinteger) and bits.dtype.itemsize >= 4
            exact = from_bits(add(bits if is_word else int32(bits)).astype(bits.dtype), leaf.dtype)
            if not jnp.issubdtype(leaf.dtype, jnp.inexact):
                return exact
            return unless_differentiated(exact, add(zeroed(batch.valid, leaf)))

        merged = jax.tree.map(merge, batch)
        index = Index(jnp.where(merged.valid, merged.index.env, -1), merged.index.t)
        return dataclasses.replace(merged, index=index)


def _stacked(state: State, signature: Signature) -> State:
    def with_device_axis(leaf: jax.Array) -> jax.Array:
        if state.ring.platform.tile_width:  # A TPU chooses the order of its own arrays' axes.
            return leaf[None]
        # Left to itself, XLA may reorder the axes of size 1, and then copy to put them back.
        return with_layout_constraint(leaf[None], Layout(tuple(range(leaf.ndim + 1))))

    return dataclasses.replace(jax.tree.map(with_device_axis, state), signature=signature)


def _after(state: State, reads: list[PyTree]) -> State:
    for read in reads:
        ordering.noted(state, read)
    return state


@functools.partial(jax.jit, static_argnums=(1, 2))
def init(devices: Devices, schema: Schema, signature: Signature) -> State:
    platform = platform_of(devices.mesh.devices.flat[0])

    def on_device(buffer: Buffer) -> State:
        return _stacked(
            empty_state(buffer._parts, schema, signature, platform, devices.names), signature
        )

    shared, split = devices.spec(None), devices.spec(0)
    everywhere = jax.shard_map(on_device, mesh=devices.mesh, in_specs=shared, out_specs=split)
    return everywhere(devices.local)


@functools.partial(jax.jit, static_argnums=1)
def extend(
    devices: Devices, num_axes: int, state: State, reads: list[PyTree], inputs: Any
) -> State:
    def on_device(buffer: Buffer, state: State, reads: list[PyTree], inputs: Any) -> State:
        leaves, *options = inputs
        steps, lead = state.schema.treedef.unflatten(leaves), leaves[0].shape[:num_axes]
        return buffer._write(_after(state, reads), steps, lead, *options)

    return devices.run(on_device, state, (reads, 0), (inputs, num_axes - 1), out=0)


@functools.partial(jax.jit, static_argnums=(1, 2))
def rewrite(
    devices: Devices,
    method: str,
    is_local: bool,
    state: State,
    reads: list[PyTree],
    args: tuple[Any, ...],
    mask: jax.Array | None,
) -> State:
    """Calls a write whose arguments have one row for each env, or for each row of an index."""

    def on_device(buffer: Buffer, state: State, reads: list[PyTree], args: Any, mask: Any) -> State:
        args = [devices.own_rows(arg) if isinstance(arg, Index) else arg for arg in args]
        return getattr(buffer, method)(_after(state, reads), *args, mask=mask)

    split = 0 if is_local else None
    mask_split = split if jnp.shape(0 if mask is None else mask) else None
    return devices.run(on_device, state, (reads, 0), (args, split), (mask, mask_split), out=0)


@functools.partial(jax.jit, static_argnums=(1, 2))
def sample(
    devices: Devices,
    size: int,
    replace: bool,
    state: State,
    key: jax.Array,
    beta: Scalar | None,
    view: View | None,
) -> Batch:
    def on_device(buffer: Buffer, state: State, key: jax.Array, beta: Any, view: Any) -> Batch:
        key = jax.random.fold_in(key, lax.axis_index(devices.names))
        batch = buffer.sample(state, key, size, replace=replace, view=view)
        batch = devices.globalized(batch, buffer._parts.total(state, view))
        if beta is None:
            is_prioritized = buffer.sampler.uses_priorities and view is None
            beta = buffer.sampler.default_beta if is_prioritized else 1.0
        weight = importance_weights(batch.probability, batch.valid, beta, devices.names)
        return dataclasses.replace(batch, weight=weight)

    return devices.run(on_device, state, (key, None), (beta, None), (view, None), out=0)


@functools.partial(jax.jit, static_argnums=1)
def get(devices: Devices, is_local: bool, state: State, index: Index, view: View | None) -> Batch:
    def on_device(buffer: Buffer, state: State, index: Index, view: View | None) -> Batch:
        batch = buffer.get(state, devices.own_rows(index), view=view)
        batch = devices.globalized(batch, buffer._parts.total(state))
        return batch if is_local else devices.merged(batch, lambda x: lax.psum(x, devices.names))

    split = 0 if is_local else None
    return devices.run(on_device, state, (index, split), (view, None), out=split)


@jax.jit
def pop(devices: Devices, state: State, reads: list[PyTree]) -> tuple[State, Batch]:
    def on_device(buffer: Buffer, state: State, reads: list[PyTree]) -> tuple[State, Batch]:
        rest, batch = buffer.pop(_after(state, reads))
        return rest, devices.globalized(batch, buffer._parts.total(state))

    return devices.run(on_device, state, (reads, 0), out=(0, 0))


@functools.partial(jax.jit, static_argnums=1)
def epoch(devices: Devices, size: int, state: State, key: jax.Array, i: jax.Array) -> Batch:
    def on_device(buffer: Buffer, state: State, key: jax.Array, i: jax.Array) -> Batch:
        counts = lax.all_gather(buffer.num_items(state), devices.names)
        before = count(zeroed(arange(devices.size) < lax.axis_index(devices.names), counts))
        batch = reading.epoch(buffer._parts, size, state, key, i, (before, count(counts)))
        scatter = functools.partial(lax.psum_scatter, axis_name=devices.names, tiled=True)
        return devices.merged(devices.globalized(batch, None), scatter)

    return devices.run(on_device, state, (key, None), (i, None), out=0)


@jax.jit
def span(devices: Devices, state: State) -> tuple[jax.Array, jax.Array]:
    return devices.run(Buffer.span, state, out=0)


@jax.jit
def stats(devices: Devices, state: State) -> dict[str, jax.Array]:
    def on_device(buffer: Buffer, state: State) -> dict[str, jax.Array]:
        add_up = functools.partial(lax.psum, axis_name=devices.names)
        return {
            name: saturating_sum(number, add_up) for name, number in buffer.stats(state).items()
        }

    return devices.run(on_device, state, out=None)


@jax.jit
def episode_stats(devices: Devices, state: State, last: jax.Array | None) -> dict[str, Any]:
    def on_device(buffer: Buffer, state: State, last: jax.Array | None) -> dict[str, Any]:
        return summaries.episode_stats(buffer._parts, state, last, devices.names)

    return devices.run(on_device, state, (last, None), out=None)
