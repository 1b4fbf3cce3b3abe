"""Decides which episode ends are terminations, and which are truncations."""

import dataclasses
from typing import Literal

import numpy as np

from jaxreplay._src.datasets.markers import ENDS, Marks
from jaxreplay._src.datasets.names import FLAGS, NEXT, may_mark_every_end


@dataclasses.dataclass(frozen=True)
class Ending:
    """What the caller says about how episodes end. At most one of the two is given."""

    ends: Literal["terminated", "truncated"] | None = None
    time_limit: int | None = None

    @property
    def argument(self) -> str | None:
        """The name of the one that is given."""
        return "ends" if self.ends else "time_limit" if self.time_limit else None


def use_lone_discount(marks: Marks, ending: Ending, notes: list[str]) -> None:
    """Makes a zero discount the `terminated` flag, if no other field could mark those ends."""
    if "discount" not in marks.masks or marks.first_of("terminated", "done", "boundary"):
        return
    # A mask that is 1 - done is 0 at time limits too.
    name, is_zero = marks.names["discount"], marks.masks.pop("discount")
    is_zero = is_zero & ~marks.any_of("truncated")
    if "jump" in marks.masks and (num_inside := (is_zero & ~marks.any_of(*ENDS)).sum()):
        notes.append(
            f"`{name}` is 0 at {num_inside} steps whose observations show no reset, and each now "
            f"ends its episode. Pass `rename={{{name!r}: 'not_done'}}` to confirm that. If "
            f"`{name}` is not about terminations, give it another name with `rename=`."
        )
    if is_zero.any() or not ending.argument:
        marks.add("terminated", is_zero, name)


def cut_at_time_limit(marks: Marks, num_rows: int) -> None:
    """Ends an episode once it has `num_rows` rows, unless the data would have shown that end."""
    if marks.tells_kinds():
        return
    masks = marks.masks
    if not marks.any_of("truncated").any():
        masks.pop("truncated", None)  # It may never have been filled in.
    unflagged = marks.any_of("truncated", "boundary")
    if "terminated" in masks:
        unflagged |= marks.any_of("done") & ~masks["terminated"]
    if "boundary" not in marks.names:
        # A file that stops just at a multiple of the limit may hold several episodes.
        unflagged &= marks.any_of("truncated", "done") | (marks.lengths() % num_rows != 0)
    # Where `next_obs` or a flag has marked an end, an episode that runs on contradicts the limit.
    shows_resets = "jump" in masks and marks.any_of(*FLAGS, "jump").any()
    if not (unflagged.any() or shows_resets):
        masks["cut"] = masks["cut"] | (marks.lengths() % num_rows == 0)


def _longest(marks: Marks) -> str:
    lengths = marks.lengths()[marks.any_of(*ENDS)]
    return (
        f"The longest episode has {lengths.max()} steps, and {(lengths == lengths.max()).sum()} "
        f"of the {len(lengths)} episodes have that length."
    )


_CHOICES = (
    "Pass `ends='terminated'` if none hit one, `ends='truncated'` if all did, or `time_limit=N` "
    "if those of N steps did."
)


def _no_effect(ending: Ending, reason: str) -> str:
    return f"`{ending.argument}` has no effect, since {reason}. Leave it out."


def _overlong(marks: Marks, time_limit: int | None) -> str | None:
    lengths = marks.lengths()
    if time_limit is None or lengths.max(initial=0) <= time_limit:
        return None
    return f"the episode that ends at row {lengths.argmax()} has {lengths.max()} steps"


def _as_told(marks: Marks, unclear: np.ndarray, ending: Ending) -> np.ndarray:
    """Returns which of the `unclear` ends are terminations, going by the caller's argument."""
    if ending.time_limit is None:
        return unclear & (ending.ends == "terminated")
    return unclear & (marks.lengths() < ending.time_limit)


def _zeros_at_ends(marks: Marks, notes: list[str]) -> np.ndarray:
    """Returns the episode ends whose discount is 0."""
    name, is_zero, last = marks.names["discount"], marks.masks["discount"], marks.any_of(*ENDS)
    if num_inside := (is_zero & ~last).sum():
        notes.append(
            f"`{name}` is 0 at {num_inside} steps inside episodes, where returns will not stop. "
            f"If those steps terminate, pass `rename={{{name!r}: 'not_done'}}`. If `{name}` is "
            "not about terminations, give it another name with `rename=`."
        )
    return is_zero & last


def _by_discount(marks: Marks, kind: str, ending: Ending, notes: list[str]) -> np.ndarray | None:
    """Returns the ends whose discount is 0, or None if the caller's argument is the better guide.

    `kind` is the mask that marks the ends.
    """
    name, is_zero, marked = marks.names["discount"], marks.masks["discount"], marks.masks[kind]
    terminated = _zeros_at_ends(marks, notes)
    if ending.argument:
        is_inside = (is_zero != terminated).any()
        if is_inside or terminated[marked].all() or not terminated[marked].any():
            return None
        if (_as_told(marks, marked, ending) != terminated).any():
            notes.append(_no_effect(ending, f"`{name}` says which episodes terminated"))
    elif kind in FLAGS and marked.any() and not is_zero.any():
        notes.append(
            f"`{name}` is never 0, so every end that `{marks.names[kind]}` marks is read as a "
            "truncation. Pass `ends='truncated'` to confirm that, or `ends='terminated'` if they "
            "are terminations."
        )
    return terminated


