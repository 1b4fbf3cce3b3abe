"""The archive's format on disk, as `docs/data.md` specifies it. Later releases must read it."""

import dataclasses
import json
import math
import os
import pathlib
import re
import zipfile
from typing import Any, NamedTuple, Self

import jax.numpy as jnp
import numpy as np

from jaxreplay._src.archive import frames as archive_frames
from jaxreplay._src.archive.npy import Budget, Damaged, read_npy, reading
from jaxreplay._src.base.schema import Path, show
from jaxreplay._src.host import disk

FORMAT, VERSION = "jaxreplay.archive", 1
_MANIFEST = "manifest.json"
_LARGEST_MANIFEST = 2**24


class Leaf(NamedTuple):
    """One array of one step."""

    path: Path
    shape: tuple[int, ...]
    dtype: str
    key_impl: str | None  # Set for a random key, which is held as its data.

    def __str__(self) -> str:
        return f"`{show(self.path)}` {self.key_impl or self.dtype}{list(self.shape)}"


@dataclasses.dataclass(frozen=True)
class Layout:
    """What all the shards of an archive have in common."""

    num_envs: int
    roles: dict[str, str]  # The name of each field that has a meaning, such as "obs".
    leaves: tuple[Leaf, ...]
    flagless_episodes: bool  # The steps have neither flag, and `truncate` ends their episodes.

    @property
    def step_bytes(self) -> int:
        return sum(math.prod(leaf.shape) * np.dtype(leaf.dtype).itemsize for leaf in self.leaves)

    def check_same(self, other: "Layout", ours: str, theirs: str, fix: str) -> None:
        def facts(layout: Layout) -> list[str]:
            roles = (f"`{name}` as its {role}" for role, name in layout.roles.items())
            return [f"{layout.num_envs} envs", *map(str, layout.leaves), *roles]

        def only(layout: Layout, unlike: Layout) -> str:
            return ", ".join(f for f in facts(layout) if f not in facts(unlike)) or "no such field"

        if set(facts(self)) != set(facts(other)):
            raise ValueError(
                f"{ours} has {only(self, other)}, where {theirs} has {only(other, self)}. {fix}"
            )


class Rows(NamedTuple):
    """Steps with where they came from. Every array is led by `[N]`."""

    env: np.ndarray
    t: np.ndarray  # int64, so it does not wrap.
    episode: np.ndarray  # All 0 if the buffer knows no episodes.
    values: dict[Path, np.ndarray]

    @classmethod
    def by_env(cls, parts: list["Rows"]) -> "Rows":
        """`parts` as one, sorted by env and otherwise in their order."""
        env = np.concatenate([part.env for part in parts])
        order = np.argsort(env, kind="stable")
        return cls(
            env[order],
            np.concatenate([part.t for part in parts])[order],
            np.concatenate([part.episode for part in parts])[order],
            {
                path: np.concatenate([part.values[path] for part in parts])[order]
                for path in parts[0].values
            },
        )

    def select(self, which: np.ndarray) -> "Rows":
        values = {path: value[which] for path, value in self.values.items()}
        return Rows(self.env[which], self.t[which], self.episode[which], values)

    def run_ends(self) -> np.ndarray:
        """`[N]`, the rows that the env's next step does not follow."""
        ends = np.ones(len(self.t), bool)
        ends[:-1] = (np.diff(self.env) != 0) | (np.diff(self.t) != 1)
        return ends


def shard_path(directory: pathlib.Path, number: int) -> pathlib.Path:
    return directory / f"shard-{number:06d}.npz"


def shard_numbers(directory: pathlib.Path) -> list[int]:
    matches = (re.fullmatch(r"shard-(\d{6,})\.npz", name) for name in os.listdir(directory))
    return sorted(int(match[1]) for match in matches if match)


