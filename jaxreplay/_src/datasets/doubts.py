"""Looks for signs that data follows another convention than the one it was read by.

Each function may append a warning to `notes`. None of them changes what is loaded.
"""

import jax
import numpy as np

from jaxreplay._src.base import PyTree
from jaxreplay._src.datasets.common import following, is_binary, is_column
from jaxreplay._src.datasets.markers import ENDS, Marks
from jaxreplay._src.datasets.names import FLAGS, Named, may_mark_every_end

# A pattern is reported if it is less likely than this to be a coincidence.
_COINCIDENCE = 0.01


def note_unknown_flags(
    marks: Marks, unknown: dict[str, list[np.ndarray]], notes: list[str]
) -> None:
    """Names the fields that could be the missing second flag. `unknown` has each part's array."""
    kinds = [kind for kind in FLAGS if kind in marks.masks]
    if len(kinds) != 1 or (kinds == ["terminated"] and "boundary" in marks.masks):
        return
    names = []
    for name, arrays in unknown.items():
        if all(is_column(array) and is_binary(array) for array in arrays):
            flag = np.concatenate([array.reshape(-1) != 0 for array in arrays])
            if len(flag) == len(marks.masks["cut"]) and flag.any() and not flag.all():
                names.append(name)
    if not names:
        return
    missing = "terminated" if kinds == ["truncated"] else "truncated"
    notes.append(
        f"`{marks.names[kinds[0]]}` is the only flag that was understood, but "
        f"{', '.join(f'`{name}`' for name in names)} may be another. If so, say which kind, as in "
        f"`rename={{{names[0]!r}: {missing!r}}}`. If not, `rename={{{names[0]!r}: {names[0]!r}}}` "
        "keeps it without this warning."
    )


def _is_zero(parts: list[Named], role: str) -> np.ndarray:
    """Returns a `[T]` mask of the rows in which a standard field is all zeros."""

    def zero_rows(field: PyTree) -> np.ndarray:
        leaves = jax.tree.leaves(field)
        return np.logical_and.reduce([~x.any(tuple(range(1, x.ndim))) for x in leaves])

    return np.concatenate([zero_rows(part.standard[role]) for part in parts])


def note_signs_of_lag(
    parts: list[Named], marks: Marks, final: np.ndarray, notes: list[str]
) -> None:
    """Reports dummy values in each episode's first row, or real rewards in its `final` row."""
    roles = [role for role in ("action", "reward") if role in parts[0].standard]
    is_zero = {role: _is_zero(parts, role) for role in roles}
    first = np.roll(marks.any_of(*ENDS) & ~following(final) | final, 1)
    if "action" in roles and not first.all():
        is_dummy = np.logical_and.reduce(list(is_zero.values()))
        if is_dummy[first].all() and is_dummy[~first].mean() ** first.sum() < _COINCIDENCE:
            names = (*roles, *(["discount"] if "discount" in parts[0].extras else []))
            notes.append(
                f"Each episode's first row has zeros for {' and '.join(f'`{r}`' for r in roles)}. "
                "If those are dummies, and a row holds the action that led to its observation, as "
                f"in DrQ-v2, pass `lagged={names!r}`."
            )
            return
    # A file that is cut from a longer log may begin in the middle of an episode.
    first &= ~np.roll(marks.masks["cut"] & ~marks.any_of("boundary") & ~final, 1)
    if "reward" in roles and is_zero["reward"][first].all() and not is_zero["reward"][final].all():
        name = marks.names.get("is_last")
        or_steps = f" If those rows are steps, pass `rename={{{name!r}: 'done'}}`." if name else ""
        notes.append(
            f"{(final & ~is_zero['reward']).sum()} rewards are left out, since their rows hold "
            "final observations and are not steps. If a row holds the reward that came with its "
            "observation, as in DreamerV3, pass `lagged=('reward',)`." + or_steps
        )


def note_resets_as_next_obs(marks: Marks, flags: dict[str, np.ndarray], notes: list[str]) -> None:
    """Reports truncated steps whose `next_obs` is always the next episode's first observation."""
    bootstraps = flags["truncated"] & ~flags["terminated"]
    bootstraps[-1:] = False
    if "boundary" in marks.masks:
        bootstraps &= ~marks.masks["cut"]  # Observations aren't compared across files.
    # A single one may be a coincidence.
    if "jump" not in marks.masks or bootstraps.sum() < 2 or marks.masks["jump"][bootstraps].any():
        return
    name = marks.names["jump"]
    notes.append(
        f"At all {bootstraps.sum()} truncations, `{name}` equals the next episode's first "
        "observation. If the env was reset there, values would bootstrap from the reset: pass "
        f"`rename={{{name!r}: None}}` to leave those steps out."
    )


def note_possible_final_rows(marks: Marks, flags: dict[str, np.ndarray], notes: list[str]) -> None:
    """Reports terminated steps that may be made up, where `terminals` marks every end."""
    name, flag = marks.names.get("terminated", ""), marks.any_of("terminated")
    is_overruled = "discount" in marks.masks and (flag & ~flags["terminated"]).any()
    if not (may_mark_every_end(name) and is_overruled and flags["terminated"].any()):
        return
    notes.append(
        f"`{name}` marks every episode's last row, which is read as a step. If it holds only the "
        f"final observation, as in OGBench, pass `rename={{{name!r}: 'is_last'}}`, and otherwise "
        f"`rename={{{name!r}: 'done'}}`."
    )
