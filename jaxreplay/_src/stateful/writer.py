"""Adds steps for many threads: each call's rows stay together, and a call can wait for room."""

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np

from jaxreplay._src.base.arrays import INT32_MAX
from jaxreplay._src.sharded.sharded import whole
from jaxreplay._src.stateful.compiled import Writes
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.stateful.pieces import Rows, only, pieces
from jaxreplay._src.stateful.waiting import Deadline, NotYet


class Writer:
    def __init__(self, owner: Owner):
        self._owner, self._buffer = owner, whole(owner.buffer)
        # The envs of each call that may let go of the lock before it has added all its rows.
        self._claims: dict[object, np.ndarray] = {}

    def _envs_of(self, mask: Any, truncate: Any = None) -> np.ndarray:
        """`[E]`, the envs that a write touches."""
        touched = np.asarray(True if mask is None else mask)
        touched = touched if truncate is None else touched | np.asarray(truncate)
        num_envs = self._buffer._parts.num_envs
        return np.full(num_envs, touched.reshape(-1, num_envs).any(0) if touched.ndim else touched)

    def _waits_for_room(self, deadline: Deadline) -> bool:
        return deadline.waits and not self._buffer.overwrite

    @contextlib.contextmanager
    def _turn(self, deadline: Deadline, mask: Any, truncate: Any = None) -> Iterator[None]:
        """Holds the lock, once no other call is part of the way through the same envs."""
        owner, claims, token = self._owner, self._claims, object()
        with owner:
            if claims or self._waits_for_room(deadline):
                envs = self._envs_of(mask, truncate)
                reason = "Another writer waits for room in the same envs. Nothing was written."
                while any((envs & other).any() for other in claims.values()):
                    if not deadline.waits:
                        raise RuntimeError(f"{reason} Wait too, or give each writer its own envs.")
                    deadline.wait(reason)
                claims[token] = envs
            try:
                yield
            finally:
                if claims.pop(token, None) is not None:
                    owner.lock.notify_all()

    def _first_refused(self, rows: Rows, start: int) -> int | None:
        """The first row for which there is no room. Raises if none can be made for row `start`."""
        owner = self._owner
        refused, is_stuck = map(np.asarray, owner.programs.refused(owner.state, rows))
        if (stuck := np.flatnonzero(refused[start] & is_stuck[0])).size:
            raise ValueError(
                f"The ring of env {stuck[0]} is full, but holds no whole item of "
                f"{self._buffer.view}, so no `pop` can make room. Raise `capacity`, or lower a "
                "codec's `episode_length`."
            )
        return int(refused.any(1).argmax()) if refused.any() else None

    def add(self, rows: Rows, deadline: Deadline) -> None:
        def attempt() -> None:
            if self._waits_for_room(deadline):
                mask = np.ones(self._buffer._envs, bool) if rows.mask is None else rows.mask
                if self._first_refused(rows._replace(mask=mask), 0) is not None:
                    raise NotYet("The buffer is full, so the step was not added.")
            self._owner.before_adding(1)
            self._owner.write(Writes(rows=rows))

        with self._turn(deadline, rows.mask, rows.truncate):
            deadline.retry(attempt)

    def extend(self, rows: Rows, lead: tuple[int, ...], deadline: Deadline) -> None:
        longest = INT32_MAX if self._owner.archive is None else self._owner.room
        remaining = pieces(rows, lead, longest)
        piece, size, start, added = rows, 0, 0, 0  # `start` is the piece's first row not yet added.

        def attempt() -> None:
            nonlocal piece, size, start, added
            while added < lead[0]:
                if start == size:
                    (piece, size), start = next(remaining), 0
                rest, stop = piece, size
                if self._waits_for_room(deadline):
                    row = np.arange(len(piece.mask))
                    refused = self._first_refused(only(piece, row >= start), start)
                    stop = size if refused is None else refused
                    rest = only(piece, (row >= start) & (row < stop))
                if stop == start:
                    raise NotYet(f"The buffer is full. The first {added} rows were added.")
                self._owner.before_adding(stop - start)
                # Not put off, or `sample` would be compiled again for each length.
                self._owner.write(Writes(rows=rest), can_put_off=False)
                start, added = stop, added + stop - start

        with self._turn(deadline, rows.mask, rows.truncate):
            try:
                deadline.retry(attempt)
            except BaseException as error:
                if added and "rows were added" not in str(error):
                    error.add_note(f"The first {added} rows were added.")
                raise

    def truncate(self, mask: Any) -> None:
        with self._turn(Deadline(self._owner, False, None), mask):
            self._owner.change(self._owner.programs.truncate, mask)
