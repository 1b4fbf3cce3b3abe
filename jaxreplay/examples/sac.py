"""Soft actor-critic (SAC) on Pendulum, acting and learning in one `scan`.

SAC with a learned temperature is from Haarnoja et al. (2018), https://arxiv.org/abs/1812.05905.

python -m jaxreplay.examples.sac [--seed N]
"""

import argparse
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import gymnasium
import jax
import jax.numpy as jnp
import optax
from gymnasium.envs.phys2d.pendulum import PendulumFunctional
from tqdm import tqdm

import jaxreplay

NUM_ENVS, BATCH_SIZE, WARM_UP, TIME_LIMIT = 8, 128, 1000, 200
CHUNKS, CHUNK_STEPS = 20, 400
TARGET_ENTROPY, REWARD_SCALE = -1.0, 0.1

env = PendulumFunctional()
actor = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(2)])
critic = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(1)])
optimizer = optax.adam(optax.linear_schedule(3e-3, 0.0, CHUNKS * CHUNK_STEPS))
buffer = jaxreplay.Buffer(
    50_000, num_envs=NUM_ENVS, view=jaxreplay.Transitions(n_step=3, discount=0.98)
)


class Episode(NamedTuple):
    physics: jax.Array
    time: jax.Array


class Params(NamedTuple):
    actor: optax.Params
    critics: list[optax.Params]
    log_temperature: jax.Array


class Run(NamedTuple):
    params: Params
    target_critics: list[optax.Params]
    optimizer_state: optax.OptState
    replay: jaxreplay.State
    episodes: Episode


