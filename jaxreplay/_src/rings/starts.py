"""Rules for which steps start an item, and for when that item has all its steps.

Within an env, starts become drawable in the order of their steps, and expire in that order. An
item expires when the first of its steps is evicted. With a history, that is before its start is.
"""

import abc
import dataclasses
from typing import NamedTuple, Protocol

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, PyTree
from jaxreplay._src.base.arrays import arange, int32, take
from jaxreplay._src.rings.ring import Position, Ring, WritePlan


class CompletedStarts(NamedTuple):
    """`[K, E]` candidate starts in time order, with a `mask` of those that a write completes."""

    offset: Array  # Counted from the cursor before the write, so earlier steps are negative.
    mask: Array
    row: Array  # The row of the write that completes it.
    look_back: int | None  # How many steps before the write a candidate can be, if that is bounded.
    is_run: bool  # Whether each candidate is at the same step as the one before it, or the next.
    covers_write: bool = False  # Whether the last candidates are the write's own rows.
    # `[N, E]` consecutive positions, among which is every start that expired and kept its slot.
    # No item starts at any of them. None if an item can only expire by being overwritten.
    expired: Position | None = None


class EpisodeBounds(Protocol):
    """Says where the stored episodes begin and end, which the cursors alone don't."""

    @property
    def ring(self) -> Ring: ...

    def marks(self, at: Position) -> PyTree: ...

    def run_length(self, at: Position, limit: int) -> Array: ...

    def steps_before(self, at: Position, limit: int) -> Array: ...


def _rows(plan: WritePlan) -> Array:
    return jnp.broadcast_to(arange(plan.num_rows)[:, None], plan.keep.shape)


def _on_stride(limit: Array, phase: Array, stride: int) -> Array:
    """Returns the largest age up to `limit` that equals `phase` modulo `stride`, or 0."""
    return limit if stride == 1 else jnp.maximum(limit - (limit - phase) % stride, 0)


@dataclasses.dataclass(frozen=True)
class Starts(abc.ABC):
    """Items start every `stride` steps.

    Each needs up to `length` steps from its start on, and a history of up to `before` steps.
    """

    length: int
    stride: int = 1
    before: int = 0

    @property
    def longest(self) -> int:
        """The most steps that an item needs."""
        return self.before + self.length

    @property
    def evenly_spaced(self) -> bool:
        """Whether every `stride`-th step from `youngest` to `oldest` is a drawable start."""
        return False

    @property
    def needs_list(self) -> bool:
        """Whether a buffer of these items must keep a list of their starts."""
        return not self.evenly_spaced

    @property
    def shortest(self) -> int:
        """The fewest steps that an item can have."""
        return 1

    @abc.abstractmethod
    def completed(self, plan: WritePlan) -> CompletedStarts:
        """Returns the starts that a write completes, whether they are still stored or not."""

    @abc.abstractmethod
    def oldest_pending(self, ring: Ring) -> Array:
        """Returns `[E]`, the age of the oldest stored start that isn't complete yet, or 0."""

    def youngest(self, ring: Ring) -> Array:
        """If `evenly_spaced`, returns `[E]`: the newest complete start's age, stored or not."""
        raise NotImplementedError

    def oldest(self, steps: EpisodeBounds) -> Array:
        """Returns `[E]`, the greatest age at which a start can still have its history."""
        size = steps.ring.size
        return jnp.maximum(size - self.before, 0) if self.before else size

    def is_pending(self, ring: Ring, at: Position) -> Array:
        """Whether each of the stored steps `at` is a start that isn't complete yet."""
        distance = take(self.oldest_pending(ring), at.env) - at.age
        return (distance >= 0) & (distance % self.stride == 0)

    def steps_needed(self, steps: EpisodeBounds, age: Array) -> Array:
        """Returns `[E]`: how many stored steps the items from `age` on, and all to come, need."""
        if not self.before:
            return age
        return jnp.minimum(age + self._history(steps, age), steps.ring.size)

    def _history(self, steps: EpisodeBounds, age: Array) -> Array | int:
        return self.before

    def most_items(self, ring_length: int) -> int:
        """The most items that one ring can ever hold."""
        return ring_length

    @property
    def loses_episodes(self) -> bool:
        """Whether an episode is no item at all if its first step is evicted before it ends."""
        return False


class CrossingWindows(Starts):
    """Windows that may cross episode ends. The stride counts from the env's first step."""

    evenly_spaced = True

    @property
    def shortest(self) -> int:
        return self.longest

    def completed(self, plan: WritePlan) -> CompletedStarts:
        offset = plan.offset - (self.length - 1)
        is_start = (plan.before.phase(self.stride)[None] + offset) % self.stride == 0
        wait = self.length - 1
        return CompletedStarts(
            offset, plan.keep & is_start, _rows(plan), wait, is_run=True, covers_write=not wait
        )

    def oldest_pending(self, ring: Ring) -> Array:
        incomplete = jnp.minimum(ring.size, self.length - 1)
        return _on_stride(incomplete, ring.phase(self.stride), self.stride)

    def youngest(self, ring: Ring) -> Array:
        limit = jnp.full_like(ring.size, self.length + self.stride - 1)
        return _on_stride(limit, ring.phase(self.stride), self.stride)

    def most_items(self, ring_length: int) -> int:
        return (ring_length - self.longest) // self.stride + 1


