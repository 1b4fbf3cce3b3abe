"""Draws full batches for many threads: the random key, and the limit on samples."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from jaxreplay._src.base.batch import Batch
from jaxreplay._src.base.settings import boolean, real_number, whole_number
from jaxreplay._src.buffer import checks
from jaxreplay._src.sharded.sharded import whole
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.stateful.waiting import NotYet


def _key(seed: int) -> jax.Array:
    """Without x64, `jax.random.key` keeps only a seed's low 32 bits."""
    key = jax.random.key(seed % 2**32)
    while seed := seed >> 32:
        key = jax.random.fold_in(key, seed % 2**32)
    return key


class Reader:
    """All but `sampler` need the owner's lock held, and so does the function that it gives."""

    def __init__(self, owner: Owner, seed: int, samples_per_step: float | None):
        if samples_per_step is not None and not real_number("samples_per_step", samples_per_step):
            raise ValueError("`samples_per_step` must be above 0. Pass None for no limit.")
        self._owner, self._buffer, self._limit = owner, whole(owner.buffer), samples_per_step
        keys = jax.random.split(_key(whole_number("seed", seed, 0)))
        # As plain arrays, which are faster to pass than keys.
        self._key, self._epoch_key = jax.random.key_data(keys)
        self._steps_added = self._rows_sampled = 0  # Counted only under a limit.
        self._end = None if samples_per_step is None else self._ends()

    def _ends(self) -> np.ndarray:
        return np.array(self._owner.buffer.span(self._owner.state)[1], ndmin=1)

    def _count_steps(self) -> int:
        if self._end is not None:
            before, self._end = self._end, self._ends()
            self._steps_added += int((self._end - before).view(np.uint32).sum(dtype=np.int64))
        return self._steps_added

    def _check_allowance(self, rows: int) -> None:
        if self._limit is None:
            return
        # The margin keeps a ratio such as 0.1, which floats round, from costing a sample.
        allowed = int(self._limit * self._count_steps() + 1e-6) - self._rows_sampled
        if rows > allowed:
            raise NotYet(
                f"`samples_per_step={self._limit:g}` allows {allowed} more samples, not {rows}, "
                "until more steps are added."
            )

    def sampler(
        self, size: Any, beta: Any, replace: Any, view: Any, min_items: Any
    ) -> Callable[[], Batch]:
        """Checks the arguments of `sample`, and gives one attempt at it."""
        size, replace = checks.batch_size(size), boolean("replace", replace)
        beta, view = checks.beta(beta), checks.optional_view(view)
        most = self._buffer._parts.most_items if view is None else self._buffer.capacity
        distinct = 1 if replace else checks.min_items(size, most, "batch_size")
        needed = max(checks.min_items(min_items, most), distinct)

        def attempt() -> Batch:
            self._check_allowance(size)
            key, batch, status = self._owner.sample((size, replace), self._key, beta, view)
            stored, is_filled = np.asarray(status).tolist()
            if stored < needed:
                raise NotYet(f"The buffer holds {stored} drawable items, and {needed} are needed.")
            if not is_filled:
                raise NotYet(
                    f"The buffer's {stored} items can't fill this batch: too many have a priority "
                    "mass of zero, or a device has too few."
                )
            self._key = key
            self._rows_sampled += 0 if self._limit is None else size
            return batch

        return attempt

    def epoch(self, size: int, i: int) -> Batch:
        key = jax.random.wrap_key_data(self._epoch_key)
        key = jax.random.split(key)[0] if whole_number("i", i, 0) == 0 else key
        batch = self._owner.buffer.epoch(self._owner.state, key, size, i)
        self._epoch_key = jax.random.key_data(key)
        return batch

    def progress(self) -> dict[str, Any]:
        """What a checkpoint keeps, as JSON would hold it."""
        return {
            "keys": [self._key.tolist(), self._epoch_key.tolist()],
            "steps_added": self._count_steps(),
            "rows_sampled": self._rows_sampled,
        }

    def resume(self, progress: dict[str, Any]) -> None:
        self._key, self._epoch_key = jax.numpy.array(progress["keys"], np.uint32)
        self._steps_added, self._rows_sampled = progress["steps_added"], progress["rows_sampled"]
