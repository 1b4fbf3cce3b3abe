"""Brings what the pictures show to the host: a few numbers a step, and never the observations."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base.arrays import arange
from jaxreplay._src.base.batch import Batch, Index
from jaxreplay._src.base.schema import path_of, show
from jaxreplay._src.buffer import summaries
from jaxreplay._src.buffer.buffer import Buffer
from jaxreplay._src.buffer.state import State
from jaxreplay._src.sharded.sharded import Sharded, on_each_device
from jaxreplay._src.stateful.stateful import Stateful

T = TypeVar("T")
Source = Buffer | Sharded | Stateful


class Slots(NamedTuple):
    """Every slot of the rings. The arrays are `[E, C]`, but `cursor` and `end` are `[E]`."""

    cursor: np.ndarray
    end: np.ndarray
    age: np.ndarray  # 1 for the newest step.
    stored: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    drawable: np.ndarray
    probability: np.ndarray


class Returns(NamedTuple):
    """The `N` episodes that are stored whole, in the order of `t`."""

    t: np.ndarray  # [N], of each one's last step.
    series: dict[str, np.ndarray]  # [N] for each number in a step's reward, by name.


def read(reader: Callable[[Buffer | Sharded, State], T], buffer: Source, state: Any) -> T:
    """`reader(buffer, state)`, checked. A `Stateful` is read under its lock, without a copy."""
    if isinstance(buffer, Stateful):
        if state is not None:
            raise ValueError("A `Stateful` holds its own state. Leave `state` out.")
        return buffer._read(lambda own: reader(buffer._buffer, own))
    if not isinstance(buffer, Buffer | Sharded):
        raise ValueError(
            f"`buffer` must be a `Buffer`, a `Sharded` or a `Stateful`, got "
            f"{type(buffer).__name__}. For a `Mixture`, plot each of its buffers."
        )
    if not isinstance(state, State):
        raise ValueError(
            f"`state` must be this buffer's state, got {type(state).__name__}. Pass it second."
        )
    buffer._check(state)
    _check_concrete(state)
    return reader(buffer, state)


def _check_concrete(tree: Any) -> None:
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(tree)):
        raise ValueError("A picture needs values. Draw it outside `jit`, `scan` and `vmap`.")


def check_batch(batch: Any) -> None:
    if not isinstance(batch, Batch):
        raise TypeError(
            f"`batch` must be a `Batch`, got {type(batch).__name__}. Pass all that `sample` gave."
        )
    _check_concrete(batch)


@jax.jit
def _marks(buffer: Buffer | Sharded, state: State) -> tuple[jax.Array, ...]:
    def on_device(buffer: Buffer, state: State) -> tuple[jax.Array, ...]:
        ring = state.unpacked().ring
        env, slot = jnp.meshgrid(arange(ring.num_envs), arange(ring.length), indexing="ij")
        at = ring.at_slot(env, slot)
        marks, stored = buffer._parts.steps(state).marks(at), ring.holds(at)
        flags = stored & marks.terminated, stored & marks.done & ~marks.terminated
        return ring.cursor, ring.end, at.age, stored, *flags

    return on_each_device(buffer, on_device, state)


@jax.jit
def _chances(buffer: Buffer | Sharded, state: State, index: Index) -> tuple[jax.Array, jax.Array]:
    batch = buffer.get(state, index)  # The compiler drops the reads of its data.
    return batch.valid, batch.probability


def slots(buffer: Buffer | Sharded, state: State) -> Slots:
    # `np.array` copies, so nothing here keeps a later write from reusing the state's memory.
    cursor, end, age, stored, terminated, truncated = map(np.array, _marks(buffer, state))
    env = np.repeat(np.arange(len(age), dtype=np.int32), age.shape[1])
    index = Index(jnp.asarray(env), jnp.asarray((end[:, None] - age).ravel()))
    drawable, chance = (np.asarray(x).reshape(age.shape) for x in _chances(buffer, state, index))
    return Slots(cursor, end, age, stored, terminated, truncated, drawable, chance)


@jax.jit
def _episodes(buffer: Buffer | Sharded, state: State) -> Any:
    def on_device(buffer: Buffer, state: State) -> Any:
        ring = state.unpacked().ring
        return *summaries.episodes(buffer._parts, state, None), ring.end, ring.open

    return on_each_device(buffer, on_device, state)


def episode_returns(buffer: Buffer | Sharded, state: State) -> Returns:
    totals, lengths, is_whole, end, open_ = jax.tree.map(np.array, _episodes(buffer, state))
    newer = open_[:, None] + np.cumsum(lengths, 1) - lengths
    t = (end.astype(np.uint32).astype(np.int64)[:, None] - newer - 1)[is_whole]
    order, series = np.argsort(t, kind="stable"), {}
    for keys, leaf in jax.tree.leaves_with_path(totals):
        name, values = show((state.schema.fields.reward, *path_of(keys))), leaf[is_whole][order]
        for position in np.ndindex(leaf.shape[2:]):
            series[f"{name}{list(position) or ''}"] = values[:, *position]
    return Returns(t[order], series)
