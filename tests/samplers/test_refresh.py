"""`refresh_priorities`, against masses worked out in float64."""

import jax
import numpy as np
import pytest
from helpers import KEY, assert_distributed, index

from jaxreplay import Buffer, Prioritized, Stateful, restore, save
from jaxreplay._src.samplers.mass_rule import MassRule

PRIORITIES = np.float32([0, 1e-4, 0.3, 1, 9, 5e3])


def buffer_with(alpha, eps=0.0):
    return Buffer(8, sampler=Prioritized(alpha, eps=eps))


def holding(buffer, priorities):
    return buffer.extend(buffer.init(0), np.arange(len(priorities)), priority=priorities)


def chances(state, number, alpha=1.0, eps=0.0):
    return np.asarray(buffer_with(alpha, eps).get(state, index(range(number))).probability)


def shares(priorities, alpha, eps=0.0):
    masses = (np.float64(priorities) + eps) ** alpha
    return masses / masses.sum()


def test_another_alpha():
    state = buffer_with(0.5).refresh_priorities(holding(buffer_with(1.0), [1.0, 9.0]))
    np.testing.assert_allclose(chances(state, 2), [1 / 4, 3 / 4], 1e-6)


@pytest.mark.parametrize(("stored", "expected"), [([32.0, 2.0], 2), ([32.0, 0.5], 1)])
def test_new_items_get_the_largest_priority_that_is_left(stored, expected):
    buffer = buffer_with(1.0)
    state = buffer.update_priorities(holding(buffer, stored), index([0]), [0.25])
    state = buffer.add(buffer.refresh_priorities(state), 0)
    np.testing.assert_allclose(chances(state, 3), shares([0.25, stored[1], expected], 1), 1e-6)


@pytest.mark.slow_after_first
def test_priorities_outlast_an_alpha_of_zero_and_any_eps(layout):
    state = holding(buffer_with(0.0), PRIORITIES)
    for alpha, eps in [(0.0, 0.0), (0.6, 1e-3), (0.0, 0.5), (2.0, 0.0), (0.1, 0.0)]:
        state = buffer_with(alpha, eps).refresh_priorities(state)
        np.testing.assert_allclose(
            chances(state, 6, alpha, eps), shares(PRIORITIES, alpha, eps), 2e-5
        )
        if not alpha:
            drawn = buffer_with(alpha, eps).sample(state, KEY, 3000).data.tolist()
            assert_distributed(drawn, dict.fromkeys(range(6), 1))


def test_priorities_outlast_an_alpha_that_is_almost_zero():
    state = buffer_with(1.0).refresh_priorities(holding(buffer_with(1e-8), PRIORITIES))
    np.testing.assert_allclose(chances(state, 6), shares(PRIORITIES, 1), 2e-5)


def test_a_mass_of_one_from_an_old_checkpoint_is_a_priority_of_one():
    assert MassRule.of(0.0, 1e-6).priority(np.float32(1).view(np.int32)) == 1


@pytest.mark.slow
def test_ten_thousand_steps_of_annealing_stay_accurate():
    def anneal(state, alpha):
        return buffer_with(alpha, 1e-6).refresh_priorities(state), None

    alphas = np.linspace(0.7, 0.1, 10_000, dtype=np.float32)
    state, _ = jax.lax.scan(anneal, holding(buffer_with(0.7, 1e-6), PRIORITIES), alphas)
    np.testing.assert_allclose(chances(state, 6, 0.1, 1e-6), shares(PRIORITIES, 0.1, 1e-6), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("alpha", [0.5, 0.0])
def test_an_annealed_run_resumes_with_the_buffer_that_saved_it(alpha, tmp_path):
    buffer = buffer_with(1.0)
    replay = Stateful(buffer, holding(buffer, PRIORITIES))
    replay.apply(lambda state, alpha: (buffer_with(alpha).refresh_priorities(state), None), alpha)
    replay.save(tmp_path)
    replay.refresh_priorities()
    np.testing.assert_allclose(chances(replay.state, 6), shares(PRIORITIES, 1), 1e-5)
    for each in (buffer, buffer_with(alpha)):
        state = restore(tmp_path, each, 0)
        np.testing.assert_allclose(chances(state, 6, alpha), shares(PRIORITIES, alpha), 1e-5)
    save(tmp_path, buffer, buffer.refresh_priorities(state))
    found = chances(restore(tmp_path, buffer, 0), 6)
    np.testing.assert_allclose(found, shares(PRIORITIES, 1), 1e-5)
    with pytest.raises(ValueError, match=r"`alpha` is 1.0 in the file.*`refresh_priorities`"):
        restore(tmp_path, buffer_with(0.25), 0)
