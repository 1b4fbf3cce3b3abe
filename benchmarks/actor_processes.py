"""Steps a second from actor processes, beside cpprb's. Nothing else should run meanwhile.

python benchmarks/actor_processes.py
"""

import argparse
import importlib.metadata
import multiprocessing
import statistics
import time

import cpprb
import numpy as np
from timing import hardware

from jaxreplay import Buffer, Stateful

SPAWN = multiprocessing.get_context("spawn")
VECTOR, PIXELS = np.ones(17, np.float32), np.ones((4, 84, 84), np.uint8)
# The observation, the capacity, the actors, the envs of each, and its calls in one turn.
ROWS = {
    "vectors, 1 actor": (VECTOR, 10**6, 1, None, 20_000),
    "vectors, 2 actors": (VECTOR, 10**6, 2, None, 10_000),
    "vectors, 2 actors of 16 envs": (VECTOR, 10**6, 2, 16, 10_000),
    "pixels, 1 actor": (PIXELS, 10_000, 1, None, 10_000),
    "pixels, 2 actors": (PIXELS, 10_000, 2, None, 5_000),
    "pixels, 2 actors of 16 envs": (PIXELS, 10_000, 2, 16, 500),
}


def step_of(obs, num_envs):
    """With Python's own numbers, as one Gymnasium env gives them, or arrays for many envs."""
    step = {"obs": obs, "action": 1, "reward": 1.0, "next_obs": obs.copy()}
    step |= {"terminated": False, "truncated": False}
    return {name: np.stack([x] * num_envs) for name, x in step.items()} if num_envs else step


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
    buffer = Buffer(capacity, num_envs=num_actors * size)
    replay = Stateful(buffer, buffer.init(step_of(obs, None)))
    example = replay.spec(step_of(obs, None), 1).added
    fields = {name: {"shape": x.shape[1:] or 1, "dtype": x.dtype} for name, x in example.items()}
    peer, pipes, actors = cpprb.MPReplayBuffer(capacity, fields, ctx=SPAWN), [], []
    for i in range(num_actors):
        ours, theirs = SPAWN.Pipe()
        writer = replay.writer(range(i * size, (i + 1) * size) if num_envs else i)
        arguments = writer, peer, step_of(obs, num_envs), num_calls, theirs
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
    versions = ", ".join(f"{x} {importlib.metadata.version(x)}" for x in ("jax", "cpprb"))
    print(f"{hardware()}; {versions}\n")
    print("| workload | jaxreplay, steps/s | cpprb, steps/s | times faster |")
    print("|---|--:|--:|--:|")
    for name, work in ROWS.items():
        ours, theirs = row(*work, args.turns)
        print(f"| {name} | {ours:,.0f} | {theirs:,.0f} | **{ours / theirs:.2f}** |", flush=True)


if __name__ == "__main__":
    main()
