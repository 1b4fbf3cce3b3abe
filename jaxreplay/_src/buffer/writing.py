"""Creates a state, and has the operations that change one.

Each takes `reads`, the earlier reads of the state that its writes must wait for.
"""

import contextlib
import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._src.base import AnyArray, Array, PyTree
from jaxreplay._src.base.arrays import arange, count, int32, put_distinct, take
from jaxreplay._src.base.jax_internals import explicit_mesh, on_one_device, without_mesh
from jaxreplay._src.buffer import routing
from jaxreplay._src.buffer.engine import Engine
from jaxreplay._src.buffer.mesh import globalized, sharded_state
from jaxreplay._src.buffer.native import writes
from jaxreplay._src.buffer.operations import Twin, all_reads, operation, sampler_reads
from jaxreplay._src.buffer.reading import batch_at
from jaxreplay._src.buffer.state import State
from jaxreplay._src.compute import after
from jaxreplay._src.compute.compiling import REPLICATED
from jaxreplay._src.compute.platforms import Platform, platform_of
from jaxreplay._src.kernel.pages import on_huge_pages
from jaxreplay._src.rings import Position, WritePlan
from jaxreplay._src.steps import FLAGS, Batch, Index, Picked, Rows, Schema, functions_of
from jaxreplay._src.storage.part import results_of_write


def _empty_state(engine: Engine, schema: Schema, platform: Platform, target: str | None) -> State:
    """With a build of the kernel as `target`, the large arrays are on huge pages."""
    state = engine.empty_state(schema, platform)
    large = enumerate(array for _, array in state.large_arrays())
    moved = {id(x): on_huge_pages(x, i, target) for i, x in large} if target else {}
    return jax.tree.map(lambda leaf: moved.get(id(leaf), leaf), state)


def init(engine: Engine, schema: Schema, device: jax.Device | None) -> State:
    if engine.mesh:
        return sharded_state(engine, schema)
    placed: PyTree = {"out_shardings": on_one_device(device)} if device else {}
    create = jax.jit(_empty_state, static_argnums=(1, 2, 3), **placed)
    with without_mesh() if device else contextlib.nullcontext():
        platform = platform_of(device)
        state = create(engine, schema, platform, routing.target_for_init(platform))
    # Unless it is replicated on an explicit mesh, `scan` can't carry it under `vmap`.
    return state if device or explicit_mesh() is None else jax.reshard(state, REPLICATED)


def _after_storing(engine: Engine, state: State, plan: WritePlan, priority: Array | None) -> State:
    """Updates the cursors, the list of starts and the sampler, once the steps are stored."""
    starts = engine.starts
    state = dataclasses.replace(state, ring=plan.after)
    steps = engine.steps(state)
    completed, oldest = starts.completed(plan), starts.oldest(steps)
    is_stored = plan.at(completed.offset).age <= oldest[None]
    completed = completed._replace(mask=completed.mask & is_stored)
    evicted_early = steps.storage.most_evicted_early(plan.num_rows)
    if number := min(evicted_early + starts.before, engine.length):
        expired = plan.after.each_env(oldest[None] + arange(1, number + 1)[:, None])
        completed = completed._replace(expired=expired)
    listed = state.listed
    if listed is not None:
        most_expired = max(plan.num_rows, evicted_early) + starts.before
        listed = listed.updated(plan, completed, oldest, min(most_expired, engine.length))
    sampler_state, counts = engine.sampler.add(
        state.sampler_state, steps, plan, completed, priority
    )
    state = dataclasses.replace(state, listed=listed, sampler_state=sampler_state)
    lost = count(plan.lost) if starts.loses_episodes else None
    return state.counted(lost_episodes=lost, **counts or {})


def _refused(engine: Engine, state: State, leaves: list[Array], keep: Array) -> Array:
    never = jnp.zeros_like(keep)
    plan = WritePlan.plan(state.ring, keep, engine.starts.stride, never, never)
    return keep & ~engine.storage(state).has_room(state.arrays, leaves, plan)


