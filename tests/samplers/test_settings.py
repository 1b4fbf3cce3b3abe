"""A sampler's settings take effect, or are refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, episodes, filled, index, needs_meshes

from jaxreplay import (
    Buffer,
    Episodes,
    Mixture,
    Prioritized,
    Sharded,
    Stateful,
    Steps,
    Transitions,
    restore,
    save,
)

ALPHAS, FIRST_OF_1_AND_9 = jnp.array([0, 0.5, 1]), [0.5, 0.25, 0.1]


def buffer_with(alpha, eps=0.0, **options):
    return Buffer(8, sampler=Prioritized(alpha, eps=eps), **options)


def holding(buffer, state):
    return buffer.extend(state, [0, 1], priority=[1.0, 9.0])


def first_probability(buffer, state):
    return buffer.get(state, index([0])).probability[0]


@pytest.mark.slow_after_first
def test_an_empty_state_takes_the_alpha_of_the_buffer_that_fills_it(layout):
    empty = buffer_with(1.0, eps=5.0).init(0)

    def run(alpha):
        state = holding(buffer := buffer_with(alpha), empty)
        return first_probability(buffer, state), buffer.stats(state)["alpha_mismatches"]

    probability, mismatches = jax.vmap(run)(ALPHAS)
    np.testing.assert_allclose(probability, FIRST_OF_1_AND_9, 1e-6)
    assert not mismatches.any()


@pytest.mark.slow_after_first
def test_a_filled_state_refuses_another_alpha_or_eps_until_it_is_refreshed(layout):
    state = holding(buffer_with(1.0), buffer_with(1.0).init(0))
    for other in (buffer_with(0.5), buffer_with(1.0, eps=0.1)):
        for method, *args in (
            ("add", 0),
            ("extend", [0]),
            ("sample", KEY, 1),
            ("get", index([0])),
            ("pop",),
            ("update_priorities", index([0]), [1.0]),
        ):
            with pytest.raises(ValueError, match=r"`(alpha=1|eps=0)`.*`state = buffer\.refresh_pr"):
                getattr(other, method)(state, *args)
        with pytest.raises(ValueError, match="refresh_priorities"):
            Mixture({"a": other}).sample({"a": state}, KEY, 1)
    other = buffer_with(0.5)
    np.testing.assert_allclose(
        first_probability(other, other.refresh_priorities(state)), 0.25, 1e-6
    )


@pytest.mark.slow
@pytest.mark.jax_version
def test_a_sweep_over_a_filled_state_is_refused_until_each_run_refreshes_it():
    state = holding(buffer_with(1.0), buffer_with(1.0).init(0))
    with pytest.raises(ValueError, match="refresh_priorities"):
        jax.vmap(lambda alpha: first_probability(buffer_with(alpha), state))(ALPHAS)
    found = jax.vmap(lambda b: first_probability(b, b.refresh_priorities(state)))(
        jax.vmap(buffer_with)(ALPHAS)
    )
    np.testing.assert_allclose(found, FIRST_OF_1_AND_9, 1e-6)


@pytest.mark.slow
def test_inside_jit_another_alpha_is_counted_and_mixes_no_masses():
    buffer = buffer_with(1.0)
    add = jax.jit(lambda state, alpha: buffer_with(alpha).add(state, 2, priority=10.0))
    state = add(add(holding(buffer, buffer.init(0)), 0.5), 1.0)
    assert buffer.stats(state)["alpha_mismatches"] == 1
    np.testing.assert_allclose(first_probability(buffer, state), 1 / 30, 1e-6)


@pytest.mark.slow
def test_annealing_before_the_first_step_lasts():
    buffer = buffer_with(1.0)
    state = holding(buffer, buffer_with(0.5).refresh_priorities(buffer.init(0)))
    np.testing.assert_allclose(first_probability(buffer, state), 0.25, 1e-6)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("own", "given"),
    [(Transitions(2), Transitions(2, discount=0.5)), (Episodes(2),) * 2, (Steps(),) * 2],
)
def test_the_buffers_own_view_is_sampled_by_priority(own, given):
    buffer = buffer_with(1.0, view=own)
    state = filled(buffer, episodes([0], [1]), priority=[1.0, 9.0])
    assert_distributed(buffer.sample(state, KEY, 500, view=given).index.t.tolist(), {0: 1, 1: 9})


def test_items_without_mass_cannot_be_sampled():
    buffer = buffer_with(1.0)
    state = buffer.extend(buffer.init(0), [0, 1], priority=[0.0, 0.0])
    assert not buffer.can_sample(state)
    assert buffer.can_sample(buffer.update_priorities(state, index([0]), [1.0]), 2)


@needs_meshes
@pytest.mark.slow
def test_a_sharded_buffer_can_sample_once_every_device_has_an_item():
    buffer = Sharded(Buffer(8, num_envs=2), jax.make_mesh((2,), ("x",)), "x")
    state = buffer.add(buffer.init(0), [1, 2], mask=[True, False])
    assert not buffer.can_sample(state)
    state = buffer.add(state, [1, 2], mask=[False, True])
    assert [bool(buffer.can_sample(state, n)) for n in (2, 3)] == [True, False]


@pytest.mark.slow
def test_a_mixture_refuses_to_choose_between_two_betas():
    buffers = {name: Buffer(2, sampler=Prioritized(beta=x)) for name, x in [("a", 0.4), ("b", 1)]}
    states = {name: buffer.add(buffer.init(0), 0) for name, buffer in buffers.items()}
    mixture = Mixture(buffers, {"a": 3, "b": 1})
    with pytest.raises(ValueError, match="pass `beta=` to `sample`"):
        mixture.sample(states, KEY, 4)
    weights = sorted(mixture.sample(states, KEY, 4, beta=1.0).weight)
    np.testing.assert_allclose(weights, [1 / 3, 1 / 3, 1 / 3, 1], 1e-6)


@pytest.mark.slow
def test_a_stateful_follows_its_own_alpha_or_refuses_the_state():
    buffer, other = buffer_with(0.5), buffer_with(1.0)
    replay = Stateful(buffer, other.init(0))
    replay.extend([0, 1], priority=[1.0, 9.0])
    np.testing.assert_allclose(replay.get(index([0])).probability, 0.25, 1e-6)
    with pytest.raises(ValueError, match=r"`alpha=1`.*refresh_priorities"):
        Stateful(buffer, holding(other, other.init(0)))


@needs_meshes
@pytest.mark.slow
def test_a_stateful_can_sample_when_its_sample_would_not_raise():
    sharded = Sharded(buffer_with(1.0, num_envs=2), jax.make_mesh((2,), ("x",)), "x")

    def can_sample(replay, priority, mask):
        state = sharded.add(sharded.init(0), [1, 2], priority=priority, mask=mask)
        return Stateful(replay, state if replay is sharded else {"a": state}).can_sample()

    pool, by_shares = Mixture({"a": sharded}), Mixture({"a": sharded}, {"a": 1})
    replays = sharded, by_shares, pool
    assert [can_sample(x, [1.0, 1.0], [True, True]) for x in replays] == [True, True, True]
    assert [can_sample(x, [1.0, 1.0], [True, False]) for x in replays] == [False, False, True]
    assert [can_sample(x, [0.0, 0.0], [True, True]) for x in replays] == [False, False, False]


@pytest.mark.slow
def test_an_empty_state_is_saved_with_the_alpha_of_the_buffer_that_saves_it(tmp_path):
    buffer = buffer_with(0.5)
    save(tmp_path, buffer, buffer_with(1.0).init(0))
    state = holding(buffer, restore(tmp_path, buffer, 0))
    np.testing.assert_allclose(first_probability(buffer, state), 0.25, 1e-6)
