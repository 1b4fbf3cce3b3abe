"""Saving and restoring: exact resumes, stored fixtures, damage, mismatches and killed saves."""

import collections
import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import EXAMPLE, Case, Harness
from helpers import KEY, assert_same, everything, fast_for_every, step

import jaxreplay
from jaxreplay import Buffer, FrameStack, Prioritized, Stateful, Transitions, restore, save

FIXTURES = Path(__file__).parent / "data/checkpoints"
CASES = [
    Case("3-step", "max", "chain", 3),
    Case("episodes", "max", "shared", overwrite=False),
    Case("cross-stride", "uniform", "cast"),
]
NAMES = ["extend", "update", "write_back", "pop", "add", "add", "update"]


def play(harness, first_seed):
    for seed, name in enumerate(NAMES, first_seed):
        harness.call(
            {"name": name, "seed": seed, "kept": 0.8, "ends": 0.2, "breaks": 0.1, "options": True}
        )
    return harness


def played(case):
    return play(Harness(case, origin=2**32 - 5), 0)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("jaxreplay._src.checkpoint.api._SMALLEST_CHUNK", 1)
    monkeypatch.setattr("jaxreplay._src.checkpoint.api._NUM_CHUNKS", 3)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("case", fast_for_every(3, CASES), ids=str)
def test_a_resumed_run_draws_what_the_unbroken_one_does(case, tmp_path):
    unbroken, resumed = played(case), played(case)
    save(tmp_path, resumed.buffer, resumed.state)
    resumed.state = restore(tmp_path, resumed.buffer, EXAMPLE)
    for seed in (10, 20):
        resumed.check(seed)
        assert_same(
            *(each.buffer.sample(each.state, KEY, 6, beta=0.5) for each in (resumed, unbroken))
        )
        play(unbroken, seed)
        play(resumed, seed)


@pytest.mark.parametrize("version", [1])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_files_of_every_format_version_open(case, version):
    """The files were saved from `played(case)`, and must never be made again."""
    path = FIXTURES / f"v{version}" / str(case)
    assert json.loads((path / "jaxreplay.json").read_text())["version"] == version
    harness = played(case)
    harness.state = restore(path, harness.buffer, EXAMPLE)
    harness.check(0)
    play(harness, 10).check(0)


@pytest.mark.slow
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_committed_file_passes_through_every_platforms_form(case, use_form, tmp_path):
    path = FIXTURES / "v1" / str(case)
    harness = played(case)
    for i, form in enumerate(["gpu", "tpu", "cpu"]):
        use_form(form)
        harness.state = restore(path, harness.buffer, EXAMPLE)
        assert harness.state.ring.platform.name == form
        harness.check(0)
        play(harness, 10 * i + 10).check(0)
        save(path := tmp_path / form, harness.buffer, harness.state)


@pytest.mark.parametrize("case", [Case("3-step", "max", "frames"), CASES[2]], ids=str)
def test_restoring_into_a_larger_capacity(case, tmp_path):
    harness = played(case)
    save(tmp_path, harness.buffer, harness.state)
    harness.case = dataclasses.replace(case, length=12)
    harness.buffer, harness.model.length = harness.case.buffer(), 12
    harness.state = restore(tmp_path, harness.buffer, EXAMPLE)
    harness.check(0)
    play(harness, 10).check(0)


def test_restoring_twice_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    buffer = Buffer(4)
    unbroken = state = buffer.extend(buffer.init(0), [1, 2])
    for _ in range(2):
        save("relative/path", buffer, state)
        state = restore("relative/path", buffer, 0)
    state, unbroken = buffer.add(state, 3), buffer.add(unbroken, 3)
    assert everything(buffer, state).data.tolist() == [1, 2, 3]
    assert_same(buffer.sample(state, KEY, 9), buffer.sample(unbroken, KEY, 9))
    assert len(list((tmp_path / "relative/path").iterdir())) == 2


def test_other_files_in_the_directory_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "generation-7").mkdir()
    buffer = Buffer(4)
    save("~", buffer, buffer.add(buffer.init(0), 5))
    assert (tmp_path / "generation-7").exists()
    assert everything(buffer, restore(tmp_path, buffer, 0)).data.tolist() == [5]


