"""The pipeline: read containers into tables, apply a format, verify, and build the steps."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np

from jaxreplay._src.archive.npy import MAX_BYTES
from jaxreplay._src.base import PyTree
from jaxreplay._src.base.settings import one_of
from jaxreplay._src.datasets.loader import flags, rows, sources, verify
from jaxreplay._src.datasets.loader.formats import FORMATS, PLAIN
from jaxreplay._src.datasets.loader.log import Log, read_log
from jaxreplay._src.datasets.loader.options import Options


def steps_of(log: Log) -> dict[str, PyTree]:
    fields = {key.partition("/")[0] for key in log.table.columns} - {"obs", "episode"}
    if log.options.lagged and ("next_obs" in fields or log.lagged - fields - {*log.format.lagged}):
        raise ValueError(f"`lagged` may name only {sorted(fields)}, in data without `next_obs`.")
    rows.mark_ends(log)
    others, cut = rows.other_rows(log), log["cut"]
    verify.verify_rows(log, others)
    rows.keep_steps(log, others)
    verify.verify_ends(log, terminated := flags.terminations(log))
    return rows.build_steps(log, cut, np.flatnonzero(~others), terminated)


def log_of(source: object, options: Options) -> Log:
    name, reader = one_of("format", options.format, (None, *FORMATS)), sources.Reader(options)
    tables = reader.read(source)
    fits = [each for each in FORMATS.values() if not name and all(map(each.signature, tables))]
    format = FORMATS[name] if name else fits[0] if len(fits) == 1 else PLAIN
    tables = [table.without(format.ignored) for table in tables]
    tables = [*format.arrange(tables, options)]
    for key in (key for table in tables for key in reader.pickled if key in table.columns):
        raise reader.pickled[key]
    log = read_log(tables, format, options)
    if left_out := ", ".join(f"`{key}` ({holds})" for key, holds in options.left_out.items()):
        advice = "Only numbers for each step are loaded. To skip a field, rename it to None."
        warnings.warn(f"Left out {left_out:.1000}. {advice}", stacklevel=3)
    return log


def load(
    source: object,
    *,
    format: str | None = None,
    rename: Mapping[str, str | None] | None = None,
    ends: Literal["terminated", "truncated"] | None = None,
    time_limit: int | None = None,
    lagged: str | Sequence[str] = (),
    next_obs: bool = True,
    autoreset: bool = False,
    max_bytes: float = MAX_BYTES,
) -> dict[str, PyTree]:
    """Loads logged steps by one library's convention, and refuses data that contradicts it.

    Args:
      source: a dict of arrays, a DataFrame, an Arrow table, or an `.npz`, HDF5, Parquet or Arrow
        file; a list or a folder of those; or a list with a dict for each step.
      format: the library that wrote it, such as `"rlds"`. By default its signature tells, if any.
      rename: maps names to new names, or to None to leave a field out.
      ends: whether all episodes terminate or all are truncated, if the data doesn't say.
      time_limit: in place of `ends`, the length of the truncated episodes. Shorter ones terminate.
      lagged: the fields whose row `i` belongs to the step that led to observation `i`.
      next_obs: if false, no `next_obs` is made, and no step is dropped for lack of one.
      autoreset: if true, the row after each episode's end only resets the env, and is left out.
      max_bytes: the most memory that the files' arrays may take. The default is 16 GiB.

    Returns:
      A dict of `obs`, `next_obs`, the bool flags `terminated` and `truncated`, and the source's
      `action`, `reward` and other fields, all `[T, ...]`. An unfinished episode is truncated.
    """
    options = Options(format, rename, ends, time_limit, lagged, next_obs, autoreset, max_bytes)
    return steps_of(log_of(source, options))
