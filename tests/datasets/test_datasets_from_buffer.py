"""`from_buffer` gives back the steps that were added."""

import itertools
from typing import NamedTuple

import gymnasium
import jax
import numpy as np
import pytest
from contract import Case, Harness
from helpers import assert_same, everything, filled, stack, step

from jaxreplay import (
    Archive,
    Buffer,
    Codec,
    Fields,
    Mixture,
    Sharded,
    Stateful,
    Transitions,
    datasets,
)
from jaxreplay.datasets import from_buffer


def test_the_newest_steps_oldest_first():
    buffer = Buffer(3)
    assert from_buffer(buffer, buffer.init({"x": 0}))["x"].shape == (0,)
    state = buffer.extend(buffer.init({"x": 0}), {"x": np.arange(5)})
    assert_same(from_buffer(buffer, state), {"x": np.int32([2, 3, 4])})


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "case",
    [
        Case("3-step", "max", "frames", num_envs=3),
        Case("stacks", "recent", "frames", style="board"),
        Case("episodes", "uniform", "squeezed", num_envs=None),
    ],
    ids=str,
)
def test_they_are_the_list_models_steps(case):
    harness, rates = Harness(case, origin=2**32 - 5), {"kept": 0.8, "ends": 0.2, "breaks": 0.1}
    for seed, name in enumerate(["extend", "add", "truncate", "extend", "pop", "add"]):
        harness.call({"name": name, "seed": seed, "options": True} | rates)
    harness.model.truncate([True] * harness.num_envs)
    by_env = [list(map(harness.model.seen, x.steps[x.oldest :])) for x in harness.model.envs]
    for env, expected in [(None, list(itertools.chain(*by_env))), (len(by_env) - 1, by_env[-1])]:
        found = from_buffer(harness.buffer, harness.state, env=env)
        jax.tree.map(np.testing.assert_array_equal, found, stack(expected))


@pytest.mark.slow
def test_cartpoles_steps_go_into_a_dataframe_and_back_into_a_buffer():
    pandas, env = pytest.importorskip("pandas"), gymnasium.make("CartPole-v1")
    buffer = Buffer(200, view=Transitions(3))
    replay, obs = Stateful(buffer, buffer.init(step())), env.reset(seed=0)[0]
    for t in range(300):
        next_obs, reward, terminated, _, _ = env.step(t % 3 % 2)
        replay.add(step(obs[2], next_obs[2], reward, "T" * terminated))
        obs = env.reset()[0] if terminated else next_obs
    frame = pandas.DataFrame(steps := from_buffer(replay))
    assert (len(frame), frame.reward.mean()) == (200, 1)
    replay.truncate()
    copy = everything(buffer, buffer.extend(buffer.init(step()), steps))
    assert_same(copy.data, everything(buffer, replay.state).data)
    assert len(replay) == 200


class Timestep(NamedTuple):
    observation: np.ndarray
    reward: np.ndarray
    done: np.ndarray


@pytest.mark.slow
def test_names_and_containers_are_an_archives(tmp_path):
    fields = Fields(obs="observation", next_obs=None, terminated="done", truncated=None)
    buffer, example = Buffer(8, num_envs=2, fields=fields), Timestep(0, 0.0, False)
    t = np.arange(6).reshape(3, 2)
    state = buffer.extend(buffer.init(example), Timestep(t, t / 2, t == 2))
    found = from_buffer(buffer, state)
    assert found["obs"].tolist() == [0, 2, 4, 1, 3, 5]
    assert found["truncated"].nonzero()[0].tolist() == [2, 5]
    with Archive(tmp_path) as archive:
        archive.write(buffer, state)
    assert_same(found, datasets.load_archive(tmp_path))
    assert from_buffer(buffer, state, env=0, example=example).done.tolist() == [False, True, False]
    with pytest.raises(ValueError, match="An episode in the buffer is cut off after row 2"):
        from_buffer(buffer, state, example=example)


@pytest.mark.slow
def test_a_sharded_buffer_in_a_mixture_with_more_steps_than_one_read():
    buffer = Sharded(Buffer(20_000, num_envs=2), jax.make_mesh((2,), ("data",)), "data")
    values = np.arange(24_000, dtype=np.int32).reshape(2, -1)
    replay = Stateful(Mixture({"a": buffer}), {"a": buffer.extend(buffer.init(0), values.T)})
    assert_same(from_buffer(replay, source="a"), values[:, 2000:].ravel())


@pytest.mark.slow
def test_it_has_the_steps_that_writers_have_sent():
    with Stateful(buffer := Buffer(4), buffer.init(0)) as replay, replay.writer(0) as writer:
        writer.extend([1, 2])
        assert from_buffer(replay).tolist() == [1, 2]


def test_refusals():
    blown_up = Codec(lambda x: x, lambda x: jax.numpy.full((100, 100), x))
    buffer = Buffer(4, codecs={"obs": blown_up})
    state = filled(buffer, [step()] * 3)
    with pytest.raises(ValueError, match=r"3 steps take 240,018 bytes, over `max_bytes=1_000`"):
        from_buffer(buffer, state, max_bytes=1000)
    with pytest.raises(ValueError, match="`env` must be below 1"):
        from_buffer(buffer, state, env=1)
    with pytest.raises(ValueError, match="`state` must be this buffer's state"):
        from_buffer(buffer)
    with pytest.raises(ValueError, match="call it outside `jit`"):
        jax.jit(lambda state: from_buffer(buffer, state))(state)
    with pytest.raises(ValueError, match="This is a stack of states"):
        from_buffer(buffer, jax.tree.map(lambda x: x[None], state))


def test_an_empty_stateful_has_length_zero_but_is_true():
    replay = Stateful(buffer := Buffer(4), buffer.init(0))
    assert (len(replay), bool(replay)) == (0, True)
    replay.extend(np.arange(6))
    assert len(replay) == 4
