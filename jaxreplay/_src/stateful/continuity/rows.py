"""Where each of `[T, E]` rows stands in its episode."""

from typing import NamedTuple

import numpy as np

from jaxreplay._src.base import PyTree
from jaxreplay._src.steps import Rows

# What is known of a step. The last two add up from its flags.
UNKNOWN, RUNNING, TRUNCATED, TERMINATED = range(4)


def carried(
    values: np.ndarray, is_set: np.ndarray, initial: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each env's latest value that `is_set`: before each row, and after the last."""
    if len(values) == 1:
        is_set = is_set[0] if values.ndim == 2 else is_set.T
        return initial[None], np.where(is_set, values[0], initial)
    row = np.maximum.accumulate(is_set * np.arange(1, len(values) + 1)[:, None])
    every, env = np.concatenate([initial[None], values]), np.arange(len(initial))
    return every[np.concatenate([0 * row[:1], row[:-1]]), env], every[row[-1], env]


class Places(NamedTuple):
    """Every array is `[T, E]`."""

    keep: np.ndarray
    ended: np.ndarray
    previous: np.ndarray  # What the env's step before was. `UNKNOWN` in a row that isn't kept.


def places_of(
    rows: Rows, flags: list[np.ndarray], last: np.ndarray, shape: tuple[int, ...]
) -> tuple[Places, np.ndarray]:
    """Also returns what each env's `last` step is after these rows."""

    def bools(values: PyTree) -> np.ndarray:
        array = np.asarray(values, bool)
        return array.reshape(shape) if array.ndim else np.full(shape, array)

    keep = bools(True if rows.mask is None else rows.mask)
    terminated, truncated = map(bools, flags or (False, False))
    ended = terminated | truncated
    if rows.is_step is not None:
        ended &= bools(rows.is_step)
    # `truncate`, or a flag on a step that is left out, leaves nothing to compare with.
    kind, is_set = (ended.astype(np.uint8) + terminated + RUNNING) * keep, keep | ended
    if rows.truncate is not None:
        cut = bools(rows.truncate)
        kind, is_set = kind * (ended | ~cut), is_set | cut
    previous, last = carried(kind, is_set, last)
    return Places(keep, ended, previous * keep), last
