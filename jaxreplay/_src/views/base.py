"""What every view provides."""

import abc
from typing import Literal, NamedTuple

import jax.numpy as jnp

from jaxreplay._src.base import Array, PyTree
from jaxreplay._src.base.arrays import arange, zeroed
from jaxreplay._src.rings import Position, Starts
from jaxreplay._src.steps import Fields, Schema
from jaxreplay._src.steps.field_names import has_unread_ends
from jaxreplay._src.storage import StoredSteps

Fill = Literal["zeros", "edge"]


class Item(NamedTuple):
    """`B` items as they were read, before the invalid rows are set to zero."""

    data: dict[str, PyTree]  # By top-level field.
    complete: Array  # [B], whether all its steps are stored, given that the first one is.
    extras: dict[str, PyTree]  # Attributes of `Batch`.


class View(abc.ABC):
    """Defines what one item is: which steps start one, and how to read it.

    Subclassing is not part of the API.
    """

    reads_runs = False  # Whether an item holds every field of consecutive steps.
    start_fields: tuple[str, ...] = ()  # Fields that it must find at an item's first step.

    @abc.abstractmethod
    def starts(self, fields: Fields) -> Starts:
        """Returns the rule for which steps start an item."""

    @property
    def window(self) -> int:
        """The most steps in one item, from its start on."""
        return self.starts(Fields()).length

    @property
    def batch_kind(self) -> str:
        """Describes its batches. A `Mixture` needs views for which this is the same."""
        return type(self).__name__

    @property
    def sparse_fields(self) -> dict[str, int]:
        """The fields that it reads only at every n-th step of an env, each with that n."""
        return {}

    @property
    def crosses_episodes(self) -> bool:
        return False

    @property
    def joins_steps(self) -> bool:
        """Whether an item can draw on more than one step."""
        return self.starts(Fields()).longest > 1

    def step_names(self, schema: Schema) -> tuple[str, ...]:
        """Fields that it must find at every step."""
        return ()

    def check(self, schema: Schema) -> None:
        """Raises unless the steps have every field that the view reads."""
        schema.require_flags(type(self).__name__)

    def check_intent(self, schema: Schema) -> None:
        """Raises for what is ambiguous or has no effect. `restore` opens such a buffer anyway."""

    def start_of(self, steps: StoredSteps, at: Position) -> Position:
        """Returns the starts of the items that `get` reads when it is given the steps `at`."""
        return at

    @abc.abstractmethod
    def read(self, steps: StoredSteps, at: Position, key: Array | None) -> Item:
        """Reads the items that start at the `[B]` steps `at`. `key` is None unless sampling."""


def history_before(steps: StoredSteps, at: Position, limit: int) -> tuple[Array, Array]:
    """Counts the episode's stored steps before `at`, up to `limit`, and tells if that is all."""
    history = steps.steps_before(at, limit)
    return history, (history == limit) | steps.marks(steps.ring.later(at, -history)).first


def read_run(
    steps: StoredSteps,
    at: Position,
    offsets: range,
    real: tuple[Array, Array] | None,
    *,
    repeats_edges: bool = False,
) -> tuple[dict[str, PyTree], dict[str, PyTree]]:
    """Reads the `[B, L]` steps at `offsets` from `at`, and their masks.

    If some are padding, `real` has each row's first real offset, and the one after its last.
    """
    offset = jnp.broadcast_to(arange(offsets.start, offsets.stop), (len(at.age), len(offsets)))
    mask = jnp.ones_like(offset, bool)
    if real is not None:
        low, high = (bound[:, None] for bound in real)
        mask = (offset >= low) & (offset < high)
        offset = jnp.clip(offset, low, high - 1) if repeats_edges else offset
    if -offsets.start > steps.ring.length:  # Those are all padding, and need only a valid slot.
        offset = jnp.maximum(offset, -steps.ring.length)
    window = steps.ring.around(at, offset)
    data, first = steps.fields(window), steps.marks(window).first
    if real is not None and not repeats_edges:
        data = zeroed(mask, data)
    return data, {"mask": mask, "first": None if has_unread_ends(steps.schema) else first & mask}