def test_fields_are_found_by_name_in_any_container(tmp_path):
    pair = collections.namedtuple("Pair", ["b", "a"])
    buffer = Buffer(4, codecs={"obs": jaxreplay.SharedNext()})

    def moving(kind, x):
        return {"obs": kind(a=x, b=[-x, 0.5]), "next_obs": kind(a=x + 1, b=[-x - 1, 0.5])}

    save(tmp_path, buffer, buffer.add(buffer.init(moving(dict, 0)), moving(dict, 1)))
    state = buffer.add(restore(tmp_path, buffer, moving(pair, 0)), moving(pair, 2))
    assert everything(buffer, state).data["next_obs"].a.tolist() == [2, 3]
    assert buffer.stats(state)["unshared_steps"] == 0


@pytest.mark.usefixtures("form")
def test_an_empty_buffer_and_odd_fields(tmp_path):
    example = {
        "a/b": jnp.bfloat16(1.5),
        "a": {"b": np.zeros(0)},
        "key": KEY,
        "z": 1j,
        "flag": np.ones(2, bool),
    }
    buffer = Buffer(4)
    save(tmp_path, buffer, buffer.init(example))
    state = buffer.add(restore(tmp_path, buffer, example), example)
    save(tmp_path, buffer, state)
    assert_same(
        buffer.sample(restore(tmp_path, buffer, example), KEY, 1), buffer.sample(state, KEY, 1)
    )


def test_stateful_resumes_its_draws_and_its_limit(tmp_path):
    buffer = Buffer(50, sampler=Prioritized())
    replay = Stateful(buffer, buffer.init(0), seed=3, samples_per_step=1)
    replay.extend(np.arange(30))
    replay.sample(10)
    replay.save(tmp_path)
    resumed = Stateful.restore(tmp_path, buffer, 0, samples_per_step=1)
    assert_same(resumed.sample(20), replay.sample(20))
    assert_same(resumed.epoch(9, 0), replay.epoch(9, 0))
    with pytest.raises(RuntimeError, match="allows 0 more"):
        resumed.sample(1)


def test_frames_stay_shared_on_disk_and_no_chunk_is_large(tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(0, 256, (3004, 64, 64), np.uint8)
    stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, 0), -1, 1)
    buffer = Buffer(3000, codecs={"obs": FrameStack(4)})
    example = {"obs": stacks[0], "next_obs": stacks[0]}
    state = buffer.extend(buffer.init(example), {"obs": stacks[:-1], "next_obs": stacks[1:]})

    in_use, write_group = [], jaxreplay._src.checkpoint.files.write_group

    def watching(*args):
        in_use.append(sum(array.nbytes for array in jax.live_arrays()))
        write_group(*args)

    monkeypatch.setattr("jaxreplay._src.checkpoint.files.write_group", watching)
    monkeypatch.setattr("jaxreplay._src.checkpoint.api._SMALLEST_CHUNK", 2**20)
    save(tmp_path, buffer, state)
    assert max(in_use) - in_use[0] < frames.nbytes / 10
    assert (
        sum(path.stat().st_size for path in tmp_path.rglob("*") if path.is_file())
        < 1.1 * frames.nbytes
    )
    batch = everything(buffer, restore(tmp_path, buffer, example))
    assert_same(batch.data["next_obs"], stacks[1:])


SAVED = Buffer(8, num_envs=2, view=Transitions(2), sampler=Prioritized())


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    path = tmp_path_factory.mktemp("checkpoint")
    steps = jax.tree.map(lambda x: np.broadcast_to(x, (3, 2)), step())
    save(
        path, SAVED, SAVED.extend(SAVED.init(step()), steps | {"obs": np.arange(6.0).reshape(3, 2)})
    )
    return path


