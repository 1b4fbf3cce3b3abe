"""Vaults that Flashbax writes come back as the steps that were added."""

import json
import shutil
import subprocess
import sys
from typing import NamedTuple

import chex
import flashbax
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flashbax.buffers.trajectory_buffer import TrajectoryBufferState
from flashbax.vault import Vault
from helpers import everything

import jaxreplay
from jaxreplay import datasets

X = np.arange(12, dtype=np.float32).reshape(4, 3)  # 4 steps of 3 envs.


class Pair(NamedTuple):
    a: object
    b: object


@chex.dataclass
class Record:
    a: object
    b: object


def written(steps, directory, **options):
    """A Vault with `steps`, from a buffer whose last slot is still empty."""
    stored = jax.tree.map(lambda x: np.concatenate([x, x[:1]]).swapaxes(0, 1), steps)
    vault = Vault("vault", stored, rel_dir=str(directory), vault_uid="1", **options)
    length = len(jax.tree.leaves(steps)[0])
    vault.write(TrajectoryBufferState(experience=stored, current_index=length, is_full=False))
    return directory / "vault/1"


def assert_same(loaded, expected):
    assert jax.tree.structure(loaded) == jax.tree.structure(expected)
    for ours, theirs in zip(jax.tree.leaves(loaded), jax.tree.leaves(expected), strict=True):
        assert (type(ours), ours.dtype, ours.shape) == (np.ndarray, theirs.dtype, theirs.shape)
        assert ours.tobytes() == theirs.tobytes()


DTYPES = {name: X.astype(name) for name in ("bool", "uint8", "int32", "float16")}
DTYPES["bfloat16"] = X.astype(jnp.bfloat16)
ODD_KEYS = {"a.b": X, "c/d": X + 1, "θ": {"0": X + 2}}


@pytest.mark.parametrize(
    ("steps", "expected"),
    [
        (DTYPES, DTYPES),
        (ODD_KEYS, ODD_KEYS),
        (Pair(X, Record(a=X + 1, b=X + 2)), {"a": X, "b": {"a": X + 1, "b": X + 2}}),
        ({"a": [{"p": X}, {"q": X + 1}]}, {"a": {"0": {"p": X}, "1": {"q": X + 1}}}),
        (X, X),
    ],
    ids=["dtypes", "keys", "classes", "list", "one array"],
)
def test_structures(tmp_path, steps, expected):
    assert_same(datasets.load_vault(written(steps, tmp_path)), expected)


@pytest.mark.parametrize("compression", [{"id": "zstd"}, {"id": "blosc"}, {"id": "bz2"}])
def test_compression_and_the_users_metadata(tmp_path, compression):
    directory = written({"x": X}, tmp_path, compression=compression, metadata={"env": "toy"})
    moved = shutil.move(directory, tmp_path / "50% of run #1?")
    assert_same(datasets.load_vault(str(moved)), {"x": X})


def test_a_buffer_that_wraps_between_writes(tmp_path):
    t = np.arange(11, dtype=np.float32)[:, None] + np.float32([0, 100])
    steps = {"obs": t, "next_obs": t + 1, "reward": t * 0 + 1, "terminated": t % 100 == 10}
    steps["truncated"] = t % 100 == 4
    theirs = flashbax.make_trajectory_buffer(2, 1, 1, 1, 1, max_length_time_axis=4)
    state, add = theirs.init(jax.tree.map(lambda x: x[0, 0], steps)), jax.jit(theirs.add)
    vault = Vault("vault", state.experience, rel_dir=str(tmp_path), vault_uid="1")
    assert_same(datasets.load_vault(tmp_path / "vault/1"), jax.tree.map(lambda x: x[:0], steps))
    for i in range(11):
        state = add(state, {name: x[i, :, None] for name, x in steps.items()})
        if i % 3 == 1:
            vault.write(state)
    loaded = datasets.load_vault(tmp_path / "vault/1")
    assert_same(loaded, steps)

    buffer = jaxreplay.Buffer(32, num_envs=2, view=jaxreplay.Transitions(2, discount=1.0))
    ours = buffer.init(jax.tree.map(lambda x: x[0, 0], loaded))
    for chunk, mask in datasets.chunks(loaded, 4):
        ours = buffer.extend(ours, chunk, mask=np.broadcast_to(mask[:, None], (4, 2)))
    items = everything(buffer, ours).data
    returns = dict(zip(items["obs"].tolist(), items["reward"].tolist(), strict=True))
    assert returns == {env + i: 1 if i in (4, 10) else 2 for env in (0, 100) for i in range(11)}


