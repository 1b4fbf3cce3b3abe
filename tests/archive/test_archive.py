"""An archive holds each step that was added, once, whatever the ring and the process do."""

import os
import shutil
import signal
import subprocess
import sys
import time
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fast_forward, stack, step

import jaxreplay
from jaxreplay import datasets
from jaxreplay._src.archive.archive import Archive
from jaxreplay._src.buffer.sharded import Sharded

SMALL = jaxreplay.Buffer(4)


def add(state, values, buffer=SMALL):
    for value in values:
        state = buffer.add(state, step(value))
    return state


def start(*values):
    return add(SMALL.init(step()), values)


def episodes_in(directory):
    """The archived `obs`, split after each step that has a flag."""
    steps = datasets.load_archive(directory)
    ends = np.flatnonzero(steps["terminated"] | steps["truncated"]) + 1
    return [part.tolist() for part in np.split(steps["obs"], ends)[:-1]]


def run(directory, state, values, **options):
    """Opens an archive, and writes at first and after each step."""
    with Archive(directory, **options) as archive:
        archive.write(SMALL, state)
        for value in values:
            state = add(state, [value])
            archive.write(SMALL, state)
    return state


def test_a_full_ring_is_not_taken_for_an_empty_one(tmp_path):
    buffer, archive = jaxreplay.Buffer(2), Archive(tmp_path)
    state = buffer.init({"x": 0})
    for lap, expected in ([1, 2], [1, 2]), ([3, 4], [1, 2, 3, 4]):
        state = buffer.extend(state, {"x": lap})
        assert archive.write(buffer, state) == archive.write(buffer, state) == 0
        archive.flush()
        assert jax.tree.map(list, datasets.load_archive(tmp_path)) == {"x": expected}


@pytest.mark.parametrize("shard_size", [1, 7, None])
def test_envs_at_different_rates_match_a_list_for_each_env(tmp_path, shard_size):
    rng, buffer = np.random.default_rng(0), jaxreplay.Buffer(15, num_envs=3)
    state, lists = buffer.init(step()), [[], [], []]
    archive = Archive(tmp_path, shard_size=shard_size)
    for i in range(60):
        added = [step(10 * i + env, end=rng.choice(["", "", "", "T", "X"])) for env in range(3)]
        mask, cut = rng.random(3) < [0.9, 0.5, 0.2], rng.random(3) < 0.15
        state = buffer.add(state, stack(added), mask=mask, truncate=cut)
        for env, steps in enumerate(lists):
            steps += [added[env]] * int(mask[env])
            has_end = added[env]["terminated"] or added[env]["truncated"]
            if steps and (cut[env] or has_end or i == 59) and not steps[-1]["terminated"]:
                steps[-1]["truncated"] = np.True_
        if i % 5 == 4 or rng.random() < 0.5:
            archive.write(buffer, state)
        if i % 20 == 19:
            archive.close()
            archive = Archive(tmp_path, shard_size=shard_size)
    everything = stack([each for steps in lists for each in steps])
    np.testing.assert_equal(datasets.load_archive(tmp_path), everything)
    np.testing.assert_equal(datasets.load_archive(tmp_path, env=1), stack(lists[1]))


def test_only_full_shards_are_written_before_closing(tmp_path):
    with Archive(tmp_path, shard_size=3) as archive:
        state = start(0, 1, 2, 3)
        archive.write(SMALL, state)
        archive.write(SMALL, add(state, [4, 5, 6]))
        assert sorted(os.listdir(tmp_path)) == ["shard-000000.npz", "shard-000001.npz"]
    shards = [datasets.load_archive(tmp_path, i)["obs"].tolist() for i in range(3)]
    assert shards == [[0, 1, 2], [3, 4, 5], [6]]
    assert episodes_in(tmp_path) == [[0, 1, 2, 3, 4, 5, 6]]


def test_missed_steps_are_reported_and_end_the_episode(tmp_path):
    with Archive(tmp_path) as archive:
        state = start(0, 1)
        archive.write(SMALL, state)
        state = add(state, range(2, 9))
        with pytest.raises(RuntimeError, match=r"missed 3 steps.*env 0, before t=5"):
            archive.write(SMALL, state)
        assert archive.write(SMALL, state) == 0
        archive.write(SMALL, add(state, [9]))
    assert episodes_in(tmp_path) == [[0, 1], [5, 6, 7, 8, 9]]


