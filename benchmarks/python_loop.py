"""`Stateful` beside cpprb: the prioritized cycle from a Python loop, alone or with a learner."""

import time
from itertools import pairwise

import cpprb
import jax
import jax.numpy as jnp
import numpy as np
from timing import TURN_SECONDS, Timing
from workloads import ALPHA, BETA, DISCOUNT, buffer_for

import jaxreplay

HIDDEN, NUM_ACTIONS, LEARNING_RATE = 64, 18, 1e-4


def _td_error(data, discount):
    return data["reward"].ravel() + discount * data["next_obs"][:, 0] - data["obs"][:, 0]


@jax.jit
def _q_learning(layers, data, weight):
    """One gradient step of an MLP with two hidden layers. Returns that, and absolute TD errors."""
    action, reward, terminated = (data[name].ravel() for name in ("action", "reward", "terminated"))

    def values(layers, x):
        for matrix in layers[:-1]:
            x = jax.nn.relu(x @ matrix)
        return x @ layers[-1]

    target = reward + DISCOUNT * ~terminated * values(layers, data["next_obs"]).max(1)

    def loss(layers):
        error = target - jnp.take_along_axis(values(layers, data["obs"]), action[:, None], 1)[:, 0]
        return (weight * error**2).mean(), jnp.abs(error)

    gradients, error = jax.grad(loss, has_aux=True)(layers)
    return [x - LEARNING_RATE * g for x, g in zip(layers, gradients, strict=True)], error


def _learner(work):
    sizes, random = (work.obs_size, HIDDEN, HIDDEN, NUM_ACTIONS), np.random.default_rng(0)
    layers = [jnp.asarray(random.normal(0, 0.1, shape), jnp.float32) for shape in pairwise(sizes)]

    def learn(data, weight):
        layers[:], error = _q_learning(layers, data, weight)
        return error

    return learn


def _ours(work, learn):
    buffer = buffer_for(work)
    replay = jaxreplay.Stateful(buffer, work.filled(buffer.init(work.example()), buffer.extend))

    def cycle(step):
        replay.add(step)
        batch = replay.sample(work.batch_size)
        if learn:
            return replay.update_priorities(batch.index, learn(batch.data, batch.weight))
        data = {name: np.asarray(value) for name, value in batch.data.items()}
        replay.update_priorities(batch.index, _td_error(data, np.asarray(batch.discount)))
        return np.asarray(batch.weight)

    return cycle, lambda: jax.block_until_ready(replay.num_items())


def _cpprb(work, steps, learn):
    fields = {k: {"shape": x.shape or 1, "dtype": x.dtype} for k, x in work.example().items()}
    buffer = cpprb.PrioritizedReplayBuffer(work.capacity, fields, alpha=ALPHA)
    many = {name: x.reshape(-1, *x.shape[2:]) for name, x in steps.items()}
    for _ in range(work.capacity // len(many["obs"]) + 2):
        buffer.add(**many)

    def cycle(step):
        buffer.add(**step)
        batch = buffer.sample(work.batch_size, beta=BETA)
        indexes, weights = batch.pop("indexes"), batch.pop("weights")
        if learn:
            error = np.array(learn(batch, weights))  # cpprb refuses a read-only array.
        else:
            error = np.abs(_td_error(batch, DISCOUNT * ~batch["terminated"].ravel()))
        buffer.update_priorities(indexes, error)
        return weights

    return cycle, lambda: None


def race_from_python(work, turns, has_learner):
    steps = jax.device_get(work.random_steps(jax.random.key(1), 100))
    rows = [{name: x[t] for name, x in steps.items()} for t in range(100)]
    contenders = {
        "jaxreplay": _ours(work, has_learner and _learner(work)),
        "cpprb": _cpprb(work, steps, has_learner and _learner(work)),
    }
    timings = {name: Timing([], 0.0, 0) for name in contenders}
    for _ in range(turns + 1):
        for name, (cycle, finish) in contenders.items():
            start, done = time.perf_counter(), 0
            while time.perf_counter() - start < TURN_SECONDS:
                for row in rows:
                    cycle(row)
                done += len(rows)
            finish()
            timings[name].microseconds.append((time.perf_counter() - start) / done * 1e6)
    for timing in timings.values():
        del timing.microseconds[0]
    return timings
