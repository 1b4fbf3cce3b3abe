"""Keeps a record of named entries for each env and slot, in arrays that are fast to index."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any, NamedTuple, NoReturn

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._src.base import Array, PyTree, Shape, jax_internals
from jaxreplay._src.base.arrays import from_bits, structure, to_bits, unless_in_grad
from jaxreplay._src.compute.platforms import Platform
from jaxreplay._src.rings import GridSize, grid_for
from jaxreplay._src.rings.grids import Grid

Key = Any  # Hashable and ordered.

_WORDS, _GRADIENTS = "words", "gradients"


@jax_internals.with_derivative
def _refusing_gradients(values: tuple[Array], tangents: tuple[Array]) -> NoReturn:
    raise TypeError(
        f"A field of dtype {values[0].dtype} is stored as bits, so no gradient can pass through "
        "the buffer. Store it as float32 and uncompressed, or add it through "
        "`jax.lax.stop_gradient` if you need none."
    )


def _is_kept_as_float(dtype: np.dtype, platform: Platform) -> bool:
    """These dtypes scatter in place without becoming bits, so gradients can pass through them."""
    if not jnp.issubdtype(dtype, jnp.inexact):
        return False
    size = jnp.finfo(dtype).bits
    return bool(size == 32 or (size == 64 and platform.has_float64))


def _storable(values: Array, platform: Platform) -> Array:
    if _is_kept_as_float(values.dtype, platform):
        return jnp.stack([values.real, values.imag], -1) if jnp.iscomplexobj(values) else values
    return _usual_bits(values) if platform.joins_arrays else _bits(values)


def _bits(values: Array) -> Array:
    is_inexact = jnp.issubdtype(values.dtype, jnp.inexact)
    return to_bits(_refusing_gradients(values) if is_inexact else values)


def _usual_bits(values: Array) -> Array:
    """A TPU has arrays of 8, 16 and 32 bits. It converts any other array in every call."""
    bits = _bits(values)
    if bits.dtype == jnp.bool_:
        return bits.astype(jnp.uint8)
    if (size := jax_internals.bits_of(bits.dtype)) < 8:
        return lax.bitcast_convert_type(bits, jnp.dtype(f"uint{size}")).astype(jnp.uint8)
    return lax.bitcast_convert_type(bits, jnp.uint32) if size == 64 else bits


def _from_storable(stored: Array, dtype: np.dtype, platform: Platform) -> Array:
    if platform.joins_arrays and not _is_kept_as_float(dtype, platform):
        return _from_usual_bits(stored, dtype)
    return from_bits(stored, dtype)


def _from_usual_bits(stored: Array, dtype: np.dtype) -> Array:
    bits = jax.eval_shape(to_bits, jax.ShapeDtypeStruct((), dtype)).dtype
    if bits == jnp.bool_:
        return stored != 0
    if (size := jax_internals.bits_of(bits)) < 8:
        stored = stored.astype(f"uint{size}")
    elif size == 64:
        stored = lax.bitcast_convert_type(stored, bits)
    return from_bits(stored, dtype)


def to_bytes(values: Array) -> Array:
    """Returns the bytes of values of any dtype. Wider values gain axes at the end."""
    return lax.bitcast_convert_type(_usual_bits(values), jnp.uint8)


def from_bytes(data: Array, shape: Shape, dtype: np.dtype) -> Array:
    """The inverse of `to_bytes`, whatever the shape of `data`."""
    values = jax.ShapeDtypeStruct(shape, dtype)
    data = data.reshape(jax.eval_shape(to_bytes, values).shape)
    bits = lax.bitcast_convert_type(data, jax.eval_shape(_usual_bits, values).dtype)
    return _from_usual_bits(bits, dtype)


@dataclasses.dataclass(frozen=True)
class _Placement:
    dtype: np.dtype
    stored: jax.ShapeDtypeStruct
    array: int
    start: int  # Where it begins within that array's record.


class EntryBytes(NamedTuple):
    """Where an entry's bytes are, in a CPU's layout."""

    array: int
    offset: int
    size: int
    env_stride: int
    slot_stride: int


class RecordTable:
    """The layout of `[num_envs, length]` records. Their arrays are passed in and out as a list.

    On a CPU, sampling is limited by memory, so all 32-bit scalars share one array of uint32 words:
    the flags, actions and rewards of a short window then fit one cache line. Every other entry has
    an array of its own, to which `time_major` applies. On an accelerator each array costs a kernel,
    so there is one for each stored dtype.

    No gradient passes through integers. So the floats among those scalars have a second copy in a
    last array, which is written and read only while JAX takes a derivative. Always keeping them
    there would make a cycle about 15% slower.
    """

    def __init__(self, specs: Mapping[Key, jax.ShapeDtypeStruct], size: GridSize, time_major: bool):
        self._platform = size.platform
        stored = {
            key: jax.eval_shape(lambda value: _storable(value, size.platform), spec)
            for key, spec in specs.items()
        }
        groups: dict[object, list[Key]] = {}
        for key, spec in stored.items():
            if size.platform.joins_arrays:
                group = spec.dtype.name if spec.size else key
            elif spec.dtype.itemsize == 4 and not spec.shape:
                group = _WORDS
            else:
                group = key
            groups.setdefault(group, []).append(key)
        if floats := [key for key in groups.get(_WORDS, ()) if stored[key].dtype == jnp.float32]:
            groups[_GRADIENTS] = floats

        self.groups = list(groups.values())  # The entries in each array.
        self._entries: dict[Key, _Placement] = {}
        self._gradients: dict[Key, _Placement] = {}
        self._grids: list[Grid] = []
        self.specs: list[jax.ShapeDtypeStruct] = []  # Of the arrays.
        for array, (group, keys) in enumerate(groups.items()):
            entries, width = self._gradients if group == _GRADIENTS else self._entries, 0
            for key in keys:
                entries[key] = _Placement(specs[key].dtype, stored[key], array, width)
                width += stored[key].size
            is_shared = group in (_WORDS, _GRADIENTS)
            self._grids.append(grid_for(size, width, time_major=time_major and not is_shared))
            dtype = jnp.uint32 if group == _WORDS else stored[keys[0]].dtype
            self.specs.append(jax.ShapeDtypeStruct(self._grids[-1].shape, dtype))

    @staticmethod
    def of_tree(spec: PyTree, size: GridSize) -> "RecordTable":
        """Returns a table whose records are pytrees, for `read_tree` and `write_tree`."""
        return RecordTable(dict(enumerate(jax.tree.leaves(spec))), size, time_major=False)

    def init(self) -> list[Array]:
        return [jnp.zeros(spec.shape, spec.dtype) for spec in self.specs]

    def bytes_of(self, key: Key) -> EntryBytes:
        entry = self._entries[key]
        in_entries = entry.start, entry.stored.size, *self._grids[entry.array].strides
        itemsize = self.specs[entry.array].dtype.itemsize
        return EntryBytes(entry.array, *(number * itemsize for number in in_entries))

    def read(self, arrays: list[Array], key: Key, env: Array, slot: Array) -> Array:
        """Returns one entry of the records at `env` and `slot`, with their leading shape."""

        def value_of(entry: _Placement) -> Array:
            grid, array = self._grids[entry.array], arrays[entry.array]
            flat = grid.read(array, env, slot, entry.start, entry.stored.size)
            stored = flat.reshape(slot.shape + entry.stored.shape)
            return _from_storable(stored, entry.dtype, self._platform)

        value = value_of(self._entries[key])
        if key in self._gradients:
            # This is out of date if the step was added outside a derivative.
            twin = value_of(self._gradients[key])
            return unless_in_grad(value, jnp.where(twin == value, twin, value))
        return value

    def write(
        self,
        arrays: list[Array],
        values: Mapping[Key, Array],
        env: Array,
        slot: Array,
        mask: Array,
        first: Array | None = None,
    ) -> list[Array]:
        """Writes some or all entries where `mask` is true. No record may be written twice.

        Where only `first` is true, it writes just the table's first entry, which must be a scalar.
        """
        chex.assert_tree_shape_prefix((env, mask, list(values.values())), slot.shape)

        def flattened(key: Key, dtype: np.dtype) -> Array:
            stored = _storable(values[key], self._platform)
            stored = stored if stored.dtype == dtype else to_bits(stored)
            return stored.reshape(*slot.shape, self._entries[key].stored.size)

        def written(i: int, entries: dict[Key, _Placement]) -> Array:
            array = arrays[i]
            for is_given, neighbours in itertools.groupby(self.groups[i], values.__contains__):
                if is_given:
                    keys = list(neighbours)
                    joined = jnp.concatenate([flattened(key, array.dtype) for key in keys], -1)
                    grid, start = self._grids[i], entries[keys[0]].start
                    if first is not None and i == start == 0:
                        array = grid.write_with_first(array, env, slot, mask, first, joined)
                    else:
                        array = grid.write(array, env, slot, mask, start, joined)
            return array

        last = len(arrays) - bool(self._gradients)
        changed = [written(i, self._entries) for i in range(last)]
        if self._gradients:
            changed.append(unless_in_grad(arrays[last], written(last, self._gradients)))
        return changed

    def read_tree(self, arrays: list[Array], like: PyTree, *place: Array) -> PyTree:
        leaves = [self.read(arrays, key, *place) for key in sorted(self._entries)]
        return structure(like).unflatten(leaves)

    def write_tree(self, arrays: list[Array], tree: PyTree, *place: Array) -> list[Array]:
        values = dict(zip(sorted(self._entries), jax.tree.leaves(tree), strict=True))
        return self.write(arrays, values, *place)
