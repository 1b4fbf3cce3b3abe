"""Frame stacks from real envs, the memory that they take, and the lossy codecs."""

import ale_py
import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_same, filled, index, rows, stack, step

from jaxreplay import (
    Buffer,
    Cast,
    Codec,
    Compressed,
    Fields,
    FrameStack,
    Prioritized,
    Sequences,
    SharedNext,
    Steps,
    Transitions,
)

gymnasium.register_envs(ale_py)


def rollout(envs, count):
    """Steps of random play under the default autoreset, and the mask that drops its false steps."""
    envs.action_space.seed(0)
    obs, info = envs.reset(seed=0)
    done, steps = np.zeros(envs.num_envs, bool), []
    for _ in range(count):
        action = envs.action_space.sample()
        frame = np.copy(info["episode_frame_number"])
        next_obs, reward, terminated, truncated, info = envs.step(action)
        # A lost life ends an episode too, but the game goes on with a real step.
        is_reset = done & (info["episode_frame_number"] < frame)
        values = (obs, action, reward, next_obs, terminated, truncated, ~is_reset)
        names = ("obs", "action", "reward", "next_obs", "terminated", "truncated", "mask")
        steps.append(dict(zip(names, map(np.copy, values), strict=True)))
        obs, done = next_obs, terminated | truncated
    envs.close()
    steps = stack(steps)
    return steps, steps.pop("mask")


def ale_envs():
    return ale_py.AtariVectorEnv("breakout", 2, life_loss_info=True, num_threads=1)


def gymnasium_envs(padding):
    def make():
        env = gymnasium.make("ALE/Breakout-v5", frameskip=1, max_episode_steps=360)
        env = gymnasium.wrappers.MaxAndSkipObservation(env, 4)
        space = gymnasium.spaces.Box(0, 255, (84, 80), np.uint8)
        env = gymnasium.wrappers.TransformObservation(env, lambda x: x[42::2, ::2, 0], space)
        return gymnasium.wrappers.FrameStackObservation(env, 4, padding_type=padding)

    return gymnasium.vector.SyncVectorEnv([make] * 2)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "make_envs",
    [ale_envs, lambda: gymnasium_envs("reset"), lambda: gymnasium_envs("zero")],
    ids=["ale with lost lives", "gymnasium, repeating", "gymnasium, zeros"],
)
def test_atari_stacks_come_back_exactly_through_resets_and_wrapping(make_envs):
    steps, mask = rollout(make_envs(), 400)
    assert (steps["terminated"] | steps["truncated"])[250:].any(0).all()
    is_a_step = (steps["obs"][:, :, 1:] == steps["next_obs"][:, :, :-1]).all((2, 3, 4))
    assert (mask == is_a_step).all()
    codecs = {"obs": FrameStack(4, episode_length=15)}
    buffer = Buffer(300, num_envs=2, view=Transitions(), sampler=Prioritized(), codecs=codecs)
    state = buffer.extend(
        buffer.init(rows(steps, (0, 0))), rows(steps, slice(300)), mask=mask[:300]
    )
    for t in range(300, 400):
        state = buffer.add(state, rows(steps, t), mask=mask[t])

    stats = buffer.stats(state)
    assert (stats["num_items"], stats["unshared_steps"]) == (300, 0)
    for env in range(2):
        real = np.flatnonzero(mask[:, env])
        batch = buffer.get(state, index(np.arange(len(real) - 150, len(real)), env))
        for name in ("obs", "next_obs"):
            assert_same(batch.data[name], steps[name][real[-150:], env])


@pytest.mark.slow
@pytest.mark.parametrize("fill", ["zeros", "edge"])
def test_single_atari_frames_give_the_envs_own_stacks(fill):
    """ale-py pads with zeros, as Dopamine does. Gymnasium repeats the first frame."""
    ale = {"max_num_frames_per_episode": 360, "num_threads": 1}
    envs = (
        gymnasium_envs("reset") if fill == "edge" else ale_py.AtariVectorEnv("breakout", 2, **ale)
    )
    stacks, mask = rollout(envs, 300)
    steps = stacks | {name: stacks[name][:, :, -1] for name in ("obs", "next_obs")}
    assert (steps["terminated"] | steps["truncated"])[150:].any(0).all()
    view, lone = Transitions(history=4, fill=fill), Fields(next_obs=None)
    for fields, codec in [
        (Fields(), SharedNext(episode_length=50)),
        (Fields(), (SharedNext(episode_length=50), Compressed(4))),
        (lone, ()),
        (lone, Compressed(4)),
    ]:
        buffer = Buffer(400, num_envs=2, view=view, fields=fields, codecs={"obs": codec})
        given = {name: x for name, x in steps.items() if name != "next_obs" or fields.next_obs}
        state = buffer.extend(buffer.init(rows(given, (0, 0))), given, mask=mask)
        for env in range(2):
            real = np.flatnonzero(mask[:, env])
            batch = jax.device_get(buffer.get(state, index(np.arange(len(real)), env)))
            expected = rows(stacks, (real, env))
            assert batch.valid.sum() > 190
            assert_same(batch.data["obs"][batch.valid], expected["obs"][batch.valid])
            following = batch.data["next_obs"] if fields.next_obs else batch.next["obs"]
            goes_on = batch.valid if fields.next_obs else batch.has_next
            assert_same(following[goes_on], expected["next_obs"][goes_on])


