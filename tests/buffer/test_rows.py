"""Stacks from frames, `n_step` and `env`: worked examples, refusals, and every kind of buffer."""

import dataclasses
import itertools
import threading

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, assert_same, episodes, everything, filled, index, step

from jaxreplay import (
    Buffer,
    Codec,
    Fields,
    Hindsight,
    Index,
    Mixture,
    Prioritized,
    Recent,
    Sequences,
    Sharded,
    Stateful,
    Steps,
    Transitions,
    restore,
    save,
)

FRAMES = episodes((1, 2, 3), (7, 8))
REWARDS = [step(t, reward=2**t) for t in range(4)]
HALVING = Transitions(3, discount=0.5)


def sharded(buffer):
    return Sharded(buffer, jax.make_mesh((2,), ("data",)), "data")


class TestHistory:
    @pytest.mark.parametrize(("fill", "first"), [("zeros", [0, 1]), ("edge", [1, 1])])
    def test_without_next_obs(self, fill, first):
        view = Transitions(1, history=2, fill=fill)
        buffer = Buffer(8, view=view, fields=Fields(next_obs=None))
        steps = [{k: x for k, x in each.items() if k != "next_obs"} for each in FRAMES[:3]]
        batch = buffer.get(filled(buffer, steps), index([0, 1, 2]))
        assert batch.data["obs"].tolist() == [first, [1, 2], [2, 3]]
        assert batch.next["obs"].tolist() == [[1, 2], [2, 3], [3, 0]]

    @pytest.mark.slow
    def test_an_item_goes_with_its_oldest_frame(self):
        buffer = Buffer(4, view=Transitions(2, history=2))
        batch = everything(buffer, filled(buffer, FRAMES))
        assert batch.data["obs"].tolist() == [[2, 3], [0, 7], [7, 8]]
        assert batch.data["next_obs"].tolist() == [[3, 4], [8, 9], [8, 9]]

    @pytest.mark.slow
    def test_any_buffer_can_be_read_through_it(self):
        buffer = Buffer(4)
        state = filled(buffer, FRAMES)
        batch = buffer.sample(state, KEY, 3000, view=Transitions(history=2))
        stacks = map(tuple, batch.data["obs"].tolist())
        assert_distributed(stacks, dict.fromkeys([(2, 3), (0, 7), (7, 8)], 1))
        batch = buffer.get(state, index([2, 4]), view=Transitions(history=9))
        assert batch.valid.tolist() == [False, True]
        assert batch.data["obs"][1].tolist() == [0] * 7 + [7, 8]

    @pytest.mark.slow
    @pytest.mark.parametrize("is_own", [True, False])
    def test_a_stack_is_not_written_back_as_steps(self, is_own):
        view = Transitions(history=2)
        buffer = Buffer(8, view=view if is_own else Transitions())
        state = filled(buffer, FRAMES)
        batch = buffer.get(state, index([1]), view=view)
        for name in ("obs", "next_obs"):
            with pytest.raises(ValueError, match=f"`{name}` looks like stacks of 2 frames"):
                buffer.write_back(
                    state, index([1]) if is_own else batch.index, {name: [[1.0, 2.0]]}
                )
        values = {"obs": buffer.get(state, index([1]), view=Steps()).data["obs"]}
        values["reward"] = [[5.0, 6.0]]
        found = buffer.get(
            buffer.write_back(state, batch.index, values), index([0, 1, 2]), view=view
        )
        assert found.data["obs"][:, 1].tolist() == [1, 2, 3]
        assert found.data["reward"].tolist() == [0, 5, 6]

    def test_refusals(self):
        with pytest.raises(ValueError, match="Pass their number as `history`"):
            Transitions(fill="edge")
        with pytest.raises(ValueError, match="`history` must be a whole number of at least 1"):
            Transitions(history=0)
        with pytest.raises(ValueError, match="Raise `capacity` to at least 6"):
            Buffer(5, view=Transitions(3, history=4))
        with pytest.raises(ValueError, match="`history` stacks `obs` with `next_obs`"):
            Buffer(8, view=Transitions(history=2)).init(step() | {"next_obs": np.zeros(2)})
        doubled = {"next_obs": Codec(lambda x: x, lambda x: jnp.stack([x, x]))}
        with pytest.raises(ValueError, match="Put the codec on `obs`"):
            Buffer(8, view=Transitions(history=2), codecs=doubled).spec(step(), 1)
        with pytest.raises(ValueError, match=r"`b` gives .* and history=2"):
            Mixture({"a": Buffer(8, view=HALVING), "b": Buffer(8, view=Transitions(history=2))})

    @pytest.mark.slow
    def test_a_stateful_refuses_a_gap_in_a_stack(self):
        buffer = Buffer(8, view=Transitions(history=2))
        replay = Stateful(buffer, buffer.init(step()))
        replay.add(step(1))
        with pytest.raises(ValueError, match="an item would join the two"):
            replay.add(step(5))

    @pytest.mark.slow
    def test_in_a_checkpoint(self, tmp_path):
        buffer = Buffer(8, view=Transitions(history=2), sampler=Recent(2))
        save(tmp_path, buffer, filled(buffer, FRAMES))
        smaller = dataclasses.replace(buffer, capacity=4, sampler=Recent(1))
        batch = everything(smaller, restore(tmp_path, smaller, step(), keep_newest=True))
        assert batch.data["obs"].tolist() == [[2, 3], [0, 7], [7, 8]]
        np.testing.assert_allclose(batch.probability * 7, [1, 2, 4], 1e-6)
        with pytest.raises(ValueError, match=r"`view\.history` is 2 in the file and 3 here"):
            restore(tmp_path, dataclasses.replace(buffer, view=Transitions(history=3)), step())


