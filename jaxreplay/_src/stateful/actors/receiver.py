"""The learner's side of `Stateful.writer`: a thread that lets actors in, and sees them end."""

import dataclasses
import math
import socket
import threading
import time
from multiprocessing.connection import wait

import numpy as np

from jaxreplay._src.base.arrays import is_key
from jaxreplay._src.base.jax_internals import with_current_x64
from jaxreplay._src.buffer import writing
from jaxreplay._src.host import interrupts
from jaxreplay._src.host.finalizers import BackgroundThread
from jaxreplay._src.stateful.actors.channel import (
    LEARNER_IS_GONE,
    LONGEST_PAUSE,
    ConnectionInfo,
    offer_channel,
)
from jaxreplay._src.stateful.actors.descriptors import close
from jaxreplay._src.stateful.actors.handle import WriterHandle
from jaxreplay._src.stateful.actors.intake import Feed, Intake
from jaxreplay._src.stateful.actors.listener import Listener, hang_up, refusal
from jaxreplay._src.stateful.continuity.check import StepCheck
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.stateful.pace import Pace
from jaxreplay._src.stateful.writer import Writer
from jaxreplay._src.steps import Schema, show

_STOP_SECONDS = 10
# Ray may run a task again before it has ended the last attempt's relay, which can take it 15 s.
_HANDOVER_SECONDS = 30
_CLOSED_WHEN_FULL = "The `Stateful` was closed while it was full. To keep every step, `pop` first."


@dataclasses.dataclass(eq=False)
class _Actor:
    connection: socket.socket
    info: ConnectionInfo
    arrival: float = dataclasses.field(default_factory=time.monotonic)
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


