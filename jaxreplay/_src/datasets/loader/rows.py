"""Accounts for each row of a log: as a step, or as a final observation, a reset or padding."""

import numpy as np

from jaxreplay._src.base import PyTree
from jaxreplay._src.datasets.common import drop_steps_without_next_obs, following, nested
from jaxreplay._src.datasets.loader.log import ENDS, Log
from jaxreplay._src.datasets.loader.names import FLAGS, may_mark_every_end


def _jumps(obs: np.ndarray, next_obs: np.ndarray) -> np.ndarray:
    """Returns a `[N]` mask of the rows whose `next_obs` differs from the following `obs`."""
    jumps, block = np.zeros(len(obs), bool), max(1, 2**22 // max(obs[:1].size, 1))
    # One of the two may have been saved with less precision, or passed through float32.
    dtype = min(obs.dtype, next_obs.dtype, key=lambda dtype: dtype.itemsize)
    for rows in (slice(i, i + block) for i in range(0, len(obs) - 1, block)):
        one, other = (x[rows].astype(dtype, copy=False) for x in (obs[1:], next_obs[:-1]))
        differs, tolerance = one != other, 2.0**-23 * (dtype == np.float64)
        differs[differs] = ~np.isclose(one[differs], other[differs], tolerance, 0, equal_nan=True)
        jumps[:-1][rows] = differs.any(tuple(range(1, differs.ndim)))
    return jumps


def mark_ends(log: Log) -> None:
    """Adds the ends that the observations, the tables and the time limit imply."""
    cut, limit = log["cut"], log.options.limit
    for key, after in log.table.under("next_obs").items():
        log.add("jump", _jumps(log.table.columns[f"obs{key}"], after))
    if "padding" in log:  # Without `next_obs`, the last filled row is a final observation.
        is_last = log["padding", "cut"] | following(log["padding"])
        log.add("jump" if "jump" in log else "is_last", is_last, log.names["padding"])
    # Tables that hold several episodes are pieces of a log, and may stop anywhere.
    are_pieces = ((log["boundary"] | log[FLAGS] & ~following(cut)) & ~cut).any()
    if "is_last" in log:
        log.add("boundary", log["is_last"], log.names["is_last"])
    elif log.format.is_whole or (log.table.name and not are_pieces):
        log.add("boundary", cut, "the source" if log.format.is_whole else None)
    if "discount" in log and not log.masks.keys() & {"terminated", "done", "boundary", "jump"}:
        log.add("terminated", log["discount"] & ~log["truncated"], log.names["discount"])
    for flag in log.masks.keys() & FLAGS if log.format.holds_flags and "boundary" in log else ():
        log.masks[flag] &= log["boundary", "jump", "cut"]
    # The time limit splits episodes only if the data would not have shown those ends.
    if limit and not (log.options.autoreset or "boundary" in log.names):
        lengths, flagged, name = log.lengths(), log[*FLAGS, "jump"], log.names.get("terminated", "")
        at_limit = lengths % (limit + (bool(log.lagged) and not log.surplus.any())) == 0
        shown = log["truncated"] | log["boundary"] & ~at_limit | flagged & ("jump" in log)
        shown |= log["done"] & ~log.masks.get("terminated", flagged)
        # One row too many could be a final observation or a reset, and not an episode of one step.
        if lengths.max(initial=0) == limit + 1 and not (log.lagged or log.surplus.max() > 1):
            over = flagged & (lengths > limit)
            shown |= over & (may_mark_every_end(name) or over.sum() > 1 or flagged.sum() == 1)
        log.add("limit", at_limit & ~shown.any())


def other_rows(log: Log) -> np.ndarray:
    """Returns a `[N]` mask of the rows that are not steps."""
    flagged, marked, cut = log[FLAGS], log[*FLAGS, "boundary"], log["cut"]
    if log.options.autoreset:  # The next table may be another env's, and then begins with a step.
        is_apart = cut & (log["jump"] | ~following(log.is_zero("reward")))
        return np.append(False, flagged & ~is_apart)[:-1]
    if "jump" in log or log.surplus.any():
        return log["padding"]
    if log.lagged:  # A flag just before a known last row is on the episode's last step.
        return log["boundary", "cut"] | log[ENDS] & ~following(log["boundary"])
    if log.format.final_rows and "is_last" not in log:
        return flagged & (cut | ~following(flagged))
    is_one_over = log.options.limit and (log.lengths()[marked] == log.options.limit + 1).all()
    return log.masks.get("is_last", marked & bool(is_one_over))


def keep_steps(log: Log, others: np.ndarray) -> None:
    """Drops the other rows from the masks. A final row's marks go to the step before it."""
    has_final = following(others) & ~log["cut"] & (log.options.autoreset | ~log["boundary"])
    masks = {kind: mask | has_final & following(mask) for kind, mask in log.masks.items()}
    if "discount" in log and others.any():
        if log.lagged & {"reward", log.names["discount"]}:
            masks["discount"] = following(log["discount"])
        elif (log["discount"] == others).all():  # Zeros on all final rows are dummies, as in RLDS.
            del masks["discount"]
        elif log["discount"][others].all():
            masks["discount"] = log["discount"]
    log.masks = {kind: mask[~others] for kind, mask in (masks | {"has_final": has_final}).items()}


def build_steps(log: Log, cut: np.ndarray, rows: np.ndarray, terminated: np.ndarray) -> PyTree:
    """`cut` marks each table's last row, and `rows` are the rows of the log's `[T]` steps."""
    last, table = log[ENDS], np.cumsum(cut) - cut
    flags = {"terminated": terminated, "truncated": log["truncated"] | last & ~terminated}
    # The rows after which `obs` has a row of its own: each episode's last, or only the table's.
    counts, has_extra = np.bincount(table[rows[last]], minlength=len(log.surplus)), cut.copy()
    has_extra[rows[last & (log.surplus == counts)[table[rows]] & (len(rows) == len(cut))]] = True
    has_extra &= log.surplus[table] > 0
    for i in np.flatnonzero(np.bincount(table, has_extra) != log.surplus[: cut.sum()]):
        size, fix = (table == i).sum(), "It may have one more after each episode, or at the end."
        found = f"`obs` has {size + log.surplus[i]} rows for {size} steps in {counts[i]} episodes"
        raise ValueError(f"In {log.table_names[i] or 'the data'}: {found}. {fix}")
    obs_rows = rows + (np.cumsum(has_extra) - has_extra)[rows]
    has_next = ~last | has_extra[rows] | log["has_final"] | ("jump" in log)
    if log.lagged and not has_next.all():
        raise ValueError("`lagged` needs each episode's final observation. Add those rows.")
    kept = drop_steps_without_next_obs(has_next | (not log.options.next_obs), flags)
    rows, obs_rows, next_rows = rows[kept], obs_rows[kept], (obs_rows + has_next)[kept]
    steps, columns = {name: flag[kept] for name, flag in flags.items()}, log.table.columns
    is_rewarded = np.any(columns.get("reward", 0) > 0)
    while columns:  # One at a time, to free each as it is done with.
        values = columns.pop(key := next(iter(columns)))
        top = key.partition("/")[0]
        if top == "obs" and log.options.next_obs and "jump" not in log:
            steps[f"next_{key}"] = values[next_rows]
        if top in log.lagged and len(values) == len(cut) + log.surplus.sum():
            steps[key] = values[next_rows]
        elif top in log.lagged or len(values) not in (len(cut), len(cut) + log.surplus.sum()):
            raise ValueError(f"`{key}` needs a row for each observation. Rename it to None.")
        elif key != "episode" and (top != "next_obs" or log.options.next_obs):
            picked = rows if len(values) == len(cut) else obs_rows
            steps[key] = values if len(picked) == len(values) else values[picked]
    if (reward := steps.get("reward")) is not None:
        if is_rewarded and not (np.any(reward > 0) or (log.format.ends and log.options.ending)):
            fix = "`ends='terminated'`" if log.format.ends else log.renaming("is_last", "done")
            log.doubt("return", f"is only in last rows. If they are steps, pass {fix}.", "reward")
        reward = reward[:, 0] if reward.shape[1:] == (1,) else reward
        steps["reward"] = reward.astype(np.float32) if reward.dtype.kind in "biu" else reward
    return nested({(*key.split("/"),): values for key, values in steps.items()})
