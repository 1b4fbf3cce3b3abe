"""Holds the states between calls, with their lock and their pending writes."""

import contextlib
import os
from collections.abc import Callable
from typing import Any

import jax

from jaxreplay._src.base import Array, PyTree, jax_internals
from jaxreplay._src.buffer import Request, State
from jaxreplay._src.host import interrupts
from jaxreplay._src.host.finalizers import in_background
from jaxreplay._src.mixture.mixing import Member
from jaxreplay._src.mixture.mixture import placed_together
from jaxreplay._src.stateful.programs import Leaves, Program, Programs, SamplePlan
from jaxreplay._src.stateful.sources import Sources
from jaxreplay._src.stateful.staging import Pending, Writes
from jaxreplay._src.stateful.transfers import Transfers


def _wait_for(array: Array) -> None:
    """Ctrl-C may interrupt it, so call it only where no change is half made."""
    with contextlib.suppress(RuntimeError, ValueError):  # `check_whole` reports these.
        interrupts.allowing_ctrl_c(array.block_until_ready)


class Owner:
    """Use its methods inside `with owner:`, in a call that holds back interrupts.

    Starting a program costs more than a small write does. So one priority update and one add
    after it stay pending. They run in one program with the next `sample`, or before any other use.
    """

    def __init__(self, sources: Sources, members: list[Member], batch_device: Any):
        states = placed_together(members)
        if batch_device is not None:  # JAX would move a state made under `jax.default_device`.
            states = jax.tree.map(lambda leaf: jax.device_put(leaf, leaf.sharding), states)
        self.sources, self.transfers = sources, Transfers(states, batch_device)
        self.programs = Programs(sources, states, self.transfers.packs_batches)
        self.lock = interrupts.Lock()
        self.times_closed, self.is_closed = 0, False
        self.num_changes, self.times_replaced, self._pid = 0, 0, os.getpid()
        self._leaves: Leaves = jax.tree.leaves(self.programs.as_held(states))
        self._pending, self._is_known_whole = Pending(), False
        self._unreported: list[tuple[str, Exception | None]] = []

    def __enter__(self) -> None:
        if not self._is_known_whole:
            # Before the lock, and nothing has begun, so a long program can be waited out or not.
            _wait_for(self._leaves[0])
        self.lock.__enter__()
        try:
            if not self._is_known_whole:
                self.check_whole()
            if self._unreported:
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
        self._pending.clear()
        return structure.treedef.unflatten(out)

    def _flush(self) -> None:
        if self._pending.writes:
            self._run(self.programs.write, self._pending.argument)

    @property
    def states(self) -> dict[str, State]:
        self._flush()
        self.check_whole()
        return self.programs.treedef.unflatten(self._leaves)

    def replace(self, states: dict[str, State]) -> None:
        """Takes other states of the same buffers. No write may be pending."""
        self._leaves = jax.tree.leaves(self.programs.as_held(states))
        self._is_known_whole, self.num_changes = False, self.num_changes + 1
        self.times_replaced += 1
        self.lock.notify_all()

    def change(self, program: Program, *args: PyTree, notify: bool = True) -> PyTree:
        """Runs one of `programs`, and returns its output."""
        if notify:
            self.lock.notify_all()
        self._flush()
        return self._run(program, *args)

    def edit(self, source: str, write: Callable, *args: PyTree, notify: bool = True) -> PyTree:
        """Runs an operation that writes to one buffer, and returns any batch that it reads."""
        return self.change(self.programs.edit, source, write, *args, notify=notify)

    def sample(self, plan: SamplePlan, request: Request, key_data: Array) -> PyTree:
        """Returns the output of `programs.sample`, once that has finished.

        A program that fails while it runs loses a donated state. So writes join only a kind of
        draw that has fitted in memory before, and that has no host callback, which could raise.
        """
        args, follows_learner = (plan, request, key_data), self._pending.has_copies
        if is_joined := bool(self._pending.writes and plan.can_follow_writes):
            out = self._run(self.programs.write_and_sample, self._pending.argument, *args)
        else:
            self._flush()
            out = self.programs.sample(self._leaves, *args)
        if follows_learner:
            _wait_for(out[-1])  # The writes are stored, and the draw doesn't count yet.
        # If a program has failed, converting its output to NumPy can hang, but this raises.
        out[-1].block_until_ready()
        self._is_known_whole |= is_joined  # One program has succeeded or failed as a whole.
        if plan.can_follow_writes is None:
            lowered = self.programs.sample.lower(self._leaves, *args)
            plan.can_follow_writes = not jax_internals.has_host_callback(lowered)
        return out

    def write(self, writes: Writes, *, may_defer: bool = True) -> None:
        """Updates or adds. It doesn't defer a user's JAX arrays, which could be donated."""
        if self._pending.writes and not self._pending.can_precede(writes):
            self._flush()
        if may_defer and self._pending.append(writes):
            self.num_changes += 1
            self.lock.notify_all()
        else:
            self.change(self.programs.write, writes)
