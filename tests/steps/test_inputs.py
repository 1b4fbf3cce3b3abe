"""Inputs are taken as people have them, and bad ones are refused with the field and the fix."""

import dataclasses
import re
from typing import Any, NamedTuple

import chex
import flax.struct
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_same, episodes, everything, filled, index, rows, stack, step

from jaxreplay import (
    Buffer,
    Cast,
    Codec,
    Episodes,
    Fields,
    FrameStack,
    Hindsight,
    Index,
    Prioritized,
    ReturnPriority,
    Sequences,
    SharedNext,
    Stateful,
    Steps,
    Transitions,
)


def round_trip(example, value):
    buffer = Buffer(2)
    state = buffer.add(buffer.init({"a": {"x": example}}), {"a": {"x": value}})
    return buffer.get(state, index([0])).data["a"]["x"][0]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("dtype", "value"),
    [
        (np.float32, 1.5),
        (np.float32, True),
        (np.float32, np.int64(3)),
        (np.float32, np.float64(0.25)),
        (np.float32, [1, 2.5]),
        (np.float32, np.float16(2)),
        (np.float16, 0.5),
        (np.int32, np.array([-(2**31), 2**31 - 1], np.int64)),
        (np.int32, np.uint8(200)),
        (np.int32, False),
        (np.uint32, np.int64(2**32 - 1)),
        (np.uint8, [0, 255]),
        (np.bool_, 1),
        (np.float16, np.int32(2048)),
        (np.float16, np.array([1.5, 2], ">f2")),
        (np.float32, np.array([-np.inf, 2], ">f8")),
    ],
)
def test_values_are_converted_when_nothing_is_lost(dtype, value):
    found = round_trip(jax.ShapeDtypeStruct(np.shape(value), dtype), value)
    assert_same(found, np.asarray(value, dtype))


@pytest.mark.parametrize(
    ("example", "value", "error", "words"),
    [
        (0, 1.5, TypeError, "int32.*float"),
        (0, jnp.float32(1), TypeError, "int32.*float32.*astype"),
        (np.uint8(0), np.int32(1), TypeError, "uint8.*int32"),
        (np.uint8(0), 256, ValueError, "256.*uint8"),
        (np.uint32(0), -1, ValueError, "-1.*uint32"),
        (0, np.int64(2**32 + 5), ValueError, "4294967301.*int32"),
        (0, 2**70, TypeError, "64 bits"),
        (np.float16(0), np.float32(1), TypeError, "float16.*float32"),
        (np.float16(0), np.int32(100_000), ValueError, "100000.*float16.*`Cast`"),
        (np.float16(0), jnp.int32(100_000), ValueError, "100000.*float16"),
        (np.float16(0), 1e5, ValueError, "100000.*float16"),
        (jnp.float8_e4m3fn(0), np.inf, ValueError, "inf.*float8"),
        (0.0, np.float64(1e300), ValueError, r"1e\+300.*float32"),
        (0.0, 1j, TypeError, "float32.*complex"),
        (False, 2, ValueError, "2.*bool"),
        (0.0, "one", TypeError, "numbers"),
        (0.0, None, TypeError, "numbers"),
        (np.zeros(3), 1.0, ValueError, r"\(3,\).*\(\)"),
        (np.zeros(3), np.zeros((1, 3)), ValueError, r"\(3,\).*\(1, 3\)"),
        (np.zeros((2, 2)), [[1, 2], [3]], ValueError, "not an array"),
    ],
)
def test_other_values_are_refused_by_path(example, value, error, words):
    with pytest.raises(error, match=rf"`a\.x`.*{words}"):
        round_trip(example, value)


def test_a_traced_integer_is_not_squeezed_into_a_byte():
    with pytest.raises(TypeError, match="uint8"):
        jax.jit(lambda x: round_trip(np.uint8(0), x))(300)


def test_a_traced_integer_that_may_overflow_a_small_float_is_refused():
    with pytest.raises(TypeError, match=r"`a\.x` is int32.*float16.*`\.astype`"):
        jax.jit(lambda x: round_trip(np.float16(0), x))(300)
    assert jax.jit(lambda x: round_trip(np.float16(0), x.astype(np.float16)))(300) == 300
    assert jax.jit(lambda x: round_trip(jnp.bfloat16(0), x))(256.0) == 256


@pytest.mark.parametrize("dtype", [">f4", ">f8", ">i2", ">u4"])
def test_a_big_endian_example(dtype):
    value = np.array([1, 258], dtype)
    assert round_trip(value, value).tolist() == [1, 258]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("boundary", ["cross", "pad", "drop"])
