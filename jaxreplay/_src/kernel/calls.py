"""Collects the arrays and numbers of one call of the kernel, for the structs in `c/arguments.h`."""

import dataclasses
import functools
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxreplay._src.base import Array, DType, PyTree, Shape
from jaxreplay._src.compute.packing import Embedded, Packed
from jaxreplay._src.kernel import build
from jaxreplay._src.kernel.plans import Plan, Result, Word, run_plan

# The members of a struct by name: numbers, addresses, None, structs, or a list of structs.
Members = Mapping[str, Any]
Operand = Any  # An array, a `Packed` or an `Embedded`.


@dataclasses.dataclass(frozen=True)
class Address:
    """A byte of an operand or of a result."""

    is_result: bool
    number: int
    offset: int = 0

    def plus(self, offset: int) -> "Address":
        return dataclasses.replace(self, offset=self.offset + offset)


@functools.cache
def _structs() -> dict[str, dict[str, str]]:
    """Each struct's members in their order, with their types. That of an array ends in `[]`."""
    header = re.sub("//.*", "", (build.FOLDER / "c/arguments.h").read_text("utf-8"))
    return {
        struct: {
            name: kind + brackets
            for kind, name, brackets in re.findall(r"(\w+) \*?(\w+)(\[\])?;", members)
        }
        for members, struct in re.findall(r"typedef struct \{(.*?)\} (\w+);", header, re.DOTALL)
    }


def _flattened(struct: str, members: Members) -> Iterator[Address | int]:
    kinds = _structs()[struct]
    assert members.keys() <= kinds.keys(), members.keys() - kinds.keys()
    for name, kind in kinds.items():
        value = members.get(name)
        if kind.endswith("[]"):
            for element in value or ():
                yield from _flattened(kind[:-2], element)
        elif kind in _structs():
            yield from _flattened(kind, value or {})
        else:
            yield value if isinstance(value, Address) else int(value or 0)


class Call:
    """The kernel trusts the sizes that it is told, so every operand is checked against them."""

    def __init__(self, target: str, words: Operand = None):
        """`words` holds the values of any `Packed` operands."""
        self._target, self._words = target, words
        self._operands: list[Array] = []
        self._written: list[int] = []
        self._results: list[Result] = []
        self._outputs: Sequence[Array] = ()
        self.done = self.result((), np.uint32)  # Of no value, but ready only once the call is.

    def reads(self, operand: Operand, size: int, dtype: DType) -> Address | None:
        """Passes an array of `size` values, or None."""
        return None if operand is None else self.address(operand, size, dtype, is_written=False)

    def address(self, operand: Operand, size: int, dtype: DType, *, is_written: bool) -> Address:
        """Passes an array, which the kernel changes in place if it `is_written`."""
        if isinstance(operand, Packed):
            operand = Embedded(self._words, operand.start, operand.shape, operand.dtype)
        array, offset = operand, 0
        if isinstance(operand, Embedded):
            array, offset = operand.words, 4 * operand.start
        fits = offset + size * np.dtype(dtype).itemsize <= array.size * array.dtype.itemsize
        if not fits or math.prod(operand.shape) != size or operand.dtype != dtype:
            raise ValueError(
                f"This state has an array of {operand.dtype}{list(operand.shape)} where its buffer "
                f"made one of {size} {np.dtype(dtype)}. Don't reshape, slice or convert a state's "
                "arrays. To change its capacity, use `jaxreplay.save` and `jaxreplay.restore`."
            )
        number = self.waits_for(array)
        if is_written and number not in self._written:
            self._written.append(number)
        return Address(False, number, offset)

    def waits_for(self, array: Array) -> int:
        """Makes `array` an operand, so that XLA computes it first. Returns its number."""
        if not any(array is operand for operand in self._operands):
            self._operands.append(array)
        return next(i for i, operand in enumerate(self._operands) if array is operand)

    def result(self, shape: Shape, dtype: DType, source: Address | None = None) -> Address:
        """Adds a result. One that is read from a `source` is NULL if nothing uses it."""
        self._results.append(Result(shape, np.dtype(dtype), source.number if source else None))
        return Address(True, len(self._results) - 1)

    def run(self, operation: str, members: Members) -> None:
        def word(value: Address | int) -> Word:
            if not isinstance(value, Address):
                return Word(None, value)
            return Word(value.number + value.is_result * len(self._operands), value.offset)

        plan = Plan(
            self._target,
            operation,
            words=tuple(map(word, _flattened(operation, members))),
            written=tuple(self._written),
            results=tuple(self._results),
        )
        self._outputs = run_plan(plan, self._operands)

    def __getitem__(self, result: Address) -> Array:
        return self._outputs[len(self._written) + result.number]

    def updated(self, tree: PyTree) -> PyTree:
        """Returns `tree` with the arrays that the kernel has written in place of the old ones."""
        new = {id(self._operands[n]): self._outputs[i] for i, n in enumerate(self._written)}
        return jax.tree.map(lambda leaf: new.get(id(leaf), leaf), tree)
