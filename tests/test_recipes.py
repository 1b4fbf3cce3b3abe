"""The manual's own recipes, against the rule of each method, stated here in plain Python."""

import collections
import functools
import heapq
import itertools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, episodes, everything, filled, index, step
from test_docs import ROOT, blocks, run_page

from jaxreplay import (
    Buffer,
    Episodes,
    Fields,
    Mixture,
    Prioritized,
    Sequences,
    Steps,
    Transitions,
    find_copies,
)

pytestmark = pytest.mark.slow


@functools.cache
def recipes(page):
    return types.SimpleNamespace(**run_page(ROOT / f"docs/recipes/{page}.md"))


def numbered_episodes(*lengths):
    """Each step's `obs` is its `t`. Also returns each episode's times."""
    ends = list(itertools.accumulate(lengths, initial=0))
    paths = list(itertools.starmap(range, itertools.pairwise(ends)))
    return episodes(*paths), paths


def test_histories_and_chunks_are_diffusion_policys():
    page, (steps, paths) = recipes("targets"), numbered_episodes(5, 1, 2, 4)
    steps = [each | {"action": -each["obs"]} for each in steps]
    steps[7] |= {"terminated": np.False_, "truncated": np.True_}
    buffer = Buffer(16, view=page.chunked)
    history, actions, is_real = jax.device_get(
        page.sample_chunks(buffer, filled(buffer, steps), KEY)
    )

    # Diffusion Policy slides a window over each episode, padded with copies of its two ends.
    windows = []
    for path in paths:
        padded = [path[0]] * (page.HISTORY - 1) + [*path] + [path[-1]] * (page.CHUNK - 1)
        size = page.HISTORY - 1 + page.CHUNK
        windows += [tuple(padded[i : i + size]) for i in range(len(padded) - size + 1)]
    drawn = np.hstack([history[:, :-1], -actions])
    assert_distributed(map(tuple, drawn.tolist()), dict.fromkeys(windows, 1))
    assert set(map(tuple, drawn.tolist())) == set(windows)
    left = {t: path.stop - t for path in paths for t in path}
    assert is_real.tolist() == [[i < left[t] for i in range(page.CHUNK)] for t in history[:, -1]]


def q_chunk(chunk, discount):
    """Q-chunking's return, discount and weight for a run of steps, which may cross episodes."""
    return (
        sum(discount**i * each["reward"] for i, each in enumerate(chunk)),
        discount ** len(chunk) * all(each["masks"] for each in chunk),
        not any(each["terminated"] or each["truncated"] for each in chunk[:-1]),
    )


def test_chunk_returns_are_q_chunkings():
    """Trajectories go on after a success, as OGBench's do. The last two end there, as online."""
    page, rewards = recipes("targets"), [-2, 0, -1, -2, -1, 0, 0, -1, -2, -1, -1, 0, -2, -1, 0]
    ends = {4: "X", 8: "X", 9: "X", 11: "T", 14: "T"}
    steps = [
        step(t, reward=reward, end=ends.get(t, ""), masks=np.float32(reward != 0))
        for t, reward in enumerate(rewards)
    ]
    buffer = Buffer(16)
    batch, *found = jax.device_get(page.sample_q_chunks(buffer, filled(buffer, steps), KEY, 0.5))

    assert set(batch.index.t) == set(range(13))
    assert_distributed(batch.index.t.tolist(), dict.fromkeys(range(13), 1))
    assert (batch.data["next_obs"][:, -1] == batch.index.t + 3).all()
    expected = [[q_chunk(steps[t : t + n], 0.5) for n in (1, 2, 3)] for t in batch.index.t]
    np.testing.assert_array_equal(np.stack(found, -1), expected)
    assert q_chunk(steps[:3], 0.5) == (-2.25, 0, True)  # The reward after the success counts.


def bbf_schedule(start, end, updates):
    """BBF interpolates logarithms, over a cycle of 10,000 updates."""
    return np.exp(np.interp(updates, [0, 10_000], np.log([start, end])))


