"""Times jaxreplay beside its peers, in one process. Nothing else should run meanwhile.

python benchmarks/run.py [--only WORD ...]
"""

import argparse
import functools
import importlib.metadata
import platform

import jax
from contenders import baseline, flashbax_peer, ours, sharded
from kernel_alone import cycle_alone
from timing import Race, hardware, without_the_kernel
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
)

from jaxreplay import ReturnPriority, Sequences, Transitions
from jaxreplay._src.buffer import routing

FLOOR, IN_JAX = "kernel alone", "JAX code"
CARTPOLE = Workload(capacity=100_000, num_envs=16, batch_size=128, obs_size=4)
HUMANOID = Workload(num_envs=128, obs_size=376, action_size=17, capacity=500_000)
SEEDS = Workload(capacity=250_000, seeds=8)
ADDING = change(PRIORITIZED, batch_size=0)
DRAWING = change(PRIORITIZED, rows=0, n_step=1, batch_size=65_536)


def beside_flashbax(work, **options):
    return work, "Flashbax", functools.partial(flashbax_peer, work, **options)


def beside_itself(work, name, **changes):
    return work, name, functools.partial(ours, change(work, **changes))


# Each row's workload, its peer's name, and what builds that peer.
ROWS = {
    "prioritized, Flashbax as documented": beside_flashbax(PRIORITIZED, avoid_copy=False),
    "prioritized": beside_flashbax(PRIORITIZED),
    "uniform, 1-step": beside_flashbax(Workload(n_step=1)),
    "uniform, 3-step": beside_flashbax(Workload()),
    "no next_obs, uniform": beside_flashbax(Workload(n_step=1, has_next_obs=False)),
    "no next_obs, prioritized": beside_flashbax(change(PRIORITIZED, n_step=1, has_next_obs=False)),
    "1 env, batch 32, prioritized": beside_flashbax(change(SMALL, prioritized=True)),
    "1 env, batch 32, uniform": beside_flashbax(SMALL),
    "4,096 envs and batch, prioritized": beside_flashbax(change(LARGE, prioritized=True)),
    "4,096 envs and batch, uniform": beside_flashbax(LARGE),
    "8 seeds, prioritized": beside_flashbax(change(SEEDS, prioritized=True)),
    "8 seeds, uniform": beside_flashbax(SEEDS),
    "narrow steps, prioritized": beside_flashbax(change(CARTPOLE, prioritized=True)),
    "narrow steps, uniform": beside_flashbax(CARTPOLE),
    "wide steps, prioritized": beside_flashbax(change(HUMANOID, prioritized=True)),
    "wide steps, uniform": beside_flashbax(HUMANOID),
    "Atari, prioritized": beside_flashbax(change(ATARI, prioritized=True)),
    "Atari, sampling only": beside_flashbax(change(ATARI, rows=0)),
    "Atari from frames, prioritized": beside_flashbax(change(ATARI_FRAMES, prioritized=True)),
    "Atari from frames, uniform": beside_flashbax(ATARI_FRAMES),
    "Atari from frames, with next_obs, prioritized": beside_flashbax(
        change(ATARI_FRAMES, prioritized=True, has_next_obs=True)
    ),
    "sequences, prioritized": beside_flashbax(change(SEQUENCES, prioritized=True)),
    "sequences, uniform": beside_flashbax(SEQUENCES),
    "extend by 128": beside_flashbax(Workload(rows=128, batch_size=0)),
    "65,536 draws from 1e6": beside_flashbax(DRAWING),
    "65,536 draws from 1e7": beside_flashbax(change(DRAWING, capacity=10**7)),
    "capacity 1e7, prioritized": beside_itself(
        change(PRIORITIZED, capacity=10**7), "capacity 1e5", capacity=10**5
    ),
    "capacity 1e7, uniform": beside_itself(
        Workload(capacity=10**7), "capacity 1e5", capacity=10**5
    ),
    "replace=False, prioritized": beside_itself(
        change(PRIORITIZED, replace=False), "replace=True", replace=True
    ),
    "replace=False, uniform": beside_itself(Workload(replace=False), "replace=True", replace=True),
    "Recent": beside_itself(Workload(half_life=1000), "Uniform", half_life=0),
    "an env for each row": beside_itself(Workload(by_env=True), "without", by_env=False),
    "an n_step for each row": beside_itself(Workload(varies_n=True), "without", varies_n=False),
    "bfloat16 add, capacity 1e7": beside_itself(
        Workload(10**7, batch_size=0, dtype="bfloat16"), "capacity 1e5", capacity=10**5
    ),
    "float8 add, capacity 1e7": beside_itself(
        Workload(10**7, batch_size=0, dtype="float8_e4m3fn"), "capacity 1e5", capacity=10**5
    ),
    "sample, then add": beside_itself(
        change(PRIORITIZED, samples_first=True), "add first", samples_first=False
    ),
    "add, padded sequences of 1,024": beside_itself(
        change(ADDING, view=Sequences(1024, stride=512, boundary="pad")),
        "dropped",
        view=Sequences(1024, stride=512, boundary="drop"),
    ),
    "add, ReturnPriority(100)": beside_itself(
        change(ADDING, view=Transitions(100), initial=ReturnPriority(100)),
        "10 steps",
        view=Transitions(10),
        initial=ReturnPriority(10),
    ),
}
ONE_STEP = change(PRIORITIZED, n_step=1)
# Each row's workload, and whether it feeds a learner.
PYTHON_LOOPS = {
    "Python loop": (ONE_STEP, False),
    "Python loop, with a learner": (ONE_STEP, True),
    "Python loop, with a learner, 1 env, batch 32": (
        change(ONE_STEP, num_envs=1, batch_size=32),
        True,
    ),
}


