"""Array helpers that keep their dtypes and ranks under x64 and strict promotion."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._src.base.jax_internals import NO_WRAPPING, bits_of, with_derivative, wrap_key_data
from jaxreplay._src.base.types import AnyArray, Array, DType, PyTree, PyTreeDef, Shape

Indices = Array | tuple[Array | slice, ...]

INT32_MAX = 2**31 - 1


def arange(start: int, stop: int | None = None) -> Array:
    return jnp.arange(start, stop, dtype=jnp.int32)


def int32(values: Array) -> Array:
    return values.astype(jnp.int32)


def count(mask: Array, axis: int | None = None) -> Array:
    return jnp.sum(mask, axis, dtype=jnp.int32)


def delayed(values: Array, initial: Array) -> Array:
    """Shifts `values` one place later along the first axis, and puts `initial` first."""
    return jnp.concatenate([initial[None], values[:-1]])


def saturating_add(total: Array, more: Array) -> Array:
    """Adds to a counter, which stops at the int32 maximum instead of overflowing."""
    return total + jnp.minimum(more, INT32_MAX - total)


def saturating_sum(numbers: Array, add_up: Callable[[Array], Array]) -> Array:
    """Sums with `add_up`, stopping at the int32 maximum. Sums of 16-bit halves can't overflow."""
    high, low = add_up(numbers >> 16), add_up(numbers & 0xFFFF)
    return jnp.where(high + (low >> 16) > INT32_MAX >> 16, INT32_MAX, (high << 16) + low)


def wrap(position: Array, length: int) -> Array:
    """Returns `position % length` for positions of `-length` or more, with one remainder."""
    return lax.rem(position + length, jnp.int32(length))


def take(array: Array, index: Indices) -> Array:
    """Returns `array[index]`, for indices that are known to be in bounds."""
    return array.at[index].get(mode="promise_in_bounds", **NO_WRAPPING)


def put(array: Array, index: Indices, values: jax.typing.ArrayLike) -> Array:
    """Sets `array[index]`, skipping indices past the end. An index may appear twice."""
    return array.at[index].set(values, mode="drop", **NO_WRAPPING)


def put_distinct(
    array: Array, index: tuple[Any, ...], values: jax.typing.ArrayLike, mask: AnyArray | np.bool_
) -> Array:
    """Sets `array[index]` where `mask` is true. Those indices must all differ.

    Promising that to XLA spares a GPU an atomic operation for each entry. To keep the promise, each
    masked-out row is sent to a different index past the end.
    """
    shape = jnp.broadcast_shapes(*(x.shape for x in (*index, mask) if not isinstance(x, slice)))
    past_the_end = len(array) + arange(math.prod(shape)).reshape(shape)
    place = array.at[(jnp.where(mask, index[0], past_the_end), *index[1:])]
    return place.set(values, mode="drop", unique_indices=True, **NO_WRAPPING)


def structure(tree: PyTree) -> PyTreeDef:
    """Returns the treedef, with a type that type checkers accept."""
    return jax.tree.structure(tree)


def with_axes(lead: Shape, spec: PyTree) -> PyTree:
    """Returns the shapes and dtypes in `spec`, with the axes `lead` put in front of each."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(lead + leaf.shape, leaf.dtype), spec)


def nbytes(tree: PyTree) -> int:
    """Returns the total size of the arrays, or of the shapes and dtypes, in `tree`."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@functools.cache
def value_range(dtype: DType) -> tuple[float, float]:
    """Returns the lowest and the highest finite value of `dtype`."""
    if dtype == jnp.bool_:
        return 0, 1
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)


def native(array: np.ndarray) -> np.ndarray:
    """Converts `array` to this machine's byte order, the only one that JAX accepts."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def is_key(array: Any) -> bool:
    """Whether an array, or a shape and dtype, is of random keys."""
    return jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)


def to_bits(values: Array) -> Array:
    """Returns the bit patterns as unsigned integers. Keys and complex numbers gain a last axis.

    Bits compare exactly, and XLA scatters them in place, which it doesn't do for bfloat16 and
    float8.
    """
    if is_key(values):
        return jax.random.key_data(values)
    if jnp.iscomplexobj(values):
        return to_bits(jnp.stack([values.real, values.imag], axis=-1))
    if values.dtype == jnp.bool_ or bits_of(values.dtype) < 8:
        return values
    return lax.bitcast_convert_type(values, jnp.dtype(f"uint{8 * values.dtype.itemsize}"))


def from_bits(bits: Array, dtype: Any) -> Array:
    if jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return wrap_key_data(bits, dtype)
    if jnp.issubdtype(dtype, jnp.complexfloating):
        parts = from_bits(bits, jnp.finfo(dtype).dtype)
        return lax.complex(parts[..., 0], parts[..., 1])
    return bits if bits.dtype == dtype else lax.bitcast_convert_type(bits, dtype)


def leading(mask: Array, like: Array) -> Array:
    """Adds trailing axes to `mask`, so that it lines up with the first axes of `like`."""
    return mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim))


@with_derivative
def _switch(values: tuple[Array, Array], tangents: tuple[Array, Array]) -> tuple[Array, Array]:
    """`_switch(a, b)` is `a`, but `b` while JAX takes a derivative."""
    return values[1], tangents[1]


def unless_in_grad(usual: Array, differentiable: Array) -> Array:
    """Returns `usual`, or `differentiable` while JAX takes a derivative. XLA drops the other."""
    # The `where` gives the result the `vmap` and mesh axes of both, whichever of them is chosen.
    return _switch(jnp.where(False, differentiable, usual), differentiable)


def select(mask: Array, chosen: PyTree, other: PyTree) -> PyTree:
    """Chooses between two pytrees, whose leaves have the leading shape of `mask`."""

    def pick(a: Array, b: Array) -> Array:
        picked = jnp.where(leading(mask, a), a, b)
        if jnp.issubdtype(a.dtype, jnp.floating) and bits_of(a.dtype) in (8, 16):
            # XLA would convert these to float32 to select them, which is slow and alters NaNs.
            bits = f"uint{8 * a.dtype.itemsize}"
            exact = pick(a.view(bits), b.view(bits)).view(a.dtype)
            return _switch(exact, picked)
        return picked

    return jax.tree.map(pick, chosen, other)


def zeroed(mask: Array, tree: PyTree) -> PyTree:
    """Returns `tree` with zeros where `mask` is false. Unlike multiplying, this clears NaNs too."""
    return select(mask, tree, jax.tree.map(jnp.zeros_like, tree))


def loop(
    times: int, body: Callable[[Array, PyTree], PyTree], carry: PyTree, reads: PyTree
) -> PyTree:
    """A `fori_loop` with an int32 counter, for a body that closes over the arrays `reads`.

    Under `shard_map`, the carry must start out varying over every mesh axis that it will ever vary
    over. So it is first made to vary as `reads` do.
    """
    if not times:
        return carry
    never = jnp.bool_(False)
    for array in jax.tree.leaves((carry, reads)):
        never |= jnp.zeros_like(array, jnp.bool_, shape=())
    carry = jax.tree.map(lambda leaf: jnp.where(never, leaf, leaf), carry)
    return lax.fori_loop(0, times, lambda i, state: body(jnp.int32(i), state), carry)
