"""Draws the manual's figures into the current folder."""

import jax
import numpy as np
from matplotlib import pyplot as plt

import jaxreplay
from jaxreplay import plot

rng = np.random.default_rng(0)


def random_steps(*shape, episode_length):
    return {
        "reward": rng.random(shape),
        "next_obs": np.zeros(shape),
        "terminated": rng.random(shape) < 0.7 / episode_length,
        "truncated": rng.random(shape) < 0.3 / episode_length,
    }


example = {"reward": 0.0, "next_obs": 0.0, "terminated": False, "truncated": False}
buffer = jaxreplay.Buffer(
    120, num_envs=5, view=jaxreplay.Transitions(n_step=3), sampler=jaxreplay.Prioritized()
)
state = buffer.extend(
    buffer.init(example),
    random_steps(44, 5, episode_length=9),
    mask=rng.random((44, 5)) < [1.0, 0.85, 0.7, 0.9, 0.4],  # The envs advance at different rates.
    priority=rng.lognormal(sigma=2, size=(44, 5)),
)
plot.rings(buffer, state)
with plt.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
    plt.savefig("rings.svg", metadata={"Date": None})

# The distributions of a larger buffer.
buffer = jaxreplay.Buffer(40_000, num_envs=8, sampler=jaxreplay.Prioritized())
steps = random_steps(5000, 8, episode_length=50)
progress = np.linspace(0, 1, 5000)[:, None]
steps["reward"] *= progress
priority = rng.lognormal(4 * progress, size=(5000, 8))  # Higher for newer steps.
state = buffer.extend(buffer.init(example), steps, priority=priority)

figure, axes = plt.subplots(1, 3, figsize=(15, 3.4), layout="constrained")
plot.priorities(buffer, state, ax=axes[0])
plot.ages(buffer, state, batch=buffer.sample(state, jax.random.key(0), 2048), ax=axes[1])
plot.returns(buffer, state, ax=axes[2])
figure.savefig("priorities.png", dpi=80)

# A falling ball, in episodes of five steps.
y, x = np.mgrid[:48, :48]
time = np.arange(20)[:, None, None] % 5
ball = np.hypot(x - 8 - 8 * time, y - 8 - 2 * time**2) < 6

buffer = jaxreplay.Buffer(20, view=jaxreplay.Sequences(8), fields=jaxreplay.Fields(truncated=None))
state = buffer.init({"obs": ball[0], "terminated": False})
state = buffer.extend(state, {"obs": ball, "terminated": time.ravel() == 4})
batch = buffer.get(state, jaxreplay.Index(env=0, t=[2]))
plot.filmstrip(batch)
plt.savefig("filmstrip.png", dpi=90)
