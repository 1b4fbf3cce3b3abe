"""Discounted sums over a time axis."""

from __future__ import annotations

import chex
import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base import Array, ArrayLike, DType, PyTree, Scalar
from jaxreplay._src.base.arrays import arange, leading, zeroed
from jaxreplay._src.base.settings import real_number, whole_number
from jaxreplay._src.compute import compiled
from jaxreplay._src.steps import inputs

_FEW_POWERS = 8


def return_dtype(*dtypes: DType) -> DType:
    """Returns are summed in float32 at least, since bfloat16 can't tell 0.99 from 0.988."""
    return jnp.float64 if any(dtype == jnp.float64 for dtype in dtypes) else jnp.float32


def powers(discount: Scalar, number: int, dtype: DType) -> Array:
    """Returns the first `number` powers of `discount`, from 1."""
    base = jnp.asarray(discount, dtype)
    if number <= _FEW_POWERS:  # Integer powers become products, which need no kernel of their own.
        return jnp.stack([base**exponent for exponent in range(number)])
    # The first power is set apart, since the gradient of `0.0 ** 0.0` is NaN.
    return jnp.concatenate([jnp.ones(1, dtype), base ** arange(1, number).astype(dtype)])


def window_sum(rewards: Array, length: Array, discount: Scalar) -> Array:
    """Returns the discounted sums of the first `length` `[B]` of the `[B, n, ...]` rewards."""
    factors = powers(discount, rewards.shape[1], return_dtype(rewards.dtype))
    return weighted_sum(rewards, length, factors[None])


def weighted_sum(rewards: Array, length: Array, factors: Array) -> Array:
    """Like `window_sum`, given `[B, n]` or `[1, n]` factors, of which the first is 1."""
    chex.assert_shape(length, rewards.shape[:1])
    rewards, n = rewards.astype(return_dtype(rewards.dtype)), rewards.shape[1]
    if n == 1:
        return rewards[:, 0]
    terms = rewards * leading(factors.astype(rewards.dtype), rewards)
    return zeroed(arange(n)[None] < length[:, None], terms).sum(1)


def running_products(discounts: Array, length: Array) -> Array:
    """Returns `[B, n + 1]` products of the `[B, n]` discounts, from 1. They stop at `length`."""
    inside = arange(discounts.shape[1])[None] < length[:, None]
    factors = jnp.pad(jnp.where(inside, discounts, 1), ((0, 0), (1, 0)), constant_values=1)
    return lax.associative_scan(jnp.multiply, factors, axis=1)


def _checked(
    reward: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    next_value: ArrayLike | None,
    discount: ArrayLike,
    axis: int,
) -> tuple[PyTree, ...]:
    """Returns the same arguments as arrays, with the axis made non-negative."""
    reward = jnp.asarray(inputs.detached(reward))
    shape = jnp.shape(jnp.asarray(terminated if truncated is None else truncated))
    if not -len(shape) <= axis < len(shape) or reward.shape[: len(shape)] != shape:
        raise ValueError(
            f"The flags must have the time axis {axis}, and `reward` must begin with their shape. "
            f"Got flags of shape {shape} and `reward` of shape {reward.shape}."
        )
    flags = inputs.flag("terminated", terminated, shape), inputs.flag("truncated", truncated, shape)
    value = None if next_value is None else jnp.asarray(inputs.detached(next_value))
    dtype = return_dtype(reward.dtype, getattr(value, "dtype", reward.dtype))
    if value is not None:
        spec = jax.ShapeDtypeStruct(reward.shape, dtype)
        value = jnp.asarray(inputs.array_like("next_value", value, spec, ()))
    if inputs.ndim("discount", discount):
        factor = inputs.array_like("discount", discount, jax.ShapeDtypeStruct((), dtype), shape)
    else:
        factor = inputs.scalar("discount", real_number("discount", discount, 1), dtype)
    return reward.astype(dtype), *flags, value, factor, int(axis) % len(shape)


