"""Several buffers sampled as one, against chances worked out by hand."""

import itertools
import math

import jax
import numpy as np
import pytest
from helpers import KEY, assert_distributed, filled, step

from jaxreplay import Buffer, Index, Mixture, Prioritized, Sequences, Steps, Transitions, Uniform

PROPORTIONAL = Prioritized(1.0, eps=0.0)
# Not in alphabetical order, which is the one that JAX gives a dict.
ITEMS = {"online": {10: 1.0, 11: 2.0, 12: 5.0}, "demos": {1: 3.0, 2: 1.0}}
MASSES = ITEMS["online"] | ITEMS["demos"]


def mixed(sampler, shares=None, items=ITEMS):
    buffers = {name: Buffer(4, sampler=sampler) for name in items}
    states = {
        name: buffer.extend(buffer.init(0), list(items[name]), priority=list(items[name].values()))
        for name, buffer in buffers.items()
    }
    return Mixture(buffers, shares), states


def assert_rows_have(batch, chances, beta):
    expected = np.array([chances[x] for x in batch.data.tolist()])
    np.testing.assert_allclose(batch.probability, expected, 1e-5)
    np.testing.assert_allclose(batch.weight, expected**-beta / (expected**-beta).max(), 1e-5)
    np.testing.assert_array_equal(batch.index.source, batch.data < 10)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("sampler", "beta"), [(Uniform(), 0), (PROPORTIONAL, 0.4)])
def test_one_pool(sampler, beta):
    mixture, states = mixed(sampler)
    chances = {x: mass / 12 if beta else 1 / 5 for x, mass in MASSES.items()}
    batch = jax.jit(lambda m, s: m.sample(s, KEY, 5000))(mixture, states)
    assert_distributed(batch.data.tolist(), chances)
    assert_rows_have(batch, chances, beta)
    assert_rows_have(mixture.get(states, batch.index), chances, 0)
    assert mixture.num_items(states) == 5


@pytest.mark.slow
@pytest.mark.parametrize("sampler", [Uniform(), PROPORTIONAL])
def test_one_pool_without_replacement(sampler):
    mixture, states = mixed(sampler)
    masses = MASSES if sampler == PROPORTIONAL else dict.fromkeys(MASSES, 1)
    total = sum(masses.values())
    chances = {
        order: math.prod(
            masses[x] / (total - sum(map(masses.get, order[:i]))) for i, x in enumerate(order)
        )
        for order in itertools.permutations(masses, 2)
    }
    batches = jax.vmap(lambda key: mixture.sample(states, key, 2, replace=False))(
        jax.random.split(KEY, 10_000)
    )
    assert_distributed(map(tuple, batches.data.tolist()), chances)
    batch = mixture.sample(states, KEY, 7, replace=False)
    assert batch.valid.tolist() == [True] * 5 + [False] * 2
    assert sorted(batch.data[:5].tolist()) == sorted(MASSES)


def test_halves_fill_the_batch_and_each_half_is_fair():
    mixture, states = mixed(PROPORTIONAL, {"demos": 0.5, "online": 0.5})
    batches = jax.vmap(lambda key: mixture.sample(states, key, 64, beta=1.0))(
        jax.random.split(KEY, 100)
    )
    chances = {
        x: mass / 2 / sum(items.values()) for items in ITEMS.values() for x, mass in items.items()
    }
    assert batches.valid.all()
    for half in np.split(np.asarray(batches.data), 2, axis=1):
        assert ((half < 10).sum(1) == 16).all()
        assert_distributed(half.ravel(), chances)
    assert_rows_have(jax.tree.map(lambda x: x[0], batches), chances, 1)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("shares", "size", "counts"),
    [((1, 1, 1), 64, [22, 21, 21]), ((0.7, 0, 0.3), 5, [3, 0, 2])],
)
def test_shares_are_rounded_to_the_full_batch(shares, size, counts):
    mixture, states = mixed(
        Uniform(), dict(zip("abc", shares, strict=True)), dict.fromkeys("abc", ITEMS["demos"])
    )
    batch = mixture.sample(states, KEY, size)
    assert np.bincount(batch.index.source, minlength=3).tolist() == counts
    np.testing.assert_allclose(
        batch.probability, np.array(counts)[batch.index.source] / size / 2, 1e-6
    )
    assert (batch.weight == 1).all()


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("shares", "size"), [((9, 1, 1), 1), ((0.02, 0.53, 0.45), 4)])
def test_a_share_too_small_for_a_row_is_met_on_average(shares, size):
    items = dict.fromkeys("abc", ITEMS["online"])
    mixture, states = mixed(Uniform(), dict(zip("abc", shares, strict=True)), items)
    keys, parts = jax.random.split(KEY, 5000), np.divide(shares, sum(shares))
    batches = jax.vmap(lambda key: mixture.sample(states, key, size, replace=False))(keys)
    source = np.asarray(batches.index.source)
    for column in source.T:
        assert_distributed(column, dict(enumerate(parts)))
    assert (abs((source[..., None] == np.arange(3)).sum(1) - parts * size) < 1).all()
    assert {len(set(row)) for row in (100 * source + batches.data).tolist()} == {size}
    np.testing.assert_allclose(batches.probability, parts[source] / 3, 1e-6)


