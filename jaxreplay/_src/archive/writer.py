"""Holds an archive's pending steps, and writes them as shards, at the latest on exit."""

import multiprocessing.util
import os
import pathlib

import numpy as np

from jaxreplay._src.archive import shard
from jaxreplay._src.archive.shard import ShardLayout, ShardSteps
from jaxreplay._src.host import disk, interrupts


class ShardWriter:
    """Apart from `Archive`, so that it can still write once that has been garbage-collected."""

    def __init__(self, directory: pathlib.Path):
        self.directory, self.lock = directory, interrupts.Lock()
        self.layout: ShardLayout | None = None
        self.cursor = np.zeros(0, np.int64)  # [E], each env's first `t` that is not archived.
        self.num_pending, self.is_deleted = 0, False
        self._pending: list[ShardSteps] = []
        self._pid: int | None = None
        self._number = max(shard.numbers(self.directory), default=-1) + 1
        if self._number:
            with shard.opened(shard.path_in(self.directory, self._number - 1)) as last:
                self.layout, self.cursor = last.layout, last.array("cursor")

    def flush_at_end_of(self, owner: object) -> None:
        """Has this process flush when `owner` is garbage-collected, or else when it exits."""
        if self._pid == os.getpid():
            return
        if self._pending:
            raise ValueError(
                f"The archive in {self.directory} holds steps of the process that forked this "
                "one. Open an `Archive` here, in a directory of its own."
            )
        self._pid = os.getpid()
        # Unlike `weakref.finalize`, this also runs when a `multiprocessing` child ends.
        multiprocessing.util.Finalize(owner, self.flush, exitpriority=0)

    def append(self, rows: ShardSteps) -> None:
        self._pending.append(rows)
        self.num_pending += len(rows.t)
        np.maximum.at(self.cursor, rows.env, rows.t + 1)

    @interrupts.held
    def flush(self) -> None:
        if self._pid != os.getpid():  # A forked child has a copy of its parent's steps.
            return
        with self.lock:
            if self.is_deleted:
                self._pending, self.num_pending = [], 0
            if not self._pending or self.layout is None:
                return
            # The steps stay pending until the file is complete, so a failed write can be retried.
            self._pending = [ShardSteps.concatenate(self._pending)]
            path = shard.path_in(self.directory, self._number)
            shard.write(path, self.layout, self._pending[0], self.cursor)
            self._pending, self.num_pending, self._number = [], 0, self._number + 1
            disk.sync_directory(self.directory)
