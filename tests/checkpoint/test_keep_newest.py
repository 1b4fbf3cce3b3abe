"""Restoring into a smaller capacity."""

import dataclasses

import jax
import numpy as np
import pytest
from checkpoint.test_checkpoint import FIXTURES, play, played, small_chunks  # noqa: F401
from contract import EXAMPLE, Case
from helpers import everything, needs_meshes

from jaxreplay import Buffer, Compressed, FrameStack, Mixture, Sharded, Stateful, restore, save
from jaxreplay._src.checkpoint import groups


def shrunk(harness, path, length):
    """Moves the buffer and the model to shorter rings."""
    harness.case, model = dataclasses.replace(harness.case, length=length), harness.model
    harness.buffer, model.length = harness.case.buffer(), length
    harness.state = restore(path, harness.buffer, EXAMPLE, keep_newest=True)
    for env in model.envs:
        env.oldest = max(env.oldest, len(env.steps) - length)
        while model.sharing and env.num_frames - env.frames[env.oldest] > model.frame_room():
            env.oldest += 1
    model.truncate([True] * len(model.envs))
    return harness


@pytest.mark.slow
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize(
    "case",
    [
        Case("pad-history", "max", "frames", length=40),
        Case("cross-history", "max", length=12),
        Case("episodes", "max", length=12),
    ],
    ids=str,
)
def test_the_newest_steps_and_their_items_are_kept(case, tmp_path):
    harness = played(case)
    often = {"seed": 1, "kept": 1.0, "ends": 0.2, "breaks": 0.5, "options": True}
    harness.call(often | {"name": "extend"})
    save(tmp_path, harness.buffer, harness.state)
    shrunk(harness, tmp_path, 7).check(0)
    assert harness.model.drawable()
    play(harness, 10).check(0)


@pytest.mark.slow
def test_a_file_of_the_first_format():
    case = Case("cross-stride", "uniform", "cast")
    play(shrunk(played(case), FIXTURES / "v1" / str(case), 5), 10).check(0)


def test_it_is_asked_for_and_allows_any_capacity(tmp_path):
    buffer = Buffer(8)
    save(tmp_path, buffer, buffer.extend(buffer.init(0), np.arange(6)))
    with pytest.raises(ValueError, match=r"`capacity` is 8 in the file.*`keep_newest=True`"):
        restore(tmp_path, Buffer(4), 0)
    for capacity, expected in [(4, [2, 3, 4, 5]), (8, [0, 1, 2, 3, 4, 5])]:
        state = restore(tmp_path, Buffer(capacity), 0, keep_newest=True)
        assert everything(Buffer(capacity), state).data.tolist() == expected


@pytest.mark.slow
@needs_meshes
def test_a_stateful_mixture_with_a_sharded_buffer(tmp_path):
    def mixture(capacity):
        plain = Buffer(capacity, num_envs=2)
        return Mixture({"a": plain, "b": Sharded(plain, jax.make_mesh((2,), ("x",)), "x")})

    steps = np.arange(8).reshape(4, 2)
    states = {name: b.extend(b.init(0), steps) for name, b in mixture(8).buffers.items()}
    Stateful(mixture(8), states).save(tmp_path)
    replay = Stateful.restore(tmp_path, mixture(4), 0, keep_newest=True)
    assert sorted(replay.sample(8, replace=False).data.tolist()) == [4, 4, 5, 5, 6, 6, 7, 7]


@pytest.mark.slow
@pytest.mark.parametrize("num_noisy", [0, 60])
def test_compressed_frames_that_share_tiles_with_much_older_ones(num_noisy, tmp_path):
    """The large buffer's pointers reach further back than the small one's can."""
    random = np.random.default_rng(0)
    frames = np.repeat(random.integers(0, 256, (1, 32, 32), np.uint8), 461, 0)
    frames[np.arange(461), 0, 0] = np.arange(461) % 251
    frames[400 - num_noisy : 400] = random.integers(0, 256, (num_noisy, 32, 32), np.uint8)
    stacks = np.stack([frames[:-1], frames[1:]], 1)
    large, small = (
        Buffer(capacity, codecs={"obs": (FrameStack(2), Compressed(2))}) for capacity in (4000, 80)
    )
    example = {"obs": stacks[0]}
    save(tmp_path, large, large.extend(large.init(example), {"obs": stacks[:400]}))

    state = restore(tmp_path, small, example, keep_newest=True)
    for end in (400, 430, 460):
        batch = everything(small, state)
        assert batch.index.t.tolist() == list(range(end - len(batch.valid), end))
        np.testing.assert_array_equal(batch.data["obs"], stacks[batch.index.t])
        # Noise takes over twice the room that a frame has here.
        assert 20 <= len(batch.valid) < 80 if num_noisy else len(batch.valid) == 80
        state = small.extend(state, {"obs": stacks[end : end + 30]})


@pytest.mark.slow
def test_many_small_compressed_rings_take_little_memory_to_load(tmp_path, monkeypatch):
    large, small = (Buffer(64 * n, num_envs=64, codecs={"obs": Compressed(4)}) for n in (200, 100))
    frames = np.arange(3 * 64, dtype=np.uint8).reshape(3, 64, 1, 1) * np.ones((32, 32), np.uint8)
    example = {"obs": frames[0, 0]}
    save(tmp_path, large, large.extend(large.init(example), {"obs": frames}))

    def live():
        return sum(array.nbytes for array in jax.live_arrays())

    before, in_use, read = live(), [], groups.read
    monkeypatch.setattr(groups, "read", lambda *args: (in_use.append(live()), read(*args))[1])
    state = restore(tmp_path, small, example, keep_newest=True)
    assert max(in_use) - before < 1.5 * small.spec(example, 1).nbytes
    batch = everything(small, state)
    np.testing.assert_array_equal(batch.data["obs"], frames.swapaxes(0, 1).reshape(-1, 32, 32))
