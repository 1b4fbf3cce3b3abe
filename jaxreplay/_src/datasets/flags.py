"""Decides which episode ends are terminations, and which are truncations."""

import dataclasses
from typing import Literal

import numpy as np

from jaxreplay._src.datasets.markers import ENDS, Marks
from jaxreplay._src.datasets.names import FLAGS, may_mark_every_end


@dataclasses.dataclass(frozen=True)
class Ending:
    """What the caller says about how episodes end. At most one of the two is given."""

    ends: Literal["terminated", "truncated"] | None = None
    time_limit: int | None = None

    @property
    def argument(self) -> str | None:
        """The name of the one that is given."""
        return "ends" if self.ends else "time_limit" if self.time_limit else None


def use_lone_discount(marks: Marks, ending: Ending) -> None:
    """Makes a zero discount the `terminated` flag, if no other field could mark those ends."""
    if "discount" in marks.masks and not marks.first_of("terminated", "done", "boundary"):
        is_zero = marks.masks.pop("discount")
        if is_zero.any() or not ending.argument:
            marks.add("terminated", is_zero, marks.names["discount"])


def cut_at_time_limit(marks: Marks, num_rows: int) -> None:
    """Ends an episode once it has `num_rows` rows, unless the data would have shown that end."""
    masks = marks.masks
    marks_limits = "truncated" in masks or {"terminated", "done"} <= masks.keys()
    # Where `next_obs` or a flag has marked an end, an episode that runs on contradicts the limit.
    shows_resets = "jump" in masks and marks.any_of(*FLAGS, "jump").any()
    if not (marks_limits or shows_resets or marks.any_of("boundary").any()):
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


def _by_discount(marks: Marks, kind: str, ending: Ending, notes: list[str]) -> np.ndarray | None:
    """Returns the ends whose discount is 0, or None if the caller's argument is the better guide.

    `kind` is the mask that marks the ends.
    """
    name, is_zero, last = marks.names["discount"], marks.masks["discount"], marks.any_of(*ENDS)
    terminated, marked = is_zero & last, marks.masks[kind]
    if num_inside := (is_zero & ~last).sum():
        notes.append(
            f"`{name}` is 0 at {num_inside} steps inside episodes, where returns will not stop. "
            f"If those steps terminate, pass `rename={{{name!r}: 'not_done'}}`. If `{name}` is "
            "not about terminations, give it another name with `rename=`."
        )
    if ending.argument:
        if num_inside or terminated[marked].all() or not terminated[marked].any():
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


def _beside_truncated(marks: Marks, ending: Ending, notes: list[str]) -> np.ndarray:
    """Returns the terminations of data that flags its truncations."""
    masks, names, truncated = marks.masks, marks.names, marks.masks["truncated"]
    if ending.argument:
        notes.append(_no_effect(ending, f"`{names['truncated']}` marks the time limits"))
    if "terminated" in masks:
        name = names["terminated"]
        if may_mark_every_end(name) and truncated.any() and masks["terminated"][truncated].all():
            notes.append(
                f"`{name}` is set wherever `{names['truncated']}` is, so those steps count as "
                f"terminated, and don't bootstrap. If `{name}` marks every episode end, pass "
                f"`rename={{{name!r}: 'done'}}`, and otherwise `rename={{{name!r}: 'terminated'}}`."
            )
        return masks["terminated"]
    if "done" in masks:
        return masks["done"] & ~truncated
    by_discount = _by_discount(marks, "boundary", Ending(), notes) if "discount" in masks else None
    return marks.any_of("boundary") & ~truncated if by_discount is None else by_discount


def _by_terminated_flag(marks: Marks, ending: Ending, notes: list[str]) -> np.ndarray:
    """Returns the terminations of data whose `terminated` flag may be set at time limits too."""
    name, flag = marks.names["terminated"], marks.masks["terminated"]
    unflagged = marks.any_of("done", "boundary") & ~flag
    if not ending.argument:
        return flag
    if overlong := _overlong(marks, ending.time_limit):
        notes.append(_no_effect(ending, overlong))
        return flag
    if ending.ends and unflagged.any():
        if (_as_told(marks, flag | unflagged, ending) != flag).any():
            notes.append(_no_effect(ending, f"`{name}` says which episodes terminated"))
        return flag
    # One unflagged end at the limit shows that the flag is set only at true terminations.
    if (marks.lengths()[unflagged] == ending.time_limit).any():
        return flag
    return _as_told(marks, flag, ending)


def _terminations(marks: Marks, ending: Ending, notes: list[str]) -> np.ndarray:
    masks, names = marks.masks, marks.names
    if "truncated" in masks:
        return _beside_truncated(marks, ending, notes)
    kind = marks.first_of("terminated", "done", "boundary", "jump") or "cut"
    is_flag_enough = kind == "terminated" and marks.first_of("done", "boundary")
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
        raise ValueError(
            f"{subject} says where episodes end, but not whether they terminated or hit a time "
            f"limit, after which values still bootstrap. {_CHOICES} {_longest(marks)}"
        )
    return _as_told(marks, unclear, ending)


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
    if not ending.argument:
        _note_hidden_time_limits(marks, terminated, may_hide_resets, notes)
    truncated = marks.any_of("truncated") | marks.any_of(*ENDS) & ~terminated
    return {"terminated": terminated, "truncated": truncated}
