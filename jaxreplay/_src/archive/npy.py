"""Reads `.npy` files that may be damaged, without unpickling and within a memory limit."""

import contextlib
import errno
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from jaxreplay._src.base import DType, PathLike, Shape
from jaxreplay._src.base.arrays import native
from jaxreplay._src.base.settings import whole_number

MAX_BYTES = 16 * 2**30
BLOCK_BYTES = 2**18  # Large arrays are copied in blocks of this size, to need little more memory.


class Budget:
    """Counts the bytes that one load allocates, and raises an error before it exceeds the limit."""

    def __init__(self, max_bytes: float = math.inf):
        self.limit = math.inf if max_bytes == math.inf else whole_number("max_bytes", max_bytes)
        self.spent = 0

    def spend(self, subject: str, shape: Shape, dtype: DType) -> None:
        self.spent += math.prod(map(int, shape)) * np.dtype(dtype).itemsize
        if self.spent > self.limit:
            raise ValueError(
                f"{subject} claims shape {shape} of {np.dtype(dtype)}, which brings this load to "
                f"{self.spent:,} bytes, over `max_bytes={self.limit:_}`. If the file is intact and "
                "fits in memory, raise `max_bytes`."
            )


class Damaged(Exception):
    """Says how a file is damaged. Raise it inside `reading`, which adds the file's name."""


class Pickled(ValueError):
    """An array holds pickled objects."""


_READ_ERRORS = (Damaged, EOFError, OSError, UnicodeDecodeError)
# A flipped bit can make a zip file seem encrypted, which is a `RuntimeError`.
_ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, RuntimeError)


@contextlib.contextmanager
def reading(path: PathLike, *also: type[Exception]) -> Iterator[None]:
    """Turns the errors of a damaged file, and those in `also`, into a `ValueError` with `path`."""
    try:
        yield
    except _READ_ERRORS + _ZIP_ERRORS + also as error:
        if isinstance(error, OSError) and error.errno not in (None, errno.EINVAL):
            raise  # Not damage but a system error, such as a missing permission.
        raise ValueError(
            f"{path} is cut off or damaged ({error}). Copy or download it again."
        ) from None


def _header(file: IO[bytes]) -> tuple[Shape, bool, np.dtype]:
    readers = np.lib.format
    try:
        is_v1 = readers.read_magic(file) == (1, 0)
        return (readers.read_array_header_1_0 if is_v1 else readers.read_array_header_2_0)(file)
    except (ValueError, SyntaxError, TypeError, tokenize.TokenError) as error:
        raise Damaged(f"no .npy header: {error}") from None


def read_npy(file: Any, subject: str, budget: Budget) -> np.ndarray:
    """Reads the array in an open binary file, block by block, so that it is in memory only once.

    Errors call the array `subject`.
    """
    shape, is_fortran, dtype = _header(file)
    if dtype.hasobject:
        raise Pickled(
            f"{subject} holds pickled Python objects, which are never loaded since they can run "
            "code. Save it as an array of numbers."
        )
    if min(shape, default=0) < 0:
        raise Damaged(f"its header has the negative shape {shape}")
    budget.spend(subject, shape, dtype)
    data = np.empty(math.prod(shape) * dtype.itemsize, np.uint8)
    filled = 0
    while filled < len(data):
        count = file.readinto(data[filled : filled + BLOCK_BYTES].data)
        if not count:
            raise Damaged(f"it ends after {filled:,} of {len(data):,} bytes")
        filled += count
    file.read(1)  # gzip and zip verify their checksums only at the end of the file.
    return native(np.ndarray(shape, dtype, data, order="F" if is_fortran else "C"))
