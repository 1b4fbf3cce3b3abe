"""Turns arrays with the standard names into steps that have both flags and a next observation."""

import warnings

import jax
import numpy as np

from jaxreplay._src.base import PyTree
from jaxreplay._src.base.schema import path_of, show
from jaxreplay._src.datasets.common import drop_steps_without_next_obs, is_numeric, nested
from jaxreplay._src.datasets.flags import MARKERS, episode_flags
from jaxreplay._src.datasets.names import ROLES


def _length(name: str, field: PyTree) -> int:
    """Checks a standard field, and returns the length of the time axis that its leaves share."""
    lengths = {}
    for keys, leaf in jax.tree_util.tree_leaves_with_path(field):
        shown = show((name, *path_of(keys)))
        if name != "episode" and not is_numeric(leaf):
            raise TypeError(
                f"`{shown}` must hold numbers or bools, got dtype {leaf.dtype}. Convert it."
            )
        if not leaf.ndim:
            raise ValueError(
                f"`{shown}` must have a leading time axis, got a scalar. If this field means "
                "something else, give it another name with `rename=`."
            )
        lengths[shown] = len(leaf)
    if len(set(lengths.values())) != 1:
        raise ValueError(f"`{name}` must hold arrays of one length, got {lengths}. Trim them.")
    return len(leaf)


def _num_steps(lengths: dict[str, int]) -> int:
    per_step = {name: n for name, n in lengths.items() if name != "obs" or "next_obs" in lengths}
    if len(set(per_step.values())) > 1:
        raise ValueError(
            f"Each field must have one row for each step, but their lengths are {per_step}. Trim "
            "them to the steps that they share."
        )
    return next(iter(per_step.values()), lengths["obs"])


def _check_same_shapes(obs: PyTree, next_obs: PyTree) -> None:
    shapes = jax.tree.map(lambda leaf: str(leaf.shape[1:]), (obs, next_obs))
    if shapes[0] != shapes[1]:
        raise ValueError(
            f"`obs` and `next_obs` must have the same shapes, got {shapes[0]} and {shapes[1]} per "
            "step. Transpose or reshape one, or use `rename=` if a field was misidentified."
        )


def _obs_rows(num_obs: int, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row of `obs` for each step, and whether the next row is that step's `next_obs`.

    `last` marks each episode's last step. It and both results have shape `[T]`.
    """
    size, rows, has_next = len(last), np.arange(len(last)), ~last
    if num_obs == size + last.sum():
        return rows + np.cumsum(last) - last, np.ones_like(last)
    if num_obs not in (size, size + 1):
        raise ValueError(
            f"`obs` has {num_obs} rows for {size} steps in {last.sum()} episodes. It must have one "
            "for each step, and may have one more at the very end or after each episode."
        )
    has_next[-1:] = num_obs > size
    return rows, has_next


def _extras(data: dict[str, PyTree], rows: dict[int, slice | np.ndarray]) -> dict[str, PyTree]:
    """Returns the non-standard fields that have a row of numbers for each step.

    `rows` maps each acceptable length of a field to the rows that are kept from it.
    """
    kept, skipped = {}, []
    for keys, leaf in jax.tree_util.tree_leaves_with_path(
        {k: v for k, v in data.items() if k not in ROLES}
    ):
        path = path_of(keys)
        if leaf.ndim and is_numeric(leaf) and len(leaf) in rows:
            kept[path] = leaf[rows[len(leaf)]]
        elif leaf.ndim:
            skipped.append(f"`{'/'.join(path)}` ({leaf.dtype}{list(leaf.shape)})")
    if skipped:
        warnings.warn(
            f"Left out {', '.join(skipped)}: an extra field needs a row of numbers for each step. "
            "`rename={'its_name': None}` leaves one out without this warning.",
            stacklevel=4,
        )
    return nested(kept)


def _pick(field: PyTree, rows: slice | np.ndarray) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[rows], field)


def build_steps(
    data: dict[str, PyTree], ends: str | None, time_limit: int | None
) -> dict[str, PyTree]:
    """Returns steps for `extend`, given fields that are NumPy arrays or pytrees of them."""
    lengths = {name: _length(name, data[name]) for name in ROLES if name in data}
    size = _num_steps(lengths)
    if "next_obs" in data:
        _check_same_shapes(data["obs"], data["next_obs"])
    flags = episode_flags(data, size, ends, time_limit)

    rows: slice | np.ndarray
    if "next_obs" in data:
        rows = obs_rows = slice(None)
        steps = {"obs": data["obs"], "next_obs": data["next_obs"]}
    else:
        now, has_next = _obs_rows(lengths["obs"], flags["terminated"] | flags["truncated"])
        rows = drop_steps_without_next_obs(has_next, flags)
        obs_rows, after = now[rows], (now + has_next)[rows]
        steps = {"obs": _pick(data["obs"], obs_rows), "next_obs": _pick(data["obs"], after)}
    steps |= _pick({name: data[name] for name in lengths if name not in (*steps, *MARKERS)}, rows)
    if isinstance(reward := steps.get("reward"), np.ndarray):
        reward = reward[:, 0] if reward.shape[1:] == (1,) else reward
        steps["reward"] = reward.astype(np.float32) if reward.dtype.kind in "biu" else reward
    return steps | _pick(flags, rows) | _extras(data, {lengths["obs"]: obs_rows, size: rows})
