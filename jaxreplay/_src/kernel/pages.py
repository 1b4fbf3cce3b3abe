"""Creates a state's large arrays on huge pages, which makes random reads of them faster."""

import math

import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import Array, DType, Shape
from jaxreplay._src.base.jax_internals import bits_of
from jaxreplay._src.compute.platforms import CPU, Platform
from jaxreplay._src.kernel import availability
from jaxreplay._src.kernel.calls import Call
from jaxreplay._src.kernel.either import either

_HUGE_PAGE = 2**21


def large_zeros(shape: Shape, dtype: DType, platform: Platform, number: int = 0) -> Array:
    """`jnp.zeros`. Like arrays need different `number`s, or XLA makes one and copies that."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    is_large = platform == CPU and size >= _HUGE_PAGE and bits_of(dtype) >= 8
    if not is_large or isinstance(kernel := availability.current(), str):
        return jnp.zeros(shape, dtype)

    def native() -> Array:
        call = Call(kernel.target)
        array = call.result(shape, dtype)
        call.run("Zeros", {"array": array, "size": size, "number": number})
        return call[array]

    return either(native, lambda: jnp.zeros(shape, dtype))
