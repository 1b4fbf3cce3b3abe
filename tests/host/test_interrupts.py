"""A `Stateful` or an `Archive` that is interrupted, fails, or is closed while others wait."""

import contextlib
import faulthandler
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from helpers import index
from stateful.test_stateful import PATIENCE, counting, numbers

from jaxreplay import Archive, Buffer, Stateful, datasets
from jaxreplay._src.checkpoint import directory
from jaxreplay._src.host import interrupts


@pytest.mark.slow
@pytest.mark.parametrize(
    "scenario",
    [pytest.param("train", marks=pytest.mark.ci), "other_calls", "archive", "bare_archive", "save"],
)
def test_hundreds_of_interrupts_arrive_and_lose_nothing(scenario, tmp_path):
    script = Path(__file__).with_name("interrupted.py")
    done = subprocess.run(
        [sys.executable, script, scenario, tmp_path], capture_output=True, text=True, timeout=900
    )
    assert (done.returncode, done.stdout) == (0, "300 interrupts\n"), done.stderr


def test_ctrl_c_just_after_a_shard_is_renamed(tmp_path, monkeypatch):
    buffer, state = counting()
    state, archive, replace = (
        buffer.extend(state, numbers(7)),
        Archive(tmp_path, shard_size=2),
        os.replace,
    )
    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", lambda *a: (replace(*a), signal.raise_signal(signal.SIGINT)))
        with pytest.raises(KeyboardInterrupt):
            archive.write(buffer, state)
    archive.write(buffer, state)
    archive.close()
    assert datasets.load_archive(tmp_path)["x"].tolist() == list(range(7))


def test_ctrl_c_ends_a_wait_and_batches_go_on():
    replay = Stateful(*counting())
    batches = replay.batches(2)
    for waiting in (lambda: replay.sample(2, timeout=1e12), lambda: next(batches)):
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        with pytest.raises(KeyboardInterrupt):
            waiting()
    replay.add({"x": 7})
    assert next(batches).data["x"].tolist() == [7, 7]
    batches.close()


def test_signals_at_the_end_of_each_short_wait_do_not_make_it_endless(monkeypatch):
    monkeypatch.setattr(interrupts, "LONGEST_WAIT", 1e-4)
    replay = Stateful(*counting())
    rescue = threading.Timer(PATIENCE, replay.add, [{"x": 7}])
    before = signal.signal(signal.SIGALRM, lambda *_: None)
    rescue.start()
    signal.setitimer(signal.ITIMER_REAL, 3e-4, 3e-4)
    try:
        with pytest.raises(TimeoutError):
            next(replay.batches(1, timeout=1))
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
        rescue.cancel()


def test_a_handler_that_saves_finds_the_call_finished(tmp_path):
    buffer, state = counting()
    replay = Stateful(buffer, state)

    def add(state):
        signal.raise_signal(signal.SIGTERM)
        return buffer.add(state, {"x": 7}), None

    before = signal.signal(signal.SIGTERM, lambda *_: replay.save(tmp_path))
    try:
        replay.apply(add)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert Stateful.restore(tmp_path, buffer, {"x": 0}).sample(1).data["x"] == 7


def test_a_native_handler_stays_in_front_of_pythons(tmp_path):
    replay, seen = Stateful(*counting()), []
    before = signal.signal(signal.SIGUSR1, lambda *_: seen.append("python"))
    with (tmp_path / "trace").open("w") as trace:
        faulthandler.register(signal.SIGUSR1, trace, all_threads=False, chain=True)
        try:
            replay.add({"x": 7})
            signal.raise_signal(signal.SIGUSR1)
        finally:
            faulthandler.unregister(signal.SIGUSR1)
            signal.signal(signal.SIGUSR1, before)
    assert seen == ["python"]
    assert "test_a_native_handler" in (tmp_path / "trace").read_text()


@pytest.mark.parametrize("waits_for", ["thread", "directory"])
def test_any_handler_runs_while_a_call_waits_for_a_lock(waits_for, tmp_path):
    replay, is_taken, is_handled = Stateful(*counting()), threading.Event(), threading.Event()

    def hold():
        with replay._owner.lock if waits_for == "thread" else directory.locked(tmp_path):
            is_taken.set()
            time.sleep(0.2)
            os.kill(os.getpid(), signal.SIGTERM)
            return is_handled.wait(PATIENCE)

    before = signal.signal(signal.SIGTERM, lambda *_: is_handled.set())
    with ThreadPoolExecutor() as pool:
        holder = pool.submit(hold)
        is_taken.wait(PATIENCE)
        replay.save(tmp_path)
    signal.signal(signal.SIGTERM, before)
    assert holder.result()


