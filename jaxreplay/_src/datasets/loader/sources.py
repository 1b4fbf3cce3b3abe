"""Reads whatever `load` is given into tables, under the caller's names."""

import contextlib
import difflib
import os
import pathlib
import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from jaxreplay._src.archive.npy import Pickled, reading
from jaxreplay._src.datasets.common import Listing
from jaxreplay._src.datasets.loader.containers import arrow, files, values
from jaxreplay._src.datasets.loader.names import FIELDS, FLAGS, WRAPPERS, role_of
from jaxreplay._src.datasets.loader.options import Options
from jaxreplay._src.datasets.loader.tables import Table
from jaxreplay._src.host.progress import progress_bar

_IN_GROUP = re.compile(r"(?P<group>.*?\d)/(?P<field>.+)")  # Such as `data/demo_3/obs/arm`.
_SUFFIXED = re.compile(r"(?P<field>\D+)_(?P<group>\d+)(_(?P<member>\d+))?")  # Such as `actions_3`.
_WRAPPER = re.compile(f"^({'|'.join(WRAPPERS)}|_meta/)")
_NOT_STEPS = re.compile(r"@.*|(mask|meta|columns|num_episodes|version)(/.*)?")


def _are_steps(tables: list[Table], options: Options) -> bool:
    """Whether each dict of a list is one step, going by the shapes. Otherwise it is an episode."""
    shapes, *others = [[x.shape for x in table.leaves(*FIELDS)] for table in tables]
    obs, after, action, reward = map(tables[0].leaves, FIELDS)
    obs = obs or action  # A format may name the observations later.
    per_row = reward + tables[0].leaves(*FLAGS, "episode", "is_last", "episode_starts")
    if not obs or others.count(shapes) < len(others) or any(x.size > 1 for x in per_row):
        return False
    size, sample = len(np.atleast_1d(obs[0])), (action or obs)[0]
    fits = {size - shape[0] for shape in shapes if shape} <= {0, 0 if after else 1}
    if () in shapes or not fits:  # An episode with a scalar `reward` is refused further on.
        return not (fits and action and sample.ndim > 1 and len(sample) > 1)
    if after:  # Within an episode, each row's `next_obs` is the following `obs`.
        is_shifted = all(np.array_equal(a[1:], b[:-1]) for a, b in zip(obs, after, strict=False))
        return not is_shifted or all(map(np.array_equal, after, tables[:2][-1].leaves("obs")))
    is_vector = not reward and sample.ndim == 1 and sample.dtype.kind == "f"
    if others and (is_vector or size == 1) and not options.confirms("obs"):
        fix = "If they are steps, pass one dict of lists. Otherwise add `rename={'obs': 'obs'}`."
        raise ValueError(f"Each dict could be one step, or an episode of {size} rows. {fix}")
    return False


