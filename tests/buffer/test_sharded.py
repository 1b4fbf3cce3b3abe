"""`Sharded` on simulated CPU devices, and on two real processes."""

import math
import re
import socket
import subprocess
import sys
from pathlib import Path

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import CALLS, EXAMPLE, ORIGINS, QUICK, Case, Harness
from helpers import KEY, assert_distributed, assert_same, index, step
from hypothesis import given, settings
from jax.sharding import AxisType, NamedSharding, PartitionSpec

import jaxreplay
from jaxreplay import Buffer, Prioritized, Sharded, Transitions, Uniform

EXPLICIT, AUTO = AxisType.Explicit, AxisType.Auto
MESHES = {
    "explicit": lambda: (jax.make_mesh((2,), ("data",), (EXPLICIT,)), "data"),
    "auto": lambda: (jax.make_mesh((2,), ("data",), (AUTO,)), "data"),
    "further axes": lambda: (
        jax.make_mesh((2, 2), ("model", "data"), (EXPLICIT, EXPLICIT)),
        "data",
    ),
    "mixed": lambda: (jax.make_mesh((2, 2), ("data", "model"), (AUTO, EXPLICIT)), "data"),
    "two axes": lambda: (jax.make_mesh((2, 2), ("a", "b"), (AUTO, AUTO)), ("a", "b")),
}
CALL = {"kept": 0.8, "ends": 0.2, "breaks": 0.1, "options": True}


class ShardedHarness(Harness):
    """Each device that has anything to draw has the same share of the draws."""

    def __init__(self, case, mesh, origin=0):
        buffer = Sharded(case.buffer(), *MESHES[mesh]())
        super().__init__(case, origin, buffer)
        self.num_devices = 4 if mesh == "two axes" else 2

    def device(self, pair):
        return pair[0] * self.num_devices // self.num_envs

    def chances(self, masses=None):
        masses, totals = self.model.masses() if masses is None else masses, [0] * self.num_devices
        for item, mass in masses.items():
            totals[self.device(item)] += mass
        drawing = np.count_nonzero(totals)
        return {
            item: mass and mass / totals[self.device(item)] / drawing
            for item, mass in masses.items()
        }

    def check_draws(self, key):
        chances, each = self.chances(), self.case.length * self.num_envs // self.num_devices
        possible = [item for item, chance in chances.items() if chance > 0]
        batch = self.buffer.sample(
            self.state, key, each * self.num_devices, beta=0.5, replace=False
        )
        batch = jax.device_get(batch)
        assert sorted(self.valid_pairs(batch)) == possible
        assert [self.device(pair) for pair in self.valid_pairs(batch)] == list(
            np.flatnonzero(batch.valid) // each
        )
        self.check_rows(batch, self.model.possible_draws)
        self.check_chances(batch, chances, 0.5)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("case", "mesh"),
    [
        (Case("sarsa", "max", "frames", 4, 5), "explicit"),
        pytest.param(
            Case("episodes", "return", "shared", 2, overwrite=False), "auto", marks=pytest.mark.slow
        ),
        pytest.param(
            Case("cross-stride", "uniform", "chain", 2), "further axes", marks=pytest.mark.slow
        ),
        pytest.param(Case("reached", "fixed", "cast", 4, 4), "two axes", marks=pytest.mark.slow),
        (Case("steps", "uniform", "plain", 2, 3), "mixed"),
        pytest.param(Case("3-step", "max", style="brax"), "explicit", marks=pytest.mark.slow),
        pytest.param(Case("pad-history", "max"), "explicit", marks=pytest.mark.slow),
        pytest.param(Case("sarsa", "uniform", style="board"), "auto", marks=pytest.mark.slow),
        pytest.param(Case("stacks", "recent", "shared", 4), "explicit", marks=pytest.mark.slow),
    ],
    ids=str,
)
@settings(QUICK, max_examples=5)
@given(calls=CALLS, origin=ORIGINS)
def test_the_contract_holds(case, mesh, calls, origin):
    harness = ShardedHarness(case, mesh, origin)
    harness.run(calls)
    harness.check_epoch(KEY)
    harness.check_episode_spans()
    harness.check_newest(KEY, 2)
    harness.check_envs(KEY, calls[0]["seed"])
    harness.check_n_step(KEY, calls[0]["seed"])


