"""Helpers that several loaders share."""

import importlib
import pathlib
from collections.abc import Callable, Mapping
from types import ModuleType

import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import AnyArray, PathLike, PyTree
from jaxreplay._src.steps import Path, show

# For each key, such as `"infos/qpos"`, a function that reads the array.
Listing = dict[str, Callable[[], np.ndarray]]


def import_optional(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or raises an error that names the extra to install."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}. In a clone of jaxreplay, run `pip install '.[{extra}]'`."
        ) from error


def existing_directory(directory: PathLike) -> pathlib.Path:
    path = pathlib.Path(directory).expanduser()
    if not path.is_dir():
        raise FileNotFoundError(f"{path} is not a directory. Pass the one that holds the shards.")
    return path


def format_numbers(numbers: list[int]) -> str:
    """Formats sorted numbers for a message. More than ten are summarized by count and range."""
    if len(numbers) > 10:
        return f"{len(numbers)} from {numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers)) or "none"


def is_numeric(array: np.ndarray) -> bool:
    return array.dtype == np.bool_ or jnp.issubdtype(array.dtype, jnp.number)


def is_binary(array: np.ndarray) -> bool:
    return is_numeric(array) and bool(((array == 0) | (array == 1)).all())


def following(mask: np.ndarray) -> np.ndarray:
    """Returns, for each row of a `[T]` mask, the next row's value. The last row gets false."""
    return np.append(mask[1:], False)[: len(mask)]


def nested(leaves: Mapping[Path, AnyArray]) -> dict[str, PyTree]:
    """Builds nested dicts from a mapping of paths to leaves."""
    tree: dict[str, PyTree] = {}
    for path, leaf in leaves.items():
        node = tree
        for depth, name in enumerate(path[:-1], 1):
            if path[:depth] in leaves:
                raise ValueError(
                    f"`{show(path[:depth])}` is both an array and the group of `{show(path)}`. "
                    "Rename one of them with `rename=`."
                )
            node = node.setdefault(name, {})
        node[path[-1]] = leaf
    return tree


def drop_steps_without_next_obs(has_next: np.ndarray, flags: dict[str, np.ndarray]) -> np.ndarray:
    """Returns the rows to keep, given a `[T]` mask of the steps whose next observation is known.

    A terminated step needs no next observation. A truncated step needs one to bootstrap from, so
    it is dropped if it has none, and `flags` is updated to truncate the step before it instead.
    """
    terminated, truncated = flags["terminated"], flags["truncated"]
    keep = has_next | terminated
    flags["truncated"] = truncated | following(~keep) & ~terminated
    return np.flatnonzero(keep)
