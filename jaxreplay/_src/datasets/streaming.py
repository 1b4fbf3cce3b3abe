"""Reads data that is larger than memory, shard by shard."""

import collections
import concurrent.futures
import functools
import inspect
import pathlib
from collections.abc import Callable, Generator, Iterable
from typing import Literal

import numpy as np

from jaxreplay._src.archive import shard
from jaxreplay._src.base import PathLike, PyTree
from jaxreplay._src.base.settings import boolean, one_of, whole_number
from jaxreplay._src.datasets.archives import check_consecutive, load_archive
from jaxreplay._src.datasets.common import existing_directory, format_numbers
from jaxreplay._src.datasets.dopamine import load_dopamine, load_log, log_files
from jaxreplay._src.datasets.loader.containers.files import data_files
from jaxreplay._src.datasets.loader.load import load, log_of, steps_of
from jaxreplay._src.datasets.loader.log import Log
from jaxreplay._src.datasets.loader.names import FLAGS
from jaxreplay._src.datasets.loader.options import Options


def _positions(order: str, size: int, count: int, rng: np.random.Generator) -> np.ndarray:
    """Returns `count` indices into a list of `size` shards, in the order to read them."""
    if order == "sequential":
        return np.arange(count) % size
    if order == "random":
        return np.concatenate([rng.permutation(size) for _ in range(-(-count // size))])[:count]
    if order == "stratified":
        # Full passes come first, and only the remainder is stratified, so that no shard is drawn
        # twice before all have been drawn.
        parts = np.array_split(np.arange(size), count % size) if count % size else []
        drawn = np.array([rng.choice(part) for part in parts], int)
        passes = [rng.permutation(size) for _ in range(count // size)]
        return np.concatenate([*passes, rng.permutation(drawn)])
    weights = 1 / np.arange(1, size + 1)
    return rng.choice(size, count, p=weights / weights.sum())


def _check_stands_alone(log: Log, file: pathlib.Path, is_last: bool) -> None:
    """Refuses a file whose reading depends on a neighbour, which only `load` would see."""
    limit, is_flagged = log.options.limit, log[FLAGS][-1:].any()
    if log.options.autoreset and is_flagged and not is_last:
        raise ValueError(f"The file after {file} may begin with a reset row. Use `datasets.load`.")
    has_ids = "episode" in log.table.columns
    stops_midway = limit and not (is_flagged or is_last) and (log.lengths()[-1:] % limit).any()
    may_go_on = stops_midway and (has_ids or "next_obs" in log.names) and not log.format.is_whole
    is_joined = has_ids and log.table.name is None  # Its format joins files by their ids.
    if limit and "done" in log and "truncated" not in log and (may_go_on or is_joined):
        raise ValueError(
            f"An episode of {file} may go on in another file, so its length is unknown. Pass "
            "`time_limit` to `datasets.load`, with the whole folder."
        )


def _loader(directory: pathlib.Path) -> tuple[Callable[..., PyTree], list[int]]:
    """Returns the loader for the files in `directory`, and the numbers of their shards."""
    archived, logged = shard.numbers(directory), log_files(directory)
    if archived and logged:
        raise ValueError(f"{directory} holds both an archive and Dopamine's logs. Separate them.")
    if archived:
        return load_archive, archived
    if logged:  # The directory is listed once, and not for each log.
        return functools.wraps(load_dopamine)(functools.partial(load_log, logged)), sorted(logged)
    videos: dict[str, str] = {}
    if not (files := data_files(directory, videos)):
        raise FileNotFoundError(
            f"{directory} holds neither an archive's shards nor Dopamine's logs nor .npz, HDF5, "
            "Parquet or Arrow files. Pass the directory that the files themselves are in."
        )

    @functools.wraps(load)  # So that its options are checked against those of `load`.
    def load_file(_: pathlib.Path, number: int, **options: PyTree) -> PyTree:
        checked = Options(**options)
        checked.left_out |= videos
        videos.clear()  # One warning is enough.
        log = log_of([files[number]], checked)
        if len(files) > 1:
            _check_stands_alone(log, files[number], is_last=number == len(files) - 1)
        return steps_of(log)

    return load_file, list(range(len(files)))


def _read_ahead(
    read: Callable[[int], PyTree], numbers: list[int], ahead: int, progress: bool
) -> Generator[PyTree, None, None]:
    from tqdm.auto import tqdm  # In a notebook this loads the widgets, which is slow.

    pool = concurrent.futures.ThreadPoolExecutor(1, "jaxreplay-stream")
    reads = collections.deque(pool.submit(read, number) for number in numbers[:ahead])

    def next_shard(i: int) -> PyTree:
        reads.extend(pool.submit(read, number) for number in numbers[i + ahead : i + ahead + 1])
        return reads.popleft().result()

    try:
        with tqdm(total=len(numbers), unit="shard", disable=not progress) as bar:
            for i in range(len(numbers)):
                yield next_shard(i)  # A local variable would keep the shard in memory.
                bar.update()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def stream(
    directory: PathLike,
    *,
    shards: int | Iterable[int] | None = None,
    order: Literal["sequential", "random", "stratified", "early"] = "sequential",
    count: int | None = None,
    seed: int = 0,
    read_ahead: int = 1,
    progress: bool = True,
    **options: object,
) -> Generator[PyTree, None, None]:
    """Reads an archive, Dopamine's logs or a folder of episode files, one shard at a time.

    At most `read_ahead` shards are in memory, besides the one being yielded and any that you
    still refer to.

    Args:
      directory: the directory of the archive, the logs or the files. Each data file in or below a
        folder is one shard, numbered from 0 in the order in which `load` reads them.
      shards: the shard numbers or Dopamine suffixes to read, or a single one. By default all are
        read, oldest first, and an archive that lacks one between two others is refused.
      order: `"sequential"` cycles through the shards in order, and `"random"` shuffles each pass.
        `"stratified"` splits them into `count` equal groups and draws one from each, in random
        order. `"early"` draws with replacement, the `k`-th shard in proportion to `1 / k`.
      count: how many shards to yield. The default is the number of shards.
      seed: the seed of the random orders.
      read_ahead: how many shards a background thread reads in advance.
      progress: whether to show a progress bar.
      **options: keyword arguments for the loader, such as `stack_size`, `example` or `lagged`.

    Yields:
      The steps of one shard, with leading shape `[T]`, as `load_archive`, `load_dopamine` or `load`
      returns them. Episodes that are still open at the end of a shard are marked as truncated,
      and a step whose next observation is in the next file is dropped.
    """
    directory = existing_directory(directory)
    loader, numbers = _loader(directory)
    parameters = inspect.signature(loader).parameters.values()
    known = [p.name for p in parameters if p.kind is p.KEYWORD_ONLY]
    if unknown := options.keys() - set(known):
        raise TypeError(
            f"`{min(unknown)}` is an option of neither `stream` nor `{loader.__name__}`, which "
            f"takes {', '.join(known)}."
        )
    if shards is not None:
        chosen = shards if isinstance(shards, Iterable) else [shards]
        chosen = [whole_number("shards", number, minimum=0) for number in chosen]
        if not chosen or not set(chosen) <= set(numbers):
            raise ValueError(
                f"`shards` must name shards in {directory} ({format_numbers(numbers)}), got "
                f"{chosen!r:.80}."
            )
        numbers = chosen
    elif loader is load_archive:
        check_consecutive(directory, numbers)
    positions = _positions(
        one_of("order", order, ("sequential", "random", "stratified", "early")),
        len(numbers),
        len(numbers) if count is None else whole_number("count", count),
        np.random.default_rng(whole_number("seed", seed, minimum=0)),
    )
    return _read_ahead(
        functools.partial(loader, directory, **options),
        [numbers[i] for i in positions],
        whole_number("read_ahead", read_ahead, minimum=0),
        boolean("progress", progress),
    )
