"""Writes for any number of threads. Each call's rows stay together, and it can wait for room."""

import contextlib
from collections.abc import Callable, Iterator

import numpy as np

from jaxreplay._src.base import AnyArray, PyTree
from jaxreplay._src.base.arrays import INT32_MAX
from jaxreplay._src.buffer import Engine
from jaxreplay._src.mixture.mixing import Member
from jaxreplay._src.stateful.continuity.guard import Guard
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.stateful.pace import Pace
from jaxreplay._src.stateful.pieces import part, pieces
from jaxreplay._src.stateful.programs import Writes
from jaxreplay._src.stateful.waiting import Deadline, Full, NotYet
from jaxreplay._src.steps import Batch, Rows, inputs

# The `mask`, `truncate` and `priority` of a call, not yet checked.
Options = tuple[object, object, object]


def stuck_ring(engine: Engine, env: int) -> str:
    return (
        f"The ring of env {env} is full, but holds no whole item of {engine.config.view}, so no "
        "`pop` can make room. Raise `capacity`, or lower a codec's `episode_length`."
    )


class Writer:
    """Adds steps to one buffer, and pops items from it."""

    def __init__(self, owner: Owner, pace: Pace, member: Member, check_steps: bool):
        self._owner, self._source, self._engine = owner, member.name, owner.engines[member.name]
        schema, storage = member.state.schema, self._engine.config.storage(member.state)
        self.guard = Guard.of(owner, member.name, storage) if check_steps else None
        self._pace, self.schema, self._is_queue = pace, schema, not self._engine.config.overwrite
        # The envs claimed by each call that may release the lock before it has added all its rows.
        self._claims: dict[object, np.ndarray] = {}
        self._lent: dict[object, np.ndarray] = {}  # The envs of each writer in another process.
        self.catch_up: Callable[[], None] = lambda: None  # Takes back those of writers that ended.

    def lend(self, token: object, envs: np.ndarray) -> bool:
        """Keeps all other writes out of `envs`, if none is using them. Hold the lock to call it."""
        is_free = not any((envs & x).any() for x in (self._claims | self._lent).values())
        if is_free:
            self._lent[token] = envs
        return is_free

    def take_back(self, token: object) -> None:
        self._lent.pop(token, None)

    def _lent_among(self, envs: np.ndarray) -> np.ndarray:
        return np.flatnonzero(envs & sum(self._lent.values(), 0))

    def _write(self, rows: Rows, *, can_postpone: bool = True) -> None:
        if self._lent and rows.mask is not None:
            # The flags in a masked-out env that has its own writer must not end that one's episode.
            is_free = ~np.any(list(self._lent.values()), 0).reshape(self._engine.env_shape)
            is_step = np.ones(rows.mask.shape, bool) if rows.is_step is None else rows.is_step
            rows = rows._replace(is_step=is_step & is_free)
        self._owner.write(Writes({}, {self._source: rows}), can_postpone=can_postpone)
        self._pace.note_write()

    def _checked(self, steps: PyTree, lead: tuple[int, ...], options: Options) -> Rows:
        return self._owner.transfers.to_state(inputs.rows(self.schema, steps, lead, *options))

    def _check_lag(self, deadline: Deadline) -> None:
        if deadline.waits and not self._pace.steps_allowed():
            raise NotYet("The learner is more than `max_lag` rows behind. Nothing was written.")

    def _envs_of(self, mask: AnyArray | None, truncate: AnyArray | None = None) -> np.ndarray:
        """Returns `[E]`, true for the envs that a write touches."""
        touched = np.asarray(True if mask is None else mask)
        touched = touched if truncate is None else touched | np.asarray(truncate)
        num_envs = self._engine.num_envs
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
                    self.catch_up()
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

    def _first_refused(self, rows: Rows) -> int | None:
        """Returns the first row that doesn't fit. Raises if row 0 never can."""
        owner, source = self._owner, self._source
        found = owner.programs.refused(source, owner.states[source], rows)
        refused, is_stuck = map(np.asarray, found)
        if (stuck := np.flatnonzero(refused[0] & is_stuck[0])).size:
            raise ValueError(stuck_ring(self._engine, stuck[0]))
        return int(refused.any(1).argmax()) if refused.any() else None

    def add(self, step: PyTree, options: Options, deadline: Deadline) -> None:
        rows = self._checked(step, self._engine.env_shape, options)

        def attempt() -> None:
            self._check_lag(deadline)
            if self._is_queue:
                mask = np.ones(self._engine.env_shape, bool) if rows.mask is None else rows.mask
                if self._first_refused(rows._replace(mask=mask)) is not None:
                    raise Full("The buffer is full, so the step was not added.")
            self._owner.before_adding(self._source, 1)
            if self.guard is not None:
                self.guard.admit(rows)
            self._write(rows)

        with self._turn(deadline, rows.mask, rows.truncate):
            deadline.retry(attempt)

    def extend(self, steps: PyTree, options: Options, deadline: Deadline) -> None:
        lead = (inputs.num_steps(self.schema, steps), *self._engine.env_shape)
        rows = self._checked(steps, lead, options)
        longest = (
            self._owner.room[self._source] if self._source in self._owner.archives else INT32_MAX
        )
        remaining = pieces(rows, lead, longest)
        piece, size, start, added = rows, 0, 0, 0  # `start` is the piece's first row not yet added.

        def attempt() -> None:
            nonlocal piece, size, start, added
            if not added:
                self._check_lag(deadline)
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
                self._owner.before_adding(self._source, stop - start)
                # If this were postponed, `sample` would be compiled again for each length.
                self._write(rest, can_postpone=False)
                start, added = stop, added + stop - start

        with self._turn(deadline, rows.mask, rows.truncate):
            if self.guard is not None:
                self.guard.admit(rows, lead[0])
            try:
                deadline.retry(attempt)
            except BaseException as error:
                if added and "rows were added" not in str(error):
                    error.add_note(f"The first {added} rows were added.")
                if self.guard is not None:
                    self.guard.forget()
                raise
            if self.guard is not None and deadline.waits:
                # Another thread may have had it read a state with only some of these rows.
                self.guard.has_missed_steps = True

    def truncate(self, mask: object) -> None:
        mask = inputs.optional_flag("mask", mask, self._engine.env_shape, or_scalar=True)
        mask = self._owner.transfers.to_state(mask)
        with self._turn(Deadline(self._owner, False, None), mask):
            self._owner.change(self._owner.programs.edit, self._source, "truncate", mask)

    def pop(self, deadline: Deadline) -> Batch:
        owner, source = self._owner, self._source
        owner.transfers.check_rows("num_envs", self._engine.num_envs)

        def num_steps() -> int:
            return int(self._engine.stats(owner.states[source])["num_steps"])

        def attempt() -> Batch:
            owner.catch_up_archive(source)
            before = num_steps() if deadline.waits else 0
            # A pop that finds no item may still free steps. Only then should it wake other threads.
            batch = owner.change(owner.programs.pop, source, notify=not deadline.waits)
            if deadline.waits and num_steps() < before:
                owner.lock.notify_all()
            if (deadline.waits or self._pace.has_lag) and not batch.valid.any():
                self._pace.note_too_few_steps()
                if deadline.waits:
                    raise NotYet("The buffer holds no item.")
            return batch

        return deadline.retry(attempt)
