"""Which calls reach the native kernel, what a state says of that, and that the rest still work."""

import ctypes
import dataclasses
import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from contract import CODECS, EXAMPLE, Case
from helpers import KEY, assert_same, needs_meshes, rows, stack, step
from jax.interpreters import partial_eval

import jaxreplay
from jaxreplay import Buffer, Prioritized, Sequences, Stateful, Transitions
from jaxreplay._src.base import jax_internals
from jaxreplay._src.kernel import availability, build, pages
from jaxreplay._src.kernel.library import Library

pytestmark = pytest.mark.usefixtures("kernel")

BUFFER = Buffer(8, view=Transitions(2, discount=0.5), sampler=Prioritized())
STEPS = stack([step(1, reward=1), step(2, reward=4)])


def path_of(state):
    return repr(state).splitlines()[-1].removeprefix("  runs on").strip()


def first_return(steps, key=KEY, buffer=BUFFER):
    """Only the first of two steps starts an item, whose return is 3 with `STEPS`."""
    state = buffer.extend(buffer.init(rows(STEPS, 0)), steps)
    return buffer.sample(state, key, 4).data["reward"].mean()


def reached(kernel, function, *args):
    before = kernel.calls()
    jax.block_until_ready(function(*args))
    return {name for name, number in kernel.calls().items() if number > before[name]}


@pytest.mark.jax_version
def test_the_install_has_built_the_kernel_and_a_state_says_so(kernel):
    assert path_of(BUFFER.init(step())) == f"native kernel ({kernel.instructions})"
    assert reached(kernel, first_return, STEPS) == {"Extend", "Sample"}


@pytest.mark.skipif(not Path("/proc/cpuinfo").exists(), reason="needs Linux")
def test_the_instructions_are_the_processors(kernel):
    has_avx2 = "avx2" in Path("/proc/cpuinfo").read_text().split()
    assert kernel.instructions == ("AVX2" if has_avx2 else "baseline")


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("settings", "reason", "operations"),
    [
        ({"sampler": Prioritized(stratified=True)}, "`sample` because of `stratified`", "EU"),
        ({"overwrite": False}, "`add` because of `overwrite=False`", "SU"),
        ({"sampler": Prioritized(initial=jaxreplay.ReturnPriority(2))}, "`ReturnPriority`", "SU"),
        ({"codecs": {"obs": jaxreplay.Cast(jnp.float16)}}, "JAX, because of `codecs`", ""),
        ({"sampler": jaxreplay.Recent(5)}, "JAX, because of `Recent`", ""),
        ({"view": jaxreplay.Episodes(3)}, "JAX, because of `Episodes`", ""),
        ({"view": Sequences(2, boundary="pad")}, "JAX, because of `boundary`", ""),
        ({"view": Sequences(2, stride=2, start_fields="obs")}, "`start_fields` with", ""),
    ],
)
def test_a_setting_that_it_lacks_is_named(settings, reason, operations, kernel):
    buffer = dataclasses.replace(BUFFER, **settings)

    def cycle(state):
        batch = buffer.sample(state := buffer.extend(state, STEPS), KEY, 2)
        return buffer.update_priorities(state, batch.index, np.ones(2))

    assert reason in path_of(state := buffer.init(step()))
    assert {name[0] for name in reached(kernel, cycle, state)} == set(operations)


def test_layouts_and_dtypes_that_it_lacks_are_named(use_layout):
    assert "under 8 bits" in path_of(Buffer(4).init(jax.ShapeDtypeStruct((), jnp.int4)))
    assert "512 arrays" in path_of(jax.eval_shape(Buffer(4).init, [False] * 513))
    use_layout("gpu")
    assert path_of(Buffer(4).init(0)) == "JAX, because of the layout for a GPU"


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("options", "is_native"),
    [
        ({"view": Transitions(2, discount=0.25), "beta": 1.0}, True),
        ({"replace": False}, False),
        ({"last": 1}, False),
        ({"env": 0}, False),
        ({"n_step": 1}, False),
        ({"view": Transitions(1)}, False),
    ],
)
def test_the_options_of_sample(options, is_native, kernel):
    state = BUFFER.extend(BUFFER.init(step()), STEPS)
    sample = functools.partial(BUFFER.sample, state, KEY, 1, **options)
    assert reached(kernel, sample) == ({"Sample"} if is_native else set())
    assert not is_native or sample().data["reward"].tolist() == [2]


def test_the_switch(monkeypatch, on_path):
    with on_path("jax"):
        assert first_return(STEPS) == 3
        assert path_of(BUFFER.init(step())) == "JAX (JAXREPLAY_NATIVE=0)"
    monkeypatch.setenv("JAXREPLAY_NATIVE", "off")
    with pytest.raises(ValueError, match=r"JAXREPLAY_NATIVE must be 0 .* got 'off'"):
        first_return(STEPS)


