"""A codec made of two functions."""

from collections.abc import Callable

from jaxreplay._src.base.settings import settings, static
from jaxreplay._src.base.types import PyTree
from jaxreplay._src.storage.columns import BaseCodec, Column


@settings
class Codec(BaseCodec):
    """Stores `encode(value)`, and gives back `decode` of that.

    Attributes:
      encode: maps the field's value in one step, an array or a pytree, to any pytree of arrays.
      decode: maps that back to the field's structure. Shapes and dtypes may differ from the
        added ones.

    >>> pixels = jaxreplay.Codec(lambda x: x, lambda x: (x + 0.5) / 256)
    >>> buffer = jaxreplay.Buffer(100, codecs={"obs": pixels})
    >>> buffer.spec({"obs": np.zeros((8, 8), np.uint8)}, 32).sampled.data
    {'obs': ShapeDtypeStruct(shape=(32, 8, 8), dtype=float32)}
    """

    encode: Callable[[PyTree], PyTree] = static()
    decode: Callable[[PyTree], PyTree] = static()

    def __post_init__(self) -> None:
        for name, function in vars(self).items():
            if not callable(function):
                raise ValueError(f"`{name}` must be a function of one value, got {function!r}.")

    def apply(self, column: Column) -> Column:
        return column.then(self.encode, self.decode)
