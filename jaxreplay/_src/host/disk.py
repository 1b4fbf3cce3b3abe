"""Writes files and directories so that they survive a power loss."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def local_path(path: str | os.PathLike[str], *, may_exist: bool = False) -> Path:
    """Returns `path` as an absolute path, and refuses URLs.

    With `may_exist`, a path that looks like a URL is accepted if it exists locally.
    """
    local = Path(path).expanduser().absolute()
    # One slash is enough, since `Path` turns "gs://" into "gs:/". The scheme needs two letters,
    # since a single one is a Windows drive.
    is_url = re.match(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]", os.fspath(path))
    if is_url and not (may_exist and local.exists()):
        raise ValueError(
            f"{os.fspath(path)} is a URL, and jaxreplay uses only local files. Pass a local path, "
            "or mount the bucket and pass a path under the mount point."
        )
    return local


def sync_directory(directory: Path) -> None:
    """Flushes the entries of `directory` to disk, if the file system supports that."""
    try:
        descriptor = os.open(directory, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in (errno.EACCES, errno.EINVAL, errno.ENOSYS, errno.ENOTSUP):
            raise


def make_directory(directory: Path) -> None:
    missing = [path for path in (directory, *directory.parents) if not path.exists()]
    directory.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_directory(path.parent)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[BinaryIO]:
    """Opens a file that is flushed to disk when the block ends, or removed if the block raises."""
    try:
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        path.unlink(missing_ok=True)
        raise
