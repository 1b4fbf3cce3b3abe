"""Shows which of a buffer's arrays a training step would copy."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import jax

from jaxreplay._src.arrays import nbytes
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
    "are kept. Add before you sample, use each state for one write only, and pass "
    "`update_priorities` the index of the batch that was read. On a CPU it may also help to pass "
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


def _large_inputs(args_info: Any, program: Program) -> Iterator[tuple[Instruction, str, Any]]:
    """The program's inputs that grow with a capacity, with the name and JAX's record of each."""
    names = {id(info): name for state in _states(args_info) for name, info in state.large_arrays()}
    # Unused arguments are left out of the program, which keeps the order of the others.
    leaves = iter(jax.tree.leaves_with_path(args_info))
    for parameter in program.inputs:
        for keys, info in leaves:
            if parameter.label.endswith(jax.tree_util.keystr(keys[2:])):
                if id(info) in names:
                    yield parameter, names[id(info)], info
                break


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
    program = Program(compiled.as_text() or "")
    copies = []
    for parameter, name, info in _large_inputs(compiled.args_info, program):
        writes = [how for source, how in program.writes(parameter.sizes[0]) if source is parameter]
        # Even a write in place needs a copy first, if the caller keeps the array.
        copying = [how for how in writes if not (info.donated and is_in_place(how))]
        if any("select" in how for how in copying):
            copies.append(Copy(name, nbytes(info), _MASK))
        elif copying:
            copies.append(Copy(name, nbytes(info), _ORDER if info.donated else _DONATE))
    return sorted(copies, key=lambda copy: -copy.nbytes)
