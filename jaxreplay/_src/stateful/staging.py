"""Joins the NumPy arrays of pending writes into one, since each takes time to pass to a program."""

import operator
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._src.base import AnyArray, PyTree, Shape
from jaxreplay._src.base.types import PyTreeDef
from jaxreplay._src.compute.packing import Embedded

_LARGEST_JOINED = 2**16  # Bytes. Copying a larger array takes longer than passing it does.
_shape_and_dtype = operator.attrgetter("shape", "dtype")


@jax.tree_util.register_static
class Staging:
    """Where the arrays of one kind of write go. It is compared by identity, which is quick."""

    def __init__(self, treedef: PyTreeDef, leaves: list[np.ndarray]):
        self.treedef, self.num_words = treedef, 0
        self.places: dict[int, tuple[int, Shape, np.dtype]] = {}
        self.paddings: list[tuple[int, bytes]] = []  # So that each array begins at a word.
        for i, leaf in enumerate(leaves):
            if leaf.dtype.kind in "biuf" and leaf.itemsize <= 4 and leaf.nbytes <= _LARGEST_JOINED:
                self.places[i] = self.num_words, leaf.shape, leaf.dtype
                self.paddings.append((i, bytes(-leaf.nbytes % 4)))
                self.num_words += -(-leaf.nbytes // 4)
        self.apart = [i for i in range(len(leaves)) if i not in self.places]


class Staged(NamedTuple):
    """Writes in their order, as a program's argument."""

    words: AnyArray  # int32
    writes: tuple[tuple[Staging, list[AnyArray]], ...]  # Each with its arrays that aren't joined.

    def embedded(self) -> list[PyTree]:
        """Inside a program, returns the writes. An `Embedded` stands for each joined array."""
        found, first = [], 0
        for staging, apart in self.writes:
            leaves: dict[int, PyTree] = dict(zip(staging.apart, apart, strict=True))
            for i, (start, shape, dtype) in staging.places.items():
                leaves[i] = Embedded(self.words, first + start, shape, dtype)
            found.append(staging.treedef.unflatten(leaves[i] for i in sorted(leaves)))
            first += staging.num_words
        return found


NOTHING_STAGED = Staged(np.zeros(0, np.int32), ())


class Stager:
    def __init__(self) -> None:
        self._known: dict[object, Staging] = {}

    def after(self, earlier: Staged, write: PyTree) -> Staged | None:
        """Returns `earlier` with one more write, or None if that has arrays on a device."""
        leaves, treedef = jax.tree_util.tree_flatten(write)
        if set(map(type, leaves)) != {np.ndarray}:
            return None
        kind = treedef, *map(_shape_and_dtype, leaves)
        if (staging := self._known.get(kind)) is None:
            staging = self._known[kind] = Staging(treedef, leaves)
        pieces = [earlier.words.tobytes()]
        for i, padding in staging.paddings:
            pieces += leaves[i].tobytes(), padding
        added = staging, list(map(leaves.__getitem__, staging.apart))
        return Staged(np.frombuffer(b"".join(pieces), np.int32), (*earlier.writes, added))