@operation()
def refused(engine: Engine, state: State, rows: Rows) -> tuple[Array, Array]:
    """For a buffer that doesn't overwrite, finds the steps that don't fit.

    Returns those as `[E, T]` flags, and `[E]` flags for the envs where `pop` can't make room.
    """
    starts, ring = engine.starts, state.ring
    rows = rows.with_both_axes(state.schema, ring.num_envs)
    needs_all = starts.steps_needed(engine.steps(state), starts.oldest_pending(ring)) == ring.size
    is_stuck = needs_all & (engine.items(state).counts == 0)
    return _refused(engine, state, rows.leaves, rows.mask).T, is_stuck


@operation(waits_for=all_reads, ends_reads=True, twin=Twin("add", writes.extend))
def extend(engine: Engine, state: State, reads: PyTree, rows: Rows | Picked) -> State:
    rows = rows.rows() if isinstance(rows, Picked) else rows
    rows = rows.with_both_axes(state.schema, state.ring.num_envs)
    leaves, truncate, storage = rows.leaves, rows.truncate, engine.storage(state)
    keep = jnp.ones(leaves[0].shape[:2], bool) if rows.mask is None else rows.mask
    # After several rows, the rings alone no longer show which episodes fitted when they ended.
    needs_begins = engine.starts.loses_episodes and len(keep) > 1
    begins = storage.episode_begins(state.arrays, state.ring) if needs_begins else []
    keep = after((reads, begins), keep)
    terminated, truncated = (storage.flag(leaves, role, keep) for role in FLAGS)
    if rows.mask is not None and (storage.schema.flags or functions_of(engine.fields)):
        # The next step can't follow on from a last step, whether that is stored or not.
        skips_end = (terminated | truncated) & ~keep & ~storage.is_zero_padding(leaves, keep)
        skips_end = skips_end if rows.is_step is None else skips_end & rows.is_step
        truncate = skips_end if truncate is None else truncate | skips_end
    if not engine.overwrite:
        no_room = _refused(engine, state, leaves, keep)
        keep, truncate = keep & ~no_room, no_room if truncate is None else truncate | no_room
        state = state.counted(dropped_steps=count(no_room))
    stride = engine.starts.stride
    plan = WritePlan.plan(state.ring, keep, stride, terminated, truncated, truncate=truncate)
    arrays, plan, unshared = storage.write(state.arrays, leaves, plan, begins)
    state = dataclasses.replace(state, arrays=arrays).counted(unshared_steps=unshared)
    return _after_storing(engine, state, plan, rows.priority)


def _plan_to_end_episodes(
    engine: Engine, state: State, reads: PyTree, mask: AnyArray | None
) -> tuple[WritePlan, Array]:
    """Plans a write without steps. Also returns `[E]`, true for the envs that `mask` names."""
    cut = after(reads, jnp.broadcast_to(True if mask is None else mask, (1, state.ring.num_envs)))
    no_step = after(reads, jnp.zeros_like(cut))
    plan = WritePlan.plan(state.ring, no_step, engine.starts.stride, no_step, no_step, truncate=cut)
    return plan, cut[0]


@operation(waits_for=all_reads)
def truncate(
    engine: Engine, state: State, reads: PyTree, mask: AnyArray | None, dropped: Array | None = None
) -> State:
    """`dropped` is `[E]`, the steps that were lost on their way, which it counts."""
    plan, _ = _plan_to_end_episodes(engine, state, reads, mask)
    state = dataclasses.replace(state, arrays=engine.storage(state).mark_cuts(state.arrays, plan))
    state = state if dropped is None else state.counted(dropped_steps=count(dropped))
    return _after_storing(engine, state, plan, None)


def with_newest(engine: Engine, state: State, size: Array) -> State:
    """Keeps only each env's newest `size` steps, and the items in them."""
    ring = dataclasses.replace(state.ring, size=size)
    state = dataclasses.replace(state, ring=ring)
    oldest = engine.starts.oldest(engine.steps(state))
    return dataclasses.replace(
        state,
        listed=state.listed and state.listed.up_to_age(ring, oldest),
        sampler_state=engine.sampler.forget(state.sampler_state, ring, oldest),
    )


@operation(waits_for=sampler_reads)
def clear(engine: Engine, state: State, reads: PyTree, mask: AnyArray | None) -> State:
    plan, cleared = _plan_to_end_episodes(engine, state, reads, mask)
    size = jnp.where(cleared, 0, plan.after.size)
    return with_newest(engine, dataclasses.replace(state, ring=plan.after), size)


