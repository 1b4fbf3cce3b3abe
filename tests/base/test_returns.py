"""The plain return functions, against a loop over their definition."""

import functools

import jax
import numpy as np
import pytest

from jaxreplay import discounted_returns, n_step_returns


def by_definition(reward, terminated, truncated, value, n_step, discount):
    returns = np.zeros(reward.shape)
    for t, env in np.ndindex(terminated.shape):
        for k in range(1, n_step + 1):
            last = t + k - 1
            returns[t, env] += discount ** (k - 1) * reward[last, env]
            if terminated[last, env]:
                break
            if truncated[last, env] or k == n_step or last == len(reward) - 1:
                returns[t, env] += discount**k * value[last, env]
                break
    return returns


@pytest.mark.slow_after_first
@pytest.mark.parametrize("trailing", [(), (2,)])
@pytest.mark.parametrize("n_step", [1, 3, 50, None])
def test_returns_follow_their_definition(n_step, trailing):
    random = np.random.default_rng(0)
    reward, value = random.normal(size=(2, 13, 4, *trailing)).astype(np.float32)
    terminated, truncated = random.random((2, 13, 4)) < 0.15
    value[terminated] = np.nan  # Never used.
    function = functools.partial(n_step_returns, n_step=n_step) if n_step else discounted_returns
    arrays = (reward, terminated, truncated)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = jax.jit(function)(*arrays, discount=0.9, next_value=value)
        by_rows = function(*(x.swapaxes(0, 1) for x in arrays), discount=0.9, axis=1)
    expected = by_definition(*arrays, value, n_step or 99, 0.9)
    np.testing.assert_allclose(found, expected, atol=1e-5, equal_nan=False)
    expected = by_definition(*arrays, np.zeros_like(value), n_step or 99, 0.9)
    np.testing.assert_allclose(by_rows.swapaxes(0, 1), expected, atol=1e-5)


@pytest.mark.parametrize(
    "function", [discounted_returns, functools.partial(n_step_returns, n_step=3)]
)
def test_edges_and_errors(function):
    assert function([1, 2, np.nan], [0, 1, 0], [0, 0, 0], discount=0.5)[:2].tolist() == [2, 2]
    assert function(np.zeros(0), [], []).shape == (0,)
    with pytest.raises(ValueError, match="`reward` must begin with their shape"):
        function(np.zeros(3), np.zeros((3, 1)), np.zeros((3, 1)))
    with pytest.raises(ValueError, match="`terminated`"):
        function(np.zeros(3), False, np.zeros(3))
    with pytest.raises(ValueError, match="`next_value`"):
        function(np.zeros(3), np.zeros(3), np.zeros(3), next_value=np.zeros(4))
    with pytest.raises(ValueError, match="`discount`"):
        function(np.zeros(3), np.zeros(3), np.zeros(3), discount=2)
