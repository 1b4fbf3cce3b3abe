"""Loads the replay logs that Dopamine writes, the format of the DQN Replay data set."""

import gzip
import os
import pathlib
import pickletools
import re
import warnings
import zlib
from typing import Any

import numpy as np

from jaxreplay._src.archive.npy import MAX_BYTES, Budget, read_npy, reading
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.base.types import PathLike
from jaxreplay._src.datasets.common import existing_directory, known_outcomes, listed
from jaxreplay._src.datasets.stacks import stacks

_STORE = "$store$_"
_REQUIRED = ("observation", "action", "reward", "terminal")
_BLOCK = 2**24  # In bytes.


def _files(directory: pathlib.Path) -> dict[int, dict[str, pathlib.Path]]:
    """Each suffix's files, by the name of what they hold."""
    files: dict[int, dict[str, pathlib.Path]] = {}
    for name in sorted(os.listdir(directory)):
        if match := re.fullmatch(r"([^.].*)_ckpt\.(\d+)\.gz", name):
            files.setdefault(int(match[2]), {})[match[1]] = directory / name
    if not files and any(path.parent.name.isdecimal() for path in directory.glob("*/replay")):
        raise FileNotFoundError(
            f"{directory} holds the Orbax checkpoints of Dopamine's newer replay buffer, which "
            "can't be opened without running a pickle. Only its legacy `$store$` logs load. Open "
            "these with Dopamine, and pass their transitions to `datasets.load` as a dict."
        )
    return files


def suffixes(directory: pathlib.Path) -> list[int]:
    return sorted(_files(directory))


def _read(path: pathlib.Path, budget: Budget) -> np.ndarray:
    with reading(path), gzip.open(path) as file:
        return read_npy(file, str(path), budget)


def _listed_ends(path: pathlib.Path | None, terminal: np.ndarray) -> np.ndarray | None:
    """`[C]`, the slots that the logs list as episodes' ends, or None if there is no such list.

    The list is a pickled set of NumPy int64s. They are picked out of its bytes: nothing runs.
    """
    if path is None:
        return None
    try:
        with gzip.open(path) as file:
            data = file.read(64 * len(terminal) + 1024)
        numbers = [x for _, x, _ in pickletools.genops(data) if type(x) is bytes and len(x) == 8]
    except (ValueError, EOFError, zlib.error, gzip.BadGzipFile):
        warnings.warn(
            f"{path} is cut off or damaged, so episodes that were cut short are found only by the "
            "padding after them. Copy or download it again.",
            stacklevel=3,
        )
        return None
    return np.isin(np.arange(len(terminal)), np.frombuffer(b"".join(numbers), "<i8"))


def _logged_depth(invalid_range: np.ndarray, cursor: int) -> int | None:
    """The logger's stack size, which is how far `invalid_range` runs from the cursor on."""
    found = np.flatnonzero(invalid_range == cursor)
    return len(invalid_range) - int(found[0]) if len(found) == 1 else None


def _blank(store: dict[str, np.ndarray], slots: np.ndarray) -> np.ndarray:
    """`[N]`, whether each of `slots` is zero in every field, as padding is."""
    rows = np.arange(len(slots))
    for array in sorted(store.values(), key=lambda array: array.nbytes):
        axes, blocks = tuple(range(1, array.ndim)), len(rows) * array[:1].nbytes // _BLOCK + 1
        parts = np.array_split(rows, blocks)
        rows = np.concatenate([part[~array[slots[part]].any(axes)] for part in parts])
    return np.isin(np.arange(len(slots)), rows)


def _before_padding(blank: np.ndarray, pad: int) -> np.ndarray:
    """`[N]`, the rows that exactly `pad` blank ones follow."""
    real = np.flatnonzero(~blank)
    found = np.zeros_like(blank)
    found[real[:-1][np.diff(real) == pad + 1]] = pad > 0
    return found


def _episodes(ends: np.ndarray, blank: np.ndarray, pad: int) -> tuple[np.ndarray, np.ndarray]:
    """`[N]`, the rows that are steps and not padding, and those of `ends` that are steps."""
    is_step = np.ones_like(blank)
    # The oldest rows may be padding whose episode's end has been overwritten.
    is_step[:pad] = ~np.logical_and.accumulate(blank[:pad])
    for end in np.flatnonzero(ends):
        # Padding doesn't clear the listed end of the step that it overwrites.
        if is_step[end] and blank[end + 1 : end + 1 + pad].all():
            is_step[end + 1 : end + 1 + pad] = False
    return is_step, ends & is_step


