"""Lists the arrays of a dict, an `.npz` file or an HDF5 file, without reading them yet."""

import contextlib
import functools
import pathlib
import zipfile
from collections.abc import Callable, Iterator, Mapping
from typing import IO, TYPE_CHECKING

import numpy as np

from jaxreplay._src.archive.npy import Budget, read_npy, reading
from jaxreplay._src.base import PathLike, PyTree
from jaxreplay._src.base.arrays import native
from jaxreplay._src.datasets.common import import_optional
from jaxreplay._src.datasets.names import marker_kind

if TYPE_CHECKING:
    import h5py

_HDF5, _ZIP = b"\x89HDF", b"PK"
HDF5_SUFFIXES = (".h5", ".hdf5")

# For each key, such as `"infos/qpos"`, a function that reads the array. Its argument is the advice
# on how to leave that array out. It gives None for a link that leads nowhere.
Listing = dict[str, Callable[[str], np.ndarray | None]]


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


def list_dict(data: Mapping[str, PyTree], prefix: str = "") -> Listing:
    listing: Listing = {}
    for name, value in data.items():
        key = f"{prefix}{name}"
        if isinstance(value := _columns(key, value), Mapping):
            listing |= list_dict(value, f"{key}/")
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


@contextlib.contextmanager
def _list_hdf5(path: pathlib.Path, budget: Budget) -> Iterator[Listing]:
    hdf5 = import_optional("h5py", "hdf5", "Reading HDF5 files")
    arrays: dict[tuple[int, int], np.ndarray] = {}  # An array that has several names is read once.

    def read(key: str, leave_out: str) -> np.ndarray:
        node = file[key]
        budget.spend(f"`{key}` in {path}", node.shape, node.dtype)
        if (place := hdf5.h5g.get_objinfo(node.id).objno) not in arrays:
            arrays[place] = native(np.asarray(node[()]))
        return arrays[place]

    def refuse(key: str, target: str, leave_out: str) -> np.ndarray:
        raise ValueError(
            f"`{key}` in {path} is a link to another file, {target}, and such links are not "
            f"followed. Copy the data into this file, or leave it out with {leave_out}."
        )

    def visit(group: "h5py.Group", prefix: str, parents: tuple["h5py.Group", ...]) -> Listing:
        listing: Listing = {}
        for name in group:
            key, link = prefix + name, group.get(name, getlink=True)
            if isinstance(link, hdf5.ExternalLink):
                listing[key] = functools.partial(refuse, key, link.filename)
                continue
            try:
                node = group[name]
            except (KeyError, RuntimeError):  # The second is for a link that leads to itself.
                if not isinstance(link, hdf5.SoftLink):
                    raise
                listing[key] = lambda _: None
                continue
            if node.id.fileno != file.id.fileno:  # A link to an external link.
                listing[key] = functools.partial(refuse, key, node.file.filename)
            elif isinstance(node, hdf5.Group) and node not in (*parents, group):
                listing |= visit(node, f"{key}/", (*parents, group))
            elif isinstance(node, hdf5.Dataset) and node.shape is not None:
                listing[key] = functools.partial(read, key)
        return listing

    with reading(path, KeyError), hdf5.File(path, "r") as file:
        yield visit(file, "", ())


def list_file(path: pathlib.Path, budget: Budget) -> contextlib.AbstractContextManager[Listing]:
    with open(path, "rb") as file:
        start = file.read(4)
    if start.startswith(_ZIP):
        return list_npz(path, path, budget)
    if start == _HDF5 or path.suffix in HDF5_SUFFIXES:
        return _list_hdf5(path, budget)
    raise ValueError(
        f"{path} is cut off, or is neither an .npz nor an HDF5 file: it begins with {start!r}. "
        "Pickles are never loaded. Read other formats yourself, and pass a dict of arrays."
    )
