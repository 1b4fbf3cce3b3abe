"""The operations that read items from a state."""

import dataclasses
import functools

import chex
import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base import AnyArray, Array, PyTree
from jaxreplay._src.base.arrays import arange, int32, zeroed
from jaxreplay._src.buffer.engine import Engine, Pool, Request
from jaxreplay._src.buffer.mesh import added_up, first_env, globalized
from jaxreplay._src.buffer.native import reads
from jaxreplay._src.buffer.operations import Twin, operation
from jaxreplay._src.buffer.state import State
from jaxreplay._src.compute import draws
from jaxreplay._src.rings import Position
from jaxreplay._src.samplers.base import Draw
from jaxreplay._src.samplers.by_env import draw_from
from jaxreplay._src.steps import Batch, Index
from jaxreplay._src.steps.batch import importance_weights
from jaxreplay._src.storage import StoredSteps
from jaxreplay._src.views.base import View
from jaxreplay._src.views.transitions import NStepView

_LARGEST_BLANKED = 1024

# `(first, last, ended)`, each `[B]`. For a step that isn't stored, they are 0, -1 and false.
EpisodeSpan = tuple[Array, Array, Array]


def batch_at(
    steps: StoredSteps,
    view: View,
    at: Position,
    valid: Array,
    probability: Array,
    *,
    key: Array | None = None,
    n_step: AnyArray | None = None,
    check_complete: bool = False,
) -> Batch:
    """Reads the items that start at `at`, with weight 1, and zeros in the invalid rows."""
    chex.assert_rank(valid, 1)
    chex.assert_equal_shape([*at, valid, probability])
    key = None if key is None else jax.random.fold_in(key, 1)
    if n_step is None:
        item = view.read(steps, at, key)
    else:
        assert isinstance(view, NStepView)
        valid &= (n_step >= 1) & (n_step <= view.n_step)  # A traced one can't be refused.
        item = view.read(steps, at, key, jnp.maximum(n_step, 1))
    if check_complete:
        valid &= item.complete
    data = steps.schema.step(item.data)
    episode = steps.marks(at).episode if steps.schema.knows_episodes else None
    attributes = {"data": data, "probability": probability, "episode": episode, **item.extras}

    def blank(leaf: Array) -> Array:
        # Pixels can't be NaN or out of range, and zeroing them would cost one more pass.
        is_image = leaf.dtype == jnp.uint8 and leaf[0].size > _LARGEST_BLANKED
        return leaf if is_image else zeroed(valid, leaf)

    index = Index(jnp.where(valid, at.env, -1), jnp.where(valid, steps.ring.t(at), 0))
    weight = valid.astype(jnp.float32)
    # Otherwise a GPU might repeat a gather after the next write, and copy the storage to do so.
    attributes = steps.ring.platform.computed_once(jax.tree.map(blank, attributes))
    before = view.starts(steps.schema.fields).before
    return Batch(index=index, valid=valid, weight=weight, _before=before, **attributes)


def _draw(engine: Engine, state: State, key: Array, request: Request) -> tuple[Draw, Array]:
    """Also returns the key that it used. On a mesh, each device has its own."""
    if engine.mesh_axes:
        key = jax.random.fold_in(key, lax.axis_index(engine.mesh_axes))
    sampler, items = engine.sampler_for(request.pool), engine.items(state, request.pool)
    return sampler.draw(state.sampler_state, items, key, request.size, request.replace), key


@operation()
def arrivals(engine: Engine, state: State, key: Array, request: Request) -> PyTree:
    """Returns `Draw.arrival` for the rows that `sample` draws with the same arguments."""
    return _draw(engine, state, key, request)[0].arrival


def _from_pool(engine: Engine, state: State, key: Array, request: Request) -> Batch:
    pool, size, n_step = request.pool, engine.per_device("batch_size", request.size), request.n_step
    if engine.mesh and n_step is not None and n_step.ndim:
        n_step = lax.dynamic_slice_in_dim(n_step, lax.axis_index(engine.mesh_axes) * size, size)
    (at, valid, chance, _), key = _draw(engine, state, key, dataclasses.replace(request, size=size))
    view = pool.view or engine.view
    batch = batch_at(engine.steps(state), view, at, valid, chance, key=key, n_step=n_step)
    # On a mesh, even uniform draws need weights, since devices may hold unequal numbers of items.
    if (beta := engine.sampler_for(pool).beta) is not None or engine.mesh:
        beta = next(x for x in (request.beta, beta, 1.0) if x is not None)
        # From the draw where possible, since going by the batch costs a GPU one more kernel.
        valid = valid if n_step is None else batch.valid
        weight = importance_weights(chance, valid, beta, engine.mesh_axes)
        batch = dataclasses.replace(batch, weight=weight)
    return globalized(engine, state, batch, pool)


