"""Makes the handles of remote actors."""

from __future__ import annotations

import functools

from jaxreplay._src.ray import ray
from jaxreplay._src.ray.forwarder import dial_relay
from jaxreplay._src.stateful.actors.handle import WriterHandle, rerouted
from jaxreplay._src.stateful.stateful import Stateful


def writer(replay: Stateful, envs: range | int, *, source: str | None = None) -> WriterHandle:
    """Makes a handle like `Stateful.writer`'s, which works in any Ray task or actor, on any node.

    Call it after `ray.init`, on a machine that is a node of the cluster. The handle's first call
    starts a process on that node, which takes about two seconds. Later ones don't wait for the
    network, unless too many steps are on their way.

    Args:
      replay: the `Stateful` that gets the steps.
      envs: a range of envs, or one env, whose steps then have no env axis.
      source: with a `Mixture`, the key of the buffer.
    """
    if not isinstance(replay, Stateful):
        raise TypeError(
            f"`replay` must be a `Stateful`, got {type(replay).__name__}. Make one with "
            "`jaxreplay.Stateful(buffer, state)`."
        )
    if not ray.is_initialized():  # Otherwise Ray would start a cluster that nobody asked for.
        raise RuntimeError("This process is not connected to Ray. Call `ray.init` first.")
    node = ray.get_runtime_context().get_node_id()
    return rerouted(replay.writer(envs, source=source), functools.partial(dial_relay, node))
