"""A cluster job: trains three seeds, saving now and then, and resumes from its latest checkpoint.

python seeds_job.py DIRECTORY [SAVE_TO_BE_KILLED_IN]
"""

import functools
import hashlib
import os
import signal
import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import jaxreplay

NUM_ENVS, NUM_CHUNKS = 4, 5
BUFFER = jaxreplay.Buffer(
    120,
    num_envs=NUM_ENVS,
    view=jaxreplay.Transitions(3, history=2),
    sampler=jaxreplay.Prioritized(),
)
EXAMPLE = {"obs": 0.0, "next_obs": 0.0, "reward": 0.0, "terminated": False, "truncated": False}


def train_step(carry, _):
    """A random walk, whose value is learned as a linear function of its last two positions."""
    run, state = carry
    key, walk_key, sample_key = jax.random.split(run["key"], 3)
    obs = run["obs"]
    moved = obs + jax.random.normal(walk_key, obs.shape)
    ends = {"terminated": moved > 3, "truncated": moved < -3}
    state = BUFFER.add(state, {"obs": obs, "next_obs": moved, "reward": jnp.sin(moved), **ends})
    batch, weights = BUFFER.sample(state, sample_key, 8), run["weights"]
    target = batch.data["reward"] + batch.discount * (batch.data["next_obs"] @ weights)
    error = target - batch.data["obs"] @ weights
    weights += 0.003 * (batch.weight * error) @ batch.data["obs"]
    run = {"key": key, "obs": jnp.where(abs(moved) > 3, 0, moved), "weights": weights}
    return (run, BUFFER.update_priorities(state, batch.index, error)), None


@functools.partial(jax.jit, donate_argnums=(0, 1))
@jax.vmap
def train(run, state):
    return jax.lax.scan(train_step, (run, state), length=17)[0]


def die_at_the_second_file():
    """The agent and the buffer's first file are on their way to the disk by then."""

    def watch(event, args):
        if event == "open" and "chunk-0" in str(args[0]):
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)


def main(directory, fatal_save=-1):
    keys = jax.vmap(jax.random.PRNGKey)(jnp.arange(3))
    run = {"key": keys, "obs": jnp.zeros((3, NUM_ENVS)), "weights": jnp.zeros((3, 2))}
    with ocp.CheckpointManager(
        directory, options=ocp.CheckpointManagerOptions(max_to_keep=1)
    ) as manager:
        if done := manager.latest_step() or 0:
            replay = jaxreplay.orbax.Restore(BUFFER, EXAMPLE, continue_episodes=True)
            wanted = ocp.args.Composite(agent=ocp.args.StandardRestore(run), replay=replay)
            restored = manager.restore(done, args=wanted)
            run, states = restored["agent"], restored["replay"]
        else:
            states = jax.vmap(lambda _: BUFFER.init(EXAMPLE))(keys)
        print("from", done, flush=True)
        for chunk in range(done + 1, NUM_CHUNKS + 1):
            run, states = train(run, states)
            if chunk == int(fatal_save):
                die_at_the_second_file()
            agent, replay = ocp.args.StandardSave(run), jaxreplay.orbax.Save(BUFFER, states)
            manager.save(chunk, args=ocp.args.Composite(agent=agent, replay=replay))
    batches = jax.vmap(lambda state, key: BUFFER.sample(state, key, 500))(states, run["key"])
    assert batches.valid.all()
    assert len(np.unique(run["weights"])) == 6
    bits = b"".join(np.asarray(leaf).tobytes() for leaf in jax.tree.leaves((run, batches)))
    print(hashlib.sha256(bits).hexdigest())


if __name__ == "__main__":
    main(*sys.argv[1:])
