"""Dopamine's logs, against what Dopamine's own sampler returned and against a model of its ring."""

import gzip
import io
import json
import pathlib
import pickle
import shutil
import tracemalloc

import jax
import numpy as np
import pytest
from helpers import everything

import jaxreplay
from jaxreplay import datasets

LOGS = pathlib.Path(__file__).parents[1] / "data" / "dopamine_logs"


def save(directory, name, array):
    with gzip.open(directory / f"{name}_ckpt.0.gz", "wb", compresslevel=1) as file:
        np.save(file, array)


def log(directory, episodes, capacity, stack=4, *, lists_ends=True, final=False):
    """Logs episodes as Dopamine does. Each is its frames, and "T", "X" or "" for its end."""
    rows, ends = [], set()
    for frames, end in episodes:
        rows += [(0, False)] * (stack - 1)
        for i, frame in enumerate(frames, 1):
            is_end = i == len(frames) and end != ""
            (ends.add if is_end else ends.discard)(np.int64(len(rows) % capacity))
            rows.append((frame, is_end and end == "T"))
    ring = np.full((capacity, 2), 77, np.uint8)
    for i, row in enumerate(rows):
        ring[i % capacity] = row
    save(directory, "$store$_observation", ring[:, :1])
    save(directory, "$store$_action", ring[:, 0].astype(np.int32))
    save(directory, "$store$_reward", ring[:, 0] / np.float32(2))
    save(directory, "$store$_terminal", ring[:, 1])
    save(directory, "add_count", np.array(len(rows) % capacity if final else len(rows)))
    save(directory, "invalid_range", np.arange(len(rows) - 1, len(rows) + stack) % capacity)
    if lists_ends:
        (directory / "episode_end_indices_ckpt.0.gz").write_bytes(gzip.compress(pickle.dumps(ends)))
    return len(rows)


def summary(steps):
    fields = (
        steps["obs"][:, :, 0],
        steps["next_obs"][:, :, 0],
        steps["terminated"],
        steps["truncated"],
    )
    return list(zip(*(field.tolist() for field in fields), strict=True))


def modelled(episodes, stack, first_row=0):
    """The steps whose frames all lie at or after `first_row` of the log."""
    steps, row = [], 0
    for frames, end in episodes:
        padded = [0] * (stack - 1) + frames + [0]
        usable = len(frames) - (end != "T")
        for i in range(usable):
            # One row of padding is enough to show that the episode begins there.
            if row + i >= first_row or row + stack - 2 >= first_row:
                last = i == usable - 1
                stacks = (padded[i : i + stack], padded[i + 1 : i + 1 + stack])
                steps.append((*stacks, last and end == "T", last and end != "T"))
        row += stack - 1 + len(frames)
    return steps


@pytest.mark.parametrize(("suffix", "newest_is_over"), [(0, False), (1, True)])
def test_steps_match_dopamines_sampler(suffix, newest_is_over):
    reference = json.loads((LOGS / f"transitions_{suffix}.json").read_text())
    expected = sorted(reference["expected"], key=lambda entry: entry["t"])
    steps = datasets.load_dopamine(LOGS, suffix)
    assert steps.keys() == {
        "obs",
        "next_obs",
        "action",
        "reward",
        "terminated",
        "truncated",
        "prob",
    }
    # Dopamine holds back its newest step even if that ended an episode.
    assert len(steps["obs"]) == len(expected) + newest_is_over
    assert np.flatnonzero(steps["truncated"]).tolist() == [len(expected) - 1] * (not newest_is_over)

    buffer = jaxreplay.Buffer(
        64,
        view=jaxreplay.Transitions(),
        codecs={"obs": jaxreplay.FrameStack(4, episode_length=2)},
    )
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    assert buffer.stats(state)["unshared_steps"] == 0
    data = everything(buffer, state).data
    theirs = {"obs": "state", "next_obs": "next_state", "terminated": "terminal"}
    for name in steps.keys() - {"truncated"}:
        wanted = [entry[theirs.get(name, name)] for entry in expected]
        assert data[name][: len(expected)].tolist() == wanted, name


