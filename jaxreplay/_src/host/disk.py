"""Writes files and directories so that they outlast a power loss."""

import contextlib
import errno
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO


def local_path(path: str | os.PathLike[str], *, may_exist: bool = False) -> Path:
    """`path` made absolute. With `may_exist`, a local folder that is named like a URL is fine."""
    local = Path(path).expanduser().absolute()
    # One slash, since `Path` has dropped the other. One letter would be a Windows drive.
    is_url = re.match(r"[A-Za-z][A-Za-z0-9+.-]+:[/\\]", os.fspath(path))
    if is_url and not (may_exist and local.exists()):
        raise ValueError(
            f"{os.fspath(path)} is a URL, and jaxreplay uses only files. Pass a local path, or "
            "mount the bucket and pass the path that it has there."
        )
    return local


def sync_directory(directory: Path) -> None:
    """Makes lasting the names that were added to `directory`, on file systems that can."""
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
    """A file that is on the disk when the block ends, or is removed if the block fails."""
    try:
        with path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
    except BaseException:
        path.unlink(missing_ok=True)
        raise
