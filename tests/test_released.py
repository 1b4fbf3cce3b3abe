"""The checkpoints that releases wrote still open."""

import json
import shutil

import jax
import numpy as np
import pytest
from checkpoint.test_checkpoint import CASES, FIXTURES, play, played
from contract import EXAMPLE
from helpers import assert_same, enable_x64, everything, rows, step

import jaxreplay
from jaxreplay import Buffer, Prioritized, Sharded, Stateful, restore

BY_PRIORITY = Prioritized(1.0, eps=0.0)


@pytest.mark.ci
@pytest.mark.slow_after_first
@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_files_of_every_format_version_open(case, version):
    path = FIXTURES / f"v{version}" / str(case)
    assert json.loads((path / "jaxreplay.json").read_text())["version"] == version
    harness = played(case)
    harness.state = restore(path, harness.buffer, EXAMPLE, continue_episodes=True)
    harness.check(0)
    play(harness, 10).check(0)


@pytest.mark.slow
@pytest.mark.parametrize("version", [1, 2])
def test_episodes_in_progress_end_in_files_of_every_version(version):
    harness = played(CASES[0])
    before = harness.model.drawable()
    harness.model.truncate([True] * 3)
    assert harness.model.drawable() != before
    harness.state = restore(FIXTURES / f"v{version}" / str(CASES[0]), harness.buffer, EXAMPLE)
    harness.check(0)
    play(harness, 10).check(0)


def test_a_stateful_goes_on_with_its_keys_and_its_allowance():
    """It had seed 3, took x = 0 to 9 with priority x, and gave 4 samples."""
    buffer = Buffer(8, sampler=BY_PRIORITY)
    replay = Stateful.restore(FIXTURES / "v1/stateful", buffer, {"x": 0}, samples_per_step=1)
    batch = everything(buffer, replay.state)
    assert batch.data["x"].tolist() == list(range(2, 10))
    np.testing.assert_allclose(batch.probability, np.arange(2, 10) / 44, 1e-6)
    key = jax.random.split(jax.random.split(jax.random.key(3))[0])[0]
    expected = buffer.sample(replay.state, jax.random.split(key)[1], 6)
    assert replay.sample(6).data["x"].tolist() == expected.data["x"].tolist()
    with pytest.raises(RuntimeError, match="allows 0 more"):
        replay.sample(1)


@pytest.mark.ci
@pytest.mark.slow_after_first
@pytest.mark.parametrize("num_devices", [None, 2, 4])
def test_a_sharded_buffer_opens_on_any_number_of_devices(num_devices):
    """It took 5 rows of x = 0 to 19 with priority x, and two stale updates."""
    buffer = Buffer(12, num_envs=4, sampler=BY_PRIORITY)
    if num_devices:
        buffer = Sharded(buffer, jax.make_mesh((num_devices,), ("data",)), "data")
    state = restore(FIXTURES / "v1/sharded", buffer, {"x": 0})
    batch = jax.device_get(buffer.sample(state, jax.random.key(0), 12, replace=False))
    assert sorted(batch.data["x"].tolist()) == list(range(8, 20))
    assert (batch.data["x"] == 4 * batch.index.t + batch.index.env).all()
    assert buffer.stats(state)["stale_updates"] == 2
    if num_devices is None:
        np.testing.assert_allclose(batch.probability, batch.data["x"] / sum(range(8, 20)), 1e-6)


@pytest.mark.parametrize("folder", ["plain", "hidden=[256,256]", "a\\b", "50% é?#"])
@pytest.mark.parametrize("x64", [False, True])
def test_a_save_that_orbax_left_unmerged_opens_under_any_path(folder, x64, tmp_path):
    path, buffer = shutil.copytree(FIXTURES / "v1/unmerged", tmp_path / folder), Buffer(4)
    with enable_x64(x64):
        assert everything(buffer, restore(path, buffer, np.int32(0))).data.tolist() == [7, 8]


@pytest.mark.parametrize("damage", ["flip", "cut", "remove", "swap"])
def test_damage_to_version_1_is_found(damage, tmp_path):
    path = shutil.copytree(FIXTURES / "v1" / str(CASES[2]), tmp_path / "copy")
    chunk = next(path.glob("*generation-*/chunk-0"))
    for file in [file for file in chunk.rglob("d/*") if file.is_file()]:
        data = bytearray(file.read_bytes())
        data[len(data) // 2] ^= 1
        file.write_bytes(data[: len(data) // 2] if damage == "cut" else data)
    if damage in ("remove", "swap"):
        shutil.rmtree(chunk)
    if damage == "swap":
        shutil.copytree(chunk.with_name("chunk-1"), chunk)
    with pytest.raises(ValueError, match=r"damaged.*chunk-0"):
        restore(path, CASES[2].buffer(), EXAMPLE)


@pytest.mark.ci
@pytest.mark.slow
def test_a_history_with_priorities_under_an_alpha_of_zero_opens():
    """It took episodes (1, 2, 3) and (4, 5) with those priorities, and then an alpha of 0."""
    view = jaxreplay.Sequences(2, before=1, boundary="pad", fill="edge")
    buffer = Buffer(4, view=view, sampler=BY_PRIORITY)
    state = restore(FIXTURES / "v2/history", buffer, step(), continue_episodes=True)
    batch = everything(buffer, state)
    assert batch.data["obs"].tolist() == [[2, 3, 3], [4, 4, 5], [4, 5, 5]]
    np.testing.assert_allclose(batch.probability, 1 / 3, 1e-6)
    batch = everything(buffer, buffer.refresh_priorities(state))
    np.testing.assert_allclose(batch.probability, np.array([3, 4, 5]) / 12, 1e-6)


@pytest.mark.ci
@pytest.mark.slow
def test_compressed_frames_open():
    """It took the 40 steps of these frames, and held the newest 30."""
    frames = np.zeros((41, 50, 45, 3), np.uint8) + np.arange(45, dtype=np.uint8)[:, None]
    for t, frame in enumerate(frames):
        frame[t : t + 3, 40 - t] = t, 255, 7
    steps = {"obs": frames[:-1], "next_obs": frames[1:]}
    buffer = Buffer(30, codecs={"obs": (jaxreplay.SharedNext(), jaxreplay.Compressed(2))})
    state = restore(FIXTURES / "v2/compressed", buffer, rows(steps, 0))
    assert_same(everything(buffer, state).data, rows(steps, slice(10, 40)))
    state = buffer.extend(state, rows(steps, slice(5)))
    assert_same(everything(buffer, state).data, rows(steps, [*range(15, 40), *range(5)]))
