"""A thread in a remote actor, which takes the learner's place at the end of its channel."""

import socket
import threading
import time
from multiprocessing.connection import wait

from jaxreplay._src.base import PyTree
from jaxreplay._src.host.finalizers import BackgroundThread, finalize
from jaxreplay._src.ray import ray
from jaxreplay._src.ray.relay import Relay
from jaxreplay._src.stateful.actors.channel import Channel, ConnectionInfo, offer_channel
from jaxreplay._src.stateful.actors.connection import loss_of
from jaxreplay._src.stateful.actors.descriptors import close, no_fork, not_inherited
from jaxreplay._src.stateful.actors.listener import hang_up

_NO_RAY = "This process is not connected to Ray. Use the writer in a Ray task or actor."

# Without restarts and retries, Ray runs each call at most once.
_RemoteRelay = ray.remote(num_cpus=0, max_restarts=0, max_task_retries=0)(Relay)


class _Forwarder:
    """It makes one call at a time, and none after one has failed. So the rows have no gap."""

    def __init__(self, node: str, info: ConnectionInfo, actor: socket.socket):
        self._node, self._info, self._actor = node, info, actor
        self._relay: PyTree = None
        self._channel: Channel | None = None
        self._refusal: str | None = None
        self._forwarded, self._actor_has_ended, self._is_abandoned = 0, False, False
        self._lock = threading.Lock()  # For `abandon`, which is called by another thread.

    def run(self) -> None:
        try:
            on_node = ray.util.scheduling_strategies.NodeAffinitySchedulingStrategy
            options = _RemoteRelay.options(scheduling_strategy=on_node(self._node, soft=False))
            self._relay = options.remote(self._info)
            self._call("connect")
            if self._refusal is None:
                self._channel = offer_channel(self._actor, self._info)
                self._serve(self._channel)
        except Exception as error:
            self._refusal = f"This writer failed. {type(error).__name__}: {error}"
        finally:
            self._end()

    def abandon(self) -> None:
        """For a task or a program that ends, perhaps without `close`."""
        self._flush()
        self._is_abandoned = True
        self._raise_unseen_loss()

    def _flush(self) -> None:
        """Gets all rows to the learner's node. That never waits for the learner itself."""
        with self._lock:
            if (channel := self._channel) is None or channel.pipe.closed:
                return
            self._actor_has_ended = not channel.receive()
            while self._forwarded < channel.sent and self._refusal is None:
                start = self._forwarded % channel.num_rows
                number = min(channel.sent - self._forwarded, channel.num_rows - start)
                self._call("send", [array[start : start + number] for array in channel.arrays])
                self._forwarded += number

    def _serve(self, channel: Channel) -> None:
        while not self._actor_has_ended and self._refusal is None:
            if channel.pending == channel.num_rows:
                with self._lock:
                    self._call("wait_for_room")
            else:
                wait([channel.pipe])  # type: ignore[list-item]
                time.sleep(channel.seconds_to_gather())
            self._flush()
        # Otherwise the relay is just ended, so that the learner knows to raise any loss itself.
        if channel.header.awaits_answer:
            self._call("close", channel.header.is_interrupted)

    def _call(self, method: str, *args: object) -> None:
        if self._refusal is not None:
            return
        try:
            if not ray.is_initialized():  # After `ray.shutdown`, a call would start a new Ray.
                raise ConnectionError("`ray.shutdown` was called before the writer's `close`.")
            taken, self._refusal = ray.get(getattr(self._relay, method).remote(*args))
        except Exception as error:
            self._refusal = (
                "Ray lost this writer's connection to the learner. If the learner is still there, "
                f"get another writer. {type(error).__name__}: {error}"
            )
            if self._channel is not None:
                self._channel.header.may_have_more = True
        else:
            if self._channel is not None:
                self._channel.header.taken = taken

    def _end(self) -> None:
        with self._lock:
            if (channel := self._channel) is not None:
                channel.header.is_closed = True
                channel.receive()
                close(channel.pipe)
                self._channel = channel if channel.pending else None
        hang_up(self._actor, self._refusal or "")
        if self._relay is not None and ray.is_initialized():
            ray.kill(self._relay)
        self._raise_unseen_loss()

    def _raise_unseen_loss(self) -> None:
        """No call of the user's is left to raise it in, so this ends up in the process's log."""
        with self._lock:
            channel, reason = self._channel, self._refusal
            if not (self._is_abandoned and reason and channel and channel.pending):
                return
            is_seen, channel.header.awaits_answer = channel.header.awaits_answer, True  # Once.
        if not is_seen:
            raise RuntimeError(f"A writer was dropped without `close`. {loss_of(channel, reason)}")


def dial_relay(node: str, info: ConnectionInfo) -> socket.socket:
    """Starts a forwarder to the learner on the Ray node `node`, and returns a socket to it."""
    if not ray.is_initialized():
        raise RuntimeError(_NO_RAY)
    with no_fork:
        actors_end, forwarders_end = map(not_inherited, socket.socketpair())
    for end in (actors_end, forwarders_end):
        end.setblocking(True)  # Whatever default timeout the program has set.
    forwarder = _Forwarder(node, info, forwarders_end)
    BackgroundThread(target=forwarder.run, name="jaxreplay-forwarder", daemon=True).start()
    finalize(actors_end, forwarder.abandon)
    return actors_end
