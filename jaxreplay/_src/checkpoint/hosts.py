"""Synchronizes the processes of a multi-host JAX program while they save or restore."""

from collections.abc import Callable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

T = TypeVar("T")


def _all_gather(number: int) -> np.ndarray:
    return np.asarray(multihost_utils.process_allgather(np.int32(number)))


def on_all(work: Callable[..., T], *args: object) -> T:
    """Runs `work(*args)` on every host, and waits for all of them.

    If it fails on one host, every host raises an error, so that none is left waiting.
    """
    if jax.process_count() == 1:
        return work(*args)
    try:
        result = work(*args)
    except BaseException:
        _all_gather(1)
        raise
    if (failed := np.flatnonzero(_all_gather(0))).size:
        raise RuntimeError(f"The checkpoint failed in process {failed[0]}. See the error there.")
    return result


def on_first(work: Callable[..., int | None], *args: object) -> int:
    """Runs `work(*args)` on the first host only. Every host returns its result, or 0 for None."""
    number = on_all(lambda: work(*args) if jax.process_index() == 0 else None) or 0
    return number if jax.process_count() == 1 else int(_all_gather(number)[0])
