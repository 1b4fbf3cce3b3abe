"""The compiled functions that join batches from several buffers into one.

Each buffer's engine draws its own rows. They are joined in a function of their own, since that
needs automatic mesh axes, and a sharded engine needs its mesh as it is.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import AnyArray, Array, Scalar, pytree, static
from jaxreplay._src.base.arrays import arange, count, structure, take
from jaxreplay._src.base.display import array_type, differences
from jaxreplay._src.buffer import Engine, Pool, Request, State, reading, summaries
from jaxreplay._src.compute import compiled, draws
from jaxreplay._src.mixture.shares import divide, most_rows
from jaxreplay._src.steps import Batch, Index, path_of, show
from jaxreplay._src.steps.batch import ABSENT, importance_weights, with_notes_of
from jaxreplay._src.views.base import View

T = TypeVar("T")
Shares = tuple[float, ...] | None
# For each buffer: its batch, its mass on each device, and any arrival times.
Drawn = tuple[list[Batch], list[Array], list[Array]]


@pytree
class Member:
    name: str = static()
    engine: Engine
    state: State

    def __iter__(self) -> Iterator[Any]:
        return iter((self.name, self.engine, self.state))


def index_of(index: Index, source: int) -> Index:
    """Returns an index into one buffer, in which the rows of the others are invalid."""
    return with_notes_of(index, Index(jnp.where(index.source == source, index.env, -1), index.t))


def betas_of(members: list[Member], pool: Pool) -> list[Scalar]:
    """The default `beta` of each buffer that draws from `pool` by mass."""
    return [beta for m in members if (beta := m.engine.sampler_for(pool).beta) is not None]


def _totals(members: list[Member], pool: Pool) -> list[Array]:
    return [summaries.total_mass(member.engine, member.state, pool) for member in members]


def _alike(members: list[Member], batches: list[Batch]) -> list[Batch]:
    """Checks that the batches match. `episode` is dropped unless all of them have it."""
    if any(batch.episode is None for batch in batches):
        batches = [dataclasses.replace(batch, episode=ABSENT) for batch in batches]

    def types(batch: Batch) -> dict[str, str]:
        leaves = jax.tree_util.tree_leaves_with_path(batch)
        return {show(path_of(keys)): array_type(leaf, skip=1) for keys, leaf in leaves}

    for member, batch in zip(members, batches, strict=True):
        found = differences(types(batches[0]), types(batch), "`{}` is {} and {}")
        if found or structure(batch) != structure(batches[0]):
            raise ValueError(
                f"The batches of `{members[0].name}` and `{member.name}` can't be mixed: "
                f"{found or 'their steps are in different containers'}. Give "
                "the buffers examples and views with the same fields, shapes and dtypes."
            )
    return batches


def _rescaled(
    members: list[Member], shares: Shares, batches: list[Batch], totals: list[Array]
) -> list[Batch]:
    """Gives the rows their `source`, and their probability within the whole mixture."""
    pooled, rescaled = sum(total.sum() for total in totals), []
    for i, batch in enumerate(_alike(members, batches)):
        engine = members[i].engine
        # A sharded buffer has divided its probabilities by its number of devices with items.
        on_device = batch.probability * count(totals[i] > 0).astype(jnp.float32)
        device = jnp.maximum(batch.index.env, 0) // (engine.num_envs // engine.num_shards)
        in_pool = take(totals[i], device) / jnp.where(pooled > 0, pooled, 1)
        of_device = shares[i] / sum(shares) / len(totals[i]) if shares else in_pool
        probability = on_device * of_device
        index = dataclasses.replace(batch.index, source=i * batch.valid.astype(jnp.int32))
        rescaled.append(dataclasses.replace(batch, index=index, probability=probability))
    return rescaled


def _rows(batches: list[T], row: Array) -> T:
    """Takes rows from the batches laid end to end."""
    return jax.tree.map(lambda *leaves: take(jnp.concatenate(leaves), row), *batches)


def _from_own_source(reads: list[T], source: Array) -> T:
    """Takes each row from the read of its own buffer."""
    # Every buffer's row is invalid for an unknown source, so any of them will do.
    return _rows(reads, jnp.clip(source, 0, len(reads) - 1) * len(source) + arange(len(source)))


@compiled(3, 4)
def _by_shares(
    members: list[Member], drawn: Drawn, key: Array, shares: tuple[float, ...], size: int
) -> Batch:
    batches, totals, _ = drawn
    source, rank, fractions = divide(shares, size, key)
    sizes = [len(batch.valid) for batch in batches]
    if any(member.engine.num_shards > 1 for member in members):
        # The devices of a buffer take turns. Its rows may not go round evenly, so a random one
        # goes first.
        shards = take(jnp.array([m.engine.num_shards for m in members], jnp.int32), source)
        first = draws.below(draws.seeds(jax.random.fold_in(key, 1), 1).repeat(size, 1), shards)
        per_device = take(jnp.array(sizes, jnp.int32), source) // shards
        rank = (first + rank) % shards * per_device + rank // shards
    starts = jnp.asarray(np.cumsum([0, *sizes]), jnp.int32)
    return _rows(_rescaled(members, fractions, batches, totals), take(starts, source) + rank)


@compiled()
def _from_pool(members: list[Member], drawn: Drawn, key: Array) -> Batch:
    """Every device of every buffer has drawn a whole batch, and counts as a source of its own."""
    batches, totals, arrivals = drawn
    batches, total = _rescaled(members, None, batches, totals), jnp.concatenate(totals)
    size = len(batches[0].valid) // len(totals[0])
    if not arrivals:
        device = jax.random.categorical(key, jnp.log(total), shape=(size,)).astype(jnp.int32)
        return _rows(batches, device * size + arange(size))
    # Without replacement, successive draws from the pool are the rows that arrive first.
    valid = jnp.concatenate([batch.valid for batch in batches])
    time = jnp.minimum(jnp.concatenate(arrivals), jnp.finfo(jnp.float32).max)
    return _rows(batches, jax.lax.top_k(-jnp.where(valid, time, jnp.inf), size)[1])


@functools.partial(jax.jit, static_argnums=1)
def sample(members: list[Member], shares: Shares, key: Array, request: Request) -> Batch:
    *keys, own_key = jax.random.split(key, len(members) + 1)
    size, pool, beta, batches, arrivals = request.size, request.pool, request.beta, [], []
    # Which row a buffer's draw will fill isn't known yet, so such rows are read afterwards.
    if is_by_row := (n_step := request.n_step) is not None and n_step.ndim > 0:
        request = dataclasses.replace(request, n_step=None)
    for i, (member, key) in enumerate(zip(members, keys, strict=True)):
        engine, state = member.engine, member.state
        # A buffer with no share draws a spare row, so that its shapes are checked all the same.
        rows = -(-max(most_rows(shares, size)[i], 1) // engine.num_shards) if shares else size
        of_buffer = dataclasses.replace(request, size=rows * engine.num_shards)
        batches.append(reading.sample(engine, state, key, of_buffer))
        if not (shares or request.replace):
            arrivals.append(reading.arrivals(engine, state, key, request))
    args = members, (batches, _totals(members, pool), arrivals), own_key
    batch = _by_shares(*args, shares, size) if shares else _from_pool(*args)
    if is_by_row:
        read = get(members, shares, batch.index, pool.view, n_step, jax.random.fold_in(own_key, 2))
        batch = dataclasses.replace(read, probability=batch.probability * read.weight)
    beta = next(iter(betas_of(members, pool)), 0.0) if beta is None else beta
    weight = compiled()(importance_weights)(batch.probability, batch.valid, beta)
    return dataclasses.replace(batch, weight=weight)


@functools.partial(jax.jit, static_argnums=1)
def get(
    members: list[Member],
    shares: Shares,
    index: Index,
    view: View | None,
    n_step: AnyArray | None,
    key: Array | None = None,
) -> Batch:
    @compiled()
    def join(batches: list[Batch], totals: list[Array], source: Array) -> Batch:
        return _from_own_source(_rescaled(members, shares, batches, totals), source)

    assert index.source is not None
    batches = [
        reading.get(member.engine, member.state, index_of(index, i), view, n_step, key)
        for i, member in enumerate(members)
    ]
    return join(batches, _totals(members, Pool()), index.source)


@jax.jit
def episode_span(members: list[Member], index: Index) -> reading.EpisodeSpan:
    assert index.source is not None
    spans = [
        reading.episode_span(m.engine, m.state, index_of(index, i)) for i, m in enumerate(members)
    ]
    return compiled()(_from_own_source)(spans, index.source)