@pytest.mark.parametrize(("stack", "lists_ends"), [(4, True), (4, False), (2, False), (1, True)])
def test_every_position_of_the_cursor(tmp_path, stack, lists_ends):
    lengths, ends, numbers = [5, 1, 6, 1, 2, 7, 4], "TTXXTT", iter(range(1, 99))
    episodes = [([next(numbers) for _ in range(n)], ends[i : i + 1]) for i, n in enumerate(lengths)]
    for capacity in range(6, 50):
        added = log(tmp_path, episodes, capacity, stack, lists_ends=lists_ends)
        steps = datasets.load_dopamine(tmp_path, 0, stack_size=stack)
        assert summary(steps) == modelled(episodes, stack, max(added - capacity, 0)), capacity
        assert steps["action"].tolist() == steps["obs"][:, -1, 0].tolist()


def test_the_final_file_of_a_run_begins_within_an_episode(tmp_path):
    episodes = [(list(range(1, 25)), "T"), ([31, 32], "T")]
    log(tmp_path, episodes, 20, lists_ends=False, final=True)
    assert summary(datasets.load_dopamine(tmp_path, 0)) == modelled(episodes, 4, first_row=20)


@pytest.mark.parametrize(("lists_ends", "black"), [(True, 3), (False, 2), (False, 5)])
def test_black_frames_are_not_padding(tmp_path, lists_ends, black):
    episodes = [([1, *[0] * black, 2], "T"), ([0, 0, 3], "T")]
    log(tmp_path, episodes, 30, lists_ends=lists_ends)
    assert summary(datasets.load_dopamine(tmp_path, 0)) == modelled(episodes, 4)


@pytest.mark.parametrize("stack_size", [1, 2, 6])
def test_a_stack_size_other_than_the_loggers(tmp_path, stack_size):
    episodes = [([1, 2, 3], "T"), ([4, 5, 6], "")]
    log(tmp_path, episodes, 30)
    steps = datasets.load_dopamine(tmp_path, "0", stack_size=stack_size)
    assert summary(steps) == modelled(episodes, stack_size)


@pytest.mark.parametrize("stack_size", [2, 4])
def test_another_stack_size_is_refused_if_no_file_gives_the_loggers(tmp_path, stack_size):
    episodes = [([1, 2], "T"), ([0, 3], "T"), ([4, 5], "T")]
    log(tmp_path, episodes, 30, stack=3)
    (tmp_path / "invalid_range_ckpt.0.gz").unlink()
    with pytest.raises(ValueError, match="its padding fits `stack_size=3`"):
        datasets.load_dopamine(tmp_path, 0, stack_size=stack_size)
    assert summary(datasets.load_dopamine(tmp_path, 0, stack_size=3)) == modelled(episodes, 3)


def test_a_log_without_steps(tmp_path):
    log(tmp_path, [], 8)
    assert datasets.load_dopamine(tmp_path, 0)["obs"].shape == (0, 4, 1)


def test_the_pickle_is_never_run(tmp_path):
    class Trap:
        def __reduce__(self):
            return pathlib.Path.touch, (tmp_path / "ran",)

    logs = shutil.copytree(LOGS, tmp_path / "logs")
    expected, ends = datasets.load_dopamine(LOGS, 1), logs / "episode_end_indices_ckpt.1.gz"
    ends.write_bytes(gzip.compress(pickle.dumps(Trap())))
    np.testing.assert_equal(datasets.load_dopamine(logs, 1), expected)
    assert not (tmp_path / "ran").exists()
    ends.write_bytes(b"junk")
    with pytest.raises(ValueError, match=r"episode_end_indices.*damaged"):
        datasets.load_dopamine(logs, 1)


