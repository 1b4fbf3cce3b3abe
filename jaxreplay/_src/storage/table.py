"""Rings of records in device arrays, laid out to be cheap to write and to gather."""

import dataclasses
import itertools
import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base.arrays import structure, unless_differentiated
from jaxreplay._src.base.platforms import Platform
from jaxreplay._src.base.types import PyTree
from jaxreplay._src.rings.grids import Grid, GridSize, grid_for

Key = Any  # Hashable and ordered.

_WORDS, _FLOATS, _GRADIENTS = "words", "floats", "gradients"
# Before this, JAX drops a custom derivative when it takes the gradient of a gradient of a `scan`.
_CAN_KEEP_FLOATS_AS_WORDS = jax.__version_info__ >= (0, 12, 1)


def to_bits(values: jax.Array) -> jax.Array:
    """The bit patterns as unsigned integers, with a trailing axis for keys and complex numbers.

    They compare exactly, and scatter in place, which bfloat16 and float8 don't.
    """
    if jax.dtypes.issubdtype(values.dtype, jax.dtypes.prng_key):
        return jax.random.key_data(values)
    if jnp.iscomplexobj(values):
        return to_bits(jnp.stack([values.real, values.imag], axis=-1))
    if values.dtype == jnp.bool_ or jax.dtypes.itemsize_bits(values.dtype) < 8:
        return values
    return lax.bitcast_convert_type(values, jnp.dtype(f"uint{8 * values.dtype.itemsize}"))


