"""Compares steps with those before them. It uses only NumPy, so that an actor can run it."""

import operator
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._src.base import PyTree
from jaxreplay._src.stateful.continuity import resets
from jaxreplay._src.stateful.continuity.flags import Flag, needs_jax
from jaxreplay._src.stateful.continuity.links import Link
from jaxreplay._src.stateful.continuity.rows import RUNNING, UNKNOWN, carried, places_of
from jaxreplay._src.steps import Rows

_CHUNK_WORDS = 2**21
_MOST_EXCESS_GAPS = 8
_MOST_ODD_ENVS = 32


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

    last: bytes  # What each env's last step was.
    ahead: list[bytes]  # For each link, the bits of those steps.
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
        self._ones, self._refuses_gaps = b"\1" * len(envs), any(link.refusal for link in links)
        ahead = [bytes(len(envs) * x.ahead.num_words * x.ahead.word.itemsize) for x in links]
        self.seen = Seen(bytes([UNKNOWN]) * len(envs), ahead)

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        return StepCheck, (self.links, self._flags, self._reward, self.envs)

    @property
    def needs_jax(self) -> bool:
        return any(map(needs_jax, self._flags))

    def of_envs(self, envs: range) -> "StepCheck":
        """Returns the same check for a writer, whose envs begin new episodes."""
        return StepCheck(self.links, self._flags, self._reward, envs)

    def end_episodes(self, mask: PyTree) -> None:
        last = np.frombuffer(self.seen.last, np.uint8)
        self.seen = self.seen._replace(last=(last * ~((last == RUNNING) & mask)).tobytes())

    def go_on_from(self, leaves: PyTree, mask: np.ndarray) -> None:
        """Where `mask` is true, takes these `[E]` steps as the last of episodes in progress."""

        def chosen(new: bytes, old: bytes) -> bytes:
            rows = (np.frombuffer(x, np.uint8).reshape(len(mask), -1) for x in (new, old))
            return np.where(mask[:, None], *rows).tobytes()

        last = chosen(bytes([RUNNING]) * len(mask), self.seen.last)
        ahead = map(chosen, (link.ahead.bits(leaves) for link in self.links), self.seen.ahead)
        self.seen = self.seen._replace(last=last, ahead=list(ahead))

    def after(self, rows: Rows, num_rows: int | None = None) -> Seen:
        """Returns what `seen` becomes with these rows, or raises. `num_rows` is None for `add`."""
        if num_rows is None:
            flags = [flag(rows.leaves) for flag in self._flags]
            return self._after_usual_step(rows, flags) or self._after(self.seen, rows, flags, 0)
        seen = self.seen
        for start in range(0, num_rows, self._chunk):
            part = jax.tree.map(operator.itemgetter(slice(start, start + self._chunk)), rows)
            seen = self._after(seen, part, [flag(part.leaves) for flag in self._flags], start)
        return seen

    def _after_usual_step(self, rows: Rows, flags: list[np.ndarray]) -> Seen | None:
        """As `_after` for one row, or None if that may be suspect.

        It works on bytes, since NumPy's many calls would add a tenth to a cycle with vectors.
        """
        seen, num_envs = self.seen, len(self.envs)
        if not flags or seen.streaks or rows.truncate is not None:
            return None
        terminated, truncated = flags[0].tobytes(), flags[1].tobytes()
        keep = self._ones if rows.mask is None else np.asarray(rows.mask).tobytes()
        is_steady = keep == seen.last == self._ones and 1 not in terminated + truncated
        if is_steady and not self._refuses_gaps:  # An episode's end will renew what is remembered.
            return seen
        terminated *= num_envs // len(terminated)
        truncated *= num_envs // len(truncated)
        number, ones = int.from_bytes, int.from_bytes(self._ones)  # `RUNNING` is 1 too.
        is_odd = number(terminated) | number(truncated) | number(keep) ^ ones
        is_odd |= number(seen.last) ^ ones
        if is_odd.bit_count() > _MOST_ODD_ENVS:
            return None
        odd = [env for env, x in enumerate(is_odd.to_bytes(num_envs)) if x] if is_odd else []
        aheads = []
        for link, known in zip(self.links, seen.ahead, strict=True):
            if odd or link.refusal:
                present = bytearray(link.present.bits(rows.leaves))
                ahead, size = bytearray(link.ahead.bits(rows.leaves)), len(known) // num_envs
                for env in odd:
                    part = slice(env * size, (env + 1) * size)
                    if not keep[env]:
                        ahead[part] = present[part] = known[part]
                    elif seen.last[env] != RUNNING:
                        if link.is_obs and present[part] == known[part]:
                            return None
                        present[part] = known[part]
                if link.refusal and present != known:
                    return None
                known = bytes(ahead)
            aheads.append(known)
        last, proper_starts = bytearray(seen.last), seen.proper_starts
        for env in odd:
            ended = terminated[env] | truncated[env]
            proper_starts += keep[env] and last[env] > RUNNING
            if keep[env] or ended:
                last[env] = (RUNNING + ended + terminated[env]) * keep[env]
        return Seen(bytes(last), aheads, None, proper_starts)

    def _discontinuity(self, where: np.ndarray, first_row: int, reason: str) -> Discontinuity:
        row, env = np.argwhere(where)[0]
        return Discontinuity(first_row + int(row), self.envs[env], reason)

    def _after(self, seen: Seen, rows: Rows, flags: list[np.ndarray], first_row: int) -> Seen:
        leaves, num_envs, excess = rows.leaves, len(self.envs), seen.excess_gaps
        words = [[x.words(x.bits(leaves), num_envs) for x in link[:2]] for link in self.links]
        last = np.frombuffer(seen.last, np.uint8)
        places, last = places_of(rows, flags, last, words[0][0].shape[:2])
        is_inside, is_first = places.previous == RUNNING, places.previous > RUNNING
        repeats, aheads = is_first, []
        for link, (present, ahead), known in zip(self.links, words, seen.ahead, strict=True):
            previous, newest = carried(ahead, places.keep, link.ahead.words(known, num_envs)[0])
            aheads.append(newest.tobytes())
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
        return Seen(last.tobytes(), aheads, streaks, proper_starts, excess)
