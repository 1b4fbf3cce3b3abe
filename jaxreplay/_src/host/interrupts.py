"""Defers Ctrl-C and other signals until a call has left its data in a consistent state.

Python runs a signal handler in the main thread, between any two bytecode instructions. If the
handler raises after JAX has consumed a donated state and before the new state is stored, the data
is lost. The same danger follows acquiring a lock or renaming a file. So during a `held` call,
signals are only recorded. Their handlers run when the call ends, or where it says that is safe.
"""

import _signal  # `signal` wraps it in enums, which would make each call ten times as slow.
import ctypes
import functools
import itertools
import os
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Handler = Callable[[int, FrameType | None], object]

# The longest time, in seconds, that a blocked call waits before it checks for signals.
LONGEST_WAIT = 0.05
_SIGNALS = sorted(_signal.valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_uint64 * 64  # Large enough for any system's `struct sigaction`.


class _Hold(threading.local):
    depth = 0  # How many `held` calls this thread is inside.
    allows_ctrl_c = False

    def __init__(self) -> None:
        self.pending: dict[int, tuple[Handler, FrameType | None]] = {}


_hold = _Hold()


def _defer(handler: Handler, number: int, frame: FrameType | None) -> None:
    if _hold.depth:
        _hold.pending[number] = handler, frame
    if not _hold.depth or (_hold.allows_ctrl_c and handler is _signal.default_int_handler):
        handler(number, frame)


class _Deferring(functools.partial):
    """`_defer` for one signal's handler, whose place it takes while a `held` call runs."""


def deliver() -> None:
    """Runs the handlers of pending signals. Call it only where a handler may use the library."""
    if _hold.pending:
        number = next(iter(_hold.pending))
        handler, frame = _hold.pending.pop(number)
        try:
            handler(number, frame)
        finally:
            deliver()


def deliver_if_outermost() -> None:
    """Like `deliver`, for a call that is waiting and has not changed anything yet.

    It does nothing inside another `held` call, which may be partway through a change.
    """
    if _hold.depth == 1:
        deliver()


def stop_on_ctrl_c() -> None:
    """Raises a pending Ctrl-C, at a point where long work can safely be abandoned.

    It does nothing in a nested `held` call. Other handlers still wait until the call ends, since
    one that saves a checkpoint on SIGTERM must not find the work half done.
    """
    for number, (handler, _) in list(_hold.pending.items()):
        if _hold.depth == 1 and handler is _signal.default_int_handler:
            handler(number, _hold.pending.pop(number)[1])


def allowing_ctrl_c(function: Callable[P, T], *args: P.args, **options: P.kwargs) -> T:
    """Calls a slow function that Ctrl-C may safely interrupt at any point."""
    before = _hold.allows_ctrl_c
    try:
        _hold.allows_ctrl_c = _hold.depth == 1
        stop_on_ctrl_c()
        return function(*args, **options)
    except KeyboardInterrupt:
        # The signal was also recorded, because Python ignores a `KeyboardInterrupt` that is raised
        # in a finalizer. This one got through, so it must not be delivered again.
        _hold.allows_ctrl_c = False
        _hold.pending = {
            n: x for n, x in _hold.pending.items() if x[0] is not _signal.default_int_handler
        }
        raise
    finally:
        _hold.allows_ctrl_c = before


def _set_handler(number: int, handler: Handler) -> None:
    """Sets the Python handler, but keeps the native one, which may belong to `faulthandler`."""
    action = _Action()
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


def _replace_handlers(replaced: dict[int, _Deferring]) -> None:
    for number in itertools.compress(_SIGNALS, map(callable, map(_signal.getsignal, _SIGNALS))):
        handler = _signal.getsignal(number)
        # Ours is still installed if two signals in a row interrupted `_restore_handlers`.
        ours = handler if type(handler) is _Deferring else _Deferring(_defer, handler)
        _set_handler(number, replaced.setdefault(number, ours))


def _restore_handlers(replaced: dict[int, _Deferring]) -> None:
    for number, ours in replaced.items():
        if _signal.getsignal(number) is ours:  # Otherwise a handler has installed a new one.
            _set_handler(number, ours.args[0])


def held(function: Callable[P, T]) -> Callable[P, T]:
    """Decorates `function` so that signal handlers are deferred until it returns."""

    @functools.wraps(function)
    def holding(*args: P.args, **options: P.kwargs) -> T:
        depth = _hold.depth
        replaced: dict[int, _Deferring] = {}
        try:
            _hold.depth = depth + 1
            if not depth and threading.current_thread() is threading.main_thread():
                _replace_handlers(replaced)
            return function(*args, **options)
        finally:
            try:
                _restore_handlers(replaced)
            except BaseException:  # Raised by a handler that was restored before the others.
                _restore_handlers(replaced)
                raise
            finally:
                _hold.depth = depth
                if not depth and _hold.pending:
                    deliver()

    return holding


class Lock:
    """A reentrant lock and condition for `held` calls. A signal can interrupt waiting for it."""

    def __init__(self) -> None:
        self._lock, self._times_acquired = threading.RLock(), 0
        self._next_change: threading.Event | None = None

    def __enter__(self) -> None:
        while not self._lock.acquire(timeout=LONGEST_WAIT):
            deliver_if_outermost()
        self._times_acquired += 1

    def __exit__(self, *_: object) -> None:
        self._times_acquired -= 1
        self._lock.release()

    def notify_all(self) -> None:
        change, self._next_change = self._next_change, None
        if change is not None:
            change.set()

    def wait(self, deadline: float) -> None:
        """Releases the lock until `notify_all`, or until `time.monotonic()` reaches `deadline`."""
        change = self._next_change = self._next_change or threading.Event()
        times, self._times_acquired = self._times_acquired, 0
        for _ in range(times):
            self._lock.release()
        try:
            while (left := deadline - time.monotonic()) > 0:
                deliver()
                if change.wait(min(left, LONGEST_WAIT)):
                    break
        finally:
            for _ in range(times):
                self._lock.acquire()
            self._times_acquired = times