@pytest.mark.parametrize("stride", [2**30 + 1, 2**31 - 1])
def test_the_longest_strides(boundary, stride):
    buffer = Buffer(8, view=Sequences(2, stride=stride, boundary=boundary))
    state = filled(buffer, episodes([1, 2, 3], [4, 5]))
    expected = [[1, 2]] if boundary == "cross" else [[1, 2], [4, 5]]
    assert everything(buffer, state).data["obs"].tolist() == expected


def test_windows_that_are_longer_than_any_ring():
    buffer = Buffer(8)
    goals = [{"achieved_goal": np.float32(x), "desired_goal": np.float32(9)} for x in range(3)]
    steps = [
        step(reward=1, end="T" * x) | {"obs": goals[x], "next_obs": goals[x + 1]} for x in (0, 1)
    ]
    state = filled(buffer, steps)
    batch = buffer.get(state, index([0]), view=Transitions(2**40, discount=0.5))
    assert batch.data["reward"].tolist() == [1.5]
    view = Hindsight(jnp.equal, horizon=2**40, strategy="final", ratio=1.0)
    batch = buffer.sample(state, KEY, 1, view=view)
    assert batch.data["obs"]["desired_goal"].tolist() == [2]


@pytest.mark.parametrize("dtype", [bool, np.int32, np.float32])
def test_any_nonzero_flag_is_true(dtype):
    buffer = Buffer(4, view=Transitions(2))
    state = buffer.init(step() | {"terminated": dtype(0)})
    state = buffer.extend(
        state, stack([step()] * 3) | {"terminated": [0.0, 0.5, -2], "truncated": [0, 0, 0]}
    )
    batch = buffer.get(state, index([0, 1, 2]))
    assert_same(batch.data["terminated"], np.ones(3, dtype))
    assert batch.episode.tolist() == [0, 0, 1]


class Named(NamedTuple):
    seen: Any
    pay: Any
    then: Any
    over: Any
    info: Any


@pytest.mark.parametrize(
    "container",
    [
        dict,
        Named,
        flax.struct.dataclass(
            type("Flax", (), {"__annotations__": dict.fromkeys(Named._fields, Any)})
        ),
        chex.dataclass(type("Chex", (), {"__annotations__": dict.fromkeys(Named._fields, Any)})),
    ],
    ids=["dict", "namedtuple", "flax", "chex"],
)
def test_any_container_with_renamed_fields(container):
    def make(x, pay, then):
        info = {"pair": (np.float32([x, x]), [np.int8(x)]), "nothing": None}
        return container(
            seen={"x": np.int32(x)},
            pay=np.float32(pay),
            then={"x": np.int32(then)},
            over=np.False_,
            info=info,
        )

    fields = Fields(obs="seen", reward="pay", next_obs="then", terminated="over", truncated=None)
    buffer = Buffer(
        4, view=Transitions(2, discount=0.5), fields=fields, codecs={"seen": SharedNext()}
    )
    batch = buffer.get(filled(buffer, [make(1, 1, 2), make(2, 4, 3)]), index([0]))
    assert_same(rows(batch.data, 0), make(1, 3, 3))


@pytest.mark.parametrize("shape", [(), (3,), (0,)])
def test_every_dtype_comes_back_bit_for_bit(shape):
    numbers = np.resize([-0.0, np.nan, 1e-40, 1.5, -np.inf, 7], (6, *shape))
    floats = (jnp.float32, jnp.float16, jnp.bfloat16, jnp.float8_e5m2, jnp.complex64)
    steps = {str(np.dtype(dtype)): numbers.astype(dtype) for dtype in floats}
    whole = (jnp.bool_, jnp.int8, jnp.uint16, jnp.int32, jnp.uint32)
    steps |= {
        str(np.dtype(dtype)): np.resize([0, 1, 7], (6, *shape)).astype(dtype) for dtype in whole
    }
    steps["key"] = jax.random.split(KEY, 6)
    buffer = Buffer(6)
    state = buffer.extend(buffer.init(jax.tree.map(lambda x: x[0], steps)), steps)
    assert_same(buffer.get(state, index(range(6))).data, steps)


def without(*names):
    return {name: value for name, value in step().items() if name not in names}


def goal_step(desired=0.0):
    obs = {"achieved_goal": np.zeros(2), "desired_goal": desired}
    return step() | {"obs": obs, "next_obs": obs}


