"""Fields that go with a window's last step, and `Fields` that the steps' names contradict."""

import re

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import everything, filled, index, step

from jaxreplay import Buffer, Fields, Hindsight, Sequences, SharedNext, Transitions

FIRST, LAST = 10, 12
DONE = {"terminated": "done", "truncated": None}


def window(extras, view=None, **options):
    """The 3-step item at the start, where `extras(x)` gives each step's fields for x from 10."""
    buffer = Buffer(8, view=view or Transitions(3), **options)
    state = filled(buffer, [step(i) | extras(FIRST + i) for i in range(4)])
    return buffer.get(state, index([0])).data


def test_what_goes_with_the_next_observation_comes_from_the_last_step():
    def extras(x):
        return {
            "critic_obs": x, "next_critic_obs": x, "maskNext": x, "done": x, "nextdoor": x,
            "info": {"mask": x, "next_mask": x, "truncation": x, "lives": x},
            "dones": {"agent_0": x},
            "game": {"next_piece": x, "timeout": x}, "next_game": {"next_piece": x},
            "action": {"next_waypoint": x}, "obs": {"next_piece": x, "done": x},
        }  # fmt: skip

    data = window(extras)
    late = [data[name] for name in ("next_critic_obs", "maskNext", "done")]
    late += [data["info"]["next_mask"], data["info"]["truncation"], data["next_game"]["next_piece"]]
    late += [data["dones"]["agent_0"]]
    early = [data["critic_obs"], data["nextdoor"], data["info"]["mask"], data["info"]["lives"]]
    early += [*data["game"].values(), *data["action"].values(), *data["obs"].values()]
    assert np.concatenate(late).tolist() == [LAST] * 7
    assert np.concatenate(early).tolist() == [FIRST] * 9


@pytest.mark.slow
def test_a_field_that_a_codec_pairs_comes_from_the_last_step():
    codecs = {"state": SharedNext(next_field="state2")}
    data = window(lambda x: {"state": x, "state2": x + 1}, codecs=codecs)
    assert (data["state"], data["state2"]) == (FIRST, LAST + 1)


@pytest.mark.slow
def test_hindsight_takes_the_same_fields_from_the_last_step():
    goals = {"achieved_goal": 0, "desired_goal": 0}
    view = Hindsight(jnp.equal, horizon=2, n_step=3)
    assert window(lambda x: {"obs": goals, "next_obs": goals, "next_x": x}, view)["next_x"] == LAST


@pytest.mark.slow
def test_a_nested_next_that_could_be_either_is_refused():
    def extras(x):
        return {"info": {"next_legal": x}}

    with pytest.raises(ValueError, match=r"`info\.next_legal`.*`last_fields=\('info',\)`"):
        window(extras)
    with pytest.raises(ValueError, match=r"`info\.next_legal`"):
        Buffer(8).get(Buffer(8).init(step() | extras(0)), index([0]), view=Transitions(2))
    assert window(extras, Transitions(3, last_fields=("info",)))["info"]["next_legal"] == LAST
    assert window(extras, Transitions(1))["info"]["next_legal"] == FIRST


def ending(flags):
    """Three steps with `flags(done, timeout)`: an ordinary one, a time limit and a termination."""
    plain = {"obs": 0, "next_obs": 0, "reward": 0.0}
    return [plain | flags(*each) for each in ((0, 0), (1, 1), (1, 0))]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("flags", "fields"),
    [
        (lambda d, t: {"done": d, "truncated": t}, DONE),
        (lambda d, t: {"done": d, "truncation": t}, DONE | {"truncated": "truncation"}),
        (lambda d, t: {"done": d, "info": {"timeout": t}}, DONE),
        (lambda d, t: {"terminated": d - t, "truncated": t}, {"truncated": None}),
        (lambda d, t: {"terminated": d - t, "truncated": t}, {"terminated": None}),
        (lambda d, t: {"terminal": [d - t] * 2, "truncated": t}, {"terminated": None}),
        (lambda d, t: {"done": d, "timeout": t}, {"terminated": None, "truncated": None}),
        (lambda d, t: {"done": d, "truncated": t}, {"terminated": None}),
        (lambda d, t: {"done": d, "info": {"TimeLimit.truncated": t}}, DONE),
        (lambda d, t: {"done": d, "time_outs": t}, DONE),
        (lambda d, t: {"terminated": d - t, "is_last": d}, {"truncated": None}),
        (lambda d, t: {"is_terminal": d - t, "is_last": d}, dict.fromkeys(DONE)),
    ],
)  # fmt: skip
def test_flags_that_would_be_misread_are_refused_with_code_that_is_right(flags, fields):
    steps = [
        {k: np.array(v) if type(v) is list else v for k, v in x.items()} for x in ending(flags)
    ]
    with pytest.raises(ValueError, match="lambda step") as refusal:
        Buffer(8, fields=Fields(**fields)).init(steps[0])
    advice = re.findall(r"`(\w+)=(lambda step: (?!False).*?)`", str(refusal.value))
    fields = Fields(**fields | {role: eval(code) for role, code in advice[::-1]})
    buffer = Buffer(8, view=Transitions(2, discount=0.5), fields=fields)
    assert everything(buffer, filled(buffer, steps)).discount.tolist() == [0.25, 0.5, 0]


def test_a_flag_can_be_ignored_on_purpose():
    steps = ending(lambda done, timeout: {"terminated": done - timeout, "truncated": timeout})
    buffer = Buffer(8, view=Transitions(3, discount=0.5), fields=Fields(truncated=lambda s: False))
    assert everything(buffer, filled(buffer, steps)).discount.tolist() == [0, 0, 0]


def test_a_done_that_is_no_flag_gives_no_false_first():
    steps = ending(lambda done, timeout: {"done": done})
    with pytest.raises(ValueError, match=r"`Fields\(terminated=None\)` would ignore episode ends"):
        Buffer(8, fields=Fields(terminated=None, truncated=None)).init(steps[0])
    buffer = Buffer(8, view=Sequences(3))
    assert buffer.spec(steps[0], 1).sampled.first is None


@pytest.mark.jax_version
@pytest.mark.parametrize(
    "terminated",
    [
        lambda s: ~s["timeout"],
        lambda s: ~s["timeout"] != 0,
        lambda s: jnp.logical_and(s["done"], ~s["timeout"]),
        lambda s: ~s["done"] & ~s["timeout"],
        lambda s: s["done"] | jnp.invert((s["timeout"] > 0).astype(int)),
    ],
)
def test_inverting_an_integer_is_refused(terminated):
    buffer = Buffer(4, fields=Fields(terminated=terminated, truncated="timeout"))
    with pytest.raises(ValueError, match="Write `x == 0` for `~x`"):
        buffer.init({"done": 0, "timeout": 0})


@pytest.mark.jax_version
@pytest.mark.filterwarnings("error")
def test_masking_an_inverted_integer_is_right():
    fields = Fields(terminated=lambda s: s["done"] & ~s["timeout"], truncated="timeout")
    buffer = Buffer(8, view=Transitions(2, discount=0.5), fields=fields)
    steps = ending(lambda done, timeout: {"done": done, "timeout": timeout})
    assert everything(buffer, filled(buffer, steps)).discount.tolist() == [0.25, 0.5, 0]
