"""`Recent` draws by its formula, at any size."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, everything, index

from jaxreplay import Buffer, Mixture, Prioritized, Recent, Stateful


def with_counts(buffer, counts):
    """Each step is `1000 * env + t`."""
    t, env = np.indices((max(counts), len(counts)))
    return buffer.extend(buffer.init(0), 1000 * env + t, mask=t < counts)


def masses(counts, half_life, length=1000):
    return {
        1000 * env + t: 0.5 ** ((count - 1 - t) / half_life)
        for env, count in enumerate(counts)
        for t in range(max(count - length, 0), count)
    }


def successive(masses):
    """The probability of each pair of draws without replacement."""
    total = sum(masses.values())
    pairs = itertools.permutations(masses, 2)
    return {(a, b): masses[a] / total * masses[b] / (total - masses[a]) for a, b in pairs}


def test_each_env_halves_from_its_own_newest_item():
    buffer, items = Buffer(8, num_envs=2, sampler=Recent(1)), index([0, 1, 2, 0], [0, 0, 0, 1])
    alone, both = (buffer.get(with_counts(buffer, [3, n]), items).probability for n in (0, 1))
    np.testing.assert_allclose(alone, np.array([1, 2, 4, 0]) / 7, 1e-6)
    np.testing.assert_allclose(both, np.array([1, 2, 4, 4]) / 11, 1e-6)


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize("counts", [[50, 0, 3, 17], [1, 20, 0] * 47], ids=["4 envs", "141 envs"])
def test_the_distribution(counts):
    buffer = Buffer(37 * len(counts), num_envs=len(counts), sampler=Recent(6.5))
    batch = buffer.sample(with_counts(buffer, counts), KEY, 100_000)
    assert_distributed(batch.data.tolist(), masses(counts, 6.5, 37))
    assert (batch.weight == 1).all()


@pytest.mark.slow
@pytest.mark.usefixtures("layout")
def test_without_replacement_it_makes_successive_draws():
    buffer = Buffer(40, num_envs=2, sampler=Recent(2))
    state = with_counts(buffer, [6, 2])
    drawn = jax.vmap(lambda key: buffer.sample(state, key, 2, replace=False).data)(
        jax.random.split(KEY, 40_000)
    )
    assert_distributed(map(tuple, drawn.tolist()), successive(masses([6, 2], 2)))


@pytest.mark.slow
def test_a_pool_of_two_buffers():
    buffer = Buffer(8, num_envs=1, sampler=Recent(1))
    states = {"a": with_counts(buffer, [3]), "b": buffer.extend(buffer.init(0), [[1000], [1001]])}
    mixture = Mixture({"a": buffer, "b": buffer})
    drawn = jax.vmap(lambda key: mixture.sample(states, key, 2, replace=False).data)(
        jax.random.split(KEY, 20_000)
    )
    assert_distributed(map(tuple, drawn.tolist()), successive(masses([3, 2], 1)))
    with pytest.raises(ValueError, match="a `Prioritized` buffer against a `Recent` one"):
        Mixture({"a": buffer, "b": Buffer(8, num_envs=1, sampler=Prioritized())})


@pytest.mark.slow
def test_neighbours_among_many_millions_are_told_apart():
    """One float32 would reach only every fourth of the older items."""
    size = 2**26
    buffer = Buffer(size, sampler=Recent(size))
    state = buffer.init(np.zeros(0, np.uint8))
    vars(state.ring).update(size=state.ring.size + size, end=state.ring.end + size)
    newer = size - 1 - np.asarray(buffer.sample(state, KEY, 50_000).index.t)
    assert_distributed(newer % 64, dict.fromkeys(range(64), 1))
    assert_distributed(newer // 2**22, {part: 0.5 ** (part / 16) for part in range(16)})


@pytest.mark.slow
def test_a_traced_half_life_from_zero_to_infinity():
    state = with_counts(Buffer(4, num_envs=1, sampler=Recent(1)), [3])

    def read(half_life):
        buffer = Buffer(4, num_envs=1, sampler=Recent(half_life))
        return buffer.get(state, index(range(3))).probability, buffer.sample(state, KEY, 99).data

    chances, drawn = jax.vmap(read)(jnp.array([0, 0.5, 1e12, jnp.inf]))
    expected = [[0, 0, 1], np.array([1, 4, 16]) / 21, [1 / 3] * 3, [1 / 3] * 3]
    np.testing.assert_allclose(chances, expected, 1e-6, 1e-30)
    assert [set(row) for row in drawn.tolist()] == [{2}, *[{0, 1, 2}] * 3]


@pytest.mark.slow
def test_beta_corrects_the_bias_and_priorities_are_ignored():
    buffer = Buffer(4, num_envs=1, sampler=Recent(1, beta=1.0))
    replay = Stateful(buffer, with_counts(buffer, [3]))
    replay.update_priorities(index([0]), [100.0])
    np.testing.assert_allclose(everything(buffer, replay.state).weight, [1, 0.5, 0.25], 1e-6)
    assert_distributed(replay.sample(3000).data.tolist(), masses([3], 1))


@pytest.mark.slow
def test_a_stateful_never_waits_for_items_whose_mass_would_be_zero():
    buffer = Buffer(1000, num_envs=1, sampler=Recent(1))
    replay = Stateful(buffer, with_counts(buffer, [1000]))
    assert replay.sample(126, replace=False).data.min() > 850
    with pytest.raises(ValueError, match=r"only 126 items have a mass .* Raise `half_life`"):
        replay.sample(127, replace=False, wait=True)

    states = {name: with_counts(buffer, [1000]) for name in "ab"}
    pooled = Stateful(Mixture(dict.fromkeys("ab", buffer)), states)
    assert pooled.sample(252, replace=False).data.min() > 850
    with pytest.raises(ValueError, match="only 252 items have a mass"):
        pooled.sample(253, replace=False, timeout=0)


@pytest.mark.parametrize("half_life", [0, -1, np.nan, "long"])
def test_a_bad_half_life(half_life):
    with pytest.raises(ValueError, match="`half_life` must be"):
        Recent(half_life)
