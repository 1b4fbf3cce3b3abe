"""Data as people save it gives the same steps as clean data."""

import io
import pathlib
import pickle
import subprocess
import sys
import zipfile

import jax
import numpy as np
import pytest
from helpers import everything

import jaxreplay
from jaxreplay import datasets

# Four episodes: terminated, truncated at the limit of 3 steps, terminated at once, and left open.
OBS = np.array([0, 1, 10, 11, 12, 20, 30, 31], np.float32)[:, None] * np.float32([1, -1])
NEXT_OBS = OBS + np.float32([1, -1])
ACTION = np.arange(8, dtype=np.int32)
REWARD = np.arange(8, dtype=np.float32) - 3
TERMINATED = np.array([0, 1, 0, 0, 0, 1, 0, 0], bool)
TIMEOUT = np.array([0, 0, 0, 0, 1, 0, 0, 0], bool)
DONE = TERMINATED | TIMEOUT
IDS = np.array([7, 7, 3, 3, 3, 5, 9, 9])
WITH_FINALS = np.insert(OBS, [2, 5, 6, 8], NEXT_OBS[[1, 4, 5, 7]], axis=0)

BASE = {"obs": OBS, "next_obs": NEXT_OBS, "action": ACTION, "reward": REWARD}
CLEAN = BASE | {"terminated": TERMINATED, "truncated": TIMEOUT}
EXPECTED = CLEAN | {"truncated": np.array([0, 0, 0, 0, 1, 0, 0, 1], bool)}
D4RL = {"observations": OBS, "actions": ACTION, "rewards": REWARD}
D4RL |= {"terminals": TERMINATED, "timeouts": TIMEOUT}

VARIANTS = {
    "clean": (CLEAN, {}),
    "d4rl": (D4RL | {"next_observations": NEXT_OBS}, {}),
    "short names": (
        {"obs": OBS, "nobs": NEXT_OBS, "act": ACTION, "rew": REWARD, "don": DONE},
        {"time_limit": 3},
    ),
    "states": (
        {"State": OBS, "next_state": NEXT_OBS, "Action": ACTION, "reward": REWARD}
        | {"terminations": TERMINATED, "truncations": TIMEOUT},
        {},
    ),
    "numbers as flags": (BASE | {"terminated": TERMINATED * 1.0, "truncated": TIMEOUT * 2}, {}),
    "columns": (CLEAN | {"reward": REWARD[:, None], "terminated": TERMINATED[:, None]}, {}),
    "integer rewards": (CLEAN | {"reward": REWARD.astype(int)}, {}),
    "big-endian, by column": (CLEAN | {"obs": np.asfortranarray(OBS, ">f4")}, {}),
    "done and timeouts": (BASE | {"dones": DONE, "timeouts": TIMEOUT}, {}),
    "done that is terminated": (BASE | {"done": TERMINATED, "truncated": TIMEOUT}, {}),
    "done and terminals": (BASE | {"done": DONE, "terminals": TERMINATED}, {}),
    "ids and terminals": (BASE | {"episode_id": IDS, "terminals": TERMINATED}, {}),
    "ids and timeouts": (BASE | {"episode": IDS, "timeouts": TIMEOUT}, {}),
    "ids and done": (BASE | {"episode": IDS, "don": TERMINATED}, {"ends": "terminated"}),
    "ids alone": (BASE | {"episode": IDS.astype("S1")}, {"time_limit": 3}),
    "no marks at all": (BASE, {"time_limit": 3}),
    "an id used again": (CLEAN | {"episode": np.where(IDS == 5, 7, IDS)}, {}),
    "unrecorded time limits": (BASE | {"terminals": TERMINATED}, {}),
    "final observations": (D4RL | {"observations": WITH_FINALS}, {}),
    "own names": (
        BASE | {"fell": TERMINATED, "late": TIMEOUT, "junk": ACTION},
        {"rename": {"fell": "terminated", "late": "truncated", "junk": None}},
    ),
    "metadata": (CLEAN | {"seed": np.array(3), "metadata/weights": np.zeros((8, 8))}, {}),
}


def as_npz(data, directory):
    np.savez_compressed(directory / "data.npz", **data)
    return directory / "data.npz"


def as_hdf5(data, directory):
    with pytest.importorskip("h5py").File(directory / "data.hdf5", "w") as file:
        file.update(data)
    return str(directory / "data.hdf5")


FORMS = [lambda data, _: data, as_npz, as_hdf5]


def assert_same(steps, expected):
    assert jax.tree.structure(steps) == jax.tree.structure(expected)
    jax.tree.map(lambda a, b: np.testing.assert_array_equal(a, b, strict=True), steps, expected)


