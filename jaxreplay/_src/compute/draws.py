"""Exact random integers and permutations, at a cost that depends only on how many are drawn."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._src.base import Array
from jaxreplay._src.base.arrays import arange, int32, put_distinct, take
from jaxreplay._src.compute.platforms import Platform

_GOLDEN = 0x9E3779B9
_SHUFFLE_ROUNDS = 48


def seeds(key: Array, number: int) -> Array:
    """Returns uint32 `[2, number]`, which is 64 random bits for each draw.

    JAX's generator supplies 128 bits, and a hash spreads them over the draws. On a CPU that
    generator is a loop of 80 small kernels unless its output is tiny. The hash fuses into the
    kernels that use it.
    """
    return word(batch_bits(key), arange(number)[None])


def batch_bits(key: Array) -> Array:
    return jax.random.bits(key, (2, 2, 1), jnp.uint32)


def _scramble(word: Array) -> Array:
    """The finalizer of MurmurHash3: each input bit flips each output bit half of the time."""
    word = (word ^ (word >> 16)) * jnp.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * jnp.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def word(seed: Array, counter: Array) -> Array:
    """Returns element `counter` of the stream of random uint32 that each seed starts."""
    position = seed[0] + counter.astype(jnp.uint32) * jnp.uint32(_GOLDEN)
    return _scramble(_scramble(position) ^ seed[1])


def unit(words: Array) -> Array:
    """Turns random uint32 into uniform float32 in [0, 1)."""
    return int32(words >> 8).astype(jnp.float32) * 2.0**-24


def exponential(words: Array) -> Array:
    """Turns random uint32 into exponential float32 with rate 1, which are never 0."""
    return -jnp.log1p(-(int32(words >> 9).astype(jnp.float32) + 0.5) * 2.0**-23)


def _high_word(a: Array, b: Array) -> Array:
    """Returns the top 32 bits of `a * b`. `lax.mulhi` fails under `shard_map` in JAX 0.10."""
    a_high, a_low, b_high, b_low = a >> 16, a & 0xFFFF, b >> 16, b & 0xFFFF
    middle = a_high * b_low + (a_low * b_low >> 16)
    return a_high * b_high + (middle >> 16) + ((middle & 0xFFFF) + a_low * b_high >> 16)


def below(seed: Array, bound: Array) -> Array:
    """Returns uniform int32 in [0, `bound`), or 0 if `bound` is 0: the top word of `seed * bound`.

    With 64 bits the bias is below 2^-33. `jax.random.randint` is off by 2% at a bound of 1e8.
    """
    bound = jnp.broadcast_to(bound.astype(jnp.uint32), seed[0].shape)
    low = seed[0] * bound
    carry = low + _high_word(seed[1], bound) < low
    return int32(_high_word(seed[0], bound)) + int32(carry)


def distinct_below(seed: Array, bound: Array, platform: Platform) -> Array:
    """Returns `[B]` draws from [0, `bound`) without replacement. Ignore rows from `bound` on.

    These are the first `B` swaps of a Fisher-Yates shuffle, resolved all at once: row `i` swaps
    places `i` and `target[i]`, and takes whatever earlier swaps had moved to `target[i]`.
    """
    size = seed.shape[1]
    row = arange(size)
    target = row + below(seed, jnp.maximum(bound - row, 1))

    # If an earlier row had the same target, the latest such row left its own value there.
    sorted_target, order = lax.sort((target, row), num_keys=2)
    repeats = jnp.concatenate([jnp.zeros(1, bool), sorted_target[1:] == sorted_target[:-1]])
    earlier = put_distinct(row, (order,), jnp.where(repeats, jnp.roll(order, 1), -1), np.True_)

    # When its turn comes, a place holds the value of the last place that was swapped into it.
    moved_into = jnp.where(target > row, target, size)
    feeder = jnp.full_like(row, -1).at[moved_into].max(row, mode="drop")
    origin = jnp.where(feeder < 0, row, feeder)
    origin = platform.repeat(size.bit_length(), lambda _, link: take(link, link), origin)
    return jnp.where(earlier < 0, target, take(origin, jnp.maximum(earlier, 0)))


def shuffled(key: Array, position: Array, size: Array, platform: Platform) -> Array:
    """Returns the elements at `position` of a permutation of `range(size)` that `key` fixes.

    This is the swap-or-not shuffle of Hoang, Morris and Rogaway (2012). It permutes a range of any
    size in a fixed number of rounds, each of which pairs positions up and swaps half the pairs.
    """
    size = jnp.maximum(size, 1)
    pivot_seed, coin_seed = jnp.split(seeds(key, 2 * _SHUFFLE_ROUNDS), 2, axis=1)
    pivots = below(pivot_seed, size)

    def swap(i: Array, position: Array) -> Array:
        partner = pivots[i] - position
        partner = jnp.where(partner < 0, partner + size, partner)
        heads = word(coin_seed[:, i], jnp.maximum(position, partner)) >> 31 == 1
        return jnp.where(heads, partner, position)

    return platform.repeat(_SHUFFLE_ROUNDS, swap, jnp.minimum(position, size - 1), pivots)


def spread_order(seed: Array, size: int) -> Array:
    """Permutes `range(size)` so that each element is uniform, and any slice is evenly spread."""
    step = round(size * _GOLDEN / 2**32)
    while math.gcd(step, size) != 1:
        step += 1
    golden = jnp.asarray([row * step % size for row in range(size)], jnp.int32)
    return lax.rem(golden + below(seed, jnp.int32(size)), jnp.int32(size))
