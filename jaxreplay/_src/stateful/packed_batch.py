"""A batch with its small arrays joined, since each array that leaves the host costs time."""

import dataclasses
from typing import NamedTuple

import jax

from jaxreplay._src.base import AnyArray, Array, PyTree
from jaxreplay._src.compute.packing import Packed, pack, unpack
from jaxreplay._src.steps import Batch


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class BatchStructure:
    treedef: PyTree
    places: tuple[Packed | None, ...]  # For each leaf of the batch. None if it is not in the words.

    def small_arrays(self, words: AnyArray) -> list[Array]:
        return list(unpack(list(filter(None, self.places)), words))

    def batch(self, small: list[Array], large: list[Array]) -> Batch:
        from_small, from_large = iter(small), iter(large)
        return self.treedef.unflatten(next(from_small if x else from_large) for x in self.places)


class PackedBatch(NamedTuple):
    structure: BatchStructure
    words: Array
    large: list[Array]

    @classmethod
    def of(cls, batch: Batch) -> "PackedBatch":
        leaves, treedef = jax.tree.flatten(batch)
        leaves, words = pack(leaves)
        places = tuple(leaf if isinstance(leaf, Packed) else None for leaf in leaves)
        return cls(BatchStructure(treedef, places), words, jax.tree.leaves(leaves))
