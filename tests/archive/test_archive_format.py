"""Archives of every version open, and damaged ones are named."""

import json
import pathlib
import shutil
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import fast_forward

import jaxreplay
from jaxreplay import datasets
from jaxreplay._src.archive.archive import Archive

V1 = pathlib.Path(__file__).parents[1] / "data" / "archive_v1"
BUFFER = jaxreplay.Buffer(4, num_envs=2, fields=jaxreplay.Fields(reward="rew"))


def steps_at(env, t):
    """The steps that were added, for arrays `env` and `t` of one shape."""
    n = 10 * env + t
    frames = (n[..., None, None] + np.arange(3)[:, None] + 3 * np.arange(64)).astype(np.uint8)
    return {
        "obs": {"pixels": frames[..., :2, :]},
        "next_obs": {"pixels": frames[..., 1:, :]},
        "rew": (n / 4).astype(jnp.bfloat16),
        "key": jax.random.wrap_key_data(
            np.stack([n, t], -1).astype(np.uint32), impl="threefry2x32"
        ),
        "terminated": n == 11,
        "truncated": np.zeros(n.shape, bool),
    }


def comparable(steps):
    return steps | {"key": np.asarray(jax.random.key_data(steps["key"]))}


def expected(times):
    """Env 0 was truncated after step 1, and step 3 of both envs was missed."""
    env, t = np.repeat([0, 1], len(times)), np.tile(times, 2)
    steps = steps_at(env, t)
    steps["reward"] = steps.pop("rew")
    steps["truncated"] = np.isin(t, [2, times[-1]]) | (env == 0) & (t == 1)
    return comparable(steps)


@pytest.fixture
def copy(tmp_path):
    return shutil.copytree(V1, tmp_path / "archive")


def rewrite(path, **changes):
    with zipfile.ZipFile(path) as file:
        members = {name: file.read(name) for name in file.namelist()}
    members["manifest.json"] = json.dumps(json.loads(members["manifest.json"]) | changes)
    with zipfile.ZipFile(path, "w") as file:
        for name, data in members.items():
            file.writestr(name, data)


def test_version_1_opens():
    steps = datasets.load_archive(V1)
    assert steps["reward"].dtype == jnp.bfloat16
    np.testing.assert_equal(comparable(steps), expected([0, 1, 2, 4, 5]))


def test_version_1_is_continued(copy):
    example = steps_at(np.array(0), np.array(0))
    state = fast_forward(BUFFER.init(example), 5, episodes=1)
    state = BUFFER.extend(state, steps_at(*np.meshgrid([0, 1], [5, 6])))
    with Archive(copy) as archive:
        assert archive.write(BUFFER, state) == 0
    np.testing.assert_equal(comparable(datasets.load_archive(copy)), expected([0, 1, 2, 4, 5, 6]))


def test_numpy_alone_reads_a_shard_as_documented():
    with np.load(V1 / "shard-000000.npz") as shard:
        leaves = json.loads(shard["manifest.json"])["leaves"]
        leaf = next(leaf for leaf in leaves if leaf["path"] == ["next_obs", "pixels"])
        stacks = np.moveaxis(shard[leaf["values"]][shard[leaf["index"]]], 1, leaf["axis"] + 1)
        assert shard["runs"].tolist() == [[0, 0, 2], [1, 0, 2]]
        assert shard["cursor"].tolist() == [2, 2]
    added = steps_at(np.array([0, 0, 1, 1]), np.array([0, 1, 0, 1]))
    np.testing.assert_array_equal(stacks, added["next_obs"]["pixels"])


def test_a_newer_version_is_refused(copy):
    rewrite(copy / "shard-000002.npz", version=2)
    for opener in (datasets.load_archive, Archive):
        with pytest.raises(ValueError, match=r"000002\.npz has version 2.*Upgrade jaxreplay"):
            opener(copy)


def test_shards_of_different_archives_are_not_mixed(copy):
    rewrite(copy / "shard-000001.npz", num_envs=3)
    with pytest.raises(ValueError, match=r"000001\.npz has 3 envs, where shard 0 has 2 envs"):
        datasets.load_archive(copy)


def test_damage_anywhere_is_named_or_harmless(copy):
    path, sound = copy / "shard-000000.npz", comparable(datasets.load_archive(V1, 0))
    data, errors = path.read_bytes(), []
    for i in range(0, len(data), 7):
        path.write_bytes(data[:i] + bytes([data[i] ^ 0x55]) + data[i + 1 :])
        try:
            np.testing.assert_equal(comparable(datasets.load_archive(copy, 0)), sound)
        except ValueError as error:
            errors.append(str(error))
    assert len(errors) > 100
    assert all(str(path) in error for error in errors)
    path.write_bytes(data[:-30])
    with pytest.raises(ValueError, match=r"000000\.npz is cut off"):
        datasets.load_archive(copy)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"max_bytes": 2000}, ValueError, "over `max_bytes=2_000`"),
        ({"shard": 3}, FileNotFoundError, "no shard 3: it has 0, 1, 2"),
        ({"env": 2}, ValueError, "`env` must be below 2"),
        ({"example": {"reward": 0.0}}, ValueError, "`example` has `reward`, but the archive has"),
    ],
)
def test_bad_options(options, error, message):
    with pytest.raises(error, match=message):
        datasets.load_archive(V1, **options)


def test_an_empty_directory(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no shards"):
        datasets.load_archive(tmp_path)


def test_a_missing_shard_is_refused(copy, recwarn):
    whole = [datasets.load_archive(copy, shard) for shard in (0, 2)]
    (copy / "shard-000001.npz").unlink()
    for load in (datasets.load_archive, datasets.stream):
        with pytest.raises(FileNotFoundError, match=r"lacks shard 1.*name the shards"):
            load(copy)
    named = datasets.stream(copy, shards=[0, 2], progress=False)
    np.testing.assert_equal(list(map(comparable, named)), list(map(comparable, whole)))
    assert not recwarn
