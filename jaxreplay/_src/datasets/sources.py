"""Reads whatever `load` is given into one table or several episodes, under the caller's names."""

import contextlib
import difflib
import os
import pathlib
import re
from collections.abc import Mapping, Sequence

import numpy as np

from jaxreplay._src.archive import shard
from jaxreplay._src.archive.npy import Budget
from jaxreplay._src.base import Path, PathLike, PyTree
from jaxreplay._src.datasets import dopamine
from jaxreplay._src.datasets.common import Listing, nested
from jaxreplay._src.datasets.formats import HDF5_SUFFIXES, list_dict, list_file, list_npz
from jaxreplay._src.datasets.names import is_obs
from jaxreplay._src.datasets.parts import Source, inside
from jaxreplay._src.datasets.vaults import vaults_in
from jaxreplay._src.host.progress import progress_bar

# A field in an episode's group, such as `data/demo_3/obs/arm`.
_IN_GROUP = re.compile(
    r"(?P<episode>(.*?/)??((demo|episode|ep|traj|trajectory|rollout)[_-]?)?\d+)/(?P<field>.+)", re.I
)
# A field with its episode's number as a suffix, such as `actions_3`. Tuples add a second number.
_SUFFIXED = re.compile(r"(?P<field>\D+)_(?P<episode>\d+)(?P<member>_\d+)?")
# What files keep beside their episodes that is not steps.
_NOT_STEPS = ("mask", "meta", "columns", "num_episodes", "version")


def _numeric_order(name: str) -> list[str | int]:
    """A sort key that puts `ep_2` before `ep_10`."""
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def episode_files(directory: pathlib.Path) -> list[pathlib.Path]:
    """Returns the `.npz` and HDF5 files in numeric order, unless they are another loader's."""
    for is_theirs, owner, loader in (
        (shard.numbers(directory), "an archive", "load_archive"),
        (dopamine.suffixes(directory), "Dopamine's logs", "load_dopamine"),
        (_is_minari(directory) or _is_minari(directory / "data"), "Minari's data", "load_minari"),
    ):
        if is_theirs:
            raise ValueError(f"{directory} holds {owner}. Use `datasets.{loader}`.")
    files = [
        path
        for path in directory.iterdir()
        if path.suffix.lower() in (".npz", *HDF5_SUFFIXES)
        and not (path.name.startswith(".") or path.is_dir())
    ]
    if not files and (vaults := vaults_in(directory)):
        raise ValueError(
            f"{directory} holds a Flashbax Vault. Use `datasets.load_vault({str(vaults[0])!r})`."
        )
    return sorted(files, key=lambda path: (_numeric_order(path.stem), path.name))


def _is_minari(directory: pathlib.Path) -> bool:
    has_data = (directory / "main_data.hdf5").exists() or (directory / "0").is_dir()
    return has_data and (directory / "metadata.json").exists()


