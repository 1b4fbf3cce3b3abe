"""Decides whether a call runs in the native kernel. Every other call runs its JAX code."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import jax

from jaxreplay._src.base.arrays import is_key
from jaxreplay._src.base.jax_internals import bits_of, is_inside_transform
from jaxreplay._src.compute.platforms import CPU, Platform
from jaxreplay._src.kernel import availability
from jaxreplay._src.rings.ring import MAX_LENGTH
from jaxreplay._src.samplers.prioritized import Prioritized
from jaxreplay._src.samplers.return_priority import ReturnPriority
from jaxreplay._src.samplers.uniform import Uniform
from jaxreplay._src.steps import Schema
from jaxreplay._src.views.sequences import Sequences
from jaxreplay._src.views.steps import Steps
from jaxreplay._src.views.transitions import Transitions

if TYPE_CHECKING:
    from jaxreplay._src.buffer.engine import Engine, Request
    from jaxreplay._src.buffer.state import State

# The calls that the kernel has, each with the setting for which a buffer can't use it, or None.
Obstacles = tuple[tuple[str, str | None], ...]

_MOST_LEAVES = 512  # The kernel keeps its arguments on the stack.


def _first(reasons: dict[str, object]) -> str | None:
    return next((reason for reason, holds in reasons.items() if holds), None)


def obstacles(engine: Engine, schema: Schema, platform: Platform) -> Obstacles:
    """These depend only on what a state is checked against, so it can keep them."""
    view, sampler = engine.view, engine.sampler
    is_sequences = type(view) is Sequences
    numbers = (leaf for leaf in schema.leaves if not is_key(leaf))
    to_all = _first({
        f"the layout for a {platform.name.upper()}": platform != CPU,
        "`Sharded`": engine.mesh,
        "`codecs`": engine.codecs,
        f"`{type(view).__name__}`": type(view) not in (Steps, Transitions, Sequences),
        f"`{type(sampler).__name__}`": type(sampler) not in (Uniform, Prioritized),
        "`boundary`": is_sequences and not view.crosses_episodes,
        "`start_fields` with a `stride`": view.sparse_fields,
        "so long a `stride`": engine.starts.stride > MAX_LENGTH,
        "a dtype of under 8 bits": any(bits_of(x.dtype) < 8 for x in numbers),
        f"over {_MOST_LEAVES} arrays in a step": len(schema.leaves) > _MOST_LEAVES,
    })  # fmt: skip
    to_add = _first({
        "`overwrite=False`": not engine.overwrite,
        "`ReturnPriority`": isinstance(getattr(sampler, "initial", None), ReturnPriority),
    })  # fmt: skip
    # XLA may fuse the products and sums of a stratum's edges, so no C code rounds just as it does.
    to_sample = _first({"`stratified`": getattr(sampler, "stratified", False)})
    return ("add", to_all or to_add), ("sample", to_all or to_sample), ("update_priorities", to_all)


def target_for(call: str, engine: Engine, state: State, *args: Any) -> str | None:
    """Returns the build of the kernel that takes this call, or None if the JAX code does.

    A program that is differentiated, exported or not on one CPU device runs the JAX code anyway.
    """
    if dict(state.obstacles)[call] is not None:
        return None
    if call == "sample":
        request: Request = args[-1]
        if not (request.replace and request.n_step is None and engine.is_whole(request.pool)):
            return None
    kernel = availability.current()
    return None if isinstance(kernel, str) else kernel.target


def target_for_init(platform: Platform) -> str | None:
    """Under `vmap`, XLA would keep the kernel's empty arrays beside their stack."""
    if platform != CPU or isinstance(kernel := availability.current(), str):
        return None
    return None if is_inside_transform() else kernel.target


def is_all_native(state: State) -> bool:
    """Whether the kernel takes a state's adds, usual samples and priority updates."""
    return not (any(why for _, why in state.obstacles) or isinstance(availability.current(), str))


def in_words(state: State) -> str:
    """Says which path a state's calls take."""
    array = state.small_array
    in_jax = {call: reason for call, reason in state.obstacles if reason}
    if len(in_jax) == len(state.obstacles):
        return f"JAX, because of {in_jax['add']}"
    if isinstance(kernel := availability.current(), str):
        return f"JAX ({kernel})"
    sharding: Any = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
    if sharding and [device.platform for device in sharding.device_set] != ["cpu"]:
        return "JAX, because it is not on one CPU device"
    exceptions = (f", but JAX for `{call}` because of {why}" for call, why in in_jax.items())
    return f"native kernel ({kernel.instructions}){''.join(exceptions)}"
