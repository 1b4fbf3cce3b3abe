"""A step that a `Stateful` accepts is stored and archived, or its loss is raised."""

import errno
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import assert_same, everything, index, stack, step
from stateful.test_actors import replay_of, steps, stored
from stateful.test_stateful import PATIENCE, counting, numbers

from jaxreplay import (
    Archive,
    Buffer,
    Fields,
    FrameStack,
    Mixture,
    Sharded,
    Stateful,
    Transitions,
    datasets,
)


def run(name, directory):
    command = [sys.executable, Path(__file__).with_name("ending_programs.py"), name, directory]
    return subprocess.run(command, capture_output=True, text=True, timeout=5 * PATIENCE)


def archived(directory, field="x"):
    return datasets.load_archive(directory)[field].tolist()


class Faulty(Archive):
    """Its `write` raises `before` without archiving anything, or `after` once it has."""

    before = after = None

    def write(self, buffer, state):
        if self.before is not None:
            raise self.before()
        super().write(buffer, state)
        if error := vars(self).pop("after", None):
            raise error


def full_disk():
    return OSError(errno.ENOSPC, "No space left on device")


def two_archives(directory, example=None):
    mixture = Mixture({"a": Buffer(4), "b": Buffer(4)})
    states = {name: buffer.init(example or {"x": 0}) for name, buffer in mixture.buffers.items()}
    archives = {name: Faulty(directory / name) for name in states}
    return Stateful(mixture, states, archive=archives), archives


def add_three_to_each(states):
    return {name: Buffer(4).extend(state, numbers(3)) for name, state in states.items()}, None


@pytest.mark.slow
@pytest.mark.parametrize("ending", ["record", "raises", "in_a_child", "forks"])
def test_the_last_steps_are_archived_at_exit(ending, tmp_path):
    done = run(ending, tmp_path)
    assert done.returncode == (ending == "raises"), done.stderr
    assert done.stderr.count("Traceback") == (ending == "raises"), done.stderr
    assert archived(tmp_path) == list(range(500))


@pytest.mark.parametrize("while_tracing", [False, True])
def test_the_last_steps_are_archived_on_collection_and_the_archive_goes_on(while_tracing, tmp_path):
    archive = Archive(tmp_path)
    held = [Stateful(*counting(4), archive=archive)]
    held[0].extend(numbers(9))
    state = held[0].state
    jax.jit(held.clear)() if while_tracing else held.clear()
    assert archived(tmp_path) == list(range(9))
    with Stateful(Buffer(4), state, archive=archive) as replay:
        replay.add({"x": 9})
    assert archived(tmp_path) == list(range(10))


def test_steps_on_their_way_are_archived_on_collection(tmp_path):
    replay = Stateful(*counting(), archive=Archive(tmp_path), samples_per_step=1, max_lag=0)
    (writer := replay.writer(0)).extend(numbers(9))
    assert replay.num_items() == 1
    del replay
    gc.collect()
    assert archived(tmp_path) == list(range(9))
    writer.close()


@pytest.mark.parametrize("broken", ["a", "b"])
def test_missed_steps_are_raised_once_and_the_rest_is_archived(broken, tmp_path):
    replay, archives = two_archives(tmp_path)
    archives[broken].after = RuntimeError("The archive missed steps.")
    with pytest.raises(RuntimeError, match=r"(?s)missed steps.*`fn` has run.*get 4 new steps"):
        replay.apply(add_three_to_each)
    for name in archives:
        replay.extend(numbers(3, 8), source=name)
    archives[broken].after = RuntimeError("The archive missed steps.")
    with pytest.raises(RuntimeError, match="missed steps"):
        replay.close()
    assert archived(tmp_path / "a") == archived(tmp_path / "b") == list(range(8))
    with pytest.raises(ValueError, match="is closed"):
        archives[broken].write(*counting(4))
    replay.close()


