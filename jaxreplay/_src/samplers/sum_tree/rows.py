"""One row of a sum tree: the masses of a node's children.

Entries are the bits of float32 masses. A negative one counts as zero, which lets a leaf hold the
mass of an item that isn't drawable yet.
"""

import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base import Array, draws
from jaxreplay._src.base.arrays import INT32_MAX, arange, take

HELD_BACK = -INT32_MAX - 1  # The sign bit.
# Up to this width, a row is handled entry by entry, which fuses into the kernel that uses it.
_NARROW = 32


def to_entry(mass: Array) -> Array:
    """Returns the bits as int32, which sort in the same order as the masses."""
    return lax.bitcast_convert_type(mass, jnp.int32)


def to_mass(entry: Array) -> Array:
    return lax.bitcast_convert_type(jnp.maximum(entry, 0), jnp.float32)


def row_sum(masses: Array) -> Array:
    if masses.shape[-1] > _NARROW:
        return masses.sum(-1)
    return sum((masses[..., i] for i in range(1, masses.shape[-1])), masses[..., 0])


def _choose(masses: Array, target: Array) -> tuple[Array, Array]:
    """Returns the child of each `[B, F]` row that `target` falls in, and the mass before it.

    That is the last child that has mass and starts at or before `target`. So however the sums
    round, an empty child is never chosen.
    """
    fan_out = masses.shape[-1]
    if fan_out > _NARROW:
        column, starts = arange(fan_out), lax.cumsum(jnp.pad(masses[:, :-1], ((0, 0), (1, 0))), 1)
        reached = (masses > 0) & (starts <= target[:, None])
        return jnp.where(reached, column[None], 0).max(1), jnp.where(reached, starts, 0.0).max(1)
    child = jnp.zeros_like(target, jnp.int32)
    before = start = jnp.zeros_like(target)
    for i in range(1, fan_out):
        start += masses[:, i - 1]
        reached = (masses[:, i] > 0) & (start <= target)
        child, before = jnp.where(reached, i, child), jnp.where(reached, start, before)
    return child, before


def pick(values: Array, child: Array) -> Array:
    return take(values, (arange(len(child)), child))


def split(position: Array, width: int) -> tuple[Array, Array]:
    """Returns the row and column of a position, for rows whose `width` is a power of two."""
    return position >> (width.bit_length() - 1), position & (width - 1)


def step_down(masses: Array, words: Array, interval: list[Array]) -> tuple[Array, list[Array]]:
    """Samples a child of each row within `interval`, and rescales the interval to that child."""
    total = row_sum(masses)
    low, high = interval or (0.0, 1.0)
    child, before = _choose(masses, (low + draws.unit(words) * (high - low)) * total)
    mass = jnp.maximum(pick(masses, child), jnp.finfo(jnp.float32).tiny)
    return child, [jnp.clip((edge * total - before) / mass, 0.0, 1.0) for edge in interval]
