"""Mixtures of sharded and plain buffers, against probabilities worked out by hand."""

import itertools
import math

import jax
import numpy as np
import pytest
from helpers import KEY, assert_distributed, rows
from jax.sharding import AxisType

from jaxreplay import (
    Buffer,
    Index,
    Mixture,
    Prioritized,
    Sharded,
    Stateful,
    Uniform,
    find_copies,
    restore,
)

PROPORTIONAL = Prioritized(1.0, eps=0.0)
# Each value is its own priority. The online buffer's devices hold 3, 0, 1 and 2 of them.
ON_DEVICES, DEMOS = [[3, 4, 5], [], [6], [7, 8]], [1, 2]
ONLINE = [x for values in ON_DEVICES for x in values]
axis_types = pytest.mark.parametrize("axis_type", [AxisType.Explicit, AxisType.Auto], ids=str)


def mixed(sampler, axis_type, shares=None, on_devices=ON_DEVICES):
    mesh = jax.make_mesh((4,), ("data",), (axis_type,))
    online = Sharded(Buffer(16, num_envs=4, sampler=sampler), mesh, "data")
    demos = Buffer(4, sampler=sampler)
    values = np.int32([row + [0] * (3 - len(row)) for row in on_devices]).T
    states = {
        "online": online.extend(online.init(0), values, mask=values > 0, priority=values),
        "demos": demos.extend(demos.init(0), DEMOS, priority=DEMOS),
    }
    return Mixture({"online": online, "demos": demos}, shares), states


def assert_rows_have(batch, chances, beta):
    batch = jax.device_get(batch)
    expected = np.array([chances[x] for x in batch.data.tolist()])
    np.testing.assert_allclose(batch.probability, expected, 1e-5)
    np.testing.assert_allclose(batch.weight, (expected.min() / expected) ** beta, 1e-5)
    np.testing.assert_array_equal(batch.index.source, batch.data <= 2)


@pytest.mark.slow_after_first
@axis_types
@pytest.mark.parametrize(("sampler", "beta"), [(Uniform(), 0), (PROPORTIONAL, 0.4)])
def test_a_pool_is_exact_however_uneven_the_devices(sampler, beta, axis_type):
    mixture, states = mixed(sampler, axis_type)
    chances = {x: x / 36 if beta else 1 / 8 for x in DEMOS + ONLINE}
    batch = mixture.sample(states, KEY, 4999)
    assert_distributed(batch.data.tolist(), chances)
    assert_rows_have(batch, chances, beta)
    assert_rows_have(mixture.get(states, batch.index), chances, 0)
    assert mixture.num_items(states) == 8


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [Uniform(), PROPORTIONAL])
def test_a_pool_without_replacement(sampler):
    mixture, states = mixed(sampler, AxisType.Auto)
    masses = {x: x if sampler == PROPORTIONAL else 1 for x in DEMOS + ONLINE}
    total = sum(masses.values())
    chances = {
        (a, b): masses[a] * masses[b] / (total * (total - masses[a]))
        for a, b in itertools.permutations(masses, 2)
    }
    assert math.isclose(sum(chances.values()), 1)
    draw = jax.vmap(lambda key: mixture.sample(states, key, 2, replace=False).data)
    assert_distributed(map(tuple, draw(jax.random.split(KEY, 10_000)).tolist()), chances)


@pytest.mark.slow
@axis_types
def test_shares_that_do_not_divide_among_the_devices(axis_type):
    on_devices = [[3, 4, 5], [9], [6], [7, 8]]
    mixture, states = mixed(PROPORTIONAL, axis_type, {"online": 5, "demos": 2}, on_devices)
    chances = {x: 5 / 7 / 4 * x / sum(values) for values in on_devices for x in values}
    chances |= {x: 2 / 7 * x / 3 for x in DEMOS}
    keys = jax.random.split(KEY, 2000)
    data = np.asarray(
        jax.jit(lambda k: jax.lax.map(lambda k: mixture.sample(states, k, 7).data, k))(keys)
    )
    assert ((data <= 2).sum(1) == 2).all()
    assert_distributed(data.ravel(), chances)
    assert_rows_have(mixture.sample(states, KEY, 7), chances, 0.4)


@pytest.mark.slow
@axis_types
def test_priorities_reach_their_own_buffers_and_devices(axis_type):
    mixture, states = mixed(PROPORTIONAL, axis_type)

    @jax.jit
    def make_equal(states):
        batch = mixture.sample(states, KEY, 8, replace=False)
        return mixture.update_priorities(states, batch.index, np.ones(8))

    everything = Index([0, 0, 0, 2, 3, 3, 0, 0], [0, 1, 2, 0, 0, 1, 0, 1], [0] * 6 + [1] * 2)
    batch = mixture.get(make_equal(states), everything)
    assert batch.data.tolist() == ONLINE + DEMOS
    np.testing.assert_allclose(batch.probability, 1 / 8, 1e-6)