def test_annealed_transitions_and_subsequences_are_bbfs():
    sample_bbf, (steps, paths) = recipes("targets").sample_bbf, numbered_episodes(14, 2, 7, 23)
    for t, each in enumerate(steps):
        each |= {"obs": np.float32(t + 1), "action": t % 5, "reward": np.float32(t % 3 - 0.5)}
        del each["next_obs"]
    view, fields = Transitions(10, history=4), Fields(next_obs=None)
    buffer = Buffer(64, view=view, sampler=Prioritized(), fields=fields)
    state, horizons = filled(buffer, steps), set()
    sample_bbf.clear_cache()

    def frames(t, path):
        return [s + 1 if s >= path.start else 0 for s in range(t - 3, t + 1)]

    for updates in range(0, 12_000, 500):
        horizons.add(n := int(np.round(10 * bbf_schedule(1, 3 / 10, updates))))
        gamma = 1 - bbf_schedule(1 - 0.97, 1 - 0.997, updates)
        found = sample_bbf(buffer, state, jax.random.key(updates), updates)
        batch, stacks, actions, same_trajectory = jax.device_get(found)
        for row, t in enumerate(batch.index.t):
            path = next(path for path in paths if t in path)
            rewards = [each["reward"] for each in steps[t : min(t + n, path.stop)]]
            expected = sum(gamma**i * reward for i, reward in enumerate(rewards))
            assert batch.data["reward"][row] == pytest.approx(expected, abs=1e-5)
            assert batch.discount[row] == pytest.approx(gamma**n * (t + n < path.stop), abs=1e-6)
            assert t + n >= path.stop or batch.next["obs"][row].tolist() == frames(t + n, path)
            # BBF's mask is a running product of `1 - terminal`.
            assert same_trajectory[row].tolist() == [t + k < path[-1] for k in range(6)]
            for k in np.flatnonzero(same_trajectory[row]):
                assert stacks[row, k].tolist() == frames(t + k, path)
                assert actions[row, k] == (t + k) % 5
    assert horizons == set(range(3, 11))
    assert sample_bbf._cache_size() == 1


def test_normalization_is_td3_bcs():
    """It counts each stored step once, also those that start no item yet."""
    obs = np.random.default_rng(0).normal([5, -1e3, 0], [1, 10, 0], (30, 2, 3)).astype(np.float32)
    never = np.zeros((30, 2), bool)
    steps = {"obs": obs, "reward": obs[..., 0], "terminated": never, "truncated": never}
    buffer = Buffer(40, num_envs=2, view=Transitions(5), fields=Fields(next_obs=None))
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0, 0], steps)), steps)
    stored = obs[10:].reshape(40, 3).astype(np.float64)
    expected = (stored - stored.mean(0)) / (stored.std(0) + 1e-3)
    np.testing.assert_allclose(recipes("targets").normalizer(buffer, state)(stored), expected)


def test_many_updates_are_rlpds():
    """Each critic update gets the next 256 rows, half of them demonstrations."""
    page, sampler = recipes("sampling"), Prioritized(1.0, eps=0.0)
    buffers = {name: Buffer(8, sampler=sampler) for name in ("demos", "online")}
    values = {"demos": [1.0, 2.0], "online": [-3.0, -4.0, -5.0]}
    states = {name: x.extend(x.init(0.0), values[name]) for name, x in buffers.items()}
    mixture = Mixture(buffers, shares={"demos": 1, "online": 1})

    def update_critic(critic, batch):
        return (0.9 * critic[0] + batch.data.mean(), critic[1] + (batch.data > 0).sum()), batch.data

    updated, critic, last = page.many_updates(mixture, states, KEY, update_critic, (0.0, 0))
    drawn, expected = np.asarray(mixture.sample(states, KEY, 20 * 256).data), 0
    for i in range(20):
        expected = 0.9 * expected + drawn[256 * i : 256 * (i + 1)].mean()
        assert (drawn[256 * i : 256 * (i + 1)] > 0).sum() == 128
    assert (critic[0], critic[1]) == (pytest.approx(expected, 1e-5), 20 * 128)
    assert last.data.tolist() == drawn[-256:].tolist()
    chances = everything(buffers["online"], updated["online"]).probability
    np.testing.assert_allclose(chances, np.array([3, 4, 5]) / 12, 1e-6)


