"""Turns every kind of episode marker into a mask with one entry for each row of the data."""

import dataclasses
from collections.abc import Callable

import jax
import numpy as np

from jaxreplay._src.base import PyTree
from jaxreplay._src.datasets.common import following, is_binary, is_column, is_numeric
from jaxreplay._src.datasets.names import FLAGS, Named, may_mark_every_end

_BLOCK_ELEMENTS = 2**22
_FLOAT32_ROUNDING = 2.0**-23
ENDS = (*FLAGS, "boundary", "cut", "jump")


@dataclasses.dataclass
class Marks:
    """What the data says about where its episodes end.

    Attributes:
      masks: a bool `[T]` array for each of these that the data has, true at the rows described.
        `terminated`, `truncated`, `done`: the flag is set.
        `discount`: a discount or a bootstrap mask is 0.
        `boundary`: an episode ends, according to any other marker.
        `is_last`: the row holds only an episode's final observation.
        `jump`: `next_obs` differs from the following `obs`.
        `cut`: the steps stop, at the end of a file or at a time limit. It is always present.
      names: the source's name for the field that each mask came from.
    """

    masks: dict[str, np.ndarray]
    names: dict[str, str]

    def any_of(self, *kinds: str) -> np.ndarray:
        """Returns the union of those masks that are present."""
        never = np.zeros_like(self.masks["cut"])
        return np.logical_or.reduce([never, *(self.masks.get(kind, never) for kind in kinds)])

    def first_of(self, *kinds: str) -> str | None:
        return next((kind for kind in kinds if kind in self.masks), None)

    def lengths(self) -> np.ndarray:
        """Returns, for each row, how many rows its episode has up to and including it."""
        rows = np.arange(len(self.masks["cut"]))
        return rows + 1 - np.maximum.accumulate(np.where(np.roll(self.any_of(*ENDS), 1), rows, 0))

    def add(self, kind: str, mask: np.ndarray, name: str) -> None:
        self.masks[kind] = self.any_of(kind) | mask
        self.names.setdefault(kind, name)


# Each of the following reads one kind of marker. It is given the field as a vector, and the number
# of rows. It returns a `[size]` mask, or None if the values don't fit that kind.


def _flag(values: np.ndarray, size: int) -> np.ndarray | None:
    return values != 0 if len(values) == size and is_binary(values) else None


def _inverted_flag(values: np.ndarray, size: int) -> np.ndarray | None:
    return values == 0 if len(values) == size and is_binary(values) else None


def _zero_discount(values: np.ndarray, size: int) -> np.ndarray | None:
    # A constant such as 0.99 is the agent's discount, and says nothing about terminations.
    says_something = (values == 0).any() or (values == 1).all()
    is_discount = len(values) == size and ((values >= 0) & (values <= 1)).all()
    return values == 0 if is_discount and says_something else None


def _changes(ids: np.ndarray, size: int) -> np.ndarray | None:
    return np.append(ids[1:] != ids[:-1], False)[:size] if len(ids) == size else None


def _before(offsets: np.ndarray, size: int) -> np.ndarray | None:
    """Marks the row before each of the ascending `offsets`."""
    is_inside = (offsets >= 0) & (offsets <= size) & (offsets % 1 == 0)
    if not is_inside.all() or (offsets[1:] < offsets[:-1]).any():
        return None
    return np.isin(np.arange(1, size + 1), offsets)


def _starts(values: np.ndarray, size: int) -> np.ndarray | None:
    if (first := _flag(values, size)) is not None:
        return following(first)
    return _before(values, size) if 0 < len(values) < size and values[0] == 0 else None


def _ends(values: np.ndarray, size: int) -> np.ndarray | None:
    if (last := _flag(values, size)) is not None:
        return last
    # The last entry shows whether they point at each episode's last row, or just past it.
    if len(values) == 0 or int(values[-1]) not in (size - 1, size):
        return None
    return _before(values.astype(float) + (size - int(values[-1])), size)


def _split_points(values: np.ndarray, size: int) -> np.ndarray | None:
    return _before(np.append(values, size), size) if len(values) < size else None


def _lengths(values: np.ndarray, size: int) -> np.ndarray | None:
    offsets = np.cumsum(values, dtype=float)
    return _before(offsets, size) if offsets[-1:].tolist() == [size] else None


# For each kind of marker in `names.py`: how to read it, and which mask it gives.
_READERS: dict[str, tuple[Callable[[np.ndarray, int], np.ndarray | None], str]] = {
    "terminated": (_flag, "terminated"),
    "truncated": (_flag, "truncated"),
    "done": (_flag, "done"),
    "not_done": (_inverted_flag, "terminated"),
    "discount": (_zero_discount, "discount"),
    "is_last": (_flag, "is_last"),
    "valids": (_inverted_flag, "is_last"),
    "episode": (_changes, "boundary"),
    "episode_starts": (_starts, "boundary"),
    "episode_ends": (_ends, "boundary"),
    "indices": (_split_points, "boundary"),
    "episode_lengths": (_lengths, "boundary"),
}


def _column(name: str, value: PyTree) -> np.ndarray:
    if not isinstance(value, np.ndarray) or not is_column(value):
        raise ValueError(
            f"`{name}` must have shape [T] or [T, 1], got {jax.tree.map(np.shape, value)}. If the "
            "data has an axis of envs or episodes, load them one at a time, or pass a list with a "
            "dict for each."
        )
    return value.reshape(-1)


def _standard_flag(name: str, value: PyTree) -> np.ndarray:
    column = _column(name, value)
    if not is_numeric(column) or (column != column).any():
        raise ValueError(
            f"`{name}` must hold bools or numbers, and no NaN, got {column!r:.80}. Convert it."
        )
    return column != 0


