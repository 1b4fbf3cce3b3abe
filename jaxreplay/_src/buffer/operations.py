"""The wrapper around every compiled function of a state.

An operation is `function(engine, state, *arrays, **static)`, with checked arguments, written for
one device and an unpacked state. The wrapper compiles it, runs it on each device, unpacks and packs
the state, and orders writes after reads.

If `sample` and then `add` get the same state, nothing tells XLA that the gather comes before the
scatter, so it would scatter into a copy. So while tracing, reads are recorded on the state, and its
next write gets them as `reads`, to wait for. Reads inside another `jit`, `cond` or loop can't be
seen from here. `find_copies` is for those.

An operation may have a twin that calls the native kernel. The operation remains its definition.
"""

import functools
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, PyTree, jax_internals
from jaxreplay._src.buffer import routing
from jaxreplay._src.buffer.engine import Engine
from jaxreplay._src.buffer.mesh import on_every_device
from jaxreplay._src.buffer.state import State, map_states
from jaxreplay._src.compute import after, compiled
from jaxreplay._src.compute.compiling import REPLICATED
from jaxreplay._src.compute.packing import extracted
from jaxreplay._src.kernel.calls import Call
from jaxreplay._src.kernel.either import either
from jaxreplay._src.steps import Batch, Index
from jaxreplay._src.storage.part import results_of_write

T = TypeVar("T")


class Twin(NamedTuple):
    """The native version of an operation."""

    call: str  # Its name in `routing`.
    function: Callable[..., PyTree]


class Done(NamedTuple):
    """Stands for all that a twin has read. The kernel needn't then fill in results to wait for."""

    token: Array


def all_reads(state: State) -> list[PyTree]:
    return vars(state).get("_reads", [])


def sampler_reads(state: State) -> list[PyTree]:
    """The reads that a write must wait for if it changes no stored step."""
    reads = (read for read in all_reads(state) if isinstance(read, Batch | Done))
    return [read.probability if isinstance(read, Batch) else read for read in reads]


def record_read(engine: Engine, state: State, read: PyTree, *, is_split: bool = False) -> None:
    """Makes the state's next write wait for `read`."""
    # What an inner transform reads from an outer state must not outlive that transform.
    if jax_internals.is_of_innermost_transform(state.small_array):
        if engine.mesh and not is_split:  # A write splits its reads, so each device needs a row.
            read = jax.tree.map(lambda x: jnp.repeat(x.ravel()[:1], engine.num_shards), read)
        vars(state)["_reads"] = [*all_reads(state), read]


def _results_of_write(state: State) -> PyTree:
    """Arrays that depend on all that the last write has read."""
    cursors = state.words, state.ring.size, state.listed and state.listed.count
    return cursors, [results_of_write(part) for part in (*state.arrays.held, state.sampler_state)]


def _record_write(engine: Engine, state: State, reads: list[PyTree]) -> None:
    for read in reads:
        record_read(engine, state, read, is_split=True)


def _twinned(function: Callable[..., PyTree], twin: Twin, is_write: bool) -> Callable[..., PyTree]:
    """Compiles an operation with its twin. The result comes with a `Done`, and stays packed."""

    def definition(engine: Engine, state: State, *args: PyTree) -> tuple[PyTree, Done]:
        result = function(engine, state.unpacked(), *extracted(args))
        done = Done(after(_results_of_write(result) if is_write else result, jnp.uint32(0)))
        return result.packed(even_on_cpu=state.words is not None) if is_write else result, done

    def native(target: str, engine: Engine, state: State, *args: PyTree) -> tuple[PyTree, Done]:
        call = Call(target, state.words)
        if is_write:
            reads, args = args[0], args[1:]
            for read in reads:
                call.waits_for(read.token if isinstance(read, Done) else after(read, jnp.uint32(0)))
        result = twin.function(call, engine, state, *args)
        return result, Done(call[call.done])

    def on_device(target: str, engine: Engine, state: State, *args: PyTree) -> tuple[PyTree, Done]:
        engine.check(state)
        return either(functools.partial(native, target), definition, engine, state, *args)

    def out_specs(target: str, engine: Engine, state: PyTree, *_: PyTree) -> PyTree:
        return (state, REPLICATED) if is_write else REPLICATED

    on_device.__name__ = function.__name__
    return compiled(0, out_specs=out_specs)(on_device)


def operation(
    *,
    waits_for: Callable[[State], PyTree] | None = None,
    ends_reads: bool = False,
    is_read: bool = False,
    on_mesh: Literal["own rows", "any rows", "replicated"] = "own rows",
    twin: Twin | None = None,
) -> Callable[[Callable[..., T]], Callable[..., T]]:
    """Decorates an operation.

    Args:
      waits_for: for a write, picks its `reads`, which it then takes after the state. It returns the
        new state or, with `is_read`, that and what it has read.
      ends_reads: whether it writes to every array, so that no later write need wait for `reads`.
      is_read: whether the result comes from a large array, so that the next write must wait.
      on_mesh: what each device gives: the rows of the result that it stores, an equal part of the
        rows, or the whole. After an index that it didn't draw, the result is replicated too.
      twin: what runs in its place, where `routing` chooses the native kernel.
    """

    def out_specs(static: object, engine: Engine, state: PyTree, *_: PyTree) -> PyTree:
        return REPLICATED if not waits_for else (state, REPLICATED) if is_read else state

    def decorate(function: Callable[..., T]) -> Callable[..., T]:
        def on_device(static: PyTree, engine: Engine, state: State, *args: PyTree) -> PyTree:
            engine.check(state := state.unpacked())
            result = function(engine, state, *extracted(args), **dict(static))
            return map_states(State.packed, result)

        on_device.__name__ = function.__name__  # For profiles.
        program = compiled(0, out_specs=out_specs)(on_device)
        twinned = _twinned(function, twin, is_write=bool(waits_for)) if twin else program

        def in_jax(engine: Engine, state: State, *args: PyTree, **static: object) -> PyTree:
            index = args[0] if args and isinstance(args[0], Index) else None
            splits_args = index is None or vars(index).get("_drawn_by") == engine.signature
            is_split = bool(waits_for) or (splits_args and on_mesh != "replicated")
            args = (waits_for(state), *args) if waits_for else args
            options, args = tuple(static.items()), (engine, state, *args)
            if engine.mesh:
                result = on_every_device(program, options, splits_args, is_split, *extracted(args))
            else:
                result = program(options, *args)
            read = result
            if waits_for:
                earlier_reads = [] if ends_reads else all_reads(state)
                state, read = result if is_read else (result, None)
                _record_write(engine, state, [*earlier_reads, _results_of_write(state)])
            if is_read:
                record_read(engine, state, read, is_split=is_split)
            if engine.mesh and is_split and on_mesh == "own rows" and isinstance(read, Batch):
                vars(read.index)["_drawn_by"] = engine.signature
            return result

        def in_kernel(target: str, engine: Engine, state: State, *args: PyTree) -> PyTree:
            if waits_for:
                result, done = twinned(target, engine, state, waits_for(state), *args)
                _record_write(engine, result, [done] if ends_reads else [*all_reads(state), done])
                return result
            result, done = twinned(target, engine, state, *args)
            if is_read:
                record_read(engine, state, done)
            return result

        @functools.wraps(function)
        def call(engine: Engine, state: State, *args: PyTree, **static: object) -> PyTree:
            if twin and (target := routing.target_for(twin.call, engine, state, *args)):
                return in_kernel(target, engine, state, *args)
            return in_jax(engine, state, *args, **static)

        return call

    return decorate
