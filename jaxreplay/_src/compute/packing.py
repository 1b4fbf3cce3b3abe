"""Joins the small arrays of a pytree into one.

On a GPU, each array that a program changes costs a kernel. In a call from Python, each array that
is passed or returned costs time.
"""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import AnyArray, Array, PyTree, Shape, pytree, static


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Packed:
    """Takes the place of an array in a pytree. The array's values begin at word `start`."""

    start: int
    shape: tuple[int, ...]
    dtype: np.dtype


@pytree
class Embedded:
    """Stands for an array whose bytes are those of the int32 vector `words`, from word `start`."""

    words: AnyArray
    start: int = static()
    shape: Shape = static()
    dtype: np.dtype = static()  # Of at most 32 bits.

    @property
    def ndim(self) -> int:
        return len(self.shape)


def extracted(tree: PyTree) -> PyTree:
    """Replaces each `Embedded` with the array that it stands for."""

    def extract(leaf: Array | Embedded) -> Array:
        if not isinstance(leaf, Embedded):
            return leaf
        size, is_bool = math.prod(leaf.shape), leaf.dtype == np.bool_
        words = leaf.words[leaf.start : leaf.start + -(-size * leaf.dtype.itemsize // 4)]
        values = jax.lax.bitcast_convert_type(words, np.uint8 if is_bool else leaf.dtype)
        return values.ravel()[:size].reshape(leaf.shape).astype(leaf.dtype)

    return jax.tree.map(extract, tree, is_leaf=lambda leaf: isinstance(leaf, Embedded))


def pack(tree: PyTree) -> tuple[PyTree, Array]:
    """Moves the 32-bit and bool scalars and vectors of `tree` into one int32 vector."""
    pieces: list[Array] = []

    def move(leaf: Array) -> Array | Packed:
        if leaf.ndim > 1 or leaf.dtype not in (np.int32, np.uint32, np.float32, np.bool_):
            return leaf
        place = Packed(sum(map(len, pieces)), leaf.shape, leaf.dtype)
        words = leaf.astype(np.int32) if leaf.dtype == np.bool_ else leaf.view(np.int32)
        pieces.append(words.ravel())
        return place

    return jax.tree.map(move, tree), jnp.concatenate(pieces)


def unpack(tree: PyTree, words: AnyArray) -> PyTree:
    """The inverse of `pack`. `words` may be a NumPy array, and may have leading axes."""

    def fetch(leaf: Array | Packed) -> AnyArray:
        if not isinstance(leaf, Packed):
            return leaf
        piece = words[..., leaf.start : leaf.start + math.prod(leaf.shape)]
        piece = piece != 0 if leaf.dtype == np.bool_ else piece.view(leaf.dtype)
        return piece.reshape(words.shape[:-1] + leaf.shape)

    return jax.tree.map(fetch, tree, is_leaf=lambda leaf: isinstance(leaf, Packed))
