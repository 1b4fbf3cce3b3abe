"""Reads NumPy's `.npy` format from files that may be damaged: never a pickle, never unbounded."""

import contextlib
import errno
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from jaxreplay._src.base.arrays import native
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.base.types import PathLike

MAX_BYTES = 16 * 2**30
_BLOCK = 2**22


class Budget:
    """The bytes that one load may still allocate."""

    def __init__(self, max_bytes: float):
        self.limit = math.inf if max_bytes == math.inf else whole_number("max_bytes", max_bytes)
        self.spent = 0

    def spend(self, subject: str, shape: tuple[int, ...], dtype: Any) -> None:
        self.spent += math.prod(map(int, shape)) * np.dtype(dtype).itemsize
        if self.spent > self.limit:
            raise ValueError(
                f"{subject} claims shape {shape} of {np.dtype(dtype)}, which brings this load to "
                f"{self.spent:,} bytes, over `max_bytes={self.limit:_}`. If the file is sound and "
                "fits in memory, raise `max_bytes`."
            )


class Damaged(Exception):
    """Raised inside `reading`, which names the file."""


# A flipped bit can make a zip file seem encrypted, which is a `RuntimeError`.
_SIGNS_OF_DAMAGE = (
    Damaged,
    EOFError,
    OSError,
    RuntimeError,
    UnicodeDecodeError,
    zlib.error,
    zipfile.BadZipFile,
)


@contextlib.contextmanager
def reading(path: PathLike, *also: type[Exception]) -> Iterator[None]:
    """Turns what a damaged file raises into a `ValueError` that names it."""
    try:
        yield
    except _SIGNS_OF_DAMAGE + also as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # The system's own complaint, such as a missing permission.
        raise ValueError(
            f"{path} is cut off or damaged ({error}). Copy or download it again."
        ) from None


def _header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    readers = np.lib.format
    try:
        is_first = readers.read_magic(file) == (1, 0)
        return (readers.read_array_header_1_0 if is_first else readers.read_array_header_2_0)(file)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise Damaged(f"no .npy header: {error}") from None


def read_npy(file: Any, subject: str, budget: Budget, if_pickled: str = "") -> np.ndarray:
    """The array in an open binary file, which is read in blocks straight into its memory."""
    shape, is_fortran, dtype = _header(file)
    if dtype.hasobject:
        raise ValueError(
            f"{subject} holds pickled Python objects, which are never loaded since they can run "
            f"code. Save it as an array of numbers{if_pickled}."
        )
    if min(shape, default=0) < 0:
        raise Damaged(f"the shape {shape}")
    budget.spend(subject, shape, dtype)
    data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    filled = 0
    while filled < len(data):
        count = file.readinto(data[filled : filled + _BLOCK].data)
        if not count:
            raise Damaged(f"{filled:,} of {len(data):,} bytes are there")
        filled += count
    file.read(1)  # Reaching the end is what makes gzip and zip test their checksums.
    return native(np.ndarray(shape, dtype, data, order="F" if is_fortran else "C"))
