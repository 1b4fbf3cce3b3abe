"""Samples for any number of threads. It keeps the random key."""

import functools
import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import Array, ArrayLike, Json, Scalar
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.buffer import Request, checks
from jaxreplay._src.mixture.mixture import check_no_env, check_request, shares_of
from jaxreplay._src.mixture.shares import most_rows
from jaxreplay._src.samplers.recent import Recent
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.stateful.pace import Pace
from jaxreplay._src.stateful.programs import PackedBatch, SamplePlan
from jaxreplay._src.stateful.waiting import NotYet
from jaxreplay._src.steps import Batch
from jaxreplay._src.views.base import View

Attempt = Callable[[], Batch | PackedBatch]
_ByRow = ArrayLike | None
# The arguments `batch_size`, `replace`, `beta`, `view`, `last`, `env`, `n_step`, `min_items` and
# `source`.
SampleCall = tuple[
    int, bool, Scalar | None, View | None, int | None, _ByRow, _ByRow, int, str | None
]
_Checked = tuple[SamplePlan, Request, int]  # The last is how many items are needed.

_CONSTANTS = {int, float, bool, str, type(None)}


def _key(seed: int) -> Array:
    """Without x64, `jax.random.key` keeps only a seed's low 32 bits."""
    key = jax.random.key(seed % 2**32)
    while seed := seed >> 32:
        key = jax.random.fold_in(key, seed % 2**32)
    return key


