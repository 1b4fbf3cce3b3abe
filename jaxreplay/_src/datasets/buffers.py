"""Copies the steps that a buffer stores to the host."""

import jax
import numpy as np

from jaxreplay._src.archive.npy import MAX_BYTES, Budget
from jaxreplay._src.archive.reading import StateReader, most_rows
from jaxreplay._src.base import PyTree
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.buffer import Buffer, Sharded, State
from jaxreplay._src.datasets.arranging import CopiedSteps, arranged
from jaxreplay._src.host import interrupts
from jaxreplay._src.stateful.stateful import Stateful, read_state


def _copied(buffer: Buffer | Sharded, state: State, env: int | None, budget: Budget) -> CopiedSteps:
    if isinstance(state.small_array, jax.core.Tracer):
        raise ValueError(
            "`from_buffer` copies steps to the host, so call it outside `jit`, `scan` and `vmap`. "
            "Inside them, read steps with `buffer.get(state, index, view=Steps())`."
        )
    reader = StateReader(buffer, state)
    layout, (oldest, end) = reader.layout(), reader.span(None)
    if env is not None and env >= layout.num_envs:
        raise ValueError(f"`env` must be below {layout.num_envs}, got {env}.")
    counts = (end - oldest) * (env is None or np.arange(layout.num_envs) == env)
    stops, total = np.cumsum(counts), int(counts.sum())
    if (size := total * layout.step_bytes) > budget.limit:
        raise ValueError(
            f"Decoded, these {total:,} steps take {size:,} bytes, over "
            f"`max_bytes={budget.limit:_}`. Raise that if they fit in memory, or read one `env` at "
            "a time."
        )
    values, episode = layout.empty(total), np.empty(total, np.int32)
    for start in range(0, total, most := most_rows(layout)):
        interrupts.stop_on_ctrl_c()
        rows = np.arange(start, min(start + most, total))
        envs = np.searchsorted(stops, rows, side="right")
        part = reader.rows(envs, end[envs] - stops[envs] + rows)
        episode[rows] = part.episode
        for path, leaf in part.values.items():
            values[path][rows] = leaf
    ends = np.diff(episode, append=episode[-1:]) != 0
    ends[stops[counts > 0] - 1] = True
    return CopiedSteps(layout, values, ends)


def from_buffer(
    buffer: Buffer | Sharded | Stateful,
    state: State | None = None,
    *,
    env: int | None = None,
    example: PyTree = None,
    max_bytes: float = MAX_BYTES,
    source: str | None = None,
) -> PyTree:
    """Copies out the stored steps, as `load_archive` would give them: env after env, oldest first.

    They are single steps, whatever the view. If they have episode flags, each env's newest is
    truncated unless it is terminated, so they can be passed to `extend` of a buffer without an env
    axis. `start_fields` that are stored only at starts are zeros at the other steps.

    Args:
      buffer: a `Buffer` or a `Sharded` one with its `state`, or a `Stateful` without one.
      env: the one env to read. By default all are read.
      example: as in `load_archive`. Without it, the steps are dicts with the standard names.
      max_bytes: the most memory that the decoded steps may take. The default is 16 GiB.
      source: for a `Stateful` over a `Mixture`, the key of the buffer to read.

    Returns:
      A pytree of NumPy arrays with leading shape `[T]`.

    Examples:
      >>> buffer = jaxreplay.Buffer(3)
      >>> state = buffer.extend(buffer.init({"x": 0}), {"x": np.arange(5)})
      >>> jaxreplay.datasets.from_buffer(buffer, state)
      {'x': array([2, 3, 4], dtype=int32)}
    """
    only, budget = None if env is None else whole_number("env", env, minimum=0), Budget(max_bytes)
    steps = read_state(lambda one, its: _copied(one, its, only, budget), buffer, state, source)
    return arranged(steps, example, "the buffer", is_continued=False)
