"""`Stateful.writer`. A handle works the same in any process, so most tests keep it in their own."""

import gc
import multiprocessing
import os
import pickle
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from contract import Case, Harness
from helpers import KEY, assert_same, enable_x64, everything, index, stack
from stateful import actor_programs
from stateful.actor_programs import numbered
from stateful.test_stateful import PATIENCE, Pure

from jaxreplay import Archive, Buffer, Episodes, Mixture, Prioritized, Sharded, Stateful, datasets

SPAWN = multiprocessing.get_context("spawn")


def replay_of(buffer, example=None, **options):
    return Stateful(buffer, buffer.init(numbered(0) if example is None else example), **options)


def steps(*bounds, lead=()):
    return stack([numbered(number, lead) for number in range(*bounds)])


def until(condition, patience=PATIENCE):
    end = time.monotonic() + patience
    while not condition():
        assert time.monotonic() < end
        time.sleep(0.005)


def settled(read):
    """The value of `read()`, once it has stopped changing."""
    values = [read()]
    while len(values) < 3 or len(set(values[-3:])) > 1:
        time.sleep(0.1)
        values.append(read())
    return values[-1]


def stored(replay, env=0, **source):
    oldest, end = (np.ravel(x)[env] for x in replay.span(**source))
    return jax.device_get(replay.get(index(range(oldest, end), env), **source).data)


def shared_memory():
    """This process's mappings and open files in shared memory, and any that has a name."""
    gc.collect()
    lines = Path("/proc/self/maps").read_text().splitlines()
    lines += [os.path.realpath(path) for path in Path("/proc/self/fd").iterdir()]
    named = Path("/dev/shm").glob(f"pym-{os.getpid()}-*")
    return {line for line in lines if "/pym-" in line} | set(named)


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as pool:
        yield pool


class ThroughAWriter(Pure):
    def __init__(self, buffer, state):
        super().__init__(buffer, state)
        self.writer = pickle.loads(pickle.dumps(self.replay.writer(range(2))))

    def add(self, _, step, **options):
        self.writer.add(step, **options)

    def extend(self, _, steps, **options):
        self.writer.extend(steps, **options)

    def truncate(self, _, mask):
        self.writer.truncate(mask)


@pytest.mark.ci
@pytest.mark.slow
def test_it_agrees_with_the_list_model():
    harness = Harness(Case("3-step", "max", "frames", style="brax"))
    harness.buffer = ThroughAWriter(harness.buffer, harness.state)
    often = {"kept": 0.8, "ends": 0.2, "breaks": 0.1}
    for seed in range(8):
        for i, name in enumerate(["extend", "add", "add", "truncate", "add"][seed % 3 :]):
            harness.call(often | {"name": name, "seed": 9 * seed + i, "options": (seed + i) % 2})
        harness.check_counts()
        harness.check_get()
    harness.buffer.replay.close()


@pytest.mark.slow
def test_processes_deliver_each_step_once_and_in_order_without_starting_jax():
    total, report = 9000, SPAWN.Queue()  # More than a channel holds.
    with replay_of(Buffer(4 * total, num_envs=4, sampler=Prioritized())) as replay:
        actors = [
            SPAWN.Process(
                target=actor_programs.count, args=(replay.writer(envs), lead, total, report)
            )
            for envs, lead in [(range(0, 4, 2), (2,)), (1, ())]
        ]
        for actor in actors:
            actor.start()
        replay.add(numbered(7, (4,)), mask=np.arange(4) == 3)
        while any(actor.is_alive() for actor in actors):
            data = replay.sample(8, timeout=PATIENCE).data
            assert (data["body"] == data["head"][:, None]).all()
        for message, has_started_jax in (report.get(timeout=PATIENCE) for _ in actors):
            assert message.startswith("`body` must have dtype int32")
            assert not has_started_jax
        expected = steps(total) | {"truncated": np.arange(total) == total - 1}
        for env in range(3):
            assert_same(stored(replay, env), expected)
        assert_same(stored(replay, 3), steps(7, 8))


