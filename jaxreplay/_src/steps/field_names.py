"""What the names of a step's fields say about them, beyond the roles that `Fields` gives.

A name decides only which step of an n-step window a field is taken from. For episode ends, it can
contradict `Fields`, which is grounds to refuse, but it never makes a field a flag.
"""

import functools
import re

from jaxreplay._src.base.jax_internals import inverts_integers
from jaxreplay._src.steps.fields import functions_of, names_of
from jaxreplay._src.steps.schema import Schema, show

ACTIONS = ("action", "actions", "act", "acts", "ac", "acs")
# Each of these may also be written with `is_` before it, or an `s` after it.
_ANY_END = ("done", "is_last")
_TERMINATED = ("terminated", "termination", "terminal")
_TRUNCATED = ("truncated", "truncation", "timeout", "time_out", "time_limit_truncated")
_FLAG_LIKE = (*_ANY_END, *_TERMINATED, *_TRUNCATED, "not_done")


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z\d]+|[A-Z\d]+", name)]


def _without_next(name: str) -> list[str]:
    return [word for word in _words(name) if word != "next"]


def _is_among(name: str, names: tuple[str, ...]) -> bool:
    plain = "_".join(_words(name)).removesuffix("s")
    return plain in names or plain.removeprefix("is_") in names


def _extras(schema: Schema) -> list[int]:
    """The numbers of the leaves whose names count.

    Those in the action or in a field with a role don't. Nor do those inside a field that has a next
    value of its own, such as a Tetris `state.next_piece` beside `next_state`.
    """
    own = (*names_of(schema.fields).values(), *ACTIONS)
    paired = [_without_next(name) for name in schema.numbered if "next" in _words(name)]
    paths = ((i, path) for i, path in enumerate(schema.paths) if path and path[0] not in own)
    return [i for i, path in paths if len(path) == 1 or _words(path[0]) not in paired]


def _flag_like(schema: Schema) -> list[int]:
    return [i for i in _extras(schema) if any(_is_among(x, _FLAG_LIKE) for x in schema.paths[i])]


def has_unread_ends(schema: Schema) -> bool:
    """Whether the steps seem to end episodes, although the buffer has no flags."""
    return not schema.knows_episodes and bool(_flag_like(schema))


def _ahead(schema: Schema) -> dict[int, bool]:
    """The leaves with `next` in their path, and for each whether that surely means the next step.

    Inside a field, a `next_piece` may be part of the present, unless it stands beside a `piece`.
    """
    found = {}
    for i in _extras(schema):
        path = schema.paths[i]
        depth = next((d for d, name in enumerate(path) if "next" in _words(name)), None)
        if depth is not None:
            siblings = (x[depth] for x in schema.paths if x[:depth] == path[:depth])
            found[i] = depth == 0 or _without_next(path[depth]) in map(_words, siblings)
    return found


def leaves_of_last_step(schema: Schema) -> set[int]:
    """The leaves that describe how a step ends, so an n-step window takes them from its last."""
    of_start = (schema.fields.obs, schema.fields.reward, *ACTIONS)
    read = {i for i in schema.read_for_flags if schema.paths[i][0] not in of_start}
    return read | {*_flag_like(schema), *(i for i, x in _ahead(schema).items() if x)}


def check_next_names(schema: Schema, last_fields: tuple[str, ...]) -> None:
    """Refuses a leaf that could belong to either end of an n-step window."""
    for i, is_sure in _ahead(schema).items():
        if not (is_sure or i in schema.read_for_flags or schema.paths[i][0] in last_fields):
            raise ValueError(
                f"`{show(schema.paths[i])}` could come from an n-step window's first step or its "
                "last. If it goes with the next observation, make it a top-level field, or pass "
                f"`last_fields={(*last_fields, schema.paths[i][0])}`. Otherwise rename it without "
                "`next`, or leave it out of the step."
            )


def _unread(
    schema: Schema, names: tuple[str, ...], but: frozenset[int] = frozenset()
) -> str | None:
    """Returns code that reads the first leaf with one of these names, as a scalar."""
    for i in _extras(schema):
        path = schema.paths[i]
        if i not in but and _is_among(path[-1], names) and "next" not in _words(path[0]):
            return schema.access(*path) + (".all()" if schema.leaves[i].shape else "")
    return None


def _missing_flags(schema: Schema) -> dict[str, str]:
    """Returns code for each flag that is `None`, although the steps seem to have it."""
    fields, found = schema.fields, {}
    done = _unread(schema, _ANY_END, but=schema.read_for_flags)
    terminal, timeout = _unread(schema, _TERMINATED), _unread(schema, _TRUNCATED)
    if fields.truncated is None:
        if timeout or (done and (fields.terminated or terminal)):
            found["truncated"] = str(timeout or done)  # A step with both counts as terminated.
    else:
        timeout = _given(schema, "truncated")
    if fields.terminated is None and (terminal or done):
        found["terminated"] = terminal or _unless(str(done), timeout)
    elif found and _may_include_time_limits(fields.terminated):
        found["terminated"] = _unless(_given(schema, "terminated"), timeout)
    return found


def _given(schema: Schema, role: str) -> str:
    name = getattr(schema.fields, role)
    return schema.access(name) if isinstance(name, str) else f"{role}(step)"


def _unless(done: str, timeout: str | None) -> str:
    return f"({done} != 0) & ({timeout} == 0)" if timeout else done


def _may_include_time_limits(terminated: object) -> bool:
    return isinstance(terminated, str) and _is_among(terminated, (*_ANY_END, "last"))


def check_flags(schema: Schema) -> None:
    """Refuses `Fields` that would put episode ends in the wrong places."""
    fields = schema.fields
    if not schema.knows_episodes:
        return
    if _may_include_time_limits(fields.terminated) and fields.truncated:
        done, timeout = _given(schema, "terminated"), _given(schema, "truncated")
        raise ValueError(
            f"`{fields.terminated}` can't be `terminated` as it is: it is usually set at a time "
            "limit too, as in Brax, where a step must bootstrap. In `Fields`, pass "
            f"`terminated=lambda step: {_unless(done, timeout)}`. If no time limit sets it, pass "
            f"`terminated=lambda step: {done}`."
        )
    if missing := _missing_flags(schema):
        role = next(iter(missing))
        fix = " and ".join(f"`{name}=lambda step: {code}`" for name, code in missing.items())
        raise ValueError(
            f"`Fields({role}=None)` would ignore episode ends that the steps seem to mark. Pass "
            f"{fix}. If episodes really are never {role}, pass `{role}=lambda step: False`."
        )
    for role in functions_of(fields):
        if inverts_integers(functools.partial(schema.computed_flag, role), schema.leaves):
            raise ValueError(
                f"Fields({role}=...) applies `~` to an integer, which makes both 0 and 1 nonzero, "
                "and so true. Write `x == 0` for `~x`."
            )
