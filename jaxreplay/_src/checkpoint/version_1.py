"""Reads a group of arrays from version 1 of the format, which stores it as an Orbax checkpoint.

Orbax stores arrays with TensorStore, and this module reads them with TensorStore directly. That
avoids Orbax's global settings, which belong to the user's program, and its trouble with brackets
and backslashes in a path.
"""

import zlib
from pathlib import Path

import numpy as np

from jaxreplay._src.checkpoint.directory import damaged
from jaxreplay._src.checkpoint.groups import HostArrays, Specs


def _arrays(group: Path, keys: list[str]) -> list[np.ndarray]:
    import tensorstore  # Slow to import.

    folder = group / "state"
    # Under some paths, Orbax skipped the last step of a save, which merges the processes' files.
    if not (folder / "manifest.ocdbt").exists():
        folder /= "ocdbt.process_0"
    # The files are copied into memory, since TensorStore reads a backslash in a path as a slash.
    context = tensorstore.Context()
    files = tensorstore.KvStore.open("memory://", context=context).result()
    try:
        for path in filter(Path.is_file, folder.rglob("*")):
            files[path.relative_to(folder).as_posix()] = path.read_bytes()
        stores = ({"driver": "ocdbt", "base": "memory://", "path": key} for key in keys)
        specs = ({"driver": "zarr3", "kvstore": store} for store in stores)
        opened = [tensorstore.open(spec, context=context, read=True) for spec in specs]
        return [np.asarray(array.result().read().result()) for array in opened]
    except (ValueError, FileNotFoundError) as error:
        raise damaged(group, f"can't be read ({str(error)[:200]})") from error


def read(group: Path, specs: Specs) -> HostArrays:
    """Reads and verifies a group. The files number its arrays by name, and omit the empty ones."""
    keys = {name: f"array{i}" for i, (name, spec) in enumerate(specs.items()) if spec.size}
    checksums, *arrays = _arrays(group, ["checksums", *keys.values()])
    stored = dict(zip(keys, arrays, strict=True))
    found = [zlib.crc32(group.name.encode())] * len(checksums)
    for name, array in stored.items():
        if (array.shape, array.dtype) != (specs[name].shape, specs[name].dtype):
            raise damaged(group, f"does not hold `{name}` as the manifest describes it")
        rows = np.ascontiguousarray(array).reshape(len(array), -1).view(np.uint8)
        found = [zlib.crc32(row.data, so_far) for row, so_far in zip(rows, found, strict=True)]
    if found != checksums.tolist():
        raise damaged(group, "does not match its checksum")
    return stored