def test_open_episodes_do_not_run_into_the_next_steps(tmp_path):
    obs = np.float32([[0, 10], [1, 11]])
    steps = {"obs": obs, "next_obs": obs + 1, "reward": obs * 0}
    steps |= {"terminated": obs == 11, "truncated": obs < 0}
    loaded = datasets.load_vault(written(steps, tmp_path))
    assert loaded["truncated"].tolist() == [[False, False], [True, False]]

    buffer = jaxreplay.Buffer(16, num_envs=2, view=jaxreplay.Transitions(2))
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0, 0], loaded)), loaded)
    state = buffer.extend(state, steps | {"obs": obs + 100, "next_obs": obs + 101})
    items = everything(buffer, state).data
    assert items["next_obs"][items["obs"] < 100].tolist() == [2, 2, 12, 12]


def test_og_marl_has_a_flag_for_each_agent(tmp_path):
    agents = np.ones((4, 1, 2), np.float32)
    obs = np.float32([0, 1, 10, 11])[:, None, None] * agents
    steps = {"observations": obs[..., None], "rewards": agents, "infos": {"state": obs}}
    steps |= {"terminals": (obs == 1) * agents, "truncations": (obs == 11) * agents}
    loaded = datasets.load_vault(written(steps, tmp_path))
    assert_same(loaded, steps)

    env = jax.tree.map(lambda x: x[:, 0], loaded)
    env |= {name: env[name].all(-1) for name in ("terminals", "truncations")}
    assert datasets.load(env)["next_obs"][:, 0, 0].tolist() == [1, 1, 11]


def test_steps_without_next_observations_go_straight_into_a_buffer(tmp_path):
    steps = {"obs": X, "reward": X * 0 + 1, "done": X >= 9}
    loaded = datasets.load_vault(written(steps, tmp_path))
    fields = jaxreplay.Fields(next_obs=None, terminated="done", truncated=None)
    buffer = jaxreplay.Buffer(24, num_envs=3, fields=fields, view=jaxreplay.Transitions(1))
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0, 0], loaded)), loaded)
    batch = everything(buffer, state)
    following = dict(zip(batch.data["obs"].tolist(), batch.next["obs"].tolist(), strict=True))
    assert following == {i: i + 3 if i < 9 else 0 for i in range(12)}


def test_the_limit_covers_all_fields_together(tmp_path):
    directory = written({"a": X, "b": X}, tmp_path)
    assert_same(datasets.load_vault(directory, max_bytes=96), {"a": X, "b": X})
    with pytest.raises(ValueError, match=r"`b` in .* claims shape \(4, 3\).*`max_bytes=95`"):
        datasets.load_vault(directory, max_bytes=95)


def test_the_wrong_folder_or_loader_names_the_right_one(tmp_path):
    directory = written({"x": X}, tmp_path)
    for above in (tmp_path, directory.parent):
        with pytest.raises(FileNotFoundError, match=f"there is {directory}"):
            datasets.load_vault(above)
    with pytest.raises(FileNotFoundError, match="rel_dir/vault_name/vault_uid"):
        datasets.load_vault(tmp_path / "missing")
    for loader in (datasets.load, datasets.stream):
        for folder in (directory, directory.parent):
            with pytest.raises(ValueError, match=rf"load_vault\('{directory}'\)"):
                loader(folder)


def test_the_shapes_in_the_metadata_are_not_evaluated(tmp_path):
    directory = written({"x": X}, tmp_path)
    metadata = json.loads((directory / "metadata.json").read_text())
    metadata["structure_shape"]["x"] = f"open({str(tmp_path / 'ran')!r}, 'w')"
    (directory / "metadata.json").write_text(json.dumps(metadata))
    assert_same(datasets.load_vault(directory), {"x": X})
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"version": 1.2, "structure_sh', r"metadata\.json is cut off"),
        ('{"version": 2.0, "structure_shape": {"x": "(3, 5)"}}', "a Vault of version 1"),
        ('{"dataset_id": "toy"}', "a Vault of version 1"),
        ('{"version": 1.2, "structure_shape": {"y": "(3, 5)"}}', r"1 is cut off.*y\./\.zarray"),
    ],
)
def test_bad_metadata(tmp_path, text, words):
    directory = written({"x": X}, tmp_path)
    (directory / "metadata.json").write_text(text)
    with pytest.raises(ValueError, match=words):
        datasets.load_vault(directory)


def test_cut_off_data_is_not_read_as_zeros(tmp_path):
    noise = np.random.default_rng(0).random((4, 3, 500), np.float32)
    directory = written({"x": noise}, tmp_path)
    largest = max((directory / "d").iterdir(), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:100])
    with pytest.raises(ValueError, match="is cut off or damaged"):
        datasets.load_vault(directory)


@pytest.mark.slow
def test_flashbax_is_not_needed(tmp_path):
    code = "import sys; sys.modules['flashbax'] = None; from jaxreplay import datasets;"
    code += "print(datasets.load_vault(sys.argv[1])['x'].sum())"
    command = [sys.executable, "-c", code, written({"x": X}, tmp_path)]
    assert subprocess.check_output(command, text=True) == "66.0\n"
