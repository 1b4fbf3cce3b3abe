"""Calls the native kernel on NumPy arrays, with no JAX around it. That time is a cycle's floor."""

import ctypes
import functools
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np

from jaxreplay._src.buffer import checks, engine_of
from jaxreplay._src.buffer.native import reads, writes
from jaxreplay._src.kernel import availability, calls
from jaxreplay._src.steps import inputs


class Recorded(NamedTuple):
    """The plan of one call, and its buffers. A written operand is also among the outputs."""

    table: np.ndarray
    operands: list
    outputs: list

    def bound(self, functions):
        buffers = [*self.operands, *self.outputs]
        pointers = (ctypes.c_void_p * len(buffers))(*(x.ctypes.data for x in buffers))
        return functools.partial(
            functions.jaxreplay_run, self.table.ctypes.data_as(ctypes.c_void_p), pointers
        )


def recorded(twin, *args):
    """Plans a twin's call on NumPy arguments. Returns that, and results that it would fill in."""
    found = []

    def record(plan, operands):
        operands = [x if isinstance(x, np.ndarray) else np.array(x) for x in operands]
        outputs = [operands[i] for i in plan.written]
        outputs += [np.zeros(x.shape, x.dtype) for x in plan.outputs(operands)[len(outputs) :]]
        found.append(Recorded(plan.table(operands), operands, outputs))
        return outputs

    with mock.patch.object(calls, "run_plan", record):
        result = twin(calls.Call(""), *args)
    return found[0], result


def cycle_alone(work, buffer, state):
    """A function that runs the kernel's calls of one cycle, on a copy of `state`."""
    engine, state, cycle = engine_of(buffer), jax.tree.map(np.array, state), []
    if work.rows:
        steps = jax.device_get(work.as_added(work.random_steps(jax.random.key(1), work.rows)))
        rows = inputs.rows(state.schema, steps, (work.rows, work.num_envs), None, None, None)
        cycle.append(recorded(writes.extend, engine, state, rows)[0])
    if work.batch_size:
        key, request = np.uint32([0, 1]), checks.request(work.batch_size, True, None, None, None)
        call, (next_key, batch, _) = recorded(reads.sample_next, engine, state, key, request)
        call.outputs[:] = [key if x is next_key else x for x in call.outputs]  # Fresh draws.
        cycle.append(call)
    if work.batch_size and work.prioritized:
        priority = np.random.default_rng(0).normal(size=work.batch_size).astype(np.float32)
        update = batch.index, priority, None
        cycle.append(recorded(writes.update_priorities, engine, state, *update)[0])
    bound = [call.bound(availability.current().functions) for call in cycle]

    def run(_):
        for call in bound:
            call()

    run.buffers = cycle  # The pointers don't keep them alive.
    return run
