"""No index, priority or state makes the kernel leave its arrays, or do what C leaves undefined."""

import dataclasses
import os
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from kernel_alone import recorded
from kernel_cases import CASES, PER

from jaxreplay._src.buffer import checks, engine_of
from jaxreplay._src.buffer.native import reads, writes
from jaxreplay._src.kernel import build
from jaxreplay._src.steps import Picked, inputs

pytestmark = [pytest.mark.sanitizers, pytest.mark.filterwarnings("ignore:Outside `jit`")]

SECONDS = os.environ.get("FUZZ_SECONDS", "20")
SANITIZERS = "-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"
# Trees whose last row is whole, or has one child, at each depth.
TREES = [
    dataclasses.replace(CASES["3-step"], num_envs=1, length=16 * blocks - 5, batch_size=300)
    for blocks in (1, 8, 9, 32, 33, 64, 65, 257, 513, 2049)
]


def calls_of(case):
    """The three calls, as the library plans them, with a state that is in use."""
    buffer, random = case.buffer(), np.random.default_rng(0)
    steps, options = case.steps(random, case.rows)
    engine, state = engine_of(buffer), buffer.extend(buffer.init(case.example), steps, **options)
    rows = inputs.rows(state.schema, steps, options["mask"].shape, *options.values())
    yield recorded(writes.extend, engine, state, rows)[0]
    yield recorded(writes.extend, engine, state, rows._replace(mask=None, priority=None))[0]
    choices = [x.reshape(rows.mask.size, *x.shape[rows.mask.ndim :])[:2] for x in rows.leaves]
    picked = Picked(choices, np.zeros(rows.mask.shape, np.int32), rows._replace(leaves=[]))
    yield recorded(writes.extend, engine, state, picked)[0]
    request = checks.request(case.batch_size, True, None, None, None)
    yield recorded(reads.sample_next, engine, state, np.uint32([1, 2]), request)[0]
    yield recorded(reads.sample, engine, state, jax.random.key(0, impl="rbg"), request)[0]
    if state.has_priorities:
        index, priority = case.update(random, np.asarray(state.ring.end))
        update = inputs.index(index), priority, priority != 1
        yield recorded(writes.update_priorities, engine, state, *update)[0]


@pytest.fixture(scope="module")
def calls(tmp_path_factory):
    found, path = [], tmp_path_factory.mktemp("fuzzer") / "calls.pickle"
    with_priorities = (dataclasses.replace(case, sampler=PER) for case in CASES.values())
    for case in (*CASES.values(), *with_priorities, *TREES):
        sizes = [case.length, case.num_envs or 1, case.length * (case.num_envs or 1)]
        for table, operands, outputs in calls_of(case):
            numbers = {id(x): i for i, x in enumerate(operands)}
            written = [numbers[id(x)] for x in outputs if id(x) in numbers]
            results = [x.nbytes for x in outputs[len(written) :]]
            found.append(
                (table.tobytes(), [x.tobytes() for x in operands], written, results, sizes)
            )
    path.write_bytes(pickle.dumps(found))
    return path


def fuzz(library, calls, *arguments):
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    variables = os.environ | {"LD_PRELOAD": runtime, "ASAN_OPTIONS": "detect_leaks=0"}
    command = sys.executable, Path(__file__).with_name("fuzzer.py"), library, calls, *arguments
    return subprocess.run(command, env=variables, capture_output=True, text=True)


@pytest.mark.parametrize("instructions", build.INSTRUCTIONS)
def test_hostile_values(instructions, calls, tmp_path, monkeypatch):
    monkeypatch.setenv("CC", "gcc")
    library = build.compile_into(tmp_path, instructions, *SANITIZERS, "-Wall", "-Wextra", "-Werror")
    result = fuzz(library, calls, SECONDS)
    assert (result.returncode, result.stderr) == (0, "")
    print(f"{int(result.stdout):,} calls")
    # The sanitizer is at work: it sees results that lack one byte.
    assert "heap-buffer-overflow" in fuzz(library, calls, "0", "--too-short").stderr