@pytest.mark.slow
def test_the_spans_of_a_drawn_batch_stay_on_their_devices():
    harness = ShardedHarness(Case("steps", "uniform"), "explicit")
    harness.call(CALL | {"name": "extend", "seed": 0})
    batch = harness.buffer.sample(harness.state, KEY, 8)
    found = harness.buffer.episode_span(harness.state, batch.index)
    expected = [harness.model.episode_span(*pair) for pair in harness.pairs(jax.device_get(batch))]
    assert list(zip(*(part.tolist() for part in found), strict=True)) == expected
    assert found[0].sharding == batch.valid.sharding


def uneven(sampler):
    """Four devices that hold 40, 0, 4 and 1 items, each of which is its own priority."""
    buffer = Sharded(
        Buffer(160, num_envs=4, sampler=sampler), jax.make_mesh((4,), ("data",)), "data"
    )
    values = 1.0 + np.arange(40)[:, None] + 100 * np.arange(4)
    mask = np.arange(40)[:, None] < [40, 0, 4, 1]
    return buffer, buffer.extend(buffer.init(0.0), values, mask=mask, priority=values), values, mask


@pytest.mark.parametrize("sampler", [Uniform(), Prioritized(1.0, eps=0.0)])
def test_weights_undo_uneven_devices(sampler):
    buffer, state, values, mask = uneven(sampler)
    masses = mask * (values if isinstance(sampler, Prioritized) else 1)
    chances = dict(
        zip(values[mask], (masses / np.maximum(masses.sum(0), 1) / 3)[mask], strict=True)
    )
    batch = jax.device_get(buffer.sample(state, KEY, 80_000, beta=1.0))
    assert batch.valid.reshape(4, -1).mean(1).tolist() == [1, 0, 1, 1]
    drawn = batch.data[batch.valid]
    assert_distributed(drawn, chances)
    np.testing.assert_allclose(batch.probability[batch.valid], [chances[x] for x in drawn], 1e-5)
    assert np.average(batch.data, weights=batch.weight) == pytest.approx(
        values[mask].mean(), rel=0.02
    )
    assert (buffer.num_items(state), buffer.can_sample(state, 46)) == (45, False)


def test_the_default_priority_is_shared():
    buffer, state, _, _ = uneven(Prioritized(1.0, eps=0.0))
    state = buffer.update_priorities(state, index([0], env=0), [903.0])
    state = buffer.add(state, np.zeros(4), mask=[0, 0, 0, 1])
    np.testing.assert_allclose(
        buffer.get(state, index([0, 1], env=3)).probability * 3, [0.25, 0.75], 1e-6
    )


@pytest.mark.parametrize("reorder", [False, True])
def test_updates_of_a_drawn_batch_arrive_in_any_order(reorder):
    buffer, state, _, _ = uneven(Prioritized(1.0, eps=0.0))
    batch = buffer.sample(state, KEY, 4)
    rows = jax.tree.map(lambda x: np.asarray(x)[::-1], batch.index) if reorder else batch.index
    state = buffer.update_priorities(state, rows, np.zeros(4))
    again = buffer.get(state, batch.index, view=jaxreplay.Steps())
    assert_same(again.data, batch.data)
    assert not buffer.get(state, batch.index).probability.any()
    assert buffer.stats(state)["stale_updates"] == 0


def test_episode_stats_are_global():
    plain, sharded = (
        Harness(Case("steps", "uniform", num_envs=4)),
        ShardedHarness(Case("steps", "uniform", num_envs=4), "explicit"),
    )
    for harness in (plain, sharded):
        harness.call(CALL | {"name": "extend", "seed": 0, "ends": 0.5})
    expected = jax.device_get(plain.buffer.episode_stats(plain.state))
    assert expected["count"] > 4
    found = jax.device_get(sharded.buffer.episode_stats(sharded.state))
    chex.assert_trees_all_close(found, expected, rtol=1e-5)


