"""Tells whether a resumed run repeats the steps that an archive holds, or has departed from them.

A run that resumes from an older checkpoint takes in steps under a `t` that is already archived.
They are the same steps if its envs were restored too, and new ones if not.
"""

import math
import pathlib
import zlib

import numpy as np

from jaxreplay._src.archive.npy import Budget
from jaxreplay._src.archive.reading import Source, places
from jaxreplay._src.archive.shard import Layout, Rows, Shard, shard_numbers, shard_path
from jaxreplay._src.base.schema import FLAGS, Path

# A long run of equal steps is taken to mean that all before it are equal too. Small steps can be
# equal by chance, as under a settled policy, and are cheap, so many more of them are compared.
_FEWEST_EACH_ENV, _MOST_STEPS, _MOST_BYTES = 16, 2**20, 2**26


def _identifying(layout: Layout) -> list[Path]:
    """The leaves that tell steps apart, less those that `truncate` or `write_back` may change."""
    paths = sorted(leaf.path for leaf in layout.leaves)
    if "obs" in layout.roles:
        names = (layout.roles["obs"], layout.roles.get("next_obs"), "action")
        return [path for path in paths if path[0] in names]
    flags = [(layout.roles.get(role),) for role in FLAGS]
    return [path for path in paths if path not in flags]


class History:
    """The steps on disk, as checksums that are computed only for the shards asked about."""

    def __init__(self, directory: pathlib.Path, layout: Layout):
        self._paths = [shard_path(directory, n) for n in reversed(shard_numbers(directory))]
        self._leaves = _identifying(layout)
        affordable = min(_MOST_STEPS, _MOST_BYTES // max(layout.step_bytes, 1))
        self._agreement = max(_FEWEST_EACH_ENV, affordable // layout.num_envs)
        self._runs: dict[pathlib.Path, np.ndarray] = {}
        self._sums: dict[pathlib.Path, np.ndarray] = {}

    def _checksums(self, rows: Rows) -> np.ndarray:
        sums = [0] * len(rows.t)
        for path in self._leaves:
            values = rows.values[path]
            sums = [zlib.crc32(v.tobytes(), so_far) for v, so_far in zip(values, sums, strict=True)]
        return np.array(sums, np.int64)

    def _archived(self, env: np.ndarray, t: np.ndarray) -> np.ndarray:
        """The checksum of the step last archived at each place, or -1 if there is none."""
        found = np.full(len(t), -1, np.int64)
        for path in self._paths:
            if path not in self._runs:
                with Shard(path, Budget(math.inf)) as shard:
                    self._runs[path] = shard.array("runs")
            envs, first, lengths = self._runs[path].T
            # Runs are sorted by env and then by `t`, which is also how complex numbers sort.
            run = np.searchsorted(envs + 1j * first, env + 1j * t, side="right") - 1
            offset = t - first[run]
            here = (found < 0) & (envs[run] == env) & (offset >= 0) & (offset < lengths[run])
            if here.any():
                if path not in self._sums:
                    with Shard(path, Budget(math.inf)) as shard:
                        self._sums[path] = self._checksums(shard.rows())
                found[here] = self._sums[path][((np.cumsum(lengths) - lengths)[run] + offset)[here]]
            if found.min() >= 0:
                break
        return found

    def departure(self, source: Source, start: np.ndarray, stop: np.ndarray) -> np.ndarray:
        """`[E]`, the first `t` from `start` at which the state differs from disk, or `stop`."""
        first, seen, width = stop.copy(), stop.copy(), self._agreement
        while (searching := (seen > start) & (first - seen < self._agreement)).any():
            earlier = np.where(searching, np.maximum(start, seen - width), seen)
            envs, ts = places(earlier, seen)
            for i in range(0, len(ts), source.most):
                env, t = envs[i : i + source.most], ts[i : i + source.most]
                archived = self._archived(env, t)
                differs = (archived >= 0) & (archived != self._checksums(source.rows(env, t)))
                np.minimum.at(first, env[differs], t[differs])
            seen, width = earlier, 2 * width
        return first
