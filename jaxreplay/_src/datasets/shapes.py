"""Checks the shapes of the standard fields, and counts their rows."""

import jax
import numpy as np

from jaxreplay._src.base import PyTree
from jaxreplay._src.base.schema import path_of, show
from jaxreplay._src.datasets.common import is_binary, is_numeric
from jaxreplay._src.datasets.names import FLAGS, Named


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
                "something else, give it another name with `rename=`. If you have a list of "
                "steps, pass a dict of lists."
            )
        lengths[shown] = len(leaf)
    if len(set(lengths.values())) != 1:
        raise ValueError(f"`{name}` must hold arrays of one length, got {lengths}. Trim them.")
    return len(leaf)


def row_shapes(field: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: str(leaf.shape[1:]), field)


def count_rows(named: Named, lagged: set[str], is_episode: bool) -> tuple[int, int]:
    """Checks the standard fields, and returns the numbers of rows and of observations.

    In an episode, a scalar flag is replaced by one for each row, and a scalar id is removed.
    """
    standard = named.standard
    scalars = {}
    for name in (*FLAGS, "episode") if is_episode else ():
        value = standard.get(name)
        if not isinstance(value, np.ndarray) or value.ndim:
            continue
        if name == "episode" or is_binary(value):
            scalars[name] = standard.pop(name)
    lengths = {name: _length(name, field) for name, field in standard.items()}
    per_step = {name: n for name, n in lengths.items() if name not in lagged}
    if "next_obs" not in lengths:
        del per_step["obs"]
    # A flag may have one entry for each episode, so the other fields decide if there are any.
    deciding = {name: n for name, n in per_step.items() if name not in FLAGS} or per_step
    if len(set(deciding.values())) > 1:
        raise ValueError(
            f"Each field must have one row for each step, but their lengths are {per_step}. Trim "
            "them to the steps that they share."
        )
    if "next_obs" in standard:
        shapes = row_shapes(standard["obs"]), row_shapes(standard["next_obs"])
        if shapes[0] != shapes[1]:
            raise ValueError(
                f"`obs` and `next_obs` must have the same shapes, got {shapes[0]} and {shapes[1]} "
                "per step. Transpose or reshape one, or use `rename=` if a field was misidentified."
            )
    for name in sorted(lagged):
        length = lengths[name] if name in lengths else _length(name, named.extras[name])
        if length != lengths["obs"]:
            raise ValueError(
                f"`{name}` is lagged, so it needs a row for each of the {lengths['obs']} "
                f"observations, but it has {length}. If it has a row for each step, remove it "
                "from `lagged`."
            )
    size = next(iter(deciding.values()), lengths["obs"])
    for name in scalars.keys() - {"episode"}:
        standard[name] = (np.arange(size) == size - 1) & bool(scalars[name])
    return size, lengths["obs"]