STACKED = step() | {"obs": np.zeros((5, 4)), "next_obs": np.zeros((5, 4))}


@pytest.mark.parametrize(
    ("build", "words"),
    [
        (lambda: Buffer(0), "`capacity`.*at least 1"),
        (lambda: Buffer(10.5), "`capacity`.*whole"),
        (lambda: Buffer(2**31, num_envs=16), r"`capacity`.*2\^30"),
        (lambda: Buffer(8, num_envs=0), "`num_envs`"),
        (lambda: Buffer(8, view=Transitions), "`view` must be a view"),
        (lambda: Buffer(8, sampler="prioritized"), "`sampler`"),
        (lambda: Buffer(8, overwrite="no"), "`overwrite`"),
        (lambda: Buffer(8, num_envs=4, view=Transitions(3)), "holds 2.*at least 12"),
        (lambda: Buffer(3, view=Transitions(3, next_fields="obs")), "needs 4 steps"),
        (lambda: Buffer(3, view=Sequences(4)), "needs 4 steps"),
        (lambda: Buffer(3, view=Episodes(4)), "needs 4 steps"),
        (
            lambda: Buffer(8, sampler=Prioritized(initial=ReturnPriority(2))),
            "2 steps.*window has 1",
        ),
        (lambda: Buffer(8, codecs=Cast(jnp.float16)), "`codecs` must map"),
        (lambda: Buffer(8, codecs={"obs": jnp.float16}), "must be a codec"),
        (lambda: jax.jit(Buffer)(8), "`capacity`.*traced"),
        (lambda: Transitions(0), "`n_step`"),
        (lambda: Transitions(discount=1.5), "`discount`.*0 to 1"),
        (lambda: Transitions(discount=np.nan), "`discount`"),
        (lambda: Sequences(2, boundary="wrap"), "`boundary`.*'pad'"),
        (lambda: Sequences(2, stride=0), "`stride`"),
        (lambda: Sequences(2, stride=2**31), "`stride` can be at most"),
        (lambda: Prioritized(-1), "`alpha`"),
        (lambda: Prioritized(initial="min"), "`initial`"),
        (lambda: Hindsight(None, horizon=3), "`reward_fn`"),
        (lambda: Hindsight(min, horizon=3, strategy="random"), "`strategy`"),
        (lambda: Fields(terminated="done", truncated="done"), "`done` two meanings"),
        (lambda: Codec(abs, None), "`decode`"),
    ],
)
def test_settings_are_refused_when_built(build, words):
    with pytest.raises(ValueError, match=words):
        build()


@pytest.mark.parametrize(
    ("options", "example", "words"),
    [
        ({}, {}, "no arrays"),
        ({}, without("truncated"), r"`truncated`.*Fields\(truncated=None\)"),
        ({}, step() | {"terminated": np.zeros(4)}, "`terminated` must be a scalar"),
        ({"fields": Fields(reward="pay")}, step(), "`pay`"),
        ({"view": Transitions()}, without("terminated", "truncated") | {"done": 0}, "time limits"),
        ({"view": Transitions()}, without("next_obs"), r"`next_obs`.*Fields\(next_obs="),
        ({"view": Transitions(last_fields="legal")}, step(), "`last_fields`.*`legal`"),
        ({"view": Transitions(last_fields="reward")}, step(), "`reward` is summed"),
        ({"view": Transitions(discount=np.ones(2))}, step(), "`view.discount`.*scalar.*vmap"),
        ({"view": Sequences(2, boundary="pad")}, {"x": 0}, "`terminated`"),
        ({"view": Sequences(2, start_fields="obz")}, step(), "Did you mean `obs`"),
        ({"view": Hindsight(min, horizon=2)}, step(), "`obs.achieved_goal`"),
        ({"view": Hindsight(min, horizon=2)}, goal_step(), "one shape"),
        ({"codecs": {("obs", "pixels"): Cast(jnp.uint8)}}, step(), "`obs.pixels`"),
        ({"codecs": {"terminated": Cast(jnp.uint8)}}, step(), "Remove its codec"),
        ({"codecs": {"obs": FrameStack(4)}}, STACKED, r"size 4 on axis 0.*\(5, 4\).*`axis=1`"),
        ({"codecs": {"obs": FrameStack(4, axis=2)}}, STACKED, "axis 2"),
        ({"codecs": {"obs": (FrameStack(5), SharedNext())}}, STACKED, "two codecs that share"),
        ({"codecs": {"obs": SharedNext()}}, STACKED | {"obs": 0.0}, "same shapes"),
        ({"codecs": {"obs": SharedNext()}}, without("next_obs"), "`next_obs`"),
        ({"codecs": {"next_obs": SharedNext()}}, step(), "belongs on `obs`"),
        ({"codecs": {"obs": SharedNext(), "next_obs": Cast(jnp.uint8)}}, step(), "Two entries"),
        ({"codecs": {"obs": Codec(abs, lambda x: (x, x))}}, step(), "Decoding `obs`"),
    ],
)
def test_examples_are_refused_by_init(options, example, words):
    with pytest.raises(ValueError, match=words):
        Buffer(8, **options).init(example)


