"""An actor's connection to the learner: it connects, sends rows, waits for room and hangs up."""

import contextlib
import io
import math
import socket
import time
from collections.abc import Callable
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

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.0001, 0.008

# Returns a socket, whose other end will offer a channel or send a refusal.
Dial = Callable[[ConnectionInfo], socket.socket]


def dial_learner(info: ConnectionInfo) -> socket.socket:
    with no_fork:
        end = not_inherited(socket.socket(socket.AF_UNIX))
    try:
        end.setblocking(True)  # Whatever default timeout the program has set.
        # A learner that refuses may hang up before it has read the number.
        with contextlib.suppress(BrokenPipeError, ConnectionResetError):
            end.connect(info.address)
            end.sendall(info.number.to_bytes(NUMBER_BYTES))
    except BaseException as error:
        close(end)
        if isinstance(error, FileNotFoundError | ConnectionError):
            raise RuntimeError(
                f"{LEARNER_IS_GONE} If not, it is on another machine than this process, and needs "
                "`jaxreplay.ray.writer`, called on a node of the cluster."
            ) from None
        raise
    return end


def loss_of(channel: Channel, reason: str) -> str:
    were = "may not have been" if channel.header.may_have_more else "were not"
    return f"The last {channel.pending} rows {were} added. {reason}" if channel.pending else reason


class Connection:
    """Connects on its first send. Hold the handle's lock to send or to close.

    A signal handler may call `close` between any two lines of a send.
    """

    def __init__(self, info: ConnectionInfo, dial: Dial = dial_learner):
        self._info, self._dial = info, dial
        self.last_message: str | None = None  # The learner's reason for ending.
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
        channel = self.with_room()
        row = channel.sent % channel.num_rows
        for array, value in zip(channel.arrays, values, strict=True):
            if value is not None:
                array[row] = value
        self._send(channel, 1)

    def send_rows(self, values: list[Any]) -> None:
        done, total = 0, len(values[-1])
        try:
            while done < total:
                channel = self.with_room()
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

    def with_room(self, most_seconds: float = math.inf) -> Channel:
        """Returns the channel, once it has room for a row or the time is up."""
        if self._refusal is not None:
            raise RuntimeError(self._refusal)
        channel = self._channel
        if channel is None or channel.pipe.closed:  # It is closed in a child of its process.
            channel = self._channel = self._connect()
        if channel.pending == channel.num_rows:
            self._send(channel, 0)  # In case a Ctrl-C came between counting rows and sending that.
        seconds = _FIRST_POLL_SECONDS
        while self._refusal is None and channel.pending == channel.num_rows and most_seconds > 0:
            time.sleep(seconds)  # A wait on the socket would round this up to a millisecond.
            if self._has_message(0) and self._refusal is None:
                self._give_up()
            most_seconds -= seconds
            seconds = min(1.25 * seconds, _LONGEST_POLL_SECONDS)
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
        self._socket = self._dial(self._info)
        try:
            while not self._has_message(_LONGEST_POLL_SECONDS):
                if self._refusal is not None:
                    raise RuntimeError(self._refusal)
            return self._receive_channel(self._socket)
        except ConnectionError:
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
        self.last_message = start.decode(errors="replace") or LEARNER_IS_GONE
        return self.last_message

    def _hang_up(self, channel: Channel) -> str:
        """Returns the learner's reason for ending, after the number of any rows that are lost."""
        channel.header.awaits_answer = True
        close(channel.pipe)
        return loss_of(channel, self._last_message())

    def _give_up(self) -> NoReturn:
        channel, self._channel = self._channel, None
        if channel is not None:
            self._refusal = self._hang_up(channel)
        raise RuntimeError(self._refusal) from None
