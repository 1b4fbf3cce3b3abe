"""Cuts frames of any shape and dtype into square tiles of 32-bit words, and joins them again.

Checkpoints hold these tiles, so how a frame is cut is part of their format.
"""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base import Array, PyTree
from jaxreplay._src.base.arrays import structure
from jaxreplay._src.storage.table import from_bytes, to_bytes


class _Image(NamedTuple):
    """One leaf of a frame, seen as rows of bytes."""

    rows: int
    row_bytes: int
    pixel_bytes: int


def _image_of(leaf: jax.ShapeDtypeStruct) -> _Image:
    """A short last axis holds the channels. Any other channels count as more rows."""
    item_bytes = jax.eval_shape(to_bytes, jax.ShapeDtypeStruct((), leaf.dtype)).size
    shape = [size for size in leaf.shape if size != 1] or [1]
    channels = shape.pop() if len(shape) >= 3 and 0 < shape[-1] < shape[-3] else 1
    pixel_bytes = channels * item_bytes
    return _Image(math.prod(shape[:-1]), shape[-1] * pixel_bytes, pixel_bytes)


def _resized(array: Array, *sizes: int) -> Array:
    """Pads with zeros or crops the axes after the first."""
    changes = ((0, size - old, 0) for size, old in zip(sizes, array.shape[1:], strict=True))
    return lax.pad(array, jnp.zeros((), array.dtype), [(0, 0, 0), *changes])


class Tiling:
    """Tiles of `side` by `side` pixels of the frame's largest leaf. `side` is a multiple of 4."""

    def __init__(self, frame: PyTree, side: int):
        self._frame, self._side = frame, side
        self._images = [_image_of(leaf) for leaf in jax.tree.leaves(frame)]
        self._tile_bytes = side * max(self._images, key=lambda x: x.rows * x.row_bytes).pixel_bytes
        self.words = side * self._tile_bytes // 4
        self.num_tiles = sum(math.prod(self._grid(image)) for image in self._images)

    def _is_thin(self, image: _Image) -> bool:
        """Such a leaf would be mostly padding, so its bytes fill the tiles in order instead."""
        return image.rows < self._side or image.row_bytes < self._tile_bytes

    def _grid(self, image: _Image) -> tuple[int, int]:
        """The number of tiles down and across."""
        if self._is_thin(image):
            return -(-image.rows * image.row_bytes // (4 * self.words)), 1
        return -(-image.rows // self._side), -(-image.row_bytes // self._tile_bytes)

    def _shapes(self, image: _Image) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The shape of a leaf's bytes, before and after padding to whole tiles."""
        down, across = self._grid(image)
        if self._is_thin(image):
            return (image.rows * image.row_bytes,), (down * 4 * self.words,)
        return (image.rows, image.row_bytes), (down * self._side, across * self._tile_bytes)

    def cut(self, frames: PyTree) -> Array:
        """Returns uint32 `[N, num_tiles, words]` for the bytes of `[N]` frames."""
        tiles = []
        for leaf, image in zip(jax.tree.leaves(frames), self._images, strict=True):
            (down, across), (shape, padded) = self._grid(image), self._shapes(image)
            data = _resized(leaf.reshape(len(leaf), *shape), *padded)
            data = data.reshape(len(leaf), down, self._side, across, self._tile_bytes // 4, 4)
            words = lax.bitcast_convert_type(data, jnp.uint32).swapaxes(2, 3)
            tiles.append(words.reshape(len(leaf), down * across, self.words))
        return jnp.concatenate(tiles, 1)

    def join(self, tiles: Array) -> PyTree:
        """Returns the frames whose bytes `cut` was given."""
        leaves, start, number = [], 0, len(tiles)
        for leaf, image in zip(jax.tree.leaves(self._frame), self._images, strict=True):
            (down, across), (shape, padded) = self._grid(image), self._shapes(image)
            words, start = tiles[:, start : start + down * across], start + down * across
            words = words.reshape(number, down, across, self._side, self._tile_bytes // 4)
            data = lax.bitcast_convert_type(words.swapaxes(2, 3), jnp.uint8)
            data = _resized(data.reshape(number, *padded), *shape)
            leaves.append(from_bytes(data, (number, *leaf.shape), leaf.dtype))
        return structure(self._frame).unflatten(leaves)
