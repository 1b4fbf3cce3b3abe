"""Derives `terminated` and `truncated` from whichever fields mark the episode ends in the data."""

import jax
import numpy as np

from jaxreplay._src.base import PyTree
from jaxreplay._src.datasets.common import is_numeric

MARKERS = ("terminated", "truncated", "done", "episode")
_BLOCK_ELEMENTS = 2**22


def _column(name: str, value: PyTree) -> np.ndarray:
    if not isinstance(value, np.ndarray) or value.size != len(value):
        raise ValueError(
            f"`{name}` must have shape [T] or [T, 1], got {jax.tree.map(np.shape, value)}. If the "
            "data has an axis of envs or episodes, load them one at a time."
        )
    return value.reshape(-1)


def _flag(name: str, value: PyTree) -> np.ndarray:
    column = _column(name, value)
    if not is_numeric(column) or (column != column).any():
        raise ValueError(
            f"`{name}` must hold bools or numbers, and no NaN, got {column!r:.80}. Convert it."
        )
    return column != 0


def _discontinuities(obs: PyTree, next_obs: PyTree, size: int) -> np.ndarray:
    """Returns a `[T]` mask of the steps whose `next_obs` differs from the following `obs`."""
    jumps = np.zeros(size, bool)
    for now, after in zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs), strict=True):
        block = max(1, _BLOCK_ELEMENTS // max(now[:1].size, 1))
        for i in range(0, size - 1, block):
            rows = slice(i, min(i + block, size - 1))
            one, other = now[1:][rows], after[rows]
            # One of the two may have been saved with less precision.
            dtype = min(one.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
            one, other = (x.astype(dtype, copy=False) for x in (one, other))
            same = (one == other) | (one != one) & (other != other)
            jumps[rows] |= ~same.all(tuple(range(1, same.ndim)))
    return jumps


def _terminations(
    name: str, ambiguous: np.ndarray, last: np.ndarray, ends: str | None, time_limit: int | None
) -> np.ndarray:
    """Returns which `ambiguous` episode ends are terminations, going by `ends` or `time_limit`."""
    rows = np.flatnonzero(last)
    lengths = np.diff(rows, prepend=-1)
    if time_limit is not None:
        if lengths.max(initial=0) > time_limit:
            raise ValueError(
                f"`time_limit` is {time_limit}, but the episode that ends at row "
                f"{rows[lengths.argmax()]} has {lengths.max()} steps. Pass the env's time limit."
            )
        return ambiguous & np.isin(np.arange(len(last)), rows[lengths < time_limit])
    if ends is None and ambiguous.any():
        raise ValueError(
            f"`{name}` says where episodes end, but not whether they terminated or hit a time "
            "limit, after which values still bootstrap. Pass `ends='terminated'` if none hit one, "
            "`ends='truncated'` if all did, or `time_limit=N` if those of N steps did. The "
            f"longest episode has {lengths.max()} steps, and {(lengths == lengths.max()).sum()} "
            f"of the {len(lengths)} episodes have that length."
        )
    return ambiguous & (ends == "terminated")


def episode_flags(
    data: dict[str, PyTree], size: int, ends: str | None, time_limit: int | None
) -> dict[str, np.ndarray]:
    """Returns `terminated` and `truncated` as bool arrays of shape `[size]`.

    The last step always ends its episode, so that steps added later don't continue it.
    """
    given = {name: _flag(name, data[name]) for name in MARKERS[:3] if name in data}
    if "episode" in data:
        ids = _column("episode", data["episode"])
        given["episode"] = np.append(ids[1:] != ids[:-1], False)[:size]
    if not given and ends is None and time_limit is None:
        raise ValueError(
            f"Nothing marks episodes' ends: the fields are {', '.join(data)}. Name a field with "
            "`rename={'your_name': 'terminated'}` (or 'truncated', 'done' or 'episode'), or pass "
            "`ends='truncated'` if no episode terminates."
        )
    never = np.zeros(size, bool)
    marked = np.logical_or.reduce([never, *given.values()])
    if "next_obs" in data and not given.keys() - {"terminated"}:
        # No field records truncations, so a reset shows only as a jump in the observations.
        marked |= _discontinuities(data["obs"], data["next_obs"], size)
    only_terminated = given.keys() == {"terminated"}
    if only_terminated and time_limit is not None and "next_obs" not in data:
        episode_start = np.maximum.accumulate(np.where(np.roll(marked, 1), np.arange(size), 0))
        marked |= (np.arange(size) - episode_start + 1) % time_limit == 0
    last = marked.copy()
    last[-1:] = True

    name = next((name for name in ("done", "episode") if name in given), None)
    ambiguous = marked if name is None else given[name]
    truncated = given.get("truncated", never)
    if only_terminated and (ends is not None or time_limit is not None):
        terminated = _terminations("terminated", given["terminated"], last, ends, time_limit)
    elif "terminated" in given:
        terminated = given["terminated"]
    elif "truncated" in given:
        terminated = ambiguous & ~truncated
    else:
        terminated = _terminations(name or "next_obs", ambiguous, last, ends, time_limit)
    return {"terminated": terminated, "truncated": truncated | last & ~terminated}
