"""A buffer that keeps its own state and random key, for Python loops and threads."""

import contextlib
import functools
from collections.abc import Callable, Generator, Mapping
from typing import Concatenate, ParamSpec, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.archive.archive import Archive
from jaxreplay._src.base import Array, ArrayLike, PathLike, PyTree, Scalar
from jaxreplay._src.base.jax_internals import without_mesh
from jaxreplay._src.base.settings import boolean, real_number, whole_number
from jaxreplay._src.buffer import Engine, Spec, State, checks
from jaxreplay._src.checkpoint import api as checkpoint
from jaxreplay._src.host import interrupts
from jaxreplay._src.mixture.mixture import Mixture, Replay, States, as_passed, members_of
from jaxreplay._src.stateful.actors.handle import WriterHandle
from jaxreplay._src.stateful.actors.receiver import Receiver
from jaxreplay._src.stateful.lifetime import finalize
from jaxreplay._src.stateful.owner import Owner, refuse_transforms
from jaxreplay._src.stateful.pace import Pace
from jaxreplay._src.stateful.prefetch import Prefetched
from jaxreplay._src.stateful.programs import Writes, as_given
from jaxreplay._src.stateful.sampling import Reader
from jaxreplay._src.stateful.sources import Sources
from jaxreplay._src.stateful.transfers import check_batch_device
from jaxreplay._src.stateful.waiting import Deadline
from jaxreplay._src.stateful.writer import Writer
from jaxreplay._src.steps import Batch, Index, inputs
from jaxreplay._src.steps.batch import history_of
from jaxreplay._src.views.base import View

P = ParamSpec("P")
T = TypeVar("T")


def _mesh_for(batch_device: object) -> contextlib.AbstractContextManager[None]:
    """A mesh that the learner has set is not where a state with a `batch_device` is."""
    return contextlib.nullcontext() if batch_device is None else without_mesh()


def _call(
    method: Callable[Concatenate["Stateful", P], T],
) -> Callable[Concatenate["Stateful", P], T]:
    """Defers signals until the method returns, and runs it on the state's own devices."""

    @functools.wraps(method)
    def call(self: "Stateful", /, *args: P.args, **options: P.kwargs) -> T:
        with _mesh_for(self._transfers.batch_device):
            return method(self, *args, **options)

    return interrupts.held(call)


