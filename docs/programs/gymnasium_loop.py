"""`Stateful` in a Gymnasium loop: threads, checkpoints, and demonstrations in a mixture."""

from concurrent.futures import ThreadPoolExecutor

import gymnasium
import jax
import numpy as np

import jaxreplay

envs = gymnasium.make_vec("CartPole-v1", num_envs=4)
obs, info = envs.reset(seed=0)
example = {
    "obs": obs[0],
    "action": 0,
    "reward": 0.0,
    "next_obs": obs[0],
    "terminated": False,
    "truncated": False,
}
buffer = jaxreplay.Buffer(
    10_000, num_envs=4, view=jaxreplay.Transitions(3), sampler=jaxreplay.Prioritized()
)
replay = jaxreplay.Stateful(buffer, buffer.init(example), seed=0)

done = np.zeros(4, bool)
for _ in range(100):
    action = envs.action_space.sample()
    next_obs, reward, terminated, truncated, info = envs.step(action)
    step = dict(zip(example, (obs, action, reward, next_obs, terminated, truncated), strict=True))
    replay.add(step, mask=~done)  # Skip the reset step that follows each episode's end.
    obs, done = next_obs, terminated | truncated

batch = replay.sample(32)
replay.update_priorities(batch.index, np.ones(32))

# A thread adds steps, and the learner samples at most two rows for each.
small = jaxreplay.Buffer(100)
limited = jaxreplay.Stateful(small, small.init({"x": 0}), samples_per_step=2)
with ThreadPoolExecutor() as pool:
    pool.submit(limited.extend, {"x": np.arange(16)})
    batches = limited.batches(8, timeout=60)
    assert [next(batches).valid.all() for _ in range(4)] == [True] * 4
    batches.close()

# A restored state draws the same batches.
state = replay.state
jaxreplay.save("checkpoint", buffer, state)
restored = jaxreplay.restore("checkpoint", buffer, example, continue_episodes=True)

key = jax.random.key(1)
assert (buffer.sample(restored, key, 8).index.t == buffer.sample(state, key, 8).index.t).all()

replay.save("checkpoint")  # Also saves the random key, and doesn't copy the state.
replay = jaxreplay.Stateful.restore("checkpoint", buffer, example)  # For fresh envs.


# A scripted policy stands in for an expert, whose demonstrations fill a quarter of every batch.
def play(policy, num_steps):
    obs, _ = envs.reset(seed=0)
    done = np.zeros(4, bool)
    for _ in range(num_steps):
        action = policy(obs)
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        values = obs, action, reward, next_obs, terminated, truncated
        yield dict(zip(example, values, strict=True)), ~done
        obs, done = next_obs, terminated | truncated


def expert(obs):  # Push the cart in the direction that the pole is falling.
    return (obs[:, 2] + obs[:, 3] > 0).astype(int)


demos = jaxreplay.Buffer(400, num_envs=4, view=buffer.view, sampler=buffer.sampler)
buffers = {"demos": demos, "online": buffer}
mixture = jaxreplay.Mixture(buffers, shares={"demos": 0.25, "online": 0.75})
mixed = jaxreplay.Stateful(mixture, {name: each.init(example) for name, each in buffers.items()})

for step, is_real in play(expert, 100):
    mixed.add(step, mask=is_real, source="demos")
mixed.truncate(source="demos")

for step, is_real in play(lambda obs: envs.action_space.sample(), 50):
    mixed.add(step, mask=is_real, source="online")
    if mixed.can_sample(100, source="online"):
        batch = mixed.sample(32)
        mixed.update_priorities(batch.index, np.ones(32))  # Your TD errors.
assert np.count_nonzero(batch.index.source == 0) == 8

mixed.save("mixed")
resumed = jaxreplay.Stateful.restore("mixed", mixture, example, continue_episodes=True)
assert resumed.num_items() == mixed.num_items()
