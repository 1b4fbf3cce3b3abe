"""Creates a state's large arrays on huge pages, which makes random reads of them faster."""

import jax.numpy as jnp

from jaxreplay._src.base import Array
from jaxreplay._src.base.arrays import nbytes
from jaxreplay._src.base.jax_internals import bits_of
from jaxreplay._src.kernel.calls import Call
from jaxreplay._src.kernel.either import either

_HUGE_PAGE = 2**21


def on_huge_pages(array: Array, number: int, target: str) -> Array:
    """Makes an array of zeros anew. Without different `number`s, XLA would merge like arrays."""
    shape, dtype, size = array.shape, array.dtype, nbytes(array)
    if size < _HUGE_PAGE or bits_of(dtype) < 8:
        return array

    def native() -> Array:
        call = Call(target)
        zeros = call.result(shape, dtype)
        call.run("Zeros", {"array": zeros, "size": size, "number": number})
        return call[zeros]

    return either(native, lambda: jnp.zeros(shape, dtype))
