"""Loads what an `Archive` wrote."""

import pathlib
import warnings
from typing import Any

import jax
import numpy as np

from jaxreplay._src.archive.npy import MAX_BYTES, Budget
from jaxreplay._src.archive.shard import Layout, Rows, Shard, shard_numbers, shard_path
from jaxreplay._src.base.schema import FLAGS, Path, children, path_of, show
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.base.types import PathLike, PyTree
from jaxreplay._src.datasets.common import existing_directory, listed, nested

_MOST_LISTED = 10**6


def _flags(layout: Layout, rows: Rows) -> dict[str, np.ndarray]:
    """Both flags by their roles, with every run ended. Empty if episodes are not known."""
    stored = {role: rows.values[(layout.roles[role],)] for role in FLAGS if role in layout.roles}
    if not stored and not layout.flagless_episodes:
        return {}
    flags = {role: stored.get(role, np.zeros(len(rows.t), bool)) for role in FLAGS}
    ends = rows.run_ends()
    # A step that `truncate` flagged after it was taken shows only in the next one's episode.
    ends[:-1] |= rows.episode[1:] != rows.episode[:-1]
    flags["truncated"][ends & (flags["terminated"] == 0)] = 1
    return flags


def _like(example: PyTree, values: dict[Path, Any]) -> PyTree:
    pairs, treedef = jax.tree.flatten_with_path(example)
    paths = [path_of(keys) for keys, _ in pairs]
    if unknown := [show(path) for path in paths if path not in values]:
        raise ValueError(
            f"`example` has `{unknown[0]}`, but the archive has {', '.join(map(show, values))}. "
            "Pass the example that the buffer was given, or a part of it."
        )
    return jax.tree.unflatten(treedef, [values[path] for path in paths])


def _warn_unless_flagged(example: PyTree) -> None:
    if "truncated" not in children(example)[0]:
        warnings.warn(
            "These steps hold episodes that were cut short, or those of several envs, which run "
            "together without a flag. Add `truncated` to `example`, or leave `example` out.",
            stacklevel=3,
        )


def _standard(layout: Layout, values: dict[Path, Any], flags: dict[str, np.ndarray]) -> PyTree:
    if () in values:
        return values[()]
    fields, roles = nested(values), {name: role for role, name in layout.roles.items()}
    for name in fields.keys() - roles.keys():
        if name in layout.roles or name in flags:
            raise ValueError(
                f"The archive's extra field `{name}` has the standard name of another. Pass "
                "`example=` to get the steps under their own names."
            )
    return {roles.get(name, name): field for name, field in fields.items()} | flags


def warn_of_missing_shards(directory: pathlib.Path, numbers: list[int]) -> None:
    if missing := sorted(set(range(min(numbers[-1], _MOST_LISTED))) - set(numbers)):
        warnings.warn(
            f"The archive in {directory} lacks shards ({listed(missing)}), so their steps are left "
            "out. Put the files back, or name the shards that you want.",
            stacklevel=3,
        )


def load_archive(
    directory: PathLike,
    shard: int | None = None,
    *,
    env: int | None = None,
    example: PyTree = None,
    max_bytes: float = MAX_BYTES,
) -> PyTree:
    """The steps of an `Archive`: env after env, and each env's in time order.

    A step whose successor does not come next is truncated, unless it is terminated: each env's
    last, and one before missed steps. So no episode runs on into another's steps.

    Args:
      directory: the archive's.
      shard: the number of one shard, from 0. By default, all of them.
      env: one env. By default, all of them.
      example: a step, or part of one, whose containers and names the result takes. Without it,
        containers become dicts, and fields that `Fields` renamed get their standard names.
      max_bytes: steps that would take more than this are refused.

    Returns:
      `[T, ...]` arrays, with the values that the buffer's `get` gave, so as its codecs decode them.
    """
    directory, budget = existing_directory(directory), Budget(max_bytes)
    env = None if env is None else whole_number("env", env, minimum=0)
    numbers = shard_numbers(directory)
    if not numbers:
        raise FileNotFoundError(
            f"{directory} holds no shards. An `Archive` writes its last one on `flush` or `close`."
        )
    if shard is not None:
        if whole_number("shard", shard, minimum=0) not in numbers:
            raise FileNotFoundError(f"{directory} has no shard {shard}: it has {listed(numbers)}.")
        numbers = [int(shard)]
    else:
        warn_of_missing_shards(directory, numbers)
    parts, layouts = [], []
    for number in numbers:
        with Shard(shard_path(directory, number), budget) as opened:
            layouts.append(opened.layout)
            fix = "Keep each archive in a directory of its own."
            opened.layout.check_same(layouts[0], str(opened.path), f"shard {numbers[0]}", fix)
            if env is not None and env >= opened.layout.num_envs:
                raise ValueError(f"`env` must be below {opened.layout.num_envs}, got {env}.")
            parts.append(opened.rows(env))
    layout, rows = layouts[0], Rows.by_env(parts)
    flags, values = _flags(layout, rows), dict[Path, Any](rows.values)
    for leaf in layout.leaves:
        if leaf.key_impl:
            values[leaf.path] = jax.random.wrap_key_data(values[leaf.path], impl=leaf.key_impl)
    if example is None:
        return _standard(layout, values, flags)
    values = {(role,): flag for role, flag in flags.items()} | values
    if "truncated" not in layout.roles and flags and flags["truncated"][:-1].any():
        _warn_unless_flagged(example)
    return _like(example, values)
