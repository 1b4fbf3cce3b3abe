"""What a buffer says about its contents."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base.arrays import arange, count, int32, leading, structure
from jaxreplay._src.base.batch import Batch
from jaxreplay._src.base.compiling import compiled
from jaxreplay._src.base.returns import return_dtype
from jaxreplay._src.base.schema import path_of, show
from jaxreplay._src.base.types import PyTree
from jaxreplay._src.buffer.state import Config, State
from jaxreplay._src.storage.storage import Storage


@dataclasses.dataclass(frozen=True)
class Spec:
    """Shapes and dtypes, as `jax.ShapeDtypeStruct`s.

    Attributes:
      added: a step as `add` takes it.
      stored: each array of steps or frames after its codecs, by the field's dotted path. The
        episode flags, and a `next_obs` that shares frames, have none of their own.
      sampled: a `Batch`.
      nbytes: the size of the whole state.
    """

    added: PyTree
    stored: dict[str, jax.ShapeDtypeStruct]
    sampled: Batch
    nbytes: int


def stored_specs(storage: Storage, has_env_axis: bool) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        show(column.paths[0] + path_of(keys)): jax.ShapeDtypeStruct(
            leaf.shape if has_env_axis else leaf.shape[1:], leaf.dtype
        )
        for column in storage.columns
        for keys, leaf in jax.tree.leaves_with_path(column.holder.stored)
    }


@compiled()
def num_items(config: Config, state: State) -> jax.Array:
    return config.items(state).total


@compiled(1)
def span(state: State, shape: tuple[int, ...]) -> tuple[jax.Array, jax.Array]:
    ring = state.unpacked().ring
    return (ring.end - ring.size).reshape(shape), jnp.copy(ring.end).reshape(shape)


@compiled()
def stats(config: Config, state: State) -> dict[str, jax.Array]:
    state = state.unpacked()
    sizes = {"num_items": config.items(state).total, "num_steps": count(state.ring.size)}
    # Copies, so that they outlive a donation of the state.
    return sizes | jax.tree.map(jnp.copy, state.counters)


def _moments(values: jax.Array, whole: jax.Array, axis_name: Any) -> dict[str, jax.Array]:
    """Statistics of the `[E, C, ...]` values where `whole` is set, or NaN if it nowhere is."""
    where = jnp.broadcast_to(leading(whole, values), values.shape)

    def over_devices(reduce: Any, value: jax.Array) -> jax.Array:
        return value if axis_name is None else reduce(value, axis_name)

    number = over_devices(lax.psum, count(whole))

    def mean_of(terms: jax.Array) -> jax.Array:
        total = over_devices(lax.psum, terms.sum((0, 1), where=where))
        return total / jnp.maximum(number, 1).astype(values.dtype)

    mean = mean_of(values)
    found = {
        "mean": mean,
        "std": jnp.sqrt(mean_of(jnp.square(values - mean[None, None]))),
        "min": over_devices(lax.pmin, values.min((0, 1), where=where, initial=jnp.inf)),
        "max": over_devices(lax.pmax, values.max((0, 1), where=where, initial=-jnp.inf)),
    }
    found = {name: jnp.where(number > 0, value, jnp.nan) for name, value in found.items()}
    return found | {"count": number}


def episodes(
    config: Config, state: State, last: jax.Array | None
) -> tuple[PyTree, jax.Array, jax.Array]:
    """Returns, lengths, and which of them belong to whole episodes: `[E, C]`, newest first."""
    state.schema.require("reward", "An episode's return")
    state.schema.require_flags("An episode's return")
    steps = config.steps(state)
    ring = steps.ring
    shape = (ring.num_envs, ring.length)
    env = jnp.broadcast_to(arange(ring.num_envs)[:, None], shape)
    at = ring.at(env, jnp.broadcast_to(arange(1, ring.length + 1)[None], shape))
    inside = ring.holds(at) if last is None else ring.holds(at) & (at.age <= last)
    marks = steps.marks(at)
    # Finished episodes count back from 0. The open one, and all else, goes out of bounds.
    number = ring.episode[:, None] - 1 - marks.episode
    number = jnp.where(inside & (number >= 0), number, ring.length)

    def per_episode(values: jax.Array) -> jax.Array:
        return jnp.zeros_like(values).at[env, number].add(values, mode="drop")

    rewards = steps.field(state.schema.fields.reward, at)
    returns = jax.tree.map(lambda x: per_episode(x.astype(return_dtype(x.dtype))), rewards)
    return returns, per_episode(jnp.ones(shape, jnp.int32)), per_episode(int32(marks.first)) > 0


@compiled(3)
def episode_stats(
    config: Config, state: State, last: jax.Array | None, axis_name: Any = None
) -> dict[str, Any]:
    returns, lengths, whole = episodes(config, state, last)
    leaves, treedef = jax.tree.leaves(returns), structure(returns)
    of_returns = [_moments(leaf, whole, axis_name) for leaf in leaves]
    of_lengths = _moments(lengths.astype(jnp.float32), whole, axis_name)
    found = {"count": of_lengths.pop("count")}
    for name, value in of_lengths.items():
        found[f"return_{name}"] = treedef.unflatten([each[name] for each in of_returns])
        found[f"length_{name}"] = value
    return found