@pytest.mark.slow
def test_one_huge_priority_does_not_skew_the_later_distinct_draws():
    items = {"online": {10: 1e10, 11: 1.0, 12: 1.0, 13: 1.0}, "demos": {1: 2.0, 2: 1.0}}
    mixture, states = mixed(PROPORTIONAL, items=items)
    keys = jax.random.split(KEY, 3000)
    drawn = jax.vmap(lambda key: mixture.sample(states, key, 2, replace=False).data)(keys)
    assert (drawn[:, 0] == 10).all()
    assert_distributed(drawn[:, 1].tolist(), {11: 1, 12: 1, 13: 1, 1: 2, 2: 1})


@pytest.mark.slow_after_first
@pytest.mark.parametrize(("shares", "valid"), [(None, 8), ({"online": 3, "demos": 1}, 2)])
def test_an_empty_member(shares, valid):
    mixture, states = mixed(PROPORTIONAL, shares, ITEMS | {"online": {}})
    batch = mixture.sample(states, KEY, 8)
    assert batch.valid.sum() == valid
    assert set(batch.data[batch.valid].tolist()) <= {1, 2}
    assert not batch.weight[~batch.valid].any()


def test_updates_reach_the_right_member_and_demonstrations_stay():
    mixture, states = mixed(PROPORTIONAL)
    states = mixture.update_priorities(states, Index([0, 0], [1, 1], source=[0, 1]), [6.0, 9.0])
    index = Index(0, [0, 1, 2, 0, 1], source=[0, 0, 0, 1, 1])
    np.testing.assert_allclose(mixture.get(states, index).probability * 24, [1, 6, 5, 3, 9], 1e-6)
    states["online"] = mixture.buffers["online"].extend(states["online"], np.arange(20, 40))
    assert mixture.get(states, index).valid.tolist() == [False] * 3 + [True] * 2
    drawn = mixture.sample(states, KEY, 200, view=Steps()).data.tolist()
    assert set(drawn) == {1, 2, 36, 37, 38, 39}


def test_members_that_do_not_match_are_refused():
    uniform, prioritized = Buffer(4), Buffer(4, sampler=Prioritized())
    with pytest.raises(ValueError, match="same kind of sampler"):
        Mixture({"a": uniform, "b": prioritized})
    with pytest.raises(ValueError, match="a number for each"):
        Mixture({"a": uniform, "b": uniform}, {"a": 1})
    with pytest.raises(ValueError, match=r"shares\['b'\]"):
        Mixture({"a": uniform, "b": uniform}, {"a": 1, "b": -1})
    with pytest.raises(ValueError, match=r"`a` gives Transitions.*`b` gives Sequences"):
        Mixture({"a": Buffer(4, view=Transitions()), "b": Buffer(4, view=Sequences(2))})

    mixture = Mixture({"a": uniform, "b": uniform})
    states = {"a": filled(uniform, [step()]), "b": filled(uniform, [step() | {"obs": np.zeros(2)}])}
    with pytest.raises(ValueError, match=r"`data.obs` is float32\[\] and float32\[2\]"):
        mixture.sample(states, KEY, 2)
    with pytest.raises(ValueError, match="keys"):
        mixture.num_items({"a": states["a"]})
    with pytest.raises(ValueError, match="needs `source`"):
        mixture.get(states, Index(0, [0]))
    with pytest.raises(ValueError, match="`view` must be a view"):
        mixture.sample(states, KEY, 2, view=Steps)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("shares", "demos", "most"),
    [
        ({"online": 1, "demos": 1}, {}, 0),
        ({"online": 1, "demos": 1}, {1: 0.0}, 0),
        ({"online": 1, "demos": 1}, ITEMS["demos"], 5),
        ({"online": 1, "demos": 0}, ITEMS["demos"], 3),
        (None, ITEMS["demos"], 5),
        (None, {}, 3),
    ],
)
def test_can_sample_counts_the_buffers_that_a_batch_comes_from(shares, demos, most):
    mixture, states = mixed(PROPORTIONAL, shares, ITEMS | {"demos": demos})
    can_sample = jax.jit(lambda mixture, states, number: mixture.can_sample(states, number))
    answers = [bool(can_sample(mixture, states, number)) for number in range(1, 7)]
    assert answers == [number <= most for number in range(1, 7)]
    assert mixture.can_sample(states) == mixture.sample(states, KEY, 8).valid.all()
    with pytest.raises(ValueError, match="can never hold more than"):
        mixture.can_sample(states, 9)


def test_write_back_reaches_each_rows_own_buffer():
    buffers = {name: Buffer(4, view=Sequences(2, before=1)) for name in ("online", "demos")}
    mixture = Mixture(buffers)
    states = {name: filled(b, [{"x": x} for x in range(4)]) for name, b in buffers.items()}
    batch = mixture.get(states, Index(0, [1, 2, 1], source=[1, 0, 0]))
    with pytest.raises(ValueError, match=r"values\[:, 1:\]"):
        mixture.write_back(states, batch.index, batch.data)

    values, mask = {"x": np.array([[11, 12], [22, 23], [31, 32]])}, np.array([True, True, False])
    states = jax.jit(mixture.write_back)(states, batch.index, values, mask=mask)
    stored = {n: b.get(states[n], Index(0, range(4)), view=Steps()) for n, b in buffers.items()}
    assert stored["demos"].data["x"].tolist() == [0, 11, 12, 3]
    assert stored["online"].data["x"].tolist() == [0, 1, 22, 23]
