"""Reads and writes a group of arrays whose first axis is the env, as one file for each device.

A file is one Zstandard frame with a checksum. It starts with its own name, so that a file that was
renamed or swapped is detected. The arrays' bytes follow, sorted by the arrays' names.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxreplay._src.base import AnyArray, Array
from jaxreplay._src.base.arrays import nbytes
from jaxreplay._src.checkpoint.directory import DamagedCheckpoint, damaged
from jaxreplay._src.host import disk

Specs = dict[str, jax.ShapeDtypeStruct]
HostArrays = dict[str, np.ndarray]


def array_types(arrays: Mapping[str, AnyArray | jax.ShapeDtypeStruct]) -> dict[str, str]:
    """Returns each array's dtype and shape as the manifest lists them, such as `uint8[4, 84]`."""
    return {name: f"{array.dtype}{list(array.shape)}" for name, array in arrays.items()}


def specs_of(types: dict[str, str]) -> Specs:
    """Parses the result of `array_types`, and sorts it by name."""
    parts = ((name, *types[name].partition("[")) for name in sorted(types))
    return {
        name: jax.ShapeDtypeStruct(json.loads(bracket + shape), jnp.dtype(dtype))
        for name, dtype, bracket, shape in parts
    }


def env_ranges(sharding: Sharding, num_envs: int) -> dict[jax.Device, range]:
    """Returns the envs that each device holds, including the devices of other hosts."""
    indices = sharding.devices_indices_map((num_envs,))
    return {device: range(num_envs)[index[0]] for device, index in indices.items()}


def _file(group: Path, envs: range) -> tuple[Path, bytes]:
    """Returns the path of the file for `envs`, and the label that its contents start with."""
    path = group.with_name(f"{group.name}.envs-{envs.start}-{envs.stop - 1}.zst")
    return path, f"{path.parent.name}/{path.name}\n".encode()


def write(group: Path, arrays: dict[str, Array], sharding: Sharding) -> None:
    """Writes this host's files, and reads each one back to verify it."""
    import zstandard  # Imported here, so that the buffers themselves need only JAX.

    specs = specs_of(array_types(arrays))
    files: dict[range, list[Array]] = {}
    for name, spec in specs.items():
        for shard in jax.device_put(arrays[name], sharding).addressable_shards if spec.size else ():
            if shard.replica_id == 0:
                files.setdefault(range(spec.shape[0])[shard.index[0]], []).append(shard.data)
    zstd = zstandard.ZstdCompressor(level=1, write_checksum=True)
    for envs, pieces in files.items():
        path, label = _file(group, envs)
        size = len(label) + nbytes(pieces)
        with disk.new_file(path) as file, zstd.stream_writer(file, size, closefd=False) as out:
            out.write(label)
            for piece in pieces:
                out.write(np.ascontiguousarray(piece).reshape(-1).view(np.uint8).data)
        try:
            read(group, specs, envs)
        except DamagedCheckpoint as error:
            raise OSError(
                f"{path} could not be read back as it was written, so nothing was saved. Check "
                "the disk, or save to another disk."
            ) from error


def read(group: Path, specs: Specs, envs: range) -> HostArrays:
    """Reads the file that holds the rows of `envs`."""
    import zstandard

    path, label = _file(group, envs)
    rows = {
        name: jax.ShapeDtypeStruct((len(envs), *spec.shape[1:]), spec.dtype)
        for name, spec in specs.items()
    }
    try:
        packed = path.read_bytes()
        if zstandard.frame_content_size(packed) != len(label) + nbytes(rows):
            raise damaged(path, "does not have the size that the manifest records")
        data = zstandard.ZstdDecompressor().decompress(packed)
    except FileNotFoundError:
        raise damaged(path, "is missing") from None
    except zstandard.ZstdError as error:
        raise damaged(path, f"can't be read ({error})") from error
    if not data.startswith(label):
        raise damaged(path, "was written under another name")
    arrays, offset = {}, len(label)
    for name, spec in rows.items():
        arrays[name] = np.frombuffer(data, spec.dtype, spec.size, offset).reshape(spec.shape)
        offset += nbytes(spec)
    return arrays


def on_devices(files: dict[range, HostArrays], specs: Specs, sharding: Sharding) -> dict[str, Any]:
    """Assembles sharded arrays from `files`, which must cover the envs of this host's devices."""

    def assemble(name: str, spec: jax.ShapeDtypeStruct) -> AnyArray:
        def rows_at(index: Any) -> np.ndarray:
            wanted = range(spec.shape[0])[index[0]]
            pieces = [
                arrays[name][max(wanted.start - envs.start, 0) : max(wanted.stop - envs.start, 0)]
                for envs, arrays in files.items()
            ]
            return np.concatenate(pieces)

        if not spec.size:
            return np.zeros(spec.shape, spec.dtype)
        return jax.make_array_from_callback(spec.shape, sharding, rows_at)

    return {name: assemble(name, spec) for name, spec in specs.items()}