def test_the_newer_orbax_logs_are_named_as_such(tmp_path):
    (tmp_path / "3/replay").mkdir(parents=True)
    for call in (lambda: datasets.load_dopamine(tmp_path, 3), lambda: datasets.stream(tmp_path)):
        with pytest.raises(FileNotFoundError, match=r"Orbax.*legacy `\$store\$` logs"):
            call()


@pytest.fixture(scope="module")
def million(tmp_path_factory):
    """One open episode of a million frames, whose first pixel counts from 1 to 251 in turn."""
    directory, size = tmp_path_factory.mktemp("million"), 1_000_000
    frames = np.zeros((size, 10, 10), np.uint8)
    frames[3:, 0, 0] = np.arange(size - 3) % 251 + 1
    save(directory, "$store$_observation", frames)
    for name in ("action", "reward", "terminal"):
        save(directory, f"$store$_{name}", np.zeros(size, np.uint8))
    save(directory, "add_count", np.array(size))
    tracemalloc.start()
    steps = datasets.load_dopamine(directory, 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return steps, peak / frames.nbytes


def test_a_million_frames_load_without_their_stacks(million):
    steps, copies = million
    assert copies < 2.5  # All the stacks would be 8.
    assert steps["obs"].shape == (999_996, 4, 10, 10)
    chunk, mask = next(datasets.chunks(steps, 3))
    assert mask.all()
    assert chunk["obs"][:, :, 0, 0].tolist() == [[0, 0, 0, 1], [0, 0, 1, 2], [0, 1, 2, 3]]
    assert steps["next_obs"][-1, -1, 0, 0] == 999_996 % 251 + 1


def test_stacks_built_on_demand_index_as_an_array_does(monkeypatch):
    built = datasets.load_dopamine(LOGS, 1)
    monkeypatch.setattr("jaxreplay._src.datasets.stacks._LARGEST_BUILT", 0)
    steps, ix = datasets.load_dopamine(LOGS, 1), np.s_
    assert not isinstance(steps["obs"], np.ndarray)
    keys = [0, -1, ix[2:9:3], ix[:, -1], ix[..., 0], ix[[3, 1], :, [0, 1]], ix[1, :, [0, 1]], ()]
    for key in [*keys, [], np.array([[1, 2], [0, 0]]), built["terminated"], None]:
        np.testing.assert_array_equal(steps["obs"][key], built["obs"][key], strict=True)
    assert (steps["obs"] == built["obs"]).all()
    buffer = jaxreplay.Buffer(32)
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    np.testing.assert_equal(everything(buffer, state).data, built)


def test_bad_files_are_named(tmp_path):
    logs = shutil.copytree(LOGS, tmp_path / "logs")
    with pytest.raises(FileNotFoundError, match=r"ckpt\.7\.gz is missing.*it has 0, 1"):
        datasets.load_dopamine(logs, 7)
    save(logs, "$store$_prob", np.zeros(5))
    with pytest.raises(ValueError, match=r"prob_ckpt\.0\.gz has shape \(5,\)"):
        datasets.load_dopamine(logs, 0)

    path = logs / "$store$_observation_ckpt.1.gz"
    data = path.read_bytes()
    for cut in (b"", data[:20], data[:-40], data[:-4], gzip.compress(gzip.decompress(data)[:-1])):
        path.write_bytes(cut)
        with pytest.raises(ValueError, match=r"observation_ckpt\.1\.gz is cut off"):
            datasets.load_dopamine(logs, 1)

    header = io.BytesIO()
    claim = {"descr": "|u1", "fortran_order": False, "shape": (10**12, 84, 84)}
    np.lib.format.write_array_header_1_0(header, claim)
    path.write_bytes(gzip.compress(header.getvalue()))
    with pytest.raises(ValueError, match=r"observation_ckpt\.1\.gz claims shape.*`max_bytes"):
        datasets.load_dopamine(logs, 1)
