"""What every sampler provides."""

import abc
from typing import Any, NamedTuple

import jax

from jaxreplay._src.base.schema import Schema
from jaxreplay._src.base.types import Scalar
from jaxreplay._src.rings.items import Items
from jaxreplay._src.rings.ring import Position, Ring, WritePlan
from jaxreplay._src.rings.starts import CompletedStarts
from jaxreplay._src.storage.storage import StoredSteps


class Draw(NamedTuple):
    at: Position
    valid: jax.Array  # [B]
    probability: jax.Array  # [B]


class Sampler(abc.ABC):
    """Chooses among drawable starts. Its `masses` are the part of the state that it owns.

    The defaults suit a sampler that needs no state. Subclassing is not API.
    """

    uses_priorities = False

    @property
    def default_beta(self) -> Scalar:
        return 0.0

    def check(self, schema: Schema) -> None:
        """Raises unless the steps have all that the sampler reads."""

    def check_window(self, window: int) -> None:
        """Raises unless it can work on items of at most `window` steps."""

    def init(self, ring: Ring, axis_name: Any) -> Any:
        return None

    def admit(
        self,
        masses: Any,
        steps: StoredSteps,
        write: WritePlan,
        completed: CompletedStarts,
        priority: jax.Array | None,
    ) -> tuple[Any, jax.Array | int]:
        """Follows a write, with `[T, E]` priorities. Also gives how many it had to reject."""
        return masses, 0

    def remove(self, masses: Any, steps: StoredSteps, at: Position, mask: jax.Array) -> Any:
        """Forgets items whose steps are freed."""
        return masses

    def update(
        self, masses: Any, items: Items, at: Position, priority: jax.Array, mask: jax.Array
    ) -> tuple[Any, jax.Array | int]:
        """Sets the priorities of stored steps. Also gives how many it had to reject."""
        return masses, 0

    @abc.abstractmethod
    def total(self, masses: Any, items: Items) -> jax.Array:
        """float32, the mass of all items."""

    @abc.abstractmethod
    def probability(self, masses: Any, items: Items, at: Position) -> jax.Array:
        """The chance that one draw gives each of the drawable items `at`."""

    @abc.abstractmethod
    def draw(self, masses: Any, items: Items, key: jax.Array, size: int, replace: bool) -> Draw:
        """`size` starts."""

    @abc.abstractmethod
    def arrivals(self, masses: Any, items: Items, key: jax.Array, size: int) -> jax.Array:
        """`[size]` times for the rows that `draw` gives with this key, without replacement.

        Each item arrives after an exponential wait at the rate of its mass. Merging the draws of
        several buffers by these times gives successive draws from all of them.
        """
