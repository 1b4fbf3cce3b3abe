"""Reads the episode flags of NumPy steps."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import Array, PyTree
from jaxreplay._src.steps import Rows, Schema

_MOST_INPUTS = 8

# Maps the leaves of some steps to their flags.
Flag = Callable[[PyTree], np.ndarray]


@dataclasses.dataclass(frozen=True)
class Named:
    leaf: int

    def __call__(self, leaves: PyTree) -> np.ndarray:
        return np.asarray(leaves[self.leaf], bool)


@dataclasses.dataclass(frozen=True)
class TruthTable:
    """A function of a few bools. It is faster than a call to JAX, and an actor can have it."""

    inputs: list[int]
    results: np.ndarray  # An axis of size 2 for each input.

    def __call__(self, leaves: PyTree) -> np.ndarray:
        return self.results[tuple([np.asarray(leaves[i], np.intp) for i in self.inputs])]


def needs_jax(flag: Flag) -> bool:
    return not isinstance(flag, Named | TruthTable)


def flag_of(schema: Schema, role: str) -> Flag:
    """The result has a flag for each step, in any shape, or is one flag for all."""
    if (name := getattr(schema.fields, role)) is None:
        return TruthTable([], np.array(False))
    if isinstance(name, str):
        return Named(schema.numbered[name])

    def of_step(read: dict[int, Array]) -> Array:
        leaves = [read.get(i, jnp.zeros_like(leaf)) for i, leaf in enumerate(schema.leaves)]
        return schema.computed_flag(role, leaves)

    @functools.partial(jax.jit, static_argnums=1)
    def of_steps(read: dict[int, Array], size: int) -> Array:
        return jax.vmap(of_step, axis_size=size)(read)

    def of_rows(leaves: PyTree) -> np.ndarray:
        number = math.prod(Rows(leaves, None, None, None).leading_shape(schema))
        size = 1 << (number - 1).bit_length()  # So that few lengths are compiled.
        padded = {i: np.resize(leaves[i], (size, *schema.leaves[i].shape)) for i in inputs}
        return np.asarray(of_steps(padded, size))[:number]

    inputs = sorted(schema.read_for_flags)
    specs = [schema.leaves[i] for i in inputs]
    if len(inputs) > _MOST_INPUTS or any(x.shape or x.dtype != np.bool_ for x in specs):
        return of_rows
    shape, size = (2,) * len(inputs), 2 ** len(inputs)
    every = np.indices(shape).reshape(len(inputs), size).astype(bool)
    results = of_steps(dict(zip(inputs, every, strict=True)), size)
    return TruthTable(inputs, np.asarray(results).reshape(shape))