def _n_step(n_step: int, reward: Array, stops: Array, value: Array, factor: Array) -> Array:
    def one_step_more(returns: Array, _: None) -> tuple[Array, None]:
        return reward + factor * jnp.where(stops, value, jnp.roll(returns, -1, 0)), None

    # The `where` makes the carry vary as `stops` does, which `shard_map` requires.
    returns = reward + factor * jnp.where(stops, value, value)
    if (more_steps := min(n_step, len(reward)) - 1) > 0:
        returns, _ = lax.scan(one_step_more, returns, length=more_steps)
    return returns


def _to_the_end(reward: Array, stops: Array, value: Array, factor: Array) -> Array:
    def join(later: tuple[Array, ...], earlier: tuple[Array, ...]) -> tuple[Array, ...]:
        total, scale, stopped = earlier
        total = jnp.where(stopped, total, total + scale * later[0])
        return total, scale * later[1], stopped | later[2]

    own = reward + factor * jnp.where(stops, value, 0)
    parts = (own, jnp.broadcast_to(factor, own.shape), jnp.broadcast_to(stops, own.shape))
    return lax.associative_scan(join, parts, reverse=True)[0]


@compiled(0, 6, out_specs=lambda n_step, reward, *_: reward)
def _returns(
    n_step: int | None,
    reward: Array,
    terminated: Array,
    truncated: Array,
    value: Array | None,
    factor: Array,
    axis: int,
) -> Array:
    value = jnp.zeros_like(reward) if value is None else zeroed(~terminated, value)
    ends = terminated | truncated
    reward, ends, value = (jnp.moveaxis(x, axis, 0) for x in (reward, ends, value))
    if factor.ndim:
        factor = leading(jnp.moveaxis(factor, axis, 0), reward)
    arrays = reward, leading(ends.at[-1:].set(True), reward), value, factor
    returns = _to_the_end(*arrays) if n_step is None else _n_step(n_step, *arrays)
    return jnp.moveaxis(returns, 0, axis)


def n_step_returns(
    reward: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    n_step: int,
    discount: ArrayLike = 0.99,
    next_value: ArrayLike | None = None,
    axis: int = 0,
) -> Array:
    """Computes the n-step return from every step of a rollout or a sampled sequence.

    With `k` the number of steps up to `n_step`, the episode's end or the array's end, whichever
    comes first:

        G[t] = sum(discount**i * reward[t + i] for i in range(k))
               + discount**k * next_value[t + k - 1]    # unless that step is terminated

    Args:
      reward: `[T, ...]`. It may have more trailing axes than the flags.
      terminated: `[T, ...]`, true where the episode reached a terminal state.
      truncated: `[T, ...]`, true where the episode was cut short, as by a time limit.
      n_step: the most rewards in one sum.
      discount: a scalar from 0 to 1, or an array with the shape of the flags. Each step's entry, of
        any sign, then multiplies all that follows that step.
      next_value: the value of each step's `next_obs`, with the shape of `reward`. Zero by default.
      axis: the time axis of the flags. Use 1 for the `[B, L]` of a batch of sequences.

    Returns:
      Floats with the shape of `reward`.

    Examples:
      >>> jaxreplay.n_step_returns([1, 2, 4], [0, 0, 0], [0, 0, 1], n_step=2, discount=0.5)
      Array([2., 4., 4.], dtype=float32)
    """
    arguments = _checked(reward, terminated, truncated, next_value, discount, axis)
    return _returns(whole_number("n_step", n_step), *arguments)


def discounted_returns(
    reward: ArrayLike,
    terminated: ArrayLike,
    truncated: ArrayLike,
    *,
    discount: ArrayLike = 0.99,
    next_value: ArrayLike | None = None,
    axis: int = 0,
) -> Array:
    """Computes the return from every step to the end of its episode, or of the array.

    This is `n_step_returns` with no limit on `n_step`, and has its other arguments. So a return
    bootstraps from `next_value` at a truncation and at the array's end.

    Examples:
      >>> jaxreplay.discounted_returns([1, 2, 4], [0, 0, 1], [0, 0, 0], discount=0.5)
      Array([3., 4., 4.], dtype=float32)
    """
    return _returns(None, *_checked(reward, terminated, truncated, next_value, discount, axis))
