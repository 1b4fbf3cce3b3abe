"""Lists the columns of a dict, a DataFrame or a list of dicts, and decodes images."""

import functools
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxreplay._src.archive.npy import Budget, reading
from jaxreplay._src.base.arrays import native
from jaxreplay._src.datasets.common import Listing, import_optional
from jaxreplay._src.datasets.loader.containers import hdf5
from jaxreplay._src.datasets.loader.names import FLAGS, role_of

# The members of Hugging Face's images and video frames. The files that they name are not opened.
MEDIA = ({"bytes", "path"}, {"path", "timestamp"})
# How PNG, JPEG, WebP and TIFF begin. For some other formats, Pillow would run a program.
_IMAGES = (b"\x89PNG", b"\xff\xd8\xff", b"RIFF", b"II*\0", b"MM\0*")


def as_array(key: str, rows: Any, budget: Budget) -> np.ndarray:
    """Converts values to an array, and encoded images to `[T, H, W, ...]` pixels."""
    is_encoded = isinstance(rows, list) and all(isinstance(row, bytes) for row in rows)
    if not (is_encoded and rows and rows[0].startswith(_IMAGES)):
        try:
            return native(np.asarray(rows, object if is_encoded and rows else None)).view()
        except ValueError:
            fix = "If they are episodes, pass a list with a dict for each."
            raise ValueError(f"`{key}` is not an array: its rows differ in shape. {fix}") from None
    pillow = import_optional("PIL.Image", "parquet", "Decoding images")
    with reading(f"An image in `{key}`", pillow.DecompressionBombError):
        for i, row in enumerate(rows):
            image = pillow.open(io.BytesIO(row), formats=("PNG", "JPEG", "WEBP", "TIFF"))
            pixels = native(np.asarray(image.convert() if image.mode == "P" else image))
            if i == 0:
                budget.spend(f"`{key}`", (len(rows), *pixels.shape), pixels.dtype)
                images = np.empty((len(rows), *pixels.shape), pixels.dtype)
            if (pixels.shape, pixels.dtype) != (images.shape[1:], images.dtype):
                raise ValueError(f"The images in `{key}` differ in size or mode, first at row {i}.")
            images[i] = pixels
    return images


def _unboxed(value: Any) -> Any:
    """Turns arrays of objects, in which pandas keeps vectors, into lists."""
    is_boxed = isinstance(value, np.ndarray) and value.dtype == object and value.ndim
    return [*map(_unboxed, value)] if is_boxed else value


def list_values(value: Any, budget: Budget, key: str = "") -> Listing:
    """Lists an array under `key`, or a dict, a DataFrame or a list of dicts below it."""
    if type(value).__module__.startswith("h5py"):
        return hdf5.list_node(value, key, budget)
    value = dict(value.items()) if hasattr(value, "iterrows") and not key else value
    value = _unboxed(value.to_numpy() if hasattr(value, "iloc") else value)
    if isinstance(value, list | tuple) and value and all(isinstance(x, Mapping) for x in value):
        if value[0].keys() in MEDIA:
            return list_values([row.get("bytes") for row in value], budget, key)
        rows, value = value, {}
        for name in dict.fromkeys(name for row in rows for name in row):
            # Gym puts `TimeLimit.truncated` in the info of an episode's last step, and in no other.
            is_flag = role_of("/".join(filter(None, (key.split("/")[-1], str(name))))) in FLAGS
            is_whole = is_flag or all(name in row for row in rows)
            value[name] = [_unboxed(row.get(name, False)) if is_whole else None for row in rows]
    if not isinstance(value, Mapping):
        return {key: functools.partial(as_array, key, value, budget)}
    listings = (list_values(x, budget, f"{key}/{name}".lstrip("/")) for name, x in value.items())
    return {key: read for listing in listings for key, read in listing.items()}
