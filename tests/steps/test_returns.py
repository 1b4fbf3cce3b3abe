"""The plain return functions, against a loop over their definition."""

import functools

import jax
import numpy as np
import pytest

from jaxreplay import discounted_returns, n_step_returns


def by_definition(reward, terminated, truncated, value, n_step, discount):
    returns = np.zeros(reward.shape)
    discount = np.broadcast_to(discount, terminated.shape)
    for t, env in np.ndindex(terminated.shape):
        for k in range(1, n_step + 1):
            last = t + k - 1
            returns[t, env] += discount[t:last, env].prod() * reward[last, env]
            if terminated[last, env]:
                break
            if truncated[last, env] or k == n_step or last == len(reward) - 1:
                returns[t, env] += discount[t : t + k, env].prod() * value[last, env]
                break
    return returns


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("trailing", "per_step"), [((2,), True), ((), True), ((), False), ((2,), False)]
)
@pytest.mark.parametrize("n_step", [3, 1, 50, None])
def test_returns_follow_their_definition(n_step, trailing, per_step):
    random = np.random.default_rng(0)
    reward, value = random.normal(size=(2, 13, 4, *trailing)).astype(np.float32)
    terminated, truncated = random.random((2, 13, 4)) < 0.15
    value[terminated] = np.nan  # Never used.
    function = functools.partial(n_step_returns, n_step=n_step) if n_step else discounted_returns
    arrays = (reward, terminated, truncated)
    discount = random.choice([-1, 0, 0.5, 1.1], (13, 4)) if per_step else np.float64(0.9)

    with jax.numpy_dtype_promotion("strict"), jax.numpy_rank_promotion("raise"):
        found = jax.jit(function)(*arrays, discount=discount, next_value=value)
        by_rows = function(*(x.swapaxes(0, 1) for x in arrays), discount=discount.T, axis=1)
    expected = by_definition(*arrays, value, n_step or 99, discount)
    np.testing.assert_allclose(found, expected, atol=1e-5, equal_nan=False)
    expected = by_definition(*arrays, np.zeros_like(value), n_step or 99, discount)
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
    with pytest.raises(ValueError, match=r"`discount` must have shape \(3, 2\)"):
        function(np.zeros((3, 2)), np.zeros((3, 2)), np.zeros((3, 2)), discount=np.ones(3))


@pytest.mark.parametrize("reused", ["reward", "next_value"])
def test_a_numpy_argument_may_be_reused_while_the_other_is_still_being_computed(reused):
    memory = np.zeros(4096 + 16, np.float32)
    ones = memory[-memory.ctypes.data % 64 // 4 :][:4096]  # JAX copies an unaligned array itself.
    slow_ones = jax.jit(lambda x: jax.lax.fori_loop(0, 3000, lambda _, x: x ** x.mean(), x))
    flags = np.ones(4096, bool)
    for _ in range(3):  # The first call waits for the compiler.
        ones[:] = 1
        arrays = dict.fromkeys(["reward", "next_value"], slow_ones(np.ones(4096, np.float32)))
        arrays[reused] = ones
        found = n_step_returns(terminated=~flags, truncated=flags, n_step=1, discount=1, **arrays)
        ones[:] = 0
        assert (np.asarray(found) == 2).all()
