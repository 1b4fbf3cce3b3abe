"""Times contenders side by side: compiled alike, and taking turns in one process."""

import contextlib
import dataclasses
import itertools
import os
import platform
import re
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp

TURN_SECONDS = 0.06


@dataclasses.dataclass
class Contender:
    """`cycle(state, steps, key)` gives the next state and all that a learner would read."""

    state: Any
    cycle: Callable


@dataclasses.dataclass
class Timing:
    microseconds: list[float]  # For one cycle, from each turn.
    compile_seconds: float
    nbytes: int

    @property
    def median(self):
        return statistics.median(self.microseconds)

    @property
    def spread(self):
        """Half the distance between the quartiles."""
        low, _, high = statistics.quantiles(self.microseconds, n=4)
        return (high - low) / 2

    def text(self):
        return f"{self.median:,.1f} ± {self.spread:,.1f}"


def hardware():
    device = jax.devices()[0]
    if device.platform != "cpu":
        return device.device_kind
    info = Path("/proc/cpuinfo")
    model = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return f"{model[1] if model else platform.processor()}, {os.cpu_count()} cores"


@contextlib.contextmanager
def without_the_kernel():
    """What is traced inside runs jaxreplay's JAX code."""
    with mock.patch.dict(os.environ, JAXREPLAY_NATIVE="0"):
        yield


def take_turns(calls, turns, cycles_in_a_call=1, seconds=TURN_SECONDS):
    """A `Timing` for each function, called from Python with a number that never repeats."""
    timings, numbers = {name: Timing([], 0.0, 0) for name in calls}, itertools.count()
    for _ in range(turns + 1):
        for name, call in calls.items():
            start, done = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - start) < seconds:
                call(next(numbers))
                done += cycles_in_a_call
            timings[name].microseconds.append(elapsed / done * 1e6)
    for timing in timings.values():
        del timing.microseconds[0]  # The first turn warms up.
    return timings


def compile_loop(contender, steps, keys):
    """The cycle inside `scan`, with the state donated, and how long that took to compile.

    Each cycle's output is carried, so none of it can be optimized away.
    """

    def loop(state, steps, keys):
        first = jax.tree.map(lambda x: x[0], (steps, keys))
        output = jax.tree.map(jnp.zeros_like, jax.eval_shape(contender.cycle, state, *first)[1])

        def body(carry, inputs):
            return contender.cycle(carry[0], *inputs), None

        return jax.lax.scan(body, (state, output), (steps, keys))[0]

    jax.clear_caches()
    start = time.perf_counter()
    compiled = jax.jit(loop, donate_argnums=0).lower(contender.state, steps, keys).compile()
    return compiled, time.perf_counter() - start


class Race:
    """Contenders that get the same `steps`, which lead with the number of cycles in one `scan`."""

    def __init__(self, steps):
        self.steps, self.cycles = steps, len(jax.tree.leaves(steps)[0])
        self.entered = {}

    def keys(self, seed):
        return jax.block_until_ready(jax.random.split(jax.random.key(seed), self.cycles))

    def enter(self, name, contender):
        """Compiles its loop."""
        self.entered[name] = contender, *compile_loop(contender, self.steps, self.keys(0))

    def run(self, turns, calls=None):
        """A `Timing` for each contender, and for any `calls`, as `take_turns` has them."""
        timings, seeds = {name: Timing([], 0.0, 0) for name in calls or {}}, itertools.count(1)
        for name, (contender, _, compile_seconds) in self.entered.items():
            nbytes = sum(leaf.nbytes for leaf in jax.tree.leaves(contender.state))
            timings[name] = Timing([], compile_seconds, nbytes)

        for _ in range(turns + 1):
            for name, timing in take_turns(calls or {}, 1, seconds=TURN_SECONDS / 2).items():
                timings[name].microseconds += timing.microseconds
            for name, (contender, loop, _) in self.entered.items():
                elapsed, done = 0.0, 0
                while elapsed < TURN_SECONDS:
                    # Fresh keys, or the same items would be drawn again from the cache.
                    keys = self.keys(next(seeds))
                    start = time.perf_counter()
                    contender.state, _ = jax.block_until_ready(
                        loop(contender.state, self.steps, keys)
                    )
                    elapsed, done = elapsed + time.perf_counter() - start, done + self.cycles
                timings[name].microseconds.append(elapsed / done * 1e6)
        for timing in timings.values():
            del timing.microseconds[0]  # The first turn warms up.
        return timings
