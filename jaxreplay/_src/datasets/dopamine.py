"""Loads the replay logs that Dopamine writes, the format of the DQN Replay data set."""

import gzip
import os
import pathlib
import pickletools
import re

import numpy as np

from jaxreplay._src.archive.npy import MAX_BYTES, Budget, read_npy, reading
from jaxreplay._src.base import PathLike, PyTree
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.datasets import common
from jaxreplay._src.datasets.stacks import stacks

_STORE = "$store$_"
_REQUIRED = ("observation", "action", "reward", "terminal")
_BLOCK_BYTES = 2**24


def log_files(directory: pathlib.Path) -> dict[int, dict[str, pathlib.Path]]:
    """Returns the log files by suffix, and then by the name of the array that each holds."""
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


def _read(path: pathlib.Path, budget: Budget) -> np.ndarray:
    with reading(path), gzip.open(path) as file:
        return read_npy(file, str(path), budget)


def _listed_ends(path: pathlib.Path | None, terminal: np.ndarray) -> np.ndarray | None:
    """Returns a `[capacity]` mask of the slots in `episode_end_indices`, or None without that file.

    The file is a pickled set of NumPy int64s. They are parsed from its bytes, without unpickling.
    """
    if path is None:
        return None
    with reading(path, ValueError), gzip.open(path) as file:
        data = file.read(64 * len(terminal) + 1024)
        numbers = [x for _, x, _ in pickletools.genops(data) if type(x) is bytes and len(x) == 8]
    return np.isin(np.arange(len(terminal)), np.frombuffer(b"".join(numbers), "<i8"))


def _logged_depth(invalid_range: np.ndarray, cursor: int) -> int | None:
    """Returns the logger's stack size: the length of `invalid_range` from the cursor onwards."""
    found = np.flatnonzero(invalid_range == cursor)
    return len(invalid_range) - int(found[0]) if len(found) == 1 else None


def _is_blank(store: dict[str, np.ndarray], slots: np.ndarray) -> np.ndarray:
    """Returns an `[N]` mask of the `slots` that are zero in every field, as padding is."""
    rows = np.arange(len(slots))
    # Small fields go first, so that most rows are ruled out before their frames are read.
    for array in sorted(store.values(), key=lambda array: array.nbytes):
        axes, blocks = tuple(range(1, array.ndim)), len(rows) * array[:1].nbytes // _BLOCK_BYTES + 1
        parts = np.array_split(rows, blocks)
        rows = np.concatenate([part[~array[slots[part]].any(axes)] for part in parts])
    return np.isin(np.arange(len(slots)), rows)


def _before_padding(blank: np.ndarray, pad: int) -> np.ndarray:
    """Returns an `[N]` mask of the rows that are followed by exactly `pad` blank rows."""
    real = np.flatnonzero(~blank)
    found = np.zeros_like(blank)
    found[real[:-1][np.diff(real) == pad + 1]] = pad > 0
    return found


def _check_padding(
    directory: pathlib.Path, terminated: np.ndarray, blank: np.ndarray, pad: int
) -> None:
    """Refuses a log whose terminations are not followed by `pad` blank rows."""
    real = np.flatnonzero(~blank)
    # The shortest gap, since an episode may begin with steps that are all zeros.
    gaps = np.diff(real)[terminated[real[:-1]]] - 1
    if len(gaps) and gaps.min() != pad:
        raise ValueError(
            f"The log in {directory} has no usable `invalid_range` file, so `stack_size={pad + 1}` "
            f"must be the logger's, but its padding fits `stack_size={gaps.min() + 1}`. Pass that, "
            "or copy the file too."
        )


