"""A state that goes through Flax, Orbax or pickle comes back right, or the load raises."""

import dataclasses
import pickle
from pathlib import Path

import flax.serialization
import jax
import numpy as np
import optax
import orbax.checkpoint as orbax
import pytest
from flax.training.train_state import TrainState
from helpers import KEY, assert_same, enable_x64, episodes, everything, filled, step

import jaxreplay
from jaxreplay import Buffer, Cast, Fields, Prioritized, Sequences, Transitions


class Training(TrainState):
    buffer: Buffer
    replay: object
    batch: jaxreplay.Batch


def training(buffer, steps):
    state = filled(buffer, steps)
    parts = {"buffer": buffer, "replay": state, "batch": buffer.sample(state, KEY, 2)}
    return Training.create(apply_fn=None, params={"w": 1.0}, tx=optax.identity(), **parts)


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("layout")
def test_flax_writes_and_reads_a_train_state():
    buffer = Buffer(8, view=Transitions(2, discount=0.5), sampler=Prioritized())
    saved = training(buffer, episodes([1, 2, 3]))
    target = training(dataclasses.replace(buffer, view=Transitions(2)), [step()])
    loaded = flax.serialization.from_bytes(target, flax.serialization.to_bytes(saved))
    assert_same(loaded.batch, saved.batch)
    batch = everything(loaded.buffer, loaded.buffer.add(loaded.replay, step(4, end="X")))
    assert batch.data["obs"].tolist() == [1, 2, 3, 4]
    assert batch.discount.tolist() == [0.25, 0, 0, 0.5]


def test_flax_takes_a_state_that_orbax_has_already_rebuilt():
    buffer = Buffer(8)
    saved = {"replay": buffer.add(buffer.init(0), 7)}
    loaded = flax.serialization.from_state_dict({"replay": buffer.init(0)}, saved)
    assert everything(buffer, loaded["replay"]).data.tolist() == [7]


def test_flax_refuses_a_state_whose_arrays_mean_something_else(use_layout):
    def state(n_step=2, name="a"):
        return Buffer(8, view=Transitions(n_step)).init(step(**{name: 0}))

    data, others = flax.serialization.to_bytes(state()), [state(n_step=3), state(name="b")]
    use_layout("gpu" if state().ring.platform.name == "cpu" else "cpu")
    for target in (*others, state()):
        with pytest.raises(ValueError, match=r"State at .* other settings.*`jaxreplay\.save`"):
            flax.serialization.from_bytes(target, data)


def through_orbax(path, saved, target):
    with orbax.CheckpointManager(path) as manager:
        if saved is not None:
            manager.save(0, args=orbax.args.StandardSave({"replay": saved, "step": 7}))
            manager.wait_until_finished()
        wanted = orbax.args.StandardRestore({"replay": target, "step": 0})
        return manager.restore(0, args=wanted)["replay"]


PAIRS = Buffer(4, view=Sequences(2), sampler=Prioritized())
COSTS = [{"reward": 10.0 * i, "cost": 1.0 * i} for i in range(6)]


@pytest.fixture(scope="module")
def saved_by_orbax(tmp_path_factory):
    path = tmp_path_factory.mktemp("orbax")
    through_orbax(path, filled(PAIRS, COSTS), PAIRS.init(COSTS[0]))
    return path


@pytest.mark.slow
def test_orbax_restores_a_state_from_its_shapes(saved_by_orbax):
    target = jax.tree.map(orbax.utils.to_shape_dtype_struct, PAIRS.init(COSTS[0]))
    data = everything(PAIRS, through_orbax(saved_by_orbax, None, target)).data
    assert data["cost"].tolist() == [[2, 3], [3, 4], [4, 5]]
    assert data["reward"].tolist() == [[20, 30], [30, 40], [40, 50]]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("changes", "example"),
    [
        ({}, {"reward": 0.0, "safety_cost": 0.0}),
        ({}, {"reward": 0.0, "cost": 0}),
        ({"view": Sequences(3)}, COSTS[0]),
        ({"overwrite": False}, COSTS[0]),
        ({"fields": Fields(terminated=None, truncated=None)}, COSTS[0]),
        ({"codecs": {"cost": Cast(np.int32)}}, COSTS[0]),
    ],
    ids=["renamed", "dtype", "length", "queue", "fields", "codec"],
)
def test_orbax_refuses_the_state_of_another_buffer(saved_by_orbax, changes, example):
    target = dataclasses.replace(PAIRS, **changes).init(example)
    with pytest.raises(ValueError, match=r"structures do not match|key mismatch"):
        through_orbax(saved_by_orbax, None, target)


def test_key_paths_name_the_fields_and_suit_file_names():
    example = {"reward": 0.0, "a/b.c": 0, "é" * 300: 0}
    paths = [path for path, _ in jax.tree_util.tree_leaves_with_path(Buffer(4).init(example))]
    assert any(path[0].key.startswith("a_b_c-reward-") for path in paths)
    assert max(len(path[0].key.encode()) for path in paths) < 128


def test_a_pickle_of_another_layout_is_refused(monkeypatch):
    buffer = Buffer(4)
    data = pickle.dumps(buffer.add(buffer.init(0), 7))
    assert buffer.sample(pickle.loads(data), KEY, 1).data.tolist() == [7]
    monkeypatch.setattr("jaxreplay._src.buffer.state._LAYOUT", -1)
    with pytest.raises(ValueError, match=r"another memory layout.*`jaxreplay\.save`"):
        pickle.loads(data)


def test_a_pickle_of_64_bit_fields_needs_x64():
    buffer = Buffer(4)
    with enable_x64():
        data = pickle.dumps(buffer.add(buffer.init({"id": 0}), {"id": 2**40}))
        assert buffer.sample(pickle.loads(data), KEY, 1).data["id"].tolist() == [2**40]
    with pytest.raises(ValueError, match=r"`id` as int64.*`jax_enable_x64`"):
        pickle.loads(data)


@pytest.mark.slow
@pytest.mark.jax_version
def test_states_that_other_versions_of_jax_wrote_come_back(request, tmp_path):
    """With `--exchange`, it leaves its files there, and opens those of the earlier runs too."""
    folder = tmp_path / "states"
    if exchange := request.config.getoption("--exchange"):
        folder = Path(f"{exchange}-states")
    if not (own := folder / jax.__version__).exists():
        through_orbax(own / "orbax", filled(PAIRS, COSTS), PAIRS.init(COSTS[0]))
        (own / "flax").write_bytes(flax.serialization.to_bytes(filled(PAIRS, COSTS)))
    for version in folder.iterdir():
        for state in (
            through_orbax(version / "orbax", None, PAIRS.init(COSTS[0])),
            flax.serialization.from_bytes(PAIRS.init(COSTS[0]), (version / "flax").read_bytes()),
        ):
            data = everything(PAIRS, PAIRS.add(state, {"reward": 60.0, "cost": 6.0})).data
            assert data["cost"].tolist() == [[3, 4], [4, 5], [5, 6]]
            assert data["reward"].tolist() == [[30, 40], [40, 50], [50, 60]]
