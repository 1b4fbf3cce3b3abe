"""Small cases on which other replay buffers have gone wrong, with the values worked out by hand."""

import jax
import numpy as np
import pytest
from helpers import KEY, episodes, everything, fast_forward, filled, index, stack, step

import jaxreplay
from jaxreplay import Buffer, Episodes, FrameStack, Prioritized, Sequences, Transitions

SAMPLERS = pytest.mark.parametrize(
    "sampler", [jaxreplay.Uniform(), Prioritized()], ids=["uniform", "prioritized"]
)
PROPORTIONAL = Prioritized(1.0, eps=0.0)


def observations(buffer, state):
    return everything(buffer, state).data["obs"].tolist()


def pairs(batch):
    return list(zip(batch.data["obs"].tolist(), batch.data["next_obs"].tolist(), strict=True))


@pytest.mark.parametrize("codecs", [None, {"obs": jaxreplay.SharedNext()}])
def test_the_final_observation_is_kept_and_bootstraps(codecs):
    buffer = Buffer(8, view=Transitions(discount=0.5), codecs=codecs)
    batch = everything(buffer, filled(buffer, [step(1, end="X"), step(10)]))
    assert pairs(batch) == [(1, 2), (10, 11)]
    assert batch.discount.tolist() == [0.5, 0.5]


@pytest.mark.parametrize("earlier", [0, 6], ids=["fresh", "wrapped"])
@pytest.mark.parametrize(
    ("end", "discounts"), [("X", [0.125, 0.25, 0.5]), ("T", [0] * 3), ("TX", [0] * 3)]
)
def test_n_step_returns_at_an_episodes_end(end, discounts, earlier):
    buffer = Buffer(4, view=Transitions(3, discount=0.5))
    steps = [step(reward=np.nan, end="T")] * earlier
    steps += [step(reward=1), step(reward=2), step(reward=4, end=end), step(reward=np.inf)]
    batch = everything(buffer, filled(buffer, steps))
    assert batch.data["reward"].tolist() == [3, 4, 4]
    assert batch.discount.tolist() == discounts


def test_a_masked_autoreset_step_never_happened():
    buffer = Buffer(16, num_envs=2, view=Transitions())
    a, b = [step(1, end="T"), step(2, 10), step(10)], [step(20), step(21), step(22)]
    steps = stack([stack(pair) for pair in zip(a, b, strict=True)])
    state = buffer.extend(buffer.init(step()), steps, mask=[[1, 1], [0, 1], [1, 1]])
    assert pairs(everything(buffer, state)) == [(1, 2), (10, 11), (20, 21), (21, 22), (22, 23)]


def test_a_reset_from_outside_ends_the_window():
    buffer = Buffer(8, view=Transitions(2, discount=0.5))
    state = buffer.add(buffer.truncate(filled(buffer, [step(1)])), step(10))
    batch = everything(buffer, state)
    assert (pairs(batch), batch.discount.tolist()) == ([(1, 2)], [0.5])
    assert batch.data["truncated"].tolist() == [True]


def test_a_time_limit_step_without_its_final_observation_is_cut_off():
    buffer = Buffer(8, view=Transitions(3, discount=0.5))
    cut = np.array([False, True, False])
    state = filled(buffer, [step(1), step(2, 10), step(10, end="T")], mask=~cut, truncate=cut)
    batch = everything(buffer, state)
    assert (pairs(batch), batch.discount.tolist()) == ([(1, 2), (10, 11)], [0.5, 0])


@pytest.mark.slow_after_first
@SAMPLERS
@pytest.mark.parametrize(
    ("stride", "expected"), [(1, [[2, 3], [3, 4], [4, 5]]), (2, [[2, 3], [4, 5]])]
)
def test_no_window_crosses_the_cursor(stride, expected, sampler):
    buffer = Buffer(4, view=Sequences(2, stride=stride), sampler=sampler)
    assert observations(buffer, filled(buffer, [step(x) for x in range(6)])) == expected