def from_bits(bits: jax.Array, dtype: Any) -> jax.Array:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(bits, dtype=dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        parts = from_bits(bits, jnp.finfo(dtype).dtype)
        return lax.complex(parts[..., 0], parts[..., 1])
    return bits if bits.dtype == dtype else lax.bitcast_convert_type(bits, dtype)


@jax.custom_jvp
def _without_gradient(values: jax.Array) -> jax.Array:
    return values


@_without_gradient.defjvp
def _(values: Any, tangents: Any) -> tuple[jax.Array, jax.Array]:
    warnings.warn(
        f"A field of dtype {values[0].dtype} is stored as bits, so the gradient through the buffer "
        "is 0. Store it as float32, or pass it through `jax.lax.stop_gradient` if you need none.",
        stacklevel=2,
    )
    return values[0], jnp.zeros_like(tangents[0])


def _is_kept_as_float(dtype: Any, platform: Platform) -> bool:
    """These scatter in place as they are, so gradients can pass through them."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return False
    size = jnp.finfo(dtype).bits
    return bool(size == 32 or (size == 64 and platform.has_float64))


def _storable(values: jax.Array, platform: Platform) -> jax.Array:
    if _is_kept_as_float(values.dtype, platform):
        return jnp.stack([values.real, values.imag], -1) if jnp.iscomplexobj(values) else values
    is_inexact = jnp.issubdtype(values.dtype, jnp.inexact)
    bits = to_bits(_without_gradient(values) if is_inexact else values)
    if not platform.is_accelerator:
        return bits
    # A TPU has arrays of 8, 16 and 32 bits. It converts any other kind whole, in each call.
    if bits.dtype == jnp.bool_:
        return bits.astype(jnp.uint8)
    if (size := jax.dtypes.itemsize_bits(bits.dtype)) < 8:
        return lax.bitcast_convert_type(bits, jnp.dtype(f"uint{size}")).astype(jnp.uint8)
    return lax.bitcast_convert_type(bits, jnp.uint32) if size == 64 else bits


def _from_storable(stored: jax.Array, dtype: Any, platform: Platform) -> jax.Array:
    if platform.is_accelerator and not _is_kept_as_float(dtype, platform):
        bits = jax.eval_shape(to_bits, jax.ShapeDtypeStruct((), dtype)).dtype
        if bits == jnp.bool_:
            return stored != 0
        if (size := jax.dtypes.itemsize_bits(bits)) < 8:
            stored = stored.astype(f"uint{size}")
        elif size == 64:
            stored = lax.bitcast_convert_type(stored, bits)
    return from_bits(stored, dtype)


@dataclasses.dataclass(frozen=True)
class _Entry:
    dtype: Any
    stored: jax.ShapeDtypeStruct
    array: int
    start: int  # Its place in that array's record.


class Table:
    """The layout of `[num_envs, length]` records. Their arrays are passed in and out as a list.

    On a CPU, sampling waits on memory, so all 32-bit scalars share one array: the flags, actions
    and rewards of a short window are then one cache line. Every other entry has an array of its
    own, which `time_major` applies to. On an accelerator each array costs a kernel, so there is
    one for each stored dtype.

    No gradient passes through integers, so the floats among those scalars also have a place in a
    last array, which is written and read only while JAX takes a derivative. Always keeping them
    there makes a cycle about 15% slower, so that is done only on a JAX that needs it.
    """

    def __init__(self, specs: Mapping[Key, jax.ShapeDtypeStruct], size: GridSize, time_major: bool):
        self._platform = size.platform
        stored = {
            key: jax.eval_shape(lambda value: _storable(value, size.platform), spec)
            for key, spec in specs.items()
        }
        groups: dict[Any, list[Key]] = {}
        for key, spec in stored.items():
            if size.platform.is_accelerator:
                group = spec.dtype.name if spec.size else key
            elif spec.dtype.itemsize == 4 and not spec.shape:
                is_word = _CAN_KEEP_FLOATS_AS_WORDS or spec.dtype != jnp.float32
                group = _WORDS if is_word else _FLOATS
            else:
                group = key
            groups.setdefault(group, []).append(key)
        if floats := [key for key in groups.get(_WORDS, ()) if stored[key].dtype == jnp.float32]:
            groups[_GRADIENTS] = floats

        self.groups = list(groups.values())  # The entries in each array.
        self._entries: dict[Key, _Entry] = {}
        self._gradients: dict[Key, _Entry] = {}
        self._grids: list[Grid] = []
        self._dtypes: list[Any] = []
        for array, (group, keys) in enumerate(groups.items()):
            entries, width = self._gradients if group == _GRADIENTS else self._entries, 0
            for key in keys:
                entries[key] = _Entry(specs[key].dtype, stored[key], array, width)
                width += stored[key].size
            is_shared = group in (_WORDS, _FLOATS, _GRADIENTS)
            self._grids.append(grid_for(size, width, time_major=time_major and not is_shared))
            self._dtypes.append(jnp.dtype(jnp.uint32 if group == _WORDS else stored[keys[0]].dtype))

    @staticmethod
    def of_tree(spec: PyTree, size: GridSize) -> "Table":
        """A table whose records are pytrees, for `read_tree` and `write_tree`."""
        return Table(dict(enumerate(jax.tree.leaves(spec))), size, time_major=False)

    def init(self) -> list[jax.Array]:
        pairs = zip(self._grids, self._dtypes, strict=True)
        return [jnp.zeros(grid.shape, dtype) for grid, dtype in pairs]

    def read(self, arrays: list[jax.Array], key: Key, env: jax.Array, slot: jax.Array) -> jax.Array:
        """One entry of the records at `env` and `slot`, led by their shape."""

        def value_of(entry: _Entry) -> jax.Array:
            grid, array = self._grids[entry.array], arrays[entry.array]
            flat = grid.read(array, env, slot, entry.start, entry.stored.size)
            stored = flat.reshape(slot.shape + entry.stored.shape)
            return _from_storable(stored, entry.dtype, self._platform)

        value = value_of(self._entries[key])
        if key in self._gradients:
            twin = value_of(self._gradients[key])  # Out of date if the step had no gradient.
            return unless_differentiated(value, jnp.where(twin == value, twin, value))
        return value

    def write(
        self,
        arrays: list[jax.Array],
        values: Mapping[Key, jax.Array],
        env: jax.Array,
        slot: jax.Array,
        mask: jax.Array,
    ) -> list[jax.Array]:
        """Writes some or all entries where `mask` is set. No two of those may share a place."""

        def flattened(key: Key, dtype: Any) -> jax.Array:
            stored = _storable(values[key], self._platform)
            stored = stored if stored.dtype == dtype else to_bits(stored)
            return stored.reshape(*slot.shape, self._entries[key].stored.size)

        def written(i: int, entries: dict[Key, _Entry]) -> jax.Array:
            array = arrays[i]
            for is_given, neighbours in itertools.groupby(self.groups[i], values.__contains__):
                if is_given:
                    keys = list(neighbours)
                    joined = jnp.concatenate([flattened(key, array.dtype) for key in keys], -1)
                    start = entries[keys[0]].start
                    array = self._grids[i].write(array, env, slot, mask, start, joined)
            return array

        last = len(arrays) - bool(self._gradients)
        changed = [written(i, self._entries) for i in range(last)]
        if self._gradients:
            changed.append(unless_differentiated(arrays[last], written(last, self._gradients)))
        return changed

    def read_tree(self, arrays: list[jax.Array], like: PyTree, *place: jax.Array) -> PyTree:
        leaves = [self.read(arrays, key, *place) for key in sorted(self._entries)]
        return structure(like).unflatten(leaves)

    def write_tree(
        self, arrays: list[jax.Array], tree: PyTree, *place: jax.Array
    ) -> list[jax.Array]:
        values = dict(zip(sorted(self._entries), jax.tree.leaves(tree), strict=True))
        return self.write(arrays, values, *place)
