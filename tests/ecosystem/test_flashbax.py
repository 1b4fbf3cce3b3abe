"""The manual's DQN moves from Flashbax by changing only the lines that touch the buffer."""

import difflib
import re
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
from helpers import KEY

MANUAL = Path(__file__).parents[2] / "docs/migrating.md"
SETUP, BEFORE, AFTER, *_ = re.findall(r"^```python\n(.*?)^```$", MANUAL.read_text(), re.M | re.S)
MARK = "  # changed"


@pytest.fixture(scope="module")
def page():
    names = {"__name__": "__main__"}
    exec(SETUP + BEFORE + AFTER, names)
    return names


def test_only_the_marked_lines_change_and_they_all_touch_the_buffer():
    before, after = BEFORE.splitlines()[1:], AFTER.splitlines()[1:]  # The names differ.
    diff = list(difflib.ndiff(before, [line.removesuffix(MARK) for line in after]))
    removed, added = ([line[2:] for line in diff if line[0] == sign] for sign in "-+")

    assert [line + MARK for line in added] == [line for line in after if line.endswith(MARK)]
    assert [line for line in added if not re.search(r"\b(jaxreplay|buffer|batch)\.", line)] == []
    # The buffer takes over the discount, and nothing else of the agent's.
    others = [line.strip() for line in removed if not re.search(r"\b(buffer|batch)\b", line)]
    assert others == ["discount = 0.99 * (1 - step.done)"]


def run_lines(program, pattern, names):
    """Runs the lines of a program that assign to these names, and returns all the names."""
    names = dict(names)
    exec("\n".join(re.findall(rf"^ +((?:{pattern}) = .*)", program, re.M)), names)
    return names


@pytest.mark.slow
def test_both_buffers_give_the_same_transitions(page):
    obs = np.arange(48.0).reshape(6, 8) + 1
    done = obs % 5 == 0
    steps = page["Step"](obs, obs.astype(np.int32) % 2, obs / 2, done)
    # Flashbax waits for a successor even after an episode's end, so the last row is left out.
    expected = {
        (obs[t, e], obs[t, e] % 2, obs[t, e] / 2, 0 if done[t, e] else obs[t + 1, e])
        for t, e in np.ndindex(5, 8)
    }

    def transitions(program, *batch_size):
        buffer = run_lines(program, "view|fields|buffer", page)["buffer"]
        state, add = buffer.init(jax.tree.map(lambda x: x[0, 0], steps)), jax.jit(buffer.add)
        for t in range(6):
            state = add(state, jax.tree.map(lambda x, t=t: x[t], steps))
        found = set()
        for key in jax.random.split(KEY, 20):
            batch = buffer.sample(state, key, *batch_size)
            names = run_lines(program, "step, next_obs|discount", {"batch": batch})
            step, bootstrap = names["step"], names["discount"] * names["next_obs"] / 0.99
            rows = np.stack([step.obs, step.action, step.reward, bootstrap], 1).round(3)
            found |= {tuple(row) for row in rows.tolist() if row[0] < obs[5, 0]}
        return found

    assert transitions(BEFORE) == expected
    assert transitions(AFTER, 64) == expected


@pytest.mark.slow
@pytest.mark.usefixtures("optimizing_compiler")
def test_the_port_learns_to_balance_the_pole(page):
    params = jax.jit(page["train_with_jaxreplay"])(KEY)
    policy = jax.jit(lambda obs: page["network"].apply(params, obs).argmax(-1))
    envs = gymnasium.make_vec("CartPole-v1", 20)
    (obs, _), is_up, lengths = envs.reset(seed=0), np.ones(20, bool), np.zeros(20)
    while is_up.any():
        obs, _, terminated, truncated, _ = envs.step(np.asarray(policy(obs)))
        lengths, is_up = lengths + is_up, is_up & ~terminated & ~truncated
    assert lengths.mean() > 100  # A random policy lasts about 22 steps.
