"""`jaxreplay.ray.writer` before `ray.init`. Nothing here starts Ray."""

import functools
import pickle

import pytest
from stateful.actor_programs import numbered
from stateful.test_actors import replay_of

import jaxreplay
from jaxreplay import Buffer

ray = pytest.importorskip("ray")


@pytest.fixture(autouse=True)
def _never_start_ray(monkeypatch):
    """Many of Ray's functions call `init` by themselves."""
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started."))


def test_it_needs_a_stateful_and_a_connection():
    with pytest.raises(TypeError, match="`replay` must be a `Stateful`, got Buffer"):
        jaxreplay.ray.writer(Buffer(4), 0)
    with replay_of(Buffer(4)) as replay, pytest.raises(RuntimeError, match=r"Call `ray\.init`"):
        jaxreplay.ray.writer(replay, 0)


def test_a_handle_outside_ray_says_where_it_works():
    from jaxreplay._src.ray.forwarder import dial_relay
    from jaxreplay._src.stateful.actors.handle import rerouted

    with replay_of(Buffer(4)) as replay:
        writer = rerouted(replay.writer(0), functools.partial(dial_relay, "a node"))
        with pytest.raises(RuntimeError, match="Use the writer in a Ray task or actor"):
            pickle.loads(pickle.dumps(writer)).add(numbered(0))
        assert replay.num_items() == 0
