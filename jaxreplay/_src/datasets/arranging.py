"""Gives steps from an archive or a buffer their containers, names and episode ends."""

from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._src.archive.shard import COMPUTED_FLAGS, ShardLayout
from jaxreplay._src.base import AnyArray, PyTree
from jaxreplay._src.datasets.common import nested
from jaxreplay._src.steps import FLAGS, Path, children, path_of, show

_COMPUTED_TRUNCATION = COMPUTED_FLAGS["truncated"]


class CopiedSteps(NamedTuple):
    layout: ShardLayout
    values: dict[Path, np.ndarray]  # [T, ...]
    ends: np.ndarray  # [T], true unless the next row is the next step of the same episode.


def _flags(
    layout: ShardLayout, values: dict[Path, np.ndarray], ends: np.ndarray
) -> dict[str, np.ndarray]:
    """Returns `terminated` and `truncated`, with an episode end at each of `ends`."""
    flags = {
        role: values[(layout.roles[role],)] if role in layout.roles else np.zeros_like(ends)
        for role in FLAGS
    }
    if layout.roles.get("truncated") == _COMPUTED_TRUNCATION:
        flags["truncated"] = flags["truncated"].copy()  # The original tells which the steps show.
    flags["truncated"][ends & (flags["terminated"] == 0)] = 1
    return flags


def _shows_truncations(layout: ShardLayout, example: PyTree) -> bool:
    """Whether steps like `example` have `truncated`, or were stripped of both flags on purpose."""
    names, field = children(example)[0], layout.roles.get("truncated")
    if field not in (None, _COMPUTED_TRUNCATION):
        return field in names or "truncated" in names or layout.roles.get("terminated") not in names
    return "truncated" in names


def _like_example(example: PyTree, values: dict[Path, AnyArray], origin: str) -> PyTree:
    """Arranges `values` in the containers of `example`."""
    pairs, treedef = jax.tree_util.tree_flatten_with_path(example)
    paths = [path_of(keys) for keys, _ in pairs]
    if unknown := [show(path) for path in paths if path not in values]:
        raise ValueError(
            f"`example` has `{unknown[0]}`, but {origin} has {', '.join(map(show, values))}. "
            "Pass the example that the buffer was given, or a part of it."
        )
    return jax.tree.unflatten(treedef, [values[path] for path in paths])


def _as_dicts(
    layout: ShardLayout, values: dict[Path, AnyArray], flags: dict[str, np.ndarray]
) -> PyTree:
    """Arranges `values` as nested dicts, with the standard fields under their standard names."""
    if () in values:  # The step is a single array.
        return values[()]
    fields, roles = nested(values), {name: role for role, name in layout.roles.items()}
    for name in fields.keys() - roles.keys():
        if name in layout.roles or name in flags:
            raise ValueError(
                f"The extra field `{name}` has the standard name of another field. Pass "
                "`example=` to load the fields under their original names."
            )
    return {roles.get(name, name): field for name, field in fields.items()} | flags


def arranged(copied: CopiedSteps, example: PyTree, origin: str, *, is_continued: bool) -> PyTree:
    """Returns what `load_archive` does. With `is_continued`, more steps will follow the last."""
    layout, arrays, ends = copied
    flags, values = _flags(layout, arrays, ends), dict[Path, AnyArray](arrays)
    has_episodes = layout.flagless_episodes or bool(layout.roles.keys() & FLAGS)
    for leaf in layout.leaves:
        if leaf.key_impl:
            key_data = jax.numpy.asarray(values[leaf.path])
            values[leaf.path] = jax.random.wrap_key_data(key_data, impl=leaf.key_impl)
    if example is None:
        return _as_dicts(layout, values, flags if has_episodes else {})
    steps = _like_example(example, {(role,): flag for role, flag in flags.items()} | values, origin)
    if has_episodes and not _shows_truncations(layout, example):
        in_steps = arrays.get((_COMPUTED_TRUNCATION,), np.False_)
        hidden = (flags["truncated"] != 0) & ~in_steps
        if (hidden if is_continued else hidden[:-1]).any():
            raise ValueError(
                f"An episode in {origin} is cut off after row {hidden.argmax()}, and no flag "
                "marks that in steps like `example`, so it would run into the next one. Add "
                "`truncated` to `example`, or leave `example` out. If the buffer's steps have no "
                'such field, pass `truncate=steps.pop("truncated")` to `extend`.'
            )
    return steps
