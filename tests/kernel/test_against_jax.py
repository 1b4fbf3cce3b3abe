"""The kernel is held to the JAX code: both run the same random programs, and are compared."""

import dataclasses
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same, enable_x64, fast_forward, stack
from kernel_cases import CASES, USUAL, KernelCase, spec

from jaxreplay import Prioritized, Transitions

CALLS = [*["add", "add_with_options", "extend", "update"] * 3, "truncate", "pop", "clear"]
ORIGINS = [0, 2**31 - 5, 5 * 2**32 - 9]


def assert_agrees(found, expected):
    """The same bits in all but the floats that are computed."""
    assert jax.tree.structure(found) == jax.tree.structure(expected)
    leaves = zip(jax.tree_util.tree_leaves_with_path(found), jax.tree.leaves(expected), strict=True)
    for (keys, a), b in leaves:
        name = jax.tree_util.keystr(keys)
        if any(word in name for word in ("reward", "discount", "weight", "probability")):
            assert (a.shape, a.dtype) == (b.shape, b.dtype), name
            np.testing.assert_allclose(a, b, rtol=1e-5, atol=1e-30, err_msg=name)
        else:
            assert_same({name: a}, {name: b})


def contents(state):
    """All of a state but its tree, and the parts of its list of starts that nothing reads."""
    found = {"ring": state.ring, "arrays": state.arrays, "counters": state.counters}
    if (listed := state.listed) is not None:
        rank, count = np.arange(state.ring.length), np.asarray(listed.count)
        positions = (np.asarray(listed.head)[:, None] + rank) % state.ring.length
        found["starts"] = np.take_along_axis(np.asarray(listed.t)[..., 0], positions, 1)
        found["starts"] = found["starts"][rank < count[:, None]], count
    if (priorities := state.sampler_state) is not None:
        found["priorities"] = priorities.largest, priorities.rule, priorities.first_rule
    return found


def with_the_same_tree(state, expected):
    """XLA's powers may differ from C's in the last bit, and so, rarely, would a later draw."""
    if not state.has_priorities:
        return expected
    trees = [each.sampler_state.tree for each in (state, expected)]
    leaves = [np.asarray(tree.leaves, np.int64) for tree in trees]
    if re.search("(before|history)=[1-9]", dict(state.signature)["view"]):
        leaves = np.maximum(leaves, 0)  # A step without its history may keep an idle priority.
    np.testing.assert_allclose(*leaves, rtol=0, atol=2)
    np.testing.assert_allclose(*(np.asarray(tree.inner).view("f4") for tree in trees), 1e-6)
    np.testing.assert_allclose(*(tree.total for tree in trees), 1e-6)
    return dataclasses.replace(expected, sampler_state=state.sampler_state)


def next_call(case, buffer, random, state):
    name = random.choice(CALLS)
    if name == "update":
        index, priority = case.update(random, np.asarray(state.ring.end))
        mask = random.random(case.batch_size) < 0.9
        return lambda state: buffer.update_priorities(state, index, priority, mask=mask)
    steps, options = case.steps(random, *[case.rows] * (name == "extend"))
    return {
        "add": lambda state: buffer.add(state, steps),
        "add_with_options": lambda state: buffer.add(state, steps, **options),
        "extend": lambda state: buffer.extend(state, steps, **options),
        "truncate": lambda state: buffer.truncate(state, options["mask"]),
        "pop": lambda state: buffer.pop(state)[0],
        "clear": lambda state: buffer.clear(state, options["truncate"]),
    }[name]


def run_side_by_side(case, kernel, on_path, seeds=range(3), key=jax.random.key):
    buffer, before = case.buffer(), kernel.calls()
    for seed in seeds:
        random, origin = np.random.default_rng(seed), ORIGINS[seed % 3]
        native = defined = fast_forward(buffer.init(case.example), origin, origin and 2**29 - 2)
        for i in range(40):
            found = buffer.sample(native, key(i), case.batch_size)
            call = next_call(case, buffer, random, native)
            native, found = jax.block_until_ready((call(native), found))
            with on_path("jax"):
                expected = buffer.sample(defined, key(i), case.batch_size)
                defined = call(defined)
            if not expected.valid.any():  # The JAX code saves a pass by not clearing images.
                vars(expected)["data"] = jax.tree.map(jnp.zeros_like, expected.data)
            assert_agrees(found, expected)
            assert_same(contents(native), contents(defined))
            defined = with_the_same_tree(native, defined)
    reached = {name for name, number in kernel.calls().items() if number > before[name]}
    assert reached - {"Zeros"} == {"Extend", "Sample", *["Update"] * native.has_priorities}


