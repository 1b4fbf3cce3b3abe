"""`jaxreplay.ray.writer`, with the learner on one host and its actors on another.

python benchmarks/isolated_ray.py pytest -m ray -n 0
"""

import functools
import os
import pickle
import queue
import re
import signal
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

import isolated_ray
import jax
import numpy as np
import pytest
from helpers import assert_same, stack
from stateful import actor_programs, test_actors
from stateful.actor_programs import numbered
from stateful.test_actors import replay_of, settled, shared_memory, steps, stored

import jaxreplay
from jaxreplay import Buffer, Mixture, Prioritized, Stateful

ray = pytest.importorskip("ray")
from ray_writers import remote_programs  # noqa: E402
from ray_writers.test_commands import example_return, output_of  # noqa: E402

pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(not isolated_ray.is_isolated(), reason=isolated_ray.HOW),
]
ROOT = Path(__file__).parents[2]
PATIENCE = 150  # Ray takes about a minute to give up on a node that is silent.
WIDE = 2**14  # A channel holds 255 such rows.
until = functools.partial(test_actors.until, patience=PATIENCE)


@pytest.fixture(scope="module")
def cluster():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", f"{ROOT / 'tests'}:{ROOT / 'benchmarks'}")
        with isolated_ray.cluster():
            yield


@pytest.fixture(scope="module")
def host(cluster):
    yield (host := isolated_ray.Host())
    host.kill()


@pytest.fixture
def doomed_host(cluster):
    yield (host := isolated_ray.Host())
    host.kill()


def on(host, program, **options):
    return ray.remote(program).options(resources={host.name: 1}, num_cpus=0, **options)


def actor_on(host, replay, env=0):
    """Its `num_sent` answers while another call is adding."""
    writer = jaxreplay.ray.writer(replay, env)
    return on(host, remote_programs.Actor, max_concurrency=2).remote(writer)


def get(result):
    return ray.get(result, timeout=PATIENCE)


def added(replay, env=0):
    return int(np.ravel(replay.span()[1])[env])


def has_ended(replay, env=0):
    return added(replay, env) and stored(replay, env)["truncated"][-1]


def relays():
    actors = ray._private.state.actors(actor_state_name="ALIVE").values()
    return [actor["Pid"] for actor in actors if actor["ActorClassName"] == "Relay"]


def episode(*bounds):
    return steps(*bounds) | {"truncated": np.arange(*bounds) == bounds[-1] - 1}


def assert_whole_and_free(replay, host, width=3):
    """The env has the start of its actor's steps as one episode, and another actor can go on."""
    end = added(replay)
    successor = actor_on(host, replay)
    get(successor.add.remote([-1], width))
    get(successor.close.remote())
    data = stored(replay)
    assert added(replay) == end + 1
    assert data["head"].tolist() == [*range(end + 1 - len(data["head"]), end), -1]
    assert (data["body"] == data["head"][:, None]).all()
    assert np.flatnonzero(data["truncated"][::-1]).tolist() == [0, 1]


def test_the_hosts_share_no_network_memory_or_route_out(host):
    def look():
        routes = subprocess.check_output(["ip", "route"], text=True)
        return os.readlink("/proc/self/ns/net"), os.stat("/dev/shm").st_dev, routes

    here, there = look(), get(on(host, look).remote())
    assert here[0] != there[0]
    assert here[1] != there[1]
    assert all(line.startswith("192.0.2.") for line in (here[2] + there[2]).splitlines())
    with replay_of(Buffer(4)) as replay, pytest.raises(RuntimeError, match=r"jaxreplay\.ray"):
        get(on(host, lambda writer: writer.add(numbered(0))).remote(replay.writer(0)))


