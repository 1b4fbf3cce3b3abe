"""Joins the small arrays of a pytree into one.

Each array that a program changes costs a kernel on a GPU, and each that it takes or returns
costs time in a call from Python.
"""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base.types import PyTree


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Packed:
    """Stands in a pytree for an array that begins at word `start`."""

    start: int
    shape: tuple[int, ...]
    dtype: Any


def pack(tree: PyTree) -> tuple[PyTree, jax.Array]:
    """`tree` without its scalars and vectors of 32 bits or bools, and those as int32 `[n]`."""
    pieces: list[jax.Array] = []

    def move(leaf: jax.Array) -> jax.Array | Packed:
        if leaf.ndim > 1 or leaf.dtype not in (np.int32, np.uint32, np.float32, np.bool_):
            return leaf
        place = Packed(sum(map(len, pieces)), leaf.shape, leaf.dtype)
        words = leaf.astype(np.int32) if leaf.dtype == np.bool_ else leaf.view(np.int32)
        pieces.append(words.ravel())
        return place

    return jax.tree.map(move, tree), jnp.concatenate(pieces)


def unpack(tree: PyTree, words: Any) -> PyTree:
    """The inverse of `pack`. `words` may be a NumPy array, and may have leading axes."""

    def fetch(leaf: Any) -> Any:
        if not isinstance(leaf, Packed):
            return leaf
        piece = words[..., leaf.start : leaf.start + math.prod(leaf.shape)]
        piece = piece != 0 if leaf.dtype == np.bool_ else piece.view(leaf.dtype)
        return piece.reshape(words.shape[:-1] + leaf.shape)

    return jax.tree.map(fetch, tree, is_leaf=lambda leaf: isinstance(leaf, Packed))