def test_ctrl_c_while_batches_are_dropped_still_arrives(monkeypatch):
    replay, join = Stateful(*counting()), threading.Thread.join
    replay.add({"x": 7})
    held = [replay.batches(1)]
    next(held[0])

    def interrupted_join(*args, **options):
        signal.raise_signal(signal.SIGINT)
        join(*args, **options)

    def drop_and_go_on():
        held.clear()
        for _ in range(int(PATIENCE / 0.01)):
            time.sleep(0.01)

    monkeypatch.setattr(threading.Thread, "join", interrupted_join)
    with pytest.raises(KeyboardInterrupt):
        drop_and_go_on()


def test_an_output_whose_class_raises_loses_nothing():
    @jax.tree_util.register_pytree_node_class
    class Picky:
        def tree_flatten(self):
            return (), None

        @classmethod
        def tree_unflatten(cls, *_):
            raise OSError("picky")

    buffer, state = counting()
    replay = Stateful(buffer, state)
    with pytest.raises(OSError, match="picky"):
        replay.apply(lambda state: (buffer.add(state, {"x": 7}), Picky()))
    assert replay.sample(1).data["x"] == 7


def test_a_nan_that_jax_raises_for_loses_nothing():
    buffer = Buffer(4)
    replay = Stateful(buffer, buffer.add(buffer.init(0.0), 7.0))
    with jax.debug_nans(True):
        with pytest.raises(FloatingPointError):
            replay.apply(lambda state, x: (buffer.add(state, x), jax.numpy.log(x)), -1.0)
        replay.add(np.nan)
    np.testing.assert_array_equal(replay.get(index([0, 1])).data, [7, np.nan])


def test_a_lost_state_is_reported_by_every_later_call(tmp_path):
    buffer, state = counting()
    replay = Stateful(buffer, state)
    replay.add({"x": 7})
    replay.save(tmp_path)

    def failing(state, x):
        return buffer.add(state, {"x": jax.pure_callback(lambda x: 1 // 0, x, x)}), None

    with contextlib.suppress(Exception):  # It may fail only after it has returned.
        replay.apply(failing, np.int32(1))
    for call in [
        lambda: replay.add({"x": 1}),
        lambda: replay.extend(numbers(2)),
        lambda: replay.sample(1),
        lambda: replay.update_priorities(index([0]), np.ones(1)),
        lambda: replay.state,
        lambda: replay.save(tmp_path),
        lambda: next(replay.batches(1)),
        replay.num_items,
        replay.pop,
    ]:
        with pytest.raises(RuntimeError, match=r"has lost its state.*`Stateful\.restore`"):
            call()
    assert Stateful.restore(tmp_path, buffer, {"x": 0}).sample(1).data["x"] == 7


@pytest.mark.parametrize(
    ("num_steps", "call"),
    [
        (0, lambda replay: replay.sample(1, timeout=PATIENCE)),
        (0, lambda replay: replay.pop(timeout=PATIENCE)),
        (0, lambda replay: next(replay.batches(1, timeout=PATIENCE))),
        (2, lambda replay: replay.add({"x": 2}, timeout=PATIENCE)),
        (2, lambda replay: replay.extend(numbers(3), timeout=PATIENCE)),
    ],
)
def test_close_ends_every_wait(num_steps, call, monkeypatch):
    replay, waits, wait = Stateful(*counting(2, overwrite=False)), set(), interrupts.Lock.wait
    replay.extend(numbers(num_steps))
    monkeypatch.setattr(
        interrupts.Lock, "wait", lambda *args: (waits.add(threading.get_ident()), wait(*args))
    )
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(call, replay) for _ in range(2)]
        while len(waits) < 2 and not any(each.done() for each in calls):
            time.sleep(0.01)
        replay.close()
        for each in calls:
            with pytest.raises(RuntimeError, match="was closed"):
                each.result()
    assert replay.num_items() == num_steps
