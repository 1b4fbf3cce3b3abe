"""The actor's side of `Stateful.writer`. It uses only NumPy, so that it takes no GPU."""

import contextlib
import io
import socket
import threading
from collections.abc import Callable
from multiprocessing.connection import wait
from multiprocessing.heap import Arena
from typing import Any, NoReturn, Self

import numpy as np

from jaxreplay._src.base import ArrayLike, PyTree, Rows, Shape, inputs
from jaxreplay._src.base.arrays import value_range
from jaxreplay._src.stateful.actors.channel import (
    ACCEPTED,
    HAS_PRIORITY,
    IS_STEP,
    KEEP,
    LEARNER_IS_GONE,
    LONGEST_MESSAGE,
    NUMBER_BYTES,
    TRUNCATE,
    Channel,
    Invitation,
)
from jaxreplay._src.stateful.actors.descriptors import close, no_fork, not_inherited
from jaxreplay._src.stateful.continuity.check import Discontinuity, StepCheck

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.001, 0.008
_WRITER_IS_CLOSED = "This writer was closed. Get another from `replay.writer`."


def _scalars_that_fit(dtype: np.dtype) -> dict[type, tuple[float, float]]:
    """The range in which each type of scalar is stored by NumPy just as `inputs` would store it."""
    if dtype.kind not in "biu" and dtype not in (np.float32, np.float64):
        return {}
    types: list[type] = [dtype.type, bool, np.bool_]
    if dtype.kind == "f":
        types += [float, np.float64]
    elif dtype.kind != "b":
        types += [int, np.int64] if dtype.itemsize >= 4 else [int]
    return dict.fromkeys(types, value_range(dtype))


def _options(rows: Rows) -> Any:
    options = IS_STEP + (KEEP if rows.mask is None else KEEP * np.asarray(rows.mask))
    if rows.truncate is not None:
        options = options + TRUNCATE * np.asarray(rows.truncate)
    return options if rows.priority is None else options + HAS_PRIORITY


