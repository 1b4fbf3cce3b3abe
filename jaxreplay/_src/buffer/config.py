"""The settings of one device's buffer, in the form that compiled functions take."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

from jaxreplay._src.base import AnyArray, Array, MeshAxes, pytree, static
from jaxreplay._src.base.display import as_data
from jaxreplay._src.buffer.state import COUNTERS, Signature, State, pytree_keys
from jaxreplay._src.compute.platforms import Platform
from jaxreplay._src.rings import GridSize, Items, Ring, StartList, Starts
from jaxreplay._src.rings.items import items_of
from jaxreplay._src.samplers.base import Sampler
from jaxreplay._src.samplers.uniform import Uniform
from jaxreplay._src.steps import Fields, Schema
from jaxreplay._src.steps.fields import without_functions
from jaxreplay._src.storage.layout import Codecs, columns_of
from jaxreplay._src.storage.storage import Storage, StoredSteps
from jaxreplay._src.views.base import View


@pytree
class Pool:
    """The items that `sample` chooses among."""

    view: View | None = None  # One with evenly spaced starts, or with the buffer's own items.
    last: AnyArray | None = None  # Only so many of each env's newest items.


OWN_ITEMS = Pool()


@pytree
class Config:
    """The view, sampler and codecs of one device's envs. Here there is always an env axis."""

    view: View
    sampler: Sampler
    codecs: Codecs = static()
    fields: Fields = static()
    num_envs: int = static()
    length: int = static()  # The slots in each env's ring.
    overwrite: bool = static()
    mesh_axes: MeshAxes = static(default=None)

    @property
    def starts(self) -> Starts:
        return self.view.starts(self.fields)

    def storage(self, state: State) -> Storage:
        return self._storage_for(state.schema, state.ring.platform)

    def _storage_for(self, schema: Schema, platform: Platform) -> Storage:
        sparse, time_major = tuple(self.view.sparse_fields.items()), not self.view.reads_runs
        size = GridSize(self.num_envs, self.length, platform)
        return _storage(
            schema,
            self.fields,
            self.codecs,
            sparse,
            size,
            time_major,
            jax.config.values["jax_enable_x64"],
        )

    def steps(self, state: State) -> StoredSteps:
        """Returns the stored steps for reading, after checking that these settings can be used."""
        for keys, leaf in jax.tree_util.tree_leaves_with_path(self):
            if jnp.ndim(leaf):
                raise ValueError(
                    f"`{jax.tree_util.keystr(keys)[1:]}` must be a scalar, got shape "
                    f"{jnp.shape(leaf)}. To sweep a setting, `vmap` over it or over the buffer."
                )
        storage, state = self.storage(state), state.unpacked()
        storage.check(state.arrays)
        return StoredSteps(storage, state.arrays, state.ring, frozenset(self.view.sparse_fields))

    def has_items_of(self, view: View | None) -> bool:
        """Whether `view` is the buffer's own, apart from floats such as its discount."""
        return view is None or as_data(view) == as_data(self.view)

    def items(self, state: State, pool: Pool = OWN_ITEMS) -> Items:
        state, view = state.unpacked(), pool.view or self.view
        listed = state.listed if self.has_items_of(pool.view) else None
        items = items_of(view.starts(self.fields), self.steps(state), listed)
        return items if pool.last is None else items.newest(jnp.asarray(pool.last))

    def sampler_for(self, pool: Pool) -> Sampler:
        """Priorities cover all the buffer's own items, so any other pool is drawn uniformly."""
        return self.sampler if self.has_items_of(pool.view) and pool.last is None else Uniform()

    def total(self, state: State, pool: Pool = OWN_ITEMS) -> Array:
        """Returns the mass that `sample` draws from, a float32 scalar."""
        return self.sampler_for(pool).total(state.unpacked().sampler_state, self.items(state, pool))

    def empty_state(self, schema: Schema, signature: Signature, platform: Platform) -> State:
        self.view.check(schema)
        self.sampler.check(schema)
        ring = Ring.empty(self.num_envs, self.length, platform)
        storage = self._storage_for(schema, platform)
        for column in storage.columns:
            column.holder.check_holds(min(max(self.starts.longest, self.view.window), self.length))
        listed = StartList.empty(ring) if self.starts.needs_list else None
        arrays, sampler_state = storage.init(), self.sampler.init(ring, self.mesh_axes)
        counters = {name: jnp.zeros((), jnp.int32) for name in COUNTERS}
        schema = dataclasses.replace(schema, fields=without_functions(self.fields))
        keys = pytree_keys(schema, signature, platform, arrays.encodings)
        state = State(ring, arrays, listed, sampler_state, counters, None, schema, signature, keys)
        self.steps(state)

        names = {id(array): name for name, array in storage.large_arrays(arrays)}
        names |= {id(array): "priorities" for array in self.sampler.large_arrays(sampler_state)}
        names |= {id(array): "starts" for array in jax.tree.leaves(listed) if array.ndim > 1}
        leaves = jax.tree_util.tree_leaves_with_path(state)
        large = ((jax.tree_util.keystr(keys), names[id(x)]) for keys, x in leaves if id(x) in names)
        return dataclasses.replace(state, large_names=tuple(large)).packed()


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
