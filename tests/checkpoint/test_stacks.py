"""States that `vmap` has stacked go into one checkpoint, and come back stacked."""

import contextlib
import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import zstandard
from checkpoint.test_checkpoint import CASES, play
from contract import EXAMPLE, Case, Harness
from helpers import KEY, assert_same, everything, index, needs_meshes

from jaxreplay import Buffer, Mixture, Prioritized, Sharded, Stateful, restore, save

VALUES = np.arange(6, dtype=np.int32).reshape(3, 2)


def stacked(buffer, values=VALUES):
    return jax.vmap(lambda row: buffer.extend(buffer.init(0), row))(values)


def part(tree, where):
    return jax.tree.map(lambda leaf: leaf[where], tree)


def test_the_files_have_the_stack_after_the_env_axis(tmp_path):
    """This reads them by their specification, which no later release may change."""
    save(tmp_path, buffer := Buffer(4), stacked(buffer))
    manifest = json.loads((tmp_path / "jaxreplay.json").read_text())
    assert (manifest["version"], manifest["stack"]) == (2, [3])
    assert (name := max(manifest["chunk"]), manifest["chunk"][name]) == (
        "values",
        "uint32[1, 3, 2]",
    )
    file = tmp_path / manifest["generation"] / "chunk-0.envs-0-0.zst"
    assert zstandard.decompress(file.read_bytes()).endswith(VALUES.tobytes())
    states = restore(tmp_path, buffer, 0)
    assert_same(jax.vmap(buffer.get, (0, None))(states, index([0, 1])).data, VALUES)
    with pytest.raises(ValueError, match=r"holds a stack of states.*`jaxreplay\.restore`"):
        Stateful.restore(tmp_path, buffer, 0)
    with pytest.raises(ValueError, match="stack of states is empty"):
        save(tmp_path, buffer, part(states, slice(0)))


@pytest.mark.slow
@pytest.mark.parametrize("continues", [True, False])
@pytest.mark.parametrize(
    ("case", "layout"),
    [*zip(CASES, ["cpu", "gpu", "tpu"], strict=True), (Case("stacks", "max", "compressed"), "cpu")],
    indirect=["layout"],
    ids=str,
)
def test_each_state_goes_on_as_its_list_model_does(case, layout, continues, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxreplay._src.checkpoint.api._SMALLEST_CHUNK", 1)
    runs = [Harness(case), *(play(Harness(case), seed) for seed in range(0, 50, 10))]
    states = jax.tree.map(
        lambda *leaves: jnp.stack(leaves).reshape(2, 3, *leaves[0].shape), *(x.state for x in runs)
    )
    save(tmp_path, buffer := case.buffer(), states)
    states = restore(tmp_path, buffer, EXAMPLE, continue_episodes=continues)
    for where, run in zip(np.ndindex(2, 3), runs, strict=True):
        before, run.state = buffer.sample(run.state, KEY, 6), part(states, where)
        if continues:
            assert_same(buffer.sample(run.state, KEY, 6), before)
        else:
            run.model.truncate([True] * run.num_envs)
        run.check(0)
        play(run, 100).check(0)


@pytest.mark.slow
def test_a_sweep_keeps_each_states_alpha(tmp_path):
    def swept(alpha):
        return Buffer(4, sampler=Prioritized(alpha, eps=0.0))

    buffers = jax.vmap(swept)(jnp.array([0.0, 0.5, 1.0]))
    states = jax.vmap(lambda x: x.extend(x.init(0), [7, 8], priority=[1, 9]))(buffers)
    for given in (swept(0.6), buffers):
        save(tmp_path, given, states)
        restored = restore(tmp_path, given, 0)
        first = jax.vmap(lambda x, state: x.get(state, index([0])).probability)(buffers, restored)
        np.testing.assert_allclose(first.ravel(), [0.5, 0.25, 0.1], 1e-6)
    with pytest.raises(ValueError, match=r"`alpha` is \[0.0, 0.5, 1.0\] in the file"):
        restore(tmp_path, swept(jnp.array([0.0, 0.5, 0.9])), 0)
    with pytest.raises(
        ValueError, match=r"`sampler.alpha` has shape \(2,\), and the stack .* \(3,\)"
    ):
        restore(tmp_path, swept(jnp.ones(2)), 0)


@pytest.mark.slow
def test_a_mixture_of_a_stack_and_a_shared_state_into_a_smaller_capacity(tmp_path):
    buffer, device = Buffer(4), jax.devices()[-1]
    states = {"demos": part(stacked(buffer), 0), "online": jax.device_get(stacked(buffer))}
    save(tmp_path, Mixture(dict.fromkeys(states, buffer)), states)
    small = dataclasses.replace(buffer, capacity=1)
    mixture = Mixture({"demos": buffer, "online": small})
    states = restore(tmp_path, mixture, 0, keep_newest=True, device=device)
    assert everything(buffer, states["demos"]).data.tolist() == [0, 1]
    online = jax.vmap(small.get, (0, None))(states["online"], index([1]))
    assert (online.data.tolist(), online.data.devices()) == ([[1], [3], [5]], {device})


@needs_meshes
@pytest.mark.slow
@pytest.mark.parametrize("axes", ["Auto", "Explicit"])
@pytest.mark.parametrize("is_set", [False, True])
def test_on_a_mesh(axes, is_set, tmp_path):
    mesh = jax.make_mesh((2,), ("x",), (getattr(jax.sharding.AxisType, axes),))
    plain = Buffer(8, num_envs=2, sampler=Prioritized())
    values = np.arange(8, dtype=np.int32).reshape(2, 2, 2)
    by_env = Sharded(plain, mesh, "x")
    by_seed = jax.device_put(stacked(plain, values), jax.NamedSharding(mesh, jax.P("x")))
    for buffer, states in [
        (plain, by_seed),
        (by_env, stacked(by_env, values)),
        (by_env, jax.device_get(stacked(by_env, values))),
    ]:
        with jax.set_mesh(mesh) if is_set else contextlib.nullcontext():
            save(tmp_path, buffer, states)
            for other in (plain, by_env):
                read = jax.vmap(other.get, (0, None))
                found = read(restore(tmp_path, other, 0), index([0, 0, 1, 1], [0, 1, 0, 1]))
                assert_same(np.asarray(found.data), values.reshape(2, 4))
