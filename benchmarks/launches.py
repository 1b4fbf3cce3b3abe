"""Prints what the compilers make of one cycle on an H100 and on a TPU. Nothing is run or timed.

python benchmarks/launches.py [--only WORD ...]
"""

import argparse

import chips
import jax
from workloads import (
    ATARI,
    ATARI_FRAMES,
    LARGE,
    PRIORITIZED,
    SEQUENCES,
    SMALL,
    Workload,
    buffer_for,
    change,
    cycle_of,
)

from jaxreplay import Episodes, Sequences
from jaxreplay._src.base.arrays import nbytes

PADDED = change(SEQUENCES, view=Sequences(64, stride=32, boundary="pad"))
EPISODES = change(SEQUENCES, view=Episodes(256))
HUGE = Workload(num_envs=16_384, batch_size=65_536)
VECTORS = Workload(num_envs=128, obs_size=376, action_size=17)

# Each workload, with the most launches on an H100 that the tests allow it, with a mask or without.
BUDGETS = {
    "uniform, 1-step": (Workload(n_step=1), 16),
    "uniform, 3-step": (Workload(), 16),
    "sequences, uniform": (SEQUENCES, 16),
    "1 env, batch 32, uniform": (SMALL, 16),
    "wide steps, uniform": (VECTORS, 16),
    "4,096 envs and batch, uniform": (LARGE, 18),
    "16,384 envs, batch 65,536, uniform": (HUGE, 18),
    "prioritized": (PRIORITIZED, 32),
    "wide steps, prioritized": (change(VECTORS, prioritized=True), 32),
    "4,096 envs and batch, prioritized": (change(LARGE, prioritized=True), 32),
    "16,384 envs, batch 65,536, prioritized": (change(HUGE, prioritized=True), 32),
    "the same, capacity 1e7": (change(HUGE, prioritized=True, capacity=10**7), 34),
    "Atari, prioritized": (change(ATARI, prioritized=True), 42),
    "Atari from frames, prioritized": (change(ATARI_FRAMES, prioritized=True), 42),
    "Recent": (Workload(half_life=1000), 36),
    "by env, with n_step": (Workload(by_env=True, varies_n=True), 20),
    "padded sequences, prioritized": (change(PADDED, prioritized=True), 36),
    "episodes, uniform": (EPISODES, 24),
    "replace=False, uniform": (Workload(replace=False), 24),
    "replace=False, prioritized": (change(PRIORITIZED, replace=False), 36),
    "extend by 128": (Workload(rows=128, batch_size=0), 12),
}


def program(work, platform):
    """The cycle, and the shapes of its state, steps and key, in that chip's layout."""
    buffer, key = buffer_for(work), jax.eval_shape(jax.random.key, 0)
    example = work.as_added(work.example())
    state = jax.eval_shape(lambda: buffer.init(example, device=chips.device(platform)))
    steps = jax.eval_shape(lambda key: work.random_steps(key, work.rows), key)
    return cycle_of(work, buffer), state, steps, key


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose name has one of these")
    words = parser.parse_args().only
    chips.use_no_real_chip()
    print(f"jax {jax.__version__}\n")
    print(
        "| workload | H100 launches | with a mask | MB accessed | TPU temporary MB | TPU memory |"
    )
    print("|---|--:|--:|--:|--:|--:|")
    for name, (work, _) in BUDGETS.items():
        if any(word in name for word in words):
            plain, masked = (
                chips.launches(chips.compiled_for("gpu", *program(each, "gpu")))
                for each in (work, change(work, masked=True))
            )
            accessed = chips.bytes_accessed(*program(work, "gpu"))
            tpu = program(work, "tpu")
            temporary = chips.compiled_for("tpu", *tpu).memory_analysis().temp_size_in_bytes
            padding = (
                nbytes(tpu[1]) / buffer_for(work).spec(work.as_added(work.example()), 1).nbytes
            )
            cells = f"{plain} | {masked} | {accessed / 1e6:,.1f} | {temporary / 1e6:,.1f}"
            print(f"| {name} | {cells} | {padding:.2f} |", flush=True)


if __name__ == "__main__":
    main()