@pytest.mark.parametrize("trouble", ["changed source", "old JAX", "changed rule", "missing rule"])
def test_without_a_usable_kernel_all_still_works(trouble, monkeypatch, kernel):
    monkeypatch.setattr(availability, "connect", functools.cache(availability.connect.__wrapped__))
    if trouble == "changed source":
        monkeypatch.setattr(build, "name_of", build.name_of.__wrapped__)
        monkeypatch.setattr(build, "SOURCES", build.SOURCES[1:])
    elif trouble == "old JAX":
        monkeypatch.setattr(jax_internals, "HAS_FFI", False)
    elif trouble == "changed rule":
        monkeypatch.setattr(jax_internals, "has_tangent", lambda: None)
    else:
        monkeypatch.delattr(partial_eval, "dce_rules")
    cause = {"changed source": "isn't built", "old JAX": "too old"}.get(trouble, "doesn't know JAX")
    assert cause in path_of(BUFFER.init(step()))
    assert not reached(kernel, first_return, STEPS)
    assert first_return(STEPS) == 3


@pytest.mark.slow
def test_xla_refuses_another_version_of_its_interface(tmp_path, monkeypatch):
    """A kernel for a future version stands in for a future XLA, which can't serve this one."""
    for path in build.SOURCES:
        text = path.read_text().replace("major_version = 0", "major_version = 99")
        (tmp_path / path.name).write_text(text)
    monkeypatch.setattr(build, "SOURCES", sorted(tmp_path.glob("*.[ch]")))
    monkeypatch.setattr(build, "name_of", build.name_of.__wrapped__)
    functions = ctypes.CDLL(str(build.compile_into(tmp_path, "baseline")))
    monkeypatch.setattr(Library, "open", lambda _: Library("baseline", functions))
    assert "doesn't know JAX" in availability.connect.__wrapped__()


@pytest.mark.jax_version
def test_a_derivative_takes_the_jax_code_only_if_it_passes_through_the_buffer(kernel):
    through = jax.jit(jax.grad(lambda reward: first_return(STEPS | {"reward": reward})))
    assert through(STEPS["reward"]).tolist() == [1, 0.5]
    assert not reached(kernel, through, STEPS["reward"])
    beside = jax.jit(jax.grad(lambda scale: scale * first_return(STEPS)))
    assert beside(2.0) == 3
    assert reached(kernel, beside, 2.0) == {"Extend", "Sample"}


@pytest.mark.jax_version
def test_an_exported_program_does_not_need_the_kernel():
    exported = jax.export.export(jax.jit(first_return))(STEPS)
    assert '@"jaxreplay-' not in exported.mlir_module()
    assert '@"jaxreplay-' in jax.jit(first_return).lower(STEPS).as_text()
    assert exported.call(STEPS) == 3


@needs_meshes
@pytest.mark.slow_after_first
@pytest.mark.parametrize("how", ["sharded seeds", "shard_map", "pmap"])
def test_on_several_devices(how, kernel):
    scale = np.float32([1, 2, 3, 4])
    mesh, split = jax.make_mesh((4,), ("x",), (jax.sharding.AxisType.Auto,)), jax.P("x")

    def one(scale):
        return first_return(STEPS | {"reward": scale * STEPS["reward"]})

    run = {
        "sharded seeds": jax.jit(jax.vmap(one), in_shardings=jax.NamedSharding(mesh, split)),
        "shard_map": jax.jit(
            jax.shard_map(jax.vmap(one), mesh=mesh, in_specs=split, out_specs=split)
        ),
        "pmap": jax.pmap(one),
    }[how]
    assert run(scale).tolist() == [3, 6, 9, 12]
    assert not reached(kernel, run, scale)


def test_a_field_that_nothing_uses_is_not_gathered():
    buffer, example = Buffer(50), {"pixels": np.zeros(9999, np.uint8), "x": 0}
    state = buffer.add(buffer.init(example), example | {"x": 7})
    only_x = jax.jit(lambda state: buffer.sample(state, KEY, 33).data["x"])
    (call,) = (
        line for line in only_x.lower(state).as_text().splitlines() if '@"jaxreplay-' in line
    )
    assert "9999" not in call
    assert only_x(state).tolist() == [7] * 33


def test_vmap_over_steps_alone_leaves_can_sample_one_flag():
    """Otherwise a `cond` on it would run both its branches."""
    buffer = Buffer(4)

    def run(x):
        state = buffer.add(buffer.init(0), x)
        return buffer.can_sample(state), buffer.sample(state, KEY, 1).data

    is_ready, data = jax.vmap(run, out_axes=(None, 0))(np.int32([5, 6]))
    assert (is_ready, data.tolist()) == (True, [[5], [6]])
    assert jax.vmap(run)(np.int32([]))[1].shape == (0, 1)


def test_vmap_gives_its_axis_only_to_what_depends_on_it():
    def run(reward, beta):
        state = BUFFER.extend(BUFFER.init(step()), STEPS | {"reward": reward})
        batch = BUFFER.sample(state, KEY, 1, beta=beta)
        return BUFFER.can_sample(state), batch.index.t, batch.data["reward"]

    found = jax.vmap(run, out_axes=(None, None, 0))(np.eye(2, dtype="f4"), np.ones(2, "f4"))
    assert [x.tolist() for x in found] == [True, [0], [[1], [0.5]]]


