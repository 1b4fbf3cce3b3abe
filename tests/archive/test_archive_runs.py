"""Several runs in one directory: no new step is dropped, and none is joined to another run's."""

import numpy as np
import pytest
from helpers import stack, step

import jaxreplay
from jaxreplay import Archive, datasets

BUFFER = jaxreplay.Buffer(100)


def record(directory, steps, first_write=0):
    """Adds 50 steps at a time, and attaches the archive after `first_write` of them."""
    state = BUFFER.init({name: x[0] for name, x in steps.items()})
    with Archive(directory, shard_size=100) as archive:
        for t in range(0, len(next(iter(steps.values()))), 50):
            if t >= first_write:
                archive.write(BUFFER, state)
            state = BUFFER.extend(state, {name: x[t : t + 50] for name, x in steps.items()})
        archive.write(BUFFER, state)


def archived(directory, name):
    return datasets.load_archive(directory)[name].tolist()


@pytest.mark.parametrize("new", [range(1000), range(5000, 6000)], ids=["same", "other"])
@pytest.mark.parametrize("why", ["moved away", "attached late"])
def test_a_step_that_is_not_on_disk_is_no_repeat(tmp_path, new, why):
    record(tmp_path, {"x": np.arange(1000)}, first_write=900 * (why == "attached late"))
    for number in range(8 * (why == "moved away")):
        (tmp_path / f"shard-{number:06d}.npz").unlink()
    record(tmp_path, {"x": np.array(new)})
    assert archived(tmp_path, "x") == [*range(800, 1000), *new]


@pytest.mark.parametrize("first_write", [0, 50])
@pytest.mark.parametrize("field", ["reward", "actions"])
def test_a_run_with_the_same_observations_is_new(tmp_path, field, first_write):
    for value in (1, 2):
        record(tmp_path, {"obs": np.arange(200), field: np.full(200, value)}, first_write)
    assert archived(tmp_path, field) == [1] * 200 + [2] * 200


def test_a_constant_observation_identifies_no_step(tmp_path):
    arms = np.random.default_rng(0).integers(2, size=(2, 100))
    for arm in arms:
        record(tmp_path, {"obs": arm * 0, "arm": arm, "reward": arm}, first_write=50)
    assert archived(tmp_path, "arm") == arms.ravel().tolist()


@pytest.mark.parametrize("first_write", [0, 50])
def test_a_run_that_begins_like_the_last_by_chance_is_kept_whole(tmp_path, first_write):
    runs = [[0, 4, 8] + [value] * 97 for value in (1, 2)]
    for values in runs:
        record(tmp_path, {"obs": np.array(values)}, first_write)
    assert archived(tmp_path, "obs") == runs[0] + runs[1]


@pytest.mark.slow
def test_every_skipped_step_is_compared(tmp_path):
    frames = np.zeros((40, 2**21), np.uint8)  # The newest 78 MiB match.
    buffer = jaxreplay.Buffer(40)
    for value in (1, 2):
        frames[0, 0] = value
        with Archive(tmp_path) as archive:
            archive.write(buffer, buffer.extend(buffer.init({"obs": frames[0]}), {"obs": frames}))
    firsts = datasets.load_archive(tmp_path)["obs"][:, 0].tolist()
    assert firsts == [1, *[0] * 39, 2, *[0] * 39]


@pytest.mark.parametrize("length", [3, 5])
def test_one_archive_is_given_the_states_of_two_runs(tmp_path, length):
    runs = [[0, 1, 2], list(range(10, 10 + length))]
    with Archive(tmp_path) as archive:
        for values in runs:
            archive.write(BUFFER, BUFFER.extend(BUFFER.init(step()), stack(map(step, values))))
    steps = datasets.load_archive(tmp_path)
    assert steps["obs"].tolist() == runs[0] + runs[1]
    assert steps["obs"][steps["truncated"]].tolist() == [2, runs[1][-1]]


def test_a_write_back_does_not_start_another_run(tmp_path):
    state = BUFFER.extend(BUFFER.init({"x": 0, "h": 0}), {"x": [0, 1, 2], "h": [0, 0, 0]})
    with Archive(tmp_path) as archive:
        archive.write(BUFFER, state)
        state = BUFFER.write_back(state, jaxreplay.Index(0, [0, 1, 2]), {"h": [7, 7, 7]})
        archive.write(BUFFER, state)
    assert archived(tmp_path, "h") == [0, 0, 0]


def test_another_run_that_is_attached_at_the_archives_next_step(tmp_path):
    record(tmp_path, stack(map(step, range(100))))
    record(tmp_path, stack(map(step, range(1000, 1250))), first_write=200)
    steps = datasets.load_archive(tmp_path)
    assert steps["obs"].tolist() == [*range(100), *range(1100, 1250)]
    assert steps["obs"][steps["truncated"]].tolist() == [99, 1249]