class Reader:
    """Reads columns under their new names. Those that are renamed to None are never read."""

    def __init__(self, options: Options):
        self._options, self._seen = options, {"obs", *filter(None, options.new_names.values())}
        self.pickled: dict[str, ValueError] = {}  # Raised unless the format has no use for the key.

    def read(self, source: Any) -> list[Table]:
        path, options = _path(source), self._options
        if path and path.is_dir() and not (source := files.data_files(path, options.left_out)):
            raise ValueError(f"{path} is a folder without .npz, HDF5, Parquet or Arrow files.")
        is_list = isinstance(source, list | tuple) and len(source) > 0
        sources, tables = source if is_list else [source], []
        are_dicts = is_list and all(isinstance(each, Mapping) for each in sources)
        size = sum(path.stat().st_size for path in map(_path, sources) if path)
        with progress_bar("Loading", size) as self._advance:
            for i, each in enumerate(sources):
                tables += self._open(each, str(_path(each) or f"episode {i}") if is_list else None)
                if are_dicts and not all(x.ndim for x in tables[0].leaves(*FIELDS)):
                    break  # A scalar shows that they are steps, so don't read them all twice.
            if are_dicts and not tables[0].group and _are_steps(tables, options):
                tables = [*self._split(values.list_values(source, options.budget), Table({}))]
        for old in options.new_names.keys() - self._seen:
            (close,) = difflib.get_close_matches(old, self._seen, n=1, cutoff=0)
            raise ValueError(f"`rename` names `{old}`, which is missing. Did you mean `{close}`?")
        return tables

    def _open(self, source: Any, name: str | None) -> list[Table]:
        budget, path = self._options.budget, _path(source)
        with contextlib.ExitStack() as stack:
            if isinstance(source, np.lib.npyio.NpzFile) and source.zip:
                stack.enter_context(reading(str(source.zip.filename)))
                listing = files.list_npz(source.zip, budget)  # NumPy might unpickle.
            elif path and not path.is_dir():
                listing = stack.enter_context(files.list_file(path, budget))
            elif isinstance(source, Mapping) or hasattr(source, "iterrows"):
                listing = values.list_values(source, budget)
            elif hasattr(source, "to_batches"):
                listing = arrow.list_columns(source.schema, source.column, budget)
            else:
                kinds = "a DataFrame, an Arrow table, a file, a folder, or a list of dicts or files"
                raise TypeError(f"`source` must be a dict, {kinds}, got {source!r:.60}.")
            self._bytes_per_column = path.stat().st_size // max(len(listing), 1) if path else 0
            return [*self._split(listing, Table({}, name, path.stem if path else ""))]

    def _new_key(self, key: str, listing: Listing) -> str | None:
        rename, short = self._options.new_names, _WRAPPER.sub("", key)
        for each in (key,) if short in listing else (key, short):
            prefixes = [each.rsplit("/", n)[0] for n in range(each.count("/") + 1)]
            self._seen.update(prefixes)
            for old in filter(rename.__contains__, prefixes):
                return key if (new := rename[old]) == old else new and new + each[len(old) :]
        return None if key.partition("/")[0] == "metadata" else key

    def _split(self, listing: Listing, table: Table) -> Iterator[Table]:
        """Yields `table` with its columns, or one table for each numbered episode in it."""
        keys = {key: new for key in listing if (new := self._new_key(key, listing))}
        tops = {role_of(_WRAPPER.sub("", new).partition("/")[0]) for new in keys.values()}
        groups, others = dict[str, Listing](), []
        # Beside observations or actions, numbered groups are something else, such as cameras.
        for key in () if tops & {"obs", "action"} else keys:
            suffixed = _SUFFIXED.fullmatch(key) if "num_episodes" in listing else None
            if match := _IN_GROUP.fullmatch(key) or suffixed:
                field = "/".join(x for k, x in match.groupdict().items() if x and k != "group")
                groups.setdefault(match["group"], {})[field] = listing[key]
            elif not _NOT_STEPS.fullmatch(key):
                others.append(key)
        for key in others if groups else ():
            if "obs" in map(role_of, key.split("/")):
                raise ValueError(f"Number the group of `{key}`, or rename that group to None.")
            self._options.left_out[key] = "part of no episode"
        for group in sorted(groups, key=files.numeric_order):
            name = f"`{group}`" + (f" of {table.name}" if table.name else "")
            yield from self._split(groups[group], Table({}, name, table.file, group))
        for key, new in () if groups else keys.items():
            if new in table.columns:
                raise ValueError(f"Two fields would be named `{new}`. Rename the other one too.")
            self._advance(self._bytes_per_column)
            try:
                table.columns[new] = listing[key]()
            except ValueError as error:
                advised = ValueError(f"{error} To leave it out, pass `rename={ {key: None} }`.")
                if not isinstance(error, Pickled):
                    raise (advised if type(error) is ValueError else error) from None
                table.columns[new], self.pickled[new] = np.empty(0, object), advised
        yield from () if groups else [table]


def _path(source: object) -> pathlib.Path | None:
    return pathlib.Path(source).expanduser() if isinstance(source, str | os.PathLike) else None