class _WindowsInEpisodes(Starts):
    """The stride counts from each episode's first step."""

    def oldest_pending(self, ring: Ring) -> Array:
        incomplete = jnp.minimum(jnp.minimum(ring.size, ring.episode_steps), self.length - 1)
        return _on_stride(incomplete, ring.episode_steps, self.stride)

    def _history(self, steps: EpisodeBounds, age: Array) -> Array:
        ring = steps.ring
        stored = steps.steps_before(ring.each_env(age), self.before)
        return jnp.where(age > 0, stored, jnp.minimum(ring.episode_steps, self.before))


class PaddedWindows(_WindowsInEpisodes):
    """Windows that stop at the episode's end, so that end completes all its remaining starts."""

    @property
    def evenly_spaced(self) -> bool:
        return self.stride == 1

    @property
    def needs_list(self) -> bool:
        # An episode's first step must stay as history after `pop` has taken its item.
        return super().needs_list or self.before > 0

    def oldest(self, steps: EpisodeBounds) -> Array:
        """Only the episode whose first step is gone lacks any history."""
        size = steps.ring.size
        if not self.before:
            return size
        at = steps.ring.each_env(size)
        is_cut = (size > 0) & ~steps.marks(at).first
        lacking = jnp.where(is_cut, steps.run_length(at, self.before), 0)
        # Otherwise a GPU might read the steps again after the next write, and copy them to do so.
        return size - steps.ring.platform.computed_once(lacking)

    def completed(self, plan: WritePlan) -> CompletedStarts:
        wait = self.length - 1
        episode_steps = jnp.where(plan.ends, 0, plan.episode_length)
        complete = plan.added - jnp.minimum(
            episode_steps, wait
        )  # Starts before this offset are complete.

        # Of the steps before this write, only those on the stride can be incomplete starts.
        before, number = plan.before.episode_steps[None], -(-wait // self.stride)
        earlier = arange(1 - number, 1)[:, None] * self.stride - 1 - (before - 1) % self.stride
        offset = jnp.concatenate([earlier, plan.offset])
        is_start = plan.keep & ((plan.episode_length - 1) % self.stride == 0)
        was_pending = jnp.concatenate([earlier >= -jnp.minimum(before, wait), is_start])
        mask = was_pending & (offset < complete[-1:])

        row = jnp.zeros_like(offset)
        if plan.num_rows > 1:
            search = jax.vmap(lambda a, v: jnp.searchsorted(a, v, side="right"), 1, 1)
            row = jnp.minimum(int32(search(complete, offset)), plan.num_rows - 1)
        return CompletedStarts(offset, mask, row, wait, is_run=self.stride == 1, covers_write=True)

    def youngest(self, ring: Ring) -> Array:
        return jnp.minimum(ring.episode_steps, self.length - 1) + 1


class BootstrappedWindows(PaddedWindows):
    """Padded windows of 2 steps or more, whose last step only provides the next observation.

    A truncated episode's last step has none after it to bootstrap from, so it starts no item.
    """

    evenly_spaced = False

    def completed(self, plan: WritePlan) -> CompletedStarts:
        completed = super().completed(plan)
        # An episode's last step is always completed by the row that ends the episode.
        is_truncation = plan.ends & ~(plan.keep & plan.terminated)
        left_out = jnp.where(is_truncation, plan.offset, plan.num_rows)
        if plan.num_rows > 1:
            left_out = take(left_out, (completed.row, plan.at(completed.offset).env))
        return completed._replace(mask=completed.mask & (completed.offset != left_out))


class FullWindows(_WindowsInEpisodes):
    """Only the windows that fit entirely inside one episode."""

    @property
    def shortest(self) -> int:
        return self.longest

    def completed(self, plan: WritePlan) -> CompletedStarts:
        in_episode = plan.episode_length - self.length
        mask = plan.keep & (in_episode >= self.before) & (in_episode % self.stride == 0)
        return CompletedStarts(
            plan.offset - (self.length - 1), mask, _rows(plan), self.length - 1, is_run=True
        )

    def most_items(self, ring_length: int) -> int:
        return (ring_length - self.longest) // min(self.stride, self.longest) + 1


class WholeEpisodes(Starts):
    """Each episode's first step, once that episode has ended."""

    loses_episodes = True

    def completed(self, plan: WritePlan) -> CompletedStarts:
        return CompletedStarts(
            plan.added - plan.episode_length, plan.ends, _rows(plan), look_back=None, is_run=False
        )

    def oldest_pending(self, ring: Ring) -> Array:
        return jnp.where(ring.episode_steps <= ring.size, ring.episode_steps, 0)

    def is_pending(self, ring: Ring, at: Position) -> Array:
        return at.age == take(self.oldest_pending(ring), at.env)
