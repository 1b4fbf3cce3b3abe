"""The view in which an item is one step."""

import jax.numpy as jnp

from jaxreplay._src.base import Array
from jaxreplay._src.base.settings import settings
from jaxreplay._src.rings import Position, Starts
from jaxreplay._src.rings.starts import CrossingWindows
from jaxreplay._src.steps import Fields, Schema
from jaxreplay._src.storage import StoredSteps
from jaxreplay._src.views.base import Item, View


@settings
class Steps(View):
    """Each item is one step, exactly as it was added. It may be any pytree, with or without flags.

    Examples:
      >>> buffer = jaxreplay.Buffer(100, view=jaxreplay.Steps())
      >>> state = buffer.add(buffer.init({"x": 0}), {"x": 7})
      >>> buffer.sample(state, jax.random.key(0), 2).data
      {'x': Array([7, 7], dtype=int32)}
    """

    crosses_episodes = True
    _saved_as = "Steps"

    def starts(self, fields: Fields) -> Starts:
        return CrossingWindows(1)

    def check(self, schema: Schema) -> None:
        pass

    def read(self, steps: StoredSteps, at: Position, key: Array | None) -> Item:
        return Item(steps.fields(at), jnp.ones_like(at.age, bool), {})