def _with_both_flags(marks: Marks, ending: Ending, notes: list[str]) -> np.ndarray:
    """Returns the terminations of data that has both `terminated` and `truncated`."""
    flag, truncated = marks.masks["terminated"], marks.masks["truncated"]
    name, other = marks.names["terminated"], marks.names["truncated"]
    if truncated.any() and flag[truncated].all():
        # Old Gym sets this key only if the episode did not terminate.
        if other.lower().endswith("timelimit.truncated"):
            flag = flag & ~truncated
        elif ending.argument and not marks.tells_kinds():
            return flag & ~truncated | _as_told(marks, truncated, ending)
        elif may_mark_every_end(name):
            notes.append(
                f"`{name}` is set wherever `{other}` is, so those steps count as terminated, and "
                f"don't bootstrap. If `{name}` marks every episode end, pass "
                f"`{_rename_to_done(marks)}`, and otherwise `rename={{{name!r}: 'terminated'}}`."
            )
    if ending.argument:
        notes.append(_no_effect(ending, f"`{other}` marks the time limits"))
    return flag


def _rename_to_done(marks: Marks) -> str:
    """Returns the argument that makes the `terminated` flag mark ends of either kind."""
    new_name = None if "done" in marks.standard else "done"
    return f"rename={{{marks.names['terminated']!r}: {new_name!r}}}"


def _beside_truncated(marks: Marks, ending: Ending, notes: list[str]) -> np.ndarray:
    """Returns the terminations of data that flags only its truncations."""
    name, goes_on = marks.names["truncated"], ~marks.masks["truncated"]
    terminated, unclear = marks.any_of("done") & goes_on, marks.any_of()
    if "discount" in marks.masks and "done" not in marks.masks:
        terminated = _zeros_at_ends(marks, notes) & goes_on
    elif "done" not in marks.masks:
        # Where a file stops, its last episode may be unfinished.
        ends = marks.any_of("boundary") & goes_on
        unclear = ends & marks.masks["cut"] & ~marks.any_of("is_last")
        terminated = ends & ~unclear
    if ending.argument and not unclear.any():
        notes.append(_no_effect(ending, f"`{name}` marks the time limits"))
    elif unclear.any() and not ending.argument:
        notes.append(
            f"{unclear.sum()} episodes stop where their data does, without `{name}` set, so they "
            "are read as unfinished. Pass `ends='truncated'` to confirm that, or "
            "`ends='terminated'` if they terminated."
        )
    return terminated | _as_told(marks, unclear, ending)


def _by_terminated_flag(marks: Marks, ending: Ending, notes: list[str]) -> np.ndarray:
    """Returns the terminations of data whose `terminated` flag may be set at time limits too."""
    name, flag = marks.names["terminated"], marks.masks["terminated"]
    unflagged = marks.any_of("done", "boundary") & ~flag
    if not ending.argument:
        return flag
    if overlong := _overlong(marks, ending.time_limit):
        notes.append(_no_effect(ending, overlong))
        return flag
    # One unflagged end at the limit shows that the flag is set only at true terminations.
    if (marks.lengths()[unflagged] == ending.time_limit).any():
        return flag
    if not (marks.tells_kinds() or (ending.ends and unflagged.any())):
        return _as_told(marks, flag, ending)
    if (_as_told(marks, flag | unflagged, ending) != flag).any():
        notes.append(
            _no_effect(ending, f"`{name}` says which episodes terminated")
            + f" If `{name}` is set at time limits too, keep it and add `{_rename_to_done(marks)}`."
        )
    return flag


