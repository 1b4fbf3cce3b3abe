"""Keeps the processes of one JAX program in step while they use a checkpoint."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def _gathered(number: int) -> np.ndarray:
    return np.asarray(multihost_utils.process_allgather(np.int32(number)))


def on_all(work: Callable[..., Any], *args: Any) -> Any:
    """`work(*args)`, once every host has done its own. If one fails, all raise and none hangs."""
    if jax.process_count() == 1:
        return work(*args)
    try:
        result = work(*args)
    except BaseException:
        _gathered(1)
        raise
    if (failed := np.flatnonzero(_gathered(0))).size:
        raise RuntimeError(f"The checkpoint failed in process {failed[0]}. See the error there.")
    return result


def on_first(work: Callable[..., int | None], *args: Any) -> int:
    """`work(*args)` on the first host alone. All get the number that it gives, or 0."""
    number = on_all(lambda: work(*args) if jax.process_index() == 0 else None) or 0
    return number if jax.process_count() == 1 else int(_gathered(number)[0])