def n_step_return(t, n):
    """Of `REWARDS`, each of which is worth as much as the first."""
    return 2.0**t * n


class TestNStep:
    def test_it_is_traced_once_for_each_row(self):
        buffer = Buffer(8, view=HALVING)
        state = filled(buffer, REWARDS[:3])
        batch = jax.jit(lambda n: buffer.get(state, index([0] * 5), n_step=n))(jnp.arange(5))
        assert batch.valid.tolist() == [False, True, True, True, False]
        assert batch.data["reward"].tolist() == [0, 1, 2, 3, 0]
        assert batch.discount.tolist() == [0, 0.5, 0.25, 0.125, 0]
        assert batch.data["next_obs"].tolist() == [0, 1, 2, 3, 0]

    @pytest.mark.slow
    def test_the_view_decides_what_is_drawable(self):
        buffer = Buffer(8, view=HALVING, sampler=Prioritized(1.0, eps=0.0))
        state = filled(buffer, REWARDS, priority=[1, 3, 1, 1])
        assert_distributed(buffer.sample(state, KEY, 2000, n_step=1).index.t.tolist(), {0: 1, 1: 3})
        for view in (None, Transitions(3, next_fields=())):
            batch = buffer.get(state, index(range(4)), view=view, n_step=np.float64(1))
            assert batch.valid.tolist() == [True, True, False, False]

    @pytest.mark.parametrize(
        ("n_step", "error", "message"),
        [
            (4, ValueError, "from 1 to 3, got 4. .* give the view the largest `n_step`"),
            ([1, 0], ValueError, "from 1 to 3, got 0"),
            (2**32 + 1, ValueError, "from 1 to 3"),
            ([1, 2, 3], ValueError, r"one for each of the 2 rows, got shape \(3,\)"),
            (1.5, TypeError, "whole numbers"),
            (True, TypeError, "whole numbers"),
        ],
    )
    def test_bad_values(self, n_step, error, message):
        buffer = Buffer(8, view=HALVING)
        state, mixture = buffer.init(step()), Mixture({"a": buffer})
        replay = Stateful(buffer, buffer.init(step()))
        for call in (
            lambda: buffer.sample(state, KEY, 2, n_step=n_step),
            lambda: buffer.get(state, index([0, 0]), n_step=n_step),
            lambda: mixture.sample({"a": state}, KEY, 2, n_step=n_step),
            lambda: mixture.get({"a": state}, Index(0, [0, 0], 0), n_step=n_step),
            lambda: replay.sample(2, n_step=n_step),
        ):
            with pytest.raises(error, match=message):
                call()

    def test_other_views_and_traced_floats(self):
        buffer = Buffer(8, view=HALVING)
        with pytest.raises(ValueError, match="the view is Sequences"):
            buffer.sample(buffer.init(step()), KEY, 2, view=Sequences(2), n_step=1)
        with pytest.raises(TypeError, match=r"`n_step\.astype\(jnp\.int32\)`"):
            jax.jit(lambda n: buffer.sample(buffer.init(step()), KEY, 2, n_step=n))(1.0)

    @pytest.mark.slow
    @pytest.mark.parametrize("replace", [True, False])
    @pytest.mark.parametrize("shares", [None, {"a": 1, "b": 3}])
    def test_each_row_of_a_mixture_gets_its_own(self, shares, replace):
        two_envs = Buffer(16, num_envs=2, view=HALVING)
        mixture = Mixture({"a": Buffer(8, view=HALVING), "b": sharded(two_envs)}, shares)
        steps = jax.tree.map(lambda *x: np.stack([x, x], 1), *REWARDS)
        states = {"a": filled(mixture.buffers["a"], REWARDS)}
        states["b"] = mixture.buffers["b"].extend(mixture.buffers["b"].init(step()), steps)
        usual = jax.device_get(mixture.sample(states, KEY, 4, replace=replace, beta=1.0))
        for n in (np.array([3, 1, 2, 1]), 2):
            batch = mixture.sample(states, KEY, 4, replace=replace, beta=1.0, n_step=n)
            again = mixture.get(states, batch.index, n_step=n)
            for each in jax.device_get((batch, again)):
                assert each.data["reward"].tolist() == n_step_return(each.index.t, n).tolist()
            drawn = [(x.index, x.probability, x.weight) for x in (jax.device_get(batch), usual)]
            assert_same(*drawn)

    @pytest.mark.slow
    def test_a_mixture_still_relabels(self):
        def with_goals(each):
            goals = {
                k: {"achieved_goal": each[k], "desired_goal": -1.0} for k in ("obs", "next_obs")
            }
            return each | goals

        view = Hindsight(jnp.equal, horizon=9, strategy="final", ratio=1.0, n_step=2, discount=0.5)
        buffer = Buffer(8, view=view)
        states = {"a": filled(buffer, list(map(with_goals, episodes((1, 2)))))}
        batch = Mixture({"a": buffer}).sample(states, KEY, 64, n_step=np.arange(64) % 2 + 1)
        found = zip(batch.index.t.tolist(), itertools.cycle([1, 2]), batch.data["reward"].tolist())
        assert set(found) == {(0, 1, 0), (0, 2, 0.5), (1, 1, 1), (1, 2, 1)}

    @pytest.mark.slow
    def test_from_a_python_loop(self):
        buffer = Buffer(8, view=HALVING)
        replay, n = Stateful(buffer, filled(buffer, REWARDS)), np.array([1, 3])
        batches = replay.batches(2, n_step=n)
        n[:] = 2
        for batch, given in [
            (next(batches), [1, 3]),
            (replay.sample(2, n_step=n), 2),
            (replay.sample(2, n_step=1), 1),
            (replay.get(index([0, 1]), n_step=[3, 2]), [3, 2]),
        ]:
            expected = n_step_return(np.asarray(batch.index.t), np.array(given))
            assert batch.data["reward"].tolist() == expected.tolist()
        batches.close()


