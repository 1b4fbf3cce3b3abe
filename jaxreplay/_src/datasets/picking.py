"""Picks each step's rows out of the parts, and joins them."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._src.base import Path, PyTree
from jaxreplay._src.base.schema import path_of
from jaxreplay._src.datasets.common import drop_steps_without_next_obs, is_numeric, nested
from jaxreplay._src.datasets.names import marker_kind
from jaxreplay._src.datasets.parts import Part, inside

Rows = slice | np.ndarray


class _Picks(NamedTuple):
    """Where one part's steps are."""

    rows: Rows  # In the fields that have a row for each step.
    obs: Rows  # In `obs`.
    next_obs: Rows  # In `next_obs` if there is one. Otherwise in `obs`, and in lagged fields.
    flags: dict[str, np.ndarray]


def _obs_rows(num_obs: int, last: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the row of `obs` for each step, and whether the next row is that step's `next_obs`.

    `last` marks each episode's last step. It and both results have shape `[T]`.
    """
    size, rows, has_next = len(last), np.arange(len(last)), ~last
    if num_obs == size + last.sum():
        return rows + np.cumsum(last) - last, np.ones_like(last)
    if num_obs not in (size, size + 1):
        raise ValueError(
            f"`obs` has {num_obs} rows for {size} steps in {last.sum()} episodes. It must have one "
            "for each step, and may have one more at the very end or after each episode."
        )
    has_next[-1:] = num_obs > size
    return rows, has_next


def _without_next_obs(
    part: Part, final: np.ndarray, has_final: np.ndarray, flags: dict[str, np.ndarray]
) -> _Picks:
    rows, last = np.flatnonzero(~final), flags["terminated"] | flags["truncated"]
    now, has_next = (rows, ~last | has_final) if final.any() else _obs_rows(part.num_obs, last)
    if part.lagged and not has_next.all():
        raise ValueError(
            f"`lagged` needs each episode's final observation, but `obs` has {part.num_obs} rows "
            f"for {len(last)} steps in {last.sum()} episodes. Add the missing rows."
        )
    kept = drop_steps_without_next_obs(has_next, flags)
    flags = {name: flag[kept] for name, flag in flags.items()}
    return _Picks(rows[kept], now[kept], (now + has_next)[kept], flags)


def _picks(
    parts: list[Part], final: np.ndarray, has_final: np.ndarray, flags: dict[str, np.ndarray]
) -> Iterator[_Picks]:
    rows = steps = slice(0, 0)
    for part in parts:
        rows = slice(rows.stop, rows.stop + part.num_rows)
        steps = slice(steps.stop, steps.stop + int((~final[rows]).sum()))
        part_flags = {name: flag[steps] for name, flag in flags.items()}
        if "next_obs" in part.fields.standard:
            yield _Picks(slice(None), slice(None), slice(None), part_flags)
        else:
            with inside(part.episode):
                yield _without_next_obs(part, final[rows], has_final[steps], part_flags)


def _gather(arrays: Sequence[np.ndarray], rows: Sequence[Rows]) -> np.ndarray:
    """Joins the `rows` of each array, without holding a second copy of the result."""
    if len(arrays) == 1:
        return arrays[0][rows[0]]
    sizes = [len(x if isinstance(r, slice) else r) for x, r in zip(arrays, rows, strict=True)]
    dtype = np.result_type(*{array.dtype for array in arrays})
    joined = np.empty((sum(sizes), *arrays[0].shape[1:]), dtype)
    for array, picked, size, stop in zip(arrays, rows, sizes, np.cumsum(sizes), strict=True):
        joined[stop - size : stop] = array[picked]
    return joined


def _standard_fields(parts: list[Part], picks: list[_Picks]) -> dict[str, PyTree]:
    def gathered(role: str, rows: list[Rows]) -> PyTree:
        fields = [part.fields.standard[role] for part in parts]
        return jax.tree.map(lambda *arrays: _gather(arrays, rows), *fields)

    present, after = parts[0].fields.standard, [pick.next_obs for pick in picks]
    steps = {
        "obs": gathered("obs", [pick.obs for pick in picks]),
        "next_obs": gathered("next_obs" if "next_obs" in present else "obs", after),
    }
    for role in ("action", "reward"):
        if role in present:
            is_lagged = role in parts[0].lagged
            steps[role] = gathered(role, after if is_lagged else [pick.rows for pick in picks])
    if isinstance(reward := steps.get("reward"), np.ndarray):
        reward = reward[:, 0] if reward.shape[1:] == (1,) else reward
        steps["reward"] = reward.astype(np.float32) if reward.dtype.kind in "biu" else reward
    return steps | jax.tree.map(lambda *flags: np.concatenate(flags), *(p.flags for p in picks))


def extra_arrays(parts: list[Part]) -> dict[Path, list[np.ndarray]]:
    """Returns each extra field's arrays, from the parts that have it. Scalars are left out."""
    arrays: dict[Path, list[np.ndarray]] = {}
    for part in parts:
        for keys, leaf in jax.tree_util.tree_leaves_with_path(part.fields.extras):
            if leaf.ndim:
                arrays.setdefault(path_of(keys), []).append(leaf)
    return arrays


def _extra_rows(
    path: Path, arrays: list[np.ndarray], parts: list[Part], picks: list[_Picks]
) -> list[Rows] | None:
    """Returns the rows to keep of an extra field, or None if it lacks numbers for some step."""
    if len(arrays) != len(parts) or len({array.shape[1:] for array in arrays}) > 1:
        return None
    rows = []
    for array, part, pick in zip(arrays, parts, picks, strict=True):
        if not is_numeric(array) or len(array) not in (part.num_rows, part.num_obs):
            return None
        by_length = pick.rows if len(array) == part.num_rows else pick.obs
        rows.append(pick.next_obs if path[0] in part.lagged else by_length)
    return rows


def _left_out(skipped: dict[str, np.ndarray]) -> str:
    fields = (f"`{name}` ({x.dtype}{list(x.shape)})" for name, x in skipped.items())
    markers = [name for name in skipped if marker_kind(name)]
    return (
        f"Left out {', '.join(fields)}: an extra field needs a row of numbers for each step, of "
        "one shape in every episode. `rename={'its_name': None}` leaves one out without this "
        "warning."
    ) + "".join(f" `{name}` doesn't fit the steps, so it marks no episodes." for name in markers)


def pick_steps(
    parts: list[Part],
    final: np.ndarray,
    has_final: np.ndarray,
    flags: dict[str, np.ndarray],
    notes: list[str],
) -> dict[str, PyTree]:
    """Returns the steps of all the parts, with leading shape `[T]`.

    Args:
      parts: the parts, in order.
      final: for each row of the parts, whether it holds only a final observation.
      has_final: for each other row, whether such a row follows it.
      flags: `terminated` and `truncated`, shaped as `has_final`.
      notes: warnings for the caller are appended to this.
    """
    picks = list(_picks(parts, final, has_final, flags))
    understood = {name for part in parts for name in part.understood}
    kept, skipped = {}, {}
    for path, arrays in extra_arrays(parts).items():
        if (rows := _extra_rows(path, arrays, parts, picks)) is not None:
            kept[path] = _gather(arrays, rows)
        elif "/".join(path) not in understood:
            skipped["/".join(path)] = arrays[0]
    if skipped:
        notes.append(_left_out(skipped))
    return _standard_fields(parts, picks) | nested(kept)