@pytest.mark.parametrize(("broken", "other"), ["ab", "ba"])
def test_a_full_disk_stops_one_buffer_and_loses_no_step(broken, other, tmp_path):
    def fill_the_disk(states):
        archives[broken].before = full_disk
        return add_three_to_each(states)

    replay, archives = two_archives(tmp_path)
    with pytest.raises(OSError, match="No space"):
        replay.apply(fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        replay.extend(numbers(3, 6), source=broken)
    replay.extend(numbers(3, 12), source=other)
    with pytest.raises(OSError, match="call `close` again"):
        replay.close()
    assert archived(tmp_path / other) == list(range(12))
    with pytest.raises(ValueError, match="has closed its archive"):
        replay.add({"x": 0}, source=broken)
    archives[broken].before = None
    replay.close()
    assert archived(tmp_path / broken) == [0, 1, 2]


@pytest.mark.slow
def test_after_a_failure_writers_steps_are_counted_and_their_episodes_end(tmp_path):
    replay, archives = two_archives(tmp_path, jax.tree.map(lambda x: x[0], steps(1)))
    failing, other = (replay.writer(0, source=name) for name in archives)
    other.extend(steps(2))
    failing.extend(steps(4))
    assert replay.num_items() == 6
    archives["a"].before = full_disk
    failing.extend(steps(4, 15), mask=np.arange(11) != 5)
    with pytest.raises(RuntimeError, match=r"last 11 rows were not added.*No space"):
        failing.close()
    assert "State" in repr(replay)
    with pytest.raises(RuntimeError, match=r"last 10 steps were not added.*No space"):
        replay.num_items()
    assert replay.stats(source="a")["dropped_steps"] == 10
    assert stored(replay, source="a")["truncated"].tolist() == [False, False, False, True]
    other.extend(steps(2, 9))
    archives["a"].before = None
    replay.close()
    assert archived(tmp_path / "a", "head") == list(range(4))
    assert archived(tmp_path / "b", "head") == list(range(9))


def test_a_full_queue_raises_and_the_rest_can_follow():
    replay = Stateful(*counting(4, overwrite=False))
    with pytest.raises(RuntimeError, match=r"full. The first 4 rows were added.*`pop`"):
        replay.extend(numbers(10))
    with pytest.raises(RuntimeError, match="full, so the step was not added"):
        replay.add({"x": 4})
    replay.add({"x": -1}, mask=False)
    popped = [replay.pop().data["x"].item() for _ in range(3)]
    replay.extend(numbers(4, 7))
    popped += [replay.pop().data["x"].item() for _ in range(4)]
    assert (popped, replay.stats()["dropped_steps"]) == (list(range(7)), 0)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("kind", ["plain", "sharded", "mixture"])
def test_a_queue_takes_whole_rows_until_one_env_is_full(kind):
    buffer, source = Buffer(8, num_envs=2, overwrite=False), {}
    if kind != "plain":
        buffer = Sharded(buffer, jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), "x"), "x")
    state = buffer.init({"x": 0})
    if kind == "mixture":
        other, source = Buffer(2), {"source": "queue"}
        buffer = Mixture({"other": other, "queue": buffer})
        state = {"other": other.init({"x": 0}), "queue": state}
    replay, rows = Stateful(buffer, state), np.arange(10)
    with pytest.raises(RuntimeError, match="The first 6 rows were added"):
        replay.extend({"x": np.c_[rows, rows]}, mask=np.c_[rows % 2 == 0, rows > 1], **source)
    replay.add({"x": [7, 7]}, mask=[True, False], **source)
    found = replay.get(index([0, 1, 2, 3] * 2, [0] * 4 + [1] * 4), **source).data["x"]
    assert found.tolist() == [0, 2, 4, 7, 2, 3, 4, 5]


@pytest.mark.slow
def test_a_queue_whose_frames_run_out_first_raises():
    buffer = Buffer(40, codecs={"obs": FrameStack(4)}, overwrite=False)
    frames = np.arange(160).reshape(40, 4)  # No two steps share a frame.
    replay = Stateful(buffer, buffer.init({"obs": frames[0]}), check_steps=False)
    fit = int(buffer.num_items(buffer.extend(replay.state, {"obs": frames})))
    with pytest.raises(RuntimeError, match=f"The first {fit} rows were added"):
        replay.extend({"obs": frames})
    assert 0 < fit < 20
    assert_same(everything(buffer, replay.state).data["obs"], frames[:fit].astype(np.int32))


@pytest.mark.slow_after_first
@pytest.mark.parametrize("route", ["refused", "padding", "writers"])
def test_rows_that_only_fill_a_write_end_no_episode(route):
    fields = Fields(terminated=lambda s: s["reward"] == 0)  # True for a row of zeros.
    buffer = Buffer(12, num_envs=2, view=Transitions(1), fields=fields, overwrite=False)
    example = {"obs": 0.0, "next_obs": 0.0, "reward": 0.0, "truncated": False}
    path = stack([step(x, reward=x != 6) for x in range(7)])
    both = {name: np.c_[path[name], path[name]] for name in example}
    with Stateful(buffer, buffer.init(example)) as replay:
        if route == "refused":
            with pytest.raises(RuntimeError, match="first 6 rows"):
                replay.extend(both)
        elif route == "padding":
            for rows in (slice(3), slice(3, 6)):
                replay.extend({name: x[rows] for name, x in both.items()})
        else:
            writers = [replay.writer(env) for env in range(2)]
            for t in range(6):
                for writer in writers:
                    writer.add({name: path[name][t] for name in example})
                    replay.num_items()
        first, last, ended = replay.episode_span(index([0, 0], [0, 1]))
        assert (first.tolist(), last.tolist(), ended.any()) == ([0, 0], [5, 5], False)


