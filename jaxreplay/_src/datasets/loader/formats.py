"""Each library's convention: what a row is, what its flags mean, and how its files follow on."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np

from jaxreplay._src.datasets.common import following, is_numeric
from jaxreplay._src.datasets.loader.names import FIELDS, FLAGS, role_of
from jaxreplay._src.datasets.loader.options import Options
from jaxreplay._src.datasets.loader.tables import Table, join

_CHUNK = r"\w+-(?P<id>\w+)-(?P<successor>\w+)-(?P<length>\d+)"  # DreamerV3's file names.


class Format(NamedTuple):
    signature: Callable[[Table], bool] = lambda table: False  # Whether no other format fits.
    # Puts the rows in time order, and names the columns that `names.py` doesn't know.
    arrange: Callable[[list[Table], Options], Iterable[Table]] = lambda tables, options: tables
    is_whole: bool = False  # A table's last episode is finished.
    holds_flags: bool = False  # Flags may be set while an episode goes on. Its last row's count.
    roles: Mapping[str, str] = {}  # From the role that a name has elsewhere to the one it has here.
    lagged: tuple[str, ...] = ()
    ignored: str = ""  # A pattern for the columns that are of no use.
    final_rows: bool = False  # Without `next_obs`, the last flagged row is not a step.
    ends: str | None = None  # What the ends are, unless the data or the caller says.
    doubts: tuple[str, ...] = ()  # Roles in which signs of another convention are refused.


def _has(patterns: str) -> Callable[[Table], bool]:
    """A signature: each pattern is a column's name, or after `@`, the table's group's or file's."""
    each = [re.compile(f"({pattern})(/.*)?").fullmatch for pattern in patterns.split()]
    return lambda t: all(any(map(fits, (*t.columns, f"@{t.group}", f"@{t.file}"))) for fits in each)


def _by_episode(tables: list[Table], options: Options) -> Iterator[Table]:
    """Joins the tables, and gathers the rows of each id, which envs and workers interleave."""
    # The reward and the flags outside `next` came with `obs`, so they are the previous step's.
    stale = [name for name in ("reward", *FLAGS) if f"next/{name}" in tables[0].columns]
    tables[:] = [table.without("|".join(stale)) for table in tables]
    # Without the caller's word, only `next_obs` would show two runs that use the same ids.
    if options.format or (tables[0].leaves("episode") and tables[0].leaves("next_obs")):
        filled = [table for table in tables if any(map(np.size, table.leaves("obs")))]
        tables = [join(filled or tables, options)._replace(name=None)]
    for table in tables:
        ids, flags = table.leaves("episode"), table.leaves(*FLAGS)
        if ids and all(x.ndim and x.size == len(x) == len(ids[0]) for x in (*ids, *flags)):
            order = np.argsort(ids[0].ravel(), kind="stable")
            # An id that comes back after its episode's end is another episode's.
            ordered, *flags = (x.ravel()[order] for x in (*ids, *flags))
            is_first = np.roll(np.any([ordered != np.roll(ordered, -1), *flags], 0), 1)
            firsts = order[np.maximum.accumulate(is_first * np.arange(len(order)))]
            table = table.take(order[np.argsort(firsts, kind="stable")], len(order))
        yield table


def _dreamer(tables: list[Table], options: Options) -> Iterator[Table]:
    """Every column that has no role, and isn't the agent's own, is an observation."""
    for table in tables:
        others = table.without(r"reset|id|stepid|logprob|(log_|(log|action|dyn|enc|dec)/).*")
        keys = [key for key in others.columns if not (role_of(key) or table.leaves("obs"))]
        yield table.renamed({key: f"obs/{key}" if len(keys) > 1 else "obs" for key in keys})


def _dreamerv3(tables: list[Table], options: Options) -> Iterator[Table]:
    """Joins each chunk to the successor in its file's name. Rows past its length are unwritten."""
    chunks = dict[str, tuple[int, str, Table]]()
    for table in _dreamer(tables, options):
        if not (name := re.fullmatch(_CHUNK, table.file)):
            if len(tables) > 1 and not np.all(table.columns.get("is_first", [1])[:1]):
                raise ValueError(f"{table.name} begins mid-episode. Pass the chunks' own files.")
            yield table
        elif (length := int(name["length"])) >= chunks.get(name["id"], [0])[0]:  # The latest copy.
            columns = {key: x[:length] for key, x in table.columns.items() if x.ndim}
            chunks[name["id"]] = length, name["successor"], table._replace(columns=columns)
    for key in sorted(chunks, key={successor for _, successor, _ in chunks.values()}.__contains__):
        chain = []
        while key in chunks:
            _, key, table = chunks.pop(key)
            chain.append(table)
        yield from [join(chain, options)] if chain else []


def _lerobot(tables: list[Table], options: Options) -> Iterator[Table]:
    for table in tables:
        frames, ids = (np.ravel(table.columns.get(f"{x}_index", ())) for x in ("frame", "episode"))
        if len(frames) == len(ids) and (np.diff(frames) != 1)[ids[1:] == ids[:-1]].any():
            raise ValueError("`frame_index` skips. Sort the rows by `index`, or rename it to None.")
        numeric = [key for key, x in table.columns.items() if is_numeric(x)]
        keys = [k for k in numeric if k.startswith("observation.") and not table.leaves("obs")]
        yield table.renamed({key: "/".join(["obs", *key.split(".")[1:]]) for key in keys})


