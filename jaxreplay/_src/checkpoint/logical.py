"""A state in the terms of the manual, whatever its layout in memory, a chunk at a time.

Every array leads with the env axis, so it splits over any number of devices. Chunk `c` of width
`w` holds, in time order, the ages from `(c + 1) * w` down to `c * w + 1`; ages that aren't stored
are zeros. Values are as their codecs encoded them, and are kept as their bits.
"""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._src.base.arrays import (
    arange,
    count,
    int32,
    saturating_sum,
    structure,
    take,
    wrap,
    zeroed,
)
from jaxreplay._src.base.schema import path_of
from jaxreplay._src.base.types import PyTree
from jaxreplay._src.buffer.buffer import Buffer
from jaxreplay._src.buffer.state import COUNTERS, State
from jaxreplay._src.rings.ring import Position, Ring
from jaxreplay._src.samplers.sum_tree.rows import HELD_BACK, to_entry, to_mass
from jaxreplay._src.storage.columns import Column, RingHolder
from jaxreplay._src.storage.storage import MARKS, Marks, Storage
from jaxreplay._src.storage.table import from_bits, to_bits

Arrays = dict[str, jax.Array]

# Names in files, which never change, and the attributes that they stand for.
_CURSORS = {
    "end": "end",
    "end_wraps": "end_wraps",
    "num_steps": "size",
    "episode": "episode",
    "episode_steps": "open",
}
_MARKS = ("terminated", "truncated", "first", "episode")
_MASS_SETTINGS = {"largest_priority": "largest", "alpha": "alpha", "eps": "eps"}


def _name(kind: str, *path: str) -> str:
    return "/".join([kind, *(part.replace("%", "%25").replace("/", "%2F") for part in path)])


def _names(kind: str, path: tuple[str, ...], tree: PyTree) -> list[str]:
    return [_name(kind, *path, *path_of(keys)) for keys, _ in jax.tree.leaves_with_path(tree)]


def _named(kind: str, path: tuple[str, ...], tree: PyTree) -> Arrays:
    return dict(zip(_names(kind, path, tree), map(to_bits, jax.tree.leaves(tree)), strict=True))


def _unnamed(arrays: Arrays, kind: str, path: tuple[str, ...], spec: PyTree) -> PyTree:
    pairs = zip(_names(kind, path, spec), jax.tree.leaves(spec), strict=True)
    return structure(spec).unflatten(from_bits(arrays[name], leaf.dtype) for name, leaf in pairs)


def _ring_holders(storage: Storage) -> Iterator[tuple[int, Column, RingHolder]]:
    for i, column in enumerate(storage.columns):
        if isinstance(column.holder, RingHolder):
            yield i, column, column.holder


def _num_entries(storage: Storage, state: State, i: int, holder: RingHolder) -> jax.Array:
    oldest = storage.record(state.arrays, i, 0, state.ring.each_env(state.ring.size))
    return holder.num_needed(state.arrays.held[i], oldest, state.ring.size)


def _ages(ring: Ring, chunk: jax.Array, width: int) -> tuple[jax.Array, jax.Array]:
    shape = (ring.num_envs, width)
    env = jnp.broadcast_to(arange(ring.num_envs)[:, None], shape)
    return env, jnp.broadcast_to((chunk + 1) * width - arange(width)[None], shape)


def head(buffer: Buffer, state: State) -> Arrays:
    """All that is not per step."""
    state = state.unpacked()
    ring, storage = state.ring, buffer._parts.storage(state)
    arrays = {name: getattr(ring, attribute) for name, attribute in _CURSORS.items()}
    for name, number in state.counters.items():
        arrays[name] = jnp.where(arange(ring.num_envs) == 0, number, 0)
    for name, attribute in _MASS_SETTINGS.items() if state.masses else ():
        arrays[name] = jnp.broadcast_to(getattr(state.masses, attribute), ring.size.shape)
    for i, column, holder in _ring_holders(storage):
        arrays[_name("num_entries", *column.paths[0])] = _num_entries(storage, state, i, holder)
        for name, tree in holder.summary(state.arrays.held[i]).items():
            arrays |= _named(name, column.paths[0], tree)
    return arrays


