"""Array helpers that keep their dtypes and ranks under x64 and strict promotion."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._src.base.types import PyTree

INT32_MAX = 2**31 - 1


def arange(start: int, stop: int | None = None) -> jax.Array:
    return jnp.arange(start, stop, dtype=jnp.int32)


def int32(values: jax.Array) -> jax.Array:
    return values.astype(jnp.int32)


def count(mask: jax.Array, axis: int | None = None) -> jax.Array:
    return jnp.sum(mask, axis, dtype=jnp.int32)


def delayed(values: jax.Array, initial: jax.Array) -> jax.Array:
    """Each row's predecessor along the first axis, with `initial` before the first."""
    return jnp.concatenate([initial[None], values[:-1]])


def saturating_add(total: jax.Array, more: jax.Array) -> jax.Array:
    """For counters, which must never wrap round to look small."""
    return total + jnp.minimum(more, INT32_MAX - total)


def saturating_sum(numbers: jax.Array, add_up: Callable[[jax.Array], jax.Array]) -> jax.Array:
    """As `saturating_add`, for the sum that `add_up` takes. The halves can't overflow."""
    high, low = add_up(numbers >> 16), add_up(numbers & 0xFFFF)
    return jnp.where(high + (low >> 16) > INT32_MAX >> 16, INT32_MAX, (high << 16) + low)


def wrap(position: jax.Array, length: int) -> jax.Array:
    """`position % length` for positions from `-length` up, at the cost of one remainder."""
    return lax.rem(position + length, jnp.int32(length))


def take(array: jax.Array, index: Any) -> jax.Array:
    """`array[index]` for indices that are known to be in bounds."""
    return array.at[index].get(mode="promise_in_bounds", wrap_negative_indices=False)


def put(array: jax.Array, index: Any, values: Any) -> jax.Array:
    """Sets `array[index]`, skipping indices past the end. A place may be named twice."""
    return array.at[index].set(values, mode="drop", wrap_negative_indices=False)


def put_distinct(array: jax.Array, index: tuple[Any, ...], values: Any, mask: Any) -> jax.Array:
    """Sets `array[index]` where `mask` is set, and no two of those places are the same.

    Saying so spares a GPU an atomic operation for each entry. To keep it true, each masked row
    gets a place of its own past the end.
    """
    shape = jnp.broadcast_shapes(*(x.shape for x in (*index, mask) if not isinstance(x, slice)))
    past_the_end = len(array) + arange(math.prod(shape)).reshape(shape)
    place = array.at[(jnp.where(mask, index[0], past_the_end), *index[1:])]
    return place.set(values, mode="drop", unique_indices=True, wrap_negative_indices=False)


def structure(tree: PyTree) -> Any:
    """The treedef, whose class type checkers can't see."""
    return jax.tree.structure(tree)


def nbytes(tree: PyTree) -> int:
    """The size of arrays, or of what their shapes and dtypes describe."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


@functools.cache
def value_range(dtype: Any) -> tuple[float, float]:
    """The lowest and highest finite values."""
    if dtype == jnp.bool_:
        return 0, 1
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).min), int(jnp.iinfo(dtype).max)
    return float(jnp.finfo(dtype).min), float(jnp.finfo(dtype).max)


def native(array: np.ndarray) -> np.ndarray:
    """`array` in this machine's byte order, the only one that JAX takes."""
    return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder("="))


def leading(mask: jax.Array, like: jax.Array) -> jax.Array:
    """`mask` with trailing axes added, to line up with the first axes of `like`."""
    return mask.reshape(mask.shape + (1,) * (like.ndim - mask.ndim))


@jax.custom_jvp
def _switch(usual: jax.Array, differentiable: jax.Array) -> jax.Array:
    return usual


_switch.defjvp(lambda values, tangents: (values[1], tangents[1]))


def unless_differentiated(usual: jax.Array, differentiable: jax.Array) -> jax.Array:
    """`usual`, or the other while JAX takes a derivative. The compiler drops the unused one."""
    never = jnp.zeros_like(differentiable, jnp.bool_, shape=())
    return _switch(jnp.where(never, usual, usual), differentiable)  # Alike under `shard_map`.


def select(mask: jax.Array, chosen: PyTree, other: PyTree) -> PyTree:
    """Picks between two pytrees, whose leaves lead with the shape of `mask`."""

    def pick(a: jax.Array, b: jax.Array) -> jax.Array:
        picked = jnp.where(leading(mask, a), a, b)
        if jnp.issubdtype(a.dtype, jnp.floating) and jax.dtypes.itemsize_bits(a.dtype) in (8, 16):
            # XLA would widen these to select them, which is slow and alters NaNs.
            bits = f"uint{8 * a.dtype.itemsize}"
            exact = pick(a.view(bits), b.view(bits)).view(a.dtype)
            return _switch(exact, picked)
        return picked

    return jax.tree.map(pick, chosen, other)


def zeroed(mask: jax.Array, tree: PyTree) -> PyTree:
    """`tree` with zeros where `mask` is false. Unlike a product, this stops NaNs too."""
    return select(mask, tree, jax.tree.map(jnp.zeros_like, tree))


def loop(times: int, body: Callable[[jax.Array, Any], Any], carry: Any, reads: PyTree) -> Any:
    """A `fori_loop` with an int32 counter, for a body that closes over the arrays `reads`.

    Under `shard_map` a carry must start out varying over every mesh axis that it ever will.
    """
    if not times:
        return carry
    never = jnp.bool_(False)
    for array in jax.tree.leaves((carry, reads)):
        never |= jnp.zeros_like(array, jnp.bool_, shape=())
    carry = jax.tree.map(lambda leaf: jnp.where(never, leaf, leaf), carry)
    return lax.fori_loop(0, times, lambda i, state: body(jnp.int32(i), state), carry)
