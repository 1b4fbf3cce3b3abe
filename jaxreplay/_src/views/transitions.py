"""The view in which an item is an n-step transition."""

from __future__ import annotations

import abc
import dataclasses
from typing import NamedTuple, get_args

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, PyTree, Scalar, static
from jaxreplay._src.base.arrays import int32, take, zeroed
from jaxreplay._src.base.settings import field_names, one_of, settings, traceable, whole_number
from jaxreplay._src.rings import Position, Starts
from jaxreplay._src.rings.starts import BootstrappedWindows, PaddedWindows
from jaxreplay._src.steps import Fields, Schema
from jaxreplay._src.steps.field_names import check_next_names, leaves_of_last_step
from jaxreplay._src.steps.returns import (
    powers,
    return_dtype,
    running_products,
    weighted_sum,
    window_sum,
)
from jaxreplay._src.storage import Marks, StoredSteps
from jaxreplay._src.views.base import Fill, Item, View, history_before
from jaxreplay._src.views.history import StackReader


def _leaves_of_last_step(steps: StoredSteps) -> set[int]:
    """Adds the fields that a codec pairs with another, as `SharedNext(next_field=)` does."""
    paired = {path[0] for column in steps.storage.columns for path in column.paths[1:]}
    leaves = jax.tree.leaves([steps.schema.numbered[name] for name in paired])
    return leaves_of_last_step(steps.schema) | set(leaves)


class WindowEnd(NamedTuple):
    """Where `B` n-step windows stop, and why."""

    length: Array
    last: Position
    marks: Marks  # The last step's, which relabelling may have changed.