def report(name, timings, peer):
    """Prints one row of the table."""
    mine, theirs = timings["jaxreplay"], timings[peer]
    cells = [
        name,
        mine.text(),
        f"{peer}: {theirs.text()}",
        f"**{theirs.median / mine.median:.2f}**",
    ]
    cells += [
        f"{timings[x].median:,.1f}" if x in timings else "" for x in (FLOOR, IN_JAX, "baseline")
    ]
    if mine.nbytes:
        cells += [
            f"{theirs.compile_seconds / mine.compile_seconds:.1f}",
            f"{mine.nbytes / theirs.nbytes:.2f}",
        ]
    else:
        cells += ["", ""]
    print(f"| {' | '.join(cells)} |", flush=True)


def race(name, work, mine, peer, theirs, turns):
    race, calls = Race(work.inputs()), {}
    for label, contender in {"jaxreplay": mine, peer: theirs, "baseline": baseline(work)}.items():
        race.enter(label, contender)
    if peer == "Flashbax" and routing.is_all_native(mine.state):
        calls = {} if work.seeds else {FLOOR: cycle_alone(work, buffer_for(work), mine.state)}
        with without_the_kernel():
            race.enter(IN_JAX, ours(work))
    report(name, race.run(turns, calls), peer)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose name has one of these")
    parser.add_argument("--turns", type=int, default=21, help="timings of each contender")
    parser.add_argument(
        "--devices", type=int, default=1, help="simulated CPU devices to shard over"
    )
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.devices)

    names = ["jax", "flashbax", "cpprb"]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    print(f"{hardware()}; Python {platform.python_version()}, {versions}\n")
    print(
        f"| workload | jaxreplay, µs | peer, µs | times faster | {FLOOR} | {IN_JAX} | baseline "
        f"| compiles faster | memory |\n|---|{'--:|' * 8}"
    )

    def is_chosen(name):
        return any(word in name for word in args.only)

    for name, (work, peer, build_peer) in ROWS.items():
        if is_chosen(name):
            race(name, work, ours(work), peer, build_peer(), args.turns)
    if is_chosen(name := f"Sharded over {jax.device_count()}, prioritized"):
        race(name, PRIORITIZED, sharded(PRIORITIZED), "not sharded", ours(PRIORITIZED), args.turns)
    for name, (work, has_learner) in PYTHON_LOOPS.items():
        if is_chosen(name):
            from python_loop import race_from_python

            report(name, race_from_python(work, args.turns, has_learner), "cpprb")


if __name__ == "__main__":
    main()
