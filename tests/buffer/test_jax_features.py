"""What works for any pytree of arrays: gradients, explicit sharding and debug flags."""

import functools
from importlib import import_module

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from buffer.test_transforms import CASES, assert_close, every_method, plain, scanned, script
from contract import EXAMPLE, Case
from helpers import KEY, enable_x64, everything, filled, index, needs_meshes, rows, stack, step
from jax.sharding import NamedSharding, PartitionSpec

import jaxreplay
from jaxreplay import Buffer, Codec, FrameStack, Mixture, Prioritized, Sharded, Transitions


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize("shape", [pytest.param((), marks=pytest.mark.jax_version), (1,), (3,)])
def test_the_gradient_passes_through_add_and_sample(shape):
    buffer = Buffer(4, sampler=Prioritized())

    def loss(x):
        new = {"x": x, "z": x * 1j, "action": 1}
        data = buffer.sample(buffer.add(buffer.init(new), new), KEY, 5).data
        return (data["x"] ** 2).sum() + data["z"].imag.sum()

    np.testing.assert_allclose(jax.grad(loss)(jnp.full(shape, 3.0)), np.full(shape, 5 * 6 + 5))


@pytest.mark.jax_version
@pytest.mark.slow
def test_gradients_follow_steps_that_are_overwritten_and_written_back():
    buffer = Buffer(2)

    def loss(x):
        state = buffer.init({"x": 0.0})
        state, _ = jax.lax.scan(lambda s, x: (buffer.add(s, {"x": x}), None), state, x[:3])
        state = buffer.write_back(state, index([1]), {"x": x[3:]})
        return (buffer.get(state, index([1, 2, 2])).data["x"] ** 3).sum()

    x = jnp.array([1.0, 2.0, 3.0, 4.0])
    assert jax.grad(loss)(x).tolist() == [0, 0, 2 * 3 * 3**2, 3 * 4**2]
    assert jax.hessian(loss)(x).diagonal().tolist() == [0, 0, 2 * 6 * 3, 6 * 4]


@pytest.mark.jax_version
def test_the_gradient_of_a_gradient_of_a_scan():
    buffer = Buffer(1)

    def loss(x):
        def body(state, scale):
            state = buffer.add(state, scale * x)
            return state, buffer.sample(state, KEY, 1).data ** 3

        return jax.lax.scan(body, buffer.init(0.0), jnp.array([1.0, 2.0]))[1].sum()

    assert jax.grad(jax.grad(loss))(2.0) == (1 + 2**3) * 6 * 2


@pytest.mark.jax_version
def test_a_narrow_field_beside_a_differentiated_one_in_a_scan_under_vmap():
    buffer = Buffer(2)

    def loss(x):
        def body(state, scale):
            state = buffer.add(state, {"x": scale * x, "half": scale.astype(jnp.bfloat16)})
            return state, buffer.get(state, index([0])).data["x"] ** 2

        example = {"x": 0.0, "half": jnp.bfloat16(0)}
        return jax.lax.scan(body, buffer.init(example), jnp.array([3.0, 1.0]))[1].sum()

    x = jnp.array([1.0, 2.0])
    assert jax.grad(lambda x: jax.vmap(loss)(x).sum())(x).tolist() == [36, 72]


@pytest.mark.jax_version
@pytest.mark.slow
def test_the_gradient_under_shard_map():
    buffer, mesh = Buffer(2), jax.sharding.Mesh(jax.devices()[:2], "x")
    module = jax if hasattr(jax, "shard_map") else import_module("jax.experimental.shard_map")

    @functools.partial(
        module.shard_map, mesh=mesh, in_specs=PartitionSpec("x"), out_specs=PartitionSpec("x")
    )
    def through(x):
        return buffer.sample(buffer.add(buffer.init(0.0), x[0]), KEY, 3).data

    assert jax.grad(lambda x: (through(x) ** 2).sum())(jnp.array([1.0, 2.0])).tolist() == [6, 12]


