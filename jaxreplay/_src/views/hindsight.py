"""The view that relabels a transition's goal with one that the agent went on to achieve."""

import dataclasses
from collections.abc import Callable
from typing import Literal, get_args

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, PyTree, Scalar, Schema, draws
from jaxreplay._src.base.arrays import leading, select, zeroed
from jaxreplay._src.base.returns import return_dtype
from jaxreplay._src.base.schema import children
from jaxreplay._src.base.settings import (
    field_names,
    function,
    one_of,
    settings,
    static,
    traceable,
    whole_number,
)
from jaxreplay._src.rings import Position
from jaxreplay._src.storage.storage import StoredSteps
from jaxreplay._src.views.base import Item
from jaxreplay._src.views.transitions import NStepView

Strategy = Literal["future", "final"]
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
    `achieved_goal` in the `next_obs` of this step or a later one of its episode, and every reward
    in the n-step window is recomputed. The episode flags stay as they were stored. `get` and `pop`
    don't relabel.

    With `Fields(next_obs=None)`, the goals come from the following steps' `obs`. What a terminated
    step achieved is then unknown, so a window that includes one is never relabelled.

    Attributes:
      reward_fn: `reward_fn(achieved_goal, desired_goal)` returns the reward of one step, given the
        `achieved_goal` of its `next_obs`.
      horizon: the new goal comes from the item's first step or the `horizon - 1` stored steps after
        it.
      strategy: `"future"` picks one of those steps at random, and `"final"` the last.
      ratio: the probability that a row is relabelled.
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

    reward_fn: Callable[[PyTree, PyTree], PyTree] = static(function)
    _: dataclasses.KW_ONLY
    horizon: int = static(whole_number)
    strategy: Strategy = static(one_of, choices=get_args(Strategy), default="future")
    ratio: Scalar = traceable(default=0.8, maximum=1)
    n_step: int = static(whole_number, default=1)
    discount: Scalar = traceable(default=0.99, maximum=1)
    last_fields: tuple[str, ...] = static(field_names, default=())
    next_fields: tuple[str, ...] = static(field_names, default=())

    saved_as = ("Hindsight", "horizon", "strategy", "n_step", "last_fields", "next_fields")

    def step_names(self, schema: Schema) -> tuple[str, ...]:
        return schema.fields.obs, *super().step_names(schema)

    def check(self, schema: Schema) -> None:
        super().check(schema)
        schema.require("obs", "Hindsight")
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

    def _rewards(self, steps: StoredSteps, window: Position, goal: PyTree, mask: Array) -> PyTree:
        """Returns the `[B, n]` rewards of `window`, recomputed for `goal` where `mask` is true."""
        names = steps.schema.fields
        stored = steps.field(names.reward, window)
        achieved = _achieved_by(steps, window)
        computed = jax.vmap(jax.vmap(self.reward_fn, (0, None)))(achieved, goal)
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

    def read(self, steps: StoredSteps, at: Position, key: Array | None) -> Item:
        names, window = steps.schema.fields, self.window_of(steps, at)
        if key is None:
            return self.transitions(steps, at, steps.field(names.reward, window))
        coin, choice = jnp.split(draws.seeds(key, 2 * len(at.env)), 2, axis=1)
        relabel = draws.unit(coin[0]) < jnp.asarray(self.ratio, jnp.float32)
        if names.next_obs is None:
            reach = jnp.maximum(steps.run_length(at, self.horizon + 1) - 1, 1)
            last = steps.ring.later(at, steps.run_length(at, self.n_step) - 1)
            relabel &= ~steps.marks(last).terminated
        else:
            reach = steps.run_length(at, self.horizon)
        ahead = reach - 1 if self.strategy == "final" else draws.below(choice, reach)
        goal = _achieved_by(steps, steps.ring.later(at, ahead))

        item = self.transitions(steps, at, self._rewards(steps, window, goal, relabel))
        for name in filter(None, (names.obs, names.next_obs)):
            item.data[name] = _with_goal(item.data[name], goal, relabel)
            if name in item.extras.get("next", ()):
                following = _with_goal(item.extras["next"][name], goal, relabel)
                item.extras["next"][name] = zeroed(item.extras["has_next"], following)
        return item
