"""What every view provides."""

import abc
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._src.base.arrays import arange, zeroed
from jaxreplay._src.base.schema import Schema
from jaxreplay._src.base.types import PyTree
from jaxreplay._src.rings.ring import Position
from jaxreplay._src.rings.starts import Starts
from jaxreplay._src.storage.storage import StoredSteps


class Item(NamedTuple):
    """`B` items as read, before the invalid ones are blanked."""

    data: dict[str, PyTree]  # By top-level field.
    complete: jax.Array  # [B], whether all that it needs is stored, given that its start is.
    extras: dict[str, Any]  # Attributes of `Batch`.


class View(abc.ABC):
    """Says which starts are drawable, and reads an item. Subclassing is not API."""

    reads_runs = False  # Whether an item holds every field of consecutive steps.

    @property
    @abc.abstractmethod
    def starts(self) -> Starts:
        """The rule for which steps start an item."""

    @property
    def window(self) -> int:
        """The most steps in one item."""
        return self.starts.length

    @property
    def form(self) -> str:
        """What its batches look like. Views of one form can be mixed."""
        return type(self).__name__

    @property
    def sparse_fields(self) -> dict[str, int]:
        """Fields that it reads only every so many steps, counted from the env's first."""
        return {}

    @property
    def crosses_episodes(self) -> bool:
        return False

    @property
    def start_names(self) -> tuple[str, ...]:
        """Fields that it must find at an item's first step."""
        return ()

    def step_names(self, schema: Schema) -> tuple[str, ...]:
        """Fields that it must find at every step."""
        return ()

    def check(self, schema: Schema) -> None:
        """Raises unless the steps have all that the view reads."""
        schema.require_flags(type(self).__name__)

    def doubts(self, schema: Schema) -> Iterator[str]:
        """What the view accepts in these steps, but is most likely a mistake."""
        return iter(())

    def start_of(self, steps: StoredSteps, at: Position) -> Position:
        """Where the items that are asked for at the steps `at` begin."""
        return at

    @abc.abstractmethod
    def read(self, steps: StoredSteps, at: Position, key: jax.Array | None) -> Item:
        """The items that begin at the `[B]` places `at`. `key` is None unless they were drawn."""


def read_run(
    steps: StoredSteps, at: Position, width: int, length: jax.Array | None
) -> tuple[dict[str, PyTree], dict[str, Any]]:
    """The data and extras of `[B, width]` steps from `at` on, with zeros after `length` `[B]`."""
    window = steps.ring.window(at, width)
    data, first = steps.fields(window), steps.marks(window).first
    if length is None:
        return data, {"mask": jnp.ones_like(first), "first": first}
    mask = arange(width)[None] < length[:, None]
    return zeroed(mask, data), {"mask": mask, "first": first & mask}
