"""Loads Flashbax's Vaults, in which each leaf is a Zarr array in one TensorStore database."""

import json
import pathlib
from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxreplay._src.archive.npy import MAX_BYTES, Budget, Damaged, reading
from jaxreplay._src.base import PathLike, PyTree
from jaxreplay._src.host.disk import local_path
from jaxreplay._src.host.progress import progress_bar
from jaxreplay._src.steps import FLAGS

if TYPE_CHECKING:
    import tensorstore

_METADATA, _DATABASE = "metadata.json", "manifest.ocdbt"


def is_vault(directory: pathlib.Path) -> bool:
    return (directory / _DATABASE).exists() and (directory / _METADATA).is_file()


def vaults_in(directory: pathlib.Path) -> list[pathlib.Path]:
    """Returns `directory` if it is a Vault, and otherwise the Vaults up to two levels below it."""
    for pattern in (_DATABASE, f"*/{_DATABASE}", f"*/*/{_DATABASE}"):
        folders = [path.parent for path in directory.glob(pattern)]
        if found := sorted(filter(is_vault, folders)):
            return found
    return []


def _array_names(structure: object, prefix: str = "") -> PyTree:
    """Returns nested dicts with the name of each leaf's array in the database.

    That name has each key on the way to the leaf, followed by a dot. A list adds only the dot.
    """
    if isinstance(structure, dict):
        return {key: _array_names(child, f"{prefix}{key}.") for key, child in structure.items()}
    if isinstance(structure, list):
        return {str(i): _array_names(child, f"{prefix}.") for i, child in enumerate(structure)}
    return None if structure is None else prefix


def _read_structure(directory: pathlib.Path) -> PyTree:
    file = directory / _METADATA
    if not file.is_file():
        found = ", ".join(map(str, vaults_in(directory)))
        raise FileNotFoundError(
            f"{directory} has no {_METADATA}. Pass the Vault's folder that holds that file"
            + (f": there is {found:.400}." if found else ", `rel_dir/vault_name/vault_uid`.")
        )
    with reading(file, ValueError):
        metadata = json.loads(file.read_bytes())
    is_vault = isinstance(metadata, dict) and "structure_shape" in metadata
    if not is_vault or str(metadata.get("version")).partition(".")[0] != "1":
        raise ValueError(
            f"{file} does not describe a Vault of version 1, which Flashbax 0.1.1 and later write. "
            "Read the data with the library that wrote it."
        )
    return _array_names(metadata["structure_shape"])


def _open(directory: pathlib.Path, name: str) -> "tensorstore.TensorStore":
    import tensorstore  # Slow to import.

    files = {"driver": "file", "path": f"{directory}/"}
    spec = {"driver": "zarr", "kvstore": {"driver": "ocdbt", "base": files, "path": name}}
    return tensorstore.open(spec, read=True).result()


def _open_steps(directory: pathlib.Path, names: list[str]) -> list["tensorstore.TensorStore"]:
    """Returns views of the steps that were written, with leading shape `[T, envs]`."""
    # The arrays' time axis is made nearly endless, and this counts how much of it is in use.
    length = _open(directory, "vault_index").read().result().item()
    views = []
    for name in names:
        array = _open(directory, name)
        if array.ndim < 2 or not 0 <= length <= array.shape[1]:
            raise Damaged(f"`{name}` has shape {array.shape}, for {length} steps")
        views.append(array[:, :length].transpose([1, 0, *range(2, array.ndim)]))
    return views


def _with_last_episodes_truncated(steps: PyTree) -> PyTree:
    """Only the standard names say which fields are the flags, and what they mean."""
    flags = [steps.get(role) if isinstance(steps, dict) else None for role in FLAGS]
    if all(isinstance(flag, np.ndarray) and flag.ndim == 2 for flag in flags):
        steps["truncated"][-1:][steps["terminated"][-1:] == 0] = 1
    return steps


def load_vault(directory: PathLike, *, max_bytes: float = MAX_BYTES) -> PyTree:
    """Loads the steps of a Flashbax Vault. It needs no Flashbax, and evaluates nothing.

    [Flashbax](https://github.com/instadeepai/flashbax) (Toledo et al., 2023) saves buffers in this
    format, and the OG-MARL data sets come in it.

    Args:
      directory: the folder that holds the Vault's `metadata.json`. Flashbax calls it
        `rel_dir/vault_name/vault_uid`.
      max_bytes: the most memory that the steps may take. The default is 16 GiB.

    Returns:
      The stored structure as nested dicts of NumPy arrays with leading shape `[T, envs]`, oldest
      step first, ready for `extend` on a buffer with that many envs. No field is renamed or added.
      If the steps have `terminated` and `truncated`, each env's unfinished last episode is marked
      as truncated. With other flags, call `buffer.truncate` after adding the steps.
    """
    directory, budget = local_path(directory, may_exist=True).resolve(), Budget(max_bytes)
    names, structure = jax.tree.flatten(_read_structure(directory))
    with reading(directory, ValueError):
        views = _open_steps(directory, names)
    for name, view in zip(names, views, strict=True):
        budget.spend(f"`{name.rstrip('.')}` in {directory}", view.shape, view.dtype.numpy_dtype)
    arrays: list[np.ndarray] = []
    with reading(directory, ValueError), progress_bar("Loading", budget.spent) as advance:
        for view in views:
            arrays.append(view.read().result())
            advance(arrays[-1].nbytes)
    return _with_last_episodes_truncated(jax.tree.unflatten(structure, arrays))
