"""Lists the arrays of a dict, an `.npz` file or an HDF5 file, without reading them yet."""

import contextlib
import functools
import pathlib
import zipfile
from collections.abc import Iterator, Mapping
from typing import IO

import numpy as np

from jaxreplay._src.archive.npy import Budget, read_npy, reading
from jaxreplay._src.base import PathLike, PyTree
from jaxreplay._src.base.arrays import native
from jaxreplay._src.datasets import hdf5
from jaxreplay._src.datasets.common import Listing
from jaxreplay._src.datasets.names import marker_kind

_HDF5, _ZIP = b"\x89HDF", b"PK"
HDF5_SUFFIXES = (".h5", ".hdf5")


def _columns(key: str, rows: PyTree) -> PyTree:
    """Turns a list of dicts into a dict of lists. Anything else is returned as it is."""
    is_objects = isinstance(rows, np.ndarray) and rows.dtype == object and rows.ndim == 1
    if not (is_objects or isinstance(rows, list | tuple)):
        return rows
    if not len(rows) or not all(isinstance(row, Mapping) for row in rows):
        return rows
    if not is_objects and all(row.keys() == rows[0].keys() for row in rows):
        return {name: [row[name] for row in rows] for name in rows[0]}
    # Gym puts `TimeLimit.truncated` in the info of an episode's last step, and in no other.
    names = dict.fromkeys(name for row in rows for name in row)
    marked = [name for name in names if marker_kind(f"{key.rpartition('/')[2]}/{name}")]
    columns = {name: [row.get(name, False) for row in rows] for name in marked}
    flags = {name: column for name, column in columns.items() if all(map(np.isscalar, column))}
    # The other keys become arrays of objects, which are left out with a warning.
    return dict.fromkeys(names, np.empty(len(rows), object)) | flags if flags else rows


def _as_array(key: str, value: object, leave_out: str) -> np.ndarray:
    try:
        # A view, since two names for one array object are taken for a link in an HDF5 file.
        return native(np.asarray(value)).view()
    except ValueError:
        raise ValueError(
            f"`{key}` is not an array, since its rows differ in shape. If they are episodes, pass "
            f"a list with a dict for each. To leave it out, pass {leave_out}."
        ) from None


def list_dict(data: PyTree, budget: Budget, prefix: str = "") -> Listing:
    if hdf5.is_node(data):
        return hdf5.list_node(data, prefix[:-1], budget)
    listing: Listing = {}
    for name, value in data.items():
        key = f"{prefix}{name}"
        if hdf5.is_node(value) or isinstance(value := _columns(key, value), Mapping):
            listing |= list_dict(value, budget, f"{key}/")
        else:
            listing[key] = functools.partial(_as_array, key, value)
    return listing


@contextlib.contextmanager
def list_npz(file: PathLike | IO[bytes], name: PathLike, budget: Budget) -> Iterator[Listing]:
    with reading(name), zipfile.ZipFile(file) as members:

        def read(key: str, leave_out: str) -> np.ndarray:
            with members.open(f"{key}.npy") as member:
                fix = f", or leave it out with {leave_out}"
                return read_npy(member, f"`{key}` in {name}", budget, fix)

        keys = [each.removesuffix(".npy") for each in members.namelist() if each.endswith(".npy")]
        yield {key: functools.partial(read, key) for key in keys}


def list_file(path: pathlib.Path, budget: Budget) -> contextlib.AbstractContextManager[Listing]:
    with open(path, "rb") as file:
        start = file.read(4)
    if start.startswith(_ZIP):
        return list_npz(path, path, budget)
    if start == _HDF5 or path.suffix in HDF5_SUFFIXES:
        return hdf5.list_file(path, budget)
    raise ValueError(
        f"{path} is cut off, or is neither an .npz nor an HDF5 file: it begins with {start!r}. "
        "Pickles are never loaded. Read other formats yourself, and pass a dict of arrays."
    )