def test_states_are_rendered_when_sampled():
    buffer = Buffer(8, view=Transitions(history=2), codecs={"obs": recipes("storing").rendered})
    state = filled(buffer, episodes([3, 4], [9]))
    batch, pictures = everything(buffer, state), np.zeros((12, 64, 64), np.uint8)
    pictures[range(11), range(11)] = 255  # The last is padding.
    np.testing.assert_array_equal(batch.data["obs"], pictures[[[11, 3], [3, 4], [11, 9]]])
    np.testing.assert_array_equal(batch.data["next_obs"], pictures[[[3, 4], [4, 5], [9, 10]]])
    assert buffer.spec(step(), 1).nbytes < 64 * 64


@pytest.mark.parametrize(
    ("renormalize", "chances"), [(False, [1 / 2, 1 / 4, 1 / 4]), (True, [4 / 7, 2 / 7, 1 / 7])]
)
def test_future_goals_are_ogbenchs_and_jaxgcrls(renormalize, chances):
    buffer = Buffer(8)
    state, starts = filled(buffer, numbered_episodes(1, 4, 2)[0]), index([1] * 20_000 + [4] * 99)
    goals = recipes("targets").future_goals(buffer, state, starts, KEY, 0.5, renormalize).t.tolist()
    assert_distributed(goals[:20_000], dict(zip([2, 3, 4], chances, strict=True)))
    assert set(goals[20_000:]) == {4}


def test_mixed_goals_are_ogbenchs():
    buffer = Buffer(8)
    state, starts = filled(buffer, numbered_episodes(1, 4, 2)[0]), index([1] * 20_000)
    goals, is_reached = recipes("targets").mixed_goals(buffer, state, starts, KEY, 0.5)
    chosen = {1: 0.2, 2: 0.5 / 2, 3: 0.5 / 4, 4: 0.5 / 4}
    assert_distributed(goals.tolist(), {t: chosen.get(t, 0) + 0.3 / 7 for t in range(7)})
    assert (is_reached == (goals == 1)).all()


def test_monte_carlo_returns_bootstrap_at_a_time_limit():
    (recipe,) = (x for x in blocks(ROOT / "docs/recipes/targets.md") if "to_end" in x)
    names = run_page(ROOT / "docs/recipes/index.md")
    exec(recipe, names)
    found = dict(zip(names["batch"].index.t.tolist(), names["returns"].tolist(), strict=True))
    # The setup's second episode has rewards 0 and 4, and is cut at an observation of value 5.
    assert [found[t] for t in range(5)] == [2, 4, 8, 0.5 * 4 + 0.25 * 5, 4 + 0.5 * 5]


def played_games(view):
    """Three whole games, a truncated one, and one in progress. A player sometimes moves twice."""
    steps, paths = numbered_episodes(9, 4, 5, 4, 9)
    steps[21] |= {"terminated": np.False_, "truncated": np.True_}
    players = np.random.default_rng(0).integers(0, 2, len(steps) + 1)
    for path, result in zip(paths, [1, -1, 0, 0, 1], strict=True):
        steps[path[-1]]["reward"] = np.float32(result)
    for t, each in enumerate(steps):
        each |= {"sign": 1.0 if players[t] == players[t + 1] else -1.0, "value": 0.5}
        del each["next_obs"]
    buffer = Buffer(32, view=view, fields=recipes("targets").fields)
    return buffer, filled(buffer, steps[:-1]), paths, players, steps


def test_outcomes_are_alphazeros():
    buffer, state, paths, players, steps = played_games(Steps())
    batch, outcome, weight = jax.device_get(recipes("targets").sample_outcomes(buffer, state, KEY))
    assert set(weight) == {0, 1}
    drawn, outcome = batch.index.t[weight == 1].tolist(), outcome[weight == 1].tolist()
    outcomes = {
        t: steps[path[-1]]["reward"] * (1 if players[t] == players[path[-1]] else -1)
        for path in paths[:3]
        for t in path
    }
    assert_distributed(drawn, dict.fromkeys(outcomes, 1))
    assert outcome == [outcomes[t] for t in drawn]


