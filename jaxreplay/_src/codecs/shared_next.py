"""A codec that stores `next_obs` as the following step's `obs`."""

import dataclasses

import jax

from jaxreplay._src.base import static
from jaxreplay._src.base.settings import settings, whole_number
from jaxreplay._src.steps import Schema
from jaxreplay._src.storage import BaseCodec, Column, FrameStream, Stacking


@settings
class SharedNext(BaseCodec):
    """As the codec of `obs`, stores each `next_obs` only once, as the following step's `obs`.

    An `obs` that isn't bit for bit the previous `next_obs` is stored as well, so an episode's final
    observation is kept. Where that happens inside an episode, `stats(state)["unshared_steps"]`
    counts it.

    It serves any other such pair too, such as `critic_obs` and `next_critic_obs`.

    Attributes:
      episode_length: the buffer holds its full capacity while episodes average at least this many
        steps. With shorter ones, the oldest steps are evicted early.
      next_field: the field that holds the next value. By default it is `Fields.next_obs` for the
        observation, and `next_<name>` for any other field.

    Examples:
      >>> buffer = jaxreplay.Buffer(1000, codecs={"obs": jaxreplay.SharedNext()})
      >>> buffer.spec({"obs": jnp.zeros(376), "next_obs": jnp.zeros(376)}, 32).stored
      {'obs': ShapeDtypeStruct(shape=(1013, 376), dtype=float32)}
    """

    _: dataclasses.KW_ONLY
    episode_length: int = static(whole_number, default=100)
    next_field: str | None = static(default=None)

    joins_next = True
    _saved_as = "SharedNext episode_length next_field"

    def __post_init__(self) -> None:
        if not isinstance(self.next_field, str | None):
            raise ValueError(f"`next_field` must be a field's name, got {self.next_field!r}.")

    def next_field_of(self, schema: Schema, name: str) -> str:
        fields = schema.fields
        if name == fields.next_obs:
            raise ValueError(f"SharedNext belongs on `{fields.obs}`, got it on `{name}`. Move it.")
        ahead = self.next_field or (name == fields.obs and fields.next_obs) or f"next_{name}"
        fix = (
            f"Name the field that holds the next `{name}` with `SharedNext(next_field=...)`. If "
            "there is none, each value is stored once already: remove the codec."
        )
        if ahead in (name, *schema.flags) or not jax.tree.leaves(
            schema.find((ahead,), f"SharedNext on `{name}`", fix)
        ):
            raise ValueError(f"SharedNext can't pair `{name}` with `{ahead}`. {fix}")
        return ahead

    def apply(self, column: Column) -> Column:
        return FrameStream.on(column, Stacking(), self.episode_length)
