"""The socket at which actors connect to the learner."""

import contextlib
import errno
import os
import secrets
import socket
from collections.abc import Iterator
from multiprocessing.connection import wait
from multiprocessing.util import get_temp_dir
from pathlib import Path

from jaxreplay._src.stateful.actors.channel import LONGEST_MESSAGE, NUMBER_BYTES
from jaxreplay._src.stateful.actors.descriptors import close, no_fork, not_inherited


def hang_up(connection: socket.socket, reason: str) -> bool:
    """Ends a connection, and returns whether the actor was still there to get the reason."""
    try:
        connection.sendall(reason.encode()[:LONGEST_MESSAGE])
    except OSError:
        return False
    finally:
        close(connection)
    return True


def refusal(error: OSError) -> str:
    is_files = error.errno in (errno.EMFILE, errno.ENFILE)
    fix = (
        "Raise its limit on open files (`ulimit -n`)"
        if is_files
        else "Make room in /dev/shm (Docker's `--shm-size`) or in the temporary folder"
    )
    return (
        f"The learner can't take another writer, so nothing was added: {error}. {fix}, or use "
        "fewer writers with more envs each."
    )


class Listener:
    def __init__(self) -> None:
        # In a folder that only this user can open.
        self.address = f"{get_temp_dir()}/replay-{secrets.token_hex(4)}"
        self._callers: list[socket.socket] = []  # Those that have yet to send their number.
        with no_fork:
            self._socket = not_inherited(socket.socket(socket.AF_UNIX))
        # At the limit of descriptors, this is given up to accept a caller and tell it so.
        self._spare: int | None = None
        try:
            self._socket.bind(self.address)
        except OSError as error:
            close(self._socket)
            raise OSError(
                f"Writers need a socket file, which can't be made at {self.address}: {error}. Set "
                "the variable TMPDIR to a local folder with a short path."
            ) from error
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)
        self._keep_spare()

    @property
    def sockets(self) -> list[socket.socket]:
        """One of these is readable when `arrivals` has work to do."""
        return [self._socket, *self._callers]

    def arrivals(self) -> Iterator[tuple[socket.socket, int]]:
        """Yields each new connection with its `ConnectionInfo.number`. It never waits."""
        for end in wait(self.sockets, 0):
            if end is self._socket:
                self._accept()
                continue
            assert isinstance(end, socket.socket)
            self._callers.remove(end)
            number = b""
            end.setblocking(True)
            with contextlib.suppress(OSError):
                number = end.recv(NUMBER_BYTES)
            if len(number) == NUMBER_BYTES:
                yield end, int.from_bytes(number)
            else:
                close(end)

    def _accept(self) -> None:
        try:
            while True:
                self._callers.append(self._next_caller())
        except (ConnectionError, BlockingIOError):
            pass
        except OSError as error:
            if not self._callers:  # Otherwise those come first, and may free descriptors.
                self._release_spare()
                with contextlib.suppress(OSError):  # Another thread took it. The caller waits.
                    hang_up(self._next_caller(), refusal(error))
        self._keep_spare()

    def _next_caller(self) -> socket.socket:
        with no_fork:
            return not_inherited(self._socket.accept()[0])

    def _keep_spare(self) -> None:
        if self._spare is None:
            with contextlib.suppress(OSError):
                self._spare = os.open(os.devnull, os.O_RDONLY)

    def _release_spare(self) -> None:
        if self._spare is not None:
            os.close(self._spare)
            self._spare = None

    def close(self, reason: str) -> None:
        close(self._socket)
        self._release_spare()
        Path(self.address).unlink(missing_ok=True)
        while self._callers:
            hang_up(self._callers.pop(), reason)