def test_value_targets_are_muzeros_and_use_the_reanalyzed_values():
    buffer, state, paths, players, steps = played_games(recipes("targets").td_steps)
    state, batch, target = recipes("targets").reanalyze_and_sample(buffer, state, KEY)
    values = np.asarray(buffer.get(state, index(range(30)), view=Steps()).data["value"])
    searched = np.flatnonzero(values != 0.5)
    assert 1 <= len(searched) <= 4
    np.testing.assert_allclose(values[searched], searched / 10, 1e-6)

    assert set(batch.index.t.tolist()) & set(paths[3]) == {18, 19, 20}  # Nothing follows 21.
    for t, found in zip(batch.index.t.tolist(), target.tolist(), strict=True):
        end = next(path.stop for path in paths if t in path)
        later = min(t + 2, 21 if t in paths[3] else end)
        terms = {s: steps[s]["reward"] for s in range(t, later)}
        terms |= {later: values[later]} if later < end else {}
        expected = sum(x if players[s] == players[t] else -x for s, x in terms.items())
        assert found == pytest.approx(expected)


def test_whole_episodes_are_garages():
    """Each stored path is equally likely, and comes whole, also across the end of the ring."""
    page, (steps, paths) = recipes("targets"), numbered_episodes(6, 7, 1, 4)
    buffer = Buffer(14, view=Episodes(page.PIECE))
    state = filled(buffer, steps)

    def append(seen, piece):
        return jnp.hstack([seen[:, page.PIECE :], jnp.where(piece.mask, piece.data["obs"], -1)])

    drawn = buffer.sample(state, KEY, 300).index
    seen = np.asarray(page.over_whole_episodes(buffer, state, drawn, append, -jnp.ones((300, 8))))
    assert_distributed((tuple(row[row >= 0]) for row in seen), {tuple(x): 1 for x in paths[1:]})


@pytest.mark.parametrize("alpha", [0.4, 0.2])
def test_priorities_are_td7s(alpha):
    errors = np.float32([0.2, -3, 6, 1])
    buffer = Buffer(8, view=Transitions(), sampler=Prioritized(0.4, beta=0.0, eps=0.0))
    state = filled(buffer, [step(reward=error) for error in errors], priority=[99.0] * 4)
    buffer, state = recipes("sampling").until_the_target_update(buffer, state, KEY, alpha)
    batch = everything(buffer, buffer.add(state, step()))

    priorities = [max(abs(error), 1) ** alpha for error in errors]
    priorities.append(max(priorities))
    np.testing.assert_allclose(batch.probability, np.divide(priorities, sum(priorities)), 1e-5)
    assert (batch.weight == 1).all()


def test_recent_experience_is_eres():
    buffer = Buffer(10**6)
    state = buffer.extend(buffer.init(0), np.arange(10**6))
    for k, size in [(0, 10**6), (500, 134_793), (1000, 18_169), (2000, 5000)]:
        assert size == max(int(10**6 * 0.996**k), 5000)
        batch = recipes("sampling").sample_recent(buffer, state, KEY, k, 1000)
        assert (batch.probability == np.float32(1) / size).all()
        quarters = (10**6 - 1 - np.asarray(batch.data)) * 4 // size
        assert_distributed(quarters, dict.fromkeys(range(4), 1))


def test_nothing_from_an_older_policy_is_drawn():
    buffer, policies = Buffer(60, num_envs=2), np.arange(40)[:, None].repeat(2, 1) // 5
    batch = recipes("sampling").sample_fresh(
        buffer, buffer.extend(buffer.init(0), policies), KEY, 3, 5
    )
    assert_distributed(batch.data.tolist(), {5: 1, 6: 1, 7: 1})


