"""A buffer's state, and the parts of a buffer bound to one."""

import dataclasses
import functools
import zlib
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import make_single_device_sharding

from jaxreplay._src.base import serialization
from jaxreplay._src.base.arrays import nbytes, saturating_add
from jaxreplay._src.base.compiling import on_current_mesh
from jaxreplay._src.base.display import Row, Summarized, form, known, size_in_words
from jaxreplay._src.base.packing import pack, unpack
from jaxreplay._src.base.platforms import Platform, platform_of
from jaxreplay._src.base.schema import Schema, show
from jaxreplay._src.base.settings import pytree, static
from jaxreplay._src.rings.grids import GridSize
from jaxreplay._src.rings.items import Items, StartList, items_of
from jaxreplay._src.rings.ring import Ring
from jaxreplay._src.samplers.base import Sampler
from jaxreplay._src.samplers.uniform import Uniform
from jaxreplay._src.storage.layout import Codecs, columns_of
from jaxreplay._src.storage.storage import Storage, StorageArrays, StoredSteps
from jaxreplay._src.views.base import View

COUNTERS = (
    "dropped_steps",
    "stale_updates",
    "rejected_priorities",
    "unshared_steps",
    "lost_episodes",
)

# The static settings of a buffer: each argument's name, with its value in words.
Signature = tuple[tuple[str, str], ...]


@pytree
class State(Summarized):
    """All that a buffer holds. Carry, donate and shard it; its attributes are not API."""

    # On an accelerator, the small arrays of the other attributes travel together in `words`.
    # So they do in a `Stateful`. Compiled code begins with `unpacked`, and ends with `packed`.

    ring: Ring
    arrays: StorageArrays
    listed: StartList | None
    masses: Any
    counters: dict[str, jax.Array]
    words: jax.Array | None
    schema: Schema = static()
    signature: Signature = static()

    @property
    def small_array(self) -> jax.Array:
        """One vector that shows where the state is, whether it is traced, and any leading axes."""
        return self.ring.end if self.words is None else self.words

    @property
    def is_donated(self) -> bool:
        # A `Stateful` donates the large arrays, and copies of the small ones.
        return any(
            not isinstance(x, jax.core.Tracer) and isinstance(x, jax.Array) and x.is_deleted()
            for x in (self.small_array, *self.arrays.records[:1])
        )

    def unpacked(self) -> "State":
        if self.words is None:
            return self
        return unpack(dataclasses.replace(self, words=None), self.words)

    def packed(self, *, even_on_cpu: bool = False) -> "State":
        platform = self.ring.platform
        if self.words is not None or not (platform.is_accelerator or even_on_cpu):
            return self
        rest, words = pack(self)
        return dataclasses.replace(rest, words=platform.computed_once(words))

    def _summary(self) -> tuple[str, list[Row]]:
        words: Any = known(self.words)
        on_host = dataclasses.replace(self, words=words).unpacked()
        built, size = dict(self.signature), known(on_host.ring.size)
        title = f"State of {built['capacity']} steps"
        if size is not None:
            slots = size.size * self.ring.length
            title = f"State: {size.sum():,} of {slots:,} steps ({size.sum() / slots:.0%})"
        if all(hasattr(leaf, "dtype") for leaf in jax.tree.leaves(self)):
            title += f", {size_in_words(nbytes(self))}"
        if self.is_donated:
            title += ", donated and no longer usable"
        rows: list[Row] = [
            (show(path), form(leaf))
            for path, leaf in zip(self.schema.paths, self.schema.leaves, strict=True)
        ]
        counts = {name: known(number) for name, number in on_host.counters.items()}
        return title, rows + [
            (f"! {name}", f"{n.sum():,}") for name, n in counts.items() if n is not None and n.any()
        ]

    def large_arrays(self) -> Iterator[tuple[str, Any]]:
        """The arrays that grow with the capacity, each with a name that a user would know."""
        arrays = self.arrays
        yield from zip(arrays.record_names, arrays.records, strict=True)
        for name, held in zip(arrays.column_names, arrays.held, strict=True):
            yield from ((name, array) for array in (held.values if held else ()))
        if self.listed is not None:
            yield from (("starts", self.listed.t), ("starts", self.listed.position))
        if self.masses is not None:
            yield from (("priorities", array) for array in self.masses.tree.large_arrays)

    def counted(self, **more: jax.Array | int | None) -> "State":
        counters = dict(self.counters)
        for name, number in more.items():
            if isinstance(number, jax.Array):
                counters[name] = saturating_add(counters[name], number)
        return dataclasses.replace(self, counters=counters)