def test_each_step_arrives_once_and_in_order_and_a_bad_one_raises_in_its_actor(host):
    def count(*arguments):
        actor_programs.count(*arguments, report := queue.Queue())
        return report.get()

    total = 9000  # More than a channel holds.
    with replay_of(Buffer(4 * total, num_envs=4, sampler=Prioritized())) as replay:
        tasks = [
            on(host, count).remote(jaxreplay.ray.writer(replay, envs), lead, total)
            for envs, lead in [(range(0, 4, 2), (2,)), (1, ())]
        ]
        while ray.wait(tasks, num_returns=2, timeout=0.01)[1]:
            data = replay.sample(8, timeout=PATIENCE).data
            assert (data["body"] == data["head"][:, None]).all()
        for message, has_started_jax in get(tasks):
            assert message.startswith("`body` must have dtype int32")
            assert not has_started_jax
        for env in range(3):
            assert_same(stored(replay, env), episode(total))
        assert added(replay, 3) == 0


def test_masks_ends_priorities_sources_and_named_tuples_arrive(host):
    class Step(NamedTuple):
        x: np.ndarray
        terminated: np.ndarray = False
        truncated: np.ndarray = False

    def act(writer):
        with writer:
            writer.add(Step(1), priority=1.0)
            writer.add(Step(9), mask=False)
            writer.add(Step(2), priority=2.0)
            writer.truncate()
            writer.add(Step(3), priority=3.0, truncate=True)
            writer.extend(stack([Step(4), Step(5)]), priority=np.float32([4, 5]))

    buffers = {name: Buffer(9, sampler=Prioritized(1.0)) for name in "ab"}
    states = {name: buffer.init(Step(0)) for name, buffer in buffers.items()}
    with Stateful(Mixture(buffers), states) as replay:
        get(on(host, act).remote(jaxreplay.ray.writer(replay, 0, source="b")))
        assert replay.num_items(source="a") == 0
        data = stored(replay, source="b")
        assert data.x.tolist() == [1, 2, 3, 4, 5]
        assert data.truncated.tolist() == [False, True, True, False, True]
        batch = buffers["b"].sample(replay.state["b"], jax.random.key(0), 32)
        np.testing.assert_allclose(batch.probability, batch.data.x / 15, rtol=1e-4)


def test_max_lag_holds_an_actor_back_but_not_its_close(host):
    with replay_of(Buffer(5000), samples_per_step=2, max_lag=20) as replay:
        actor = actor_on(host, replay)
        adding = actor.add_until_refused.remote()
        until(lambda: added(replay) > 10)
        assert settled(lambda: get(actor.num_sent.remote())) <= 11 + 16
        assert added(replay) == 11  # 22 rows are owed.
        replay.sample(10)
        until(lambda: added(replay) > 15)
        assert settled(lambda: added(replay)) == 16
        get(actor.close.remote())
        sent, error = get(adding)
        assert "This writer was closed" in error
        assert 16 < sent <= 16 + 16
        assert_same(stored(replay), episode(sent))


def test_a_full_queue_bounds_what_is_in_transit_and_loses_nothing_unsaid(host):
    with replay_of(Buffer(8, overwrite=False), numbered(0, width=WIDE)) as replay:
        actor = actor_on(host, replay)
        adding = actor.add_until_refused.remote(width=WIDE)
        until(lambda: get(actor.num_sent.remote()) >= 255)
        assert settled(lambda: get(actor.num_sent.remote())) <= 8 + 255
        popped = [replay.pop(timeout=PATIENCE).data["body"][..., -1].item() for _ in range(300)]
        assert popped == list(range(300))
    sent, error = get(adding)
    lost = int(re.match(r"The last (\d+) rows were not added.*`pop` first", error)[1])
    assert added(replay) + lost - sent in (0, 1)  # The call that raised may have sent its row.


def test_an_env_has_one_writer(host):
    with replay_of(Buffer(20)) as replay:
        first, rival = actor_on(host, replay), actor_on(host, replay)
        get(first.add.remote(range(3)))
        with pytest.raises(RuntimeError, match="Env 0 has a writer that is still open"):
            get(rival.add.remote([9]))
        get(first.close.remote())
        assert_whole_and_free(replay, host)


