"""Steps in other people's layouts, against values worked out by hand."""

import pickle
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, everything, filled, index, stack, step

from jaxreplay import (
    Archive,
    Buffer,
    Cast,
    Fields,
    Mixture,
    Prioritized,
    Sequences,
    SharedNext,
    Stateful,
    Transitions,
    datasets,
    find_copies,
    restore,
    save,
)


class Brax(NamedTuple):
    observation: float
    reward: float
    done: float
    extras: dict


def brax_fields():
    return Fields(
        obs="observation",
        next_obs=None,
        terminated=lambda s: s.done * (1 - s.extras["truncation"]),
        truncated=lambda s: s.extras["truncation"],
    )


def brax_episode(timed_out):
    """Observations 0, 1 and 2, with rewards 1, 2 and 4."""
    return [
        Brax(1.0 * i, 2.0**i, 1.0 * (i == 2), {"truncation": 1.0 * (i == 2) * timed_out, "i": i})
        for i in range(3)
    ]


def brax_buffer(**options):
    return Buffer(8, view=Transitions(3, discount=0.5), fields=brax_fields(), **options)


@pytest.mark.jax_version
def test_a_time_limit_that_also_sets_done_bootstraps():
    fields = Fields(
        terminated=lambda s: s["done"] & ~s["info"]["truncation"],
        truncated=lambda s: s["info"]["truncation"],
    )
    buffer = Buffer(4, view=Transitions(discount=0.9), fields=fields)
    last = {"reward": 0.0, "next_obs": 0, "done": True, "info": {"truncation": True}}
    assert everything(buffer, filled(buffer, [last])).discount.tolist() == pytest.approx([0.9])


def test_an_episode_ends_when_all_its_agents_are_dead():
    fields = Fields(terminated=lambda s: s["terminated"].all(), truncated=None)
    buffer = Buffer(4, view=Transitions(discount=0.5), fields=fields)
    steps = [{"reward": 0.0, "next_obs": 0, "terminated": np.int32(x)} for x in ([0, 1], [1, 1])]
    batch = everything(buffer, filled(buffer, steps))
    assert batch.discount.tolist() == [0.5, 0]
    assert batch.data["terminated"].tolist() == [[0, 1], [1, 1]]


def test_a_truncated_last_step_only_gives_its_observation():
    buffer = brax_buffer()
    state = filled(buffer, brax_episode(timed_out=True))
    batch = everything(buffer, state)
    assert batch.data.reward.tolist() == [2, 2]
    assert batch.discount.tolist() == [0.25, 0.5]
    assert batch.next["observation"].tolist() == [2, 2]
    stats = buffer.episode_stats(state)
    assert (stats["return_mean"], stats["length_mean"], stats["count"]) == (7, 3, 1)


def test_a_terminated_last_step_needs_no_next_observation():
    buffer = brax_buffer()
    batch = everything(buffer, filled(buffer, brax_episode(timed_out=False)))
    assert batch.data.reward.tolist() == [3, 4, 4]
    assert batch.discount.tolist() == batch.next["observation"].tolist() == [0, 0, 0]
    assert batch.data.done.tolist() == [1, 1, 1]
    assert batch.data.extras["i"].tolist() == [0, 1, 2]  # No flag reads it.


def test_each_step_has_its_own_discount():
    buffer = Buffer(4, view=Transitions(2, discount=1.0), fields=Fields(discount="d"))
    steps = [step(reward=1, d=0.5), step(reward=2, d=0.25), step(reward=4, d=0.75, end="X")]
    batch = everything(buffer, filled(buffer, steps))
    assert batch.data["reward"].tolist() == [2, 3, 4]
    assert batch.discount.tolist() == [0.125, 0.1875, 0.75]


@pytest.mark.slow
def test_gradients_pass_through_a_discount_of_zero():
    buffer = Buffer(4, view=Transitions(3, discount=1.0), fields=Fields(discount="d"))
    steps = stack([step(reward=r, d=np.float32(0)) for r in (1, 2, 4)])

    def first_return(d):
        state = buffer.extend(buffer.init(step(d=0.0)), steps | {"d": d})
        return buffer.get(state, index([0])).data["reward"][0]

    # The return is 1 + 2 a + 4 a b.
    assert jax.grad(first_return)(jnp.array([0.0, 0.5, 9.0])).tolist() == [4, 0, 0]


def test_the_observation_and_the_action_stay_those_of_the_first_step():
    @jax.jit  # It then takes the whole step, but still reads only some of it.
    def is_over(s):
        return (s["obs"] + s["action"] + s["reward"] + s["lives"]) == 14

    buffer = Buffer(4, view=Transitions(2, discount=1.0), fields=Fields(terminated=is_over))
    steps = [step(i, reward=i, action=i, lives=2 * i + 4, value=i) for i in (1, 2)]
    first = jax.tree.map(lambda x: x[0].item(), everything(buffer, filled(buffer, steps)).data)
    assert first == step(1, 3, reward=3, action=1, lives=8, value=1)


