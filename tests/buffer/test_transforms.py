"""Every method under JAX's transforms and modes gives what it gives when called plainly."""

import functools

import chex
import jax
import jax.export
import jax.numpy as jnp
import numpy as np
import pytest
from contract import EXAMPLE, Case, Harness
from helpers import (
    HAS_MESHES,
    KEY,
    assert_same,
    enable_x64,
    episodes,
    filled,
    index,
    needs_meshes,
    rows,
    stack,
    step,
)
from jax.sharding import NamedSharding, PartitionSpec

from jaxreplay import Buffer, Prioritized, Transitions

CASES = [
    Case("reached", "fixed", "chain", overwrite=False),
    Case("episodes", "return", "shared"),
    Case("cross-stride", "uniform", "cast"),
    Case("pad-history", "max"),
    Case("edge-stacks", "recent"),
]
CALL = {"kept": 0.8, "ends": 0.2, "breaks": 0.1, "options": True}


def script(case, seed):
    """Twelve rows of steps with their options, and a key for each."""
    harness, random = Harness(case), np.random.default_rng(seed)
    steps, options = stack([harness.row(random, CALL) for _ in range(12)])
    return steps, options, np.asarray(jax.random.split(jax.random.PRNGKey(seed), 12))


def every_method(buffer, state, row):
    steps, options, key = row
    state = buffer.add(state, steps, **options)
    state = buffer.extend(state, jax.tree.map(lambda x: jnp.stack([x, x]), steps))
    batch = buffer.sample(state, key, 4, beta=0.7)
    reads = [buffer.sample(state, key, 3, replace=False), buffer.epoch(state, key, 3, 1)]
    reads += [buffer.get(state, batch.index), buffer.stats(state), buffer.episode_stats(state)]
    reads += [buffer.episode_span(state, batch.index), buffer.sample(state, key, 2, last=2).index]
    env = jnp.arange(3, dtype=jnp.int32) % 2
    reads += [buffer.sample(state, key, 3, env=env, replace=False)]
    if hasattr(buffer.view, "n_step"):
        reads += [buffer.sample(state, key, 3, n_step=env + 1)]
    state = buffer.refresh_priorities(buffer.update_priorities(state, batch.index, batch.index.t))
    state = buffer.write_back(state, batch.index, {"memory": jnp.ones((4, 2))})
    state = jax.lax.cond(buffer.can_sample(state, 3), buffer.truncate, lambda same: same, state)
    state, popped = buffer.pop(state)
    state = buffer.clear(state, options["truncate"])
    return state, (batch, reads, popped, buffer.span(state))


def scanned(buffer, state, rows):
    return jax.lax.scan(functools.partial(every_method, buffer), state, rows)[1]


@functools.cache
def plain(case, seed):
    buffer = case.buffer()
    state, outputs = buffer.init(EXAMPLE), []
    for i in range(12):
        state, output = every_method(buffer, state, rows(script(case, seed), i))
        outputs.append(output)
    outputs = stack(outputs)
    assert outputs[0].valid.any()
    return outputs


def on_two_devices(function, arguments, is_explicit):
    if not HAS_MESHES:  # Programs for those versions use `pmap`.
        halves = jax.tree.map(lambda x: x.reshape(2, -1, *x.shape[1:]), arguments)
        return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), jax.pmap(function)(*halves))
    kind = jax.sharding.AxisType.Explicit if is_explicit else jax.sharding.AxisType.Auto
    mesh, split = jax.make_mesh((2,), ("x",), (kind,)), PartitionSpec("x")
    run = jax.jit(jax.shard_map(function, mesh=mesh, in_specs=split, out_specs=split))
    return run(*jax.device_put(arguments, NamedSharding(mesh, split)))


def assert_close(found, expected):
    chex.assert_trees_all_close(found, expected, rtol=1e-5, atol=1e-6)
    chex.assert_trees_all_equal_dtypes(found, expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES, ids=str)
def test_jit_scan_cond_vmap_and_shard_map_with_x64_and_strict_promotion(case):
    """One program nests them all, since compiling is what takes the time."""
    buffer, seeds = case.buffer(), [0, 1, 1, 0]
    expected = stack([plain(case, seed) for seed in seeds])
    inputs = stack([script(case, seed) for seed in seeds])

    with enable_x64(), jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        states = jax.vmap(lambda _: buffer.init(EXAMPLE))(np.arange(4))
        run = jax.vmap(functools.partial(scanned, buffer))
        found = on_two_devices(run, (states, inputs), is_explicit=case is not CASES[0])
    assert_close(jax.device_get(found), expected)


@needs_meshes
@pytest.mark.slow
@pytest.mark.parametrize("replace", [True, False])
@pytest.mark.parametrize("case", [Case("3-step", "max"), Case("episodes", "uniform")], ids=str)
def test_a_replicated_state_sampled_with_each_devices_own_key(case, replace):
    harness = Harness(case)
    harness.extend(np.random.default_rng(1), CALL)
    keys, mesh = (
        jax.random.split(KEY, 2),
        jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,)),
    )

    def sample(state, keys):
        return jax.vmap(lambda key: harness.buffer.sample(state, key, 3, replace=replace))(keys)

    split = PartitionSpec("x")
    sharded = jax.shard_map(sample, mesh=mesh, in_specs=(PartitionSpec(), split), out_specs=split)
    assert_close(jax.device_get(jax.jit(sharded)(harness.state, keys)), sample(harness.state, keys))


