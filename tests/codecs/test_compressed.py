"""`Compressed` returns every frame bit for bit, and holds as many as it says."""

import dataclasses
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from beside_zstd import filled as filled_in_place
from beside_zstd import random_play
from helpers import KEY, assert_same, everything, index, rows, stack

from jaxreplay import (
    Archive,
    Buffer,
    Cast,
    Codec,
    Compressed,
    Episodes,
    Fields,
    FrameStack,
    Sequences,
    Sharded,
    SharedNext,
    Stateful,
    datasets,
    restore,
    save,
)
from jaxreplay._src.codecs.compressed import store


def scenes(count, side=32, channels=3, noisy=()):
    """Frames of a sprite that crosses a fixed picture. Those numbered in `noisy` are noise."""
    random = np.random.default_rng(0)
    picture = random.integers(0, 256, (side // 8, side // 8, channels), np.uint8)
    frames = np.stack([picture.repeat(8, 0).repeat(8, 1)] * count)
    for t, frame in enumerate(frames):
        row, column = t * 3 % (side - 5), t * 7 % (side - 5)
        frame[row : row + 5, column : column + 5] = t % 251
    frames[list(noisy)] = random.integers(0, 256, (len(noisy), *frames.shape[1:]), np.uint8)
    return frames


def compressed(capacity, ratio, **options):
    return Buffer(capacity, codecs={"obs": Compressed(ratio)}, **options)


def holding(buffer, frames):
    return buffer.extend(buffer.init({"obs": frames[0]}), {"obs": frames})


def assert_holds_the_newest(buffer, state, frames):
    """Returns how many frames the state holds."""
    found = everything(buffer, state).data["obs"]
    assert_same(found, frames[len(frames) - len(found) :])
    return len(found)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("game", "ratio"), [("pong", 8), ("breakout", 8), ("seaquest", 5.5), ("ms_pacman", 5.5)]
)
def test_atari_fills_the_capacity_through_resets_and_laps(game, ratio):
    steps = list(random_play(game, 3584))
    assert sum(step["terminated"] for step in steps) >= 3
    plain = Buffer(1024, codecs={"obs": FrameStack(4)})
    buffer = Buffer(1024, codecs={"obs": (FrameStack(4), Compressed(ratio))})
    replay = filled_in_place(buffer, steps[:1024])
    for start in range(1024, len(steps), 256):
        replay.extend(stack(steps[start : start + 256]))
        assert replay.num_items() == 1024
        oldest = start + 256 - 1024
        assert_same(replay.get(index(range(oldest, oldest + 64))).data, stack(steps[oldest:][:64]))
    assert_same(everything(buffer, replay.state).data, stack(steps[-1024:]))
    few_frames = 16 * 84 * 84
    assert buffer.spec(steps[0], 1).nbytes < plain.spec(steps[0], 1).nbytes / ratio + few_frames


@pytest.mark.parametrize("num_envs", [None, 64])
def test_a_million_atari_transitions_take_under_a_gigabyte(num_envs):
    frames = jax.ShapeDtypeStruct((4, 84, 84), np.uint8)
    buffer = Buffer(10**6, num_envs=num_envs, codecs={"obs": (FrameStack(4), Compressed(8))})
    state = jax.eval_shape(lambda: buffer.init({"obs": frames, "next_obs": frames}))
    assert 0.85e9 < sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) < 1e9


def test_noise_makes_old_steps_leave_and_the_printed_ratio_holds_it_all():
    buffer, frames = compressed(300, 8), scenes(900, 64, noisy=range(600, 900, 5))
    state = holding(buffer, frames[:300])
    state = buffer.extend(state, {"obs": frames[300:600]})
    assert assert_holds_the_newest(buffer, state, frames[:600]) == 300
    assert float(re.search(r"compresses (\S+) times", str(state))[1]) > 8
    assert "leave early" not in str(state)

    state = buffer.extend(state, {"obs": frames[600:]})
    assert 100 < assert_holds_the_newest(buffer, state, frames) < 200
    advised = compressed(300, float(re.search(r"use Compressed\((.*)\)", str(state))[1]))
    assert advised.num_items(holding(advised, frames[600:])) == 300


