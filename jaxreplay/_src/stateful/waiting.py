"""Calls that can't succeed yet, and how long they wait for other threads."""

import math
import time
from collections.abc import Callable
from typing import TypeVar

from jaxreplay._src.base.settings import boolean, real_number
from jaxreplay._src.stateful.owner import Owner

T = TypeVar("T")


class NotYet(Exception):
    """An attempt failed, but may succeed after another thread writes. The message says why."""

    fix = "Add more first, or pass `wait=True` if another thread is adding."


class Full(NotYet):
    fix = (
        "Make room with `pop` or `clear` and add the rest, or pass `wait=True` if another thread "
        "is popping. To leave steps out instead, call `truncate`."
    )


class Deadline:
    """How long one call may wait, over all its attempts."""

    def __init__(self, owner: Owner, wait: bool, timeout: float | None):
        self.waits = (wait is not False and boolean("wait", wait)) or timeout is not None
        self.timeout, self.has_given_up = timeout, False  # If so, its error gave the last reason.
        seconds = math.inf if timeout is None else float(real_number("timeout", timeout))
        self._end = time.monotonic() + seconds
        self._owner, self._times_closed = owner, owner.times_closed

    def wait(self, reason: object) -> None:
        """Waits for another thread's write, or raises. Hold the owner's lock to call it."""
        owner = self._owner
        is_endless = owner.is_closed and self.timeout is None
        is_closed = owner.times_closed > self._times_closed or is_endless
        self.has_given_up = is_closed or time.monotonic() >= self._end
        if is_closed:
            raise RuntimeError(f"The `Stateful` was closed, so this call stops waiting. {reason}")
        if self.has_given_up:
            raise TimeoutError(f"Gave up after {self.timeout:g} s. {reason}")
        owner.lock.wait(self._end)
        owner.check_whole()
        owner.raise_reported()

    def retry(self, attempt: Callable[[], T]) -> T:
        """Calls `attempt`, again after each write until it succeeds. Hold the owner's lock."""
        while True:
            try:
                return attempt()
            except NotYet as error:
                reason, fix = str(error), error.fix
            if not self.waits:
                self.has_given_up = True
                raise RuntimeError(f"{reason} {fix}")
            self.wait(reason)
