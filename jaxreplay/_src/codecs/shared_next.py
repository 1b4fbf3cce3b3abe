"""A codec that stores `next_obs` as the following step's `obs`."""

import dataclasses

from jaxreplay._src.base.schema import show
from jaxreplay._src.base.settings import settings, static, whole_number
from jaxreplay._src.codecs.base import BaseCodec
from jaxreplay._src.codecs.frame_stream import FrameStream, Stacking
from jaxreplay._src.storage.columns import Column


@settings
class SharedNext(BaseCodec):
    """As the codec of `obs`, stores each `next_obs` only once, as the following step's `obs`.

    An `obs` that isn't bit for bit the previous `next_obs` is stored as well, so an episode's final
    observation is kept. Where that happens inside an episode, `stats(state)["unshared_steps"]`
    counts it.

    Attributes:
      episode_length: the buffer holds its full capacity while episodes average at least this many
        steps. With shorter ones, the oldest steps are evicted early.

    Examples:
      >>> buffer = jaxreplay.Buffer(1000, codecs={"obs": jaxreplay.SharedNext()})
      >>> buffer.spec({"obs": jnp.zeros(376), "next_obs": jnp.zeros(376)}, 32).stored
      {'obs': ShapeDtypeStruct(shape=(1013, 376), dtype=float32)}
    """

    _: dataclasses.KW_ONLY
    episode_length: int = static(whole_number, default=100)

    joins_next = True
    saved_as = ("SharedNext", "episode_length")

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
