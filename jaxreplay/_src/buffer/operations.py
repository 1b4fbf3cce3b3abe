"""The wrapper around every compiled function of a state.

An operation is `function(engine, state, *arrays, **static)`, with checked arguments, written for
one device and an unpacked state. The wrapper compiles it, runs it on each device, unpacks and packs
the state, and orders writes after reads.

If `sample` and then `add` get the same state, nothing tells XLA that the gather comes before the
scatter, so it would scatter into a copy. So while tracing, reads are recorded on the state, and its
next write gets them as `reads`, to wait for. Reads inside another `jit`, `cond` or loop can't be
seen from here. `find_copies` is for those.
"""

import functools
from collections.abc import Callable
from typing import Literal, TypeVar

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, PyTree, jax_internals
from jaxreplay._src.buffer.engine import Engine
from jaxreplay._src.buffer.mesh import on_every_device
from jaxreplay._src.buffer.state import State, map_states
from jaxreplay._src.compute import compiled
from jaxreplay._src.compute.compiling import REPLICATED
from jaxreplay._src.steps import Batch, Index
from jaxreplay._src.storage.part import results_of_write

T = TypeVar("T")


def all_reads(state: State) -> list[PyTree]:
    return vars(state).get("_reads", [])


def sampler_reads(state: State) -> list[Array]:
    """The reads that a write must wait for if it changes no stored step."""
    return [read.probability for read in all_reads(state) if isinstance(read, Batch)]


def record_read(engine: Engine, state: State, read: PyTree, *, is_split: bool = False) -> None:
    """Makes the state's next write wait for `read`."""
    # What an inner transform reads from an outer state must not outlive that transform.
    if jax_internals.is_of_innermost_transform(state.small_array):
        if engine.mesh and not is_split:  # A write splits its reads, so each device needs a row.
            read = jax.tree.map(lambda x: jnp.repeat(x.ravel()[:1], engine.num_shards), read)
        vars(state)["_reads"] = [*all_reads(state), read]


def _record_write(engine: Engine, state: State, earlier_reads: list[PyTree]) -> None:
    """Makes the next write wait for all that this one has read."""
    cursors = state.words, state.ring.size, state.listed and state.listed.count
    parts = [results_of_write(part) for part in (*state.arrays.held, state.sampler_state)]
    for read in (*earlier_reads, (cursors, parts)):
        record_read(engine, state, read, is_split=True)


def operation(
    *,
    waits_for: Callable[[State], PyTree] | None = None,
    ends_reads: bool = False,
    is_read: bool = False,
    on_mesh: Literal["own rows", "any rows", "replicated"] = "own rows",
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Decorates an operation.

    Args:
      waits_for: for a write, picks its `reads`, which it then takes after the state. It returns the
        new state or, with `is_read`, that and what it has read.
      ends_reads: whether it writes to every array, so that no later write need wait for `reads`.
      is_read: whether the result comes from a large array, so that the next write must wait.
      on_mesh: what each device gives: the rows of the result that it stores, an equal part of the
        rows, or the whole. After an index that it didn't draw, the result is replicated too.
    """

    def out_specs(static: object, engine: Engine, state: PyTree, *_: PyTree) -> PyTree:
        return REPLICATED if not waits_for else (state, REPLICATED) if is_read else state

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        def on_device(static: PyTree, engine: Engine, state: State, *args: PyTree) -> PyTree:
            engine.check(state := state.unpacked())
            return map_states(State.packed, function(engine, state, *args, **dict(static)))

        on_device.__name__ = function.__name__  # For profiles.
        program = compiled(0, out_specs=out_specs)(on_device)

        @functools.wraps(function)
        def call(engine: Engine, state: State, *args: PyTree, **static: object) -> PyTree:
            index = args[0] if args and isinstance(args[0], Index) else None
            splits_args = index is None or vars(index).get("_drawn_by") == engine.signature
            is_split = bool(waits_for) or (splits_args and on_mesh != "replicated")
            args = (waits_for(state), *args) if waits_for else args
            options, args = tuple(static.items()), (engine, state, *args)
            if engine.mesh:
                result = read = on_every_device(program, options, splits_args, is_split, *args)
            else:
                result = read = program(options, *args)
            if waits_for:
                earlier_reads = [] if ends_reads else all_reads(state)
                state, read = result if is_read else (result, None)
                _record_write(engine, state, earlier_reads)
            if is_read:
                record_read(engine, state, read, is_split=is_split)
            if engine.mesh and is_split and on_mesh == "own rows" and isinstance(read, Batch):
                vars(read.index)["_drawn_by"] = engine.signature
            return result

        return call

    return decorate