def policy(
    params: optax.Params, obs: jax.Array, key: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Returns an action `[..., 1]` in [-1, 1] and its log density. With no key it adds no noise."""
    mean, log_std = jnp.split(jnp.asarray(actor.apply(params, obs)), 2, axis=-1)
    log_std = jnp.clip(log_std, -5, 2)
    noise = jnp.zeros_like(mean) if key is None else jax.random.normal(key, mean.shape)
    raw = mean + jnp.exp(log_std) * noise
    # The log of tanh's derivative, in a form that doesn't overflow.
    log_slope = 2 * (jnp.log(2) - raw - nn.softplus(-2 * raw))
    return jnp.tanh(raw), (jax.scipy.stats.norm.logpdf(noise) - log_std - log_slope).sum(-1)


def q_values(critics: list[optax.Params], obs: jax.Array, action: jax.Array) -> jax.Array:
    """Returns the Q-values of both critics, with shape `[2, B]`."""
    inputs = jnp.concatenate([obs, action], -1)
    return jnp.stack([jnp.asarray(critic.apply(params, inputs))[..., 0] for params in critics])


def reset(key: jax.Array) -> Episode:
    return Episode(env.initial(key), jnp.int32(0))


def act(params: optax.Params, episode: Episode, key: jax.Array) -> tuple[Episode, dict[str, Any]]:
    """Takes a step in one env, and resets the env if its episode ends.

    The step's `next_obs` is the episode's final observation, not the one after the reset.
    """
    action_key, reset_key = jax.random.split(key)
    obs = env.observation(episode.physics, None)
    action, _ = policy(params, obs, action_key)
    torque = env.max_torque * action
    after = Episode(env.transition(episode.physics, torque), episode.time + 1)
    step: dict[str, Any] = {
        "obs": obs,
        "action": action,
        "reward": env.reward(episode.physics, torque, after.physics, None),
        "next_obs": env.observation(after.physics, None),
        "terminated": env.terminal(after.physics, None),  # Never, for Pendulum.
        "truncated": after.time >= TIME_LIMIT,
    }
    return optax.tree.where(step["terminated"] | step["truncated"], reset(reset_key), after), step


def loss(
    params: Params, target_critics: list[optax.Params], batch: jaxreplay.Batch, key: jax.Array
) -> jax.Array:
    """Sums the critic, actor and temperature losses. Each has a gradient only for its own part."""
    data, fixed, keys = batch.data, jax.lax.stop_gradient(params), jax.random.split(key)
    temperature = jnp.exp(fixed.log_temperature)

    action, log_density = policy(fixed.actor, data["next_obs"], keys[0])
    value = q_values(target_critics, data["next_obs"], action).min(0) - temperature * log_density
    target = REWARD_SCALE * data["reward"] + batch.discount * value
    critic_loss = jnp.square(q_values(params.critics, data["obs"], data["action"]) - target[None])

    action, log_density = policy(params.actor, data["obs"], keys[1])
    actor_loss = temperature * log_density - q_values(fixed.critics, data["obs"], action).min(0)

    excess_entropy = jax.lax.stop_gradient(-log_density.mean() - TARGET_ENTROPY)
    return critic_loss.mean() + actor_loss.mean() + params.log_temperature * excess_entropy


def learn(run: Run, key: jax.Array) -> Run:
    sample_key, loss_key = jax.random.split(key)
    batch = buffer.sample(run.replay, sample_key, BATCH_SIZE)
    grads = jax.grad(loss)(run.params, run.target_critics, batch, loss_key)
    updates, optimizer_state = optimizer.update(grads, run.optimizer_state)
    params: Any = optax.apply_updates(run.params, updates)
    target_critics: Any = optax.incremental_update(params.critics, run.target_critics, 0.02)
    return Run(params, target_critics, optimizer_state, run.replay, run.episodes)


def train_step(run: Run, key: jax.Array) -> tuple[Run, None]:
    keys = jax.random.split(key, NUM_ENVS + 1)
    episodes, steps = jax.vmap(act, (None, 0, 0))(run.params.actor, run.episodes, keys[1:])
    run = run._replace(episodes=episodes, replay=buffer.add(run.replay, steps))
    is_warm = buffer.can_sample(run.replay, WARM_UP)
    return jax.lax.cond(is_warm, lambda: learn(run, keys[0]), lambda: run), None


@functools.partial(jax.jit, donate_argnums=0)  # Donating `run` updates the buffer in place.
def train_chunk(run: Run, key: jax.Array) -> tuple[Run, jax.Array]:
    """Returns the updated run, and the mean return of recent episodes."""
    run, _ = jax.lax.scan(train_step, run, jax.random.split(key, CHUNK_STEPS))
    return run, buffer.episode_stats(run.replay, last=CHUNK_STEPS)["return_mean"]


@jax.jit
def start(key: jax.Array) -> Run:
    actor_key, env_key, *critic_keys = jax.random.split(key, 4)
    critics = [critic.init(critic_key, jnp.zeros(4)) for critic_key in critic_keys]
    params = Params(actor.init(actor_key, jnp.zeros(3)), critics, jnp.log(jnp.float32(0.1)))
    _, example = act(params.actor, reset(key), key)
    episodes = jax.vmap(reset)(jax.random.split(env_key, NUM_ENVS))
    return Run(params, critics, optimizer.init(params), buffer.init(example), episodes)


def train(seed: int) -> optax.Params:
    """Returns the trained actor's parameters."""
    start_key, *keys = jax.random.split(jax.random.key(seed), CHUNKS + 1)
    run = start(start_key)
    for key in (progress := tqdm(keys, "training", unit="chunk")):
        run, latest = train_chunk(run, key)
        progress.set_postfix({"return": float(latest)})
    return run.params.actor


def evaluate(params: optax.Params, seed: int, num_episodes: int = 100) -> float:
    """Returns the mean return in Gymnasium's Pendulum-v1, which varies widely with the start."""
    torque = jax.jit(lambda obs: env.max_torque * policy(params, obs, None)[0])
    pendulums, total = gymnasium.make_vec("Pendulum-v1", num_episodes), 0.0
    obs: jax.typing.ArrayLike = pendulums.reset(seed=seed * num_episodes)[0]
    for _ in range(TIME_LIMIT):
        obs, reward, *_ = pendulums.step(jax.device_get(torque(obs)))
        total += float(reward.mean())
    return total


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains SAC on Pendulum.")
    parser.add_argument("--seed", type=int, default=0, help="0 or more (default: 0)")
    args = parser.parse_args()
    if args.seed < 0:
        parser.error("--seed must be 0 or more")
    print(f"mean return: {evaluate(train(args.seed), args.seed):.1f}")


if __name__ == "__main__":
    main()
