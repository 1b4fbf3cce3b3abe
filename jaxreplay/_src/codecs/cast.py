"""A codec that stores a field in a smaller dtype."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxreplay._src.base import Array, DType, static
from jaxreplay._src.base.arrays import value_range
from jaxreplay._src.base.settings import normalize, settings
from jaxreplay._src.steps import path_of, show
from jaxreplay._src.storage import BaseCodec, Column


def _nearest_integer(values: Array, dtype: np.dtype) -> Array:
    low, high = value_range(dtype)
    # The float nearest to an integer limit such as 2^31 - 1 may be above it.
    top = np.array(high, values.dtype)
    top = top if int(top) <= high else np.nextafter(top, np.zeros_like(top))
    inside = jnp.clip(jnp.where(jnp.isnan(values), 0, jnp.round(values)), float(low), top)
    return jnp.where(values > top, np.array(high, dtype), inside.astype(dtype))


def _nearest(values: Array, dtype: np.dtype) -> Array:
    """Rounds to the nearest values of `dtype`. Out of range, `astype` would differ by backend."""
    if values.dtype in (dtype, jnp.bool_):
        return values.astype(dtype)
    if jnp.iscomplexobj(values):
        if not jnp.issubdtype(dtype, jnp.complexfloating):
            return _nearest(values.real, dtype)
        part = jnp.finfo(dtype).dtype
        return lax.complex(_nearest(values.real, part), _nearest(values.imag, part))
    (low, high), (own_low, own_high) = value_range(dtype), value_range(values.dtype)
    if jnp.issubdtype(values.dtype, jnp.integer):
        bounds = (np.array(int(x), values.dtype) for x in (max(low, own_low), min(high, own_high)))
        return jnp.clip(values, *bounds).astype(dtype)
    # A narrower float might not hold the bounds.
    values = values.astype(jnp.float32) if values.dtype.itemsize < 4 else values
    if dtype == jnp.bool_:
        return values > 0.5
    if jnp.issubdtype(dtype, jnp.integer):
        return _nearest_integer(values, dtype)
    has_infinity = np.isinf(np.array(np.inf).astype(dtype))
    if has_infinity and high >= own_high:
        return values.astype(dtype)
    clipped = jnp.clip(values, low, high)
    kept = jnp.where(jnp.isinf(values), values, clipped) if has_infinity else clipped
    return kept.astype(dtype)


@settings
class Cast(BaseCodec):
    """Stores a field in another dtype, and returns it in the dtype in which it was added.

    Each value becomes the nearest one that `dtype` has, so values out of its range saturate. An
    infinity is kept if `dtype` has one, and NaN becomes 0 in integers and bools. Nothing is
    rescaled: to store floats from 0 to 1 as uint8, use `Codec`.

    Attributes:
      dtype: the dtype to store, such as `jnp.float16`.

    Examples:
      >>> buffer = jaxreplay.Buffer(1000, codecs={"obs": jaxreplay.Cast(jnp.float16)})
      >>> buffer.spec({"obs": jnp.zeros(17)}, 32).stored
      {'obs': ShapeDtypeStruct(shape=(1000, 17), dtype=float16)}
    """

    dtype: DType = static()

    _saved_as = "Cast dtype"

    def __post_init__(self) -> None:
        try:
            dtype = None if self.dtype is None else np.dtype(self.dtype)
        except TypeError:
            dtype = None
        if dtype is None or not (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_):
            raise TypeError(f"`Cast` needs a dtype such as `jnp.float16`, got {self.dtype!r}.")
        normalize(self, dtype=dtype)

    def apply(self, column: Column) -> Column:
        added, dtype = column.holder.spec, jax.dtypes.canonicalize_dtype(self.dtype)
        for keys, leaf in jax.tree_util.tree_leaves_with_path(added):
            if jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key):
                raise TypeError(
                    f"`{show(column.paths[0] + path_of(keys))}` is a random key, which can't be "
                    "cast. Remove its `Cast`, or give it to the other parts alone, by their paths."
                )
        return column.then(
            lambda value: jax.tree.map(lambda leaf: _nearest(leaf, dtype), value),
            lambda value: jax.tree.map(lambda leaf, spec: _nearest(leaf, spec.dtype), value, added),
        )
