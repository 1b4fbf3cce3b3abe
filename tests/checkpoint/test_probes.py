"""A restore refuses other functions than the saved ones, and accepts other rounding."""

import collections

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, enable_x64, everything

from jaxreplay import Buffer, Codec, Compressed, Fields, FrameStack, restore, save

HALF = {"x": np.float32(0.5)}


def scaled(by, dtype=jnp.uint8):
    return Codec(lambda x: (x * by).astype(dtype), lambda x: x.astype(jnp.float32) / by)


def decoding(decode):
    return Codec(lambda x: jnp.round(x * 255).astype(jnp.uint8), decode)


def saved_with(codec, path, step=HALF):
    buffer = Buffer(64, codecs={"x": codec})
    save(path, buffer, buffer.add(buffer.init(step), step))


def restored_with(codec, path, step=HALF):
    buffer = Buffer(64, codecs={"x": codec})
    return everything(buffer, restore(path, buffer, step)).data["x"]


def test_another_scale_is_refused_with_a_way_to_change_it(tmp_path):
    saved_with(scaled(200), tmp_path)
    with pytest.raises(ValueError, match=r"`Codec` of `x` decodes.*use the restored state with"):
        restored_with(scaled(100), tmp_path)
    assert restored_with(scaled(200), tmp_path).tolist() == [0.5]
    old, new = (Buffer(64, codecs={"x": scaled(by)}) for by in (200, 100))
    assert everything(new, restore(tmp_path, old, HALF)).data["x"].tolist() == [1]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("saved", "other"),
    [
        (decoding(lambda x: x / 255), decoding(lambda x: x / 256)),
        (decoding(lambda x: x.astype(int)), decoding(lambda x: x.astype(int) + 1)),
        (decoding(lambda x: x / 255), decoding(lambda x: x[::-1] / 255)),
        (decoding(lambda x: x / 255), decoding(lambda x: (x / 255).at[7].multiply(2))),
        (decoding(lambda x: x / 255), decoding(lambda x: x[1:] / 255)),
        (scaled(1, jnp.float16), scaled(1, jnp.bfloat16)),
        (scaled(0.01), scaled(0.02)),
        ((scaled(200), FrameStack(2)), (scaled(100), FrameStack(2))),
        ((FrameStack(2), scaled(200), Compressed(1)), (FrameStack(2), scaled(100), Compressed(1))),
    ],
)
def test_other_changes_are_refused(saved, other, tmp_path):
    step = {"x": np.zeros((2, 64) if isinstance(saved, tuple) else 100, np.float32)}
    saved_with(saved, tmp_path, step)
    restored_with(saved, tmp_path, step)
    with pytest.raises(ValueError, match="`Codec` of `x`"):
        restored_with(other, tmp_path, step)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("saved", "other"),
    [
        (lambda x: x / 255 - 0.4, lambda x: x * np.float32(1.000001 / 255) - 0.4),
        (lambda x: jnp.exp(x / 2), lambda x: jnp.exp(x / 4) ** 2),  # Some are infinite.
        (lambda x: (x / 7 * 7).astype(int), lambda x: (x * np.float32(1 / 7) * 7).astype(int)),
        (lambda x: (x / 255).astype(jnp.bfloat16), lambda x: (x / 255.05).astype(jnp.bfloat16)),
    ],
)
def test_rounding_as_on_another_device_is_accepted(saved, other, tmp_path):
    saved_with(decoding(saved), tmp_path)
    found = restored_with(decoding(other), tmp_path)
    assert float(found[0]) == pytest.approx(float(other(jnp.uint8(128))), 1e-5)


@pytest.mark.slow
def test_so_are_another_encoder_container_and_64_bit_mode(tmp_path):
    def parts(kind):
        return {"x": kind(z=np.complex64(1j), key=KEY, flag=True, none=np.zeros(0, np.float32))}

    same = Codec(lambda x: x, lambda x: x)
    saved_with(same, tmp_path, parts(dict))
    step = parts(collections.namedtuple("Parts", ["z", "key", "flag", "none"]))
    buffer = Buffer(64, codecs={"x": same})
    assert buffer.sample(restore(tmp_path, buffer, step), KEY, 1).data["x"].z == 1j

    saved_with(decoding(lambda x: x / 255), tmp_path)
    flooring = Codec(lambda x: (x * 255).astype(jnp.uint8), lambda x: x.astype(float) / 255)
    with enable_x64(True), jax.debug_nans(True):
        assert restored_with(flooring, tmp_path) == pytest.approx(128 / 255)


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    "other", [lambda s: s["done"].all(), lambda s: s["done"].any() & (s["timeout"] == 0)]
)
def test_another_function_for_a_flag_is_refused(other, tmp_path):
    def buffer_with(terminated):
        return Buffer(4, fields=Fields(terminated=terminated, truncated="timeout"))

    step = {"done": np.ones(8, bool), "timeout": 0.0}
    buffer = buffer_with(lambda s: s["done"].all() & (s["timeout"] == 0))
    save(tmp_path, buffer, buffer.add(buffer.init(step), step))
    with pytest.raises(ValueError, match=r"`fields.terminated` is true of other steps"):
        restore(tmp_path, buffer_with(other), step)
    reworded = buffer_with(lambda s: s["done"].min() * (1 - s["timeout"]))
    assert reworded.num_items(restore(tmp_path, reworded, step)) == 1
