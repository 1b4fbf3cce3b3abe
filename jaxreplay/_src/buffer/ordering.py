"""Makes a write wait for the reads that came before it, so that XLA needn't copy the state.

XLA orders operations by their data alone. If `sample` and then `add` are given the same state,
nothing says that the gather comes before the scatter, so XLA scatters into a copy of the storage.
So, while tracing, a state notes what was read from it, and the next write's mask is made to
depend on that. No value changes. Reads inside another `jit`, `cond` or loop are out of sight here,
and are what `find_copies` is for.
"""

from typing import TypeVar

import jax
import jax.extend
import jax.numpy as jnp

from jaxreplay._src.base.batch import Batch
from jaxreplay._src.base.types import PyTree
from jaxreplay._src.buffer.state import State
from jaxreplay._src.storage.table import to_bits

T = TypeVar("T")


def reads_of(state: State) -> list[PyTree]:
    return list(vars(state).get("_reads", ()))


def noted(state: State, read: T) -> T:
    """`read`, after noting that it came from `state`."""
    # What an inner transform reads from an outer state must not outlive that transform.
    if getattr(state.small_array, "_trace", None) is jax.extend.core.find_top_trace(()):
        vars(state)["_reads"] = [*reads_of(state), read]
    return read


def written(state: State, earlier: State | None = None) -> State:
    """`state`, after noting what the write that made it read.

    A write that left some arrays alone gives the `earlier` state, whose reads still count.
    """
    for read in reads_of(earlier) if earlier else ():
        noted(state, read)
    # Between them, these depend on all that a write reads.
    cursors = [held.cursor for held in state.arrays.held if held]
    noted(state, (state.words, state.ring.size, cursors, state.masses and state.masses.tree.total))
    return state


def after_reads(
    state: State, mask: jax.Array | None, shape: tuple[int, ...], *, only_masses: bool = False
) -> jax.Array | None:
    """The value of `mask`, all true if None, which can't be computed before the noted reads are."""
    reads = reads_of(state)
    if only_masses:
        reads = [read.probability for read in reads if isinstance(read, Batch)]
    leaves = [leaf for leaf in jax.tree.leaves(reads) if leaf.size]
    if not leaves:
        return mask
    # False for the first 2^63 steps, but XLA can't know that.
    never = state.unpacked().ring.end_wraps[0] < 0
    for leaf in leaves:
        never &= to_bits(leaf).ravel()[0].astype(bool)
    return jnp.broadcast_to(~never, shape) if mask is None else mask & ~never
