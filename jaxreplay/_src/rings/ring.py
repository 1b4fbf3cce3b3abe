"""Each env's circular buffer of steps: where its cursor is, and what a write does to it.

Steps are located by age: the newest has age 1 and the oldest has age `size`. Ages stay small
however long the run is, so only `t` itself ever overflows.
"""

import dataclasses
from typing import NamedTuple

import chex
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base import Array, pytree, static
from jaxreplay._src.base.arrays import arange, delayed, int32, take, wrap
from jaxreplay._src.compute.platforms import Platform

# Stored episode numbers have 29 bits, and no two in a ring may be equal.
MAX_LENGTH = 2**28
LONG_EPISODE = 2**30


class Position(NamedTuple):
    """Locates steps, by int32 arrays of one shape. `env` and `slot` are always in bounds."""

    env: Array
    slot: Array
    age: Array


@pytree
class Ring:
    """The cursors of `E` rings. Every array is int32 `[E]`."""

    end: Array  # The next step's `t`, modulo 2^32.
    end_wraps: Array  # How often `end` has overflowed.
    cursor: Array  # The next step's slot.
    size: Array
    episode: Array  # The number of the episode that the next step belongs to.
    episode_steps: Array  # How many steps that unfinished episode has so far.
    length: int = static()
    platform: Platform = static()

    @classmethod
    def empty(cls, num_envs: int, length: int, platform: Platform) -> "Ring":
        zero = jnp.zeros(num_envs, jnp.int32)
        return cls(zero, zero, zero, zero, zero, zero, length, platform)

    @property
    def num_envs(self) -> int:
        return len(self.end)

    def at(self, env: Array, age: Array) -> Position:
        """Returns the positions of these ages. An age that isn't stored gets some valid slot."""
        slot = wrap(take(self.cursor, env) - jnp.clip(age, 0, self.length), self.length)
        return Position(env, slot, age)

    def each_env(self, age: Array) -> Position:
        """Like `at`, for ages of shape `[..., E]`."""
        cursor = jnp.broadcast_to(self.cursor, age.shape)
        slot = wrap(cursor - jnp.clip(age, 0, self.length), self.length)
        return Position(jnp.broadcast_to(arange(self.num_envs), age.shape), slot, age)

    def at_slot(self, env: Array, slot: Array) -> Position:
        return Position(env, slot, wrap(take(self.cursor, env) - slot - 1, self.length) + 1)

    def locate(self, env: Array, t: Array) -> tuple[Position, Array]:
        """Returns the positions of the steps that an index names, and whether each is stored."""
        known_env = jnp.clip(env, 0, self.num_envs - 1)
        at = self.at(known_env, take(self.end, known_env) - t)
        return at, (env == known_env) & self.holds(at)

    def holds(self, at: Position) -> Array:
        return (at.age >= 1) & (at.age <= take(self.size, at.env))

    def t(self, at: Position) -> Array:
        return take(self.end, at.env) - at.age

    def later(self, at: Position, steps: Array | int) -> Position:
        """Returns the positions `steps` later in time. `steps` may be as low as `-length`."""
        return Position(at.env, wrap(at.slot + steps, self.length), at.age - steps)

    def window(self, at: Position, length: int) -> Position:
        """Returns `[..., length]` consecutive positions from each of `at`."""
        return self.around(at, jnp.broadcast_to(arange(length), (*at.env.shape, length)))

    def around(self, at: Position, steps: Array) -> Position:
        """Like `later`, for `[..., n]` numbers of steps from each of `at`."""
        repeated = Position(*(jnp.broadcast_to(part[..., None], steps.shape) for part in at))
        return self.later(repeated, steps)

    def phase(self, stride: int) -> Array:
        """Returns `[E]`, the number of steps ever added modulo `stride`, exact despite overflow."""
        if stride == 1:
            return jnp.zeros_like(self.end)
        # Computes `end_wraps * 2^32 % stride`, shifting by as many bits at a time as can't
        # overflow.
        high, bits = self.end_wraps.astype(jnp.uint32) % stride, 32
        while bits:
            shift = min(bits, 32 - stride.bit_length())
            high, bits = (high << shift) % stride, bits - shift
        return int32((high + self.end.astype(jnp.uint32) % stride) % stride)


