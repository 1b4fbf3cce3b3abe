"""The compiled functions that read items from a state. Their inputs have been checked."""

import dataclasses

import chex
import jax
import jax.numpy as jnp

from jaxreplay._src.base import AnyArray, Array, PyTree, Scalar, pytree, static
from jaxreplay._src.base.arrays import arange, zeroed
from jaxreplay._src.buffer.config import Config, Pool
from jaxreplay._src.buffer.state import State
from jaxreplay._src.compute import compiled, draws
from jaxreplay._src.rings import Position
from jaxreplay._src.samplers.base import Draw
from jaxreplay._src.steps import Batch, Index
from jaxreplay._src.steps.batch import importance_weights
from jaxreplay._src.storage.storage import StoredSteps
from jaxreplay._src.views.base import View

_LARGEST_BLANKED = 1024

# `(first, last, ended)`, each `[B]`. For a step that isn't stored, they are 0, -1 and false.
EpisodeSpan = tuple[Array, Array, Array]


@pytree
class Request:
    """The checked arguments of `sample`, apart from the key."""

    size: int = static()
    replace: bool = static()
    beta: Scalar | None
    pool: Pool


def batch_at(
    steps: StoredSteps,
    view: View,
    at: Position,
    valid: Array,
    probability: Array,
    *,
    key: Array | None = None,
    check_complete: bool = False,
) -> Batch:
    """Reads the items that start at `at`, with weight 1, and zeros in the invalid rows."""
    chex.assert_rank(valid, 1)
    chex.assert_equal_shape([*at, valid, probability])
    item = view.read(steps, at, None if key is None else jax.random.fold_in(key, 1))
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


def _draw(config: Config, state: State, key: Array, request: Request) -> tuple[Draw, Array]:
    """Also returns the key that it used. On a mesh, each device has its own."""
    if config.mesh_axes:
        key = jax.random.fold_in(key, jax.lax.axis_index(config.mesh_axes))
    sampler, items = config.sampler_for(request.pool), config.items(state, request.pool)
    return sampler.draw(state.sampler_state, items, key, request.size, request.replace), key


@compiled()
def arrivals(config: Config, state: State, key: Array, request: Request) -> PyTree:
    """Returns `Draw.arrival` for the rows that `sample` draws with the same arguments."""
    return _draw(config, state.unpacked(), key, request)[0].arrival


@compiled()
def sample(config: Config, state: State, key: Array, request: Request) -> Batch:
    state, view = state.unpacked(), request.pool.view or config.view
    (at, valid, probability, _), key = _draw(config, state, key, request)
    batch = batch_at(config.steps(state), view, at, valid, probability, key=key)
    sampler = config.sampler_for(request.pool)
    # On a mesh, even uniform draws need weights, since devices may hold unequal numbers of items.
    if not (sampler.needs_weights or config.mesh_axes):
        return batch
    beta = sampler.default_beta if request.beta is None else request.beta
    weight = importance_weights(probability, valid, beta, config.mesh_axes)
    return dataclasses.replace(batch, weight=weight)


@compiled()
def get(config: Config, state: State, index: Index, view: View | None) -> Batch:
    state = state.unpacked()
    steps, (at, stored) = config.steps(state), state.ring.locate(index.env, index.t)
    if view is not None:
        start, zero = view.start_of(steps, at), jnp.zeros(stored.shape, jnp.float32)
        return batch_at(steps, view, start, stored, zero, check_complete=True)
    items = config.items(state)
    probability = config.sampler.probability(state.sampler_state, items, at)
    return batch_at(steps, config.view, at, stored & items.contains(at), probability)


@compiled()
def episode_span(config: Config, state: State, index: Index) -> EpisodeSpan:
    steps = config.steps(state)
    ring, (at, stored) = steps.ring, steps.ring.locate(index.env, index.t)
    last = ring.later(at, steps.run_length(at, ring.length) - 1)
    first = jnp.where(stored, ring.t(steps.earliest_of_episode(at)), 0)
    found = first, jnp.where(stored, ring.t(last), -1), stored & steps.marks(last).done
    return ring.platform.computed_once(found)


@compiled(4)
def epoch(
    config: Config,
    state: State,
    key: Array,
    i: AnyArray,
    size: int,
    among: tuple[Array, Array] | None = None,
) -> Batch:
    """If the pass covers other devices too, `among` counts the items before these, and in all."""
    items = config.items(state)
    before, total = among or (0, items.total)
    # Clipped first, so that a batch far past the end can't overflow into range.
    position = jnp.clip(i, -1, total // size + 1) * size + arange(size)
    valid = (position >= 0) & (position < total)
    rank = draws.shuffled(key, jnp.where(valid, position, 0), total, items.ring.platform) - before
    valid &= (rank >= 0) & (rank < items.total)
    at = items.nth(jnp.where(valid, rank, 0))
    probability = jnp.full(size, 1 / jnp.maximum(total, 1).astype(jnp.float32))
    view_key = jax.random.fold_in(key, i)
    return batch_at(config.steps(state), config.view, at, valid, probability, key=view_key)