@pytest.mark.slow
@pytest.mark.usefixtures("layout")
def test_pure_noise_one_step_at_a_time_past_the_wrap_of_every_counter():
    buffer, frames = compressed(60, 2), scenes(1100, noisy=range(1100))  # Over 2^16 tiles.
    state = buffer.init({"obs": frames[0]}).unpacked()
    (held,) = state.arrays.held
    late = dataclasses.replace(held.nodes, end=held.nodes.end + np.int32(2**31 - 2**16))
    arrays = dataclasses.replace(state.arrays, held=[dataclasses.replace(held, nodes=late)])
    state = dataclasses.replace(state, arrays=arrays).packed()
    for t, frame in enumerate(frames):
        state = buffer.add(state, {"obs": frame})
        if t % 50 == 49:
            assert 20 < assert_holds_the_newest(buffer, state, frames[: t + 1]) < 35
    assert "remove Compressed" in str(state)


@pytest.mark.slow
def test_a_burst_of_noise_after_blank_frames_evicts_all_that_it_overwrites():
    buffer = compressed(4000, 40)
    frames = np.concatenate([np.zeros((2000, 32, 32, 3), np.uint8), scenes(99, noisy=range(99))])
    state = holding(buffer, frames[:2000])
    assert buffer.num_items(state) == 2000
    for t in range(2000, len(frames)):
        state = buffer.add(state, {"obs": frames[t]})
        oldest = int(buffer.span(state)[0])
        assert_same(buffer.get(state, index([oldest])).data["obs"], frames[oldest][None])
    assert oldest > 2000


@pytest.mark.slow
def test_colliding_hashes_cost_room_and_change_no_value(monkeypatch):
    monkeypatch.setattr(store, "_hashes", lambda nodes: nodes[..., 0] & 1)
    buffer, frames = compressed(51, 1.5), scenes(120)
    assert 20 < assert_holds_the_newest(buffer, holding(buffer, frames), frames) < 51


def random_bits(shape, dtype):
    size = 30 * np.prod(shape, dtype=int) * np.dtype(dtype).itemsize
    values = np.random.default_rng(1).integers(0, 256, size, np.uint8).view(dtype)
    return values.reshape(30, *shape)


@pytest.mark.slow
@pytest.mark.parametrize(
    "make",
    [
        lambda: random_bits((3, 21, 10), np.float32),  # With NaNs of every kind.
        lambda: random_bits((210, 160, 3), np.uint8),
        lambda: {
            "image": random_bits((17, 19), jnp.bfloat16),
            "mask": random_bits((9, 9), np.uint8) > 99,
            "vector": random_bits((5,), np.complex64),
            "scalar": random_bits((), np.int16),
            "nothing": random_bits((0,), np.int32),
            "key": jax.random.split(KEY, 30),
        },
    ],
    ids=["floats, channels first", "a whole Atari screen", "a pytree"],
)
def test_any_shape_and_dtype_comes_back_bit_for_bit(make):
    steps, buffer = {"obs": make()}, compressed(24, 1)
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    found = buffer.get(state, index(range(22, 30))).data
    assert_same(found, jax.tree.map(lambda x: x[22:], steps))


@pytest.mark.slow
def test_a_queue_refuses_noise_that_it_has_no_room_for_and_loses_nothing():
    buffer, frames = compressed(60, 3, overwrite=False), scenes(60, noisy=range(20, 60))
    together, one_by_one = holding(buffer, frames), buffer.init({"obs": frames[0]})
    for frame in frames:
        one_by_one = buffer.add(one_by_one, {"obs": frame})
    kept = int(buffer.num_items(together))
    assert 25 < kept < 45
    for state in (together, one_by_one):
        assert_same(everything(buffer, state).data["obs"], frames[:kept])
        assert buffer.stats(state)["dropped_steps"] == 60 - kept