@pytest.mark.parametrize("num_envs", [None, 8, 256])
def test_single_frames_take_no_more_memory_than_stacks(num_envs):
    def size(view, codec, shape, **next_obs):
        frames = jax.ShapeDtypeStruct(shape, np.uint8)
        example = step(action=0) | {"obs": frames, "next_obs": None if next_obs else frames}
        settings = {"view": view, "codecs": {"obs": codec}, "fields": Fields(**next_obs)}
        return Buffer(10**6, num_envs=num_envs, **settings).spec(example, 32).nbytes

    stacks = size(Transitions(3), FrameStack(4), (4, 84, 84))
    assert size(Transitions(3, history=4), SharedNext(), (84, 84)) < stacks
    assert size(Transitions(3, history=4), (), (84, 84), next_obs=None) < stacks


@pytest.mark.parametrize("num_envs", [None, 8, 256])
def test_a_million_atari_transitions_take_little_more_than_their_frames(num_envs):
    frames = jax.ShapeDtypeStruct((4, 84, 84), np.uint8)
    example = step(action=0) | {"obs": frames, "next_obs": frames}
    buffer = Buffer(
        10**6,
        num_envs=num_envs,
        view=Transitions(3),
        sampler=Prioritized(),
        codecs={"obs": FrameStack(4)},
    )
    state = jax.eval_shape(lambda: buffer.init(example))
    nbytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    assert nbytes == buffer.spec(example, 32).nbytes
    assert nbytes <= 1.05 * 10**6 * 84 * 84


def stacks(count, axis, newest_first, episode_length=10**9):
    """Steps whose stacks are of 3 frames of shape `[3, 3]`, so that any axis has the right size."""
    random, steps = np.random.default_rng(0), []
    for t in range(count):
        if t % episode_length == 0:
            frames = list(random.normal(size=(3, 3, 3)).astype(np.float32))
        frames = [*frames[-3:], random.normal(size=(3, 3)).astype(np.float32)]
        obs, next_obs = (
            np.stack(part[:: -1 if newest_first else 1], axis) for part in (frames[:3], frames[1:])
        )
        steps.append(
            step(end="T" * ((t + 1) % episode_length == 0)) | {"obs": obs, "next_obs": next_obs}
        )
    return steps


@pytest.mark.slow_after_first
@pytest.mark.parametrize("with_next", [True, False])
@pytest.mark.parametrize(("axis", "newest_first"), [(0, True), (1, False), (-1, False), (-1, True)])
def test_any_axis_and_order(axis, newest_first, with_next):
    steps = stacks(50, axis, newest_first, episode_length=10)
    steps = [{k: v for k, v in each.items() if with_next or k != "next_obs"} for each in steps]
    codec = FrameStack(3, axis=axis, newest_first=newest_first, episode_length=10)
    buffer = Buffer(23, codecs={"obs": codec})
    state = filled(buffer, steps)
    assert_same(buffer.get(state, index(range(27, 50))).data, stack(steps[27:]))
    assert buffer.stats(state)["unshared_steps"] == 0


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("frame", "axis", "newest_first"),
    [((3, 6, 6), 0, False), ((6, 6, 3), -1, True), ((2, 5), 0, True), ((17,), 0, False)],
)
@pytest.mark.usefixtures("layout")
def test_frames_of_several_channels_that_are_joined_along_them(frame, axis, newest_first):
    frames = np.random.default_rng(0).integers(0, 256, (53, *frame), np.uint8)
    order = slice(None, None, -1 if newest_first else 1)
    joined = np.stack([np.concatenate(frames[t : t + 3][order], axis) for t in range(51)])
    steps = {"obs": joined[:-1], "next_obs": joined[1:]}
    buffer = Buffer(40, codecs={"obs": FrameStack(3, axis=axis, newest_first=newest_first)})
    state = buffer.extend(buffer.init(rows(steps, 0)), steps)
    assert_same(buffer.get(state, index(range(10, 50))).data, rows(steps, slice(10, 50)))
    assert buffer.stats(state)["unshared_steps"] == 0
    assert buffer.spec(rows(steps, 0), 1).stored["obs"].shape[1:] == frame


def test_an_images_height_is_not_taken_for_frames_of_many_channels():
    example = {"obs": np.zeros((84, 84, 8), np.uint8)}
    with pytest.raises(ValueError, match="Pass `axis=2`"):
        Buffer(8, codecs={"obs": FrameStack(4)}).init(example)
    spec = Buffer(8, codecs={"obs": FrameStack(4, axis=2)}).spec(example, 1)
    assert spec.stored["obs"].shape[1:] == (84, 84, 2)


