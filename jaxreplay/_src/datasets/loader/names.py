"""The role that each column has by its name: a standard field, or a marker of episodes."""

import functools

FIELDS = ("obs", "next_obs", "action", "reward")
FLAGS = ("terminated", "truncated", "done")
WRAPPERS = ("data/", "steps/")  # Groups that some data sets put around all their fields.
NEXT = ("next/", "next.")  # What the env returned for a step.

# A column with one of these names must fit its role, and gives up the name.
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
# A column with one of these has the role if its values fit, and is loaded under its name as well.
_MARKERS = {
    "terminated": "is_terminal term terms absorbing",
    "truncated": "is_truncated trunc truncs time_out time_outs timelimit.truncated",
    "done": "episode_terminals dones_float",
    "not_done": "not_dones",
    "discount": "discounts masks",
    "episode_starts": "episode_start is_first is_init",
    "episode_ends": "episode_end",
    "episode_lengths": "ep_lengths traj_lengths",
    **dict.fromkeys(("indices", "is_last", "valids", "filled"), ""),
}
# The roles that are looked for under each prefix, in order of precedence.
_PLACES = {
    **dict.fromkeys(NEXT, ("reward", *FLAGS, "discount")),
    "": (*_ALIASES, *_MARKERS),
    **dict.fromkeys(WRAPPERS, ("action", "reward", "episode", *_MARKERS)),
    **dict.fromkeys(("info/", "infos/"), ("terminated", "truncated")),
    "meta/": ("episode_starts", "episode_ends", "episode_lengths"),
    "collector/": ("episode",),
}
_ROLES = {
    prefix + name: role
    for prefix, roles in _PLACES.items()
    for role in roles
    for name in f"{role} {_ALIASES.get(role, '')} {_MARKERS.get(role, '')}".split()
}
_ROLES |= {"state": "obs", "states": "obs", "next_state": "next_obs", "next_states": "next_obs"}
_ROLES |= {"collector/mask": "filled"}
_ROLES |= {p + name: "next_obs" for p in NEXT for name, role in _ROLES.items() if role == "obs"}


def role_of(name: str) -> str | None:
    return _ROLES.get(name.lower())


def is_standard(name: str) -> bool:
    """Whether `name` is a standard name or an alias of one, and not a marker's."""
    role = role_of(name) or ""
    return role in _ALIASES and name.lower() in (role, *_ALIASES[role].split())


def may_mark_every_end(name: str) -> bool:
    """Whether data sets use this name both for terminations and for all ends of episodes."""
    return name.lower().rpartition("/")[2] in ("terminal", "terminals")


@functools.lru_cache(16)
def find_roles(keys: tuple[str, ...]) -> dict[str, list[str]]:
    """Returns the names of the columns or groups that could have each role, the best first."""
    names = {"/".join(key.split("/")[:depth]): None for key in keys for depth in (1, 2)}
    found: dict[str, list[str]] = {}
    for name in sorted(filter(role_of, names), key=lambda name: [*_ROLES].index(name.lower())):
        if "state" not in name.lower() or "state" in found.get("obs", [name])[0].lower():
            found.setdefault(_ROLES[name.lower()], []).append(name)
    if not found.get("next_obs", NEXT)[0].startswith(NEXT):  # Then `next/` is the following step.
        return {role: [x for x in xs if not x.startswith(NEXT)] or xs for role, xs in found.items()}
    return found
