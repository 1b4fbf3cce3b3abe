"""Finds out whether a run repeats the archived steps, or where it starts to differ.

A run that resumes from an older checkpoint adds steps at a `t` that is already archived. They are
the same steps if its envs were restored too, and new steps otherwise. A step is skipped only after
it has been compared with one on disk. In doubt it is new, since a duplicate loses nothing.
"""

import pathlib
import zlib

import numpy as np

from jaxreplay._src.archive import shard
from jaxreplay._src.archive.reading import StateReader, most_rows, places
from jaxreplay._src.archive.shard import ShardLayout, ShardSteps
from jaxreplay._src.host import interrupts
from jaxreplay._src.steps import FLAGS, Path
from jaxreplay._src.steps.field_names import ACTIONS

# The columns of a step's fingerprint: checksums of three sets of leaves, and its episode number.
_WHOLE, _TRAJECTORY, _REWARD, _EPISODE = range(4)
_NOT_ON_DISK = -1
_NUM_RECENT = 16


def _bytes_of(values: np.ndarray) -> np.ndarray:
    """Returns `[N, ...]` values as uint8 `[N, bytes]`, in which a NaN equals itself."""
    return np.ascontiguousarray(values.reshape(len(values), values[:1].size)).view(np.uint8)


def _trajectory_leaves(layout: ShardLayout) -> list[Path]:
    """Returns the leaves that tell what the agent saw and did."""
    roles, paths = layout.roles, sorted(leaf.path for leaf in layout.leaves)
    if "obs" not in roles:
        return [path for path in paths if path not in [(roles.get(role),) for role in FLAGS]]
    return [path for path in paths if path[0] in (roles["obs"], roles.get("next_obs"), *ACTIONS)]


def _fingerprints(layout: ShardLayout, rows: ShardSteps) -> np.ndarray:
    """Returns int64 `[N, 4]`. It leaves out `truncated`, which `truncate` may set later."""

    def checksums(paths: list[Path], sums: list[int]) -> list[int]:
        for path in paths:
            sums = list(map(zlib.crc32, _bytes_of(rows.values[path]), sums))
        return sums

    roles, leaves, zeros = layout.roles, _trajectory_leaves(layout), [0] * len(rows.t)
    others = sorted(rows.values.keys() - {*leaves, (roles.get("truncated"),)})
    trajectory = checksums(leaves, zeros)
    reward = checksums([path for path in others if path[:1] == (roles.get("reward"),)], zeros)
    return np.stack([checksums(others, trajectory), trajectory, reward, rows.episode], 1)


class History:
    """Fingerprints of the archived steps. A shard's are computed when they are first needed."""

    def __init__(self, directory: pathlib.Path, layout: ShardLayout):
        self._paths = [shard.path_in(directory, n) for n in reversed(shard.numbers(directory))]
        self._layout = layout
        self._runs: dict[pathlib.Path, np.ndarray] = {}
        self._fingerprints: dict[pathlib.Path, np.ndarray] = {}

    def at(self, env: np.ndarray, t: np.ndarray) -> np.ndarray:
        """Returns `[N, 4]`, the fingerprint of the step last archived at each `(env, t)`."""
        found = np.full((len(t), 4), _NOT_ON_DISK, np.int64)
        for path in filter(pathlib.Path.exists, self._paths):
            if not (is_sought := found[:, _WHOLE] == _NOT_ON_DISK).any():
                break
            if path not in self._runs:
                with shard.opened(path) as file:
                    self._runs[path] = file.array("runs")
            envs, first, lengths = self._runs[path].T
            # Runs are sorted by env and then by `t`, which is also how complex numbers sort.
            run = np.searchsorted(envs + 1j * first, env + 1j * t, side="right") - 1
            offset = t - first[run]
            here = is_sought & (envs[run] == env) & (offset >= 0) & (offset < lengths[run])
            if here.any():
                if path not in self._fingerprints:
                    with shard.opened(path) as file:
                        self._fingerprints[path] = _fingerprints(self._layout, file.rows())
                row = (np.cumsum(lengths) - lengths)[run] + offset
                found[here] = self._fingerprints[path][row[here]]
        return found

    def first_difference(
        self, source: StateReader, start: np.ndarray, stop: np.ndarray, may_be_written_back: bool
    ) -> np.ndarray:
        """Returns each env's first `t` from `start` at which state and archive differ, or `stop`.

        With `may_be_written_back`, it is enough that the trajectories match, unless that shows
        too little: they are constant, or no reward matches.
        """
        first = {_WHOLE: stop.copy(), _TRAJECTORY: stop.copy()}
        limit = first[_TRAJECTORY if may_be_written_back else _WHOLE]
        extremes, has_same_reward = set[int](), False
        (envs, ts), most = places(start, stop), most_rows(self._layout)
        for i in range(0, len(ts), most):
            interrupts.stop_on_ctrl_c()
            env, t = envs[i : i + most], ts[i : i + most]
            if not (t < limit[env]).any():
                continue
            ours = _fingerprints(self._layout, source.rows(env, t))
            differs = ours != self.at(env, t)
            for column, bound in first.items():
                np.minimum.at(bound, env[differs[:, column]], t[differs[:, column]])
            extremes |= {ours[:, _TRAJECTORY].min(), ours[:, _TRAJECTORY].max()}
            has_same_reward |= not differs[:, _REWARD].all()
        return limit if len(extremes) > 1 and has_same_reward else first[_WHOLE]


