"""The methods that `Buffer` and `Sharded` share. They check arguments, then call an operation."""

from __future__ import annotations

from collections.abc import Mapping

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, ArrayLike, PyTree, Scalar
from jaxreplay._src.base.arrays import INT32_MAX, nbytes, with_axes
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.buffer import checks, reading, summaries, writing
from jaxreplay._src.buffer.engine import Engine
from jaxreplay._src.buffer.state import State
from jaxreplay._src.buffer.summaries import Spec, stored_specs
from jaxreplay._src.compute.compiling import with_nans_unchecked
from jaxreplay._src.steps import Batch, Index, Schema, inputs
from jaxreplay._src.steps.field_names import check_flags
from jaxreplay._src.views.base import View


class BufferMethods:
    """Every method is pure, and works under `jit`, `scan` and `vmap`. A write returns a state."""

    @property
    def _engine(self) -> Engine:
        raise NotImplementedError

    def init(self, example: PyTree, *, device: jax.Device | None = None) -> State:
        """Creates an empty state.

        Args:
          example: one step of one env. Only shapes and dtypes are read, so its leaves may be
            `jax.ShapeDtypeStruct`s.
          device: where the state is created and stays, in the memory layout that suits that kind
            of device. By default, JAX's default device. `Sharded` uses its mesh, and takes none.
        """
        checks.device(self._engine, device)
        check_flags(schema := Schema.of(example, self._engine.fields))
        self._engine.view.check_intent(schema)
        return writing.init(self._engine, schema, device)

    def add(
        self,
        state: State,
        step: PyTree,
        *,
        mask: ArrayLike | None = None,
        truncate: ArrayLike | None = None,
        priority: ArrayLike | None = None,
    ) -> State:
        """Adds one step for each env. Call it inside `jit`, with the state donated.

        Args:
          step: a pytree like the example, whose leaves have leading shape `[E]`.
          mask: `[E]`. Where false, the step isn't stored. If it has an episode flag set, the
            episode in progress ends as truncated.
          truncate: `[E]`. Where true, the env's episode ends as truncated after this step, whether
            the step is stored or masked out.
          priority: `[E]`, for the item that starts at this step. It takes effect once that item
            is drawable.
        """
        engine = engine_of(self, state)
        checks.sampler_settings(engine, state)
        checks.warn_if_copied(state, "add")
        rows = inputs.rows(state.schema, step, engine.env_shape, mask, truncate, priority)
        return writing.extend(engine, state, rows)

    def extend(
        self,
        state: State,
        steps: PyTree,
        *,
        mask: ArrayLike | None = None,
        truncate: ArrayLike | None = None,
        priority: ArrayLike | None = None,
    ) -> State:
        """Adds `T` steps for each env, as `T` calls of `add` would, but vectorized.

        Every argument gains a first axis of length `T`, which may be 0, or more than a ring holds.
        """
        engine = engine_of(self, state)
        checks.sampler_settings(engine, state)
        checks.warn_if_copied(state, "extend")
        lead = (inputs.num_steps(state.schema, steps), *engine.env_shape)
        rows = inputs.rows(state.schema, steps, lead, mask, truncate, priority)
        return writing.extend(engine, state, rows) if lead[0] else state

    def truncate(self, state: State, mask: ArrayLike | None = None) -> State:
        """Ends unfinished episodes now, as truncated. Use it when you reset envs early.

        `mask` is `[E]` or one flag, true for the envs whose episode ends. By default, all of them.
        """
        engine = engine_of(self, state)
        mask = inputs.any_mask(mask, engine.env_shape)
        checks.warn_if_copied(state, "truncate")
        return writing.truncate(engine, state, mask)

    def clear(self, state: State, mask: ArrayLike | None = None) -> State:
        """Empties envs, and ends their episodes. `mask` picks them, as in `truncate`.

        `t` goes on, so older indices are stale. The totals in `stats` and the largest priority
        so far are kept. With `Prioritized`, this takes one pass over the capacity.
        """
        engine = engine_of(self, state)
        mask = inputs.any_mask(mask, engine.env_shape)
        checks.warn_if_copied(state, "clear")
        return writing.clear(engine, state, mask)

    def sample(
        self,
        state: State,
        key: Array,
        batch_size: int,
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        view: View | None = None,
        last: Scalar | None = None,
        env: ArrayLike | None = None,
        n_step: ArrayLike | None = None,
    ) -> Batch:
        """Samples a batch. If there is nothing to draw, its rows are invalid, with weight 0.

        Args:
          batch_size: `B`, a Python int.
          beta: the exponent of the importance weights, in place of the sampler's. It may be
            traced, for annealing.
          replace: if false, samples without replacement, as successive draws would. That takes
            the place of `stratified`. Rows beyond the number of items are then invalid.
          view: another view to sample, uniformly: `Steps`, `Transitions` if the steps have a
            `next_obs`, or `Sequences` with `boundary="cross"` or, at stride 1, `"pad"`.
            The buffer's own view, also with another discount, is sampled as usual.
          last: draws uniformly among each env's newest `last` items, whatever the sampler. It may
            be traced.
          env: `[B]` or a scalar, which may be traced. Each row is drawn uniformly from that env,
            whatever the sampler, and is invalid if the env is empty. Its `probability` includes
            the env's share of the rows. Weights are 1, unless you pass `beta`.
          n_step: `[B]` or a scalar, which may be traced, from 1 to the view's own. It shortens the
            windows of `Transitions` or `Hindsight`, and the view still decides what is drawable.
            A traced `env` or `n_step` that is out of range makes its row invalid.
        """
        engine = engine_of(self, state)
        checks.sampler_settings(engine, state)
        request = checks.request(batch_size, replace, beta, view, last, env, n_step)
        checks.other_view(engine, state, view, to_sample=True)
        checks.rows_of(engine, request)
        return reading.sample(engine, state, checks.key(key), request)

    def get(
        self,
        state: State,
        index: Index,
        *,
        view: View | None = None,
        n_step: ArrayLike | None = None,
    ) -> Batch:
        """Reads the items at an index. A row is invalid if it names no drawable item.

        Args:
          index: `B` items, such as `batch.index` or `Index(env=0, t=[0, 1])`.
          view: any other view, to read at any stored step, whatever its stride. A row is then
            valid if all the steps that it needs are stored, and its `probability` is 0.
          n_step: as in `sample`.
        """
        engine, index = engine_of(self, state), inputs.index(index)
        checks.sampler_settings(engine, state)
        checks.other_view(engine, state, view, to_sample=False)
        lengths = None if n_step is None else checks.per_row("n_step", n_step, len(index.t))
        checks.n_step(view or engine.view, lengths)
        return reading.get(engine, state, index, view, lengths)

    def update_priorities(
        self, state: State, index: Index, priority: ArrayLike, *, mask: ArrayLike | None = None
    ) -> State:
        """Sets the priorities of items. Without `Prioritized`, nothing changes.

        Items that have been overwritten, and NaN or infinite priorities, are skipped and counted
        in `stats`.

        Args:
          index: `B` items, usually `batch.index`.
          priority: `[B]`, such as TD errors. The sign is ignored. If an item appears twice, the
            larger priority wins.
          mask: `[B]` or one flag. Rows are skipped where it is false.
        """
        engine, index = engine_of(self, state), inputs.index(index)
        update = inputs.update(index, priority, mask)
        if not state.has_priorities:
            return state
        checks.sampler_settings(engine, state)
        checks.warn_if_copied(state, "update_priorities")
        return writing.update_priorities(engine, state, index, *update)

    def refresh_priorities(self, state: State) -> State:
        """Recomputes sampling probabilities with this buffer's `alpha` and `eps`.

        They may differ from the state's own so far. This takes one pass over the capacity.
        The `"max"` for new items becomes the largest priority now stored, and at least 1. Without
        `Prioritized`, nothing changes. Priorities are recovered from the old masses, to about
        `1e-7 / alpha`. An `alpha` below 1e-5 counts as 0, and keeps them.
        """
        engine = engine_of(self, state)
        if not state.has_priorities:
            return state
        checks.warn_if_copied(state, "refresh_priorities")
        return writing.refresh_priorities(engine, state)

    def write_back(
        self,
        state: State,
        index: Index,
        values: Mapping[str, PyTree],
        *,
        mask: ArrayLike | None = None,
    ) -> State:
        """Overwrites fields of stored steps, such as recurrent states or relabelled rewards.

        Where rows overlap, the last row wins. Items that have been overwritten are skipped and
        counted in `stats`.

        Args:
          values: top-level fields by name. Leading shape `[B]` writes each item's start, and
            `[B, L]` writes `L` steps from there. That stops at the episode's end, unless the view
            is `Steps` or `Sequences(boundary="cross")`. The episode flags, and fields under
            `FrameStack`, `SharedNext` or `Compressed`, can't be written. Values as long as an item
            with its history are refused. Another view's history is known only from a batch's own
            `index`, and not from one that was passed into `jit`.
          mask: one flag, `[B]` or `[B, L]`. Nothing is written where it is false.
        """
        engine, index = engine_of(self, state), inputs.index(index)
        checked = checks.written_back(engine, state, index, values, mask)
        checks.warn_if_copied(state, "write_back")
        return writing.write_back(engine, state, index, *checked)

    def pop(self, state: State) -> tuple[State, Batch]:
        """Removes each env's oldest item, and frees the steps before its next item.

        It keeps the history that later items need. With `overwrite=False`, this makes the buffer a
        queue that never overwrites unread steps. The batch has a row for each env, invalid if that
        has no item.
        """
        engine = engine_of(self, state)
        checks.sampler_settings(engine, state)
        checks.warn_if_copied(state, "pop")
        return writing.pop(engine, state)

    def epoch(self, state: State, key: Array, batch_size: int, i: Scalar) -> Batch:
        """Reads minibatch `i` of a shuffled pass over all the items. Priorities play no part.

        `key` fixes the shuffle, so use the same one for the whole pass. `i` counts from 0, and may
        be traced. Rows past the last item are invalid.
        """
        engine, i = engine_of(self, state), inputs.scalar("i", i, jnp.int32)
        size = whole_number("batch_size", batch_size, most=INT32_MAX)
        return reading.epoch(engine, state, checks.key(key), i, size=size)

    def span(self, state: State) -> tuple[Array, Array]:
        """Returns the `t` of each env's oldest stored step and of its next one, both `[E]`."""
        return summaries.span(engine_of(self, state), state)

    def episode_span(self, state: State, index: Index) -> tuple[Array, Array, Array]:
        """Finds the stored part of the episode that each of any `B` steps is in.

        Returns:
          `(first, last, ended)`, each `[B]`: the `t` of the episode's oldest and newest stored
            step, and whether the newest ends it. For a step that isn't stored, `last < first` and
            `ended` is false.
        """
        return reading.episode_span(engine_of(self, state), state, inputs.index(index))

    def num_items(self, state: State) -> Array:
        """Counts the drawable items, as an int32 scalar."""
        return summaries.num_items(engine_of(self, state), state)

    def can_sample(self, state: State, min_items: Scalar = 1) -> Array:
        """Tests whether `min_items` are drawable, as at the end of a warm-up. That may be traced.

        It is also false if `sample` would return invalid rows: when every priority mass is zero,
        or a device of a `Sharded` buffer has nothing to draw.
        """
        engine = engine_of(self, state)
        least = checks.min_items(min_items, engine.most_items())
        return summaries.num_to_sample(engine, state) >= least

    def stats(self, state: State) -> dict[str, Array]:
        """Counts what the buffer holds, and what has gone wrong.

        Returns:
          A dict of int32 scalars, which stop at 2^31 - 1. `num_items` and `num_steps` are what is
            stored now. The rest are totals since `init`: `dropped_steps`, refused by a full ring
            or lost by a `Stateful`'s writer; `stale_updates`, rows written to items that are gone;
            `rejected_priorities`, NaN or infinite; `unshared_steps`, whose observation did not
            follow on from the one before; `lost_episodes`, evicted in part before they ended; and
            `alpha_mismatches`, writes inside `jit` by a buffer with another `alpha` or `eps`.
        """
        return summaries.stats(engine_of(self, state), state)

    def episode_stats(self, state: State, last: Scalar | None = None) -> dict[str, PyTree]:
        """Summarizes the returns and lengths of the finished episodes that are fully stored.

        This reads every step, so call it when logging and not in each update. With `last`, it
        counts only the episodes within each env's newest `last` steps.

        Returns:
          A dict with `count`; `return_mean`, `return_std`, `return_min` and `return_max`, without
            discounting; and the same four for `length`. These are NaN while `count` is 0.
        """
        engine, last = engine_of(self, state), None if last is None else checks.last_steps(last)
        return with_nans_unchecked(lambda: summaries.episode_stats(engine, state, last))

    def spec(self, example: PyTree, batch_size: int) -> Spec:
        """Computes shapes, dtypes and memory use for `init` and `sample`, without allocating.

        Returns:
          An object with `nbytes`, the size of the state over all devices, and these pytrees of
            `jax.ShapeDtypeStruct`s: `added`, a step as `add` takes it; `sampled`, a `Batch`; and
            `stored`, each array after its codecs, by the field's dotted path. The episode flags,
            and a `next_obs` that shares frames with `obs`, have no entry there.
        """
        engine, state = self._engine, jax.eval_shape(lambda: self.init(example))
        batch = jax.eval_shape(lambda s: self.sample(s, jax.random.key(0), batch_size), state)
        added = with_axes(engine.env_shape, state.schema.leaves)
        stored = stored_specs(engine.storage(state), engine.env_shape)
        # Without shardings, so that the shapes compare equal however the buffer is split.
        sampled = with_axes((), batch)
        return Spec(state.schema.treedef.unflatten(added), stored, sampled, nbytes(state))


def engine_of(buffer: object, *states: object) -> Engine:
    """Returns the engine of a `Buffer` or a `Sharded`, after checking that `states` are its own."""
    if not isinstance(buffer, BufferMethods):
        raise ValueError(f"`buffer` must be a `Buffer` or a `Sharded` one, got {buffer!r:.80}.")
    for state in states:
        checks.state(buffer._engine, state)
    return buffer._engine
