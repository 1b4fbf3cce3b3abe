"""Cuts loaded steps into pieces of one size."""

from collections.abc import Iterator

import jax
import numpy as np

from jaxreplay._src.base.schema import path_of, show
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.base.types import PyTree


def chunks(steps: PyTree, size: int) -> Iterator[tuple[PyTree, np.ndarray]]:
    """`(chunk, mask)` pairs for `extend(state, chunk, mask=mask)`, which then compiles only once.

    Only one chunk at a time is built or sent to the device, which large frame stacks need.

    Args:
      steps: `[T, ...]` arrays, as a loader gives them.
      size: the length of every chunk and mask. The last is filled up with masked-out steps.

    >>> [(c["x"].tolist(), mask.tolist()) for c, mask in chunks({"x": np.arange(3)}, 2)]
    [([0, 1], [True, True]), ([2, 2], [True, False])]
    """
    size = whole_number("size", size)
    leads: dict[str, tuple[int, ...]] = {
        show(path_of(keys)): getattr(leaf, "shape", ())[:1]
        for keys, leaf in jax.tree.leaves_with_path(steps)
    }
    if len(set(leads.values())) != 1 or () in leads.values():
        raise ValueError(
            f"`steps` must be arrays that share a time axis, got the leading axes {leads!r:.200}. "
            "Pass what a loader gave."
        )
    (total,) = next(iter(leads.values()))

    def chunk(start: int) -> tuple[PyTree, np.ndarray]:
        rows = np.arange(start, start + size)
        return jax.tree.map(lambda leaf: leaf[rows.clip(max=total - 1)], steps), rows < total

    return map(chunk, range(0, total, size))
