"""Recurrent Q-learning as in R2D2, on a task that needs memory.

R2D2 is from Kapturowski et al. (2019), https://openreview.net/forum?id=r1lyTjAqYX.

An episode's first observation names one of four doors. The agent then walks down a corridor of
random length, and gets a reward of 1 if it opens that door at the end. Without memory it can only
guess, for a mean return of 0.25.

python -m jaxreplay.examples.recurrent [--seed N] [--no-memory]
"""

import argparse
import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike
from tqdm import tqdm

import jaxreplay

DOORS, SHORTEST, LONGEST = 4, 6, 12
NUM_ENVS, BATCH_SIZE, WARM_UP, HIDDEN, EPSILON = 16, 32, 100, 32, 0.2
BURN_IN, LEARNED = 4, 12  # A sequence has this many burn-in steps, then steps with a loss.
CHUNKS, CHUNK_STEPS = 20, 100

optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adam(3e-3))
# The recurrent `state` is stored only at the steps where a sequence starts.
buffer = jaxreplay.Buffer(
    20_000,
    num_envs=NUM_ENVS,
    view=jaxreplay.Sequences(BURN_IN + LEARNED, stride=LEARNED // 2, start_fields=("state",)),
    sampler=jaxreplay.Prioritized(alpha=0.9, beta=0.6),
)


class Network(nn.Module):
    @nn.compact
    def __call__(self, state: jax.Array, obs: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the next recurrent state, and the Q-value of each door."""
        state, output = nn.GRUCell(HIDDEN)(state, obs)
        return state, nn.Dense(DOORS)(nn.relu(nn.Dense(HIDDEN)(output)))


class Episode(NamedTuple):
    door: jax.Array
    length: jax.Array
    time: jax.Array
    state: jax.Array  # The agent's recurrent state.


class Run(NamedTuple):
    params: optax.Params
    target_params: optax.Params
    optimizer_state: optax.OptState
    replay: jaxreplay.State
    episodes: Episode


def forward(params: optax.Params, state: jax.Array, obs: jax.Array, remember: ArrayLike) -> Any:
    """Runs the network for one step, from a zero state unless `remember` is true."""
    return Network().apply(params, jnp.where(remember, state, 0.0), obs)


def reset(key: jax.Array) -> Episode:
    door_key, length_key = jax.random.split(key)
    door = jax.random.randint(door_key, (), 0, DOORS)
    length = jax.random.randint(length_key, (), SHORTEST, LONGEST + 1)
    return Episode(door, length, jnp.int32(0), jnp.zeros(HIDDEN))


def observe(episode: Episode) -> jax.Array:
    cue = nn.one_hot(episode.door, DOORS) * (episode.time == 0)
    return jnp.append(cue, episode.time == episode.length - 1)


def act(
    params: optax.Params, memory: bool, explore: float, episode: Episode, key: jax.Array
) -> tuple[Episode, dict[str, Any]]:
    """Takes an epsilon-greedy step in one env, and resets the env if its episode ends.

    The step's `next_obs` is the episode's final observation, not the one after the reset.
    """
    coin_key, action_key, reset_key = jax.random.split(key, 3)
    obs, at_doors = observe(episode), episode.time == episode.length - 1
    state, values = forward(params, episode.state, obs, memory)
    action = jnp.where(
        jax.random.bernoulli(coin_key, explore),
        jax.random.randint(action_key, (), 0, DOORS),
        values.argmax(),
    )
    after = episode._replace(time=episode.time + 1, state=state)
    step: dict[str, Any] = {
        "state": episode.state,
        "obs": obs,
        "action": action,
        "reward": jnp.where(at_doors & (action == episode.door), 1.0, 0.0),
        "next_obs": observe(after),
        "terminated": at_doors,
        "truncated": False,  # This task has no time limit.
    }
    return optax.tree.where(step["terminated"] | step["truncated"], reset(reset_key), after), step


act_in_all = jax.vmap(act, in_axes=(None, None, None, 0, 0))


def unroll(params: optax.Params, memory: bool, sequence: jaxreplay.Batch) -> Any:
    """Returns the Q-values of `obs` and of `next_obs`, each `[LEARNED, DOORS]`, in one sequence.

    The burn-in before those steps refreshes the stale stored state.
    """

    def step(state: jax.Array, inputs: tuple[jax.Array, ...]) -> Any:
        obs, next_obs, first = inputs
        state, values = forward(params, state, obs, memory & ~first)
        # The following step's values won't do: after a time limit, it is in another episode.
        return state, (values, forward(params, state, next_obs, memory)[1])

    inputs = sequence.data["obs"], sequence.data["next_obs"], sequence.first
    state, _ = jax.lax.scan(step, sequence.start["state"], tuple(x[:BURN_IN] for x in inputs))
    return jax.lax.scan(step, jax.lax.stop_gradient(state), tuple(x[BURN_IN:] for x in inputs))[1]


def td_errors(
    params: optax.Params, target_params: optax.Params, memory: bool, batch: jaxreplay.Batch
) -> jax.Array:
    """Returns the `[B, LEARNED]` errors of 3-step Double Q-learning."""
    unroll_all = jax.vmap(unroll, in_axes=(None, None, 0))
    values, next_values = unroll_all(params, memory, batch)
    _, target_values = unroll_all(target_params, memory, batch)
    next_value = (target_values * nn.one_hot(next_values.argmax(-1), DOORS)).sum(-1)
    data = jax.tree.map(lambda x: x[:, BURN_IN:], batch.data)
    outcomes = data["reward"], data["terminated"], data["truncated"]
    target = jaxreplay.n_step_returns(*outcomes, n_step=3, next_value=next_value, axis=1)
    return target - (values * nn.one_hot(data["action"], DOORS)).sum(-1)


def loss(
    params: optax.Params, target_params: optax.Params, memory: bool, batch: jaxreplay.Batch
) -> tuple[jax.Array, jax.Array]:
    """Returns the loss, and each sequence's priority: a mix of its largest and mean TD error."""
    error = jnp.abs(td_errors(params, target_params, memory, batch))
    priority = 0.9 * error.max(1) + 0.1 * error.mean(1)
    return jnp.mean(batch.weight * jnp.square(error).mean(1)), priority


def learn(run: Run, memory: bool, key: jax.Array) -> Run:
    batch = buffer.sample(run.replay, key, BATCH_SIZE)
    grads, priority = jax.grad(loss, has_aux=True)(run.params, run.target_params, memory, batch)
    updates, optimizer_state = optimizer.update(grads, run.optimizer_state)
    params = optax.apply_updates(run.params, updates)
    target_params = optax.incremental_update(params, run.target_params, 0.05)
    replay = buffer.update_priorities(run.replay, batch.index, priority)
    return Run(params, target_params, optimizer_state, replay, run.episodes)


def train_step(memory: bool, run: Run, key: jax.Array) -> tuple[Run, None]:
    keys = jax.random.split(key, NUM_ENVS + 1)
    episodes, steps = act_in_all(run.params, memory, EPSILON, run.episodes, keys[1:])
    run = run._replace(episodes=episodes, replay=buffer.add(run.replay, steps))
    is_warm = buffer.can_sample(run.replay, WARM_UP)
    return jax.lax.cond(is_warm, lambda: learn(run, memory, keys[0]), lambda: run), None


@functools.partial(jax.jit, donate_argnums=0)  # Donating `run` updates the buffer in place.
def train_chunk(run: Run, memory: bool, key: jax.Array) -> tuple[Run, jax.Array]:
    """Returns the updated run, and the mean return of recent episodes, exploration included."""
    keys = jax.random.split(key, CHUNK_STEPS)
    run, _ = jax.lax.scan(functools.partial(train_step, memory), run, keys)
    return run, buffer.episode_stats(run.replay, last=CHUNK_STEPS)["return_mean"]


@jax.jit
def start(key: jax.Array) -> Run:
    params = Network().init(key, jnp.zeros(HIDDEN), jnp.zeros(DOORS + 1))
    _, example = act(params, True, 0.0, reset(key), key)
    episodes = jax.vmap(reset)(jax.random.split(key, NUM_ENVS))
    return Run(params, params, optimizer.init(params), buffer.init(example), episodes)


@jax.jit
def greedy_return(params: optax.Params, memory: bool, key: jax.Array) -> jax.Array:
    """Returns the greedy policy's mean return over 1000 episodes."""
    keys = jax.random.split(key, 1000)
    episodes = jax.vmap(reset)(keys)
    _, steps = jax.lax.scan(
        lambda e, _: act_in_all(params, memory, 0.0, e, keys), episodes, length=LONGEST
    )
    outcomes = steps["reward"], steps["terminated"], steps["truncated"]
    return jaxreplay.discounted_returns(*outcomes, discount=1.0)[0].mean()


def train_and_test(seed: int, memory: bool = True) -> float:
    """Returns the trained agent's mean return. Without `memory`, its state is reset every step."""
    start_key, test_key, *keys = jax.random.split(jax.random.key(seed), CHUNKS + 2)
    run = start(start_key)
    for key in (progress := tqdm(keys, "training", unit="chunk")):
        run, latest = train_chunk(run, memory, key)
        progress.set_postfix({"return": float(latest)})
    return float(greedy_return(run.params, memory, test_key))


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains a recurrent Q-learner to recall a cue.")
    parser.add_argument("--seed", type=int, default=0, help="0 or more (default: 0)")
    parser.add_argument("--no-memory", action="store_true", help="clear the state at every step")
    args = parser.parse_args()
    if args.seed < 0:
        parser.error("--seed must be 0 or more")
    print(f"mean return: {train_and_test(args.seed, not args.no_memory):.3f}")


if __name__ == "__main__":
    main()