def _terminations(marks: Marks, ending: Ending, notes: list[str]) -> np.ndarray:
    masks, names = marks.masks, marks.names
    if "truncated" in masks:
        read = _with_both_flags if "terminated" in masks else _beside_truncated
        return read(marks, ending, notes)
    kind = marks.first_of("terminated", "done", "boundary", "jump") or "cut"
    # Beside these, `_by_terminated_flag` warns of a time limit that doesn't fit.
    is_flag_enough = kind == "terminated" and (
        marks.first_of("done", "boundary") or names.get("jump", "").lower().startswith(NEXT)
    )
    if not is_flag_enough and (overlong := _overlong(marks, ending.time_limit)):
        raise ValueError(
            f"`time_limit` is {ending.time_limit}, but {overlong}. Pass the env's time limit."
        )
    unflagged = marks.any_of("done", "boundary") & ~marks.any_of("terminated", "cut")
    marks_every_end = kind != "terminated" or (
        may_mark_every_end(names[kind]) and not unflagged.any()
    )
    if "discount" in masks and marks_every_end:
        terminated = _by_discount(marks, kind, ending, notes)
        if terminated is not None:
            return terminated
    if kind == "terminated":
        return _by_terminated_flag(marks, ending, notes)
    unclear = marks.any_of() if kind == "cut" else masks[kind]
    if unclear.any() and not ending.argument:
        subject = f"`{names[kind]}`" if kind in names else "The source"
        doubt = (
            f"{subject} says where episodes end, but not whether they terminated or hit a time "
            "limit, after which values still bootstrap."
        )
        if marks.standard.get("done", marks.standard.get("episode", True)):
            raise ValueError(f"{doubt} {_CHOICES} {_longest(marks)}")
        # The standard fields show no end, and so nothing that terminated.
        notes.append(f"{doubt} They are read as truncations. {_CHOICES} {_longest(marks)}")
    return _as_told(marks, unclear, ending)


def _note_unflagged_ends(marks: Marks, notes: list[str]) -> None:
    """Notes the ends that only an extra field shows, in data that has both standard flags."""
    unflagged = marks.any_of("boundary") & ~marks.any_of(*FLAGS, "cut", "jump", "is_last")
    if marks.standard.keys() - {"done"} == {"terminated", "truncated"} and unflagged.any():
        name = marks.names["boundary"]
        notes.append(
            f"`{name}` ends {unflagged.sum()} episodes at steps that have neither flag, so they "
            f"are truncated there. If `{name}` is not about episodes, give it another name with "
            "`rename=`."
        )


def _note_jumps(marks: Marks, time_limit: int | None, notes: list[str]) -> None:
    unmarked = marks.any_of("jump") & ~marks.any_of(*FLAGS, "boundary", "cut")
    if time_limit is not None:
        unmarked &= marks.lengths() != time_limit
    if unmarked.any() and marks.first_of(*FLAGS, "boundary"):
        name = marks.names["jump"]
        notes.append(
            f"At {unmarked.sum()} of {len(unmarked)} steps, first at row {unmarked.argmax()}, "
            f"`{name}` differs from the following observation, but no episode end is marked. "
            "They are now truncated, so that no return crosses a reset. If the two differ for "
            f"another reason, such as noise, pass `rename={{{name!r}: None}}`."
        )


def _note_hidden_time_limits(
    marks: Marks, terminated: np.ndarray, may_hide_resets: bool, notes: list[str]
) -> None:
    """Notes the signs of time limits that the data records as terminations, or not at all."""
    kind = marks.first_of("terminated", "discount")
    if kind is None or "truncated" in marks.masks or not len(terminated):
        return
    name, is_as_flagged = marks.names[kind], (terminated == marks.masks[kind]).all()
    if may_hide_resets and is_as_flagged and not marks.first_of("done", "boundary"):
        advice = (
            f" If the flagged rows hold only final observations, as in OGBench, also pass "
            f"`rename={{{name!r}: 'is_last'}}`."
        )
        notes.append(
            f"Only `{name}` marks episode ends, and the data has no next observations. If an "
            "episode hit a time limit, the reset after it may be used as a next observation. "
            f"{_CHOICES} {_longest(marks)}{advice if may_mark_every_end(name) else ''}"
        )
        return
    # A time limit makes episodes pile up at the greatest length.
    lengths, ended = marks.lengths(), marks.any_of(*FLAGS, "boundary", "jump")
    counts = np.unique(lengths[ended], return_counts=True)[1].tolist() or [0]
    is_pile = counts[-1] > 2 * counts[-2] if len(counts) > 1 else counts[-1] > 1
    is_doubtful = kind == "discount" or may_mark_every_end(name)
    if is_doubtful and is_pile and terminated[ended & (lengths == lengths[ended].max())].all():
        notes.append(
            f"According to `{name}`, the longest episodes all terminated, but they may have hit a "
            f"time limit, after which values still bootstrap. {_CHOICES} {_longest(marks)}"
        )


def episode_flags(
    marks: Marks, ending: Ending, may_hide_resets: bool, notes: list[str]
) -> dict[str, np.ndarray]:
    """Returns `terminated` and `truncated` as bool arrays of shape `[T]`.

    The last step always ends its episode, so that steps added later don't continue it.

    Args:
      marks: the marks of the steps.
      ending: the caller's arguments.
      may_hide_resets: whether the observations would look the same if an end were unmarked.
      notes: warnings for the caller are appended to this.
    """
    terminated = _terminations(marks, ending, notes)
    _note_jumps(marks, ending.time_limit, notes)
    _note_unflagged_ends(marks, notes)
    if not ending.argument:
        _note_hidden_time_limits(marks, terminated, may_hide_resets, notes)
    truncated = marks.any_of("truncated") | marks.any_of(*ENDS) & ~terminated
    return {"terminated": terminated, "truncated": truncated}
