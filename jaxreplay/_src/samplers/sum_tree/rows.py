"""One row of a sum tree: the masses of a node's children.

Entries are the bits of float32 masses. A negative one counts as zero, which lets a leaf hold the
mass of an item that isn't drawable yet. In a leaf, any entry from `UNIT_MASS` up counts as 1.
"""

from collections.abc import Callable

import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base import Array
from jaxreplay._src.base.arrays import INT32_MAX, arange, take
from jaxreplay._src.compute import draws

PENDING = -INT32_MAX - 1  # The sign bit.
# Even with this mass in each of 2^30 slots, the most that a buffer has, the total is finite.
MAX_MASS = 2.0**96
UNIT_MASS = 0x6F800001  # The first entry above that of `MAX_MASS`.
_ONE = 0x3F800000  # The bits of 1.0.
# Up to this width, a row is handled entry by entry, which fuses into the kernel that uses it.
_NARROW = 32

# Turns entries into masses. It is applied to one column at a time, or a GPU would spend a kernel.
Decode = Callable[[Array], Array]


def to_entry(mass: Array) -> Array:
    """Returns the bits as int32, which sort in the same order as the masses."""
    return lax.bitcast_convert_type(mass, jnp.int32)


def to_mass(entry: Array) -> Array:
    return lax.bitcast_convert_type(jnp.maximum(entry, 0), jnp.float32)


def as_counted(leaves: Array) -> Array:
    """Returns what entries of the leaves add to the sums, still as entries."""
    return jnp.where(leaves >= UNIT_MASS, _ONE, leaves)


def leaf_mass(leaves: Array) -> Array:
    return to_mass(as_counted(leaves))


def _unchanged(masses: Array) -> Array:
    return masses


def row_sum(rows: Array, decode: Decode = _unchanged) -> Array:
    if rows.shape[-1] > _NARROW:
        return decode(rows).sum(-1)
    return sum((decode(rows[..., i]) for i in range(1, rows.shape[-1])), decode(rows[..., 0]))


def _choose(rows: Array, target: Array, decode: Decode = _unchanged) -> tuple[Array, Array]:
    """Returns the child of each `[B, F]` row that `target` falls in, and the mass before it.

    That is the last child that has mass and starts at or before `target`. So however the sums
    round, an empty child is never chosen.
    """
    fan_out = rows.shape[-1]
    if fan_out > _NARROW:
        masses = decode(rows)
        column, starts = arange(fan_out), lax.cumsum(jnp.pad(masses[:, :-1], ((0, 0), (1, 0))), 1)
        reached = (masses > 0) & (starts <= target[:, None])
        return jnp.where(reached, column[None], 0).max(1), jnp.where(reached, starts, 0.0).max(1)
    child = jnp.zeros_like(target, jnp.int32)
    before = start = jnp.zeros_like(target)
    for i in range(1, fan_out):
        start += decode(rows[:, i - 1])
        reached = (decode(rows[:, i]) > 0) & (start <= target)
        child, before = jnp.where(reached, i, child), jnp.where(reached, start, before)
    return child, before


def pick(values: Array, child: Array) -> Array:
    return take(values, (arange(len(child)), child))


def split(position: Array, width: int) -> tuple[Array, Array]:
    """Returns the row and column of a position, for rows whose `width` is a power of two."""
    return position >> (width.bit_length() - 1), position & (width - 1)


def _target(words: Array, interval: list[Array], total: Array) -> Array:
    low, high = interval or (0.0, 1.0)
    return (low + draws.unit(words) * (high - low)) * total


def choose_leaf(leaves: Array, words: Array, interval: list[Array]) -> Array:
    """Samples a column of each row of leaves, within `interval`."""
    return _choose(leaves, _target(words, interval, row_sum(leaves, leaf_mass)), leaf_mass)[0]


def step_down(masses: Array, words: Array, interval: list[Array]) -> tuple[Array, list[Array]]:
    """Samples a child of each row within `interval`, and rescales the interval to that child."""
    total = row_sum(masses)
    child, before = _choose(masses, _target(words, interval, total))
    mass = jnp.maximum(pick(masses, child), jnp.finfo(jnp.float32).tiny)
    return child, [jnp.clip((edge * total - before) / mass, 0.0, 1.0) for edge in interval]
