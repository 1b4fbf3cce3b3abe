"""Remembers what was read from a state while tracing, so that its next write can wait for that.

If `sample` and then `add` get the same state, nothing tells XLA that the gather comes before the
scatter, so it would scatter into a copy of the storage. Reads inside another `jit`, `cond` or loop
can't be seen from here. `find_copies` is for those.
"""

from typing import TypeVar

import jax

from jaxreplay._src.base import Array, PyTree, jax_internals
from jaxreplay._src.buffer.config import Config
from jaxreplay._src.buffer.state import State
from jaxreplay._src.steps import Batch

T = TypeVar("T")


def all_reads(state: State) -> list[PyTree]:
    return vars(state).get("_reads", [])


def noted(state: State, read: T) -> T:
    """Notes that `read` came from `state`, and returns it."""
    # What an inner transform reads from an outer state must not outlive that transform.
    if jax_internals.is_of_innermost_transform(state.small_array):
        vars(state)["_reads"] = [*all_reads(state), read]
    return read


def written(config: Config, state: State, earlier: State | None) -> State:
    """Notes the reads of the write that produced `state`, and returns it.

    If that write left some arrays alone, pass the `earlier` state, whose reads still count.
    """
    if isinstance(state.small_array, jax.core.Tracer):
        for read in all_reads(earlier) if earlier else ():
            noted(state, read)
        columns = zip(config.storage(state).columns, state.arrays.held, strict=True)
        held = [column.holder.results_of_write(arrays) for column, arrays in columns]
        of_sampler = config.sampler.results_of_write(state.sampler_state)
        cursors = state.words, state.ring.size, state.listed and state.listed.count
        noted(state, (cursors, held, of_sampler))
    return state


def sampler_reads(state: State) -> list[Array]:
    """The reads that a write must wait for if it changes no stored step."""
    return [read.probability for read in all_reads(state) if isinstance(read, Batch)]
