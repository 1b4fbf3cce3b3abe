"""Holds a state between calls: its lock, the writes that it still lacks, and its archive."""

import contextlib
from typing import Any

import jax
import jax.extend
import numpy as np

from jaxreplay._src.archive.archive import Archive
from jaxreplay._src.base.arrays import structure
from jaxreplay._src.buffer.buffer import Buffer
from jaxreplay._src.buffer.state import State
from jaxreplay._src.host import interrupts
from jaxreplay._src.sharded.sharded import Sharded, whole
from jaxreplay._src.stateful.compiled import Leaves, Program, Programs, Writes, as_held

_NO_WRITES = Writes()

with jax.core.eval_context():
    _NO_TRANSFORM = jax.extend.core.find_top_trace(())


def refuse_transforms() -> None:
    """While tracing, a call would run once, and not with the compiled code."""
    if jax.extend.core.find_top_trace(()) is not _NO_TRANSFORM:
        raise ValueError(
            "A `Stateful` can't be called inside `jit`, `scan` or another transform. Call the "
            "buffer's own methods there, in a function that you pass to `Stateful.apply`."
        )


class Owner:
    """Its methods are for use inside `with owner:`, in a call that holds back interrupts.

    Starting a program costs more than a small write does. So one priority update and one add
    after it are put off, and run in one program with the next `sample`, or before any other use.
    """

    def __init__(self, buffer: Buffer | Sharded, state: State, archive: Archive | None):
        refuse_transforms()
        state = as_held(buffer, state)
        self.buffer, self.archive, self._treedef = buffer, archive, structure(state)
        self.programs = Programs(buffer, self._treedef)
        self.lock = interrupts.Lock()
        # The newest steps that an env is sure to hold, and a bound on those that are unarchived.
        self.room, self._unarchived = whole(buffer)._parts.storage(state).always_held, 0
        self.times_closed, self.refuses_steps = 0, False
        self._leaves: Leaves = jax.tree.leaves(state)
        self._pending, self._is_known_whole = _NO_WRITES, False
        # For each kind of draw that has succeeded, whether it may run with the donated state.
        self._can_follow_writes: dict[Any, bool] = {}
        self.catch_up_archive()

    def __enter__(self) -> None:
        refuse_transforms()
        if not self._is_known_whole:
            # Before the lock, and nothing has begun, so a long program can be waited out or not.
            with contextlib.suppress(RuntimeError, ValueError):  # `check_whole` reports these.
                interrupts.allowing_ctrl_c(self._leaves[0].block_until_ready)
        self.lock.__enter__()
        try:
            self.check_whole()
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

    def _run(self, program: Program, *args: Any) -> Any:
        self._is_known_whole = False
        self._leaves, out, structure = program(self._leaves, *args)
        self._pending = _NO_WRITES
        return structure.treedef.unflatten(out)

    def _flush(self) -> None:
        if self._pending is not _NO_WRITES:
            self._run(self.programs.write, self._pending)

    @property
    def state(self) -> State:
        self._flush()
        self.check_whole()
        return self._treedef.unflatten(self._leaves)

    def change(self, program: Program, *args: Any, notify: bool = True) -> Any:
        """Runs one of `programs`, and gives its output."""
        if notify:
            self.lock.notify_all()
        self._flush()
        return self._run(program, *args)

    def sample(self, how: tuple[int, bool], key_data: jax.Array, beta: Any, view: Any) -> Any:
        """Gives the finished output of `programs.sample`.

        A program that fails while it runs loses a donated state. So writes join only a kind of
        draw that has fitted in memory before, and that has no host callback, which could raise.
        """
        args, kind = (how, key_data, beta, view), (how, jax.tree.structure(view))
        if self._pending is not _NO_WRITES and self._can_follow_writes.get(kind):
            out = self._run(self.programs.write_and_sample, self._pending, *args)
        else:
            self._flush()
            out = self.programs.sample(self._leaves, *args)
        # Converting a failed output to NumPy can hang, where this raises.
        out[-1].block_until_ready()
        if kind not in self._can_follow_writes:
            program = self.programs.sample.lower(self._leaves, *args).as_text()
            self._can_follow_writes[kind] = "callback" not in program
        return out

    def write(self, writes: Writes, *, can_put_off: bool = True) -> None:
        """Makes an update or an add. It is not put off if its caller could donate its arrays."""
        if not (can_put_off and all(isinstance(x, np.ndarray) for x in jax.tree.leaves(writes))):
            self.change(self.programs.write, writes)
            return
        if writes.update is not None or self._pending.rows is not None:
            self._flush()
        self._pending = Writes(writes.update or self._pending.update, writes.rows)
        self.lock.notify_all()

    def before_adding(self, most_steps: int) -> None:
        """Archives the steps that so many more in one env could push out."""
        if self.refuses_steps:
            raise ValueError(
                "This `Stateful` has closed its archive, which would miss new steps. Go on with "
                "`Stateful(buffer, replay.state, archive=Archive(directory))`."
            )
        if self._unarchived + most_steps > self.room:
            self.catch_up_archive()
        self._unarchived += most_steps

    def catch_up_archive(self) -> None:
        if self.archive is not None and not self.refuses_steps:
            self.archive.write(self.buffer, self.state)
        self._unarchived = 0

    def close(self) -> None:
        refuse_transforms()
        with self.lock:
            self.times_closed += 1
            self.lock.notify_all()
            if self.archive is not None:
                try:
                    self.catch_up_archive()
                finally:
                    self.archive.flush()  # What it has taken is good, even if the state is lost.
                self.archive.close()
                self.refuses_steps = True
