"""An actor's connection to the learner: it connects, sends rows, waits for room and hangs up."""

import contextlib
import io
import socket
from multiprocessing.connection import wait
from multiprocessing.heap import Arena
from typing import Any, NoReturn

from jaxreplay._src.stateful.actors.channel import (
    ACCEPTED,
    LEARNER_IS_GONE,
    LONGEST_MESSAGE,
    NUMBER_BYTES,
    Channel,
    ConnectionInfo,
)
from jaxreplay._src.stateful.actors.descriptors import close, no_fork, not_inherited

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.001, 0.008


class Connection:
    """Connects on its first send. Hold the handle's lock to send or to close.

    A signal handler may call `close` between any two lines of a send.
    """

    def __init__(self, info: ConnectionInfo):
        self._info = info
        self._channel: Channel | None = None
        self._socket: socket.socket | None = None
        self._refusal: str | None = None

    def is_open(self) -> bool:
        return self._channel is not None and not self._channel.pipe.closed

    def note_interrupt(self) -> None:
        if (channel := self._channel) and not channel.pipe.closed:
            channel.header.is_interrupted = True

    def stop_sending(self) -> None:
        """Makes later sends raise, and one that is waiting, which frees the lock for `close`."""
        self._refusal = "This writer was closed. Get another from `replay.writer`."

    def close(self, is_interrupting: bool) -> None:
        """Waits until the learner has every row that was sent, and raises if any are lost."""
        channel, self._channel = self._channel, None
        if channel is None or channel.pipe.closed:
            return
        if is_interrupting:
            channel.header.is_interrupted = True
        with contextlib.suppress(BrokenPipeError):
            channel.send(0)
        reason = self._hang_up(channel)
        if channel.pending:
            raise RuntimeError(reason)

    def send_row(self, values: list[Any]) -> None:
        channel = self._with_room()
        row = channel.sent % channel.num_rows
        for array, value in zip(channel.arrays, values, strict=True):
            if value is not None:
                array[row] = value
        self._send(channel, 1)

    def send_rows(self, values: list[Any]) -> None:
        done, total = 0, len(values[-1])
        try:
            while done < total:
                channel = self._with_room()
                start = channel.sent % channel.num_rows
                room = channel.num_rows - max(start, channel.pending)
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
            if not channel.header.is_closed:
                return
        # After a handler's `close`, the rows may have got through.
        if self._channel is channel or channel.pending:
            self._give_up()

    def _with_room(self) -> Channel:
        """Returns the channel, once it has room for a row."""
        if self._refusal is not None:
            raise RuntimeError(self._refusal)
        channel = self._channel
        if channel is None or channel.pipe.closed:  # It is closed in a child of its process.
            channel = self._channel = self._connect()
        if channel.pending == channel.num_rows:
            self._send(channel, 0)  # In case a Ctrl-C came between counting rows and sending that.
        seconds = _FIRST_POLL_SECONDS
        while self._refusal is None and channel.pending == channel.num_rows:
            if self._has_message(seconds) and self._refusal is None:
                self._give_up()
            seconds = min(2 * seconds, _LONGEST_POLL_SECONDS)
        if self._refusal is not None:
            if not channel.sent:  # It was closed while connecting, and must free its envs.
                self.close(is_interrupting=True)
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
                self._socket.connect(self._info.address)
                self._socket.sendall(self._info.number.to_bytes(NUMBER_BYTES))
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
            channel = Channel(self._info, self._info.lead, pipe, lambda n: Arena(n, numbers[1]))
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
        lost = channel.pending
        return f"The last {lost} rows were not added. {reason}" if lost else reason

    def _give_up(self) -> NoReturn:
        channel, self._channel = self._channel, None
        if channel is not None:
            self._refusal = self._hang_up(channel)
        raise RuntimeError(self._refusal) from None
