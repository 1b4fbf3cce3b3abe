"""The Ray actor that is a remote actor's local writer, on the learner's node."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jaxreplay._src.stateful.actors.channel import Channel, ConnectionInfo
from jaxreplay._src.stateful.actors.connection import Connection

# A longer wait would hold up a `close`, which `max_lag` lets finish.
_WAIT_SECONDS = 0.05


class Receipt(NamedTuple):
    taken: int  # The rows that are in the buffer.
    refusal: str | None  # Why no more will be.


class Relay:
    """Ray kills it when the process that made it dies, which the learner sees as an actor's end."""

    def __init__(self, info: ConnectionInfo):
        self._connection = Connection(info._replace(lead=(len(info.envs),)))
        self._channel: Channel | None = None

    def connect(self) -> Receipt:
        def connect() -> None:
            self._channel = self._connection.with_room()
            self._channel.header.is_relay = True

        return self._after(connect)

    def send(self, rows: list[np.ndarray]) -> Receipt:
        return self._after(lambda: self._connection.send_rows(rows))

    def wait_for_room(self) -> Receipt:
        return self._after(lambda: self._connection.with_room(_WAIT_SECONDS))

    def close(self, is_interrupted: bool) -> Receipt:
        return self._after(lambda: self._connection.close(is_interrupted))

    def _after(self, call: Callable[[], object]) -> Receipt:
        refusal = None
        try:
            call()
        except (RuntimeError, OSError) as error:
            refusal = self._connection.last_message or str(error)
        return Receipt(self._channel.header.taken if self._channel else 0, refusal)
