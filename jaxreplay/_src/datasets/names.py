"""Recognizes the standard fields under the names that data sets commonly use for them."""

from jaxreplay._src.base import PyTree

# Each standard name, and its aliases.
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

ROLES = tuple(_ALIASES)


def standard_names(data: dict[str, PyTree]) -> dict[str, PyTree]:
    """Returns `data` with every recognized field renamed to its standard name."""
    renamed: dict[str, str] = {}
    for role, aliases in _ALIASES.items():
        # The first group with a match wins, so a `state` next to `observations` stays an extra.
        groups = [role, aliases]
        if role == "obs":
            groups.append("state states")
        if role == "next_obs" and any(key.lower().startswith("state") for key in renamed):
            groups.append("next_state next_states")
        matches = ([key for key in data if key.lower() in group.split()] for group in groups)
        keys = [role] if role in data else next(filter(None, matches), [])
        if len(keys) > 1:
            raise ValueError(
                f"`{keys[0]}` and `{keys[1]}` could both be `{role}`. Choose with "
                f"`rename={{{keys[0]!r}: {role!r}}}`."
            )
        renamed |= dict.fromkeys(keys, role)
    if "obs" not in renamed.values():
        raise ValueError(
            f"The data has no observations: its fields are {', '.join(data) or 'none'}. Name them "
            "with `rename={'your_name': 'obs'}`."
        )
    return {renamed.get(key, key): value for key, value in data.items()}
