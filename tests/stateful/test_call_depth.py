"""A Python loop pays for each call into the library at every step, so they are counted."""

import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import jaxreplay
from jaxreplay import Buffer, Prioritized, Stateful, Transitions

SOURCE = str(Path(jaxreplay.__file__).parent)
NUM_ENVS = 4


@pytest.fixture
def _only_ctrl_c_is_handled():
    """Each other Python handler, such as a test runner's, is deferred in more calls."""
    numbers = [n for n in signal.valid_signals() - {signal.SIGINT} if callable(signal.getsignal(n))]
    handlers = {number: signal.signal(number, signal.SIG_IGN) for number in numbers}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def calls_in(function):
    calls = []

    def record(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(SOURCE):
            calls.append(frame.f_code.co_qualname)

    sys.setprofile(record)
    try:
        function()
    finally:
        sys.setprofile(None)
    return calls


@pytest.mark.usefixtures("_only_ctrl_c_is_handled")
@pytest.mark.slow_after_first
@pytest.mark.parametrize("is_gymnasium", [True, False], ids=["Gymnasium's dtypes", "exact dtypes"])
def test_a_steady_cycle_makes_at_most_100_calls(is_gymnasium):
    def step(t):
        obs, never = np.full((NUM_ENVS, 3), t, np.float32), np.zeros(NUM_ENVS, bool)
        action = np.zeros(NUM_ENVS, np.int64 if is_gymnasium else np.int32)
        reward = np.ones(NUM_ENVS, np.float64 if is_gymnasium else np.float32)
        fields = {"obs": obs, "action": action, "reward": reward, "next_obs": obs + 1}
        return fields | {"terminated": never, "truncated": never}

    buffer = Buffer(64, num_envs=NUM_ENVS, view=Transitions(3), sampler=Prioritized())
    replay = Stateful(buffer, buffer.init({name: x[0] for name, x in step(0).items()}))

    def cycle(t):
        replay.add(step(t), mask=np.ones(NUM_ENVS, bool) if is_gymnasium else None)
        replay.update_priorities(replay.sample(8).index, np.ones(8, np.float32))

    replay.add(step(0))
    replay.add(step(1))
    cycle(2)
    cycle(3)
    calls = calls_in(lambda: cycle(4))
    assert {"Stateful.add", "Stateful.sample", "Stateful.update_priorities"} <= set(calls)
    assert len(calls) <= 100, calls
