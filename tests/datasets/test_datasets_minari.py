"""Data sets that Minari itself creates."""

import json
import shutil
import warnings

import numpy as np
import pytest

from jaxreplay import datasets

minari = pytest.importorskip("minari")
gymnasium = pytest.importorskip("gymnasium")


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def create(episodes, **spaces):
    buffers = [minari.data_collector.EpisodeBuffer(infos={}, **episode) for episode in episodes]
    with warnings.catch_warnings(action="ignore"):  # Of authors and links that are not given.
        return minari.create_dataset_from_buffers("toy/walk-v0", buffers, **spaces)


@pytest.fixture
def cartpole():
    """A data set, and the steps that the env took. It has an episode of each ending."""
    env, episodes, steps = gymnasium.make("CartPole-v1", max_episode_steps=12), [], []
    for seed, actions in enumerate([[1] * 12, [0, 1] * 6, [0, 1, 0]]):
        observations, rows = [env.reset(seed=seed)[0]], []
        for action in actions:
            obs, reward, terminated, truncated, _ = env.step(action)
            rows.append((observations[-1], obs, action, reward, terminated, truncated))
            observations.append(obs)
            if terminated:
                break
        names = ("actions", "rewards", "terminations", "truncations")
        columns = list(map(list, zip(*rows, strict=True)))[2:]
        episodes.append(dict(zip(names, columns, strict=True), observations=observations))
        steps += rows
    names = ("obs", "next_obs", "action", "reward", "terminated", "truncated")
    expected = dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))
    assert expected["terminated"].sum() == expected["truncated"].sum() == 1
    expected["truncated"][-1] = True
    return create(episodes, env=env), expected


def test_by_object_id_or_directory(cartpole, tmp_path):
    dataset, expected = cartpole
    for source in (dataset, "toy/walk-v0", tmp_path / "toy/walk-v0", tmp_path / "toy/walk-v0/data"):
        np.testing.assert_equal(datasets.load_minari(source), expected)


def test_chosen_episodes(cartpole):
    dataset, expected = cartpole
    steps = datasets.load_minari(dataset.filter_episodes(lambda episode: episode.id == 2))
    np.testing.assert_equal(steps, {name: array[-3:] for name, array in expected.items()})


def test_flags_that_stay_set_count_only_at_an_episodes_end():
    episode = {"observations": np.arange(5), "actions": np.arange(5, 9), "rewards": np.ones(4)}
    episode |= {"terminations": [False] * 3 + [True], "truncations": [False] + [True] * 3}
    space = gymnasium.spaces.Discrete(9)
    steps = datasets.load_minari(create([episode], observation_space=space, action_space=space))
    assert steps["action"].tolist() == [5, 6, 7, 8]
    assert (steps["terminated"] | steps["truncated"]).tolist() == [False, False, False, True]


def test_nested_spaces_keep_their_structure_without_text():
    spaces, x = gymnasium.spaces, np.float32([[0], [1], [2]])
    episode = {
        "observations": {"x": x, "mission": ["go", "go", "go"]},
        "actions": (np.array([0, 1]), x[1:]),
        "rewards": [1.0, 2.0],
        "terminations": [False, True],
        "truncations": [False, False],
    }
    dataset = create(
        [episode],
        observation_space=spaces.Dict(x=spaces.Box(0, 9, (1,)), mission=spaces.Text(5)),
        action_space=spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 9, (1,))]),
    )
    steps = datasets.load_minari(dataset)
    np.testing.assert_equal([steps["obs"], steps["next_obs"]], [{"x": x[:2]}, {"x": x[1:]}])
    assert isinstance(steps["action"], tuple)
    np.testing.assert_equal(steps["action"], episode["actions"])


def test_bad_data_sets_are_explained(cartpole, tmp_path):
    with pytest.raises(ValueError, match=r"`obs` in .* claims shape.*`max_bytes=100`"):
        datasets.load_minari("toy/walk-v0", max_bytes=100)
    with pytest.raises(ValueError, match="has no episodes"):
        datasets.load_minari(cartpole[0].filter_episodes(lambda _: False))
    with pytest.raises(FileNotFoundError, match="toy/other-v0"):
        datasets.load_minari("toy/other-v0")
    path = tmp_path / "toy/walk-v0/data/main_data.hdf5"
    with pytest.importorskip("h5py").File(path, "a") as file:
        file["episode_1/rewards"].resize((2**40,))
    with pytest.raises(ValueError, match=r"`/episode_1/rewards` in .* claims shape"):
        datasets.load_minari("toy/walk-v0")
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(ValueError, match="data is cut off"):
        datasets.load_minari("toy/walk-v0")
    path.with_name("metadata.json").write_text("{")
    for source in ("toy/walk-v0", path.parent):
        with pytest.raises(ValueError, match=r"walk-v0.* is cut off"):
            datasets.load_minari(source)


@pytest.mark.parametrize("key", ["episode_1", "episode_1/rewards"])
@pytest.mark.parametrize("kind", ["link", "soft link", "external", "virtual"])
def test_data_in_another_file_is_refused(cartpole, tmp_path, key, kind):
    h5py, path = pytest.importorskip("h5py"), tmp_path / "toy/walk-v0/data/main_data.hdf5"
    other = str(shutil.copy(path, tmp_path / "other.hdf5"))
    chosen = [minari.MinariDataset(path.parent, np.array([n])) for n in (1, 2)]
    with h5py.File(path, "a") as file:
        del file[key]
        file["outside"] = h5py.ExternalLink(other, "/")
        if kind == "link":
            file[key] = h5py.ExternalLink(other, key)
        elif kind == "soft link":
            file[key] = h5py.SoftLink(f"/outside/{key}")
        elif kind == "external":
            file.create_dataset(key, (12,), "f8", external=other)
        else:
            layout = h5py.VirtualLayout((12,), "f8")
            layout[:] = h5py.VirtualSource(other, "episode_1/rewards", (12,))
            file.create_virtual_dataset(key, layout)
    for source in ("toy/walk-v0", chosen[0]):
        with pytest.raises(ValueError, match=rf"`{key}` in .*other file.*Copy the data"):
            datasets.load_minari(source)
    assert datasets.load_minari(chosen[1])["action"].tolist() == [0, 1, 0]


@pytest.mark.parametrize("space", ["action_space", "observation_space"])
def test_an_env_that_the_file_names_is_never_imported(space, cartpole, tmp_path, monkeypatch):
    (tmp_path / f"trap_{space}.py").write_text(
        "import pathlib; pathlib.Path(__file__).with_name('ran').touch()\n"
        "from gymnasium.envs.classic_control import CartPoleEnv"
    )
    monkeypatch.syspath_prepend(tmp_path)
    path = tmp_path / "toy/walk-v0/data/metadata.json"
    metadata = json.loads(path.read_text())
    del metadata[space]
    spec = json.loads(metadata["env_spec"]) | {"entry_point": f"trap_{space}:CartPoleEnv"}
    path.write_text(json.dumps(metadata | {"env_spec": json.dumps(spec)}))
    for source in ("toy/walk-v0", path.parent):
        with pytest.raises(ValueError, match=rf"no `{space}`.*trust.*`minari\.MinariDataset"):
            datasets.load_minari(source)
    assert not (tmp_path / "ran").exists()
    np.testing.assert_equal(datasets.load_minari(minari.MinariDataset(path.parent)), cartpole[1])
    assert (tmp_path / "ran").exists()
