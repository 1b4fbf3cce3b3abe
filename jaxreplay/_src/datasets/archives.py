"""Loads the steps that an `Archive` wrote."""

import itertools
import pathlib

import numpy as np

from jaxreplay._src.archive import shard as shard_files
from jaxreplay._src.archive.npy import MAX_BYTES, Budget, reading
from jaxreplay._src.archive.shard import ShardLayout
from jaxreplay._src.base import PathLike, PyTree
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.datasets.arranging import CopiedSteps, arranged
from jaxreplay._src.datasets.common import existing_directory, format_numbers
from jaxreplay._src.steps import show


def _count_steps(
    paths: list[pathlib.Path], env: int | None, budget: Budget
) -> tuple[ShardLayout, np.ndarray]:
    """Returns the shards' layout, and `[E]`, how many steps of each env are to be loaded."""
    for path in paths:
        with shard_files.opened(path, budget.limit) as shard:
            if path is paths[0]:
                layout, counts = shard.layout, np.zeros_like(shard.array("cursor"))
            fix = "Keep each archive in a directory of its own."
            shard.layout.check_same(layout, str(path), f"shard {int(paths[0].stem[6:])}", fix)
            envs = shard.positions().env
        with reading(paths[0], IndexError):
            np.add.at(counts, envs if env is None else envs[envs == env], 1)
    if env is not None and env >= layout.num_envs:
        raise ValueError(f"`env` must be below {layout.num_envs}, got {env}.")
    for leaf in layout.leaves:
        subject = f"`{show(leaf.path)}` in {paths[0].parent}"
        budget.spend(subject, (int(counts.sum()), *leaf.shape), leaf.dtype)
    return layout, counts


def _read_steps(paths: list[pathlib.Path], env: int | None, budget: Budget) -> CopiedSteps:
    """Reads each shard straight into its rows of the result, so that no step is held twice."""
    layout, counts = _count_steps(paths, env, budget)
    values, ends = layout.empty(counts.sum()), np.ones(counts.sum(), bool)
    next_row = np.cumsum(counts) - counts
    # For each env, the `t` and episode of the step that would continue its rows so far.
    expected = np.full((len(counts), 2), -1, np.int64)
    for path in paths:
        with shard_files.opened(path, budget.limit) as shard:
            envs, t, episode, _ = shard.positions()
            rows = np.arange(len(t)) if env is None else np.flatnonzero(envs == env)
            envs, labels = envs[rows], np.stack([t[rows], episode[rows]], 1)
            present, first, lengths = np.unique(envs, return_index=True, return_counts=True)
            to = np.repeat(next_row[present] - first, lengths) + np.arange(len(rows))
            shard.read_into(values, rows, to)
        # If `truncate` flagged a step after it was archived, only the episode number shows it.
        successors = np.add(labels, [1, 0])
        continuations = np.roll(successors, 1, 0)
        continuations[first] = expected[present]
        ends[to[(labels == continuations).all(1)] - 1] = False
        expected[present] = successors[first + lengths - 1]
        next_row[present] += lengths
    return CopiedSteps(layout, values, ends)


def check_consecutive(directory: pathlib.Path, numbers: list[int]) -> None:
    """Refuses an archive with a hole. Its oldest shards may have been moved away, though."""
    for before, after in itertools.pairwise(numbers):
        if after != before + 1:
            raise FileNotFoundError(
                f"The archive in {directory} lacks shard {before + 1}, since {after} follows "
                f"{before}. Put it back, or name the shards that you want, with "
                "`stream(directory, shards=...)` or `load_archive(directory, shard)`."
            )


def _shard_paths(directory: pathlib.Path, shard: int | None) -> list[pathlib.Path]:
    # `stream` asks for every shard in turn, so the directory is not listed for each.
    if shard is not None and (path := shard_files.path_in(directory, shard)).exists():
        return [path]
    if not (numbers := shard_files.numbers(directory)):
        raise FileNotFoundError(
            f"{directory} holds no shards. An `Archive` writes its last one on `flush` or `close`."
        )
    if shard is not None:
        available = format_numbers(numbers)
        raise FileNotFoundError(f"{directory} has no shard {shard}: it has {available}.")
    check_consecutive(directory, numbers)
    return [shard_files.path_in(directory, number) for number in numbers]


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
    episode runs on into another one. A shard that is missing between two others is an error, and
    so is an `example` that would hide a truncation.

    Args:
      directory: the archive's directory.
      shard: the number of the one shard to load, counted from 0. By default all are loaded.
      env: the one env to load. By default all are loaded.
      example: a step, or some of its fields. The result then has the same containers and names.
        Without it, containers become dicts, and fields renamed by `Fields` get their standard
        names. Flags that it gives as functions are then in `terminated` and `truncated`.
        It may have `truncated` even if the steps did not. Then pass `extend` that field as its
        `truncate`. Without `truncated`, call `buffer.truncate` after adding the steps.
      max_bytes: the most memory that the loaded steps may take. The default is 16 GiB. Loading
        needs room for one shard beside them.

    Returns:
      A pytree of arrays with leading shape `[T]`. The values are those that the buffer's `get`
      returned, so codecs have already been decoded.
    """
    directory, budget = existing_directory(directory), Budget(max_bytes)
    env = None if env is None else whole_number("env", env, minimum=0)
    shard = None if shard is None else whole_number("shard", shard, minimum=0)
    steps = _read_steps(_shard_paths(directory, shard), env, budget)
    return arranged(steps, example, "the archive", is_continued=shard is not None)
