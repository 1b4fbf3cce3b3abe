"""Chi-square tests of what is drawn, against probabilities worked out in NumPy. All are seeded."""

import collections
import dataclasses
import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, episodes, filled, index, step
from scipy import stats

import jaxreplay
from jaxreplay import Buffer, Prioritized, Uniform
from jaxreplay._src.compute import draws, platforms
from jaxreplay._src.samplers import sum_tree


@pytest.fixture(params=["kernel", *platforms.BY_NAME])
def _each_path(request, use_layout, on_path):
    """Runs a test in the native kernel, which it must reach, and in JAX in each layout."""
    is_native = request.param == "kernel"
    use_layout("cpu" if is_native else request.param)
    with on_path("kernel" if is_native else "jax", "Sample"):
        yield


def numbered(sampler, priority):
    buffer = Buffer(len(priority), sampler=sampler)
    return buffer, buffer.extend(buffer.init(0), np.arange(len(priority)), priority=priority)


def many(buffer, state, repeats, size, **options):
    keys = jax.random.split(KEY, repeats)
    return np.asarray(jax.vmap(lambda key: buffer.sample(state, key, size, **options).data)(keys))


def check_uniform_over_envs_that_advance_unevenly(view):
    buffer = Buffer(200, num_envs=5, view=view)
    steps = jax.tree.map(lambda x: np.broadcast_to(x, (50, 5)), step())
    state = buffer.extend(
        buffer.init(step()), steps, mask=np.arange(50)[:, None] < [50, 0, 3, 1, 20]
    )
    batch = buffer.sample(state, KEY, 50_000)
    items = [(0, t) for t in range(10, 49)] + [(2, 0), (2, 1)] + [(4, t) for t in range(19)]
    drawn = zip(batch.index.env.tolist(), batch.index.t.tolist(), strict=True)
    assert_distributed(drawn, dict.fromkeys(items, 1))


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("_each_path")
@pytest.mark.parametrize("view", [jaxreplay.Transitions(2), jaxreplay.Sequences(2)])
def test_uniform_over_envs_that_advance_unevenly(view):
    check_uniform_over_envs_that_advance_unevenly(view)


@pytest.mark.slow
@pytest.mark.usefixtures("layout")
def test_uniform_over_whole_sequences():
    check_uniform_over_envs_that_advance_unevenly(jaxreplay.Sequences(2, boundary="drop"))


def check_follows_the_masses(stratified):
    priority = np.random.default_rng(0).exponential(size=1500) * (np.arange(1500) % 7 > 0)
    buffer, state = numbered(Prioritized(0.5, eps=0.0, stratified=stratified), priority)
    assert_distributed(many(buffer, state, 2000, 50).ravel(), dict(enumerate(priority**0.5)))


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("_each_path")
def test_prioritized_follows_the_masses():
    check_follows_the_masses(stratified=False)


