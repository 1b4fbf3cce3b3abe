"""Recognizes the standard fields and the episode markers under the names that data sets use."""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._src.base import PyTree
from jaxreplay._src.base.schema import path_of
from jaxreplay._src.datasets.common import is_numeric

# Each standard name, and its aliases. A field with one of these names takes the standard one.
_ALIASES = {
    "obs": "observation observations ob obses",
    "next_obs": "next_observation next_observations next_ob next_obses nobs obs2 obs_next new_obs",
    "action": "actions act acts ac acs",
    "reward": "rewards rew rews",
    "terminated": "terminal terminals termination terminations terminateds",
    "truncated": "timeout timeouts truncation truncations truncateds",
    "done": "dones don",
    "episode": "episodes episode_id episode_ids episode_index ep_id eps_id traj_id traj_ids",
}
FLAGS = ("terminated", "truncated", "done")

# Each kind of marker, and more names for it. Other data uses some of these for other things, so
# such a field is a marker only if its values fit, and it stays in the steps under its own name.
_MARKERS = {
    "terminated": "is_terminal term terms absorbing",
    "truncated": "is_truncated trunc truncs time_out time_outs timelimit.truncated",
    "done": "episode_terminals dones_float",
    "episode": "",
    "not_done": "not_dones",
    "discount": "discounts masks",
    "is_last": "",
    "valids": "",
    "episode_starts": "episode_start is_first is_init",
    "episode_ends": "episode_end",
    "indices": "",
    "episode_lengths": "ep_lengths traj_lengths",
}

# The prefix that some data sets put before all their steps' fields.
_WRAPPERS = ("data", "steps")
# The prefixes of what the env returned for a step. TorchRL uses the first, and LeRobot the second.
_NEXT = ("next/", "next.")
# Where markers are looked for, and which kinds. Of two flags of one kind, the first is used.
_PLACES = {
    **dict.fromkeys(_NEXT, (*FLAGS, "discount")),
    **dict.fromkeys(("", *(f"{name}/" for name in _WRAPPERS)), tuple(_MARKERS)),
    **dict.fromkeys(("info/", "infos/"), ("terminated", "truncated")),
    "meta/": ("episode_starts", "episode_ends", "episode_lengths"),
    "collector/": ("episode",),
}
_KINDS = {
    prefix + name: kind
    for prefix, kinds in _PLACES.items()
    for kind in kinds
    for name in f"{kind} {_ALIASES.get(kind, '')} {_MARKERS[kind]}".split()
    # At the top, an alias is an extra field only if another field was chosen over it.
    if prefix or name not in _ALIASES.get(kind, "").split()
}
_RANKS = {name: rank for rank, name in enumerate(_KINDS)}


class Marker(NamedTuple):
    """A field whose name suggests that it marks episodes."""

    kind: str
    name: str
    values: np.ndarray
    overrides: bool  # Whether it is used in place of the standard field of its kind.


@dataclasses.dataclass
class Named:
    """The fields of one dict, file or episode, sorted by what they mean."""

    standard: dict[str, PyTree]
    extras: dict[str, PyTree] = dataclasses.field(default_factory=dict)
    # For messages: the name that each standard field has in the source.
    source_names: dict[str, str] = dataclasses.field(default_factory=dict)
    markers: list[Marker] = dataclasses.field(default_factory=list)
    # The former name of each field that was moved out of a group such as `data`.
    moved: dict[str, str] = dataclasses.field(default_factory=dict)

    def source_name(self, extra: str) -> str:
        """Returns the name under which `rename` finds an extra field such as `"infos/late"`."""
        top, slash, rest = extra.partition("/")
        return self.moved.get(top, top) + slash + rest


def _is_alias(name: str, role: str) -> bool:
    return name.lower() in (role, *_ALIASES[role].split())


def is_obs(name: str) -> bool:
    return _is_alias(name, "obs") or name.lower() in ("state", "states")


def marker_kind(name: str) -> str | None:
    """Returns the kind of marker that a name such as `"infos/TimeLimit.truncated"` stands for."""
    return _KINDS.get(name.lower())


def may_mark_every_end(name: str) -> bool:
    """Whether data sets use this name both for terminations and for every episode end."""
    return name.lower().rpartition("/")[2] in ("terminal", "terminals")


