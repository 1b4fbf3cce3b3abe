"""Double DQN on CartPole with 3-step prioritized replay, acting and learning in one `scan`.

Double DQN is from van Hasselt et al. (2015), https://arxiv.org/abs/1509.06461.

python -m jaxreplay.examples.dqn [--seed N] [--plot curve.png]
"""

import argparse
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import optax
from gymnasium.envs.phys2d.cartpole import CartPoleFunctional, CartPoleParams
from matplotlib.figure import Figure
from tqdm import tqdm

import jaxreplay

NUM_ENVS, BATCH_SIZE, WARM_UP, TIME_LIMIT = 8, 64, 1000, 500
CHUNKS, CHUNK_STEPS = 40, 500  # The policy is evaluated after each chunk of steps.
STEPS = CHUNKS * CHUNK_STEPS

env = CartPoleFunctional()
physics = CartPoleParams(polemass_length=0.05)  # As in CartPole-v1.
network = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(2)])
optimizer = optax.chain(
    optax.clip_by_global_norm(10.0), optax.adam(optax.linear_schedule(2e-3, 0.0, STEPS))
)
epsilon = optax.linear_schedule(1.0, 0.05, STEPS // 5)
beta = optax.linear_schedule(0.4, 1.0, STEPS)
buffer = jaxreplay.Buffer(
    50_000,
    num_envs=NUM_ENVS,
    view=jaxreplay.Transitions(n_step=3, discount=0.99),
    sampler=jaxreplay.Prioritized(alpha=0.6),
)


class Episode(NamedTuple):
    obs: jax.Array
    time: jax.Array


class Run(NamedTuple):
    params: optax.Params
    target_params: optax.Params
    optimizer_state: optax.OptState
    replay: jaxreplay.State
    episodes: Episode


def q_values(params: optax.Params, obs: jax.Array) -> jax.Array:
    return jnp.asarray(network.apply(params, obs))


def reset(key: jax.Array) -> Episode:
    return Episode(env.initial(key, physics), jnp.int32(0))


def act(
    params: optax.Params, explore: jax.typing.ArrayLike, episode: Episode, key: jax.Array
) -> tuple[Episode, dict[str, jax.Array]]:
    """Takes an epsilon-greedy step in one env, and resets the env if its episode ends.

    The step's `next_obs` is the episode's final observation, not the one after the reset.
    """
    coin_key, action_key, reset_key = jax.random.split(key, 3)
    action = jnp.where(
        jax.random.bernoulli(coin_key, explore),
        jax.random.randint(action_key, (), 0, 2),
        q_values(params, episode.obs).argmax(),
    )
    after = Episode(env.transition(episode.obs, action, None, physics), episode.time + 1)
    step: dict[str, Any] = {
        "obs": episode.obs,
        "action": action,
        "reward": 1.0,
        "next_obs": after.obs,
        "terminated": env.terminal(after.obs, None, physics),
        "truncated": after.time >= TIME_LIMIT,
    }
    return optax.tree.where(step["terminated"] | step["truncated"], reset(reset_key), after), step


act_in_all = jax.vmap(act, in_axes=(None, None, 0, 0))


def loss(
    params: optax.Params, target_params: optax.Params, batch: jaxreplay.Batch
) -> tuple[jax.Array, jax.Array]:
    """Returns the importance-weighted loss, and the TD errors to use as new priorities."""
    data, rows = batch.data, jnp.arange(BATCH_SIZE)
    best_next = q_values(params, data["next_obs"]).argmax(-1)
    next_value = q_values(target_params, data["next_obs"])[rows, best_next]
    target = data["reward"] + batch.discount * next_value
    td_error = target - q_values(params, data["obs"])[rows, data["action"]]
    return jnp.mean(batch.weight * optax.huber_loss(td_error)), td_error


def learn(run: Run, time: jax.Array, key: jax.Array) -> Run:
    batch = buffer.sample(run.replay, key, BATCH_SIZE, beta=jnp.asarray(beta(time)))
    grads, td_error = jax.grad(loss, has_aux=True)(run.params, run.target_params, batch)
    updates, optimizer_state = optimizer.update(grads, run.optimizer_state)
    params = optax.apply_updates(run.params, updates)
    target_params = optax.incremental_update(params, run.target_params, 0.02)
    replay = buffer.update_priorities(run.replay, batch.index, td_error)
    return Run(params, target_params, optimizer_state, replay, run.episodes)


def train_step(seed: jax.Array, run: Run, time: jax.Array) -> tuple[Run, None]:
    keys = jax.random.split(jax.random.fold_in(seed, time), NUM_ENVS + 1)
    episodes, steps = act_in_all(run.params, epsilon(time), run.episodes, keys[1:])
    run = run._replace(episodes=episodes, replay=buffer.add(run.replay, steps))
    is_warm = buffer.can_sample(run.replay, WARM_UP)
    return jax.lax.cond(is_warm, lambda: learn(run, time, keys[0]), lambda: run), None


@functools.partial(jax.jit, donate_argnums=0)  # Donating `run` updates the buffer in place.
def train_chunk(run: Run, seed: jax.Array, chunk: int) -> Run:
    times = chunk * CHUNK_STEPS + jnp.arange(CHUNK_STEPS)
    return jax.lax.scan(functools.partial(train_step, seed), run, times)[0]


@jax.jit
def start(key: jax.Array) -> Run:
    episode = reset(key)
    params = network.init(key, episode.obs)
    _, example = act(params, 0.0, episode, key)
    episodes = jax.vmap(reset)(jax.random.split(key, NUM_ENVS))
    return Run(params, params, optimizer.init(params), buffer.init(example), episodes)


@jax.jit
def greedy_return(params: optax.Params, key: jax.Array) -> jax.Array:
    """Returns the greedy policy's mean return over 32 episodes in the JAX env."""
    keys = jax.random.split(key, 32)
    episodes = jax.vmap(reset)(keys)
    _, steps = jax.lax.scan(
        lambda e, _: act_in_all(params, 0.0, e, keys), episodes, length=TIME_LIMIT
    )
    outcomes = steps["reward"], steps["terminated"], steps["truncated"]
    return jaxreplay.discounted_returns(*outcomes, discount=1.0)[0].mean()


def train(seed: int) -> tuple[optax.Params, list[float]]:
    """Returns the best parameters, since DQN's performance can collapse, and the learning curve."""
    start_key, train_key, test_key = jax.random.split(jax.random.key(seed), 3)
    run, best_params = start(start_key), None
    curve: list[float] = []
    for chunk in (progress := tqdm(range(CHUNKS), "training", unit="chunk")):
        run = train_chunk(run, train_key, chunk)
        curve.append(float(greedy_return(run.params, test_key)))
        if curve[-1] == max(curve):
            best_params = jax.tree.map(jnp.copy, run.params)  # The next chunk donates `run`.
        progress.set_postfix({"return": curve[-1]})
    return best_params, curve


def evaluate(params: optax.Params, seed: int, num_episodes: int = 20) -> float:
    """Returns the greedy policy's mean return in Gymnasium's standard CartPole-v1."""
    policy = jax.jit(lambda obs: q_values(params, obs).argmax())
    cartpole, total = gymnasium.make("CartPole-v1"), 0.0
    for episode in range(num_episodes):
        (obs, _), done = cartpole.reset(seed=seed * num_episodes + episode), False
        while not done:
            obs, reward, terminated, truncated, _ = cartpole.step(int(policy(obs)))
            total, done = total + float(reward), terminated or truncated
    return total / num_episodes


def save_curve(curve: list[float], path: str) -> None:
    figure = Figure(figsize=(6, 3.5), layout="constrained")
    axes = figure.add_subplot(xlabel="env steps", ylabel="greedy return", title="DQN on CartPole")
    axes.plot(jnp.arange(1, CHUNKS + 1) * CHUNK_STEPS * NUM_ENVS, curve)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains Double DQN on CartPole.")
    parser.add_argument("--seed", type=int, default=0, help="0 or more (default: 0)")
    parser.add_argument("--plot", metavar="FILE", help="save the learning curve as a picture")
    args = parser.parse_args()
    if args.seed < 0:
        parser.error("--seed must be 0 or more")
    params, curve = train(args.seed)
    print(f"mean return: {evaluate(params, args.seed):.1f}")
    if args.plot:
        save_curve(curve, args.plot)


if __name__ == "__main__":
    main()