def test_a_function_sees_the_other_flags_own_values():
    fields = Fields(next_obs=None, terminated=lambda s: s["kind"] == 2, truncated="kind")
    buffer = Buffer(8, view=Transitions(discount=0.5), fields=fields)
    steps = [{"obs": 0, "reward": 0.0, "kind": kind} for kind in (0, 1, 0, 2)]
    assert everything(buffer, filled(buffer, steps)).discount.tolist() == [0.5, 0.5, 0]


@pytest.mark.slow
def test_an_archive_has_the_ends_that_the_steps_had_when_added(tmp_path):
    fields = Fields(terminated=lambda s: s["x"] == 0, truncated=lambda s: s["x"] < 0)
    buffer = Buffer(8, fields=fields, codecs={"x": Cast(jnp.float16)})
    state = filled(buffer, [{"x": x} for x in (1e-9, 0.0, -1.0, 1.0, 0.0)])
    state = buffer.write_back(state, index([1, 2, 3]), {"x": [5.0, 5.0, -1.0]})
    with Archive(tmp_path) as archive:
        archive.write(buffer, state)
    loaded = datasets.load_archive(tmp_path)
    assert np.flatnonzero(loaded["terminated"]).tolist() == [1, 4]
    assert np.flatnonzero(loaded["truncated"]).tolist() == [2]


def test_a_state_pickles_and_follows_the_buffer_that_is_given_it():
    state = filled(brax_buffer(), brax_episode(timed_out=True)[:1])
    again = pickle.loads(pickle.dumps(state))
    assert jax.tree.structure(again) == jax.tree.structure(filled(brax_buffer(), brax_episode(0)))
    always = Fields(**vars(brax_fields()) | {"terminated": lambda s: True})
    other = Buffer(8, view=Transitions(3, discount=0.5), fields=always)
    assert everything(other, other.add(again, brax_episode(0)[0])).discount.tolist() == [0, 0]


@pytest.mark.slow
def test_checkpoints_mixtures_and_stateful_take_such_steps(tmp_path):
    steps = brax_episode(timed_out=True)
    buffer = brax_buffer(sampler=Prioritized())
    replay = Stateful(buffer, buffer.init(steps[0]))
    replay.extend(stack(steps + steps[:1]))
    save(tmp_path, buffer, replay.state)

    buffer = brax_buffer(sampler=Prioritized())
    state = restore(tmp_path, buffer, steps[0], continue_episodes=True)
    state = buffer.extend(state, stack(brax_episode(False)[1:]))
    assert everything(buffer, state).data.reward.tolist() == [2, 2, 3, 4, 4]
    batch = Mixture({"a": buffer, "b": buffer}).sample(
        {"a": state, "b": state}, KEY, 10, replace=False
    )
    assert sorted(batch.next["observation"].tolist()) == [0] * 6 + [2] * 4

    named = Buffer(8, fields=Fields(obs="observation", terminated="done", truncated=None))
    with pytest.raises(ValueError, match=r"`fields.terminated` is '<function>' in the file"):
        restore(tmp_path, named, steps[0])


@pytest.mark.slow
def test_an_archive_keeps_what_the_functions_gave(tmp_path):
    steps = brax_episode(timed_out=True) + brax_episode(timed_out=False)
    buffer = brax_buffer()
    with Archive(tmp_path) as archive:
        archive.write(buffer, filled(buffer, steps))
    loaded = datasets.load_archive(tmp_path)
    assert sorted(loaded) == ["done", "extras", "obs", "reward", "terminated", "truncated"]
    assert np.flatnonzero(loaded["truncated"]).tolist() == [2]
    assert np.flatnonzero(loaded["terminated"]).tolist() == [5]
    with warnings.catch_warnings(action="error"):  # The steps show every end themselves.
        as_added = datasets.load_archive(tmp_path, example=steps[0])
    assert everything(
        buffer, buffer.extend(buffer.init(steps[0]), as_added)
    ).data.reward.tolist() == [2, 2, 3, 4, 4]


@pytest.mark.slow
def test_an_archive_says_when_an_example_hides_an_end(tmp_path):
    steps, buffer = brax_episode(timed_out=False), brax_buffer()
    with Archive(tmp_path) as archive:
        archive.write(buffer, filled(buffer, steps, truncate=[True, False, False]))
    with pytest.raises(ValueError, match="no flag marks"):
        datasets.load_archive(tmp_path, example=steps[0])
    assert datasets.load_archive(tmp_path)["truncated"].tolist() == [True, False, False]


