"""A buffer that keeps its own state and random key, for Python loops and threads."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Generator, Mapping
from typing import Concatenate, ParamSpec, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.archive.archive import Archive
from jaxreplay._src.base import Array, ArrayLike, PathLike, PyTree, Scalar
from jaxreplay._src.base.display import Row, Summarized, nested
from jaxreplay._src.base.jax_internals import is_inside_transform, without_mesh
from jaxreplay._src.base.settings import boolean, real_number, whole_number
from jaxreplay._src.buffer import Buffer, Sharded, Spec, State, checks, writing
from jaxreplay._src.checkpoint import api as checkpoint
from jaxreplay._src.checkpoint.api import RestoreOptions
from jaxreplay._src.host import interrupts
from jaxreplay._src.host.finalizers import finalize
from jaxreplay._src.mixture.mixture import Replay, States, as_passed, members_of
from jaxreplay._src.stateful.actors.handle import WriterHandle
from jaxreplay._src.stateful.actors.receiver import Receiver
from jaxreplay._src.stateful.archiver import Archiver
from jaxreplay._src.stateful.lifetime import Lifetime
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.stateful.pace import Pace
from jaxreplay._src.stateful.prefetch import Prefetched
from jaxreplay._src.stateful.programs import as_given
from jaxreplay._src.stateful.restoring import replace_states
from jaxreplay._src.stateful.sampling import Sampling
from jaxreplay._src.stateful.sources import Sources
from jaxreplay._src.stateful.staging import CopiedUpdate, Update, Writes
from jaxreplay._src.stateful.transfers import check_batch_device
from jaxreplay._src.stateful.waiting import Deadline
from jaxreplay._src.stateful.writer import Writer
from jaxreplay._src.steps import Batch, Index, inputs
from jaxreplay._src.views.base import View

P = ParamSpec("P")
T = TypeVar("T")
StateFunction = Callable[[Buffer | Sharded, State], T]

# A call made while tracing would run once, and not each time that the compiled code does.
_IS_TRACED = (
    "A `Stateful` can't be called inside `jit`, `scan` or another transform. Call the buffer's own "
    "methods there, in a function that you pass to `Stateful.apply`."
)


def _mesh_for(batch_device: object) -> contextlib.AbstractContextManager[None]:
    """A mesh that the learner has set is not where a state with a `batch_device` is."""
    return contextlib.nullcontext() if batch_device is None else without_mesh()


def _call(
    method: Callable[Concatenate[Stateful, P], T],
) -> Callable[Concatenate[Stateful, P], T]:
    """Defers signals until the method returns, and runs it on the state's own devices."""

    @functools.wraps(method)
    def call(self: Stateful, /, *args: P.args, **options: P.kwargs) -> T:
        if is_inside_transform():
            raise ValueError(_IS_TRACED)
        if self._transfers.batch_device is None:
            return method(self, *args, **options)
        with without_mesh():
            return method(self, *args, **options)

    return interrupts.held(call)


