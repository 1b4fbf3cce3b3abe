"""Parquet, Arrow, DataFrames, lists of steps and nested folders give the same steps as a dict."""

import io
import sys

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from logged_episodes import shown
from PIL import Image

from jaxreplay import datasets
from jaxreplay._src.host import progress

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PIXELS = np.random.default_rng(0).integers(256, size=(4, 3, 2, 3), dtype=np.uint8)
GRIDS = np.arange(24.0).reshape(4, 2, 3)
EXPECTED = {"obs": {"grid": GRIDS[:3], "camera": PIXELS[:3]}, "action": [[0, 1], [1, 1], [2, 1]]}
EXPECTED |= {"next_obs": {"grid": GRIDS[1:], "camera": PIXELS[1:]}, "reward": [0.0, 1, 2]}
EXPECTED |= {"terminated": [False] * 3, "truncated": [False, False, True]}


def encoded(pixels, format="PNG"):
    Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return {"bytes": file.getvalue(), "path": "frame.png"}


ROWS = [
    {"obs": {"grid": GRIDS[t].tolist(), "camera": encoded(PIXELS[t])}, "action": [t, 1]}
    | {"reward": float(t), "truncated": t == 3, "episode": "a"}
    for t in range(4)
]


def as_parquet(table, path):
    pq.write_table(table, path, row_group_size=3, write_page_checksum=True)
    return path


def as_ipc(new_writer):
    def write(table, path):
        with new_writer(
            path, table.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")
        ) as file:
            file.write_table(table, max_chunksize=3)
        return path

    return write


def through_pandas(table, path):
    table.to_pandas().set_axis([9, 4, 7, 5]).to_parquet(path)
    return path


