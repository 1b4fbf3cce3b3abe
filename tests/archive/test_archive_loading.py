"""What loading an archive hides of its episodes, and the memory that it takes."""

import tracemalloc

import numpy as np
import pytest

import jaxreplay
from jaxreplay import Archive, datasets

OBS = np.array([[0, 10], [1, 11]])


def archive_two_envs(directory, flags, **fields):
    buffer = jaxreplay.Buffer(8, num_envs=2, fields=jaxreplay.Fields(**fields))
    example = {"obs": 0} | dict.fromkeys(flags, False)
    with Archive(directory, shard_size=2) as archive:
        steps = {"obs": OBS} | dict.fromkeys(flags, OBS < 0)
        archive.write(buffer, buffer.extend(buffer.init(example), steps))


@pytest.mark.parametrize("truncated", [None, "truncated", "timeout"])
def test_an_example_may_not_hide_a_truncation(tmp_path, truncated):
    archive_two_envs(tmp_path, [*filter(None, ["terminated", truncated])], truncated=truncated)
    example = {"obs": 0, "terminated": False}
    with pytest.raises(ValueError, match=r"after row 1.*Add `truncated` to `example`"):
        datasets.load_archive(tmp_path, example=example)
    with pytest.raises(ValueError, match="after row 0"):  # Any shard may come next.
        next(datasets.stream(tmp_path, example=example, env=0, progress=False))
    assert datasets.load_archive(tmp_path, example=example, env=0)["obs"].tolist() == [0, 1]
    steps = datasets.load_archive(tmp_path, example=example | {"truncated": False})
    assert steps["obs"][steps["truncated"]].tolist() == [1, 11]


def test_steps_without_episodes_can_be_asked_for_their_breaks(tmp_path):
    archive_two_envs(tmp_path, [])
    steps = datasets.load_archive(tmp_path, example={"obs": 0, "truncated": False})
    assert steps["obs"][steps["truncated"]].tolist() == [1, 11]


@pytest.mark.parametrize("repeats", [False, True], ids=["plain", "deduplicated"])
def test_loading_takes_the_result_and_one_shard(tmp_path, repeats):
    obs = np.zeros((64, 2, 2**16), np.uint8)
    obs[..., 0] = 7 if repeats else np.arange(128).reshape(64, 2)
    buffer = jaxreplay.Buffer(128, num_envs=2)
    with Archive(tmp_path, shard_size=32) as archive:
        archive.write(buffer, buffer.extend(buffer.init({"obs": obs[0, 0]}), {"obs": obs}))
    tracemalloc.start()
    loaded = datasets.load_archive(tmp_path, max_bytes=obs.nbytes)["obs"]
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_array_equal(loaded, np.concatenate(obs.swapaxes(0, 1)))
    assert peak < obs.nbytes + obs.nbytes // 4 + 2**21  # The last term is for copying in blocks.