@pytest.mark.slow
@axis_types
def test_inside_a_stateful_and_its_checkpoint(axis_type, tmp_path):
    mixture, states = mixed(PROPORTIONAL, axis_type)
    replay = Stateful(mixture, states)
    for _ in range(2):  # The second time, the writes run in one program with the sampling.
        replay.add(9, priority=9, source="demos")
        replay.add(np.full(4, 10), mask=[0, 1, 0, 0], priority=np.full(4, 10), source="online")
        batch = replay.sample(3000)
    masses = {x: x for x in DEMOS + ONLINE} | {9: 18, 10: 20}
    assert_distributed(batch.data.tolist(), masses)
    replay.save(tmp_path)
    states = restore(tmp_path, mixture, 0)
    assert_distributed(mixture.sample(states, KEY, 3000).data.tolist(), masses)
    assert_distributed(Stateful.restore(tmp_path, mixture, 0).sample(3000).data.tolist(), masses)


@pytest.mark.slow
@axis_types
@pytest.mark.usefixtures("optimizing_compiler")
def test_a_training_step_copies_nothing(axis_type):
    mesh = jax.make_mesh((2,), ("data",), (axis_type,))
    online = Sharded(Buffer(2**20, num_envs=2, sampler=Prioritized()), mesh, "data")
    mixture = Mixture({"online": online, "demos": Buffer(2**18)}, {"online": 1, "demos": 1})
    states = {name: buffer.init(np.zeros(3)) for name, buffer in mixture.buffers.items()}

    def train(states, step):
        batch = mixture.sample(states, KEY, 8)
        states = states | {"online": online.add(states["online"], step)}
        return mixture.update_priorities(states, batch.index, batch.data.sum(-1))

    assert find_copies(train, states, np.ones((2, 3))) == []


def test_the_rows_of_an_empty_device_count_against_its_buffers_share():
    mixture, states = mixed(Uniform(), AxisType.Auto, {"online": 1, "demos": 1})
    chances = {x: 1 / 8 / len(values) for values in ON_DEVICES for x in values} | {1: 0.25, 2: 0.25}
    batch = jax.device_get(mixture.sample(states, KEY, 4000, beta=1.0))
    assert batch.valid.mean() == 7 / 8
    batch = rows(batch, batch.valid)
    assert_distributed(batch.data.tolist(), chances)
    assert_rows_have(batch, chances, 1)
    assert_rows_have(mixture.get(states, batch.index), chances, 0)


def test_sharded_buffers_must_share_a_mesh():
    meshes = {name: jax.make_mesh((size,), ("data",)) for name, size in [("a", 2), ("b", 4)]}
    buffers = {name: Sharded(Buffer(8, num_envs=4), mesh, "data") for name, mesh in meshes.items()}
    with pytest.raises(ValueError, match="Give each `Sharded` the same one"):
        Mixture(buffers)
    mixture = Mixture(buffers | {"a": buffers["b"]})
    states = {
        n: b.add(b.init(0), np.arange(4) + 4 * (n == "b")) for n, b in mixture.buffers.items()
    }
    assert sorted(mixture.sample(states, KEY, 8, replace=False).data.tolist()) == list(range(8))


@pytest.mark.slow
@axis_types
def test_can_sample_and_write_back_across_devices(axis_type):
    halves = {"online": 1, "demos": 1}
    for shares, on_devices, expected in [
        (None, ON_DEVICES, True),
        (halves, ON_DEVICES, False),  # One device can't fill its rows.
        (halves, [[3], [4], [5], [6]], True),
    ]:
        mixture, states = mixed(Uniform(), axis_type, shares, on_devices)
        assert mixture.can_sample(states) == expected

    buffers = mixture.buffers
    states = {
        name: buffer.extend(buffer.init({"x": 0}), {"x": np.zeros(shape, int)})
        for (name, buffer), shape in zip(buffers.items(), [(1, 4), (2,)], strict=True)
    }
    states = jax.jit(mixture.write_back)(
        states, Index(*np.int32([[3, 0], [0, 1], [0, 1]])), {"x": np.int32([7, 8])}
    )
    assert buffers["online"].get(states["online"], Index(range(4), [0] * 4)).data["x"].tolist() == [
        0,
        0,
        0,
        7,
    ]
    assert buffers["demos"].get(states["demos"], Index(0, [0, 1])).data["x"].tolist() == [0, 8]