@pytest.mark.slow_after_first
@SAMPLERS
def test_extending_by_the_capacity_by_more_and_by_nothing(sampler):
    buffer = Buffer(4, sampler=sampler)
    state = buffer.extend(buffer.init({"obs": 0}), {"obs": np.arange(1, 5)})
    assert observations(buffer, state) == [1, 2, 3, 4]
    state = buffer.extend(state, {"obs": np.arange(5, 14)})
    assert observations(buffer, buffer.extend(state, {"obs": []})) == [10, 11, 12, 13]


@pytest.mark.slow
def test_a_late_update_revives_no_window():
    buffer = Buffer(4, view=Transitions(2), sampler=PROPORTIONAL)
    state = buffer.update_priorities(filled(buffer, [step(x) for x in range(5)]), index([0]), [100])
    batch = everything(buffer, state)
    assert batch.data["obs"].tolist() == [1, 2, 3]
    assert buffer.stats(state)["stale_updates"] == 1
    np.testing.assert_allclose(
        everything(buffer, buffer.add(state, step(5))).probability, [1 / 3] * 3
    )


@pytest.mark.slow
def test_a_huge_priority_leaves_no_trace():
    buffer = Buffer(4, sampler=PROPORTIONAL)
    state = filled(buffer, [step(x) for x in range(4)], priority=[1, 1, 0, 0])
    for priority in (1e8, 1):
        state = buffer.update_priorities(state, index([0]), [priority])
    assert buffer.get(state, index([0, 1, 2, 3])).probability.tolist() == [0.5, 0.5, 0, 0]
    assert set(buffer.sample(state, KEY, 10_000).data["obs"].tolist()) == {0, 1}


@pytest.mark.slow
def test_bad_priorities_are_skipped_and_counted():
    buffer = Buffer(4, sampler=PROPORTIONAL)
    state = filled(buffer, [step(x) for x in range(3)], priority=[2, 5, 9])
    state = buffer.update_priorities(state, index([0, 1, 2]), [np.nan, np.inf, -1])
    assert everything(buffer, state).probability.tolist() == [2 / 8, 5 / 8, 1 / 8]
    assert buffer.stats(state)["rejected_priorities"] == 2


@pytest.mark.parametrize("priority", [3e38, 1e300])
def test_huge_priorities_never_overflow_the_total(priority):
    buffer = Buffer(64, sampler=Prioritized(2.0))
    state = filled(buffer, [step()] * 64, priority=[priority] * 64)
    batch = buffer.sample(state, KEY, 8)
    assert (batch.probability.tolist(), batch.weight.tolist()) == ([1 / 64] * 8, [1] * 8)


def test_the_exponent_is_applied_once_to_the_default_priority():
    buffer = Buffer(4, sampler=Prioritized(0.5))
    state = buffer.add(filled(buffer, [step()], priority=[2.5]), step())
    np.testing.assert_array_max_ulp(everything(buffer, state).probability, np.float32([0.5, 0.5]))


@pytest.mark.slow_after_first
@SAMPLERS
@pytest.mark.parametrize("start", [2**31 - 4, 2**32 - 4])
def test_counters_wrap_without_harm(start, sampler):
    buffer = Buffer(7, view=Sequences(2, stride=3), sampler=sampler)
    state = buffer.extend(fast_forward(buffer.init({"obs": 0}), start), {"obs": np.arange(9)})
    starts = [x for x in range(2, 8) if (start + x) % 3 == 0]
    assert sorted(observations(buffer, state)) == [[x, x + 1] for x in starts]
    batch = buffer.get(state, index(start + np.arange(-1, 11)))
    assert (np.flatnonzero(batch.valid) - 1).tolist() == starts


def test_an_endless_episode_keeps_its_stride():
    buffer = Buffer(7, view=Sequences(2, stride=3, boundary="drop"))
    state = buffer.init(step()).unpacked()
    vars(state.ring)["episode_steps"] = state.ring.episode_steps + (2**30 - 3)
    state = state.packed()
    for x in range(12):
        state = buffer.add(state, step(x))
    assert [first for first, _ in observations(buffer, state)] == [
        x for x in range(5, 11) if (2**30 - 3 + x) % 3 == 0
    ]
    assert state.unpacked().ring.episode_steps[0] < 2**30


