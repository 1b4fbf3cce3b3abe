"""A checkpoint's directory: generations of files, and a manifest that names the current one.

    jaxreplay.json              the version, the settings, and the current generation
    jaxreplay.lock              held by the process that is saving
    jaxreplay-generation-3/     the arrays

A save writes a new generation beside the old one, and then replaces the manifest in one step.
"""

import contextlib
import errno
import json
import re
import shutil
import warnings
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jaxreplay._src.host import disk, interrupts

VERSION = 2
MANIFEST = "jaxreplay.json"
_LOCK = "jaxreplay.lock"
_FORMAT = "jaxreplay checkpoint"
# Old ones are deleted, so no user must have such a name.
_GENERATION = re.compile(r"jaxreplay-generation-(\d+)")


class Damaged(ValueError):
    """A file of a checkpoint is missing, or is not as it was written."""


def damaged(path: Path, problem: str) -> Damaged:
    return Damaged(f"The checkpoint is damaged: {path} {problem}. Restore an earlier copy.")


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Waits for other threads and processes. The system frees the lock of one that is killed."""
    import filelock  # Slow to import.

    # All who may write to a shared directory must be able to open it.
    lock = filelock.FileLock(directory / _LOCK, mode=0o666)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=interrupts.LONGEST_WAIT)
        except filelock.Timeout:
            interrupts.deliver_if_outermost()
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOTSUP):
                raise
            warnings.warn(
                f"The file system of {directory} has no locks, so two saves at once could spoil "
                "each other. Save to this path from one thread of one process.",
                stacklevel=2,
            )
            break
    try:
        yield
    finally:
        lock.release()


def generation_path(directory: Path, number: int) -> Path:
    return directory / f"jaxreplay-generation-{number}"


def _generations(directory: Path) -> dict[Path, int]:
    matches = ((path, _GENERATION.fullmatch(path.name)) for path in directory.iterdir())
    return {path: int(match[1]) for path, match in matches if match}


def _remove_unused(directory: Path) -> None:
    try:
        current = read_manifest(directory)["generation"]
    except FileNotFoundError:
        current = None
    except ValueError:  # Any of them may be the one that someone could still recover.
        return
    disk.sync_directory(directory)  # Or a power loss could bring back the manifest before.
    for path in _generations(directory):
        if path.name != current:
            shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def new_generation(directory: Path) -> Iterator[int]:
    """The number of an empty generation, with the lock held. It is kept only if committed."""
    if directory.exists() and not directory.is_dir():
        raise ValueError(
            f"A checkpoint is a directory, but {directory} is a file. Choose another path."
        )
    disk.make_directory(directory)
    with locked(directory):
        number = max(_generations(directory).values(), default=0) + 1
        _remove_unused(directory)
        try:
            disk.make_directory(generation_path(directory, number))
            yield number
        finally:
            _remove_unused(directory)


def _crc(manifest: dict[str, Any]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def commit(generation: Path, contents: dict[str, Any]) -> None:
    """Makes `generation`, whose files are on the disk, the checkpoint."""
    manifest = {"format": _FORMAT, "version": VERSION, "generation": generation.name, **contents}
    with disk.new_file(generation / MANIFEST) as file:
        file.write(json.dumps(manifest | {"checksum": _crc(manifest)}, indent=1).encode())
    read_manifest(generation)
    disk.sync_directory(generation)
    (generation / MANIFEST).replace(generation.parent / MANIFEST)
    disk.sync_directory(generation.parent)


def read_manifest(directory: Path) -> dict[str, Any]:
    path = directory / MANIFEST
    if not path.is_file():
        raise FileNotFoundError(
            f"There is no checkpoint in {directory}: it has no {MANIFEST}. Pass the path that "
            "was given to `save`, once a save has finished."
        )
    try:
        manifest = json.loads(path.read_bytes())
        is_ours, is_newer = manifest["format"] == _FORMAT, manifest["version"] > VERSION
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, f"can't be read ({error!r})") from error
    if is_ours and is_newer:
        raise ValueError(
            f"{directory} has format version {manifest['version']}, from a newer jaxreplay. This "
            f"one reads versions up to {VERSION}: upgrade it."
        )
    if manifest.pop("checksum", None) != _crc(manifest):
        raise damaged(path, "does not match its checksum")
    if not _GENERATION.fullmatch(str(manifest.get("generation"))):
        raise damaged(path, "names no generation of its own directory")
    return dict(manifest)