def _tianshou(tables: list[Table], options: Options) -> Iterator[Table]:
    """Unrolls the ring in `_meta`, or each of a vector buffer's rings, oldest row first."""
    for table in tables:
        ring = {key.lstrip("@"): x.ravel() for key, x in table.columns.items() if x.ndim < 2}
        table = table.without(r"(?!_meta/)([_@].*|options/.*|last_index|buffers|weight)")
        table = table.renamed({key: key.removeprefix("_meta/") for key in table.columns})
        capacity = max((len(x) for x in table.leaves("obs") if x.ndim), default=0)
        offsets, sizes = ring.get("_offset", [0]), ring.get("_lengths", ring.get("_size", [-1]))
        cursors = ring["last_index"] + 1 - offsets if "last_index" in ring else sizes
        if "_lengths" not in ring:
            cursors = ring.get("_insertion_idx", ring.get("_index", cursors))
        for offset, size, cursor in zip(offsets, sizes, cursors, strict=True):
            if not 0 <= offset <= offset + size <= capacity:
                raise ValueError("`_size` is missing or too large. Pass the file of `save_hdf5`.")
            rows = offset + np.roll(np.arange(size), -cursor)
            yield table.take(rows, capacity)._replace(name=None, begins_midway=0 < cursor < size)


def _imitation(tables: list[Table], options: Options) -> Iterator[Table]:
    """`terminal` is set at time limits too. Without `indices`, each row holds an episode."""
    is_done = all(np.all(table.columns.get("terminal")) for table in tables)
    for table in tables:
        flag = table.columns.get("terminal", np.empty(()))
        table = table.renamed({"terminal": "done" if is_done else "terminal"})
        rows = () if "indices" in table.columns or not flag.ndim else range(len(flag))
        episodes = [{key: np.asarray(x[i]) for key, x in table.columns.items()} for i in rows]
        yield from [Table(each, f"episode {i}") for i, each in enumerate(episodes)] or [table]


def _is_d3rlpy(table: Table) -> bool:
    flag, last = (np.ravel(table.columns.get(f"{x}terminals", 0)) != 0 for x in ("", "episode_"))
    return last.any() and len(flag) == len(last) and (last | following(flag))[flag].all()


def _is_maniskill(table: Table) -> bool:
    flags = [x.ravel() != 0 for x in table.leaves(*FLAGS)]  # In plain data they clear again.
    more = "" if all((x == np.sort(x)).all() for x in flags) else "env_states|success"
    is_named = _has(rf"@traj_\d+ actions terminated truncated {more}")(table)
    return is_named and all(x.shape[:1] == (flags[0].size + 1,) for x in table.leaves("obs"))


_is_ogbench = _has("observations terminals valids|masks valids|next_observations")
_is_baselines = _has("episode_starts episode_returns")
_is_lerobot = _has(r"episode_index (observation|next)\..+")
_is_dreamerv3 = _has(f"is_first is_last stepid|@\\d+T{_CHUNK}")
_DREAMER = Format(lagged=("action", "reward", "discount", "logprob"), doubts=("action",))
_DEMOS = Format(is_whole=True, holds_flags=True, doubts=("return",))

PLAIN = Format(doubts=(*FIELDS, *FLAGS, "discount", "extra"))
FORMATS = {
    # AntMaze sets `terminals` on every step at the goal, and D4RL's reader keeps them all.
    "d4rl": Format(_has("observations terminals timeouts"), doubts=(*FIELDS, "truncated")),
    "d3rlpy": Format(_is_d3rlpy, roles={"done": "episode_ends"}, holds_flags=True),
    "ogbench": Format(_is_ogbench, roles={"terminated": "done"}, final_rows=True, ends="truncated"),
    "robomimic": Format(_has(r"@data/demo_\d+ dones"), is_whole=True, holds_flags=True),
    "maniskill": Format(_is_maniskill, is_whole=True, holds_flags=True),
    "lerobot": _DEMOS._replace(signature=_is_lerobot, arrange=_lerobot, ends="truncated"),
    "rlds": Format(doubts=("action", "return")),  # Dreamer has the same names, so no signature.
    "dreamer": _DREAMER._replace(arrange=_dreamer, is_whole=True, ends="truncated"),
    "dreamerv3": Format(_is_dreamerv3, _dreamerv3, lagged=("reward",), doubts=("action",)),
    "torchrl": Format(_has("next/done|next/terminated|collector/traj_ids"), _by_episode),
    "rllib": Format(_has("eps_id new_obs"), _by_episode),
    "tianshou": Format(_has("_meta"), _tianshou),
    "imitation": Format(_has("acts terminal indices|infos$"), _imitation, ignored="infos"),
    "stable-baselines": Format(_is_baselines, is_whole=True, ignored="episode_returns"),
}
