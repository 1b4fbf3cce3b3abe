"""Episodes that are stored apart, and links in HDF5 files."""

import sys

import h5py
import numpy as np
import pytest

import jaxreplay
from jaxreplay import datasets
from jaxreplay._src.host import progress

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


def episode(start, length=2):
    obs = np.arange(start, start + length + 1)
    return {"obs": obs, "action": obs[1:], "terminated": obs[1:] == obs[-1]}


@pytest.fixture
def folder(tmp_path):
    for number in (1, 2, 10):
        np.savez(tmp_path / f"run_{number}_2.npz", **episode(10 * number))
    return tmp_path


def test_a_folder_may_mix_formats_and_hold_other_files(folder):
    with h5py.File(folder / "run_3_2.h5", "w") as file:
        file.update(episode(30))
    (folder / "notes.txt").touch()
    (folder / "old.npz").mkdir()
    (folder / "._run_1_2.npz").touch()
    assert datasets.load(folder)["obs"].tolist() == [10, 11, 20, 21, 30, 31, 100, 101]


def test_a_list_keeps_its_order(folder):
    sources = [folder / "run_10_2.npz", episode(0), str(folder / "run_1_2.npz")]
    assert datasets.load(sources)["obs"].tolist() == [100, 101, 0, 1, 10, 11]


def test_the_limit_covers_all_files_together(folder):
    total = 3 * sum(array.nbytes for array in episode(0).values())
    assert len(datasets.load(folder, max_bytes=total)["obs"]) == 6
    with pytest.raises(ValueError, match=rf"run_10_2\.npz claims .*`max_bytes={total - 1}`"):
        datasets.load(folder, max_bytes=total - 1)


def test_a_folder_shows_a_progress_bar_on_a_terminal(folder, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LEAST_FOR_A_BAR", 1)
    datasets.load(folder)
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    datasets.load(folder)
    assert "Loading" in capsys.readouterr().err


def test_a_damaged_file_is_named(folder):
    (folder / "run_2_2.npz").write_bytes(b"PK")
    with pytest.raises(ValueError, match=r"run_2_2\.npz is cut off"):
        datasets.load(folder)


def test_other_folders_name_their_loader(tmp_path, request):
    with pytest.raises(ValueError, match=r"without \.npz, HDF5"):
        datasets.load(tmp_path)
    data = request.config.rootpath / "tests/data"
    for name in ("metadata.json", "main_data.hdf5"):
        (tmp_path / name).touch()
    for directory, loader in [
        (data / "archive_v1", "load_archive"),
        (data / "dopamine_logs", "load_dopamine"),
        (tmp_path, "load_minari"),
    ]:
        with pytest.raises(ValueError, match=f"Use `datasets.{loader}"):
            datasets.load(directory)


def test_episodes_may_differ_in_their_extras_and_final_observations():
    one = episode(0) | {"x": [1, 2], "y": [1, 2], "seed": 3, "episode": 0}
    other = episode(10) | {"obs": [10, 11], "x": [0.5, 1.5], "seed": 4, "episode": 1}
    empty = {"obs": [5], "action": [], "terminated": []}
    with pytest.warns(UserWarning, match="Left out `y`"):
        datasets.load([one, empty, other])
    steps = datasets.load([empty, one, empty, other], rename={"y": None})
    assert steps.keys() == {"obs", "next_obs", "action", "terminated", "truncated", "x"}
    assert steps["next_obs"].tolist() == [1, 2, 11, 11]
    assert steps["x"].tolist() == [1, 2, 0.5, 1.5]
    assert steps["action"].dtype == one["action"].dtype


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"reward": [1, 1]}, r"In episode 1: `reward` is \(\) in each step, but missing in epi"),
        ({"action": np.ones((2, 3))}, r"In episode 1: `action` is \(3,\) in each step, but \(\)"),
        ({"obs": np.arange(9)}, "In episode 1: `obs` has 9 rows for 2 steps"),
        ({"action": 1}, r"In episode 1: Each field needs a row.*'action': \(\)"),
    ],
)
def test_an_episode_that_differs_is_named(change, words):
    with pytest.raises(ValueError, match=words):
        datasets.load([episode(0), episode(10) | change])


def test_a_field_that_differs_can_be_left_out():
    steps = datasets.load([episode(0), episode(10) | {"reward": [1, 1]}], rename={"reward": None})
    assert steps["obs"].tolist() == [0, 1, 10, 11]


@pytest.mark.parametrize("source", [[], [1, 2], [[episode(0)]], None])
def test_other_sources_are_refused(source):
    with pytest.raises(TypeError, match="a list of dicts or files"):
        datasets.load(source)


@pytest.fixture
def robomimic(tmp_path):
    """`dones` is set from the first success on, which comes one step before each demo stops."""
    with h5py.File(tmp_path / "low_dim.hdf5", "w") as file:
        for number in (10, 2):
            obs = np.arange(4.0) + 100 * number
            demo = {"obs/arm": obs[:-1], "next_obs/arm": obs[1:], "states": np.ones((3, 2))}
            demo |= {"actions": [1, 2, 3], "rewards": [0, 1, 1], "dones": [0, 1, 1]}
            file.create_group(f"data/demo_{number}").update(demo)
        file["mask/train"] = [b"demo_2"]
    return tmp_path / "low_dim.hdf5"