@pytest.mark.parametrize("name", ["cpu", "gpu"])
def test_the_gradient_of_float64(name, use_layout):
    use_layout(name)
    buffer = Buffer(4)
    with enable_x64():
        gradient = jax.grad(
            lambda x: buffer.sample(buffer.add(buffer.init(x), x), KEY, 5).data.sum()
        )
        assert gradient(jnp.float64(3)) == 5


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, pytest.param(True, marks=needs_meshes)])
def test_the_gradient_of_an_n_step_return_and_of_shared_frames(sharded):
    buffer = Buffer(8, num_envs=2, view=Transitions(3, discount=0.5), codecs={"obs": FrameStack(1)})
    if sharded:
        mesh = jax.make_mesh((2,), ("x",), (jax.sharding.AxisType.Auto,))
        buffer = Sharded(buffer, mesh, "x")
    example = step() | {"obs": np.zeros(1), "next_obs": np.zeros(1)}
    steps = jax.tree.map(lambda x: np.broadcast_to(x, (3, 2, *np.shape(x))), example)

    def loss(reward, next_obs):
        state = buffer.extend(
            buffer.init(example), steps | {"reward": reward, "next_obs": next_obs}
        )
        data = buffer.get(state, index([0], 1)).data
        return data["reward"].sum() + 7 * data["next_obs"].sum()

    of_reward, of_obs = jax.grad(loss, (0, 1))(jnp.ones((3, 2)), jnp.ones((3, 2, 1)))
    assert of_reward.T.tolist() == [[0, 0, 0], [1, 0.5, 0.25]]
    assert of_obs[..., 0].T.tolist() == [[0, 0, 0], [0, 0, 7]]


@pytest.mark.jax_version
def test_a_field_that_is_stored_as_bits_refuses_a_gradient_and_both_fixes_work():
    def gradient(buffer, x, through=lambda x: x):
        return jax.grad(
            lambda x: buffer.sample(buffer.add(buffer.init(x), through(x)), KEY, 5).data["x"].sum()
        )(x)

    with pytest.raises(TypeError, match=r"bfloat16 is stored as bits.*Store it as float32"):
        gradient(Buffer(4), {"x": jnp.bfloat16(3)})
    with pytest.raises(TypeError, match=r"float16 is stored as bits.*`jax\.lax\.stop_gradient`"):
        gradient(Buffer(4, codecs={"x": jaxreplay.Cast(jnp.float16)}), {"x": 3.0})
    assert gradient(Buffer(4), {"x": jnp.bfloat16(3)}, jax.lax.stop_gradient) == {"x": 0}
    as_float32 = Codec(lambda x: x.astype(jnp.float32), lambda x: x.astype(jnp.bfloat16))
    assert gradient(Buffer(4, codecs={"x": as_float32}), {"x": jnp.bfloat16(3)}) == {"x": 5}


@pytest.mark.slow_after_first
@pytest.mark.parametrize("n_step", [2, 12])
def test_the_gradient_by_the_discount_at_zero(n_step):
    rewards = np.arange(2.0, 14)

    def of_buffer(discount):
        buffer = Buffer(12, view=Transitions(n_step, discount=discount))
        batch = buffer.get(filled(buffer, [step(reward=r) for r in rewards]), index([0]))
        return batch.data["reward"][0] + batch.discount[0]

    def of_arrays(discount):
        flags = np.zeros(12), np.zeros(12)
        short = jaxreplay.n_step_returns(rewards, *flags, n_step=n_step, discount=discount)
        return short[0] + jaxreplay.discounted_returns(rewards, *flags, discount=discount)[0]

    assert (jax.grad(of_buffer)(0.0), jax.grad(of_arrays)(0.0)) == (3, 6)


def split(tree, *axes):
    """On a mesh with an explicit axis, as `jax.make_mesh` gives by default."""
    return jax.device_put(tree, NamedSharding(jax.make_mesh((2,), ("x",)), PartitionSpec(*axes)))


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES[::-1], ids=str)
@needs_meshes
def test_vmap_over_seeds_on_an_explicit_axis_with_init_inside(case):
    buffer = case.buffer()
    inputs = split(stack([script(case, seed) for seed in (0, 1)]), "x")
    with jax.set_mesh(jax.make_mesh((2,), ("x",))):  # As for any `scan` from a constant carry.
        found = jax.jit(jax.vmap(lambda rows: scanned(buffer, buffer.init(EXAMPLE), rows)))(inputs)
    assert found[0].valid.sharding.spec[0] == "x"
    assert_close(jax.device_get(found), stack([plain(case, seed) for seed in (0, 1)]))


