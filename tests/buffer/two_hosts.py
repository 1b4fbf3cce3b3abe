"""One of two hosts that fit a slope from a sharded buffer, save it, and resume."""

import sys

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp

import jaxreplay


def main(address, path, process_id):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        num_processes=2,
        process_id=int(process_id),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    mesh, example = jax.make_mesh((4,), ("data",)), {"x": 0.0, "y": 0.0}
    buffer = jaxreplay.Buffer(64, num_envs=4, sampler=jaxreplay.Prioritized())
    buffer = jaxreplay.Sharded(buffer, mesh, "data")

    def train_step(carry, key):
        state, slope = carry
        x = jax.random.normal(key, (4,))
        state = buffer.add(state, {"x": x, "y": 3 * x})
        batch = buffer.sample(state, key, 16)
        error = slope * batch.data["x"] - batch.data["y"]
        slope -= 0.3 * jnp.mean(batch.weight * error * batch.data["x"])
        return (buffer.update_priorities(state, batch.index, error), slope), slope

    @jax.jit
    def train(state, slope, seed):
        return jax.lax.scan(train_step, (state, slope), jax.random.split(jax.random.key(seed), 20))

    with jax.set_mesh(mesh):
        (state, slope), _ = train(buffer.init(example), jnp.float32(0), 0)
        jaxreplay.save(path, buffer, state)
        _, unbroken = train(state, slope, 1)
        _, resumed = train(
            jaxreplay.restore(path, buffer, example, continue_episodes=True), slope, 1
        )
    np.testing.assert_array_equal(resumed, unbroken)

    with ocp.CheckpointManager(f"{path}-orbax") as manager:
        manager.save(0, args=jaxreplay.orbax.Save(buffer, state))
        manager.wait_until_finished()
        wanted = jaxreplay.orbax.Restore(buffer, example, continue_episodes=True)
        state = manager.restore(0, args=wanted)
    with jax.set_mesh(mesh):
        np.testing.assert_array_equal(train(state, slope, 1)[1], unbroken)
    print(f"resumed exactly; slope {np.asarray(resumed)[-1]:.1f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