COLLECTIVE = re.compile(
    r"= (.*?) (?:all-\w+|all-to-all|collective-\w+|reduce-scatter)(?:-start)?\("
)


@pytest.mark.slow
@pytest.mark.usefixtures("optimizing_compiler")
@pytest.mark.parametrize(
    ("mesh", "adds_first"), [("explicit", True), ("auto", True), ("further axes", False)]
)
def test_a_cycle_in_a_scan_sends_a_few_scalars_and_copies_nothing(mesh, adds_first):
    mesh, axis = MESHES[mesh]()
    buffer = Sharded(
        Buffer(2**20, num_envs=8, view=Transitions(3), sampler=Prioritized()), mesh, axis
    )
    state = buffer.init(step())
    assert all(
        leaf.addressable_shards[0].data.size * 2 == leaf.size for leaf in jax.tree.leaves(state)
    )
    steps = jax.tree.map(lambda x: np.broadcast_to(x, (20, 8)), step(reward=1))
    steps = jax.device_put(steps, NamedSharding(mesh, PartitionSpec(None, axis)))

    def cycle(state, inputs):
        new, key = inputs
        state = buffer.add(state, new) if adds_first else state
        batch = buffer.sample(state, key, 64)
        state = buffer.update_priorities(state, batch.index, batch.data["reward"])
        return state if adds_first else buffer.add(state, new), batch

    with jax.set_mesh(mesh):
        loop = jax.jit(lambda *args: jax.lax.scan(cycle, args[0], args[1:]), donate_argnums=0)
        compiled = loop.lower(state, steps, jax.random.split(KEY, 20)).compile()
        state, batches = compiled(state, steps, jax.random.split(KEY, 20))
    shapes = [
        dims
        for result in COLLECTIVE.findall(compiled.as_text())
        for dims in re.findall(r"\[([\d,]*)\]", result)
    ]
    assert 0 < sum(math.prod(int(n) for n in dims.split(",") if n) for dims in shapes) <= 4
    assert compiled.memory_analysis().temp_size_in_bytes < 2**18
    assert batches.data["obs"].addressable_shards[0].data.shape == (20, 32)
    np.testing.assert_allclose(np.asarray(batches.data["reward"])[-1], 1 + 0.99 + 0.99**2, 1e-6)


@pytest.mark.usefixtures("optimizing_compiler")
@pytest.mark.parametrize("num_envs", [2, 8])
def test_axes_of_size_one_cause_no_copy(num_envs):
    buffer = Sharded(Buffer(2**20, num_envs=num_envs), *MESHES["auto"]())
    steps = {"x": np.zeros((num_envs, 1), np.float32), "y": np.zeros(num_envs, np.uint8)}
    state = buffer.init(jax.tree.map(lambda x: x[0], steps))
    lowered = jax.jit(buffer.add, donate_argnums=0).lower(state, steps)
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**18


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("optimizing_compiler")
@pytest.mark.parametrize("mesh", ["explicit", "auto"])
def test_global_reads_before_a_write_copy_nothing(mesh):
    buffer = Sharded(Buffer(2**20, num_envs=8), *MESHES[mesh]())

    def read_and_add(state, key, x):
        batches = buffer.get(state, index([0, 1, 2])), buffer.epoch(state, key, 8, 0)
        return buffer.add(state, x), batches

    lowered = jax.jit(read_and_add, donate_argnums=0).lower(buffer.init(0.0), KEY, jnp.zeros(8))
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**18


def test_stateful_gives_no_batch_while_a_device_is_empty():
    buffer, state, *_ = uneven(Uniform())
    with pytest.raises(RuntimeError, match="a device has too few"):
        jaxreplay.Stateful(buffer, state).sample(8)


