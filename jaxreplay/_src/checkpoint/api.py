"""Saves a state, and restores it into a buffer that is checked to match."""

import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jaxreplay._src.arrays import nbytes
from jaxreplay._src.buffer import Buffer
from jaxreplay._src.checkpoint import files, logical
from jaxreplay._src.schema import Schema, show
from jaxreplay._src.settings import Tree, as_data, describe
from jaxreplay._src.sharded import Sharded, on_each_device, whole
from jaxreplay._src.state import State

# Saving holds one chunk beside the state. Below some size, more chunks would only cost time.
_NUM_CHUNKS, _SMALLEST_CHUNK = 32, 2**22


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
            "With several processes, Orbax saves only arrays that span them all. Wrap the buffer "
            "in `Sharded`, on a mesh of all the devices."
        )
    return state.small_array.sharding


def _forms(named: Any) -> dict[str, str]:
    return {name: f"{leaf.dtype}{list(leaf.shape)}" for name, leaf in named}


def _fields(schema: Schema) -> dict[str, str]:
    return _forms(zip(map(show, schema.paths), schema.leaves, strict=True))


def _fixed_by_init(state: State) -> dict[str, float]:
    if not state.masses:
        return {}
    here = jax.tree.map(lambda leaf: leaf.addressable_data(0), state).unpacked().masses
    return {name: float(str(np.ravel(getattr(here, name))[0])) for name in ("alpha", "eps")}


def _chunk_specs(buffer: Buffer | Sharded, state: State, width: int) -> dict[str, Any]:
    return dict(_chunk_of.eval_shape(buffer, state, np.int32(0), width))


def write(path: Any, buffer: Buffer | Sharded, state: State, stateful: Any = None) -> None:
    settings, (head, oldest) = as_data(whole(buffer)), _head(_checked(buffer, state), state)
    sharding, oldest = _sharding(buffer, state), int(oldest)
    per_age = nbytes(_chunk_specs(buffer, state, 1))
    width = max(-(-oldest // _NUM_CHUNKS), min(oldest, _SMALLEST_CHUNK // per_age), 1)
    num_chunks = -(-oldest // width)

    generation = files.new_generation(Path(path).expanduser().absolute())
    files.write_group(generation / "head", head, sharding)
    for chunk in range(num_chunks):
        arrays = _chunk_of(buffer, state, np.int32(chunk), width)
        files.write_group(generation / f"chunk-{chunk}", arrays, sharding)
        del arrays
    contents = {
        "settings": settings,
        "fixed_by_init": _fixed_by_init(state),
        "fields": _fields(state.schema),
        "head": _forms(head.items()),
        "chunk": _forms(_chunk_specs(buffer, state, width).items()),
        "chunk_width": width,
        "num_chunks": num_chunks,
        "stateful": stateful,
    }
    files.commit(generation, contents)


def _checked(buffer: Buffer | Sharded, state: State) -> Buffer | Sharded:
    buffer._check(state)
    if isinstance(state.small_array, jax.core.Tracer):
        raise ValueError("`save` writes files, so call it outside `jit`, between compiled chunks.")
    return buffer


def _differences(saved: Any, found: Any, name: str) -> Iterator[str]:
    """Settings that a later release adds are not in the file, so only those that are count."""
    if isinstance(saved, dict) and isinstance(found, dict) and saved["kind"] == found["kind"]:
        for key, part in saved.items():
            setting = f"{name}.{key}" if name else key
            if key in found:
                yield from _differences(part, found[key], setting)
            else:
                yield f"`{setting}` is {describe(part)} in the file and a number here"
    elif isinstance(saved, list) and isinstance(found, list) and len(saved) == len(found):
        for part, other in zip(saved, found, strict=True):
            yield from _differences(part, other, name)
    elif saved != found and not (name == "capacity" and saved < found):
        yield f"`{name}` is {describe(saved)} in the file and {describe(found)} here"


def _mismatches(saved: dict[str, Any], found: dict[str, Any]) -> Iterator[str]:
    for name in saved | found:
        if saved.get(name) != found.get(name):
            theirs, ours = saved.get(name, "absent"), found.get(name, "absent")
            yield f"`{name}` is {theirs} in the file and {ours} here"


def _require_none(problems: Iterator[str], path: Path, fix: str) -> None:
    if listed := "; ".join(problems):
        raise ValueError(f"The checkpoint in {path} does not match: {listed}. {fix}")


def read(path: Any, buffer: Buffer | Sharded, example: Tree, device: Any) -> tuple[State, Any]:
    if device is not None and isinstance(buffer, Sharded):
        raise ValueError(
            "A `Sharded` buffer's state is on the devices of its mesh. Remove `device`."
        )
    path = Path(path).expanduser().absolute()
    manifest = files.read_manifest(path)
    fix = "Build the buffer with the saved settings. Only `capacity` may be larger."
    _require_none(_differences(manifest["settings"], as_data(whole(buffer)), ""), path, fix)
    fields = _fields(Schema.of(example, whole(buffer).fields))
    _require_none(_mismatches(manifest["fields"], fields), path, "Pass the example that was saved.")

    state = (
        buffer.init(example) if isinstance(buffer, Sharded) else buffer.init(example, device=device)
    )
    _require_none(_mismatches(manifest["fixed_by_init"], _fixed_by_init(state)), path, fix)
    head_specs = _head.eval_shape(buffer, state)[0]
    chunk_specs = _chunk_specs(buffer, state, manifest["chunk_width"])
    fix = "Use the codecs that it was saved with."
    _require_none(_mismatches(manifest["chunk"], _forms(chunk_specs.items())), path, fix)

    generation, sharding = path / manifest["generation"], _sharding(buffer, state)
    state = _with_head(buffer, state, files.read_group(generation / "head", head_specs, sharding))
    for chunk in reversed(range(manifest["num_chunks"])):
        arrays = files.read_group(generation / f"chunk-{chunk}", chunk_specs, sharding)
        state = jax.block_until_ready(_with_chunk(buffer, state, np.int32(chunk), arrays))
    return state, manifest["stateful"]


def save(path: str | os.PathLike[str], buffer: Buffer | Sharded, state: State) -> None:
    """Writes `state` to the directory `path`, replacing the checkpoint there, if any.

    The old checkpoint stays whole until the new one is. With several processes, all must call
    this with a path that all can reach, and each writes its own envs.

    >>> import tempfile
    >>> buffer = jaxreplay.Buffer(4)
    >>> with tempfile.TemporaryDirectory() as path:
    ...     jaxreplay.save(path, buffer, buffer.extend(buffer.init(0), [7, 8]))
    ...     int(buffer.num_items(jaxreplay.restore(path, buffer, 0)))
    2
    """
    write(path, buffer, state)


def restore(
    path: str | os.PathLike[str],
    buffer: Buffer | Sharded,
    example: Tree,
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
