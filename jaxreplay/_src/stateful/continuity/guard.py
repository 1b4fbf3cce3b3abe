"""The learner's check on steps, which asks the state about the writes that it didn't see."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import Array, Index, PyTree, Rows, Schema
from jaxreplay._src.base.display import known
from jaxreplay._src.base.fields import FLAGS
from jaxreplay._src.base.packing import unpack
from jaxreplay._src.base.schema import children
from jaxreplay._src.codecs.frame_stream import FrameStream
from jaxreplay._src.stateful.continuity.check import Discontinuity, Flag, StepCheck
from jaxreplay._src.stateful.continuity.links import links_of
from jaxreplay._src.stateful.continuity.rows import RUNNING
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.storage.storage import Storage
from jaxreplay._src.views.steps import Steps


def _flag(schema: Schema, role: str) -> Flag:
    if not callable(name := getattr(schema.fields, role)):
        return None if name is None else int(schema.numbered[name])

    def of_step(read: dict[int, Array]) -> Array:
        leaves = [read.get(i, jnp.zeros_like(leaf)) for i, leaf in enumerate(schema.leaves)]
        return schema.computed_flag(role, leaves)

    @functools.partial(jax.jit, static_argnums=1)
    def of_steps(read: dict[int, Array], size: int) -> Array:
        return jax.vmap(of_step, axis_size=size)(read)

    def of_rows(leaves: PyTree) -> np.ndarray:
        number = math.prod(Rows(leaves, None, None, None).leading_shape(schema))
        size = 1 << (number - 1).bit_length()  # So that few lengths are compiled.
        shapes = {i: (size, *schema.leaves[i].shape) for i in schema.read_for_flags}
        padded = {i: np.resize(leaves[i], shape) for i, shape in shapes.items()}
        return np.asarray(of_steps(padded, size))[:number]

    return of_rows


def _is_exact(storage: Storage, name: str, sparse: PyTree) -> bool:
    """Whether every step's field comes back bit for bit as it was added."""
    columns = [storage.columns[i] for i, _ in storage.columns_of_field(name)]
    afterwards = (x.holder.after for x in columns if isinstance(x.holder, FrameStream))
    transforms = (*(column.transform for column in columns), *afterwards)
    return name not in sparse and not any(transform.pairs for transform in transforms)


class Guard:
    """Checks one buffer's steps. Hold the owner's lock to call `admit`."""

    def __init__(self, owner: Owner, source: str, storage: Storage, check: StepCheck):
        self._owner, self._source, self._storage, self.check = owner, source, storage, check
        self._leaves = {part.leaf for link in check.links for part in link[:2]}
        self.forget()  # The state may come with episodes in progress.

    @classmethod
    def of(cls, owner: Owner, source: str, storage: Storage) -> "Guard | None":
        """Returns None if the steps have nothing to compare."""
        engine, schema = owner.engines[source], storage.schema
        if not (links := links_of(storage, engine.config.view)):
            return None
        flags = tuple(_flag(schema, role) for role in FLAGS if schema.knows_episodes)
        reward = jax.tree.leaves(schema.numbered.get(schema.fields.reward))
        return cls(owner, source, storage, StepCheck(links, flags, reward, range(engine.num_envs)))

    def forget(self) -> None:
        """Makes the next call ask the state. After mere missed steps, only a gap does."""
        self._is_blank = self.has_missed_steps = True

    def admit(self, rows: Rows, num_rows: int | None = None) -> None:
        """Remembers rows that are about to be added, or raises. `num_rows` is None for `add`."""
        if not all(isinstance(rows.leaves[i], np.ndarray) for i in self._leaves):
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
        state, is_running = self._owner.states[self._source], np.array(False)
        if (words := known(state.small_array)) is not None:  # Or else it spans several hosts.
            ring = unpack(state.ring, words)
            is_running = np.ravel(ring.open) > 0
            if self.has_missed_steps and is_running.any():
                is_running = self._recall(np.ravel(ring.end) - 1, is_running)
        self.check.end_episodes(~is_running)
        self._is_blank = self.has_missed_steps = False

    def _recall(self, t: np.ndarray, wanted: PyTree) -> PyTree:
        """Reads the `wanted` envs' steps `t` into the check, and returns where that worked."""
        engine, schema, seen = (
            self._owner.engines[self._source],
            self._storage.schema,
            self.check.seen,
        )
        names = {schema.paths[i][0] for i in self._leaves}
        if not all(_is_exact(self._storage, x, engine.config.view.sparse_fields) for x in names):
            return np.False_
        index: PyTree = Index(np.arange(len(t), dtype=np.int32), t)
        batch = engine.get(self._owner.states[self._source], index, Steps())
        found, fields, leaves = (
            wanted & np.asarray(batch.valid),
            children(batch.data)[0],
            dict[int, Array](),
        )
        for name in names:
            numbers, values = map(jax.tree.leaves, (schema.numbered[name], fields[name]))
            leaves.update(zip(numbers, values, strict=True))
        ahead = [
            np.where(found[:, None], link.ahead.words(leaves, len(t))[0], old)
            for link, old in zip(self.check.links, seen.ahead, strict=True)
        ]
        self.check.seen = seen._replace(last=np.where(found, RUNNING, seen.last), ahead=ahead)
        return found
