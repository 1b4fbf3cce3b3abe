"""The one buffer class. It checks arguments and wires the parts together."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from jaxreplay._src.base import inputs
from jaxreplay._src.base.arrays import nbytes
from jaxreplay._src.base.batch import Batch, Index
from jaxreplay._src.base.compiling import with_nans_unchecked
from jaxreplay._src.base.display import Row, Summarized
from jaxreplay._src.base.schema import Fields, show
from jaxreplay._src.base.settings import (
    as_data,
    boolean,
    describe,
    normalize,
    settings,
    static,
    whole_number,
)
from jaxreplay._src.base.types import PyTree, Scalar
from jaxreplay._src.buffer import checks, ordering, reading, summaries, writing
from jaxreplay._src.buffer.state import Config, Signature, State, empty_state_on
from jaxreplay._src.rings.ring import MAX_LENGTH
from jaxreplay._src.samplers.base import Sampler
from jaxreplay._src.samplers.uniform import Uniform
from jaxreplay._src.storage.columns import led_by
from jaxreplay._src.storage.layout import Codecs, parse_codecs
from jaxreplay._src.views.base import View
from jaxreplay._src.views.steps import Steps

MAX_CAPACITY = 2**30


@settings
class Buffer(Summarized):
    """A replay buffer: immutable settings, with pure methods that take and return a state.

    Below, `E` is `num_envs`, an axis that is absent when that is `None`, and `B` a batch's size.

    Attributes:
      capacity: the steps held over all envs, rounded up to a multiple of `num_envs`.
      num_envs: how many envs add side by side, each to its own ring.
      view: what one item is: `Steps`, `Transitions`, `Sequences`, `Episodes` or `Hindsight`.
      sampler: which items are drawn: `Uniform` or `Prioritized`.
      codecs: maps a field's name, or a path such as `("obs", "pixels")`, to a codec or a tuple
        of them, which encode left to right. A codec on `obs` covers `next_obs` too.
      fields: the names of the fields that the buffer reads.
      overwrite: if false, a full ring refuses steps, counts them, and ends its open episode.

    >>> buffer = jaxreplay.Buffer(1000, num_envs=2)
    >>> state = buffer.init({"obs": jnp.zeros(3), "action": 0})
    >>> state = buffer.add(state, {"obs": jnp.ones((2, 3)), "action": [4, 5]})
    >>> buffer.sample(state, jax.random.key(0), 32).data["obs"].shape
    (32, 3)
    """

    capacity: int = static()
    _: dataclasses.KW_ONLY
    num_envs: int | None = static(default=None)
    view: View = Steps()
    sampler: Sampler = Uniform()
    codecs: Mapping[Any, Any] | Codecs | None = static(default=None)
    fields: Fields = static(default=Fields())
    overwrite: bool = static(default=True)

    def __post_init__(self) -> None:
        num_envs = None if self.num_envs is None else whole_number("num_envs", self.num_envs)
        rings = num_envs or 1
        length = -(-whole_number("capacity", self.capacity) // rings)
        if length > MAX_LENGTH or length * rings > MAX_CAPACITY:
            raise ValueError(
                f"`capacity` can be 2^30 steps in all and 2^28 for each env, got {self.capacity} "
                f"over {rings}. Lower it, or raise `num_envs`."
            )
        checks.is_view(self.view)
        if not isinstance(self.sampler, Sampler):
            raise ValueError(
                f"`sampler` must be `Uniform()` or `Prioritized()`, got {self.sampler!r}."
            )
        if not isinstance(self.fields, Fields):
            raise ValueError(f"`fields` must be a `Fields(...)`, got {self.fields!r}.")
        checks.ring_holds(self.view, self.view.starts.length, length, rings)
        self.sampler.check_window(self.view.window)
        normalize(
            self,
            capacity=length * rings,
            num_envs=num_envs,
            codecs=parse_codecs(self.codecs) or None,
            overwrite=boolean("overwrite", self.overwrite),
        )

    @functools.cached_property
    def _parts(self) -> Config:
        rings, codecs = self.num_envs or 1, parse_codecs(self.codecs)
        return Config(
            self.view, self.sampler, codecs, rings, self.capacity // rings, self.overwrite
        )

    @functools.cached_property
    def _signature(self) -> Signature:
        names = (field.name for field in dataclasses.fields(self))
        return tuple((name, describe(as_data(getattr(self, name)))) for name in names)

    @property
    def _envs(self) -> tuple[int, ...]:
        return () if self.num_envs is None else (self.num_envs,)

    def _summary(self) -> tuple[str, list[Row]]:
        rings = f" in {self.num_envs} rings of {self._parts.length:,}" if self.num_envs else ""
        rows: list[Row] = [("view", repr(self.view)), ("sampler", repr(self.sampler))]
        rows += [
            (f"codecs[{show(path)}]", ", ".join(map(repr, chain)))
            for path, chain in self._parts.codecs
        ]
        rows += [("fields", repr(self.fields))] * (self.fields != Fields())
        return (
            f"Buffer: {self.capacity:,} steps{rings}{', never overwritten' * (not self.overwrite)}",
            rows,
        )

    def _check(self, state: State) -> None:
        checks.state(state, self._signature)

    def init(self, example: PyTree, *, device: jax.Device | None = None) -> State:
        """An empty state, for steps shaped like `example`: one step of one env.

        Only shapes and dtypes are read, so its leaves may be `jax.ShapeDtypeStruct`s. The state is
        created on `device` and stays there, laid out for that kind of device. Without one, it is
        on JAX's default device.
        """
        schema = checks.schema_of(example, self.fields, self.view)
        return empty_state_on(checks.device(device), self._parts, schema, self._signature)

    def add(
        self,
        state: State,
        step: PyTree,
        *,
        mask: Any = None,
        truncate: Any = None,
        priority: Any = None,
    ) -> State:
        """Adds one step for each env. Call it inside `jit`, with the state donated.

        Args:
          state: the state so far.
          step: the example's pytree, with every leaf led by `[E]`.
          mask: `[E]`. Where false, the step never happened: it takes no slot and ends no episode.
          truncate: `[E]`. Where true, the env's open episode ends as truncated after this step,
            whether the step is stored or masked out.
          priority: `[E]`, for the item that starts at this step, kept until that is drawable.
        """
        self._check(state)
        checks.warn_if_copied(state)
        return self._write(state, step, self._envs, mask, truncate, priority)

    def extend(
        self,
        state: State,
        steps: PyTree,
        *,
        mask: Any = None,
        truncate: Any = None,
        priority: Any = None,
    ) -> State:
        """The same as `T` calls of `add`, vectorized. Leaves and options lead with `[T, E]`.

        `T` may be 0, or more than a ring holds.
        """
        self._check(state)
        lead = (inputs.num_steps(state.schema, steps), *self._envs)
        return self._write(state, steps, lead, mask, truncate, priority)

    def _write(self, state: State, steps: PyTree, lead: tuple[int, ...], *options: Any) -> State:
        leaves, mask, *others = inputs.write(state.schema, steps, lead, *options)
        if 0 in lead:
            return state
        mask = ordering.after_reads(state, mask, lead)
        state = writing.extend(self._parts, len(lead), state, leaves, mask, *others)
        return ordering.written(state)

    def truncate(self, state: State, mask: Any = None) -> State:
        """Ends the open episodes now, as truncated: all of them, or where `mask` `[E]` is true."""
        self._check(state)
        mask = inputs.optional_flag("mask", mask, self._envs, or_scalar=True)
        truncated = writing.truncate(self._parts, state, ordering.after_reads(state, mask, ()))
        return ordering.written(truncated, state)

    def sample(
        self,
        state: State,
        key: jax.Array,
        batch_size: int,
        *,
        beta: Scalar | None = None,
        replace: bool = True,
        view: View | None = None,
    ) -> Batch:
        """Draws a `Batch`. With nothing to draw, its rows are harmless and not `valid`.

        Args:
          state: the state to draw from.
          key: a random key.
          batch_size: `B`, a Python int.
          beta: a scalar that overrides the sampler's, for annealing.
          replace: if false, the items are distinct and distributed as successive draws, and rows
            beyond the number of items are invalid.
          view: another view to draw through, uniformly: `Steps`, `Transitions`, or `Sequences`
            with `boundary="cross"` or, at stride 1, `"pad"`.
        """
        self._check(state)
        how = (checks.batch_size(batch_size), boolean("replace", replace))
        key, beta = checks.key(key), checks.beta(beta)
        if view is None:
            return ordering.noted(state, reading.sample(self._parts, *how, state, key, beta))
        checks.other_view(view, self._parts, state, to_sample=True)
        return ordering.noted(state, reading.sample_through(self._parts, *how, state, key, view))

    def get(self, state: State, index: Index, *, view: View | None = None) -> Batch:
        """The `Batch` at `index`, with invalid rows where that names no drawable item.

        Through `view`, any view is read at any stored step, whatever its stride: a row is valid
        if all that it needs is stored, and `probability` is 0.
        """
        self._check(state)
        if view is None:
            return ordering.noted(state, reading.get(self._parts, state, inputs.index(index)))
        checks.other_view(view, self._parts, state, to_sample=False)
        return ordering.noted(
            state, reading.get_through(self._parts, state, inputs.index(index), view)
        )

    def update_priorities(
        self, state: State, index: Index, priority: Any, *, mask: Any = None
    ) -> State:
        """Sets the `[B]` priorities of the items at `index`, where `mask` (`[B]` or one) is true.

        Of two priorities for one item, the larger wins. Overwritten items, and NaN and infinite
        priorities, are skipped and counted in `stats`. With `Uniform` nothing changes.
        """
        self._check(state)
        index, priority, mask = inputs.update(index, priority, mask)
        if not self.sampler.uses_priorities:
            return state
        mask = ordering.after_reads(state, mask, (), only_masses=True)
        updated = writing.update_priorities(self._parts, state, index, priority, mask)
        return ordering.written(updated, state)

    def write_back(
        self, state: State, index: Index, values: Mapping[str, PyTree], *, mask: Any = None
    ) -> State:
        """Overwrites fields of stored steps: recurrent states, say, or relabelled rewards.

        Where rows overlap, the highest wins. Overwritten items are skipped and counted.

        Args:
          state: the state so far.
          index: `B` items.
          values: top-level fields by name, led by `[B]` for each item's first step, or by
            `[B, L]` for `L` steps from there. Those stop at the episode's end, unless the view
            is `Steps` or `Sequences` that cross. Flags and shared fields can't be written.
          mask: one flag, `[B]` or `[B, L]`. Nothing is written where it is false.
        """
        self._check(state)
        index = inputs.index(index)
        fields, mask = checks.written_back(self._parts, state, values, mask, len(index.t))
        return self._write_back(state, index, fields, mask=mask)

    def _write_back(self, state: State, index: Index, fields: Any, *, mask: Any) -> State:
        mask = ordering.after_reads(state, mask, (1, 1))
        rewritten = writing.write_back(self._parts, state, index, fields, mask)
        return ordering.written(rewritten, state)

    def pop(self, state: State) -> tuple[State, Batch]:
        """Takes each env's oldest item, one row an env, and frees the steps before its next item.

        With `overwrite=False`, this makes the buffer a queue that loses nothing unread.
        """
        self._check(state)
        rest, batch = writing.pop(
            self._parts, state, ordering.after_reads(state, None, (), only_masses=True)
        )
        return ordering.written(rest, state), ordering.noted(rest, batch)

    def epoch(self, state: State, key: jax.Array, batch_size: int, i: Any) -> Batch:
        """Batch `i` of one shuffled pass over all the items, whose order `key` fixes.

        `i` may be traced. Rows past the last item are invalid. Priorities play no part.
        """
        self._check(state)
        size, i = checks.batch_size(batch_size), inputs.scalar("i", i, jnp.int32)
        return ordering.noted(state, reading.epoch(self._parts, size, state, checks.key(key), i))

    def span(self, state: State) -> tuple[jax.Array, jax.Array]:
        """`(oldest, end)`, both int32 `[E]`: each env's oldest stored `t`, and its next `t`."""
        self._check(state)
        return summaries.span(state, self._envs)

    def num_items(self, state: State) -> jax.Array:
        """How many items are drawable, an int32 scalar."""
        self._check(state)
        return summaries.num_items(self._parts, state)

    def can_sample(self, state: State, min_items: Any = 1) -> jax.Array:
        """Whether at least `min_items` items are drawable, a bool scalar."""
        return self.num_items(state) >= checks.min_items(min_items, self._parts.most_items)

    def stats(self, state: State) -> dict[str, jax.Array]:
        """int32 scalars: what is held, and what went wrong. The counts stop at 2^31 - 1.

        Returns:
          `num_items` and `num_steps`, held now; `dropped_steps`, refused by a full ring;
          `stale_updates`, rows written to items that are gone; `rejected_priorities`, NaN or
          infinite; `unshared_steps`, which did not continue their episode's observations; and
          `lost_episodes`, longer than a ring under `Episodes`.
        """
        self._check(state)
        return summaries.stats(self._parts, state)

    def episode_stats(self, state: State, last: Any = None) -> dict[str, jax.Array]:
        """Statistics of the episodes that lie whole in each env's newest `last` steps, or in all.

        This reads every step, so call it when logging and not in each update.

        Returns:
          `count`, and `return_mean`, `return_std`, `return_min`, `return_max` and the same four
          for `length`, which are NaN while `count` is 0. Returns are not discounted.
        """
        self._check(state)
        arguments = self._parts, state, checks.last_steps(last)
        return ordering.noted(state, with_nans_unchecked(summaries.episode_stats, *arguments))

    def spec(self, example: PyTree, batch_size: int) -> summaries.Spec:
        """Shapes and dtypes as `added`, `stored` and `sampled`, and `nbytes`. Allocates nothing."""
        state = jax.eval_shape(lambda: self.init(example))
        batch = jax.eval_shape(lambda s: self.sample(s, jax.random.key(0), batch_size), state)
        schema = state.schema
        return summaries.Spec(
            added=schema.treedef.unflatten(led_by(self._envs, schema.leaves)),
            stored=summaries.stored_specs(self._parts.storage(state), bool(self._envs)),
            sampled=batch,
            nbytes=nbytes(state),
        )
