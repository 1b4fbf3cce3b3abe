"""Keeps every step that passes through a buffer on disk."""

import math
import warnings
from typing import Any, Self

import numpy as np

from jaxreplay._src.archive.npy import Budget
from jaxreplay._src.archive.reading import Source, places
from jaxreplay._src.archive.resume import History
from jaxreplay._src.archive.shard import Layout, Rows, Shard, shard_numbers, shard_path, write_shard
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.base.types import PathLike
from jaxreplay._src.host import disk, interrupts

_SHARD_STEPS, _SHARD_BYTES = 100_000, 2**28
_UNKNOWN = -1


class Archive:
    """Every step that passes through a buffer, once, in compressed shards on disk.

    Steps wait in memory until they fill a shard, so a crash loses at most that shard, and the
    last one needs `close`. `datasets.load_archive` and `datasets.stream` read them back.

    Args:
      directory: made if it is missing. If it holds an archive, that is continued.
      shard_size: the steps in a shard, over all envs. By default 100,000, or as many as take
        256 MiB before compression if that is fewer.

    >>> import tempfile
    >>> from jaxreplay import datasets
    >>> buffer, directory = jaxreplay.Buffer(2), tempfile.TemporaryDirectory()
    >>> state = buffer.init({"x": 0})
    >>> with Archive(directory.name) as archive:
    ...     for lap in ([1, 2], [3, 4]):
    ...         state = buffer.extend(state, {"x": lap})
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
        self._checked_kind: Any = None
        self._history: History | None = None
        self._cursor = np.zeros(0, np.int64)  # [E], the first `t` that has not been taken.
        self._number = max(shard_numbers(self._directory), default=-1) + 1
        if self._number:
            with Shard(shard_path(self._directory, self._number - 1), Budget(math.inf)) as last:
                self._layout, self._cursor = last.layout, last.array("cursor")
        # [E], up to where the run is known to be the archived one. Only a resume leaves it behind.
        self._agreed = np.full_like(self._cursor, _UNKNOWN)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @interrupts.held
    def write(self, buffer: Any, state: Any) -> int:
        """Copies to the host every stored step that has not been taken yet, and writes full shards.

        Call it outside `jit`, before any env adds more steps than its ring holds, and before
        `pop`. After a resume, steps that repeat archived ones are skipped, and others are added.

        Args:
          buffer: a `Buffer`, or a `Sharded` one.
          state: its state, which may be donated afterwards.

        Returns:
          How many steps left the buffer before they could be taken. If any did, it also warns.
        """
        with self._lock:
            if self._is_closed:
                raise ValueError(
                    f"The archive in {self._directory} is closed. Open a new `Archive` there to "
                    "continue it."
                )
            source = Source(buffer, state)
            kind = (state.schema, source.settings.codecs, source.settings.num_envs)
            layout = self._check_layout(source, kind)
            if not len(self._cursor):
                self._cursor = np.zeros(layout.num_envs, np.int64)
                self._agreed = self._cursor.copy()
            oldest, end = source.span(self._cursor if self._number or self._pending else None)
            missed, uncounted = self._rejoin(source, layout, oldest, end)
            missed += np.maximum(oldest - self._cursor, 0)
            try:
                self._take(source, layout, np.maximum(self._cursor, oldest), end)
            finally:  # The cursors have passed those steps, so no later call would know.
                self._warn_of_gaps(missed, uncounted, oldest)
        return int(missed.sum())

    def _warn_of_gaps(self, missed: np.ndarray, uncounted: np.ndarray, oldest: np.ndarray) -> None:
        if missed.any():
            env = int(missed.argmax())
            warnings.warn(
                f"The archive in {self._directory} missed {missed.sum()} steps, which were "
                f"overwritten or popped before `write` saw them ({missed[env]} of env {env}, "
                f"before t={oldest[env]}). The steps still stored were taken. Call `write` more "
                "often, or raise the buffer's `capacity`.",
                stacklevel=4,
            )
        if uncounted.any():
            env = int(uncounted.argmax())
            warnings.warn(
                f"The archive in {self._directory} may have missed steps of a resumed run: the "
                f"oldest one stored (env {env}, t={oldest[env]}) already differs from the archived "
                "run. The steps still stored were taken. Call `write` right after restoring.",
                stacklevel=4,
            )

    @interrupts.held
    def flush(self) -> None:
        """Writes the steps that wait in memory now, as a short shard."""
        with self._lock:
            self._flush()

    @interrupts.held
    def close(self) -> None:
        """Flushes, and refuses further writes. Closing again does nothing."""
        with self._lock:
            self._flush()
            self._is_closed = True

    def _check_layout(self, source: Source, kind: Any) -> Layout:
        if self._layout is None or kind != self._checked_kind:
            layout = source.layout()
            self._layout = self._layout or layout
            ours = f"The archive in {self._directory}"
            self._layout.check_same(layout, ours, "this buffer", "Give it a directory of its own.")
            self._checked_kind = kind
        return self._layout

    def _rejoin(
        self, source: Source, layout: Layout, oldest: np.ndarray, end: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Moves cursors back to where a resumed run departs from disk.

        Returns:
          `[E]` counts of missed steps, and `[E]` whether more were missed that can't be counted.
        """
        if (end < self._agreed).any():
            self._flush()
            self._agreed[:], self._history = _UNKNOWN, None
        if (self._agreed == self._cursor).all():
            self._history = None
            return np.zeros_like(end), np.zeros(len(end), bool)
        self._history = self._history or History(self._directory, layout)
        start, stop = np.maximum(oldest, self._agreed), np.minimum(end, self._cursor)
        first = self._history.departure(source, start, stop)
        departs = first < stop
        # Steps that left unseen were new, unless one after them still repeats the archive.
        were_new = (self._agreed != _UNKNOWN) & (first <= start)
        missed = np.where(were_new, np.minimum(start, stop) - self._agreed, 0)
        uncounted = (self._agreed == _UNKNOWN) & departs & (first == oldest) & (oldest > 0)
        self._cursor = np.where(departs, first, self._cursor)
        self._agreed = first
        return missed, uncounted

    def _take(self, source: Source, layout: Layout, start: np.ndarray, end: np.ndarray) -> None:
        affordable = _SHARD_BYTES // max(layout.step_bytes, 1)
        size = self._shard_size or max(1, min(_SHARD_STEPS, affordable))
        is_current = self._agreed == self._cursor
        self._cursor, self._agreed = start, np.where(is_current, start, self._agreed)
        env, t = places(start, end)
        while len(t) or self._num_pending >= size:
            if self._num_pending >= size:
                self._flush()
                continue
            interrupts.stop_on_ctrl_c()
            count = min(len(t), source.most, size - self._num_pending)
            self._pending.append(source.rows(env[:count], t[:count]))
            self._num_pending += count
            for position in (self._cursor, self._agreed):
                np.maximum.at(position, env[:count], t[:count] + 1)
            env, t = env[count:], t[count:]

    def _flush(self) -> None:
        if not self._pending or self._layout is None:
            return
        # The steps stay pending until the file is whole, so that a failed write can be repeated.
        self._pending = [Rows.by_env(self._pending)]
        path = shard_path(self._directory, self._number)
        write_shard(path, self._layout, self._pending[0], self._cursor)
        self._pending, self._num_pending, self._number = [], 0, self._number + 1
        disk.sync_directory(self._directory)