def test_a_killed_actor_tears_no_step_and_holds_nobody_up(host):
    before = shared_memory()
    with replay_of(Buffer(2000, num_envs=2), numbered(0, width=WIDE)) as replay:
        actor, neighbour = actor_on(host, replay), actor_on(host, replay, 1)
        get(neighbour.add.remote([0], WIDE))
        adding = actor.add_until_refused.remote(width=WIDE)
        until(lambda: added(replay) > 600)
        sent = get(actor.num_sent.remote())
        ray.kill(actor)
        get(neighbour.add.remote([1], WIDE))
        until(lambda: has_ended(replay))
        assert added(replay) >= sent - 255
        assert_whole_and_free(replay, host, WIDE)
        get(neighbour.close.remote())
        assert stored(replay, 1)["head"].tolist() == [0, 1]
    with pytest.raises(ray.exceptions.RayActorError):
        get(adding)
    assert not shared_memory() - before


def test_a_kill_loses_no_step_that_has_reached_the_learners_node(host):
    with replay_of(Buffer(50), samples_per_step=1, max_lag=0) as replay:
        actor = actor_on(host, replay)
        get(actor.add.remote(range(9)))
        until(lambda: added(replay))
        time.sleep(1)
        assert added(replay) < 9
        ray.kill(actor)
        until(lambda: has_ended(replay))
        assert_same(stored(replay), episode(9))


def test_a_task_that_ray_runs_again_gets_its_env_back(host):
    folder = Path(os.environ["HOME"])  # Each host has its own.
    with replay_of(Buffer(20)) as replay:
        writer = jaxreplay.ray.writer(replay, 0)
        task = on(host, remote_programs.die_on_the_first_attempt).remote(writer, folder)
        until(lambda: added(replay) == 5)
        get(on(host, lambda: (folder / "arrived").touch()).remote())
        get(task)
        both = jax.tree.map(lambda *x: np.concatenate(x), episode(5), episode(100, 105))
        assert_same(stored(replay), both)


@pytest.mark.parametrize("ending", ["returns", "raises", "is its worker's last", "is cancelled"])
def test_a_task_that_ends_without_close_loses_nothing(host, ending):
    def act(writer):
        for number in range(500):
            writer.add(numbered(number))
        if ending == "raises":
            raise ValueError("The env has failed.")
        while ending == "is cancelled":
            time.sleep(0.01)

    with replay_of(Buffer(1000)) as replay:
        options = {"max_calls": 1} if ending == "is its worker's last" else {}
        program = ray.remote(resources={host.name: 1}, num_cpus=0, **options)(act)
        task = program.remote(jaxreplay.ray.writer(replay, 0))
        if ending == "is cancelled":
            until(lambda: added(replay) == 500)
            ray.cancel(task)
        until(lambda: has_ended(replay))
        assert_same(stored(replay), episode(500))
        assert_whole_and_free(replay, host)


@pytest.mark.parametrize("exits", [False, True], ids=["is let go", "exits"])
def test_an_actor_that_ends_without_close_loses_nothing(host, exits):
    def act(actor):
        actor.add(range(500))
        if exits:
            ray.actor.exit_actor()

    with replay_of(Buffer(1000)) as replay:
        actor = on(host, remote_programs.Actor).remote(jaxreplay.ray.writer(replay, 0))
        ray.wait([actor.run.remote(act)], timeout=PATIENCE)
        del actor
        until(lambda: has_ended(replay))
        assert_same(stored(replay), episode(500))


def test_the_learner_raises_the_loss_of_a_task_that_has_ended(host):
    def act(writer):
        remote_programs.Actor(writer).add(range(255), WIDE)  # As many as the channel holds.

    replay = replay_of(Buffer(8, overwrite=False), numbered(0, width=WIDE))
    get(on(host, act).remote(jaxreplay.ray.writer(replay, 0)))
    until(lambda: not relays())
    with pytest.raises(RuntimeError, match="The last 247 steps of a writer that has ended"):
        replay.close()


@pytest.mark.parametrize("ending", ["exits", "shuts Ray down", "shuts Ray down and closes"])
def test_a_driver_that_ends_without_close_loses_no_step_unsaid(cluster, ending):
    with replay_of(Buffer(1000)) as replay:
        command = [sys.executable, remote_programs.__file__, ending]
        writer = pickle.dumps(jaxreplay.ray.writer(replay, 0))
        done = subprocess.run(command, input=writer, capture_output=True, timeout=PATIENCE)
        until(lambda: has_ended(replay))
        assert_same(stored(replay), episode(500))
    assert done.returncode == ending.endswith("closes"), done.stderr
    errors = re.findall(rb"rows may not have been added.*`ray.shutdown`", done.stderr)
    assert len(errors) == (ending != "exits"), done.stderr