def _jumps(obs: PyTree, next_obs: PyTree, size: int) -> np.ndarray:
    """Returns a `[T]` mask of the steps whose `next_obs` differs from the following `obs`."""
    jumps = np.zeros(size, bool)
    for now, after in zip(jax.tree.leaves(obs), jax.tree.leaves(next_obs), strict=True):
        block = max(1, _BLOCK_ELEMENTS // max(now[:1].size, 1))
        for i in range(0, size - 1, block):
            rows = slice(i, min(i + block, size - 1))
            one, other = now[1:][rows], after[rows]
            # One of the two may have been saved with less precision, or passed through float32.
            dtype = min(one.dtype, other.dtype, key=lambda dtype: dtype.itemsize)
            one, other = (x.astype(dtype, copy=False) for x in (one, other))
            same = (one == other) | (one != one) & (other != other)
            if dtype == np.float64:
                differ = ~same
                same[differ] = np.isclose(one[differ], other[differ], _FLOAT32_ROUNDING, 0)
            jumps[rows] |= ~same.all(tuple(range(1, same.ndim)))
    return jumps


def _add_markers(marks: Marks, named: Named, size: int) -> set[str]:
    """Adds the markers that are extra fields. Returns the names of those whose values fit."""
    understood = set()
    for marker in named.markers:
        read, kind = _READERS[marker.kind]
        name, values = named.source_name(marker.name), marker.values
        is_readable = is_column(values) and is_numeric(values) and np.isfinite(values).all()
        if not is_readable or (mask := read(values.reshape(-1), size)) is None:
            continue
        # `valids` marks final observations in OGBench, but padding elsewhere.
        if marker.kind == "valids" and (not mask.any() or (mask & ~marks.any_of(*FLAGS)).any()):
            continue
        if marker.overrides and kind in FLAGS:
            marks.masks[kind], marks.names[kind] = mask, name
        elif kind in ("boundary", "is_last") or kind not in marks.masks:
            marks.add(kind, mask, name)
        elif kind == "done":
            marks.add("boundary", mask, name)
        elif kind == "terminated" and may_mark_every_end(marks.names[kind]):
            marks.add("done", marks.masks[kind], marks.names[kind])
            marks.masks[kind], marks.names[kind] = mask, name
        else:
            continue
        if kind == "is_last":
            marks.add("boundary", mask, name)
        understood.add(marker.name)
    return understood


def read_marks(named: Named, size: int) -> tuple[Marks, set[str]]:
    """Returns the marks of `size` rows, and the names of the extra fields that they came from."""
    standard = named.standard
    marks = Marks({"cut": np.arange(size) == size - 1}, {})
    flags = {name: _standard_flag(name, standard[name]) for name in FLAGS if name in standard}
    for name, flag in flags.items():
        if len(flag) == size:
            marks.add(name, flag, named.source_names.get(name, name))
    if "episode" in standard:
        ids = _column("episode", standard["episode"])
        changes = np.append(ids[1:] != ids[:-1], False)[:size]
        marks.add("boundary", changes, named.source_names["episode"])
    understood = _add_markers(marks, named, size)

    last = np.flatnonzero(marks.any_of("boundary", "cut"))
    for name, flag in flags.items():
        if len(flag) == size:
            continue
        if "boundary" not in marks.masks or len(flag) != len(last):
            raise ValueError(
                f"Each field must have one row for each step, but `{name}` has {len(flag)} rows "
                f"for {size} steps. Trim them to the steps that they share. A flag may instead "
                "have one entry for each episode, if another field marks the episodes."
            )
        marks.add(name, np.isin(np.arange(size), last[flag]), named.source_names[name])
    if "next_obs" in standard:
        jumps = _jumps(standard["obs"], standard["next_obs"], size)
        marks.add("jump", jumps, named.source_names["next_obs"])
    return marks, understood


def _ignore_held_done(marks: Marks, notes: list[str]) -> None:
    """Clears a `done` that stays set while its episode goes on, as robomimic's does on success."""
    done = marks.masks["done"]
    inside = done & ~marks.any_of("terminated", "truncated", "boundary", "cut")
    is_held = (inside & following(done)).sum() * 2 >= inside.sum() > 0
    if is_held and not (inside & marks.any_of("jump")).any():
        marks.masks["done"], name = done & ~inside, marks.names["done"]
        notes.append(
            f"`{name}` is set at {inside.sum()} steps after which the episode goes on, so it is "
            "ignored there. To end an episode at each of them, pass "
            f"`rename={{{name!r}: 'terminated'}}`. To keep it as an ordinary field, give it "
            f"another name, as in `rename={{{name!r}: 'success'}}`."
        )


def join_episodes(parts: list[Marks], notes: list[str]) -> Marks:
    """Joins the marks of episodes that were stored apart, in files, groups or dicts."""
    names = {kind: name for part in reversed(parts) for kind, name in part.names.items()}
    masks = {kind: np.concatenate([p.any_of(kind) for p in parts]) for kind in ("cut", *names)}
    marks = Marks(masks, names)
    if "done" in masks:
        _ignore_held_done(marks, notes)
    # If a part holds several episodes, the parts are pieces of a longer log, and may stop anywhere.
    # A flag on a part's last row but one is no sign of that: the last may be a final observation.
    cut = masks["cut"]
    inner_ends = (marks.any_of("boundary") | marks.any_of(*FLAGS) & ~following(cut)) & ~cut
    if not inner_ends.any():
        masks["boundary"] = cut.copy()
    return marks
