"""Refuses data that contradicts its reading. Evidence never changes what is loaded."""

import re

import numpy as np

from jaxreplay._src.datasets.common import following, is_binary
from jaxreplay._src.datasets.loader.log import ENDS, Log
from jaxreplay._src.datasets.loader.names import FIELDS, FLAGS, may_mark_every_end, role_of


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
        fix = "If episodes interleave or span files, sort the rows, or pass `format='rllib'`."
        log.doubt("episode", f"has an id that comes back. {fix}")


def _held_flag(log: Log, kind: str, others: np.ndarray) -> None:
    flag, shown = log[kind], log["boundary", "jump", "cut"]
    stays = flag & following(flag) & ~shown & (others | ~following(others))
    # Episodes of one step look the same, unless other ends show, or nearly all ends are like this.
    is_held = kind == "truncated" or (flag & shown & ~log["cut"]).any()
    is_held |= stays.sum() > flag.sum() / 2 or (flag == stays | np.roll(stays, 1)).all()
    if stays.any() and is_held and (kind == "truncated" or ~flag.all()) and log.surplus.max() < 2:
        whole = "If each file, group, dict or id is one episode, pass `format='robomimic'`."
        final = "If the last such row holds only a final observation, pass `format='ogbench'`."
        log.doubt(kind, f"stays set after row {stays.argmax()}. {whole} {final}")


def _second_flag(log: Log, kind: str | None) -> None:
    first, is_alone = log[FLAGS], kind and not (kind == "terminated" and "boundary" in log)
    other = {None: "done", "truncated": "terminated"}.get(kind, "truncated")
    for key, x in log.table.columns.items():
        is_named = is_alone or re.search("done|termin|trunc|time_?out|limit|finish", key.lower())
        is_known = role_of(key) or role_of(key.partition("/")[0]) in FIELDS
        if is_named and not is_known and x.size == len(log["cut"]) and is_binary(x) and x.std():
            flag, fix = x.ravel() != 0, {key: "is_first" if x.flat[0] >= 2 * x.mean() else other}
            if kind and kind != "truncated" and flag[first].all() and first.any():
                fix = {log.names[kind]: "terminated", key: "done"}
            elif kind == "terminated" and first[flag].all():
                fix = {log.names[kind]: "done", **fix}
            advice = f"If it means {fix[key]}, pass {log.options.renaming(fix)}."
            log.doubt("extra", f"looks like a flag. {advice}", key)


def _dummy_rows(log: Log, others: np.ndarray) -> None:
    first = np.roll(log[ENDS] & ~following(others) | others, 1)
    final = log.masks.get("is_last", others)
    is_dummy = log.is_zero("action") & (log.is_zero("reward") | ("reward" in log.lagged))
    # DreamerV3 lags only the reward, and has its zeros in the final rows.
    is_sign = not is_dummy[final].all() if log.lagged else _stands_out(is_dummy, first)
    if "action" not in log.lagged and is_sign and is_dummy[first].all():
        fix = "If a row has the action that led to it, pass `lagged=('action', 'reward')`."
        log.doubt("action", f"is zero in each episode's first row, as in `format='dreamer'`. {fix}")
    if "action" in log.lagged and final.any() and not is_sign and not is_dummy[first].all():
        log.doubt("action", "is zero in last rows, and not first ones, as in `format='dreamerv3'`.")


def _reset_rows(log: Log, ends: np.ndarray) -> None:
    after, is_zero, lengths = np.roll(ends, 1), log.is_zero("reward"), log.lengths()[ends]
    # A row that has the very first observation begins an episode.
    obs, rows = log.table.under("obs").values(), np.flatnonzero(ends)
    starts = [all((x[(rows + n) % len(ends)] == x[0]).all() for x in obs) for n in (1, 2)]
    # Sparse rewards are no sign, but time limits that come a row later than the first are.
    is_late = {*lengths[1:] - 1} == {lengths[0]} and 2 < ends.sum() == sum(log["truncated"][ends])
    is_dense = not is_zero[0] and _stands_out(is_zero, after)
    is_sign = len(lengths) > 1 and (is_late or is_dense or starts == [False, True])
    is_sign |= "jump" in log and not starts[0] and ("reward" in log.names or len(lengths) > 1)
    if is_sign and is_zero[after].all() and not (log["jump"] & ends | log[FLAGS] & after).any():
        fix = "If those rows only reset the env, as Gymnasium's do, pass `autoreset=True`."
        fix += f" If they are steps, pass {log.renaming('next_obs', None)}." * ("jump" in log)
        log.doubt("reward", f"shows no step in the row after each episode's end. {fix}")


