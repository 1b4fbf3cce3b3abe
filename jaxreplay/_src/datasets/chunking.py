"""Splits loaded steps into chunks of equal length."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxreplay._src.base import PyTree, Shape
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.steps import path_of, show


def chunks(steps: PyTree, size: int) -> Iterator[tuple[PyTree, np.ndarray]]:
    """Splits steps into chunks of one length, so that a jitted `extend` compiles only once.

    Only one chunk at a time is built and sent to the device, so large frame stacks never have to
    fit in memory at once.

    Args:
      steps: a pytree of arrays with leading shape `[T]`, as the loaders return.
      size: the number of steps in a chunk. The last chunk is padded with masked-out steps.

    Yields:
      Pairs `(chunk, mask)` for `buffer.extend(state, chunk, mask=mask)`. The arrays in `chunk` have
      leading shape `[size]`, and the bool `[size]` mask is false for padding.

    Examples:
      >>> [(c["x"].tolist(), mask.tolist()) for c, mask in chunks({"x": np.arange(3)}, 2)]
      [([0, 1], [True, True]), ([2, 2], [True, False])]
    """
    size = whole_number("size", size)
    lengths: dict[str, Shape] = {
        show(path_of(keys)): getattr(leaf, "shape", ())[:1]
        for keys, leaf in jax.tree_util.tree_leaves_with_path(steps)
    }
    if len(set(lengths.values())) != 1 or () in lengths.values():
        raise ValueError(
            f"`steps` must be arrays that share a time axis, got leading shapes {lengths!r:.200}. "
            "Pass the result of a loader."
        )
    (total,) = next(iter(lengths.values()))

    def chunk(start: int) -> tuple[PyTree, np.ndarray]:
        rows = np.arange(start, start + size)
        return jax.tree.map(lambda leaf: leaf[rows.clip(max=total - 1)], steps), rows < total

    return map(chunk, range(0, total, size))
