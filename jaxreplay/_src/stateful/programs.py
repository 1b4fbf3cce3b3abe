"""The compiled programs that `Stateful` runs.

They work on a dict of states, one for each buffer. Between calls it is a list of leaves, which is
faster to pass.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._src.base import AnyArray, Array, PyTree
from jaxreplay._src.base.arrays import count, nbytes, structure
from jaxreplay._src.buffer import Config, Request, State, engine_of, writing
from jaxreplay._src.compute import after
from jaxreplay._src.host import interrupts
from jaxreplay._src.mixture.mixture import as_passed, members_of
from jaxreplay._src.stateful.packed_batch import PackedBatch
from jaxreplay._src.stateful.sources import Sources
from jaxreplay._src.steps import Batch, Index, Rows

Leaves = list[Array]
States = dict[str, State]

_SMALL_BATCH = 2**17  # Bytes.


class Writes(NamedTuple):
    """The checked arguments of a priority update, and of an add after it, by buffer."""

    # Each update is `(env, t, priority, mask)`.
    updates: dict[str, tuple[AnyArray, AnyArray, AnyArray, AnyArray | None]]
    rows: dict[str, Rows]


def as_given(states: States) -> States:
    """The inverse of `Programs.as_held`. Returns the states in the layout that `init` gives."""
    return {n: s if s.ring.platform.joins_arrays else s.unpacked() for n, s in states.items()}


def _as_one_kernel(step: Callable[[States], tuple[States, PyTree]], states: States) -> PyTree:
    """Calls `step(states)` inside a loop that runs once.

    On a CPU, XLA makes one kernel of a loop that moves little data. Outside a loop, it would hand
    each access to a large array to another thread, which takes longer than the work itself.
    """
    out = jax.eval_shape(step, states)[1]
    if nbytes(out) > _SMALL_BATCH:
        return step(states)
    # XLA would remove the loop if it knew that this is 1.
    trips = after([state.ring.size for state in states.values()], jnp.int32(1))
    start = states, jax.tree.map(jnp.zeros_like, out)
    return jax.lax.fori_loop(0, trips, lambda _, carry: step(carry[0]), start)


def _count_dropped(config: Config, state: State, dropped: Array) -> State:
    return state.unpacked().counted(dropped_steps=count(dropped)).packed()


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Structure:
    treedef: PyTree


# Returns the next leaves and its output. The output comes flat, because rebuilding it runs the
# constructors of the user's classes. They may raise, so the leaves must be stored first.
Program = Callable[..., tuple[Leaves, Leaves, Structure]]


class Programs:
    """All but `sample` and `refused` are a `Program`, which donates the leaves.

    The buffers are closed over, since passing their floats would cost a transfer in each call.
    """

    def __init__(self, sources: Sources, states: States, makes_parcels: bool):
        self._sources, self._replay, self._makes_parcels = sources, sources.replay, makes_parcels
        self.engines = {name: engine_of(buffer) for name, buffer in sources.buffers.items()}
        self.treedef = structure(jax.eval_shape(self.as_held, states))
        self.write = self._donating(lambda *args: (self._written(*args), None))
        self.write_and_sample = self._donating(self._write_and_sample, 2)
        self.apply = self._donating(self._apply, 1, is_users=True)
        self.edit = self._donating(self._edit, 1, 2)
        self.pop = self._donating(self._pop, 1)
        self.interrupt = self._donating(self._interrupt, 1)
        self.sample = jax.jit(self._sample_leaves, static_argnums=1)
        # Every host of a mesh reads all of the result.
        mesh = next((engine.mesh for engine in self.engines.values() if engine.mesh), None)
        copied: PyTree = {"out_shardings": jax.NamedSharding(mesh, jax.P())} if mesh else {}
        self.refused = jax.jit(self._refused, static_argnums=0, **copied)

    def as_held(self, states: States) -> States:
        """Packs the small arrays together, since each array takes time to pass to a program."""
        return {n: s.packed(even_on_cpu=self.engines[n].mesh is None) for n, s in states.items()}

    def _donating(
        self, function: Callable[..., tuple[States, PyTree]], *static: int, is_users: bool = False
    ) -> Program:
        def program(leaves: Leaves, *args: PyTree) -> tuple[Leaves, Leaves, Structure]:
            states, out = function(as_given(self.treedef.unflatten(leaves)), *args)
            flat, out_treedef = jax.tree.flatten(out)
            return jax.tree.leaves(self.as_held(states)), flat, Structure(out_treedef)

        in_place = jax.jit(program, donate_argnums=0, static_argnums=static)
        copying = jax.jit(program, static_argnums=static)

        def run(*args: PyTree) -> tuple[Leaves, Leaves, Structure]:
            # Under these flags, `jit` raises after it has run, when a donated state is gone.
            if not (jax.debug_nans.value or jax.debug_infs.value):
                return in_place(*args)
            if is_users:
                return copying(*args)
            with jax.debug_nans(False), jax.debug_infs(False):  # Our programs only move values.
                return in_place(*args)

        return run

    def _written(self, states: States, writes: Writes) -> States:
        states = dict(states)
        for name, (env, t, priority, mask) in writes.updates.items():
            engine = self.engines[name]
            states[name] = engine.update_priorities(states[name], Index(env, t), priority, mask)
        return states | {n: self.engines[n].add(states[n], x) for n, x in writes.rows.items()}

    def _sample(
        self, states: States, source: str | None, request: Request, key_data: Array
    ) -> tuple[Array, Batch | PackedBatch, Array]:
        """Returns the next key, the batch, and `[*items of each buffer, all rows valid]`."""
        size, replace, beta = request.size, request.replace, request.beta
        view, last = request.pool.view, request.pool.last
        key, batch_key = jax.random.split(jax.random.wrap_key_data(key_data))
        replay, state = self._sources.choose(source, states)
        batch = replay.sample(
            state, batch_key, size, beta=beta, replace=replace, view=view, last=last
        )
        names = self._sources.needs(source, size, replace)
        stored = (self.engines[name].num_items(states[name], view) for name in names)
        status = jnp.array([*stored, batch.valid.all().astype(jnp.int32)])
        return (
            jax.random.key_data(key),
            PackedBatch.of(batch) if self._makes_parcels else batch,
            status,
        )

    def _sample_leaves(self, leaves: Leaves, *args: PyTree) -> PyTree:
        return self._sample(self.treedef.unflatten(leaves), *args)

    def _write_and_sample(self, states: States, writes: Writes, *args: PyTree) -> PyTree:
        def step(states: States) -> tuple[States, PyTree]:
            states = self._written(states, writes)
            return states, self._sample(states, *args)

        if any(self.engines[n].mesh or s.ring.platform.saves_kernels for n, s in states.items()):
            return step(states)
        return _as_one_kernel(step, states)

    def _edit(self, states: States, source: str, method: str, *args: PyTree) -> tuple[States, None]:
        """Calls a method of one engine that returns only the new state."""
        return states | {source: getattr(self.engines[source], method)(states[source], *args)}, None

    def _interrupt(
        self, states: States, source: str, mask: Array, dropped: Array
    ) -> tuple[States, None]:
        """Truncates the envs in `mask`, and adds `[E]` counts to `dropped_steps`."""
        engine = self.engines[source]
        state = engine.run(_count_dropped, engine.truncate(states[source], mask), (dropped, 0))
        return states | {source: state}, None

    def _pop(self, states: States, source: str) -> tuple[States, Batch]:
        rest, batch = self.engines[source].pop(states[source])
        return states | {source: rest}, batch

    def _apply(self, states: States, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        result = interrupts.allowing_ctrl_c(fn, as_passed(self._replay, dict(states)), *args)
        if not (
            isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], State | dict)
        ):
            raise ValueError(
                f"`fn` must return `(state, out)`, got {type(result).__name__}. Return "
                "`state, None` if there is no output."
            )
        changed = {member.name: member.state for member in members_of(self._replay, result[0])}
        if structure(changed) != structure(states):
            raise ValueError(
                "`fn` returned a state with other fields. Return the one it was given."
            )
        return changed, result[1]

    def _refused(self, source: str, state: State, rows: Rows) -> tuple[Array, Array]:
        env_axis = len(rows.leading_shape(state.schema)) - 1
        return self.engines[source].run(writing.refused, state, (rows, env_axis), out=1)
