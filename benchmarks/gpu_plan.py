"""What `on_gpu.py` tests and times, most important first."""

import functools
import traceback

import host_replay
import jax
import run
from contenders import ours
from timing import Race
from workloads import FAST_TD3

TURNS = 7


def _in(file, *names):
    return [f"tests/{file}.py::test_{name}" for name in names]


def _contract(case):
    return _in("buffer/test_contract", f"buffer_agrees_with_the_list_model[{case}-gpu]")


# The tests for each process. Compiling takes most of their time, so each process gets only a few.
TESTS = {
    "the DQN reaches 475": _in("examples/test_agents", "dqn_learns_on_the_gpus_layout"),
    "contract: prioritized, 3-step": _contract("3-step-max-plain-3x7"),
    "contract: uniform, frames, queue": _contract("3-step-uniform-frames-3x7-queue"),
    "Stateful and a checkpoint": _in("test_on_device", "a_stateful_and_its_checkpoint"),
    "vmap over seeds": _in("test_on_device", "vmap_over_seeds"),
    "an array above 2^31 elements": _in("test_on_device", "an_array_above_2_to_the_31_elements"),
    "distributions": _in(
        "samplers/test_distributions",
        "prioritized_follows_the_masses[gpu]",
        "stratified_follows_the_masses[gpu]",
        "probabilities_do_not_drift_as_priorities_decay[gpu]",
        "uniform_over_envs_that_advance_unevenly[gpu-view0]",
        "uniform_over_envs_that_advance_unevenly[gpu-view1]",
        "uniform_over_whole_sequences[gpu]",
    ),
    "a deep tree, and every dtype": _in(
        "compute/test_platforms",
        "a_deep_tree_follows_long_writes_that_wrap_and_updates[gpu]",
        "an_update_of_one_item_reaches_every_level_of_a_deep_tree[gpu]",
        "every_dtype_keeps_its_bits[gpu]",
    ),
    "host replay": ["tests/stateful/test_host_replay.py"],
    "contract: padded sequences": _contract("pad-stride-uniform-plain-2x7-queue"),
    "contract: Compressed": _contract("3-step-max-squeezed-2x7"),
    "other libraries' values": ["tests/buffer/test_reference.py"],
}


def _cycle(work, peer, build_peer):
    """Returns what times the row, and why its peer is absent if it is."""
    race, trouble = Race(work.inputs()), ""
    race.enter("jaxreplay", ours(work))
    try:
        race.enter(peer, build_peer())
    except Exception:
        trouble = traceback.format_exc()
    return race.run, trouble


def _delivery(method, size):
    return functools.partial(host_replay.time_delivery, host_replay.build(), method, size), ""


_CYCLES = run.ROWS | {"FastTD3": run.beside_flashbax(FAST_TD3)}
ROWS = {
    name: functools.partial(_cycle, work, peer, build_peer)
    for name, (work, peer, build_peer) in _CYCLES.items()
    if peer == "Flashbax"
} | {
    f"host replay, {method}({size})": functools.partial(_delivery, method, size)
    for size in (256, 32)
    for method in ("batches", "sample")
}

# The rows of a group may be in memory together. FastTD3's two states take 19 GB.
_HEADLINE = [
    [
        "prioritized",
        "uniform, 3-step",
        "4,096 envs and batch, prioritized",
        "4,096 envs and batch, uniform",
        "Atari, prioritized",
        "sequences, uniform",
        "prioritized, Flashbax as documented",
        "host replay, batches(256)",
    ],
    ["FastTD3"],
]
_LARGE = [name for name in ROWS if name.startswith(("wide steps", "8 seeds"))]
_OTHERS = [name for name in ROWS if not any(name in group for group in (*_HEADLINE, _LARGE))]
TIMINGS = {"headline": _HEADLINE, "others": [_OTHERS, _LARGE]}


def prepare(name, backend):
    """Builds and compiles a row. The function that it returns gives the timings and any trouble."""
    time_row, trouble = ROWS[name]()
    if jax.default_backend() != backend:
        raise RuntimeError(f"JAX fell back from the {backend} to the {jax.default_backend()}.")
    return lambda: (time_row(TURNS), trouble)
