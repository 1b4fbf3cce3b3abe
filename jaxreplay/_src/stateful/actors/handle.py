"""The actor's side of `Stateful.writer`. It uses only NumPy, so that it takes no GPU."""

import contextlib
import os
import socket
import threading
from multiprocessing.connection import wait
from typing import Any, NoReturn, Self

import numpy as np

from jaxreplay._src.base import ArrayLike, PyTree, Rows, Shape, inputs
from jaxreplay._src.base.arrays import value_range
from jaxreplay._src.stateful.actors.channel import (
    HAS_PRIORITY,
    KEEP,
    LONGEST_MESSAGE,
    NUMBER_BYTES,
    TRUNCATE,
    Channel,
    Invitation,
    not_inherited,
)

_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.001, 0.008
_LEARNER_IS_GONE = "The `Stateful` was closed, or its process has ended."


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
    options = KEEP if rows.mask is None else KEEP * np.asarray(rows.mask)
    if rows.truncate is not None:
        options = options + TRUNCATE * np.asarray(rows.truncate)
    return options if rows.priority is None else options + HAS_PRIORITY


class WriterHandle:
    """Adds steps to some envs of a `Stateful`, from another process on the same machine.

    Get one from `Stateful.writer`. It connects on its first call, in whichever process makes it.
    """

    def __init__(self, invitation: Invitation):
        self._invitation, self._schema, self._lead = invitation, invitation.schema, invitation.lead
        self._lock = threading.Lock()
        self._channel: Channel | None = None
        self._socket: socket.socket | None = None
        self._refusal: str | None = None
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

    def __exit__(self, error_type: type | None, *_: object) -> None:
        with contextlib.suppress(RuntimeError) if error_type else contextlib.nullcontext():
            self.close()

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
        self._send_row([*rows.leaves, rows.priority, _options(rows)])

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
        values, done = [None if x is None else np.asarray(x) for x in values], 0
        with self._lock:
            try:
                while done < lead[0]:
                    channel = self._with_room()
                    start = channel.sent % channel.num_rows
                    room = channel.num_rows - max(start, channel.sent - channel.taken)
                    number = min(room, lead[0] - done)
                    for array, value in zip(channel.arrays, values, strict=True):
                        if value is not None:
                            array[start : start + number] = value[done : done + number]
                    self._send(channel, number)
                    done += number
            except BaseException as error:
                if done:
                    error.add_note(f"The first {done} rows were sent.")
                raise

    def truncate(self, mask: ArrayLike | None = None) -> None:
        """Ends the unfinished episodes of the writer's envs, as truncated.

        Args:
          mask: as in `Buffer.truncate`.
        """
        ends = inputs.flag("mask", True if mask is None else mask, self._lead, or_scalar=True)
        self._send_row([*[None] * len(self._schema.leaves), None, TRUNCATE * np.asarray(ends)])

    def close(self) -> None:
        """Waits until every step is in the buffer, and ends unfinished episodes as truncated."""
        with self._lock:
            channel, self._channel = self._channel, None
            self._refusal = "This writer was closed. Get another from `replay.writer`."
            if channel is None or channel.pipe.closed:
                return
            with channel.pipe, contextlib.suppress(BrokenPipeError):
                channel.send(0)
            reason = self._last_message()
            if lost := channel.sent - channel.taken:
                raise RuntimeError(f"The last {lost} rows were not added. {reason}")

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

    def _send_row(self, values: list[Any]) -> None:
        with self._lock:
            channel = self._with_room()
            row = channel.sent % channel.num_rows
            for array, value in zip(channel.arrays, values, strict=True):
                if value is not None:
                    array[row] = value
            self._send(channel, 1)

    def _send(self, channel: Channel, number: int) -> None:
        try:
            channel.send(number)
        except BrokenPipeError:
            self._give_up()
        if channel.is_closed:
            self._give_up()

    def _with_room(self) -> Channel:
        """Returns the channel, once it has room for a row."""
        channel = self._channel
        if channel is None or channel.pipe.closed:  # It is closed in a child of its process.
            channel = self._channel = self._connect()
        if channel.sent - channel.taken == channel.num_rows:
            self._send(channel, 0)  # In case a Ctrl-C came between counting rows and sending that.
        seconds = _FIRST_POLL_SECONDS
        while channel.sent - channel.taken == channel.num_rows:
            assert self._socket is not None
            if wait([self._socket], seconds):
                self._give_up()
            seconds = min(2 * seconds, _LONGEST_POLL_SECONDS)
        return channel

    def _connect(self) -> Channel:
        if self._refusal is not None:
            raise RuntimeError(self._refusal)
        invitation, self._socket = self._invitation, not_inherited(socket.socket(socket.AF_UNIX))
        self._socket.setblocking(True)  # Whatever default timeout the program has set.
        try:
            self._socket.connect(invitation.address)
            self._socket.sendall(invitation.number.to_bytes(NUMBER_BYTES))
            message, files, *_ = socket.recv_fds(self._socket, 1, 2)
        except (FileNotFoundError, ConnectionError):
            message, files = b"", []
        except BaseException:  # After a Ctrl-C, the learner must not keep the envs for this writer.
            self._socket.close()
            raise
        if not files:
            raise RuntimeError(self._last_message(message))
        pipe, memory = files
        try:
            return Channel(invitation, self._lead, pipe, "w", memory)
        finally:
            os.close(memory)

    def _last_message(self, start: bytes = b"") -> str:
        """Waits until the learner ends the connection, and returns its reason."""
        assert self._socket is not None
        with self._socket, contextlib.suppress(OSError):
            start += self._socket.recv(LONGEST_MESSAGE, socket.MSG_WAITALL)
        return start.decode(errors="replace") or _LEARNER_IS_GONE

    def _give_up(self) -> NoReturn:
        channel, self._channel = self._channel, None
        assert channel is not None
        channel.pipe.close()
        self._refusal = self._last_message()
        raise RuntimeError(self._refusal) from None
