"""Keeps sampling and adding in step: `samples_per_step` limits one, and `max_lag` the other."""

import math

import numpy as np

from jaxreplay._src.base import Json
from jaxreplay._src.base.settings import real_number, whole_number
from jaxreplay._src.buffer import summaries
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.stateful.waiting import NotYet


class Pace:
    """Hold the owner's lock to call its methods."""

    def __init__(self, owner: Owner, samples_per_step: float | None, max_lag: int | None):
        if samples_per_step is not None and not real_number("samples_per_step", samples_per_step):
            raise ValueError("`samples_per_step` must be above 0. Pass None for no limit.")
        if max_lag is not None and samples_per_step is None:
            raise ValueError(
                "`max_lag` counts the rows that `samples_per_step` allows, and that the learner "
                "has not yet sampled. Pass `samples_per_step` too."
            )
        self._owner, self._ratio = owner, samples_per_step
        self._max_lag = None if max_lag is None else whole_number("max_lag", max_lag, 0)
        # These are counted only with `samples_per_step`.
        self._steps_added = self._rows_sampled = 0
        self._end = None if samples_per_step is None else self._ends()
        self._counted_at, self._learner_waits = owner.num_changes, False

    def _ends(self) -> np.ndarray:
        members = self._owner.sources.members(None, self._owner.states)
        return np.hstack([summaries.span(engine, state)[1] for _, engine, state in members])

    def steps_added(self) -> int:
        if self._end is not None and self._counted_at != self._owner.num_changes:
            before, self._end = self._end, self._ends()
            self._counted_at = self._owner.num_changes
            self._steps_added += int((self._end - before).view(np.uint32).sum(dtype=np.int64))
        return self._steps_added

    def progress(self) -> Json:
        return {"steps_added": self.steps_added(), "rows_sampled": self._rows_sampled}

    def resume(self, progress: Json | None) -> None:
        """Counts on from a restored state, whose own steps are no new ones."""
        self.steps_added()
        progress = progress or {"steps_added": 0, "rows_sampled": 0}
        self._steps_added, self._rows_sampled = progress["steps_added"], progress["rows_sampled"]

    def _rows_owed(self, ratio: float) -> int:
        # The margin keeps the rounding of a ratio such as 0.1 from costing a sample.
        return int(ratio * self.steps_added() + 1e-6) - self._rows_sampled

    def check_allowance(self, rows: int) -> None:
        if self._ratio is not None and rows > (allowed := self._rows_owed(self._ratio)):
            raise NotYet(
                f"`samples_per_step={self._ratio:g}` allows {allowed} more samples, not {rows}, "
                "until more steps are added."
            )

    def note_sample(self, rows: int) -> None:
        self._rows_sampled += 0 if self._ratio is None else rows
        self._learner_waits = False
        if self._max_lag is not None:
            self._owner.lock.notify_all()

    def note_too_few_steps(self) -> None:
        """Lets one more write through, so that the learner and the writers never both wait."""
        if self._max_lag is not None and not self._learner_waits:
            self._learner_waits = True
            self._owner.lock.notify_all()

    def note_write(self) -> None:
        self._learner_waits = False

    @property
    def has_lag(self) -> bool:
        return self._max_lag is not None

    @property
    def lag_in_steps(self) -> float:
        return math.inf if self._max_lag is None or not self._ratio else self._max_lag / self._ratio

    def steps_allowed(self) -> float:
        """How many steps writers may add before they must wait."""
        if self._max_lag is None or not self._ratio or self._learner_waits:
            return math.inf
        return max((self._max_lag - self._rows_owed(self._ratio)) // self._ratio + 1, 0)
