"""Moves the rows of a buffer's channels into it.

Most are copied into one block, so that all channels share a write. Where that copy would take
longer than another write, the kernel reads a channel's rows where they are.
"""

import dataclasses
import math
import mmap

import numpy as np

from jaxreplay._src.base import AnyArray
from jaxreplay._src.base.arrays import nbytes
from jaxreplay._src.buffer import routing
from jaxreplay._src.stateful.actors.channel import (
    HAS_PRIORITY,
    IS_STEP,
    KEEP,
    TRUNCATE,
    Channel,
    aligned_arrays,
    row_specs,
)
from jaxreplay._src.stateful.continuity.check import Discontinuity, StepCheck
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.stateful.pace import Pace
from jaxreplay._src.stateful.writer import Writer
from jaxreplay._src.steps import Picked, Rows, functions_of

_MOST_ROWS, _MOST_BYTES = 1024, 2**24  # In one write.
_CHANNEL_ROWS, _CHANNEL_BYTES = 4096, 2**24
_FEWEST_ROWS_UNDER_LAG = 16
_LENGTHS = 4, 16, 64, 256, _MOST_ROWS  # Each is compiled once, so there are few.
# A write takes about as long as copying this much, and this much more for each row of each env.
_WRITE_IN_BYTES, _CELL_IN_BYTES = 2**21, 1024


@dataclasses.dataclass(eq=False)
class Feed:
    """One actor's channel, as the learner sees it."""

    channel: Channel
    envs: range
    began_within_lag: bool
    is_first: bool  # None of its envs had a writer before.
    has_ended: bool = False
    error: str | None = None
    check: StepCheck | None = None  # For steps that the actor can't check itself.

    @property
    def may_finish(self) -> bool:
        """`max_lag` lets an actor that has ended finish, since the learner may be joining it.

        That doesn't hold for a later writer of the same envs that was too late to begin and ends
        unhurried, or a series of short-lived writers would never be held back.
        """
        has_begun = self.began_within_lag or self.channel.header.taken > 0
        return self.has_ended and (has_begun or self.is_first or self.channel.header.is_interrupted)

    @property
    def columns(self) -> slice:
        envs = self.envs
        return slice(envs.start, envs.stop if envs.stop >= 0 else None, envs.step)

    @property
    def pending_rows(self) -> np.ndarray:
        return np.arange(self.channel.header.taken, self.channel.sent) % self.channel.num_rows

    def pending_steps(self) -> np.ndarray:
        """For each of its envs, the number of pending rows that aren't masked out."""
        return np.count_nonzero(self.channel.arrays[-1][self.pending_rows] & KEEP, axis=0)

    def next_rows(self) -> tuple[bool, int]:
        """Whether the next row has priorities, and how many rows in a row are like it in that."""
        kinds = self.channel.arrays[-1][self.pending_rows, 0] & HAS_PRIORITY
        return bool(kinds[0]), int((kinds != kinds[0]).argmax()) or len(kinds)


def _rows(leaves: list[AnyArray], priority: np.ndarray | None, options: np.ndarray) -> Rows:
    mask, truncate, is_step = (options & bit != 0 for bit in (KEEP, TRUNCATE, IS_STEP))
    return Rows(leaves, mask, truncate, priority, is_step)


