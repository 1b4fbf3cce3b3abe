"""Each platform's layout of a state holds the same values, and states go where they are sent."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, assert_same, devices_of, enable_x64, index

from jaxreplay import Buffer, Prioritized, Sharded, Stateful, restore, save
from jaxreplay._src.compute import platforms
from jaxreplay._src.rings.grids import GridSize, grid_for

PLATFORMS = [platforms.CPU, platforms.GPU, platforms.TPU]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("width", [1, 3, 12, 37, 70, 128, 300, 8193])
# The contract's fields are too narrow to reach most of a TPU's grids.
@pytest.mark.parametrize(
    "platform", [*PLATFORMS[:2], pytest.param(platforms.TPU, marks=pytest.mark.ci)], ids=str
)
def test_a_grid_holds_what_a_numpy_array_does(platform, width):
    grid, random = grid_for(GridSize(3, 11, platform), width), np.random.default_rng(width)
    array, model = jnp.zeros(grid.shape, jnp.int32), np.zeros((3, 11, width), np.int32)
    write, read = jax.jit(grid.write, static_argnums=4), jax.jit(grid.read, static_argnums=(3, 4))
    start, size = width // 3, (width + 1) // 2
    for first, number in [(0, width), (start, size)] * 2:
        env, slot = np.divmod(random.permutation(33)[:20].reshape(4, 5).astype(np.int32), 11)
        mask, values = random.random((4, 5)) < 0.8, random.integers(1, 99, (4, 5, number), np.int32)
        array = write(array, env, slot, mask, first, values)
        model[env[mask], slot[mask], first : first + number] = values[mask]
    env, slot = np.indices((3, 11), np.int32)
    assert_same(read(array, env, slot, 0, width), model)
    assert_same(read(array, env, slot, start, size), model[..., start : start + size])


def test_a_tpus_padding_is_at_most_a_quarter_at_any_width():
    for width in [*range(1, 1100), 7056, 8192, 8193, 28_224, 150_528]:
        rows, row_width = grid_for(GridSize(8, 12_500, platforms.TPU), width).shape
        assert row_width % 128 == 0
        assert 1 <= rows * row_width / (100_000 * width) <= 1.25


def test_too_many_frames_for_a_tpu():
    with pytest.raises(ValueError, match="Lower `capacity`"):
        grid_for(GridSize(8, 2**28, platforms.TPU), 7056)


@pytest.mark.parametrize("size", [1, 2, 128, 129, 16_385])
@pytest.mark.parametrize("platform", PLATFORMS[:2], ids=str)
def test_running_sums_and_maxima(platform, size):
    values = np.random.default_rng(size).integers(-999, 99, (size, 2), np.int32)
    assert_same(jax.jit(platform.running_sum)(values), values.cumsum(0, np.int32))
    for each in (values, values.astype(np.float32)):
        assert_same(jax.jit(platform.running_max)(each), np.maximum.accumulate(each))


@pytest.mark.jax_version
@pytest.mark.slow_after_first
@pytest.mark.usefixtures("layout")
def test_every_dtype_keeps_its_bits():
    random, steps = np.random.default_rng(0), {}
    names = "uint8 int8 int16 float16 bfloat16 float8_e4m3fn int32 float32 int64 float64"
    for dtype in map(jnp.dtype, names.split()):
        bits = random.integers(0, 256, (6, 3 * dtype.itemsize), np.uint8)
        steps[dtype.name] = {"one": bits.view(dtype)[:, 0], "three": bits.view(dtype)}
    steps |= {
        "bool": random.random((6, 2)) < 0.5,
        "complex": np.arange(6, dtype=np.complex64) * (1 - 2j),
        "key": jax.random.split(KEY, 6),
        "empty": np.zeros((6, 0), np.float32),
    }
    if jax.__version_info__ >= (0, 6):  # Before that, JAX itself can't slice them.
        steps["int4"] = jnp.arange(-3, 3).astype(jnp.int4)
    with enable_x64():
        buffer = Buffer(4)
        state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
        found = buffer.get(state, index([2, 3, 4, 5])).data
        assert_same(found, jax.tree.map(lambda x: x[2:], steps))


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("layout")
def test_a_deep_tree_follows_long_writes_that_wrap_and_updates():
    num_envs, length, random = 3, 13_001, np.random.default_rng(0)
    buffer = Buffer(num_envs * length, num_envs=num_envs, sampler=Prioritized(1.0, eps=0.0))
    state, given = buffer.init(0), [[] for _ in range(num_envs)]
    for _ in range(5):
        mask = random.random((4000, num_envs)) < 0.9
        priority = random.exponential(size=mask.shape) + 0.5
        priority *= random.random(mask.shape) < 0.02
        state = buffer.extend(state, np.zeros(mask.shape, int), mask=mask, priority=priority)
        for env, history in enumerate(given):
            history += priority[mask[:, env], env].tolist()
    t = len(given[1]) - 1 - random.permutation(length)[:40]
    state = buffer.update_priorities(state, index(t, env=1), np.full(40, 3.0))
    masses = {
        (env, i): 3.0 if env == 1 and i in t else history[i]
        for env, history in enumerate(given)
        for i in range(len(history) - length, len(history))
    }
    batch = buffer.sample(state, KEY, 30_000)
    drawn = list(zip(batch.index.env.tolist(), batch.index.t.tolist(), strict=True))
    assert_distributed(drawn, masses)
    expected = np.array([masses[item] for item in drawn]) / sum(masses.values())
    np.testing.assert_allclose(batch.probability, expected, 1e-5)


@pytest.mark.ci
@pytest.mark.slow_after_first
@pytest.mark.usefixtures("layout")
def test_an_update_of_one_item_reaches_every_level_of_a_deep_tree():
    """A larger write recomputes the upper levels whole, and so never climbs through them."""
    buffer = Buffer(100_000, sampler=Prioritized(1.0, eps=0.0, initial=0.0))
    state = buffer.extend(buffer.init(0), np.arange(100_000))
    masses = {5: 1.0, 1_500: 2.0, 40_000: 3.0, 99_999: 4.0}
    for t, mass in masses.items():
        state = buffer.update_priorities(state, index([t]), np.array([mass]))
    batch = buffer.sample(state, KEY, 2000)
    assert_distributed(batch.data.tolist(), masses)
    np.testing.assert_allclose(
        batch.probability, [masses[t] / 10 for t in batch.data.tolist()], 1e-6
    )


@pytest.mark.parametrize(
    ("kind", "expected"), [("cpu", "cpu"), ("gpu", "gpu"), ("tpu", "tpu"), ("METAL", "gpu")]
)
def test_the_layout_follows_the_device_or_else_the_default(kind, expected, use_layout, monkeypatch):
    use_layout("cpu")
    device = dataclasses.make_dataclass("Device", ["platform"])(kind)
    assert platforms.platform_of(device).name == expected
    monkeypatch.setattr(jax, "default_backend", lambda: kind)
    assert Buffer(8).init(0).ring.platform.name == expected


@pytest.mark.slow
@pytest.mark.usefixtures("layout")
def test_a_state_is_created_on_its_device_and_stays_there(tmp_path):
    buffer, (second, third) = Buffer(8, sampler=Prioritized()), jax.devices("cpu")[1:3]
    with jax.transfer_guard_device_to_device("disallow"):
        state = buffer.init({"x": 0}, device=second)
    assert devices_of(state) == {second}
    state = buffer.extend(state, {"x": jnp.array([4, 5])})
    assert devices_of((state, buffer.sample(state, KEY, 2))) == {second}

    save(tmp_path, buffer, state)
    restored = restore(tmp_path, buffer, {"x": 0}, device=third)
    assert devices_of(restored) == {third}
    assert buffer.get(restored, index([0, 1])).data["x"].tolist() == [4, 5]

    replay = Stateful.restore(tmp_path, buffer, {"x": 0}, device=third)
    for x in range(3):
        replay.add({"x": x})
        assert devices_of((replay.sample(2), replay.state)) == {third}
    assert replay.num_items() == 5


def test_devices_that_cannot_be_used(tmp_path):
    buffer = Buffer(8, num_envs=2)
    with pytest.raises(ValueError, match=r"`device` must be one device.*jax\.devices"):
        buffer.init(0, device="cpu")
    save(tmp_path, buffer, buffer.init(0))
    sharded = Sharded(buffer, jax.make_mesh((2,), ("x",)), "x")
    with pytest.raises(ValueError, match="Remove `device`"):
        restore(tmp_path, sharded, 0, device=jax.devices()[0])
