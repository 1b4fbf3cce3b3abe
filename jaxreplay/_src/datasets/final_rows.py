"""Finds the rows that hold only an episode's final observation, and so are not steps.

This applies to data without `next_obs`, in which every field has a row for each observation.
"""

import numpy as np

from jaxreplay._src.datasets.common import following
from jaxreplay._src.datasets.markers import ENDS, Marks
from jaxreplay._src.datasets.names import FLAGS, may_mark_every_end

# With this many episodes, it is no coincidence if each is followed by one more flagged row.
_CONVINCING_PAIRS = 5


def _loose_flag(marks: Marks) -> str | None:
    """Returns the kind of the flag that may be set on final rows, if the data has one.

    A flag named `terminated` or `done` is taken at its word, which gives callers a way to choose.
    """
    if (kind := marks.first_of("terminated", "done")) is None:
        return None
    name = marks.names[kind]
    return kind if (may_mark_every_end(name) if kind == "terminated" else name != kind) else None


def _flagged_twice(marks: Marks, notes: list[str]) -> np.ndarray | None:
    """Returns the second rows, if a flag is set on each episode's last step and again after it."""
    if (kind := _loose_flag(marks)) is None:
        return None
    name, flag = marks.names[kind], marks.masks[kind]
    second = flag & (np.cumsum(flag) % 2 == 0)
    first = flag & ~second
    are_pairs = (first == following(second)).all() and flag.any() and not flag.all()
    if not are_pairs or (first & marks.any_of("truncated", "boundary", "cut")).any():
        return None
    other_ends = marks.any_of(*{"done", "boundary"} - {kind})
    is_confirmed = other_ends[second].all() and not other_ends[first].any()
    if (flag & ~following(flag)).sum() < _CONVINCING_PAIRS and not is_confirmed:
        notes.append(
            f"`{name}` is always set on two rows in a row, so the second is read as the episode's "
            "final observation, and not as a step. If those rows are episodes of one step, pass "
            f"`rename={{{name!r}: {kind!r}}}`."
        )
    return second


def _one_over_the_limit(marks: Marks, time_limit: int, notes: list[str]) -> np.ndarray | None:
    """Returns each episode's last row, if every episode has one row more than the limit allows."""
    last, lengths = marks.any_of(*FLAGS, "boundary"), marks.lengths()
    if "truncated" in marks.masks or not last.any() or lengths.max() != time_limit + 1:
        return None
    all_are_over = (lengths[last] == time_limit + 1).all()
    if marks.any_of("boundary").any():
        return last if all_are_over else None
    if (kind := _loose_flag(marks)) is None:
        return None
    if all_are_over and last.sum() > 1:
        return last
    name = marks.names[kind]
    if all_are_over or kind == "terminated":
        notes.append(
            f"The longest runs of rows up to a `{name}` are one longer than `time_limit`, so each "
            "is read as a full episode and an episode of one step. If the flagged rows hold only "
            f"final observations, pass `rename={{{name!r}: 'is_last'}}`, and otherwise "
            f"`rename={{{name!r}: {kind!r}}}`."
        )
    return None


def find_final_rows(marks: Marks, time_limit: int | None, notes: list[str]) -> np.ndarray:
    """Returns a `[T]` mask of the final rows, for data that has no lagged fields."""
    final = marks.masks.get("is_last")
    if final is None:
        final = _flagged_twice(marks, notes)
    if final is None and time_limit is not None:
        final = _one_over_the_limit(marks, time_limit, notes)
    return marks.any_of() if final is None else final


def lagged_final_rows(marks: Marks) -> np.ndarray:
    """Returns each episode's last row: with lagged fields, its action would be in the next one."""
    # A flag just before a known last row is on the episode's last step.
    is_last_step = following(marks.any_of("boundary")) & ~marks.any_of("boundary", "cut")
    return marks.any_of(*ENDS) & ~is_last_step


def without_final_rows(
    marks: Marks, final: np.ndarray, is_discount_lagged: bool
) -> tuple[Marks, np.ndarray]:
    """Moves each final row's marks to the step before it.

    Returns the marks of the steps, and a mask of the steps that a final row follows.
    """
    has_final = following(final) & ~final & ~marks.any_of("boundary", "cut")
    masks = {kind: mask | has_final & following(mask) for kind, mask in marks.masks.items()}
    if (is_zero := marks.masks.get("discount")) is not None and final.any():
        if is_discount_lagged:
            masks["discount"] = following(is_zero)
        elif is_zero[final].all():
            # These zeros may be dummies, as in RLDS, so only the steps' own discounts count.
            masks["discount"] = is_zero
            if not is_zero[~final].any():
                del masks["discount"]
    steps = Marks({kind: mask[~final] for kind, mask in masks.items()}, marks.names)
    return steps, has_final[~final]
