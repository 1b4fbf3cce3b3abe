"""Makes a write wait for a read of the same array.

XLA orders operations by their data alone. Unless a write to an array depends on every read of it,
XLA writes to a copy, which takes time in proportion to the capacity.
"""

import functools

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, PyTree
from jaxreplay._src.base.arrays import to_bits


def after(reads: PyTree, value: Array) -> Array:
    """Returns `value`, of bools or integers, as a result that XLA must compute after `reads`.

    Pass a write's mask through this, and the write happens after those reads.
    """
    arrays = [leaf for leaf in jax.tree.leaves(reads) if leaf.size]
    if not arrays:
        return value
    firsts = (to_bits(array).ravel()[0].astype(jnp.uint32) for array in arrays)
    number = functools.reduce(jnp.bitwise_xor, firsts)
    # A square leaves 0 or 1 when divided by 4, so this is always true. XLA doesn't know that.
    return jnp.where((number * number) & 2 == 0, value, ~value)
