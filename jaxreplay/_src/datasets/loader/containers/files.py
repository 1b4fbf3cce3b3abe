"""Finds the data files in a folder, and opens each with the container that its first bytes name."""

import contextlib
import functools
import pathlib
import re
import zipfile
from collections.abc import Iterator

import numpy as np

from jaxreplay._src.archive import shard
from jaxreplay._src.archive.npy import Budget, read_npy, reading
from jaxreplay._src.datasets import dopamine, vaults
from jaxreplay._src.datasets.common import Listing, import_optional
from jaxreplay._src.datasets.loader.containers import arrow, hdf5

_SUFFIXES = (".npz", ".h5", ".hdf5", ".hdf", ".parquet", ".pq", ".arrow", ".arrows", ".feather")
_ARROW = {b"PAR1": arrow.list_parquet, b"ARRO": arrow.list_ipc, b"\xff" * 4: arrow.list_ipc}


def list_npz(archive: zipfile.ZipFile, budget: Budget) -> Listing:
    def read(name: str) -> np.ndarray:
        with archive.open(name) as member:
            return read_npy(member, f"`{name[:-4]}` in {archive.filename}", budget)

    return {x[:-4]: functools.partial(read, x) for x in archive.namelist() if x.endswith(".npy")}


@contextlib.contextmanager
def list_file(path: pathlib.Path, budget: Budget) -> Iterator[Listing]:
    with open(path, "rb") as file:
        start = file.read(4)
    if start.startswith(b"PK"):
        with reading(path), zipfile.ZipFile(path) as archive:
            yield list_npz(archive, budget)
    elif start in _ARROW:
        pa = import_optional("pyarrow", "parquet", "Reading Parquet and Arrow files")
        with reading(path, pa.ArrowException), pa.memory_map(str(path)) as source:
            yield _ARROW[start](pa, source, path, budget)
    elif start == b"\x89HDF" or path.suffix.lower().startswith(".h"):  # It may have a user block.
        h5py = import_optional("h5py", "hdf5", "Reading HDF5 files")
        with reading(path, KeyError), h5py.File(path, "r") as root:
            yield hdf5.list_node(root, "", budget)
    else:
        fix = "Pickles are never loaded. Read other files yourself, and pass a dict."
        raise ValueError(f"{path} is cut off, or is not .npz, HDF5, Parquet or Arrow. {fix}")


def numeric_order(name: object) -> list[str | int]:
    """A sort key that puts `ep_2` before `ep_10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", str(name)))]


def _walk(folder: pathlib.Path, seen: set[pathlib.Path]) -> Iterator[pathlib.Path]:
    seen.add(folder.resolve())
    theirs: dict = {"archive": shard.numbers(folder), "dopamine": dopamine.log_files(folder)}
    metadata, *data = ((folder / x).exists() for x in ("metadata.json", "main_data.hdf5", "0"))
    theirs |= {"vault": vaults.is_vault(folder), "minari": metadata and any(data)}
    for loader in filter(theirs.get, theirs):
        raise ValueError(f"Use `datasets.load_{loader}({str(folder)!r})` for that folder.")
    for path in sorted(folder.glob("[!.]*")):
        is_metadata = path.name == "meta" and (path / "info.json").exists()
        if not (is_metadata or (path.is_dir() and path.resolve() in seen)):
            yield from _walk(path, seen) if path.is_dir() else [path]


def data_files(folder: pathlib.Path, left_out: dict[str, str]) -> list[pathlib.Path]:
    """Returns the data files in and below `folder`, in the order of the numbers in their paths."""
    paths = [*_walk(folder, set())]
    files = [path for path in paths if path.suffix.lower() in _SUFFIXES]
    loaded = {x.parent / x.name.partition(".")[0] for file in files for x in (file, file.parent)}
    series = {(*numeric_order(file.parent / file.name.partition(".")[0])[::2],) for file in files}
    for path in paths:
        unloaded = {path.parent / path.name.partition(".")[0], path.parent} - loaded
        if path.suffix.lower() in (".mp4", ".mkv", ".avi", ".mov", ".webm"):
            left_out[f"*{path.suffix}"] = "videos"
        elif any((*numeric_order(stem)[::2],) in series for stem in unloaded):
            raise ValueError(f"{path} is numbered like the data, but can't be read. Move it away.")
    return sorted(files, key=lambda path: (numeric_order(path.with_suffix("")), path))
