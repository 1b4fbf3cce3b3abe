"""What several loaders need."""

import importlib
import pathlib
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base.schema import Path, show
from jaxreplay._src.base.types import PathLike


def optional(module: str, extra: str, purpose: str) -> Any:
    """Imports the module of an optional extra."""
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


def listed(numbers: list[int]) -> str:
    """Sorted numbers, in a few words."""
    if len(numbers) > 10:
        return f"{len(numbers)} from {numbers[0]} to {numbers[-1]}"
    return ", ".join(map(str, numbers)) or "none"


def is_numeric(array: np.ndarray) -> bool:
    return array.dtype == np.bool_ or jnp.issubdtype(array.dtype, jnp.number)


def nested(leaves: Mapping[Path, Any]) -> dict[str, Any]:
    """Nested dicts, from their leaves by path."""
    tree: dict[str, Any] = {}
    for path, leaf in leaves.items():
        node = tree
        for depth, name in enumerate(path[:-1], 1):
            if path[:depth] in leaves:
                raise ValueError(
                    f"`{show(path[:depth])}` is both an array and the group of `{show(path)}`. "
                    "Give one another name with `rename=`."
                )
            node = node.setdefault(name, {})
        node[path[-1]] = leaf
    return tree


def known_outcomes(has_next: np.ndarray, steps: dict[str, Any]) -> np.ndarray:
    """The rows to keep, given that only those in `has_next` `[T]` show what followed them.

    A terminated step needs no next observation. A truncated one does, so without it the step
    goes, and the one before it is flagged in `steps` as its episode's last.
    """
    terminated, truncated = steps["terminated"], steps["truncated"]
    keep = has_next | terminated
    steps["truncated"] = truncated | np.append(~keep[1:], False)[: len(keep)] & ~terminated
    return np.flatnonzero(keep)
