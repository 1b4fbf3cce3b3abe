"""Runs a buffer's compiled functions on each device of a mesh.

Each device holds the state of an ordinary buffer with its own envs. The arrays of those states are
stacked along a first, sharded axis, and every function runs under `shard_map`.
"""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreplay._src.base import AnyArray, Array, MeshAxes, PyTree, pytree, static
from jaxreplay._src.buffer import Config, Engine, Request, State, kernel
from jaxreplay._src.buffer.engine import Split, T
from jaxreplay._src.buffer.reading import EpisodeSpan
from jaxreplay._src.compute.platforms import platform_of
from jaxreplay._src.sharded import per_device
from jaxreplay._src.steps import Batch, Index, Schema
from jaxreplay._src.views.base import View


def _spec(mesh_axes: MeshAxes, split: Split) -> PartitionSpec:
    return PartitionSpec() if split is None else PartitionSpec(*[None] * split, mesh_axes or None)


def _stacked(part: PyTree) -> PyTree:
    """Gives a device's state its device axis, and leaves anything else as it is."""

    # Not at the top, since the oldest versions of JAX that import this module don't have them.
    from jax.experimental.layout import Layout, with_layout_constraint

    def with_device_axis(leaf: Array) -> Array:
        if part.ring.platform.tile_width:  # A TPU chooses the order of its own arrays' axes.
            return leaf[None]
        # Otherwise XLA may reorder the axes of size 1, and then copy the array to put them back.
        return with_layout_constraint(leaf[None], Layout(tuple(range(leaf.ndim + 1))))

    return jax.tree.map(with_device_axis, part) if isinstance(part, State) else part


@pytree
class ShardedEngine(Engine):
    mesh: Mesh = static()

    @property
    def sharding(self) -> NamedSharding:
        return NamedSharding(self.mesh, _spec(self.config.mesh_axes, 0))

    def per_device(self, name: str, number: int | None) -> int:
        """Divides the argument `name` equally among the devices, or raises."""
        if number is None or number % self.num_shards:
            raise ValueError(
                f"`{name}` must be a multiple of {self.num_shards}, the size of the mesh axis "
                f"{', '.join(map(repr, self.config.mesh_axes or ()))}, got {number}. "
                f"Make it {-(-(number or 1) // self.num_shards) * self.num_shards}."
            )
        return number // self.num_shards

    def run(
        self,
        function: Callable[..., T],
        state: State,
        *args: tuple[PyTree, Split],
        static: tuple[object, ...] = (),
        out: Split = 0,
    ) -> T:
        """Also renumbers any `Index` for its device, and gives each device a copy of a scalar."""
        splits = tuple(split if getattr(tree, "ndim", 1) else None for tree, split in args)
        return self._run(function, static, splits, out, state, *(tree for tree, _ in args))

    @functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
    def _run(
        self,
        function: Callable[..., PyTree],
        static: tuple[object, ...],
        splits: tuple[Split, ...],
        out: Split,
        *trees: PyTree,
    ) -> PyTree:
        def on_device(config: Config, stacked: State, *args: PyTree) -> PyTree:
            own = (per_device.own_rows(config, x) if isinstance(x, Index) else x for x in args)
            result = function(config, jax.tree.map(lambda leaf: leaf[0], stacked), *own, *static)
            return jax.tree.map(_stacked, result, is_leaf=lambda part: isinstance(part, State))

        axes, splits = self.config.mesh_axes, (None, 0, *splits)
        specs = tuple(_spec(axes, split) for split in splits)
        mapped = jax.shard_map(
            on_device, mesh=self.mesh, in_specs=specs, out_specs=_spec(axes, out)
        )
        return mapped(*map(self._resharded, (self.config, *trees), splits))

    def _resharded(self, tree: PyTree, split: Split) -> PyTree:
        """`shard_map` moves its arguments along automatic axes, but not along explicit ones."""
        types = dict(zip(self.mesh.axis_names, self.mesh.axis_types, strict=True))
        if jax.sharding.AxisType.Explicit not in types.values():
            return tree
        explicit = tuple(
            n for n in self.config.mesh_axes or () if types[n] == jax.sharding.AxisType.Explicit
        )
        return jax.reshard(tree, NamedSharding(self.mesh, _spec(explicit, split)))

    def split_of(self, index: Index) -> Split:
        """The rows of the very object that was drawn are already on their own devices."""
        return 0 if vars(index).get("_drawn_by") == self.signature else None

    def _drawn(self, state: State, batch: Batch) -> Batch:
        vars(batch.index)["_drawn_by"] = self.signature
        return kernel.noted(state, batch)

    def noted(self, state: State, read: T) -> T:
        if isinstance(state.small_array, jax.core.Tracer):
            # A write splits its reads over the devices, so these need an entry for each.
            entries = jax.tree.map(lambda x: jnp.repeat(x.ravel()[:1], self.num_shards), read)
            kernel.noted(state, entries)
        return read

    def init(self, schema: Schema, device: jax.Device | None) -> State:
        return self._init(schema)

    @functools.partial(jax.jit, static_argnums=1)
    def _init(self, schema: Schema) -> State:
        def on_device(config: Config) -> State:
            platform = platform_of(self.mesh.devices.flat[0])
            return _stacked(config.empty_state(schema, self.signature, platform))

        copied, split = PartitionSpec(), self.sharding.spec
        mapped = jax.shard_map(on_device, mesh=self.mesh, in_specs=copied, out_specs=split)
        return mapped(self.config)

    def pop(self, state: State) -> tuple[State, Batch]:
        rest, batch = self.run(per_device.pop, state, (kernel.sampler_reads(state), 0))
        return kernel.written(self.config, rest, state), self._drawn(rest, batch)

    def sample(self, state: State, key: Array, request: Request) -> Batch:
        each = dataclasses.replace(request, size=self.per_device("batch_size", request.size))
        return self._drawn(state, self.run(per_device.sample, state, (key, None), (each, None)))

    def get(self, state: State, index: Index, view: View | None) -> Batch:
        split = self.split_of(index)
        args = (index, split), (view, None)
        batch = self.run(per_device.get, state, *args, static=(split == 0,), out=split)
        return self._drawn(state, batch) if split == 0 else self.noted(state, batch)

    def episode_span(self, state: State, index: Index) -> EpisodeSpan:
        split = self.split_of(index)
        found = self.run(
            per_device.episode_span, state, (index, split), static=(split == 0,), out=split
        )
        return kernel.noted(state, found) if split == 0 else self.noted(state, found)

    def epoch(self, state: State, key: Array, i: AnyArray, size: int) -> Batch:
        self.per_device("batch_size", size)
        batch = self.run(per_device.epoch, state, (key, None), (i, None), static=(size,))
        return kernel.noted(state, batch)
