"""Saves a state, and restores it into a buffer that is checked to match."""

import contextlib
import functools
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxreplay._src.base.arrays import nbytes
from jaxreplay._src.base.schema import Schema
from jaxreplay._src.base.types import PyTree
from jaxreplay._src.buffer.buffer import Buffer
from jaxreplay._src.buffer.state import State
from jaxreplay._src.checkpoint import directory, groups, hosts, logical, matching, version_1
from jaxreplay._src.host import disk, interrupts
from jaxreplay._src.sharded.sharded import Sharded, on_devices, on_each_device, whole

# Saving holds one chunk beside the state. Below some size, more chunks would only cost time.
_NUM_CHUNKS, _SMALLEST_CHUNK = 32, 2**22
_LEAST_FOR_A_BAR = 2**25  # Bytes.


@jax.jit
def _head(buffer: Buffer | Sharded, state: State) -> tuple[logical.Arrays, jax.Array]:
    """Also the greatest age that any env stores."""
    head = on_each_device(buffer, logical.head, state)
    ages = (
        array.max() for name, array in head.items() if name.startswith(("num_steps", "num_entries"))
    )
    return head, functools.reduce(jax.numpy.maximum, ages)


@functools.partial(jax.jit, static_argnums=3)
def _chunk_of(
    buffer: Buffer | Sharded, state: State, chunk: jax.Array, width: int
) -> logical.Arrays:
    return on_each_device(
        buffer, functools.partial(logical.chunk_of, width=width), state, (chunk, None)
    )


@functools.partial(jax.jit, donate_argnums=1)
def _with_head(buffer: Buffer | Sharded, state: State, arrays: logical.Arrays) -> State:
    return on_each_device(buffer, logical.with_head, state, (arrays, 0))


@functools.partial(jax.jit, donate_argnums=1)
def _with_chunk(
    buffer: Buffer | Sharded, state: State, chunk: jax.Array, arrays: logical.Arrays
) -> State:
    return on_each_device(buffer, logical.with_chunk, state, (chunk, None), (arrays, 0))


def _sharding(buffer: Buffer | Sharded, state: State) -> Any:
    if isinstance(buffer, Sharded):
        return NamedSharding(buffer.mesh, buffer._devices.spec(0))
    if jax.process_count() > 1:
        raise ValueError(
            "With several processes, a checkpoint is of one state that spans them all. Wrap the "
            "buffer in `Sharded`, on a mesh of all the devices."
        )
    return state.small_array.sharding


def _chunk_specs(buffer: Buffer | Sharded, state: State, width: int) -> dict[str, Any]:
    return dict(_chunk_of.eval_shape(buffer, state, np.int32(0), width))


@contextlib.contextmanager
def _progress(verb: str, num_chunks: int, chunk_bytes: int) -> Iterator[Any]:
    """A function to call after each chunk, which moves a bar on a terminal or in a notebook."""
    is_watched = "ipykernel" in sys.modules or (sys.stderr and sys.stderr.isatty())
    total = num_chunks * chunk_bytes
    if not is_watched or total < _LEAST_FOR_A_BAR or jax.process_index():
        yield lambda: None
        return
    from tqdm.auto import tqdm  # In a notebook this loads the widgets, which is slow.

    with tqdm(desc=verb, total=total, unit="B", unit_scale=True, leave=False) as bar:
        yield lambda: bar.update(chunk_bytes)


def _write_group(path: Path, arrays: logical.Arrays, sharding: Any) -> None:
    interrupts.stop_on_ctrl_c()
    groups.write(path, arrays, sharding)


