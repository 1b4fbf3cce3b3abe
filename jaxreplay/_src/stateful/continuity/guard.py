"""The learner's check on steps, which asks the state about the writes that it didn't see."""

import jax
import numpy as np

from jaxreplay._src.base import Array, PyTree
from jaxreplay._src.buffer import reading
from jaxreplay._src.stateful.continuity.check import Discontinuity, StepCheck
from jaxreplay._src.stateful.continuity.flags import flag_of
from jaxreplay._src.stateful.continuity.links import links_of
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.steps import FLAGS, Index, Rows, children
from jaxreplay._src.storage import FrameStream, Storage
from jaxreplay._src.views.steps import Steps


def _is_exact(storage: Storage, name: str, sparse: PyTree) -> bool:
    """Whether every step's field comes back bit for bit as it was added."""
    columns = [storage.columns[i] for i, _ in storage.columns_of_field(name)]
    afterwards = (x.holder.after for x in columns if isinstance(x.holder, FrameStream))
    transforms = (*(column.transform for column in columns), *afterwards)
    return name not in sparse and not any(transform.pairs for transform in transforms)


class Guard:
    """Checks one buffer's steps. Hold the owner's lock to call `admit`."""

    def __init__(self, owner: Owner, source: str, check: StepCheck):
        self._owner, self._source, self.check = owner, source, check
        self._leaves = {part.leaf for link in check.links for part in link[:2]}
        self.forget()  # The state may come with episodes in progress.

    @classmethod
    def of(cls, owner: Owner, source: str) -> "Guard | None":
        """Returns None if the steps have nothing to compare."""
        engine, storage = owner.sources.engines[source], owner.sources.storage(source)
        schema = storage.schema
        if not (links := links_of(storage, engine.view)):
            return None
        flags = tuple(flag_of(schema, role) for role in FLAGS if schema.knows_episodes)
        reward = jax.tree.leaves(schema.numbered.get(schema.fields.reward))
        return cls(owner, source, StepCheck(links, flags, reward, range(engine.num_envs)))

    def forget(self) -> None:
        """Makes the next call ask the state. After mere missed steps, only a gap does."""
        self._is_blank = self.has_missed_steps = True

    def admit(self, rows: Rows, num_rows: int | None = None) -> None:
        """Remembers rows that are about to be added, or raises. `num_rows` is None for `add`."""
        if set(map(type, map(rows.leaves.__getitem__, self._leaves))) != {np.ndarray}:
            self.forget()  # Reading them would wait for the device.
            return
        if not self._is_blank:
            try:
                self.check.seen = self.check.after(rows, num_rows)
                return
            except Discontinuity:
                pass  # The episode may have been ended since, as by `truncate`.
        self._catch_up()
        try:
            self.check.seen = self.check.after(rows, num_rows)
        except Discontinuity as error:
            raise error.refusal(num_rows) from None

    def _catch_up(self) -> None:
        """Learns from the state which episodes have ended, and how any others go on."""
        is_running = np.array(False)
        if state := self._owner.states[self._source].on_host():  # Or else it spans several hosts.
            ring = state.ring
            is_running = np.ravel(ring.episode_steps) > 0
            if self.has_missed_steps and is_running.any():
                is_running = self._recall(np.ravel(ring.end) - 1, is_running)
        self.check.end_episodes(~is_running)
        self._is_blank = self.has_missed_steps = False

    def _recall(self, t: np.ndarray, wanted: np.ndarray) -> np.ndarray:
        """Reads the `wanted` envs' steps `t` into the check, and returns where that worked."""
        engine = self._owner.sources.engines[self._source]
        storage = self._owner.sources.storage(self._source)
        names = {storage.schema.paths[i][0] for i in self._leaves}
        if not all(_is_exact(storage, x, engine.view.sparse_fields) for x in names):
            return np.zeros_like(wanted)
        index: PyTree = Index(np.arange(len(t), dtype=np.int32), t)
        batch = reading.get(engine, self._owner.states[self._source], index, Steps())
        fields, leaves = children(batch.data)[0], dict[int, Array]()
        for name in names:
            numbers, values = map(jax.tree.leaves, (storage.schema.numbered[name], fields[name]))
            leaves.update(zip(numbers, values, strict=True))
        found = wanted & np.asarray(batch.valid)
        self.check.go_on_from(leaves, found)
        return found
