"""Divides the rows of a batch among buffers that each have a share."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import jax.numpy as jnp

from jaxreplay._src.base import Array
from jaxreplay._src.base.arrays import count, int32, take
from jaxreplay._src.compute import draws


class Division(NamedTuple):
    source: Array  # [B], the buffer of each row.
    rank: Array  # [B], which of that buffer's rows it is.
    fractions: tuple[float, ...]  # For each buffer, the probability that a row comes from it.


def _exact_rows(shares: Sequence[float], size: int) -> list[Fraction]:
    return [Fraction(share) / sum(map(Fraction, shares)) * size for share in shares]


def _quotas(shares: Sequence[float], size: int) -> list[int] | None:
    """Rounds each buffer's rows to a whole number. None if that leaves some share with no row."""
    exact = _exact_rows(shares, size)
    quotas = [math.floor(rows) for rows in exact]
    by_remainder = sorted(range(len(exact)), key=lambda i: quotas[i] - exact[i])
    for source in by_remainder[: size - sum(quotas)]:
        quotas[source] += 1
    return quotas if all(q or not rows for q, rows in zip(quotas, exact, strict=True)) else None


def most_rows(shares: Sequence[float], size: int) -> list[int]:
    """Returns the most rows that `divide` can give to each buffer."""
    return _quotas(shares, size) or [math.ceil(rows) for rows in _exact_rows(shares, size)]


def divide(shares: Sequence[float], size: int, key: Array) -> Division:
    """The division is the same in every batch, unless a share is too small for that."""
    if quotas := _quotas(shares, size):
        # Each row goes to the buffer furthest behind its quota, so that any slice is a fair mix.
        due = [((row + 0.5) / n, i, row) for i, n in enumerate(quotas) for row in range(n)]
        source, rank = jnp.asarray([row[1:] for row in sorted(due)], jnp.int32).T
        return Division(source, rank, tuple(quota / size for quota in quotas))

    # Systematic sampling: each buffer's rows are rounded up or down, and are exact on average.
    exact, seed = _exact_rows(shares, size), draws.seeds(key, 2)
    ends = list(itertools.accumulate(exact, initial=Fraction(0)))
    remainders = jnp.asarray([float(end % 1) for end in ends], jnp.float32)
    edges = jnp.asarray([math.floor(end) for end in ends], jnp.int32)
    edges += int32(draws.unit(seed[0, 0]) < remainders)
    place = draws.spread_order(seed[:, 1], size)
    source = count(place[:, None] >= edges[None, 1:], 1)
    return Division(source, place - take(edges, source), tuple(float(n / size) for n in exact))