@dataclasses.dataclass(frozen=True)
class WritePlan:
    """What `T` successive adds do to the rings. Every array is `[T, E]`, a row for each add."""

    before: Ring
    after: Ring
    keep: Array  # Whether this row's step is added, and not masked out.
    terminated: Array  # The flags of this row's step, whether it is added or not.
    truncated: Array
    added: Array  # How many steps are added, up to and including this row.
    episode: Array
    episode_length: Array  # The length of the row's episode so far, including this row.
    ends: Array  # Whether that episode ends in this row.
    # Whether it ends here although its last step has no flag. None if only flagged steps end any.
    cut: Array | None
    # Whether a codec has had to evict the first step of the row's episode. None if not computed.
    outgrown: Array | None = None

    @classmethod
    def plan(
        cls,
        ring: Ring,
        keep: Array,
        stride: int,
        terminated: Array,
        truncated: Array,
        *,
        truncate: Array | None = None,
    ) -> "WritePlan":
        """Plans to add the rows in `keep`. Episodes end at those rows' flags, and at `truncate`."""
        chex.assert_shape([keep, terminated, truncated], (len(keep), ring.num_envs))
        done = (terminated | truncated) & keep
        closes = done if truncate is None else done | truncate
        added = ring.platform.running_sum(keep)
        closed_at = jnp.where(closes, added, -ring.episode_steps[None])
        # Delayed first, since a GPU would scan once for each of two slices of the result.
        episode_length = added - ring.platform.running_max(delayed(closed_at, -ring.episode_steps))
        ends = closes & (episode_length > 0)
        ended = ring.platform.running_sum(ends)

        # An endless episode must not overflow. Beyond any ring's length, only its length modulo the
        # stride matters.
        episode_steps = jnp.where(closes[-1], 0, episode_length[-1])
        episode_steps = jnp.where(
            episode_steps > LONG_EPISODE,
            episode_steps - MAX_LENGTH // stride * stride,
            episode_steps,
        )
        end = ring.end + added[-1]
        after = Ring(
            end=end,
            end_wraps=ring.end_wraps + int32((ring.end < 0) & (end >= 0)),
            cursor=lax.rem(ring.cursor + added[-1], jnp.int32(ring.length)),
            size=jnp.minimum(ring.size + added[-1], ring.length),
            episode=ring.episode + ended[-1],
            episode_steps=episode_steps,
            length=ring.length,
            platform=ring.platform,
        )
        episode = ring.episode[None] + ended - int32(ends)
        cut = None if truncate is None else ends & ~done
        return cls(
            ring, after, keep, terminated, truncated, added, episode, episode_length, ends, cut
        )

    @property
    def num_rows(self) -> int:
        return len(self.keep)

    @property
    def offset(self) -> Array:
        """Where each row's step goes, counted from the cursor before the write.

        For a row that is masked out, this is the offset of the latest step before it.
        """
        return self.added - 1

    def at(self, offset: Array) -> Position:
        """Returns the positions, after the write, of the steps at `[K, E]` offsets."""
        return self.after.each_env(self.added[-1:] - offset)

    def survives(self, offset: Array) -> Array:
        return self.added[-1:] - offset <= self.after.size[None]

    @property
    def stored(self) -> Array:
        """Whether each row is added, and not evicted again by later rows of the same write."""
        return self.keep & self.survives(self.offset)

    @property
    def lost(self) -> Array:
        """Whether each row ends an episode whose first step has been evicted by then."""
        size = jnp.minimum(self.before.size[None] + self.added, self.after.length)
        size = jnp.where(self.added == self.added[-1:], self.after.size[None], size)
        is_partial = self.episode_length > size
        return self.ends & (is_partial if self.outgrown is None else is_partial | self.outgrown)

    def at_episode_start(self, values: Array, earlier: Array) -> Array:
        """Returns `values` as of each episode's first row, or `earlier`, `[E]`, if it has none."""
        is_first = self.keep & (self.episode_length == 1)
        rows = jnp.where(is_first, arange(self.num_rows)[:, None], -1)
        row, env = self.after.platform.running_max(rows), arange(self.after.num_envs)[None]
        return jnp.where(row >= 0, take(values, (jnp.maximum(row, 0), env)), earlier[None])

    def shrunk(self, size: Array) -> "WritePlan":
        return dataclasses.replace(self, after=dataclasses.replace(self.after, size=size))
