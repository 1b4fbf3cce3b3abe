"""A state on the host that serves a learner on a GPU if there is one, or on a second CPU."""

import gc
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, devices_of, index, needs_meshes
from jax._src import compiler
from jax.sharding import NamedSharding, PartitionSpec
from stateful.test_stateful import PATIENCE

from jaxreplay import Archive, Buffer, Index, Mixture, Prioritized, Sharded, Stateful

WIDTH = 1001  # Only a state has an array as large as `CAPACITY * WIDTH`.
CAPACITY = 400
EXAMPLE = {"x": np.zeros(WIDTH, np.int32), "key": KEY}
BUFFER = Buffer(CAPACITY, num_envs=2, sampler=Prioritized(1.0, eps=0.0))


@pytest.fixture
def host():
    return jax.devices("cpu")[-1]


@pytest.fixture
def learner():
    """JAX's default device, as it is for users."""
    return jax.devices()[0]


def steps(*numbers):
    x = np.broadcast_to(np.int32(numbers)[:, None, None], (len(numbers), 2, WIDTH))
    return {"x": x, "key": jax.random.split(KEY, (len(numbers), 2))}


@pytest.fixture
def large_outputs(monkeypatch):
    """The devices that hold a state's array, looked for whenever a program is compiled."""
    gc.collect()
    found, older = set(), jax.live_arrays() + jax.live_arrays("cpu")
    known = set(map(id, older))

    def look(*_, **__):
        for array in jax.live_arrays() + jax.live_arrays("cpu"):
            if id(array) not in known and array.size >= CAPACITY * WIDTH and not array.is_deleted():
                found.update(array.devices())
        return found

    compile_program = compiler.compile_or_get_cached
    monkeypatch.setattr(
        compiler, "compile_or_get_cached", lambda *a, **k: (look(), compile_program(*a, **k))[1]
    )
    yield look
    del older


def use_everything(replay, place):
    """Passes every argument from `place`, and returns a batch from each method that gives one."""

    def there(tree):
        return jax.device_put(tree, place)

    true = there(np.ones(2, bool))
    replay.extend(there(steps(0, 1)), priority=there(np.ones((2, 2))))
    replay.add(there(jax.tree.map(lambda x: x[0], steps(2))), mask=true, truncate=true)
    replay.truncate(true)
    batch = replay.sample(4, beta=jax.device_put(0.5, next(iter(devices_of(true)))))
    replay.update_priorities(batch.index, there(np.zeros(4)))
    replay.update_priorities(
        there(Index(np.int32([0, 1]), np.int32([2, 2]))), there(np.ones(2) * 1e9)
    )
    replay.write_back(
        there(index([2, 2], np.int32([0, 1]))), there({"x": steps(7)["x"][0]}), mask=true
    )
    assert int(replay.apply(lambda state, x: (state, x.sum()), there(np.ones(2)))) == 2
    assert replay.can_sample(6)
    assert int(replay.stats()["num_steps"]) == int(replay.num_items()) == 6
    batches = replay.batches(4, timeout=PATIENCE)
    drawn = [replay.sample(4), next(batches)]
    batches.close()
    assert [np.asarray(each.data["x"]).tolist() for each in drawn] == [[[7] * WIDTH] * 4] * 2
    return [batch, *drawn, replay.get(batch.index), replay.epoch(4, 0), replay.pop()]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("made_with", ["device", "default_device"])
def test_the_state_stays_on_the_host_and_batches_reach_the_learner(
    made_with, host, learner, large_outputs, tmp_path
):
    with jax.default_device(host if made_with == "default_device" else None):
        state = BUFFER.init(EXAMPLE, device=host if made_with == "device" else None)
    archive = Archive(tmp_path / "archive")
    with Stateful(BUFFER, state, batch_device=learner, archive=archive) as replay:
        assert devices_of(use_everything(replay, learner)) == {learner}
        replay.save(tmp_path / "checkpoint")
        assert "4 of 400 steps" in repr(replay)
    where = {"device": host, "batch_device": learner}
    restored = Stateful.restore(tmp_path / "checkpoint", BUFFER, EXAMPLE, **where)
    batch, expected = restored.sample(8), replay.sample(8)
    assert batch.index.env.tolist() == expected.index.env.tolist()
    assert devices_of(batch) == {learner}
    assert devices_of([replay.state, restored.state]) == large_outputs() == {host}