SPARSE = Sequences(2, stride=2, start_fields="memory")
BUFFER = Buffer(8, num_envs=2, view=SPARSE, codecs={"obs": SharedNext()})
BOTH = stack([step(memory=0.0)] * 2)


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda s: BUFFER.add(s, step(memory=0.0)), ValueError, r"shape \(2,\)"),
        (lambda s: BUFFER.add(s, stack([step()] * 2)), ValueError, "lacks `memory`"),
        (lambda s: BUFFER.add(s, BOTH | {"info": 1}), ValueError, "extra `info`"),
        (lambda s: BUFFER.add(s, list(BOTH.values())), ValueError, "does not match the example"),
        (lambda s: BUFFER.add(s, BOTH, mask=[True]), ValueError, r"`mask`.*\(2,\)"),
        (lambda s: BUFFER.add(s, BOTH, priority=1.0), ValueError, "`priority`"),
        (lambda s: BUFFER.add(BOTH, s), ValueError, "`state` must come from"),
        (lambda s: BUFFER.add(s, [step(memory=0.0)] * 2), ValueError, "list of 2.*Stack them"),
        (lambda s: BUFFER.extend(s, BOTH), ValueError, r"\(2, 2\)"),
        (lambda s: BUFFER.extend(s, step(memory=0.0)), ValueError, "time axis"),
        (lambda s: BUFFER.sample(s, 0, 4), TypeError, "`key`"),
        (lambda s: BUFFER.sample(s, jax.random.split(KEY), 4), ValueError, "one key"),
        (lambda s: BUFFER.sample(s, KEY, 0), ValueError, "`batch_size`"),
        (lambda s: BUFFER.sample(s, KEY, 2**31), ValueError, "`batch_size` can be at most"),
        (lambda s: jax.jit(BUFFER.sample)(s, KEY, 4), ValueError, "`batch_size`.*static"),
        (lambda s: BUFFER.sample(s, KEY, 4, beta=-1), ValueError, "`beta`"),
        (lambda s: BUFFER.sample(s, KEY, 4, view=Episodes(2)), ValueError, "can't draw through"),
        (
            lambda s: BUFFER.sample(s, KEY, 4, view=Sequences(2, start_fields="memory")),
            ValueError,
            "every 2",
        ),
        (
            lambda s: BUFFER.get(s, index([0]), view=Transitions(last_fields="memory")),
            ValueError,
            "every 2",
        ),
        (lambda s: BUFFER.get(s, index([0]), view=Sequences(5)), ValueError, "needs 5 steps"),
        (lambda s: BUFFER.get(s, np.arange(2)), TypeError, "must be an `Index`"),
        (lambda s: BUFFER.get(s, index([0.5])), TypeError, "`index.t`"),
        (lambda s: BUFFER.get(s, Index([0, 1], [0])), ValueError, "`index.env`"),
        (lambda s: BUFFER.get(s, Index([0], [0], [1])), ValueError, "`Mixture`"),
        (
            lambda s: BUFFER.update_priorities(s, index([0, 1]), np.ones((2, 1))),
            ValueError,
            "`priority`",
        ),
        (
            lambda s: BUFFER.write_back(s, index([0]), {"truncated": [1]}),
            ValueError,
            "use `truncate`",
        ),
        (lambda s: BUFFER.write_back(s, index([0]), {"next_obs": [1]}), ValueError, "shares it"),
        (
            lambda s: BUFFER.write_back(s, index([0]), {"memory": [1, 2]}),
            ValueError,
            "`memory`.*shape",
        ),
        (lambda s: BUFFER.write_back(s, index([0]), {"memry": [1]}), ValueError, "mean `memory`"),
        (lambda s: BUFFER.can_sample(s, 5), ValueError, "never hold more than 4"),
        (lambda s: BUFFER.num_items(stack([s, s])), ValueError, "stack of states"),
        (
            lambda s: dataclasses.replace(BUFFER, capacity=10).stats(s),
            ValueError,
            "capacity=8.*capacity=10",
        ),
        (lambda s: dataclasses.replace(BUFFER, view=Steps()).span(s), ValueError, "view=Sequences"),
    ],
)
def test_calls_are_refused(call, error, words):
    with pytest.raises(error, match=words):
        call(BUFFER.init(step(memory=0.0)))


