"""A buffer's settings as its operations take them, and what follows from those for a state."""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._src.base import AnyArray, Array, MeshAxes, Scalar, Shape, pytree, static
from jaxreplay._src.base.display import as_data
from jaxreplay._src.buffer import routing
from jaxreplay._src.buffer.state import COUNTERS, Signature, State, pytree_keys
from jaxreplay._src.compute.platforms import Platform
from jaxreplay._src.rings import GridSize, Items, Ring, StartList, Starts, items_of
from jaxreplay._src.samplers.base import Sampler
from jaxreplay._src.samplers.uniform import Uniform
from jaxreplay._src.steps import Fields, Schema
from jaxreplay._src.steps.fields import without_functions
from jaxreplay._src.steps.inputs import detached
from jaxreplay._src.storage import Codecs, Storage, StoredSteps
from jaxreplay._src.storage.columns import columns_of
from jaxreplay._src.views.base import View


@pytree
class Pool:
    """The items that `sample` chooses among."""

    view: View | None = None  # One with evenly spaced starts, or with the buffer's own items.
    last: AnyArray | None = None  # Only so many of each env's newest items.
    env: AnyArray | None = None  # [B], the env of each row.


OWN_ITEMS = Pool()


@pytree
class Request:
    """The checked arguments of `sample`, apart from the key."""

    size: int = static()
    replace: bool = static()
    beta: Scalar | None
    pool: Pool
    n_step: AnyArray | None = None  # A scalar or [B].


@pytree
class Engine:
    """Each buffer has one. Unlike the buffer, it has an env axis always, and checks no argument.

    The methods that read a state's arrays are for operations, which get it unpacked.
    """

    view: View
    sampler: Sampler
    codecs: Codecs = static()
    fields: Fields = static()
    env_shape: Shape = static()  # `(num_envs,)` over all devices, or `()` without an env axis.
    length: int = static()  # The slots in each env's ring.
    overwrite: bool = static()
    signature: Signature = static()
    mesh: Any = static(default=None)  # A `jax.sharding.Mesh`, if the buffer is `Sharded`.
    mesh_axes: MeshAxes = static(default=None)
    num_shards: int = static(default=1)

    @property
    def num_envs(self) -> int:
        return math.prod(self.env_shape)

    @property
    def starts(self) -> Starts:
        return self.view.starts(self.fields)

    @property
    def sharding(self) -> jax.sharding.Sharding | None:
        """Where states must be, if that is fixed."""
        return jax.NamedSharding(self.mesh, jax.P(self.mesh_axes)) if self.mesh else None

    def per_device(self, name: str, number: int | None) -> int:
        """Divides the argument `name` equally among the devices, or raises."""
        if number is None or number % self.num_shards:
            raise ValueError(
                f"`{name}` must be a multiple of {self.num_shards}, the size of the mesh axis "
                f"{', '.join(map(repr, self.mesh_axes or ()))}, got {number}. "
                f"Make it {-(-(number or 1) // self.num_shards) * self.num_shards}."
            )
        return number // self.num_shards

    def most_items(self, view: View | None = None) -> int:
        """An upper bound on the number of drawable items, of the buffer's view or of another."""
        return self.num_envs * (self.length if view else self.starts.most_items(self.length))

    def storage(self, state: State) -> Storage:
        return self._storage_for(state.schema, state.ring.platform)

    def _storage_for(self, schema: Schema, platform: Platform) -> Storage:
        sparse = tuple(self.view.sparse_fields.items())
        time_major = not (self.view.reads_runs or self.starts.before)
        size = GridSize(self.num_envs // self.num_shards, self.length, platform)
        x64 = jax.config.values["jax_enable_x64"]
        return _storage(schema, self.fields, self.codecs, sparse, size, time_major, x64)

    def check(self, state: State) -> None:
        """Checks what shows only inside `jit`, and so after any `vmap` has taken its axes."""
        for keys, leaf in jax.tree_util.tree_leaves_with_path(self):
            if jnp.ndim(leaf):
                raise ValueError(
                    f"`{jax.tree_util.keystr(keys)[1:]}` must be a scalar, got shape "
                    f"{jnp.shape(leaf)}. To sweep a setting, `vmap` over it or over the buffer."
                )
        self.storage(state).check(state.arrays)

    def steps(self, state: State) -> StoredSteps:
        hidden = frozenset(self.view.sparse_fields)
        return StoredSteps(self.storage(state), state.arrays, state.ring, hidden)

    def has_items_of(self, view: View | None) -> bool:
        """Whether `view` is the buffer's own, apart from floats such as its discount."""
        return view is None or as_data(view) == as_data(self.view)

    def items(self, state: State, pool: Pool = OWN_ITEMS) -> Items:
        listed = state.listed if self.has_items_of(pool.view) else None
        items = items_of((pool.view or self.view).starts(self.fields), self.steps(state), listed)
        return items if pool.last is None else items.newest(jnp.asarray(pool.last))

    def is_whole(self, pool: Pool) -> bool:
        """Whether every row may be any of the buffer's own items."""
        return self.has_items_of(pool.view) and pool.last is None and pool.env is None

    def sampler_for(self, pool: Pool) -> Sampler:
        """Priorities cover all the buffer's own items, so any other pool is drawn uniformly."""
        return self.sampler if self.is_whole(pool) else Uniform()

    def total(self, state: State, pool: Pool = OWN_ITEMS) -> Array:
        """Returns the mass that this device draws from, a float32 scalar."""
        return self.sampler_for(pool).total(state.sampler_state, self.items(state, pool))

    def empty_state(self, schema: Schema, platform: Platform) -> State:
        """Returns one device's part of a new state."""
        self.view.check(schema)
        self.sampler.check(self.view.window, schema=schema)
        storage = self._storage_for(schema, platform)
        for column in storage.columns:
            column.holder.check_holds(min(max(self.starts.longest, self.view.window), self.length))
        ring = Ring.empty(self.num_envs // self.num_shards, self.length, platform)
        listed = StartList.empty(ring) if self.starts.needs_list else None
        arrays, of_sampler = storage.init(), self.sampler.init(ring, self.mesh_axes)
        counters = {name: jnp.zeros((), jnp.int32) for name in COUNTERS}
        schema = dataclasses.replace(schema, fields=without_functions(self.fields))
        keys = pytree_keys(schema, self.signature, platform, arrays.encodings)
        fixed = schema, self.signature, keys, routing.obstacles(self, schema, platform)
        state = State(ring, arrays, listed, of_sampler, counters, None, *fixed)
        self.check(state)
        return state.packed()

    def placed(self, state: State, num_stacked: int = 0) -> State:
        """Moves any NumPy arrays, as from `jax.device_get`, to where `init` would put them."""
        where = self.mesh and jax.NamedSharding(
            self.mesh, jax.P(*[None] * num_stacked, self.mesh_axes)
        )
        return jax.tree.map(
            lambda x: x if isinstance(x, Array) else jax.device_put(detached(x), where), state
        )


@functools.lru_cache(maxsize=64)
def _storage(
    schema: Schema,
    fields: Fields,
    codecs: Codecs,
    sparse: tuple[tuple[str, int], ...],
    size: GridSize,
    time_major: bool,
    x64: bool,  # Part of the cache's key, since it changes the dtypes that codecs return.
) -> Storage:
    schema = dataclasses.replace(schema, fields=fields)
    return Storage(schema, columns_of(schema, codecs, dict(sparse), size), size, time_major)
