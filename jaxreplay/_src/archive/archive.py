"""`Archive`, which records on disk every step that is added to a buffer."""

import multiprocessing.util
import os
import weakref
from collections.abc import Callable
from typing import Self

import numpy as np

from jaxreplay._src.archive.reading import StateReader, most_rows, places
from jaxreplay._src.archive.resume import RunTracker
from jaxreplay._src.archive.shard import ShardLayout
from jaxreplay._src.archive.writer import ShardWriter
from jaxreplay._src.base import PathLike
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.buffer import Buffer, Sharded, State
from jaxreplay._src.host import disk, interrupts

_SHARD_STEPS, _SHARD_BYTES = 100_000, 2**28
# By process and directory.
_LATEST: "weakref.WeakValueDictionary[object, Archive]" = weakref.WeakValueDictionary()


class Archive:
    """Records every step that is added to a buffer, once, in compressed shards on disk.

    Steps are kept in memory until they fill a shard. The last ones are written by `close`, or else
    when the archive is garbage-collected or the program exits. So only a killed process loses
    steps, at most one shard. `datasets.load_archive` and `datasets.stream` read the steps back.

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
      ...         _ = archive.write(buffer, state)
      >>> datasets.load_archive(directory.name)["x"].tolist()
      [1, 2, 3, 4]
      >>> directory.cleanup()
    """

    def __init__(self, directory: PathLike, *, shard_size: int | None = None):
        self._shard_size = None if shard_size is None else whole_number("shard_size", shard_size)
        self._directory = disk.local_path(directory)
        # An earlier one may still be alive, as in a notebook cell that is run again.
        if earlier := _LATEST.get(key := (os.getpid(), self._directory.resolve())):
            if self._directory.exists():
                earlier._release()
            else:  # The user has deleted that archive, and its last steps don't belong in this one.
                earlier._writer.is_deleted = True
                earlier.close()
        disk.make_directory(self._directory)
        _LATEST[key] = self
        self._writer: ShardWriter = ShardWriter(self._directory)
        self._is_closed = False
        self._checked_settings: object = None
        self._run: RunTracker | None = None
        self._hand_over: Callable[[], Callable[[], None] | None] = lambda: None

    def _release(self) -> None:
        """Gets the last steps of any `Stateful` that it serves, and writes all that it has."""
        if hand_over := self._hand_over():
            hand_over()
        self._hand_over = lambda: None
        self.flush()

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
          The number of steps that had left the buffer before a new archive first saw it. In every
          other call, 0.

        Raises:
          RuntimeError: if steps after the archive's last ones have left the buffer unseen. The
            remaining steps are archived first, and the archive can still be used.
          ValueError: if the archive is closed, if `state` is traced, or if the steps' fields or the
            number of envs differ from the archive's.
          FileExistsError: if another `Archive` has written to the directory in the meantime.
        """
        writer = self._writer
        with writer.lock:
            if self._is_closed:
                raise ValueError(
                    f"The archive in {self._directory} is closed. Open a new `Archive` there to "
                    "continue it."
                )
            source = StateReader(buffer, state)
            writer.flush_at_end_of(self)
            codecs = (buffer.buffer if isinstance(buffer, Sharded) else buffer).codecs
            settings = state.schema, state.signature, codecs
            layout, is_new = self._check_layout(source, settings), not len(writer.cursor)
            oldest, end = source.span(None if is_new else writer.cursor)
            if is_new:  # It is attached now, so earlier steps were never its to keep.
                writer.cursor = oldest.copy()
            is_attached = self._hand_over() is not None
            if self._run is None or not self._run.is_continued_by(source, oldest, end, is_attached):
                writer.flush()
                self._run = RunTracker(self._directory, layout, end)
            run = self._run
            missed = np.maximum(oldest - (writer.cursor if run.seen is None else run.seen), 0)
            writer.cursor = run.first_new(source, oldest, end, writer.cursor)
            try:
                self._append(source, layout, end, run.episode_offset)
            except BaseException as error:
                if missed.any():  # The cursors are past the gap, so no later call can report it.
                    error.add_note(self._describe_gap(missed, oldest))
                raise
            finally:
                run.note_progress(source, oldest, np.minimum(end, writer.cursor))
        if missed.any():
            raise RuntimeError(self._describe_gap(missed, oldest))
        return int(oldest.sum()) if is_new else 0

    def _describe_gap(self, missed: np.ndarray, oldest: np.ndarray) -> str:
        env = int(missed.argmax())
        return (
            f"The archive in {self._directory} missed {missed.sum()} steps, which were overwritten "
            f"or removed before `write` saw them ({missed[env]} of env {env}, before "
            f"t={oldest[env]}). It goes on with the steps after them. Add fewer steps between two "
            "calls of `write`, or in one `Stateful.apply`, or raise the buffer's `capacity`."
        )

    def flush(self) -> None:
        """Writes the steps that are still in memory as a shard, even if they don't fill one."""
        self._writer.flush()

    @interrupts.held
    def close(self) -> None:
        """Flushes the archive, after which `write` raises an error. Closing twice is harmless."""
        self._release()
        with self._writer.lock:
            self.flush()
            self._is_closed = True

    def _check_layout(self, source: StateReader, settings: object) -> ShardLayout:
        """Returns the archive's layout, and checks that the buffer has the same one."""
        # Reading a buffer's layout runs `get`, so it is repeated only when these settings change.
        writer = self._writer
        if writer.layout is None or settings != self._checked_settings:
            layout = source.layout()
            writer.layout = writer.layout or layout
            name = f"The archive in {self._directory}"
            writer.layout.check_same(layout, name, "this buffer", "Give it a directory of its own.")
            self._checked_settings = settings
        return writer.layout

    def _append(
        self,
        source: StateReader,
        layout: ShardLayout,
        end: np.ndarray,
        episode_offset: np.ndarray,
    ) -> None:
        """Copies each env's steps from its cursor up to `end`, and writes each full shard."""
        size = self._shard_size or max(1, min(_SHARD_STEPS, layout.steps_in(_SHARD_BYTES)))
        writer = self._writer
        env, t = places(writer.cursor, end)
        while len(t) or writer.num_pending >= size:
            if writer.num_pending >= size:
                writer.flush()
                continue
            interrupts.stop_on_ctrl_c()
            count = min(len(t), most_rows(layout), size - writer.num_pending)
            rows = source.rows(env[:count], t[:count])
            writer.append(rows._replace(episode=rows.episode + episode_offset[rows.env]))
            env, t = env[count:], t[count:]
        if multiprocessing.util.is_exiting():  # The flush at exit may be over.
            writer.flush()


def attach(archive: Archive, hand_over: Callable[[], None]) -> None:
    """Makes `archive` serve one `Stateful`, whose method `hand_over` writes its last steps.

    That is called when the archive is closed, serves another, or has its directory opened again.
    """
    archive._release()
    # Weak, so that the state can be freed.
    archive._hand_over, archive._run = weakref.WeakMethod(hand_over), None


def end_run(archive: Archive) -> None:
    """The next state that `archive` sees may repeat archived steps, or differ from them."""
    archive._run = None
