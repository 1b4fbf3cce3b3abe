"""Steps a second from actor processes, beside cpprb's. Nothing else should run meanwhile.

python benchmarks/actor_processes.py
"""

import argparse
import multiprocessing
import statistics
import time

import cpprb
import numpy as np
from actor_workloads import PIXELS, VECTOR, print_table, replay_and_envs, step_of

SPAWN = multiprocessing.get_context("spawn")
# The observation, the capacity, the actors, the envs of each, and its calls in one turn.
ROWS = {
    "vectors, 1 actor": (VECTOR, 10**6, 1, None, 20_000),
    "vectors, 2 actors": (VECTOR, 10**6, 2, None, 10_000),
    "vectors, 2 actors of 16 envs": (VECTOR, 10**6, 2, 16, 10_000),
    "pixels, 1 actor": (PIXELS, 10_000, 1, None, 10_000),
    "pixels, 2 actors": (PIXELS, 10_000, 2, None, 5_000),
    "pixels, 2 actors of 16 envs": (PIXELS, 10_000, 2, 16, 500),
}


def act(writer, peer, step, num_calls, turns):
    adds = {"jaxreplay": writer.add, "cpprb": lambda step: peer.add(**step)}
    with writer:
        for name in iter(turns.recv, None):
            for _ in range(num_calls):
                adds[name](step)
            turns.send("done")


def row(obs, capacity, num_actors, num_envs, num_calls, num_turns):
    """Returns each library's median steps a second, until the last step can be sampled."""
    size = num_envs or 1
    replay, envs_of_actors = replay_and_envs(obs, capacity, num_actors, num_envs)
    example = replay.spec(step_of(obs, None), 1).added
    fields = {name: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for name, x in example.items()}
    peer, pipes, actors = cpprb.MPReplayBuffer(capacity, fields, ctx=SPAWN), [], []
    for envs in envs_of_actors:
        ours, theirs = SPAWN.Pipe()
        arguments = replay.writer(envs), peer, step_of(obs, num_envs), num_calls, theirs
        actors.append(SPAWN.Process(target=act, args=arguments))
        actors[-1].start()
        pipes.append(ours)

    speeds = {"jaxreplay": [], "cpprb": []}
    for turn in range(num_turns + 2):
        for name, found in speeds.items():
            start = time.perf_counter()
            for pipe in pipes:
                pipe.send(name)
            for pipe in pipes:
                pipe.recv()
            if name == "jaxreplay":
                assert (np.asarray(replay.span()[1]) == (turn + 1) * num_calls).all()
            found.append(num_actors * size * num_calls / (time.perf_counter() - start))
    for pipe, actor in zip(pipes, actors, strict=True):
        pipe.send(None)
        actor.join()
    replay.close()
    return [statistics.median(found[2:]) for found in speeds.values()]  # Two turns warm up.


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=11, help="timings of each contender")
    args = parser.parse_args()
    print_table("cpprb", "cpprb", ROWS, lambda *work: row(*work, args.turns))


if __name__ == "__main__":
    main()