def _find_padding(ends: np.ndarray, blank: np.ndarray, pad: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns two `[N]` masks: the rows that are not padding, and the `ends` among those rows."""
    is_step = np.ones_like(blank)
    # The oldest rows may be padding that follows an episode end which has been overwritten.
    is_step[:pad] = ~np.logical_and.accumulate(blank[:pad])
    for end in np.flatnonzero(ends):
        # When padding overwrites an episode's last step, Dopamine still lists the slot as an end.
        if is_step[end] and blank[end + 1 : end + 1 + pad].all():
            is_step[end + 1 : end + 1 + pad] = False
    return is_step, ends & is_step


def _frame_slots(
    slots: np.ndarray, episode: np.ndarray, rows: np.ndarray, depth: int
) -> np.ndarray:
    """Returns the `[T, depth + 1]` slots of each row's frame stack and next frame.

    A frame that falls outside the row's episode has slot -1.
    """
    index = np.empty((len(rows), depth + 1), np.min_scalar_type(-1 - slots.max(initial=0)))
    for column, offset in enumerate(range(1 - depth, 2)):
        other = (rows + offset).clip(0, len(slots) - 1)
        is_inside = (other == rows + offset) & (episode[other] == episode[rows])
        index[:, column] = np.where(is_inside, slots[other], -1)
    return index


def _read_store(files: dict[str, pathlib.Path], budget: Budget) -> dict[str, np.ndarray]:
    """Reads the `$store$` arrays, which have one row for each slot of Dopamine's buffer."""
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
) -> dict[str, PyTree]:
    """Loads one of Dopamine's replay logs, oldest step first, without padding or unwritten rows.

    This is the format of the DQN Replay data set
    ([Agarwal et al., 2020](https://arxiv.org/abs/1907.04543)).

    A step is left out if the log lacks one of its frames. That applies to the oldest few steps of a
    log that has wrapped around, and to the last step of an episode that did not terminate. In the
    second case, the step before it is marked as truncated.

    Args:
      directory: the directory with files such as `$store$_observation_ckpt.0.gz`.
      suffix: the number in those file names, which selects one log.
      stack_size: the number of frames in an observation. Without an `invalid_range` file, it must
        be the logger's.
      max_bytes: the most memory that the files' arrays may take in total. The default is 16 GiB.

    Returns:
      A dict of steps. `obs` and `next_obs` have shape `[T, stack_size, ...]`, with the oldest frame
      first and zeros for frames outside the episode. `action`, `reward`, `terminated`, `truncated`
      and extra fields such as `prob` have leading shape `[T]`. Stacks larger than 16 MiB are built
      only when they are indexed, so add them to a buffer with `chunks`.
    """
    directory = common.existing_directory(directory)
    logs = log_files(directory)
    return load_log(logs, directory, suffix, stack_size=stack_size, max_bytes=max_bytes)


def load_log(
    logs: dict[int, dict[str, pathlib.Path]],
    directory: pathlib.Path,
    suffix: int | str,
    *,
    stack_size: int = 4,
    max_bytes: float = MAX_BYTES,
) -> dict[str, PyTree]:
    """As `load_dopamine`, given the directory's `log_files`."""
    depth = whole_number("stack_size", stack_size)
    is_digits = isinstance(suffix, str) and suffix.isdecimal()
    number = whole_number("suffix", int(suffix) if is_digits else suffix, minimum=0)
    files, budget = logs.get(number, {}), Budget(max_bytes)
    for name in (*(_STORE + name for name in _REQUIRED), "add_count"):
        if name not in files:
            raise FileNotFoundError(
                f"{directory / f'{name}_ckpt.{number}.gz'} is missing. Pass the log directory "
                "(often `replay_logs`) and one of its suffixes: it has "
                f"{common.format_numbers(sorted(logs))}."
            )
    add_count = _read(files["add_count"], budget)
    if add_count.size != 1 or add_count.dtype.kind not in "iu" or add_count.item() < 0:
        raise ValueError(f"{files['add_count']} must hold one count, got {add_count!r:.80}.")
    store, added = _read_store(files, budget), add_count.item()
    capacity = len(store["terminal"])
    slots = np.arange(max(added - capacity, 0), added) % capacity
    logged = None
    if "invalid_range" in files:
        logged = _logged_depth(_read(files["invalid_range"], budget).ravel(), added % capacity)
    pad = (logged or depth) - 1  # Dopamine writes this many blank rows before each episode.

    terminated, blank = store["terminal"][slots] != 0, _is_blank(store, slots)
    if logged is None:
        _check_padding(directory, terminated, blank, pad)
    ends = _listed_ends(files.get("episode_end_indices"), store["terminal"])
    if ends is None or (terminated & ~ends[slots]).any():
        is_step, ends = _find_padding(terminated | _before_padding(blank, pad), blank, pad)
    else:
        is_step, ends = _find_padding(ends[slots], blank, pad)
    has_episode_start = not is_step[:1].all() or (pad == 0 and added <= capacity)
    slots, ends, terminated = slots[is_step], ends[is_step], terminated[is_step]
    ends[-1:] = True

    flags = {"terminated": terminated, "truncated": ends & ~terminated}
    rows, episode = common.drop_steps_without_next_obs(~ends, flags), np.cumsum(ends) - ends
    if not has_episode_start:
        rows = rows[(episode[rows] > 0) | (rows >= depth - 1)]
    index = _frame_slots(slots, episode, rows, depth)
    frames = store.pop("observation")
    return {
        "obs": stacks(frames, index[:, :-1]),
        "next_obs": stacks(frames, index[:, 1:]),
        **{name: array[slots[rows]] for name, array in store.items() if name != "terminal"},
        **{name: flag[rows] for name, flag in flags.items()},
    }
