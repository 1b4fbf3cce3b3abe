"""Holds a state between calls: its lock, the writes that it still lacks, and its archive."""

import collections
import itertools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.extend
import numpy as np

from jaxreplay._src.archive.archive import Archive
from jaxreplay._src.arrays import structure
from jaxreplay._src.buffer import Buffer
from jaxreplay._src.sharded import Sharded, whole
from jaxreplay._src.state import State
from jaxreplay._src.stateful.compiled import Leaves, Programs, Writes, as_held

_NO_WRITES = Writes()

with jax.core.eval_context():
    _NO_TRANSFORM = jax.extend.core.find_top_trace(())


class Owner:
    """Every method needs `lock` held.

    Starting a program costs more than a small write does. So one priority update and one add
    after it are put off, and run in one program with the next `sample`, or before any other use.
    """

    def __init__(self, buffer: Buffer | Sharded, state: State, archive: Archive | None):
        state = as_held(buffer, state)
        self.buffer, self.archive, self._treedef = buffer, archive, structure(state)
        self.programs = Programs(buffer, self._treedef)
        self._lock = threading.Condition()
        # The newest steps that an env is sure to hold, and a bound on those that are unarchived.
        self.room, self._unarchived = whole(buffer)._parts.storage(state).always_held, 0
        self._is_closed = False
        self._latest = collections.deque([(jax.tree.leaves(state), None)], maxlen=1)
        # With the leaves that they apply to, so that replacing those clears them in one step.
        self._put_off: tuple[Leaves, Writes] = ([], _NO_WRITES)
        # For each kind of draw that has succeeded, whether it may run with the donated state.
        self._can_follow_writes: dict[Any, bool] = {}
        with self.lock:
            self.catch_up_archive()

    @property
    def lock(self) -> threading.Condition:
        """Refused while tracing, where a call would run once, and not with the compiled code."""
        if jax.extend.core.find_top_trace(()) is not _NO_TRANSFORM:
            raise ValueError(
                "A `Stateful` can't be called inside `jit`, `scan` or another transform. Call the "
                "buffer's own methods there, in a function that you pass to `Stateful.apply`."
            )
        return self._lock

    @property
    def _pending(self) -> Writes:
        leaves, writes = self._put_off
        return writes if leaves is self._latest[0][0] else _NO_WRITES

    def _run(self, program: Callable[..., tuple[Leaves, Any]], *args: Any) -> Any:
        # Called and stored with no Python in between, where a Ctrl-C would lose the donated state.
        self._latest.extend(itertools.starmap(program, [(self._latest[0][0], *args)]))
        return self._latest[0][1]

    def _flush(self) -> None:
        if self._pending is not _NO_WRITES:
            self._run(self.programs.write, self._pending)

    @property
    def state(self) -> State:
        self._flush()
        return self._treedef.unflatten(self._latest[0][0])

    def change(self, program: Callable[..., Any], *args: Any, notify: bool = True) -> Any:
        """Runs one of `programs`, and gives its output."""
        self._flush()
        out = self._run(program, *args)
        if notify:
            self._lock.notify_all()
        return out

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
            out = self.programs.sample(self._latest[0][0], *args)
        # Converting a failed output to NumPy can hang, where this raises.
        out[-1].block_until_ready()
        if kind not in self._can_follow_writes:
            program = self.programs.sample.lower(self._latest[0][0], *args).as_text()
            self._can_follow_writes[kind] = "callback" not in program
        return out

    def write(self, writes: Writes, *, can_put_off: bool = True) -> None:
        """Makes an update or an add. It is not put off if its caller could donate its arrays."""
        if not (can_put_off and all(isinstance(x, np.ndarray) for x in jax.tree.leaves(writes))):
            self.change(self.programs.write, writes)
            return
        if writes.update is not None or self._pending.rows is not None:
            self._flush()
        self._put_off = (
            self._latest[0][0],
            Writes(writes.update or self._pending.update, writes.rows),
        )
        self._lock.notify_all()

    def before_adding(self, most_steps: int) -> None:
        """Archives the steps that so many more in one env could push out."""
        if self._is_closed:
            raise ValueError(
                "This `Stateful` has closed its archive, which would miss new steps. Go on with "
                "`Stateful(buffer, replay.state, archive=Archive(directory))`."
            )
        if self._unarchived + most_steps > self.room:
            self.catch_up_archive()
        self._unarchived += most_steps

    def catch_up_archive(self) -> None:
        if self.archive is not None and not self._is_closed:
            self.archive.write(self.buffer, self.state)
        self._unarchived = 0

    def close(self) -> None:
        if self.archive is not None:
            self.catch_up_archive()
            self.archive.close()
            self._is_closed = True
