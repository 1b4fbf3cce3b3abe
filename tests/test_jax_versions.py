"""Files pass between versions of JAX, and what an old version can't do is said plainly."""

from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoint.test_checkpoint import CASES, played
from contract import EXAMPLE
from helpers import assert_same, index

from jaxreplay import Archive, Buffer, Codec, Fields, Sharded, Stateful, datasets, restore, save
from jaxreplay._src.base import jax_internals
from jaxreplay._src.buffer import sharded

pytestmark = pytest.mark.jax_version


class Unusual(NamedTuple):
    key: jax.Array
    half: jax.Array
    parts: list


def unusual_steps():
    keys = jax.random.wrap_key_data(np.arange(6, dtype=np.uint32).reshape(3, 2))
    return Unusual(keys, jnp.bfloat16([1, 2, 3]), [{"a": jnp.arange(3)}])


@pytest.mark.slow
def test_files_that_other_versions_wrote_open(request, tmp_path):
    """With `--exchange`, it leaves its files there, and opens those of the earlier runs too."""
    folder = Path(request.config.getoption("--exchange") or tmp_path)
    harness, buffer, steps = played(CASES[0]), Buffer(4), unusual_steps()
    example = jax.tree.map(lambda x: x[0], steps)
    if not (own := folder / jax.__version__).exists():
        save(own / "contract", harness.buffer, harness.state)
        with Archive(own / "archive") as archive:
            replay = Stateful(buffer, buffer.init(example), archive=archive)
            replay.extend(steps)
            replay.save(own / "stateful")

    for version in folder.iterdir():
        harness.state = restore(
            version / "contract", harness.buffer, EXAMPLE, continue_episodes=True
        )
        harness.check(0)
        replay = Stateful.restore(version / "stateful", buffer, example)
        assert_same(replay.get(index([0, 1, 2])).data, steps)
        assert replay.sample(1).valid.all()
        assert_same(datasets.load_archive(version / "archive", example=example), steps)


@pytest.mark.slow
def test_other_versions_take_the_same_functions_for_the_same(request, tmp_path):
    exchange = request.config.getoption("--exchange")
    folder = Path(f"{exchange}-functions") if exchange else tmp_path

    def decode(x):
        half = (x.astype(jnp.bfloat16) / 255 - 0.5) * 3
        return {"a": jnp.expm1(x / 30), "b": half.astype(jnp.float32), "c": jnp.int32(x / 7 * 7)}

    codec = Codec(lambda x: jnp.uint8(x["a"] + x["b"] + x["c"]), decode)
    fields = Fields(terminated=lambda step: step["done"].mean() >= 0.5, truncated=None)
    buffer = Buffer(4, codecs={"x": codec}, fields=fields)
    step = {"x": dict.fromkeys("abc", np.ones(9, np.float32)), "done": np.zeros(6, np.float32)}
    save(folder / jax.__version__, buffer, buffer.add(buffer.init(step), step))
    for version in folder.iterdir():
        assert buffer.num_items(restore(version, buffer, step)) == 1


def test_sharded_says_which_version_it_needs(monkeypatch):
    monkeypatch.setattr(jax_internals, "HAS_MESHES", False)
    monkeypatch.setattr(sharded, "require_meshes", jax_internals.require_meshes)
    with pytest.raises(RuntimeError, match=r"`Sharded` needs JAX 0\.8\.2 or newer.*pmap"):
        Sharded(Buffer(4, num_envs=2), jax.sharding.Mesh(jax.devices()[:2], "x"), "x")
