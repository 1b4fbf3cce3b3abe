"""Refuses data that contradicts its reading. Evidence never changes what is loaded."""

import re

import numpy as np

from jaxreplay._src.datasets.common import following, is_binary
from jaxreplay._src.datasets.loader.flags import ask_for_ends
from jaxreplay._src.datasets.loader.log import ENDS, Log
from jaxreplay._src.datasets.loader.names import FIELDS, FLAGS, may_mark_every_end, role_of


def _is_zero(log: Log, role: str) -> np.ndarray:
    """Returns a `[N]` mask of the rows in which a field is all zeros, or missing."""
    leaves = [x for x in log.table.under(role).values() if len(x) == len(log["cut"])]
    return ~np.any([log["cut"] & False, *(x.any(tuple(range(1, x.ndim))) for x in leaves)], 0)


def _stands_out(is_zero: np.ndarray, rows: np.ndarray) -> bool:
    """Whether zeros on all these `rows` would be a 1% chance, going by the other rows."""
    return not rows.all() and is_zero[~rows].mean() ** rows.sum() < 0.01


def _returning_ids(log: Log, ids: np.ndarray) -> None:
    cut, is_open, is_same = log["cut"], ~log[FLAGS], np.append(ids[1:] == ids[:-1], False)
    stops = np.flatnonzero(cut | ~is_same)
    runs = [*zip((np.cumsum(cut) - cut)[stops].tolist(), ids[stops].tolist(), strict=True)]
    returns = np.setdiff1d(stops, [*dict(zip(runs, stops, strict=True)).values()])
    is_one_id = is_open.all() and is_same[:-1].all()  # Each file may number its one episode 0.
    if is_open[returns].any() or ((cut & is_open & is_same).any() and not is_one_id):
        fix = "If episodes are interleaved, or go on across files, pass `format='rllib'`."
        log.doubt("episode", f"has an id that comes back. {fix}")


def _held_flag(log: Log, kind: str, others: np.ndarray) -> None:
    flag, shown = log[kind], log["boundary", "jump", "cut"]
    stays = flag & following(flag) & ~shown & (others | ~following(others))
    # Episodes of one step look the same, unless other ends show, or nearly all ends are like this.
    is_held = kind == "truncated" or (flag & shown & ~log["cut"]).any()
    is_held |= stays.sum() > flag.sum() / 2 or (flag == stays | np.roll(stays, 1)).all()
    if stays.any() and is_held and not flag[0] and log.surplus.max() < 2:
        whole = "If each file, group, dict or id is one episode, pass `format='robomimic'`."
        final = "If the last such row holds only a final observation, pass `format='ogbench'`."
        log.doubt(kind, f"stays set after row {stays.argmax()}. {whole} {final}")


def _second_flag(log: Log, kind: str | None) -> None:
    for key, x in log.table.columns.items():
        is_named = kind or re.search("done|termin|trunc|time_?out|finish", key.lower())
        is_known = role_of(key) or role_of(key.partition("/")[0]) in FIELDS
        if is_named and not is_known and x.size == len(log["cut"]) and is_binary(x) and x.std():
            new = {None: "done", "truncated": "terminated"}.get(kind, "truncated")
            fix = log.renaming(key, new)
            if kind and new == "truncated" and x.ravel()[log[kind]].all() and log[kind].any():
                new = "done"
                fix = log.options.renaming(log.names[kind], "terminated", {key: new})
            log.doubt("extra", f"looks like a flag. If it means {new}, pass {fix}.", key)


def _dummy_rows(log: Log, others: np.ndarray) -> None:
    first = np.roll(log[ENDS] & ~following(others) | others, 1)
    is_dummy = _is_zero(log, "action") & (_is_zero(log, "reward") | ("reward" in log.lagged))
    # DreamerV3, which lags only the reward, has the zeros in the final rows.
    is_unmasked = not is_dummy[others & log[*FLAGS, "boundary"]].all()
    if is_dummy[first].all() and (is_unmasked if log.lagged else _stands_out(is_dummy, first)):
        fix = "If a row has the action that led to it, pass `lagged=('action', 'reward')`."
        log.doubt("action", f"is zero in each episode's first row, as in `format='dreamer'`. {fix}")


