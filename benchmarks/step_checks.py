"""What `Stateful`'s checks on steps add to a prioritized cycle from a Python loop.

python benchmarks/step_checks.py
"""

import statistics

import gymnasium
import jax
import numpy as np
from timing import hardware, take_turns

from jaxreplay import Buffer, Fields, Prioritized, Stateful, Transitions

TURNS, NUM_STEPS = 301, 2000
# The env, the number of envs, the batch size, and the buffer's `fields`.
ROWS = {
    "Pendulum, 32 envs": ("Pendulum-v1", 32, 256, Fields()),
    "Pendulum, 1 env, batch 32": ("Pendulum-v1", 1, 32, Fields()),
    "CartPole, 32 envs": ("CartPole-v1", 32, 256, Fields()),
    "the same, with a flag's function": (
        *("CartPole-v1", 32, 256),
        Fields(terminated=lambda step: step["terminated"]),
    ),
}


def random_play(name, num_envs):
    """Steps with their masks. The last ends every episode, so that they can be used again."""
    envs = gymnasium.make_vec(name, num_envs, "sync")
    envs.action_space.seed(0)
    obs, done, played = envs.reset(seed=0)[0], np.zeros(num_envs, bool), []
    for t in range(1, NUM_STEPS + 1):
        action = envs.action_space.sample()
        next_obs, reward, terminated, truncated, _ = envs.step(action)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        step |= {"terminated": terminated, "truncated": truncated | (t == NUM_STEPS)}
        played.append((step, ~done))
        obs, done = next_obs, terminated | truncated
    return played


def cycle_of(buffer, played, batch_size, check_steps):
    example = jax.tree.map(lambda x: x[0], played[0][0])
    replay, added = Stateful(buffer, buffer.init(example), check_steps=check_steps), 0
    for step, mask in played:
        replay.add(step, mask=mask)

    def cycle(_):
        nonlocal added
        step, mask = played[added % NUM_STEPS]
        added += 1
        replay.add(step, mask=mask)
        batch = replay.sample(batch_size)
        data = {name: np.asarray(value) for name, value in batch.data.items()}
        error = data["reward"] + np.asarray(batch.discount) * data["next_obs"][:, 0]
        replay.update_priorities(batch.index, error - data["obs"][:, 0])

    cycle(0), cycle(0)  # So that all is compiled.
    return cycle


def main():
    print(f"{hardware()}; jax {jax.__version__}\n")
    print("| workload | unchecked, µs | with the checks |\n|---|--:|--:|")
    for name, (env, num_envs, batch_size, fields) in ROWS.items():
        options = {"view": Transitions(3), "sampler": Prioritized(), "fields": fields}
        buffer, played = Buffer(10**6, num_envs=num_envs, **options), random_play(env, num_envs)
        cycles = {x: cycle_of(buffer, played, batch_size, x) for x in (False, True)}
        off, on = take_turns(cycles, TURNS).values()
        more = statistics.median(np.divide(on.microseconds, off.microseconds)) - 1
        print(f"| {name} | {off.text()} | {more:+.1%} |", flush=True)


if __name__ == "__main__":
    main()
