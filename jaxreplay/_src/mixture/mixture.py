"""Several buffers sampled as one."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import inputs
from jaxreplay._src.base.arrays import count, select, structure, take
from jaxreplay._src.base.batch import Batch, Index, importance_weights
from jaxreplay._src.base.compiling import compiled
from jaxreplay._src.base.schema import path_of, show
from jaxreplay._src.base.settings import boolean, normalize, real_number, settings, static
from jaxreplay._src.base.types import Scalar
from jaxreplay._src.buffer import checks, ordering
from jaxreplay._src.buffer.buffer import Buffer
from jaxreplay._src.buffer.state import State
from jaxreplay._src.mixture.shares import divide
from jaxreplay._src.views.base import View

States = Mapping[str, State]


@settings
class Mixture:
    """Samples from a dict of buffers, given a dict of their states. Add to each buffer directly.

    A row's `index.source` is the position of its buffer in `buffers`. `probability` is the chance
    that a row of the batch is this item, and `weight` follows from it over the whole mixture.

    Attributes:
      buffers: a dict of `Buffer`s whose batches have the same structure, shapes and dtypes.
      shares: a dict of numbers. Each buffer then fills its fixed part of every batch, interleaved,
        and the rows of an empty one are invalid. If some share is too small for one row, the parts
        are rounded at random. Without it the buffers are one pool, drawn from by their counts of
        items or, if they are all `Prioritized`, by priority mass.

    >>> buffers = {"demos": jaxreplay.Buffer(10), "online": jaxreplay.Buffer(1000)}
    >>> states = {name: b.add(b.init(0), len(name)) for name, b in buffers.items()}
    >>> mixture = jaxreplay.Mixture(buffers, shares={"demos": 0.5, "online": 0.5})
    >>> batch = mixture.sample(states, jax.random.key(0), 4)
    >>> batch.data.tolist(), batch.index.source.tolist()
    ([5, 6, 5, 6], [0, 1, 0, 1])
    """

    buffers: Mapping[str, Buffer]
    shares: Any = static(default=None)
    # JAX sorts a dict's keys, so the order in which the buffers were given is kept apart.
    _names: tuple[str, ...] = static(init=False, repr=False)

    def __post_init__(self) -> None:
        buffers = self.buffers
        is_dict = isinstance(buffers, Mapping) and len(buffers) > 0
        if not is_dict or not all(isinstance(each, Buffer) for each in buffers.values()):
            raise ValueError(
                f"`buffers` must be a dict of `Buffer`s by name, got {buffers!r:.200}."
            )
        normalize(self, buffers=dict(buffers), _names=tuple(buffers))
        forms = {name: each.view.form for name, each in buffers.items()}
        if len(set(forms.values())) > 1:
            raise ValueError(
                f"{', and '.join(f'`{name}` gives {form}' for name, form in forms.items())}. One "
                "batch can't hold both: give the buffers views of the same kind and size."
            )
        if self.shares is not None:
            normalize(self, shares=self._parsed_shares())
        elif len({each.sampler.uses_priorities for each in buffers.values()}) > 1:
            raise ValueError(
                "One pool can't weigh the counts of a `Uniform` buffer against the masses of a "
                "`Prioritized` one. Give all buffers the same kind of sampler, or pass `shares`."
            )

    def _parsed_shares(self) -> tuple[tuple[str, float], ...]:
        shares = dict(self.shares) if isinstance(self.shares, Mapping) else self.shares
        if isinstance(shares, tuple) and all(isinstance(pair, tuple) for pair in shares):
            shares = dict(shares)
        if not isinstance(shares, dict) or set(shares) != set(self._names):
            raise ValueError(
                f"`shares` must be a dict with a number for each of {self._names}, got {shares!r}."
            )
        if any(isinstance(share, jax.core.Tracer) for share in shares.values()):
            raise ValueError(
                "`shares` decide shapes, so they can't be traced. Pass Python numbers."
            )
        parsed = tuple((n, float(real_number(f"shares[{n!r}]", shares[n]))) for n in self._names)
        if not any(share for _, share in parsed):
            raise ValueError("`shares` are all zero. Give at least one buffer a share.")
        return parsed

    def _members(self, states: States) -> list[tuple[Buffer, State]]:
        if not isinstance(states, Mapping) or set(states) != set(self._names):
            found = tuple(states) if isinstance(states, Mapping) else type(states).__name__
            raise ValueError(f"`states` must be a dict with the keys {self._names}, got {found}.")
        members = [(self.buffers[name], states[name]) for name in self._names]
        for buffer, state in members:
            buffer._check(state)
        return members

    def _noted(self, states: States, batch: Batch) -> Batch:
        for state in states.values():
            ordering.noted(state, batch)
        return batch

    def sample(
        self,
        states: States,
        key: jax.Array,
        batch_size: int,
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        view: View | None = None,
    ) -> Batch:
        """As `Buffer.sample`.

        `beta` defaults to that of the first `Prioritized` buffer. If all are `Uniform` it defaults
        to 0, for weights of 1: fixed shares are usually meant to bias the batch.
        """
        self._members(states)
        size, replace = checks.batch_size(batch_size), boolean("replace", replace)
        options = (checks.key(key), checks.beta(beta), checks.optional_view(view))
        batch = _sample(self, size, replace, dict(states), *options)
        return self._noted(states, batch)

    def get(self, states: States, index: Index, *, view: View | None = None) -> Batch:
        """As `Buffer.get`. `probability` is at the exact `shares`, which a batch may round."""
        self._members(states)
        index, view = inputs.index(index, of_mixture=True), checks.optional_view(view)
        return self._noted(states, _get(self, dict(states), index, view))

    def update_priorities(
        self, states: States, index: Index, priority: Any, *, mask: Any = None
    ) -> dict[str, State]:
        """As `Buffer.update_priorities`, for a new dict of states."""
        index, members = inputs.index(index, of_mixture=True), self._members(states)
        return {
            name: buffer.update_priorities(state, _index_of(index, source), priority, mask=mask)
            for source, (name, (buffer, state)) in enumerate(zip(self._names, members, strict=True))
        }

    def num_items(self, states: States) -> jax.Array:
        """How many items are drawable in all the buffers."""
        return count(
            jnp.stack([buffer.num_items(state) for buffer, state in self._members(states)])
        )


def _index_of(index: Index, source: int) -> Index:
    return Index(jnp.where(index.source == source, index.env, -1), index.t)


def _totals(mixture: Mixture, states: States, view: View | None) -> jax.Array:
    """`[buffers]`, the count or the priority mass of each."""
    return jnp.stack([b._parts.total(state, view) for b, state in mixture._members(states)])


def _fractions(totals: jax.Array) -> jax.Array:
    return totals / jnp.where(totals.sum() > 0, totals.sum(), 1)


def _alike(mixture: Mixture, batches: list[Batch]) -> list[Batch]:
    """The batches, which must have one form, but for `episode`, which is kept if all know it."""
    if any(batch.episode is None for batch in batches):
        batches = [dataclasses.replace(batch, episode=None) for batch in batches]

    def form(batch: Batch) -> dict[str, str]:
        leaves = jax.tree.leaves_with_path(batch)
        return {show(path_of(keys)): f"{x.dtype}{list(x.shape[1:])}" for keys, x in leaves}

    first = form(batches[0])
    for name, batch in zip(mixture._names, batches, strict=True):
        other = form(batch)
        if other != first or structure(batch) != structure(batches[0]):
            differences = [
                f"`{path}` is {first.get(path, 'absent')} and {other.get(path, 'absent')}"
                for path in first | other
                if first.get(path) != other.get(path)
            ]
            raise ValueError(
                f"The batches of `{mixture._names[0]}` and `{name}` can't be mixed: "
                f"{'; '.join(differences) or 'their steps are in different containers'}. Give "
                "the buffers examples and views of the same form."
            )
    return batches


def _joined(mixture: Mixture, batches: list[Batch], row: Any) -> Batch:
    """Those rows of the batches, when laid end to end."""
    batches = _alike(mixture, batches)
    return jax.tree.map(lambda *leaves: take(jnp.concatenate(leaves), row), *batches)


def _chosen(mixture: Mixture, batches: list[Batch], source: jax.Array) -> Batch:
    """Each row from the batch of its source."""
    chosen, *others = _alike(mixture, batches)
    for i, batch in enumerate(others, 1):
        chosen = select(source == i, batch, chosen)
    return chosen


def _rescaled(batch: Batch, source: jax.Array, fractions: jax.Array) -> Batch:
    source = jnp.where(batch.valid, source, 0)
    index = dataclasses.replace(batch.index, source=source)
    probability = batch.probability * take(fractions, source)
    return dataclasses.replace(batch, index=index, probability=probability)


def _earliest(batches: list[Batch], times: list[jax.Array]) -> jax.Array:
    """The rows, of batches drawn without replacement, that successive draws from the pool give."""
    valid = jnp.concatenate([batch.valid for batch in batches])
    time = jnp.minimum(jnp.concatenate(times), jnp.finfo(jnp.float32).max)
    return jax.lax.top_k(-jnp.where(valid, time, jnp.inf), len(times[0]))[1]


@compiled(1, 2)
def _sample(
    mixture: Mixture,
    size: int,
    replace: bool,
    states: States,
    key: jax.Array,
    beta: Scalar | None,
    view: View | None,
) -> Batch:
    members = mixture._members(states)
    *keys, own_key = jax.random.split(key, len(members) + 1)

    def draw(i: int, rows: int) -> Batch:
        return members[i][0].sample(members[i][1], keys[i], rows, replace=replace, view=view)

    if mixture.shares is not None:
        most, source, rank, fractions = divide([s for _, s in mixture.shares], size, own_key)
        # A buffer with no rows draws a spare one, so that its form is checked all the same.
        sizes = [max(rows, 1) for rows in most]
        batches = [draw(i, rows) for i, rows in enumerate(sizes)]
        starts = jnp.asarray(np.cumsum([0, *sizes]), jnp.int32)
        batch = _joined(mixture, batches, take(starts, source) + rank)
    else:
        batches = [draw(i, size) for i in range(len(members))]
        fractions = _fractions(_totals(mixture, states, view))
        if replace:
            source = jax.random.categorical(own_key, jnp.log(fractions), shape=(size,))
            source = source.astype(jnp.int32)
            batch = _chosen(mixture, batches, source)
        else:
            times = [
                buffer._parts.arrivals(state, view, key, size)
                for (buffer, state), key in zip(members, keys, strict=True)
            ]
            row = _earliest(batches, times)
            source, batch = row // size, _joined(mixture, batches, row)

    batch = _rescaled(batch, source, fractions)
    if beta is None:
        prioritized = (b.sampler for b, _ in members if b.sampler.uses_priorities and view is None)
        beta = next((sampler.default_beta for sampler in prioritized), 0.0)
    return dataclasses.replace(
        batch, weight=importance_weights(batch.probability, batch.valid, beta)
    )


@compiled()
def _get(mixture: Mixture, states: States, index: Index, view: View | None) -> Batch:
    members = enumerate(mixture._members(states))
    batches = [buffer.get(state, _index_of(index, i), view=view) for i, (buffer, state) in members]
    if mixture.shares is None:
        totals = _totals(mixture, states, None)
    else:
        totals = jnp.asarray([share for _, share in mixture.shares], jnp.float32)
    assert index.source is not None
    return _rescaled(_chosen(mixture, batches, index.source), index.source, _fractions(totals))