def test_counts_saturate():
    buffer = Buffer(1, overwrite=False)
    state = buffer.init(0).counted(dropped_steps=jax.numpy.int32(2**31 - 3))
    assert buffer.stats(buffer.extend(state, np.arange(9)))["dropped_steps"] == 2**31 - 1


@pytest.mark.slow
def test_a_priority_makes_no_window_across_episodes():
    buffer = Buffer(8, view=Sequences(3, boundary="drop"), sampler=Prioritized())
    state = buffer.update_priorities(filled(buffer, episodes([1, 2], [3, 4, 5])), index([1]), [1e9])
    assert observations(buffer, state) == [[3, 4, 5]]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("view", "expected"),
    [(Sequences(2, boundary="drop"), [[4, 5], [5, 6]]), (Episodes(3), [[4, 5, 6]])],
)
def test_a_half_overwritten_episode(view, expected):
    buffer = Buffer(4, view=view)
    assert observations(buffer, filled(buffer, episodes([1, 2, 3], [4, 5, 6]))) == expected


@pytest.mark.slow
def test_episodes_that_end_on_the_last_slot():
    buffer = Buffer(4, view=Episodes(4))
    state = buffer.init(step())
    for path, expected in [
        ([1, 2, 3, 4], [[1, 2, 3, 4]]),
        ([5, 6], [[5, 6, 0, 0]]),
        ([7, 8], [[5, 6, 0, 0], [7, 8, 0, 0]]),
        ([9, 10, 11], [[9, 10, 11, 0]]),
    ]:
        state = buffer.extend(state, stack(episodes(path)))
        assert observations(buffer, state) == expected


def stacked_steps(frames, size, end):
    padded = np.array([0] * (size - 1) + frames, np.uint8)
    stacks = np.lib.stride_tricks.sliding_window_view(padded, size)
    last = len(stacks) - 2
    return [
        step(end=end * (i == last)) | {"obs": stacks[i], "next_obs": stacks[i + 1]}
        for i in range(last + 1)
    ]


@pytest.mark.slow
def test_no_stack_reaches_across_a_truncation():
    buffer = Buffer(8, view=Transitions(), codecs={"obs": FrameStack(2)})
    steps = stacked_steps([1, 9], 2, "X") + stacked_steps([2, 3, 4], 2, "")
    assert observations(buffer, filled(buffer, steps)) == [[0, 1], [0, 2], [2, 3]]


def test_padding_makes_no_phantom_steps():
    buffer = Buffer(16, view=Transitions(), codecs={"obs": FrameStack(4)})
    batch = everything(buffer, filled(buffer, stacked_steps(list(range(1, 9)), 4, "T")))
    assert batch.data["terminated"].tolist() == [False] * 6 + [True]


@pytest.mark.slow_after_first
@SAMPLERS
@pytest.mark.parametrize("view", [Transitions(1), Sequences(1), Episodes(1)])
def test_the_smallest_settings(view, sampler):
    buffer = Buffer(1, num_envs=1, view=view, sampler=sampler, codecs={"obs": FrameStack(1)})
    steps = stacked_steps([1, 2], 1, "T") + stacked_steps([3, 4], 1, "T")
    state = buffer.extend(buffer.init(steps[0]), stack([stack([each]) for each in steps]))
    batch = buffer.sample(state, KEY, 1)
    assert [batch.data[name].item() for name in ("obs", "next_obs")] == [3, 4]
    assert (batch.probability.item(), batch.weight.item()) == (1, 1)


def test_a_full_queue_refuses_steps_and_no_return_spans_the_gap():
    buffer = Buffer(2, view=Transitions(2, discount=0.5), overwrite=False)
    state = filled(buffer, [step(x, reward=x) for x in (1, 2, 3)])
    assert buffer.stats(state)["dropped_steps"] == 1
    state, first = buffer.pop(state)
    _, second = buffer.pop(buffer.add(state, step(4, reward=4)))
    assert [batch.data["reward"].item() for batch in (first, second)] == [2, 2]
    assert (pairs(second), second.discount.item()) == ([(2, 3)], 0.5)


