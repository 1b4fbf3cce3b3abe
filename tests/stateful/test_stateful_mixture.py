"""A `Stateful` that holds a mixture."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
from helpers import KEY, assert_distributed, everything

from jaxreplay import (
    Archive,
    Buffer,
    Index,
    Mixture,
    Prioritized,
    Stateful,
    datasets,
    plot,
    restore,
    save,
)
from jaxreplay._src.checkpoint import groups

FIXTURE = Path(__file__).parents[1] / "data/checkpoints/v2/mixture"
PROPORTIONAL = Prioritized(1.0, eps=0.0)
# Not in alphabetical order, which is the one that JAX gives a dict.
BUFFERS = {"online": Buffer(4, sampler=PROPORTIONAL), "demos": Buffer(3, sampler=PROPORTIONAL)}
HALVES = Mixture(BUFFERS, {"online": 0.5, "demos": 0.5})
EXAMPLE = {"x": 0}


def empty(mixture=HALVES, **options):
    return Stateful(mixture, {n: b.init(EXAMPLE) for n, b in mixture.buffers.items()}, **options)


def filled(mixture=HALVES, **options):
    """It holds the demos 1 and 2 and the online steps 11 to 14, each its own priority."""
    replay = empty(mixture, **options)
    replay.extend({"x": [1, 2]}, priority=[1, 2], source="demos")
    for x in range(10, 15):
        replay.add({"x": x}, priority=x, source="online")
    return replay


def contents(replay):
    return {n: everything(BUFFERS[n], s).data["x"].tolist() for n, s in replay.state.items()}


def test_it_samples_the_mixture_or_one_buffer():
    replay = filled()
    batch = replay.sample(4000)
    assert batch.index.source.tolist() == [0, 1] * 2000
    chances = {x: x / 100 for x in range(11, 15)} | {1: 1 / 6, 2: 2 / 6}
    assert_distributed(batch.data["x"].tolist(), chances)
    assert replay.get(batch.index).data["x"].tolist() == batch.data["x"].tolist()
    assert replay.get(batch.index, source="demos").valid.tolist() == [False, True] * 2000
    demos = next(replay.batches(1000, source="demos"))
    assert demos.index.source is None
    assert_distributed(demos.data["x"].tolist(), {1: 1, 2: 2})
    assert replay.get(demos.index, source="demos").data["x"].tolist() == demos.data["x"].tolist()


@pytest.mark.slow
def test_reads_of_one_buffer_or_of_all():
    replay = filled()
    assert (replay.num_items(), replay.num_items(source="demos")) == (6, 2)
    assert (replay.can_sample(6), replay.can_sample(7)) == (True, False)
    assert not replay.can_sample(3, source="demos")
    assert replay.span(source="online") == (1, 5)
    assert replay.stats(source="online")["num_steps"] == 4
    assert sorted(replay.epoch(2, 0, source="demos").data["x"].tolist()) == [1, 2]
    assert replay.spec(EXAMPLE, 1, source="demos").stored["x"].shape == (3,)
    assert replay.pop(source="online").data["x"].tolist() == [11]
    assert contents(replay) == {"online": [12, 13, 14], "demos": [1, 2]}


def test_writes_at_an_index_reach_the_buffer_of_each_row():
    replay, both = filled(), Index(0, [1, 1], source=[0, 1])
    replay.write_back(both, {"x": [21, 22]})
    replay.write_back(both, {"x": [31, 32]}, source="demos")
    replay.write_back(Index(0, [4]), {"x": [44]}, source="online")
    assert contents(replay) == {"online": [21, 12, 13, 44], "demos": [1, 32]}
    replay.update_priorities(both, np.array([61.0, 4.0]))
    replay.update_priorities(Index(0, [0]), jnp.array([12.0]), source="demos")
    np.testing.assert_allclose(replay.get(both).probability, [0.61 / 2, 0.25 / 2], 1e-6)
    assert [replay.stats(source=name)["stale_updates"] for name in BUFFERS] == [0, 0]


def test_apply_gets_and_returns_the_dict_of_states():
    def promote(states):
        best = BUFFERS["online"].get(states["online"], Index(0, [4])).data
        return states | {"demos": BUFFERS["demos"].extend(states["demos"], best)}, best["x"]

    replay = filled()
    assert replay.apply(promote).tolist() == [14]
    with pytest.raises(ValueError, match="must be a dict with the keys"):
        replay.apply(lambda states: (states["demos"], None))
    assert contents(replay) == {"online": [11, 12, 13, 14], "demos": [1, 2, 14]}


def test_a_share_waits_for_its_buffer_and_steps_in_any_buffer_allow_samples():
    replay = empty(samples_per_step=1)
    replay.extend({"x": [1, 2]}, source="demos")
    with pytest.raises(RuntimeError, match="`online` holds 0 items, and its share needs 1"):
        replay.sample(2)
    assert not replay.can_sample()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(replay.sample, 2, timeout=120)
        replay.add({"x": 10}, source="online")
        assert waiting.result().data["x"][0] == 10
    with pytest.raises(RuntimeError, match="allows 1 more"):
        replay.sample(2)


def test_only_buffers_with_a_share_count_and_each_must_be_able_to_fill_it():
    replay = filled(Mixture(BUFFERS, {"online": 0, "demos": 1}))
    assert (replay.can_sample(2), replay.can_sample(3)) == (True, False)
    with pytest.raises(RuntimeError, match="holds 2 drawable items, and 3 are needed"):
        replay.sample(1, min_items=3)
    with pytest.raises(ValueError, match=r"`demos's share` is 4, but .* more than 3 items"):
        empty(Mixture(BUFFERS, {"online": 1, "demos": 4})).sample(5, replace=False, wait=True)


def test_each_archive_gets_the_steps_of_its_own_buffer(tmp_path):
    filled(archive={name: Archive(tmp_path / name) for name in BUFFERS}).close()
    assert datasets.load_archive(tmp_path / "online")["x"].tolist() == [10, 11, 12, 13, 14]
    assert datasets.load_archive(tmp_path / "demos")["x"].tolist() == [1, 2]


def test_a_resumed_run_draws_what_the_unbroken_one_does(tmp_path):
    replay = filled(seed=3)
    replay.sample(8)
    replay.save(tmp_path)
    resumed = Stateful.restore(tmp_path, HALVES, EXAMPLE)
    assert resumed.sample(64).data["x"].tolist() == replay.sample(64).data["x"].tolist()


def test_the_committed_checkpoint_opens_with_the_buffers_in_any_order():
    """`filled().save` wrote it."""
    pool = Mixture(dict(reversed(BUFFERS.items())))
    states = restore(FIXTURE, pool, {"online": EXAMPLE, "demos": EXAMPLE})
    batch = pool.sample(states, KEY, 6, replace=False)
    assert sorted(batch.data["x"].tolist()) == [1, 2, 11, 12, 13, 14]
    np.testing.assert_allclose(batch.probability, batch.data["x"] / 53, 1e-6)
    np.testing.assert_array_equal(batch.index.source, batch.data["x"] > 10)


def test_a_save_that_fails_in_the_second_buffer_leaves_both_as_they_were(tmp_path, monkeypatch):
    replay, write = filled(), groups.write
    save(tmp_path, HALVES, replay.state)
    replay.add({"x": 15}, source="online")

    def failing(group, *args):
        if group.name.startswith("source-1."):
            raise OSError("The disk is full.")
        write(group, *args)

    monkeypatch.setattr(groups, "write", failing)
    with pytest.raises(OSError, match="full"):
        replay.save(tmp_path)
    restored = Stateful.restore(tmp_path, HALVES, EXAMPLE)
    assert contents(restored) == {"online": [11, 12, 13, 14], "demos": [1, 2]}


def alone():
    return Stateful(BUFFERS["demos"], BUFFERS["demos"].init(EXAMPLE))


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: empty().add(EXAMPLE), "Pass `source='online'` or `source='demos'`"),
        (lambda: empty().stats(source=0), "must be the key .* got 0"),
        (lambda: empty().sample(2, source="demo"), "got 'demo'"),
        (lambda: empty().update_priorities(Index(0, [0]), [1]), "index needs `source`"),
        (
            lambda: empty().sample(7, replace=False, wait=True, min_items=8),
            "never hold more than 7",
        ),
        (lambda: empty(Mixture({"": Buffer(4)})), "non-empty strings"),
        (lambda: restore(FIXTURE, Mixture({1: Buffer(4), "1": Buffer(4)}), 0), "non-empty strings"),
        (lambda: restore(FIXTURE, Mixture(dict.fromkeys(BUFFERS, Buffer(4))), 0), "match `online`"),
        (lambda: alone().add(EXAMPLE, source="demos"), "only for a `Mixture`"),
        (lambda: Stateful(HALVES, alone().state), "a dict with the keys"),
        (lambda: empty(archive=Archive("a")), r"such as `\{'online': Archive\(directory\)\}`"),
        (lambda: empty(archive=dict.fromkeys(BUFFERS, Archive("a"))), "a different archive"),
        (lambda: plot.rings(empty()), r"`replay.state\[key\]`"),
        (lambda: restore(FIXTURE, BUFFERS["demos"], EXAMPLE), "'online'], not one buffer"),
        (lambda: restore(FIXTURE, Mixture({"a": Buffer(4)}), EXAMPLE), r"not a `Mixture` of \['a"),
        (
            lambda: Stateful(
                Mixture(dict.fromkeys("ab", BUFFERS["demos"])), dict.fromkeys("ab", alone().state)
            ),
            "Call `init` once for each",
        ),
    ],
)
def test_mistakes_are_named(call, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match=words):
        call()