def write(path: Any, buffer: Buffer | Sharded, state: State, stateful: Any = None) -> None:
    path, settings = disk.local_path(path), whole(buffer)
    buffer._check(state)
    if isinstance(state.small_array, jax.core.Tracer):
        raise ValueError("`save` writes files, so call it outside `jit`, between compiled chunks.")
    state = on_devices(buffer, state)
    # Converting a failed output to NumPy can hang, where this raises.
    head, oldest = jax.block_until_ready(_head(buffer, state))
    sharding, oldest = _sharding(buffer, state), int(oldest)
    per_age = nbytes(_chunk_specs(buffer, state, 1))
    width = max(-(-oldest // _NUM_CHUNKS), min(oldest, _SMALLEST_CHUNK // per_age), 1)
    num_chunks = -(-oldest // width)
    ranges = groups.env_ranges(sharding, settings._parts.num_envs).values()
    contents = matching.description(settings, state) | {
        "head": groups.forms_of(head),
        "chunk": groups.forms_of(_chunk_specs(buffer, state, width)),
        "chunk_width": width,
        "num_chunks": num_chunks,
        "env_ranges": sorted({(envs.start, envs.stop) for envs in ranges}),
        "stateful": stateful,
    }

    with contextlib.ExitStack() as stack:
        number = hosts.on_first(lambda: stack.enter_context(directory.new_generation(path)))
        generation = directory.generation_path(path, number)
        advance = stack.enter_context(_progress("Saving", num_chunks, width * per_age))
        hosts.on_all(_write_group, generation / "head", head, sharding)
        for chunk in range(num_chunks):
            arrays = jax.block_until_ready(_chunk_of(buffer, state, np.int32(chunk), width))
            hosts.on_all(_write_group, generation / f"chunk-{chunk}", arrays, sharding)
            del arrays
            advance()
        hosts.on_first(directory.commit, generation, contents)


def _read_group(
    group: Path, manifest: dict[str, Any], wanted: dict[str, Any], sharding: Any
) -> logical.Arrays:
    """Those of the `wanted` arrays that the file has."""
    interrupts.stop_on_ctrl_c()
    specs = groups.specs_of(manifest["head" if group.name == "head" else "chunk"])
    num_envs = next(iter(specs.values())).shape[0]
    if manifest["version"] == 1:
        files = {range(num_envs): version_1.read(group, specs)}
    else:
        ranges = groups.env_ranges(sharding, num_envs)
        here = {env for device in sharding.addressable_devices for env in ranges[device]}
        saved = (range(*bounds) for bounds in manifest["env_ranges"])
        files = {envs: groups.read(group, specs, envs) for envs in saved if here.intersection(envs)}
    return groups.on_devices(
        files, {name: specs[name] for name in wanted if name in specs}, sharding
    )


def _read(
    path: Path, manifest: dict[str, Any], buffer: Buffer | Sharded, example: PyTree, device: Any
) -> tuple[State, Any]:
    matching.check_buffer(path, manifest, whole(buffer), Schema.of(example, whole(buffer).fields))
    state = (
        buffer.init(example) if isinstance(buffer, Sharded) else buffer.init(example, device=device)
    )
    specs = _chunk_specs(buffer, state, manifest["chunk_width"])
    matching.check_state(path, manifest, state, specs)
    generation, sharding = path / manifest["generation"], _sharding(buffer, state)

    # What an older file lacks is as in an empty state.
    empty = _head(buffer, state)[0]
    head = hosts.on_all(_read_group, generation / "head", manifest, empty, sharding)
    state = _with_head(buffer, state, empty | head)
    lacking = specs.keys() - manifest["chunk"].keys()
    zeros = {name: np.zeros(specs[name].shape, specs[name].dtype) for name in lacking}
    with _progress("Restoring", manifest["num_chunks"], nbytes(specs)) as advance:
        for chunk in reversed(range(manifest["num_chunks"])):
            group = generation / f"chunk-{chunk}"
            arrays = zeros | hosts.on_all(_read_group, group, manifest, specs, sharding)
            state = jax.block_until_ready(_with_chunk(buffer, state, np.int32(chunk), arrays))
            advance()
    return state, manifest["stateful"]


def read(path: Any, buffer: Buffer | Sharded, example: PyTree, device: Any) -> tuple[State, Any]:
    """The state, and what a `Stateful` saved with it, if one did.

    The first try of a single host takes no lock, so readers don't wait for each other or write to
    the directory. It can tell that a save came between, since that names a new generation.
    """
    if device is not None and isinstance(buffer, Sharded):
        raise ValueError(
            "A `Sharded` buffer's state is on the devices of its mesh. Remove `device`."
        )
    path, takes_lock = disk.local_path(path, may_exist=True), jax.process_count() > 1

    def lock(stack: contextlib.ExitStack) -> None:
        directory.read_manifest(path)  # So that a wrong path is reported, and not created.
        with contextlib.suppress(OSError):  # A reader may not be allowed to write there.
            stack.enter_context(directory.locked(path))

    while True:
        with contextlib.ExitStack() as stack, jax.debug_nans(False), jax.debug_infs(False):
            if takes_lock:
                hosts.on_first(lock, stack)
            manifest = hosts.on_all(directory.read_manifest, path)
            try:
                return _read(path, manifest, buffer, example, device)
            except directory.Damaged:
                if jax.process_count() > 1 or directory.read_manifest(path) == manifest:
                    raise
        takes_lock = True


@interrupts.held
def save(path: str | os.PathLike[str], buffer: Buffer | Sharded, state: State) -> None:
    """Writes `state` to the directory `path`, replacing the checkpoint there, if any.

    The old checkpoint stays whole until the new one is on the disk and has been read back. Savers
    to one path take turns. With several JAX processes, all must call this with a path that all
    can reach, and each writes its own envs.

    >>> import tempfile
    >>> buffer = jaxreplay.Buffer(4)
    >>> with tempfile.TemporaryDirectory() as path:
    ...     jaxreplay.save(path, buffer, buffer.extend(buffer.init(0), [7, 8]))
    ...     int(buffer.num_items(jaxreplay.restore(path, buffer, 0)))
    2
    """
    write(path, buffer, state)


@interrupts.held
def restore(
    path: str | os.PathLike[str],
    buffer: Buffer | Sharded,
    example: PyTree,
    *,
    device: jax.Device | None = None,
) -> State:
    """The state that was saved in `path`, which draws exactly what the saved one would have.

    `buffer` and `example` must be as they were, but that the capacity may be larger, and the
    buffer may be sharded differently or not at all; the items are then the same, and the draws
    are not. Episodes that were open stay open: if the envs start anew, call `buffer.truncate`.

    `device` is as in `Buffer.init`. It may be of another kind than the one that saved: the items
    are then the same, and the draws need not be.
    """
    return read(path, buffer, example, device)[0]
