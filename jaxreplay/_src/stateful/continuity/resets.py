"""Finds resets that are stored as experience: as steps of their own, or as `next_obs`.

Either shows as an episode that begins at the last one's final observation. In an env with few
states that also happens by chance. So it takes a streak of such episodes, none of which came back
to its first observation, as an agent that is stuck near the start does.
"""

from typing import NamedTuple

import numpy as np

from jaxreplay._src.stateful.continuity.rows import RUNNING, TERMINATED, TRUNCATED, Places, carried

_FEWEST = 4
# After a termination, a first step with a reward is either a reset whose reward was shaped, or
# follows a reset that was stored as `next_obs`, which no target uses. So it counts for less.
_WEAK_EVIDENCE = 0.25

_AS_STEP = (
    "If the step after an episode's end only resets the env, as in Gymnasium's vector envs, leave "
    "it out with `mask=~previous_done`."
)
_AS_NEXT_OBS = (
    "If the env returns the reset's observation in place of the final one, as Brax and "
    "Stable-Baselines3 do, store the final one, or use `Fields(next_obs=None)`."
)


class Streaks(NamedTuple):
    lengths: np.ndarray  # [2, E], after truncations and after terminations.
    start: np.ndarray  # [E, n], the first observation of each env's episode.


def too_long(proper_starts: int) -> int:
    """The shortest streak that is refused. It grows so that a long run has none by chance."""
    return _FEWEST + 2 * proper_starts.bit_length()


def advice(is_idle: bool) -> str:
    fixes = (_AS_STEP, _AS_NEXT_OBS)[:: 1 if is_idle else -1]
    return f"episodes keep beginning at the final observation of the one before. {' '.join(fixes)}"


def followed(
    streaks: Streaks | None,
    places: Places,
    repeats: np.ndarray,
    is_idle: np.ndarray,
    obs: np.ndarray,
    next_obs: np.ndarray,
) -> tuple[np.ndarray, Streaks | None]:
    """Returns the `[T, E]` length of the longer streak at each row, and any that go on after them.

    `repeats` marks first steps whose `obs` is the last `next_obs`, and `is_idle` the steps with no
    reward and no flag. The observations are `[T, E, n]`.
    """
    lengths, start = streaks or (np.zeros((2, obs.shape[1])), obs[0])
    is_first = places.previous > RUNNING
    starts, start = carried(obs, is_first, start)
    is_at_start = (next_obs == np.where(is_first[..., None], obs, starts)).all(2)
    came_back = places.keep & is_at_start & (is_first | ~places.ended)
    # A reset step has no flag, so episodes of one step that terminate show nothing.
    after_termination = repeats * ~places.ended * np.where(is_idle, 1, _WEAK_EVIDENCE)
    evidence = np.stack([repeats, after_termination], 1)
    follows_end = np.stack([places.previous == TRUNCATED, places.previous == TERMINATED], 1)
    total = lengths + np.cumsum(follows_end * evidence, 0)
    is_broken = came_back[:, None] | (follows_end & (evidence == 0))
    each = total - np.maximum.accumulate(total * is_broken)
    return each.max(1), Streaks(each[-1], start) if each[-1].any() else None
