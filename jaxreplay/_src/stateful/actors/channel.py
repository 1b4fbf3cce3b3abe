"""The connection between one actor and the learner. Nothing here starts a JAX backend.

Steps travel through a ring of rows in shared memory. The actor fills a row, and only then writes
the total number of rows sent to a pipe, so the learner never sees a part of one. There is no lock
for a killed process to keep. The memory has no name, so the system frees it when both sides are
gone, however they end. Either side sees the other's end as the end of the pipe.

A Unix socket hands over the memory and the pipe. After that it carries only the learner's reason
for closing.
"""

import contextlib
import ctypes
import io
import math
import os
import socket
from collections.abc import Callable, Sequence
from multiprocessing.heap import Arena
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxreplay._src.base import Shape
from jaxreplay._src.base.arrays import nbytes
from jaxreplay._src.stateful.actors.descriptors import close, no_fork, not_inherited
from jaxreplay._src.stateful.continuity.check import StepCheck
from jaxreplay._src.steps import Schema

# Each row of each env has one byte of these options.
KEEP, TRUNCATE, HAS_PRIORITY, IS_STEP = 1, 2, 4, 8
NUMBER_BYTES, LONGEST_MESSAGE = 8, 4096

_ALIGNMENT = 64  # XLA reads an array that is aligned like this where it is.
_SHORTEST_PAUSE, LONGEST_PAUSE, _SHARE_TO_GATHER = 0.00005, 0.005, 1 / 3
ACCEPTED = b"."  # The message that comes with the pipe and the memory.
LEARNER_IS_GONE = "The `Stateful` was closed, or its process has ended."


def row_specs(schema: Schema) -> list[jax.ShapeDtypeStruct]:
    """What travels for one step: its leaves, its priority and its options."""
    return [*schema.leaves, *(jax.ShapeDtypeStruct((), x) for x in (np.float32, np.uint8))]


def aligned_arrays(
    specs: Sequence[jax.ShapeDtypeStruct], lead: Shape, allocate: Callable[[int], Any]
) -> list[np.ndarray]:
    """Lays out one array for each spec in the memory that `allocate(nbytes)` returns."""
    sizes = [-(-math.prod(lead) * nbytes(x) // _ALIGNMENT) * _ALIGNMENT for x in specs]
    memory, starts = allocate(sum(sizes)), np.cumsum([0, *sizes[:-1]]).tolist()
    places = zip(specs, starts, strict=True)
    return [np.ndarray(lead + spec.shape, spec.dtype, memory, start) for spec, start in places]


class ConnectionInfo(NamedTuple):
    """What an actor needs in order to connect."""

    address: str
    number: int  # By this, the learner finds its own copy.
    source: str
    schema: Schema
    envs: range
    lead: Shape  # Of the steps that the actor adds: `(len(envs),)`, or `()`.
    num_rows: int
    check: StepCheck | None  # None unless the actor checks its own steps.


class _Header(ctypes.Structure):
    """The start of the shared memory."""

    _fields_ = (
        # The learner's side sets these.
        ("taken", ctypes.c_int64),  # The rows that are in the buffer, whose places are free again.
        # Set before the learner last reads the pipe, so an actor knows if it may be too late.
        ("is_closed", ctypes.c_bool),
        ("may_have_more", ctypes.c_bool),  # The network failed, so `taken` may be too low.
        # The actor's side sets these.
        ("is_interrupted", ctypes.c_bool),  # The actor closed in mid-write, or on an exception.
        ("awaits_answer", ctypes.c_bool),  # It has hung up, and will raise any loss itself.
        ("is_relay", ctypes.c_bool),  # It stands for a remote actor, and may briefly outlive that.
    )


class Channel:
    """One side's view. Row `i` of the actor's stream is at `i % num_rows` in each of `arrays`."""

    def __init__(
        self, info: ConnectionInfo, lead: Shape, pipe: io.FileIO, memory: Callable[[int], Arena]
    ):
        self.pipe, self.num_rows, self.sent = pipe, info.num_rows, 0
        self._pause, self._taken_before = LONGEST_PAUSE, 0

        def allocate(size: int) -> memoryview:
            whole = memoryview(memory(_ALIGNMENT + size).buffer)
            self.header = _Header.from_buffer(whole)
            return whole[_ALIGNMENT:]

        specs = row_specs(info.schema)
        self.arrays = aligned_arrays(specs, (self.num_rows, *lead), allocate)

    @property
    def pending(self) -> int:
        """How many rows have been sent, and are not yet in the buffer."""
        return self.sent - self.header.taken

    def send(self, number: int) -> None:
        """The actor's side. A system call also makes the rows visible first, on any processor."""
        self.sent += number
        self.pipe.write(self.sent.to_bytes(NUMBER_BYTES))

    def receive(self) -> bool:
        """The learner's side. Updates `sent`, and returns whether the actor may send more."""
        while numbers := self.pipe.read(NUMBER_BYTES * self.num_rows):
            self.sent = int.from_bytes(numbers[-NUMBER_BYTES:])
        return numbers is None  # The pipe is empty, but not at its end.

    def seconds_to_gather(self) -> float:
        """How long to leave rows to gather, since taking them has a fixed cost. Ask once a round.

        It shrinks as the channel gets fuller, so that a fast actor doesn't run out of room.
        """
        share = max(self.sent - self._taken_before, 0.1) / self.num_rows
        self._taken_before = self.header.taken
        pause = self._pause * _SHARE_TO_GATHER / share
        self._pause = min(max(pause, _SHORTEST_PAUSE), LONGEST_PAUSE)
        return self._pause


def offer_channel(connection: socket.socket, info: ConnectionInfo) -> Channel:
    """Makes the learner's side, and hands the other to the actor.

    Raises:
      OSError: if there are too few file descriptors, or too little shared memory.
    """
    arenas = []

    def reserved(size: int) -> Arena:
        arenas.append(arena := Arena(size))
        # Where there is no room, this raises. A write to the mapping would kill the process.
        with open(arena.fd, "wb", closefd=False) as file:
            file.write(bytes(size))
        return arena

    with no_fork:
        reading, writing = map(not_inherited, map(io.FileIO, os.pipe(), "rw"))
    try:
        os.set_blocking(reading.fileno(), False)
        channel = Channel(info, (len(info.envs),), reading, reserved)
        with contextlib.suppress(ConnectionError):  # Then the pipe ends at once.
            socket.send_fds(connection, [ACCEPTED], [writing.fileno(), arenas[0].fd])
    except BaseException:
        close(reading)
        raise
    finally:
        close(writing)
    return channel
