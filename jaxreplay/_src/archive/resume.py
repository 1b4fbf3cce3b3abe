"""Finds out whether a resumed run repeats the archived steps, or where it starts to differ.

A run that resumes from an older checkpoint adds steps at a `t` that is already archived. They are
the same steps if its envs were restored too, and new steps otherwise.
"""

import pathlib
import zlib

import numpy as np

from jaxreplay._src.archive import shard
from jaxreplay._src.archive.reading import Source, places
from jaxreplay._src.archive.shard import Layout, Rows
from jaxreplay._src.base import Path
from jaxreplay._src.base.fields import FLAGS

# After a long stretch of matching steps, all earlier steps are assumed to match too. Small steps
# can match by chance, as under a converged policy, and are cheap, so many more are compared.
_MIN_STEPS_PER_ENV, _MAX_STEPS, _MAX_BYTES = 16, 2**20, 2**26


def _compared_leaves(layout: Layout) -> list[Path]:
    """Returns the leaves to compare, without those that `truncate` or `write_back` may change."""
    paths = sorted(leaf.path for leaf in layout.leaves)
    if "obs" in layout.roles:
        names = (layout.roles["obs"], layout.roles.get("next_obs"), "action")
        return [path for path in paths if path[0] in names]
    flags = [(layout.roles.get(role),) for role in FLAGS]
    return [path for path in paths if path not in flags]


class History:
    """Checksums of the archived steps. A shard's are computed when they are first needed."""

    def __init__(self, directory: pathlib.Path, layout: Layout):
        self._paths = [shard.path_in(directory, n) for n in reversed(shard.numbers(directory))]
        self._leaves = _compared_leaves(layout)
        num_steps = min(_MAX_STEPS, layout.steps_in(_MAX_BYTES))
        self._matches_needed = max(_MIN_STEPS_PER_ENV, num_steps // layout.num_envs)
        self._runs: dict[pathlib.Path, np.ndarray] = {}
        self._sums: dict[pathlib.Path, np.ndarray] = {}

    def _checksums(self, rows: Rows) -> np.ndarray:
        sums = [0] * len(rows.t)
        for path in self._leaves:
            values = rows.values[path]
            sums = [zlib.crc32(v.tobytes(), so_far) for v, so_far in zip(values, sums, strict=True)]
        return np.array(sums, np.int64)

    def _archived(self, env: np.ndarray, t: np.ndarray) -> np.ndarray:
        """Returns the checksum of the step last archived at each `(env, t)`, or -1 for none."""
        found = np.full(len(t), -1, np.int64)
        for path in self._paths:
            if path not in self._runs:
                with shard.opened(path) as file:
                    self._runs[path] = file.array("runs")
            envs, first, lengths = self._runs[path].T
            # Runs are sorted by env and then by `t`, which is also how complex numbers sort.
            run = np.searchsorted(envs + 1j * first, env + 1j * t, side="right") - 1
            offset = t - first[run]
            here = (found < 0) & (envs[run] == env) & (offset >= 0) & (offset < lengths[run])
            if here.any():
                if path not in self._sums:
                    with shard.opened(path) as file:
                        self._sums[path] = self._checksums(file.rows())
                found[here] = self._sums[path][((np.cumsum(lengths) - lengths)[run] + offset)[here]]
            if found.min() >= 0:
                break
        return found

    def first_difference(self, source: Source, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """Returns each env's first `t` from `start` at which state and archive differ, or `stop`.

        It searches backwards from `stop`, in windows that double in size.
        """
        first, seen, width = stop.copy(), stop.copy(), self._matches_needed
        while (searching := (seen > start) & (first - seen < self._matches_needed)).any():
            earlier = np.where(searching, np.maximum(start, seen - width), seen)
            envs, ts = places(earlier, seen)
            for i in range(0, len(ts), source.most):
                env, t = envs[i : i + source.most], ts[i : i + source.most]
                archived = self._archived(env, t)
                differs = (archived >= 0) & (archived != self._checksums(source.rows(env, t)))
                np.minimum.at(first, env[differs], t[differs])
            seen, width = earlier, 2 * width
        return first
