"""Shows which of a buffer's arrays a training step would copy."""

import dataclasses
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxreplay._src.base import PyTree
from jaxreplay._src.base.arrays import nbytes
from jaxreplay._src.base.jax_internals import input_sizes
from jaxreplay._src.buffer import State
from jaxreplay._src.find_copies.hlo import HloModule, Instruction, is_in_place

_DONATE = (
    "The state is not donated. Pass `donate_argnums` to the outermost `jax.jit`, since an inner "
    "one's is ignored, and return the new state."
)
_MASK = (
    "A whole state is chosen by `where`, or by `cond` or `while_loop` under `vmap`. Always call "
    "the write, and pass the condition as its `mask=`."
)
_ORDER = (
    "It is read in a way that its next write does not depend on, or both an old and a new state "
    "are kept. Add before you sample, don't rebuild the state between a read and a write, use each "
    "state for one write only, and pass `update_priorities` the index of the batch that was read. "
    "On a CPU it may also help to pass "
    '`compiler_options={"xla_cpu_copy_insertion_use_region_analysis": True}` to `jax.jit`.'
)


@dataclasses.dataclass(frozen=True)
class Copy:
    """One array that would be copied.

    Attributes:
      field: the names of the step's fields that the array holds, or `priorities`, or `starts`.
      nbytes: the array's size.
      cure: the likely cause, and what to change.
    """

    field: str
    nbytes: int
    cure: str

    def __str__(self) -> str:
        return f"{self.field} ({self.nbytes / 1e6:.3g} MB): {self.cure}"


def _states(tree: PyTree) -> list[State]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, State))
    return [node for node in nodes if isinstance(node, State)]


def _cannot_look(reason: str) -> RuntimeError:
    return RuntimeError(
        f"`find_copies` could not check this step: {reason}. Compare the step's time, or its "
        "`.lower(...).compile().memory_analysis()`, at two capacities: a copy grows with that."
    )


def _used(compiled: jax.stages.Compiled) -> list[list[tuple[jax.stages.ArgInfo, int]]]:
    """For each state, lists the arrays that the program takes, each with its size on one device."""
    infos = jax.tree.leaves(compiled.args_info)
    sizes = dict(zip(map(id, infos), input_sizes(compiled), strict=True))
    return [
        [(info, size) for info in jax.tree.leaves(state) if (size := sizes[id(info)]) is not None]
        for state in _states(compiled.args_info)
    ]


def _places(runs: list[list[int]], sizes: list[int]) -> list[int]:
    """Finds each of `runs` in `sizes`, in order and as early as possible. Returns their indices."""
    places: list[int] = []
    for run in runs:
        starts = range(places[-1] + 1 if places else 0, len(sizes) + 1)
        start = next((i for i in starts if sizes[i : i + len(run)] == run), None)
        if start is None:
            raise _cannot_look("the state is not among the compiled program's inputs")
        places += range(start, start + len(run))
    return places


def _large_inputs(
    compiled: jax.stages.Compiled, program: HloModule
) -> list[tuple[Instruction, str, jax.stages.ArgInfo]]:
    """Finds the program's inputs that grow with a capacity, each with its name and `ArgInfo`.

    Inputs keep their order but not always their names, and constants, tokens and `Ref`s are mixed
    in. So a state is found by the sizes of its arrays, searching from both ends to be sure.
    """
    states = _states(compiled.args_info)
    names = {id(info): name for state in states for name, info in state.large_arrays()}
    used = [arrays for arrays in _used(compiled) if any(id(info) in names for info, _ in arrays)]
    if not used:
        warnings.warn(
            "`find_copies` had nothing to check: the step uses no stored data of the state among "
            "its arguments. Pass the state in as an argument, and return the next one.",
            stacklevel=4,
        )
    inputs = program.inputs
    runs, sizes = [[size for _, size in arrays] for arrays in used], [sum(p.sizes) for p in inputs]
    places, from_end = _places(runs, sizes), _places([r[::-1] for r in runs[::-1]], sizes[::-1])
    if places != [len(sizes) - 1 - i for i in reversed(from_end)]:
        raise _cannot_look("the state can't be told from the compiled program's other inputs")
    pairs = zip(places, (info for arrays in used for info, _ in arrays), strict=True)
    return [(inputs[i], names[id(info)], info) for i, info in pairs if id(info) in names]


def find_copies(fn: Callable[..., object], *args: PyTree) -> list[Copy]:
    """Compiles a training step, and lists the buffers' arrays that it would copy.

    A copy changes no result, but makes each step take time in proportion to the capacity. Nothing
    is run and nothing is donated, so the arguments stay usable.

    Args:
      fn: your training step. If it is jitted, it is compiled as it is. Otherwise it is jitted with
        the arguments that contain a state donated.
      *args: its arguments, with one or more states among them at any depth. `jax.eval_shape` of a
        state will do. The step is compiled for the device that they are on.

    Returns:
      One entry for each copied array, with `field`, `nbytes` and `cure`. Print it to read it.

    Raises:
      RuntimeError: if the compiled program can't be read, or the state can't be found in it.

    Examples:
      >>> buffer = jaxreplay.Buffer(100_000)
      >>> step = {"obs": jnp.zeros(10)}
      >>> jaxreplay.find_copies(buffer.add, buffer.init(step), step)
      []
      >>> print(jaxreplay.find_copies(jax.jit(buffer.add), buffer.init(step), step)[0])
      obs (4 MB): The state is not donated. ...
    """
    with_state = [i for i, arg in enumerate(args) if _states(arg)]
    if not with_state:
        raise ValueError(
            "`find_copies` found no buffer's state among the arguments. Pass a function that takes "
            "the state and returns the next one, such as the body of your training loop."
        )
    jitted: Any = fn if hasattr(fn, "lower") else jax.jit(fn, donate_argnums=with_state)
    compiled = jitted.lower(*args).compile()
    return copies_in(getattr(compiled, "compiled", compiled))  # Flax's `nnx.jit` wraps JAX's.


def copies_in(compiled: jax.stages.Compiled) -> list[Copy]:
    """Like `find_copies`, for a program that is already compiled."""
    try:
        program = HloModule(compiled.as_text() or "")
    except ValueError as error:
        raise _cannot_look(str(error)) from None
    copies = []
    for parameter, name, info in _large_inputs(compiled, program):
        writes = [how for source, how in program.writes(parameter.sizes[0]) if source is parameter]
        is_donated = parameter.number in program.donated
        # Even an in-place write needs a copy first, if the array isn't donated.
        copying = [how for how in writes if not (is_donated and is_in_place(how))]
        if any("select" in how for how in copying):
            copies.append(Copy(name, nbytes(info), _MASK))
        elif copying:
            copies.append(Copy(name, nbytes(info), _ORDER if is_donated else _DONATE))
    return sorted(copies, key=lambda copy: -copy.nbytes)