def test_robomimic_has_one_episode_for_each_demo(robomimic):
    steps = datasets.load(robomimic, ends="terminated")
    assert steps["obs"]["arm"].tolist() == [200, 201, 202, 1000, 1001, 1002]
    assert steps["terminated"].tolist() == [False, False, True] * 2
    assert not steps["truncated"].any()

    steps = datasets.load(robomimic, rename={"dones": "terminated"})
    assert steps["terminated"].tolist() == [False, True, True] * 2
    steps = datasets.load(robomimic, rename={"dones": "success"}, ends="truncated")
    assert steps["success"].tolist() == [0, 1, 1] * 2
    assert steps["truncated"].tolist() == [False, False, True] * 2


def test_a_file_of_several_episodes_is_still_split_at_its_flags():
    piece = {"obs": [0, 1, 10, 11, 20, 21], "dones": [0, 1, 0, 1, 0, 0]}
    steps = datasets.load([piece], ends="terminated")
    assert steps["next_obs"].tolist() == [1, 1, 11, 11, 21]
    assert steps["truncated"].tolist() == [False] * 4 + [True]


def test_renaming_skips_a_demo_or_a_field_without_reading_it(robomimic):
    with h5py.File(robomimic, "a") as file:
        file.create_dataset("data/demo_2/obs/camera", (3, 2**40), "u1", chunks=(1, 4))
        file["statistics"] = [1.0, 2.0]
    rename = {"obs/camera": None, "data/demo_10": None, "dones": "terminated"}
    with pytest.warns(UserWarning, match=r"Left out `statistics` \(part of no episode.*to None"):
        datasets.load(robomimic, rename=rename)
    steps = datasets.load(robomimic, rename=rename | {"statistics": None})
    assert steps["obs"]["arm"].tolist() == [200, 201, 202]


@pytest.mark.parametrize("prefix", ["", "data/"])
def test_numbered_groups_beside_or_in_the_observations_are_not_episodes(prefix):
    data = {"obs/0/x": [0, 1], "obs/1/x": [5, 6], "cameras/0/rgb": [2, 3], "done": [0, 1]}
    steps = datasets.load({prefix + key: value for key, value in data.items()}, ends="terminated")
    assert steps["obs"]["1"]["x"].tolist() == [5, 6]
    assert steps["cameras"]["0"]["rgb"].tolist() == [2, 3]


def test_chunks_of_a_folder_fill_a_buffer(folder):
    steps = datasets.load(folder)
    buffer = jaxreplay.Buffer(8)
    state = buffer.init({name: x[0] for name, x in steps.items()})
    for chunk, mask in datasets.chunks(steps, 4):
        state = buffer.extend(state, chunk, mask=mask)
    assert buffer.num_items(state) == 6


@pytest.fixture
def linked(tmp_path):
    with h5py.File(tmp_path / "other.h5", "w") as file:
        file["group/secret"] = [7, 7]
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update({"a/seen": [0, 1], "a/paid": [3.0, 4.0], "actions": [5, 6], "done": [0, 1]})
        file["obs"], file["reward"] = h5py.SoftLink("/a/seen"), file["a/paid"]
        file["acts"], file["b"] = h5py.SoftLink("actions"), h5py.SoftLink("/a")
        file["a/root"] = h5py.SoftLink("/")
    return tmp_path / "data.h5"


def test_links_within_a_file_are_read(linked):
    steps = datasets.load(linked, ends="terminated", rename={"a/seen": "a/seen", "b/seen": None})
    assert steps["obs"].tolist() == steps["a"]["seen"].tolist() == [0, 1]
    assert steps["reward"].tolist() == steps["b"]["paid"].tolist() == [3, 4]
    assert steps["action"].tolist() == [5, 6]


@pytest.mark.parametrize(
    ("link", "is_external"),
    [
        (h5py.ExternalLink("other.h5", "group"), True),
        (h5py.ExternalLink("missing_other.h5", "group"), True),
        (h5py.SoftLink("/metadata/outside/secret"), True),
        (h5py.SoftLink("/nowhere"), False),
        (h5py.SoftLink("/x"), False),
    ],
)
def test_other_links_are_named(linked, link, is_external):
    with h5py.File(linked, "a") as file:
        file["metadata/outside"], file["x"] = h5py.ExternalLink("other.h5", "group"), link
    options = {"ends": "terminated", "rename": {"a": None, "b": None}}
    if is_external:
        with pytest.raises(ValueError, match=r"`x` in .* another file, .*other\.h5.*'x': None"):
            datasets.load(linked, **options)
    else:
        with pytest.warns(UserWarning, match="Left out `x`.*rename it to None"):
            datasets.load(linked, **options)
    options["rename"]["x"] = None
    assert datasets.load(linked, **options)["obs"].tolist() == [0, 1]


def test_an_array_with_two_names_counts_once_against_the_limit(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        file.update({"obs": np.array([3, 4], "u1"), "done": np.array([0, 1], "u1")})
        file["seen"] = file["obs"]
    steps = datasets.load(tmp_path / "data.h5", ends="terminated", max_bytes=4)
    assert steps["seen"].tolist() == [3, 4]


def test_links_that_multiply_are_refused_quickly(tmp_path):
    with h5py.File(tmp_path / "data.h5", "w") as file:
        for depth in range(40):
            group, below = file.require_group(f"g{depth}"), file.require_group(f"g{depth + 1}")
            group["a"] = group["b"] = below
    with pytest.raises(ValueError, match="too many names"):
        datasets.load(tmp_path / "data.h5")