class Stateful(Summarized):
    """Owns a state and a random key, and has the buffer's methods without those two arguments.

    Every write is in place, and any number of threads may call it. An error or a Ctrl-C leaves the
    state intact. It is lost only if a write fails on the device, as when a host callback raises,
    and every later call then says so. NumPy arguments may be changed as soon as a call returns.

    A method that can `wait` for other threads also takes a `timeout` in seconds, which implies
    `wait`, and then raises `TimeoutError`. `len(replay)` is `num_items()` as an int, but even an
    empty one is true.

    Args:
      buffer: a `Buffer`, a `Sharded` or a `Mixture`. With a mixture, `source` is the key of the
        buffer that a call is for. Without it, the methods that `Mixture` has work on the whole, as
        do `batches` and `refresh_priorities`.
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
        members = members_of(buffer, state)
        self._sources = sources = Sources(buffer, members)
        archives = sources.archives(archive)
        if is_inside_transform():
            raise ValueError(_IS_TRACED)
        if len({id(member.state.small_array) for member in members}) < len(members):
            raise ValueError("Two buffers were given the same state. Call `init` once for each.")
        for member in members:
            checks.sampler_settings(member.engine, member.state)
        with _mesh_for(batch_device):
            self._owner = owner = Owner(sources, members, batch_device)
            self._transfers, self._pace = owner.transfers, Pace(owner, samples_per_step, max_lag)
            self._sampling = Sampling(owner, self._pace, seed)
            self._archiver = archiver = Archiver(owner, archives)
            self._lifetime = lifetime = Lifetime(owner, archiver)
        shared = owner, self._pace, archiver, check_steps, lifetime.catch_up
        self._writers = {name: Writer(name, *shared) for name in sources.buffers}
        if archives:
            finalize(self, lifetime.finish)

    @_call
    def _summary_of_states(self) -> list[Row]:
        with self._owner.lock:  # Entering the owner would use up a writer's error.
            states = self._owner.states.items()
            return [row for n, x in states for row in nested(f"state[{n!r}]" if n else "state", x)]

    def _summary(self) -> tuple[str, list[Row]]:
        title, rows = self._sources.replay._summary()
        try:
            return f"Stateful {title}", rows + self._summary_of_states()
        except (RuntimeError, ValueError) as error:  # A debugger must be able to show it anyway.
            return f"Stateful {title}", [*rows, ("state", str(error))]

    def __enter__(self) -> Self:
        self._owner.is_closed = self._archiver.refuses_steps
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __len__(self) -> int:
        return int(self.num_items())

    def __bool__(self) -> bool:
        return True  # Otherwise `if replay:` would skip the first `add`, and so all the others.

    @_call
    def close(self) -> None:
        """Makes waiting calls and writers raise, and closes the archive after the last steps."""
        if not self._owner.is_forked_copy:  # Otherwise the archives and writers are the parent's.
            self._lifetime.close()

    @_call
    def writer(self, envs: range | int, *, source: str | None = None) -> WriterHandle:
        """Makes a handle through which another process on this machine adds steps to some envs.

        That process starts no JAX backend. When it closes the handle, ends or is killed, its
        unfinished episodes end as truncated, and its envs are free for another writer.

        `envs` is a range of envs, or one env, whose steps then have no env axis. The handle can be
        pickled. Its `add`, `extend` and `truncate` are `Buffer`'s, without `state`. They wait while
        too many steps are on their way, and raise `RuntimeError` once this `Stateful` is closed or
        gone. Its `close` waits until every step is in the buffer.
        """
        with self._owner:
            if (receiver := self._lifetime.receiver) is None or receiver.is_stopped:
                receiver = Receiver(self._owner, self._pace, self._writers)
                self._lifetime.receiver = receiver
                finalize(self, self._lifetime.finish)
            self._owner.is_closed = self._archiver.refuses_steps
            return receiver.new_handle(self._sources.one(source), envs)

    @property
    @_call
    def state(self) -> PyTree:
        """A copy of the state, or of a mixture's dict of states. Later writes don't change it."""
        with self._owner:
            self._lifetime.catch_up()
            copies = jax.tree.map(jnp.copy, as_given(self._owner.states))
        return as_passed(self._sources.replay, copies)

    @_call
    def _read(self, source: str | None, method: str, *args: object, **options: object) -> PyTree:
        """Calls a method of one buffer, or with None of all together, that changes nothing."""
        with self._owner:
            self._lifetime.catch_up()
            sources, states = self._sources, self._owner.states
            replay = sources.replay if source is None else sources.buffers[sources.one(source)]
            state = as_passed(replay, states) if source is None else states[source]
            return getattr(replay, method)(state, *args, **options)

    def _read_at(self, index: Index, source: str | None, method: str, **options: object) -> PyTree:
        """Like `_read`, for a method that returns a row for each row of `index`."""
        index, options = self._transfers.to_state((index, options))
        if source is not None and getattr(index, "source", None) is not None:
            index = self._sources.indices(index, source)[source]
        found = self._read(source, method, index, **options)
        self._transfers.check_rows("index", len(jax.tree.leaves(found)[0]))
        return self._transfers.to_learner(found)

    @_call
    def apply(self, fn: Callable[..., tuple[PyTree, T]], *args: PyTree) -> T:
        """Runs your own function on the state: jitted, in place, and with other threads kept out.

        `fn(state, *args)` returns `(state, out)`, and `out` is returned. `args` are pytrees of
        arrays, and a mixture's `state` is its dict. Pass the same function each time, or it is
        compiled again. Its sampling doesn't count towards `samples_per_step`. If a host callback in
        it raises, the state is lost. If it overwrites steps that an archive never got, the rest are
        archived, and then this raises `RuntimeError`.
        """
        owner, archiver, args = self._owner, self._archiver, jax.tree.map(inputs.detached, args)
        if self._transfers.batch_device is not None:
            args = self._transfers.to_state(args)
        with owner:
            self._lifetime.catch_up()
            for writer in self._writers.values():  # `fn` may add any number of steps.
                writer.before_adding(writer.most_rows + 1)
                if writer.guard:
                    writer.guard.has_missed_steps = True
            out = owner.change(owner.programs.apply, fn, *args)
            try:
                archiver.for_each(archiver.catch_up)
            except Exception as error:
                most = min(archiver.room.values())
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
        """Adds one step for each env, as `Buffer.add` does.

        With `overwrite=False`, it raises `RuntimeError` and adds nothing if any env has no room.
        `wait` waits for that room instead and, with `max_lag`, until the learner has caught up.
        """
        writer = self._writers[self._sources.one(source)]
        rows = inputs.rows(writer.schema, step, writer.engine.env_shape, mask, truncate, priority)
        writer.add(self._transfers.to_state(rows), Deadline(self._owner, wait, timeout))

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
        """As `Buffer.extend`. It compiles only a few times, however much `T` varies.

        With `overwrite=False`, it raises `RuntimeError` at the first row for which any env has no
        room, and says how many were added. `wait` adds the rest as other threads make room. With
        `max_lag`, it first waits until the learner has caught up.
        """
        writer = self._writers[self._sources.one(source)]
        lead = (inputs.num_steps(writer.schema, steps), *writer.engine.env_shape)
        rows = inputs.rows(writer.schema, steps, lead, mask, truncate, priority)
        writer.extend(self._transfers.to_state(rows), Deadline(self._owner, wait, timeout))

    @_call
    def truncate(self, mask: ArrayLike | None = None, *, source: str | None = None) -> None:
        """Ends unfinished episodes now, as `Buffer.truncate` does."""
        writer = self._writers[self._sources.one(source)]
        writer.truncate(self._transfers.to_state(inputs.any_mask(mask, writer.engine.env_shape)))

    @_call
    def clear(self, mask: ArrayLike | None = None, *, source: str | None = None) -> None:
        """Empties envs, as `Buffer.clear` does. An archive gets their steps first."""
        name = self._sources.one(source)
        mask = inputs.any_mask(mask, self._sources.engines[name].env_shape)
        with self._owner:
            self._lifetime.catch_up()
            self._archiver.catch_up(name)
            self._owner.edit(name, writing.clear, self._transfers.to_state(mask))

    @_call
    def sample(
        self,
        batch_size: int,
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        view: View | None = None,
        last: int | None = None,
        env: ArrayLike | None = None,
        n_step: ArrayLike | None = None,
        min_items: int = 1,
        wait: bool = False,
        timeout: float | None = None,
        source: str | None = None,
    ) -> Batch:
        """As `Buffer.sample`, but every row is valid.

        It raises `RuntimeError` if the buffer has too few items for that, or fewer than `min_items`
        whatever `last` is, or if `samples_per_step` doesn't allow the batch. `wait` waits for other
        threads to add steps instead.
        """
        call = batch_size, replace, beta, view, last, env, n_step, min_items, source
        attempt = self._sampling.attempt(call)
        deadline = Deadline(self._owner, wait, timeout)
        with self._owner:
            batch = deadline.retry(attempt)
        return self._transfers.to_learner(batch)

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
        env: ArrayLike | None = None,
        n_step: ArrayLike | None = None,
        min_items: int = 1,
        timeout: float | None = None,
        source: str | None = None,
    ) -> Generator[Batch, None, None]:
        """Yields batches without end, which a thread samples as `sample(wait=True)` would.

        It stays at most `prefetch` batches ahead, including their transfer to `batch_device`. Such
        a batch may predate the latest priority updates, and a checkpoint counts it as sampled.
        `timeout` is for each batch. The generator's `close()` ends the thread.
        """
        call = batch_size, replace, beta, view, last, env, n_step, min_items, source
        attempt = self._sampling.attempt(call)
        ahead = whole_number("prefetch", prefetch)
        timeout = None if timeout is None else real_number("timeout", timeout)
        with self._owner:
            return Prefetched(self._owner, attempt, ahead, timeout)

    @_call
    def get(
        self,
        index: Index,
        *,
        view: View | None = None,
        n_step: ArrayLike | None = None,
        source: str | None = None,
    ) -> Batch:
        """Reads the items at an index, as `Buffer.get` does."""
        return self._read_at(index, source, "get", view=view, n_step=n_step)

    @_call
    def update_priorities(
        self,
        index: Index,
        priority: ArrayLike,
        *,
        mask: ArrayLike | None = None,
        source: str | None = None,
    ) -> None:
        """As `Buffer.update_priorities`. Items that were overwritten meanwhile are skipped."""
        updates: Writes = {}
        index, priority, mask = self._transfers.to_state((index, priority, mask))
        for name, rows in self._sources.indices(index, source).items():
            values, flags = inputs.update(rows, priority, mask)
            place = (rows.env, rows.t)
            env, t = map(np.asarray, place) if isinstance(values, np.ndarray) else place
            if self._sources.abstract_states[name].has_priorities:
                updates[name] = update = Update(env, t, values, flags)
                if self._transfers.is_on_host and not isinstance(values, np.ndarray):
                    updates[name] = CopiedUpdate.of(update)  # Then it can be deferred too.
        with self._owner:
            if updates:
                self._owner.write(updates)

    @_call
    def refresh_priorities(self, *, source: str | None = None) -> None:
        """Recomputes sampling probabilities, as `Buffer.refresh_priorities` does.

        It uses the `alpha` and `eps` of this `Stateful`'s own buffer, also after annealing. For
        others, call that method of another buffer, through `apply`.
        """
        with self._owner:
            for name, _, state in self._sources.members(source, self._sources.abstract_states):
                if state.has_priorities:
                    self._owner.edit(name, writing.refresh_priorities)

    @_call
    def write_back(
        self,
        index: Index,
        values: Mapping[str, PyTree],
        *,
        mask: ArrayLike | None = None,
        source: str | None = None,
    ) -> None:
        """As `Buffer.write_back`. An archive keeps the values as they were added."""
        sources, checked = self._sources, {}
        index, values, mask = self._transfers.to_state((index, values, mask))
        with self._owner:
            for name, rows in sources.indices(index, source).items():
                engine, state = sources.engines[name], sources.abstract_states[name]
                checked[name] = rows, *checks.written_back(engine, state, rows, values, mask)
            for name in checked:
                self._archiver.catch_up(name)
            for name, args in checked.items():
                self._owner.edit(name, writing.write_back, *args)

    @_call
    def pop(
        self, *, wait: bool = False, timeout: float | None = None, source: str | None = None
    ) -> Batch:
        """Returns the batch of `Buffer.pop`. `wait` waits until at least one env has an item."""
        writer = self._writers[self._sources.one(source)]
        self._transfers.check_rows("num_envs", writer.engine.num_envs)
        return self._transfers.to_learner(writer.pop(Deadline(self._owner, wait, timeout)))

    @_call
    def epoch(self, batch_size: int, i: int, *, source: str | None = None) -> Batch:
        """Reads minibatch `i`, as `Buffer.epoch` does. Asking for 0 begins a new shuffle."""
        with self._owner:
            batch = self._sampling.epoch(self._sources.one(source), batch_size, i)
        return self._transfers.to_learner(batch)

    def span(self, *, source: str | None = None) -> tuple[Array, Array]:
        """Finds the range of time steps that each env has stored, as `Buffer.span` does."""
        return self._read(self._sources.one(source), "span")

    @_call
    def episode_span(
        self, index: Index, *, source: str | None = None
    ) -> tuple[Array, Array, Array]:
        """As `Buffer.episode_span`. The result is on `batch_device`, if there is one."""
        return self._read_at(index, source, "episode_span")

    def num_items(self, *, source: str | None = None) -> Array:
        """Counts the drawable items, as an int32 scalar."""
        return self._read(source, "num_items")

    @_call
    def can_sample(self, min_items: int = 1, *, source: str | None = None) -> Array:
        """Tests whether enough items are drawable, as `Buffer.can_sample` does."""
        with self._owner:
            enough = self._read(source, "can_sample", min_items)
            if self._pace.has_lag and not enough:
                self._pace.note_too_few_steps()
        return enough

    def stats(self, *, source: str | None = None) -> dict[str, Array]:
        """Counts what the buffer holds, and what has gone wrong, as `Buffer.stats` does."""
        return self._read(self._sources.one(source), "stats")

    def episode_stats(
        self, last: int | None = None, *, source: str | None = None
    ) -> dict[str, PyTree]:
        """Summarizes the stored episodes' returns and lengths, as `Buffer.episode_stats` does."""
        return self._read(self._sources.one(source), "episode_stats", last)

    def spec(self, example: PyTree, batch_size: int, *, source: str | None = None) -> Spec:
        """Computes shapes, dtypes and memory use, as `Buffer.spec` does."""
        return self._sources.buffers[self._sources.one(source)].spec(example, batch_size)

    @_call
    def save(self, path: PathLike) -> None:
        """As `jaxreplay.save`, with the random keys, and without copying the state."""
        replay = self._sources.replay
        with self._owner:
            self._lifetime.catch_up()
            self._archiver.for_each(self._archiver.flush)
            state = as_passed(replay, self._owner.states)
            checkpoint.write(path, replay, state, self._sampling.progress())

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
        """Reads a checkpoint, given the arguments of `jaxreplay.restore` and of `Stateful`.

        After `Stateful.save`, the random keys go on where they stopped. `seed` is by default the
        saved one, or 0 if there is none. Any other starts new keys.
        """
        check_batch_device(batch_device)  # Before what may be a long read.
        options = RestoreOptions(keep_newest=keep_newest, continue_episodes=continue_episodes)
        state, progress = checkpoint.read(path, buffer, example, options | {"device": device})
        own: PyTree = {"samples_per_step": samples_per_step, "max_lag": max_lag, "archive": archive}
        seed, has_seed = 0 if seed is None else seed, seed is not None
        self = cls(buffer, state, seed, batch_device=batch_device, check_steps=check_steps, **own)
        with _mesh_for(batch_device):
            self._sampling.resume(progress, has_seed)
        return self


