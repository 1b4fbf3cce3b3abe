"""A restore ends the episodes in progress, unless the envs go on too."""

import jax
import numpy as np
import pytest
from helpers import everything, filled, needs_meshes, stack, step

from jaxreplay import (
    Buffer,
    Fields,
    Index,
    Mixture,
    Prioritized,
    Sharded,
    Stateful,
    Transitions,
    restore,
    save,
)
from jaxreplay._src.checkpoint import stacks

VIEW = Transitions(3, discount=0.5)
BEFORE, FRESH = [step(0), step(1)], [step(100), step(101)]


@pytest.mark.slow_after_first
@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize("capacity", [8, 6])
def test_no_item_joins_a_saved_episode_to_a_fresh_one(capacity, tmp_path):
    saved, buffer = Buffer(8, view=VIEW), Buffer(capacity, view=VIEW)
    save(tmp_path, saved, filled(saved, BEFORE))
    state = buffer.extend(restore(tmp_path, buffer, step(), keep_newest=True), stack(FRESH))
    batch = everything(buffer, state)
    assert (batch.data["obs"].tolist(), batch.data["next_obs"].tolist()) == ([0, 1], [2, 2])
    assert (batch.data["truncated"].tolist(), batch.discount.tolist()) == ([1, 1], [0.25, 0.5])


def test_episodes_go_on_if_that_is_asked_for(tmp_path):
    buffer = Buffer(8, view=VIEW)
    save(tmp_path, buffer, filled(buffer, BEFORE))
    state = restore(tmp_path, buffer, step(), continue_episodes=True)
    batch = everything(buffer, buffer.extend(state, stack([step(2), step(3)])))
    assert (batch.data["next_obs"].tolist(), batch.data["truncated"].tolist()) == ([3, 4], [0, 0])
    with pytest.raises((TypeError, ValueError), match="`continue_episodes`"):
        restore(tmp_path, buffer, step(), continue_episodes="no")


@pytest.mark.slow
@needs_meshes
def test_in_every_buffer_of_a_mixture(tmp_path):
    plain = Buffer(16, num_envs=2, view=VIEW, sampler=Prioritized())
    buffers = {"plain": plain, "sharded": Sharded(plain, jax.make_mesh((2,), ("x",)), "x")}
    before, fresh = (stack([stack([x, x]) for x in steps]) for steps in (BEFORE, FRESH))
    states = {name: each.extend(each.init(step()), before) for name, each in buffers.items()}
    save(tmp_path, Mixture(buffers), states)
    for name, state in restore(tmp_path, Mixture(buffers), step()).items():
        state = buffers[name].extend(state, fresh)
        batch = buffers[name].get(state, Index([0, 0, 1, 1], [0, 1, 0, 1]))
        assert buffers[name].num_items(state) == 4
        assert batch.data["next_obs"].tolist() == [2] * 4
        np.testing.assert_allclose(batch.probability, 0.25)


@pytest.mark.slow
@pytest.mark.usefixtures("optimizing_compiler")
def test_ending_them_copies_nothing(tmp_path, monkeypatch):
    buffer, truncated, extra = Buffer(10**5, view=VIEW, sampler=Prioritized()), stacks.truncated, []

    def measuring(*args):
        memory = truncated.lower(*args).compile().memory_analysis()
        new = memory.output_size_in_bytes - memory.alias_size_in_bytes
        extra.append(new + memory.temp_size_in_bytes)
        return truncated(*args)

    monkeypatch.setattr(stacks, "truncated", measuring)
    save(tmp_path, buffer, filled(buffer, BEFORE))
    assert buffer.num_items(restore(tmp_path, buffer, step())) == 2
    assert extra[0] < buffer.spec(step(), 1).nbytes / 100


@pytest.mark.slow
@pytest.mark.parametrize(("continues", "expected"), [(False, [2, 2, 102]), (True, [101, 102])])
def test_a_stateful_restores_likewise(tmp_path, continues, expected):
    buffer = Buffer(8, view=Transitions(3))
    Stateful(buffer, filled(buffer, [step(0), step(1)])).save(tmp_path)
    options = {"continue_episodes": continues, "check_steps": not continues}
    replay = Stateful.restore(tmp_path, buffer, step(), **options)
    replay.extend(stack([step(100), step(101)]))
    if not continues:
        replay.truncate()
    assert everything(buffer, replay.state).data["next_obs"].tolist()[:3] == expected


@pytest.mark.slow
def test_fields_that_init_refuses_still_open_a_checkpoint_that_has_them(tmp_path, monkeypatch):
    buffer = Buffer(8, fields=Fields(terminated="done", truncated="truncation"))
    steps = [{"x": x, "done": False, "truncation": False} for x in (7, 8)]
    with monkeypatch.context() as earlier_release:
        earlier_release.setattr("jaxreplay._src.buffer.methods.check_flags", lambda schema: None)
        save(tmp_path, buffer, filled(buffer, steps))
    assert everything(buffer, restore(tmp_path, buffer, steps[0])).data["x"].tolist() == [7, 8]