@pytest.mark.jax_version
@pytest.mark.slow
@pytest.mark.usefixtures("layout")
@needs_meshes
def test_the_same_without_a_mesh_being_set():
    buffer, keys = Buffer(4, sampler=Prioritized()), jax.random.split(KEY)

    def train(key):
        state = buffer.add(buffer.init(0.0), jax.random.normal(key))
        batch = buffer.sample(state, key, 1)
        return buffer.sample(buffer.update_priorities(state, batch.index, batch.data), key, 1).data

    found = jax.jit(jax.vmap(train))(split(keys, "x"))
    np.testing.assert_allclose(found, [[jax.random.normal(key)] for key in keys], 1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
@needs_meshes
def test_sharded_steps_and_errors_go_into_a_plain_buffer(wrap):
    buffer = Buffer(8, num_envs=2, sampler=Prioritized(1.0, eps=0.0))

    def train(state, x, errors):
        first = buffer.sample(state, KEY, 2)
        state = buffer.extend(buffer.add(state, x[0], mask=x[0] > 0, priority=x[0]), x[1:])
        state = buffer.update_priorities(state, jaxreplay.Index(x[0] - 1, x[0] * 0), errors)
        mixed = Mixture({"a": buffer}).sample({"a": state}, KEY, 4)
        return buffer.truncate(state, x[0] > 1), first, mixed

    x, errors = split(np.array([[1, 2], [3, 4]]), None, "x"), split(np.float32([5, 7]), "x")
    state, _, mixed = wrap(train)(buffer.init(0), x, errors)
    batch = everything(buffer, state)
    assert (batch.data.tolist(), mixed.valid.all()) == ([1, 3, 2, 4], True)
    np.testing.assert_allclose(batch.probability, np.array([5, 2, 7, 2]) / 16)


@needs_meshes
def test_returns_of_a_sharded_rollout():
    reward, flags = split(
        (np.float32([[1, 1], [2, 2]]), np.array([[0, 1], [0, 0]], bool)), None, "x"
    )
    for returns in (
        jaxreplay.n_step_returns(reward, flags, flags, n_step=2, discount=0.5),
        jaxreplay.discounted_returns(reward, flags, flags, discount=0.5),
    ):
        assert returns.tolist() == [[2, 1], [2, 2]]


@pytest.mark.parametrize("sharded", [False, True])
def test_episode_stats_under_debug_nans(sharded):
    buffer = Buffer(8, num_envs=2)
    buffer = Sharded(buffer, jax.make_mesh((2,), ("x",)), "x") if sharded else buffer
    empty = buffer.init(step())
    state = buffer.add(empty, stack([step(reward=3, end="T")] * 2))
    with jax.debug_nans(True), jax.debug_infs(True):
        assert np.isnan(buffer.episode_stats(empty)["return_mean"])
        assert jax.jit(buffer.episode_stats)(empty)["count"] == 0
        for stats in (buffer.episode_stats, jax.jit(buffer.episode_stats)):
            assert stats(state)["return_max"] == 3


@pytest.mark.parametrize("n_step", [1, 2])
def test_returns_under_disable_jit(n_step):
    with jax.disable_jit():
        returns = jaxreplay.n_step_returns([1, 2], [0, 0], [0, 0], n_step=n_step, discount=0.5)
    assert returns.tolist() == [n_step, 2]


@pytest.mark.slow
@pytest.mark.parametrize("no_jit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_every_method_under_the_debug_flags(no_jit):
    case = Case("3-step", "max", "frames")
    buffer, inputs = case.buffer(), script(case, 0)

    def run():
        state = buffer.extend(buffer.init(EXAMPLE), inputs[0], **inputs[1])
        return every_method(buffer, state, rows(inputs, 0))[1]

    expected = run()
    with (
        jax.debug_nans(True),
        jax.debug_infs(True),
        jax.checking_leaks(),
        jax.enable_checks(True),
        jax.disable_jit(no_jit),
    ):
        found = run()
    assert_close(found, expected)
