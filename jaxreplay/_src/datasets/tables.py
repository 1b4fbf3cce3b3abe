"""Loads steps from named arrays: a dict, an `.npz` file or an HDF5 file."""

import difflib
import os
import pathlib
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from jaxreplay._src.archive.npy import MAX_BYTES, Budget, read_npy, reading
from jaxreplay._src.base.arrays import native
from jaxreplay._src.base.schema import Path
from jaxreplay._src.base.settings import one_of, whole_number
from jaxreplay._src.base.types import PathLike
from jaxreplay._src.datasets.common import nested, optional
from jaxreplay._src.datasets.names import standard_names
from jaxreplay._src.datasets.steps import whole_steps

_HDF5, _ZIP = b"\x89HDF", b"PK"


class _Table:
    """Collects a source's arrays under their new names. Those that are left out aren't read."""

    def __init__(self, rename: Mapping[str, str | None] | None):
        is_names = isinstance(rename, Mapping) and all(
            isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items()
        )
        if not (rename is None or is_names):
            raise ValueError(
                f"`rename` must map the data's names to new names or to None, got {rename!r}."
            )
        self._rename = dict(rename or {})
        self._seen: set[str] = set()
        self.arrays: dict[Path, np.ndarray] = {}

    def place(self, key: str) -> Path | None:
        """Where the array `key`, such as `"infos/qpos"`, goes. None if it is left out."""
        parts = key.split("/")
        prefixes = ["/".join(parts[:n]) for n in range(len(parts), 0, -1)]
        self._seen.update(prefixes)
        old = next((prefix for prefix in prefixes if prefix in self._rename), None)
        if old is None:
            path = None if parts[0] == "metadata" else tuple(parts)
        else:
            new = self._rename[old]
            path = None if new is None else tuple((new + key[len(old) :]).split("/"))
        if path in self.arrays:
            raise ValueError(
                f"Two fields would be named `{'/'.join(path)}`. Rename the other one too, or "
                "leave it out by renaming it to None."
            )
        return path

    def fields(self) -> dict[str, Any]:
        for name in self._rename.keys() - self._seen:
            close = difflib.get_close_matches(name, self._seen, n=1)
            raise ValueError(
                f"`rename` names `{name}`, but the data has {', '.join(sorted(self._seen))}. "
                + (f"Did you mean `{close[0]}`?" if close else "Its keys are the data's names.")
            )
        return nested(self.arrays)


def _flat(data: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in data.items():
        is_rows = isinstance(value, list | tuple) and value and isinstance(value[0], Mapping)
        if is_rows and all(
            isinstance(row, Mapping) and row.keys() == value[0].keys() for row in value
        ):
            value = {name: [row[name] for row in value] for name in value[0]}
        if isinstance(value, Mapping):
            yield from _flat(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _read_dict(data: Mapping[Any, Any], table: _Table) -> None:
    for key, value in _flat(data):
        if (place := table.place(key)) is not None:
            try:
                table.arrays[place] = native(np.asarray(value))
            except ValueError:
                raise ValueError(
                    f"`{key}` is not an array, since its rows differ in shape. If they are "
                    f"episodes, concatenate them. To leave it out, pass `rename={{{key!r}: None}}`."
                ) from None


def _read_npz(file: Any, name: PathLike, table: _Table, budget: Budget) -> None:
    with reading(name), zipfile.ZipFile(file) as members:
        for member_name in members.namelist():
            key = member_name.removesuffix(".npy")
            if key != member_name and (place := table.place(key)) is not None:
                fix = f", or leave it out with `rename={{{key!r}: None}}`"
                with members.open(member_name) as member:
                    table.arrays[place] = read_npy(member, f"`{key}` in {name}", budget, fix)


def _read_hdf5(path: pathlib.Path, table: _Table, budget: Budget) -> None:
    h5py = optional("h5py", "hdf5", "Reading HDF5 files")
    with reading(path, KeyError), h5py.File(path, "r") as file:
        keys: list[str] = []
        file.visit(keys.append)
        for key in keys:
            node = file[key]
            is_array = isinstance(node, h5py.Dataset) and node.shape is not None
            if is_array and (place := table.place(key)) is not None:
                budget.spend(f"`{key}` in {path}", node.shape, node.dtype)
                table.arrays[place] = native(np.asarray(node[()]))


def _read_file(path: pathlib.Path, table: _Table, budget: Budget) -> None:
    if path.is_dir():
        raise ValueError(
            f"{path} is a directory, and `load` reads one file. See `load_archive`, "
            "`load_dopamine` and `load_minari`."
        )
    with open(path, "rb") as file:
        start = file.read(4)
    if start.startswith(_ZIP):
        _read_npz(path, path, table, budget)
    elif start == _HDF5 or path.suffix in (".h5", ".hdf5"):
        _read_hdf5(path, table, budget)
    else:
        raise ValueError(
            f"{path} is cut off, or is neither an .npz nor an HDF5 file: it begins with {start!r}. "
            "Pickles are never loaded. Read other formats yourself, and pass a dict of arrays."
        )


def load(
    source: PathLike | Mapping[str, Any],
    *,
    rename: Mapping[str, str | None] | None = None,
    ends: Literal["terminated", "truncated"] | None = None,
    time_limit: int | None = None,
    max_bytes: float = MAX_BYTES,
) -> dict[str, Any]:
    """Steps from arrays in time order, as D4RL and most training scripts save them.

    Usual names are recognized, such as `observations`, `nobs`, `terminals` and `timeouts`. Without
    next observations, `obs` may have one more row at the very end or after each episode. Where it
    has none, a terminated step gets its own `obs` as `next_obs`, and a truncated one is left out.

    Args:
      source: a dict of arrays, which may be nested, or the path of an `.npz` or HDF5 file.
      rename: new names for the source's fields, or None for those to leave out. Besides the
        standard names, `"done"` is a flag for either kind of end, and `"episode"` an id.
      ends: what episodes' ends are, where the data has only one mark, `done` or `terminated`.
      time_limit: in place of `ends`: episodes of this length were truncated, others terminated.
      max_bytes: a file that claims more than this is refused.

    Returns:
      `obs`, `next_obs`, bool `terminated` and `truncated`, and `action`, `reward` and any extra
      fields that the source has, all `[T, ...]`. A last episode left open ends as truncated.

    >>> data = {"observations": [0.0, 1.0, 2.0], "rew": [[5.0], [6.0]], "done": [0, 1]}
    >>> steps = load(data, ends="terminated")
    >>> steps["next_obs"], steps["reward"], steps["terminated"]
    (array([1., 2.]), array([5., 6.]), array([False,  True]))
    """
    one_of("ends", ends, ("terminated", "truncated", None))
    if time_limit is not None:
        time_limit = whole_number("time_limit", time_limit)
        if ends is not None:
            raise ValueError("`ends` and `time_limit` answer the same question. Pass only one.")
    table, budget = _Table(rename), Budget(max_bytes)
    if isinstance(source, np.lib.npyio.NpzFile) and source.zip is not None:
        # Indexing it would allocate whatever it claims, and might unpickle.
        _read_npz(source.zip.fp, source.zip.filename or "the .npz file", table, budget)
    elif isinstance(source, Mapping):
        _read_dict(source, table)
    elif isinstance(source, str | os.PathLike):
        _read_file(pathlib.Path(source).expanduser(), table, budget)
    else:
        raise TypeError(
            "`source` must be a dict of arrays, or the path of an .npz or HDF5 file, got "
            f"{type(source).__name__}."
        )
    return whole_steps(standard_names(table.fields()), ends, time_limit)
