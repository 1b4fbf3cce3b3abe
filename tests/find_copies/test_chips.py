"""What the compilers for an H100 and a TPU make of the cycle. This needs the `chips` extra."""

import dataclasses
import itertools
import re

import chips
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import EXAMPLE
from find_copies.test_copies import (
    CASES,
    LOOKING_BACK,
    choosing,
    errors,
    everything_at_once,
    looped,
    per_env,
    sample_first,
    usual,
)
from helpers import KEY
from launches import BUDGETS, program
from workloads import PRIORITIZED, Workload, buffer_for, change

from jaxreplay import Buffer, Sharded, find_copies
from jaxreplay._src.base.arrays import nbytes
from jaxreplay._src.find_copies.find_copies import copies_in

pytestmark = [pytest.mark.chips, pytest.mark.usefixtures("optimizing_compiler")]
both_chips = pytest.mark.parametrize("platform", ["gpu", "tpu"])


def assert_in_place(compiled, state):
    """The second check needs no reading of the program: a copy takes room."""
    assert copies_in(compiled) == []
    assert compiled.memory_analysis().temp_size_in_bytes < nbytes(state) / 200


IN_CI = [("prioritized", False), ("uniform, 3-step", True), ("Atari, prioritized", False)]


@pytest.mark.parametrize(
    ("name", "masked"),
    [
        pytest.param(*each, marks=[pytest.mark.ci] * (each in IN_CI))
        for each in itertools.product(BUDGETS, [False, True])
    ],
)
def test_launches_on_a_gpu_are_within_budget(name, masked):
    work, budget = BUDGETS[name]
    compiled = chips.compiled_for("gpu", *program(change(work, masked=masked), "gpu"))
    assert 3 <= chips.launches(compiled) <= budget
    assert copies_in(compiled) == []


@pytest.mark.parametrize("name", BUDGETS)
def test_a_tpu_copies_nothing_and_pads_little(name):
    work, _ = BUDGETS[name]
    cycle, state, *inputs = program(work, "tpu")
    assert copies_in(chips.compiled_for("tpu", cycle, state, *inputs)) == []
    assert nbytes(state) <= 1.25 * buffer_for(work).spec(work.example(), 1).nbytes


@pytest.mark.parametrize("work", [Workload(), PRIORITIZED], ids=["uniform", "prioritized"])
def test_work_does_not_grow_with_the_capacity_or_as_batch_times_envs(work):
    def accessed(**changes):
        return chips.bytes_accessed(*program(change(work, **changes), "gpu"))

    assert accessed(capacity=10**8) < 1.5 * accessed()
    wide = {"capacity": 10**7, "num_envs": 16_384}
    apart = accessed(**wide) + accessed(capacity=10**7, batch_size=65_536)
    assert accessed(**wide, batch_size=65_536) < 1.5 * apart


def test_a_gpus_scatters_into_the_storage_need_no_atomics():
    text = chips.compiled_for("gpu", *program(change(Workload(), masked=True), "gpu")).as_text()
    scatters = re.findall(r" scatter\(.*", text)
    assert scatters
    assert all("unique_indices=true" in scatter for scatter in scatters)


@both_chips
@pytest.mark.parametrize(
    ("body", "case", "copies"),
    [
        *((usual, case, copies) for case in CASES for copies in (None, 2)),
        (sample_first, CASES[0], None),
        (everything_at_once, CASES[3], None),
        *((choosing, case, None) for case in LOOKING_BACK[:2]),
    ],
    ids=lambda value: getattr(value, "__name__", str(value)),
)
def test_every_view_and_codec_is_in_place_inside_scan(body, case, copies, platform, use_layout):
    use_layout(platform)
    buffer = dataclasses.replace(case.buffer(), capacity=2**26)
    loop, arguments = looped(body, buffer, EXAMPLE, copies)
    assert_in_place(chips.compiled_for(platform, loop, *arguments), arguments[0])


@both_chips
@pytest.mark.parametrize("case", [CASES[0], CASES[3], CASES[5]], ids=str)
def test_a_sharded_buffer_takes_its_meshs_layout_and_is_in_place(case, platform):
    mesh = jax.sharding.Mesh(np.array([chips.device(platform)]), ("chip",))
    whole = dataclasses.replace(case.buffer(), capacity=2**26)
    buffer = Sharded(whole, mesh, "chip")
    state = jax.eval_shape(lambda: buffer.init(EXAMPLE))
    assert state.ring.platform.name == platform

    def cycle(state, steps, key):
        state = buffer.add(state, steps)
        batch = buffer.sample(state, key, 8)
        state = buffer.write_back(state, batch.index, {"memory": jnp.ones((8, 2))})
        return buffer.update_priorities(state, batch.index, errors(batch)), batch

    assert_in_place(chips.compiled_for(platform, cycle, state, per_env(whole, EXAMPLE), KEY), state)


def test_a_sharded_buffer_of_one_env_for_each_gpu_is_in_place():
    mesh = jax.sharding.Mesh(np.array([chips.device("gpu")]), ("chip",))
    buffer, step = Sharded(Buffer(2**24, num_envs=1), mesh, "chip"), np.zeros(1, np.uint8)
    state = jax.eval_shape(lambda: buffer.init(step[0]))

    def cycle(state, step, key):
        state = buffer.add(state, step)
        return state, buffer.sample(state, key, 8)

    assert_in_place(chips.compiled_for("gpu", cycle, state, step, KEY), state)


@both_chips
def test_no_dtype_is_converted_whole(platform):
    dtypes = [bool, jnp.int4, jnp.uint8, jnp.bfloat16, jnp.float8_e4m3fn, jnp.complex64]
    example = {jnp.dtype(dtype).name: jnp.zeros(5, dtype) for dtype in dtypes}
    buffer = Buffer(2**24, num_envs=2)
    state = jax.eval_shape(lambda: buffer.init(example, device=chips.device(platform)))

    def cycle(state, step, key):
        state = buffer.add(state, step)
        return state, buffer.sample(state, key, 8)

    assert_in_place(
        chips.compiled_for(platform, cycle, state, per_env(buffer, example), KEY), state
    )


@both_chips
def test_find_copies_reads_both_chips_programs(platform):
    cycle, *arguments = program(change(PRIORITIZED, capacity=10**7), platform)
    arguments = chips.placed_on(platform, arguments)

    def chosen_whole(state, steps, key):
        after = cycle(state, steps, key)[0]
        return jax.tree.map(lambda a, b: jnp.where(steps["reward"][0, 0] > 0, a, b), after, state)

    assert find_copies(cycle, *arguments) == []
    kept = find_copies(jax.jit(cycle), *arguments)
    assert {"episode flags, action", "next_obs, obs, reward", "priorities"} == {
        copy.field for copy in kept
    }
    assert all("not donated" in copy.cure for copy in kept)
    assert "`mask=`" in find_copies(chosen_whole, *arguments)[0].cure


@both_chips
def test_the_cpus_layout_would_fail_these_checks(platform):
    cycle, _, *inputs = program(Workload(10**7, num_envs=4096, batch_size=4096), "gpu")
    work = Workload(10**7, num_envs=4096)
    state = jax.eval_shape(lambda: buffer_for(work).init(work.example()))
    compiled = chips.compiled_for(platform, cycle, state, *inputs)
    if platform == "gpu":
        assert chips.launches(compiled) > 40
    else:
        assert copies_in(compiled)
