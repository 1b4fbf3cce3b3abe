"""`Stateful` beside cpprb: the prioritized cycle from a Python loop, with NumPy in and out."""

import time

import cpprb
import jax
import numpy as np
from timing import TURN_SECONDS, Timing
from workloads import ALPHA, BETA, DISCOUNT, buffer_for

import jaxreplay


def _td_error(data, discount):
    return data["reward"].ravel() + discount * data["next_obs"][:, 0] - data["obs"][:, 0]


def _ours(work):
    buffer = buffer_for(work)
    replay = jaxreplay.Stateful(buffer, work.filled(buffer.init(work.example()), buffer.extend))

    def cycle(step):
        replay.add(step)
        batch = replay.sample(work.batch_size)
        data = {name: np.asarray(value) for name, value in batch.data.items()}
        replay.update_priorities(batch.index, _td_error(data, np.asarray(batch.discount)))
        return np.asarray(batch.weight)

    return cycle, lambda: jax.block_until_ready(replay.num_items())


def _cpprb(work, steps):
    fields = {k: {"shape": x.shape or 1, "dtype": x.dtype} for k, x in work.example().items()}
    buffer = cpprb.PrioritizedReplayBuffer(work.capacity, fields, alpha=ALPHA)
    many = {name: x.reshape(-1, *x.shape[2:]) for name, x in steps.items()}
    for _ in range(work.capacity // len(many["obs"]) + 2):
        buffer.add(**many)

    def cycle(step):
        buffer.add(**step)
        batch = buffer.sample(work.batch_size, beta=BETA)
        error = _td_error(batch, DISCOUNT * ~batch["terminated"].ravel())
        buffer.update_priorities(batch["indexes"], np.abs(error))
        return batch["weights"]

    return cycle, lambda: None


def race_from_python(work, turns):
    steps = jax.device_get(work.random_steps(jax.random.key(1), 100))
    rows = [{name: x[t] for name, x in steps.items()} for t in range(100)]
    contenders = {"jaxreplay": _ours(work), "cpprb": _cpprb(work, steps)}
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
