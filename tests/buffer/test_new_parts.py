"""A sampler and a holder that only this file knows, in every kind of buffer, and in checkpoints."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed

from jaxreplay import Buffer, Index, Sharded, Stateful, find_copies, restore, save
from jaxreplay._src.base.arrays import put_distinct, take
from jaxreplay._src.base.settings import settings
from jaxreplay._src.samplers.base import Draw, Sampler
from jaxreplay._src.storage.columns import BaseCodec
from jaxreplay._src.storage.holders import Holder, Written


@settings
class ByScore(Sampler):
    """Draws a step in proportion to its `score`, which it keeps in an array of its own."""

    def init(self, ring, mesh_axes):
        return {"scores": jnp.zeros((ring.num_envs, ring.length))}

    def add(self, state, steps, plan, completed, priority):
        at = plan.at(completed.offset)
        return self._set(state, at, steps.field("score", at), completed.mask), None

    def _set(self, state, at, scores, mask):
        return {"scores": put_distinct(state["scores"], (at.env, at.slot), scores, mask)}

    def total(self, state, items):
        return state["scores"].sum()

    def probability(self, state, items, at):
        return take(state["scores"], (at.env, at.slot)) / self.total(state, items)

    def draw(self, state, items, key, size, replace):
        # Among each env's newest 4 steps, which are all that the small buffers here hold.
        ring = items.ring
        recent = ring.each_env(jnp.broadcast_to(jnp.arange(1, 5)[:, None], (4, ring.num_envs)))
        logits = jnp.log(take(state["scores"], (recent.env, recent.slot))).ravel()
        chosen = jax.random.categorical(key, logits, shape=(size,))
        at = jax.tree.map(lambda part: part.ravel()[chosen], recent)
        return Draw(at, ring.holds(at), self.probability(state, items, at))

    def save_chunk(self, state, ring, at):
        return {"score": take(state["scores"], (at.env, at.slot))}

    def load_chunk(self, state, saved, ring, at):
        return self._set(state, at, saved["score"], ring.holds(at))


class Negated(Holder):
    """Keeps the negative of each value in an array of its own. A step's record is its slot."""

    record = jax.ShapeDtypeStruct((), jnp.int32)

    def init(self):
        return jnp.zeros((self.num_envs, self.length, *self.spec.shape), self.spec.dtype)

    def write(self, arrays, values, plan):
        at = plan.at(plan.offset)
        return Written(put_distinct(arrays, (at.env, at.slot), -values[0], plan.stored), [at.slot])

    def read(self, arrays, record, env):
        return -take(arrays, (env, record))

    def save_record(self, arrays, record, at):
        return {}

    def load_record(self, saved, at):
        return at.slot

    def save_chunk(self, arrays, head, at):
        return {"negated": take(arrays, (at.env, at.slot))}

    def load_chunk(self, arrays, saved, at):
        return put_distinct(arrays, (at.env, at.slot), saved["negated"], at.age <= self.length)


@settings
class Negate(BaseCodec):
    def apply(self, column):
        return dataclasses.replace(column, holder=Negated(column.holder.spec, column.holder.size))


EXAMPLE = {"obs": np.zeros(3, np.float32), "score": np.float32(0)}
SCORES = np.float32([[1, 7], [2, 8], [3, 9], [4, 10], [5, 11], [6, 12]])
STEPS = {"obs": np.repeat(10 * SCORES[..., None], 3, -1), "score": SCORES}
KEPT = SCORES[2:]


def built(is_sharded, capacity=8, num_envs=2):
    buffer = Buffer(capacity, num_envs=num_envs, sampler=ByScore(), codecs={"obs": Negate()})
    return Sharded(buffer, jax.make_mesh((2,), ("data",)), "data") if is_sharded else buffer


def assert_follows_the_scores(batch, is_sharded):
    totals = 2 * KEPT.sum(0) if is_sharded else KEPT.sum()
    chances = dict(zip(KEPT.ravel(), (KEPT / totals).ravel(), strict=True))
    batch = jax.device_get(batch)
    expected = np.array([chances[score] for score in batch.data["score"]])
    assert_distributed(batch.data["score"], chances)
    np.testing.assert_array_equal(batch.data["obs"].T, [10 * batch.data["score"]] * 3)
    np.testing.assert_allclose(batch.probability, expected, 1e-5)
    np.testing.assert_allclose(batch.weight, expected.min() / expected, 1e-5)


both_kinds = pytest.mark.parametrize("is_sharded", [False, True], ids=["local", "sharded"])


@pytest.mark.slow_after_first
@both_kinds
def test_add_and_sample(is_sharded, layout):
    buffer = built(is_sharded)
    state = buffer.init(EXAMPLE)
    for row in range(len(SCORES)):
        state = buffer.add(state, {name: values[row] for name, values in STEPS.items()})
    state = buffer.update_priorities(state, Index(0, [5]), [100.0])  # It takes none.
    assert_follows_the_scores(buffer.sample(state, KEY, 2000), is_sharded)


@pytest.mark.slow_after_first
@both_kinds
def test_a_stateful_is_saved_and_restored_into_another_kind_of_buffer(is_sharded, tmp_path):
    replay = Stateful(built(is_sharded), built(is_sharded).init(EXAMPLE))
    replay.extend(STEPS)
    assert_follows_the_scores(replay.sample(2000), is_sharded)
    replay.save(tmp_path)
    restored = Stateful.restore(tmp_path, built(not is_sharded, capacity=14), EXAMPLE)
    assert_follows_the_scores(restored.sample(2000), not is_sharded)


@pytest.mark.slow
@both_kinds
@pytest.mark.usefixtures("optimizing_compiler")
def test_find_copies_watches_their_arrays(is_sharded):
    buffer = built(is_sharded, capacity=2**20, num_envs=4)
    state, step = buffer.init(EXAMPLE), {name: np.concatenate(x[:2]) for name, x in STEPS.items()}

    def sample_then_add(state, step):
        batch = buffer.sample(state, KEY, 8)
        return buffer.add(state, step), batch

    assert find_copies(sample_then_add, state, step) == []
    copies = find_copies(jax.jit(sample_then_add), state, step)
    assert {("obs", 12 * 2**20), ("priorities", 4 * 2**20)} <= {(c.field, c.nbytes) for c in copies}


@pytest.mark.parametrize("part", [ByScore, Negated])
def test_a_part_that_does_not_save_its_arrays_is_never_restored_as_zeros(
    part, tmp_path, monkeypatch
):
    buffer = built(False, capacity=10)
    monkeypatch.delattr(part, "save_chunk")
    with pytest.raises(NotImplementedError, match=f"{part.__name__} has arrays of its own"):
        save(tmp_path, buffer, buffer.extend(buffer.init(EXAMPLE), STEPS))
    with pytest.raises(FileNotFoundError, match="no checkpoint"):
        restore(tmp_path, buffer, EXAMPLE)


def test_a_samplers_interface_stays_small():
    assert len([name for name in dir(Sampler) if name[0] != "_"]) <= 14
