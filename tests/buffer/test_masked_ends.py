"""A masked-out step that has a flag ends the episode in progress. Padding ends none."""

import jax
import numpy as np
import pytest
from helpers import everything, stack, step

from jaxreplay import Buffer, Episodes, Fields, Transitions

BY_DISCOUNT = Fields(terminated=lambda s: s["discount"] == 0, truncated=None)


def added(buffer, steps, mask, how):
    state = buffer.init(steps[0])
    if how == "extend":
        return jax.jit(buffer.extend)(state, stack(steps), mask=np.array(mask, bool))
    for each, keep in zip(steps, mask, strict=True):
        state = buffer.add(state, each, mask=bool(keep))
    return state


def with_discount(obs, discount):
    return {"obs": obs, "next_obs": obs + 1, "reward": 0.0, "discount": float(discount)}


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize("how", ["add", "extend"])
@pytest.mark.parametrize("end", ["T", "X"])
def test_no_item_reaches_past_a_last_step_that_was_left_out(end, how):
    buffer = Buffer(8, view=Transitions(3, discount=0.5))
    steps = [step(0), step(1, end=end), step(102), step(103), step(104)]
    batch = everything(buffer, added(buffer, steps, [1, 0, 1, 1, 1], how))
    assert (batch.data["obs"].tolist(), batch.data["next_obs"].tolist()) == ([0, 102], [1, 105])
    assert (batch.data["truncated"].tolist(), batch.discount.tolist()) == ([1, 0], [0.5, 0.125])
    assert not batch.data["terminated"].any()


@pytest.mark.slow_after_first
@pytest.mark.parametrize("how", ["add", "extend"])
def test_a_function_finds_that_step_but_is_not_asked_about_zeros(how):
    buffer = Buffer(8, view=Episodes(4), fields=BY_DISCOUNT)
    zeros = with_discount(0, 0) | {"next_obs": 0}
    steps = [with_discount(1, 1), zeros, with_discount(2, 1), with_discount(3, 0)]
    steps += [with_discount(7, 1), with_discount(8, 0)]
    batch = everything(buffer, added(buffer, steps, [1, 0, 1, 0, 1, 1], how))
    assert batch.data["obs"].tolist() == [[1, 2, 0, 0], [7, 8, 0, 0]]


def test_repeats_of_the_last_step_and_reset_steps_end_nothing():
    buffer = Buffer(8, view=Episodes(3))
    steps = [step(1), step(1), step(2, end="T"), step(2, end="T"), step(3), step(7, end="T")]
    batch = everything(buffer, added(buffer, steps, [1, 0, 1, 0, 0, 1], "extend"))
    assert (batch.data["obs"].tolist(), batch.episode.tolist()) == ([[1, 2, 0], [7, 0, 0]], [0, 1])
    assert not batch.data["truncated"].any()