class RunTracker:
    """Follows one sequence of states, each of which continues the one before."""

    def __init__(self, directory: pathlib.Path, layout: ShardLayout, end: np.ndarray):
        self._directory, self._layout = directory, layout
        self._began_empty = not end.any()
        self._history: History | None = None
        self._recent: ShardSteps | None = None
        # [E], each env's first `t` that is neither archived nor skipped. None before any `write`.
        self.seen: np.ndarray | None = None
        # [E], added to the episode numbers. A loader ends an episode where its number changes.
        self.episode_offset = np.zeros(layout.num_envs, np.int32)

    def is_continued_by(
        self, source: StateReader, oldest: np.ndarray, end: np.ndarray, is_owned: bool
    ) -> bool:
        """Whether a state has gone on from the last one, as far as its newest steps show.

        One that a `Stateful` owns has, even if `write_back` has changed them.
        """
        recent = self._recent
        if self.seen is None or recent is None or (end < self.seen).any():
            return False
        if is_owned or not (is_stored := recent.t >= oldest[recent.env]).any():
            return True
        now, roles = source.rows(recent.env, recent.t).values, self._layout.roles
        changed = [
            (_bytes_of(now[path]) != _bytes_of(recent.values[path])).any(1)[is_stored].mean()
            for path in _trajectory_leaves(self._layout)
        ]
        # Without an `obs`, any field may be one for `write_back`, but hardly most of every field.
        return not any(changed) if "obs" in roles else min(changed, default=0) <= 0.5

    def note_progress(self, source: StateReader, oldest: np.ndarray, seen: np.ndarray) -> None:
        self.seen = seen
        env, t = places(np.maximum(oldest, seen - -(-_NUM_RECENT // len(seen))), seen)
        self._recent = source.rows(env[-_NUM_RECENT:], t[-_NUM_RECENT:])

    def first_new(
        self, source: StateReader, oldest: np.ndarray, end: np.ndarray, cursor: np.ndarray
    ) -> np.ndarray:
        """Returns `[E]`, the `t` from which to append, given the archive's `cursor`."""
        is_first = self.seen is None
        seen = np.zeros_like(cursor) if self.seen is None else self.seen
        start, stop = np.maximum(oldest, seen), np.minimum(end, cursor)
        if (seen >= cursor).all():
            self._history = None
            return start
        self._history = history = self._history or History(self._directory, self._layout)
        first = history.first_difference(source, start, stop, may_be_written_back=is_first)
        differs = first < stop
        # A run that did not come from a checkpoint can still begin like the last one, by chance.
        if self._began_empty or (is_first and differs[start < stop].all()):
            first = np.where(oldest == 0, 0, first)
        # These envs go on at the archive's next `t`, but nothing shows that it is the same run.
        unproven = np.flatnonzero((seen < cursor) & (oldest == cursor))
        last_episode = history.at(unproven, cursor[unproven] - 1)[:, _EPISODE]
        self.episode_offset[unproven] = last_episode + 1
        return np.where(differs, first, np.maximum(cursor, start))
