"""Times a step of the example agents, and the buffer's part of it, with and without the kernel.

python benchmarks/training_step.py
"""

import contextlib
import time

import jax
from contenders import ours
from timing import Race, hardware, without_the_kernel
from workloads import Workload

from jaxreplay.examples import dqn, sac

KEY, TURNS = jax.random.key(0), 21
PATHS = {"native kernel": contextlib.nullcontext, "JAX code": without_the_kernel}
# Each agent, the arguments of its `train_chunk`, and its buffer's work.
AGENTS = {
    "dqn": (dqn, (KEY, 1), Workload(50_000, 8, 64, obs_size=4, prioritized=True)),
    "sac": (sac, (KEY,), Workload(50_000, 8, 128, obs_size=3, action_size=1)),
}


def training(agent, arguments):
    """A function that trains for one chunk, and how long that took to compile."""
    jax.clear_caches()
    run, start = [agent.start(KEY)], time.perf_counter()
    compiled = agent.train_chunk.lower(*run, *arguments).compile()

    def train(_):
        result = jax.block_until_ready(compiled(*run, *arguments))
        run[0] = result if isinstance(result, agent.Run) else result[0]

    return train, time.perf_counter() - start


def main():
    print(f"{hardware()}, jax {jax.__version__}\n")
    print("| agent | path | a step, µs | the buffer's cycle, µs | its share | compiling, s |")
    print("|---|---|--:|--:|--:|--:|")
    for name, (agent, arguments, work) in AGENTS.items():
        race, calls, seconds = Race(work.inputs()), {}, {}
        for path, context in PATHS.items():
            with context():
                race.enter(path, ours(work))
                calls[name, path], seconds[path] = training(agent, arguments)
        timings = race.run(TURNS, calls)
        for path in PATHS:
            step, cycle = timings[name, path].median / agent.CHUNK_STEPS, timings[path].median
            cells = name, path, f"{step:.0f}", f"{cycle:.1f}", f"{cycle / step:.0%}"
            print(f"| {' | '.join(cells)} | {seconds[path]:.1f} |", flush=True)


if __name__ == "__main__":
    main()