def uneven(buffer, counts):
    """Env `e` has `counts[e]` items. Each is `10 * e + t`, and has priority `t + 1`."""
    t, env = np.indices((max(counts), len(counts)))
    return buffer.extend(buffer.init(0), 10 * env + t, mask=t < counts, priority=t + 1)


class TestEnv:
    def test_rows_come_uniformly_from_their_envs_whatever_the_sampler(self):
        buffer = Buffer(8, num_envs=2, sampler=Prioritized())
        batch = buffer.sample(uneven(buffer, [3, 1]), KEY, 4000, env=[0, 0, 1, 1] * 1000)
        np.testing.assert_allclose(batch.probability[:4], [1 / 6, 1 / 6, 1 / 2, 1 / 2], 1e-6)
        assert batch.index.env.tolist() == [0, 0, 1, 1] * 1000
        assert_distributed(batch.data.tolist(), {0: 1, 1: 1, 2: 1, 10: 3})
        assert (batch.weight == 1).all()

    @pytest.mark.slow
    def test_an_empty_or_unknown_env_gives_invalid_rows(self):
        buffer = Buffer(8, num_envs=2)
        sample = jax.jit(lambda env: buffer.sample(uneven(buffer, [0, 1]), KEY, 4, env=env))
        assert sample(jnp.array([0, 1, 2, -1])).valid.tolist() == [False, True, False, False]
        assert sample(jnp.uint32(1)).data.tolist() == [10] * 4
        assert not sample(jnp.uint32(2**32 - 1)).valid.any()

    @pytest.mark.slow
    def test_without_replacement_every_order_is_as_likely_in_each_env(self):
        buffer = Buffer(8, num_envs=2)
        state = uneven(buffer, [3, 2])

        def sample(key):
            return buffer.sample(state, key, 4, env=[0, 1, 0, 1], replace=False).data

        drawn = jax.vmap(sample)(jax.random.split(KEY, 6000))[:, [0, 2, 1, 3]]
        orders = itertools.product(itertools.permutations(range(3), 2), [(10, 11), (11, 10)])
        assert_distributed(map(tuple, drawn.tolist()), {a + b: 1 for a, b in orders})

    @pytest.mark.slow
    @pytest.mark.parametrize("replace", [True, False])
    def test_a_mesh_draws_the_same_rows_and_can_update_them(self, replace):
        plain, results = Buffer(16, num_envs=4, sampler=Prioritized(1.0, eps=0.0)), []
        for buffer in (plain, sharded(plain)):
            state = uneven(buffer, [4, 1, 0, 3])
            batch = buffer.sample(state, KEY, 6, env=[3, 3, 0, 2, 1, 0], replace=replace)
            state = buffer.update_priorities(state, batch.index, np.zeros(6))
            assert not buffer.get(state, batch.index).probability.any()
            results.append(jax.device_get(batch))
        assert_same(*results)
        assert batch.data.addressable_shards[0].data.shape == (3,)

    def test_refusals(self):
        buffer = Buffer(8, num_envs=2)
        state, mixture = buffer.init(0), Mixture({"a": buffer})
        with pytest.raises(ValueError, match="`env` must be from 0 to 1, got 2"):
            buffer.sample(state, KEY, 2, env=[0, 2])
        with pytest.raises(ValueError, match="one for each of the 4 rows"):
            buffer.sample(state, KEY, 4, env=[0, 1])
        with pytest.raises(ValueError, match="a `Mixture` can't take it"):
            mixture.sample({"a": state}, KEY, 2, env=[0, 1])
        replay = Stateful(mixture, {"a": state})
        with pytest.raises(ValueError, match="by passing `source`"):
            replay.sample(2, env=[0, 1])
        with pytest.raises(ValueError, match="`env` must be from 0 to 1, got -1"):
            replay.sample(2, env=-1, source="a")
        with pytest.raises(ValueError, match=r"5 distinct items of env 1, .* more than 4"):
            replay.sample(5, env=1, replace=False, wait=True, source="a")

    @pytest.mark.slow
    def test_a_stateful_waits_for_each_env(self):
        buffer = Buffer(8, num_envs=2)
        replay = Stateful(buffer, uneven(buffer, [1, 0]))
        with pytest.raises(RuntimeError, match="An env that `env` names has too few"):
            replay.sample(2, env=[0, 1])
        adder = threading.Timer(0.2, replay.add, [[5, 7]], {"mask": [False, True]})
        adder.start()
        assert replay.sample(2, env=[0, 1], timeout=60).data.tolist() == [0, 7]
        assert replay.sample(2, env=jnp.array([1, 0])).data.tolist() == [7, 0]
        adder.join()