def _frame_slots(
    slots: np.ndarray, episode: np.ndarray, rows: np.ndarray, depth: int
) -> np.ndarray:
    """`[T, depth + 1]`, the slots of each row's stack and next frame, or -1 outside its episode."""
    index = np.empty((len(rows), depth + 1), np.min_scalar_type(-1 - slots.max(initial=0)))
    for column, offset in enumerate(range(1 - depth, 2)):
        other = (rows + offset).clip(0, len(slots) - 1)
        is_inside = (other == rows + offset) & (episode[other] == episode[rows])
        index[:, column] = np.where(is_inside, slots[other], -1)
    return index


def _store(files: dict[str, pathlib.Path], budget: Budget) -> dict[str, np.ndarray]:
    paths = {name.removeprefix(_STORE): p for name, p in files.items() if name.startswith(_STORE)}
    store = {name: _read(path, budget) for name, path in paths.items()}
    for name, array in store.items():
        if array.shape[:1] != store["terminal"].shape or not len(array):
            raise ValueError(
                f"{paths[name]} has shape {array.shape} and {paths['terminal'].name} has "
                f"{store['terminal'].shape}, but each must have a row for every slot. Use the "
                "files of one run."
            )
        if name in ("obs", "next_obs", "terminated", "truncated"):
            raise ValueError(f"The extra field in {paths[name]} has a standard name. Rename it.")
    return store


def load_dopamine(
    directory: PathLike, suffix: int | str, *, stack_size: int = 4, max_bytes: float = MAX_BYTES
) -> dict[str, Any]:
    """The steps in one of Dopamine's replay logs, oldest first, without padding or unwritten rows.

    A step is left out if the log lacks one of its frames: the oldest few of a ring that has
    wrapped, and the last of an episode that did not terminate. The step before that is truncated.

    Args:
      directory: holds files such as `$store$_observation_ckpt.0.gz`.
      suffix: the number in their names.
      stack_size: the frames in an observation.
      max_bytes: files that claim more than this in all are refused.

    Returns:
      `obs` and `next_obs` `[T, stack_size, ...]`, oldest frame first and zeros outside the episode;
      `action`, `reward`, `terminated`, `truncated`, and extras such as `prob`, all `[T, ...]`.
      Stacks of over 16 MiB are built only when indexed, so add those through `chunks`.
    """
    directory, depth = existing_directory(directory), whole_number("stack_size", stack_size)
    is_digits = isinstance(suffix, str) and suffix.isdecimal()
    number = whole_number("suffix", int(suffix) if is_digits else suffix, minimum=0)
    files, budget = _files(directory).get(number, {}), Budget(max_bytes)
    for name in (*(_STORE + name for name in _REQUIRED), "add_count"):
        if name not in files:
            raise FileNotFoundError(
                f"{directory / f'{name}_ckpt.{number}.gz'} is missing. Pass the directory of the "
                f"logs, often `replay_logs`, and a suffix: it has {listed(suffixes(directory))}."
            )
    add_count = _read(files["add_count"], budget)
    if add_count.size != 1 or add_count.dtype.kind not in "iu" or add_count.item() < 0:
        raise ValueError(f"{files['add_count']} must hold one count, got {add_count!r:.80}.")
    store, added = _store(files, budget), add_count.item()
    capacity = len(store["terminal"])
    slots = np.arange(max(added - capacity, 0), added) % capacity
    logged = None
    if "invalid_range" in files:
        logged = _logged_depth(_read(files["invalid_range"], budget).ravel(), added % capacity)
    pad = (logged or depth) - 1

    terminated, blank = store["terminal"][slots] != 0, _blank(store, slots)
    ends = _listed_ends(files.get("episode_end_indices"), store["terminal"])
    if ends is None or (terminated & ~ends[slots]).any():
        is_step, ends = _episodes(terminated | _before_padding(blank, pad), blank, pad)
    else:
        is_step, ends = _episodes(ends[slots], blank, pad)
    begins_whole = not is_step[:1].all() or (pad == 0 and added <= capacity)
    slots, ends, terminated = slots[is_step], ends[is_step], terminated[is_step]
    ends[-1:] = True

    flags = {"terminated": terminated, "truncated": ends & ~terminated}
    rows, episode = known_outcomes(~ends, flags), np.cumsum(ends) - ends
    if not begins_whole:
        rows = rows[(episode[rows] > 0) | (rows >= depth - 1)]
    index = _frame_slots(slots, episode, rows, depth)
    frames = store.pop("observation")
    return {
        "obs": stacks(frames, index[:, :-1]),
        "next_obs": stacks(frames, index[:, 1:]),
        **{name: array[slots[rows]] for name, array in store.items() if name != "terminal"},
        **{name: flag[rows] for name, flag in flags.items()},
    }