@pytest.mark.parametrize("form", FORMS, ids=["dict", "npz", "hdf5"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_variants_give_the_clean_steps(tmp_path, variant, form):
    data, options = VARIANTS[variant]
    before = jax.tree.map(np.copy, data)
    assert_same(datasets.load(form(data, tmp_path), **options), EXPECTED)
    assert_same(data, before)


def test_an_open_npz_file_and_lists_from_a_python_loop(tmp_path):
    with np.load(as_npz(CLEAN, tmp_path)) as file:
        assert_same(datasets.load(file), EXPECTED)
        assert len(file["obs"]) == 8
    lists = {name: list(array) for name, array in CLEAN.items()}
    lists |= {name: [{"x": row} for row in CLEAN[name]] for name in ("obs", "next_obs")}
    assert_same(datasets.load(lists), EXPECTED | {"obs": {"x": OBS}, "next_obs": {"x": NEXT_OBS}})


@pytest.mark.parametrize(
    ("obs", "kept", "truncated"),
    [
        (OBS, [0, 1, 2, 3, 5, 6], [3, 6]),
        (np.concatenate([OBS, NEXT_OBS[-1:]]), [0, 1, 2, 3, 5, 6, 7], [3, 7]),
    ],
)
def test_a_reset_observation_is_never_a_next_one(obs, kept, truncated):
    steps = datasets.load(D4RL | {"observations": obs, "qpos": obs, "prob": REWARD})
    expected = CLEAN | {"qpos": OBS, "prob": REWARD, "truncated": np.isin(range(8), truncated)}
    expected["next_obs"] = np.where(TERMINATED[:, None], OBS, NEXT_OBS)
    assert_same(steps, {name: array[kept] for name, array in expected.items()})


def test_a_truncated_episode_of_one_step_leaves_its_neighbour_alone():
    steps = datasets.load({"obs": [0, 5, 8], "terminals": [1, 0, 1], "timeouts": [0, 1, 0]})
    assert steps["obs"].tolist() == [0, 8]
    assert not steps["truncated"].any()


@pytest.mark.parametrize("form", FORMS, ids=["dict", "npz", "hdf5"])
def test_groups_and_extra_fields(tmp_path, form):
    data = {key: value for key, value in D4RL.items() if key != "observations"}
    data |= {"observations/arm": WITH_FINALS, "infos/qpos": OBS, "state": ACTION}
    with pytest.warns(UserWarning, match=r"Left out `returns` \(float64\[4\]\)"):
        steps = datasets.load(form(data | {"returns": np.zeros(4)}, tmp_path))
    nested = {"obs": {"arm": OBS}, "next_obs": {"arm": NEXT_OBS}, "infos": {"qpos": OBS}}
    assert_same(steps, EXPECTED | nested | {"state": ACTION})


@pytest.mark.parametrize(("ends", "terminated"), [("terminated", [1, 4, 5]), ("truncated", [])])
def test_choosing_what_done_means(ends, terminated):
    steps = datasets.load(BASE | {"done": DONE}, ends=ends)
    assert np.flatnonzero(steps["terminated"]).tolist() == terminated
    assert np.flatnonzero(steps["terminated"] ^ steps["truncated"]).tolist() == [1, 4, 5, 7]


def test_rounding_and_nan_are_not_resets():
    obs = np.array([0.1, np.nan, 0.3, 0.7])
    data = {"obs": obs[:-1], "next_obs": obs[1:].astype(np.float16), "terminals": np.zeros(3)}
    assert datasets.load(data)["truncated"].tolist() == [False, False, True]


def test_no_steps():
    empty = {name: array[:0] for name, array in CLEAN.items()}
    assert_same(datasets.load(empty), empty)
    assert_same(datasets.load({name: array[:0] for name, array in D4RL.items()}), empty)


def test_no_return_spans_two_loads_added_in_chunks():
    steps = datasets.load(CLEAN)
    buffer = jaxreplay.Buffer(32, view=jaxreplay.Transitions(3, discount=1.0))
    state = buffer.init(jax.tree.map(lambda x: x[0], steps))
    for chunk, mask in [*datasets.chunks(steps, 5)] * 2:
        state = buffer.extend(state, chunk, mask=mask)
    assert everything(buffer, state).data["reward"].tolist() == [-5, -2, 0, 1, 1, 2, 7, 4] * 2
    with pytest.raises(ValueError, match="share a time axis"):
        datasets.chunks(steps | {"action": ACTION[1:]}, 5)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (
            BASE | {"done": DONE},
            {},
            r"`done` says where.*ends='terminated'.*time_limit=N.*longest has 3",
        ),
        (BASE | {"episode": IDS}, {}, "`episode` says where episodes end, but not how"),
        (BASE | {"done": DONE}, {"time_limit": 2}, "ends at step 4 has 3 steps"),
        (CLEAN, {"time_limit": 2, "ends": "truncated"}, "Pass only one"),
        (CLEAN, {"ends": "done"}, "`ends` must be 'terminated' or"),
        (BASE | {"finished": DONE}, {}, "Nothing marks episodes' ends.*finished.*rename="),
        ({"pixels": OBS, "done": DONE}, {}, "no observations: it has \\['pixels', 'done'\\]"),
        (D4RL | {"acts": ACTION}, {}, "`actions` and `acts` could both be `action`"),
        (D4RL, {"rename": {"reward": None}}, "Did you mean `rewards`"),
        (CLEAN, {"rename": {"action": "obs"}}, "Two fields would be named `obs`"),
        (CLEAN, {"rename": ["obs"]}, "`rename` must map"),
        (D4RL | {"observations/x": OBS}, {}, "obs` is both an array and the group of `.*obs.x`"),
        (CLEAN | {"reward": REWARD[1:]}, {}, "a row for each step.*'reward': \\(7,"),
        (CLEAN | {"reward": 1.0}, {}, "a row for each step.*'reward': \\(\\)"),
        (D4RL | {"observations": WITH_FINALS[1:]}, {}, "`obs` has 11 rows for 8 steps in 4"),
        (CLEAN | {"next_obs": OBS[:, :1]}, {}, "`obs` and `next_obs` need one shape"),
        (CLEAN | {"terminated": OBS}, {}, r"`terminated` doesn't fit.*\[T\].*list of dicts"),
        (CLEAN | {"truncated": REWARD * np.nan}, {}, "`truncated` doesn't fit.*no NaN"),
        (CLEAN | {"action": [[1], [1, 2]]}, {}, "`action` is not an array"),
    ],
)
def test_unclear_data_is_explained(data, options, message):
    with pytest.raises(ValueError, match=message):
        datasets.load(data, **options)


