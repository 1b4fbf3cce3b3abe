"""A codec that stores `next_obs` as the following step's `obs`."""

import dataclasses

from jaxreplay._src.base.schema import show
from jaxreplay._src.base.settings import normalize, settings, static, whole_number
from jaxreplay._src.codecs.frame_stream import FrameStream, Stacking
from jaxreplay._src.storage.columns import BaseCodec, Column


@settings
class SharedNext(BaseCodec):
    """Given to `obs`, stores `next_obs` once, as the following step's `obs`.

    An `obs` that is not, bit for bit, the previous `next_obs` is stored as well, so final
    observations are kept. Inside an episode, `stats(state)["unshared_steps"]` counts those.

    Attributes:
      episode_length: the full capacity is held while episodes average at least this many steps.
        With shorter ones, the oldest steps leave early.

    >>> buffer = jaxreplay.Buffer(1000, codecs={"obs": jaxreplay.SharedNext()})
    >>> buffer.spec({"obs": jnp.zeros(376), "next_obs": jnp.zeros(376)}, 32).stored
    {'obs': ShapeDtypeStruct(shape=(1013, 376), dtype=float32)}
    """

    _: dataclasses.KW_ONLY
    episode_length: int = static(default=100)

    joins_next = True

    def __post_init__(self) -> None:
        normalize(self, episode_length=whole_number("episode_length", self.episode_length))

    def apply(self, column: Column) -> Column:
        schema, path = column.schema, column.paths[0]
        schema.require("obs", "SharedNext")
        schema.require("next_obs", "SharedNext")
        if path[0] != schema.fields.obs:
            raise ValueError(
                f"SharedNext belongs on `{schema.fields.obs}`, got it on `{show(path)}`. Move it, "
                f'or pass `fields=Fields(obs="{path[0]}")` if that is the observation.'
            )
        return FrameStream.on(column, Stacking(), self.episode_length)