def _layout(state: State) -> int:
    num_leading = np.ndim(state.small_array) - 1
    shapes = [np.shape(leaf)[num_leading:] for leaf in jax.tree.leaves(state)]
    forms = [
        (path, leaf.shape, str(leaf.dtype))
        for path, leaf in zip(state.schema.paths, state.schema.leaves, strict=True)
    ]
    return zlib.crc32(repr((state.signature, state.ring.platform, forms, shapes)).encode()) >> 1


serialization.register(State, _layout)


@pytree
class Config:
    """A buffer's settings as the compiled code sees them: always with an env axis."""

    view: View
    sampler: Sampler
    codecs: Codecs = static()
    num_envs: int = static()
    length: int = static()
    overwrite: bool = static()

    @property
    def most_items(self) -> int:
        return self.num_envs * self.view.starts.most_items(self.length)

    def storage(self, state: State) -> Storage:
        return self.storage_for(state.schema, state.ring.platform)

    def storage_for(self, schema: Schema, platform: Platform) -> Storage:
        sparse, time_major = tuple(self.view.sparse_fields.items()), not self.view.reads_runs
        size = GridSize(self.num_envs, self.length, platform)
        return _storage(schema, self.codecs, sparse, size, time_major, jax.enable_x64.value)

    def steps(self, state: State) -> StoredSteps:
        for keys, leaf in jax.tree.leaves_with_path(self):
            if jnp.ndim(leaf):
                raise ValueError(
                    f"`{jax.tree_util.keystr(keys)[1:]}` must be a scalar, got shape "
                    f"{jnp.shape(leaf)}. To sweep a setting, `vmap` over it or over the buffer."
                )
        storage, state = self.storage(state), state.unpacked()
        storage.check(state.arrays)
        return StoredSteps(storage, state.arrays, state.ring, frozenset(self.view.sparse_fields))

    def items(self, state: State, view: View | None = None) -> Items:
        """The drawable items, or those of another view, whose starts must be evenly spaced."""
        state = state.unpacked()
        return items_of((view or self.view).starts, state.ring, state.listed)

    def total(self, state: State, view: View | None = None) -> jax.Array:
        """float32, the mass that `sample` draws from: through another view, its number of items."""
        if view is not None:
            return self.items(state, view).total.astype(jnp.float32)
        state = state.unpacked()
        return self.sampler.total(state.masses, self.items(state))

    def arrivals(self, state: State, view: View | None, key: jax.Array, size: int) -> jax.Array:
        """As `Sampler.arrivals`, for what `sample` draws from."""
        sampler: Sampler = self.sampler if view is None else Uniform()
        state = state.unpacked()
        return sampler.arrivals(state.masses, self.items(state, view), key, size)


@functools.lru_cache(maxsize=64)
def _storage(
    schema: Schema,
    codecs: Codecs,
    sparse: tuple[tuple[str, int], ...],
    size: GridSize,
    time_major: bool,
    x64: bool,  # Part of the cache's key: it changes what codecs give.
) -> Storage:
    return Storage(schema, columns_of(schema, codecs, dict(sparse), size), size, time_major)


def empty_state(
    config: Config, schema: Schema, signature: Signature, platform: Platform, axis_name: Any = None
) -> State:
    config.view.check(schema)
    config.sampler.check(schema)
    ring = Ring.empty(config.num_envs, config.length, platform)
    state = State(
        ring=ring,
        arrays=config.storage_for(schema, platform).init(),
        listed=None if config.view.starts.evenly_spaced else StartList.empty(ring),
        masses=config.sampler.init(ring, axis_name),
        counters={name: jnp.zeros((), jnp.int32) for name in COUNTERS},
        words=None,
        schema=schema,
        signature=signature,
    )
    config.steps(state)
    return state.packed()


def empty_state_on(device: Any, config: Config, schema: Schema, signature: Signature) -> State:
    """Created on `device` and committed to it, or with None on JAX's default device."""
    placed: Any = {} if device is None else {"out_shardings": make_single_device_sharding(device)}
    create = jax.jit(empty_state, static_argnums=(1, 2, 3), **placed)
    state = create(config, schema, signature, platform_of(device))
    return on_current_mesh(state) if device is None else state
