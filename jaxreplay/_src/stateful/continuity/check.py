"""Compares steps with those before them. It uses only NumPy, so that an actor can run it."""

import operator
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._src.base import PyTree, Rows
from jaxreplay._src.stateful.continuity import resets
from jaxreplay._src.stateful.continuity.links import Link
from jaxreplay._src.stateful.continuity.rows import RUNNING, UNKNOWN, carried, places_of

_CHUNK_WORDS = 2**21
_MOST_EXCESS_GAPS = 8

# The number of a flag's leaf, None if it is never set, or a function of all the leaves.
Flag = int | Callable[[PyTree], PyTree] | None


class Discontinuity(Exception):
    """A step that can't follow its env's step before."""

    def __init__(self, row: int, env: int, reason: str):
        opt_out = "If the steps are as you mean them, pass `check_steps=False` to `Stateful`."
        super().__init__(f"In env {env}, {reason} {opt_out}")
        self.row = row

    def refusal(self, num_rows: int | None) -> ValueError:
        """The error for a user's own call."""
        cause = "" if num_rows is None else f", because of row {self.row}"
        return ValueError(f"Nothing was added{cause}. {self}")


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
        self.links, self._flags, self._reward, self.envs = links, flags, reward, envs
        self._chunk = max(_CHUNK_WORDS // (len(envs) * sum(x.ahead.num_words for x in links)), 1)
        self._all_running = np.full(len(envs), RUNNING).tobytes()
        ahead = [np.zeros((len(envs), x.ahead.num_words), x.ahead.word) for x in links]
        self.seen = Seen(np.full(len(envs), UNKNOWN), ahead)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return StepCheck, (self.links, self._flags, self._reward, self.envs)

    @property
    def needs_jax(self) -> bool:
        return any(map(callable, self._flags))

    def of_envs(self, envs: range) -> "StepCheck":
        """Returns the same check for a writer, whose envs begin new episodes."""
        return StepCheck(self.links, self._flags, self._reward, envs)

    def end_episodes(self, mask: PyTree) -> None:
        is_cut = (self.seen.last == RUNNING) & mask
        self.seen = self.seen._replace(last=np.where(is_cut, UNKNOWN, self.seen.last))

    def after(self, rows: Rows, num_rows: int | None = None) -> Seen:
        """Returns what `seen` becomes with these rows, or raises. `num_rows` is None for `add`."""
        if num_rows is None:
            flags = self._flags_of(rows)
            return self._within_episodes(rows, flags) or self._after(self.seen, rows, flags, 0)
        seen = self.seen
        for start in range(0, num_rows, self._chunk):
            part = jax.tree.map(operator.itemgetter(slice(start, start + self._chunk)), rows)
            seen = self._after(seen, part, self._flags_of(part), start)
        return seen

    def _flags_of(self, rows: Rows) -> list[PyTree]:
        return [rows.leaves[x] if isinstance(x, int) else x and x(rows.leaves) for x in self._flags]

    def _within_episodes(self, rows: Rows, flags: list[PyTree]) -> Seen | None:
        """The usual step, on which nothing ends or begins, takes a fraction of the time."""
        seen, num_envs = self.seen, len(self.envs)
        if not flags or seen.streaks or seen.last.tobytes() != self._all_running:
            return None
        stops = (*flags, rows.truncate, None if rows.mask is None else ~np.asarray(rows.mask))
        if any(x is not None and x is not False and np.count_nonzero(x) for x in stops):
            return None
        aheads = []
        for link, known in zip(self.links, seen.ahead, strict=True):
            # A link that refuses no gap is next compared after an episode's end, which renews it.
            if link.refusal is not None:
                if link.present.words(rows.leaves, num_envs).tobytes() != known.tobytes():
                    return None
                known = link.ahead.words(rows.leaves, num_envs)[0].copy()
            aheads.append(known)
        return Seen(seen.last, aheads, None, seen.proper_starts)

    def _discontinuity(self, where: np.ndarray, first_row: int, reason: str) -> Discontinuity:
        row, env = np.argwhere(where)[0]
        return Discontinuity(first_row + int(row), self.envs[env], reason)

    def _after(self, seen: Seen, rows: Rows, flags: list[PyTree], first_row: int) -> Seen:
        leaves, num_envs, excess = rows.leaves, len(self.envs), seen.excess_gaps
        words = [[part.words(leaves, num_envs) for part in link[:2]] for link in self.links]
        places, last = places_of(rows, flags, seen.last, words[0][0].shape[:2])
        is_inside, is_first = places.previous == RUNNING, places.previous > RUNNING
        repeats, aheads = is_first, []
        for link, (present, ahead), known in zip(self.links, words, seen.ahead, strict=True):
            previous, known = carried(ahead, places.keep, known)
            aheads.append(known)
            is_same = (present == previous).all(2)
            repeats = repeats & is_same if link.is_obs else repeats
            if link.refusal is not None:
                num_gaps = np.count_nonzero(is_gap := is_inside > is_same)
                if not flags:
                    beyond_half = num_gaps - np.count_nonzero(is_inside) / 2
                    excess = max(excess + float(beyond_half) / num_envs, 0)
                if num_gaps and (flags or excess > _MOST_EXCESS_GAPS):
                    raise self._discontinuity(is_gap, first_row, link.refusal)

        streaks, num_repeats = None, np.count_nonzero(repeats)
        proper_starts = seen.proper_starts + int(np.count_nonzero(is_first) - num_repeats)
        if self.links[0].is_obs and (num_repeats or seen.streaks):
            of_obs = (pair for link, pair in zip(self.links, words, strict=True) if link.is_obs)
            obs = [np.dstack([x.view(np.uint8) for x in xs]) for xs in zip(*of_obs, strict=True)]
            rewards = (np.asarray(leaves[i]).reshape(*repeats.shape, -1) for i in self._reward)
            is_idle = ~np.any([places.ended, *(x.any(2) for x in rewards)], 0)
            lengths, streaks = resets.followed(seen.streaks, places, repeats, is_idle, *obs)
            if (is_refused := lengths >= resets.too_long(proper_starts)).any():
                reason = resets.advice(bool(is_idle[is_refused][0]))
                raise self._discontinuity(is_refused, first_row, reason)
        return Seen(last, aheads, streaks, proper_starts, excess)