@pytest.mark.slow
@needs_meshes
@pytest.mark.parametrize("kind", ["Explicit", "Auto"])
def test_a_data_parallel_learner_under_its_own_mesh(kind, host, tmp_path):
    types = (getattr(jax.sharding.AxisType, kind),)
    mesh = jax.make_mesh((2,), ("data",), types, devices=jax.devices("cpu")[:2])
    split = NamedSharding(mesh, PartitionSpec("data"))
    with jax.set_mesh(mesh):
        replay = Stateful(BUFFER, BUFFER.init(EXAMPLE, device=host), batch_device=split)
        for leaf in jax.tree.leaves(use_everything(replay, split)):
            assert leaf.sharding.is_equivalent_to(split, leaf.ndim)
        replay.save(tmp_path)
        replay = Stateful.restore(tmp_path, BUFFER, EXAMPLE, device=host, batch_device=split)
        assert jnp.max(replay.sample(4).data["x"]) == 7
        assert devices_of(replay.state) == {host}
        with pytest.raises(ValueError, match="`batch_size` gives 3 rows"):
            replay.sample(3)


@pytest.mark.slow
def test_a_sharded_state_and_a_mixture_serve_another_device(host, learner):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[-2:]), ("data",))
    sharded = Sharded(BUFFER, mesh, "data")
    replay = Stateful(sharded, sharded.init(EXAMPLE), batch_device=learner)
    assert devices_of(use_everything(replay, learner)) == {learner}

    states = {name: BUFFER.init(EXAMPLE, device=host) for name in "ab"}
    replay = Stateful(Mixture({"a": BUFFER, "b": BUFFER}), states, batch_device=learner)
    replay.extend(jax.device_put(steps(5), learner), source="b")
    batch = replay.sample(4)
    replay.update_priorities(batch.index, batch.weight)
    assert replay.get(batch.index).data["x"].min() == 5
    assert (devices_of(batch), devices_of(replay.state)) == ({learner}, {host})


@pytest.mark.slow_after_first
@pytest.mark.parametrize("width", [1, 2**15], ids=["small batches", "large batches"])
def test_the_training_loop_whose_writes_join_the_next_draw(width, host, learner):
    buffer = Buffer(8, sampler=Prioritized(1.0, eps=0.0))
    replay = Stateful(buffer, buffer.init(np.zeros(width), device=host), batch_device=learner)
    for number in range(5):
        replay.add(np.full(width, number))
        batch = replay.sample(2)
        assert (batch.data == number).all()
        replay.update_priorities(batch.index, 0 * batch.weight)


def test_batches_are_transferred_ahead_while_others_can_write(host, learner, monkeypatch):
    buffer, ones = Buffer(8), np.ones(2**16, np.int32)
    replay = Stateful(buffer, buffer.init(ones, device=host), batch_device=learner)
    replay.add(ones)
    started, may_finish, device_put = threading.Semaphore(0), threading.Semaphore(1), jax.device_put

    def slow_transfer(*args):
        started.release()
        assert may_finish.acquire(timeout=PATIENCE)
        return device_put(*args)

    monkeypatch.setattr(jax, "device_put", slow_transfer)
    batches = replay.batches(2, prefetch=1)
    assert (next(batches).data == 1).all()
    assert all(started.acquire(timeout=PATIENCE) for _ in range(2))  # The second is under way.
    replay.add(2 * ones)
    assert replay.num_items() == 2
    may_finish.release(2)
    assert (next(batches).data == 1).all()
    batches.close()


def test_a_bad_batch_device_is_refused_before_the_state_is_taken():
    buffer, mesh = Buffer(4), jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("data",))
    state = buffer.add(buffer.init(0), 3)
    with pytest.raises(ValueError, match=r"`batch_device` must be a device.*got 'gpu'"):
        Stateful(buffer, state, batch_device="gpu")
    with pytest.raises(ValueError, match="at most one entry"):
        Stateful(buffer, state, batch_device=NamedSharding(mesh, PartitionSpec(None, "data")))
    replay = Stateful(buffer, state, batch_device=NamedSharding(mesh, PartitionSpec("data")))
    with pytest.raises(ValueError, match="can't split evenly"):
        replay.pop()
    assert replay.num_items() == 1
