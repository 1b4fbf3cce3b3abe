"""What every sampler provides."""

import abc
from collections.abc import Callable
from typing import NamedTuple

from jaxreplay._src.base import Array, MeshAxes, PyTree, Scalar
from jaxreplay._src.rings import CompletedStarts, Items, Position, Ring, WritePlan
from jaxreplay._src.steps import Schema
from jaxreplay._src.storage import Saved, StoredSteps, nothing_to_save


class Draw(NamedTuple):
    """The starts of `B` sampled items. Every array is `[B]`."""

    at: Position
    valid: Array
    probability: Array
    # Without replacement only. Each item arrives after an exponential wait whose rate is its mass.
    # Merging the draws of several buffers by arrival time gives successive draws from all of them.
    arrival: Array | None = None


class Sampler(abc.ABC):
    """Chooses among the drawable items. Subclassing is not part of the API.

    Each item has a mass, and is drawn in proportion to it. A sampler needs `total`, `probability`
    and `draw`. The other methods are for one that has a state.
    """

    # The default exponent of the importance weights. None if all items are always equally likely.
    beta: Scalar | None = 1.0

    def check(self, window: int, *, schema: Schema | None = None, state: PyTree = None) -> None:
        """Raises unless it can work on items of `window` steps, and any given schema or state."""

    @abc.abstractmethod
    def total(self, state: PyTree, items: Items) -> Array:
        """Returns the mass of all items, a float32 scalar."""

    @abc.abstractmethod
    def probability(self, state: PyTree, items: Items, at: Position) -> Array:
        """Returns the probability that one draw picks each of the drawable items `at`."""

    @abc.abstractmethod
    def draw(self, state: PyTree, items: Items, key: Array, size: int, replace: bool) -> Draw:
        """Samples `size` items."""

    def init(self, ring: Ring, mesh_axes: MeshAxes) -> PyTree:
        """Returns the sampler's state for an empty buffer."""
        return None

    def add(
        self,
        state: PyTree,
        steps: StoredSteps,
        plan: WritePlan,
        completed: CompletedStarts,
        priority: Array | None,
    ) -> tuple[PyTree, dict[str, Array | None] | None]:
        """Gives priorities to the items that new steps complete. `priority` is `[T, E]`.

        Returns the new state, and any amounts to add to the buffer's counters.
        """
        return state, None

    def update(
        self, state: PyTree, items: Items, at: Position, priority: Array, mask: Array
    ) -> tuple[PyTree, Array | None]:
        """Sets `[B]` priorities where `mask` is true. Also returns how many it rejected."""
        return state, None

    def forget(
        self, state: PyTree, ring: Ring, oldest: Array, *, only: Position | None = None
    ) -> PyTree:
        """Forgets every step past the `[E]` age `oldest`.

        It may pass over the capacity, unless it is given the `only` step of each env that can be.
        """
        return state

    def refresh(
        self, state: PyTree, items: Items, is_pending: Callable[[Position], Array]
    ) -> PyTree:
        """Adopts this sampler's settings. `is_pending` finds the items that aren't complete."""
        return state

    def save_head(self, state: PyTree, ring: Ring) -> Saved:
        """What a checkpoint keeps once for each env, as `[E, ...]` arrays.

        An array with the name of one of the sampler's settings is compared with it by `restore`.
        """
        return {}

    def load_head(self, state: PyTree, saved: Saved) -> PyTree:
        return state

    def save_chunk(self, state: PyTree, ring: Ring, at: Position) -> Saved:
        """What a checkpoint keeps for each of the `[E, width]` steps `at`."""
        return nothing_to_save(self, state)

    def load_chunk(self, state: PyTree, saved: Saved, ring: Ring, at: Position) -> PyTree:
        """The inverse of `save_chunk`. It must skip the steps that `ring` doesn't hold."""
        return state