@pytest.mark.ci
@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_killed_actor_tears_no_step_and_another_takes_its_env():
    width, before = 2**16, shared_memory()  # So wide that most kills come in the middle of a copy.
    replay = replay_of(Buffer(400, num_envs=2), numbered(0, width=width))
    neighbour = replay.writer(1)
    for life in range(4):
        start, first = int(replay.span()[1][0]), 10**6 * life
        arguments = replay.writer(0), first, width, life == 2
        actor = SPAWN.Process(target=actor_programs.count_for_ever, args=arguments)
        actor.start()
        if life:  # The first is killed before it has connected.
            until(lambda start=start: replay.span()[1][0] > start + 9)
            with pytest.raises(ValueError, match="Env 0 has a writer that is still open"):
                replay.writer(0)
            assert shared_memory() - before
        actor.kill()
        until(lambda actor=actor: actor.exitcode is not None)
        neighbour.add(numbered(life, width=width))
        if life:
            end, data = int(replay.span()[1][0]), stored(replay)
            own = min(end - start, 200)
            assert (data["body"] == data["head"][:, None]).all()
            assert data["head"][-own:].tolist() == list(range(first, first + end - start))[-own:]
            assert data["truncated"][-own:].tolist() == [False] * (own - 1) + [True]
    assert stored(replay, 1)["head"].tolist() == [0, 1, 2, 3]
    replay.close()
    with pytest.raises(RuntimeError, match="was closed"):
        neighbour.add(numbered(0, width=width))
    del neighbour
    assert not shared_memory() - before


@pytest.mark.slow
@pytest.mark.parametrize("ending", [pytest.param("is killed", marks=pytest.mark.ci), "raises"])
def test_writers_raise_when_the_learner_dies(ending):
    command = [sys.executable, actor_programs.__file__, ending]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as learner:
        try:
            pickled = bytes.fromhex(learner.stdout.readline().decode())
            writer = pickle.loads(pickled)
            writer.add(numbered(0))
            if ending == "is killed":
                learner.kill()
            assert learner.wait(PATIENCE) != 0
        finally:
            learner.kill()
    for each in (writer, writer, pickle.loads(pickled)):
        with pytest.raises(RuntimeError, match="its process has ended"):
            each.add(numbered(1))
    assert not list(Path("/dev/shm").glob(f"pym-{learner.pid}-*"))


def test_each_episode_is_one_writers_and_each_env_has_one_writer():
    with replay_of(Buffer(20)) as replay:
        replay.add(numbered(0))
        first, rival = replay.writer(0), replay.writer(range(1))
        first.extend(steps(1, 3))
        with pytest.raises(RuntimeError, match="Env 0 has a writer that is still open"):
            rival.add(numbered(9, (1,)))
        with pytest.raises(RuntimeError, match=r"Env 0 belongs to a `replay.writer`"):
            replay.add(numbered(9))
        first.close()
        first.close()
        with pytest.raises(RuntimeError, match="This writer was closed"):
            first.add(numbered(9))
        rival.extend(steps(3, 5, lead=(1,)))
    assert_same(stored(replay), steps(5) | {"truncated": np.array([1, 0, 1, 0, 1], bool)})


def test_a_dropped_stateful_frees_its_state_and_its_writers_raise():
    writer = (replay := replay_of(Buffer(20))).writer(0)
    writer.add(numbered(0))
    del replay
    gc.collect()
    with pytest.raises(RuntimeError, match="was closed"):
        writer.add(numbered(1))


VALUES = [True, 0, -1, 200, 2**31, 2**24 + 1, 0.1, 1e300, float("nan"), 1j, "1", None, [1]]
VALUES += [np.int64(2**40), np.int64(-3), np.uint8(200), np.float64(0.1), np.float32(np.inf)]
VALUES += [np.array(3), np.array(0.1, ">f4"), np.bool_(True), np.ones(2), jnp.asarray(7)]


@pytest.mark.slow_after_first
@pytest.mark.parametrize("dtype", [np.int32, bool, np.uint8, np.float32, jnp.bfloat16])
def test_a_writer_accepts_and_refuses_what_add_does(dtype):
    direct, remote = (replay_of(Buffer(32), {"x": np.zeros((), dtype)}) for _ in range(2))

    def outcome(add, value):
        try:
            add({"x": value})
        except (TypeError, ValueError) as error:
            return str(error)

    with remote.writer(0) as writer:
        errors = [outcome(writer.add, value) for value in VALUES]
        with pytest.raises(ValueError, match="lacks `x` and has the extra `y`"):
            writer.add({"y": 1})
        with pytest.raises(ValueError, match=r"`mask` must have shape \(2,\)"):
            writer.extend({"x": np.zeros(2, dtype)}, mask=[True])
    assert errors == [outcome(direct.add, value) for value in VALUES]
    assert 3 <= errors.count(None) < len(VALUES) - 3
    assert_same(stored(remote), stored(direct))


