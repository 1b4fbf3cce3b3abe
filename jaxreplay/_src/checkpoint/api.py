"""Saves a state, and restores it into a buffer after checking that the two match."""

from __future__ import annotations

import contextlib
import functools
import operator
from collections.abc import Mapping
from pathlib import Path
from typing import TypedDict, Unpack, overload

import jax
import numpy as np
from jax.sharding import PartitionSpec, Sharding

from jaxreplay._src.base import Json, PathLike, PyTree
from jaxreplay._src.base.arrays import nbytes
from jaxreplay._src.base.jax_internals import on_one_device, without_mesh
from jaxreplay._src.base.settings import boolean
from jaxreplay._src.buffer import Buffer, Engine, Sharded, State, checks, engine_of
from jaxreplay._src.checkpoint import (
    directory,
    groups,
    hosts,
    logical,
    matching,
    probes,
    stacks,
    version_1,
)
from jaxreplay._src.host import disk, interrupts
from jaxreplay._src.host.progress import progress_bar
from jaxreplay._src.mixture import mixture
from jaxreplay._src.mixture.mixture import Mixture, Replay, States
from jaxreplay._src.steps import Schema

# Saving holds one chunk beside the state. Below some size, more chunks would only cost time.
_NUM_CHUNKS, _SMALLEST_CHUNK = 32, 2**22


class RestoreOptions(TypedDict, total=False):
    device: jax.Device | None
    keep_newest: bool
    continue_episodes: bool


def _chunk_specs(engine: Engine, state: State, width: int) -> logical.Arrays:
    return jax.eval_shape(
        functools.partial(stacks.chunk_of, width=width), engine, state, np.int32(0)
    )


def _sharding(engine: Engine, state: State) -> Sharding:
    if engine.mesh is None and jax.process_count() > 1:
        raise ValueError(
            "With several processes, a checkpoint is of one state that spans them all. Wrap the "
            "buffer in `Sharded`, on a mesh of all the devices."
        )
    sharding = engine.sharding or state.small_array.sharding
    if engine.mesh is None and stacks.shape_of(engine, state):  # It may be split by state.
        if isinstance(sharding, jax.NamedSharding):
            return jax.NamedSharding(sharding.mesh, PartitionSpec())
        return on_one_device(min(sharding.device_set, key=operator.attrgetter("id")))
    return sharding


def _unsharded(buffer: Buffer | Sharded) -> Buffer:
    return buffer.buffer if isinstance(buffer, Sharded) else buffer


def _write_group(path: Path, arrays: logical.Arrays, sharding: Sharding) -> None:
    interrupts.stop_on_ctrl_c()
    groups.write(path, arrays, sharding)


