"""Compares steps with those before them. It uses only NumPy, so that an actor can run it."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._src.base import PyTree, Rows
from jaxreplay._src.stateful.continuity import resets
from jaxreplay._src.stateful.continuity.links import Link
from jaxreplay._src.stateful.continuity.rows import RUNNING, UNKNOWN, Places, carried

_CHUNK_WORDS = 2**21
_MOST_EXCESS_GAPS = 8

# The number of a flag's leaf, None if it is never set, or a function of all the leaves.
Flag = int | Callable[[PyTree], PyTree] | None


class Discontinuity(ValueError):
    """A step that can't follow its env's step before."""


class Seen(NamedTuple):
    """What is remembered of `E` envs' steps."""

    last: np.ndarray  # [E], what each env's last step was.
    ahead: list[np.ndarray]  # [E, n] for each link.
    streaks: resets.Streaks | None = None
    proper_starts: int = 0  # The episodes that began elsewhere than the one before had ended.
    # Without flags, each episode begins with a gap. This counts those beyond every second step.
    excess_gaps: float = 0


class StepCheck:
    """Finds gaps within an episode, and resets that are stored as experience."""

    def __init__(self, links: list[Link], flags: tuple[Flag, ...], reward: list[int], envs: range):
        """`flags` are `terminated` and `truncated`, or empty if the steps don't show their ends."""
        self.links, self.flags, self._reward, self.envs = links, flags, reward, envs
        self._chunk = max(_CHUNK_WORDS // (len(envs) * sum(x.ahead.num_words for x in links)), 1)
        ahead = [np.zeros((len(envs), x.ahead.num_words), x.ahead.word) for x in links]
        self.seen = Seen(np.full(len(envs), UNKNOWN), ahead)

    def of_envs(self, envs: range) -> "StepCheck":
        """Returns the same check for a writer, whose envs begin new episodes."""
        return StepCheck(self.links, self.flags, self._reward, envs)

    def end_episodes(self, mask: PyTree) -> None:
        is_cut = (self.seen.last == RUNNING) & mask
        self.seen = self.seen._replace(last=np.where(is_cut, UNKNOWN, self.seen.last))

    def after(self, rows: Rows, num_rows: int | None = None) -> Seen:
        """Returns what `seen` becomes with these rows, or raises. `num_rows` is None for `add`."""
        if num_rows is None:
            return self._after(self.seen, rows, None)
        seen = self.seen
        for start in range(0, num_rows, self._chunk):
            part = jax.tree.map(operator.itemgetter(slice(start, start + self._chunk)), rows)
            seen = self._after(seen, part, start)
        return seen

    def _bools(self, values: PyTree) -> np.ndarray:
        return np.asarray(values, bool).reshape(-1, len(self.envs))

    def _flag(self, flag: Flag, leaves: PyTree, shape: tuple[int, ...]) -> np.ndarray:
        if flag is None:
            return np.zeros(shape, bool)
        return self._bools(leaves[flag] if isinstance(flag, int) else flag(leaves))

    def _places(self, seen: Seen, rows: Rows, shape: tuple[int, ...]) -> tuple[Places, np.ndarray]:
        """Also returns what each env's last step is after these rows."""
        keep = np.ones(shape, bool) if rows.mask is None else self._bools(rows.mask)
        terminated, truncated = [
            self._flag(x, rows.leaves, shape) for x in self.flags or [None] * 2
        ]
        ended = terminated | truncated
        # `truncate`, or a flag on a step that is left out, leaves nothing to compare with.
        kind, is_set = (RUNNING + ended + terminated) * keep, keep | ended
        if rows.truncate is not None:
            cut = self._bools(rows.truncate)
            kind, is_set = kind * (ended | ~cut), is_set | cut
        previous, last = carried(kind, is_set, seen.last)
        return Places(keep, ended, previous * keep), last

    def _refusal(self, where: np.ndarray, first_row: int | None, reason: str) -> Discontinuity:
        row, env = np.argwhere(where)[0]
        place = "" if first_row is None else f", at row {first_row + row}"
        return Discontinuity(
            f"Nothing was added. In env {self.envs[env]}{place}, {reason} If the steps are as you "
            "mean them, pass `check_steps=False` to `Stateful`."
        )

    def _after(self, seen: Seen, rows: Rows, first_row: int | None) -> Seen:
        leaves, num_envs, excess = rows.leaves, len(self.envs), seen.excess_gaps
        words = [[part.words(leaves, num_envs) for part in link[:2]] for link in self.links]
        places, last = self._places(seen, rows, words[0][0].shape[:2])
        is_inside, is_first = places.previous == RUNNING, places.previous > RUNNING
        repeats, aheads = is_first, []
        for link, (present, ahead), known in zip(self.links, words, seen.ahead, strict=True):
            previous, known = carried(ahead, places.keep, known)
            aheads.append(known)
            is_same = (present == previous).all(2)
            repeats = repeats & is_same if link.is_obs else repeats
            if link.refusal is not None:
                num_gaps = np.count_nonzero(is_gap := is_inside > is_same)
                if not self.flags:
                    excess = max(
                        excess + (num_gaps - np.count_nonzero(is_inside) / 2) / num_envs, 0
                    )
                if num_gaps and (self.flags or excess > _MOST_EXCESS_GAPS):
                    raise self._refusal(is_gap, first_row, link.refusal)

        streaks, num_repeats = None, np.count_nonzero(repeats)
        proper_starts = seen.proper_starts + int(np.count_nonzero(is_first) - num_repeats)
        if self.links[0].is_obs and (num_repeats or seen.streaks):
            of_obs = [pair for link, pair in zip(self.links, words, strict=True) if link.is_obs]
            obs = (
                np.dstack([x.view(np.uint8) for x in each]) for each in zip(*of_obs, strict=True)
            )
            rewards = (np.asarray(leaves[i]).reshape(*repeats.shape, -1) for i in self._reward)
            is_idle = ~np.any([places.ended, *(x.any(2) for x in rewards)], 0)
            lengths, streaks = resets.followed(seen.streaks, places, repeats, is_idle, *obs)
            if (is_refused := lengths >= (limit := resets.too_long(proper_starts))).any():
                reason = resets.advice(limit, bool(is_idle[is_refused][0]))
                raise self._refusal(is_refused, first_row, reason)
        return Seen(last, aheads, streaks, proper_starts, excess)