@pytest.mark.parametrize("envs", [2, -1, range(0), range(1, 3), [0], True, 0.0, None])
def test_envs_must_be_the_buffers(envs):
    with replay_of(Buffer(4, num_envs=2)) as replay, pytest.raises(ValueError, match="from 0 to 1"):
        replay.writer(envs)


def test_random_keys_are_refused():
    with replay_of(Buffer(4), {"key": KEY}) as replay, pytest.raises(ValueError, match="key_data"):
        replay.writer(0)


@pytest.mark.slow
def test_a_fast_actor_waits_for_room_in_a_queue_and_holds_nobody_else_up(pool):
    with replay_of(Buffer(16, num_envs=2, overwrite=False)) as replay:
        fast, slow, sent = replay.writer(0), replay.writer(1), []
        flooding = pool.submit(lambda: [sent.append(fast.add(numbered(t))) for t in range(10**5)])
        until(lambda: replay.num_items() == 8)
        assert 8 < settled(lambda: len(sent)) < 5000
        with slow:
            slow.add(numbered(-1))
        popped = [jax.device_get(replay.pop(timeout=PATIENCE).data["head"]) for _ in range(30)]
        assert np.transpose(popped).tolist() == [list(range(30)), [-1] + [0] * 29]
        assert replay.stats()["dropped_steps"] == 0
    assert "was closed" in str(flooding.exception(PATIENCE))
    assert replay.stats()["dropped_steps"] + replay.span()[1][0] - len(sent) in (0, 1)


@pytest.mark.slow
def test_a_queue_that_can_never_make_room_raises_in_the_actor():
    with replay_of(Buffer(4, view=Episodes(4), overwrite=False)) as replay:
        writer = replay.writer(0)
        writer.extend(steps(6))
        with pytest.raises(RuntimeError, match=r"last 2 rows were not added.*Raise `capacity`"):
            writer.close()


@pytest.mark.slow
@pytest.mark.parametrize("in_process", [False, True], ids=["a writer", "a thread that waits"])
def test_max_lag_holds_writers_back_but_never_the_learner(in_process, pool):
    with replay_of(Buffer(5000), samples_per_step=2, max_lag=20) as replay:
        add = (lambda x: replay.add(x, wait=True)) if in_process else replay.writer(0).add
        sent = []
        adding = pool.submit(lambda: [sent.append(add(numbered(t))) for t in range(5000)])

        def added():
            return settled(lambda: int(replay.num_items()))

        until(lambda: replay.num_items() > 10)
        assert added() == 11  # 22 rows are owed.
        assert len(sent) <= 11 + 16
        replay.sample(10)
        until(lambda: replay.num_items() > 15)
        assert added() == 16

        replay.sample(64, timeout=PATIENCE)  # More than is ever owed under this `max_lag`.
        replay.sample(2, min_items=100, timeout=PATIENCE)
        until(lambda: replay.can_sample(200))
        assert 200 <= added() <= 200 + 32
    assert "closed" in str(adding.exception(PATIENCE))


def test_a_writer_that_closes_is_not_held_back_but_the_next_one_is(pool):
    with replay_of(Buffer(50), samples_per_step=1, max_lag=0) as replay:
        with replay.writer(0) as writer:
            writer.extend(steps(9))
        assert replay.num_items() == 9
        with pytest.raises(TimeoutError, match="`max_lag`"):
            replay.extend(steps(2), timeout=0)

        late = replay.writer(0)
        late.extend(steps(3))
        closing = pool.submit(late.close)
        assert settled(lambda: int(replay.num_items())) == 9
        replay.sample(9)
        closing.result(PATIENCE)
        assert replay.num_items() == 12


@pytest.mark.slow
def test_max_lag_is_shared_fairly_between_the_buffers_of_a_mixture():
    mixture = Mixture({"a": Buffer(500), "b": Buffer(500)})
    states = {name: buffer.init(numbered(0)) for name, buffer in mixture.buffers.items()}
    with Stateful(mixture, states, samples_per_step=1, max_lag=400) as replay:
        replay.extend(steps(401), source="a")
        writers = [replay.writer(0, source=name) for name in states]
        for writer in writers:
            writer.extend(steps(100))
        replay.sample(40)
        assert [int(replay.num_items(source=name)) for name in states] == [421, 20]


