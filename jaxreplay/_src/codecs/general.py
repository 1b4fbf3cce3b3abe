"""A codec made of two functions."""

from jaxreplay._src.base import Function, static
from jaxreplay._src.base.settings import function, settings
from jaxreplay._src.storage import BaseCodec, Column


@settings
class Codec(BaseCodec):
    """Stores `encode(value)`, and returns `decode` of that.

    Attributes:
      encode: maps the field's value in one step, an array or a pytree, to any pytree of arrays.
        After `FrameStack`, it sees a stack of one frame.
      decode: maps that back to the field's pytree structure. Shapes and dtypes may differ from
        those that were added.

    Examples:
      >>> pixels = jaxreplay.Codec(lambda x: x, lambda x: (x + 0.5) / 256)
      >>> buffer = jaxreplay.Buffer(100, codecs={"obs": pixels})
      >>> buffer.spec({"obs": np.zeros((8, 8), np.uint8)}, 32).sampled.data
      {'obs': ShapeDtypeStruct(shape=(32, 8, 8), dtype=float32)}
    """

    encode: Function = static(function)
    decode: Function = static(function)

    _saved_as = "Codec"

    def apply(self, column: Column) -> Column:
        return column.then(self.encode, self.decode)