@pytest.mark.slow
def test_a_symbolic_size_and_a_flag_that_closes_over_a_tracer():
    def scaled(scale):
        return first_return(STEPS | {"reward": scale * STEPS["reward"]})

    any_size = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n"), np.float32)
    exported = jax.export.export(jax.jit(jax.vmap(scaled)))(any_size)
    assert exported.call(np.float32([1, 2])).tolist() == [3, 6]

    def ending_at(limit):
        fields = jaxreplay.Fields(terminated=lambda step: step["reward"] >= limit)
        buffer = dataclasses.replace(BUFFER, fields=fields)
        steps = {name: x for name, x in STEPS.items() if name != "terminated"}
        return buffer.num_items(buffer.extend(buffer.init(rows(steps, 0)), steps))

    assert jax.jit(jax.vmap(ending_at))(np.float32([4, 5])).tolist() == [2, 1]


@pytest.mark.slow
@pytest.mark.usefixtures("optimizing_compiler")
def test_a_call_in_an_inner_jit_holds_up_no_write_to_what_it_ignores():
    pairs = Buffer(
        10**5, view=Transitions(), sampler=Prioritized(), fields=jaxreplay.Fields(next_obs=None)
    )
    plain, example = Buffer(10**5), step(np.zeros(3))

    def update(state, index, priority):
        state = jax.jit(pairs.update_priorities)(state, index, priority)
        return pairs.write_back(state, index, {"reward": priority})

    def sample(state):
        obs = jax.jit(lambda state: plain.sample(state, KEY, 4).data["obs"])(state)
        return plain.truncate(state), obs

    index = jaxreplay.Index(np.int32([0, 0]), np.int32([0, 1]))
    assert jaxreplay.find_copies(update, pairs.init(example), index, np.ones(2, "f4")) == []
    assert jaxreplay.find_copies(sample, plain.init(example)) == []


@pytest.mark.slow_after_first
@pytest.mark.parametrize("codecs", CODECS)
def test_a_state_on_huge_pages_is_as_empty_as_any(codecs, monkeypatch, on_path):
    buffer = Case("pad-stride", "max", codecs, length=9).buffer()
    monkeypatch.setattr(pages, "_HUGE_PAGE", 1)
    with on_path("kernel", "Zeros"):
        state = jax.block_until_ready(buffer.init(EXAMPLE))
    with on_path("jax"):
        assert_same(state, buffer.init(EXAMPLE))


@pytest.mark.parametrize("change", [lambda x: x[:1], lambda x: x.astype(jnp.int16)])
def test_a_state_whose_arrays_were_changed_is_refused(change):
    buffer = Buffer(
        400,
        num_envs=2,
        view=Transitions(),
        fields=jaxreplay.Fields(next_obs=None),
        sampler=Prioritized(),
    )
    leaves, treedef = jax.tree.flatten(buffer.init(step()))
    for i in (i for i, leaf in enumerate(leaves) if leaf.ndim):
        state = treedef.unflatten([change(x) if j == i else x for j, x in enumerate(leaves)])
        with pytest.raises(ValueError, match="Don't reshape, slice or convert"):
            jax.eval_shape(buffer.add, state, stack([step()] * 2))


def test_a_stateful_runs_a_cycle_with_its_sample(kernel):
    replay = Stateful(BUFFER, BUFFER.extend(BUFFER.init(step()), STEPS))
    replay.add(step(3))
    index, before = replay.sample(4).index, kernel.calls()
    replay.update_priorities(index, np.ones(4))
    replay.add(step(4))
    assert kernel.calls() == before
    assert isinstance(replay.sample(4).weight, jax.Array)
    assert [n - before[name] for name, n in kernel.calls().items()] == [1, 1, 1, 0]


SETTING = Path("/sys/kernel/mm/transparent_hugepage/enabled")
HUGE_PAGES = """
import jax, jaxreplay, numpy as np
buffer = jaxreplay.Buffer(2**20)
if {is_stacked}:
    add = lambda x: buffer.add(buffer.init(x), x, mask=x[0] == 0)
    state = jax.jit(jax.vmap(add))(np.zeros((2, 16), np.float32))
else:
    state = buffer.init(np.zeros(16, np.float32))
middle = jax.block_until_ready(state).arrays.records[1].unsafe_buffer_pointer() + 2**25
for line in open("/proc/self/smaps"):
    name, *values = line.split()
    if not name.endswith(":"):
        is_ours = middle in range(*(int(end, 16) for end in name.split("-")))
    elif is_ours and name == "VmFlags:":
        print("hg" in values)
"""


@pytest.mark.slow
@pytest.mark.skipif(not SETTING.exists(), reason="needs Linux with huge pages")
@pytest.mark.parametrize("is_stacked", [False, True])
@pytest.mark.parametrize("switch", ["0", "1"])
def test_large_arrays_ask_for_huge_pages(is_stacked, switch):
    command = sys.executable, "-c", HUGE_PAGES.format(is_stacked=is_stacked)
    variables = os.environ | {"JAXREPLAY_NATIVE": switch}
    printed = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert printed.stdout == f"{switch == '1'}\n"
