"""The programs that `Stateful` runs. They take the state as a list, which is faster to pass."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._src.base.arrays import int32, nbytes, structure
from jaxreplay._src.base.batch import Batch, Index
from jaxreplay._src.buffer import writing
from jaxreplay._src.buffer.buffer import Buffer
from jaxreplay._src.buffer.state import State
from jaxreplay._src.host import interrupts
from jaxreplay._src.sharded.sharded import Sharded, on_each_device
from jaxreplay._src.stateful.pieces import Rows

Leaves = list[jax.Array]

_SMALL_BATCH = 2**17  # Bytes.


class Writes(NamedTuple):
    """The checked arguments of a priority update, and of an `add` or `extend` that follows it."""

    update: tuple[Any, Any, Any, Any] | None = None  # `env`, `t`, `priority` and `mask`.
    rows: Rows | None = None


def as_held(buffer: Buffer | Sharded, state: State) -> State:
    """With as few arrays as can be, since each takes time to pass to a program and back."""
    return state.packed(even_on_cpu=isinstance(buffer, Buffer))


def as_given(state: State) -> State:
    """The inverse of `as_held`: the form that `init` gives."""
    return state if state.ring.platform.is_accelerator else state.unpacked()


def _as_one_kernel(step: Callable[[State], tuple[State, Any]], state: State) -> tuple[State, Any]:
    """`step(state)`, in a loop of one trip.

    On a CPU, XLA makes one kernel of a loop that moves little data. Outside one, it would hand
    each access to a large array to another thread, which takes longer than the work.
    """
    out = jax.eval_shape(step, state)[1]
    if nbytes(out) > _SMALL_BATCH:
        return step(state)
    trips = 1 + int32(state.ring.size[0] < 0)  # XLA would remove a loop that it knew to be so.
    start = state, jax.tree.map(jnp.zeros_like, out)
    return jax.lax.fori_loop(0, trips, lambda _, carry: step(carry[0]), start)


def _written(buffer: Buffer | Sharded, state: State, writes: Writes) -> State:
    if writes.update is not None:
        env, t, priority, mask = writes.update
        state = buffer.update_priorities(state, Index(env, t), priority, mask=mask)
    if writes.rows is not None:
        leaves, *options = writes.rows
        lead = leaves[0].shape[: leaves[0].ndim - len(state.schema.leaves[0].shape)]
        state = buffer._write(state, state.schema.treedef.unflatten(leaves), lead, *options)
    return state


def _sample(
    buffer: Buffer | Sharded,
    state: State,
    how: tuple[int, bool],
    key_data: jax.Array,
    beta: Any,
    view: Any,
) -> tuple[jax.Array, Batch, jax.Array]:
    """Gives the next key, the batch, and the number of items with whether all rows are valid."""
    size, replace = how
    key, batch_key = jax.random.split(jax.random.wrap_key_data(key_data))
    batch = buffer.sample(state, batch_key, size, beta=beta, replace=replace, view=view)

    def items(local: Buffer, state: State) -> jax.Array:
        return local._parts.items(state, view).total[None]

    stored = on_each_device(buffer, items, state).sum()
    status = jnp.stack([stored, batch.valid.all().astype(stored.dtype)])
    return jax.random.key_data(key), batch, status


def _apply(
    buffer: Buffer | Sharded, state: State, fn: Callable[..., Any], *args: Any
) -> tuple[State, Any]:
    result = interrupts.allowing_ctrl_c(fn, state, *args)
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], State)):
        raise ValueError(
            f"`fn` must return `(state, out)`, got {type(result).__name__}. Return "
            "`state, None` if there is no output."
        )
    buffer._check(result[0])
    if structure(result[0]) != structure(state):
        raise ValueError("`fn` returned a state of other steps. Return the one it was given.")
    return result


def _refused(buffer: Buffer | Sharded, state: State, rows: Rows) -> tuple[jax.Array, jax.Array]:
    """`[T, E]`, the steps that would be refused, and `[1, E]`, where `pop` can free nothing."""
    num_axes = rows.mask.ndim

    def on_device(local: Buffer, state: State, steps: Any) -> tuple[jax.Array, jax.Array]:
        config, ring = local._parts, state.unpacked().ring
        is_all_waiting = config.view.starts.oldest_waiting(ring) == ring.size
        is_stuck = is_all_waiting & (config.items(state).counts == 0)
        return writing.refused(config, num_axes, state, *steps), is_stuck[None]

    steps = ((rows.leaves, rows.mask), num_axes - 1)
    return on_each_device(buffer, on_device, state, steps, out=1)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Structure:
    treedef: Any


# Gives the next leaves and its output. That comes flat, because building it runs the constructors
# of the user's classes, which may raise, and must wait until the leaves have been stored.
Program = Callable[..., tuple[Leaves, Leaves, Structure]]


def _is_debugging() -> bool:
    """Under these flags `jit` raises after it has run, when a donated state is gone."""
    return bool(jax.debug_nans.value or jax.debug_infs.value)


class Programs:
    """All but `sample` and `refused` are a `Program`, which donates the leaves.

    The buffer is closed over, since passing its floats would cost a transfer in each call.
    """

    def __init__(self, buffer: Buffer | Sharded, treedef: Any):
        def donating(
            function: Callable[..., tuple[State, Any]], *static: int, is_users: bool = False
        ) -> Program:
            def program(leaves: Leaves, *args: Any) -> tuple[Leaves, Leaves, Structure]:
                state, out = function(as_given(treedef.unflatten(leaves)), *args)
                flat, out_treedef = jax.tree.flatten(out)
                return jax.tree.leaves(as_held(buffer, state)), flat, Structure(out_treedef)

            in_place = jax.jit(program, donate_argnums=0, static_argnums=static)
            copying = jax.jit(program, static_argnums=static)

            def run(*args: Any) -> tuple[Leaves, Leaves, Structure]:
                if not _is_debugging():
                    return in_place(*args)
                if is_users:
                    return copying(*args)
                with jax.debug_nans(False), jax.debug_infs(False):  # These only move values.
                    return in_place(*args)

            return run

        def write_back(state: State, index: Index, fields: Any, mask: Any) -> tuple[State, None]:
            return buffer._write_back(state, index, fields, mask=mask), None

        def sample(leaves: Leaves, *args: Any) -> Any:
            return _sample(buffer, treedef.unflatten(leaves), *args)

        def write_and_sample(state: State, writes: Writes, *args: Any) -> tuple[State, Any]:
            def step(state: State) -> tuple[State, Any]:
                state = _written(buffer, state, writes)
                return state, _sample(buffer, state, *args)

            if isinstance(buffer, Sharded) or state.ring.platform.is_accelerator:
                return step(state)
            return _as_one_kernel(step, state)

        self.write = donating(lambda state, writes: (_written(buffer, state, writes), None))
        self.write_and_sample = donating(write_and_sample, 2)
        self.apply = donating(functools.partial(_apply, buffer), 1, is_users=True)
        self.write_back = donating(write_back)
        self.truncate = donating(lambda state, mask: (buffer.truncate(state, mask), None))
        self.pop = donating(buffer.pop)
        self.sample = jax.jit(sample, static_argnums=1)
        self.refused = jax.jit(functools.partial(_refused, buffer))
