"""What a checkpoint keeps: exact resumes, other buffers that can take it over, and mismatches."""

import collections
import dataclasses
import shutil
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import EXAMPLE, Case, Harness
from helpers import KEY, assert_same, enable_x64, everything, index, step

import jaxreplay
from jaxreplay import Buffer, FrameStack, Prioritized, Stateful, Transitions, restore, save
from jaxreplay._src.checkpoint import groups, stacks

FIXTURES = Path(__file__).parents[1] / "data/checkpoints"
CASES = [
    Case("3-step", "max", "chain", 3),
    Case("episodes", "max", "shared", overwrite=False),
    Case("cross-stride", "uniform", "cast"),
]
NAMES = ["extend", "update", "write_back", "pop", "add", "add", "update"]


def play(harness, first_seed, **more):
    for seed, name in enumerate(NAMES, first_seed):
        rates = {"kept": 0.8, "ends": 0.2, "breaks": 0.1}
        harness.call({"name": name, "seed": seed, "options": True} | rates | more)
    return harness


def played(case):
    """The run that the committed files hold, in which no masked-out step ends an episode."""
    return play(Harness(case, origin=2**32 - 5), 0, skips_no_end=True)


@pytest.fixture
def small_chunks(monkeypatch):
    monkeypatch.setattr("jaxreplay._src.checkpoint.api._SMALLEST_CHUNK", 1)
    monkeypatch.setattr("jaxreplay._src.checkpoint.api._NUM_CHUNKS", 3)


@pytest.mark.usefixtures("small_chunks")
@pytest.mark.slow_after_first
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_resumed_run_draws_what_the_unbroken_one_does(case, tmp_path):
    unbroken, resumed = played(case), played(case)
    save(tmp_path, resumed.buffer, resumed.state)
    resumed.state = restore(tmp_path, resumed.buffer, EXAMPLE, continue_episodes=True)
    for seed in (10, 20):
        resumed.check(seed)
        assert_same(
            *(each.buffer.sample(each.state, KEY, 6, beta=0.5) for each in (resumed, unbroken))
        )
        play(unbroken, seed)
        play(resumed, seed)


@pytest.mark.slow
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_committed_file_passes_through_every_platforms_layout(case, use_layout, tmp_path):
    path = FIXTURES / "v1" / str(case)
    harness = played(case)
    for i, layout in enumerate(["gpu", "tpu", "cpu"]):
        use_layout(layout)
        harness.state = restore(path, harness.buffer, EXAMPLE, continue_episodes=True)
        assert harness.state.ring.platform.name == layout
        harness.check(0)
        play(harness, 10 * i + 10).check(0)
        save(path := tmp_path / layout, harness.buffer, harness.state)


@pytest.mark.slow
@pytest.mark.parametrize("case", [Case("3-step", "max", "frames"), CASES[2]], ids=str)
def test_restoring_into_a_larger_capacity(case, tmp_path):
    harness = played(case)
    save(tmp_path, harness.buffer, harness.state)
    harness.case = dataclasses.replace(case, length=12)
    harness.buffer, harness.model.length = harness.case.buffer(), 12
    harness.state = restore(tmp_path, harness.buffer, EXAMPLE, continue_episodes=True)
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
    assert len(list((tmp_path / "relative/path").glob("*generation*"))) == 1


def test_a_new_item_gets_the_largest_priority_from_before_the_save(tmp_path):
    buffer = Buffer(2, sampler=Prioritized(1.0, eps=0.0))
    save(tmp_path, buffer, buffer.extend(buffer.init(0), [0, 1, 2], priority=[6.0, 1.0, 2.0]))
    state = buffer.add(restore(tmp_path, buffer, 0), 3)
    np.testing.assert_allclose(buffer.get(state, index([2, 3])).probability, [2 / 8, 6 / 8], 1e-6)


def test_other_files_in_the_directory_stay(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "generation-7").mkdir()
    buffer = Buffer(4)
    save("~", buffer, buffer.add(buffer.init(0), 5))
    assert (tmp_path / "generation-7").exists()
    assert everything(buffer, restore(tmp_path, buffer, 0)).data.tolist() == [5]


@pytest.mark.slow
def test_fields_are_found_by_name_in_any_container(tmp_path):
    pair = collections.namedtuple("Pair", ["b", "a"])
    buffer = Buffer(4, codecs={"obs": jaxreplay.SharedNext()})

    def moving(kind, x):
        return {"obs": kind(a=x, b=[-x, 0.5]), "next_obs": kind(a=x + 1, b=[-x - 1, 0.5])}

    save(tmp_path, buffer, buffer.add(buffer.init(moving(dict, 0)), moving(dict, 1)))
    state = buffer.add(restore(tmp_path, buffer, moving(pair, 0)), moving(pair, 2))
    assert everything(buffer, state).data["next_obs"].a.tolist() == [2, 3]
    assert buffer.stats(state)["unshared_steps"] == 0


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("layout")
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


@pytest.mark.slow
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