def test_steps_from_before_it_was_attached_are_no_loss(tmp_path):
    with Archive(tmp_path) as archive:
        assert archive.write(SMALL, start(*range(6))) == 2
    assert episodes_in(tmp_path) == [[2, 3, 4, 5]]


@pytest.mark.parametrize("reopens", [False, True])
def test_what_remains_is_saved_before_the_error(tmp_path, reopens):
    archive = Archive(tmp_path)
    archive.write(SMALL, start(0))
    if reopens:
        archive.close()
        archive = Archive(tmp_path)
    with pytest.raises(RuntimeError, match="missed 2 steps"), archive:
        archive.write(SMALL, start(*range(7)))
    assert episodes_in(tmp_path) == [[0], [3, 4, 5, 6]]


def test_a_full_disk_does_not_hide_missed_steps(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    state = start(*range(6))
    with Archive(tmp_path, shard_size=2) as archive:
        archive.write(SMALL, start())
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            with pytest.raises(OSError, match=r"(?s)No space.*missed 2 steps"):
                archive.write(SMALL, state)
        archive.write(SMALL, state)
    assert episodes_in(tmp_path) == [[2, 3, 4, 5]]


def test_steps_outlive_popping_and_donation(tmp_path):
    buffer = jaxreplay.Buffer(4, overwrite=False)
    pop = jax.jit(buffer.pop, donate_argnums=0)
    state = add(buffer.init(step()), [0], buffer)
    with Archive(tmp_path) as archive:
        for value in range(1, 7):
            state = add(state, [value], buffer)
            archive.write(buffer, state)
            state, _ = pop(state)
    assert episodes_in(tmp_path) == [list(range(7))]


@pytest.mark.parametrize("lap", [2**31, 2**32])
def test_t_wraps(tmp_path, lap):
    state = add(fast_forward(SMALL.init(step()), lap - 3), [0])
    checkpoint = run(tmp_path, state, [1])
    state = run(tmp_path, checkpoint, [2, 3, 4, 5])
    run(tmp_path, checkpoint, range(2, 9))
    assert episodes_in(tmp_path) == [list(range(9))]


def test_a_step_truncated_after_it_reached_the_disk(tmp_path):
    run(tmp_path, SMALL.truncate(run(tmp_path, start(), [0, 1])), [10, 11])
    assert episodes_in(tmp_path) == [[0, 1], [10, 11]]


def test_a_crash_loses_nothing_that_the_checkpoint_still_stores(tmp_path):
    state = start(0, 1, 2, 3)
    with Archive(tmp_path / "run", shard_size=3) as archive:
        archive.write(SMALL, state)
        crashed = shutil.copytree(tmp_path / "run", tmp_path / "crashed")
    assert episodes_in(crashed) == [[0, 1, 2]]
    run(crashed, state, [4])
    assert episodes_in(crashed) == [[0, 1, 2, 3, 4]]


class TestResumingFromAnOlderCheckpoint:
    @pytest.fixture
    def checkpoint(self, tmp_path):
        state = run(tmp_path, start(), [0, 1, 2], shard_size=2)
        run(tmp_path, state, [3, 4, 5], shard_size=2)
        return state

    def test_repeated_steps_are_skipped(self, tmp_path, checkpoint):
        run(tmp_path, checkpoint, [3, 4, 5, 6, 7])
        assert episodes_in(tmp_path) == [list(range(8))]

    def test_other_steps_are_kept_apart(self, tmp_path, checkpoint):
        run(tmp_path, checkpoint, [3, 14, 15, 16])
        run(tmp_path, checkpoint, [3, 14, 15, 16, 17])
        assert episodes_in(tmp_path) == [[0, 1, 2, 3, 4, 5], [14, 15, 16, 17]]

    def test_first_write_after_passing_the_archives_end(self, tmp_path, checkpoint):
        run(tmp_path, add(checkpoint, [3, 14, 15, 16]), [])
        assert episodes_in(tmp_path) == [[0, 1, 2, 3, 4, 5], [14, 15, 16]]

    def test_first_write_too_late_to_see_the_departure(self, tmp_path, checkpoint):
        run(tmp_path, add(checkpoint, [13, 14, 15, 16, 17]), [])
        assert episodes_in(tmp_path) == [[0, 1, 2, 3, 4, 5], [14, 15, 16, 17]]

    def test_new_steps_missed_before_the_archives_end(self, tmp_path, checkpoint):
        with Archive(tmp_path) as archive:
            archive.write(SMALL, checkpoint)
            with pytest.raises(RuntimeError, match="missed 1 steps"):
                archive.write(SMALL, add(checkpoint, [13, 14, 15, 16, 17]))

    def test_written_back_fields_do_not_make_a_step_new(self, tmp_path, checkpoint):
        state = SMALL.write_back(checkpoint, jaxreplay.Index(0, [1, 2]), {"reward": [7.0, 7.0]})
        run(tmp_path, state, [3, 4, 5, 6])
        assert episodes_in(tmp_path) == [list(range(7))]

    def test_without_reopening_the_archive(self, tmp_path, checkpoint):
        with Archive(tmp_path) as archive:
            for values in ([3, 4, 5, 6], [], [3, 4, 5, 16]):
                archive.write(SMALL, add(checkpoint, values))
        assert episodes_in(tmp_path) == [list(range(7)), [16]]


def test_each_env_departs_at_its_own_step_however_far_back(tmp_path):
    buffer = jaxreplay.Buffer(300, num_envs=3)
    first = np.arange(90)[:, None] + [0, 100, 200]
    second = np.where(np.arange(90)[:, None] >= [5, 90, 80], -first, first)
    for values in (first, second):
        with Archive(tmp_path, shard_size=50) as archive:
            archive.write(buffer, buffer.extend(buffer.init({"x": 0}), {"x": values}))
    for env, departure in enumerate([5, 90, 80]):
        expected = [*first[:, env], *second[departure:, env]]
        assert datasets.load_archive(tmp_path, env=env)["x"].tolist() == expected


def test_a_second_run_that_ends_as_the_first_did_is_kept(tmp_path):
    buffer = jaxreplay.Buffer(100)
    runs = [[first] * 10 + [7] * 90 for first in (1, 2)]
    for actions in runs:
        with Archive(tmp_path) as archive:
            archive.write(buffer, buffer.extend(buffer.init({"action": 0}), {"action": actions}))
    assert datasets.load_archive(tmp_path)["action"].tolist() == runs[0] + runs[1]


def test_episodes_that_only_truncate_ends_stay_apart(tmp_path):
    buffer = jaxreplay.Buffer(8, fields=jaxreplay.Fields(terminated=None, truncated=None))
    state = buffer.extend(buffer.init({"x": 0}), {"x": np.arange(4)}, truncate=[0, 1, 0, 0])
    with Archive(tmp_path) as archive:
        archive.write(buffer, state)
    for example in (None, {"x": 0, "truncated": False}):
        steps = datasets.load_archive(tmp_path, example=example)
        assert steps["truncated"].tolist() == [False, True, False, True]
    with pytest.raises(ValueError, match="Add `truncated` to `example`"):
        datasets.load_archive(tmp_path, example={"x": 0})


class Step(NamedTuple):
    observation: dict
    pair: tuple
    key: jax.Array
    done: jax.Array


@pytest.mark.jax_version
def test_containers_dtypes_and_names_come_back(tmp_path):
    steps = Step(
        {"a": jnp.arange(6, dtype=jnp.bfloat16).reshape(3, 2) / 7, "b": np.zeros((3, 0), np.int8)},
        (np.array([1j, 2, np.nan], np.complex64), jnp.array([1, 2, 4], jnp.float8_e4m3fn)),
        jax.random.split(jax.random.key(1), 3),
        np.array([0, 1, 0], np.float32),
    )
    fields = jaxreplay.Fields(obs="observation", terminated="done", truncated=None)
    buffer, example = jaxreplay.Buffer(4, fields=fields), jax.tree.map(lambda x: x[0], steps)
    with Archive(tmp_path) as archive:
        archive.write(buffer, buffer.extend(buffer.init(example), steps))

    loaded = datasets.load_archive(tmp_path, example=example)
    assert jax.tree.structure(loaded) == jax.tree.structure(steps)
    assert (loaded.key == steps.key).all()
    for got, added in zip(
        *(jax.tree.leaves(x._replace(key=None)) for x in (loaded, steps)), strict=True
    ):
        assert (got.dtype, got.shape, got.tobytes()) == (added.dtype, added.shape, added.tobytes())
    assert buffer.num_items(buffer.extend(buffer.init(example), loaded)) == 3

    plain = datasets.load_archive(tmp_path)
    assert plain.keys() == {"obs", "pair", "key", "terminated", "truncated"}
    assert plain["pair"].keys() == {"0", "1"}
    assert plain["truncated"].tolist() == [False, False, True]


def test_a_step_that_is_one_array(tmp_path):
    with Archive(tmp_path) as archive:
        archive.write(SMALL, SMALL.extend(SMALL.init(0), np.arange(3)))
    assert datasets.load_archive(tmp_path).tolist() == [0, 1, 2]


def test_codecs_are_archived_as_they_decode(tmp_path):
    codec = jaxreplay.Codec(lambda x: x, lambda x: (x.astype(jnp.float32) + 0.5) / 256)
    buffer, pixels = jaxreplay.Buffer(4, codecs={"x": codec}), np.array([0, 255], np.uint8)
    with Archive(tmp_path) as archive:
        archive.write(buffer, buffer.extend(buffer.init({"x": pixels[0]}), {"x": pixels}))
    assert datasets.load_archive(tmp_path)["x"].tolist() == [0.5 / 256, 255.5 / 256]


def test_start_fields_are_zeros_where_the_buffer_does_not_hold_them(tmp_path):
    view = jaxreplay.Sequences(2, stride=2, start_fields=("memory", "image"))
    x = np.arange(1, 6, dtype=np.uint8)
    steps = {"x": x, "memory": {"h": x * 0.5}, "image": np.repeat(x[:, None], 2000, 1)}
    buffer = jaxreplay.Buffer(8, view=view)
    with Archive(tmp_path) as archive:
        state = buffer.init(jax.tree.map(lambda leaf: leaf[0], steps))
        archive.write(buffer, buffer.extend(state, steps))
    loaded = datasets.load_archive(tmp_path)
    assert loaded["x"].tolist() == [1, 2, 3, 4, 5]
    assert loaded["memory"]["h"].tolist() == [0.5, 0, 1.5, 0, 2.5]
    assert loaded["image"][:, -1].tolist() == [1, 0, 3, 0, 5]


@pytest.mark.parametrize(("axis", "has_codec"), [(0, True), (2, False)])
def test_a_frame_is_on_disk_once(tmp_path, axis, has_codec):
    frames = np.random.default_rng(0).integers(256, size=(64, 96, 96), dtype=np.uint8)
    stacks = np.stack([frames[i : i + 61] for i in range(4)], axis + 1)
    steps = {"obs": stacks[:-1], "next_obs": stacks[1:]}
    buffer = jaxreplay.Buffer(64, codecs={"obs": jaxreplay.FrameStack(4)} if has_codec else None)
    with Archive(tmp_path) as archive:
        state = buffer.init(jax.tree.map(lambda leaf: leaf[0], steps))
        archive.write(buffer, buffer.extend(state, steps))
    assert (tmp_path / "shard-000000.npz").stat().st_size < 1.02 * frames.nbytes
    np.testing.assert_equal(datasets.load_archive(tmp_path), steps)


def test_only_public_methods_and_a_few_batch_sizes_are_used(tmp_path):
    buffer, sizes = jaxreplay.Buffer(200), set()

    class Wrapper:
        view, codecs, num_envs, span = buffer.view, None, None, buffer.span

        def get(self, state, index, *, view):
            sizes.add(len(index.t))
            return buffer.get(state, index, view=view)

    state = buffer.init({"x": 0})
    with Archive(tmp_path) as archive:
        for count in range(1, 40):
            state = buffer.extend(state, {"x": np.full(40, count)}, mask=np.arange(40) < count)
            archive.write(Wrapper(), state)
    assert len(sizes) == 2
    assert np.bincount(datasets.load_archive(tmp_path)["x"]).tolist() == list(range(40))


def test_a_sharded_buffer(tmp_path):
    view = jaxreplay.Sequences(2, stride=2, start_fields="h")
    mesh = jax.make_mesh((2,), ("data",))
    buffer = Sharded(jaxreplay.Buffer(16, num_envs=4, view=view), mesh, "data")
    state, x = buffer.init({"x": 0, "h": 0}), np.arange(1, 25).reshape(4, 6).T
    with Archive(tmp_path) as archive:
        for part in (x[:3], x[3:]):
            state = buffer.extend(state, {"x": part, "h": part})
            archive.write(buffer, state)
    loaded = datasets.load_archive(tmp_path)
    assert loaded["x"].tolist() == list(range(1, 25))
    assert loaded["h"].tolist() == [n * (n % 2) for n in range(1, 25)]


def test_a_failed_shard_is_written_on_the_next_try(tmp_path, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    state = start(0, 1, 2)
    with Archive(tmp_path, shard_size=2) as archive:
        with monkeypatch.context() as patch:
            patch.setattr(os, "fsync", full)
            with pytest.raises(OSError, match="No space"):
                archive.write(SMALL, state)
        archive.write(SMALL, state)
    assert episodes_in(tmp_path) == [[0, 1, 2]]
    assert len(os.listdir(tmp_path)) == 2


def test_misuse_is_explained(tmp_path):
    with pytest.raises(ValueError, match="`shard_size` must be a whole number"):
        Archive(tmp_path, shard_size=0)
    first, second = Archive(tmp_path), Archive(tmp_path)
    with pytest.raises(ValueError, match="can't run under `jit`"):
        jax.jit(lambda state: first.write(SMALL, state))(start(0))
    for archive in (first, second):
        archive.write(SMALL, start(0))
    first.close()
    with pytest.raises(ValueError, match="is closed"):
        first.write(SMALL, start(0))
    with pytest.raises(FileExistsError, match="another `Archive`"):
        second.close()
    (tmp_path / "shard-000000.npz").unlink()
    second.close()  # It has kept its step.
    assert episodes_in(tmp_path) == [[0]]
    with pytest.raises(ValueError, match=r"`obs` float32\[\], where this buffer has `obs` int"):
        Archive(tmp_path).write(SMALL, SMALL.init(step() | {"obs": 0}))
    wide = jaxreplay.Buffer(4, num_envs=2)
    with pytest.raises(ValueError, match="1 envs, where this buffer has 2 envs"):
        Archive(tmp_path).write(wide, wide.init(step()))


WRITER = """
import sys
import numpy as np
import jaxreplay
from jaxreplay._src.archive.archive import Archive

buffer, archive = jaxreplay.Buffer(8), Archive(sys.argv[1], shard_size=8)
state = buffer.init({"x": 0, "noise": np.zeros(20_000)})
for t in range(0, 4000, 8):
    state = buffer.extend(state, {"x": t + np.arange(8), "noise": np.random.rand(8, 20_000)})
    archive.write(buffer, state)
"""


@pytest.mark.ci
@pytest.mark.slow
def test_killing_the_process_loses_only_the_shard_being_written(tmp_path):
    process = subprocess.Popen([sys.executable, "-c", WRITER, tmp_path])
    try:
        while not any(path.name > "shard-000002" for path in tmp_path.glob("*.partial")):
            assert process.poll() is None
            time.sleep(0.002)
    finally:
        process.send_signal(signal.SIGKILL)
        process.wait()
    saved = 8 * len(list(tmp_path.glob("*.npz")))
    assert saved >= 16
    assert datasets.load_archive(tmp_path)["x"].tolist() == list(range(saved))

    buffer = jaxreplay.Buffer(8)
    state = fast_forward(buffer.init({"x": 0, "noise": np.zeros(20_000)}), saved)
    with Archive(tmp_path) as archive:
        archive.write(buffer, buffer.add(state, {"x": saved, "noise": np.ones(20_000)}))
    assert datasets.load_archive(tmp_path)["x"].tolist() == list(range(saved + 1))
    assert not list(tmp_path.glob("*.partial"))
