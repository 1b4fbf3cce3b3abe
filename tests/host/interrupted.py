"""Interrupts a loop of calls hundreds of times at seeded random moments, and checks it each time.

python tests/interrupted.py SCENARIO DIRECTORY
"""

import os
import random
import signal
import statistics
import sys
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from jaxreplay import Archive, Buffer, Index, Prioritized, Stateful, datasets, restore

CAPACITY, TIMES = 16, 300
BUFFER = Buffer(CAPACITY, sampler=Prioritized())
OTHER_THREAD = ThreadPoolExecutor(1)


def interrupt_again_and_again(loop, check):
    """`loop` is a few calls. Each interrupt must arrive. `check` then runs in another thread."""
    for _ in range(8):  # So that all is compiled.
        loop()
        OTHER_THREAD.submit(check).result(60)
    longest, moments = 3 * statistics.median(timeit.repeat(loop, number=1)), random.Random(0)
    # Python drops an interrupt that strikes one of JAX's finalizers between our calls.
    sys.unraisablehook = lambda _: signal.setitimer(signal.ITIMER_REAL, longest)
    for i in range(TIMES):
        # A timer can strike between any two steps of Python. Half are passed on as a real Ctrl-C.
        ctrl_c = lambda *_: os.kill(os.getpid(), signal.SIGINT)  # noqa: E731
        handler = ctrl_c if i % 2 else signal.default_int_handler
        signal.signal(signal.SIGALRM, handler)
        deadline = time.monotonic() + 30
        try:
            signal.setitimer(signal.ITIMER_REAL, moments.uniform(1e-5, longest))
            while time.monotonic() < deadline:
                loop()
            sys.exit("An interrupt was lost.")
        except KeyboardInterrupt:
            OTHER_THREAD.submit(check).result(60)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    print(f"{TIMES} interrupts")


def counting(**options):
    """A `Stateful` in which step `t` is to hold `t`, the next `t`, and a check that it does."""
    full = BUFFER.extend(BUFFER.init({"x": 0}), {"x": np.arange(CAPACITY)})
    replay, end = Stateful(BUFFER, full, **options), [CAPACITY]

    def check():
        first, last = map(int, replay.span())
        assert end[0] <= last <= end[0] + 3  # The last call happened whole or not at all.
        end[0] = last
        t = np.clip(first + np.arange(CAPACITY), first, last - 1)
        batch = replay.get(Index(np.zeros_like(t), t))
        assert batch.valid.all()
        assert batch.data["x"].tolist() == t.tolist()
        assert (batch.probability > 0).all()

    return replay, end, check


def train(directory):
    replay, end, check = counting()

    def loop():
        replay.add({"x": end[0]})
        end[0] += 1
        batch = replay.sample(4)
        replay.update_priorities(batch.index, np.ones(4))

    interrupt_again_and_again(loop, check)


def other_calls(directory):
    replay, end, check = counting()
    batches = replay.batches(4)

    def add_and_report(state, x):
        jax.debug.callback(lambda _: None, x)
        state = BUFFER.add(state, {"x": x})
        return state, BUFFER.sample(state, jax.random.key(0), 2)

    def loop():
        replay.apply(add_and_report, end[0])
        end[0] += 1
        replay.extend({"x": end[0] + np.arange(3)})
        end[0] += 3
        batch = next(batches)
        replay.write_back(batch.index, {"x": batch.index.t})
        replay.pop()
        replay.truncate()

    interrupt_again_and_again(loop, check)
    batches.close()


def archive(directory):
    replay, end, check = counting(archive=Archive(directory, shard_size=5))

    def loop():
        for _ in range(3):
            replay.extend({"x": end[0] + np.arange(3)})
            end[0] += 3

    interrupt_again_and_again(loop, check)
    replay.close()
    assert datasets.load_archive(directory)["x"].tolist() == list(range(end[0]))


def bare_archive(directory):
    log, states = Archive(directory, shard_size=2), [BUFFER.init({"x": 0})]

    def loop():
        states[0] = BUFFER.extend(states[0], {"x": int(BUFFER.span(states[0])[1]) + np.arange(3)})
        assert log.write(BUFFER, states[0]) == 0
        log.flush()

    interrupt_again_and_again(loop, lambda: log.write(BUFFER, states[0]))
    log.close()
    assert datasets.load_archive(directory)["x"].tolist() == list(range(BUFFER.span(states[0])[1]))


def save(directory):
    replay, end, check = counting()

    def loop():
        replay.add({"x": end[0]})
        end[0] += 1
        replay.save(directory)

    def check_both():
        check()
        batch = BUFFER.sample(restore(directory, BUFFER, {"x": 0}), jax.random.key(0), 4)
        assert batch.data["x"].tolist() == batch.index.t.tolist()
        replay.save(directory)

    interrupt_again_and_again(loop, check_both)
    assert len(list(Path(directory).glob("*generation*"))) == 1


if __name__ == "__main__":
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without.
    globals()[sys.argv[1]](sys.argv[2])
