"""Reads and writes an archive's shards.

`docs/internals/file-formats.md` specifies the format, which every later release must read.
"""

import contextlib
import dataclasses
import json
import math
import os
import pathlib
import re
import zipfile
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxreplay._src.archive import frames
from jaxreplay._src.archive.npy import BLOCK_BYTES, Budget, Damaged, read_npy, reading
from jaxreplay._src.base import Shape
from jaxreplay._src.host import disk
from jaxreplay._src.steps import Path, show

FORMAT, VERSION = "jaxreplay.archive", 1
# The names of the extra leaves that hold the flags which `Fields` gives as functions.
COMPUTED_FLAGS = {"terminated": "terminated()", "truncated": "truncated()"}
_MANIFEST = "manifest.json"
_MAX_MANIFEST_BYTES = 2**24


class Leaf(NamedTuple):
    """Describes one array in a step."""

    path: Path
    shape: Shape
    dtype: str
    key_impl: str | None  # Set for a random key, which is stored as its `key_data`.

    def __str__(self) -> str:
        return f"`{show(self.path)}` {self.key_impl or self.dtype}{list(self.shape)}"


@dataclasses.dataclass(frozen=True)
class ShardLayout:
    """What all the shards of an archive have in common."""

    num_envs: int
    roles: dict[str, str]  # Maps each standard name, such as "obs", to the field's actual name.
    leaves: tuple[Leaf, ...]
    flagless_episodes: bool  # The steps have neither flag, and `truncate` ends their episodes.

    @property
    def step_bytes(self) -> int:
        return sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in self.leaves)

    def steps_in(self, num_bytes: int) -> int:
        """Returns how many uncompressed steps fit in `num_bytes`."""
        return num_bytes // max(self.step_bytes, 1)

    def empty(self, num_steps: int) -> dict[Path, np.ndarray]:
        """Allocates `[num_steps, ...]` arrays for the leaves."""
        return {leaf.path: np.empty((num_steps, *leaf.shape), leaf.dtype) for leaf in self.leaves}

    def _facts(self) -> list[str]:
        roles = (f"`{name}` as its {role}" for role, name in self.roles.items())
        return [f"{self.num_envs} envs", *map(str, self.leaves), *roles]

    def check_same(self, other: "ShardLayout", name: str, other_name: str, fix: str) -> None:
        """Raises an error that lists the differences from `other`, if there are any."""
        ours, theirs = self._facts(), other._facts()
        if set(ours) != set(theirs):
            here = ", ".join(fact for fact in ours if fact not in theirs) or "no such field"
            there = ", ".join(fact for fact in theirs if fact not in ours) or "no such field"
            raise ValueError(f"{name} has {here}, where {other_name} has {there}. {fix}")


class ShardSteps(NamedTuple):
    """Steps, with the env and `t` of each. Every array has leading shape `[N]`."""

    env: np.ndarray
    t: np.ndarray  # int64, so it does not wrap.
    episode: np.ndarray  # All 0 if the buffer doesn't track episodes.
    values: dict[Path, np.ndarray]

    @classmethod
    def concatenate(cls, parts: list["ShardSteps"]) -> "ShardSteps":
        """Joins `parts` and sorts the steps by env. Each env's steps keep their order."""
        envs, ts, episodes, values = zip(*parts, strict=True)
        order = np.argsort(np.concatenate(envs), kind="stable")
        env, t, episode = (np.concatenate(arrays)[order] for arrays in (envs, ts, episodes))
        leaves = {path: np.concatenate([v[path] for v in values])[order] for path in values[0]}
        return cls(env, t, episode, leaves)


def path_in(directory: pathlib.Path, number: int) -> pathlib.Path:
    return directory / f"shard-{number:06d}.npz"


def numbers(directory: pathlib.Path) -> list[int]:
    """Returns the numbers of the shards in `directory`, in increasing order."""
    matches = (re.fullmatch(r"shard-(\d{6,})\.npz", name) for name in os.listdir(directory))
    return sorted(int(match[1]) for match in matches if match)


def _storable(dtype: np.dtype) -> np.dtype:
    """Returns the dtype on disk: unsigned integers for types that `.npy` lacks, like bfloat16."""
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(f"u{dtype.itemsize}")


def _members(
    layout: ShardLayout, rows: ShardSteps
) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """Returns the manifest's entry for each leaf, and the arrays that the entries refer to."""
    # A leaf of `next_obs` is grouped with the same leaf of `obs`, so that they share frames.
    groups: dict[tuple[object, ...], list[int]] = {}
    for i, (path, *spec) in enumerate(layout.leaves):
        if path[:1] == (layout.roles.get("next_obs"),):
            path = (layout.roles.get("obs", ""), *path[1:])
        groups.setdefault((path, *spec), []).append(i)
    entries: list[dict[str, Any]] = [
        {"path": leaf.path, "shape": leaf.shape, "dtype": leaf.dtype, "key_impl": leaf.key_impl}
        for leaf in layout.leaves
    ]
    arrays = {}
    for group in groups.values():
        values = [rows.values[layout.leaves[i].path] for i in group]
        values = [value.view(_storable(value.dtype)) for value in values]
        shared = frames.deduplicate(values)
        for position, i in enumerate(group):
            if shared is None:
                entries[i]["values"], arrays[f"values_{i}"] = f"values_{i}", values[position]
                continue
            table, index = f"frames_{group[0]}", f"index_{i}"
            entries[i].update(values=table, index=index, axis=shared.axis)
            arrays[table], arrays[index] = shared.frames, shared.indices[position]
    return entries, arrays


