"""The methods of a buffer, without the state and the key."""

import os
from collections.abc import Callable, Generator, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.archive.archive import Archive
from jaxreplay._src.base import inputs
from jaxreplay._src.base.batch import Batch, Index
from jaxreplay._src.base.settings import real_number, whole_number
from jaxreplay._src.base.types import PyTree, Scalar
from jaxreplay._src.buffer import checks, summaries
from jaxreplay._src.buffer.buffer import Buffer
from jaxreplay._src.buffer.state import State
from jaxreplay._src.checkpoint import api as checkpoint
from jaxreplay._src.host import interrupts
from jaxreplay._src.sharded.sharded import Sharded, on_devices, whole
from jaxreplay._src.stateful.compiled import Writes, as_given
from jaxreplay._src.stateful.owner import Owner, refuse_transforms
from jaxreplay._src.stateful.pieces import Rows
from jaxreplay._src.stateful.prefetch import Prefetched
from jaxreplay._src.stateful.reader import Reader
from jaxreplay._src.stateful.waiting import Deadline, NotYet
from jaxreplay._src.stateful.writer import Writer
from jaxreplay._src.views.base import View


class Stateful:
    """Owns a state and a random key, and has the buffer's methods without those two arguments.

    Every write is in place, and any number of threads may call it. After an error or a Ctrl-C the
    state is whole. Only a write that fails on the device, as when a host callback in it raises,
    loses it, and every later call then says so. NumPy arguments may be changed as soon as a call
    returns. Where a method takes `wait`, it waits for other threads if that is true, and raises
    `TimeoutError` after `timeout` seconds; a `timeout` alone implies `wait`.

    Args:
      buffer: a `Buffer`, or a `Sharded` one.
      state: its state, which the first write donates: don't use it again.
      seed: the seed of all draws.
      samples_per_step: the most rows that `sample` may give for each step that is added. The
        steps that `state` already holds don't count.
      archive: an `Archive`, which is given every step before it can be overwritten. Call `close`,
        or use `with`, to give it the last ones.

    >>> buffer = jaxreplay.Buffer(1000)
    >>> replay = jaxreplay.Stateful(buffer, buffer.init({"x": 0}))
    >>> replay.add({"x": 7})
    >>> replay.sample(2).data
    {'x': Array([7, 7], dtype=int32)}
    """

    @interrupts.held
    def __init__(
        self,
        buffer: Buffer | Sharded,
        state: State,
        seed: int = 0,
        *,
        samples_per_step: float | None = None,
        archive: Archive | None = None,
    ):
        self._buffer, self._whole = buffer, whole(buffer)
        buffer._check(state)
        if not isinstance(archive, Archive | None):
            raise ValueError(f"`archive` must be an `Archive(directory)`, got {archive!r}.")
        self._schema = state.schema
        self._owner = Owner(buffer, on_devices(buffer, state), archive)
        self._writer = Writer(self._owner)
        self._reader = Reader(self._owner, seed, samples_per_step)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @interrupts.held
    def close(self) -> None:
        """Makes waiting calls raise. Gives an archive its last steps, and closes it."""
        self._owner.close()

    @property
    def state(self) -> State:
        """A copy of the state, which later writes leave alone."""
        return self._read(lambda state: jax.tree.map(jnp.copy, as_given(state)))

    @interrupts.held
    def _read(self, method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        with self._owner:
            return method(self._owner.state, *args, **options)

    @interrupts.held
    def apply(self, fn: Callable[..., tuple[State, Any]], *args: Any) -> Any:
        """Runs `fn(state, *args) -> (state, out)`, jitted, in place and locked. Gives `out`.

        Pass the same function each time, or it is compiled anew. Its draws don't count towards
        `samples_per_step`. A callback in `fn` that raises loses the state, which is in use by then.
        """
        owner, args = self._owner, jax.tree.map(inputs.detached, args)
        with owner:
            owner.before_adding(owner.room + 1)
            out = owner.change(owner.programs.apply, fn, *args)
            owner.catch_up_archive()
            return out

    @interrupts.held
    def add(
        self,
        step: PyTree,
        *,
        mask: Any = None,
        truncate: Any = None,
        priority: Any = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> None:
        """As `Buffer.add`. With `overwrite=False`, it can wait until every env has room."""
        rows = inputs.write(self._schema, step, self._whole._envs, mask, truncate, priority)
        self._writer.add(Rows(*rows), Deadline(self._owner, wait, timeout))

    @interrupts.held
    def extend(
        self,
        steps: PyTree,
        *,
        mask: Any = None,
        truncate: Any = None,
        priority: Any = None,
        wait: bool = False,
        timeout: float | None = None,
    ) -> None:
        """As `Buffer.extend`, with few compilations however the length varies.

        With `overwrite=False`, it can wait, adding rows as room is made for them.
        """
        lead = (inputs.num_steps(self._schema, steps), *self._whole._envs)
        rows = inputs.write(self._schema, steps, lead, mask, truncate, priority)
        self._writer.extend(Rows(*rows), lead, Deadline(self._owner, wait, timeout))

    @interrupts.held
    def truncate(self, mask: Any = None) -> None:
        """As `Buffer.truncate`."""
        self._writer.truncate(inputs.optional_flag("mask", mask, self._whole._envs, or_scalar=True))

    @interrupts.held
    def sample(
        self,
        batch_size: int,
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        view: View | None = None,
        min_items: int = 1,
        wait: bool = False,
        timeout: float | None = None,
    ) -> Batch:
        """As `Buffer.sample`, but it raises `RuntimeError`, or waits, if it can't fill the batch.

        That is so with fewer than `min_items` items, and beyond `samples_per_step`.
        """
        attempt = self._reader.sampler(batch_size, beta, replace, view, min_items)
        return Deadline(self._owner, wait, timeout).retry(attempt)

    @interrupts.held
    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 2,
        beta: Scalar | None = None,
        replace: bool = True,
        view: View | None = None,
        min_items: int = 1,
        timeout: float | None = None,
    ) -> Generator[Batch, None, None]:
        """Endless batches, as from `sample(wait=True)`, drawn by a thread up to `prefetch` ahead.

        They may therefore predate the latest priority updates, and count as drawn in a checkpoint.
        `timeout` limits each wait for the next one. `close()` ends the thread.
        """
        attempt = self._reader.sampler(batch_size, beta, replace, view, min_items)
        ahead = whole_number("prefetch", prefetch)
        timeout = None if timeout is None else real_number("timeout", timeout)
        with self._owner:
            return Prefetched(self._owner, attempt, ahead, timeout)

    def get(self, index: Index, *, view: View | None = None) -> Batch:
        """As `Buffer.get`."""
        return self._read(self._buffer.get, index, view=view)

    @interrupts.held
    def update_priorities(self, index: Index, priority: Any, *, mask: Any = None) -> None:
        """As `Buffer.update_priorities`. Items that were overwritten meanwhile are skipped."""
        index, priority, mask = inputs.update(index, priority, mask)
        refuse_transforms()  # Before its tracers can reach NumPy.
        place = (index.env, index.t)
        env, t = map(np.asarray, place) if isinstance(priority, np.ndarray) else place
        with self._owner:
            if self._whole.sampler.uses_priorities:
                self._owner.write(Writes(update=(env, t, priority, mask)))

    @interrupts.held
    def write_back(self, index: Index, values: Mapping[str, PyTree], *, mask: Any = None) -> None:
        """As `Buffer.write_back`. An archive keeps the values as they were added."""
        index = inputs.index(index)
        with self._owner:
            checked = checks.written_back(
                self._whole._parts, self._owner.state, values, mask, len(index.t)
            )
            self._owner.catch_up_archive()
            self._owner.change(self._owner.programs.write_back, index, *checked)

    @interrupts.held
    def pop(self, *, wait: bool = False, timeout: float | None = None) -> Batch:
        """As `Buffer.pop`. An env with no item gives an invalid row. It can wait for an item."""
        owner, deadline = self._owner, Deadline(self._owner, wait, timeout)

        def num_steps() -> int:
            return int(self._buffer.stats(owner.state)["num_steps"])

        def attempt() -> Batch:
            owner.catch_up_archive()
            before = num_steps() if deadline.waits else 0
            # With no item, steps may still be freed. Only then is there reason to wake others.
            batch = owner.change(owner.programs.pop, notify=not deadline.waits)
            if deadline.waits and num_steps() < before:
                owner.lock.notify_all()
            if deadline.waits and not batch.valid.any():
                raise NotYet("The buffer holds no item.")
            return batch

        return deadline.retry(attempt)

    @interrupts.held
    def epoch(self, batch_size: int, i: int) -> Batch:
        """As `Buffer.epoch`. Asking for batch 0 begins a pass in a new order."""
        with self._owner:
            return self._reader.epoch(batch_size, i)

    def span(self) -> tuple[jax.Array, jax.Array]:
        """As `Buffer.span`."""
        return self._read(self._buffer.span)

    def num_items(self) -> jax.Array:
        """As `Buffer.num_items`."""
        return self._read(self._buffer.num_items)

    def can_sample(self, min_items: int = 1) -> jax.Array:
        """As `Buffer.can_sample`."""
        return self._read(self._buffer.can_sample, min_items)

    def stats(self) -> dict[str, jax.Array]:
        """As `Buffer.stats`."""
        return self._read(self._buffer.stats)

    def episode_stats(self, last: int | None = None) -> dict[str, jax.Array]:
        """As `Buffer.episode_stats`."""
        return self._read(self._buffer.episode_stats, last)

    def spec(self, example: PyTree, batch_size: int) -> summaries.Spec:
        """As `Buffer.spec`."""
        return self._buffer.spec(example, batch_size)

    @interrupts.held
    def save(self, path: str | os.PathLike[str]) -> None:
        """As `jaxreplay.save`, with the random keys too, and without a copy of the state."""
        owner = self._owner
        with owner:
            if owner.archive is not None:
                owner.catch_up_archive()
                owner.archive.flush()
            checkpoint.write(path, self._buffer, owner.state, self._reader.progress())

    @classmethod
    @interrupts.held
    def restore(
        cls,
        path: str | os.PathLike[str],
        buffer: Buffer | Sharded,
        example: PyTree,
        seed: int = 0,
        *,
        samples_per_step: float | None = None,
        archive: Archive | None = None,
        device: jax.Device | None = None,
    ) -> Self:
        """As `jaxreplay.restore`. After `Stateful.save` the draws go on, and `seed` is unused."""
        state, progress = checkpoint.read(path, buffer, example, device)
        self = cls(buffer, state, seed, samples_per_step=samples_per_step, archive=archive)
        if progress is not None:
            self._reader.resume(progress)
        return self