@pytest.mark.slow
@pytest.mark.usefixtures("layout")
@pytest.mark.parametrize("num_rows", [2, 7])
def test_a_queue_fills_at_the_same_step_however_many_rows_come_at_once(num_rows):
    """Each picture of noise comes three times, so it shares tiles within writes and across them."""
    buffer = compressed(600, 12, overwrite=False)
    frames = scenes(70, noisy=range(70)).repeat(3, 0)
    together = one_by_one = buffer.init({"obs": frames[0]})
    for start in range(0, len(frames), num_rows):
        together = buffer.extend(together, {"obs": frames[start : start + num_rows]})
    for frame in frames:
        one_by_one = buffer.add(one_by_one, {"obs": frame})
    kept = int(buffer.num_items(one_by_one))
    assert 50 < kept < 150
    assert_same(everything(buffer, together).data["obs"], frames[:kept])


@pytest.mark.slow
@pytest.mark.usefixtures("optimizing_compiler")
def test_a_short_extend_into_a_queue_needs_no_more_memory_in_a_larger_one():
    def temporary_bytes(length):
        buffer, frames = compressed(4 * length, 8, num_envs=4, overwrite=False), scenes(8, 64)
        state = jax.eval_shape(lambda: buffer.init({"obs": frames[0]}))
        steps = {"obs": frames.reshape(2, 4, 64, 64, 3)}
        compiled = jax.jit(buffer.extend, donate_argnums=0).lower(state, steps).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(10_000) < 1.1 * temporary_bytes(1000)


@pytest.mark.slow_after_first
@pytest.mark.parametrize("num_rows", [1, 25, 300])
@pytest.mark.parametrize("codec", [SharedNext(), Compressed(4)], ids=["shared", "compressed"])
def test_episodes_that_are_evicted_before_they_end_count_as_lost(codec, num_rows):
    """A ring has 60 slots, and room for 15 to 35 of these steps, whose frames are all different."""
    lengths = [45, 5, 45, 45, 5, 5, 45, 5, 45, 5, 45, 5]
    frames = scenes(600, 16, noisy=range(600))
    ends = np.isin(np.arange(300), np.cumsum(lengths) - 1)
    steps = {"obs": frames[:300], "next_obs": frames[300:], "terminated": ends}
    fields = Fields(truncated=None)
    buffer = Buffer(60, view=Episodes(5), codecs={"obs": codec}, fields=fields)
    state, extend = buffer.init(rows(steps, 0)), jax.jit(buffer.extend)
    for start in range(0, 300, num_rows):
        state = extend(state, rows(steps, slice(start, start + num_rows)))
    assert buffer.stats(state)["lost_episodes"] == lengths.count(45)
    assert everything(buffer, state).length.tolist() == [5]


@pytest.mark.slow
def test_under_vmap_and_sharded_each_env_keeps_its_own_frames():
    frames = np.stack([scenes(50), scenes(50, noisy=range(50))], 1)
    single = compressed(30, 2)
    states = jax.vmap(lambda frames: holding(single, frames), 1)(frames)
    held = [assert_holds_the_newest(single, rows(states, i), frames[:, i]) for i in range(2)]
    assert held[0] == 30 > held[1] > 8

    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("data",))
    buffer = Sharded(compressed(60, 2, num_envs=2), mesh, "data")
    state = buffer.extend(buffer.init({"obs": frames[0, 0]}), {"obs": frames})
    assert buffer.span(state)[0].tolist() == [50 - number for number in held]
    batch = rows(buffer.sample(state, KEY, 64), slice(None))
    assert_same(batch.data["obs"], frames[batch.index.t, batch.index.env])
    assert "leave early" in str(state)


@pytest.mark.slow
def test_an_archive_gets_the_steps_that_leave_early(tmp_path):
    frames = scenes(100, noisy=range(30, 100))
    steps = {"obs": frames, "terminated": np.zeros(100, bool), "truncated": np.zeros(100, bool)}
    buffer = compressed(100, 4)
    with Stateful(buffer, buffer.init(rows(steps, 0)), archive=Archive(tmp_path)) as replay:
        replay.extend(steps)
        assert replay.num_items() < 30
        assert "leave early" in str(replay)
    assert_same(datasets.load_archive(tmp_path)["obs"], frames)


