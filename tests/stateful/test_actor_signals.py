"""Writers that are closed by a signal handler or another thread, or connect during a fork."""

import contextlib
import itertools
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from stateful import actor_programs
from stateful.actor_programs import numbered
from stateful.test_actors import SPAWN, replay_of, steps, stored, until
from stateful.test_stateful import PATIENCE

from jaxreplay import Buffer
from jaxreplay._src.stateful.actors import channel, connection, handle


@pytest.mark.slow
def test_a_sigterm_handler_closes_a_writer_that_max_lag_holds_back():
    with replay_of(Buffer(100), samples_per_step=1, max_lag=0) as replay:
        with replay.writer(0) as earlier:  # So that the next one is held back from its start.
            earlier.extend(steps(-3, 0))
        sent = SPAWN.RawValue("i")
        actor = SPAWN.Process(target=actor_programs.close_on_sigterm, args=(replay.writer(0), sent))
        actor.start()
        try:
            until(lambda: sent.value == 16)
            time.sleep(0.1)
            actor.terminate()
            actor.join(PATIENCE)
            assert actor.exitcode == 0
        finally:
            actor.kill()
        assert stored(replay)["head"].tolist() == list(range(-3, 16))


def test_another_thread_closes_a_writer_that_waits():
    with (
        ThreadPoolExecutor() as pool,
        replay_of(Buffer(99), samples_per_step=1, max_lag=0) as replay,
    ):
        writer, sent = replay.writer(0), []
        adding = pool.submit(lambda: [sent.append(writer.add(numbered(t))) for t in range(99)])
        until(lambda: len(sent) == 17)
        pool.submit(writer.close).result(PATIENCE)
        assert "This writer was closed" in str(adding.exception(PATIENCE))
        assert stored(replay)["head"].tolist() == list(range(17))


def test_the_first_writer_of_an_env_closes_although_it_came_late():
    buffer = Buffer(20, num_envs=2)
    with ThreadPoolExecutor() as pool, replay_of(buffer, samples_per_step=1, max_lag=0) as replay:
        for env in range(2):
            (writer := replay.writer(env)).extend(steps(3))
            pool.submit(writer.close).result(PATIENCE)
        assert replay.num_items() == 6


@contextlib.contextmanager
def handler_at_line(number, handler):
    """Runs `handler` as a signal would, once the writer has run this many lines."""
    lines, ran = itertools.count(), []

    def trace(frame, event, _):
        if frame.f_code.co_filename not in (handle.__file__, connection.__file__, channel.__file__):
            return None
        if event == "line" and next(lines) == number:
            ran.append(handler())
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        yield ran
    finally:
        sys.settrace(before)


@pytest.mark.slow
def test_after_a_close_at_any_line_the_steps_are_those_whose_add_returned():
    with replay_of(Buffer(2000)) as replay:
        added, values = [], itertools.count()
        for line in itertools.count():
            writer, refusal = replay.writer(0), "This writer was closed"
            with handler_at_line(line, writer.close) as ran:
                try:
                    for value in itertools.islice(values, 2):
                        writer.add(numbered(value))
                        added.append(value)
                except RuntimeError as error:
                    refusal = str(error)
            assert "This writer was closed" in refusal
            if not ran:
                break
        assert line > 100
        assert stored(replay)["head"].tolist() == added


def test_a_handler_may_not_write_in_the_middle_of_a_write(monkeypatch):
    with replay_of(Buffer(4)) as replay, replay.writer(0) as writer:
        writer.add(numbered(0))
        with monkeypatch.context() as patch:
            patch.setattr(channel.Channel, "send", lambda *_: writer.add(numbered(9)))
            with pytest.raises(RuntimeError, match="Only call `close` there"):
                writer.add(numbered(1))
        assert stored(replay)["head"].tolist() == [0]


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize(
    ("owner", "name"), [(os, "pipe"), (socket.socket, "accept"), (socket, "recv_fds")]
)
def test_a_fork_just_after_a_descriptor_is_made_hangs_no_close(owner, name, monkeypatch):
    make, children = getattr(owner, name), []

    def fork():
        if not (child := os.fork()):
            time.sleep(2 * PATIENCE)
            os._exit(0)
        children.append(child)

    def make_and_fork(*args):
        made = make(*args)
        if forking.ident is None:
            forking.start()
            forking.join(0.2)
        return made

    forking = threading.Thread(target=fork)
    with ThreadPoolExecutor() as pool, replay_of(Buffer(4)) as replay:
        monkeypatch.setattr(owner, name, make_and_fork)
        (writer := replay.writer(0)).add(numbered(7))
        forking.join()
        try:
            pool.submit(writer.close).result(PATIENCE)
        finally:
            os.kill(children[0], signal.SIGKILL)
            os.waitpid(children[0], 0)
        assert stored(replay)["head"].tolist() == [7]


def test_an_actor_that_is_out_of_descriptors_is_told_and_may_try_again(monkeypatch):
    receive = socket.recv_fds
    with replay_of(Buffer(4)) as replay, replay.writer(0) as writer:
        with monkeypatch.context() as patch:
            # With room for no descriptor, the system discards them, as it does at the limit.
            patch.setattr(socket, "recv_fds", lambda end, size, _: receive(end, size, 0))
            with pytest.raises(OSError, match="too many open files"):
                writer.add(numbered(0))
        writer.add(numbered(1))
    assert stored(replay)["head"].tolist() == [1]
