"""The view in which an item is a whole episode."""

import jax.numpy as jnp

from jaxreplay._src.base import Array, static
from jaxreplay._src.base.settings import settings, whole_number
from jaxreplay._src.rings import Position, Starts
from jaxreplay._src.rings.starts import WholeEpisodes
from jaxreplay._src.steps import Fields
from jaxreplay._src.storage import StoredSteps
from jaxreplay._src.views.base import Item, View, read_run


@settings
class Episodes(View):
    """Each item is a finished episode that is still fully stored.

    A batch has leading shape `[B, max_length]`, padded with zeros, and `batch.mask` marks the real
    steps. The padding takes no memory in the buffer. Recurrent agents such as DRQN ([Hausknecht and
    Stone, 2015](https://arxiv.org/abs/1507.06527)) can train on whole episodes.

    An episode that a ring can't hold is never sampled, and is counted in
    `stats(state)["lost_episodes"]`. As the `view` of `get`, this reads the episode that each step
    belongs to.

    Attributes:
      max_length: the length of a batch's time axis. A longer episode is cut to its first steps, and
        `batch.length` has its true length.

    Examples:
      >>> fields = jaxreplay.Fields(terminated=None, truncated=None)
      >>> buffer = jaxreplay.Buffer(100, view=jaxreplay.Episodes(4), fields=fields)
      >>> state = buffer.extend(buffer.init({"x": 0}), {"x": [1, 2, 3]}, truncate=[0, 0, 1])
      >>> batch = buffer.sample(state, jax.random.key(0), 1)
      >>> batch.data["x"].tolist(), batch.length.tolist()
      ([[1, 2, 3, 0]], [3])
    """

    max_length: int = static(whole_number)

    reads_runs = True
    joins_steps = True
    _saved_as = "Episodes max_length"

    def starts(self, fields: Fields) -> Starts:
        return WholeEpisodes(self.max_length)

    @property
    def batch_kind(self) -> str:
        return f"Episodes({self.max_length})"

    def start_of(self, steps: StoredSteps, at: Position) -> Position:
        return steps.earliest_of_episode(at)

    def read(self, steps: StoredSteps, at: Position, key: Array | None) -> Item:
        length = steps.run_length(at, steps.ring.length)
        complete = steps.marks(at).first & steps.marks(steps.ring.later(at, length - 1)).done
        data, extras = read_run(steps, at, range(self.max_length), (jnp.zeros_like(length), length))
        return Item(data, complete, extras | {"length": length})