@pytest.mark.slow
def test_restoring_onto_other_numbers_of_devices(tmp_path):
    case = Case("episodes", "max", "frames", num_envs=4)
    harness = ShardedHarness(case, "two axes")
    for seed, name in enumerate(["extend", "update", "update", "add"]):
        harness.call(CALL | {"name": name, "seed": seed})
    before = harness.buffer.sample(harness.state, KEY, 8)
    jaxreplay.save(tmp_path, harness.buffer, harness.state)
    assert_same(
        harness.buffer.sample(
            jaxreplay.restore(tmp_path, harness.buffer, EXAMPLE, continue_episodes=True), KEY, 8
        ),
        before,
    )

    harness.model.truncate([True] * 4)
    for other in (ShardedHarness(case, "further axes"), Harness(case)):
        other.model, other.state = harness.model, jaxreplay.restore(tmp_path, other.buffer, EXAMPLE)
        other.check_counts()
        other.check_get()
        jaxreplay.save(tmp_path, other.buffer, other.state)


@pytest.mark.slow
def test_stateful_and_an_archive_take_a_sharded_buffer(tmp_path):
    buffer = Sharded(
        Buffer(8, num_envs=2, sampler=Prioritized(), overwrite=False), *MESHES["explicit"]()
    )
    with jaxreplay.Stateful(
        buffer, buffer.init({"x": 0}), archive=jaxreplay.Archive(tmp_path)
    ) as replay:
        replay.extend({"x": np.arange(6).reshape(3, 2)}, timeout=60)
        assert replay.pop(timeout=60).data["x"].tolist() == [0, 1]
        batch = replay.sample(4, replace=False)
        replay.update_priorities(batch.index, batch.data["x"])
        assert sorted(batch.data["x"].tolist()) == [2, 3, 4, 5]
    assert sorted(np.ravel(jaxreplay.datasets.load_archive(tmp_path)["x"])) == list(range(6))


def test_sizes_that_do_not_divide_and_other_mistakes():
    mesh = jax.make_mesh((4,), ("data",))
    with pytest.raises(ValueError, match=r"`num_envs` must be a multiple of 4.*Make it 8"):
        Sharded(Buffer(60, num_envs=6), mesh, "data")
    with pytest.raises(ValueError, match=r"`num_envs`.*got None"):
        Sharded(Buffer(60), mesh, "data")
    with pytest.raises(ValueError, match="`axis` must be among"):
        Sharded(Buffer(8, num_envs=4), mesh, "batch")
    with pytest.raises(ValueError, match="`axis` must be among"):
        Sharded(Buffer(8, num_envs=4), mesh, ["data"])
    buffer = Sharded(Buffer(8, num_envs=4), mesh, "data")
    with pytest.raises(ValueError, match=r"`batch_size` must be a multiple of 4.*Make it 32"):
        buffer.sample(buffer.init(0), KEY, 30)
    with pytest.raises(ValueError, match="shards=absent"):
        buffer.add(buffer.buffer.init(0), jnp.arange(4))
    assert buffer.spec(0, 8).nbytes == sum(leaf.nbytes for leaf in jax.tree.leaves(buffer.init(0)))


@pytest.mark.slow
def test_two_processes_train_save_and_resume(tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, Path(__file__).with_name("two_hosts.py"), address, tmp_path]
    hosts = [
        subprocess.Popen([*command, str(i)], stdout=subprocess.PIPE, text=True) for i in range(2)
    ]
    try:
        outputs = [host.communicate(timeout=300)[0] for host in hosts]
    finally:
        for host in hosts:
            host.kill()
    assert [host.returncode for host in hosts] == [0, 0]
    assert [output.splitlines()[-1] for output in outputs] == ["resumed exactly; slope 3.0"] * 2
    assert {path.name for path in tmp_path.rglob("head.*")} == {
        f"head.envs-{env}-{env}.zst" for env in range(4)
    }

    # What two hosts wrote opens on one device.
    buffer = Buffer(64, num_envs=4, sampler=Prioritized())
    assert (
        buffer.span(jaxreplay.restore(tmp_path, buffer, {"x": 0.0, "y": 0.0}))[1].tolist()
        == [20] * 4
    )