def _storable(dtype: np.dtype) -> np.dtype:
    """`.npy` has no name for bfloat16 and its like, so those are held as their bits."""
    return dtype if dtype.type.__module__ == "numpy" else np.dtype(f"u{dtype.itemsize}")


def _members(layout: Layout, rows: Rows) -> tuple[list[dict[str, Any]], dict[str, np.ndarray]]:
    """The manifest's entry for each leaf, and the arrays that those name."""
    groups: dict[Any, list[int]] = {}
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
        shared = archive_frames.shared(values)
        for position, i in enumerate(group):
            if shared is None:
                entries[i]["values"], arrays[f"values_{i}"] = f"values_{i}", values[position]
                continue
            frames, index = f"frames_{group[0]}", f"index_{i}"
            entries[i].update(values=frames, index=index, axis=shared.axis)
            arrays[frames], arrays[index] = shared.frames, shared.indices[position]
    return entries, arrays


def write_shard(path: pathlib.Path, layout: Layout, rows: Rows, cursor: np.ndarray) -> None:
    """Writes rows that are sorted by env. The file appears whole, or not at all."""
    if path.exists():
        raise FileExistsError(
            f"{path} was written by another `Archive` while this one was open. Give each its "
            "own directory, or close one before opening the next."
        )
    entries, arrays = _members(layout, rows)
    lengths = np.diff(np.flatnonzero(rows.run_ends()), prepend=-1)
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
    """An open shard."""

    def __init__(self, path: pathlib.Path, budget: Budget):
        self.path, self._budget = path, budget
        with reading(path):
            self._members = zipfile.ZipFile(path)
        try:
            self._entries, self.layout = self._manifest()
        except BaseException:
            self._members.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._members.close()

    def _manifest(self) -> tuple[list[dict[str, Any]], Layout]:
        with reading(self.path, KeyError, TypeError, json.JSONDecodeError):
            with self._members.open(_MANIFEST) as member:
                manifest = json.loads(member.read(_LARGEST_MANIFEST))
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
            layout = Layout(manifest["num_envs"], manifest["roles"], leaves, is_flagless)
            return manifest["leaves"], layout

    def array(self, name: str, budget: Budget | None = None) -> np.ndarray:
        with reading(self.path, KeyError), self._members.open(f"{name}.npy") as member:
            return read_npy(member, f"`{name}` in {self.path}", budget or self._budget)

    def rows(self, env: int | None = None) -> Rows:
        """Every step, or those of one env."""
        # What is stored is dropped after decoding, so only the result counts towards the total.
        passing = Budget(self._budget.limit)
        runs, episode = self.array("runs", passing), self.array("episode", passing)
        with reading(self.path, IndexError):
            lengths = runs[:, 2]
            if lengths.min(initial=1) < 1 or lengths.sum() != len(episode):
                raise Damaged("its runs don't add up to its steps")
            envs = np.repeat(runs[:, 0], lengths)
            t = np.repeat(runs[:, 1] - np.cumsum(lengths) + lengths, lengths) + np.arange(len(envs))
            which = np.arange(len(t)) if env is None else np.flatnonzero(envs == env)
            for leaf in self.layout.leaves:
                subject = f"`{show(leaf.path)}` in {self.path}"
                self._budget.spend(subject, (len(which), *leaf.shape), leaf.dtype)
            names = {entry["values"] for entry in self._entries}
            stored = {name: self.array(name, passing) for name in names}
            values = {}
            for leaf, entry in zip(self.layout.leaves, self._entries, strict=True):
                value, dtype = stored[entry["values"]], np.dtype(leaf.dtype)
                is_shared = "index" in entry
                index = self.array(entry["index"], passing)[which] if is_shared else which
                value = archive_frames.joined(value, index, entry.get("axis"))
                if value.shape[1:] != leaf.shape or value.dtype != _storable(dtype):
                    raise Damaged(f"it does not hold {leaf}")
                values[leaf.path] = value.view(dtype)
        return Rows(envs[which], t[which], episode[which], values)
