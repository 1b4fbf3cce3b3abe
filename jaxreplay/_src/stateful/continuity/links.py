"""Which values of consecutive steps must be equal, given a buffer's view and codecs."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import jax
import numpy as np

from jaxreplay._src.base import PyTree
from jaxreplay._src.base.arrays import is_key
from jaxreplay._src.steps import Path, Schema, show
from jaxreplay._src.storage import FrameStream, Stacking, Storage
from jaxreplay._src.views.base import View


class Slice(NamedTuple):
    """Some or all of one leaf of a step."""

    leaf: int
    dtype: np.dtype
    where: tuple[PyTree, ...]
    word: np.dtype
    num_words: int

    def bits(self, leaves: PyTree) -> bytes:
        """Unlike floats, these equal themselves even if they are NaN."""
        values = np.asarray(leaves[self.leaf], self.dtype)
        return (values[self.where] if self.where else values).tobytes()

    def words(self, bits: bytes, num_envs: int) -> np.ndarray:
        """Returns `bits` as `[T, E, n]`."""
        return np.frombuffer(bits, self.word).reshape(-1, num_envs, self.num_words)


class Link(NamedTuple):
    """Within an episode, a step's `present` is the `ahead` of the step before it."""

    present: Slice
    ahead: Slice
    is_obs: bool  # Whether these are the observation and the next one, which also show resets.
    refusal: str | None  # What to say if they differ, or None if that changes no result.


def _slice(schema: Schema, leaf: int, axis: int = 0, part: slice | None = None) -> Slice:
    spec = schema.leaves[leaf]
    where = [part if part and i == axis % spec.ndim else slice(None) for i in range(spec.ndim)]
    shape = (len(range(length)[each]) for length, each in zip(spec.shape, where, strict=True))
    size = math.prod(shape) * spec.dtype.itemsize
    word = np.dtype(f"u{math.gcd(size, 8)}")
    return Slice(leaf, spec.dtype, (..., *where) if part else (), word, size // word.itemsize)


def _leaves(schema: Schema, path: Path) -> list[int]:
    return [
        i
        for i, (full, leaf) in enumerate(zip(schema.paths, schema.leaves, strict=True))
        if full[: len(path)] == path and leaf.size and not is_key(leaf)
    ]


def _of_pair(schema: Schema, leaf: int, next_leaf: int, is_obs: bool, harm: str | None) -> Link:
    refusal = harm and (
        f"`{show(schema.paths[leaf])}` is not the `{show(schema.paths[next_leaf])}` of the step "
        f"before, although no episode has ended, so {harm}. If the env was reset or steps were "
        "left out, end the episode first, with `truncate`. If observations are normalized with "
        "running statistics, store them raw."
    )
    return Link(_slice(schema, leaf), _slice(schema, next_leaf), is_obs, refusal)


def _of_stack(schema: Schema, leaf: int, stacking: Stacking) -> Link:
    assert stacking.axis is not None
    frame = schema.leaves[leaf].shape[stacking.axis] // stacking.num_frames
    older, newer = (slice(None, -frame), slice(frame, None))[:: -1 if stacking.newest_first else 1]
    refusal = (
        f"`{show(schema.paths[leaf])}` is not the stack before it with one new frame, so "
        "`FrameStack` would share nothing, and hold a fraction of its capacity. Add whole stacks, "
        "without running normalization, and check `axis` and `newest_first`. If the env was reset, "
        "leave out any step that only resets it with `mask`, or end the episode with `truncate`."
    )
    present, ahead = (_slice(schema, leaf, stacking.axis, part) for part in (older, newer))
    return Link(present, ahead, False, refusal)


def _streams(storage: Storage) -> Iterator[tuple[FrameStream, list[list[int]]]]:
    """Yields each holder that shares frames, with the leaves under each of its paths."""
    for column in storage.columns:
        if isinstance(column.holder, FrameStream):
            yield column.holder, [_leaves(storage.schema, path) for path in column.paths]


def links_of(storage: Storage, view: View) -> list[Link]:
    schema, stacks = storage.schema, list[Link]()
    obs, next_obs = (
        _leaves(schema, (x or "",)) for x in (schema.fields.obs, schema.fields.next_obs)
    )
    types = [[(schema.paths[i][1:], schema.leaves[i]) for i in x] for x in (obs, next_obs)]
    is_comparable = types[0] == types[1] and schema.knows_episodes
    of_obs = list(zip(obs, next_obs, strict=True)) if is_comparable else []
    harms = dict.fromkeys(of_obs, "an item would join the two" if view.joins_steps else None)
    for holder, (own, *ahead) in _streams(storage):
        for pair in zip(own, ahead[0], strict=True) if ahead else ():
            harms[pair] = harms.get(pair) or "its codec would hold less than its capacity"
        # After a codec that changes the shape, there is no telling where the frames were.
        shapes = [leaf.shape for leaf in jax.tree.leaves(holder.added)]
        if holder.num_frames > 1 and shapes == [schema.leaves[i].shape for i in own]:
            stacks += [_of_stack(schema, leaf, holder.stacking) for leaf in own]
    return [_of_pair(schema, *pair, pair in of_obs, x) for pair, x in harms.items()] + stacks