@operation(waits_for=sampler_reads)
def refresh_priorities(engine: Engine, state: State, reads: PyTree) -> State:
    # Every new priority depends on its ring's size, and so waits for the reads.
    size = after((reads, results_of_write(state.sampler_state)), state.ring.size)
    state = dataclasses.replace(state, ring=dataclasses.replace(state.ring, size=size))
    items, oldest = engine.items(state), engine.starts.oldest(engine.steps(state))

    def is_pending(at: Position) -> Array:
        return engine.starts.is_pending(state.ring, at) & (at.age <= take(oldest, at.env))

    sampler_state = engine.sampler.refresh(state.sampler_state, items, is_pending)
    return dataclasses.replace(state, sampler_state=sampler_state)


@operation(waits_for=sampler_reads, twin=Twin("update_priorities", writes.update_priorities))
def update_priorities(
    engine: Engine,
    state: State,
    reads: PyTree,
    index: Index,
    priority: Array,
    mask: AnyArray | None,
) -> State:
    chex.assert_equal_shape([index.env, index.t, priority])
    at, stored = state.ring.locate(index.env, index.t)
    wanted = after(reads, index.env != -1 if mask is None else (index.env != -1) & mask)
    items = engine.items(state)
    sampler_state, rejected = engine.sampler.update(
        state.sampler_state, items, at, priority, wanted & stored
    )
    state = dataclasses.replace(state, sampler_state=sampler_state)
    stale = count(wanted & ~stored)
    return state.counted(stale_updates=stale, rejected_priorities=rejected)


def _last_at_each_place(at: Position, mask: Array, length: int) -> Array:
    """Clears `mask` for every entry whose step also appears in a later entry."""
    place = jnp.where(mask, at.env * length + at.slot, -1).ravel()
    place, order = lax.sort((place, arange(place.size)), num_keys=2)
    is_last = jnp.append(place[1:] != place[:-1], True)
    return mask & put_distinct(mask.ravel(), (order,), is_last, np.True_).reshape(mask.shape)


@operation(waits_for=all_reads)
def write_back(
    engine: Engine,
    state: State,
    reads: PyTree,
    index: Index,
    values: dict[str, dict[int, Array]],
    mask: AnyArray | None,
) -> State:
    """`values` has each field's `[B, L, ...]` leaves by number. `mask` is `[B, 1]` or `[B, L]`."""
    steps, arrays = engine.steps(state), state.arrays
    at, stored = state.ring.locate(index.env, index.t)
    wanted = after(reads, (index.env != -1)[:, None] & (True if mask is None else mask))
    for name, leaves in values.items():
        width = next(iter(leaves.values())).shape[1]
        length = at.age if engine.view.crosses_episodes else steps.run_length(at, width)
        window = state.ring.window(at, width)
        is_written = wanted[:, :width] & stored[:, None] & (arange(width)[None] < length[:, None])
        is_written = _last_at_each_place(window, is_written, engine.length)
        arrays = steps.storage.rewrite(arrays, name, leaves, window, is_written)
    stale = count(wanted.any(1) & ~stored)
    return dataclasses.replace(state, arrays=arrays).counted(stale_updates=stale)


@operation(waits_for=sampler_reads, is_read=True)
def pop(engine: Engine, state: State, reads: PyTree) -> tuple[State, Batch]:
    ring, items, steps = state.ring, engine.items(state), engine.steps(state)
    env, has_item = arange(ring.num_envs), items.counts > 0
    at = ring.at(env, items.age(env, jnp.zeros_like(env)))
    probability = engine.sampler.probability(state.sampler_state, items, at)
    batch = globalized(engine, state, batch_at(steps, engine.view, at, has_item, probability))

    # Even if there was no item, steps that can no longer start one are freed. Otherwise they could
    # fill a queue for good.
    next_start = items.age(env, jnp.ones_like(env))
    next_start = jnp.where(items.counts > 1, next_start, engine.starts.oldest_pending(ring))
    size = engine.starts.steps_needed(steps, next_start)
    oldest = at.age - int32(after((reads, probability), has_item))
    state = dataclasses.replace(
        state,
        ring=dataclasses.replace(ring, size=size),
        listed=state.listed and state.listed.without_oldest(ring, int32(has_item)),
        sampler_state=engine.sampler.forget(state.sampler_state, ring, oldest, only=at),
    )
    return state, batch
