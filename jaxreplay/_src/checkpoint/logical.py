"""Turns a state into named arrays that don't depend on its memory layout, and back.

The head has what is kept once for each env. Chunk `c` of width `w` has the ages from `(c + 1) * w`
down to `c * w + 1`, in time order, with zeros where no step is stored. Every array has the env axis
first, so it can be split over any number of devices. Samplers and holders choose their own arrays.
"""

import dataclasses

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, PyTree
from jaxreplay._src.base.arrays import arange, count, saturating_sum, zeroed
from jaxreplay._src.buffer import Engine, State, operation, writing
from jaxreplay._src.buffer.state import COUNTERS
from jaxreplay._src.rings import Position, Ring
from jaxreplay._src.steps import Path, path_of
from jaxreplay._src.storage import Marks, Saved
from jaxreplay._src.storage.storage import MARKS

Arrays = dict[str, Array]
# What is saved for each field, by its path, and for the buffer as a whole, under `()`.
ByPath = dict[Path, Saved]

# The names in files, which never change, and the attributes of `Ring` that they stand for.
_CURSORS = {
    "end": "end",
    "end_wraps": "end_wraps",
    "num_steps": "size",
    "episode": "episode",
    "episode_steps": "episode_steps",
}
_MARKS = ("terminated", "truncated", "first", "episode")


def _name(keys: PyTree) -> str:
    """The name in files of the leaf of a `ByPath` at `keys`, such as `values/obs/pixels`."""
    parts = keys[1].key, *keys[0].key, *path_of(keys[2:])
    return "/".join(part.replace("%", "%25").replace("/", "%2F") for part in parts)


def _named(saved: ByPath) -> Arrays:
    return {_name(keys): leaf for keys, leaf in jax.tree_util.tree_leaves_with_path(saved)}


def _filled(empty: ByPath, arrays: Arrays) -> ByPath:
    """The inverse of `_named`. What an older file lacks keeps its value in `empty`."""
    return jax.tree_util.tree_map_with_path(lambda keys, leaf: arrays.get(_name(keys), leaf), empty)


def _positions(ring: Ring, chunk: Array, width: int) -> Position:
    shape = (ring.num_envs, width)
    env = jnp.broadcast_to(arange(ring.num_envs)[:, None], shape)
    return ring.at(env, jnp.broadcast_to((chunk + 1) * width - arange(width)[None], shape))


def _head(engine: Engine, state: State) -> ByPath:
    ring, storage = state.ring, engine.storage(state)
    own = {name: getattr(ring, attribute) for name, attribute in _CURSORS.items()}
    own |= {name: jnp.where(arange(ring.num_envs) == 0, n, 0) for name, n in state.counters.items()}
    saved: ByPath = {(): own | engine.sampler.save_head(state.sampler_state, ring)}
    for i, column in enumerate(storage.columns):
        oldest = storage.record(state.arrays, i, 0, ring.each_env(ring.size))
        of_holder = column.holder.save_head(state.arrays.held[i], oldest, ring.size)
        saved.setdefault(column.paths[0], {}).update(of_holder)
    return saved


def _chunk(engine: Engine, state: State, at: Position) -> ByPath:
    steps, head = engine.steps(state), _head(engine, state)
    own = dict(zip(_MARKS, steps.marks(at), strict=True), drawable=engine.items(state).contains(at))
    saved: ByPath = {(): own | engine.sampler.save_chunk(state.sampler_state, state.ring, at)}
    columns = list(zip(steps.storage.columns, state.arrays.held, strict=True))
    for i, (column, held) in enumerate(columns):
        for role, path in enumerate(column.paths):
            record = steps.storage.record(state.arrays, i, role, at)
            saved.setdefault(path, {}).update(column.holder.save_record(held, record, at))
    saved = zeroed(state.ring.holds(at), saved)
    for column, held in columns:  # A holder's entries may be older than any step.
        saved[column.paths[0]] |= column.holder.save_chunk(held, head[column.paths[0]], at)
    return saved


@operation()
def head_of(engine: Engine, state: State) -> Arrays:
    return _named(_head(engine, state))


@operation()
def chunk_of(engine: Engine, state: State, chunk: Array, *, width: int) -> Arrays:
    return _named(_chunk(engine, state, _positions(state.ring, chunk, width)))


@operation()
def shrinking(engine: Engine, state: State, *, saved_steps: int | None) -> State:
    """Prepares an empty state for the head and chunks of longer rings, of `saved_steps`.

    Once those are loaded, None drops the steps whose shared frames didn't fit, and their items.
    """
    storage = engine.storage(state)
    columns = zip(storage.columns, state.arrays.held, strict=True)
    held = [column.holder.shrinking(arrays, saved_steps) for column, arrays in columns]
    state = dataclasses.replace(state, arrays=dataclasses.replace(state.arrays, held=held))
    if saved_steps is not None:
        return state
    return writing.with_newest(engine, state, storage.num_retained(state.arrays, state.ring))


@operation()
def with_head(engine: Engine, state: State, arrays: Arrays) -> State:
    """Sets the cursors and counters of an empty state, which is then ready for the chunks."""
    saved = _filled(_head(engine, state), arrays)
    ring = dataclasses.replace(state.ring, **{to: saved[()][name] for name, to in _CURSORS.items()})
    ring = dataclasses.replace(ring, size=jnp.minimum(ring.size, ring.length))
    columns = zip(engine.storage(state).columns, state.arrays.held, strict=True)
    held = [column.holder.load_head(each, saved[column.paths[0]]) for column, each in columns]
    return dataclasses.replace(
        state,
        # The same slots as in an unbroken run, so that the same keys draw the same items.
        ring=dataclasses.replace(ring, cursor=ring.phase(ring.length)),
        arrays=dataclasses.replace(state.arrays, held=held),
        sampler_state=engine.sampler.load_head(state.sampler_state, saved[()]),
        # Each device's counts are in its first env's row, and this device may take over several.
        counters={name: saturating_sum(saved[()][name], count) for name in COUNTERS},
    )


@operation()
def with_chunk(engine: Engine, state: State, chunk: Array, arrays: Arrays) -> State:
    """Loads one more chunk. Chunks must come oldest first."""
    ring, storage, held = state.ring, engine.storage(state), list(state.arrays.held)
    at = _positions(ring, chunk, arrays["first"].shape[1])
    saved = _filled(jax.tree.map(jnp.zeros_like, _chunk(engine, state, at)), arrays)

    entries = {MARKS: Marks(*(saved[()][name] for name in _MARKS)).packed()}
    for i, column in enumerate(storage.columns):
        held[i] = column.holder.load_chunk(held[i], saved[column.paths[0]], at)
        for role, path in enumerate(column.paths):
            entries |= storage.entries(i, role, column.holder.load_record(saved[path], at))
    records = storage.table.write(state.arrays.records, entries, at.env, at.slot, ring.holds(at))
    by_time, drawable = Position(*(part.T for part in at)), saved[()]["drawable"] & ring.holds(at)
    return dataclasses.replace(
        state,
        arrays=dataclasses.replace(state.arrays, records=records, held=held),
        listed=state.listed and state.listed.appended(ring, by_time, drawable.T),
        sampler_state=engine.sampler.load_chunk(state.sampler_state, saved[()], ring, at),
    )
