"""All that differs between a CPU, a GPU and a TPU.

A state is laid out for the platform that it is created on, and remembers which one that is. Every
layout gives the right results on every device. Only the speed differs.

- A CPU is limited by memory and by hand-overs between threads. It favours loops, and few bytes
read.
- A GPU is limited by kernel launches, and each iteration of a loop is several. It favours few
arrays, and unrolled loops, which the compiler fuses into one kernel.
- A TPU holds arrays in tiles that are 128 entries wide. It copies any other array into that layout
and back in every call.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base import Array, PyTree
from jaxreplay._src.base.arrays import arange, int32, leading, loop

Combine = Callable[[Array, Array], Array]

_SCAN_BLOCK = 128
_TILE_ROWS = 32  # The rows in a tile of bytes. Tiles of wider dtypes have fewer.


@dataclasses.dataclass(frozen=True, repr=False)
class Platform:
    """The choices for one kind of device, and the small algorithms that depend on them."""

    name: str
    fan_out: int  # The children of an inner node of the sum tree, a power of two.
    leaf_block: int  # The leaves under one parent, a power of two.
    saves_kernels: bool = False  # Prefers fewer kernels to less work, so it unrolls short loops.
    joins_arrays: bool = False  # Keeps all small arrays in one, and all fields of a dtype in one.
    indexes_whole_records: bool = False  # Gathers a whole record, even to use a part of it.
    tile_width: int | None = None  # What the last axis of a large array must be a multiple of.
    has_float64: bool = True  # Otherwise a float64 array would be converted in every call.

    def __repr__(self) -> str:
        return self.name

    def whole_tiles(self, num_rows: int) -> int:
        """Rounds `num_rows` up to whole tiles, so that `vmap` can stack states without a copy."""
        return num_rows if self.tile_width is None else -(-num_rows // _TILE_ROWS) * _TILE_ROWS

    def computed_once(self, tree: PyTree) -> PyTree:
        """Stores `tree` in memory here, so that each kernel that uses it doesn't recompute it."""
        return lax.optimization_barrier(tree) if self.saves_kernels else tree

    def before_a_large_gather(self, indices: Array) -> Array:
        """A CPU computes indices with vector instructions only in a kernel of their own."""
        return indices if self.saves_kernels else lax.optimization_barrier(indices)

    def repeat(
        self, times: int, body: Callable[[Array, PyTree], PyTree], carry: PyTree, reads: PyTree = ()
    ) -> PyTree:
        """Like `arrays.loop`, but unrolled where that saves kernels."""
        if not self.saves_kernels:
            return loop(times, body, carry, reads)
        for i in range(times):
            carry = body(jnp.int32(i), carry)
        return carry

    def largest_where(
        self, holds: Callable[[Array], Array], limit: int, like: Array, reads: PyTree = ()
    ) -> Array:
        """Binary search for the largest `n <= limit` at which `holds` is true, or 0 if none.

        `holds` must be true up to some point and false after it. It maps int32 arrays with the
        shape of `like` to bool arrays.
        """
        steps = limit.bit_length()

        def narrow(i: Array, found: Array) -> Array:
            trial = jnp.minimum(found + (1 << (steps - 1 - i)), limit)
            return jnp.where(holds(trial), trial, found)

        return self.repeat(steps, narrow, jnp.zeros_like(like, jnp.int32), reads)

    def running_sum(self, values: Array) -> Array:
        """Returns the int32 cumulative sum along the first axis."""
        if self.saves_kernels:
            return _scan_in_blocks(lax.add, 0, int32(values))
        return _scan_by_doubling(lax.add, int32(values))

    def running_max(self, values: Array) -> Array:
        """Returns the cumulative maximum of int32 or float32 along the first axis."""
        if self.saves_kernels:
            lowest = jnp.iinfo(jnp.int32).min if values.dtype == jnp.int32 else -jnp.inf
            return _scan_in_blocks(lax.max, lowest, values)
        return _scan_by_doubling(lax.max, values)


# A CPU pays for each tree node that it reads, and gets 16 leaves in one cache line.
CPU = Platform("cpu", fan_out=8, leaf_block=16, indexes_whole_records=True)
# A GPU pays for each tree level's kernel, and gets 32 entries in one memory transaction.
GPU = Platform("gpu", fan_out=32, leaf_block=32, saves_kernels=True, joins_arrays=True)
TPU = dataclasses.replace(
    GPU, name="tpu", fan_out=128, leaf_block=128, tile_width=128, has_float64=False
)

BY_NAME = {"cpu": CPU, "gpu": GPU, "tpu": TPU}


def platform_of(device: jax.Device | None = None) -> Platform:
    """Returns the platform of `device` or of JAX's default. An unknown kind counts as a GPU."""
    chosen = device or jax.default_device.value or jax.default_backend()
    return BY_NAME.get(getattr(chosen, "platform", chosen), GPU)


def is_host(device: jax.Device) -> bool:
    """Whether NumPy can read the device's arrays where they are."""
    return bool(device.platform == "cpu")


def _scan_by_doubling(combine: Combine, values: Array) -> Array:
    """A prefix scan whose reach doubles in each pass. `lax.cumsum` is ten times slower on a CPU."""
    size = len(values)

    def double(i: Array, so_far: Array) -> Array:
        earlier = lax.dynamic_slice_in_dim(jnp.concatenate([so_far, so_far]), size - (1 << i), size)
        return jnp.where(leading(arange(size) >= 1 << i, so_far), combine(so_far, earlier), so_far)

    return loop((size - 1).bit_length(), double, values, ())


def _scan_in_blocks(combine: Combine, identity: float, values: Array) -> Array:
    """A prefix scan with one kernel for each factor of 128 in its length. `lax.cumsum` has more."""
    size, rest = len(values), values.shape[1:]
    if size == 1:
        return values
    block, nothing = min(size, _SCAN_BLOCK), jnp.asarray(identity, values.dtype)
    padding = jnp.full((-size % block, *rest), nothing)
    blocks = jnp.concatenate([values, padding]).reshape(-1, 1, block, *rest)
    counts = leading((arange(block)[:, None] >= arange(block)[None])[None], blocks)
    terms = jnp.where(counts, blocks, nothing)
    within = terms.sum(2, dtype=values.dtype) if combine is lax.add else terms.max(2)
    if len(within) > 1:
        totals = jnp.concatenate([jnp.full((1, *rest), nothing), within[:-1, -1]])
        before = _scan_in_blocks(combine, identity, totals)
        within = combine(within, jnp.broadcast_to(before[:, None], within.shape))
    return within.reshape(-1, *rest)[:size]