@pytest.mark.slow
def test_frames_stay_shared_on_disk_and_no_chunk_is_large(tmp_path, monkeypatch):
    frames = np.random.default_rng(0).integers(0, 256, (3004, 64, 64), np.uint8)
    stacks = np.moveaxis(np.lib.stride_tricks.sliding_window_view(frames, 4, 0), -1, 1)
    buffer = Buffer(3000, codecs={"obs": FrameStack(4)})
    example = {"obs": stacks[0], "next_obs": stacks[0]}
    state = buffer.extend(buffer.init(example), {"obs": stacks[:-1], "next_obs": stacks[1:]})

    in_use, write_group = [], groups.write

    def watching(*args):
        in_use.append(sum(array.nbytes for array in jax.live_arrays()))
        write_group(*args)

    monkeypatch.setattr(groups, "write", watching)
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
        (text.replace('"version": 2', '"version": 3'), "version 3, from a newer jaxreplay"),
        (text.replace('"num_chunks": 1', '"num_chunks": 0'), "damaged.*checksum"),
        (text[:50], "damaged.*jaxreplay.json"),
    ]:
        manifest.write_text(edited)
        with pytest.raises(ValueError, match=words):
            restore(copy, SAVED, step())
    manifest.unlink()
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        restore(copy, SAVED, step())


@pytest.mark.slow
@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize("x64_later", [False, True])
def test_64_bit_mode_may_differ(x64, x64_later, tmp_path):
    buffer = Buffer(4, sampler=Prioritized(1.0, eps=0.0))
    with enable_x64(x64):
        state = buffer.extend(buffer.init(np.float32(0)), np.float32([7, 8]), priority=[1, 3])
        save(tmp_path, buffer, state)
    with enable_x64(x64_later):
        batch = everything(buffer, restore(tmp_path, buffer, np.float32(0)))
    assert (batch.data.tolist(), batch.probability.tolist()) == ([7, 8], [0.25, 0.75])


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("layout")
def test_a_state_on_the_host_can_be_saved(tmp_path):
    buffer = Buffer(4, sampler=Prioritized())
    save(tmp_path, buffer, jax.device_get(buffer.extend(buffer.init(0), [7, 8])))
    assert everything(buffer, restore(tmp_path, buffer, 0)).data.tolist() == [7, 8]


def test_a_file_that_lacks_a_counter_and_a_setting_gets_their_defaults(tmp_path, monkeypatch):
    buffer = Buffer(4, sampler=Prioritized())
    state = buffer.update_priorities(buffer.extend(buffer.init(0), [7, 8]), index([9]), [1])
    with monkeypatch.context() as older:
        head = stacks.head_of

        def without_counter(*args):
            arrays, oldest = head(*args)
            return {name: x for name, x in arrays.items() if name != "dropped_steps"}, oldest

        older.setattr(stacks, "head_of", without_counter)
        older.setattr(Prioritized, "_saved_as", "Prioritized initial")
        save(tmp_path, buffer, state)
    assert "stratified" not in (tmp_path / "jaxreplay.json").read_text()
    state = restore(tmp_path, buffer, 0)
    assert (buffer.stats(state)["dropped_steps"], buffer.stats(state)["stale_updates"]) == (0, 1)
    assert everything(buffer, state).data.tolist() == [7, 8]
    with pytest.raises(ValueError, match=r"`sampler\.stratified` is False in the file"):
        restore(tmp_path, Buffer(4, sampler=Prioritized(stratified=True)), 0)


def test_every_option_and_its_static_settings_have_names_in_files():
    exported = (getattr(jaxreplay, name) for name in jaxreplay.__all__)
    not_settings = (jaxreplay.Batch, jaxreplay.Index, jaxreplay.State)
    not_settings += (jaxreplay.Mixture, jaxreplay.Sharded)
    options = {c for c in exported if dataclasses.is_dataclass(c) and c not in not_settings}
    functions = {"encode", "decode", "reward_fn"}
    for option in options:
        kind, *names = vars(option)["_saved_as"].split()
        assert kind == option.__name__
        static = {f.name for f in dataclasses.fields(option) if f.metadata.get("static")}
        assert static - functions <= set(names)


@pytest.mark.slow
@pytest.mark.parametrize("is_terminal", [False, True])
def test_a_terminal_gets_a_progress_bar(is_terminal, tmp_path, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)
    monkeypatch.setattr(sys.stderr, "isatty", lambda: is_terminal)
    small, large = np.zeros(1, np.uint8), np.zeros(2**23, np.uint8)
    buffer = Buffer(4)
    for example in (small, large):
        save(tmp_path, buffer, buffer.extend(buffer.init(example), np.stack([example] * 4)))
        restore(tmp_path, buffer, example)
        shown = capsys.readouterr().err
        assert ("Saving" in shown) == ("Restoring" in shown) == (is_terminal and example is large)


@pytest.mark.slow
def test_only_the_settings_of_a_subclass_are_compared(tmp_path):
    class Mine(Buffer):
        pass

    save(tmp_path, Mine(4), Mine(4).extend(Mine(4).init(0), [7, 8]))
    assert everything(Mine(8), restore(tmp_path, Mine(8), 0)).data.tolist() == [7, 8]
