"""The compiled programs that `Stateful` runs.

They work on a dict of states, one for each buffer. Between calls it is a list of leaves, which is
faster to pass.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, PyTree
from jaxreplay._src.base.arrays import int32, nbytes, structure
from jaxreplay._src.buffer import Request, State, reading, routing, summaries, writing
from jaxreplay._src.compute import after
from jaxreplay._src.compute.packing import Packed, pack
from jaxreplay._src.host import interrupts
from jaxreplay._src.mixture import mixing
from jaxreplay._src.mixture.mixture import States, as_passed, members_of, shares_of
from jaxreplay._src.stateful.sources import Sources
from jaxreplay._src.stateful.staging import CopiedUpdate, Staged, Writes, unstaged
from jaxreplay._src.steps import Batch, Index, Picked, Rows

Leaves = list[Array]

_SMALL_BATCH = 2**17  # Bytes.


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Structure:
    treedef: PyTree


@dataclasses.dataclass(eq=False)
class SamplePlan:
    """What is the same in all calls of `sample` that share a compiled program."""

    source: str | None  # None for a whole mixture.
    needs: dict[str, int]  # The buffers that it draws from, and the fewest items each must have.
    most_items: int
    can_follow_writes: bool | None = None  # In one program. Unknown until a draw has succeeded.


class PackedBatch(NamedTuple):
    """A batch with its small arrays joined, since each array that leaves the host costs time."""

    structure: Structure
    leaves: list[Array | Packed]
    words: Array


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


# Returns the next leaves and its output. The output comes flat, because rebuilding it runs the
# constructors of the user's classes. They may raise, so the leaves must be stored first.
Program = Callable[..., tuple[Leaves, Leaves, Structure]]


class Programs:
    """All but `sample` and `refused` are a `Program`, which donates the leaves.

    The buffers are closed over, since passing their floats would cost a transfer in each call.
    """

    def __init__(self, sources: Sources, states: States, packs_batches: bool):
        self._sources, self._engines, self._packs_batches = sources, sources.engines, packs_batches
        self.treedef = structure(jax.eval_shape(self.as_held, states))
        self.write = self._donating(lambda *args: (self._written(*args), None), keeps_packed=True)
        self.write_and_sample = self._donating(self._write_and_sample, 2, keeps_packed=True)
        self.apply = self._donating(self._apply, 1, is_users=True)
        self.edit = self._donating(self._edit, 1, 2)
        self.sample = jax.jit(self._sample_leaves, static_argnums=1)
        # Every host of a mesh reads all of the result.
        mesh = next((engine.mesh for engine in self._engines.values() if engine.mesh), None)
        copied: PyTree = {"out_shardings": jax.NamedSharding(mesh, jax.P())} if mesh else {}
        self.refused = jax.jit(self._refused, static_argnums=0, **copied)

    def as_held(self, states: States) -> States:
        """Packs the small arrays together, since each array takes time to pass to a program."""
        return {n: s.packed(even_on_cpu=self._engines[n].mesh is None) for n, s in states.items()}

    def _donating(
        self,
        function: Callable[..., tuple[States, PyTree]],
        *static: int,
        is_users: bool = False,
        keeps_packed: bool = False,
    ) -> Program:
        def program(leaves: Leaves, *args: PyTree) -> tuple[Leaves, Leaves, Structure]:
            states = self.treedef.unflatten(leaves)
            states, out = function(states if keeps_packed else as_given(states), *args)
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

    def _written(self, states: States, given: Writes | Staged) -> States:
        states = dict(states)
        for writes in [given] if isinstance(given, dict) else unstaged(given):
            for name, write in writes.items():
                engine, state = self._engines[name], states[name]
                if isinstance(write, Rows | Picked):
                    states[name] = writing.extend(engine, state, write)
                else:
                    write = write.update() if isinstance(write, CopiedUpdate) else write
                    index, values = Index(write.env, write.t), (write.priority, write.mask)
                    states[name] = writing.update_priorities(engine, state, index, *values)
        return states

    def _sample(
        self, states: States, plan: SamplePlan, request: Request, key_data: Array
    ) -> tuple[Array, Batch | PackedBatch, Array]:
        """Returns the next key, the batch, and `[*items of each buffer, all rows valid]`."""
        members = self._sources.members(plan.source, states)
        _, engine, state = members[0]
        if plan.source is not None and engine.mesh is None:
            key_data, batch, status = reading.sample_next(engine, state, key_data, request)
        else:
            next_key, key = jax.random.split(jax.random.wrap_key_data(key_data))
            if plan.source is None:
                batch = mixing.sample(members, shares_of(self._sources.replay), key, request)
            else:
                batch = reading.sample(engine, state, key, request)
            view, key_data = request.pool.view, jax.random.key_data(next_key)
            stored = (summaries.num_items(self._engines[n], states[n], view) for n in plan.needs)
            status = jnp.array([*stored, int32(batch.valid.all())])
        leaves, treedef = jax.tree.flatten(batch)
        out = PackedBatch(Structure(treedef), *pack(leaves)) if self._packs_batches else batch
        return key_data, out, status

    def _sample_leaves(self, leaves: Leaves, *args: PyTree) -> PyTree:
        return self._sample(self.treedef.unflatten(leaves), *args)

    def _write_and_sample(self, states: States, writes: Staged, *args: PyTree) -> PyTree:
        def step(states: States) -> tuple[States, PyTree]:
            states = self._written(states, writes)
            return states, self._sample(states, *args)

        if any(
            self._engines[n].mesh or s.ring.platform.saves_kernels or routing.is_all_native(s)
            for n, s in states.items()
        ):
            return step(states)
        return _as_one_kernel(step, as_given(states))

    def _edit(
        self, states: States, source: str, write: Callable[..., PyTree], *args: PyTree
    ) -> tuple[States, PyTree]:
        result = write(self._engines[source], states[source], *args)
        state, out = (result, None) if isinstance(result, State) else result
        return {**states, source: state}, out

    def _apply(self, states: States, fn: Callable[..., PyTree], *args: PyTree) -> PyTree:
        replay = self._sources.replay
        result = interrupts.allowing_ctrl_c(fn, as_passed(replay, dict(states)), *args)
        is_pair = isinstance(result, tuple) and len(result) == 2
        if not (is_pair and isinstance(result[0], State | dict)):
            raise ValueError(
                f"`fn` must return `(state, out)`, got {type(result).__name__}. Return "
                "`state, None` if there is no output."
            )
        changed = {name: state for name, _, state in members_of(replay, result[0])}
        if structure(changed) != structure(states):
            raise ValueError(
                "`fn` returned a state with other fields. Return the one it was given."
            )
        return changed, result[1]

    def _refused(self, source: str, state: State, rows: Rows) -> tuple[Array, Array]:
        return writing.refused(self._engines[source], state, rows)