def with_head(buffer: Buffer, state: State, arrays: Arrays) -> State:
    """An empty state with its cursors and counters set, ready for the chunks."""
    state = state.unpacked()
    cursors: dict[str, Any] = {to: arrays[name] for name, to in _CURSORS.items()}
    ring = dataclasses.replace(state.ring, **cursors)
    # The same slots as in an unbroken run, so that the same draws give the same items.
    ring = dataclasses.replace(ring, cursor=ring.phase(ring.length))
    held = list(state.arrays.held)
    for i, column, holder in _ring_holders(buffer._parts.storage(state)):
        summary = {
            name: _unnamed(arrays, name, column.paths[0], like)
            for name, like in holder.summary(held[i]).items()
        }
        held[i] = holder.with_summary(held[i], summary)
    masses = state.masses and dataclasses.replace(
        state.masses, **{to: arrays[name][0] for name, to in _MASS_SETTINGS.items()}
    )
    # Each device's counts are in its first env's row, and this device may take over several.
    counters = {name: saturating_sum(arrays[name], count) for name in COUNTERS}
    stored = dataclasses.replace(state.arrays, held=held)
    state = dataclasses.replace(state, ring=ring, arrays=stored, masses=masses, counters=counters)
    return state.packed()


def chunk_of(buffer: Buffer, state: State, chunk: jax.Array, width: int) -> Arrays:
    state = state.unpacked()
    config, ring = buffer._parts, state.ring
    steps = config.steps(state)
    env, age = _ages(ring, chunk, width)
    at = ring.at(env, age)
    arrays: Arrays = dict(zip(_MARKS, steps.marks(at), strict=True))
    arrays["drawable"] = config.items(state).contains(at)
    if state.masses:
        entry = state.masses.tree.entries(at.env * ring.length + at.slot)
        arrays |= {"mass": to_mass(entry & ~HELD_BACK), "mass_is_waiting": entry < 0}
    for i, column in enumerate(steps.storage.columns):
        for role, path in enumerate(column.paths):
            record = steps.storage.record(state.arrays, i, role, at)
            if isinstance(column.holder, RingHolder):
                arrays[_name("entry_age", *path)] = column.holder.age(
                    state.arrays.held[i], record, env
                )
            else:
                arrays |= _named("values", path, record)
    arrays = zeroed(ring.holds(at), arrays)

    for i, column, holder in _ring_holders(steps.storage):
        held = state.arrays.held[i]
        slot = wrap(take(held.cursor, env) - jnp.minimum(age, holder.length), holder.length)
        entries = _named(
            "entries", column.paths[0], holder.table.read_tree(held.values, holder.spec, env, slot)
        )
        arrays |= zeroed(age <= _num_entries(steps.storage, state, i, holder)[:, None], entries)
    return arrays


def with_chunk(buffer: Buffer, state: State, chunk: jax.Array, arrays: Arrays) -> State:
    """`state` with one more chunk in it. Chunks must come oldest first."""
    state = state.unpacked()
    ring, storage = state.ring, buffer._parts.storage(state)
    env, age = _ages(ring, chunk, arrays["first"].shape[1])
    at = ring.at(env, age)
    stored = ring.holds(at)

    records: dict[Any, jax.Array] = {MARKS: Marks(*(arrays[name] for name in _MARKS)).packed()}
    for i, column in enumerate(storage.columns):
        for role, path in enumerate(column.paths):
            if isinstance(column.holder, RingHolder):
                record = column.holder.pointing_to(arrays[_name("entry_age", *path)])
            else:
                record = _unnamed(arrays, "values", path, column.holder.record)
            records |= storage.entries(i, role, record)
    held = list(state.arrays.held)
    for i, column, holder in _ring_holders(storage):
        entries = _unnamed(arrays, "entries", column.paths[0], holder.spec)
        place = (env, holder.length - age, age <= holder.length)
        values = holder.table.write_tree(held[i].values, entries, *place)
        held[i] = dataclasses.replace(held[i], values=values)
    written = storage.table.write(state.arrays.records, records, env, at.slot, stored)

    listed, masses = state.listed, state.masses
    if listed:
        listed = listed.appended(ring, Position(*(part.T for part in at)), arrays["drawable"].T)
    if masses:
        leaf = env * ring.length + at.slot
        entry = to_entry(arrays["mass"]) + int32(arrays["mass_is_waiting"]) * HELD_BACK
        masses = dataclasses.replace(
            masses, tree=masses.tree.set(leaf, entry, stored).refresh(leaf)
        )
    stored_arrays = dataclasses.replace(state.arrays, records=written, held=held)
    return dataclasses.replace(state, arrays=stored_arrays, listed=listed, masses=masses).packed()
