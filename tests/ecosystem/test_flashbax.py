"""The manual's DQN moves from Flashbax by changing only the lines that touch the buffer."""

import difflib
import re
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import jax
import numpy as np
import pytest
from helpers import KEY, everything, filled

import jaxreplay

DOCS = Path(__file__).parents[2] / "docs"
PROGRAM = (DOCS / "programs/flashbax_dqn.py").read_text()
SETUP, BEFORE, AFTER = re.split(r"\n\n# (?:Before|After).*\n", PROGRAM)
MANUAL = (DOCS / "guides/migrating.md").read_text()
(ANAKIN,) = re.findall(r"^```python\n(.*?)^```$", MANUAL, re.M | re.S)
MARK = "  # changed"


@pytest.fixture(scope="module")
def page():
    names = {"__name__": "__main__"}
    exec(SETUP + BEFORE + AFTER + ANAKIN, names)
    return names


def test_only_the_marked_lines_change_and_they_all_touch_the_buffer():
    before, after = BEFORE.splitlines()[1:], AFTER.splitlines()[1:]  # The names differ.
    diff = list(difflib.ndiff(before, [line.removesuffix(MARK) for line in after]))
    removed, added = ([line[2:] for line in diff if line[0] == sign] for sign in "-+")

    assert [line + MARK for line in added] == [line for line in after if line.endswith(MARK)]
    assert [line for line in added if not re.search(r"\b(jaxreplay|buffer|batch)\.", line)] == []
    # The buffer takes over the episodes' ends, and nothing else of the agent's.
    others = [line.strip() for line in removed if not re.search(r"\b(buffer|batch)\b", line)]
    code = [line for line in others if not line.startswith("#")]
    assert code == ["discount, weight = 0.99 * ~step.terminated, ~step.truncated"]


def run_lines(program, pattern, names):
    """Runs the lines of a program that assign to these names, and returns all the names."""
    names = dict(names)
    exec("\n".join(re.findall(rf"^ +((?:{pattern}) = .*)", program, re.M)), names)
    return names


@pytest.mark.slow
def test_both_buffers_give_the_same_transitions(page):
    obs = np.arange(48.0).reshape(6, 8) + 1
    fell, timed_out = obs % 5 == 0, obs % 5 == 2
    steps = page["Step"](obs, obs.astype(np.int32) % 2, obs / 2, fell, timed_out)
    # Flashbax waits for a successor even after an episode's end, so the last row is left out.
    expected = {
        (obs[t, e], obs[t, e] % 2, obs[t, e] / 2, 0 if fell[t, e] else obs[t + 1, e])
        for t, e in np.ndindex(5, 8)
        if not timed_out[t, e]
    }

    def transitions(program, *batch_size):
        buffer = run_lines(program, "view|fields|buffer", page)["buffer"]
        state, add = buffer.init(jax.tree.map(lambda x: x[0, 0], steps)), jax.jit(buffer.add)
        for t in range(6):
            state = add(state, jax.tree.map(lambda x, t=t: x[t], steps))
        found = set()
        for key in jax.random.split(KEY, 20):
            batch = buffer.sample(state, key, *batch_size)
            names = run_lines(program, "step, next_obs|discount, weight", {"batch": batch})
            step, bootstrap = names["step"], names["discount"] * names["next_obs"] / 0.99
            rows = np.stack([step.obs, step.action, step.reward, bootstrap], 1).round(3)
            rows = rows[np.asarray(names["weight"]) == 1]
            found |= {tuple(row) for row in rows.tolist() if row[0] < obs[5, 0]}
        return found

    assert transitions(BEFORE) == expected
    assert transitions(AFTER, 64) == expected


@pytest.mark.slow
@pytest.mark.parametrize(("angle", "flags"), [(0.0, (False, True)), (1.0, (True, False))])
def test_the_time_limit_is_no_termination(page, angle, flags):
    obs = np.float32([0, 0, angle, 0])
    (_, time), step = page["act"](page["network"].init(KEY, obs), (obs, 499), KEY)
    assert (step.terminated, step.truncated, time) == (*flags, 0)


class Snake:
    """Resets itself as Jumanji's does, with a discount of 0 at either end. Action 1 is fatal."""

    time_limit = 3

    def at(self, episode, step_count, reward=0.0, last=False):
        observation = SimpleNamespace(grid=10 * episode + step_count)
        outcome = {"reward": reward, "discount": 1.0 - last, "last": lambda: last}
        state = SimpleNamespace(episode=episode, step_count=step_count)
        return state, SimpleNamespace(observation=observation, **outcome)

    def step(self, state, action):
        count = state.step_count + 1
        if action == 1 or count == self.time_limit:
            return self.at(state.episode + 1, 0, float(count), last=True)
        return self.at(state.episode, count, float(count))


def test_the_anakin_port_ends_episodes_on_time(page):
    env, steps = Snake(), []
    state, timestep = env.at(0, 0)
    for action in [0, 1, 0, 0, 0, 1]:
        state, timestep, step = page["anakin_step"](env, state, timestep, action)
        steps.append(step)
    buffer = jaxreplay.Buffer(8, view=jaxreplay.Transitions(2, discount=0.5), fields=page["fields"])
    batch = everything(buffer, filled(buffer, steps))

    assert batch.data["obs"].tolist() == [0, 1, 10, 11, 20]  # The time limit hides what follows 12.
    assert batch.data["reward"].tolist() == [2, 2, 2, 2, 1]
    assert batch.discount.tolist() == [0, 0, 0.25, 0.5, 0]
    assert batch.next["obs"][2:4].tolist() == [12, 12]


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
