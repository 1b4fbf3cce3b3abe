"""Samples for any number of threads. It keeps the random key."""

from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import Array, Json
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.buffer import Request, checks
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.stateful.pace import Pace
from jaxreplay._src.stateful.packed_batch import PackedBatch
from jaxreplay._src.stateful.waiting import NotYet
from jaxreplay._src.steps import Batch, inputs
from jaxreplay._src.views.base import View


def _key(seed: int) -> Array:
    """Without x64, `jax.random.key` keeps only a seed's low 32 bits."""
    key = jax.random.key(seed % 2**32)
    while seed := seed >> 32:
        key = jax.random.fold_in(key, seed % 2**32)
    return key


class Reader:
    """Hold the owner's lock to call `can_sample`, `epoch`, `progress` or a `sampler`."""

    def __init__(self, owner: Owner, pace: Pace, seed: int):
        self._owner, self._pace = owner, pace
        self._seed = whole_number("seed", seed, 0)
        keys = jax.random.split(_key(self._seed))
        # As plain arrays, which are faster to pass than keys.
        self._key, self._epoch_key = jax.random.key_data(keys)

    def most_items(self, names: Iterable[str], view: View | None = None) -> int:
        return sum(self._owner.engines[name].most_items(view) for name in names)

    def can_sample(self, needs: dict[str, int], min_items: int, is_pool: bool) -> Array:
        """A pool draws from whichever devices have items. Otherwise each must fill its own rows."""
        engines, states = self._owner.engines, self._owner.states
        counts = jnp.stack([engines[n].num_to_sample(states[n], not is_pool) for n in needs])
        return (counts.sum() >= min_items) & (counts >= np.array([*needs.values()], np.int32)).all()

    def _check_last(self, last: int, needs: dict[str, int], distinct: int) -> None:
        """Raises if no number of steps could fill the batch, so that `wait` would never end."""
        envs = {name: self._owner.engines[name].num_envs for name in needs}
        of_shares = (-(-needs[name] // envs[name]) for name in needs)
        if last < (least := max(-(-distinct // sum(envs.values())), *of_shares)):
            raise ValueError(
                f"`last={last}` leaves too few items for this batch. Raise it to at least {least}."
            )

    def sampler(
        self, source: str | None, request: Request, min_items: int
    ) -> Callable[[], Batch | PackedBatch]:
        """Checks `min_items`, and returns a function that makes one attempt to sample."""
        size, needs = request.size, self._owner.sources.needs(source, request.size, request.replace)
        view, last = request.pool.view, request.pool.last
        for name, number in needs.items():
            checks.min_items(number, self.most_items([name], view), f"{name}'s share")
        most = self.most_items(needs, view)
        distinct = 1 if request.replace else checks.min_items(size, most, "batch_size")
        needed = max(checks.min_items(min_items, most), distinct)
        if last is not None:
            self._check_last(int(last), needs, distinct)

        self._owner.transfers.check_rows("batch_size", size)
        request = self._owner.transfers.to_state(request)

        def draw() -> Batch | PackedBatch:
            self._pace.check_allowance(size)
            key, batch, status = self._owner.sample(source, request, self._key)
            *counts, is_filled = np.asarray(status).tolist()
            for (name, number), found in zip(needs.items(), counts, strict=True):
                if found < number:
                    raise NotYet(f"`{name}` holds {found} items, and its share needs {number}.")
            if (stored := sum(counts)) < needed:
                raise NotYet(f"The buffer holds {stored} drawable items, and {needed} are needed.")
            if not is_filled:
                cause = "too many have a priority mass of zero"
                cause = cause if last is None else "`last` leaves too few"
                raise NotYet(
                    f"The buffer's {stored} items can't fill this batch: {cause}, or a device has "
                    "too few."
                )
            self._key = key
            self._pace.note_sample(size)
            return batch

        def attempt() -> Batch | PackedBatch:
            try:
                return draw()
            except NotYet:
                self._pace.note_too_few_steps()
                raise

        return attempt

    def epoch(self, source: str, size: int, i: int) -> Batch:
        key = jax.random.wrap_key_data(self._epoch_key)
        key = jax.random.split(key)[0] if whole_number("i", i, 0) == 0 else key
        checked = inputs.scalar("i", i, np.int32), checks.batch_size(size)
        self._owner.transfers.check_rows("batch_size", size)
        batch = self._owner.engines[source].epoch(self._owner.states[source], key, *checked)
        self._epoch_key = jax.random.key_data(key)
        return batch

    def progress(self) -> Json:
        """Returns what a checkpoint keeps, as JSON data."""
        return {
            "keys": [self._key.tolist(), self._epoch_key.tolist()],
            "seed": self._seed,
            "steps_added": self._pace.steps_added(),
            "rows_sampled": self._pace.rows_sampled,
        }

    def resume(self, progress: Json, has_seed: bool) -> None:
        """Goes on with the saved keys, unless the user asked for another seed than theirs."""
        saved_seed = progress.get("seed", self._seed)
        if not has_seed or self._seed == saved_seed:
            self._seed = saved_seed
            self._key, self._epoch_key = jnp.array(progress["keys"], np.uint32)
        self._pace.resume(progress["steps_added"], progress["rows_sampled"])
