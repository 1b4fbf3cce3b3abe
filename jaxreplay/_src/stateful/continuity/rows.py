"""Where each of `[T, E]` rows stands in its episode."""

from typing import NamedTuple

import numpy as np

from jaxreplay._src.base import PyTree, Rows

# What is known of a step. The last two add up from its flags.
UNKNOWN, RUNNING, TRUNCATED, TERMINATED = np.arange(4, dtype=np.uint8)


def carried(
    values: np.ndarray, is_set: np.ndarray, initial: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns each env's latest value that `is_set`: before each row, and after the last."""
    if len(values) == 1:
        after = initial.copy()
        np.copyto(after, values[0], where=is_set[0] if values.ndim == 2 else is_set.T)
        return initial[None], after
    row = np.maximum.accumulate(is_set * np.arange(1, len(values) + 1)[:, None])
    every, env = np.concatenate([initial[None], values]), np.arange(len(initial))
    return every[np.concatenate([0 * row[:1], row[:-1]]), env], every[row[-1], env]


class Places(NamedTuple):
    """Every array is `[T, E]`."""

    keep: np.ndarray
    ended: np.ndarray
    previous: np.ndarray  # What the env's step before was. `UNKNOWN` in a row that isn't kept.


def places_of(
    rows: Rows, flags: list[PyTree], last: np.ndarray, shape: tuple[int, ...]
) -> tuple[Places, np.ndarray]:
    """Also returns what each env's `last` step is after these rows. A flag may be None."""

    def bools(values: PyTree, default: bool = False) -> np.ndarray:
        return (
            np.full(shape, default) if values is None else np.asarray(values, bool).reshape(shape)
        )

    keep, (terminated, truncated) = bools(rows.mask, True), map(bools, flags or (None, None))
    ended = terminated | truncated
    if rows.is_step is not None:
        ended &= bools(rows.is_step)
    # `truncate`, or a flag on a step that is left out, leaves nothing to compare with.
    kind, is_set = (RUNNING + ended + terminated) * keep, keep | ended
    if rows.truncate is not None:
        cut = bools(rows.truncate)
        kind, is_set = kind * (ended | ~cut), is_set | cut
    previous, last = carried(kind, is_set, last)
    return Places(keep, ended, previous * keep), last
