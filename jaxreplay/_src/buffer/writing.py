"""The compiled functions that change a state. Their inputs have been checked."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._src.base.arrays import arange, count, int32, put_distinct
from jaxreplay._src.base.batch import Batch, Index
from jaxreplay._src.base.compiling import REPLICATED, compiled
from jaxreplay._src.buffer.reading import batch_at
from jaxreplay._src.buffer.state import Config, State
from jaxreplay._src.rings.ring import Position, WritePlan


def _follow(config: Config, state: State, write: WritePlan, priority: jax.Array | None) -> State:
    """Brings the cursors, the list of starts and the sampler up to date with stored steps."""
    starts = config.view.starts
    state = dataclasses.replace(state, ring=write.after)
    steps = config.steps(state)
    completed = starts.completed(write)
    completed = completed._replace(mask=completed.mask & write.survives(completed.offset))
    listed = state.listed
    if listed is not None:
        most_evicted = max(write.num_rows, steps.storage.most_evicted_early(write.num_rows))
        listed = listed.updated(write, completed, min(most_evicted, config.length))
    masses, rejected = config.sampler.admit(state.masses, steps, write, completed, priority)
    state = dataclasses.replace(state, listed=listed, masses=masses)
    lost = starts.lost_episodes(write)
    return state.counted(rejected_priorities=rejected, lost_episodes=lost).packed()


def _as_rows(config: Config, num_axes: int, inputs: Any) -> Any:
    """StorageArrays whose first `num_axes` axes are `[T, E]` less any of size 1, led by both."""

    def reshape(leaf: jax.Array) -> jax.Array:
        num_rows = math.prod(leaf.shape[:num_axes]) // config.num_envs
        return leaf.reshape(num_rows, config.num_envs, *leaf.shape[num_axes:])

    return jax.tree.map(reshape, inputs)


def _refused(config: Config, state: State, leaves: list[jax.Array], keep: jax.Array) -> jax.Array:
    write = WritePlan.plan(state.ring, keep, jnp.zeros_like(keep), None, config.view.starts.stride)
    return keep & ~config.storage(state).has_room(state.arrays, leaves, write)


@compiled(1)
def refused(
    config: Config, num_axes: int, state: State, leaves: list[jax.Array], mask: jax.Array
) -> jax.Array:
    """`[T, E]`, the steps for which a buffer that doesn't overwrite has no room."""
    return _refused(config, state.unpacked(), *_as_rows(config, num_axes, (leaves, mask)))


@compiled(1, out_specs=lambda config, num_axes, state, *_: state)
def extend(
    config: Config,
    num_axes: int,
    state: State,
    leaves: list[jax.Array],
    mask: jax.Array | None,
    truncate: jax.Array | None,
    priority: jax.Array | None,
) -> State:
    leaves, mask, truncate, priority = _as_rows(
        config, num_axes, (leaves, mask, truncate, priority)
    )
    state = state.unpacked()
    storage = config.steps(state).storage
    keep = jnp.ones(leaves[0].shape[:2], bool) if mask is None else mask
    if not config.overwrite:
        no_room = _refused(config, state, leaves, keep)
        keep, truncate = keep & ~no_room, no_room if truncate is None else truncate | no_room
        state = state.counted(dropped_steps=count(no_room))
    done = storage.flag(leaves, "terminated", keep) | storage.flag(leaves, "truncated", keep)
    write = WritePlan.plan(state.ring, keep, done, truncate, config.view.starts.stride)
    arrays, write, unshared = storage.write(state.arrays, leaves, write)
    state = dataclasses.replace(state, arrays=arrays).counted(unshared_steps=unshared)
    return _follow(config, state, write, priority)