class NStepView(View):
    """What `Transitions` and `Hindsight` share: reading n-step windows."""

    n_step: int
    discount: Scalar
    last_fields: tuple[str, ...]
    next_fields: tuple[str, ...]

    def starts(self, fields: Fields) -> Starts:
        if fields.next_obs is None:
            return BootstrappedWindows(self.n_step + 1)
        return PaddedWindows(self.n_step + bool(self.next_fields))

    @property
    def window(self) -> int:
        return self.n_step

    @property
    def batch_kind(self) -> str:
        return f"Transitions with next_fields={sorted(self.next_fields)}"

    def step_names(self, schema: Schema) -> tuple[str, ...]:
        names = schema.fields
        of_last = (schema.paths[i][0] for i in leaves_of_last_step(schema))
        read = names.reward, names.next_obs or names.obs, names.discount, *of_last
        return *filter(None, read), *self.last_fields, *self.next_fields

    def check(self, schema: Schema) -> None:
        super().check(schema)
        schema.require("reward", type(self).__name__)
        schema.require("next_obs" if schema.fields.next_obs else "obs", type(self).__name__)
        for setting in ("last_fields", "next_fields"):
            for name in getattr(self, setting):
                schema.find((name,), f"`{setting}`")
        if schema.fields.reward in self.last_fields:
            raise ValueError(
                f"`{schema.fields.reward}` is summed over the window, so it can't be in "
                "`last_fields`. Add it to the step under a second name, and list that one."
            )

    def check_intent(self, schema: Schema) -> None:
        if self.n_step > 1:
            check_next_names(schema, self.last_fields)

    def window_of(self, steps: StoredSteps, at: Position) -> Position:
        """Returns `[B, n]` positions, where `n` is `n_step` or, if less, the ring's length."""
        return steps.ring.window(at, min(self.n_step, steps.ring.length))

    def _length(self, steps: StoredSteps, at: Position) -> Array:
        """Counts the stored steps of each window. It is 0 for a step that starts no item."""
        if steps.schema.fields.next_obs is not None:
            return steps.run_length(at, self.n_step)
        run = steps.run_length(at, self.n_step + 1)
        # The run's last step is there to bootstrap from, unless it is terminated.
        is_terminated = steps.marks(steps.ring.later(at, run - 1)).terminated
        return jnp.minimum(run - int32(~is_terminated), self.n_step)

    def _stored_end(self, steps: StoredSteps, at: Position, length: Array) -> WindowEnd:
        last = at if self.n_step == 1 else steps.ring.later(at, length - 1)
        return WindowEnd(length, last, steps.marks(last))

    def _is_complete(self, steps: StoredSteps, at: Position, end: WindowEnd) -> Array:
        names, ring = steps.schema.fields, steps.ring
        complete = end.marks.done | (at.age >= min(self.starts(names).length, ring.length + 1))
        if names.next_obs is not None:
            return complete
        return (end.length > 0) & (complete | steps.marks(ring.later(end.last, 1)).done)

    def read(
        self, steps: StoredSteps, at: Position, key: Array | None, n_step: Array | None = None
    ) -> Item:
        """With a `[B]` `n_step`, the windows stop there, but the same items are complete."""
        whole = end = self._stored_end(steps, at, self._length(steps, at))
        if n_step is not None:
            end = self._stored_end(steps, at, jnp.minimum(whole.length, n_step))
        item = self.read_windows(steps, at, end, key)
        return item._replace(complete=item.complete & self._is_complete(steps, at, whole))

    @abc.abstractmethod
    def read_windows(
        self, steps: StoredSteps, at: Position, end: WindowEnd, key: Array | None
    ) -> Item:
        """Reads the items that start at `at`, given where their stored windows stop."""

    def step_discounts(self, steps: StoredSteps, name: str, at: Position, end: WindowEnd) -> Array:
        """Returns the `[B, n]` discounts that the steps hold in the field `name`."""
        return steps.field(name, self.window_of(steps, at))

    def discounted(
        self, rewards: PyTree, length: Array, of_steps: Array | None, *, width: int
    ) -> tuple[PyTree, Array]:
        """Returns each window's sum of rewards, and the discount for what follows the window.

        The rewards, and any discounts `of_steps`, are `[B, width]`. The first `length` count.
        """
        dtype = return_dtype(*(leaf.dtype for leaf in jax.tree.leaves(rewards)))
        if of_steps is None:
            sums = jax.tree.map(lambda x: window_sum(x, length, self.discount), rewards)
            return sums, take(powers(self.discount, width + 1, dtype), length)
        discounts = of_steps.astype(dtype) * jnp.asarray(self.discount, dtype)
        factors = running_products(discounts, length)
        sums = jax.tree.map(lambda x: weighted_sum(x, length, factors[:, :-1]), rewards)
        return sums, factors[:, -1]

    def transitions(
        self, steps: StoredSteps, at: Position, rewards: PyTree, end: WindowEnd
    ) -> Item:
        """Reads the items that start at `at`, given the `[B, n]` rewards of their windows."""
        schema, names, ring = steps.schema, steps.schema.fields, steps.ring
        (length, last, marks), data = end, steps.fields(at)
        late = _leaves_of_last_step(steps)
        for name in sorted({schema.paths[i][0] for i in late} - steps.hidden - {names.next_obs}):
            data[name] = jax.tree.map(
                lambda i, of_first, of_last: of_last if i in late else of_first,
                schema.numbered[name],
                data[name],
                steps.field(name, last),
            )
        for name in filter(None, (names.next_obs, *self.last_fields)):
            data[name] = steps.field(name, last)
        data |= {name: steps.flag_field(name, marks) for name in schema.flags}
        of_steps = self.step_discounts(steps, names.discount, at, end) if names.discount else None
        width = min(self.n_step, ring.length)
        data[names.reward], factor = self.discounted(rewards, length, of_steps, width=width)
        extras: dict[str, PyTree] = {"discount": jnp.where(marks.terminated, 0, factor)}

        next_fields = self.next_fields if names.next_obs else (names.obs, *self.next_fields)
        if next_fields:
            after = ring.later(last, 1)
            following = {name: steps.field(name, after) for name in next_fields}
            extras |= {"next": zeroed(~marks.done, following), "has_next": ~marks.done}
        return Item(data, jnp.ones_like(at.age, bool), extras)


