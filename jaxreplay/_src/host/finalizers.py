"""Finishes the work of an object that is never closed, when it is collected or Python exits."""

import atexit
import threading
from collections.abc import Callable
from multiprocessing.util import Finalize

from jaxreplay._src.base.jax_internals import with_current_x64

# A collection can begin while its thread holds any lock, so waiting with no limit could hang.
_JOIN_SECONDS = 60


class BackgroundThread(threading.Thread):
    """A thread of the library's own, in which no error would reach the user."""


def in_background() -> bool:
    return isinstance(threading.current_thread(), BackgroundThread)


def finalize(target: object, finish: Callable[[], None]) -> None:
    """Calls `finish` once, when `target` is collected or this process exits, but in no fork of it.

    `finish` must not refer to `target`.
    """
    # A child of `multiprocessing` runs these, and may skip `atexit`.
    once = Finalize(None, with_current_x64(finish), exitpriority=0)
    # Registered now, it runs before JAX's own handler, which shuts the backends down.
    atexit.register(once)

    def on_collection() -> None:
        if not once.still_active():
            return
        # This thread may be tracing, or in the middle of a write.
        thread = threading.Thread(target=once, name="jaxreplay-finalizer", daemon=False)
        thread.start()
        if not in_background():
            thread.join(_JOIN_SECONDS)

    Finalize(target, on_collection)
