"""Lists the arrays of an HDF5 file, without opening any other file that it names."""

import collections
import contextlib
import functools
import pathlib
import sys
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from jaxreplay._src.archive.npy import Budget, reading
from jaxreplay._src.base import PathLike
from jaxreplay._src.base.arrays import native
from jaxreplay._src.datasets.common import Listing, import_optional

Node = Any  # A group or a data set of h5py, which is optional.

_SPARE_NAMES = 100  # A group may have this many names, plus one for each group that could link it.
_MAX_SOFT_LINKS = 16  # As many as HDF5 follows for one name.


class Outside(NamedTuple):
    """Stands for a group or an array whose contents are in another file."""

    description: str

    def error(self, key: str, path: PathLike, other_fix: str) -> ValueError:
        return ValueError(
            f"`{key}` in {path} {self.description}, and a file that data names is never opened. "
            f"Copy the data into this file, as an ordinary array{other_fix}."
        )


def is_node(value: object) -> bool:
    h5py = sys.modules.get("h5py")
    return h5py is not None and isinstance(value, h5py.Group | h5py.Dataset)


def _child(group: Node, name: str) -> Node | Outside | None:
    """Returns `group[name]`, or None for a soft link that leads nowhere.

    It follows soft links itself, since HDF5 would open an external link on their way.
    """
    import h5py

    node, names, num_links = group, [name], 0
    while names:
        name = names.pop()
        link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
        if isinstance(link, h5py.ExternalLink):
            return Outside(f"is a link to another file, {link.filename}")
        if num_links > _MAX_SOFT_LINKS or (link is None and num_links):
            return None
        if isinstance(link, h5py.SoftLink):
            names += [part for part in reversed(link.path.split("/")) if part not in ("", ".")]
            node, num_links = node["/"] if link.path.startswith("/") else node, num_links + 1
        else:
            node = node[name]
    return node


def _checked(array: Node) -> Node | Outside:
    """Call it before `array.shape`, for which HDF5 may open a virtual data set's sources."""
    if array.is_virtual:
        return Outside("is a virtual data set, which is put together from other files")
    if array.external:
        return Outside(f"is stored in another file, {array.external[0][0]}")
    return array


def walk(root: Node, names: Iterable[str]) -> Iterator[tuple[str, Node | Outside | None]]:
    """Yields the key and data set of each array at or below `names` in the group `root`."""
    import h5py

    visits = collections.Counter[object]()

    def visit(prefix: str, names: Iterable[str], *groups: Node) -> Iterator[tuple[str, Node]]:
        # Links to groups of links can give a small file exponentially many names.
        visits[groups[0]] += 1
        if visits[groups[0]] > len(visits) + _SPARE_NAMES:
            raise ValueError(
                f"Links give the group `{prefix[:-1]}` in {root.file.filename} too many names. "
                "Remove them."
            )
        for name in names:
            node = _child(groups[0], name)
            node = _checked(node) if isinstance(node, h5py.Dataset) else node
            if isinstance(node, h5py.Group) and node not in groups:
                yield from visit(f"{prefix}{name}/", node, node, *groups)
            elif isinstance(node, Outside | None) or getattr(node, "shape", None) is not None:
                yield prefix + name, node

    return visit("", names, root)


def list_node(root: Node, name: str, budget: Budget) -> Listing:
    """Lists an open data set under `name`, or a group's arrays below `name`, which may be empty."""
    import h5py

    path = root.file.filename
    arrays: dict[tuple[int, int], np.ndarray] = {}  # An array that has several names is read once.

    def read(key: str, inner_key: str | None, leave_out: str) -> np.ndarray:
        # Opened again, since each data set that stays open keeps a cache of its chunks.
        node = root if inner_key is None else root[inner_key]
        if (place := h5py.h5g.get_objinfo(node.id).objno) not in arrays:
            budget.spend(f"`{key}` in {path}", node.shape or (), node.dtype)
            arrays[place] = native(np.asarray(node[()]))
        return arrays[place]

    def refuse(key: str, node: Outside, leave_out: str) -> np.ndarray:
        raise node.error(key, path, f", or leave it out with {leave_out}")

    listing: Listing = {}
    is_array = isinstance(root, h5py.Dataset)
    for inner_key, node in [(None, _checked(root))] if is_array else walk(root, root):
        key = "/".join(filter(None, (name, inner_key)))
        if node is None:
            listing[key] = lambda _: None
        elif isinstance(node, Outside):
            listing[key] = functools.partial(refuse, key, node)
        else:
            listing[key] = functools.partial(read, key, inner_key)
    return listing


@contextlib.contextmanager
def list_file(path: pathlib.Path, budget: Budget) -> Iterator[Listing]:
    h5py = import_optional("h5py", "hdf5", "Reading HDF5 files")
    with reading(path, KeyError), h5py.File(path, "r") as file:
        yield list_node(file, "", budget)