def test_a_reward_function_of_the_wrong_shape_is_refused():
    buffer = Buffer(4, view=Hindsight(jnp.equal, horizon=2))
    with pytest.raises(ValueError, match=r"`reward_fn`.*reduce"):
        buffer.sample(buffer.init(goal_step(np.zeros(2))), KEY, 2)


def test_a_field_held_only_at_starts_is_none_through_other_views():
    state = BUFFER.extend(
        BUFFER.init(step(memory=0.0)), stack([BOTH] * 4) | {"memory": np.arange(8.0).reshape(4, 2)}
    )
    assert BUFFER.get(state, index([1]), view=Steps()).data["memory"] is None
    batch = BUFFER.get(state, index([1, 2]), view=Sequences(1, start_fields="memory"))
    assert (batch.valid.tolist(), batch.start["memory"].tolist()) == ([False, True], [0, 4])


def test_spec_gives_shapes_and_bytes_without_allocating():
    buffer = Buffer(
        1e9,
        num_envs=7,
        view=Sequences(5, stride=4, start_fields="memory"),
        codecs={"obs": Cast(jnp.uint8)},
    )
    length = -(-(10**9) // 7)
    spec = buffer.spec({"obs": np.zeros(100), "memory": np.zeros(50)}, 32)
    assert buffer.capacity == 7 * length
    assert spec.added["obs"] == jax.ShapeDtypeStruct((7, 100), np.float32)
    assert spec.stored == {
        "obs": jax.ShapeDtypeStruct((7, length, 100), np.uint8),
        "memory": jax.ShapeDtypeStruct((7, -(-length // 4), 50), np.float32),
    }
    assert spec.sampled.data["obs"].shape == (32, 5, 100)
    assert spec.sampled.start["memory"].shape == (32, 50)
    assert spec.nbytes == pytest.approx(10**9 * (100 + 50 + 8), rel=1e-6)


def test_both_kinds_of_key_draw_the_same():
    buffer = Buffer(100)
    state = buffer.extend(buffer.init(0), np.arange(100))
    assert_same(buffer.sample(state, jax.random.PRNGKey(0), 8), buffer.sample(state, KEY, 8))


@pytest.mark.parametrize(("dtype", "fits", "too_large"), [("float16", 1.5, 1e5), ("int8", 7, 300)])
def test_a_jax_number_from_outside_jit_is_checked_against_its_dtype(dtype, fits, too_large):
    buffer = Buffer(2)

    def added(number):
        value, state = jnp.asarray(number), buffer.init({"x": np.zeros((), dtype)})
        return jax.jit(lambda state: buffer.add(state, {"x": value}))(state)

    assert everything(buffer, added(fits)).data["x"].tolist() == [fits]
    with pytest.raises(ValueError, match=f"`x` holds {too_large}, which does not fit"):
        added(too_large)


@pytest.mark.parametrize("is_stateful", [False, True])
@pytest.mark.parametrize("obs", [lambda x: x, lambda x: [x, x]], ids=["number", "list"])
def test_a_list_of_steps_is_told_how_to_stack_them(obs, is_stateful):
    buffer, steps = Buffer(240), [{"obs": obs(x), "done": False} for x in range(240)]
    state = buffer.init(example := {"obs": np.array(obs(0)), "done": False})
    replay = Stateful(buffer, state) if is_stateful else None
    extend = replay.extend if is_stateful else lambda steps: buffer.extend(state, steps)
    with pytest.raises(ValueError, match="list of 240") as refusal:
        extend(steps)
    assert len(str(refusal.value)) < 200

    (advice,) = re.findall("`(.*)`", str(refusal.value))
    state = (
        extend(eval(advice, {"jax": jax, "np": np, "example": example, "steps": steps}))
        or replay.state
    )
    assert everything(buffer, state).data["obs"].tolist() == list(map(obs, range(240)))


def test_a_flag_that_a_device_would_flush_to_zero_is_true():
    buffer, last = Buffer(4, view=Transitions()), step() | {"terminated": np.array(1e-42, "f")}
    assert everything(buffer, buffer.add(buffer.init(last), last)).discount.tolist() == [0]
