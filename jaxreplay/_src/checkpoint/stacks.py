"""Runs the steps of a save or a restore on all the states that `vmap` has stacked.

The env axis stays first in a checkpoint's arrays, and the stack's axes follow it.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import Array, PyTree, Shape
from jaxreplay._src.buffer import Engine, State, writing
from jaxreplay._src.checkpoint import logical
from jaxreplay._src.steps import Schema


def shape_of(engine: Engine, state: State) -> Shape:
    """Returns the leading axes of a stack of states, or `()` for one state."""
    return state.small_array.shape[: -2 if engine.mesh else -1]


def for_each_state(engine: Engine, shape: Shape) -> Engine:
    """Gives every float setting the stack's shape. Those of a sweep have it already."""
    if 0 in shape:
        raise ValueError(f"This stack of states is empty, with shape {shape}. Save at least one.")

    def broadcast(keys: PyTree, leaf: PyTree) -> PyTree:
        if np.shape(leaf) not in ((), shape):
            raise ValueError(
                f"`{jax.tree_util.keystr(keys)[1:]}` has shape {np.shape(leaf)}, and the stack of "
                f"states has {shape}. Give it that shape, or make it a scalar."
            )
        return jnp.broadcast_to(leaf, shape) if shape else leaf

    return jax.tree_util.tree_map_with_path(broadcast, engine)


def beside(state: State, engine: Engine) -> Engine:
    """On explicit mesh axes, `vmap` needs the settings to be split as the states are."""
    sharding, shape = state.small_array.sharding, shape_of(engine, state)
    if not (shape and isinstance(sharding, jax.NamedSharding)):
        return engine
    spec = jax.sharding.PartitionSpec(*tuple(sharding.spec)[: len(shape)])
    return jax.device_put(engine, jax.NamedSharding(sharding.mesh, spec))


def _mapped(
    function: Callable[..., PyTree], shape: Shape, in_axes: PyTree = 0, out_axes: int = 0
) -> Callable[..., PyTree]:
    for size in reversed(shape):
        function = jax.vmap(function, in_axes, out_axes, axis_size=size)
    return function


def init(engine: Engine, schema: Schema, device: jax.Device | None, shape: Shape) -> State:
    # Not `buffer.init`, which refuses some `Fields` that an earlier release saved.
    return _mapped(lambda engine: writing.init(engine, schema, device), shape)(engine)


@jax.jit
def head_of(engine: Engine, state: State) -> tuple[logical.Arrays, Array]:
    """Returns the head, and the greatest age that any env stores."""
    head = _mapped(logical.head_of, shape_of(engine, state), 0, 1)(engine, state)
    ages = (x.max() for name, x in head.items() if name.startswith(("num_steps", "num_entries")))
    return head, functools.reduce(jnp.maximum, ages)


@functools.partial(jax.jit, static_argnames="width")
def chunk_of(engine: Engine, state: State, chunk: np.int32, *, width: int) -> logical.Arrays:
    read = functools.partial(logical.chunk_of, width=width)
    return _mapped(read, shape_of(engine, state), (0, 0, None), 1)(engine, state, chunk)


@functools.partial(jax.jit, static_argnums=2, donate_argnums=1)
def shrinking(engine: Engine, state: State, saved_steps: int | None) -> tuple[State, list[Array]]:
    """Also returns the arrays that were resized, or JAX would warn that it can't reuse them."""
    change = functools.partial(logical.shrinking, saved_steps=saved_steps)
    changed = _mapped(change, shape_of(engine, state))(engine, state)
    pairs = zip(jax.tree.leaves(state), jax.tree.leaves(changed), strict=True)
    return changed, [old for old, new in pairs if old.shape != new.shape]


def _in_place(write: Callable[..., State], *axes: int | None) -> Callable[..., State]:
    """`axes` are those that the stack has in the arguments after the state."""

    def on_stack(engine: Engine, state: State, *args: PyTree) -> State:
        return _mapped(write, shape_of(engine, state), (0, 0, *axes))(engine, state, *args)

    return jax.jit(on_stack, donate_argnums=1)


with_head = _in_place(logical.with_head, 1)
with_chunk = _in_place(logical.with_chunk, None, 1)
truncated = _in_place(writing.truncate, None)
