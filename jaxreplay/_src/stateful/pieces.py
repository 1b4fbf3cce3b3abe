"""Cuts and pads the steps of an `extend` to a few lengths, so that few programs are compiled."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import AnyArray
from jaxreplay._src.base.arrays import is_key, nbytes
from jaxreplay._src.steps import Rows

_SHORTEST, _MOST_BYTES = 16, 2**26


def _padded(array: AnyArray, start: int, stop: int, length: int) -> AnyArray:
    if stop - start == length == len(array):
        return array
    # On the host if possible, since on a device each new shape would be compiled.
    if is_key(array) or not getattr(array, "is_fully_addressable", True):
        padding = jnp.zeros_like(array, shape=(length - stop + start, *array.shape[1:]))
        return jnp.concatenate([array[start:stop], padding])
    padded = np.zeros((length, *array.shape[1:]), array.dtype)
    padded[: stop - start] = np.asarray(array)[start:stop]
    return padded


def part(piece: Rows, start: int, stop: int | None = None) -> Rows:
    """Moves these rows to the front. The rest become padding."""
    length = len(piece.leaves[0])
    stop = length if stop is None else stop
    return jax.tree.map(functools.partial(_padded, start=start, stop=stop, length=length), piece)


def pieces(rows: Rows, lead: tuple[int, ...], longest: int) -> Iterator[tuple[Rows, int]]:
    """Yields pieces padded to a power of two, each with its real length, at most `longest`."""
    if rows.mask is None:
        rows = rows._replace(mask=np.ones(lead, bool))
    rows = rows._replace(is_step=np.ones(lead, bool))  # So that padding is none.
    affordable = _MOST_BYTES * lead[0] // max(nbytes(rows), 1)
    longest = min(longest, 1 << max(affordable.bit_length() - 1, 0))
    for start in range(0, lead[0], longest):
        stop = min(start + longest, lead[0])
        length = max(1 << (stop - start - 1).bit_length(), min(_SHORTEST, longest))
        pad = functools.partial(_padded, start=start, stop=stop, length=length)
        yield jax.tree.map(pad, rows), stop - start
