"""The twins of `writing.extend` and `writing.update_priorities`."""

import math

import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import Array, PyTree, Scalar
from jaxreplay._src.base.arrays import is_key, to_bits
from jaxreplay._src.buffer.engine import Engine
from jaxreplay._src.buffer.native.state_members import StateMembers
from jaxreplay._src.buffer.state import State
from jaxreplay._src.compute.packing import extracted
from jaxreplay._src.kernel.calls import Address, Call, Members, Operand
from jaxreplay._src.steps import FLAGS, Index, Picked, Rows, functions_of
from jaxreplay._src.storage import Storage

_SPARE_NODES = 16  # The tree pads a list of nodes to whole vectors.


def setting(call: Call, value: Scalar) -> Address | None:
    return call.reads(jnp.asarray(value, jnp.float32), 1, np.float32)


def _flags(storage: Storage, rows: Rows, num_envs: int) -> dict[str, PyTree]:
    """The bools that say where steps are stored and episodes end, or None where there are none."""
    schema, flags = storage.schema, {name: getattr(rows, name) for name in ("mask", "truncate")}
    named = {role: rows.leaves[schema.numbered[name]] for name, role in schema.flags.items()}
    if not functions_of(schema.fields) and all(x.dtype == bool for x in named.values()):
        return flags | named | {"is_step": rows.is_step}
    rows = extracted(rows).with_both_axes(schema, num_envs)
    like = jnp.zeros(rows.leaves[0].shape[:2], bool)
    flags |= {role: storage.flag(rows.leaves, role, like) for role in FLAGS}
    if rows.mask is not None:
        is_step = ~storage.is_zero_padding(rows.leaves, like)
        flags["is_step"] = is_step if rows.is_step is None else is_step & rows.is_step
    return flags


def _new_priorities(call: Call, engine: Engine, state: State, of_state: StateMembers) -> Members:
    sampler: PyTree = engine.sampler
    first = state.sampler_state.first_rule
    counters = "rejected_priorities", "alpha_mismatches"
    return {name: of_state.scalar(state.counters[name], np.int32) for name in counters} | {
        "initial": None if isinstance(sampler.initial, str) else setting(call, sampler.initial),
        "own_alpha": setting(call, sampler.alpha),
        "own_eps": setting(call, sampler.eps),
        "first_alpha": of_state.scalar(first.alpha),
        "first_eps": of_state.scalar(first.eps),
    }


def extend(call: Call, engine: Engine, state: State, given: Rows | Picked) -> State:
    of_state = StateMembers(call, engine, state, steps=True, priorities=True)
    if isinstance(given, Picked):  # XLA gathers only the leaves that the flags are read from.
        rows, leaves, picks = given.rows(), given.choices, given.picks
    else:
        rows, leaves, picks = given, given.leaves, None
    size = math.prod(rows.leading_shape(state.schema))
    num_choices = size if picks is None else len(leaves[0])
    columns = []
    for number, entry in of_state.entries.items():
        leaf: Operand = leaves[number]
        column = of_state.column(entry)
        leaf = to_bits(leaf) if is_key(leaf) else leaf
        if column["size"]:
            num_values = num_choices * column["size"] // leaf.dtype.itemsize
            columns.append({**column, "rows": call.reads(leaf, num_values, leaf.dtype)})
    # The definition also writes the last array, while JAX takes a derivative.
    of_state.records(len(state.arrays.records) - 1)
    flags = _flags(of_state.storage, rows, engine.num_envs)
    members: dict[str, PyTree] = {
        **of_state.shared(),
        **{name: call.reads(flag, size, np.bool_) for name, flag in flags.items()},
        "num_rows": size // engine.num_envs,
        "picks": call.reads(picks, size, np.int32),
        "num_choices": num_choices,
        "slots": call.result((size,), np.int32),
        "num_columns": len(columns),
        "columns": columns,
    }
    if state.has_priorities:
        members |= _new_priorities(call, engine, state, of_state)
        members["priority"] = call.reads(rows.priority, size, np.float32)
        members["initial_entries"] = call.result((members["num_rows"],), np.int32)
    call.run("Extend", members)
    return call.updated(state)


def update_priorities(
    call: Call, engine: Engine, state: State, index: Index, priority: Array, mask: Array | None
) -> State:
    of_state, (size,) = StateMembers(call, engine, state, priorities=True), priority.shape
    if mask is not None and not mask.shape:
        mask = jnp.broadcast_to(extracted(mask), (size,))
    counters = "stale_updates", "rejected_priorities"
    members = {
        **of_state.shared(with_marks=False),
        **{name: of_state.scalar(state.counters[name], np.int32) for name in counters},
        "size": size,
        "env": call.reads(index.env, size, np.int32),
        "t": call.reads(index.t, size, np.int32),
        "priority": call.reads(priority, size, np.float32),
        "mask": call.reads(mask, size, np.bool_),
        "leaves": call.result((size + _SPARE_NODES,), np.int32),
        "entries": call.result((size,), np.int32),
    }
    call.run("Update", members)
    return call.updated(state)
