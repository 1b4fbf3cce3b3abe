"""Pending writes travel as one array, and arrive as the buffer's own methods would write them."""

import gc
import signal
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_same
from kernel_cases import CASES, MIXED, PER, KernelCase, spec

from jaxreplay import Buffer, Index, Prioritized, Stateful, Transitions
from jaxreplay._src.stateful.staging import Pending, Update

# With an array that is too large to join, and with no random key, which NumPy can't hold.
HOST_STEP = {name: x for name, x in MIXED.items() if name != "key"} | {"large": spec("u1", 30_000)}
STAGED = [
    KernelCase(Transitions(2), PER, HOST_STEP),
    *map(CASES.get, ("brax", "dm-env", "bare-array")),
]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("case", STAGED, ids=["mixed", "brax", "dm-env", "bare-array"])
@pytest.mark.parametrize("path", ["kernel", "jax"])
def test_staged_writes_equal_the_buffers_own(case, path, on_path):
    buffer, random = case.buffer(), np.random.default_rng(0)
    with on_path(path, "Extend", "Sample"):
        replay = Stateful(buffer, buffer.init(case.example), check_steps=False)
        state, key = buffer.init(case.example), jax.random.split(jax.random.key(0))[0]
        for i in range(24):
            step, options = case.steps(random)
            options = [{}, options, {"truncate": options["mask"]}, {"mask": options["mask"]}][i % 4]
            replay.add(step, **options)
            state = buffer.add(state, step, **options)
            if i > 8 and i % 3:
                key, own = jax.random.split(key)
                assert_same(replay.sample(5).index, buffer.sample(state, own, 5).index)
            index, priority = case.update(random, np.asarray(state.ring.end))
            mask = [None, priority > 0.5, np.bool_(i % 2)][i % 3]
            state = buffer.update_priorities(state, index, priority, mask=mask)
            if i % 5 < 3:
                replay.update_priorities(index, priority, mask=mask)
                continue
            given = index, priority, mask = jax.tree.map(jnp.array, (index, priority, mask))
            replay.update_priorities(index, priority, mask=mask)
            for array in jax.tree.leaves(given):
                array.delete()  # As when the learner donates it.
        assert_same(replay.state, state)


def test_small_arrays_are_joined_at_whole_words():
    pending = Pending()
    assert pending.append({"": Update(*np.int32([[1], [2]]), np.float32([0]), np.array([True]))})
    assert not pending.append({"": Update(*np.int32([[1], [2]]), jnp.zeros(1), None)})
    assert [x.tolist() for x in jax.tree.leaves(pending.argument)] == [[1, 2, 0, 1]]


@pytest.fixture
def learning():
    """A `Stateful` that holds the steps 0 and 1, and has sampled."""
    buffer = Buffer(4, sampler=Prioritized(1.0, eps=0.0))
    replay = Stateful(buffer, buffer.extend(buffer.init(0), np.arange(2)))
    replay.sample(2)
    return replay


def test_a_learners_priorities_run_with_the_next_sample(learning, monkeypatch):
    monkeypatch.setattr(learning._owner.programs, "write", None)  # The program for a lone write.
    priority = jnp.array([0, np.nan])
    with jax.debug_nans(True):
        learning.update_priorities(Index(0, [0, 1]), priority)
    learning.add(7, priority=0.0)
    assert learning.sample(2).data.tolist() == [1, 1]
    assert learning.stats()["rejected_priorities"] == 1


def test_ctrl_c_while_sample_waits_for_the_learner_keeps_the_writes(learning, monkeypatch):
    run = learning._owner._run

    def interrupted(*args):
        signal.raise_signal(signal.SIGINT)
        return run(*args)

    learning.update_priorities(Index(0, [0, 1]), jnp.zeros(2))
    learning.add(7)
    monkeypatch.setattr(learning._owner, "_run", interrupted)
    with pytest.raises(KeyboardInterrupt):
        learning.sample(2)
    monkeypatch.undo()
    assert learning.sample(2).data.tolist() == [7, 7]
    assert learning.num_items() == 3


def test_a_stateful_that_has_sampled_frees_its_state_without_the_garbage_collector():
    buffer = Buffer(4)
    replay = Stateful(buffer, buffer.init(0))
    replay.add(7)
    replay.sample(2)
    owner = weakref.ref(replay._owner)
    gc.disable()
    try:
        del replay
        assert owner() is None
    finally:
        gc.enable()
