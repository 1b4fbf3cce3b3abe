"""Decides which ends are terminations, from the masks of a log's steps and from the arguments."""

import numpy as np

from jaxreplay._src.datasets.loader.log import ENDS, Log
from jaxreplay._src.datasets.loader.names import FLAGS, may_mark_every_end


def _use_discount(log: Log) -> None:
    """Makes a zero discount the `terminated` flag, unless the flags tell the kinds of end apart."""
    is_zero, unflagged = log["discount"], log["done", "boundary"] & ~log["terminated", "cut"]
    is_loose = may_mark_every_end(log.names.get("terminated", ""))
    if is_loose and not ("truncated" in log or unflagged.any()):
        log.add("done", log.masks.pop("terminated"), log.names.pop("terminated"))
    if "terminated" in log or ("done" in log and "truncated" in log):
        return
    if (is_zero & ~log[ENDS]).any():
        fix = f"If they end there, pass {log.renaming('discount', 'not_done')}."
        log.doubt("discount", f"is 0 inside episodes, as in `format='ogbench'`. {fix}")
        is_zero &= log[ENDS]
    if is_zero.any() or not (log.options.ending or log["done"].any()):
        log.add("terminated", is_zero & ~log["truncated"], log.names["discount"])


def _as_flagged(log: Log) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ends that terminate according to the data, and those that it doesn't settle."""
    flag, truncated, name = log["terminated"], log["truncated"], log.names.get("terminated", "")
    marked = log["done"] if "done" in log else log["boundary"]
    if not name and "truncated" not in log:
        return flag, marked if "done" in log or "boundary" in log else log["jump"] & ~log["cut"]
    if not name:  # The other ends terminate, but a table may just stop.
        is_unclear = marked & ~truncated & log["cut"] & ~log["done", "is_last"]
        return marked & ~truncated & ~is_unclear, is_unclear
    # Old Gym sets `TimeLimit.truncated` only if the episode did not terminate.
    is_exclusive = log.names.get("truncated", "").lower().endswith("timelimit.truncated")
    covers = may_mark_every_end(name) and truncated.any() and flag[truncated].all()
    if covers and not (is_exclusive or log.options.ending):
        done = log.renaming(name, None if "done" in log else "done")
        fix = f"If it marks every end, pass {done}, and if not, {log.renaming(name, 'terminated')}."
        raise ValueError(f"`{name}` is set wherever `{log.names['truncated']}` is. {fix}")
    return flag & ~truncated if covers or is_exclusive else flag, flag & False


def terminations(log: Log) -> np.ndarray:
    """Returns a `[T]` mask of the steps that terminate. The other ends are truncations."""
    ending, ends, limit = log.options.ending, log.options.ends, log.options.limit
    if (limit or (ends and "terminated" not in log)) and not log["truncated"].any():
        log.masks.pop("truncated", None)  # It may never have been filled in.
    if "discount" in log:
        _use_discount(log)
    if not (ending or log.format.ends or log.masks.keys() & {*FLAGS, "boundary"}):
        fix = "Name one with `rename={'your_name': 'terminated'}` (or 'truncated' or 'done'), or"
        fix += " pass `ends='truncated'` if no episode terminates."
        raise ValueError(f"Nothing marks episodes' ends in {[*log.table.columns]!s:.400}. {fix}")
    (terminated, unclear), lengths = _as_flagged(log), log.lengths()
    if unclear.any() and not (ending or log.format.ends):
        name = log.names.get("done", log.names.get("boundary", "the source"))
        raise log.ask_for_ends(f"`{name}` says where episodes end, but not how.")
    if limit and lengths.max(initial=0) > limit:
        found = f"the episode that ends at step {lengths.argmax()} has {lengths.max()} steps"
        fix = "`autoreset=True` for reset rows, or `format='ogbench'` for flagged final rows"
        raise ValueError(f"`time_limit` is {limit}, but {found}. Pass the env's limit, {fix}.")
    is_short = (lengths < limit) & ~log["midway"][np.arange(len(lengths)) + 1 - lengths]
    as_told = is_short | (ends == "terminated")
    # The argument decides, unless the flags show that they tell the kinds of end apart.
    others = log["done", "boundary"] & ~(terminated | unclear) | log["truncated"]
    if not ending or (limit and others[lengths == limit].any()):
        return terminated | unclear & as_told
    is_overruled = (terminated & ~as_told | others & ~log["cut"] & (ends == "terminated")).any()
    if is_overruled and terminated.any() and ("truncated" in log or (ends and others.any())):
        flags = " and ".join(f"`{log.names[kind]}`" for kind in FLAGS if kind in log)
        raise ValueError(f"`{ending}` contradicts {flags}. Leave it out, or rename them to None.")
    return (terminated | unclear) & as_told
