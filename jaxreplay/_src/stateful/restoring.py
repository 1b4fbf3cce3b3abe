"""Replaces the states that a `Stateful` owns with those of a checkpoint."""

import jax
import numpy as np

from jaxreplay._src.base import Json, PathLike, PyTree
from jaxreplay._src.buffer import summaries, writing
from jaxreplay._src.checkpoint import api as checkpoint
from jaxreplay._src.compute.platforms import platform_of
from jaxreplay._src.mixture.mixture import States, as_passed, members_of, placed_together
from jaxreplay._src.stateful.owner import Owner
from jaxreplay._src.steps import Schema


def _check_example(owner: Owner, example: PyTree) -> None:
    sources = owner.sources
    for name, each in checkpoint.examples_of(sources.replay, example).items():
        given, own = Schema.of(each, sources.engines[name].fields), sources.storage(name).schema
        if (given.treedef, given.leaves) != (own.treedef, own.leaves):
            raise ValueError(
                "`example` is not the one that this `Stateful`'s state was made with. Leave it out."
            )


def replace_states(
    owner: Owner, path: PathLike, example: PyTree, options: checkpoint.RestoreOptions
) -> Json | None:
    """Returns what a `Stateful` saved beside them, if one did. Hold the owner's lock to call it."""
    sources, replay = owner.sources, owner.sources.replay
    if example is not None:
        _check_example(owner, example)
    schemas = {name: sources.storage(name).schema for name in sources.buffers}
    examples: PyTree = {name: x.treedef.unflatten(x.leaves) for name, x in schemas.items()}
    members = sources.members(None, owner.states)
    is_sharded = any(member.engine.mesh for member in members)
    home = members[0].state.small_array.sharding
    device = None if is_sharded else min(home.device_set, key=str)
    mesh = None if is_sharded else getattr(home, "mesh", None)  # One that plain states are on.
    replicated = mesh and jax.NamedSharding(mesh, jax.sharding.PartitionSpec())
    if device and any(member.state.ring.platform != platform_of(device) for member in members):
        raise ValueError(
            f"This `Stateful`'s state is on {device}, but was made for another kind of device. "
            "Make it with `init(example, device=...)`, and not with `jax.device_put`."
        )
    is_unused = not any(np.any(summaries.span(engine, state)[1]) for _, engine, state in members)
    if is_unused:  # A state may fill most of its device, and an empty one is easily made again.
        for leaf in jax.tree.leaves(owner.states):
            leaf.delete()

    def take(states: States) -> None:
        states = placed_together(sources.members(None, states))
        owner.replace(states if mesh is None else jax.device_put(states, replicated))

    try:
        given = as_passed(replay, examples), options | {"device": device}
        state, progress = checkpoint.read(path, replay, *given)
        take({member.name: member.state for member in members_of(replay, state)})
    except BaseException:
        if is_unused:
            take({m.name: writing.init(m.engine, schemas[m.name], device) for m in members})
        raise
    return progress
