"""The examples' targets stay right in an env that both terminates and has a time limit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, index, stack

import jaxreplay
from jaxreplay.examples import actors, dqn, recurrent, sac

pytestmark = pytest.mark.slow


def summing_network(params, state, obs, remember):
    """Every action's value is `params` times the sum of the observations that it remembers."""
    state = jnp.where(remember, state, 0.0) + obs
    return state, jnp.full(recurrent.DOORS, params * state)


def test_the_recurrent_agent_bootstraps_from_the_final_observation(monkeypatch):
    monkeypatch.setattr(recurrent, "forward", summing_network)
    monkeypatch.setattr(recurrent, "BURN_IN", 1)
    steps = {
        "state": np.float32([1000, 0, 0, 0, 0, 0, 0]),
        "obs": np.float32([1, 2, 3, 10, 20, 100, 200]),
        "next_obs": np.float32([2, 3, 4, 20, 30, 200, 300]),
        "action": np.zeros(7, np.int32),
        "reward": np.float32([0, 1, 2, 4, 8, 16, 32]),
        "terminated": np.arange(7) == 4,
        "truncated": np.arange(7) == 2,
    }
    buffer = jaxreplay.Buffer(8, view=jaxreplay.Sequences(7, start_fields=("state",)))
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    batch = buffer.get(state, index([0]))

    # The online network's values are 0, so the errors are the targets.
    g, at_limit, at_end = 0.99, 1 + 2 + 3 + 4, 100 + 200 + 300
    targets = [1 + g * 2 + g**2 * at_limit, 2 + g * at_limit, 4 + g * 8, 8]
    targets += [16 + g * 32 + g**2 * at_end, 32 + g * at_end]
    np.testing.assert_allclose(recurrent.td_errors(0.0, 1.0, True, batch), [targets], 1e-6)


def test_the_recurrent_agent_stores_the_observation_that_it_sees_next():
    params, episode, steps = recurrent.start(KEY).params, recurrent.reset(KEY), []
    act = jax.jit(recurrent.act)
    for key in jax.random.split(KEY, int(episode.length)):
        episode, step = act(params, True, 0.0, episode, key)
        steps.append(step)
    steps = stack(steps)
    np.testing.assert_array_equal(steps["next_obs"][:-1], steps["obs"][1:])
    assert steps["terminated"][-1]
    assert not steps["next_obs"][-1].any()  # After a reset it would name a door.


def test_dqn_stores_the_final_observation_at_the_time_limit():
    moving = dqn.Episode(jnp.float32([1, 2, 0, 0]), jnp.int32(dqn.TIME_LIMIT - 1))
    episode, step = dqn.act(dqn.start(KEY).params, 0.0, moving, KEY)
    assert (step["terminated"], step["truncated"], episode.time) == (False, True, 0)
    assert step["next_obs"][0] == pytest.approx(1 + 2 * 0.02)


@pytest.mark.parametrize("terminates", [False, True])
def test_sac_bootstraps_only_at_the_time_limit(monkeypatch, terminates):
    monkeypatch.setattr(sac.env, "terminal", lambda *_: terminates)
    run, time = sac.start(KEY), 5 if terminates else sac.TIME_LIMIT - 1
    upright = sac.Episode(jnp.zeros((sac.NUM_ENVS, 2)), jnp.full(sac.NUM_ENVS, time))
    episodes, steps = jax.vmap(sac.act, (None, 0, None))(run.params.actor, upright, KEY)
    batch = sac.buffer.get(sac.buffer.add(run.replay, steps), index([0]))

    assert batch.valid.all()
    assert not episodes.time.any()
    assert batch.discount[0] == pytest.approx(0 if terminates else 0.98)
    assert batch.data["next_obs"][0, 0] > 0.999  # The cosine of the angle.


def test_an_actor_stores_the_final_observation_at_the_time_limit(monkeypatch):
    make = actors.gymnasium.make
    monkeypatch.setattr(actors.gymnasium, "make", lambda name: make(name, max_episode_steps=3))
    *_, step = actors.episode(np.zeros(actors.NUM_PARAMS), 0.0, np.random.default_rng(0))
    assert (step["terminated"], step["truncated"]) == (False, True)
    assert step["next_obs"][0] == pytest.approx(step["obs"][0] + step["obs"][1] * 0.02)