class Sampling:
    """Hold the owner's lock to call `epoch`, `progress` or an attempt."""

    def __init__(self, owner: Owner, pace: Pace, seed: int):
        self._owner, self._pace = owner, pace
        self._sources, self._transfers = owner.sources, owner.transfers
        self._plans: dict[object, SamplePlan] = {}
        self._last: tuple[tuple[object, ...], _Checked | None] = (), None
        self._seed = whole_number("seed", seed, 0)
        keys = jax.random.split(_key(self._seed))
        # As plain arrays, which are faster to pass than keys.
        self._key, self._epoch_key = jax.random.key_data(keys)

    def _plan(self, source: str | None, request: Request) -> SamplePlan:
        """Checks what depends only on the static arguments of `sample`."""
        sources, size, view = self._sources, request.size, request.pool.view
        members = sources.members(source, sources.abstract_states)
        check_request(members, request)
        needs = {member.name: 0 for member in members}
        if source is None and (shares := shares_of(sources.replay)):
            rows = zip(needs, most_rows(shares, size), strict=True)
            needs = {name: 1 if request.replace else number for name, number in rows if number}
        most = {name: sources.engines[name].most_items(view) for name in needs}
        for name, number in needs.items():
            checks.min_items(number, most[name], f"{name}'s share")
        checks.min_items(1 if request.replace else size, sum(most.values()), "batch_size")
        if not request.replace:
            for name, number in needs.items():
                self._check_masses({name: most[name]}, request, number)
            self._check_masses(most, request, size)
        self._transfers.check_rows("batch_size", size)
        return SamplePlan(source, needs, sum(most.values()))

    def _check_masses(self, most: dict[str, int], request: Request, distinct: int) -> None:
        """Raises if these buffers' old items fade so fast that `wait` would never end."""
        found = 0.0
        for name, number in most.items():
            engine = self._sources.engines[name]
            if isinstance(sampler := engine.sampler_for(request.pool), Recent):
                found += min(number, sampler.most_distinct(engine.num_envs))
            else:
                found += number
        if found < distinct:
            raise ValueError(
                f"With `Recent`, only {found:.0f} items have a mass above zero, and the batch "
                f"needs {distinct}. Raise `half_life`, or pass `replace=True`."
            )

    def _check_last(self, last: int, needs: dict[str, int], distinct: int) -> None:
        """Raises if no number of steps could fill the batch, so that `wait` would never end."""
        envs = {name: self._sources.engines[name].num_envs for name in needs}
        of_shares = (-(-needs[name] // envs[name]) for name in needs)
        if last < (least := max(-(-distinct // sum(envs.values())), *of_shares)):
            raise ValueError(
                f"`last={last}` leaves too few items for this batch. Raise it to at least {least}."
            )

    def _check_rows(self, source: str | None, request: Request) -> None:
        for _, engine, _ in self._sources.members(source, self._sources.abstract_states):
            checks.rows_of(engine, request)
        if (pool := request.pool).env is None or request.replace:
            return
        most = engine.most_items(pool.view) // engine.num_envs
        most = most if pool.last is None else min(most, int(pool.last))
        if (rows := np.bincount(pool.env)).max() > most:
            raise ValueError(
                f"`env` asks for {rows.max()} distinct items of env {rows.argmax()}, which never "
                f"has more than {most} to draw. Ask for fewer, or pass `replace=True`."
            )

    def attempt(self, call: SampleCall) -> Attempt:
        """Checks the arguments of `sample`, and returns a function that tries once to draw."""
        last, checked = self._last
        if not (checked and all(map(operator.is_, call, last))):
            checked = self._checked(call)
            # A loop passes the same constants at every step.
            self._last = (call, checked) if _CONSTANTS.issuperset(map(type, call)) else ((), None)
        return functools.partial(self._draw, *checked)

    def _checked(self, call: SampleCall) -> _Checked:
        request, (min_items, source) = checks.request(*call[:-2]), call[-2:]
        if source is not None or not self._sources.is_mixture:
            source = self._sources.one(source)
        else:
            check_no_env(request)
        values, kind = jax.tree.flatten(request)
        if (plan := self._plans.get((source, kind))) is None:
            plan = self._plans[source, kind] = self._plan(source, request)
        distinct = 1 if request.replace else request.size
        needed = max(checks.min_items(min_items, plan.most_items), distinct)
        if request.pool.last is not None:
            self._check_last(int(request.pool.last), plan.needs, distinct)
        if request.pool.env is not None or request.n_step is not None:
            self._check_rows(source, request)
        request = self._transfers.to_state(request) if values else request
        return plan, request, needed

    def _draw(self, plan: SamplePlan, request: Request, needed: int) -> Batch | PackedBatch:
        try:
            self._pace.check_allowance(request.size)
            key, batch, status = self._owner.sample(plan, request, self._key)
            *counts, is_filled = np.asarray(status).tolist()
            for (name, number), found in zip(plan.needs.items(), counts, strict=True):
                if found < number:
                    raise NotYet(f"`{name}` holds {found} items, and its share needs {number}.")
            if (stored := sum(counts)) < needed:
                raise NotYet(f"The buffer holds {stored} drawable items, and {needed} are needed.")
            if not is_filled and request.pool.env is not None:
                raise NotYet("An env that `env` names has too few drawable items for its rows.")
            if not is_filled:
                cause = "too many have a priority mass of zero"
                cause = cause if request.pool.last is None else "`last` leaves too few"
                raise NotYet(
                    f"The buffer's {stored} items can't fill this batch: {cause}, or a device has "
                    "too few."
                )
        except NotYet:
            self._pace.note_too_few_steps()
            raise
        self._key = key
        self._pace.note_sample(request.size)
        return batch

    def epoch(self, source: str, size: int, i: int) -> Batch:
        key = jax.random.wrap_key_data(self._epoch_key)
        key = jax.random.split(key)[0] if whole_number("i", i, 0) == 0 else key
        batch = self._sources.buffers[source].epoch(self._owner.states[source], key, size, i)
        self._transfers.check_rows("batch_size", len(batch.valid))
        self._epoch_key = jax.random.key_data(key)
        return batch

    def progress(self) -> Json:
        """Returns what a checkpoint keeps, as JSON data."""
        keys = [self._key.tolist(), self._epoch_key.tolist()]
        return {"keys": keys, "seed": self._seed} | self._pace.progress()

    def resume(self, progress: Json | None, has_seed: bool) -> None:
        """Goes on with any saved keys, unless the user asked for another seed than theirs."""
        saved_seed = (progress or {}).get("seed", self._seed)
        if progress and (not has_seed or self._seed == saved_seed):
            self._seed = saved_seed
            self._key, self._epoch_key = jnp.array(progress["keys"], np.uint32)
        self._pace.resume(progress)
