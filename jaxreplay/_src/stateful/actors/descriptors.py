"""Keeps pipes and sockets out of forked children, such as the workers of a vector env.

Each side waits for the other to close its end, and a copy in a child would keep that end open.
"""

import io
import os
import socket
import threading
import weakref
from typing import Any, TypeVar

End = TypeVar("End", socket.socket, io.FileIO)

# Hold it from making an end until `not_inherited` has returned. Another thread's fork waits for it.
no_fork = threading.RLock()
_not_inherited: weakref.WeakSet[Any] = weakref.WeakSet()


def not_inherited(end: End) -> End:
    os.set_inheritable(end.fileno(), False)
    _not_inherited.add(end)
    return end


def close(end: End) -> None:
    with no_fork:  # Python marks it as closed, and lets other threads run, before it really is.
        end.close()


def _close_in_child() -> None:
    no_fork.release()
    for end in list(_not_inherited):
        end.close()


if os.name == "posix":
    os.register_at_fork(
        before=no_fork.acquire, after_in_parent=no_fork.release, after_in_child=_close_in_child
    )