@pytest.mark.slow
@pytest.mark.usefixtures("optimizing_compiler")
@pytest.mark.parametrize(
    "options", [{}, {"sampler": Prioritized()}], ids=["uniform", "prioritized"]
)
def test_a_training_step_copies_nothing(options):
    fields = Fields(**vars(brax_fields()) | {"discount": "done"})
    buffer = Buffer(2**16, num_envs=4, view=Transitions(3), fields=fields, **options)
    example = brax_episode(False)[0]

    def train(state, steps):
        state = buffer.add(state, steps)
        batch = buffer.sample(state, KEY, 32)
        return buffer.update_priorities(state, batch.index, batch.data.reward), batch

    assert (
        find_copies(jax.jit(train, donate_argnums=0), buffer.init(example), stack([example] * 4))
        == []
    )


def critic_steps(name):
    """Two episodes, in which the critic sees ten times what the actor does."""
    pairs = [(0, 1, ""), (1, 2, "X"), (5, 6, ""), (6, 7, "T")]
    return [
        step(a, b, end=end) | {"critic": np.full(64, 10.0 * a), name: np.full(64, 10.0 * b)}
        for a, b, end in pairs
    ]


@pytest.mark.slow_after_first
@pytest.mark.parametrize(
    ("name", "codec"),
    [("next_critic", SharedNext()), ("later", (Cast(jnp.float16), SharedNext(next_field="later")))],
)
def test_a_second_pair_is_stored_once(name, codec):
    codecs = {"obs": SharedNext(), "critic": codec}
    buffer = Buffer(100, view=Transitions(2, last_fields=name), codecs=codecs)
    steps = critic_steps(name)
    state = filled(buffer, steps)
    data = everything(buffer, state).data
    assert data["critic"][:, 0].tolist() == [0, 10, 50, 60]
    assert data[name][:, 0].tolist() == (10 * data["next_obs"]).tolist() == [20, 20, 70, 70]
    assert buffer.stats(state)["unshared_steps"] == 0
    assert sorted(buffer.spec(steps[0], 1).stored) == ["critic", "obs", "reward"]


FLAGLESS = {"obs": 0.0, "reward": 0.0, "done": 0.0, "dead": np.zeros(2, bool)}
ONLY = {"next_obs": None, "truncated": None}


@pytest.mark.parametrize(
    ("fields", "options", "words"),
    [
        (ONLY | {"terminated": lambda s: s["dead"]}, {}, r"got shape \(2,\).*`.all\(\)`"),
        (ONLY | {"terminated": lambda s: s["dome"]}, {}, "(?s)terminated.*done.*KeyError: 'dome'"),
        (ONLY | {"terminated": lambda s: s["done"] and True}, {}, "Write `&`"),
        (ONLY | {"terminated": lambda s: ~s["done"]}, {}, "`!= 0`"),
        (ONLY | {"terminated": lambda s: None}, {}, "must return a scalar"),
        (ONLY | {"terminated": "dead"}, {}, r'lambda step: step\["dead"\].all\(\)'),
        ({"terminated": lambda s: s["done"]}, {}, r"Fields\(truncated=None\)"),
        ({"discount": "discount"}, {}, "needs the field `discount`"),
        ({"discount": "dead"}, {}, r"`dead` must be a real scalar, got bool\[2\]"),
        ({"discount": 0.99}, {}, r"goes in `Transitions\(discount=\)`"),
        ({"discount": "reward"}, {}, "two meanings"),
        ({"reward": lambda s: 0}, {}, "must be a field's name, got"),
        (
            {"truncated": None, "terminated": "done"},
            {"view": Transitions()},
            r"Fields\(next_obs=None\)",
        ),
        (ONLY | {"terminated": None}, {"view": Transitions(4)}, "needs 5 steps"),
        (ONLY | {"terminated": "done"}, {"codecs": {"obs": SharedNext()}}, "remove the codec"),
        ({}, {"codecs": {"obs": SharedNext(next_field="obs")}}, "can't pair `obs` with `obs`"),
        ({}, {"codecs": {"obs": SharedNext(next_field="dead")}}, "same shapes"),
    ],
)
def test_mistakes_are_named(fields, options, words):
    with pytest.raises(ValueError, match=words):
        Buffer(4, fields=Fields(**fields), **options).init(FLAGLESS)


def test_other_views_are_checked():
    view = Sequences(2, stride=2, start_fields="extras")
    buffer = Buffer(8, view=view, fields=brax_fields())
    state = buffer.init(brax_episode(False)[0])
    with pytest.raises(ValueError, match="reads `extras` at steps that don't hold it"):
        buffer.get(state, index([0]), view=Transitions(2))
    buffer = Buffer(8, fields=brax_fields())
    with pytest.raises(ValueError, match="Build the buffer with it"):
        buffer.sample(buffer.init(brax_episode(False)[0]), KEY, 1, view=Transitions())
