"""Runs a buffer's kernels on each device of a mesh.

Each device holds the state of an ordinary buffer with its own envs. The arrays of those states are
stacked along a first, sharded axis, and every kernel runs under `shard_map`.
"""

import functools
from collections.abc import Callable

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxreplay._src.base import Array, MeshAxes, PyTree, pytree, static
from jaxreplay._src.buffer.engine import Engine
from jaxreplay._src.buffer.mesh import added_up, own_rows
from jaxreplay._src.buffer.state import State, map_states
from jaxreplay._src.compute.platforms import platform_of
from jaxreplay._src.steps import Index, Rows, Schema


def _spec(mesh_axes: MeshAxes, axis: int | None) -> PartitionSpec:
    return PartitionSpec() if axis is None else PartitionSpec(*[None] * axis, mesh_axes or None)


def _axis_of(arg: PyTree, schema: Schema, is_split: bool) -> int | None:
    """The axis that has an argument's envs or rows. None gives each device a copy."""
    if isinstance(arg, Rows):
        return len(arg.leading_shape(schema)) - 1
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


@pytree
class ShardedEngine(Engine):
    mesh: Mesh = static(default=None)

    @functools.partial(jax.jit, static_argnums=(1, 2, 3, 4))
    def run(
        self,
        function: Callable[..., PyTree],
        static: object,
        splits_args: bool,
        splits_result: bool,
        state: State,
        *args: PyTree,
    ) -> PyTree:
        """What it doesn't split over the devices, by envs or rows, it replicates."""

        def on_device(engine: Engine, stacked: State, *args: PyTree) -> PyTree:
            own = (own_rows(engine, x) if isinstance(x, Index) else x for x in args)
            result = function(static, engine, jax.tree.map(lambda leaf: leaf[0], stacked), *own)
            if not (splits_args or splits_result):  # Each row is from the one device that has it.
                return added_up(engine, result)
            return map_states(_stacked, result)

        # The arguments before an index are a write's reads, which are always split.
        index = next((i for i, arg in enumerate(args) if isinstance(arg, Index)), 0)
        of_args = (_axis_of(x, state.schema, splits_args or i < index) for i, x in enumerate(args))
        axes = None, 0, *of_args
        specs = tuple(_spec(self.mesh_axes, axis) for axis in axes)
        out = _spec(self.mesh_axes, 0 if splits_result else None)
        mapped = jax.shard_map(on_device, mesh=self.mesh, in_specs=specs, out_specs=out)
        return mapped(*map(self._resharded, (self, state, *args), axes))

    def _resharded(self, tree: PyTree, axis: int | None) -> PyTree:
        """`shard_map` moves its arguments along automatic axes, but not along explicit ones."""
        types = zip(self.mesh.axis_names, self.mesh.axis_types, strict=True)
        if not (explicit := [name for name, x in types if x == jax.sharding.AxisType.Explicit]):
            return tree
        own = tuple(name for name in self.mesh_axes or () if name in explicit)
        return jax.reshard(tree, NamedSharding(self.mesh, _spec(own, axis)))

    @functools.partial(jax.jit, static_argnums=(1, 2))
    def init(self, schema: Schema, device: None) -> State:
        def on_device(engine: Engine) -> State:
            return _stacked(engine.empty_state(schema, platform_of(self.mesh.devices.flat[0])))

        copied, split = PartitionSpec(), _spec(self.mesh_axes, 0)
        return jax.shard_map(on_device, mesh=self.mesh, in_specs=copied, out_specs=split)(self)
