"""Double DQN on Gymnasium's CartPole, with actors in other processes and replay in host memory.

python -m jaxreplay.examples.actors [--seed N] [--ray [ADDRESS]]
"""

import argparse
import contextlib
import functools
import importlib.util
import itertools
import multiprocessing
import os
from collections.abc import Callable, Iterator
from typing import Any

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import optax
from tqdm import tqdm

import jaxreplay

NUM_ACTORS, WARM_UP, TIME_LIMIT = 2, 1000, 500
MOST_BATCHES, UPDATES, ROWS = 10_000, 16, 64  # A batch has the rows of several updates.
LAYERS = list(itertools.pairwise([4, 64, 64, 2]))
NUM_PARAMS = sum((inputs + 1) * outputs for inputs, outputs in LAYERS)
learning_rate = optax.linear_schedule(2e-3, 2e-4, 20_000)
optimizer = optax.chain(optax.clip_by_global_norm(10.0), optax.adam(learning_rate))


def q_values(params: Any, x: Any) -> Any:
    """A network in one flat vector. It runs on NumPy in the actors, and on JAX in the learner."""
    x = x * np.array([1, 1, 10, 1], np.float32)  # The pole's angle is the smallest by far.
    for inputs, outputs in LAYERS:
        layer, params = params[: (inputs + 1) * outputs], params[(inputs + 1) * outputs :]
        x = x @ layer[outputs:].reshape(inputs, outputs) + layer[:outputs]
        x = x * (x > 0) if len(params) else x
    return x


def episode(params: np.ndarray, explore: float, random: np.random.Generator) -> Iterator[dict]:
    env, done = gymnasium.make("CartPole-v1"), False
    obs, _ = env.reset(seed=int(random.integers(2**31)))
    while not done:
        action = random.integers(2) if random.random() < explore else q_values(params, obs).argmax()
        next_obs, reward, terminated, truncated, _ = env.step(action)
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": next_obs}
        yield step | {"terminated": terminated, "truncated": truncated}
        obs, done = next_obs, terminated or truncated


def act(writer: Any, latest_params: Callable[[], Any], seed: tuple[int, int]) -> None:
    """An actor's whole program. It never starts a JAX backend."""
    random = np.random.default_rng(seed)
    for number in itertools.count():
        for step in episode(latest_params(), max(1 - number / 100, 0.05), random):
            writer.add(step)  # This waits while the learner is more than `max_lag` behind.


@contextlib.contextmanager
def local_actors(replay: jaxreplay.Stateful, params: np.ndarray, seed: int) -> Iterator[Callable]:
    """Runs the actors, and gives the function that sends them new parameters."""
    context = multiprocessing.get_context("spawn")  # JAX's threads don't survive a fork.
    latest = functools.partial(np.frombuffer, context.RawArray("f", params.tolist()), np.float32)
    actors = [
        context.Process(target=act, args=(replay.writer(i), latest, (seed, i)))
        for i in range(NUM_ACTORS)
    ]
    for actor in actors:
        actor.start()
    yield lambda params: np.copyto(latest(), params)
    for actor in actors:
        actor.kill()  # Safe at any moment.
        actor.join()


class Parameters:
    def set(self, params: np.ndarray) -> None:
        self.params = params

    def get(self) -> np.ndarray:
        return self.params


@contextlib.contextmanager
def ray_actors(replay: jaxreplay.Stateful, params: np.ndarray, seed: int) -> Iterator[Callable]:
    """The same, on any nodes of a Ray cluster."""
    import ray

    latest: Any = ray.remote(Parameters).remote()
    ray.get(latest.set.remote(params))
    for i in range(NUM_ACTORS):
        writer = jaxreplay.ray.writer(replay, i)
        ray.remote(act).remote(writer, lambda: ray.get(latest.get.remote()), (seed, i))
    yield latest.set.remote
    ray.shutdown()  # This ends the actors.


def connect_to_ray(address: str) -> None:
    """Call it before JAX starts its threads, since Ray forks."""
    options: dict[str, Any] = {}
    if address == "local":
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # Ray then serves only this machine.
        options = {"num_cpus": NUM_ACTORS, "num_gpus": 0, "resources": {"TPU": 0}}
    import ray  # It reads the variable now.

    ray.init(address, include_dashboard=False, **options)


def update(carry: Any, batch: jaxreplay.Batch) -> tuple[Any, None]:
    (params, target_params, optimizer_state), data, rows = carry, batch.data, jnp.arange(ROWS)
    best_next = q_values(params, data["next_obs"]).argmax(-1)
    next_value = q_values(target_params, data["next_obs"])[rows, best_next]
    target = data["reward"] + batch.discount * next_value

    def loss(params: jax.Array) -> jax.Array:
        return optax.huber_loss(q_values(params, data["obs"])[rows, data["action"]], target).mean()

    updates, optimizer_state = optimizer.update(jax.grad(loss)(params), optimizer_state)
    params = optax.apply_updates(params, updates)
    return (params, optax.incremental_update(params, target_params, 0.02), optimizer_state), None


@jax.jit
def learn(carry: Any, batch: jaxreplay.Batch) -> Any:
    parts = jax.tree.map(lambda x: x.reshape(UPDATES, ROWS, *x.shape[1:]), batch)
    return jax.lax.scan(update, carry, parts)[0]


def returns(params: np.ndarray, random: np.random.Generator) -> Iterator[float]:
    """Plays 100 episodes without exploring."""
    return (sum(step["reward"] for step in episode(params, 0.0, random)) for _ in range(100))


def train(start_actors: Callable, random: np.random.Generator, seed: int) -> np.ndarray:
    latest = random.normal(0, 0.15, NUM_PARAMS).astype(np.float32)
    carry = latest, latest, optimizer.init(latest)

    buffer = jaxreplay.Buffer(1_000_000, num_envs=NUM_ACTORS, view=jaxreplay.Transitions(5))
    state = buffer.init(next(episode(latest, 1.0, random)), device=jax.devices("cpu")[0])
    pace: dict[str, Any] = {"samples_per_step": 16, "max_lag": 10_000}
    replay = jaxreplay.Stateful(buffer, state, seed, batch_device=jax.devices()[0], **pace)
    with replay, start_actors(replay, latest, seed) as send_params:
        batches = replay.batches(UPDATES * ROWS, min_items=WARM_UP, timeout=300)
        for number in tqdm(range(1, MOST_BATCHES), "training until solved", unit="batch"):
            carry = learn(carry, next(batches))
            send_params(latest := np.asarray(carry[0]))
            if number % 10 == 0 and all(x == TIME_LIMIT for x in returns(latest, random)):
                break
        batches.close()
    return latest


def main() -> None:
    parser = argparse.ArgumentParser(description="Trains Double DQN with actor processes.")
    parser.add_argument("--seed", type=int, default=0, help="0 or more (default: 0)")
    on_ray = "run the actors on the Ray cluster at this address, or on a local Ray"
    parser.add_argument("--ray", nargs="?", const="local", metavar="ADDRESS", help=on_ray)
    args = parser.parse_args()
    if args.seed < 0:
        parser.error("--seed must be 0 or more")
    if args.ray is not None:
        if not importlib.util.find_spec("ray"):
            parser.error("--ray needs Ray: pip install ray")
        connect_to_ray(args.ray)
    random = np.random.default_rng(args.seed)
    params = train(local_actors if args.ray is None else ray_actors, random, args.seed)
    print(f"mean return: {np.mean(list(returns(params, random))):.1f}")


if __name__ == "__main__":
    main()
