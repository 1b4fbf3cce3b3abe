"""Lists the arrays of an HDF5 file, without opening any other file that it names."""

import collections
import functools
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxreplay._src.archive.npy import Budget
from jaxreplay._src.base.arrays import native
from jaxreplay._src.datasets.common import Listing

# A group or a data set of h5py, which is optional. In place of one, a string says in which other
# file it is, and None stands for a soft link that leads nowhere.
Node = Any


def _child(group: Node, name: str) -> Node:
    """Follows soft links itself, since HDF5 would open an external link on their way."""
    import h5py

    node, names, num_links = group, [name], 0
    while names:
        name = names.pop()
        link = node.get(name, getlink=True) if isinstance(node, h5py.Group) else None
        if isinstance(link, h5py.ExternalLink):
            return f"a link to another file, {link.filename}"
        if num_links > 16 or (link is None and num_links):  # HDF5's own limit.
            return None
        if isinstance(link, h5py.SoftLink):
            names += [part for part in reversed(link.path.split("/")) if part not in ("", ".")]
            node, num_links = node["/"] if link.path.startswith("/") else node, num_links + 1
        else:
            node = node[name]
    return node


def walk(root: Node, name: str = "", members: Iterable[str] = ()) -> Iterator[tuple[str, Node]]:
    """Yields the key and node of each array at or below `root`, or its `members` if any."""
    import h5py

    visits = collections.Counter[object]()

    def visit(key: str, node: Node, *above: Node) -> Iterator[tuple[str, Node]]:
        if isinstance(node, h5py.Group) and node not in above:
            visits[node] += 1  # Links to groups of links can give exponentially many names.
            if visits[node] > len(visits) + 100:
                raise ValueError(f"Links give `{key}` in {root.file.filename} too many names.")
            for child in node if above else members or node:
                yield from visit(f"{key}/{child}".lstrip("/"), _child(node, child), node, *above)
        elif isinstance(node, h5py.Dataset) and (node.is_virtual or node.external):
            yield key, "virtual or external, so its data is in another file"
        elif isinstance(node, str | None) or getattr(node, "shape", None) is not None:
            yield key, node

    return visit(name, root)


def refuse(subject: str, node: str) -> np.ndarray:
    raise ValueError(f"{subject} is {node}, which is never opened. Copy the data into this file.")


def list_node(root: Node, name: str, budget: Budget) -> Listing:
    """Lists a data set under `name`, or a group's arrays below it, and its integers as `@key`."""
    arrays: dict[int, np.ndarray] = {}  # An array that has several names is read once.

    def read(subject: str, key: str) -> np.ndarray:
        # Opened again, since each data set that stays open keeps a cache of its chunks.
        node = root if key == name else root[key.removeprefix(name).lstrip("/")]
        if (place := hash(node.id)) not in arrays:
            budget.spend(subject, node.shape, node.dtype)
            arrays[place] = native(np.asarray(node[()]))
        return arrays[place]

    listing: Listing = {}
    for key, node in walk(root, name):
        function, place = (refuse, node) if isinstance(node, str) else (read, key)
        reader = functools.partial(function, f"`{key}` in {root.file.filename}", place)
        listing[key] = functools.partial(np.empty, 0, object) if node is None else reader
    for key in () if name else root.attrs:
        if (header := root.attrs.get_id(key)).shape == () and header.dtype.kind in "iu":
            listing[f"@{key}"] = functools.partial(np.asarray, root.attrs[key])
    return listing
