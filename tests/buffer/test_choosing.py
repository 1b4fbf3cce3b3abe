"""History, episode spans, recent items, clearing and hindsight ends, on small worked examples."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, episodes, everything, filled, index, step

from jaxreplay import (
    Archive,
    Buffer,
    Fields,
    Hindsight,
    Index,
    Mixture,
    Prioritized,
    Sequences,
    Stateful,
    datasets,
)

TWO_EPISODES = episodes((1, 2, 3), (4, 5))
BY_PRIORITY = Prioritized(1.0, eps=0.0)
EDGES = Sequences(2, before=1, boundary="pad", fill="edge")
WITH_EDGES = [[1, 1, 2], [1, 2, 3], [2, 3, 3], [4, 4, 5], [4, 5, 5]]


class TestHistory:
    @pytest.mark.slow_after_first
    @pytest.mark.parametrize(
        ("view", "capacity", "expected"),
        [
            (EDGES, 4, WITH_EDGES[2:]),
            (EDGES, 8, WITH_EDGES),
            (Sequences(1, before=2, boundary="pad"), 4, [[0, 0, 4], [0, 4, 5]]),
            (Sequences(1, before=1), 4, [[2, 3], [3, 4], [4, 5]]),
            (Sequences(1, before=1, boundary="drop"), 8, [[1, 2], [2, 3], [4, 5]]),
        ],
    )
    def test_the_items(self, view, capacity, expected):
        buffer = Buffer(capacity, view=view, sampler=BY_PRIORITY)
        batch = everything(buffer, filled(buffer, TWO_EPISODES))
        assert batch.data["obs"].tolist() == expected
        assert (batch.index.t + 1).tolist() == [row[view.before] for row in expected]
        np.testing.assert_allclose(batch.probability, 1 / len(expected), 1e-6)

    @pytest.mark.slow
    def test_another_buffer_can_be_sampled_through_it(self):
        buffer = Buffer(4)
        batch = buffer.sample(filled(buffer, TWO_EPISODES), KEY, 3000, view=EDGES)
        drawn = map(tuple, batch.data["obs"].tolist())
        assert_distributed(drawn, dict.fromkeys(map(tuple, WITH_EDGES[2:]), 1))

    @pytest.mark.slow
    def test_a_padded_history_may_be_longer_than_the_ring_that_is_read(self):
        buffer, view = Buffer(3), Sequences(1, before=7, boundary="pad")
        batch = buffer.get(filled(buffer, TWO_EPISODES), index([2, 4]), view=view)
        assert batch.valid.tolist() == [False, True]
        assert batch.data["obs"][1].tolist() == [0] * 6 + [4, 5]

    def test_settings_that_are_probably_not_meant(self):
        with pytest.raises(ValueError, match=r"needs 5 steps.*at least 5"):
            Buffer(4, view=Sequences(2, before=3))
        with pytest.raises(ValueError, match="`before` must be a whole number of at least 0"):
            Sequences(2, before=-1)
        with pytest.raises(ValueError, match='Pass `boundary="pad"`'):
            Buffer(4, view=Sequences(2, before=1, fill="edge")).spec(step(), 1)
        with pytest.raises(ValueError, match="before=1"):
            Mixture({"a": Buffer(4, view=EDGES), "b": Buffer(4, view=Sequences(2))})

    @pytest.mark.slow_after_first
    @pytest.mark.parametrize("is_own", [True, False])
    def test_writing_back_a_history_is_refused_and_the_rest_changes_nothing(self, is_own):
        view = Sequences(2, before=1)
        buffer = Buffer(8, view=view) if is_own else Buffer(8)
        state = buffer.extend(buffer.init({"x": 0}), {"x": np.arange(6)})
        batch = jax.jit(lambda state: buffer.get(state, index([2]), view=view))(state)
        at = index([2]) if is_own else batch.index
        with pytest.raises(ValueError, match=r"Pass `values\[:, 1:\]`"):
            buffer.write_back(state, at, batch.data)
        with pytest.raises(ValueError, match=r"Pass `values\[:, 1:\]`"):
            Stateful(buffer, jax.tree.map(np.array, state)).write_back(at, batch.data)
        state = buffer.write_back(state, at, {"x": batch.data["x"][:, 1:]})
        assert buffer.get(state, index([0]), view=Sequences(6)).data["x"].tolist() == [[*range(6)]]


def test_episode_spans():
    buffer = Buffer(8)
    state = filled(buffer, [*TWO_EPISODES, step(6)])
    first, last, ended = buffer.episode_span(state, index([1, 3, 5, 6]))
    assert (first[:3].tolist(), last[:3].tolist()) == ([0, 3, 5], [2, 4, 5])
    assert ended.tolist() == [True, True, False, False]
    assert last[3] < first[3]
    with pytest.raises(ValueError, match="`episode_span` needs the field `terminated`"):
        buffer.episode_span(buffer.init({"x": 0}), index([0]))


class TestLast:
    def test_the_newest_items_are_equally_likely_whatever_their_priorities(self):
        buffer, items = Buffer(8, sampler=BY_PRIORITY), np.arange(1, 6)
        state = buffer.extend(buffer.init(0), items, priority=items)
        sample = jax.jit(lambda last: buffer.sample(state, KEY, 2000, last=last))
        batch = sample(2)
        assert_distributed(batch.data.tolist(), {4: 1, 5: 1})
        assert (set(batch.probability.tolist()), set(batch.weight.tolist())) == ({0.5}, {1})
        assert_distributed(sample(2**31 - 1).data.tolist(), dict.fromkeys(items, 1))
        assert not sample(0).valid.any()
        assert not sample(-(2**31)).valid.any()

    @pytest.mark.slow
    @pytest.mark.parametrize("shares", [None, {"short": 1, "long": 1}])
    def test_in_a_mixture(self, shares):
        buffer = Buffer(8, sampler=BY_PRIORITY)
        steps = {"short": [1], "long": [2, 3, 4]}
        states = {n: buffer.extend(buffer.init(0), x, priority=x) for n, x in steps.items()}
        replay = Stateful(Mixture(dict.fromkeys(steps, buffer), shares), states)
        batch = replay.sample(3000, last=2)
        chances = {1: 1 / 2, 3: 1 / 4, 4: 1 / 4} if shares else dict.fromkeys([1, 3, 4], 1 / 3)
        assert_distributed(batch.data.tolist(), chances)
        np.testing.assert_allclose(
            batch.probability, [chances[x] for x in batch.data.tolist()], 1e-6
        )

    @pytest.mark.slow
    def test_a_stateful_refuses_a_batch_that_could_never_be_filled(self):
        buffer = Buffer(16, num_envs=2)
        replay = Stateful(buffer, buffer.extend(buffer.init(0), np.arange(12).reshape(6, 2)))
        for last, replace, least in [(0, True, 1), (2, False, 3)]:
            with pytest.raises(ValueError, match=f"`last={last}`.*at least {least}"):
                replay.sample(6, last=last, replace=replace, wait=True)
        batches = replay.batches(6, last=3, replace=False, min_items=12)
        assert sorted(next(batches).data.tolist()) == list(range(6, 12))
        batches.close()

    def test_it_must_be_a_whole_number(self):
        buffer = Buffer(4)
        with pytest.raises(ValueError, match="`last` must be a whole number"):
            buffer.sample(buffer.init(0), KEY, 1, last=1.5)
        with pytest.raises(TypeError, match=r"`last` must be a whole number.*astype"):
            jax.jit(lambda last: buffer.sample(buffer.init(0), KEY, 1, last=last))(1.5)


class TestClear:
    def test_older_indices_are_stale(self):
        buffer = Buffer(8, sampler=BY_PRIORITY)
        state = buffer.add(buffer.init(0), 7)
        old = buffer.sample(state, KEY, 9).index
        state = buffer.add(buffer.clear(state), 8)
        assert not buffer.get(state, old).valid.any()
        assert buffer.sample(state, KEY, 9).data.tolist() == [8] * 9

    @pytest.mark.slow
    def test_an_archive_gets_the_steps_and_the_end_of_their_episode(self, tmp_path):
        buffer = Buffer(8)
        with Stateful(buffer, buffer.init(step()), archive=Archive(tmp_path)) as replay:
            replay.add(step(1))
            replay.clear()
            replay.add(step(5, end="T"))
            assert replay.num_items() == 1
        steps = datasets.load_archive(tmp_path)
        assert (steps["obs"].tolist(), steps["truncated"].tolist()) == ([1, 5], [True, False])


@pytest.mark.slow
def test_a_stateful_mixture_finds_each_rows_episode_in_its_own_buffer():
    buffer = Buffer(8, sampler=BY_PRIORITY)
    states = {"a": filled(buffer, TWO_EPISODES), "b": filled(buffer, [step()] * 2)}
    replay = Stateful(Mixture(dict.fromkeys(states, buffer)), states)
    found = replay.episode_span(Index(0, [1, 1, 3, 3], source=[0, 1, 0, 1]))
    assert np.array(found).T.tolist() == [[0, 2, 1], [0, 1, 0], [3, 4, 1], [0, -1, 0]]
    assert np.array(replay.episode_span(index([1]), source="b")).T.tolist() == [[0, 1, 0]]
    assert np.array(replay.episode_span(Index(0, [1], source=[7]))).T.tolist() == [[0, -1, 0]]
    replay.clear(source="a")
    replay.refresh_priorities()
    assert replay.sample(8).index.source.tolist() == [1] * 8


def goal_step(achieved, end="", **extra):
    goals = {"achieved_goal": np.float32(achieved), "desired_goal": np.float32(-1)}
    return step(end=end, **extra) | {"obs": goals, "next_obs": goals}


def relabelled(steps, size=1, step_discount=None, **options):

    options = {"reward_fn": jnp.equal, "horizon": 9, "ratio": 1.0, "discount": 0.5} | options
    buffer = Buffer(8, view=Hindsight(**options), fields=Fields(discount=step_discount))
    return buffer.sample(filled(buffer, steps), KEY, size)


class TestHindsight:
    @pytest.mark.slow_after_first
    @pytest.mark.parametrize(
        ("terminated_fn", "expected"), [(jnp.equal, (1, 0, True)), (None, (1.75, 0.125, False))]
    )
    def test_a_goal_that_is_reached_at_once_and_held(self, terminated_fn, expected):
        batch = relabelled([goal_step(3)] * 3, n_step=3, terminated_fn=terminated_fn)
        assert (batch.data["reward"], batch.discount, batch.data["terminated"]) == expected

    @pytest.mark.slow
    @pytest.mark.parametrize("name", [None, "discount"])
    def test_a_stored_end_that_is_not_confirmed_is_a_truncation(self, name):
        batch = relabelled([goal_step(3, "T", discount=0.0)], 1, name, terminated_fn=jnp.not_equal)
        assert (batch.data["terminated"], batch.data["truncated"], batch.discount) == (0, 1, 0.5)

    @pytest.mark.ci
    @pytest.mark.slow
    def test_episode_goals_are_uniform_within_the_horizon_and_the_episode(self):
        steps = [goal_step(0, "T"), *map(goal_step, range(1, 7))]
        batch = relabelled(steps, 20_000, strategy="episode", horizon=3)
        goals, t = np.asarray(batch.data["obs"]["desired_goal"]), np.asarray(batch.index.t)
        for start, expected in {0: [0], 2: [1, 2, 3, 4], 4: range(2, 7), 6: [4, 5, 6]}.items():
            assert set(goals[t == start]) == set(expected)
        assert_distributed(goals[t == 4], dict.fromkeys(range(2, 7), 1))

    def test_mistakes_in_the_functions(self):
        def build(**options):
            view = Hindsight(**{"reward_fn": lambda a, d, **_: a == d, "horizon": 2} | options)
            Buffer(8, view=view).spec(goal_step(0, cost=0.0), 1)

        with pytest.raises(ValueError, match="`info_fields` needs the field `costs`"):
            build(info_fields="costs")
        with pytest.raises(ValueError, match=r"`terminated_fn`.*lambda achieved, desired, cost"):
            build(info_fields="cost", terminated_fn=lambda a, d: a == d)
        with pytest.raises(ValueError, match=r"`terminated_fn` must give one flag, got shape \(2,"):
            build(terminated_fn=lambda a, d: jnp.stack([a, d]))
        with pytest.raises(ValueError, match="`terminated_fn` must be a function"):
            build(terminated_fn=True)
