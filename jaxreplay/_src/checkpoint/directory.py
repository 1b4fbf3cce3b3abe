"""Manages a checkpoint's directory, so that a save replaces the previous one atomically.

    jaxreplay.json              the manifest: format version, settings and current generation
    jaxreplay.lock              locked by the process that is saving
    jaxreplay-generation-3/     a generation: the arrays of one save

A save writes a new generation next to the old one, and then replaces the manifest with a rename.
"""

import contextlib
import errno
import json
import re
import shutil
import warnings
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from jaxreplay._src.base import Json
from jaxreplay._src.host import disk, interrupts

VERSION = 2
MANIFEST = "jaxreplay.json"
_LOCK = "jaxreplay.lock"
_FORMAT = "jaxreplay checkpoint"
# Old generations are deleted, so this must be a name that users won't give their own folders.
_GENERATION = re.compile(r"jaxreplay-generation-(\d+)")


class Damaged(ValueError):
    """A checkpoint's file is missing, or has changed since it was written."""


def damaged(path: Path, problem: str) -> Damaged:
    return Damaged(f"The checkpoint is damaged: {path} {problem}. Restore an earlier copy.")


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Locks `directory` against other threads and processes. A killed process loses the lock."""
    import filelock  # Slow to import.

    # Every user who can write to a shared directory must be able to open the lock file.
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
                f"The file system of {directory} has no locks, so two saves at once could corrupt "
                "each other. Save to this path from only one thread of one process.",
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
    """Deletes every generation except the one that the manifest names."""
    try:
        current = read_manifest(directory)["generation"]
    except FileNotFoundError:
        current = None
    except ValueError:  # The manifest is unreadable, so any generation may be worth recovering.
        return
    disk.sync_directory(directory)  # Otherwise a power loss could bring back the old manifest.
    for path in _generations(directory):
        if path.name != current:
            shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def new_generation(directory: Path) -> Iterator[int]:
    """Locks `directory`, creates an empty generation and yields its number.

    The generation is deleted when the block ends, unless `commit` was called on it.
    """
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


def _crc(manifest: Mapping[str, object]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def commit(generation: Path, contents: Mapping[str, object]) -> None:
    """Makes `generation` the current checkpoint. Its files must already be flushed to disk."""
    manifest = {"format": _FORMAT, "version": VERSION, "generation": generation.name, **contents}
    with disk.new_file(generation / MANIFEST) as file:
        file.write(json.dumps(manifest | {"checksum": _crc(manifest)}, indent=1).encode())
    read_manifest(generation)  # Verifies the new manifest before it replaces the old one.
    disk.sync_directory(generation)
    (generation / MANIFEST).replace(generation.parent / MANIFEST)
    disk.sync_directory(generation.parent)


def read_manifest(directory: Path) -> Json:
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
            f"release reads versions up to {VERSION}. Upgrade jaxreplay."
        )
    if manifest.pop("checksum", None) != _crc(manifest):
        raise damaged(path, "does not match its checksum")
    if not _GENERATION.fullmatch(str(manifest.get("generation"))):
        raise damaged(path, "names no generation inside the checkpoint's directory")
    return dict(manifest)
