"""Initial priorities from the rewards that an item holds."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxreplay._src.base.arrays import arange, take
from jaxreplay._src.base.returns import window_sum
from jaxreplay._src.base.schema import Schema
from jaxreplay._src.base.settings import normalize, real_number, settings, static, whole_number
from jaxreplay._src.base.types import Scalar
from jaxreplay._src.rings.ring import Position
from jaxreplay._src.storage.storage import StoredSteps


@settings
class ReturnPriority:
    """As `Prioritized(initial=...)`, favours items that hold rewards, of either sign.

        G = sum(discount**i * abs(reward[t + i]) for i in range(n_step))  # within the episode
        priority = 1 + scale * G**exponent

    An array of rewards counts as the sum of its absolute values. With `Prioritized(1.0, eps=0.0)`
    items are drawn in proportion to this priority, as in rlpyt's representation learning.

    Attributes:
      n_step: how many of the item's steps count. It must fit the view's window.
      discount: a scalar from 0 to 1.
      scale: a scalar, 0 or more.
      exponent: a scalar, 0 or more.
    """

    n_step: int = static()
    _: dataclasses.KW_ONLY
    discount: Scalar = 0.99
    scale: Scalar = 1.0
    exponent: Scalar = 1.0

    def __post_init__(self) -> None:
        normalize(
            self,
            n_step=whole_number("n_step", self.n_step),
            discount=real_number("discount", self.discount, maximum=1),
            scale=real_number("scale", self.scale),
            exponent=real_number("exponent", self.exponent),
        )

    def check(self, schema: Schema) -> None:
        schema.require("reward", "ReturnPriority")
        schema.require_flags("ReturnPriority")

    def of(self, steps: StoredSteps, at: Position, oldest: int | None) -> jax.Array:
        """float32 priorities of the `[K, E]` items `at`, whose ages are at most `oldest`."""
        if oldest and oldest * self.n_step.bit_length() < len(at.age) * self.n_step:
            total = self._overlapping_returns(steps, at, min(oldest, steps.ring.length))
        else:
            flat = Position(*(part.ravel() for part in at))
            sizes = _reward_sizes(steps, steps.ring.window(flat, self.n_step))
            total = window_sum(sizes, steps.run_length(flat, self.n_step), self.discount)
        scale, exponent = (jnp.asarray(x, jnp.float32) for x in (self.scale, self.exponent))
        priority = jnp.minimum(1 + scale * total**exponent, jnp.finfo(jnp.float32).max)
        return jnp.where(jnp.isfinite(total), priority, jnp.nan).reshape(at.env.shape)

    def _overlapping_returns(self, steps: StoredSteps, at: Position, oldest: int) -> jax.Array:
        """Finds the return from every recent step, by joining sums of 1, 2, 4 and more steps."""
        ring, row = steps.ring, arange(oldest)[:, None]
        recent = ring.each_env(jnp.broadcast_to(oldest - row, (oldest, ring.num_envs)))
        episode, discount = steps.marks(recent).episode, jnp.asarray(self.discount, jnp.float32)

        def from_later(sums: jax.Array, distance: jax.Array) -> jax.Array:
            place = jnp.minimum(row[:, 0] + distance, oldest - 1)
            counts = (row + distance < oldest) & (take(episode, place) == episode)
            return jnp.where(
                counts, discount ** distance.astype(jnp.float32) * take(sums, place), 0
            )

        def double(bit: jax.Array, carry: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            total, sums = carry  # Over as many steps as `n_step` has below this bit, and `width`.
            width = 1 << bit
            total = jnp.where(self.n_step & width != 0, sums + from_later(total, width), total)
            return ring.platform.computed_once((total, sums + from_later(sums, width)))

        sizes = _reward_sizes(steps, recent)
        carry = jnp.zeros_like(sizes), sizes
        total, _ = ring.platform.repeat(
            self.n_step.bit_length(), double, carry, (episode, discount)
        )
        return take(total, (oldest - jnp.clip(at.age, 1, oldest), at.env))


def _reward_sizes(steps: StoredSteps, at: Position) -> jax.Array:
    """float32, the sum of each step's absolute rewards. `at` has two axes."""
    sizes = [
        jnp.abs(leaf.astype(jnp.float32)).sum(range(2, leaf.ndim))
        for leaf in jax.tree.leaves(steps.field(steps.schema.fields.reward, at))
    ]
    return sum(sizes[1:], sizes[0])
