"""`Archive`, which records on disk every step that is added to a buffer."""

import warnings
from typing import Self

import numpy as np

from jaxreplay._src.archive import shard
from jaxreplay._src.archive.reading import Source, places
from jaxreplay._src.archive.resume import History
from jaxreplay._src.archive.shard import Layout, Rows
from jaxreplay._src.base import PathLike
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.buffer import Buffer, State
from jaxreplay._src.host import disk, interrupts
from jaxreplay._src.sharded.sharded import Sharded

_SHARD_STEPS, _SHARD_BYTES = 100_000, 2**28
_UNKNOWN = -1


class Archive:
    """Records every step that is added to a buffer, once, in compressed shards on disk.

    Steps are kept in memory until they fill a shard, so a crash loses at most one shard. Call
    `close`, or use a `with` block, to write the last one. `datasets.load_archive` and
    `datasets.stream` read the steps back.

    Args:
      directory: where to write the shards. It is created if it doesn't exist. If it already holds
        an archive, new steps are appended to that archive.
      shard_size: the number of steps in a shard, counted over all envs. The default is 100,000,
        or the number that takes 256 MiB before compression if that is smaller.

    Examples:
      >>> import tempfile
      >>> from jaxreplay import datasets
      >>> buffer, directory = jaxreplay.Buffer(2), tempfile.TemporaryDirectory()
      >>> state = buffer.init({"x": 0})
      >>> with Archive(directory.name) as archive:
      ...     for values in ([1, 2], [3, 4]):
      ...         state = buffer.extend(state, {"x": values})
      ...         missed = archive.write(buffer, state)
      >>> datasets.load_archive(directory.name)["x"].tolist()
      [1, 2, 3, 4]
      >>> directory.cleanup()
    """

    def __init__(self, directory: PathLike, *, shard_size: int | None = None):
        self._shard_size = None if shard_size is None else whole_number("shard_size", shard_size)
        self._directory = disk.local_path(directory)
        disk.make_directory(self._directory)
        self._lock, self._is_closed = interrupts.Lock(), False
        self._pending: list[Rows] = []
        self._num_pending = 0
        self._layout: Layout | None = None
        self._checked_config: object = None
        self._history: History | None = None
        self._cursor = np.zeros(0, np.int64)  # [E], each env's first `t` that is not archived.
        self._next_shard = max(shard.numbers(self._directory), default=-1) + 1
        if self._next_shard:
            with shard.opened(shard.path_in(self._directory, self._next_shard - 1)) as last:
                self._layout, self._cursor = last.layout, last.array("cursor")
        # [E], the `t` up to which the current run is known to match the archive. It is behind the
        # cursor only after a resume.
        self._matched = np.full_like(self._cursor, _UNKNOWN)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @interrupts.held
    def write(self, buffer: Buffer | Sharded, state: State) -> int:
        """Copies the steps that are not yet archived to the host, and writes any full shards.

        Call it outside `jit`, before any env adds more steps than its ring holds, and before
        `pop` or `clear`. After resuming from a checkpoint, steps that repeat archived ones are
        skipped, and steps that differ are appended.

        Args:
          buffer: a `Buffer` or a `Sharded` buffer.
          state: the buffer's state. It may be donated once this call has returned.

        Returns:
          The number of steps that left the buffer before they could be archived. If it is not
          zero, there is also a warning.

        Raises:
          ValueError: if the archive is closed, if `state` is traced, or if the steps' fields or the
            number of envs differ from the archive's.
          FileExistsError: if another `Archive` has written to the directory in the meantime.
        """
        with self._lock:
            if self._is_closed:
                raise ValueError(
                    f"The archive in {self._directory} is closed. Open a new `Archive` there to "
                    "continue it."
                )
            source = Source(buffer, state)
            layout = self._check_layout(source, state)
            if not len(self._cursor):
                self._cursor = np.zeros(layout.num_envs, np.int64)
                self._matched = self._cursor.copy()
            oldest, end = source.span(self._cursor if self._next_shard or self._pending else None)
            missed, uncounted = self._rewind_after_resume(source, layout, oldest, end)
            missed += np.maximum(oldest - self._cursor, 0)
            try:
                self._append(source, layout, np.maximum(self._cursor, oldest), end)
            finally:  # The cursors have moved past the gaps, so no later call could report them.
                self._warn_of_gaps(missed, uncounted, oldest)
        return int(missed.sum())

    def _warn_of_gaps(self, missed: np.ndarray, uncounted: np.ndarray, oldest: np.ndarray) -> None:
        if missed.any():
            env = int(missed.argmax())
            warnings.warn(
                f"The archive in {self._directory} missed {missed.sum()} steps, which were "
                f"overwritten or removed before `write` saw them ({missed[env]} of env {env}, "
                f"before t={oldest[env]}). The remaining steps were archived. Call `write` more "
                "often, or raise the buffer's `capacity`.",
                stacklevel=4,
            )
        if uncounted.any():
            env = int(uncounted.argmax())
            warnings.warn(
                f"The archive in {self._directory} may have missed steps of a resumed run: the "
                f"oldest stored step (env {env}, t={oldest[env]}) already differs from the "
                "archive. The remaining steps were archived. Call `write` right after restoring.",
                stacklevel=4,
            )

    @interrupts.held
    def flush(self) -> None:
        """Writes the steps that are still in memory as a shard, even if they don't fill one."""
        with self._lock:
            if not self._pending or self._layout is None:
                return
            # The steps stay pending until the file is complete, so a failed write can be retried.
            self._pending = [Rows.concatenate(self._pending)]
            path = shard.path_in(self._directory, self._next_shard)
            shard.write(path, self._layout, self._pending[0], self._cursor)
            self._pending, self._num_pending, self._next_shard = [], 0, self._next_shard + 1
            disk.sync_directory(self._directory)

    @interrupts.held
    def close(self) -> None:
        """Flushes the archive, after which `write` raises an error. Closing twice is harmless."""
        with self._lock:
            self.flush()
            self._is_closed = True

    def _check_layout(self, source: Source, state: State) -> Layout:
        """Returns the archive's layout, and checks that the buffer has the same one."""
        # Reading a buffer's layout runs `get`, so it is repeated only when these settings change.
        config = (state.schema, source.settings.codecs, source.settings.num_envs)
        if self._layout is None or config != self._checked_config:
            layout = source.layout()
            self._layout = self._layout or layout
            name = f"The archive in {self._directory}"
            self._layout.check_same(layout, name, "this buffer", "Give it a directory of its own.")
            self._checked_config = config
        return self._layout

    def _rewind_after_resume(
        self, source: Source, layout: Layout, oldest: np.ndarray, end: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Moves each env's cursor back to the first step at which a resumed run differs from disk.

        Returns:
          The number of steps that each env missed, and whether it may have missed others that
          can't be counted. Both have shape `[E]`.
        """
        if (end < self._matched).any():
            self.flush()
            self._matched[:], self._history = _UNKNOWN, None
        if (self._matched == self._cursor).all():
            self._history = None
            return np.zeros_like(end), np.zeros(len(end), bool)
        self._history = self._history or History(self._directory, layout)
        start, stop = np.maximum(oldest, self._matched), np.minimum(end, self._cursor)
        first = self._history.first_difference(source, start, stop)
        differs = first < stop
        # Steps that left the buffer unseen count as new, unless a later step matches the archive.
        were_new = (self._matched != _UNKNOWN) & (first <= start)
        missed = np.where(were_new, np.minimum(start, stop) - self._matched, 0)
        uncounted = (self._matched == _UNKNOWN) & differs & (first == oldest) & (oldest > 0)
        self._cursor = np.where(differs, first, self._cursor)
        self._matched = first
        return missed, uncounted

    def _append(self, source: Source, layout: Layout, start: np.ndarray, end: np.ndarray) -> None:
        """Copies each env's steps from `start` up to `end`, and writes each shard as it fills."""
        size = self._shard_size or max(1, min(_SHARD_STEPS, layout.steps_in(_SHARD_BYTES)))
        is_current = self._matched == self._cursor
        self._cursor, self._matched = start, np.where(is_current, start, self._matched)
        env, t = places(start, end)
        while len(t) or self._num_pending >= size:
            if self._num_pending >= size:
                self.flush()
                continue
            interrupts.stop_on_ctrl_c()
            count = min(len(t), source.most, size - self._num_pending)
            self._pending.append(source.rows(env[:count], t[:count]))
            self._num_pending += count
            for position in (self._cursor, self._matched):
                np.maximum.at(position, env[:count], t[:count] + 1)
            env, t = env[count:], t[count:]