def verify_rows(log: Log, others: np.ndarray) -> None:
    """Checks the log, given the `[N]` mask of its rows that are not steps."""
    flags, cut = [kind for kind in FLAGS if kind in log], log["cut"]
    if "episode" in log.table.columns and len(cut):
        _returning_ids(log, log.table.columns["episode"])
    if log.names.get("is_last") == "valids" and (log["is_last"] & ~log[FLAGS]).any():
        raise ValueError("`valids` is 0 without a flag. Remove padding, or give it another name.")
    is_inner = log[*FLAGS, "is_last"] & ~cut & ~following(log["is_last"])
    if "padding" in log and "is_last" in log and is_inner.any():
        raise ValueError(f"`{log.names['padding']}` pads several episodes. Pass a dict for each.")
    if log.options.autoreset and (log["jump"] & following(others) & ~cut).any():
        raise ValueError("The row after an episode's end begins another. Leave out `autoreset`.")
    for kind in flags:
        _held_flag(log, kind, others)
    if len(flags) == 1 or (log.options.ending and not flags):
        _second_flag(log, flags[0] if flags else None)
    if "action" in log.names and not ("jump" in log or log.surplus.any()):
        _dummy_rows(log, others)
    if (ends := log[FLAGS] & ~cut).any() and not others.any() and log.surplus.max() < 2:
        _reset_rows(log, ends)
    if "reward" not in log.lagged and not log.is_zero("reward")[others].all():
        fix = "leave out `autoreset`" if log.options.autoreset else "rename their marker to 'done'"
        lag = "If a row has the reward that came with its observation, pass `lagged='reward'`."
        log.doubt("reward", f"isn't 0 on rows that are not steps. {lag} If they are steps, {fix}.")


def verify_ends(log: Log, terminated: np.ndarray) -> None:
    """Checks a log of steps, given the `[T]` mask of those that it would terminate."""
    options, lengths, cut = log.options, log.lengths(), log["cut"]
    markers, marked = log.masks.keys() & {*FLAGS, "boundary"}, log[*FLAGS, "boundary"]
    if (name := log.names.get("terminated")) and "truncated" not in log and not options.ending:
        if markers == {"terminated"} and "jump" not in log and log.surplus.max() < 2 and len(cut):
            raise log.ask_for_ends(f"Only `{name}` marks ends, so time limits would not show.")
        *_, fewer, most = 0, 0, *np.unique(lengths[marked | log["jump"]], return_counts=True)[1]
        is_loose = may_mark_every_end(name) or name == log.names.get("discount")
        if is_loose and most > max(1, 2 * fewer) and terminated[lengths == lengths.max()].all():
            raise log.ask_for_ends(f"By `{name}`, many episodes terminate at the greatest length.")
    without = f"pass {log.renaming('next_obs', None)}."
    is_unmarked = log["jump"] & ~marked & ~cut & (lengths != options.limit)
    if is_unmarked.any() and markers and options.ending and terminated.any():
        fix = f"If a flag marks first rows, rename it to 'is_first'. If it is noise, {without}"
        log.doubt("next_obs", f"jumps at step {is_unmarked.argmax()}, where nothing ends. {fix}")
    goes_on = ~log[*FLAGS, "jump"][cut][:-1]
    if options.limit and {"done", "jump"} <= log.masks.keys() and goes_on.any() and goes_on.all():
        log.doubt("next_obs", "goes on into the next file. If episodes do, pass `format='rllib'`.")
    bootstraps = marked & ~terminated & ~log["cut", "has_final"]
    if "jump" in log and bootstraps.sum() > 1 and not log["jump"][bootstraps].any():
        log.doubt("next_obs", f"is the next episode's `obs` at all truncations. If so, {without}")