@pytest.mark.slow
@pytest.mark.usefixtures("layout")
def test_stratified_follows_the_masses():
    check_follows_the_masses(stratified=True)


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("_each_path")
@pytest.mark.parametrize("sampler", [Uniform(), Prioritized()])
def test_rows_of_a_batch_are_independent(sampler):
    drawn = many(*numbered(sampler, np.ones(20)), 2000, 20).reshape(-1, 2)
    assert_distributed(map(tuple, drawn), dict.fromkeys(itertools.product(range(20), repeat=2), 1))


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("layout")
def test_stratified_covers_the_mass_and_any_row_is_fair():
    drawn = many(*numbered(Prioritized(stratified=True), np.ones(200)), 4000, 20)
    assert (np.sort(drawn // 10) == np.arange(20)).all()
    for row in (0, 7, 19):
        assert_distributed(drawn[:, row], dict.fromkeys(range(200), 1))


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize("sampler", [Uniform(), Prioritized(1.0, eps=0.0)])
def test_without_replacement_is_successive_draws(sampler):
    masses = (
        {0: 1, 1: 1, 2: 1, 3: 1, 4: 1}
        if sampler == Uniform()
        else {3: 5, 4: 1, 40: 2, 700: 3, 1100: 1}
    )
    priority = np.zeros(max(masses) + 1)
    priority[list(masses)] = list(masses.values())
    total = sum(masses.values())
    chances = {
        order: math.prod(
            masses[x] / (total - sum(map(masses.get, order[:i]))) for i, x in enumerate(order)
        )
        for order in itertools.permutations(masses, 4)
    }
    assert_distributed(
        map(tuple, many(*numbered(sampler, priority), 20_000, 4, replace=False)), chances
    )


def test_without_replacement_gets_past_an_overwhelming_mass():
    drawn = many(*numbered(Prioritized(1.0, eps=0.0), [1e20, 1e-10, 3e-10]), 2000, 3, replace=False)
    assert_distributed(map(tuple, drawn), {(0, 1, 2): 1, (0, 2, 1): 3})


@pytest.mark.slow_after_first
@pytest.mark.parametrize("platform", [platforms.CPU, platforms.GPU, platforms.TPU], ids=str)
def test_neighbouring_slots_of_a_huge_tree_are_equally_likely(platform):
    """One float32 a draw could reach only every other one of 2^24 slots."""

    @jax.jit
    def draw():
        tree = sum_tree.empty_tree(2**24, platform)
        tree = dataclasses.replace(tree, leaves=tree.leaves + np.float32(1).view(np.int32))
        tree = tree.refresh(jnp.arange(0, 2**24, platform.leaf_block))
        return tree.draw(draws.seeds(KEY, 30_000), None)[0]

    leaves = np.asarray(draw())
    assert_distributed(leaves % 64, dict.fromkeys(range(64), 1))
    assert_distributed(leaves >> 18, dict.fromkeys(range(64), 1))


@pytest.mark.parametrize("bound", [1, 3, 10**8 + 7, 2**31 - 1])
def test_integers_are_the_top_word_of_an_exact_product(bound):
    seed = np.random.default_rng(0).integers(0, 2**32, (2, 1000), dtype=np.uint32)
    seed[:, :2] = [0, 2**32 - 1]
    expected = [((int(high) << 32) + int(low)) * bound >> 64 for high, low in seed.T]
    assert draws.below(jnp.asarray(seed), jnp.int32(bound)).tolist() == expected


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("_each_path")
def test_probabilities_do_not_drift_as_priorities_decay():
    buffer = Buffer(4096, sampler=Prioritized(1.0, eps=0.0))
    state = buffer.extend(buffer.init(0), np.arange(1000))
    random = np.random.default_rng(0)
    items = random.integers(0, 1000, (3000, 1)) + np.arange(16) * 61
    items = items % 1000
    priorities = (random.random((3000, 16)) * np.logspace(8, -8, 3000)[:, None]).astype(np.float32)

    def update(state, new):
        return buffer.update_priorities(state, jaxreplay.Index(0, new[0]), new[1]), None

    state = jax.lax.scan(update, state, (items, priorities))[0]
    latest = np.ones(1000)
    for item, priority in zip(items, priorities, strict=True):
        latest[item] = priority
    np.testing.assert_allclose(
        buffer.get(state, index(range(1000))).probability, latest / latest.sum(), 1e-6
    )
    batch = buffer.sample(state, KEY, 20_000)
    assert batch.valid.all()
    assert batch.index.t.max() < 1000


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("layout")
def test_an_epoch_is_a_uniform_shuffle():
    buffer, state = numbered(Uniform(), np.ones(5))
    orders = jax.vmap(lambda key: buffer.epoch(state, key, 5, 0).data)(jax.random.split(KEY, 6000))
    assert_distributed(
        map(tuple, orders.tolist()), dict.fromkeys(itertools.permutations(range(5)), 1)
    )

    buffer, state = numbered(Uniform(), np.ones(10_007))
    order = np.asarray(buffer.epoch(state, KEY, 10_007, 0).data)
    assert sorted(order) == list(range(10_007))
    assert stats.spearmanr(order[1:], order[:-1]).pvalue > 1e-3
    assert stats.spearmanr(order, np.arange(10_007)).pvalue > 1e-3


@pytest.mark.slow_after_first
@pytest.mark.parametrize("sampler", [Uniform(), Prioritized()])
@pytest.mark.parametrize(("strategy", "horizon"), [("future", 3), ("future", 25), ("final", 25)])
def test_hindsight_goals(strategy, horizon, sampler):
    def goals(x):
        return {"achieved_goal": np.int32(x), "desired_goal": np.int32(-1)}

    paths = [range(0, 9), range(9, 11), range(11, 41), range(41, 45)]
    steps = [each | {"obs": goals(0), "next_obs": goals(each["obs"])} for each in episodes(*paths)]
    view = jaxreplay.Hindsight(lambda a, d: a == d, horizon=horizon, strategy=strategy, ratio=0.75)
    buffer = Buffer(40, view=view, sampler=sampler)
    batch = buffer.sample(filled(buffer, steps[:-1]), KEY, 60_000)  # Wrapped, and the last is open.

    chances = collections.Counter()
    for t in range(4, 44):
        reach = [x for path in paths if t in path for x in path if t <= x < min(t + horizon, 44)]
        reach = reach[-1:] if strategy == "final" else reach
        chances.update({(t, -1): 0.25} | {(t, goal): 0.75 / len(reach) for goal in reach})
    drawn = zip(batch.index.t.tolist(), batch.data["obs"]["desired_goal"].tolist(), strict=True)
    assert_distributed(drawn, chances)


def test_sampling_through_another_view_is_uniform_whatever_the_priorities():
    buffer = Buffer(16, view=jaxreplay.Episodes(8), sampler=Prioritized())
    state = filled(buffer, episodes([0, 1, 2], [3, 4, 5, 6, 7]), priority=np.arange(8) * 100)
    batch = buffer.sample(state, KEY, 5000, view=jaxreplay.Sequences(3, stride=2))
    assert_distributed(
        map(tuple, batch.data["obs"].tolist()), {(0, 1, 2): 1, (2, 3, 4): 1, (4, 5, 6): 1}
    )
    np.testing.assert_allclose(batch.probability, 1 / 3)
    assert (batch.weight == 1).all()