class Receiver:
    """Hold the owner's lock to call `new_handle`, `catch_up` or `close`."""

    def __init__(self, owner: Owner, pace: Pace, writers: dict[str, Writer]):
        self._owner, self._pace, self._writers = owner, pace, writers
        self._intakes: dict[str, Intake] = {}
        self._infos: list[ConnectionInfo] = []
        self._actors: list[_Actor] = []
        self._envs_used: set[tuple[str, int]] = set()  # Each is a source and an env.
        self._listener, self.is_stopped = Listener(), False
        run = with_current_x64(self._run)
        self._thread = BackgroundThread(target=run, name="jaxreplay-receiver", daemon=True)
        self._thread.start()

    def new_handle(self, source: str, envs: object) -> WriterHandle:
        writer = self._writers[source]
        schema, chosen = writer.schema, _checked_envs(envs, writer.engine.num_envs)
        _check_has_no_keys(schema)
        writer.before_adding(0)
        self.catch_up()
        if conflict := self._conflict(source, chosen, seconds_waited=0):
            raise ValueError(conflict)
        if source not in self._intakes:
            self._intakes[source] = Intake(self._owner, self._pace, writer)
        lead = (len(chosen),) if isinstance(envs, range) else ()
        rows, number = self._intakes[source].channel_rows(len(chosen)), len(self._infos)
        check = self._check_for(source, chosen, in_actor=True)
        self._infos.append(
            ConnectionInfo(
                self._listener.address, number, source, schema, chosen, lead, rows, check
            )
        )
        return WriterHandle(self._infos[-1])

    def catch_up(self, is_last_call: bool = False) -> None:
        """Adds what has been sent so far, unless `max_lag` or a full queue holds it back."""
        self._read_pipes()
        while self._add_rows(is_last_call):
            pass

    def close(self) -> None:
        """Adds the last steps, and makes every writer raise."""
        try:
            for feed in self._feeds():
                feed.channel.header.is_closed = True
            self.catch_up(is_last_call=True)
            for actor in [
                actor for actor in self._actors if actor.feed and actor.feed.channel.pending
            ]:
                self._drop(actor, _CLOSED_WHEN_FULL)
        finally:
            self._disconnect()

    def stop(self) -> None:
        """Ends the thread, which lets go of the shared memory. Don't hold the lock to call it."""
        self.is_stopped = True
        if self._thread is not threading.current_thread():
            self._thread.join(_STOP_SECONDS)

    def _check_for(self, source: str, envs: range, *, in_actor: bool) -> StepCheck | None:
        """An actor checks its own steps, unless a flag's function needs JAX for that."""
        guard = self._writers[source].guard
        return guard.check.of_envs(envs) if guard and guard.check.needs_jax != in_actor else None

    def _feeds(self, source: str | None = None) -> list[Feed]:
        return [a.feed for a in self._actors if a.feed and source in (None, a.info.source)]

    def _conflict(self, source: str, envs: range, seconds_waited: float) -> str | None:
        for feed in self._feeds(source):
            may_end_soon = feed.channel.header.is_relay and seconds_waited < _HANDOVER_SECONDS
            if not (feed.has_ended or may_end_soon) and (shared := set(envs) & set(feed.envs)):
                return (
                    f"Env {min(shared)} has a writer that is still open. Close that one, or give "
                    "each writer its own `envs`."
                )
        return None

    def _run(self) -> None:
        try:
            while not self.is_stopped:
                self._serve()
        except Exception as error:
            with self._owner.lock:
                if not self.is_stopped:  # Otherwise `close` has taken away what it was waiting on.
                    self._fail(self._actors, error)
                    self._disconnect()
        finally:
            with self._owner.lock:
                self._disconnect()

    def _serve(self) -> None:
        with self._owner:
            if self.is_stopped:
                return
            self._read_pipes()
            has_added = self._add_rows()
            self._greet_callers()
            feeds = self._feeds()
            if any(f.channel.pending for f in feeds) and not (
                has_added and self._pace.steps_allowed()
            ):
                self._wait_for_learner()
                return
            pauses = [0 if f.has_ended else f.channel.seconds_to_gather() for f in feeds]
            is_idle = not any(feed.channel.pending for feed in feeds)
            sources = [*self._listener.sockets, *(f.channel.pipe for f in feeds)]
        if is_idle:
            wait(sources, interrupts.LONGEST_WAIT)  # type: ignore[arg-type]
        time.sleep(min(pauses, default=LONGEST_PAUSE))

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
        num_envs = sum(len(feed.envs) for feed in self._feeds() if feed.channel.pending)
        # The same for every env, whichever buffer of a mixture it is in.
        rows = self._pace.steps_allowed() / num_envs if num_envs and not is_last_call else math.inf
        has_added = False
        for source, intake in self._intakes.items():
            try:
                has_added |= intake.take(self._feeds(source), rows)
            except Exception as error:  # Such as a full disk. The other buffers' writers go on.
                self._fail([a for a in self._actors if a.info.source == source], error)
        for actor in list(self._actors):
            if (feed := actor.feed) and (
                feed.error or (feed.has_ended and not feed.channel.pending)
            ):
                self._drop(actor, feed.error or "")
        return has_added

    def _end_episodes(self, actor: _Actor, dropped_steps: np.ndarray | int = 0) -> None:
        source, mask = actor.info.source, self._mask_of(actor)
        dropped = np.zeros(len(mask), np.int32)
        dropped[actor.info.envs] = dropped_steps
        mask = mask.reshape(self._writers[source].engine.env_shape)
        self._owner.edit(source, writing.truncate, mask, dropped)

    def _mask_of(self, actor: _Actor) -> np.ndarray:
        envs = np.arange(self._writers[actor.info.source].engine.num_envs)
        return np.isin(envs, actor.info.envs)

    def _greet_callers(self) -> None:
        for connection, number in self._listener.arrivals():
            self._actors.append(_Actor(connection, self._infos[number]))
        for actor in [actor for actor in self._actors if actor.feed is None]:
            source, envs = actor.info.source, actor.info.envs
            self._read_pipes()  # The writer before it may have ended just now.
            if conflict := self._conflict(source, envs, time.monotonic() - actor.arrival):
                self._drop(actor, conflict)
            elif self._writers[source].lend(actor, self._mask_of(actor)):
                self._let_in(actor)

    def _let_in(self, actor: _Actor) -> None:
        info = actor.info
        try:
            channel = offer_channel(actor.connection, info)
        except OSError as error:
            self._drop(actor, refusal(error))
            return
        envs = {(info.source, env) for env in info.envs}
        is_first = self._envs_used.isdisjoint(envs)
        self._envs_used |= envs
        actor.feed = Feed(channel, info.envs, self._pace.steps_allowed() > 0, is_first)
        actor.feed.check = self._check_for(info.source, info.envs, in_actor=False)
        self._end_episodes(actor)  # The actor's steps don't continue anyone else's episode.

    def _close_feed(self, actor: _Actor) -> int:
        """Ends the actor's episodes, and counts and returns the steps that it sent in vain."""
        self._actors.remove(actor)
        self._writers[actor.info.source].take_back(actor)
        if (feed := actor.feed) is None:
            return 0
        feed.channel.header.is_closed = True
        feed.channel.receive()
        close(feed.channel.pipe)
        dropped = feed.pending_steps()
        try:
            self._end_episodes(actor, dropped)
        except Exception as error:  # The actor must be told all the same.
            self._owner.report_later(f"Ending a writer's episodes failed: {error}", error)
        return int(dropped.sum())

    def _drop(self, actor: _Actor, reason: str) -> None:
        """A loss of steps is raised in their actor, or in the learner if the actor is gone."""
        lost = self._close_feed(actor)
        if not hang_up(actor.connection, reason) and lost:
            self._owner.report_later(
                f"The last {lost} steps of a writer that has ended were not added. {reason}"
            )

    def _fail(self, actors: list[_Actor], error: Exception) -> None:
        lost, cause = 0, f"{type(error).__name__}: {error}"
        for actor in list(actors):
            lost += self._close_feed(actor)
            hang_up(actor.connection, f"The learner could not add the steps. {cause}")
        self._owner.report_later(
            f"Adding the writers' steps failed, so they were closed, and their last {lost} steps "
            f"were not added. {cause}. Once that is fixed, get new ones from `replay.writer`.",
            error,
        )

    def _disconnect(self) -> None:
        self.is_stopped = True
        self._listener.close(LEARNER_IS_GONE)
        for actor in list(self._actors):
            self._drop(actor, LEARNER_IS_GONE)
        self._intakes.clear()