def _reset_rows(log: Log, ends: np.ndarray) -> None:
    after, is_zero, lengths = np.roll(ends, 1), _is_zero(log, "reward"), log.lengths()[ends]
    if "jump" in log:  # A row that has the very first observation begins an episode.
        is_sign = not all((x[after] == x[0]).all() for x in log.table.under("obs").values())
    else:  # Sparse rewards are no sign, but time limits that come a row later than the first are.
        is_sign = {*lengths[1:]} == {lengths[0] + 1} and log["truncated"][ends].all()
        is_sign |= len(lengths) > 1 and not is_zero[0] and _stands_out(is_zero, after)
    if is_sign and is_zero[after].all() and not (log["jump"] & ends | log[FLAGS] & after).any():
        fix = "If those rows only reset the env, as Gymnasium's do, pass `autoreset=True`."
        log.doubt("reward", f"is 0 in the row after each episode's end. {fix}")


def verify_rows(log: Log, others: np.ndarray) -> None:
    """Checks the log, given the `[N]` mask of its rows that are not steps."""
    flags, cut = [kind for kind in FLAGS if kind in log], log["cut"]
    if "episode" in log.table.columns and len(cut):
        _returning_ids(log, log.table.columns["episode"])
    if log.names.get("is_last") == "valids" and (log["is_last"] & ~log[FLAGS]).any():
        raise ValueError("`valids` is 0 without a flag. Remove padding, or give it another name.")
    stops = np.flatnonzero(log["padding"] & ~following(log["padding"]) | cut)
    if len(stops) > cut.sum() and np.ptp(np.diff(stops, prepend=-1)):
        raise ValueError(f"`{log.names['padding']}` pads unevenly. Pass a dict for each episode.")
    for kind in flags:
        _held_flag(log, kind, others)
    is_lone = len(flags) == 1 and not ("terminated" in log and "boundary" in log)
    if is_lone or (log.options.ending and not flags):
        _second_flag(log, flags[0] if flags else None)
    if "action" in log.names.keys() - log.lagged and not ("jump" in log or log.surplus.any()):
        _dummy_rows(log, others)
    ends = log[FLAGS] & ~cut
    if "reward" in log.names and ends.any() and not others.any() and log.surplus.max() < 2:
        _reset_rows(log, ends)
    if "reward" not in log.lagged and not _is_zero(log, "reward")[others].all():
        fix = "leave out `autoreset`" if log.options.autoreset else "rename their marker to 'done'"
        lag = "If a row has the reward that came with its observation, pass `lagged='reward'`."
        log.doubt("reward", f"isn't 0 on rows that are not steps. {lag} If they are steps, {fix}.")


def verify_ends(log: Log, terminated: np.ndarray) -> None:
    """Checks a log of steps, given the `[T]` mask of those that it would terminate."""
    options, lengths, cut = log.options, log.lengths(), log["cut"]
    markers, marked = log.masks.keys() & {*FLAGS, "boundary"}, log[*FLAGS, "boundary"]
    if (name := log.names.get("terminated")) and "truncated" not in log and not options.ending:
        if markers == {"terminated"} and "jump" not in log and log.surplus.max() < 2 and len(cut):
            raise ask_for_ends(log, f"Only `{name}` marks ends, so time limits would not show.")
        *_, fewer, most = 0, 0, *np.unique(lengths[marked | log["jump"]], return_counts=True)[1]
        is_loose = may_mark_every_end(name) or name == log.names.get("discount")
        if is_loose and most > max(1, 2 * fewer) and terminated[lengths == lengths.max()].all():
            raise ask_for_ends(log, f"By `{name}`, many episodes terminate at the greatest length.")
    without = f"pass {log.renaming('next_obs', None)}."
    is_unmarked = log["jump"] & ~marked & ~cut & (lengths != options.limit)
    if is_unmarked.any() and markers and options.ending and terminated.any():
        fix = f"If a flag marks first rows, rename it to 'is_first'. If it is noise, {without}"
        log.doubt("next_obs", f"jumps at step {is_unmarked.argmax()}, where nothing ends. {fix}")
    goes_on = ~log[*FLAGS, "jump"][cut][:-1]
    if "jump" in log and options.limit and terminated.any() and goes_on.any() and goes_on.all():
        log.doubt("next_obs", "goes on into the next file. If episodes do, pass `format='rllib'`.")
    bootstraps = marked & ~terminated & ~log["cut", "has_final"]
    if "jump" in log and bootstraps.sum() > 1 and not log["jump"][bootstraps].any():
        log.doubt("next_obs", f"is the next episode's `obs` at all truncations. If so, {without}")
