"""What the names of a step's fields say about them, beyond the roles that `Fields` gives.

A name decides only which step of an n-step window a field is taken from. For episode ends, it can
contradict `Fields`, which is grounds to refuse, but it never makes a field a flag.
"""

import functools
import re

from jaxreplay._src.base.fields import FLAGS, functions_of, names_of
from jaxreplay._src.base.jax_internals import inverts_integers
from jaxreplay._src.base.schema import Schema, show

_ACTIONS = ("action", "actions", "act", "acts", "ac", "acs")
_ANY_END = ("done", "dones", "is_done", "is_last")
_ENDS = {
    "terminated": ("terminated", "termination", "terminations", "terminal", "terminals"),
    "truncated": ("truncated", "truncation", "truncations", "timeout", "timeouts", "time_out"),
}
_END_OF_WINDOW = (*_ANY_END, *_ENDS["terminated"], *_ENDS["truncated"], "is_terminal", "not_done")


def _words(name: str) -> list[str]:
    return [word.lower() for word in re.findall(r"[A-Z]?[a-z\d]+|[A-Z\d]+", name)]


def _without_next(name: str) -> list[str]:
    return [word for word in _words(name) if word != "next"]


def _extras(schema: Schema) -> list[int]:
    """The numbers of the leaves that are neither in the action nor in a field that has a role."""
    own = (*names_of(schema.fields).values(), *_ACTIONS)
    return [i for i, path in enumerate(schema.paths) if path and path[0] not in own]


def _named(schema: Schema, names: tuple[str, ...]) -> list[int]:
    return [i for i in _extras(schema) if schema.paths[i][-1].lower() in names]


def has_unread_ends(schema: Schema) -> bool:
    """Whether the steps seem to end episodes, although the buffer has no flags."""
    return not schema.knows_episodes and bool(_named(schema, _END_OF_WINDOW))


def _ahead(schema: Schema) -> dict[int, bool]:
    """The leaves with `next` in their path, and for each whether that surely means the next step.

    Inside a field, it may be part of the present, as a Tetris state's `next_piece` is. It is so if
    the field has a next value of its own, and it isn't if it stands beside a `piece`.
    """
    paired = [_without_next(name) for name in schema.numbered if "next" in _words(name)]
    found = {}
    for i in _extras(schema):
        path = schema.paths[i]
        depth = next((d for d, name in enumerate(path) if "next" in _words(name)), None)
        if depth is None or (depth and _words(path[0]) in paired):
            continue
        siblings = (x[depth] for x in schema.paths if x[:depth] == path[:depth])
        found[i] = depth == 0 or _without_next(path[depth]) in map(_words, siblings)
    return found


def leaves_of_last_step(schema: Schema) -> set[int]:
    """The leaves that describe how a step ends, so an n-step window takes them from its last."""
    of_start = (schema.fields.obs, schema.fields.reward, *_ACTIONS)
    read = {i for i in schema.read_for_flags if schema.paths[i][0] not in of_start}
    return read | {*_named(schema, _END_OF_WINDOW), *(i for i, x in _ahead(schema).items() if x)}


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


def check_flags(schema: Schema) -> None:
    """Refuses `Fields` that would put episode ends in the wrong places."""
    fields = schema.fields

    def leaf(i: int) -> str:
        return schema.access(*schema.paths[i])

    def not_at_time_limit(timeout: str) -> str:
        return f"`terminated=lambda step: ({schema.access(str(done))} != 0) & ({timeout} == 0)`"

    done = fields.terminated
    is_any_end = isinstance(done, str) and done.lower() in (*_ANY_END, "last")
    if is_any_end and (name := fields.truncated):
        timeout = schema.access(name) if isinstance(name, str) else "truncated(step)"
        raise ValueError(
            f"`{done}` can't be `terminated`: it is usually set at a time limit too, as in Brax, "
            "where a step must bootstrap. This is right either way: in `Fields`, pass "
            f"{not_at_time_limit(timeout)}."
        )
    for role in FLAGS:
        names = _ENDS[role] + (_ANY_END if done is fields.truncated is None else ())
        if getattr(fields, role) is None and (unread := _named(schema, names)):
            flag = f"{leaf(unread[0])}{'.all()' if schema.leaves[unread[0]].shape else ''}"
            also = f" and {not_at_time_limit(flag)}" if is_any_end else ""
            raise ValueError(
                f"`Fields({role}=None)` would ignore `{show(schema.paths[unread[0]])}`. Pass "
                f"`{role}=lambda step: {flag}`{also}. If episodes really are never {role}, pass "
                f"`{role}=lambda step: False`."
            )
    for role in functions_of(fields):
        if inverts_integers(functools.partial(schema.computed_flag, role), schema.leaves):
            raise ValueError(
                f"Fields({role}=...) applies `~` to an integer, which makes both 0 and 1 nonzero, "
                "and so true. Write `x == 0` for `~x`."
            )
