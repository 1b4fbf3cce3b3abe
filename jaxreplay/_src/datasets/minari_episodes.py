"""Loads Minari data sets."""

import json
import os
import pathlib
from collections.abc import Iterable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxreplay._src.archive.npy import MAX_BYTES, Budget, reading
from jaxreplay._src.base import DType, PathLike, PyTree, Shape
from jaxreplay._src.datasets.common import import_optional
from jaxreplay._src.datasets.loader.containers import hdf5
from jaxreplay._src.datasets.loader.formats import Format
from jaxreplay._src.datasets.loader.load import steps_of
from jaxreplay._src.datasets.loader.log import read_log
from jaxreplay._src.datasets.loader.options import Options
from jaxreplay._src.datasets.loader.tables import Table

if TYPE_CHECKING:
    from minari import MinariDataset


def _candidate_directories(minari: ModuleType, dataset: PathLike) -> Iterator[pathlib.Path]:
    """Yields where the data may be, reading `dataset` first as a path and then as an id."""
    path = pathlib.Path(dataset).expanduser()
    yield from (path / "data", path)
    yield minari.storage.get_dataset_path(os.fspath(dataset)) / "data"


def _opened(dataset: object) -> "MinariDataset":
    minari = import_optional("minari", "minari", "`load_minari`")
    if isinstance(dataset, minari.MinariDataset):
        return dataset
    if not isinstance(dataset, str | os.PathLike):
        raise TypeError(
            "`dataset` must be a `MinariDataset`, its id or its directory, got "
            f"{type(dataset).__name__}."
        )
    for directory in _candidate_directories(minari, dataset):
        if (file := directory / "metadata.json").is_file():
            with reading(file, ValueError, TypeError):
                missing = {"observation_space", "action_space"} - set(json.loads(file.read_bytes()))
            if missing:
                raise ValueError(
                    f"{file} has no `{min(missing)}`, so Minari would import and run the env that "
                    "it names. If you trust the file, pass `minari.MinariDataset(directory)`."
                )
            with reading(file, ValueError, KeyError):
                return minari.MinariDataset(directory)
    raise FileNotFoundError(
        f"{dataset} is neither the id of a local Minari data set nor its directory. To fetch it, "
        "call `minari.download_dataset`."
    )


def _headers(path: pathlib.Path, episodes: Iterable[int]) -> Iterator[tuple[str, Shape, DType]]:
    """Describes the episodes' arrays, and refuses those in other files, which Minari would open."""
    with import_optional("h5py", "minari", "`load_minari`").File(path, "r") as file:
        for episode in episodes:
            for key, node in hdf5.walk(file, members=[f"episode_{episode}"]):
                if isinstance(node, str):
                    hdf5.refuse(f"`{key}` in {path}", node)
                if node is not None:
                    yield f"`/{key}` in {path}", node.shape, node.dtype


def _array_spaces(name: str, space: Any) -> Iterator[tuple[str, Any]]:
    """Yields the name and space of each leaf in a Gymnasium space of nested dicts and tuples."""
    parts = getattr(space, "spaces", None)
    if parts is None:
        yield name, space
        return
    for key, part in parts.items() if hasattr(parts, "items") else enumerate(parts):
        yield from _array_spaces(f"{name}.{key}", part)


def _without_text(value: PyTree) -> PyTree:
    """Returns `value` without its text fields, which Minari loads as lists of strings."""
    if isinstance(value, dict):
        parts = {key: _without_text(part) for key, part in value.items()}
        return {key: part for key, part in parts.items() if part is not None}
    if isinstance(value, tuple):
        return tuple(part for part in map(_without_text, value) if part is not None)
    array = np.asarray(value)
    return None if array.dtype.kind in "OSU" else array


def _columns(episode: dict[str, PyTree]) -> dict[str, np.ndarray]:
    """Numbers the leaves of the observations and the actions, since they may be in tuples."""
    columns = {name: x for name, x in episode.items() if name not in ("obs", "action")}
    for name in ("obs", "action"):
        columns |= {f"{name}/{i}": x for i, x in enumerate(jax.tree.leaves(episode.get(name)))}
    return columns


def load_minari(
    dataset: "MinariDataset | PathLike", *, max_bytes: float = MAX_BYTES
) -> dict[str, PyTree]:
    """Loads a local Minari data set, one episode after another. Nothing is downloaded.

    [Minari](https://doi.org/10.5281/zenodo.13767625) (Younis et al., 2024) is the Farama
    Foundation's format for offline RL data. This function needs the `minari` extra. It refuses a
    data set that names another file, or lacks a space, for which Minari would run the env.

    Args:
      dataset: a `MinariDataset`, such as the result of `filter_episodes`, or the id or directory of
        a local data set.
      max_bytes: the most memory that the data set's arrays may take. The default is 16 GiB.

    Returns:
      A dict of `obs`, `next_obs`, `action`, `reward`, `terminated` and `truncated`, all with
      leading shape `[T]`. Dict and tuple spaces keep their structure. Text and `infos` are left
      out. Flags count only on an episode's last step, which is truncated if it has neither.
    """
    budget, dataset = Budget(max_bytes), _opened(dataset)
    path = dataset.storage.data_path
    observations, actions = dataset.observation_space, dataset.action_space
    spaces = {"obs": observations, "next_obs": observations, "action": actions}
    episodes = []
    with reading(path, KeyError):
        # First, since even `total_steps` may read the episodes' groups.
        file = pathlib.Path(path, "main_data.hdf5")
        headers = list(_headers(file, dataset.episode_indices)) if file.exists() else []
        for field, field_space in spaces.items():
            for name, space in _array_spaces(field, field_space):
                if space.shape is not None:
                    shape = (int(dataset.total_steps), *space.shape)
                    budget.spend(f"`{name}` in {path}", shape, space.dtype)
        stored = Budget(max_bytes)  # Minari allocates by the headers, and not by its metadata.
        for header in headers:
            stored.spend(*header)
        for episode in dataset.iterate_episodes():
            data = {
                "obs": episode.observations,
                "action": episode.actions,
                "reward": episode.rewards,
                "terminated": episode.terminations,
                "truncated": episode.truncations,
            }
            if not jax.tree.leaves((data := _without_text(data)).get("obs")):
                raise TypeError(f"The observations in {path} are all text, but must be numbers.")
            episodes.append(Table(_columns(data), f"episode {episode.id} of {path}"))
    if not episodes:
        raise ValueError(f"The Minari data set in {path} has no episodes. Select at least one.")
    steps = steps_of(read_log(episodes, Format(is_whole=True, holds_flags=True), Options()))
    for name, like in {"obs": "obs", "next_obs": "obs", "action": "action"}.items():
        if name in steps:
            leaves = [steps[name][str(i)] for i in range(len(steps[name]))]
            steps[name] = jax.tree.unflatten(jax.tree.structure(data[like]), leaves)
    return steps