FILES = {
    "parquet": as_parquet,
    "stream": as_ipc(pa.ipc.new_stream),
    "file": as_ipc(pa.ipc.new_file),
}
FORMS = FILES | {
    "table": lambda table, _: table,
    "frame": lambda table, _: table.to_pandas(),
    "frame of lists": lambda table, _: pd.DataFrame(table.to_pylist()),
    "frame's file": through_pandas,
    "steps": lambda table, _: table.to_pylist(),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_container_gives_the_same_steps(tmp_path, form):
    steps = datasets.load(FORMS[form](pa.Table.from_pylist(ROWS), tmp_path / "data"))
    np.testing.assert_equal(steps, EXPECTED)
    assert steps["obs"]["camera"].dtype == np.uint8


@pytest.mark.parametrize("form", FORMS)
def test_text_gaps_and_named_files_are_left_out_with_one_warning(tmp_path, form):
    Image.fromarray(PIXELS[0]).save(named := tmp_path / "named.png")
    more = {"task": "push", "wrist": {"bytes": None, "path": str(named)}, "blob": b"%!PS"}
    more |= {"top": {"path": "top.mp4", "timestamp": 0.0}}
    table = pa.Table.from_pylist(
        [row | more | {"gap": [1] if row["reward"] else None} for row in ROWS]
    )
    source, skipped = FORMS[form](table, tmp_path / "data"), dict.fromkeys([*more, "gap"])
    np.testing.assert_equal(datasets.load(source, rename=skipped), EXPECTED)
    with pytest.warns(UserWarning, match="Left out `task`.*`wrist`.*`blob`.*`top`") as caught:
        np.testing.assert_equal(datasets.load(source, rename={"gap": None}), EXPECTED)
    assert [warning.filename for warning in caught] == [__file__]


@pytest.mark.parametrize("column", [[1.0, None, 2.0], [[1], [1, 2], [1]]])
def test_gaps_in_a_standard_field_are_refused(column):
    with pytest.raises(TypeError, match="`action` must hold numbers of one shape"):
        datasets.load(pa.table({"obs": [0, 1, 2], "action": column}), ends="truncated")


def test_tensors_and_categories():
    table = pa.table({"obs": pa.FixedShapeTensorArray.from_numpy_ndarray(GRIDS)})
    table = table.append_column("episode", pa.array(list("aabb")).dictionary_encode())
    np.testing.assert_equal(datasets.load(table, ends="truncated")["next_obs"], GRIDS[1::2])


@pytest.mark.parametrize("form", FILES)
def test_a_cut_off_file_is_named(tmp_path, form):
    path = FILES[form](pa.Table.from_pylist(ROWS), tmp_path / "cut")
    path.write_bytes(path.read_bytes()[:-99])
    with pytest.raises(ValueError, match="cut is cut off"):
        datasets.load(path)


@pytest.mark.parametrize("form", FILES)
def test_the_limit_counts_what_is_decompressed(tmp_path, form):
    wide = np.zeros((4, 10**5)).tolist()
    image = encoded(np.zeros((999, 999), np.uint8))
    table = pa.table({"obs": [0, 1, 2, 3], "wide": wide, "image": [image] * 4})
    path, options = FILES[form](table, tmp_path / "data"), {"ends": "truncated", "max_bytes": 10**6}
    for kept, dropped in (("wide", "image"), ("image", "wide")):
        with pytest.raises(ValueError, match=f"`{kept}`.*`max_bytes=1_000_000`.*'{kept}': None"):
            datasets.load(path, rename={dropped: None}, **options)
    assert len(datasets.load(path, rename={"wide": None, "image": None}, **options)["obs"]) == 3


def test_bad_images_are_named():
    good = encoded(PIXELS[0])
    for other, words in [
        (encoded(PIXELS[0, :1]), "images in `obs` differ in size or mode, first at row 1"),
        (good | {"bytes": good["bytes"][:50]}, "An image in `obs` is cut off"),
    ]:
        with pytest.raises(ValueError, match=words):
            datasets.load({"obs": [good, other]}, ends="truncated")


@pytest.mark.parametrize("more", [{}, {"rewards": 0.0}, {"masks": 1.0}])
@pytest.mark.parametrize("shape", [(3,), (2,), (1, 5), (3, 3)])
@pytest.mark.parametrize("is_in_order", [True, False])
def test_a_list_of_steps(more, shape, is_in_order):
    obs = np.random.default_rng(0).normal(size=(8, *shape))
    now, after = (obs[:4], obs[1:5]) if is_in_order else (obs[:4], obs[4:])
    rows = [
        {"observations": {"state": now[t]}, "next_observations": {"state": after[t]}}
        | {"actions": np.full(3, t), "dones": t == 3}
        | more
        for t in range(4)
    ]
    steps = datasets.load(rows, ends="truncated")
    np.testing.assert_equal([steps["obs"]["state"], steps["next_obs"]["state"]], [now, after])
    assert steps["action"][:, 0].tolist() == [0, 1, 2, 3]


def test_dicts_that_could_be_steps_or_episodes():
    rows = [{"obs": [0.0, 1.0], "action": [5.0, 6.0]}, {"obs": [10.0, 11.0], "action": [7.0, 8.0]}]
    with pytest.raises(ValueError, match=r"one dict of lists.*`rename=\{'obs': 'obs'\}`"):
        datasets.load(rows, ends="truncated")
    assert shown(datasets.load(rows, ends="truncated", rename={"obs": "obs"})) == "0>1X 10>11X"
    columns = {name: [row[name] for row in rows] for name in rows[0]}
    assert datasets.load(columns, ends="truncated")["next_obs"].tolist() == [[10, 11]]


@pytest.mark.parametrize(("obs", "action"), [((3, 8, 8), (2,)), ((1, 5), (1, 2))])
def test_steps_whose_shapes_would_fit_an_episode_are_refused(obs, action):
    with pytest.raises(ValueError, match="could be one step"):
        datasets.load([{"obs": np.ones(obs), "action": np.ones(action), "done": False}] * 4)


def test_steps_whose_observations_a_format_names():
    rows = [{"observation.x": [t, t], "action": [1.0, 2.0], "episode_index": 0} for t in range(3)]
    with pytest.raises(ValueError, match="could be one step"):
        datasets.load(rows)
    steps = datasets.load([row | {"next.reward": 1.0} for row in rows])
    assert steps["next_obs"]["x"].tolist() == [[1, 1], [2, 2]]


def test_episodes_of_one_length_are_not_steps():
    obs = {"goal": np.ones(4), "x": np.arange(4.0)}
    rows = {
        "obs": {k: x[:-1] for k, x in obs.items()},
        "next_obs": {k: x[1:] for k, x in obs.items()},
    }
    rows |= {"action": np.ones((3, 2)), "terminated": True}
    assert datasets.load([rows] * 2)["obs"]["x"].tolist() == [0, 1, 2] * 2
    with pytest.raises(ValueError, match=r"needs a row for each step.*'reward': \(\)"):
        datasets.load([rows | {"reward": 3.0}] * 2)


@pytest.mark.parametrize("form", [pd.DataFrame, pa.table])
@pytest.mark.parametrize("name", ["TimeLimit.truncated", "is_first", "episode_id"])
def test_a_marker_with_gaps_is_refused(form, name):
    with pytest.raises(ValueError, match=f"`{name}` doesn't fit.*no NaN"):
        datasets.load(
            form({"obs": [0, 1], "terminated": [0, 1], name: [None, 1]}), ends="terminated"
        )


def episode(start):
    return {"obs": [start, start + 1], "action": [1], "terminated": [True]}


@pytest.mark.parametrize("group", ["run_{}", "Episode {}", "seed_0/{}", "task/demo_{}/steps"])
def test_numbered_groups(group):
    assert shown(datasets.load({group.format(n): episode(n) for n in (10, 2)})) == "2>3T 10>11T"


def test_nested_folders_and_any_suffix_of_hdf5(tmp_path):
    for number, name in enumerate(["ep_0.h5", "ep_1.hdf", "ep_2/log.HDF5", "ep_10/log.h5"]):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        with h5py.File(tmp_path / name, "w") as file:
            file.update(episode(10 * number))
    (tmp_path / "ep_0.json").touch()
    (tmp_path / "ep_2/loop").symlink_to(tmp_path)
    assert datasets.load(tmp_path)["obs"].tolist() == [0, 10, 20, 30]
    assert [x["obs"].item() for x in datasets.stream(tmp_path, progress=False)] == [0, 10, 20, 30]
    (tmp_path / "ep_4").mkdir()
    for name in ("ep_4/obs.npy", "ep_3.pkl"):
        (tmp_path / name).touch()
        with pytest.raises(ValueError, match=f"{name} is numbered like the data"):
            datasets.load(tmp_path)


def test_videos_are_left_out_with_one_warning(tmp_path):
    for number in range(2):
        np.savez(tmp_path / f"ep_{number}.npz", **episode(number))
        (tmp_path / f"videos/camera_{number}").mkdir(parents=True)
        (tmp_path / f"videos/camera_{number}/ep_0.mp4").touch()
    for load in (datasets.load, lambda folder: list(datasets.stream(folder, progress=False))):
        with pytest.warns(UserWarning, match=r"Left out `\*\.mp4` \(videos\)") as caught:
            load(tmp_path)
        assert len(caught) == 1


def test_one_parquet_file_shows_a_progress_bar(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(progress, "_LEAST_FOR_A_BAR", 1)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    datasets.load(as_parquet(pa.Table.from_pylist(ROWS), tmp_path / "data.parquet"))
    assert "Loading" in capsys.readouterr().err