class Intake:
    """Hold the owner's lock to call `take`."""

    def __init__(self, owner: Owner, pace: Pace, writer: Writer):
        self._owner, self._pace, self._writer = owner, pace, writer
        self._engine, self._specs = writer.engine, row_specs(writer.schema)
        self._step_bytes = nbytes(self._specs)
        most = min(_MOST_BYTES // (self._engine.num_envs * self._step_bytes), writer.most_rows)
        self._lengths = [n for n in _LENGTHS if n <= most] or [1]
        lead = self._lengths[-1], self._engine.num_envs
        self._block = aligned_arrays(
            self._specs, lead, lambda size: mmap.mmap(-1, size, mmap.MAP_PRIVATE)
        )

    def channel_rows(self, num_envs: int) -> int:
        """The length of the channel of a writer that has this many envs."""
        most = min(_CHANNEL_BYTES // (num_envs * self._step_bytes), _CHANNEL_ROWS)
        # Steps on their way are as stale as those that are owed, so `max_lag` limits them too.
        under_lag = max(self._pace.lag_in_steps / self._engine.num_envs, _FEWEST_ROWS_UNDER_LAG)
        return max(int(min(most, under_lag)), 2)

    def take(self, feeds: list[Feed], rows_allowed: float) -> bool:
        """Adds some of the pending rows, and returns whether any could be added."""
        feeds = [feed for feed in feeds if feed.channel.pending and not feed.error]
        limits = {feed: math.inf if feed.may_finish else rows_allowed for feed in feeds}
        runs = {feed: feed.next_rows() for feed in feeds if limits[feed]}
        has_added = False
        for has_priority in (False, True):
            counts = {
                feed: math.ceil(min(number, limits[feed]))
                for feed, (kind, number) in runs.items()
                if kind == has_priority
            }
            for feed in [feed for feed in counts if self._is_worth_own_write(feed, counts[feed])]:
                self._add_in_place(feed, counts.pop(feed), has_priority)
                has_added = True
            has_added |= bool(counts) and self._add(counts, has_priority)
        return has_added

    def _is_worth_own_write(self, feed: Feed, number: int) -> bool:
        saved = len(feed.envs) * self._step_bytes - self._engine.num_envs * _CELL_IN_BYTES
        if min(number, self._writer.most_rows) * saved < _WRITE_IN_BYTES or feed.check:
            return False
        if functions_of(self._engine.fields) or not self._owner.transfers.is_on_host:
            return False  # The first reads every leaf, and the second would get the whole channel.
        state = self._owner.sources.abstract_states[self._writer.source]
        return routing.target_for("add", self._engine, state) is not None

    def _add_in_place(self, feed: Feed, number: int, has_priority: bool) -> None:
        number = min(number, self._writer.most_rows, _MOST_ROWS)
        shape = next(n for n in _LENGTHS if n >= number), self._engine.num_envs
        size = feed.channel.num_rows * len(feed.envs)
        *leaves, priority, options = (x.reshape(size, *x.shape[2:]) for x in feed.channel.arrays)
        picks, chosen = np.zeros(shape, np.int32), np.zeros(shape, np.uint8)
        own, width = np.s_[:number, feed.columns], len(feed.envs)
        picks[own] = feed.pending_rows[:number, None] * width + np.arange(width)
        chosen[own] = options[picks[own]]
        rows = _rows([], priority[picks] if has_priority else None, chosen)
        self._writer.before_adding(number)
        self._writer.write(Picked(list(leaves), picks, rows))
        self._owner.check_whole()  # Until the write has run, the actor must not reuse these rows.
        feed.channel.header.taken += number

    def _add(self, counts: dict[Feed, int], has_priority: bool) -> bool:
        fitting = (n for n in reversed(self._lengths) if n <= 2 * max(counts.values()))
        length = next(fitting, self._lengths[0])
        counts = {feed: min(number, length) for feed, number in counts.items()}
        self._owner.check_whole()  # The last write may still be reading the block.
        self._gather(counts)
        if not self._engine.overwrite:
            self._clear_after(counts, length)
            counts = self._without_refused(counts, length)
        counts = {feed: self._num_following_on(feed, number) for feed, number in counts.items()}
        self._clear_after(counts, length)
        if not any(counts.values()):
            return False
        self._writer.before_adding(max(counts.values()))
        self._writer.write(self._block_rows(length, has_priority))
        for feed, number in counts.items():
            feed.channel.header.taken += number
        return True

    def _num_following_on(self, feed: Feed, number: int) -> int:
        """Checks the feed's first rows in the block, and returns how many precede any bad one."""
        if feed.check is None:
            return number
        *leaves, _, options = (block[:number, feed.columns] for block in self._block)
        try:
            rows = Rows(list(leaves), options & KEEP, options & TRUNCATE, None, options & IS_STEP)
            feed.check.seen = feed.check.after(rows, number)
        except Discontinuity as error:
            feed.error = str(error)
            return self._num_following_on(feed, error.row)
        return number

    def _clear_after(self, counts: dict[Feed, int], length: int) -> None:
        """Marks the block's other rows as no steps."""
        used = np.zeros(self._engine.num_envs, int)
        for feed, number in counts.items():
            used[feed.columns] = number
        self._block[-1][:length][np.arange(length)[:, None] >= used] = 0

    def _gather(self, counts: dict[Feed, int]) -> None:
        for feed, number in counts.items():
            start = feed.channel.header.taken % feed.channel.num_rows
            before_end = min(number, feed.channel.num_rows - start)
            for block, ring in zip(self._block, feed.channel.arrays, strict=True):
                block[:before_end, feed.columns] = ring[start : start + before_end]
                block[before_end:number, feed.columns] = ring[: number - before_end]

    def _block_rows(self, length: int, has_priority: bool) -> Rows:
        lead = length, *self._engine.env_shape
        *leaves, priority, options = (x[:length].reshape(lead + x.shape[2:]) for x in self._block)
        return _rows(list(leaves), priority if has_priority else None, options)

    def _without_refused(self, counts: dict[Feed, int], length: int) -> dict[Feed, int]:
        """Leaves the rows that a full queue has no room for in their channels."""
        (refused, stuck), fitting = self._writer.refused(self._block_rows(length, False)), {}
        for feed, number in counts.items():
            rows = refused[feed.columns].any(0)
            fitting[feed] = int(rows.argmax()) if rows.any() else number
            feed.error = next((stuck[env] for env in stuck if env in feed.envs), None)
        return fitting