@settings
class Transitions(NStepView):
    """Each item is an n-step transition, which is exact at termination and at truncation.

    Its window has `k` steps: `n_step`, or fewer if the episode ends. `batch.data` is the first
    step, except that `next_obs` and both flags are those of the last step, and

        reward = sum(discount**i * reward[t + i] for i in range(k))
        batch.discount = 0 if terminated else discount**k

    so the TD target is `reward + batch.discount * value(next_obs)`. There is no off-policy
    correction; see [Fedus et al., 2020](https://arxiv.org/abs/2007.06700).

    With `Fields(next_obs=None)`, bootstrap from the `obs` in `batch.next`. With
    `Fields(discount=)`, each step's own discount multiplies `discount`. The last step also
    gives the fields that go with its flags or its `next_obs`: those that a flag's function reads,
    that are named like a flag, such as `done`, or that have `next` in their name.

    Attributes:
      n_step: the most steps in a window.
      discount: a scalar from 0 to 1. It is applied when sampling, so it may change during a run.
      last_fields: more fields to take from the last step, such as the legal next actions.
      next_fields: fields to return in `batch.next` from the step after the window, such as SARSA's
        next action. An item then becomes drawable one step later. A truncated episode has no such
        step, although it bootstraps, so leave out the rows with a discount but no `has_next`.
      history: for steps that hold single frames, as in Dopamine. `obs` and the next observation
        then have shape `[B, history, ...]`, with their latest frames, oldest first. An item is
        drawable while all of those are stored. Where `has_next` is false, only the newest frame in
        `batch.next` is zeros. `Fields(next_obs=None)` or `SharedNext` stores each frame once.
      fill: the frames before an episode's first: `"zeros"`, or `"edge"` to repeat that one.

    Examples:
      >>> buffer = jaxreplay.Buffer(100, view=jaxreplay.Transitions(3, discount=0.5))
      >>> steps = {"reward": np.array([1.0, 2.0, 4.0]), "next_obs": np.array([1, 2, 3]),
      ...          "terminated": np.zeros(3, bool), "truncated": np.array([False, False, True])}
      >>> state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
      >>> batch = buffer.get(state, jaxreplay.Index(env=0, t=[0, 1, 2]))
      >>> batch.data["reward"].tolist(), batch.discount.tolist()
      ([3.0, 4.0, 4.0], [0.125, 0.25, 0.5])
    """

    n_step: int = static(whole_number, default=1)
    _: dataclasses.KW_ONLY
    discount: Scalar = traceable(default=0.99, maximum=1)
    last_fields: tuple[str, ...] = static(field_names, default=())
    next_fields: tuple[str, ...] = static(field_names, default=())
    history: int | None = static(whole_number, default=None)
    fill: Fill = static(one_of, choices=get_args(Fill), default="zeros")

    _saved_as = "Transitions n_step last_fields next_fields history fill"

    def __post_init__(self) -> None:
        if self.fill == "edge" and self.history is None:
            raise ValueError(
                '`fill="edge"` pads stacks of frames. Pass their number as `history`, or remove '
                "`fill`."
            )

    def starts(self, fields: Fields) -> Starts:
        return dataclasses.replace(super().starts(fields), before=(self.history or 1) - 1)

    @property
    def batch_kind(self) -> str:
        return super().batch_kind + (f" and history={self.history}" if self.history else "")

    def step_names(self, schema: Schema) -> tuple[str, ...]:
        return *([schema.fields.obs] if self.history else []), *super().step_names(schema)

    def check(self, schema: Schema) -> None:
        super().check(schema)
        if self.history and (names := schema.fields).next_obs:
            frame, following = (schema.require(x, "`history`") for x in ("obs", "next_obs"))
            if frame != following:
                raise ValueError(
                    f"`history` stacks `{names.obs}` with `{names.next_obs}`, so they must have "
                    f"the same shapes and dtypes, got {frame} and {following}. Make them match in "
                    "the example."
                )

    def read_windows(
        self, steps: StoredSteps, at: Position, end: WindowEnd, key: Array | None
    ) -> Item:
        rewards = steps.field(steps.schema.fields.reward, self.window_of(steps, at))
        item = self.transitions(steps, at, rewards, end)
        if self.history is None:
            return item
        history, complete = history_before(steps, at, self.history - 1)
        stacks = StackReader(steps, at, history, self.history, self.fill == "edge")
        of_last = steps.schema.fields.next_obs, *self.last_fields
        for name, value in item.data.items():
            item.data[name] = stacks.stacked(name, value, end.last if name in of_last else at, None)
        after, following = steps.ring.later(end.last, 1), item.extras.get("next", {})
        for name, value in following.items():
            following[name] = stacks.stacked(name, value, after, item.extras["has_next"])
        return item._replace(complete=complete)
