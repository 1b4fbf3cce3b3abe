"""The view that relabels a transition's goal with one that the agent went on to achieve."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, ArrayLike, PyTree, Scalar, static
from jaxreplay._src.base.arrays import arange, leading, select, zeroed
from jaxreplay._src.base.settings import (
    field_names,
    function,
    one_of,
    settings,
    traceable,
    whole_number,
)
from jaxreplay._src.compute import draws
from jaxreplay._src.rings import Position
from jaxreplay._src.steps import Schema, children
from jaxreplay._src.steps.returns import return_dtype
from jaxreplay._src.storage import StoredSteps
from jaxreplay._src.views.base import Item
from jaxreplay._src.views.transitions import NStepView, WindowEnd

Strategy = Literal["future", "final", "episode"]
_ACHIEVED, _DESIRED = "achieved_goal", "desired_goal"


def _achieved_by(steps: StoredSteps, at: Position) -> PyTree:
    """Returns the goals that the steps `at` lead to."""
    names = steps.schema.fields
    if names.next_obs is None:
        return children(steps.field(names.obs, steps.ring.later(at, 1)))[0][_ACHIEVED]
    return children(steps.field(names.next_obs, at))[0][_ACHIEVED]


def _with_goal(obs: PyTree, goal: PyTree, mask: Array) -> PyTree:
    parts, treedef = children(obs)
    parts[_DESIRED] = select(mask, goal, parts[_DESIRED])
    return treedef.unflatten(parts.values())


@settings
class Hindsight(NStepView):
    """Hindsight experience replay ([Andrychowicz et al., 2017](https://arxiv.org/abs/1707.01495)).

    This is `Transitions` with goals relabelled at sampling time. `obs` and `next_obs` must contain
    `achieved_goal` and `desired_goal`. In a relabelled row, the desired goal of both becomes the
    `achieved_goal` in the `next_obs` of a step of the same episode, and every reward in the n-step
    window is recomputed. `get` and `pop` don't relabel.

    With `Fields(next_obs=None)`, the goals come from the following steps' `obs`. What a terminated
    step achieved is then unknown, so a window that includes one is never relabelled.

    Attributes:
      reward_fn: `reward_fn(achieved_goal, desired_goal)` returns the reward of one step, given the
        `achieved_goal` of its `next_obs`.
      horizon: the new goal comes from the item's first step or the `horizon - 1` stored steps after
        it. With `"episode"`, also from the `horizon - 1` stored steps before it.
      strategy: `"future"` and `"episode"` pick one of those steps at random, `"final"` the last.
      ratio: the probability that a row is relabelled.
      terminated_fn: for tasks that end at the goal. It takes the arguments of `reward_fn`, and
        alone decides whether a step of a relabelled row is terminated. The window stops at the
        first such step, and a stored end that it doesn't confirm is a truncation. That shows in
        `batch.discount` and the flags' fields, but not in the arrays that a flag's function reads.
        Where it undoes a termination, that step's own discount of 0 counts as 1. Without it,
        episodes end as they were stored.
      info_fields: top-level fields, such as the action, that both functions get for each step as
        keyword arguments.
      n_step: as in `Transitions`.
      discount: as in `Transitions`.
      last_fields: as in `Transitions`.
      next_fields: as in `Transitions`.

    Examples:
      >>> view = jaxreplay.Hindsight(lambda a, d: a == d, horizon=50, strategy="final", ratio=1.0)
      >>> buffer = jaxreplay.Buffer(100, view=view, fields=jaxreplay.Fields(terminated=None))
      >>> step = {"obs": {"achieved_goal": 0, "desired_goal": 9}, "reward": 0.0, "truncated": True,
      ...         "next_obs": {"achieved_goal": 1, "desired_goal": 9}}
      >>> batch = buffer.sample(buffer.add(buffer.init(step), step), jax.random.key(0), 1)
      >>> batch.data["obs"]["desired_goal"].tolist(), batch.data["reward"].tolist()
      ([1], [1.0])
    """

    reward_fn: Callable[..., PyTree] = static(function)
    _: dataclasses.KW_ONLY
    horizon: int = static(whole_number)
    strategy: Strategy = static(one_of, choices=get_args(Strategy), default="future")
    ratio: Scalar = traceable(default=0.8, maximum=1)
    terminated_fn: Callable[..., ArrayLike] | None = static(function, default=None)
    info_fields: tuple[str, ...] = static(field_names, default=())
    n_step: int = static(whole_number, default=1)
    discount: Scalar = traceable(default=0.99, maximum=1)
    last_fields: tuple[str, ...] = static(field_names, default=())
    next_fields: tuple[str, ...] = static(field_names, default=())

    joins_steps = True
    _saved_as = (
        "Hindsight horizon strategy n_step last_fields next_fields terminated_fn info_fields"
    )

    def step_names(self, schema: Schema) -> tuple[str, ...]:
        return schema.fields.obs, *self.info_fields, *super().step_names(schema)

    def check(self, schema: Schema) -> None:
        super().check(schema)
        schema.require("obs", "Hindsight")
        for name in self.info_fields:
            schema.find((name,), "`info_fields`")
        for name in ("reward_fn", "terminated_fn"):
            self._check_arguments(name)
        goals = {
            f"{name}.{goal}": schema.spec(schema.find((name, goal), "Hindsight"))
            for name in filter(None, (schema.fields.obs, schema.fields.next_obs))
            for goal in (_ACHIEVED, _DESIRED)
        }
        goal = next(iter(goals.values()))
        if any(other != goal for other in goals.values()):
            raise ValueError(
                f"Hindsight swaps goals, so all must have one shape and dtype, got {goals}. Make "
                "them match in the example."
            )

    def _check_arguments(self, name: str) -> None:
        if not (self.info_fields and (given := getattr(self, name))):
            return
        signature = inspect.signature(given, follow_wrapped=False)
        try:
            signature.bind(None, None, **dict.fromkeys(self.info_fields))
        except TypeError as error:
            raise ValueError(
                f"`{name}` must take two goals, and the `info_fields` by name, but {error}. Write "
                f"it as `lambda achieved, desired, {', '.join(self.info_fields)}: ...`."
            ) from None

    def _for_each_step(
        self, fn: Callable[..., PyTree], steps: StoredSteps, window: Position, goal: PyTree
    ) -> PyTree:
        """Calls `reward_fn` or `terminated_fn` on the `[B, n]` steps `window`, for `[B]` goals."""

        def of_step(achieved: PyTree, desired: PyTree, info: dict[str, PyTree]) -> PyTree:
            return fn(achieved, desired, **info)

        info = {name: steps.field(name, window) for name in self.info_fields}
        return jax.vmap(jax.vmap(of_step, (0, None, 0)))(_achieved_by(steps, window), goal, info)

    def _relabelled_end(
        self, steps: StoredSteps, at: Position, goal: PyTree, stored: WindowEnd
    ) -> WindowEnd:
        """Stops each window at its first step that reaches `goal`, and terminates it only there."""
        assert self.terminated_fn is not None
        window = self.window_of(steps, at)
        reached = self._for_each_step(self.terminated_fn, steps, window, goal)
        if (found := jax.tree.map(lambda x: x.shape[2:], reached)) != ():
            raise ValueError(
                f"`terminated_fn` must give one flag, got shape {found}. It sees one pair of "
                "goals: reduce over their axes."
            )
        count = arange(1, window.age.shape[1] + 1)[None]
        until_goal = jnp.where(reached.astype(bool), count, self.n_step + 1).min(1)
        length, terminated = jnp.minimum(until_goal, stored.length), until_goal <= stored.length
        last = steps.ring.later(at, length - 1)
        marks = steps.marks(last)
        truncated = marks.truncated | (marks.terminated & ~terminated)
        return WindowEnd(length, last, marks._replace(terminated=terminated, truncated=truncated))

    def step_discounts(self, steps: StoredSteps, name: str, at: Position, end: WindowEnd) -> Array:
        """A terminated step's own discount of 0 must not outlive its termination."""
        stored = super().step_discounts(steps, name, at, end)
        if self.terminated_fn is None:
            return stored
        was_terminated = steps.marks(self.window_of(steps, at)).terminated
        is_undone = was_terminated & ~end.marks.terminated[:, None]
        return jnp.where(is_undone & (stored == 0), jnp.ones_like(stored), stored)

    def _rewards(self, steps: StoredSteps, window: Position, goal: PyTree, mask: Array) -> PyTree:
        """Returns the `[B, n]` rewards of `window`, recomputed for `goal` where `mask` is true."""
        names = steps.schema.fields
        stored = steps.field(names.reward, window)
        computed = self._for_each_step(self.reward_fn, steps, window, goal)
        wanted, found = (jax.tree.map(lambda x: x.shape[2:], tree) for tree in (stored, computed))
        if found != wanted:
            raise ValueError(
                f"`reward_fn` must give the shape of one step's `{names.reward}`, {wanted}, got "
                f"{found}. It sees one pair of goals: reduce over their axes."
            )

        def choose(new: Array, old: Array) -> Array:
            dtype = return_dtype(old.dtype)
            return jnp.where(leading(mask, old), new.astype(dtype), old.astype(dtype))

        return jax.tree.map(choose, computed, stored)

    def _steps_to_goal(self, steps: StoredSteps, at: Position, seed: Array) -> Array:
        """Chooses `[B]` steps whose achieved goals to use, counted from `at`."""
        if steps.schema.fields.next_obs is None:
            reach = jnp.maximum(steps.run_length(at, self.horizon + 1) - 1, 1)
        else:
            reach = steps.run_length(at, self.horizon)
        if self.strategy == "final":
            return reach - 1
        earlier = steps.steps_before(at, self.horizon - 1) if self.strategy == "episode" else 0
        return draws.below(seed, earlier + reach) - earlier

    def read_windows(
        self, steps: StoredSteps, at: Position, end: WindowEnd, key: Array | None
    ) -> Item:
        names, window = steps.schema.fields, self.window_of(steps, at)
        if key is None:
            return self.transitions(steps, at, steps.field(names.reward, window), end)
        coin, choice = jnp.split(draws.seeds(key, 2 * len(at.env)), 2, axis=1)
        relabel = draws.unit(coin[0]) < jnp.asarray(self.ratio, jnp.float32)
        if names.next_obs is None:
            relabel &= ~end.marks.terminated
        goal = _achieved_by(steps, steps.ring.later(at, self._steps_to_goal(steps, at, choice)))
        if self.terminated_fn is not None:
            end = select(relabel, self._relabelled_end(steps, at, goal, end), end)

        item = self.transitions(steps, at, self._rewards(steps, window, goal, relabel), end)
        for name in filter(None, (names.obs, names.next_obs)):
            item.data[name] = _with_goal(item.data[name], goal, relabel)
            if name in item.extras.get("next", ()):
                following = _with_goal(item.extras["next"][name], goal, relabel)
                item.extras["next"][name] = zeroed(item.extras["has_next"], following)
        return item
