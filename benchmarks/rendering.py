"""Compares storing a simulator's state, and rendering it when sampled, with storing its pixels.

python benchmarks/rendering.py [--capacity N] [--turns N]
"""

import argparse
import functools
import importlib.metadata

import jax
import jax.numpy as jnp
import navix
import numpy as np
from jax.flatten_util import ravel_pytree
from timing import Contender, Race, hardware

import jaxreplay

ENV, NUM_ENVS, BATCH_SIZE, ROLLOUT = "Navix-DoorKey-8x8-v0", 16, 32, 125


def flattened(timestep):
    return ravel_pytree(timestep.state.entities)[0]


def renderer(env, timestep):
    """Only the entities vary in this env. The grid and the sprites come from `timestep`."""
    unflatten = ravel_pytree(timestep.state.entities)[1]
    return lambda flat: env.observation_fn(timestep.state.replace(entities=unflatten(flat)))


def play(env, timesteps, key):
    """Returns the last timesteps, and random steps: as pixels, as states, and with their mask."""

    def one_step(old, action):
        new = jax.vmap(env.step)(old, action)
        step = {"action": action, "reward": new.reward}
        step |= {"terminated": new.is_termination(), "truncated": new.is_truncation()}
        pixels = step | {"obs": old.observation, "next_obs": new.observation}
        states = step | {"obs": jax.vmap(flattened)(old), "next_obs": jax.vmap(flattened)(new)}
        return new, ({"pixels": pixels, "states": states}, ~old.is_done())

    actions = jax.random.randint(key, (ROLLOUT, NUM_ENVS), 0, len(env.action_set))
    return jax.lax.scan(one_step, timesteps, actions)


def filled(capacity):
    """Returns each way of storing the same steps, as a buffer with its state."""
    env = navix.make(ENV, observation_fn=navix.observations.rgb_first_person)
    timesteps = jax.vmap(env.reset)(jax.random.split(jax.random.key(0), NUM_ENVS))
    render = jaxreplay.Codec(lambda flat: flat, renderer(env, env.reset(jax.random.key(0))))
    shared = jaxreplay.SharedNext(episode_length=50)
    ways = {
        "pixels, `SharedNext`": ("pixels", shared),
        "pixels, also `Compressed(8)`": ("pixels", (shared, jaxreplay.Compressed(8))),
        "states, rendered when sampled": ("states", (shared, render)),
    }
    rollout, extend = jax.jit(functools.partial(play, env)), jax.jit(_extend, donate_argnums=1)
    found = {}
    for i in range(capacity // NUM_ENVS // ROLLOUT + 2):
        timesteps, (steps, mask) = rollout(timesteps, jax.random.key(i))
        for name, (kind, codec) in ways.items():
            if name not in found:
                settings = {"view": jaxreplay.Transitions(), "codecs": {"obs": codec}}
                buffer = jaxreplay.Buffer(capacity, num_envs=NUM_ENVS, **settings)
                found[name] = buffer, buffer.init(jax.tree.map(lambda x: x[0, 0], steps[kind]))
            found[name] = found[name][0], extend(*found[name], steps[kind], mask)
    return found


def _extend(buffer, state, steps, mask):
    return buffer.extend(state, steps, mask=mask)


def check(stores):
    """All hold their full capacity, and a key draws the pixels that the env itself gave."""
    batches = [buffer.sample(state, jax.random.key(0), 512) for buffer, state in stores.values()]
    for (buffer, state), batch in zip(stores.values(), batches, strict=True):
        assert buffer.num_items(state) == buffer.capacity, state
        jax.tree.map(np.testing.assert_array_equal, batch.data, batches[0].data)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--capacity", type=int, default=48_000)
    parser.add_argument("--turns", type=int, default=21, help="timings of each contender")
    args = parser.parse_args()
    stores, race = filled(args.capacity), Race(jnp.zeros(100))
    check(stores)
    for name, (buffer, state) in stores.items():

        def cycle(state, _, key, buffer=buffer):
            return state, buffer.sample(state, key, BATCH_SIZE)

        race.enter(name, Contender(state, cycle))
    print(f"{hardware()}; jax {jax.__version__}, navix {importlib.metadata.version('navix')}\n")
    print("| stored as | bytes a step | a batch, µs |\n|---|--:|--:|")
    for name, timing in race.run(args.turns).items():
        print(f"| {name} | {timing.nbytes / args.capacity:,.0f} | {timing.text()} |")


if __name__ == "__main__":
    main()
