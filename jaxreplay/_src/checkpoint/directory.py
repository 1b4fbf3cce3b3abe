"""Manages a checkpoint's directory, so that a save replaces the previous one atomically.

    jaxreplay.json              the manifest: format version, settings and current generation
    jaxreplay.lock              locked by the process that is saving
    jaxreplay-generation-3/     a generation: the arrays of one save

A save writes a new generation next to the old one, and then replaces the manifest with a rename.
Without locks that is still safe, as long as it deletes no generation that another save is writing.
"""

import contextlib
import errno
import json
import re
import shutil
import zlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from jaxreplay._src.base import Json
from jaxreplay._src.host import disk, interrupts

VERSION = 2
MANIFEST = "jaxreplay.json"
_LOCK = "jaxreplay.lock"
_FORMAT = "jaxreplay checkpoint"
# Old generations are deleted, so this must be a name that users won't give their own folders.
_GENERATION = re.compile(r"jaxreplay-generation-(\d+)")


class DamagedCheckpoint(ValueError):
    """A checkpoint's file is missing, or has changed since it was written."""


def damaged(path: Path, problem: str) -> DamagedCheckpoint:
    return DamagedCheckpoint(
        f"The checkpoint is damaged: {path} {problem}. Restore an earlier copy."
    )


@contextlib.contextmanager
def locked(directory: Path) -> Iterator[bool]:
    """Locks `directory` against other threads and processes. A killed process loses the lock.

    Yields false if the file system has no locks.
    """
    import filelock  # Slow to import.

    # Every user who can write to a shared directory must be able to open the lock file. A soft
    # lock is only a file, which a job that was killed on another node would leave there for ever.
    lock = filelock.FileLock(directory / _LOCK, mode=0o666, fallback_to_soft=False)
    while not lock.is_locked:
        try:
            lock.acquire(timeout=interrupts.LONGEST_WAIT)
        except filelock.Timeout:
            interrupts.deliver_if_outermost()
        except OSError as error:
            if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
                raise
            break
    try:
        yield lock.is_locked
    finally:
        lock.release()


def generation_path(directory: Path, number: int) -> Path:
    return directory / f"jaxreplay-generation-{number}"


def _generations(directory: Path) -> dict[Path, int]:
    matches = ((path, _GENERATION.fullmatch(path.name)) for path in directory.iterdir())
    return {path: int(match[1]) for path, match in matches if match}


def _remove_unused(directory: Path, generations: Iterable[Path]) -> None:
    """Deletes `generations`, except the one that the manifest names."""
    try:
        current = read_manifest(directory)["generation"]
    except FileNotFoundError:
        current = None
    except ValueError:  # The manifest is unreadable, so any generation may be worth recovering.
        return
    disk.sync_directory(directory)  # Otherwise a power loss could bring back the old manifest.
    for path in generations:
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
    with locked(directory) as is_alone:
        number = max(_generations(directory).values(), default=0) + 1
        if is_alone:
            _remove_unused(directory, _generations(directory))
        while True:
            with contextlib.suppress(FileExistsError):  # Without locks, another save may be first.
                generation_path(directory, number).mkdir()
                break
            number += 1
        try:
            disk.sync_directory(directory)
            yield number
        finally:
            own = [generation_path(directory, number)]
            _remove_unused(directory, _generations(directory) if is_alone else own)


def _crc(manifest: Mapping[str, object]) -> int:
    return zlib.crc32(json.dumps(manifest, sort_keys=True).encode())


def commit(generation: Path, contents: Mapping[str, object]) -> None:
    """Makes `generation` the current checkpoint, and deletes the one that it replaces.

    Its files must already be flushed to disk.
    """
    manifest = {"format": _FORMAT, "version": VERSION, "generation": generation.name, **contents}
    with disk.new_file(generation / MANIFEST) as file:
        file.write(json.dumps(manifest | {"checksum": _crc(manifest)}, indent=1).encode())
    read_manifest(generation)  # Verifies the new manifest before it replaces the old one.
    disk.sync_directory(generation)
    directory, replaced = generation.parent, []
    with contextlib.suppress(FileNotFoundError, ValueError):
        replaced.append(directory / read_manifest(directory)["generation"])
    (generation / MANIFEST).replace(directory / MANIFEST)
    disk.sync_directory(directory)
    _remove_unused(directory, replaced)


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
    # The entries of a mixture's buffer override the manifest's own.
    parts = [manifest, *(manifest | source for source in manifest.get("sources", ()))]
    if not all(_GENERATION.fullmatch(str(part.get("generation"))) for part in parts):
        raise damaged(path, "names no generation inside the checkpoint's directory")
    return dict(manifest)