def _standard_names(data: dict[str, PyTree]) -> dict[str, str]:
    """Returns the key in `data` of each standard field that it has."""
    found: dict[str, str] = {}
    for role, aliases in _ALIASES.items():
        # The first group with a match wins, so a `state` next to `observations` stays an extra.
        groups = [role, aliases]
        if role == "obs":
            groups.append("state states")
        if role == "next_obs" and found.get("obs", "").lower().startswith("state"):
            groups.append("next_state next_states")
        matches = ([key for key in data if key.lower() in group.split()] for group in groups)
        keys = [role] if role in data else next(filter(None, matches), [])
        # Links in an HDF5 file give one array two names.
        if rivals := [key for key in keys if data[key] is not data[keys[0]]]:
            raise ValueError(
                f"`{keys[0]}` and `{rivals[0]}` could both be `{role}`. Choose with "
                f"`rename={{{keys[0]!r}: {role!r}}}`."
            )
        if keys:
            found[role] = keys[0]
    return found


def _two_levels(data: dict[str, PyTree]) -> Iterator[tuple[str, PyTree]]:
    """Yields each field, and each member of a group under a name like `"next/reward"`."""
    for key, value in data.items():
        yield key, value
        if isinstance(value, dict):
            yield from ((f"{key}/{name}", member) for name, member in value.items())


def _unwrapped(data: dict[str, PyTree]) -> tuple[dict[str, PyTree], dict[str, str]]:
    """Moves the fields out of a group such as `data`, if that is where the observations are.

    Returns the fields, and the former name of each one that moved.
    """
    for wrapper in () if any(map(is_obs, data)) else _WRAPPERS:
        group = data.get(wrapper)
        if isinstance(group, dict) and any(map(is_obs, group)) and not group.keys() & data.keys():
            others = {key: value for key, value in data.items() if key != wrapper}
            return group | others, {key: f"{wrapper}/{key}" for key in group}
    return data, {}


def _shapes(field: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf.shape if is_numeric(leaf) else None, field)


def _adopt_from_groups(named: Named, members: dict[str, PyTree], next_wins: bool) -> None:
    """Takes standard fields from `next/` and from a wrapper. They also stay in their groups."""
    standard, obs = named.standard, named.standard["obs"]
    per_step = [field for role, field in standard.items() if role != "obs"] or obs
    lengths = {leaf.shape[:1] for leaf in jax.tree.leaves(per_step)}
    for name, value in members.items():
        is_next, role = name.lower().startswith(_NEXT), None
        wrapper, _, member = name.partition("/")
        if is_next and is_obs(name[5:]) and _shapes(value) == _shapes(obs):
            role = "next_obs"
        elif is_next and _is_alias(name[5:], "reward"):
            role = "reward"
        elif wrapper in _WRAPPERS:
            role = next((role for role in ("action", "reward") if _is_alias(member, role)), None)
        fits = all(is_numeric(x) and x.shape[:1] in lengths for x in jax.tree.leaves(value))
        if role and fits and (role not in standard or (role == "reward" and is_next and next_wins)):
            standard[role], named.source_names[role] = value, named.source_name(name)


def identify(data: dict[str, PyTree]) -> Named:
    """Sorts nested dicts of NumPy arrays into standard fields, extra fields and markers."""
    data, former = _unwrapped(data)
    keys = _standard_names(data)
    if "obs" not in keys:
        leaves = jax.tree_util.tree_leaves_with_path(data)
        paths = sorted((path_of(path) for path, _ in leaves), key=lambda p: [*data].index(p[0]))
        raise ValueError(
            f"The data has no observations: its fields are "
            f"{', '.join(map('/'.join, paths)) or 'none':.400}. Name them with "
            "`rename={'your_name': 'obs'}`."
        )
    named = Named(
        standard={role: data[key] for role, key in keys.items()},
        extras={key: value for key, value in data.items() if key not in keys.values()},
        source_names={role: former.get(key, key) for role, key in keys.items()},
        moved=former,
    )
    # In TorchRL's layout, the reward and flags outside `next` are those that came with `obs`.
    members, next_wins = dict(_two_levels(named.extras)), "next_obs" not in keys
    _adopt_from_groups(named, members, next_wins)
    for name in sorted(filter(marker_kind, members), key=lambda name: _RANKS[name.lower()]):
        if isinstance(values := members[name], np.ndarray) and values.ndim:
            overrides = next_wins and name.lower().startswith(_NEXT)
            kind = _KINDS[name.lower()]
            named.markers.append(Marker(kind, name, values, overrides))
    return named
