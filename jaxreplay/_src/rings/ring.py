"""Each env's ring of steps: where its cursor stands, and what a write does to it.

Steps are located by age: the newest has age 1 and the oldest has age `size`. Ages stay small
however long the run is, so only `t` itself ever wraps.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base.arrays import arange, delayed, int32, take, wrap
from jaxreplay._src.base.platforms import Platform
from jaxreplay._src.base.settings import pytree, static

# Stored episode numbers have 29 bits, and must be distinct within a ring.
MAX_LENGTH = 2**28
LONG_EPISODE = 2**30


class Position(NamedTuple):
    """Places in the rings: int32 arrays of one shape, whose `env` and `slot` are in bounds."""

    env: jax.Array
    slot: jax.Array
    age: jax.Array


@pytree
class Ring:
    """The cursors of `E` rings. Every array is int32 `[E]`."""

    end: jax.Array  # The next step's `t`, modulo 2^32.
    end_wraps: jax.Array  # How often `end` has wrapped.
    cursor: jax.Array  # The next step's slot.
    size: jax.Array
    episode: jax.Array  # The number of the episode that the next step belongs to.
    open: jax.Array  # How many steps that episode has so far.
    length: int = static()
    platform: Platform = static()

    @classmethod
    def empty(cls, num_envs: int, length: int, platform: Platform) -> "Ring":
        zero = jnp.zeros(num_envs, jnp.int32)
        return cls(zero, zero, zero, zero, zero, zero, length, platform)

    @property
    def num_envs(self) -> int:
        return len(self.end)

    def at(self, env: jax.Array, age: jax.Array) -> Position:
        """The places of the given ages. One that is not stored still gets a slot in bounds."""
        slot = wrap(take(self.cursor, env) - jnp.clip(age, 0, self.length), self.length)
        return Position(env, slot, age)

    def each_env(self, age: jax.Array) -> Position:
        """As `at`, for ages of shape `[..., E]`."""
        cursor = jnp.broadcast_to(self.cursor, age.shape)
        slot = wrap(cursor - jnp.clip(age, 0, self.length), self.length)
        return Position(jnp.broadcast_to(arange(self.num_envs), age.shape), slot, age)

    def at_slot(self, env: jax.Array, slot: jax.Array) -> Position:
        return Position(env, slot, wrap(take(self.cursor, env) - slot - 1, self.length) + 1)

    def locate(self, env: jax.Array, t: jax.Array) -> tuple[Position, jax.Array]:
        """The places that an index names, and whether each is stored."""
        known_env = jnp.clip(env, 0, self.num_envs - 1)
        at = self.at(known_env, take(self.end, known_env) - t)
        return at, (env == known_env) & self.holds(at)

    def holds(self, at: Position) -> jax.Array:
        return (at.age >= 1) & (at.age <= take(self.size, at.env))

    def t(self, at: Position) -> jax.Array:
        return take(self.end, at.env) - at.age

    def later(self, at: Position, steps: jax.Array | int) -> Position:
        """The places `steps` further on, for `steps` from `-length` up."""
        return Position(at.env, wrap(at.slot + steps, self.length), at.age - steps)

    def window(self, at: Position, length: int) -> Position:
        """`[..., length]` consecutive places from each of `at`."""
        shape = (*at.env.shape, length)
        repeated = Position(*(jnp.broadcast_to(part[..., None], shape) for part in at))
        return self.later(repeated, jnp.broadcast_to(arange(length), shape))

    def phase(self, stride: int) -> jax.Array:
        """`[E]`, the true number of steps taken in, modulo `stride`."""
        if stride == 1:
            return jnp.zeros_like(self.end)
        # Shifts the wraps up by 32 bits, as many at a time as can't overflow.
        high, bits = self.end_wraps.astype(jnp.uint32) % stride, 32
        while bits:
            shift = min(bits, 32 - stride.bit_length())
            high, bits = (high << shift) % stride, bits - shift
        return int32((high + self.end.astype(jnp.uint32) % stride) % stride)


@dataclasses.dataclass(frozen=True)
class WritePlan:
    """What `T` successive adds do to the rings. Every array is `[T, E]`, one row an add."""

    before: Ring
    after: Ring
    keep: jax.Array  # The row holds a step that is taken in.
    added: jax.Array  # How many steps are taken in, up to and including this row.
    episode: jax.Array
    episode_length: jax.Array  # Of the row's episode so far, including this row.
    ends: jax.Array  # That episode ends in this row.
    cut: jax.Array | None  # It ends here although its last step has no flag. None if none can.

    @classmethod
    def plan(
        cls, ring: Ring, keep: jax.Array, done: jax.Array, truncate: jax.Array | None, stride: int
    ) -> "WritePlan":
        """Plans the rows in `keep`. Episodes end after kept `done` rows, and after `truncate`."""
        done &= keep
        closes = done if truncate is None else done | truncate
        added = ring.platform.running_sum(keep)
        began = ring.platform.running_max(jnp.where(closes, added, -ring.open[None]))
        episode_length = added - delayed(began, -ring.open)
        ends = closes & (episode_length > 0)
        ended = ring.platform.running_sum(ends)

        # An endless episode must not overflow. Past any ring's length only its phase matters.
        open_ = added[-1] - began[-1]
        open_ = jnp.where(open_ > LONG_EPISODE, open_ - MAX_LENGTH // stride * stride, open_)
        end = ring.end + added[-1]
        after = Ring(
            end=end,
            end_wraps=ring.end_wraps + int32((ring.end < 0) & (end >= 0)),
            cursor=lax.rem(ring.cursor + added[-1], jnp.int32(ring.length)),
            size=jnp.minimum(ring.size + added[-1], ring.length),
            episode=ring.episode + ended[-1],
            open=open_,
            length=ring.length,
            platform=ring.platform,
        )
        episode = ring.episode[None] + ended - int32(ends)
        cut = None if truncate is None else ends & ~done
        return cls(ring, after, keep, added, episode, episode_length, ends, cut)

    @property
    def num_rows(self) -> int:
        return len(self.keep)

    @property
    def offset(self) -> jax.Array:
        """Where each row's step goes, counted from the cursor before the write.

        For a row that is not kept, this is the latest step before it.
        """
        return self.added - 1

    def at(self, offset: jax.Array) -> Position:
        """The places, after the write, of the steps at `[K, E]` offsets."""
        return self.after.each_env(self.added[-1:] - offset)

    def survives(self, offset: jax.Array) -> jax.Array:
        return self.added[-1:] - offset <= self.after.size[None]

    @property
    def stored(self) -> jax.Array:
        """The kept rows that later rows of the same write don't push out again."""
        return self.keep & self.survives(self.offset)

    def shrunk(self, size: jax.Array) -> "WritePlan":
        return dataclasses.replace(self, after=dataclasses.replace(self.after, size=size))