@pytest.mark.slow
def test_max_lag_does_not_stall_a_queue_that_is_polled():
    with replay_of(Buffer(8, overwrite=False), samples_per_step=1, max_lag=0) as replay:
        (writer := replay.writer(0)).extend(steps(12))
        popped = []

        def has_all():
            batch = jax.device_get(replay.pop())
            popped.extend(batch.data["head"][batch.valid])
            return len(popped) == 12

        until(has_all)
        writer.close()
    assert popped == list(range(12))


def test_envs_are_free_after_a_ctrl_c_while_connecting_or_an_end_without_close(monkeypatch):
    def interrupted(*_):
        raise KeyboardInterrupt

    with replay_of(Buffer(20)) as replay:
        with monkeypatch.context() as patch:
            patch.setattr(socket, "recv_fds", interrupted)
            with pytest.raises(KeyboardInterrupt), replay.writer(0) as interrupted_writer:
                interrupted_writer.add(numbered(9))
        for number in range(0, 6, 2):
            replay.writer(0).add(numbered(number))
            replay.add(numbered(number + 1))
    assert stored(replay)["head"].tolist() == list(range(6))


@pytest.mark.jax_version
@pytest.mark.slow
def test_settings_of_the_calling_thread_and_of_sockets_do_no_harm():
    socket.setdefaulttimeout(1e-6)
    try:
        with enable_x64(True), replay_of(Buffer(4), np.float64(0)) as replay:
            with replay.writer(0) as writer:
                writer.add(0.1)
            assert next(replay.batches(1, timeout=PATIENCE)).data.tolist() == [0.1]
    finally:
        socket.setdefaulttimeout(None)


def test_a_temporary_folder_with_too_long_a_path_is_named(monkeypatch):
    monkeypatch.setattr("jaxreplay._src.stateful.actors.listener.get_temp_dir", lambda: "/a" * 99)
    with pytest.raises(OSError, match="TMPDIR"):
        replay_of(Buffer(4)).writer(0)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"max_lag": 5}, "Pass `samples_per_step`"),
        ({"max_lag": -1, "samples_per_step": 1}, "max_lag"),
    ],
)
def test_a_bad_max_lag_is_refused(options, words):
    with pytest.raises(ValueError, match=words):
        replay_of(Buffer(4), **options)


@pytest.mark.slow
def test_a_mixture_a_sharded_buffer_an_archive_and_a_checkpoint_get_every_step(tmp_path):
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu")[:2]), ("data",))
    buffers = {"small": Buffer(6), "split": Sharded(Buffer(200, num_envs=2), mesh, "data")}
    mixture, archive = Mixture(buffers), {"small": Archive(tmp_path / "archive")}
    states = {name: buffer.init(numbered(0)) for name, buffer in buffers.items()}
    with Stateful(mixture, states, archive=archive) as replay:
        small, split = replay.writer(0, source="small"), replay.writer(1, source="split")
        split.extend(steps(50))
        replay.save(tmp_path / "checkpoint")
        small.extend(steps(70))
    assert datasets.load_archive(tmp_path / "archive")["head"].tolist() == list(range(70))
    restored = Stateful.restore(
        tmp_path / "checkpoint", mixture, numbered(0), continue_episodes=True
    )
    assert_same(stored(restored, 1, source="split"), steps(50))
    with pytest.raises(ValueError, match="has closed its archive"):
        replay.writer(0, source="small")


@pytest.mark.ci
@pytest.mark.slow
def test_an_error_while_adding_reaches_the_actor_and_the_waiting_learner(
    tmp_path, pool, monkeypatch
):
    def full_disk(*_):
        raise OSError("No space left on device")

    buffer = Buffer(8)
    replay = replay_of(buffer, archive=Archive(tmp_path), samples_per_step=1)
    monkeypatch.setattr(Archive, "write", full_disk)
    learning = pool.submit(replay.sample, 100, timeout=PATIENCE)
    with pytest.raises(RuntimeError, match="No space left"), replay.writer(0) as writer:
        writer.extend(steps(50))
    assert "No space left" in str(learning.exception(PATIENCE))
    assert everything(buffer, replay.state).data["head"].tolist() in ([0, 1, 2, 3], list(range(8)))
    monkeypatch.undo()
    replay.close()
