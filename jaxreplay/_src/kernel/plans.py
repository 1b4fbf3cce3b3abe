"""The primitive that calls the kernel, with its rules for `vmap` and for unused results."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.extend.core
import jax.numpy as jnp
import numpy as np
from jax.interpreters import batching, mlir

from jaxreplay._src.base import Array, Shape, jax_internals
from jaxreplay._src.kernel.library import OPERATIONS


class Word(NamedTuple):
    """One member of the kernel's arguments."""

    buffer: int | None  # An operand's number, or after those a result's. None for a plain number.
    value: int  # That number, or an offset in bytes.


class Result(NamedTuple):
    shape: Shape
    dtype: np.dtype
    source: int | None  # For a field's rows, which may be left out: the operand with that field.


class Axis(NamedTuple):
    """A `vmap` around the call. Every result has its axis."""

    size: int
    operands: frozenset[int]  # Those that have it too.


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """All that is static about a call. It returns the `written` operands, then the `results`."""

    target: str
    operation: str
    words: tuple[Word, ...]
    written: tuple[int, ...]
    results: tuple[Result | None, ...]  # None for one that nothing uses.
    dropped: tuple[int, ...] = ()  # The source of each unused result.
    axes: tuple[Axis, ...] = ()  # From the outermost.

    def __repr__(self) -> str:
        return self.operation

    def passed(self, num_operands: int) -> list[int]:
        """The operands that XLA gets. It might copy one to keep it for a call that ignores it."""
        pointers = collections.Counter(word.buffer for word in self.words)
        ignored = {
            n for n, count in collections.Counter(self.dropped).items() if count == pointers[n]
        }
        return [n for n in range(num_operands) if n not in ignored]

    def outputs(self, operands: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        lead = tuple(axis.size for axis in self.axes)
        found = [(operands[i].shape, operands[i].dtype) for i in self.written]
        found += [(lead + result.shape, result.dtype) for result in self.results if result]
        return [jax.ShapeDtypeStruct(*output) for output in found]

    def table(self, operands: Sequence[Any]) -> np.ndarray:
        """The `Plan` of `c/entry.c`, whose buffers are the passed operands and then the outputs."""
        passed = self.passed(len(operands))
        buffers = [*(operands[n] for n in passed), *self.outputs(operands)]
        # The buffer for each of the words' numbers. A written operand is reached by its output.
        used = (len(operands) + i for i, result in enumerate(self.results) if result)
        numbers = {n: i for i, n in enumerate((*passed, *self.written, *used))}
        table = [OPERATIONS.index(self.operation), len(self.words), len(self.axes)]
        table += [axis.size for axis in self.axes]
        for word in self.words:
            if word.buffer not in numbers:
                table += [-1, word.value if word.buffer is None else 0, *(0 for _ in self.axes)]
                continue
            table += [number := numbers[word.buffer], word.value]
            shape, itemsize = buffers[number].shape, buffers[number].dtype.itemsize
            for axis in self.axes:
                has_axis = number >= len(passed) or word.buffer in axis.operands
                shape = shape[1:] if has_axis else shape
                table.append(has_axis * math.prod(shape) * itemsize)
        return np.array(table, np.int64)


_primitive = jax.extend.core.Primitive("jaxreplay_kernel")
_primitive.multiple_results = True


def run_plan(plan: Plan, operands: Sequence[Array]) -> Sequence[Array]:
    return _primitive.bind(*operands, plan=plan)


@_primitive.def_abstract_eval
def _output_types(*operands: Any, plan: Plan) -> list[Any]:
    return [jax.core.ShapedArray(x.shape, x.dtype) for x in plan.outputs(operands)]


def _foreign_call(*operands: Array, plan: Plan) -> Sequence[Array]:
    passed = plan.passed(len(operands))
    aliases = {passed.index(operand): output for output, operand in enumerate(plan.written)}
    call = jax.ffi.ffi_call(plan.target, plan.outputs(operands), input_output_aliases=aliases)
    return call(*(operands[n] for n in passed), plan=plan.table(operands))


def _batched(
    operands: Sequence[Array], axes: Sequence[int | None], *, plan: Plan
) -> tuple[Sequence[Array], list[int]]:
    """The kernel loops over the new axis. An operand that it only reads needn't have that."""
    mapped = {i for i, axis in enumerate(axes) if axis is not None}
    moved = [x if i is None else jnp.moveaxis(x, i, 0) for x, i in zip(operands, axes, strict=True)]
    size = len(moved[min(mapped)])
    for i in set(plan.written) - mapped:
        moved[i] = jnp.broadcast_to(moved[i], (size, *moved[i].shape))
    axis = Axis(size, frozenset(mapped.union(plan.written)))
    outputs = run_plan(dataclasses.replace(plan, axes=(axis, *plan.axes)), moved)
    return outputs, [0] * len(outputs)


def _without_unused(is_used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    """Leaves out the fields of a batch that nothing reads, as XLA would."""
    if not any(is_used):
        return [False] * len(equation.invars), None
    plan: Any = equation.params["plan"]
    outputs, dropped = list(equation.outvars[: len(plan.written)]), plan.dropped
    results: list[Any] = []
    present = zip(equation.outvars[len(outputs) :], is_used[len(outputs) :], strict=True)
    for result in plan.results:
        variable, is_needed = next(present) if result else (None, True)
        if not is_needed and result.source is not None:
            results.append(None)
            dropped += (result.source,)
        else:
            results.append(result)
            outputs += [variable] if result else []
    params = {"plan": dataclasses.replace(plan, results=tuple(results), dropped=dropped)}
    return [True] * len(equation.invars), equation.replace(outvars=outputs, params=params)


def register_rules() -> None:
    mlir.register_lowering(_primitive, mlir.lower_fun(_foreign_call), platform="cpu")
    batching.primitive_batchers[_primitive] = _batched
    jax_internals.register_dce_rule(_primitive, _without_unused)
