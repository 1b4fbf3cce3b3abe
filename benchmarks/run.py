"""Times jaxreplay beside its peers, in one process. Nothing else should run meanwhile.

python benchmarks/run.py [--only WORD ...] [--chart FILE]
"""

import argparse
import functools
import importlib.metadata
import platform

import jax
from contenders import baseline, flashbax_peer, ours, sharded
from timing import Race, hardware
from workloads import ATARI, LARGE, PRIORITIZED, SEQUENCES, SMALL, Workload, change

from jaxreplay import ReturnPriority, Sequences, Transitions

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
    "Atari, prioritized": beside_flashbax(change(ATARI, prioritized=True)),
    "Atari, sampling only": beside_flashbax(change(ATARI, rows=0)),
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


def report(name, timings):
    """Prints one row of the table. The first timing is jaxreplay's and the second its peer's."""
    (_, mine), (peer, theirs), *rest = timings.items()

    def ratio(attribute):
        return f"{getattr(mine, attribute) / getattr(theirs, attribute):.2f}" if mine.nbytes else ""

    speedup = theirs.median / mine.median
    cells = [name, mine.text(), f"{peer}: {theirs.text()}", f"**{speedup:.2f}**"]
    cells += [rest[0][1].text() if rest else "", ratio("compile_seconds"), ratio("nbytes")]
    print(f"| {' | '.join(cells)} |", flush=True)
    return peer, speedup


def save_chart(results, title, path):
    from matplotlib.figure import Figure

    bars = {name: speedup for name, (peer, speedup) in results.items() if peer == "Flashbax"}
    figure = Figure(figsize=(8, 1.2 + 0.3 * len(bars)), layout="constrained")
    axes = figure.add_subplot(xlabel="times faster than Flashbax")
    axes.bar_label(axes.barh(list(bars), list(bars.values())), fmt="%.1f", padding=3)
    axes.axvline(1, color="black", linewidth=1)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_title(title, fontsize="medium")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", default=[""], help="rows whose name has one of these")
    parser.add_argument("--turns", type=int, default=21, help="timings of each contender")
    parser.add_argument(
        "--devices", type=int, default=1, help="simulated CPU devices to shard over"
    )
    parser.add_argument("--chart", metavar="FILE", help="save the ratios as a picture")
    args = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", args.devices)

    names = ["jax", "flashbax", "cpprb"]
    versions = ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)
    print(f"{hardware()}; Python {platform.python_version()}, {versions}\n")
    print(
        "| workload | jaxreplay, µs | peer, µs | times faster | baseline, µs | compile | memory |"
    )
    print("|---|--:|--:|--:|--:|--:|--:|")

    def is_chosen(name):
        return any(word in name for word in args.only)

    def row(name, work, contenders):
        race = Race(work.inputs())
        for label, contender in (contenders | {"baseline": baseline(work)}).items():
            race.enter(label, contender)
        return report(name, race.run(args.turns))

    results = {
        name: row(name, work, {"jaxreplay": ours(work), peer: build_peer()})
        for name, (work, peer, build_peer) in ROWS.items()
        if is_chosen(name)
    }
    if is_chosen(name := f"Sharded over {jax.device_count()}, prioritized"):
        contenders = {"jaxreplay": sharded(PRIORITIZED), "not sharded": ours(PRIORITIZED)}
        row(name, PRIORITIZED, contenders)
    for name, (work, has_learner) in PYTHON_LOOPS.items():
        if is_chosen(name):
            from python_loop import race_from_python

            report(name, race_from_python(work, args.turns, has_learner))
    if args.chart:
        save_chart(results, f"{hardware()}, jax {jax.__version__}", args.chart)


if __name__ == "__main__":
    main()
