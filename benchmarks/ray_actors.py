"""Steps a second from Ray actors on another host, beside a plain Ray actor with a NumPy ring.

python benchmarks/isolated_ray.py python benchmarks/ray_actors.py
"""

import argparse
import statistics
import time

import isolated_ray
import numpy as np
import ray
from actor_workloads import PIXELS, VECTOR, print_table, replay_and_envs, step_of

import jaxreplay

# The observation, the capacity, the actors, the envs of each, and its calls in one turn.
ROWS = {
    "vectors, 1 actor": (VECTOR, 10**6, 1, None, 5_000),
    "vectors, 2 actors of 16 envs": (VECTOR, 10**6, 2, 16, 2_500),
    "pixels, 1 actor": (PIXELS, 10_000, 1, None, 3_000),
    "pixels, 2 actors of 16 envs": (PIXELS, 10_000, 2, 16, 200),
}


@ray.remote(num_cpus=0)
class Ring:
    def __init__(self, step, length):
        self.arrays = {name: np.stack([x] * length) for name, x in step.items()}
        self.length, self.end = length, 0

    def add(self, step):
        for name, array in self.arrays.items():
            array[self.end % self.length] = step[name]
        self.end += 1

    def num_calls(self):
        return self.end


@ray.remote(num_cpus=0)
class Actor:
    def __init__(self, writer, ring, obs, num_envs):
        self.writer, self.ring, self.step = writer, ring, step_of(obs, num_envs)

    def to_writer(self, num_calls):
        for _ in range(num_calls):
            self.writer.add(self.step)

    def to_ring(self, num_calls):
        """It waits for no answer but the last, so nothing bounds what is in transit."""
        for _ in range(num_calls):
            last = self.ring.add.remote(self.step)
        ray.get(last)

    def close(self):
        self.writer.close()


def row(host, obs, capacity, num_actors, num_envs, num_calls, num_turns):
    """Returns each one's median steps a second, until the last step is stored."""
    size = num_envs or 1
    replay, envs_of_actors = replay_and_envs(obs, capacity, num_actors, num_envs)
    here = {f"node:{isolated_ray.HEAD_IP}": 0.01}
    ring = Ring.options(resources=here).remote(step_of(obs, num_envs), capacity // size)
    actors = []
    for envs in envs_of_actors:
        writer = jaxreplay.ray.writer(replay, envs)
        actors.append(Actor.options(resources={host.name: 1}).remote(writer, ring, obs, num_envs))

    speeds = {"to_writer": [], "to_ring": []}
    for turn in range(1, num_turns + 3):
        for name, found in speeds.items():
            start = time.perf_counter()
            ray.get([getattr(actor, name).remote(num_calls) for actor in actors])
            while (np.asarray(replay.span()[1]) < turn * num_calls).any():
                time.sleep(0.001)
            found.append(num_actors * size * num_calls / (time.perf_counter() - start))
    ray.get([actor.close.remote() for actor in actors])
    assert (np.asarray(replay.span()[1]) == turn * num_calls).all()
    assert ray.get(ring.num_calls.remote()) == turn * num_calls * num_actors
    replay.close()
    return [statistics.median(found[2:]) for found in speeds.values()]  # Two turns warm up.


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--turns", type=int, default=7, help="timings of each contender")
    args = parser.parse_args()
    with isolated_ray.cluster():
        host = isolated_ray.Host()
        print_table("plain Ray", "ray", ROWS, lambda *work: row(host, *work, args.turns))
        host.kill()


if __name__ == "__main__":
    main()
