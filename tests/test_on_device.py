"""States in a GPU's layout, on JAX's default device. Under `--device gpu`, that is a real GPU."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint.test_checkpoint import play
from contract import EXAMPLE, Case, Harness, on_host
from helpers import KEY, assert_same, devices_of, index, rows, stack
from stateful.test_stateful import Pure

from jaxreplay import Buffer, Stateful, restore

pytestmark = pytest.mark.slow

CASE = Case("3-step", "max", num_envs=3)
CALL = {"kept": 0.8, "ends": 0.2, "breaks": 0.1, "options": True}


@pytest.fixture(autouse=True)
def _gpus_layout(optimizing_compiler, use_layout):
    use_layout("gpu")


def test_vmap_over_seeds():
    buffer, harnesses = CASE.buffer(), [Harness(CASE) for _ in range(3)]
    randoms = [np.random.default_rng(seed) for seed in range(3)]

    @functools.partial(jax.jit, donate_argnums=0)
    @jax.vmap
    def cycle(state, row, key):
        step, options = row
        state = buffer.add(state, step, **options)
        batch = buffer.sample(state, key, 6, beta=0.5)
        return buffer.update_priorities(state, batch.index, batch.data["id"] % 5), batch

    states = jax.vmap(lambda _: buffer.init(EXAMPLE))(np.arange(3))
    for keys in jax.random.split(KEY, (30, 3)):
        row = stack([x.row(random, CALL) for x, random in zip(harnesses, randoms, strict=True)])
        states, batches = cycle(states, row, keys)
        for seed, harness in enumerate(harnesses):
            batch = rows(on_host(batches), seed)
            assert batch.valid.tolist() == [bool(harness.model.drawable())] * 6
            harness.check_rows(batch, harness.model.possible_draws)
            harness.check_chances(batch, harness.chances(), beta=0.5)
            harness.model.update(harness.pairs(batch), batch.data["id"] % 5, batch.valid)
    assert devices_of(states) == {jax.devices()[0]}


def test_an_array_above_2_to_the_31_elements():
    length, width, chunk = 45_000, 4 * 84 * 84, 500
    buffer = Buffer(2 * length, num_envs=2)

    def frames(env, t):
        """Bytes that differ from step to step, and within one."""
        number = (2 * t + env).astype(np.uint32)[..., None] + 1
        odd = (2 * np.arange(width, dtype=np.uint32) + 1) * np.uint32(2_654_435_761)
        return (number * odd >> 24).astype(np.uint8)

    @functools.partial(jax.jit, donate_argnums=0)
    def extend(state, first):
        return buffer.extend(state, frames(jnp.arange(2), first + jnp.arange(chunk)[:, None]))

    state = buffer.init(np.zeros(width, np.uint8))
    assert max(leaf.size for leaf in jax.tree.leaves(state)) > 2**31
    for first in range(0, length + 2 * chunk, chunk):
        state = extend(state, first)

    # The oldest and the newest steps, and those at both ends of each ring.
    t = np.tile([2 * chunk, length - 1, length, length + 2 * chunk - 1], 2)
    edges = buffer.get(state, index(t, np.repeat([0, 1], 4)))
    for batch in on_host([edges, buffer.sample(state, KEY, 512)]):
        assert batch.valid.all()
        np.testing.assert_array_equal(batch.data, frames(batch.index.env, batch.index.t))


def test_a_stateful_and_its_checkpoint(tmp_path):
    harness, buffer = Harness(CASE), CASE.buffer()
    harness.buffer = driver = Pure(buffer, harness.state)
    play(harness, 0).check_get()
    driver.replay.save(tmp_path)

    unbroken, driver.replay = (
        driver.replay,
        Stateful.restore(tmp_path, buffer, EXAMPLE, continue_episodes=True, check_steps=False),
    )
    batch = driver.replay.sample(6)
    assert_same(batch, unbroken.sample(6))
    assert devices_of([batch, driver.replay.state, unbroken.state]) == {jax.devices()[0]}
    play(harness, 10).check_get()
    driver.replay.save(tmp_path)

    cpu = jax.devices("cpu")[-1]
    harness.buffer, harness.state = (
        buffer,
        restore(tmp_path, buffer, EXAMPLE, device=cpu, continue_episodes=True),
    )
    assert devices_of(harness.state) == {cpu}
    harness.check_get()
    harness.check_counts()
