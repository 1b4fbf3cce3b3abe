"""What the tests' other processes run."""

import itertools
import multiprocessing
import os
import pickle
import signal
import sys
import time

import jax
import numpy as np
from jax._src import xla_bridge

import jaxreplay


def numbered(number, lead=(), width=3):
    """A step whose every value is `number`, so that a mix of two steps shows."""
    return {
        "head": np.full(lead, number, np.int32),
        "body": np.full((*lead, width), number, np.int32),
        "terminated": np.zeros(lead, bool),
        "truncated": np.zeros(lead, bool),
    }


def count(writer, lead, total, report):
    with writer:
        try:
            writer.add(numbered(0, lead) | {"body": np.full((*lead, 3), 0.5)})
        except TypeError as error:
            message = str(error)
        for number in range(total // 2):
            writer.add(
                numbered(number, lead) | {"head": np.full(lead, number)}, priority=np.ones(lead)
            )
        rest = [numbered(number, lead) for number in range(total // 2, total)]
        writer.extend(jax.tree.map(lambda *x: np.stack(x), *rest))
    report.put((message, xla_bridge.backends_are_initialized()))


def count_for_ever(writer, first, width, has_child):
    """The child stands for a vectorized env's worker, which outlives its killed parent."""
    for number in itertools.count(first):
        writer.add(numbered(number, width=width))
        if has_child and number == first and not os.fork():
            time.sleep(20)
            os._exit(0)


def close_on_sigterm(writer, sent):
    signal.signal(signal.SIGTERM, lambda *_: (writer.close(), sys.exit()))
    while True:
        writer.add(numbered(sent.value))
        sent.value += 1


def learner(ending):
    """Prints a pickled writer, waits for its steps, and then ends in the given way."""
    buffer = jaxreplay.Buffer(100, num_envs=2)
    replay = jaxreplay.Stateful(buffer, buffer.init(numbered(0)))
    print(pickle.dumps(replay.writer(0)).hex(), flush=True)
    if ending == "raises":  # `multiprocessing` waits for this child when Python exits.
        arguments = replay.writer(1), 0, 3, False
        multiprocessing.get_context("spawn").Process(target=count_for_ever, args=arguments).start()
        while not replay.span()[1].all():
            time.sleep(0.01)
        raise ValueError("The loss is NaN.")
    sys.stdin.read()


if __name__ == "__main__":
    learner(sys.argv[1])