def _from_envs(engine: Engine, state: State, key: Array, request: Request) -> Batch:
    """On a mesh, each device draws the rows of its own envs, which are then dealt out evenly."""
    pool, first = request.pool, first_env(engine) if engine.mesh else 0
    engine.per_device("batch_size", request.size)
    items, env = engine.items(state, pool), jnp.asarray(pool.env)
    drawn, view = draw_from(items, env, first, key, request.replace), pool.view or engine.view
    batch = batch_at(engine.steps(state), view, *drawn[:3], key=key, n_step=request.n_step)
    if request.beta is not None:
        weight = importance_weights(drawn.probability, batch.valid, request.beta, engine.mesh_axes)
        batch = dataclasses.replace(batch, weight=weight)
    batch = globalized(engine, state, batch, None)
    return added_up(engine, batch, scatter=True) if engine.mesh else batch


@operation(is_read=True, twin=Twin("sample", reads.sample))
def sample_pool(engine: Engine, state: State, key: Array, request: Request) -> Batch:
    return _from_pool(engine, state, key, request)


@operation(is_read=True, on_mesh="any rows")
def sample_envs(engine: Engine, state: State, key: Array, request: Request) -> Batch:
    return _from_envs(engine, state, key, request)


def sample(engine: Engine, state: State, key: Array, request: Request) -> Batch:
    return (sample_pool if request.pool.env is None else sample_envs)(engine, state, key, request)


@operation(twin=Twin("sample", reads.sample_next))
def sample_next(
    engine: Engine, state: State, key_data: Array, request: Request
) -> tuple[Array, Batch, Array]:
    """For a loop on one device. Returns the next key, a batch, and `[items, all rows valid]`."""
    next_key, key = jax.random.split(jax.random.wrap_key_data(key_data))
    batch = (_from_pool if request.pool.env is None else _from_envs)(engine, state, key, request)
    items = engine.items(state, Pool(request.pool.view))
    return jax.random.key_data(next_key), batch, jnp.stack([items.total, int32(batch.valid.all())])


@operation(is_read=True)
def get(
    engine: Engine,
    state: State,
    index: Index,
    view: View | None,
    n_step: AnyArray | None = None,
    key: Array | None = None,
) -> Batch:
    """With a `key`, it reads the items as `sample` would, and so may relabel them."""
    steps, (at, stored) = engine.steps(state), state.ring.locate(index.env, index.t)
    read = functools.partial(batch_at, steps, key=key, n_step=n_step)
    if view is None:
        items = engine.items(state)
        probability = engine.sampler.probability(state.sampler_state, items, at)
        batch = read(engine.view, at, stored & items.contains(at), probability)
    else:
        start, zero = view.start_of(steps, at), jnp.zeros(stored.shape, jnp.float32)
        batch = read(view, start, stored, zero, check_complete=True)
    return globalized(engine, state, batch)


@operation(is_read=True)
def episode_span(engine: Engine, state: State, index: Index) -> EpisodeSpan:
    state.schema.require_flags("`episode_span`")
    steps = engine.steps(state)
    ring, (at, stored) = steps.ring, steps.ring.locate(index.env, index.t)
    last = ring.later(at, steps.run_length(at, ring.length) - 1)
    first = jnp.where(stored, ring.t(steps.earliest_of_episode(at)), 0)
    found = first, jnp.where(stored, ring.t(last), -1), stored & steps.marks(last).done
    return ring.platform.computed_once(found)


@operation(is_read=True, on_mesh="any rows")
def epoch(engine: Engine, state: State, key: Array, i: AnyArray, *, size: int) -> Batch:
    items = engine.items(state)
    before, total = jnp.int32(0), items.total
    if engine.mesh:  # Every device shuffles the items of all, and reads those that it stores.
        engine.per_device("batch_size", size)
        counts = lax.all_gather(total, engine.mesh_axes)
        before = (jnp.cumsum(counts, dtype=jnp.int32) - counts)[lax.axis_index(engine.mesh_axes)]
        total = counts.sum(dtype=jnp.int32)
    # Clipped first, so that a batch far past the end can't overflow into range.
    position = jnp.clip(i, -1, total // size + 1) * size + arange(size)
    valid = (position >= 0) & (position < total)
    rank = draws.shuffled(key, jnp.where(valid, position, 0), total, items.ring.platform) - before
    valid &= (rank >= 0) & (rank < items.total)
    at = items.nth(jnp.where(valid, rank, 0))
    probability = jnp.full(size, 1 / jnp.maximum(total, 1).astype(jnp.float32))
    view_key = jax.random.fold_in(key, i)
    batch = batch_at(engine.steps(state), engine.view, at, valid, probability, key=view_key)
    batch = globalized(engine, state, batch, None)
    return added_up(engine, batch, scatter=True) if engine.mesh else batch
