"""Divides the rows of a batch among sources that each have a share."""

import itertools
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import draws
from jaxreplay._src.base.arrays import count, int32, take


class Division(NamedTuple):
    most: list[int]  # The most rows that each source gets.
    source: jax.Array  # [B]
    rank: jax.Array  # [B], which of its source's rows it is.
    fractions: jax.Array  # The chance that a row is each source's.


def _fixed(quotas: list[int]) -> Division:
    """Each row goes to the source furthest behind its quota, so that any slice is fair."""
    due = [((row + 0.5) / quota, i, row) for i, quota in enumerate(quotas) for row in range(quota)]
    source, rank = jnp.asarray([row[1:] for row in sorted(due)], jnp.int32).T
    return Division(quotas, source, rank, jnp.asarray(np.divide(quotas, len(due)), jnp.float32))


def _rounded_at_random(parts: list[Fraction], size: int, key: jax.Array) -> Division:
    """Systematic sampling: each source gets its part rounded up or down, and exactly on average."""
    seed = draws.seeds(key, 2)
    ends = [end * size for end in itertools.accumulate(parts, initial=Fraction(0))]
    remainders = jnp.asarray([float(end % 1) for end in ends], jnp.float32)
    edges = jnp.asarray([math.floor(end) for end in ends], jnp.int32)
    edges += int32(draws.unit(seed[0, 0]) < remainders)
    place = draws.spread_order(seed[:, 1], size)
    source = count(place[:, None] >= edges[None, 1:], 1)
    most = [math.ceil(part * size) for part in parts]
    fractions = jnp.asarray([float(part) for part in parts], jnp.float32)
    return Division(most, source, place - take(edges, source), fractions)


def divide(shares: Sequence[float], size: int, key: jax.Array) -> Division:
    """The same in every batch, unless that would never give some share a row."""
    parts = [Fraction(share) / sum(map(Fraction, shares)) for share in shares]
    quotas = [math.floor(part * size) for part in parts]
    by_remainder = sorted(range(len(parts)), key=lambda i: quotas[i] - parts[i] * size)
    for source in by_remainder[: size - sum(quotas)]:
        quotas[source] += 1
    if any(part and not quota for part, quota in zip(parts, quotas, strict=True)):
        return _rounded_at_random(parts, size, key)
    return _fixed(quotas)