@_call
def _read_own(replay: Stateful, reader: StateFunction[T], source: str | None) -> T:
    owner, source = replay._owner, replay._sources.one(source)
    with owner:
        replay._lifetime.catch_up()
        return reader(replay._sources.buffers[source], owner.states[source])


def read_state(
    reader: StateFunction[T], buffer: object, state: object, source: str | None = None
) -> T:
    """Calls `reader` on one buffer and its state. A `Stateful`'s is locked, and not copied."""
    if isinstance(buffer, Stateful):
        if state is not None:
            raise ValueError("A `Stateful` holds its own state. Leave `state` out.")
        if buffer._sources.is_mixture and source is None:
            raise ValueError(
                "This `Stateful` holds a `Mixture`. Pass one of its buffers, and "
                "`replay.state[key]`. `from_buffer` also takes the key as `source`."
            )
        return _read_own(buffer, reader, source)
    if not isinstance(buffer, Buffer | Sharded):
        raise ValueError(
            f"`buffer` must be a `Buffer`, a `Sharded` or a `Stateful`, got "
            f"{type(buffer).__name__}. For a `Mixture`, pass each of its buffers in turn."
        )
    if not isinstance(state, State):
        raise ValueError(
            f"`state` must be this buffer's state, got {type(state).__name__}. Pass it second."
        )
    if source is not None:
        raise ValueError(f"`source` is only for a `Stateful` mixture, got {source!r}. Remove it.")
    return reader(buffer, state)


@_call
def restore_into(
    replay: Stateful,
    path: PathLike,
    example: PyTree,
    *,
    device: jax.Device | None = None,
    keep_newest: bool = False,
    continue_episodes: bool = False,
) -> Stateful:
    """Like `Stateful.restore`, for one that exists already."""
    if device is not None:
        raise ValueError("A `Stateful` stays on its device. Pass `device` to `init` instead.")
    options = RestoreOptions(keep_newest=keep_newest, continue_episodes=continue_episodes)
    archiver, writers = replay._archiver, replay._writers.values()
    with replay._owner:
        replay._lifetime.catch_up()
        if any(writer.is_busy for writer in writers):
            raise RuntimeError(
                "A writer's next steps would not follow on from the restored ones. Restore first, "
                "or close the writers and let waiting writes finish."
            )
        archiver.for_each(archiver.flush)
        progress = replace_states(replay._owner, path, example, options)
        replay._sampling.resume(progress, has_seed=False)
        for writer in writers:
            if writer.guard:
                writer.guard.forget()
        archiver.for_each(archiver.begin_run)
    return replay
