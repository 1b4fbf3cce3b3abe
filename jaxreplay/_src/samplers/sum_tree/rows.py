"""One row of a sum tree: the masses of a node's children.

Entries are the bits of float32 masses. A negative one counts as zero, which lets a leaf hold a
mass that is not in play yet.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base import draws
from jaxreplay._src.base.arrays import INT32_MAX, arange, take

HELD_BACK = -INT32_MAX - 1  # The sign bit.
# Up to this width a row is handled entry by entry, which joins the kernel of whatever uses it.
_NARROW = 32


def to_entry(mass: jax.Array) -> jax.Array:
    """int32 bits, which order as the masses do."""
    return lax.bitcast_convert_type(mass, jnp.int32)


def to_mass(entry: jax.Array) -> jax.Array:
    return lax.bitcast_convert_type(jnp.maximum(entry, 0), jnp.float32)


def row_sum(masses: jax.Array) -> jax.Array:
    if masses.shape[-1] > _NARROW:
        return masses.sum(-1)
    return sum((masses[..., i] for i in range(1, masses.shape[-1])), masses[..., 0])


def _choose(masses: jax.Array, target: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The child of each `[B, F]` row in which `target` falls, and the mass before that child.

    It is the last child that has mass and starts at or before `target`, so however the sums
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


def pick(values: jax.Array, child: jax.Array) -> jax.Array:
    return take(values, (arange(len(child)), child))


def split(position: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    """The row and column of a position among rows of `width`."""
    return position >> (width.bit_length() - 1), position & (width - 1)


def step_down(
    masses: jax.Array, words: jax.Array, interval: list[jax.Array]
) -> tuple[jax.Array, list[jax.Array]]:
    """A random child of each row, from within `interval`, and the part of that inside the child."""
    total = row_sum(masses)
    low, high = interval or (0.0, 1.0)
    child, before = _choose(masses, (low + draws.unit(words) * (high - low)) * total)
    mass = jnp.maximum(pick(masses, child), jnp.finfo(jnp.float32).tiny)
    return child, [jnp.clip((edge * total - before) / mass, 0.0, 1.0) for edge in interval]
