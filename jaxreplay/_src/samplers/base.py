"""What every sampler provides."""

import abc
from collections.abc import Callable
from typing import ClassVar, NamedTuple

from jaxreplay._src.base import Array, MeshAxes, PyTree, Scalar
from jaxreplay._src.rings import CompletedStarts, Items, Position, Ring, WritePlan
from jaxreplay._src.steps import Schema
from jaxreplay._src.storage.part import Part, Saved
from jaxreplay._src.storage.storage import StoredSteps


class Draw(NamedTuple):
    """The starts of `B` sampled items. Every array is `[B]`."""

    at: Position
    valid: Array
    probability: Array
    # Without replacement only. Each item arrives after an exponential wait whose rate is its mass.
    # Merging the draws of several buffers by arrival time gives successive draws from all of them.
    arrival: Array | None = None


class Sampler(Part, abc.ABC):
    """Chooses among the drawable items. Subclassing is not part of the API.

    Each item has a mass, and is drawn in proportion to it. A sampler needs `total`, `probability`
    and `draw`. The other methods are for one that has a state.
    """

    takes_priorities: ClassVar[bool] = False  # Whether `update_priorities` does anything.
    needs_weights: ClassVar[bool] = True  # Whether some items can be more likely than others.
    # The settings that a state keeps, by their names in `save_head`. `restore` compares them.
    fixed_by_init: ClassVar[tuple[str, ...]] = ()

    @property
    def default_beta(self) -> Scalar:
        return 1.0

    def check(self, schema: Schema) -> None:
        """Raises unless the steps have every field that the sampler reads."""

    def check_window(self, window: int) -> None:
        """Raises unless the sampler can work on items of at most `window` steps."""

    def check_state(self, state: PyTree) -> None:
        """Raises if `state` can't take on these settings, as far as their values can be seen."""

    def is_overruled(self, state: PyTree) -> Array | None:
        """1 if `check_state` would raise and otherwise 0, for counting that inside `jit`."""
        return None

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
    ) -> tuple[PyTree, Array | None]:
        """Gives priorities to the items that new steps complete. `priority` is `[T, E]`.

        Returns the new state, and how many priorities were rejected, if any can be.
        """
        return state, None

    def update(
        self, state: PyTree, items: Items, at: Position, priority: Array, mask: Array
    ) -> tuple[PyTree, Array | None]:
        """Sets the `[B]` priorities of stored steps where `mask` is true. Returns as `add` does."""
        return state, None

    def remove(self, state: PyTree, ring: Ring, at: Position, mask: Array) -> PyTree:
        """Forgets the items that `pop` takes."""
        return state

    def forget(self, state: PyTree, ring: Ring, oldest: Array) -> PyTree:
        """Forgets every step past the `[E]` age `oldest`. It may pass over the capacity."""
        return state

    def refresh(
        self, state: PyTree, items: Items, is_pending: Callable[[Position], Array]
    ) -> PyTree:
        """Adopts this sampler's settings. `is_pending` finds the items that aren't complete."""
        return state

    def save_head(self, state: PyTree, ring: Ring) -> Saved:
        """What a checkpoint keeps once for each env, as `[E, ...]` arrays."""
        return {}

    def load_head(self, state: PyTree, saved: Saved) -> PyTree:
        return state

    def save_chunk(self, state: PyTree, ring: Ring, at: Position) -> Saved:
        """What a checkpoint keeps for each of the `[E, width]` steps `at`."""
        return self.nothing_to_save(state)

    def load_chunk(self, state: PyTree, saved: Saved, ring: Ring, at: Position) -> PyTree:
        """The inverse of `save_chunk`. It must skip the steps that `ring` doesn't hold."""
        return state
