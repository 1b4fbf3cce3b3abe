"""The compiled functions that read items from a state. Their inputs have been checked."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxreplay._src.base import draws
from jaxreplay._src.base.arrays import arange, zeroed
from jaxreplay._src.base.batch import Batch, Index, importance_weights
from jaxreplay._src.base.compiling import compiled
from jaxreplay._src.base.types import Scalar
from jaxreplay._src.buffer.state import Config, State
from jaxreplay._src.rings.ring import Position
from jaxreplay._src.samplers.uniform import Uniform
from jaxreplay._src.storage.storage import StoredSteps
from jaxreplay._src.views.base import View

_LARGEST_BLANKED = 1024


def batch_at(
    steps: StoredSteps,
    view: View,
    at: Position,
    valid: jax.Array,
    probability: jax.Array,
    *,
    key: jax.Array | None = None,
    check_complete: bool = False,
) -> Batch:
    """The items that begin `at`, with weight 1, and filler in the rows that are not valid."""
    item = view.read(steps, at, None if key is None else jax.random.fold_in(key, 1))
    if check_complete:
        valid &= item.complete
    config = {
        "data": steps.schema.step(item.data),
        "probability": probability,
        "episode": steps.marks(at).episode if steps.schema.knows_episodes else None,
        **item.extras,
    }

    def blank(leaf: jax.Array) -> jax.Array:
        # Pixels are harmless whatever they show, and blanking them would cost one more pass.
        is_image = leaf.dtype == jnp.uint8 and leaf[0].size > _LARGEST_BLANKED
        return leaf if is_image else zeroed(valid, leaf)

    index = Index(jnp.where(valid, at.env, -1), jnp.where(valid, steps.ring.t(at), 0))
    weight = valid.astype(jnp.float32)
    # Or a GPU might gather some of it again after the next write, and copy the storage to do so.
    config = steps.ring.platform.computed_once(jax.tree.map(blank, config))
    return Batch(index=index, valid=valid, weight=weight, **config)


@compiled(1, 2)
def sample(
    config: Config, size: int, replace: bool, state: State, key: jax.Array, beta: Scalar | None
) -> Batch:
    sampler, state = config.sampler, state.unpacked()
    at, valid, probability = sampler.draw(state.masses, config.items(state), key, size, replace)
    batch = batch_at(config.steps(state), config.view, at, valid, probability, key=key)
    if not sampler.uses_priorities:
        return batch
    weight = importance_weights(probability, valid, sampler.default_beta if beta is None else beta)
    return dataclasses.replace(batch, weight=weight)


@compiled(1, 2)
def sample_through(
    config: Config, size: int, replace: bool, state: State, key: jax.Array, view: View
) -> Batch:
    items = config.items(state, view)
    at, valid, probability = Uniform().draw(None, items, key, size, replace)
    return batch_at(config.steps(state), view, at, valid, probability, key=key)


@compiled()
def get(config: Config, state: State, index: Index) -> Batch:
    state = state.unpacked()
    items = config.items(state)
    at, stored = state.ring.locate(index.env, index.t)
    probability = config.sampler.probability(state.masses, items, at)
    return batch_at(config.steps(state), config.view, at, stored & items.contains(at), probability)


@compiled()
def get_through(config: Config, state: State, index: Index, view: View) -> Batch:
    steps = config.steps(state)
    at, stored = steps.ring.locate(index.env, index.t)
    probability = jnp.zeros(stored.shape, jnp.float32)
    return batch_at(steps, view, view.start_of(steps, at), stored, probability, check_complete=True)


@compiled(1)
def epoch(
    config: Config,
    size: int,
    state: State,
    key: jax.Array,
    i: jax.Array,
    among: tuple[jax.Array, jax.Array] | None = None,
) -> Batch:
    """`among` puts this state's items in a larger pass: the number before them, and in all."""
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