def test_fresh_sequences_and_latents_are_dreamers():
    page, num_envs, ring = recipes("sampling"), 3, 12
    buffer = Buffer(ring * num_envs, num_envs=num_envs, view=Sequences(page.LENGTH, before=1))
    state, served = buffer.init({"obs": 0.0, "latent": 0.0}), jnp.int32(0)
    queue, latents, end = collections.deque(), np.zeros((num_envs, 99)), 0
    for i, num_steps in enumerate([4, 0, 1, 2, 7, 0, 20, 0, 0, 0, 3]):
        for _ in range(num_steps):
            end += 1
            state = buffer.add(state, {"obs": np.ones(num_envs), "latent": np.zeros(num_envs)})
            if end > page.LENGTH and (end - 1) % page.LENGTH == 0:
                queue.extend((env, end - page.LENGTH) for env in range(num_envs))
        queue = collections.deque(item for item in queue if item[1] > end - ring)
        fresh = [queue.popleft() for _ in range(min(len(queue), page.BATCH_SIZE))]

        state, served, batch = page.fresh_first(buffer, state, served, jax.random.key(i))
        drawn = list(zip(batch.index.env.tolist(), batch.index.t.tolist(), strict=True))
        assert batch.valid.all()
        assert drawn[: len(fresh)] == fresh
        earlier = latents.copy()
        for row, (env, t) in enumerate(drawn):
            assert batch.data["latent"][row].tolist() == earlier[env, t - 1 :][:4].tolist()
            latents[env, t : t + page.LENGTH] = earlier[env, t - 1] + np.arange(1, page.LENGTH + 1)


def test_latents_start_afresh_in_each_episode():
    page, steps = recipes("sampling"), episodes([1, 2], [4, 8], end="X")
    buffer = Buffer(8, view=Sequences(page.LENGTH, before=1))
    state = filled(buffer, [each | {"latent": np.float32(100)} for each in steps])
    state, *_ = page.fresh_first(buffer, state, jnp.int32(0), KEY)
    assert everything(buffer, state).data["latent"].tolist() == [[100, 102, 4, 12]]


def test_a_reservoir_keeps_every_subset_equally_often():
    buffer, offer = Buffer(3), recipes("storing").offer_to_reservoir

    def kept(key):
        def one(state, i):
            return offer(buffer, state, {"x": i}, i, jax.random.fold_in(key, i)), None

        state, _ = jax.lax.scan(one, buffer.init({"x": 0}), jnp.arange(5))
        return buffer.get(state, index(range(3))).data["x"].sort()

    subsets = np.asarray(jax.vmap(kept)(jax.random.split(KEY, 20_000)))
    assert_distributed(map(tuple, subsets), dict.fromkeys(itertools.combinations(range(5), 3), 1))
    np.testing.assert_allclose(np.bincount(subsets.ravel()) / 20_000, 3 / 5, atol=0.015)


def test_the_best_are_kept_as_in_torchrl():
    buffer, scores = Buffer(4), np.random.default_rng(0).normal(-1, 1, 30).astype(np.float32)
    state, kept = buffer.init({"id": 0}), jnp.full(4, -jnp.inf)
    for i, score in enumerate(scores):
        state, kept = recipes("storing").offer_if_better(buffer, state, kept, {"id": i}, score)
        best = heapq.nlargest(4, range(i + 1), scores.__getitem__)
        assert sorted(everything(buffer, state).data["id"]) == sorted(best)


@pytest.mark.usefixtures("optimizing_compiler")
def test_the_recipes_that_write_do_so_in_place():
    item = {"obs": jnp.zeros(17)}
    flat, storing = Buffer(10**5), recipes("storing")
    state = flat.init(item)
    assert find_copies(lambda s: storing.offer_to_reservoir(flat, s, item, 5, KEY), state) == []
    scores = jnp.zeros(flat.capacity)
    assert find_copies(lambda *s: storing.offer_if_better(flat, *s, item, 1.0), state, scores) == []

    buffer, sampling = Buffer(10**5, view=Sequences(3, before=1)), recipes("sampling")
    state = buffer.init({"obs": 0.0, "latent": 0.0})
    assert find_copies(lambda s: sampling.fresh_first(buffer, s, 0, KEY), state) == []