class Reader:
    """Reads arrays under their new names. Those that are renamed to None are never read."""

    def __init__(self, rename: Mapping[str, str | None] | None, budget: Budget, notes: list[str]):
        rename = {} if rename is None else rename
        if not isinstance(rename, Mapping) or not all(
            isinstance(old, str) and isinstance(new, str | None) for old, new in rename.items()
        ):
            raise ValueError(
                f"`rename` must map the data's names to new names or to None, got {rename!r}."
            )
        self.rename, self._budget, self._notes = dict(rename), budget, notes
        self._seen: set[str] = set()

    def read(self, source: object) -> Source:
        if isinstance(source, str | os.PathLike) and _path(source).is_dir():
            if not (files := episode_files(_path(source))):
                raise ValueError(
                    f"{source} is a directory without .npz or HDF5 files. Pass the one that holds "
                    "the episodes' files, or read other formats yourself and pass a dict of arrays."
                )
            parts = self._episodes(files)
        elif isinstance(source, list | tuple) and source:
            parts = self._episodes(source)
        else:
            parts = self._one(source, None)
        if unknown := self.rename.keys() - self._seen:
            name = min(unknown)
            close = difflib.get_close_matches(name, self._seen, n=1)
            names = ", ".join(sorted(self._seen, key=lambda key: (key.count("/"), key)))
            raise ValueError(
                f"`rename` names `{name}`, but the data has {names:.400}. "
                + (f"Did you mean `{close[0]}`?" if close else "Use those names as its keys.")
            )
        return parts

    def with_source_names(self, message: str) -> str:
        """Corrects advice to rename a field that has been renamed: `rename` needs its old name."""
        old_names = {new: old for old, new in self.rename.items() if new}

        def corrected(match: re.Match[str]) -> str:
            name = match[1]
            if name in self._seen and name not in self.rename:
                return match[0]
            new = next((new for new in old_names if f"{name}/".startswith(f"{new}/")), None)
            return match[0] if new is None else f"rename={{{old_names[new] + name[len(new) :]!r}:"

        return re.sub(r"rename=\{'([^']*)':", corrected, message)

    def _episodes(self, sources: Sequence[object]) -> Source:
        paths = [_path(x) if isinstance(x, str | os.PathLike) else None for x in sources]
        sizes = [path.stat().st_size if path else 0 for path in paths]
        parts: list[tuple[str | None, dict[str, PyTree]]] = []
        with progress_bar("Loading", sum(sizes)) as advance:
            for number, (source, path, size) in enumerate(zip(sources, paths, sizes, strict=True)):
                parts += self._one(source, str(path or f"episode {number}"))
                advance(size)
        return parts

    def _one(self, source: object, episode: str | None) -> Source:
        opened: contextlib.AbstractContextManager[Listing]
        if isinstance(source, np.lib.npyio.NpzFile) and source.zip is not None and source.zip.fp:
            # Indexing an `NpzFile` would allocate whatever its headers claim, and might unpickle.
            opened = list_npz(source.zip.fp, source.zip.filename or "the .npz file", self._budget)
        elif isinstance(source, str | os.PathLike) and not _path(source).is_dir():
            opened = list_file(_path(source), self._budget)
        elif isinstance(source, Mapping):
            with inside(episode):
                return self._tables(list_dict(source, self._budget), episode)
        else:
            raise TypeError(
                "`source` must be a dict of arrays, the path of an .npz or HDF5 file or of a "
                "folder of them, or a list with a dict or a file for each episode, got "
                f"{source!r:.60}" + (f" as {episode}." if episode else ".")
            )
        with opened as listing:
            return self._tables(listing, episode)

    def _new_path(self, key: str) -> Path | None:
        """Returns the new path of the array `key`, such as `"infos/qpos"`, or None to drop it."""
        parts = key.split("/")
        prefixes = ["/".join(parts[:n]) for n in range(len(parts), 0, -1)]
        self._seen.update(prefixes)
        old = next((prefix for prefix in prefixes if prefix in self.rename), None)
        if old is None:
            return None if parts[0] == "metadata" else tuple(parts)
        new = self.rename[old]
        return None if new is None else tuple((new + key[len(old) :]).split("/"))

    def _tables(self, listing: Listing, episode: str | None) -> Source:
        """Reads one table, or one for each episode if the keys are grouped by episode."""
        paths = {key: path for key in listing if (path := self._new_path(key))}
        groups: dict[str, Listing] = {}
        others = []
        # With observations at the top, numbered groups are something else, such as cameras.
        for key in () if any(is_obs(path[0]) for path in paths.values()) else paths:
            if match := _IN_GROUP.fullmatch(key):
                groups.setdefault(f"`{match['episode']}`", {})[match["field"]] = listing[key]
            elif "num_episodes" in listing and (match := _SUFFIXED.fullmatch(key)):
                field = match["field"] + (match["member"] or "").replace("_", "/")
                groups.setdefault(f"episode {match['episode']}", {})[field] = listing[key]
            elif key.partition("/")[0] not in _NOT_STEPS:
                others.append(key)
        # The same goes for numbered groups inside the observations of a group such as `data`.
        if not groups or any(is_obs(part) for name in groups for part in name[1:].split("/")):
            return [(episode, self._table(listing))]
        if others:
            self._notes.append(
                f"Left out what belongs to no episode: {', '.join(others):.400}. "
                f"`rename={{{others[0]!r}: None}}` leaves one out without this warning."
            )
        suffix = f" of {episode}" if episode else ""
        names = sorted(groups, key=_numeric_order)
        return [(name + suffix, self._table(groups[name])) for name in names]

    def _table(self, listing: Listing) -> dict[str, PyTree]:
        arrays: dict[Path, np.ndarray] = {}
        for key, read in listing.items():
            if (path := self._new_path(key)) is None:
                continue
            if path in arrays:
                raise ValueError(
                    f"Two fields would be named `{'/'.join(path)}`. Rename the other one too, or "
                    "leave it out by renaming it to None."
                )
            leave_out = f"`rename={{{key!r}: None}}`"
            if (array := read(leave_out)) is None:
                self._notes.append(
                    f"Left out `{key}`, a link that leads nowhere. {leave_out} leaves it out "
                    "without this warning."
                )
            else:
                arrays[path] = array
        return nested(arrays)


def _path(path: PathLike) -> pathlib.Path:
    return pathlib.Path(path).expanduser()
