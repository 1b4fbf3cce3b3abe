"""Writes for any number of threads. Each call's rows stay together, and it can wait for room."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from jaxreplay._src.base import AnyArray
from jaxreplay._src.base.arrays import INT32_MAX
from jaxreplay._src.buffer import summaries, writing
from jaxreplay._src.stateful.archiver import Archiver
from jaxreplay._src.stateful.continuity.guard import Guard
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.stateful.pace import Pace
from jaxreplay._src.stateful.pieces import part, pieces
from jaxreplay._src.stateful.waiting import Deadline, Full, NotYet
from jaxreplay._src.steps import Batch, Picked, Rows

_BEHIND = "The learner is more than `max_lag` rows behind. Nothing was written."


class Writer:
    """Adds steps to one buffer, and pops items from it."""

    def __init__(
        self,
        source: str,
        owner: Owner,
        pace: Pace,
        archiver: Archiver,
        check_steps: bool,
        catch_up: Callable[[], None],
    ):
        """`catch_up` takes back the envs of writers in other processes that have ended."""
        self._owner, self._pace, self._archiver, self._catch_up = owner, pace, archiver, catch_up
        self.source, self.engine = source, owner.sources.engines[source]
        self.schema = owner.sources.abstract_states[source].schema
        self._is_queue = not self.engine.overwrite
        self.guard = Guard.of(owner, source) if check_steps else None
        self.most_rows = archiver.room.get(source, INT32_MAX)  # In one write.
        # The envs claimed by each call that may release the lock before it has added all its rows.
        self._claims: dict[object, np.ndarray] = {}
        self._lent: dict[object, np.ndarray] = {}  # The envs of each writer in another process.

    def lend(self, token: object, envs: np.ndarray) -> bool:
        """Keeps all other writes out of `envs`, if none is using them. Hold the lock to call it."""
        is_free = not any((envs & x).any() for x in (self._claims | self._lent).values())
        if is_free:
            self._lent[token] = envs
        return is_free

    def take_back(self, token: object) -> None:
        self._lent.pop(token, None)

    @property
    def is_busy(self) -> bool:
        """Whether another process has some envs, or a call is waiting to add more rows."""
        return bool(self._claims or self._lent)

    def _lent_among(self, envs: np.ndarray) -> np.ndarray:
        return np.flatnonzero(envs & sum(self._lent.values(), 0))

    def before_adding(self, most_steps: int) -> None:
        self._archiver.before_adding(self.source, most_steps)

    def write(self, rows: Rows | Picked, *, may_defer: bool = False) -> None:
        """Adds rows that have passed every check. Hold the lock to call it."""
        self._owner.write({self.source: rows}, may_defer=may_defer)
        self._pace.note_write()

    def _outside_lent_envs(self, rows: Rows) -> Rows:
        """The flags in a masked-out env that has its own writer must not end that one's episode."""
        if not self._lent or rows.mask is None:
            return rows
        is_free = ~np.any(list(self._lent.values()), 0).reshape(self.engine.env_shape)
        is_step = np.ones(rows.mask.shape, bool) if rows.is_step is None else rows.is_step
        return rows._replace(is_step=is_step & is_free)

    def _envs_of(self, mask: AnyArray | None, truncate: AnyArray | None = None) -> np.ndarray:
        """Returns `[E]`, true for the envs that a write touches."""
        touched = np.asarray(True if mask is None else mask)
        touched = touched if truncate is None else touched | np.asarray(truncate)
        num_envs = self.engine.num_envs
        return np.full(num_envs, touched.reshape(-1, num_envs).any(0) if touched.ndim else touched)

    @contextlib.contextmanager
    def _turn(
        self, deadline: Deadline, mask: AnyArray | None, truncate: AnyArray | None = None
    ) -> Iterator[None]:
        """Takes the lock, once no other call is partway through writing to the same envs."""
        owner, claims, token = self._owner, self._claims, object()
        may_pause = deadline.waits and (self._is_queue or self._pace.has_lag)
        with owner:
            if claims or self._lent or may_pause:
                envs = self._envs_of(mask, truncate)
                reason = "Another writer waits for room in the same envs. Nothing was written."
                while any((envs & other).any() for other in claims.values()):
                    if not deadline.waits:
                        raise RuntimeError(f"{reason} Wait too, or give each writer its own envs.")
                    deadline.wait(reason)
                if self._lent_among(envs).size:
                    self._catch_up()
                if (lent := self._lent_among(envs)).size:
                    raise RuntimeError(
                        f"Env {lent[0]} belongs to a `replay.writer` that is still open. Nothing "
                        "was written. Close that writer, or leave its envs out with `mask`."
                    )
                if may_pause:
                    claims[token] = envs
            try:
                yield
            finally:
                if claims.pop(token, None) is not None:
                    owner.lock.notify_all()

    def refused(self, rows: Rows) -> tuple[np.ndarray, dict[int, str]]:
        """Returns `[E, T]`, true where a queue has no room, and why row 0 never fits some envs."""
        found = self._owner.programs.refused(self.source, self._owner.states[self.source], rows)
        refused, is_stuck = map(np.asarray, found)
        return refused, {
            env: f"The ring of env {env} is full, but holds no whole item of {self.engine.view}, "
            "so no `pop` can make room. Raise `capacity`, or lower a codec's `episode_length`."
            for env in np.flatnonzero(refused[:, 0] & is_stuck).tolist()
        }

    def _first_refused(self, rows: Rows) -> int | None:
        refused, stuck = self.refused(rows)
        if stuck:
            raise ValueError(stuck[min(stuck)])
        return int(refused.any(0).argmax()) if refused.any() else None

    def add(self, rows: Rows, deadline: Deadline) -> None:
        def attempt() -> None:
            if deadline.waits and not self._pace.steps_allowed():
                raise NotYet(_BEHIND)
            if self._is_queue:
                mask = np.ones(self.engine.env_shape, bool) if rows.mask is None else rows.mask
                if self._first_refused(rows._replace(mask=mask)) is not None:
                    raise Full("The buffer is full, so the step was not added.")
            self._archiver.before_adding(self.source, 1)
            if self.guard is not None:
                self.guard.admit(rows)
            self.write(self._outside_lent_envs(rows) if self._lent else rows, may_defer=True)

        with self._owner:
            if not (self._claims or self._lent or deadline.waits):  # Then no turns are taken.
                return deadline.retry(attempt)
        with self._turn(deadline, rows.mask, rows.truncate):
            deadline.retry(attempt)

    def extend(self, rows: Rows, deadline: Deadline) -> None:
        lead = rows.leading_shape(self.schema)
        remaining = pieces(rows, lead, self.most_rows)
        piece, size, start, added = rows, 0, 0, 0  # `start` is the piece's first row not yet added.

        def attempt() -> None:
            nonlocal piece, size, start, added
            if deadline.waits and not added and not self._pace.steps_allowed():
                raise NotYet(_BEHIND)
            while added < lead[0]:
                if start == size:
                    (piece, size), start = next(remaining), 0
                rest, stop = piece, size
                if self._is_queue:
                    rest = part(piece, start)
                    if (refused := self._first_refused(rest)) is not None:
                        rest, stop = part(rest, 0, refused), start + refused
                if stop == start:
                    raise Full(f"The buffer is full. The first {added} rows were added.")
                self.before_adding(stop - start)
                # If this were deferred, `sample` would be compiled again for each length.
                self.write(self._outside_lent_envs(rest))
                start, added = stop, added + stop - start

        with self._turn(deadline, rows.mask, rows.truncate):
            if self.guard is not None:
                self.guard.admit(rows, lead[0])
            try:
                deadline.retry(attempt)
            except BaseException as error:
                if added and not deadline.has_given_up:
                    error.add_note(f"The first {added} rows were added.")
                if self.guard is not None:
                    self.guard.forget()
                raise
            if self.guard is not None and deadline.waits:
                # Another thread may have had it read a state with only some of these rows.
                self.guard.has_missed_steps = True

    def truncate(self, mask: AnyArray | None) -> None:
        with self._turn(Deadline(self._owner, False, None), mask):
            self._owner.edit(self.source, writing.truncate, mask)

    def pop(self, deadline: Deadline) -> Batch:
        owner, source = self._owner, self.source

        def num_steps() -> int:
            return int(summaries.stats(self.engine, owner.states[source])["num_steps"])

        def attempt() -> Batch:
            self._archiver.catch_up(source)
            before = num_steps() if deadline.waits else 0
            # A pop that finds no item may still free steps. Only then should it wake other threads.
            batch = owner.edit(source, writing.pop, notify=not deadline.waits)
            if deadline.waits and num_steps() < before:
                owner.lock.notify_all()
            if (deadline.waits or self._pace.has_lag) and not batch.valid.any():
                self._pace.note_too_few_steps()
                if deadline.waits:
                    raise NotYet("The buffer holds no item.")
            return batch

        with owner:
            return deadline.retry(attempt)
