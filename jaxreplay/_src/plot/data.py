"""Copies what the plots show to the host: a few numbers for each step, never the observations."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import Array, PyTree
from jaxreplay._src.base.arrays import arange
from jaxreplay._src.buffer import (
    Buffer,
    Engine,
    Sharded,
    State,
    engine_of,
    operation,
    reading,
    summaries,
)
from jaxreplay._src.stateful.stateful import Stateful, read_state
from jaxreplay._src.steps import Batch, Index, path_of, show

T = TypeVar("T")
Plottable = Buffer | Sharded | Stateful


class Slots(NamedTuple):
    """Every slot of the rings. `cursor` and `end` are `[E]`, and the rest are `[E, length]`."""

    cursor: np.ndarray
    end: np.ndarray
    age: np.ndarray  # 1 for the newest step.
    stored: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    drawable: np.ndarray
    probability: np.ndarray


class Returns(NamedTuple):
    """The `N` finished episodes that are fully stored, in the order in which they ended."""

    t: np.ndarray  # [N], the time step at which each one ended.
    series: dict[str, np.ndarray]  # [N] for each number in a step's reward, by name.


def read(reader: Callable[[Engine, State], T], buffer: Plottable, state: State | None) -> T:
    """Checks the arguments of a plot, and calls `reader`. A `Stateful` is read without a copy."""
    _check_concrete(state)
    return read_state(lambda one, its: reader(engine_of(one, its), its), buffer, state)


def _check_concrete(tree: PyTree) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        raise ValueError("A picture needs values. Draw it outside `jit`, `scan` and `vmap`.")


def check_batch(batch: object) -> None:
    if not isinstance(batch, Batch):
        raise TypeError(
            f"`batch` must be a `Batch`, got {type(batch).__name__}. Pass all that `sample` gave."
        )
    _check_concrete(batch)


@operation()
def _marks(engine: Engine, state: State) -> tuple[Array, ...]:
    ring = state.ring
    env, slot = jnp.meshgrid(arange(ring.num_envs), arange(ring.length), indexing="ij")
    at = ring.at_slot(env, slot)
    marks, stored = engine.steps(state).marks(at), ring.holds(at)
    flags = stored & marks.terminated, stored & marks.done & ~marks.terminated
    return ring.cursor, ring.end, at.age, stored, *flags


@jax.jit
def _chances(engine: Engine, state: State, index: Index) -> tuple[Array, Array]:
    # The compiler drops the reads of the data, which is unused.
    batch = reading.get(engine, state, index, None)
    return batch.valid, batch.probability


def slots(engine: Engine, state: State) -> Slots:
    # `np.array` copies, so nothing here keeps a later write from reusing the state's memory.
    cursor, end, age, stored, terminated, truncated = map(np.array, _marks(engine, state))
    env = np.repeat(np.arange(len(age), dtype=np.int32), age.shape[1])
    index = Index(jnp.asarray(env), jnp.asarray((end[:, None] - age).ravel()))
    drawable, chance = (np.asarray(x).reshape(age.shape) for x in _chances(engine, state, index))
    return Slots(cursor, end, age, stored, terminated, truncated, drawable, chance)


@operation()
def _episodes(engine: Engine, state: State) -> tuple[PyTree, ...]:
    ring = state.ring
    return *summaries.episodes(engine, state, None), ring.end, ring.episode_steps


def episode_returns(engine: Engine, state: State) -> Returns:
    totals, lengths, is_whole, end, episode_steps = jax.tree.map(np.array, _episodes(engine, state))
    newer = episode_steps[:, None] + np.cumsum(lengths, 1) - lengths
    t = (end.astype(np.uint32).astype(np.int64)[:, None] - newer - 1)[is_whole]
    order, series = np.argsort(t, kind="stable"), {}
    for keys, leaf in jax.tree_util.tree_leaves_with_path(totals):
        name, values = show((state.schema.fields.reward, *path_of(keys))), leaf[is_whole][order]
        for position in np.ndindex(leaf.shape[2:]):
            series[f"{name}{list(position) or ''}"] = values[:, *position]
    return Returns(t[order], series)