@pytest.mark.usefixtures("layout")
def test_64_bit_fields_keep_their_bits():
    with enable_x64():
        buffer = Buffer(4, view=Transitions(2, discount=0.1))
        steps = [step(id=np.int64(2**40 + 1)) | {"reward": np.float64(1 + 1e-12)}] * 2
        batch = buffer.get(filled(buffer, steps), index([0]))
        assert batch.data["id"].item() == 2**40 + 1
        assert batch.data["reward"].item() == pytest.approx(1.1 * (1 + 1e-12), rel=1e-15)


def test_nothing_is_traced_twice_and_inputs_stay_usable():
    buffer = Buffer(4, view=Transitions(2), sampler=Prioritized())
    chex.clear_trace_counter()

    @jax.jit
    @chex.assert_max_traces(1)
    def train(buffer, state, new, beta):
        state = buffer.add(state, new)
        batch = buffer.sample(state, KEY, 2, beta=beta)
        return buffer.update_priorities(state, batch.index, batch.data["reward"])

    state = empty = buffer.init(
        {"obs": 0.0, "next_obs": 0.0, "reward": 0.0, "terminated": False, "truncated": False}
    )
    for x in range(9):
        rebuilt = Buffer(4, view=Transitions(2, discount=x / 10), sampler=Prioritized())
        state = train(rebuilt, state, step(x), x / 10)
    assert (buffer.num_items(empty), buffer.num_items(state)) == (0, 3)


def test_no_method_compiles_again_as_the_buffer_fills(caplog):
    case = CASES[2]
    buffer, inputs = case.buffer(), script(case, 0)
    state = buffer.init(EXAMPLE)
    for i in range(6):
        with jax.log_compiles(i > 0):
            state = buffer.add(state, rows(inputs[0], i))
            batch = buffer.sample(state, KEY, 4, beta=0.1 * i)
            state = buffer.truncate(buffer.write_back(state, batch.index, {"reward": batch.weight}))
    assert "Compiling" not in caplog.text
    with jax.log_compiles():
        buffer.sample(state, KEY, 41)
    assert "Compiling" in caplog.text


def test_a_sweep_over_discount_alpha_and_beta():
    def run(discount, alpha, beta):
        buffer = Buffer(
            4,
            view=Transitions(2, discount=discount),
            sampler=Prioritized(alpha, beta=beta, eps=0.0),
        )
        state = filled(buffer, [step(reward=1), step(reward=2, end="X")], priority=[1, 4])
        batch = buffer.sample(state, KEY, 2, replace=False)
        return jax.tree.map(lambda x: x[jnp.argsort(batch.index.t)], batch)

    batch = jax.vmap(run)(jnp.array([0.5, 0.0]), jnp.array([1.0, 0.5]), jnp.array([0.5, 1.0]))
    np.testing.assert_allclose(batch.data["reward"], [[2, 2], [1, 2]])
    np.testing.assert_allclose(batch.discount, [[0.25, 0.5], [0, 0]])
    np.testing.assert_allclose(batch.probability, [[1 / 5, 4 / 5], [1 / 3, 2 / 3]], 1e-6)
    np.testing.assert_allclose(batch.weight, [[1, 0.5], [1, 0.5]], 1e-6)


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("layout")
def test_a_loss_that_samples_can_be_differentiated_and_an_empty_buffer_gives_no_nan():
    buffer = Buffer(4, view=Transitions(2), sampler=Prioritized())

    def loss(scale, state):
        batch = buffer.sample(state, KEY, 4)
        error = scale * batch.data["obs"]
        return jnp.mean(batch.weight * error), buffer.update_priorities(state, batch.index, error)

    gradient = jax.jit(jax.grad(loss, has_aux=True))
    with jax.debug_nans():
        assert gradient(2.0, buffer.init(step()))[0] == 0
        assert gradient(2.0, filled(buffer, episodes([3])))[0] == 3


@pytest.mark.slow_after_first
@pytest.mark.parametrize("platform", ["cuda", "tpu"])
@pytest.mark.parametrize(
    "case", [Case("3-step", "max", "frames"), Case("episodes", "uniform")], ids=str
)
def test_the_cycle_lowers_for_accelerators_with_no_call_to_the_host(case, platform, use_layout):
    use_layout("gpu" if platform == "cuda" else platform)
    buffer = case.buffer()

    def cycle(steps, key):
        state = buffer.add(buffer.init(EXAMPLE), steps)
        batch = buffer.sample(state, key, 4)
        return buffer.num_items(state), jax.tree.leaves(
            buffer.update_priorities(state, batch.index, batch.weight)
        )

    arguments = rows(script(case, 0)[0], 0), jax.random.PRNGKey(0)
    exported = jax.export.export(jax.jit(cycle), platforms=[platform])(*arguments)
    assert exported.platforms == (platform,)
    assert "callback" not in exported.mlir_module()
    # Loops of a fixed length are `scan`s. Only a `while` could make the host wait for the device.
    assert "while[" not in str(jax.make_jaxpr(cycle)(*arguments))


def test_extend_equals_adds():
    case = Case("drop-stride", "max", "frames")
    buffer, (steps, options, _) = case.buffer(), script(case, 3)
    state = buffer.init(EXAMPLE)
    at_once = buffer.extend(state, steps, **options)
    for i in range(12):
        state = buffer.add(state, rows(steps, i), **rows(options, i))
    assert_same(buffer.sample(at_once, KEY, 16), buffer.sample(state, KEY, 16))
