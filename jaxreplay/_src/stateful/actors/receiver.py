"""The learner's side of `Stateful.writer`: a thread that lets actors in, and sees them end."""

import contextlib
import dataclasses
import math
import os
import secrets
import socket
import threading
import time
from multiprocessing.connection import wait
from multiprocessing.util import get_temp_dir
from pathlib import Path

import numpy as np

from jaxreplay._src.base import Schema
from jaxreplay._src.base.arrays import is_key
from jaxreplay._src.base.jax_internals import with_current_x64
from jaxreplay._src.base.schema import show
from jaxreplay._src.host import interrupts
from jaxreplay._src.stateful.actors.channel import (
    LONGEST_MESSAGE,
    NUMBER_BYTES,
    Channel,
    Invitation,
    not_inherited,
)
from jaxreplay._src.stateful.actors.handle import WriterHandle
from jaxreplay._src.stateful.actors.intake import Feed, Intake
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.stateful.pace import Pace
from jaxreplay._src.stateful.writer import Writer

# A write has a fixed cost, and keeps the learner out. So rows are left to gather for this long.
_GATHER_SECONDS = 0.005
_STOP_SECONDS = 10


@dataclasses.dataclass(eq=False)
class _Actor:
    connection: socket.socket
    invitation: Invitation
    feed: Feed | None = None  # None until its envs are free.


def _checked_envs(envs: object, num_envs: int) -> range:
    is_int = isinstance(envs, int | np.integer) and not isinstance(envs, bool)
    found = range(envs, envs + 1) if is_int else envs  # type: ignore[call-overload, operator]
    if not (isinstance(found, range) and found and {found[0], found[-1]} <= set(range(num_envs))):
        raise ValueError(
            f"`envs` must be one of the buffer's envs, from 0 to {num_envs - 1}, or a `range` of "
            f"them, got {envs!r:.80}. Give each writer its own, as in `replay.writer(0)`."
        )
    return found


def _check_has_no_keys(schema: Schema) -> None:
    for path, leaf in zip(schema.paths, schema.leaves, strict=True):
        if is_key(leaf):
            raise ValueError(
                f"`{show(path)}` holds random keys, which a writer can't send without starting "
                "JAX. Store `jax.random.key_data(key)` instead."
            )


def _failure(error: Exception) -> str:
    return f"The learner could not add the steps. {type(error).__name__}: {error}"


def _hang_up(connection: socket.socket, reason: str = "") -> None:
    with connection, contextlib.suppress(OSError):
        connection.sendall(reason.encode()[:LONGEST_MESSAGE])


