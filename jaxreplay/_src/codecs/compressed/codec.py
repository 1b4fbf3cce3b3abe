"""A codec that compresses images without loss."""

import dataclasses
import sys
from typing import Any

import jax
import numpy as np

from jaxreplay._src.base import static
from jaxreplay._src.base.arrays import nbytes
from jaxreplay._src.base.settings import real_number, settings
from jaxreplay._src.codecs.compressed.stream import CompressedStream
from jaxreplay._src.steps import show
from jaxreplay._src.storage import BaseCodec, Column, FrameStream, Stacking


def _ratio(name: str, value: Any) -> float:
    if isinstance(value, jax.core.Tracer) or np.ndim(value):
        raise ValueError(f"`{name}` decides shapes, so it must be one number that isn't traced.")
    if (ratio := float(real_number(name, value))) < 1:
        raise ValueError(
            f"`{name}` must be at least 1, got {value!r}. It is how many times smaller the field "
            "becomes: `Compressed(8)` gives it an eighth of the memory."
        )
    return ratio


@settings
class Compressed(BaseCodec):
    """Compresses images without loss, on the device and inside `jit`.

    Use it alone, or after `FrameStack` or `SharedNext`. Each part of a picture that the same env
    showed recently is stored only once, so it suits rendered games and not camera noise.

    If the data compresses less than `ratio` times, the oldest steps are evicted early, and no
    value ever changes. Print the state to see the ratio that your data achieves.

    Attributes:
      ratio: the field gets `1 / ratio` of the memory that it would have had, bookkeeping included,
        plus a few frames for each env.

    Examples:
      >>> codecs = {"obs": (jaxreplay.FrameStack(4), jaxreplay.Compressed(8))}
      >>> stack = jax.ShapeDtypeStruct((4, 84, 84), jnp.uint8)
      >>> step = {"obs": stack, "next_obs": stack}
      >>> jaxreplay.Buffer(1_000_000, codecs=codecs).spec(step, 32).nbytes // 1_000_000  # MB.
      907
    """

    ratio: float = static(_ratio)

    _saved_as = "Compressed ratio"

    def apply(self, column: Column) -> Column:
        if not nbytes(column.holder.spec):
            return column
        if not isinstance(column.holder, FrameStream):
            column = FrameStream.on(column, Stacking(), episode_length=sys.maxsize)
        assert isinstance(column.holder, FrameStream)
        column.holder.check_takes_codecs()
        holder = CompressedStream(
            column.holder, self.ratio, show(column.paths[0]), column.num_steps
        )
        return dataclasses.replace(column, holder=holder)