@pytest.mark.slow
def test_a_checkpoint_stays_compressed_and_goes_on_as_the_unbroken_run(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxreplay._src.checkpoint.api._SMALLEST_CHUNK", 2**14)
    # One picture of noise, which zstd would not find again in the next chunk.
    frames = scenes(601, noisy=range(400, 601, 4)) ^ scenes(1, noisy=[0])
    steps = {"obs": frames[:-1], "next_obs": frames[1:]}
    example, early, late = (rows(steps, x) for x in (0, slice(300), slice(300, None)))

    def buffer_of(capacity, ratio):
        return Buffer(capacity, codecs={"obs": (SharedNext(), Compressed(ratio))})

    buffer = buffer_of(200, 2.5)
    unbroken = buffer.extend(buffer.init(example), early)
    save(tmp_path, buffer, unbroken)
    assert sum(x.stat().st_size for x in tmp_path.rglob("*.zst")) < frames[:200].nbytes / 3

    resumed = restore(tmp_path, buffer, example, continue_episodes=True)
    assert str(resumed) == str(unbroken)
    resumed, unbroken = (buffer.extend(state, late) for state in (resumed, unbroken))
    assert assert_holds_the_newest(buffer, resumed, steps["obs"]) < 200
    assert str(resumed) == str(unbroken)
    assert_same(buffer.sample(resumed, KEY, 9), buffer.sample(unbroken, KEY, 9))

    roomier = buffer_of(260, 1.2)
    state = restore(tmp_path, roomier, example)
    assert assert_holds_the_newest(roomier, state, early["obs"]) == 200
    assert assert_holds_the_newest(roomier, roomier.extend(state, late), steps["obs"]) == 260
    with pytest.raises(ValueError, match=r"ratio` is 2.5 in the file and 6.0 here.*lower"):
        restore(tmp_path, buffer_of(200, 6), example)


def test_a_checkpoint_of_other_bytes_is_refused(tmp_path):
    def buffer_of(dtype):
        codec = Codec(lambda x: x.astype(dtype), lambda x: x.astype(np.uint8))
        return Buffer(20, codecs={"obs": (codec, Compressed(1))})

    example = {"obs": scenes(1)[0]}
    save(tmp_path, buffer_of(np.int16), buffer_of(np.int16).init(example))
    with pytest.raises(ValueError, match="obs"):
        restore(tmp_path, buffer_of(np.int32), example)


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Compressed(0.125), "at least 1.*an eighth"),
        (lambda: Compressed("8"), "`ratio`"),
        (lambda: Compressed(float("nan")), "`ratio`"),
        (lambda: jax.jit(Compressed)(8.0), "isn't traced"),
        (lambda: (Compressed(2), Cast(np.int8)), "must be the last codec of `obs`"),
        (lambda: (Compressed(2), SharedNext()), "must be the last"),
        (lambda: (Compressed(2), Compressed(2)), "appear once"),
    ],
)
def test_bad_settings_are_refused(make, words):
    frame = scenes(1)[0]
    with pytest.raises((ValueError, TypeError), match=words):
        Buffer(100, codecs={"obs": make()}).spec({"obs": frame, "next_obs": frame}, 1)


@pytest.mark.slow
def test_too_little_room_for_an_item_is_refused_with_a_ratio_that_works():
    frames, view = scenes(50, noisy=range(50)), Sequences(16)
    with pytest.raises(ValueError, match=r"too little room for one item of `obs`") as error:
        compressed(100, 20, view=view).init({"obs": frames[0]})
    ratio = float(re.search(r"ratio to (.*)\.$", str(error.value))[1])
    buffer = compressed(100, ratio, view=view)
    assert_same(everything(buffer, holding(buffer, frames)).data["obs"][-1], frames[-16:])


def test_too_many_arrays_in_a_step_are_refused():
    obs = [jax.ShapeDtypeStruct((41, 4), np.uint8)] * 200
    buffer = Buffer(1000, codecs={"obs": (FrameStack(41), Compressed(2))})
    with pytest.raises(ValueError, match=r"`obs` has 200 in each of 82 frames. Join them"):
        buffer.spec({"obs": obs, "next_obs": obs}, 1)


def test_write_back_is_refused():
    buffer, frames = compressed(20, 1), scenes(1)
    with pytest.raises(ValueError, match="`obs` can't be written back"):
        buffer.write_back(buffer.init({"obs": frames[0]}), index([0]), {"obs": frames})
