"""All that differs between a CPU, a GPU and a TPU.

A state is laid out for the platform that it is created on, and remembers which that is. Every
form gives the right results on every device. Only the speed differs.

- A CPU waits for memory and for its other threads. It likes loops, and few bytes read.
- A GPU waits for each kernel's launch, and each trip of a loop is several. It likes few arrays,
  and loops written out, which the compiler joins into one kernel.
- A TPU holds arrays in tiles that are 128 entries wide. It copies any other array into that
  layout and back in every call.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base.arrays import arange, int32, leading, loop
from jaxreplay._src.base.types import PyTree

_SCAN_BLOCK = 128
_TILE_ROWS = 32  # For bytes. Tiles of wider entries have fewer.


@dataclasses.dataclass(frozen=True, repr=False)
class Platform:
    """The choices for one kind of device, and the small algorithms that depend on them."""

    name: str
    is_accelerator: bool  # Loops are written out, and small arrays are joined into one.
    tile_width: int | None  # What the last axis of a large array must be a multiple of.
    fan_out: int  # The children of an inner node of the sum tree, a power of two.
    leaf_block: int  # The leaves under one parent, a power of two.

    def __repr__(self) -> str:
        return self.name

    @property
    def has_float64(self) -> bool:
        """A TPU would convert a whole array of them in each call."""
        return self.name != "tpu"

    def whole_tiles(self, num_rows: int) -> int:
        """`num_rows`, rounded up so that the arrays of states under `vmap` simply follow on."""
        return num_rows if self.tile_width is None else -(-num_rows // _TILE_ROWS) * _TILE_ROWS

    def computed_once(self, tree: PyTree) -> PyTree:
        """`tree`, written to memory here and not computed again by each kernel that reads it."""
        return lax.optimization_barrier(tree) if self.is_accelerator else tree

    def repeat(
        self, times: int, body: Callable[[jax.Array, Any], Any], carry: Any, reads: PyTree = ()
    ) -> Any:
        """As `arrays.loop`, but written out on an accelerator."""
        if not self.is_accelerator:
            return loop(times, body, carry, reads)
        for i in range(times):
            carry = body(jnp.int32(i), carry)
        return carry

    def largest_where(
        self,
        holds: Callable[[jax.Array], jax.Array],
        limit: int,
        like: jax.Array,
        reads: PyTree = (),
    ) -> jax.Array:
        """Binary search: the largest `n <= limit` at which `holds`, true up to some point, is true.

        It is 0 if there is none. `holds` maps int32 arrays shaped as `like` to bool arrays.
        """
        steps = limit.bit_length()

        def narrow(i: jax.Array, found: jax.Array) -> jax.Array:
            trial = jnp.minimum(found + (1 << (steps - 1 - i)), limit)
            return jnp.where(holds(trial), trial, found)

        return self.repeat(steps, narrow, jnp.zeros_like(like, jnp.int32), reads)

    def running_sum(self, values: jax.Array) -> jax.Array:
        """int32 sums along the first axis, each including its own row."""
        if self.is_accelerator:
            return _scan_in_blocks(lax.add, 0, int32(values))
        return _scan_by_doubling(lax.add, int32(values))

    def running_max(self, values: jax.Array) -> jax.Array:
        """The largest int32 or float32 so far along the first axis."""
        if self.is_accelerator:
            lowest = jnp.iinfo(jnp.int32).min if values.dtype == jnp.int32 else -jnp.inf
            return _scan_in_blocks(lax.max, lowest, values)
        return _scan_by_doubling(lax.max, values)


# A CPU pays for each child that it reads, and gets 16 leaves in one cache line.
CPU = Platform("cpu", is_accelerator=False, tile_width=None, fan_out=8, leaf_block=16)
# A GPU pays for each level's kernel, and gets 32 entries in one memory transaction.
GPU = Platform("gpu", is_accelerator=True, tile_width=None, fan_out=32, leaf_block=32)
TPU = Platform("tpu", is_accelerator=True, tile_width=128, fan_out=128, leaf_block=128)

BY_NAME = {"cpu": CPU, "gpu": GPU, "tpu": TPU}


def platform_of(device: Any = None) -> Platform:
    """The form for `device`, or for JAX's default one. An unknown kind is treated as a GPU."""
    device = device or jax.default_device.value or jax.default_backend()
    return BY_NAME.get(getattr(device, "platform", device), GPU)


def _scan_by_doubling(combine: Callable[[Any, Any], jax.Array], values: jax.Array) -> jax.Array:
    """A scan that doubles its reach in each pass. `lax.cumsum` is ten times slower on a CPU."""
    size = len(values)

    def double(i: jax.Array, so_far: jax.Array) -> jax.Array:
        earlier = lax.dynamic_slice_in_dim(jnp.concatenate([so_far, so_far]), size - (1 << i), size)
        return jnp.where(leading(arange(size) >= 1 << i, so_far), combine(so_far, earlier), so_far)

    return loop((size - 1).bit_length(), double, values, ())


def _scan_in_blocks(
    combine: Callable[[Any, Any], jax.Array], identity: float, values: jax.Array
) -> jax.Array:
    """A scan of one kernel for each factor of 128 in its length, where `lax.cumsum` has several."""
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
