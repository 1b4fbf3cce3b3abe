"""The twins of `reading.sample` and `reading.sample_next`."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import Array, PyTree, jax_internals
from jaxreplay._src.base.arrays import from_bits, is_key, to_bits
from jaxreplay._src.buffer.engine import Engine, Request
from jaxreplay._src.buffer.native.state_members import StateMembers
from jaxreplay._src.buffer.native.writes import setting
from jaxreplay._src.buffer.state import State
from jaxreplay._src.compute import draws
from jaxreplay._src.kernel.calls import Address, Call, Members
from jaxreplay._src.steps import Batch, Index
from jaxreplay._src.steps.field_names import has_unread_ends, leaves_of_last_step
from jaxreplay._src.storage.storage import MARK_BITS, MARKS
from jaxreplay._src.views.sequences import Sequences
from jaxreplay._src.views.transitions import Transitions

# The steps of an item that a column reads, as members of a `Column`.
_FIRST_STEP, _LAST_STEP, _NEXT_STEP = ({"which": which} for which in range(3))
_PADDINGS = {"zeros": 1, "edge": 2}
_OF_EVERY_ROW = {
    "env": np.int32,
    "t": np.int32,
    "valid": np.bool_,
    "probability": np.float32,
    "weight": np.float32,
}


class _BatchPlan:
    """Plans one call of `sample`. Its methods return pytrees of addresses, for `values`."""

    def __init__(self, call: Call, engine: Engine, state: State, size: int):
        self._call, self._size = call, size
        self._of_state = StateMembers(call, engine, state)
        self.schema = self._of_state.storage.schema
        self._specs: dict[Address, Any] = {}  # Flags are read as bools, and keys as their bits.
        self.members: dict[str, PyTree] = {"size": size, "columns": []}
        self.members |= self._of_state.shared(with_marks=isinstance(engine.view, Transitions))
        self.members["items_before"] = call.result((engine.num_envs + 1,), np.int32)

    def result(self, name: str, dtype: type) -> Address:
        """Has the kernel fill in a member with a value for each row."""
        self.members[name] = self._call.result((self._size,), dtype)
        return self.members[name]

    def _column(self, column: Members, spec: jax.ShapeDtypeStruct, steps: Members) -> Address:
        lead = (self._size, steps["run"]) if "run" in steps else (self._size,)
        rows = self._call.result(lead + spec.shape, spec.dtype, column["stored"])
        self.members["columns"].append({**column, **steps, "rows": rows})
        return rows

    def mark(self, name: str, steps: Members) -> Address:
        column = {**self._of_state.column(MARKS), "size": 1, "mark": MARK_BITS[name]}
        return self._column(column, jax.ShapeDtypeStruct((), np.bool_), steps)

    def episode(self) -> Address:
        spec = jax.ShapeDtypeStruct((), np.int32)
        self.members["episode"] = self._column(self._of_state.column(MARKS), spec, _FIRST_STEP)
        return self.members["episode"]

    def leaf(self, number: int, steps: Members) -> Address:
        spec = self.schema.leaves[number]
        if (entry := self._of_state.entries.get(number)) is None:
            rows = self.mark(self.schema.flags[self.schema.paths[number][0]], steps)
        else:
            read = jax.eval_shape(to_bits, spec) if is_key(spec) else spec
            rows = self._column(self._of_state.column(entry), read, steps)
        self._specs[rows] = spec
        return rows

    def field(self, name: str, steps: Members) -> PyTree:
        return jax.tree.map(lambda number: self.leaf(number, steps), self.schema.numbered[name])

    def stack(self, name: str, steps: Members, view: Transitions) -> PyTree:
        """Like `field`, for an observation with its history."""
        names, numbered = self.schema.fields, self.schema.numbered

        def of_leaf(frame: int, newest: int) -> Address:
            column = {**steps, "run": view.history, "padding": _PADDINGS[view.fill]}
            if newest != frame:  # Both have one shape and dtype, and so the same strides.
                entry = self._of_state.entries[newest]
                column["next_frame"] = self._of_state.column(entry)["stored"]
            return self.leaf(frame, column)

        return jax.tree.map(of_leaf, numbered[names.obs], numbered[name])

    def sum_of(self, number: int) -> Address:
        """Has the kernel sum a float32 scalar over each n-step window."""
        column = self._of_state.column(self._of_state.entries[number])
        rows = self._call.result((self._size,), np.float32, column["stored"])
        self.members["rewards"] = {**column, "rows": rows}
        return rows

    def run(self, wanted: PyTree) -> PyTree:
        """Calls the kernel, and returns `wanted` with arrays in place of its addresses."""
        self._call.run("Sample", {**self.members, "num_columns": len(self.members["columns"])})

        def value(rows: Address) -> Array:
            array = self._call[rows]
            spec = self._specs.get(rows, array)
            return from_bits(array, spec.dtype) if is_key(spec) else array.astype(spec.dtype)

        return jax.tree.map(value, wanted)


def _steps(reader: _BatchPlan) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
    """Like `View.read`, each of these three returns the data by field, and other attributes."""
    data = {name: reader.field(name, _FIRST_STEP) for name in reader.schema.numbered}
    return reader.run((data, {}))


def _sequences(reader: _BatchPlan, view: Sequences) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
    run = {"run": view.before + view.length, "before": view.before}
    names, starts = reader.schema.numbered, view.start_fields
    data = {name: None if name in starts else reader.field(name, run) for name in names}
    extras = {
        "first": None if has_unread_ends(reader.schema) else reader.mark("first", run),
        "start": {name: reader.field(name, _FIRST_STEP) for name in starts} or None,
    }
    data, extras, valid = reader.run((data, extras, reader.members["valid"]))
    return data, extras | {"mask": jnp.broadcast_to(valid[:, None], (len(valid), run["run"]))}


def _transitions(
    reader: _BatchPlan, view: Transitions
) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
    schema, names = reader.schema, reader.schema.fields
    of_last = filter(None, (names.next_obs, *view.last_fields, *schema.flags))
    late = leaves_of_last_step(schema).union(jax.tree.leaves([schema.numbered[x] for x in of_last]))
    stacks = {names.obs, names.next_obs} if view.history else set()
    others = {name: x for name, x in schema.numbered.items() if name not in (names.reward, *stacks)}
    data = jax.tree.map(lambda i: reader.leaf(i, _LAST_STEP if i in late else _FIRST_STEP), others)
    for name in (name for name in schema.numbered if name in stacks):
        is_late = name in (names.next_obs, *view.last_fields)
        data[name] = reader.stack(name, _LAST_STEP if is_late else _FIRST_STEP, view)
    extras: dict[str, PyTree] = {}
    if next_fields := view.next_fields if names.next_obs else (names.obs, *view.next_fields):
        extras["next"] = {
            x: reader.stack(x, _NEXT_STEP, view) if x in stacks else reader.field(x, _NEXT_STEP)
            for x in dict.fromkeys(next_fields)
        }
        extras["has_next"] = reader.result("has_next", np.bool_)

    rewards = schema.numbered[names.reward]
    if schema.spec(rewards) == jax.ShapeDtypeStruct((), np.float32) and names.discount is None:
        data[names.reward] = reader.sum_of(rewards)
        return reader.run((data, extras | {"discount": reader.result("discount", np.float32)}))
    # For any other rewards or discounts, the kernel gathers the windows, and JAX sums them.
    window = {"run": view.n_step}
    parts = (
        reader.field(names.reward, window),
        reader.result("num_steps", np.int32),
        names.discount and reader.field(names.discount, window),
    )
    ends = reader.mark("terminated", _LAST_STEP), reader.members["valid"]
    data, extras, parts, (terminated, valid) = reader.run((data, extras, parts, ends))
    data[names.reward], factor = view.discounted(*parts, width=view.n_step)
    return data, extras | {"discount": jnp.where(terminated | ~valid, 0, factor)}


def _sampled(call: Call, engine: Engine, state: State, request: Request, given: Members) -> Batch:
    """`given` has the members for the key."""
    reader, view = _BatchPlan(call, engine, state, request.size), request.pool.view or engine.view
    reader.members |= given
    of_rows = {name: reader.result(name, dtype) for name, dtype in _OF_EVERY_ROW.items()}
    if reader.schema.knows_episodes:
        of_rows["episode"] = reader.episode()
    if (beta := engine.sampler.beta) is not None:
        reader.members["beta"] = setting(call, beta if request.beta is None else request.beta)
    if isinstance(view, Transitions):
        reader.members |= {"n_step": view.n_step, "gamma": setting(call, view.discount)}
        data, extras = _transitions(reader, view)
    else:
        data, extras = _sequences(reader, view) if isinstance(view, Sequences) else _steps(reader)
    extras |= {name: call[address] for name, address in of_rows.items()}
    index = Index(extras.pop("env"), extras.pop("t"))
    return Batch(reader.schema.step(data), index, _before=engine.starts.before, **extras)


def _key(call: Call, key: Array) -> Members:
    if jax_internals.is_plain_threefry(key):  # The kernel hashes it faster than XLA does.
        return {"key": call.reads(jax.random.key_data(key), 2, np.uint32)}
    return {"bits": call.reads(draws.batch_bits(key), 4, np.uint32)}


def sample(call: Call, engine: Engine, state: State, key: Array, request: Request) -> Batch:
    return _sampled(call, engine, state, request, _key(call, key))


def sample_next(
    call: Call, engine: Engine, state: State, key_data: Array, request: Request
) -> tuple[Array, Batch, Array]:
    key, status = jax.random.wrap_key_data(key_data), call.result((2,), np.int32)
    if jax_internals.is_plain_threefry(key):
        next_key = call.result((2,), np.uint32)
        given = {"key": call.reads(key_data, 2, np.uint32), "next_key": next_key, "status": status}
        batch = _sampled(call, engine, state, request, given)
        return call[next_key], batch, call[status]
    unused, key = jax.random.split(key)
    batch = _sampled(call, engine, state, request, {**_key(call, key), "status": status})
    return jax.random.key_data(unused), batch, call[status]