def marked(name):
    if name == "3-step":
        return pytest.param(name, marks=pytest.mark.jax_version)
    return pytest.param(name, marks=[pytest.mark.slow, pytest.mark.ci])


@pytest.mark.filterwarnings("ignore:Outside `jit`")
@pytest.mark.parametrize("name", list(map(marked, CASES)))
def test_random_programs(name, each_build, on_path):
    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        run_side_by_side(CASES[name], each_build, on_path)


@pytest.mark.slow
def test_random_programs_with_64_bits(kernel, on_path):
    wide = USUAL | {"reward": spec("f8"), "id": spec("i8"), "obs": spec("f8", 2)}
    with enable_x64():
        run_side_by_side(KernelCase(Transitions(3), Prioritized(), wide), kernel, on_path, [1])
        run_side_by_side(CASES["3-step"], kernel, on_path, [2])


@pytest.mark.slow
@pytest.mark.parametrize("generator", ["rbg", "older threefry"])
def test_other_generators(generator, kernel, on_path):
    key = functools.partial(jax.random.key, impl="rbg" if generator == "rbg" else None)
    with jax.threefry_partitionable(False):
        run_side_by_side(CASES["3-step"], kernel, on_path, [0], key)


def test_an_endless_episode_keeps_its_phase(on_path):
    case, states = CASES["sequences"], {}
    buffer = case.buffer()
    steps = jax.tree.map(np.zeros_like, case.steps(np.random.default_rng(0), case.rows)[0])
    for path in ("kernel", "jax"):
        state = buffer.init(case.example)
        vars(state.ring)["episode_steps"] += 2**30 - 4
        with on_path(path, "Extend"):
            states[path] = jax.block_until_ready(buffer.extend(state, steps))
    assert states["kernel"].ring.episode_steps.tolist() == [2**30 + 5 - 2**28] * 3
    assert_same(*map(contents, states.values()))
    with_the_same_tree(*states.values())


def cycles(buffer, state, steps, key):
    def cycle(state, inputs):
        (step, options), key = inputs
        state = buffer.add(state, step, **options)
        batch = buffer.sample(state, key, 5)
        return buffer.update_priorities(state, batch.index, batch.index.t + 0.5), batch

    state, batches = jax.lax.scan(cycle, state, (steps, jax.random.split(key, 12)))
    return batches, buffer.stats(state)


# What each `vmap` maps, from the innermost: the buffer, the state, the steps and the key.
SWEEPS = {
    "seeds": [(None, 0, 0, 0)],
    "init inside": [(None, None, 0, 0)],
    "settings": [(0, None, None, None)],
    "nested": [(None, 0, 1, None), (0, 0, None, 0)],
}


@pytest.mark.jax_version
@pytest.mark.slow_after_first
@pytest.mark.parametrize("name", ["3-step", "no-next-obs", "sequences", "dm-env"])
@pytest.mark.parametrize("sweep", SWEEPS)
def test_vmap(sweep, name, on_path):
    case, random = CASES[name], np.random.default_rng(0)
    buffer = case.buffer()
    makers = [
        lambda: jax.tree.map(lambda x: np.float32(x * random.uniform(0.5, 1)), buffer),
        lambda: buffer.init(case.example),
        lambda: case.steps(random, 12),
        lambda: np.asarray(jax.random.PRNGKey(random.integers(1000))),
    ]

    def argument(make, axes):
        if not axes:
            return make()
        if axes[-1] is None:
            return argument(make, axes[:-1])
        each = stack([argument(make, axes[:-1]) for _ in range(1 + len(axes))])
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, axes[-1]), each)

    args = [argument(*pair) for pair in zip(makers, zip(*SWEEPS[sweep], strict=True), strict=True)]
    results, operations = [], ["Sample", "Update"]
    if sweep != "settings":  # There all elements share the steps, which the JAX code writes once.
        operations.append("Extend")
    for path in ("kernel", "jax"):
        swept = functools.reduce(jax.vmap, SWEEPS[sweep], functools.partial(cycles))
        with on_path(path, *operations):
            results.append(jax.device_get(jax.jit(swept)(*args)))
    assert results[0][0].valid.any()
    assert_agrees(*results)
