"""Cuts and pads the steps of an `extend` to a few lengths, so that few programs are compiled."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base.arrays import nbytes

_SHORTEST, _MOST_BYTES = 16, 2**26


class Rows(NamedTuple):
    """The checked arguments of `add` or `extend`."""

    leaves: list[Any]
    mask: Any
    truncate: Any
    priority: Any


def only(rows: Rows, chosen: np.ndarray) -> Rows:
    """`rows` with the others masked out. `chosen` has one flag for each row in time."""
    keep = np.broadcast_to(chosen, rows.mask.shape[::-1]).T
    truncate = None if rows.truncate is None else rows.truncate & keep
    return rows._replace(mask=rows.mask & keep, truncate=truncate)


def _padded(array: Any, start: int, stop: int, length: int) -> Any:
    if stop - start == length == len(array):
        return array
    # On the host, since each new shape on a device would be compiled for.
    is_key = jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key)
    if is_key or not getattr(array, "is_fully_addressable", True):
        return jnp.concatenate(
            [
                array[start:stop],
                jnp.zeros_like(array, shape=(length - stop + start, *array.shape[1:])),
            ]
        )
    padded = np.zeros((length, *array.shape[1:]), array.dtype)
    padded[: stop - start] = np.asarray(array)[start:stop]
    return padded


def pieces(rows: Rows, lead: tuple[int, ...], longest: int) -> Iterator[tuple[Rows, int]]:
    """Pieces padded to a power of two, each with its number of real rows, at most `longest`."""
    if rows.mask is None:
        rows = rows._replace(mask=np.ones(lead, bool))
    affordable = _MOST_BYTES * lead[0] // max(nbytes(rows), 1)
    longest = min(longest, 1 << max(affordable.bit_length() - 1, 0))
    for start in range(0, lead[0], longest):
        stop = min(start + longest, lead[0])
        length = max(1 << (stop - start - 1).bit_length(), min(_SHORTEST, longest))
        yield (
            jax.tree.map(lambda x, a=start, b=stop, n=length: _padded(x, a, b, n), rows),
            stop - start,
        )
