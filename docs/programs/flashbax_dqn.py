"""One DQN, with Flashbax and with jaxreplay. The env, the network and the steps are the same.

Call either as `jax.jit(train_with_jaxreplay)(jax.random.key(0))`. As in most Flashbax code, a step
has no next observation. In the port, `n_step=3` gives 3-step returns with no other change.
"""

from typing import NamedTuple

import flashbax
import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
from gymnasium.envs.phys2d.cartpole import CartPoleFunctional, CartPoleParams

import jaxreplay

cartpole, physics = CartPoleFunctional(), CartPoleParams(polemass_length=0.05)
network = nn.Sequential([nn.Dense(64), nn.relu, nn.Dense(64), nn.relu, nn.Dense(2)])
optimizer = optax.adam(optax.linear_schedule(2e-3, 0.0, 5000))


class Step(NamedTuple):
    obs: jax.Array
    action: jax.Array
    reward: jax.Array
    terminated: jax.Array
    truncated: jax.Array


def q_values(params, obs):
    return network.apply(params, obs)


def reset(key):
    return cartpole.initial(key, physics), 0


def act(params, env, key):
    """Takes an epsilon-greedy step in one env, and resets the env if it is done."""
    (obs, time), keys = env, jax.random.split(key, 3)
    greedy = q_values(params, obs).argmax()
    action = jnp.where(
        jax.random.bernoulli(keys[0], 0.1), jax.random.randint(keys[1], (), 0, 2), greedy
    )
    env = cartpole.transition(obs, action, None, physics), time + 1
    fell = cartpole.terminal(env[0], None, physics)
    step = Step(obs, action, jnp.ones(()), fell, ~fell & (env[1] == 500))
    return optax.tree.where(step.terminated | step.truncated, reset(keys[2]), env), step


# Before.
def train_with_flashbax(key):
    buffer = flashbax.make_flat_buffer(50_000, 1000, sample_batch_size=64, add_batch_size=8)

    def loss(params, target_params, batch):
        step, next_obs = batch.experience.first, batch.experience.second.obs
        # After a time limit, `second` is in the next episode, so that pair must not count.
        discount, weight = 0.99 * ~step.terminated, ~step.truncated
        target = step.reward + discount * q_values(target_params, next_obs).max(-1)
        value = q_values(params, step.obs)[jnp.arange(64), step.action]
        return (weight * optax.l2_loss(value, target)).mean()

    def learn(agent, state, key):
        params, target_params, optimizer_state = agent
        batch = buffer.sample(state, key)
        grads = jax.grad(loss)(params, target_params, batch)
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        params = optax.apply_updates(params, updates)
        return params, optax.incremental_update(params, target_params, 0.02), optimizer_state

    def train_step(carry, key):
        (agent, envs, state), keys = carry, jax.random.split(key, 9)
        envs, steps = jax.vmap(act, (None, 0, 0))(agent[0], envs, keys[1:])
        state = buffer.add(state, steps)
        is_ready = buffer.can_sample(state)
        agent = jax.lax.cond(is_ready, lambda: learn(agent, state, keys[0]), lambda: agent)
        return (agent, envs, state), None

    params = network.init(key, jnp.zeros(4))
    agent = params, params, optimizer.init(params)
    envs = jax.vmap(reset)(jax.random.split(key, 8))
    state = buffer.init(act(params, reset(key), key)[1])
    (agent, _, _), _ = jax.lax.scan(train_step, (agent, envs, state), jax.random.split(key, 5000))
    return agent[0]


# After, with the changed lines marked.
def train_with_jaxreplay(key):
    view = jaxreplay.Transitions(discount=0.99)  # changed
    fields = jaxreplay.Fields(next_obs=None)  # changed
    buffer = jaxreplay.Buffer(50_000, num_envs=8, view=view, fields=fields)  # changed

    def loss(params, target_params, batch):
        step, next_obs = batch.data, batch.next["obs"]  # changed
        discount, weight = batch.discount, batch.weight  # changed
        target = step.reward + discount * q_values(target_params, next_obs).max(-1)
        value = q_values(params, step.obs)[jnp.arange(64), step.action]
        return (weight * optax.l2_loss(value, target)).mean()

    def learn(agent, state, key):
        params, target_params, optimizer_state = agent
        batch = buffer.sample(state, key, 64)  # changed
        grads = jax.grad(loss)(params, target_params, batch)
        updates, optimizer_state = optimizer.update(grads, optimizer_state)
        params = optax.apply_updates(params, updates)
        return params, optax.incremental_update(params, target_params, 0.02), optimizer_state

    def train_step(carry, key):
        (agent, envs, state), keys = carry, jax.random.split(key, 9)
        envs, steps = jax.vmap(act, (None, 0, 0))(agent[0], envs, keys[1:])
        state = buffer.add(state, steps)
        is_ready = buffer.can_sample(state, 1000)  # changed
        agent = jax.lax.cond(is_ready, lambda: learn(agent, state, keys[0]), lambda: agent)
        return (agent, envs, state), None

    params = network.init(key, jnp.zeros(4))
    agent = params, params, optimizer.init(params)
    envs = jax.vmap(reset)(jax.random.split(key, 8))
    state = buffer.init(act(params, reset(key), key)[1])
    (agent, _, _), _ = jax.lax.scan(train_step, (agent, envs, state), jax.random.split(key, 5000))
    return agent[0]