class WriterHandle:
    """Adds steps to some envs of a `Stateful`, from another process on the same machine.

    Get one from `Stateful.writer`. It connects on its first call, in whichever process makes it.
    """

    def __init__(self, invitation: Invitation):
        self._invitation, self._schema, self._lead = invitation, invitation.schema, invitation.lead
        # A signal handler may call `close` between any two lines of a write. Deferring signals
        # would take longer than a write does, so the lock is reentrant, and writes allow for that.
        self._lock, self._is_writing = threading.RLock(), False
        self._channel: Channel | None = None
        self._socket: socket.socket | None = None
        self._refusal: str | None = None
        self._check = invitation.check and invitation.check.of_envs(invitation.envs)
        self._usual_forms = [
            (shape, leaf.dtype, {} if shape else _scalars_that_fit(leaf.dtype))
            for leaf in self._schema.leaves
            for shape in [self._lead + leaf.shape]
        ]

    def __reduce__(self) -> tuple[type, tuple[Invitation]]:
        return WriterHandle, (self._invitation,)

    def __repr__(self) -> str:
        envs = self._invitation.envs
        return f"writer({envs if self._lead else envs[0]})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        if error is not None and (channel := self._channel) and not channel.pipe.closed:
            channel.note_interrupt()
        try:
            self.close()
        except RuntimeError as loss:
            if error is None or isinstance(error, SystemExit):  # That prints no note.
                raise
            error.add_note(str(loss))

    def add(
        self,
        step: PyTree,
        *,
        mask: ArrayLike | None = None,
        truncate: ArrayLike | None = None,
        priority: ArrayLike | None = None,
    ) -> None:
        """Adds one step for each of the writer's envs. It waits while too many are on their way.

        Args:
          step: as in `Buffer.add`, with leading shape `[len(envs)]`, or none if `envs` is an int.
          mask: as in `Buffer.add`.
          truncate: as in `Buffer.add`.
          priority: as in `Buffer.add`.
        """
        rows = inputs.with_options(self._leaves(step), self._lead, mask, truncate, priority)
        self._write(self._send_row, [*rows.leaves, rows.priority, _options(rows)], rows)

    def extend(
        self,
        steps: PyTree,
        *,
        mask: ArrayLike | None = None,
        truncate: ArrayLike | None = None,
        priority: ArrayLike | None = None,
    ) -> None:
        """Adds `T` steps for each of the writer's envs. If any is bad, none is added.

        Args:
          steps: as in `add`, with a time axis first.
          mask: as in `Buffer.extend`.
          truncate: as in `Buffer.extend`.
          priority: as in `Buffer.extend`.
        """
        lead = (inputs.num_steps(self._schema, steps), *self._lead)
        rows = inputs.with_options(self._arrays(steps, lead), lead, mask, truncate, priority)
        values = [*rows.leaves, rows.priority, np.broadcast_to(_options(rows), lead)]
        arrays = [None if x is None else np.asarray(x) for x in values]
        self._write(self._send_rows, arrays, rows, lead[0])

    def truncate(self, mask: ArrayLike | None = None) -> None:
        """Ends the unfinished episodes of the writer's envs, as truncated.

        Args:
          mask: as in `Buffer.truncate`.
        """
        ends = inputs.flag("mask", True if mask is None else mask, self._lead, or_scalar=True)
        no_step = [None] * len(self._schema.leaves)
        self._write(self._send_row, [*no_step, None, TRUNCATE * np.asarray(ends)])
        if self._check is not None:
            self._check.end_episodes(np.asarray(ends))

    def close(self) -> None:
        """Waits until every step is in the buffer, and ends unfinished episodes as truncated.

        A signal handler or another thread may call it. A write that is waiting then raises.
        """
        is_interrupting, self._refusal = self._is_writing, _WRITER_IS_CLOSED
        with self._lock:
            channel, self._channel = self._channel, None
            if channel is None or channel.pipe.closed:
                return
            if is_interrupting:
                channel.note_interrupt()
            with contextlib.suppress(BrokenPipeError):
                channel.send(0)
            reason = self._hang_up(channel)
            if channel.sent > channel.taken:
                raise RuntimeError(reason)

    def _leaves(self, step: PyTree) -> list[Any]:
        """Checks one step. Most values need no converting, and that is quick to see."""
        leaves = inputs.flatten_like(self._schema.treedef, step)
        for i, (shape, dtype, scalars) in enumerate(self._usual_forms):
            value = leaves[i]
            if type(value) is np.ndarray:
                is_usual = value.dtype == dtype and value.shape == shape
            else:
                bounds = scalars.get(type(value))
                is_usual = bounds is not None and bounds[0] <= value <= bounds[1]
            if not is_usual:
                leaves[i] = np.asarray(inputs.step_leaf(self._schema, i, value, self._lead))
        return leaves

    def _arrays(self, steps: PyTree, lead: Shape) -> list[Any]:
        """Checks many steps. Unlike `inputs.steps`, it doesn't copy those that are in order."""
        leaves = inputs.flatten_like(self._schema.treedef, steps)
        return [
            value
            if type(value) is np.ndarray and (value.dtype, value.shape) == (x.dtype, lead + x.shape)
            else inputs.step_leaf(self._schema, i, value, lead)
            for i, (value, x) in enumerate(zip(leaves, self._schema.leaves, strict=True))
        ]

    def _write(
        self,
        send: Callable[[list[Any]], None],
        values: list[Any],
        rows: Rows | None = None,
        num_rows: int | None = None,
    ) -> None:
        """Sends `values`, once any `rows` that they are from have passed the check on steps."""
        with self._lock:
            if self._is_writing:
                raise RuntimeError(
                    "A signal handler can't write while the call that it interrupted is writing. "
                    "Only call `close` there, which also truncates, or set a flag for your loop."
                )
            try:
                self._is_writing = True
                if self._check is not None and rows is not None:
                    self._send_checked(self._check, rows, num_rows, lambda: send(values))
                else:
                    send(values)
            finally:
                self._is_writing = False

    def _send_checked(
        self, check: StepCheck, rows: Rows, num_rows: int | None, send: Callable[[], None]
    ) -> None:
        if self._channel is None or self._channel.pipe.closed:  # Connecting ends the episodes.
            check.end_episodes(True)
        try:
            check.seen = check.after(rows, num_rows)
            send()
        except Discontinuity as error:
            raise error.refusal(num_rows) from None
        except BaseException:  # There is no telling which step was the last to be sent.
            check.end_episodes(True)
            raise

    def _send_row(self, values: list[Any]) -> None:
        channel = self._with_room()
        row = channel.sent % channel.num_rows
        for array, value in zip(channel.arrays, values, strict=True):
            if value is not None:
                array[row] = value
        self._send(channel, 1)

    def _send_rows(self, values: list[Any]) -> None:
        done, total = 0, len(values[-1])
        try:
            while done < total:
                channel = self._with_room()
                start = channel.sent % channel.num_rows
                room = channel.num_rows - max(start, channel.sent - channel.taken)
                number = min(room, total - done)
                for array, value in zip(channel.arrays, values, strict=True):
                    if value is not None:
                        array[start : start + number] = value[done : done + number]
                self._send(channel, number)
                done += number
        except BaseException as error:
            if done:
                error.add_note(f"The first {done} rows were sent.")
            raise

    def _send(self, channel: Channel, number: int) -> None:
        try:
            channel.send(number)
        except (BrokenPipeError, ValueError):  # The second, if a handler has closed the pipe.
            pass
        else:
            if not channel.is_closed:
                return
        # After a handler's `close`, the rows may have got through.
        if self._channel is channel or channel.sent > channel.taken:
            self._give_up()

    def _with_room(self) -> Channel:
        """Returns the channel, once it has room for a row."""
        if self._refusal is not None:
            raise RuntimeError(self._refusal)
        channel = self._channel
        if channel is None or channel.pipe.closed:  # It is closed in a child of its process.
            channel = self._channel = self._connect()
        if channel.sent - channel.taken == channel.num_rows:
            self._send(channel, 0)  # In case a Ctrl-C came between counting rows and sending that.
        seconds = _FIRST_POLL_SECONDS
        while self._refusal is None and channel.sent - channel.taken == channel.num_rows:
            if self._has_message(seconds) and self._refusal is None:
                self._give_up()
            seconds = min(2 * seconds, _LONGEST_POLL_SECONDS)
        if self._refusal is not None:
            if not channel.sent:  # It was closed while connecting, and must free its envs.
                self.close()
            raise RuntimeError(self._refusal)
        return channel

    def _has_message(self, seconds: float) -> bool:
        assert self._socket is not None
        try:
            return bool(wait([self._socket], seconds))
        except ValueError:  # A handler has closed the socket.
            return True

    def _connect(self) -> Channel:
        with no_fork:
            self._socket = not_inherited(socket.socket(socket.AF_UNIX))
        self._socket.setblocking(True)  # Whatever default timeout the program has set.
        try:
            # A learner that refuses may hang up before it has read the number.
            with contextlib.suppress(BrokenPipeError):
                self._socket.connect(self._invitation.address)
                self._socket.sendall(self._invitation.number.to_bytes(NUMBER_BYTES))
            while not self._has_message(_LONGEST_POLL_SECONDS):
                if self._refusal is not None:
                    raise RuntimeError(self._refusal)
            return self._receive_channel(self._socket)
        except (FileNotFoundError, ConnectionError):
            raise RuntimeError(self._last_message()) from None
        except BaseException:  # After a Ctrl-C, the learner must not keep the envs for this writer.
            close(self._socket)
            raise

    def _receive_channel(self, connection: socket.socket) -> Channel:
        with no_fork:
            message, numbers, *_ = socket.recv_fds(connection, len(ACCEPTED), 2)
            files = [not_inherited(io.FileIO(number, "w")) for number in numbers]
        try:
            if message != ACCEPTED:
                raise RuntimeError(self._last_message(message))
            if len(files) < 2:  # The system discards those for which this process has no room.
                raise OSError(
                    "This process has too many open files to connect its writer. Close some, or "
                    "raise the limit (`ulimit -n`)."
                )
            pipe, memory = files
            channel = Channel(self._invitation, self._lead, pipe, lambda n: Arena(n, numbers[1]))
            files = [memory]
            return channel
        finally:
            for file in files:
                close(file)

    def _last_message(self, start: bytes = b"") -> str:
        """Waits until the learner ends the connection, and returns its reason."""
        assert self._socket is not None
        try:
            with contextlib.suppress(OSError):
                start += self._socket.recv(LONGEST_MESSAGE, socket.MSG_WAITALL)
        finally:
            close(self._socket)
        return start.decode(errors="replace") or LEARNER_IS_GONE

    def _hang_up(self, channel: Channel) -> str:
        """Returns the learner's reason for ending, after the number of any rows that are lost."""
        close(channel.pipe)
        reason = self._last_message()
        lost = channel.sent - channel.taken
        return f"The last {lost} rows were not added. {reason}" if lost else reason

    def _give_up(self) -> NoReturn:
        channel, self._channel = self._channel, None
        if channel is not None:
            self._refusal = self._hang_up(channel)
        raise RuntimeError(self._refusal) from None