def write(path: pathlib.Path, layout: ShardLayout, rows: ShardSteps, cursor: np.ndarray) -> None:
    """Writes a shard atomically. `rows` must be sorted by env."""
    if path.exists():
        raise FileExistsError(
            f"{path} was written by another `Archive` while this one was open. Give each its "
            "own directory, or close one before opening the next."
        )
    entries, arrays = _members(layout, rows)
    run_ends = np.append((np.diff(rows.env) != 0) | (np.diff(rows.t) != 1), True)
    lengths = np.diff(np.flatnonzero(run_ends), prepend=-1)
    first = np.cumsum(lengths) - lengths
    runs = np.stack([rows.env[first], rows.t[first], lengths], 1).astype(np.int64)
    arrays |= {"runs": runs, "episode": rows.episode, "cursor": cursor}
    manifest = {
        "format": FORMAT,
        "version": VERSION,
        "num_envs": layout.num_envs,
        "roles": layout.roles,
        "leaves": entries,
    }
    if layout.flagless_episodes:
        manifest["flagless_episodes"] = True
    partial = path.with_suffix(".partial")
    with (
        disk.new_file(partial) as file,
        zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as members,
    ):
        members.writestr(_MANIFEST, json.dumps(manifest))
        for name, array in arrays.items():
            with members.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)
    os.replace(partial, path)


class Shard:
    """A shard that is open for reading. `opened` makes one."""

    def __init__(self, path: pathlib.Path, members: zipfile.ZipFile, max_bytes: float):
        self.path, self._members, self._max_bytes = path, members, max_bytes
        with reading(self.path, KeyError, TypeError, json.JSONDecodeError):
            with self._members.open(_MANIFEST) as member:
                manifest = json.loads(member.read(_MAX_MANIFEST_BYTES))
            if manifest["format"] != FORMAT:
                raise Damaged(f"its format is {manifest['format']!r}")
            if manifest["version"] > VERSION:
                raise ValueError(
                    f"{self.path} has version {manifest['version']} of the archive format, and "
                    f"this jaxreplay reads up to version {VERSION}. Upgrade jaxreplay."
                )
            leaves = tuple(
                Leaf(tuple(e["path"]), tuple(e["shape"]), jnp.dtype(e["dtype"]).name, e["key_impl"])
                for e in manifest["leaves"]
            )
            is_flagless = manifest.get("flagless_episodes", False)
            self.layout = ShardLayout(manifest["num_envs"], manifest["roles"], leaves, is_flagless)
            self._entries = manifest["leaves"]

    def array(self, name: str) -> np.ndarray:
        with reading(self.path, KeyError), self._members.open(f"{name}.npy") as member:
            return read_npy(member, f"`{name}` in {self.path}", Budget(self._max_bytes))

    def positions(self) -> ShardSteps:
        """Reads each step's env, `t` and episode, without its values."""
        runs, episode = self.array("runs"), self.array("episode")
        with reading(self.path, IndexError):
            envs, first, lengths = runs[:, 0], runs[:, 1], runs[:, 2]
            if lengths.min(initial=1) < 1 or lengths.sum() != len(episode):
                raise Damaged("the lengths in `runs` don't add up to its number of steps")
            if (np.diff([0, *envs, self.layout.num_envs - 1]) < 0).any():
                raise Damaged("the envs in `runs` are unknown, or out of order")
        t = np.repeat(first - np.cumsum(lengths) + lengths, lengths) + np.arange(len(episode))
        return ShardSteps(np.repeat(envs, lengths), t, episode, {})

    def read_into(self, out: dict[Path, np.ndarray], rows: np.ndarray, to: np.ndarray) -> None:
        """Copies the `[N]` `rows` of every leaf to the rows `to` of its array in `out`."""
        name, stored = None, np.zeros(0)
        with reading(self.path, IndexError, KeyError):
            pairs = zip(self._entries, self.layout.leaves, strict=True)
            # One member is in memory at a time, and leaves that share one follow each other.
            for entry, leaf in sorted(pairs, key=lambda pair: pair[0]["values"]):
                if name != entry["values"]:
                    del stored
                    name, stored = entry["values"], self.array(entry["values"])
                index = self.array(entry["index"])[rows] if "index" in entry else rows
                target = out[leaf.path].view(_storable(out[leaf.path].dtype))
                block = BLOCK_BYTES // max(target[:1].nbytes, 1) + 1
                for i in range(0, len(rows), block):
                    value = frames.rebuild(stored, index[i : i + block], entry.get("axis"))
                    if value.shape[1:] != leaf.shape or value.dtype != target.dtype:
                        raise Damaged(f"it does not hold {leaf}")
                    target[to[i : i + block]] = value

    def rows(self) -> ShardSteps:
        """Reads all the steps."""
        positions = self.positions()
        values, rows = self.layout.empty(len(positions.t)), np.arange(len(positions.t))
        self.read_into(values, rows, rows)
        return positions._replace(values=values)


@contextlib.contextmanager
def opened(path: pathlib.Path, max_bytes: float = math.inf) -> Iterator[Shard]:
    """Opens a shard, which refuses to read any one array of more than `max_bytes`."""
    with reading(path):
        members = zipfile.ZipFile(path)
    with members:
        yield Shard(path, members, max_bytes)
