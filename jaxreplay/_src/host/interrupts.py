"""Holds back Ctrl-C, and other signals, until a call has left its data whole.

Python runs a signal's handler in the main thread, between any two steps of any code. If that
raises after JAX has used up a donated state and before the next one is stored, the data is gone.
The same goes for a lock that has just been taken, or a file that has just been renamed. So during
a `held` call the signals are only noted, and their handlers run at its end or where it says so.
"""

import _signal  # `signal` wraps it in enums, which would make each call ten times as slow.
import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from types import FrameType
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")
Handler = Callable[[int, FrameType | None], object]

# The longest that a call waits before it looks for signals, in seconds.
LONGEST_WAIT = 0.05
_SIGNALS = sorted(_signal.valid_signals())
_sigaction = ctypes.PyDLL(None).sigaction if os.name == "posix" else lambda *_: 0
_Action = ctypes.c_uint64 * 64  # Room for any system's `struct sigaction`.


class _Hold(threading.local):
    depth = 0  # How many `held` calls this thread is inside.
    allows_ctrl_c = False

    def __init__(self) -> None:
        self.noted: dict[int, tuple[Handler, FrameType | None]] = {}


_hold = _Hold()


class _Noting:
    """Stands in for a signal's handler."""

    def __init__(self, handler: Handler):
        self.handler = handler

    def __call__(self, number: int, frame: FrameType | None) -> None:
        if _hold.depth:
            _hold.noted[number] = self.handler, frame
        if not _hold.depth or (_hold.allows_ctrl_c and self.handler is _signal.default_int_handler):
            self.handler(number, frame)


def deliver() -> None:
    """Runs the handlers of the signals so far. Call it only where any other call could be made."""
    if _hold.noted:
        number = next(iter(_hold.noted))
        handler, frame = _hold.noted.pop(number)
        try:
            handler(number, frame)
        finally:
            deliver()


def deliver_if_outermost() -> None:
    """For a call that waits before it has changed anything. A larger one may be half done."""
    if _hold.depth == 1:
        deliver()


def stop_on_ctrl_c() -> None:
    """For long work that can be given up here, unless it is part of a larger call.

    Other handlers wait for the end, since one that saves on SIGTERM must not find it half done.
    """
    for number, (handler, _) in list(_hold.noted.items()):
        if _hold.depth == 1 and handler is _signal.default_int_handler:
            handler(number, _hold.noted.pop(number)[1])


def allowing_ctrl_c(function: Callable[P, T], *args: P.args, **options: P.kwargs) -> T:
    """Calls a function that may take long, and that can be given up at any point."""
    before = _hold.allows_ctrl_c
    try:
        _hold.allows_ctrl_c = _hold.depth == 1
        stop_on_ctrl_c()
        return function(*args, **options)
    except KeyboardInterrupt:
        # It was noted as well, since Python drops one that it raises in a finalizer.
        _hold.allows_ctrl_c = False
        _hold.noted = {
            n: x for n, x in _hold.noted.items() if x[0] is not _signal.default_int_handler
        }
        raise
    finally:
        _hold.allows_ctrl_c = before


def _set_handler(number: int, handler: Handler) -> None:
    """Changes only Python's side. Native code, such as `faulthandler`, may have a handler too."""
    action = _Action()
    _sigaction(number, None, action)
    try:
        _signal.signal(number, handler)
    finally:
        _sigaction(number, action, None)


def _replace_handlers(replaced: dict[int, _Noting]) -> None:
    for number, handler in zip(_SIGNALS, map(_signal.getsignal, _SIGNALS), strict=True):
        if callable(handler):
            # One of ours is still there if two signals in a row cut `_put_back` short.
            replaced[number] = handler if type(handler) is _Noting else _Noting(handler)
            _set_handler(number, replaced[number])


def _put_back(replaced: dict[int, _Noting]) -> None:
    for number, ours in replaced.items():
        if _signal.getsignal(number) is ours:  # Or else a handler has set another.
            _set_handler(number, ours.handler)


def held(function: Callable[P, T]) -> Callable[P, T]:
    """`function`, which no signal cuts short."""

    @functools.wraps(function)
    def holding(*args: P.args, **options: P.kwargs) -> T:
        depth, replaced = _hold.depth, dict[int, _Noting]()
        try:
            _hold.depth = depth + 1
            if not depth and threading.current_thread() is threading.main_thread():
                _replace_handlers(replaced)
            return function(*args, **options)
        finally:
            try:
                _put_back(replaced)
            except BaseException:  # From a handler that was back before the others.
                _put_back(replaced)
                raise
            finally:
                _hold.depth = depth
                if not depth:
                    deliver()

    return holding


class Lock:
    """A lock that a thread may take again, with waits that a signal can end. For `held` calls."""

    def __init__(self) -> None:
        self._lock, self._times_taken = threading.RLock(), 0
        self._next_change: threading.Event | None = None

    def __enter__(self) -> None:
        while not self._lock.acquire(timeout=LONGEST_WAIT):
            deliver_if_outermost()
        self._times_taken += 1

    def __exit__(self, *_: object) -> None:
        self._times_taken -= 1
        self._lock.release()

    def notify_all(self) -> None:
        change, self._next_change = self._next_change, None
        if change is not None:
            change.set()

    def wait(self, deadline: float) -> None:
        """Lets go until `notify_all`, or until `time.monotonic()` reaches `deadline`."""
        change = self._next_change = self._next_change or threading.Event()
        times, self._times_taken = self._times_taken, 0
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
            self._times_taken = times