def test_wrong_types_are_explained():
    with pytest.raises(TypeError, match="`action` must hold numbers"):
        datasets.load(CLEAN | {"action": ["left"] * 8})
    with pytest.raises(TypeError, match="`source` must be a dict"):
        datasets.load([OBS])


def test_nothing_is_unpickled(tmp_path):
    class Trap:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    path = as_npz(CLEAN | {"infos": np.array([Trap()] * 8)}, tmp_path)
    with np.load(path, allow_pickle=True) as file:
        for source in (path, file):
            with pytest.raises(ValueError, match=r"`infos` in .* pickled.*{'infos': None}"):
                datasets.load(source)
    assert_same(datasets.load(path, rename={"infos": None}), EXPECTED)
    path.write_bytes(pickle.dumps(Trap()))
    with pytest.raises(ValueError, match="Pickles are never loaded"):
        datasets.load(path)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("form", [as_npz, as_hdf5])
@pytest.mark.parametrize("share", [0, 0.5, 0.99])
def test_a_cut_off_file_is_named(tmp_path, form, share):
    path = pathlib.Path(form(CLEAN, tmp_path))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(ValueError, match=f"{path.name} is cut off"):
        datasets.load(path)


def test_huge_claims_are_refused(tmp_path):
    header = io.BytesIO()
    claim = {"descr": "<f4", "fortran_order": False, "shape": (2**40, 2**30)}
    np.lib.format.write_array_header_1_0(header, claim)
    with zipfile.ZipFile(tmp_path / "huge.npz", "w") as file:
        file.writestr("obs.npy", header.getvalue())
    with pytest.importorskip("h5py").File(tmp_path / "huge.h5", "w") as file:
        file.create_dataset("obs", (2**40, 2**10), "f4", chunks=(4, 4))
    for name in ("huge.npz", "huge.h5"):
        with pytest.raises(ValueError, match=f"`obs` in .*{name} claims shape .*`max_bytes"):
            datasets.load(tmp_path / name)


def test_the_limit_covers_all_fields_together(tmp_path):
    path, total = as_npz(CLEAN, tmp_path), sum(array.nbytes for array in CLEAN.values())
    assert_same(datasets.load(path, max_bytes=total), EXPECTED)
    with pytest.raises(ValueError, match=f"over `max_bytes={total - 1}`"):
        datasets.load(path, max_bytes=total - 1)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    (tmp_path / "data.h5").touch()
    (tmp_path / "data.parquet").write_bytes(b"PAR1")
    for module in ("h5py", "minari", "pyarrow"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=r"pip install '\.\[hdf5\]'"):
        datasets.load(tmp_path / "data.h5")
    with pytest.raises(ImportError, match=r"pip install '\.\[parquet\]'"):
        datasets.load(tmp_path / "data.parquet")
    with pytest.raises(ImportError, match=r"pip install '\.\[minari\]'"):
        datasets.load_minari("toy/walk-v0")


@pytest.mark.slow
def test_importing_loads_no_optional_library():
    code = "import sys, jaxreplay.datasets; print(*{name.split('.')[0] for name in sys.modules})"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "jaxreplay" in loaded
    assert not {"h5py", "minari", "orbax", "pandas", "PIL", "pyarrow"} & set(loaded)


@pytest.mark.parametrize("terminals", [TERMINATED, DONE], ids=["without limits", "with limits"])
@pytest.mark.parametrize("observations", [{"obs": WITH_FINALS}, {"obs": OBS, "nobs": NEXT_OBS}])
def test_a_time_limit_applies_to_data_that_has_only_terminals(observations, terminals):
    steps = datasets.load(observations | {"terminals": terminals}, time_limit=3)
    np.testing.assert_array_equal(steps["next_obs"], NEXT_OBS)
    np.testing.assert_array_equal(steps["terminated"], TERMINATED)
    assert np.flatnonzero(steps["truncated"]).tolist() == [4, 7]