@compiled(out_specs=lambda config, state, *_: state)
def truncate(config: Config, state: State, mask: jax.Array | None) -> State:
    state = state.unpacked()
    cut = jnp.broadcast_to(True if mask is None else mask, (1, config.num_envs))
    no_step = cut & (state.ring.size[None] < 0)  # All false, but every write must wait for `mask`.
    write = WritePlan.plan(state.ring, no_step, no_step, cut, config.view.starts.stride)
    arrays = config.storage(state).mark_cuts(state.arrays, write)
    return _follow(config, dataclasses.replace(state, arrays=arrays), write, None)


@compiled(out_specs=lambda config, state, *_: state)
def update_priorities(
    config: Config, state: State, index: Index, priority: jax.Array, mask: jax.Array | None
) -> State:
    state = state.unpacked()
    at, stored = state.ring.locate(index.env, index.t)
    wanted = index.env != -1 if mask is None else (index.env != -1) & mask
    items = config.items(state)
    masses, rejected = config.sampler.update(state.masses, items, at, priority, wanted & stored)
    state = dataclasses.replace(state, masses=masses)
    stale = count(wanted & ~stored)
    return state.counted(stale_updates=stale, rejected_priorities=rejected).packed()


def _last_at_each_place(at: Position, mask: jax.Array, length: int) -> jax.Array:
    """`mask`, less every entry whose place a later entry names too."""
    place = jnp.where(mask, at.env * length + at.slot, -1).ravel()
    place, order = lax.sort((place, arange(place.size)), num_keys=2)
    is_last = jnp.append(place[1:] != place[:-1], True)
    return mask & put_distinct(mask.ravel(), (order,), is_last, np.True_).reshape(mask.shape)


@compiled(out_specs=lambda config, state, *_: state)
def write_back(
    config: Config,
    state: State,
    index: Index,
    values: dict[str, dict[int, jax.Array]],
    mask: jax.Array | None,
) -> State:
    """`values` holds each field's leaves by position, led by `[B, L]`. `mask` is `[B, 1 or L]`."""
    state = state.unpacked()
    steps, arrays = config.steps(state), state.arrays
    at, stored = state.ring.locate(index.env, index.t)
    wanted = (index.env != -1)[:, None] if mask is None else (index.env != -1)[:, None] & mask
    for name, leaves in values.items():
        width = next(iter(leaves.values())).shape[1]
        length = at.age if config.view.crosses_episodes else steps.run_length(at, width)
        window = state.ring.window(at, width)
        writes = wanted[:, :width] & stored[:, None] & (arange(width)[None] < length[:, None])
        writes = _last_at_each_place(window, writes, config.length)
        arrays = steps.storage.rewrite(arrays, name, leaves, window, writes)
    stale = count(wanted.any(1) & ~stored)
    return dataclasses.replace(state, arrays=arrays).counted(stale_updates=stale).packed()


@compiled(out_specs=lambda config, state, _: (state, REPLICATED))
def pop(config: Config, state: State, after_reads: jax.Array | None) -> tuple[State, Batch]:
    state = state.unpacked()
    ring, items, steps = state.ring, config.items(state), config.steps(state)
    env, has_item = arange(config.num_envs), items.counts > 0
    at = ring.at(env, items.age(env, jnp.zeros_like(env)))
    probability = config.sampler.probability(state.masses, items, at)
    batch = batch_at(steps, config.view, at, has_item, probability)

    # Steps that no item can start at any more are freed even if there was no item, or a queue
    # could fill up with them for good.
    next_start = items.age(env, jnp.ones_like(env))
    size = jnp.where(items.counts > 1, next_start, config.view.starts.oldest_waiting(ring))
    # These terms are always true. They make the masses' write wait for the reads of them.
    removed = has_item & (probability >= 0) & (True if after_reads is None else after_reads)
    state = dataclasses.replace(
        state,
        ring=dataclasses.replace(ring, size=size),
        listed=state.listed and state.listed.without_oldest(ring, int32(has_item)),
        masses=config.sampler.remove(state.masses, steps, at, removed),
    )
    return state.packed(), batch
