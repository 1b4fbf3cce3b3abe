"""Shows which of a buffer's arrays a training step would copy."""

import dataclasses
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax

from jaxreplay._src.arrays import nbytes, structure
from jaxreplay._src.hlo import Instruction, Program, is_in_place
from jaxreplay._src.state import State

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
      field: the fields of the step that the array holds, or `priorities`, or `starts`.
      nbytes: the array's size.
      cure: the likely cause, and what to change.
    """

    field: str
    nbytes: int
    cure: str

    def __str__(self) -> str:
        return f"{self.field} ({self.nbytes / 1e6:.3g} MB): {self.cure}"


def _states(tree: Any) -> list[State]:
    nodes = jax.tree.leaves(tree, is_leaf=lambda node: isinstance(node, State))
    return [node for node in nodes if isinstance(node, State)]


def _cannot_look(reason: str) -> RuntimeError:
    return RuntimeError(
        f"`find_copies` could not check this step: {reason}. Compare the step's time, or its "
        "`.lower(...).compile().memory_analysis()`, at two capacities: a copy grows with that."
    )


def _inputs(compiled: jax.stages.Compiled, program: Program) -> list[tuple[Instruction, Any]]:
    """The program's parameter for each argument that it uses, with JAX's record of that.

    Unused arguments are left out, and the rest keep their order. Constants, tokens and `Ref`s that
    the step closes over come before or after them, so the sizes must show where they begin.
    """
    infos, treedef = jax.tree.leaves(compiled.args_info), structure(compiled.args_info)
    pairs = zip(infos, treedef.flatten_up_to(compiled.input_shardings), strict=True)
    used = [(info, sharding) for info, sharding in pairs if sharding is not None]

    def fits(parameter: Instruction, info: Any, sharding: Any) -> bool:
        if jax.dtypes.issubdtype(info.dtype, jax.dtypes.extended):  # It has hidden axes.
            return True
        return parameter.sizes == [math.prod(sharding.shard_shape(info.shape))]

    parameters = program.inputs
    runs = (parameters[i : i + len(used)] for i in range(len(parameters) - len(used) + 1))
    fitting = [run for run in runs if all(fits(p, *u) for p, u in zip(run, used, strict=True))]
    if used and len(fitting) != 1:
        raise _cannot_look("the state can't be told among the compiled program's inputs")
    return [(parameter, info) for parameter, (info, _) in zip(fitting[0], used, strict=True)]


def _large_inputs(
    compiled: jax.stages.Compiled, program: Program
) -> list[tuple[Instruction, str, Any]]:
    """The program's inputs that grow with a capacity, with the name and JAX's record of each."""
    states = _states(compiled.args_info)
    if not states:
        raise _cannot_look("no state is among the arguments that it was compiled for")
    names = {id(info): name for state in states for name, info in state.large_arrays()}
    found = [
        (p, names[id(info)], info) for p, info in _inputs(compiled, program) if id(info) in names
    ]
    if not found:
        warnings.warn(
            "`find_copies` had nothing to check: the step uses no stored data of the state among "
            "its arguments. Pass the state in as an argument, and return the next one.",
            stacklevel=4,
        )
    return found


def find_copies(fn: Callable[..., Any], *args: Any) -> list[Copy]:
    """Compiles a training step, and lists the buffers' arrays that it would copy whole.

    A copy changes no result, but makes each step cost time in proportion to the capacity. Nothing
    is run and nothing is donated, so the arguments stay usable.

    Args:
      fn: your step. A jitted one is compiled as it is. Any other is jitted with the arguments
        that hold a state donated.
      *args: its arguments, with one or more states among them at any depth. `jax.eval_shape` of
        a state will do. The step is compiled for the device that they are on.

    Returns:
      One entry for each copied array, with `field`, `nbytes` and `cure`. Print it to read it.

    Raises:
      RuntimeError: if the compiled program can't be read, or the state can't be found in it.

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
    return copies_in(jitted.lower(*args).compile())


def copies_in(compiled: jax.stages.Compiled) -> list[Copy]:
    """As `find_copies`, for a program that has been compiled."""
    try:
        program = Program(compiled.as_text() or "")
    except ValueError as error:
        raise _cannot_look(str(error)) from None
    copies = []
    for parameter, name, info in _large_inputs(compiled, program):
        writes = [how for source, how in program.writes(parameter.sizes[0]) if source is parameter]
        # Even a write in place needs a copy first, if the caller keeps the array.
        copying = [how for how in writes if not (info.donated and is_in_place(how))]
        if any("select" in how for how in copying):
            copies.append(Copy(name, nbytes(info), _MASK))
        elif copying:
            copies.append(Copy(name, nbytes(info), _ORDER if info.donated else _DONATE))
    return sorted(copies, key=lambda copy: -copy.nbytes)
