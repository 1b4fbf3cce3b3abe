"""Writers whose steps are so large that the kernel reads them straight from shared memory."""

import jax
import numpy as np
import pytest
from helpers import assert_same, index, stack
from stateful.actor_programs import numbered
from stateful.test_actors import replay_of, steps, stored

from jaxreplay import Buffer, Prioritized
from jaxreplay._src.buffer import writing
from jaxreplay._src.stateful.actors.channel import Channel
from jaxreplay._src.stateful.actors.intake import Intake
from jaxreplay._src.steps import Picked, Rows, inputs

WIDTH = 2**16  # A channel of two envs holds 31 such rows.


@pytest.fixture
def rows_added_in_place(kernel, monkeypatch):
    found, add = [], Intake._add_in_place

    def counted(self, feed, *args):
        before = feed.channel.header.taken
        add(self, feed, *args)
        found.append(feed.channel.header.taken - before)

    monkeypatch.setattr(Intake, "_add_in_place", counted)
    return found


def wide(numbers):
    """Steps `[T, E]`, each of which is filled with its number."""
    return stack([stack([numbered(n, width=WIDTH) for n in row]) for row in numbers])


@pytest.mark.jax_version
@pytest.mark.slow_after_first
@pytest.mark.parametrize("envs", [range(2, -1, -2), range(1, 3)])
def test_they_keep_their_order_masks_ends_and_priorities(envs, rows_added_in_place):
    random, buffer = np.random.default_rng(0), Buffer(3 * 90, num_envs=3, sampler=Prioritized(1.0))
    numbers = np.arange(1, 161).reshape(80, 2)  # These go round the channel more than twice.
    mask, ends = random.random((2, 80, 2)) < np.reshape([0.8, 0.2], (2, 1, 1))
    ends &= mask
    with replay_of(buffer, numbered(0, width=WIDTH)) as replay:
        with replay.writer(envs) as writer:
            for part in np.split(np.arange(80), [7, 33, 34]):
                options = {"mask": mask[part], "truncate": ends[part], "priority": numbers[part]}
                writer.extend(wide(numbers[part]), **options)
        assert sum(rows_added_in_place) > 40
        assert replay.num_items() == mask.sum()
        for column, env in enumerate(envs):
            data, kept = stored(replay, env), mask[:, column]
            assert data["head"].tolist() == numbers[kept, column].tolist()
            assert (data["body"] == data["head"][:, None]).all()
            assert data["truncated"].tolist() == [*ends[kept, column][:-1], True]
        batch = replay.sample(16)
        np.testing.assert_allclose(
            batch.probability, batch.data["head"] / numbers[mask].sum(), rtol=1e-5
        )


@pytest.mark.slow
def test_a_small_buffer_keeps_the_newest_and_a_queue_loses_none(rows_added_in_place):
    sent = wide(np.arange(100).reshape(50, 2))
    with replay_of(Buffer(20, num_envs=2), numbered(0, width=WIDTH)) as replay:
        with replay.writer(range(2)) as writer:
            writer.extend(sent)
        assert rows_added_in_place
        assert stored(replay, 1)["body"][:, -1].tolist() == list(range(81, 100, 2))
    with replay_of(Buffer(20, num_envs=2, overwrite=False), numbered(0, width=WIDTH)) as replay:
        writer = replay.writer(range(2))
        writer.extend(jax.tree.map(lambda x: x[:30], sent))
        popped = [replay.pop(timeout=60).data["body"][:, -1] for _ in range(30)]
        assert np.ravel(popped).tolist() == list(range(60))


def test_they_may_have_an_empty_field(rows_added_in_place):
    sent = wide(np.arange(20)[:, None]) | {"nothing": np.zeros((20, 1, 0), np.float32)}
    with replay_of(Buffer(20), jax.tree.map(lambda x: x[0, 0], sent)) as replay:
        with replay.writer(range(1)) as writer:
            writer.extend(sent)
        assert rows_added_in_place
        assert stored(replay)["body"][:, -1].tolist() == list(range(20))


@pytest.mark.parametrize("path", ["kernel", "jax"])
def test_picked_rows_are_added_as_if_gathered(path, on_path):
    buffer, picks = Buffer(6, num_envs=2), np.int32([[4, 0], [4, 2], [1, 3], [0, 0]])
    state, mask = buffer.init(numbered(0)), picks != 2
    choices = inputs.rows(state.schema, steps(10, 15), (5,), None, None, None).leaves
    with on_path(path, "Extend"):
        picked = Picked(choices, picks, Rows([], mask, None, None, None))
        state = jax.jit(lambda *x: writing.extend(buffer._engine, *x))(state, picked)
    found = buffer.get(state, index([1, 2, 3, 0, 1, 2], np.repeat([0, 1], 3))).data
    assert_same(found, stack([numbered(n) for n in (14, 11, 10, 10, 13, 10)]))


def test_the_pause_shrinks_while_an_actor_fills_its_channel_and_grows_back():
    with replay_of(Buffer(4)) as replay:
        info = replay.writer(0)._info
    memory = lambda size: type("Memory", (), {"buffer": bytearray(size)})  # noqa: E731
    channel, pauses = Channel(info, (1,), None, memory), []
    for number in [1] + [channel.num_rows] * 6 + [1]:
        channel.sent = channel.header.taken = channel.sent + number
        pauses.append(channel.seconds_to_gather())
    assert pauses[0] == pauses[-1] == 0.005
    assert pauses[:-1] == sorted(pauses[:-1], reverse=True)
    assert pauses[-2] < 0.0001