def test_a_killed_node_ends_its_episodes(host, doomed_host):
    with replay_of(Buffer(10**6, num_envs=2)) as replay:
        actor, neighbour = actor_on(doomed_host, replay), actor_on(host, replay, 1)
        actor.add_until_refused.remote(pause=0.001)
        until(lambda: added(replay) > 100)
        doomed_host.kill()
        get(neighbour.add.remote(range(5)))
        get(neighbour.close.remote())
        assert_same(stored(replay, 1), episode(5))
        until(lambda: has_ended(replay))
        assert_whole_and_free(replay, host)


def test_a_short_cut_loses_nothing_and_add_goes_on_during_it(doomed_host):
    def add_while_cut(actor):
        time.sleep(1)
        start = time.monotonic()
        actor.add(range(10, 1000))
        return start, time.monotonic()

    with replay_of(Buffer(2000)) as replay:
        actor = actor_on(doomed_host, replay)
        get(actor.add.remote(range(10)))
        adding = actor.run.remote(add_while_cut)
        get(actor.num_sent.remote())
        doomed_host.cut()
        cut = time.monotonic()
        time.sleep(3)
        assert added(replay) <= 10
        mended = time.monotonic()
        doomed_host.mend()
        start, end = get(adding)
        assert cut < start < end < mended
        get(actor.close.remote())
        assert_same(stored(replay), episode(1000))


def test_a_cut_link_ends_the_episodes_and_leaves_nobody_waiting(host, doomed_host):
    with replay_of(Buffer(10**6)) as replay:
        actor = actor_on(doomed_host, replay)
        actor.add_until_refused.remote(pause=0.001)
        until(lambda: added(replay) > 100)
        pid = get(actor.run.remote(lambda _: os.getpid()))
        assert doomed_host.has_process(pid)
        doomed_host.cut()
        replay.sample(8, timeout=0)
        until(lambda: has_ended(replay))
        assert_whole_and_free(replay, host)
        until(lambda: not doomed_host.has_process(pid))  # Ray ends a node that has lost its head.


def test_writers_raise_when_the_learner_closes(host):
    with replay_of(Buffer(10**6)) as replay:
        actor, late = actor_on(host, replay), actor_on(host, replay)
        adding = actor.add_until_refused.remote()
        until(lambda: added(replay) > 100)
    sent, error = get(adding)
    assert "The `Stateful` was closed" in error
    lost = re.match(r"The last (\d+) rows were not added", error)
    assert added(replay) + (int(lost[1]) if lost else 0) - sent in (0, 1)
    assert_same(stored(replay), episode(added(replay)))
    assert get(late.add_until_refused.remote())[0] == 0


def test_writers_raise_when_the_learner_is_killed(host):
    command = [sys.executable, remote_programs.__file__, "learns"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as learner:
        try:
            writer = pickle.loads(bytes.fromhex(learner.stdout.readline().decode()))
            actor = on(host, remote_programs.Actor).remote(writer)
            adding = actor.add_until_refused.remote()
            assert learner.stdout.readline() == b"sampled\n"
        finally:
            learner.kill()
    assert "its process has ended" in get(adding)[1]


def test_no_relay_is_left_and_a_writer_raises_when_its_own_is_killed(host):
    until(lambda: not relays())
    with replay_of(Buffer(10**6)) as replay:
        actor = actor_on(host, replay)
        adding = actor.add_until_refused.remote(pause=0.001)
        until(lambda: added(replay) > 100)
        (relay,) = relays()
        os.kill(relay, signal.SIGKILL)
        assert "Ray lost this writer's connection" in get(adding)[1]
        until(lambda: has_ended(replay))
        assert_whole_and_free(replay, host)


def test_the_example_learns_on_a_cluster(host):
    assert example_return("auto") >= 475


def test_the_manuals_script_runs(host):
    (script,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs/guides/ray.md").read_text(), re.S)
    output_of("-c", script)
