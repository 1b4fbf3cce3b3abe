"""Turns named arrays into steps that have both flags and a next observation.

Markers are read part by part, what they mean is decided for the whole, and then rows are picked.
"""

from collections.abc import Collection, Sequence

import numpy as np

from jaxreplay._src.base import PyTree
from jaxreplay._src.datasets import doubts, final_rows
from jaxreplay._src.datasets.flags import (
    Ending,
    cut_at_time_limit,
    episode_flags,
    use_lone_discount,
)
from jaxreplay._src.datasets.markers import Marks, join_episodes
from jaxreplay._src.datasets.names import FLAGS, marker_kind
from jaxreplay._src.datasets.parts import Part, Source, read_parts
from jaxreplay._src.datasets.picking import extra_arrays, pick_steps


def _joined_marks(
    parts: list[Part], ending: Ending, renamed: Collection[str | None], notes: list[str]
) -> Marks:
    is_table = parts[0].episode is None
    marks = parts[0].marks if is_table else join_episodes([part.marks for part in parts], notes)
    use_lone_discount(marks, ending)
    extras = {"/".join(path): arrays for path, arrays in extra_arrays(parts).items()}
    if not marks.first_of(*FLAGS, "boundary") and not ending.argument:
        raise ValueError(
            "Nothing marks episodes' ends: the fields are "
            f"{', '.join([*parts[0].fields.standard, *extras]):.400}. Name a field with "
            "`rename={'your_name': 'terminated'}` (or 'truncated', 'done' or 'episode'), or pass "
            "`ends='truncated'` if no episode terminates."
        )
    source_name = parts[0].fields.source_name
    known = {*renamed, *(source_name(name) for part in parts for name in part.understood)}
    unknown = {
        source_name(k): arrays for k, arrays in extras.items() if source_name(k) not in known
    }
    doubts.note_unknown_flags(marks, unknown, notes)
    return marks


def _final_rows(
    marks: Marks, has_row_per_obs: bool, is_lagged: bool, time_limit: int | None, notes: list[str]
) -> np.ndarray:
    """Cuts episodes at the time limit, and returns a mask of the rows that are not steps."""
    final = marks.any_of()
    if has_row_per_obs and not is_lagged:
        final = final_rows.find_final_rows(marks, time_limit, notes)
    if time_limit is not None:
        has_final_rows = final.any() or (has_row_per_obs and is_lagged)
        cut_at_time_limit(marks, time_limit + 1 if has_final_rows else time_limit)
    return final_rows.lagged_final_rows(marks) if has_row_per_obs and is_lagged else final


def build_steps(
    source: Source,
    ending: Ending,
    notes: list[str],
    lagged: Sequence[str] = (),
    renamed: Collection[str | None] = (),
) -> dict[str, PyTree]:
    """Returns steps for `extend`.

    Args:
      source: one table, or several episodes.
      ending: what the caller says about how episodes end.
      notes: warnings for the caller are appended to this.
      lagged: the fields whose rows belong to the step before.
      renamed: the names that the caller chose, which need no warning.
    """
    parts = read_parts(source, lagged, notes)
    marks, first = _joined_marks(parts, ending, renamed, notes), parts[0]
    has_next_obs = "next_obs" in first.fields.standard
    has_row_per_obs = not has_next_obs and all(part.num_rows == part.num_obs for part in parts)

    final = _final_rows(marks, has_row_per_obs, bool(lagged), ending.time_limit, notes)
    if has_row_per_obs and not lagged:
        doubts.note_signs_of_lag([part.fields for part in parts], marks, final, notes)
    # A discount comes with its reward, whether or not the caller lists it.
    lags_discount = any(x == "reward" or marker_kind(x) == "discount" for x in first.lagged)
    marks, has_final = final_rows.without_final_rows(marks, final, lags_discount)

    may_hide_resets = not has_next_obs and first.num_obs <= first.num_rows + 1
    flags = episode_flags(marks, ending, may_hide_resets, notes)
    doubts.note_resets_as_next_obs(marks, flags, notes)
    if has_row_per_obs and not final.any():
        doubts.note_possible_final_rows(marks, flags, notes)
    return pick_steps(parts, final, has_final, flags, notes)