def _write_buffer(generation: Path, prefix: str, buffer: Buffer | Sharded, state: State) -> Json:
    """Writes one buffer's files, whose names begin with `prefix`. Returns its manifest entries."""
    stack = stacks.shape_of(engine_of(buffer), state)
    state = engine_of(buffer).placed(state, len(stack))
    engine = stacks.beside(state, stacks.for_each_state(engine_of(buffer), stack))
    # If a program has failed, converting its output to NumPy can hang, but this raises.
    head, oldest = jax.block_until_ready(stacks.head_of(engine, state))
    sharding, oldest = _sharding(engine, state), int(oldest)
    per_age = nbytes(_chunk_specs(engine, state, 1))
    width = max(-(-oldest // _NUM_CHUNKS), min(oldest, _SMALLEST_CHUNK // per_age), 1)
    num_chunks = -(-oldest // width)
    with progress_bar("Saving", num_chunks * width * per_age) as advance:
        hosts.on_all(_write_group, generation / f"{prefix}head", head, sharding)
        for chunk in range(num_chunks):
            arrays = jax.block_until_ready(
                stacks.chunk_of(engine, state, np.int32(chunk), width=width)
            )
            hosts.on_all(_write_group, generation / f"{prefix}chunk-{chunk}", arrays, sharding)
            del arrays
            advance(width * per_age)
    ranges = groups.env_ranges(sharding, engine.num_envs).values()
    return matching.description(_unsharded(buffer), state.schema, head) | {
        "probes": probes.taken(engine, state, sharding),
        "head": groups.array_types(head),
        "chunk": groups.array_types(_chunk_specs(engine, state, width)),
        "chunk_width": width,
        "num_chunks": num_chunks,
        "env_ranges": sorted({(envs.start, envs.stop) for envs in ranges}),
        **({"stack": stack} if stack else {}),
    }


def write(path: PathLike, replay: Replay, state: State | States, progress: Json | None) -> None:
    """As `save`, with what a `Stateful` keeps beside the state."""
    path, members = disk.local_path(path), mixture.members_of(replay, state, may_be_stacked=True)
    buffers = mixture.named_buffers(replay)
    if any(isinstance(member.state.small_array, jax.core.Tracer) for member in members):
        raise ValueError("`save` writes files, so call it outside `jit`, between compiled chunks.")
    with contextlib.ExitStack() as stack:
        number = hosts.on_first(lambda: stack.enter_context(directory.new_generation(path)))
        generation = directory.generation_path(path, number)
        sources = []
        for i, (name, _, each) in enumerate(members):
            prefix = f"source-{i}." if name else ""
            sources.append(_write_buffer(generation, prefix, buffers[name], each))
        named = [source | {"name": name} for name, source in zip(buffers, sources, strict=True)]
        contents = {"sources": named} if isinstance(replay, Mixture) else sources[0]
        hosts.on_first(directory.commit, generation, contents | {"stateful": progress})


def _read_group(group: Path, manifest: Json, kind: str, sharding: Sharding) -> logical.Arrays:
    interrupts.stop_on_ctrl_c()
    specs = groups.specs_of(manifest[kind])
    num_envs = next(iter(specs.values())).shape[0]
    if manifest["version"] == 1:
        files = {range(num_envs): version_1.read(group, specs)}
    else:
        ranges = groups.env_ranges(sharding, num_envs)
        here = {env for device in sharding.addressable_devices for env in ranges[device]}
        saved = (range(*bounds) for bounds in manifest["env_ranges"])
        files = {envs: groups.read(group, specs, envs) for envs in saved if here.intersection(envs)}
    return groups.on_devices(files, specs, sharding)


def _read_buffer(
    path: Path, manifest: Json, buffer: Buffer | Sharded, example: PyTree, options: RestoreOptions
) -> State:
    files, prefix = path / manifest["generation"], manifest["prefix"]
    engine = stacks.for_each_state(engine_of(buffer), stack := tuple(manifest.get("stack", ())))
    schema = Schema.of(example, engine.fields)
    matching.check_buffer(path, manifest, _unsharded(buffer), schema, options["keep_newest"])
    checks.device(engine, options["device"])
    state = stacks.init(engine, schema, options["device"], stack)
    specs = _chunk_specs(engine, state, manifest["chunk_width"])
    matching.check_state(path, manifest, engine.sampler, stacks.head_of(engine, state)[0], specs)
    sharding = _sharding(engine, state)
    matching.check_functions(path, manifest, probes.changes(manifest, engine, state, sharding))
    if shrinks := _unsharded(buffer).capacity < manifest["settings"]["capacity"]:
        saved_steps = -(-manifest["settings"]["capacity"] // engine.num_envs)
        state = stacks.shrinking(engine, state, saved_steps)[0]

    head = hosts.on_all(_read_group, files / f"{prefix}head", manifest, "head", sharding)
    state = stacks.with_head(engine, state, head)
    with progress_bar("Restoring", manifest["num_chunks"] * nbytes(specs)) as advance:
        for chunk in reversed(range(manifest["num_chunks"])):
            group = files / f"{prefix}chunk-{chunk}"
            arrays = hosts.on_all(_read_group, group, manifest, "chunk", sharding)
            state = jax.block_until_ready(stacks.with_chunk(engine, state, np.int32(chunk), arrays))
            advance(nbytes(specs))
    state = stacks.shrinking(engine, state, None)[0] if shrinks else state
    return state if options["continue_episodes"] else stacks.truncated(engine, state, None)


def examples_of(replay: Replay, example: PyTree) -> Mapping[str, PyTree]:
    """Returns an example for each buffer, given one for all, or a mixture's dict of them."""
    names = mixture.buffers_of(replay)
    is_by_key = isinstance(example, Mapping) and set(example) == set(names)
    return example if is_by_key and isinstance(replay, Mixture) else dict.fromkeys(names, example)


def _read(
    path: Path, manifest: Json, replay: Replay, example: PyTree, options: RestoreOptions
) -> PyTree:
    buffers = mixture.named_buffers(replay)
    saved = {
        source["name"]: manifest | source | {"prefix": f"source-{i}."}
        for i, source in enumerate(manifest.get("sources", ()))
    }
    matching.check_sources(path, set(saved), set(buffers) - {mixture.ALONE})
    if not isinstance(replay, Mixture):
        return _read_buffer(path, manifest | {"prefix": ""}, replay, example, options)
    examples = examples_of(replay, example)
    states = {n: _read_buffer(path, saved[n], buffers[n], examples[n], options) for n in buffers}
    return mixture.placed_together(mixture.members_of(replay, states, may_be_stacked=True))


def read(
    path: PathLike,
    replay: Replay,
    example: PyTree,
    options: RestoreOptions,
    *,
    may_be_stacked: bool = False,
) -> tuple[PyTree, Json | None]:
    """Returns the state, and what a `Stateful` saved beside it, if one did.

    A single host first tries without the lock, so readers don't wait for each other or write to
    the directory. If a save comes in between, the manifest names a new generation, and it retries.
    """
    path, takes_lock = disk.local_path(path, may_exist=True), jax.process_count() > 1
    boolean("keep_newest", options["keep_newest"])
    boolean("continue_episodes", options["continue_episodes"])

    def lock(stack: contextlib.ExitStack) -> None:
        directory.read_manifest(path)  # So that a wrong path is reported, and not created.
        with contextlib.suppress(OSError):  # A reader may not be allowed to write there.
            stack.enter_context(directory.locked(path))

    while True:
        with contextlib.ExitStack() as stack, jax.debug_nans(False), jax.debug_infs(False):
            if options["device"] is not None:
                stack.enter_context(without_mesh())
            if takes_lock:
                hosts.on_first(lock, stack)
            manifest = hosts.on_all(directory.read_manifest, path)
            if not may_be_stacked:
                matching.check_unstacked(path, manifest)
            try:
                return _read(path, manifest, replay, example, options), manifest["stateful"]
            except directory.DamagedCheckpoint:
                if jax.process_count() > 1 or directory.read_manifest(path) == manifest:
                    raise
        takes_lock = True


@interrupts.held
def save(path: PathLike, buffer: Replay, state: State | States) -> None:
    """Writes a checkpoint, replacing the one at `path`, if any.

    The old checkpoint stays intact until the new one is on the disk and has been read back. Saves
    to one path take turns. With several JAX processes, all must call this with a path that all
    can reach, and each writes its own envs.

    Args:
      path: a local directory, which is created if need be.
      buffer: a `Buffer`, a `Sharded` or a `Mixture`.
      state: its state, or the mixture's dict of states. It may be a stack from `vmap`, with any
        leading axes. The buffer's float settings are then scalars, or have those axes too.

    Examples:
      >>> import tempfile
      >>> buffer = jaxreplay.Buffer(4)
      >>> with tempfile.TemporaryDirectory() as path:
      ...     jaxreplay.save(path, buffer, buffer.extend(buffer.init(0), [7, 8]))
      ...     int(buffer.num_items(jaxreplay.restore(path, buffer, 0)))
      2
    """
    write(path, buffer, state, None)


@overload
def restore(
    path: PathLike, buffer: Buffer | Sharded, example: PyTree, **options: Unpack[RestoreOptions]
) -> State: ...
@overload
def restore(
    path: PathLike, buffer: Mixture, example: PyTree, **options: Unpack[RestoreOptions]
) -> dict[str, State]: ...
@interrupts.held
def restore(
    path: PathLike,
    buffer: Replay,
    example: PyTree,
    *,
    device: jax.Device | None = None,
    keep_newest: bool = False,
    continue_episodes: bool = False,
) -> State | dict[str, State]:
    """Reads a checkpoint.

    Episodes in progress end as truncated, so no item joins them to the steps of fresh envs.

    Args:
      path: the directory that was given to `save`.
      buffer: a buffer or mixture with the saved settings, except that a capacity may be larger,
        and a buffer may be sharded differently or not at all.
      example: the example that was given to `init`. For a `Mixture`, it may also be a dict with
        an example under each of the mixture's keys.
      device: as in `Buffer.init`. It may be of another kind than the one that saved.
      keep_newest: if true, a capacity may be smaller too. Each env then gets as many of its newest
        steps as fit.
      continue_episodes: if true, no episode ends, and the state is exactly the saved one. Use it
        only if your envs also go on from where they were saved.

    Returns:
      The state, or a mixture's dict of states, stacked if it was. It has the saved items and
        priorities. With `continue_episodes`, a key draws the same batch as before if capacity,
        sharding, kind of device and the order of a mixture's buffers are unchanged.
    """
    options = RestoreOptions(keep_newest=keep_newest, continue_episodes=continue_episodes)
    return read(path, buffer, example, options | {"device": device}, may_be_stacked=True)[0]