@pytest.mark.slow
def test_old_steps_in_a_writers_memory_end_no_episode():
    with replay_of(Buffer(20, num_envs=3)) as replay:
        pair, other = replay.writer(range(2)), replay.writer(2)
        pair.extend(steps(4096, lead=(2,)) | {"terminated": np.c_[(np.arange(4096) < 4095,) * 2]})
        replay.num_items()
        pair.truncate([True, False])  # The channel has wrapped around.
        other.extend(steps(3))
        replay.num_items()
        pair.extend(steps(1, lead=(2,)))
        first, _, _ = replay.episode_span(index([4096, 4096], [0, 1]))
        assert first.tolist() == [4096, 4095]


@pytest.mark.parametrize("is_open", [True, False], ids=["in the writer", "in the learner"])
def test_rows_that_a_full_queue_never_took_are_raised_at_close(is_open):
    replay = replay_of(Buffer(4, overwrite=False))
    (writer := replay.writer(0)).extend(steps(10))
    if is_open:
        replay.close()
    else:
        del writer
        gc.collect()
    with pytest.raises(RuntimeError, match=r"The last 6 .* not added.*while it was full"):
        (writer if is_open else replay).close()
    assert replay.stats()["dropped_steps"] == 6
    assert_same(stored(replay), steps(4) | {"truncated": np.arange(4) == 3})


@pytest.mark.slow
@pytest.mark.parametrize("shortage", ["few_descriptors", "no_shared_memory"])
def test_a_shortage_refuses_only_the_writer_that_connects(shortage, tmp_path):
    done = run(shortage, tmp_path)
    assert done.returncode == 0, done.stderr


def test_a_wait_that_begins_after_close_raises_until_it_is_entered_again():
    replay = Stateful(*counting())
    replay.close()
    with pytest.raises(RuntimeError, match="was closed"):
        replay.sample(1, wait=True)
    with ThreadPoolExecutor() as pool, replay:
        waiting = pool.submit(replay.sample, 1, wait=True)
        with pytest.raises(TimeoutError):
            waiting.result(0.1)
        replay.add({"x": 7})
        assert waiting.result(PATIENCE).data["x"] == 7


def test_an_apply_that_adds_more_than_a_ring_holds_archives_the_rest_and_raises(tmp_path):
    buffer, state = counting(4)
    with Stateful(buffer, state, archive=Archive(tmp_path)) as replay:
        replay.extend(numbers(0, 2))
        with pytest.raises(RuntimeError, match="missed 2 steps"):
            replay.apply(lambda state: (buffer.extend(state, numbers(2, 8)), None))
    assert archived(tmp_path) == [0, 1, 4, 5, 6, 7]


def test_an_archive_that_is_closed_first_gets_the_last_steps(tmp_path):
    with Archive(tmp_path) as archive:
        replay = Stateful(*counting(4), archive=archive)
        replay.extend(numbers(0, 3))
    assert archived(tmp_path) == [0, 1, 2]
    with pytest.raises(ValueError, match="has closed its archive"):
        replay.add({"x": 3})


@pytest.mark.parametrize("successor", ["a new run", "the same archive", "the same state"])
def test_a_stateful_that_is_still_alive_hands_its_steps_to_the_next(successor, tmp_path):
    archive, (buffer, empty) = Archive(tmp_path), counting(8)
    first = Stateful(*counting(8), archive=archive)
    first.extend(numbers(0, 3))
    state = first.state if successor == "the same state" else empty
    archive = archive if successor == "the same archive" else Archive(tmp_path)
    with Stateful(buffer, state, archive=archive) as second:
        second.extend(numbers(3, 7))
    assert archived(tmp_path) == list(range(7))
    with pytest.raises(ValueError, match="taken that over"):
        first.add({"x": 0})


def test_observations_that_are_written_back_are_archived_once(tmp_path):
    buffer = Buffer(8)
    with Stateful(buffer, buffer.init({"obs": 0}), archive=Archive(tmp_path)) as replay:
        for t in range(3):
            replay.add({"obs": t})
            replay.write_back(index([t]), {"obs": [-1]})
    assert datasets.load_archive(tmp_path)["obs"].tolist() == [0, 1, 2]


def test_a_new_run_that_differs_from_the_last_in_one_action_is_archived(tmp_path):
    buffer, runs = Buffer(8), [[0, 0, 0, 0], [0, 0, 1, 0]]
    with Archive(tmp_path) as archive:
        for actions in runs:
            steps = {"obs": np.zeros(4, int), "action": actions}
            archive.write(buffer, buffer.extend(buffer.init({"obs": 0, "action": 0}), steps))
    assert datasets.load_archive(tmp_path)["action"].tolist() == runs[0] + runs[1]


def test_an_archive_that_was_deleted_leaves_nothing_in_its_successor(tmp_path):
    first = Stateful(*counting(8), archive=Archive(tmp_path / "log"))
    first.extend(numbers(0, 3))
    (tmp_path / "log").rmdir()
    with Stateful(*counting(8), archive=Archive(tmp_path / "log")) as second:
        second.extend(numbers(3, 5))
    first.close()
    assert archived(tmp_path / "log") == [3, 4]
