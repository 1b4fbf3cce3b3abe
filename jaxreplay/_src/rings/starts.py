"""Rules for which steps start an item, and for when that item is complete.

Within an env, starts become drawable in the order of their steps, and expire in that order.
"""

import abc
import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._src.base.arrays import arange, count, int32
from jaxreplay._src.rings.ring import Ring, WritePlan


class CompletedStarts(NamedTuple):
    """The starts that a write completes, among `[K, E]` candidates in the order of their steps."""

    offset: jax.Array  # From the cursor before the write, so older steps are negative.
    mask: jax.Array
    row: jax.Array  # The row of the write that completes it.
    look_back: int | None  # No start is more steps than this before the write, if that is known.
    is_run: bool  # Each candidate is at the same step as the one before it, or at the next.
    covers_write: bool = False  # The last candidates are the write's own rows.


def _rows(write: WritePlan) -> jax.Array:
    return jnp.broadcast_to(arange(write.num_rows)[:, None], write.keep.shape)


def _on_stride(limit: jax.Array, phase: jax.Array, stride: int) -> jax.Array:
    """The largest age up to `limit` that is `phase` modulo `stride`, or 0."""
    return limit if stride == 1 else jnp.maximum(limit - (limit - phase) % stride, 0)


@dataclasses.dataclass(frozen=True)
class Starts(abc.ABC):
    """Items start every `stride` steps, and need up to `length` steps to be stored."""

    length: int
    stride: int = 1

    @property
    def evenly_spaced(self) -> bool:
        """Whether the drawable starts are every `stride`-th step from `youngest` back."""
        return False

    @property
    def shortest(self) -> int:
        """The fewest steps that an item can have."""
        return 1

    @abc.abstractmethod
    def completed(self, write: WritePlan) -> CompletedStarts:
        """The starts that `write` completes, stored or not."""

    @abc.abstractmethod
    def oldest_waiting(self, ring: Ring) -> jax.Array:
        """`[E]`, the age of the oldest stored start that may yet be completed, or 0."""

    def youngest(self, ring: Ring) -> jax.Array:
        """`[E]`, the age of the newest complete start, stored or not, if `evenly_spaced`."""
        raise NotImplementedError

    def most_items(self, ring_length: int) -> int:
        """The most items that one ring can ever hold."""
        return ring_length

    def lost_episodes(self, write: WritePlan) -> jax.Array | None:
        """How many episodes end in `write` that are too long to give an item, if any can be."""
        return None


class CrossingWindows(Starts):
    """Windows that run over episode ends. The stride counts from the env's first step."""

    @property
    def evenly_spaced(self) -> bool:
        return True

    @property
    def shortest(self) -> int:
        return self.length

    def completed(self, write: WritePlan) -> CompletedStarts:
        offset = write.offset - (self.length - 1)
        is_start = (write.before.phase(self.stride)[None] + offset) % self.stride == 0
        wait = self.length - 1
        return CompletedStarts(
            offset, write.keep & is_start, _rows(write), wait, is_run=True, covers_write=not wait
        )

    def oldest_waiting(self, ring: Ring) -> jax.Array:
        incomplete = jnp.minimum(ring.size, self.length - 1)
        return _on_stride(incomplete, ring.phase(self.stride), self.stride)

    def youngest(self, ring: Ring) -> jax.Array:
        limit = jnp.full_like(ring.size, self.length + self.stride - 1)
        return _on_stride(limit, ring.phase(self.stride), self.stride)

    def most_items(self, ring_length: int) -> int:
        return (ring_length - self.length) // self.stride + 1


class _WindowsInEpisodes(Starts):
    """The stride counts from each episode's first step."""

    def oldest_waiting(self, ring: Ring) -> jax.Array:
        incomplete = jnp.minimum(jnp.minimum(ring.size, ring.open), self.length - 1)
        return _on_stride(incomplete, ring.open, self.stride)


class PaddedWindows(_WindowsInEpisodes):
    """Windows that stop at the episode's end, which completes all that were waiting."""

    @property
    def evenly_spaced(self) -> bool:
        return self.stride == 1

    def completed(self, write: WritePlan) -> CompletedStarts:
        wait = self.length - 1
        open_ = jnp.where(write.ends, 0, write.episode_length)
        complete = write.added - jnp.minimum(open_, wait)  # Starts before this offset are.

        # Of the steps before this write, only those on the stride can be waiting.
        before, number = write.before.open[None], -(-wait // self.stride)
        earlier = arange(1 - number, 1)[:, None] * self.stride - 1 - (before - 1) % self.stride
        offset = jnp.concatenate([earlier, write.offset])
        is_start = write.keep & ((write.episode_length - 1) % self.stride == 0)
        waited = jnp.concatenate([earlier >= -jnp.minimum(before, wait), is_start])
        mask = waited & (offset < complete[-1:])

        row = jnp.zeros_like(offset)
        if write.num_rows > 1:
            search = jax.vmap(lambda a, v: jnp.searchsorted(a, v, side="right"), 1, 1)
            row = jnp.minimum(int32(search(complete, offset)), write.num_rows - 1)
        return CompletedStarts(offset, mask, row, wait, is_run=self.stride == 1, covers_write=True)

    def youngest(self, ring: Ring) -> jax.Array:
        return jnp.minimum(ring.open, self.length - 1) + 1


class FullWindows(_WindowsInEpisodes):
    """Only windows that lie whole inside one episode."""

    @property
    def shortest(self) -> int:
        return self.length

    def completed(self, write: WritePlan) -> CompletedStarts:
        in_episode = write.episode_length - self.length
        mask = write.keep & (in_episode >= 0) & (in_episode % self.stride == 0)
        return CompletedStarts(
            write.offset - (self.length - 1), mask, _rows(write), self.length - 1, is_run=True
        )

    def most_items(self, ring_length: int) -> int:
        return (ring_length - self.length) // min(self.stride, self.length) + 1


class WholeEpisodes(Starts):
    """Each episode's first step, once that episode has ended."""

    def completed(self, write: WritePlan) -> CompletedStarts:
        return CompletedStarts(
            write.added - write.episode_length,
            write.ends,
            _rows(write),
            look_back=None,
            is_run=False,
        )

    def oldest_waiting(self, ring: Ring) -> jax.Array:
        return jnp.where(ring.open <= ring.size, ring.open, 0)

    def lost_episodes(self, write: WritePlan) -> jax.Array:
        return count(write.ends & (write.episode_length > write.after.length))
