"""The view in which an item is a whole episode."""

import jax

from jaxreplay._src.base.settings import normalize, settings, static, whole_number
from jaxreplay._src.rings.ring import Position
from jaxreplay._src.rings.starts import Starts, WholeEpisodes
from jaxreplay._src.storage.storage import StoredSteps
from jaxreplay._src.views.base import Item, View, read_run


@settings
class Episodes(View):
    """Finished episodes whose every step is still stored, as `[B, max_length]` with zero padding.

    In storage they are packed without padding. `batch.mask` marks the real steps. An episode
    longer than `max_length` gives its first steps, and `batch.length` its true length. One longer
    than a ring is never drawn, and is counted in `stats(state)["lost_episodes"]`.

    As the `view=` of `get`, it gives the episode that each step belongs to.

    >>> fields = jaxreplay.Fields(terminated=None, truncated=None)
    >>> buffer = jaxreplay.Buffer(100, view=jaxreplay.Episodes(4), fields=fields)
    >>> state = buffer.extend(buffer.init({"x": 0}), {"x": [1, 2, 3]}, truncate=[0, 0, 1])
    >>> batch = buffer.sample(state, jax.random.key(0), 1)
    >>> batch.data["x"].tolist(), batch.length.tolist()
    ([[1, 2, 3, 0]], [3])
    """

    max_length: int = static()

    reads_runs = True

    def __post_init__(self) -> None:
        normalize(self, max_length=whole_number("max_length", self.max_length))

    @property
    def starts(self) -> Starts:
        return WholeEpisodes(self.max_length)

    @property
    def form(self) -> str:
        return f"Episodes({self.max_length})"

    def start_of(self, steps: StoredSteps, at: Position) -> Position:
        return steps.earliest_of_episode(at)

    def read(self, steps: StoredSteps, at: Position, key: jax.Array | None) -> Item:
        length = steps.run_length(at, steps.ring.length)
        complete = steps.marks(at).first & steps.marks(steps.ring.later(at, length - 1)).done
        data, extras = read_run(steps, at, self.max_length, length)
        return Item(data, complete, extras | {"length": length})