class Receiver:
    """Hold the owner's lock to call `invite`, `catch_up` or `close`."""

    def __init__(self, owner: Owner, pace: Pace, writers: dict[str, Writer]):
        self._owner, self._pace, self._writers = owner, pace, writers
        self._intakes: dict[str, Intake] = {}
        self._invitations: list[Invitation] = []
        self._callers: list[socket.socket] = []  # Those that have yet to name their invitation.
        self._actors: list[_Actor] = []
        self.is_stopped = False
        # In a folder that only this user can open.
        self._address = f"{get_temp_dir()}/replay-{secrets.token_hex(4)}"
        self._listener = not_inherited(socket.socket(socket.AF_UNIX))
        try:
            self._listener.bind(self._address)
        except OSError as error:
            self._listener.close()
            raise OSError(
                f"Writers need a socket file, which can't be made at {self._address}: {error}. Set "
                "the variable TMPDIR to a local folder with a short path."
            ) from error
        self._listener.listen(socket.SOMAXCONN)
        self._listener.setblocking(False)
        for writer in writers.values():
            writer.catch_up = self.catch_up
        run = with_current_x64(self._run)
        self._thread = threading.Thread(target=run, name="jaxreplay-receiver", daemon=True)
        self._thread.start()

    def invite(self, source: str, envs: object) -> WriterHandle:
        schema, num_envs = self._writers[source].schema, self._owner.engines[source].num_envs
        chosen = _checked_envs(envs, num_envs)
        _check_has_no_keys(schema)
        self._owner.before_adding(source, 0)
        self.catch_up()
        if conflict := self._conflict(source, chosen):
            raise ValueError(conflict)
        if source not in self._intakes:
            self._intakes[source] = Intake(self._owner, self._pace, source, schema)
        lead = (len(chosen),) if isinstance(envs, range) else ()
        rows, number = self._intakes[source].channel_rows(len(chosen)), len(self._invitations)
        self._invitations.append(
            Invitation(self._address, number, source, schema, chosen, lead, rows)
        )
        return WriterHandle(self._invitations[-1])

    def catch_up(self, is_last_call: bool = False) -> None:
        """Adds what has been sent so far, unless `max_lag` or a full queue holds it back."""
        self._read_pipes()
        while self._add_rows(is_last_call):
            pass

    def close(self) -> None:
        """Adds the last steps, and makes every writer raise."""
        reason = ""
        try:
            for feed in self._feeds():
                feed.channel.refuse_more()
            self.catch_up(is_last_call=True)
            for actor in self._actors:
                if actor.feed is not None:
                    self._truncate(actor)
        except Exception as error:
            reason = _failure(error)
            raise
        finally:
            self._disconnect(reason)

    def stop(self) -> None:
        """Ends the thread, which lets go of the shared memory. Don't hold the lock to call it."""
        self.is_stopped = True
        if self._thread is not threading.current_thread():
            self._thread.join(_STOP_SECONDS)

    def _feeds(self, source: str | None = None) -> list[Feed]:
        return [a.feed for a in self._actors if a.feed and source in (None, a.invitation.source)]

    def _conflict(self, source: str, envs: range) -> str | None:
        for feed in self._feeds(source):
            if not feed.has_ended and (shared := set(envs) & set(feed.envs)):
                return (
                    f"Env {min(shared)} has a writer that is still open. Close that one, or give "
                    "each writer its own `envs`."
                )
        return None

    def _run(self) -> None:
        reason = ""
        try:
            while not self.is_stopped:
                self._serve()
        except Exception as error:
            if not self.is_stopped:  # Otherwise `close` has taken away what it was waiting on.
                reason = _failure(error)
                with self._owner.lock:
                    self._owner.report_later(error)
        finally:
            with self._owner.lock:
                self._disconnect(reason)

    def _serve(self) -> None:
        with self._owner:
            if self.is_stopped:
                return
            self._read_pipes()
            is_behind = any(f.waiting > f.channel.num_rows // 2 for f in self._feeds())
            has_added = self._add_rows()
            self._greet_callers()
            feeds = self._feeds()
            if any(f.waiting for f in feeds) and not (has_added and self._pace.steps_allowed()):
                self._wait_for_learner()
                return
            is_behind |= any(f.waiting > f.channel.num_rows // 8 or f.has_ended for f in feeds)
            is_idle = not any(feed.waiting for feed in feeds)
            sources = [self._listener, *self._callers, *(f.channel.pipe for f in feeds)]
        if is_idle:
            wait(sources, interrupts.LONGEST_WAIT)  # type: ignore[arg-type]
        if not is_behind:
            time.sleep(_GATHER_SECONDS)

    def _wait_for_learner(self) -> None:
        """Only the learner can make room. Under `max_lag`, this waits for a good deal of it."""
        pace, end = self._pace, time.monotonic() + interrupts.LONGEST_WAIT
        self._owner.lock.wait(end)
        while time.monotonic() < end and pace.steps_allowed() < pace.lag_in_steps / 2 < math.inf:
            self._owner.lock.wait(end)

    def _read_pipes(self) -> None:
        for feed in self._feeds():
            feed.has_ended = not feed.channel.receive()

    def _add_rows(self, is_last_call: bool = False) -> bool:
        """Makes one write to each buffer, and lets go of the actors that are done."""
        num_envs = sum(len(feed.envs) for feed in self._feeds() if feed.waiting)
        # The same for every env, whichever buffer of a mixture it is in.
        rows = self._pace.steps_allowed() / num_envs if num_envs and not is_last_call else math.inf
        taken = [x.take(self._feeds(name), rows, is_last_call) for name, x in self._intakes.items()]
        for actor in list(self._actors):
            if (feed := actor.feed) and (feed.error or (feed.has_ended and not feed.waiting)):
                self._truncate(actor)
                self._drop(actor, feed.error or "")
        return any(taken)

    def _truncate(self, actor: _Actor) -> None:
        source, owner = actor.invitation.source, self._owner
        mask = self._mask_of(actor).reshape(owner.engines[source].env_shape)
        owner.change(owner.programs.edit, source, "truncate", mask)

    def _mask_of(self, actor: _Actor) -> np.ndarray:
        envs = np.arange(self._owner.engines[actor.invitation.source].num_envs)
        return np.isin(envs, actor.invitation.envs)

    def _greet_callers(self) -> None:
        for end in wait([self._listener, *self._callers], 0):
            if end is self._listener:
                with contextlib.suppress(ConnectionError, BlockingIOError):
                    while True:
                        self._callers.append(not_inherited(self._listener.accept()[0]))
                continue
            assert isinstance(end, socket.socket)
            self._callers.remove(end)
            number = b""
            end.setblocking(True)
            with contextlib.suppress(ConnectionError):
                number = end.recv(NUMBER_BYTES)
            if len(number) == NUMBER_BYTES:
                self._actors.append(_Actor(end, self._invitations[int.from_bytes(number)]))
            else:
                end.close()
        for actor in [actor for actor in self._actors if actor.feed is None]:
            source, envs = actor.invitation.source, actor.invitation.envs
            self._read_pipes()  # The writer before it may have ended just now.
            if conflict := self._conflict(source, envs):
                self._drop(actor, conflict)
            elif self._writers[source].lend(actor, self._mask_of(actor)):
                self._let_in(actor)

    def _let_in(self, actor: _Actor) -> None:
        envs, (reading, writing) = actor.invitation.envs, os.pipe()
        os.set_blocking(reading, False)
        with not_inherited(open(writing, "wb", buffering=0)):
            channel = Channel(actor.invitation, (len(envs),), reading, "r")
            actor.feed = Feed(channel, envs, began_within_lag=self._pace.steps_allowed() > 0)
            channel.touch()
            self._truncate(actor)  # The actor's steps don't continue anyone else's episode.
            with contextlib.suppress(ConnectionError):  # Then the pipe ends at once.
                socket.send_fds(actor.connection, [b"."], [writing, channel.arena.fd])

    def _drop(self, actor: _Actor, reason: str) -> None:
        self._actors.remove(actor)
        self._writers[actor.invitation.source].take_back(actor)
        if actor.feed is not None:
            actor.feed.channel.pipe.close()
        _hang_up(actor.connection, reason)

    def _disconnect(self, reason: str) -> None:
        self.is_stopped = True
        self._listener.close()
        Path(self._address).unlink(missing_ok=True)
        for actor in list(self._actors):
            self._drop(actor, reason)
        while self._callers:
            _hang_up(self._callers.pop(), reason)
        self._intakes.clear()