class Stateful:
    """Owns a state and a random key, and has the buffer's methods without those two arguments.

    Every write is in place, and any number of threads may call it. An error or a Ctrl-C leaves the
    state intact. It is lost only if a write fails on the device, as when a host callback raises,
    and every later call then says so. NumPy arguments may be changed as soon as a call returns.

    Args:
      buffer: a `Buffer`, a `Sharded` or a `Mixture`. With a mixture, a method that works on one
        buffer takes that buffer's key as `source`.
      state: its state, or the mixture's dict of states. It is donated, so don't use it again.
      seed: the seed of all sampling.
      samples_per_step: a limit on the replay ratio: the most rows that `sample` may return for
        each step that is added, to any buffer. Steps that are already in `state` don't count.
      archive: an `Archive`, which gets every step before it can be overwritten, and the last
        ones on `close`, garbage collection or exit. For a mixture, a dict of archives by key.
      batch_device: the device or sharding on which batches are returned. If `init` was given a CPU
        as its `device`, replay stays in host memory.
      max_lag: with `samples_per_step`, writers wait while the learner may sample more than this
        many rows. That holds for those from `writer`, and for calls with `wait=True`.
      check_steps: compares each step whose observations are NumPy arrays with the one before,
        also in writers. It refuses a gap within an episode, where the view joins steps or a codec
        shares frames, and resets that keep turning up as steps or as `next_obs`. Turn it off if you
        mean those, as with running normalization or ale-py's life-loss episodes.

    Examples:
      >>> buffer = jaxreplay.Buffer(1000)
      >>> replay = jaxreplay.Stateful(buffer, buffer.init({"x": 0}))
      >>> replay.add({"x": 7})
      >>> replay.sample(2).data
      {'x': Array([7, 7], dtype=int32)}
    """

    @interrupts.held
    def __init__(
        self,
        buffer: Replay,
        state: State | States,
        seed: int = 0,
        *,
        samples_per_step: float | None = None,
        archive: Archive | Mapping[str, Archive] | None = None,
        batch_device: jax.Device | jax.sharding.Sharding | None = None,
        max_lag: int | None = None,
        check_steps: bool = True,
    ):
        check_batch_device(batch_device)
        check_steps = boolean("check_steps", check_steps)
        self._sources = Sources(buffer)
        members, archives = members_of(buffer, state), self._sources.archives(archive)
        for member in members:
            checks.sampler_settings(member.engine, member.state)
        with _mesh_for(batch_device):
            self._owner = owner = Owner(self._sources, members, archives, batch_device)
            self._pace = pace = Pace(owner, samples_per_step, max_lag)
            self._reader = Reader(owner, pace, seed)
        self._writers = {m.name: Writer(owner, pace, m, check_steps) for m in members}
        self._transfers = owner.transfers
        self._receiver: Receiver | None = None
        if archives:
            finalize(self, owner.finish)

    @_call
    def __repr__(self) -> str:
        """Prints the state, without copying it."""
        try:
            with self._owner.lock:  # Entering the owner would use up a writer's error.
                refuse_transforms()
                return f"Stateful with {as_passed(self._sources.replay, self._owner.states)!r}"
        except (RuntimeError, ValueError) as error:  # A debugger must be able to show it anyway.
            return f"Stateful ({error})"

    def __enter__(self) -> Self:
        self._owner.is_closed = self._owner.refuses_steps
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @_call
    def close(self) -> None:
        """Makes waiting calls and writers raise, and closes the archive after the last steps."""
        refuse_transforms()
        if self._owner.is_forked_copy:  # The archives and the writers are the parent's.
            return
        receiver = self._receiver
        try:
            self._owner.close()
        finally:
            if receiver is not None:
                receiver.stop()

    def _catch_up(self) -> None:
        """Adds the steps that writers have sent. Hold the lock to call it."""
        if self._receiver is not None:
            self._receiver.catch_up()

    @_call
    def writer(self, envs: range | int, *, source: str | None = None) -> WriterHandle:
        """Makes a handle through which another process on this machine adds steps to some envs.

        That process starts no JAX backend. When it closes the handle, ends or is killed, its
        unfinished episodes end as truncated, and its envs are free for another writer.

        Args:
          envs: a range of envs, or one env, whose steps then have no env axis.
          source: with a mixture, the buffer's key.

        Returns:
          A picklable object with `add`, `extend`, `truncate` and `close`, which take the arguments
            of `Buffer`'s methods of those names, without `state`. They wait while too many steps
            are on their way, and raise `RuntimeError` once this `Stateful` is closed or gone.
        """
        with self._owner:
            if self._receiver is None or self._receiver.is_stopped:
                self._receiver = Receiver(self._owner, self._pace, self._writers)
                finalize(self, self._receiver.finish)
            self._owner.is_closed = self._owner.refuses_steps
            return self._receiver.new_handle(self._sources.one(source), envs)

    @property
    @_call
    def state(self) -> PyTree:
        """A copy of the state, or of a mixture's dict of states. Later writes don't change it."""
        with self._owner:
            self._catch_up()
            copies = jax.tree.map(jnp.copy, as_given(self._owner.states))
        return as_passed(self._sources.replay, copies)

    @_call
    def _read(self, source: str | None, method: str, *args: object, **options: object) -> PyTree:
        """Calls a method of one buffer, or with None of all together, that changes nothing."""
        with self._owner:
            self._catch_up()
            replay, state = self._sources.choose(source, self._owner.states)
            return getattr(replay, method)(state, *args, **options)

    def _read_at(self, index: Index, source: str | None, method: str, **options: object) -> PyTree:
        """Like `_read`, for a method that returns a row for each row of `index`."""
        index, options = self._transfers.to_state((index, options))
        indices = self._sources.indices(index, source)
        self._transfers.check_rows("index", len(next(iter(indices.values())).t))
        found = self._read(source, method, index if source is None else indices[source], **options)
        return self._transfers.to_learner(found)

    @_call
    def apply(self, fn: Callable[..., tuple[PyTree, T]], *args: PyTree) -> T:
        """Runs your own function on the state: jitted, in place, and with other threads kept out.

        Its sampling doesn't count towards `samples_per_step`. If a host callback in it raises,
        the state is lost.

        Args:
          fn: `fn(state, *args)` returns `(state, out)`. With a mixture, `state` is the dict of
            states. Pass the same function each time, or it is compiled again.
          *args: pytrees of arrays.

        Returns:
          `out`.

        Raises:
          RuntimeError: if `fn` overwrote steps that an archive never got. The rest are archived.
        """
        owner, args = self._owner, jax.tree.map(inputs.detached, args)
        if self._transfers.batch_device is not None:
            args = self._transfers.to_state(args)
        with owner:
            self._catch_up()
            for source, room in owner.room.items():  # `fn` may add any number of steps.
                owner.before_adding(source, room + 1)
                if guard := self._writers[source].guard:
                    guard.has_missed_steps = True
            out = owner.change(owner.programs.apply, fn, *args)
            try:
                owner.catch_up_archives()
            except Exception as error:
                most = min(owner.room[source] for source in owner.archives)
                error.add_note(
                    f"`fn` has run, and its changes are kept. An archive is sure to get {most} "
                    "new steps of each env from one `apply`."
                )
                raise
            return out

    @_call
    def add(
        self,
        step: PyTree,
        *,
        mask: ArrayLike | None = None,
        truncate: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        wait: bool = False,
        timeout: float | None = None,
        source: str | None = None,
    ) -> None:
        """Adds one step for each env.

        Args:
          step: as in `Buffer.add`.
          mask: as in `Buffer.add`.
          truncate: as in `Buffer.add`.
          priority: as in `Buffer.add`.
          wait: with `overwrite=False`, waits until other threads have made room in every env.
            With `max_lag`, waits until the learner has caught up.
          timeout: the seconds to wait before raising `TimeoutError`. It implies `wait`.
          source: with a mixture, the buffer's key.

        Raises:
          RuntimeError: with `overwrite=False`, if any env has no room. Nothing is added then.
        """
        writer = self._writers[self._sources.one(source)]
        writer.add(step, (mask, truncate, priority), Deadline(self._owner, wait, timeout))

    @_call
    def extend(
        self,
        steps: PyTree,
        *,
        mask: ArrayLike | None = None,
        truncate: ArrayLike | None = None,
        priority: ArrayLike | None = None,
        wait: bool = False,
        timeout: float | None = None,
        source: str | None = None,
    ) -> None:
        """Adds `T` steps for each env. It compiles only a few times, however much `T` varies.

        Args:
          steps: as in `Buffer.extend`.
          mask: as in `Buffer.extend`.
          truncate: as in `Buffer.extend`.
          priority: as in `Buffer.extend`.
          wait: with `overwrite=False`, adds the steps as other threads make room for them.
            With `max_lag`, first waits until the learner has caught up.
          timeout: as in `add`.
          source: with a mixture, the buffer's key.

        Raises:
          RuntimeError: with `overwrite=False`, at the first row for which any env has no room. It
            says how many rows were added before that one.
        """
        writer = self._writers[self._sources.one(source)]
        writer.extend(steps, (mask, truncate, priority), Deadline(self._owner, wait, timeout))

    @_call
    def truncate(self, mask: ArrayLike | None = None, *, source: str | None = None) -> None:
        """Ends unfinished episodes now, as truncated.

        Args:
          mask: as in `Buffer.truncate`.
          source: with a mixture, the buffer's key.
        """
        self._writers[self._sources.one(source)].truncate(mask)

    @_call
    def clear(self, mask: ArrayLike | None = None, *, source: str | None = None) -> None:
        """Empties envs, and ends their episodes. An archive gets their steps first.

        Args:
          mask: as in `Buffer.clear`.
          source: with a mixture, the buffer's key.
        """
        owner, name = self._owner, self._sources.one(source)
        mask = inputs.optional_flag("mask", mask, owner.engines[name].env_shape, or_scalar=True)
        with owner:
            self._catch_up()
            owner.catch_up_archive(name)
            owner.change(owner.programs.edit, name, "clear", self._transfers.to_state(mask))

    @_call
    def sample(
        self,
        batch_size: int,
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        view: View | None = None,
        last: int | None = None,
        min_items: int = 1,
        wait: bool = False,
        timeout: float | None = None,
        source: str | None = None,
    ) -> Batch:
        """Samples a batch in which every row is valid.

        Args:
          batch_size: as in `Buffer.sample`.
          beta: as in `Buffer.sample`.
          replace: as in `Buffer.sample`.
          view: as in `Buffer.sample`.
          last: as in `Buffer.sample`.
          min_items: the fewest drawable items that the buffer must hold, whatever `last` is.
          wait: waits for other threads to add steps, instead of raising.
          timeout: as in `add`.
          source: one buffer of a mixture to sample from. By default, the whole mixture.

        Returns:
          A `Batch`.

        Raises:
          RuntimeError: if there are too few items, or `samples_per_step` doesn't allow the batch.
        """
        request = checks.request(batch_size, replace, beta, view, last)
        attempt = self._reader.sampler(self._sources.one_or_all(source), request, min_items)
        return self._transfers.to_learner(Deadline(self._owner, wait, timeout).retry(attempt))

    @_call
    def batches(
        self,
        batch_size: int,
        *,
        prefetch: int = 2,
        beta: Scalar | None = None,
        replace: bool = True,
        view: View | None = None,
        last: int | None = None,
        min_items: int = 1,
        timeout: float | None = None,
        source: str | None = None,
    ) -> Generator[Batch, None, None]:
        """Samples batches ahead of time in a thread, as `sample(wait=True)` would.

        That includes the transfer to `batch_device`. A prefetched batch may predate the latest
        priority updates, and a checkpoint counts it as sampled.

        Args:
          batch_size: as in `sample`.
          prefetch: the most batches to sample before they are asked for.
          beta: as in `sample`.
          replace: as in `sample`.
          view: as in `sample`.
          last: as in `sample`.
          min_items: as in `sample`.
          timeout: the seconds to wait for each batch before raising `TimeoutError`.
          source: as in `sample`.

        Returns:
          An endless generator of batches. Its `close()` ends the thread.
        """
        request = checks.request(batch_size, replace, beta, view, last)
        attempt = self._reader.sampler(self._sources.one_or_all(source), request, min_items)
        ahead = whole_number("prefetch", prefetch)
        timeout = None if timeout is None else real_number("timeout", timeout)
        with self._owner:
            return Prefetched(self._owner, attempt, ahead, timeout)

    @_call
    def get(self, index: Index, *, view: View | None = None, source: str | None = None) -> Batch:
        """Reads the items at an index.

        Args:
          index: as in `Buffer.get`.
          view: as in `Buffer.get`.
          source: one buffer of a mixture to read from. By default, the whole mixture.

        Returns:
          A `Batch`.
        """
        return self._read_at(index, source, "get", view=view)

    @_call
    def update_priorities(
        self,
        index: Index,
        priority: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        source: str | None = None,
    ) -> None:
        """Sets the priorities of items. Those that were overwritten meanwhile are skipped.

        Args:
          index: as in `Buffer.update_priorities`.
          priority: as in `Buffer.update_priorities`.
          mask: as in `Buffer.update_priorities`.
          source: one buffer of a mixture to update. It is needed if `index` has no `source`.
        """
        refuse_transforms()  # Before any tracers can reach NumPy.
        updates, (index, priority, mask) = {}, self._transfers.to_state((index, priority, mask))
        for name, rows in self._sources.indices(index, source).items():
            values, flags = inputs.update(rows, priority, mask)
            place = (rows.env, rows.t)
            env, t = map(np.asarray, place) if isinstance(values, np.ndarray) else place
            if self._owner.engines[name].config.sampler.takes_priorities:
                updates[name] = env, t, values, flags
        with self._owner:
            if updates:
                self._owner.write(Writes(updates, {}))

    @_call
    def refresh_priorities(self, *, source: str | None = None) -> None:
        """Works out all masses again, as `Buffer.refresh_priorities` does.

        It uses the `alpha` and `eps` of this `Stateful`'s own buffer, also after annealing. For
        others, call that method of another buffer, through `apply`.

        Args:
          source: one buffer of a mixture. By default, all of them.
        """
        owner = self._owner
        names = self._sources.buffers if source is None else [self._sources.one(source)]
        with owner:
            for name in names:
                owner.change(owner.programs.edit, name, "refresh_priorities")

    @_call
    def write_back(
        self,
        index: Index,
        values: Mapping[str, PyTree],
        *,
        mask: ArrayLike | None = None,
        source: str | None = None,
    ) -> None:
        """Overwrites fields of stored steps. An archive keeps the values as they were added.

        Args:
          index: as in `Buffer.write_back`.
          values: as in `Buffer.write_back`.
          mask: as in `Buffer.write_back`.
          source: one buffer of a mixture to write to. It is needed if `index` has no `source`.
        """
        history = history_of(index)
        index, values, mask = self._transfers.to_state((index, values, mask))
        owner, indices = self._owner, self._sources.indices(index, source)
        with owner:
            checked = {
                n: checks.written_back(
                    owner.engines[n], owner.states[n], values, mask, len(rows.t), history
                )
                for n, rows in indices.items()
            }
            for name in indices:
                owner.catch_up_archive(name)
            for name, rows in indices.items():
                owner.change(owner.programs.edit, name, "write_back", rows, *checked[name])

    @_call
    def pop(
        self, *, wait: bool = False, timeout: float | None = None, source: str | None = None
    ) -> Batch:
        """Removes each env's oldest item, as `Buffer.pop` does.

        Args:
          wait: waits until at least one env has an item.
          timeout: as in `add`.
          source: with a mixture, the buffer's key.

        Returns:
          A `Batch` with one row for each env, invalid if that has no item.
        """
        writer = self._writers[self._sources.one(source)]
        return self._transfers.to_learner(writer.pop(Deadline(self._owner, wait, timeout)))

    @_call
    def epoch(self, batch_size: int, i: int, *, source: str | None = None) -> Batch:
        """Reads one minibatch of a shuffled pass over all the items.

        Args:
          batch_size: as in `Buffer.epoch`.
          i: which minibatch. Asking for 0 begins a pass in a new order.
          source: with a mixture, the buffer's key.

        Returns:
          A `Batch`. Rows past the last item are invalid.
        """
        with self._owner:
            batch = self._reader.epoch(self._sources.one(source), batch_size, i)
        return self._transfers.to_learner(batch)

    def span(self, *, source: str | None = None) -> tuple[Array, Array]:
        """Finds the range of time steps that each env has stored.

        Args:
          source: with a mixture, the buffer's key.

        Returns:
          `(oldest, end)`, as from `Buffer.span`.
        """
        return self._read(self._sources.one(source), "span")

    @_call
    def episode_span(
        self, index: Index, *, source: str | None = None
    ) -> tuple[Array, Array, Array]:
        """Finds the stored part of the episode that each step is in.

        Args:
          index: as in `Buffer.episode_span`.
          source: one buffer of a mixture to look in. By default, the whole mixture.

        Returns:
          `(first, last, ended)`, as from `Buffer.episode_span`, on `batch_device` if there is one.
        """
        return self._read_at(index, source, "episode_span")

    def num_items(self, *, source: str | None = None) -> Array:
        """Counts the drawable items.

        Args:
          source: one buffer of a mixture. By default, all of them.

        Returns:
          An int32 scalar.
        """
        return self._read(source, "num_items")

    @_call
    def can_sample(self, min_items: int = 1, *, source: str | None = None) -> Array:
        """Tests whether enough items are drawable.

        Args:
          min_items: how many are enough.
          source: one buffer of a mixture. By default, all of them together. With `shares`, only
            those that have a share count, and none of them may be empty.

        Returns:
          A bool scalar.
        """
        needs = self._sources.needs(source, 1, replace=True)
        least = checks.min_items(min_items, self._reader.most_items(needs))
        is_pool = source is None and isinstance(self._sources.replay, Mixture)
        with self._owner:
            self._catch_up()
            enough = self._reader.can_sample(needs, least, is_pool and not any(needs.values()))
            if self._pace.has_lag and not enough:
                self._pace.note_too_few_steps()
        return enough

    def stats(self, *, source: str | None = None) -> dict[str, Array]:
        """Counts what the buffer holds, and what has gone wrong.

        Args:
          source: with a mixture, the buffer's key.

        Returns:
          A dict, as from `Buffer.stats`.
        """
        return self._read(self._sources.one(source), "stats")

    def episode_stats(
        self, last: int | None = None, *, source: str | None = None
    ) -> dict[str, PyTree]:
        """Summarizes the returns and lengths of the finished episodes that are fully stored.

        Args:
          last: as in `Buffer.episode_stats`.
          source: with a mixture, the buffer's key.

        Returns:
          A dict, as from `Buffer.episode_stats`.
        """
        return self._read(self._sources.one(source), "episode_stats", last)

    def spec(self, example: PyTree, batch_size: int, *, source: str | None = None) -> Spec:
        """Works out shapes, dtypes and memory use, without allocating anything.

        Args:
          example: as in `Buffer.spec`.
          batch_size: as in `Buffer.spec`.
          source: with a mixture, the buffer's key.

        Returns:
          What `Buffer.spec` returns.
        """
        return self._sources.buffers[self._sources.one(source)].spec(example, batch_size)

    @_call
    def save(self, path: PathLike) -> None:
        """Writes a checkpoint with the random keys in it, without copying the state.

        Args:
          path: as in `jaxreplay.save`.
        """
        owner, replay = self._owner, self._sources.replay
        with owner:
            self._catch_up()
            owner.flush_archives()
            checkpoint.write(path, replay, as_passed(replay, owner.states), self._reader.progress())

    @classmethod
    @interrupts.held
    def restore(
        cls,
        path: PathLike,
        buffer: Replay,
        example: PyTree,
        seed: int | None = None,
        *,
        samples_per_step: float | None = None,
        archive: Archive | Mapping[str, Archive] | None = None,
        device: jax.Device | None = None,
        batch_device: jax.Device | jax.sharding.Sharding | None = None,
        max_lag: int | None = None,
        keep_newest: bool = False,
        continue_episodes: bool = False,
        check_steps: bool = True,
    ) -> Self:
        """Reads a checkpoint. After `Stateful.save`, the random keys go on where they stopped.

        Args:
          path: as in `jaxreplay.restore`.
          buffer: as in `jaxreplay.restore`.
          example: as in `jaxreplay.restore`.
          seed: by default the saved one, or 0 if there is none. Any other starts new random keys.
          samples_per_step: as in `Stateful`.
          archive: as in `Stateful`.
          device: as in `jaxreplay.restore`.
          batch_device: as in `Stateful`.
          max_lag: as in `Stateful`.
          keep_newest: as in `jaxreplay.restore`.
          continue_episodes: as in `jaxreplay.restore`.
          check_steps: as in `Stateful`.

        Returns:
          A new `Stateful`.
        """
        check_batch_device(batch_device)  # Before what may be a long read.
        state, progress = checkpoint.read(
            path, buffer, example, device, keep_newest, continue_episodes
        )
        self = cls(
            buffer,
            state,
            0 if seed is None else seed,
            samples_per_step=samples_per_step,
            archive=archive,
            batch_device=batch_device,
            max_lag=max_lag,
            check_steps=check_steps,
        )
        if progress is not None:
            with _mesh_for(batch_device):
                self._reader.resume(progress, seed is not None)
        return self


@interrupts.held
def read_state(replay: Stateful, reader: Callable[[Engine, State], T]) -> T:
    """Calls `reader` on the state of a single buffer, under the lock and without a copy."""
    if isinstance(replay._sources.replay, Mixture):
        raise ValueError(
            "This `Stateful` holds a `Mixture`. Pass one of its buffers, and `replay.state[key]`."
        )
    owner, source = replay._owner, replay._sources.one(None)
    with _mesh_for(owner.transfers.batch_device), owner:
        return reader(owner.engines[source], owner.states[source])