@pytest.fixture
def copy(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


@pytest.mark.parametrize(
    ("changes", "example", "words"),
    [
        ({"capacity": 6}, step(), "`capacity` is 8 in the file and 6 here"),
        ({"num_envs": 1}, step(), "`num_envs` is 2"),
        ({"view": Transitions(3)}, step(), "`view.n_step` is 2 in the file and 3 here"),
        ({"sampler": jaxreplay.Uniform()}, step(), "`sampler` is Prioritized.*Uniform"),
        ({"sampler": Prioritized(0.5)}, step(), "`alpha` is 0.6 in the file and 0.5 here"),
        ({"sampler": Prioritized(initial=2)}, step(), "'max' in the file and a number here"),
        ({"codecs": {"obs": jaxreplay.SharedNext()}}, step(), "`codecs`"),
        ({}, step(action=0), r"`action` is absent in the file and int32\[\] here"),
        ({}, step() | {"obs": np.zeros(2)}, r"`obs` is float32\[\] in the file and float32\[2\]"),
    ],
)
def test_a_mismatch_is_named(original, changes, example, words):
    with pytest.raises(ValueError, match=words):
        restore(original, dataclasses.replace(SAVED, **changes), example)


def test_newer_missing_and_edited_manifests(copy):
    manifest = copy / "jaxreplay.json"
    text = manifest.read_text()
    for edited, words in [
        (text.replace('"version": 1', '"version": 2'), "version 2, from a newer jaxreplay"),
        (text.replace('"num_chunks": 1', '"num_chunks": 0'), "damaged.*checksum"),
        (text[:50], "damaged.*jaxreplay.json"),
    ]:
        manifest.write_text(edited)
        with pytest.raises(ValueError, match=words):
            restore(copy, SAVED, step())
    manifest.unlink()
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        restore(copy, SAVED, step())


@pytest.mark.parametrize("damage", ["flip", "cut", "remove"])
def test_damaged_arrays_are_never_restored(copy, damage):
    chunk = next(copy.glob("*generation-*/chunk-0"))
    for path in [path for path in chunk.rglob("d/*") if path.is_file()]:
        data = bytearray(path.read_bytes())
        data[len(data) // 2] ^= 1
        path.write_bytes(data[: len(data) // 2] if damage == "cut" else data)
    if damage == "remove":
        shutil.rmtree(chunk)
    with pytest.raises(ValueError, match=r"damaged.*chunk-0"):
        restore(copy, SAVED, step())


def test_arrays_that_orbax_reads_happily_are_still_checked(copy):
    from orbax.checkpoint import v1

    chunk = next(copy.glob("*generation-*/chunk-0"))
    tree = v1.load(chunk)
    shutil.rmtree(chunk)
    v1.save(chunk, tree | {"array1": tree["array1"] + 1})
    with pytest.raises(ValueError, match="chunk-0 does not match its checksum"):
        restore(copy, SAVED, step())


SAVER = """
import os, shutil, signal, sys
import jaxreplay
from jaxreplay._src.checkpoint import files

path, moment = sys.argv[1:]
buffer = jaxreplay.Buffer(4)
die = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
if moment == "between groups":
    write_group = files.write_group
    files.write_group = lambda *args: (write_group(*args), die())
elif moment == "before the commit":
    replace = os.replace
    os.replace = lambda a, b: die() if str(b).endswith(files.MANIFEST) else replace(a, b)
else:
    remove, is_old = shutil.rmtree, lambda path: "generation" in os.path.basename(path)
    shutil.rmtree = lambda path, *a, **k: die() if is_old(path) else remove(path, *a, **k)
jaxreplay.save(path, buffer, buffer.add(buffer.init(0), 2))
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "expected"),
    [("between groups", 1), ("before the commit", 1), ("before the clean-up", 2)],
)
def test_a_killed_save_leaves_a_whole_checkpoint(moment, expected, tmp_path):
    buffer = Buffer(4)
    save(tmp_path, buffer, buffer.add(buffer.init(0), 1))
    saver = subprocess.run(
        [sys.executable, "-c", SAVER, tmp_path, moment], timeout=300, check=False
    )
    assert saver.returncode == -signal.SIGKILL
    assert everything(buffer, restore(tmp_path, buffer, 0)).data.tolist() == [expected]

    (tmp_path / "notes.txt").write_text("mine")
    save(tmp_path, buffer, buffer.add(buffer.init(0), 3))
    assert everything(buffer, restore(tmp_path, buffer, 0)).data.tolist() == [3]
    assert len(os.listdir(tmp_path)) == 3
