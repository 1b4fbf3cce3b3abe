"""Reads and checks the parts that data comes in: one table, or episodes that were stored apart."""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxreplay._src.base import PyTree
from jaxreplay._src.datasets.markers import ENDS, Marks, read_marks
from jaxreplay._src.datasets.names import FLAGS, Named, identify
from jaxreplay._src.datasets.shapes import count_rows, row_shapes

# The name and the fields of each episode, or a single table, whose name is None. A field is a NumPy
# array, or a pytree of them.
Source = Sequence[tuple[str | None, dict[str, PyTree]]]


class Part(NamedTuple):
    episode: str | None
    fields: Named
    lagged: set[str]
    num_rows: int
    num_obs: int  # This is larger than `num_rows` if only `obs` has rows for final observations.
    marks: Marks
    understood: set[str]  # The names of the extra fields that `marks` came from.


@contextlib.contextmanager
def inside(episode: str | None) -> Iterator[None]:
    """Adds the episode's name to the errors that are about it."""
    try:
        yield
    except (ValueError, TypeError) as error:
        if episode is None:
            raise
        raise type(error)(f"In {episode}: {error}") from None


def _lagged_fields(named: Named, lagged: Sequence[str]) -> set[str]:
    """Returns the `lagged` names as they are in the steps."""
    known = {name: name for name in (*named.extras, *named.standard)}
    known |= {name: role for role, name in named.source_names.items()}
    for name in lagged:
        if known.get(name, "obs") in ("obs", "next_obs"):
            choices = sorted({*known.values()} - {"obs", "next_obs"})
            raise ValueError(f"`lagged` names `{name}`, but it may name only {', '.join(choices)}.")
    if lagged and "next_obs" in named.standard:
        name = named.source_names["next_obs"]
        raise ValueError(
            f"`lagged` is for data with a row for each observation, but with `{name}` a row is a "
            "whole step. Leave `lagged` out, or pass "
            f"`rename={{{name!r}: None}}` if each episode's last row holds its final observation."
        )
    return {known[name] for name in lagged}


def _check_like(first: Named, other: Named, first_name: str | None) -> None:
    for role in sorted({*first.standard, *other.standard} - {"episode"}):
        # A flag may be `[T]` in one episode and `[T, 1]` in another.
        describe = (lambda _: "present") if role in FLAGS else row_shapes
        ours, theirs = (
            describe(named.standard[role]) if role in named.standard else "missing"
            for named in (other, first)
        )
        if ours != theirs:
            raise ValueError(
                f"`{role}` is {ours} in each step, but {theirs} in {first_name}. Load the episodes "
                "that differ separately, or leave the field out by renaming it to None."
            )


def _marks_that_fit(
    fields: Named, num_rows: int, num_obs: int, notes: list[str]
) -> tuple[Marks, set[str]]:
    """Reads the marks, but without the extra markers if the rows of `obs` contradict them."""
    marks, understood = read_marks(fields, num_rows)
    num_episodes = num_obs - num_rows  # If there are several, each has a final observation.
    if not 1 < num_episodes < marks.any_of(*ENDS, "discount").sum() or not understood:
        return marks, understood
    if any(len(fields.standard[flag]) != num_rows for flag in FLAGS if flag in fields.standard):
        return marks, understood  # A flag for each episode can't be read without the markers.
    plain, _ = read_marks(dataclasses.replace(fields, markers=[]), num_rows)
    if plain.any_of(*ENDS).sum() != num_episodes:
        return marks, understood
    notes.append(
        f"Ignored the episode ends in {', '.join(f'`{name}`' for name in sorted(understood))}, "
        "since `obs` has final observations for only those that other fields mark. To keep a "
        "field without this warning, give it another name with `rename=`."
    )
    return plain, understood


def read_parts(source: Source, lagged: Sequence[str], notes: list[str]) -> list[Part]:
    """Returns at least one part. They have the same standard fields, with the same shapes."""
    parts = []
    for episode, data in source:
        with inside(episode):
            fields = identify(data)
            lagged_fields = _lagged_fields(fields, lagged)
            num_rows, num_obs = count_rows(fields, lagged_fields, is_episode=episode is not None)
            marks, understood = _marks_that_fit(fields, num_rows, num_obs, notes)
        parts.append(Part(episode, fields, lagged_fields, num_rows, num_obs, marks, understood))
    # An episode of empty lists has neither the shapes nor the dtypes of the others.
    parts = [part for part in parts if part.num_rows] or parts[:1]
    for part in parts[1:]:
        with inside(part.episode):
            _check_like(parts[0].fields, part.fields, parts[0].episode)
    return parts
