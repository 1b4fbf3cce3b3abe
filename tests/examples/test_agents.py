"""Agents learn from what the buffers give them."""

import functools
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import pytest
from helpers import devices_of

import jaxreplay
from jaxreplay.examples import actors, dqn, recurrent, sac

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("optimizing_compiler")]


@pytest.fixture
def mean_return(monkeypatch, capsys):
    """Runs an example's command line, and gives the number in its last line."""

    def run(example, *arguments):
        monkeypatch.setattr(sys, "argv", [example.__name__, *arguments])
        example.main()
        label, number = capsys.readouterr().out.splitlines()[-1].split(": ")
        assert label == "mean return"
        return float(number)

    return run


def test_dqn_learns_on_the_gpus_layout(mean_return, use_layout):
    use_layout("gpu")
    state = dqn.start(jax.random.key(0)).replay
    assert (state.ring.platform.name, devices_of(state)) == ("gpu", {jax.devices()[0]})
    assert mean_return(dqn) >= 475


def test_dqn_learns_from_actors_in_other_processes(mean_return):
    assert mean_return(actors) >= 475


def test_sac_swings_the_pendulum_up(mean_return):
    assert mean_return(sac, "--seed", "1") > -200


def test_the_recurrent_agent_beats_itself_without_memory(mean_return):
    assert mean_return(recurrent) > 0.95
    # A guess among 4 doors, give or take 4 standard errors of 1000 episodes.
    assert mean_return(recurrent, "--no-memory") == pytest.approx(0.25, abs=0.055)


# Bit flipping (Andrychowicz et al., 2017): each action flips one bit, and the reward is -1 unless
# all the bits then match the goal. Chance hardly ever finds one goal among 2^16.
BITS, NUM_ENVS, ROUNDS, UPDATES, BATCH_SIZE, DISCOUNT = 16, 16, 200, 40, 128, 0.9

network = nn.Sequential([nn.Dense(256), nn.relu, nn.Dense(BITS)])
optimizer = optax.adam(2e-3)


def reward_fn(achieved, desired):
    return jnp.where(jnp.all(achieved == desired), 0.0, -1.0)


def q_values(params, obs):
    bits = jnp.concatenate([obs["achieved_goal"], obs["desired_goal"]], -1)
    return network.apply(params, jnp.where(bits, 1.0, -1.0))


def play(params, explore, key):
    """The `[BITS]` steps of one episode."""

    def flip(obs, inputs):
        time, explores, random_action = inputs
        action = jnp.where(explores, random_action, q_values(params, obs).argmax())
        after = obs | {"achieved_goal": obs["achieved_goal"] ^ (jnp.arange(BITS) == action)}
        reward = reward_fn(after["achieved_goal"], after["desired_goal"])
        step = {"obs": obs, "action": action, "reward": reward, "next_obs": after}
        return after, step | {"truncated": time == BITS - 1}

    start_key, coin_key, action_key = jax.random.split(key, 3)
    bits, goal = jax.random.bernoulli(start_key, shape=(2, BITS))
    coins = jax.random.bernoulli(coin_key, explore, (BITS,))
    inputs = jnp.arange(BITS), coins, jax.random.randint(action_key, (BITS,), 0, BITS)
    return jax.lax.scan(flip, {"achieved_goal": bits, "desired_goal": goal}, inputs)[1]


def play_many(params, explore, key, number):
    return jax.vmap(functools.partial(play, params, explore), out_axes=1)(
        jax.random.split(key, number)
    )


def dqn_loss(params, target_params, batch):
    next_value = q_values(target_params, batch.data["next_obs"]).max(-1)
    target = batch.data["reward"] + batch.discount * jnp.clip(next_value, -1 / (1 - DISCOUNT), 0)
    values = q_values(params, batch.data["obs"])[jnp.arange(BATCH_SIZE), batch.data["action"]]
    return jnp.square(values - target).mean()


@jax.jit
def bit_flipping_success(ratio, key):
    """The share of 500 new goals that a DQN reaches, when a `ratio` of its rows is relabelled."""
    buffer = jaxreplay.Buffer(
        50_000,
        num_envs=NUM_ENVS,
        view=jaxreplay.Hindsight(reward_fn, horizon=BITS, ratio=ratio, discount=DISCOUNT),
        fields=jaxreplay.Fields(terminated=None),
    )

    def play_and_learn(carry, key):
        params, optimizer_state, state = carry
        keys, target_params = jax.random.split(key, UPDATES + 1), params
        state = buffer.extend(state, play_many(params, 0.2, keys[0], NUM_ENVS))

        def update(carry, key):
            params, optimizer_state = carry
            grads = jax.grad(dqn_loss)(params, target_params, buffer.sample(state, key, BATCH_SIZE))
            updates, optimizer_state = optimizer.update(grads, optimizer_state)
            return (optax.apply_updates(params, updates), optimizer_state), None

        return (*jax.lax.scan(update, (params, optimizer_state), keys[1:])[0], state), None

    init_key, train_key, test_key = jax.random.split(key, 3)
    params = network.init(init_key, jnp.zeros(2 * BITS))
    example = jax.tree.map(lambda x: x[0], play(params, 0.0, init_key))
    carry = params, optimizer.init(params), buffer.init(example)
    (params, *_), _ = jax.lax.scan(play_and_learn, carry, jax.random.split(train_key, ROUNDS))
    return (play_many(params, 0.0, test_key, 500)["reward"] == 0).any(0).mean()


def test_hindsight_solves_bit_flipping_where_plain_replay_fails():
    assert bit_flipping_success(0.8, jax.random.key(0)) > 0.9
    assert bit_flipping_success(0.0, jax.random.key(0)) < 0.02
