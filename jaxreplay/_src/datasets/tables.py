"""Loads steps from named arrays: a dict, an `.npz` file or an HDF5 file."""

import difflib
import os
import pathlib
import zipfile
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np

from jaxreplay._src.archive.npy import MAX_BYTES, Budget, read_npy, reading
from jaxreplay._src.base import Path, PathLike, PyTree
from jaxreplay._src.base.arrays import native
from jaxreplay._src.base.settings import one_of, whole_number
from jaxreplay._src.datasets.common import import_optional, nested
from jaxreplay._src.datasets.names import standard_names
from jaxreplay._src.datasets.steps import build_steps

_HDF5, _ZIP = b"\x89HDF", b"PK"


class _Table:
    """Collects a source's arrays under their new names, so that dropped ones need not be read."""

    def __init__(self, rename: Mapping[str, str | None] | None):
        rename = {} if rename is None else rename
        if not isinstance(rename, Mapping) or not all(
            isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items()
        ):
            raise ValueError(
                f"`rename` must map the data's names to new names or to None, got {rename!r}."
            )
        self._rename = dict(rename)
        self._seen: set[str] = set()
        self.arrays: dict[Path, np.ndarray] = {}

    def place(self, key: str) -> Path | None:
        """Returns the new path of the array `key`, such as `"infos/qpos"`, or None to drop it."""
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

    def fields(self) -> dict[str, PyTree]:
        """Returns the arrays as nested dicts, after checking that every renamed field exists."""
        if unknown := self._rename.keys() - self._seen:
            name = min(unknown)
            close = difflib.get_close_matches(name, self._seen, n=1)
            raise ValueError(
                f"`rename` names `{name}`, but the data has {', '.join(sorted(self._seen))}. "
                + (f"Did you mean `{close[0]}`?" if close else "Use those names as its keys.")
            )
        return nested(self.arrays)


def _flatten(data: Mapping[str, PyTree], prefix: str = "") -> Iterator[tuple[str, object]]:
    """Yields each leaf under a key like `"infos/qpos"`. A list of dicts becomes a dict of lists."""
    for key, value in data.items():
        is_rows = isinstance(value, list | tuple) and value and isinstance(value[0], Mapping)
        if is_rows and all(
            isinstance(row, Mapping) and row.keys() == value[0].keys() for row in value
        ):
            value = {name: [row[name] for row in value] for name in value[0]}
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{key}/")
        else:
            yield f"{prefix}{key}", value


def _read_dict(data: Mapping[str, PyTree], table: _Table) -> None:
    for key, value in _flatten(data):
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
    h5py = import_optional("h5py", "hdf5", "Reading HDF5 files")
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
    source: PathLike | Mapping[str, PyTree],
    *,
    rename: Mapping[str, str | None] | None = None,
    ends: Literal["terminated", "truncated"] | None = None,
    time_limit: int | None = None,
    max_bytes: float = MAX_BYTES,
) -> dict[str, PyTree]:
    """Loads steps from named arrays in time order, as D4RL and most training scripts save them.

    Common names are recognized, such as `nobs`, or the `observations`, `terminals` and `timeouts`
    of D4RL ([Fu et al., 2020](https://arxiv.org/abs/2004.07219)).

    If the data has no next observations, they are taken from `obs`, which may then have one extra
    row at the very end or after each episode. Where an episode's final observation is missing, a
    terminated step gets its own `obs` as `next_obs`, and a truncated step is left out.

    Args:
      source: a dict of arrays, which may be nested, or the path of an `.npz` or HDF5 file.
      rename: maps the source's field names to new names, or to None to leave a field out. Besides
        the standard names, use `"done"` for a flag that marks both kinds of episode end, and
        `"episode"` for an episode id.
      ends: whether episode ends are terminations or truncations, if the data has only one marker
        for them, such as `done` or `terminated`.
      time_limit: an alternative to `ends`. Episodes of this length are marked as truncated, and
        shorter ones as terminated.
      max_bytes: the most memory that a file's arrays may take. The default is 16 GiB.

    Returns:
      A dict of `obs`, `next_obs`, the bool flags `terminated` and `truncated`, and whichever of
      `action`, `reward` and extra fields the source has, all with leading shape `[T]`. If the last
      episode is unfinished, it is marked as truncated.

    Raises:
      ValueError: if a field is missing or ambiguous, if the fields differ in length, if the data
        doesn't tell terminations from truncations, or if the file is damaged or too large.
      TypeError: if a standard field is not numeric.

    Examples:
      >>> data = {"observations": [0.0, 1.0, 2.0], "rew": [[5.0], [6.0]], "done": [0, 1]}
      >>> steps = load(data, ends="terminated")
      >>> steps["next_obs"], steps["reward"], steps["terminated"]
      (array([1., 2.]), array([5., 6.]), array([False,  True]))
    """
    one_of("ends", ends, ("terminated", "truncated", None))
    if time_limit is not None:
        time_limit = whole_number("time_limit", time_limit)
        if ends is not None:
            raise ValueError("`ends` and `time_limit` both say how episodes end. Pass only one.")
    table, budget = _Table(rename), Budget(max_bytes)
    if isinstance(source, np.lib.npyio.NpzFile) and source.zip is not None:
        # Indexing an `NpzFile` would allocate whatever its headers claim, and might unpickle.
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
    return build_steps(standard_names(table.fields()), ends, time_limit)
