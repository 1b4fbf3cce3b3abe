"""Builds stacks of observations from steps that each hold one frame."""

import dataclasses

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, PyTree
from jaxreplay._src.base.arrays import arange, zeroed
from jaxreplay._src.base.display import array_type
from jaxreplay._src.rings import Position
from jaxreplay._src.storage import StoredSteps


@dataclasses.dataclass(frozen=True)
class StackReader:
    """Reads `[B, num_frames, ...]` stacks, oldest first, for the items that start at `start`."""

    steps: StoredSteps
    start: Position
    history: Array  # [B], how many frames of the episode precede each start, of those needed.
    num_frames: int
    repeats_edge: bool

    def _frames(self, newest: Array, first: int, last: int, exists: Array | None) -> PyTree:
        """Returns the observations from `first` to `last` steps after the steps `newest`.

        Those are counted from each start. One step after them is their own `next_obs`.
        """
        offset = newest[:, None] + arange(first, last + 1)[None]
        earliest, newest = -self.history[:, None], newest[:, None]
        window = self.steps.ring.around(self.start, jnp.clip(offset, earliest, newest))
        ahead = offset > newest if last > 0 else None
        frames = self.steps.field(self.steps.schema.fields.obs, window, ahead)
        masks = [] if self.repeats_edge else [offset >= earliest]
        if exists is not None:
            masks.append(exists[:, None] | (offset < newest))
        return zeroed(masks[0] & masks[-1], frames) if masks else frames

    def stacked(self, name: str, value: PyTree, at: Position, exists: Array | None) -> PyTree:
        """Returns a field's `value` at the steps `at`, with its history if it is an observation.

        Where `exists` is false, that step is past the episode's end, and its frames are zeros.
        """
        names, newest = self.steps.schema.fields, self.start.age - at.age
        if name == names.obs:
            return self._frames(newest, 1 - self.num_frames, 0, exists)
        if name != names.next_obs:
            return value
        if self.steps.storage.pairs(names.obs, name):  # One gather saves a pass over the frames.
            return self._frames(newest, 2 - self.num_frames, 1, exists)
        earlier = self._frames(newest, 2 - self.num_frames, 0, exists)
        frame = jax.tree.map(lambda x: array_type(x, skip=2), earlier)
        if (following := jax.tree.map(lambda x: array_type(x, skip=1), value)) != frame:
            raise ValueError(
                f"`history` stacks `{names.obs}` with `{name}`, but they decode to {frame} and "
                f"{following}. Put the codec on `{names.obs}`, which covers both."
            )
        return jax.tree.map(lambda x, new: jnp.concatenate([x, new[:, None]], 1), earlier, value)