def test_a_wrong_axis_costs_room_and_is_counted():
    steps, buffer = stacks(50, -1, False), Buffer(40, codecs={"obs": FrameStack(3)})
    state = filled(buffer, steps)
    oldest = int(buffer.span(state)[0])
    assert 10 < oldest < 40
    assert buffer.stats(state)["unshared_steps"] == 50
    assert_same(buffer.get(state, index(range(oldest, 50))).data, stack(steps[oldest:]))


def test_sharing_compares_bits_and_not_values():
    frames = np.zeros((4, 2, 2048), np.float32)
    frames[1, 0, -1], frames[2:, :, 5] = -0.0, np.nan
    buffer = Buffer(8, codecs={"obs": FrameStack(2, episode_length=1)})
    state = buffer.extend(buffer.init({"obs": frames[0]}), {"obs": frames})
    assert_same(buffer.get(state, index(range(4))).data["obs"], frames)
    assert buffer.stats(state)["unshared_steps"] == 2


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("dtype", "added", "expected"),
    [
        (jnp.uint8, np.float32([-3, 0.4, 254.99, 300]), [0, 0, 255, 255]),
        (jnp.int8, np.int32([-300, -5, 127, 128]), [-128, -5, 127, 127]),
        (jnp.float16, np.float32([1e9, -np.inf, 1 + 2**-12, 0.5]), [65504, -np.inf, 1, 0.5]),
        (jnp.float8_e4m3fn, np.float32([1e3, -1e3, 1.05, 2]), [448, -448, 1, 2]),
        (jnp.float8_e4m3fn, np.float32([np.inf, -np.inf, 0, 2]), [448, -448, 0, 2]),
        (jnp.bool_, np.float32([0.1, 0.9, -3, np.nan]), [0, 1, 0, 0]),
        (jnp.bool_, np.int32([0, 1, -3, 7]), [0, 1, 0, 1]),
        (jnp.int32, np.float32([np.inf, -1e30, np.nan, 2.6]), [2**31, -(2**31), 0, 3]),
        (jnp.uint8, np.float16([np.inf, -np.inf, np.nan, 255]), [255, 0, 0, 255]),
        (jnp.float16, np.array([1e9, -1e9, 1, 2], jnp.bfloat16), [65504, -65504, 1, 2]),
        (jnp.bfloat16, np.int32([2**31 - 1, -(2**31), 0, 1]), [2**31 - 1, -(2**31), 0, 1]),
        (jnp.float16, np.int32([100_000, -100_000, 0, 1]), [65504, -65504, 0, 1]),
        (jnp.bfloat16, np.int32([257, -3, 0, 2**20]), [256, -3, 0, 2**20]),
    ],
)
def test_cast_gives_the_nearest_value_in_the_added_dtype(dtype, added, expected):
    buffer = Buffer(4, codecs={"x": Cast(dtype)})
    state = buffer.extend(buffer.init({"x": added[0]}), {"x": added})
    assert_same(buffer.get(state, index(range(4))).data["x"], np.array(expected, added.dtype))
    assert buffer.spec({"x": added[0]}, 1).stored["x"].dtype == dtype


def test_a_chain_encodes_left_to_right_and_pads_with_zeros_after_decoding():
    chain = (
        Codec(lambda x: x * 10, lambda x: x / 10),
        Cast(jnp.uint8),
        Codec(lambda x: x, lambda x: x + 1),
    )
    buffer = Buffer(4, view=Sequences(3, boundary="pad"), codecs={"obs": chain})
    state = filled(buffer, [step(0.52), step(1.26, end="T")])
    batch = buffer.get(state, index([0]))
    np.testing.assert_allclose(batch.data["obs"], [[0.6, 1.4, 0]], 1e-6)
    np.testing.assert_allclose(batch.data["next_obs"], [[1.6, 2.4, 0]], 1e-6)


def test_invalid_rows_of_pixels_are_marked_like_any_other():
    buffer = Buffer(4, view=Steps())
    batch = buffer.sample(buffer.init({"obs": np.ones((64, 64), np.uint8)}), KEY, 2)
    assert not batch.valid.any()
    assert (batch.index.env.tolist(), batch.weight.tolist()) == ([-1, -1], [0, 0])


def test_a_state_from_another_codec_is_refused():
    floats, integers = (
        Buffer(4, codecs={"x": Codec(lambda x, to=to: x.astype(to), lambda x: x)})
        for to in ("float32", "int32")
    )
    state = floats.add(floats.init({"x": 0.0}), {"x": 0.5})
    for call in (lambda: integers.sample(state, KEY, 1), lambda: integers.add(state, {"x": 1.0})):
        with pytest.raises(ValueError, match=r"holds `x` as float32\[\].*give int32"):
            call()
