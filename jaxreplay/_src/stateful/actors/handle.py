"""The actor's side of `Stateful.writer`. It uses only NumPy, so that it takes no GPU."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any, Self

import numpy as np

from jaxreplay._src.base import ArrayLike, PyTree
from jaxreplay._src.stateful.actors.channel import (
    HAS_PRIORITY,
    IS_STEP,
    KEEP,
    TRUNCATE,
    ConnectionInfo,
)
from jaxreplay._src.stateful.actors.connection import Connection, Dial, dial_learner
from jaxreplay._src.stateful.continuity.check import Discontinuity, StepCheck
from jaxreplay._src.steps import Rows, inputs


def _options(rows: Rows) -> Any:
    options = IS_STEP + (KEEP if rows.mask is None else KEEP * np.asarray(rows.mask))
    if rows.truncate is not None:
        options = options + TRUNCATE * np.asarray(rows.truncate)
    return options if rows.priority is None else options + HAS_PRIORITY


class WriterHandle:
    """Adds steps to some envs of a `Stateful`, from another process.

    Get one from `Stateful.writer`, or for other machines from `jaxreplay.ray.writer`. It connects
    on its first call, in whichever process makes that.
    """

    def __init__(self, info: ConnectionInfo, dial: Dial = dial_learner):
        self._info, self._dial, self._schema, self._lead = info, dial, info.schema, info.lead
        # A signal handler may call `close` between any two lines of a write. Deferring signals
        # would take longer than a write does, so the lock is reentrant, and writes allow for that.
        self._lock, self._is_writing = threading.RLock(), False
        self._connection = Connection(info, dial)
        self._check = info.check and info.check.of_envs(info.envs)

    def __reduce__(self) -> tuple[type, tuple[ConnectionInfo, Dial]]:
        return WriterHandle, (self._info, self._dial)

    def __repr__(self) -> str:
        envs = self._info.envs
        return f"writer({envs if self._lead else envs[0]})"

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, *__: object) -> None:
        if error is not None:
            self._connection.note_interrupt()
        try:
            self.close()
        except RuntimeError as loss:
            if error is None or isinstance(error, SystemExit):  # That prints no note.
                raise
            error.add_note(str(loss))

    def add(
        self,
        step: PyTree,
        *,
        mask: ArrayLike | None = None,
        truncate: ArrayLike | None = None,
        priority: ArrayLike | None = None,
    ) -> None:
        """As `Buffer.add`, for the writer's envs. It waits while too many steps are on their way.

        Steps have leading shape `[len(envs)]`, or none if `envs` is an int.
        """
        rows = inputs.rows(self._schema, step, self._lead, mask, truncate, priority, copies=False)
        self._write(self._connection.send_row, [*rows.leaves, rows.priority, _options(rows)], rows)

    def extend(
        self,
        steps: PyTree,
        *,
        mask: ArrayLike | None = None,
        truncate: ArrayLike | None = None,
        priority: ArrayLike | None = None,
    ) -> None:
        """As `Buffer.extend`, for the writer's envs. If any step is bad, none is added."""
        lead = (inputs.num_steps(self._schema, steps), *self._lead)
        rows = inputs.rows(self._schema, steps, lead, mask, truncate, priority, copies=False)
        values = [*rows.leaves, rows.priority, np.broadcast_to(_options(rows), lead)]
        arrays = [None if x is None else np.asarray(x) for x in values]
        self._write(self._connection.send_rows, arrays, rows, lead[0])

    def truncate(self, mask: ArrayLike | None = None) -> None:
        """As `Buffer.truncate`, for the writer's envs."""
        ends = inputs.flag("mask", True if mask is None else mask, self._lead, or_scalar=True)
        no_step = [None] * len(self._schema.leaves)
        self._write(self._connection.send_row, [*no_step, None, TRUNCATE * np.asarray(ends)])
        if self._check is not None:
            self._check.end_episodes(np.asarray(ends))

    def close(self) -> None:
        """Waits until every step is in the buffer, and ends unfinished episodes as truncated.

        A signal handler or another thread may call it. A write that is waiting then raises.
        """
        is_interrupting = self._is_writing
        self._connection.stop_sending()
        with self._lock:
            self._connection.close(is_interrupting)

    def _write(
        self,
        send: Callable[[list[Any]], None],
        values: list[Any],
        rows: Rows | None = None,
        num_rows: int | None = None,
    ) -> None:
        """Sends `values`, once any `rows` that they are from have passed the check on steps."""
        with self._lock:
            if self._is_writing:
                raise RuntimeError(
                    "A signal handler can't write while the call that it interrupted is writing. "
                    "Only call `close` there, which also truncates, or set a flag for your loop."
                )
            try:
                self._is_writing = True
                if self._check is not None and rows is not None:
                    self._send_checked(self._check, rows, num_rows, lambda: send(values))
                else:
                    send(values)
            finally:
                self._is_writing = False

    def _send_checked(
        self, check: StepCheck, rows: Rows, num_rows: int | None, send: Callable[[], None]
    ) -> None:
        if not self._connection.is_open():  # Connecting ends the episodes.
            check.end_episodes(True)
        try:
            check.seen = check.after(rows, num_rows)
            send()
        except Discontinuity as error:
            raise error.refusal(num_rows) from None
        except BaseException:  # There is no telling which step was the last to be sent.
            check.end_episodes(True)
            raise


def rerouted(handle: WriterHandle, dial: Dial) -> WriterHandle:
    """Returns a handle for the same envs, which reaches the learner in another way."""
    return WriterHandle(handle._info, dial)
