"""Loads Minari's data sets."""

import json
import os
import pathlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxreplay._src.archive.npy import MAX_BYTES, Budget, reading
from jaxreplay._src.base.types import PathLike
from jaxreplay._src.datasets.common import optional
from jaxreplay._src.datasets.steps import whole_steps


def _places(minari: Any, dataset: PathLike) -> Iterator[pathlib.Path]:
    path = pathlib.Path(dataset).expanduser()
    yield from (path / "data", path)
    yield minari.storage.get_dataset_path(os.fspath(dataset)) / "data"


def _opened(dataset: Any) -> Any:
    minari = optional("minari", "minari", "`load_minari`")
    if isinstance(dataset, minari.MinariDataset):
        return dataset
    if not isinstance(dataset, str | os.PathLike):
        raise TypeError(
            "`dataset` must be a `MinariDataset`, its id or its directory, got "
            f"{type(dataset).__name__}."
        )
    for directory in _places(minari, dataset):
        if (file := directory / "metadata.json").is_file():
            with reading(file, ValueError, TypeError):
                lacking = {"observation_space", "action_space"} - set(json.loads(file.read_bytes()))
            if lacking:
                raise ValueError(
                    f"{file} has no `{min(lacking)}`, so Minari would import and run the env that "
                    "it names. If you trust the file, pass `minari.MinariDataset(directory)`."
                )
            with reading(file, ValueError, KeyError):
                return minari.MinariDataset(directory)
    raise FileNotFoundError(
        f"{dataset} is neither the id of a local Minari data set nor its directory. To fetch it, "
        "call `minari.download_dataset`."
    )


def _check_headers(path: pathlib.Path, episodes: Any, budget: Budget) -> None:
    """Minari allocates what the arrays' own headers claim, whatever its metadata says."""
    with optional("h5py", "minari", "`load_minari`").File(path, "r") as file:

        def spend(_: str, node: Any) -> None:
            if getattr(node, "shape", None) is not None:
                budget.spend(f"`{node.name}` in {path}", node.shape, node.dtype)

        for episode in episodes:
            file[f"episode_{episode}"].visititems(spend)


def _array_spaces(name: str, space: Any) -> Iterator[tuple[str, Any]]:
    parts = getattr(space, "spaces", None)
    if parts is None:
        yield name, space
        return
    for key, part in parts.items() if hasattr(parts, "items") else enumerate(parts):
        yield from _array_spaces(f"{name}.{key}", part)


def _numeric(value: Any) -> Any:
    """`value` without its text, which Minari gives as lists of strings."""
    if isinstance(value, dict):
        parts = {key: _numeric(part) for key, part in value.items()}
        return {key: part for key, part in parts.items() if part is not None}
    if isinstance(value, tuple):
        return tuple(part for part in map(_numeric, value) if part is not None)
    array = np.asarray(value)
    return None if array.dtype.kind in "OSU" else array


def load_minari(dataset: Any, *, max_bytes: float = MAX_BYTES) -> dict[str, Any]:
    """The steps of a Minari data set, episode after episode. Nothing is downloaded.

    Args:
      dataset: a `MinariDataset`, such as `filter_episodes` gives, or a local one's id or directory.
      max_bytes: a data set that claims more than this is refused.

    Returns:
      `obs`, `next_obs`, `action`, `reward`, `terminated` and `truncated`, all `[T, ...]`, with
      dicts and tuples as in the spaces. Text and `infos` are left out. An episode that has no flag
      on its last step ends as truncated.
    """
    budget, dataset = Budget(max_bytes), _opened(dataset)
    path = dataset.storage.data_path
    observations, actions = dataset.observation_space, dataset.action_space
    spaces = {"obs": observations, "next_obs": observations, "action": actions}
    episodes = []
    with reading(path, KeyError):
        for field, whole in spaces.items():
            for name, space in _array_spaces(field, whole):
                if space.shape is not None:
                    shape = (int(dataset.total_steps), *space.shape)
                    budget.spend(f"`{name}` in {path}", shape, space.dtype)
        if (hdf5 := pathlib.Path(path, "main_data.hdf5")).exists():
            _check_headers(hdf5, dataset.episode_indices, Budget(max_bytes))
        for episode in dataset.iterate_episodes():
            data = {
                "obs": episode.observations,
                "action": episode.actions,
                "reward": episode.rewards,
                "terminated": episode.terminations,
                "truncated": episode.truncations,
            }
            if not jax.tree.leaves((data := _numeric(data)).get("obs")):
                raise TypeError(f"The observations in {path} are all text, and steps hold numbers.")
            episodes.append(whole_steps(data, None, None))
    if not episodes:
        raise ValueError(f"The Minari data set in {path} has no episodes. Select at least one.")
    return jax.tree.map(lambda *leaves: np.concatenate(leaves), *episodes)
