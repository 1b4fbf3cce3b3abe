"""Loads the steps that an `Archive` wrote."""

import pathlib
import warnings

import jax
import numpy as np

from jaxreplay._src.archive import shard as shard_files
from jaxreplay._src.archive.npy import MAX_BYTES, Budget
from jaxreplay._src.archive.shard import Layout, Rows
from jaxreplay._src.base import AnyArray, Path, PathLike, PyTree
from jaxreplay._src.base.fields import FLAGS
from jaxreplay._src.base.schema import children, path_of, show
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.datasets.common import existing_directory, format_numbers, nested

_COMPUTED_TRUNCATION = shard_files.COMPUTED_FLAGS["truncated"]
_MAX_SHARDS_CHECKED = 10**6  # Bounds the search for gaps if a stray file has a huge number.


def _flags(layout: Layout, rows: Rows) -> dict[str, np.ndarray]:
    """Returns `terminated` and `truncated`, with an episode end wherever consecutive steps stop.

    The result is empty if the buffer did not track episodes.
    """
    stored = {role: rows.values[(layout.roles[role],)] for role in FLAGS if role in layout.roles}
    if not stored and not layout.flagless_episodes:
        return {}
    flags = {role: stored.get(role, np.zeros(len(rows.t), bool)) for role in FLAGS}
    if layout.roles.get("truncated") == _COMPUTED_TRUNCATION:
        flags["truncated"] = flags["truncated"].copy()  # The caller compares it with the original.
    ends = rows.run_ends()
    # If `truncate` flagged a step after it was archived, only the episode number shows it.
    ends[:-1] |= rows.episode[1:] != rows.episode[:-1]
    flags["truncated"][ends & (flags["terminated"] == 0)] = 1
    return flags


def _like_example(example: PyTree, values: dict[Path, AnyArray]) -> PyTree:
    """Arranges `values` in the containers of `example`."""
    pairs, treedef = jax.tree_util.tree_flatten_with_path(example)
    paths = [path_of(keys) for keys, _ in pairs]
    if unknown := [show(path) for path in paths if path not in values]:
        raise ValueError(
            f"`example` has `{unknown[0]}`, but the archive has {', '.join(map(show, values))}. "
            "Pass the example that the buffer was given, or a part of it."
        )
    return jax.tree.unflatten(treedef, [values[path] for path in paths])


def _as_dicts(layout: Layout, values: dict[Path, AnyArray], flags: dict[str, np.ndarray]) -> PyTree:
    """Arranges `values` as nested dicts, with the standard fields under their standard names."""
    if () in values:  # The step is a single array.
        return values[()]
    fields, roles = nested(values), {name: role for role, name in layout.roles.items()}
    for name in fields.keys() - roles.keys():
        if name in layout.roles or name in flags:
            raise ValueError(
                f"The archive's extra field `{name}` has the standard name of another field. Pass "
                "`example=` to load the fields under their original names."
            )
    return {roles.get(name, name): field for name, field in fields.items()} | flags


def warn_of_missing_shards(directory: pathlib.Path, numbers: list[int]) -> None:
    if missing := sorted(set(range(min(numbers[-1], _MAX_SHARDS_CHECKED))) - set(numbers)):
        warnings.warn(
            f"The archive in {directory} lacks shards ({format_numbers(missing)}), so their steps "
            "are left out. Put the files back, or name the shards that you want.",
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
    """Loads the steps of an `Archive`, grouped by env and in time order within each env.

    A step that is not followed by its successor is marked as truncated, unless it is terminated.
    This applies to each env's last step, and to a step before a gap of missed steps, so that no
    episode runs on into another one.

    Args:
      directory: the archive's directory.
      shard: the number of the one shard to load, counted from 0. By default all are loaded.
      env: the one env to load. By default all are loaded.
      example: a step, or some of its fields. The result then has the same containers and names.
        Without it, containers become dicts, and fields renamed by `Fields` get their standard
        names. Flags that it gives as functions are then in `terminated` and `truncated`.
      max_bytes: the most memory that the loaded steps may take. The default is 16 GiB.

    Returns:
      A pytree of arrays with leading shape `[T]`. The values are those that the buffer's `get`
      returned, so codecs have already been decoded.

    Raises:
      FileNotFoundError: if `directory` has no shards, or lacks the one that was asked for.
      ValueError: if a shard is damaged or belongs to another archive, if `example` has a field
        that the archive lacks, or if the steps exceed `max_bytes`.
    """
    directory, budget = existing_directory(directory), Budget(max_bytes)
    env = None if env is None else whole_number("env", env, minimum=0)
    numbers = shard_files.numbers(directory)
    if not numbers:
        raise FileNotFoundError(
            f"{directory} holds no shards. An `Archive` writes its last one on `flush` or `close`."
        )
    if shard is None:
        warn_of_missing_shards(directory, numbers)
    elif whole_number("shard", shard, minimum=0) in numbers:
        numbers = [int(shard)]
    else:
        available = format_numbers(numbers)
        raise FileNotFoundError(f"{directory} has no shard {shard}: it has {available}.")
    parts, layouts = [], []
    for number in numbers:
        with shard_files.opened(shard_files.path_in(directory, number)) as opened:
            layouts.append(opened.layout)
            fix = "Keep each archive in a directory of its own."
            opened.layout.check_same(layouts[0], str(opened.path), f"shard {numbers[0]}", fix)
            if env is not None and env >= opened.layout.num_envs:
                raise ValueError(f"`env` must be below {opened.layout.num_envs}, got {env}.")
            parts.append(opened.rows(env, budget))
    layout, rows = layouts[0], Rows.concatenate(parts)
    flags, values = _flags(layout, rows), dict[Path, AnyArray](rows.values)
    for leaf in layout.leaves:
        if leaf.key_impl:
            key_data = jax.numpy.asarray(values[leaf.path])
            values[leaf.path] = jax.random.wrap_key_data(key_data, impl=leaf.key_impl)
    if example is None:
        return _as_dicts(layout, values, flags)
    values = {(role,): flag for role, flag in flags.items()} | values
    is_field = layout.roles.get("truncated") not in (None, _COMPUTED_TRUNCATION)
    in_steps = rows.values.get((_COMPUTED_TRUNCATION,), np.False_)
    needs_flag = not is_field and flags and (flags["truncated"] & ~in_steps)[:-1].any()
    if needs_flag and "truncated" not in children(example)[0]:
        warnings.warn(
            "These steps hold truncated episodes, or several envs, and no flag marks where one "
            "ends and the next begins. Add `truncated` to `example`, or leave `example` out.",
            stacklevel=2,
        )
    return _like_example(example, values)
