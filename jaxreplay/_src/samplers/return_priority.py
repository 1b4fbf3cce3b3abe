"""Initial priorities that are computed from an item's rewards."""

from __future__ import annotations

import dataclasses

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, Scalar, static
from jaxreplay._src.base.arrays import arange, take
from jaxreplay._src.base.settings import settings, traceable, whole_number
from jaxreplay._src.rings import Position
from jaxreplay._src.steps import Schema
from jaxreplay._src.steps.returns import window_sum
from jaxreplay._src.storage import StoredSteps


@settings
class ReturnPriority:
    """As `Prioritized(initial=...)`, favours new items that contain rewards, of either sign.

        G = sum(discount**i * abs(reward[t + i]) for i in range(n_step))  # within the episode
        priority = 1 + scale * G**exponent

    An array of rewards counts as the sum of its absolute values. With `Prioritized(1.0, eps=0.0)`,
    items are sampled in proportion to this priority, as in rlpyt's code for representation learning
    ([Stooke et al., 2021](https://arxiv.org/abs/2009.08319)).

    Attributes:
      n_step: how many of the item's steps count. It can't exceed the view's `n_step` or length.
      discount: a scalar from 0 to 1.
      scale: a scalar, 0 or more.
      exponent: a scalar, 0 or more.
    """

    n_step: int = static(whole_number)
    _: dataclasses.KW_ONLY
    discount: Scalar = traceable(default=0.99, maximum=1)
    scale: Scalar = traceable(default=1.0)
    exponent: Scalar = traceable(default=1.0)

    _saved_as = "ReturnPriority n_step"

    def check(self, window: int, schema: Schema | None) -> None:
        if self.n_step > window:
            raise ValueError(
                f"ReturnPriority sums {self.n_step} steps, but the view's window has {window}. "
                "Lower its `n_step`, or use a view with a longer window."
            )
        if schema is not None:
            schema.require("reward", "ReturnPriority")
            schema.require_flags("ReturnPriority")

    def of(self, steps: StoredSteps, at: Position, oldest: int | None) -> Array:
        """Returns float32 priorities for the `[K, E]` items `at`, of ages up to `oldest`."""
        if oldest and oldest * self.n_step.bit_length() < len(at.age) * self.n_step:
            total = self._overlapping_returns(steps, at, min(oldest, steps.ring.length))
        else:
            flat = Position(*(part.ravel() for part in at))
            sizes = _reward_sizes(steps, steps.ring.window(flat, self.n_step))
            total = window_sum(sizes, steps.run_length(flat, self.n_step), self.discount)
        scale, exponent = (jnp.asarray(x, jnp.float32) for x in (self.scale, self.exponent))
        priority = jnp.minimum(1 + scale * total**exponent, jnp.finfo(jnp.float32).max)
        return jnp.where(jnp.isfinite(total), priority, jnp.nan).reshape(at.env.shape)

    def _overlapping_returns(self, steps: StoredSteps, at: Position, oldest: int) -> Array:
        """Finds the return from every recent step, by joining sums of 1, 2, 4 and more steps."""
        ring, row = steps.ring, arange(oldest)[:, None]
        recent = ring.each_env(jnp.broadcast_to(oldest - row, (oldest, ring.num_envs)))
        episode, discount = steps.marks(recent).episode, jnp.asarray(self.discount, jnp.float32)

        def from_later(sums: Array, distance: Array) -> Array:
            place = jnp.minimum(row[:, 0] + distance, oldest - 1)
            counts = (row + distance < oldest) & (take(episode, place) == episode)
            factor = discount ** distance.astype(jnp.float32)
            return jnp.where(counts, factor * take(sums, place), 0)

        def double(bit: Array, carry: tuple[Array, Array]) -> tuple[Array, ...]:
            total, sums = carry  # Sums over `n_step % width` steps, and over `width` steps.
            width = 1 << bit
            total = jnp.where(self.n_step & width != 0, sums + from_later(total, width), total)
            return ring.platform.computed_once((total, sums + from_later(sums, width)))

        sizes = _reward_sizes(steps, recent)
        carry = jnp.zeros_like(sizes), sizes
        bits = self.n_step.bit_length()
        total, _ = ring.platform.repeat(bits, double, carry, (episode, discount))
        return take(total, (oldest - jnp.clip(at.age, 1, oldest), at.env))


def _reward_sizes(steps: StoredSteps, at: Position) -> Array:
    """Returns the float32 sum of each step's absolute rewards. `at` has two axes."""
    rewards = jax.tree.leaves(steps.field(steps.schema.fields.reward, at))
    sizes = [jnp.abs(x.astype(jnp.float32)).sum(range(2, x.ndim)) for x in rewards]
    return sum(sizes[1:], sizes[0])
