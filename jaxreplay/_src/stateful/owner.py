"""Holds the states between calls, with their lock, their postponed writes and their archives."""

import contextlib
import os
from collections.abc import Callable

import jax
import numpy as np

from jaxreplay._src.archive.archive import Archive, attach
from jaxreplay._src.base import Array, PyTree, jax_internals
from jaxreplay._src.buffer import Request
from jaxreplay._src.host import interrupts
from jaxreplay._src.mixture.mixing import Member
from jaxreplay._src.mixture.mixture import placed_together
from jaxreplay._src.stateful.lifetime import in_background
from jaxreplay._src.stateful.programs import Leaves, Program, Programs, States, Writes
from jaxreplay._src.stateful.sources import Sources
from jaxreplay._src.stateful.transfers import Transfers, pinned

_NO_WRITES = Writes({}, {})


def refuse_transforms() -> None:
    """A call made while tracing would run once, and not each time that the compiled code does."""
    if jax_internals.is_inside_transform():
        raise ValueError(
            "A `Stateful` can't be called inside `jit`, `scan` or another transform. Call the "
            "buffer's own methods there, in a function that you pass to `Stateful.apply`."
        )


class Owner:
    """Use its methods inside `with owner:`, in a call that holds back interrupts.

    Starting a program costs more than a small write does. So one priority update and one add
    after it are postponed. They run in one program with the next `sample`, or before any other use.
    """

    def __init__(
        self,
        sources: Sources,
        members: list[Member],
        archives: dict[str, Archive],
        batch_device: jax.Device | jax.sharding.Sharding | None,
    ):
        refuse_transforms()
        if len({id(member.state.small_array) for member in members}) < len(members):
            raise ValueError("Two buffers were given the same state. Call `init` once for each.")
        self.sources, self.archives, states = sources, archives, placed_together(members)
        states = states if batch_device is None else pinned(states)
        self.transfers = Transfers(states, batch_device)
        self.programs = Programs(sources, states, self.transfers.wants_parcels)
        self.lock = interrupts.Lock()
        self.engines = self.programs.engines
        # How many new steps an env is sure to keep, and a bound on how many aren't archived yet.
        self.room = {m.name: m.engine.config.storage(m.state).always_held for m in members}
        self._unarchived = {name: self.room[name] for name in archives}
        self.times_closed, self.is_closed, self.refuses_steps = 0, False, False
        self.num_changes, self._pid = 0, os.getpid()
        self.close_writers: Callable[[], None] = lambda: None  # Those in other processes.
        self._leaves: Leaves = jax.tree.leaves(self.programs.as_held(states))
        self._pending, self._is_known_whole = _NO_WRITES, False
        self._unreported: list[tuple[str, Exception | None]] = []
        # For each kind of draw that has succeeded, whether it may run with the donated state.
        self._can_follow_writes: dict[object, bool] = {}
        for archive in archives.values():
            attach(archive, self._hand_over)
        self.catch_up_archives()

    def __enter__(self) -> None:
        refuse_transforms()
        if not self._is_known_whole:
            # Before the lock, and nothing has begun, so a long program can be waited out or not.
            with contextlib.suppress(RuntimeError, ValueError):  # `check_whole` reports these.
                interrupts.allowing_ctrl_c(self._leaves[0].block_until_ready)
        self.lock.__enter__()
        try:
            self.check_whole()
            self.raise_reported()
        except BaseException:
            self.lock.__exit__()
            raise

    def __exit__(self, *_: object) -> None:
        self.lock.__exit__()

    def check_whole(self) -> None:
        """Waits for the last write, which may still fail after its call has returned."""
        try:
            for leaf in () if self._is_known_whole else self._leaves:
                leaf.block_until_ready()
        except (RuntimeError, ValueError) as error:
            raise RuntimeError(
                "This `Stateful` has lost its state: a program failed on the device while it was "
                "writing, as when a host callback raises or memory runs out. Go on from your last "
                "checkpoint, with `Stateful.restore`."
            ) from error
        self._is_known_whole = True

    def report_later(self, message: str, cause: Exception | None = None) -> None:
        """Makes the user's next call raise, or one that is waiting, for a writer's trouble."""
        self._unreported.append((message, cause))
        self.lock.notify_all()

    def raise_reported(self) -> None:
        """It may be called without the lock."""
        if self._unreported and not in_background():
            with self.lock:
                reports, self._unreported = self._unreported, []
            if reports:
                raise RuntimeError(" ".join(message for message, _ in reports)) from reports[0][1]

    @property
    def is_forked_copy(self) -> bool:
        return os.getpid() != self._pid

    def _run(self, program: Program, *args: PyTree) -> PyTree:
        self._is_known_whole, self.num_changes = False, self.num_changes + 1
        self._leaves, out, structure = program(self._leaves, *args)
        self._pending = _NO_WRITES
        return structure.treedef.unflatten(out)

    def _flush(self) -> None:
        if self._pending is not _NO_WRITES:
            self._run(self.programs.write, self._pending)

    @property
    def states(self) -> States:
        self._flush()
        self.check_whole()
        return self.programs.treedef.unflatten(self._leaves)

    def change(self, program: Program, *args: PyTree, notify: bool = True) -> PyTree:
        """Runs one of `programs`, and returns its output."""
        if notify:
            self.lock.notify_all()
        self._flush()
        return self._run(program, *args)

    def sample(self, source: str | None, request: Request, key_data: Array) -> PyTree:
        """Returns the output of `programs.sample`, once that has finished.

        A program that fails while it runs loses a donated state. So writes join only a kind of
        draw that has fitted in memory before, and that has no host callback, which could raise.
        """
        args, kind = (source, request, key_data), (source, jax.tree.structure(request))
        if self._pending is not _NO_WRITES and self._can_follow_writes.get(kind):
            out = self._run(self.programs.write_and_sample, self._pending, *args)
        else:
            self._flush()
            out = self.programs.sample(self._leaves, *args)
        # If a program has failed, converting its output to NumPy can hang, but this raises.
        out[-1].block_until_ready()
        if kind not in self._can_follow_writes:
            lowered = self.programs.sample.lower(self._leaves, *args)
            self._can_follow_writes[kind] = not jax_internals.has_host_callback(lowered)
        return out

    def write(self, writes: Writes, *, can_postpone: bool = True) -> None:
        """Updates or adds. It doesn't postpone device arrays, which their owner could donate."""
        if not (can_postpone and all(isinstance(x, np.ndarray) for x in jax.tree.leaves(writes))):
            self.change(self.programs.write, writes)
            return
        if writes.updates or self._pending.rows:
            self._flush()
        self.num_changes += 1
        self._pending = Writes(writes.updates or self._pending.updates, writes.rows)
        self.lock.notify_all()

    def before_adding(self, source: str, most_steps: int) -> None:
        """Archives the steps that could be evicted if one env of this buffer adds so many more."""
        if self.refuses_steps:
            raise ValueError(
                "This `Stateful` has closed its archive, or another has taken that over, so new "
                "steps would be missed. Go on with "
                "`Stateful(buffer, replay.state, archive=Archive(directory))`, or a dict of them."
            )
        if source not in self.archives:
            return
        if self.is_forked_copy:
            raise RuntimeError(
                "This is a forked copy of a `Stateful`, whose archive belongs to the parent "
                "process. To add steps from here, get a `replay.writer` in the parent."
            )
        if self._unarchived[source] + most_steps > self.room[source]:
            self.catch_up_archive(source)
        self._unarchived[source] += most_steps

    def catch_up_archive(self, source: str) -> None:
        """If it raises, the steps still count as unarchived, so nothing can overwrite them."""
        if self._unarchived.get(source):
            self.archives[source].write(self.sources.buffers[source], self.states[source])
            self._unarchived[source] = 0

    def _for_each_archive(self, action: Callable[[str], None]) -> None:
        """One archive's error doesn't keep steps from the others."""
        with contextlib.ExitStack() as stack:
            for source in self.archives:
                stack.callback(action, source)

    def catch_up_archives(self) -> None:
        self._for_each_archive(self.catch_up_archive)

    def flush_archives(self) -> None:
        self._for_each_archive(self._flush_archive)

    def _flush_archive(self, source: str) -> None:
        try:
            self.catch_up_archive(source)
        finally:  # The steps that it has are good even if the state is lost.
            self.archives[source].flush()

    def _close_archive(self, source: str) -> None:
        try:
            self._flush_archive(source)
        except OSError as error:
            error.add_note("The last steps are still in memory. Fix this, and call `close` again.")
            raise
        except RuntimeError:  # Steps or the state are gone, and no retry would bring them back.
            self._unarchived[source] = 0
            self.archives[source].close()
            raise
        self.archives[source].close()

    def _take_last_steps(self, then: Callable[[str], None]) -> None:
        try:
            self.close_writers()
        finally:
            self.refuses_steps = bool(self.archives)
            try:
                self._for_each_archive(then)
            finally:
                self.raise_reported()

    def close(self) -> None:
        """It takes the lock itself, since it must work even if the state is lost."""
        with self.lock:
            self.times_closed, self.is_closed = self.times_closed + 1, True
            self.lock.notify_all()
            self._take_last_steps(self._close_archive)

    def _hand_over(self) -> None:
        if not (self.is_closed or self.is_forked_copy):
            self.finish()

    @interrupts.held
    def finish(self) -> None:
        """For a `Stateful` that is gone. Its archives stay open, since another may have them."""
        if self.archives:
            with jax_internals.without_mesh(), self.lock:  # The learner may have set one.
                self._take_last_steps(self._flush_archive)
        self.raise_reported()
