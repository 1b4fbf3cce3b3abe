"""Counts and statistics of what a buffer stores."""

import dataclasses
import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base import AnyArray, Array, MeshAxes, PyTree, Shape
from jaxreplay._src.base.arrays import (
    arange,
    count,
    int32,
    leading,
    saturating_sum,
    structure,
    with_axes,
)
from jaxreplay._src.buffer.engine import Engine, Pool
from jaxreplay._src.buffer.operations import operation
from jaxreplay._src.buffer.state import State
from jaxreplay._src.steps import Batch, path_of, show
from jaxreplay._src.steps.returns import return_dtype
from jaxreplay._src.storage import Storage
from jaxreplay._src.views.base import View


@dataclasses.dataclass(frozen=True)
class Spec:
    """What `Buffer.spec` returns."""

    added: PyTree
    stored: dict[str, jax.ShapeDtypeStruct]
    sampled: Batch
    nbytes: int


def stored_specs(storage: Storage, env_shape: Shape) -> dict[str, jax.ShapeDtypeStruct]:
    return {
        show(column.paths[0] + path_of(keys)): with_axes(env_shape, leaf)
        for column in storage.columns
        for keys, leaf in jax.tree_util.tree_leaves_with_path(column.holder.stored)
    }


def _over_devices(reduce: Callable[..., Array], value: Array, mesh_axes: MeshAxes) -> Array:
    return reduce(value, mesh_axes) if mesh_axes else value


@operation(on_mesh="replicated")
def num_items(engine: Engine, state: State, view: View | None = None) -> Array:
    return _over_devices(lax.psum, engine.items(state, Pool(view)).total, engine.mesh_axes)


@operation(on_mesh="replicated")
def num_to_sample(engine: Engine, state: State, *, on_every_device: bool = True) -> Array:
    """The number of items, or 0 unless there is some mass to draw from."""
    has_mass, axes = int32(engine.total(state) > 0), engine.mesh_axes
    has_mass = _over_devices(lax.pmin if on_every_device else lax.pmax, has_mass, axes)
    return _over_devices(lax.psum, engine.items(state).total, axes) * has_mass


@operation()
def total_mass(engine: Engine, state: State, pool: Pool) -> Array:
    """`[1]`, so that on a mesh the result has one entry for each device."""
    return engine.total(state, pool)[None]


@operation()
def span(engine: Engine, state: State) -> tuple[Array, Array]:
    ring, shape = state.ring, (-1,) if engine.env_shape else ()
    return (ring.end - ring.size).reshape(shape), jnp.copy(ring.end).reshape(shape)


@operation(on_mesh="replicated")
def stats(engine: Engine, state: State) -> dict[str, Array]:
    sizes = {"num_items": engine.items(state).total, "num_steps": count(state.ring.size)}
    add_up = functools.partial(lax.psum, axis_name=engine.mesh_axes)
    # The results are new arrays, so that they outlive a donation of the state.
    return {
        name: saturating_sum(number, add_up) if engine.mesh_axes else jnp.copy(number)
        for name, number in (sizes | state.counters).items()
    }


def _moments(values: Array, whole: Array, mesh_axes: MeshAxes) -> dict[str, Array]:
    """Summarizes the `[E, length, ...]` values where `whole` is true. NaN if it never is."""
    where = jnp.broadcast_to(leading(whole, values), values.shape)
    over_devices = functools.partial(_over_devices, mesh_axes=mesh_axes)
    number = over_devices(lax.psum, count(whole))

    def mean_of(terms: Array) -> Array:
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


def episodes(engine: Engine, state: State, last: AnyArray | None) -> tuple[PyTree, Array, Array]:
    """Finds each env's episodes, newest first: returns, lengths, and which are fully stored."""
    state.schema.require("reward", "An episode's return")
    state.schema.require_flags("An episode's return")
    steps = engine.steps(state)
    ring = steps.ring
    shape = (ring.num_envs, ring.length)
    env = jnp.broadcast_to(arange(ring.num_envs)[:, None], shape)
    at = ring.at(env, jnp.broadcast_to(arange(1, ring.length + 1)[None], shape))
    inside = ring.holds(at) if last is None else ring.holds(at) & (at.age <= last)
    marks = steps.marks(at)
    # Finished episodes are numbered from the newest, 0. Every other step is sent out of bounds.
    number = ring.episode[:, None] - 1 - marks.episode
    number = jnp.where(inside & (number >= 0), number, ring.length)

    def per_episode(values: Array) -> Array:
        return jnp.zeros_like(values).at[env, number].add(values, mode="drop")

    rewards = steps.field(state.schema.fields.reward, at)
    returns = jax.tree.map(lambda x: per_episode(x.astype(return_dtype(x.dtype))), rewards)
    lengths = per_episode(jnp.ones(shape, jnp.int32))
    return returns, lengths, per_episode(int32(marks.first)) > 0


@operation(is_read=True, on_mesh="replicated")
def episode_stats(engine: Engine, state: State, last: AnyArray | None) -> dict[str, PyTree]:
    returns, lengths, whole = episodes(engine, state, last)
    leaves, treedef = jax.tree.leaves(returns), structure(returns)
    of_returns = [_moments(leaf, whole, engine.mesh_axes) for leaf in leaves]
    of_lengths = _moments(lengths.astype(jnp.float32), whole, engine.mesh_axes)
    found = {"count": of_lengths.pop("count")}
    for name, value in of_lengths.items():
        found[f"return_{name}"] = treedef.unflatten([each[name] for each in of_returns])
        found[f"length_{name}"] = value
    return found
