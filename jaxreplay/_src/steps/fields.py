"""The settings that tell a buffer what the fields of a step mean."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from jaxreplay._src.base import PyTree, Scalar, static
from jaxreplay._src.base.settings import settings

FLAGS = ("terminated", "truncated")
_OPTIONAL = (*FLAGS, "next_obs", "discount")

FlagFunction = Callable[[PyTree], Scalar]


def _the_buffers_function(step: PyTree) -> Scalar:
    raise AssertionError("A state has no flag functions. Use the schema of `Engine.storage`.")


@settings
class Fields:
    """Where the buffer finds what it needs in your steps. Names are of top-level fields.

    Termination and truncation are kept apart, since a time limit must not stop bootstrapping
    ([Pardo et al., 2018](https://arxiv.org/abs/1712.00378)). Either flag may be a field's name, or
    a function that takes one step and returns a scalar. A step with both counts as terminated.

    Attributes:
      obs: the observation.
      reward: the reward: a scalar, or an array for several agents or objectives.
      next_obs: the next observation. At an episode's end it must be the final observation, and not
        the one after the reset. With `None`, `Transitions` returns the following step's `obs` in
        `batch.next`, and a truncated episode's last step starts no transition.
      terminated: the episode reached a terminal state. `None` if that never happens.
      truncated: the episode was cut short, as by a time limit, so values still bootstrap. `None` if
        that never happens.
      discount: a scalar of any sign in each step, which multiplies the view's `discount` for what
        follows that step. By default there is none.

    Examples:
      >>> fields = jaxreplay.Fields(  # `done` is also set at a time limit.
      ...     next_obs=None,
      ...     terminated=lambda step: step["done"] & ~step["info"]["timeout"],
      ...     truncated=lambda step: step["info"]["timeout"],
      ... )
      >>> buffer = jaxreplay.Buffer(100, view=jaxreplay.Transitions(discount=0.5), fields=fields)
      >>> step = {"obs": 7, "reward": 1.0, "done": False, "info": {"timeout": False}}
      >>> state = buffer.add(buffer.add(buffer.init(step), step), step | {"obs": 8})
      >>> batch = buffer.sample(state, jax.random.key(0), 1)
      >>> batch.next["obs"].tolist(), batch.discount.tolist()
      ([8], [0.5])
    """

    _: dataclasses.KW_ONLY
    obs: str = static(default="obs")
    reward: str = static(default="reward")
    next_obs: str | None = static(default="next_obs")
    terminated: str | FlagFunction | None = static(default="terminated")
    truncated: str | FlagFunction | None = static(default="truncated")
    discount: str | None = static(default=None)

    _saved_as = "Fields obs reward next_obs terminated truncated discount"

    def __post_init__(self) -> None:
        roles: dict[str, str] = {}
        for role, name in vars(self).items():
            if (name is None and role in _OPTIONAL) or (callable(name) and role in FLAGS):
                continue
            if not isinstance(name, str):
                other = " or a function of one step" if role in FLAGS else ""
                fix = " A constant goes in `Transitions(discount=)`." if role == "discount" else ""
                raise ValueError(
                    f"Fields({role}=...) must be a field's name{other}, got {name!r}.{fix}"
                )
            if name in roles:
                raise ValueError(
                    f"Fields gives `{name}` two meanings, {roles[name]} and {role}. Name a "
                    "different field for each, or pass None for a flag that never occurs."
                )
            roles[name] = role


def names_of(fields: Fields) -> dict[str, str]:
    """Maps each role that is given by a field's name, such as `"reward"`, to that name."""
    return {role: name for role, name in vars(fields).items() if isinstance(name, str)}


def functions_of(fields: Fields) -> dict[str, FlagFunction]:
    """Maps each flag that is given by a function to that function."""
    return {role: function for role, function in vars(fields).items() if callable(function)}


def without_functions(fields: Fields) -> Fields:
    """For states, which must pickle, and must match those of another buffer built the same way."""
    stand_ins: PyTree = dict.fromkeys(functions_of(fields), _the_buffers_function)
    return dataclasses.replace(fields, **stand_ins)