@pytest.mark.slow
def test_an_epoch_gives_each_item_once_and_is_traced_once():
    buffer, traces = Buffer(8), []

    @jax.jit
    def one_pass(state):
        traces.append(None)
        return jax.lax.map(lambda i: buffer.epoch(state, KEY, 2, i), np.arange(3))

    state = buffer.extend(buffer.init(0), np.arange(1, 6))
    batches = one_pass(state)
    assert batches.valid.ravel().tolist() == [True] * 5 + [False]
    assert sorted(batches.data[batches.valid].tolist()) == [1, 2, 3, 4, 5]
    assert sorted(one_pass(buffer.add(state, 6)).data.ravel().tolist()) == [1, 2, 3, 4, 5, 6]
    assert len(traces) == 1
    assert not buffer.epoch(state, KEY, 2, 2**31 - 1).valid.any()


def test_a_hindsight_goal_is_from_the_same_episode():
    def goals(x):
        return {"achieved_goal": np.float32(x), "desired_goal": np.float32(-1)}

    steps = [
        each | {"obs": goals(0), "next_obs": goals(each["obs"])}
        for each in episodes([1, 2], [10, 11, 12])
    ]
    buffer = Buffer(8, view=jaxreplay.Hindsight(lambda a, d: a == d, horizon=9, ratio=1.0))
    batch = buffer.sample(filled(buffer, steps), KEY, 500)
    achieved, desired = (batch.data["next_obs"][name].tolist() for name in goals(0))
    later = {(1, 1), (1, 2), (2, 2), (10, 10), (10, 11), (10, 12), (11, 11), (11, 12), (12, 12)}
    assert set(zip(achieved, desired, strict=True)) == later
    np.testing.assert_array_equal(batch.data["reward"], np.equal(achieved, desired))


def test_array_rewards_and_integer_rewards_give_float_returns():
    buffer = Buffer(4, view=Transitions(2, discount=0.5))
    steps = [step() | {"reward": np.array(reward, np.int32)} for reward in ([1, 3], [1, -1])]
    assert everything(buffer, filled(buffer, steps)).data["reward"].tolist() == [[1.5, 2.5]]


def test_episode_stats_count_whole_episodes_over_all_envs():
    buffer = Buffer(10, num_envs=2)
    a = episodes([1, 1, 1], [2, 2], [9, 9])[:-1]  # The first is half overwritten, the last open.
    b = episodes([3], [4], [5, 5, 5, 5], end="X")
    steps = stack([stack(pair) for pair in zip(a, b, strict=True)])
    state = buffer.extend(buffer.init(step()), steps | {"reward": steps["obs"]})
    found = {name: float(value) for name, value in buffer.episode_stats(state).items()}
    expected = {"count": 3} | {
        f"{subject}_{name}": getattr(np, name)(values)
        for subject, values in {"return": [4, 4, 20], "length": [2, 1, 4]}.items()
        for name in ("mean", "std", "min", "max")
    }
    assert found == pytest.approx(expected)
    assert buffer.episode_stats(state, last=3)["length_max"] == 2


def test_write_back_to_first_steps_and_under_a_mask_of_steps():
    buffer = Buffer(8, view=Sequences(2, boundary="pad"))
    state = filled(buffer, episodes([1, 2, 3], [4, 5]))
    state = buffer.write_back(state, index([0, 0]), {"reward": [7, 8]})
    values, mask = {"reward": [[10, 11], [12, 13], [14, 15]]}, [[0, 1], [1, 1], [0, 1]]
    state = buffer.write_back(state, index([0, 2, 3]), values, mask=mask)
    steps = buffer.get(state, index(range(5)), view=jaxreplay.Steps())
    assert steps.data["reward"].tolist() == [8, 11, 12, 0, 15]
