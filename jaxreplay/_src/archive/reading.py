"""Copies stored steps from a buffer's state to the host, through the buffer's public methods."""

import functools

import jax
import numpy as np

from jaxreplay._src.archive.shard import COMPUTED_FLAGS, Leaf, ShardLayout, ShardSteps
from jaxreplay._src.base import Array
from jaxreplay._src.base.arrays import is_key, zeroed
from jaxreplay._src.base.jax_internals import generator_of
from jaxreplay._src.base.settings import settings
from jaxreplay._src.buffer import Buffer, Sharded, State
from jaxreplay._src.rings import Position
from jaxreplay._src.steps import FLAGS, Index, functions_of
from jaxreplay._src.steps.fields import names_of
from jaxreplay._src.storage import StoredSteps
from jaxreplay._src.views.base import Item
from jaxreplay._src.views.steps import Steps

# Every read is padded to one of these sizes, so that `get` is compiled only a few times.
_SIZES = (16, 128, 1024, 8192)
_ROLES = ("obs", "reward", "next_obs", "terminated", "truncated")  # Part of the format.
_LARGEST_READ = 2**26  # In bytes.


def _head(leaf: Array, count: int) -> np.ndarray:
    data = jax.random.key_data(leaf) if is_key(leaf) else leaf
    return np.asarray(data)[:count].copy()


def most_rows(layout: ShardLayout) -> int:
    """For one read. It goes by the decoded size, since a codec may render a few numbers."""
    return max(n for n in _SIZES if n == _SIZES[0] or n <= layout.steps_in(_LARGEST_READ))


@settings
class _WholeSteps(Steps):
    """Also reads the fields that only some steps hold, and returns computed flags as `next`."""

    def read(self, steps: StoredSteps, at: Position, key: Array | None) -> Item:
        schema, item = steps.schema, super().read(steps, at, key)
        item.data.update({x: zeroed(steps.has(x, at), steps.field(x, at)) for x in steps.hidden})
        flags = {role: getattr(steps.marks(at), role) for role in functions_of(schema.fields)}
        if "truncated" in flags:
            # Only the truncations that the steps show. A loader finds the others by the episode
            # numbers, and refuses an `example` that would hide them.
            shown = jax.vmap(functools.partial(schema.computed_flag, "truncated"))
            flags["truncated"] &= shown(jax.tree.leaves(schema.step(item.data)))
        return item._replace(extras={"next": flags})


class StateReader:
    """Reads the steps of one state, which it names by `env` and an int64 `t`."""

    def __init__(self, buffer: Buffer | Sharded, state: State):
        self._buffer, self._state = buffer, state
        span = buffer.span(state)
        if isinstance(span[0], jax.core.Tracer):
            raise ValueError(
                "`Archive.write` writes files, so it can't run under `jit`, `scan` or `vmap`. "
                "Call it from Python, between chunks of the compiled loop."
            )
        self._oldest, self._end = (np.asarray(part, np.int64).reshape(-1) for part in span)
        self._computed = {role: COMPUTED_FLAGS[role] for role in functions_of(state.schema.fields)}
        self._paths = (*state.schema.paths, *((name,) for name in self._computed.values()))

    def span(self, near: np.ndarray | None) -> tuple[np.ndarray, np.ndarray]:
        """Returns `[E]` `(oldest, end)`. A state counts modulo 2^32, so `near` picks the value."""
        size = (self._end - self._oldest) % 2**32
        if near is None:
            return self._oldest % 2**32, self._oldest % 2**32 + size
        end = near + (self._end - near + 2**31) % 2**32 - 2**31
        end = np.where(end < size, end + 2**32, end)
        return end - size, end

    def _get(self, env: np.ndarray, t: np.ndarray) -> tuple[list[Array], Array | None]:
        padding = (0, next(n for n in _SIZES if n >= len(t)) - len(t))
        env = np.pad(env, padding, constant_values=-1)
        index = Index(env.astype(np.int32), np.pad(t, padding).astype(np.int32))
        batch = self._buffer.get(self._state, index, view=_WholeSteps())
        return [*jax.tree.leaves(batch.data), *map(batch.next.get, self._computed)], batch.episode

    def layout(self) -> ShardLayout:
        """Takes shapes and dtypes from a real batch, since a codec may decode to others."""
        schema, nothing = self._state.schema, np.zeros(0, np.int64)
        leaves = []
        for path, leaf in zip(self._paths, self._get(nothing, nothing)[0], strict=True):
            data, generator = _head(leaf, 0), generator_of(leaf) if is_key(leaf) else None
            leaves.append(Leaf(path, data.shape[1:], data.dtype.name, generator))
        names = names_of(schema.fields).items()
        roles = {role: name for role, name in names if role in _ROLES and name in schema.numbered}
        roles |= self._computed
        is_flagless = schema.knows_episodes and not roles.keys() & FLAGS
        return ShardLayout(len(self._end), roles, tuple(leaves), is_flagless)

    def rows(self, env: np.ndarray, t: np.ndarray) -> ShardSteps:
        """Copies stored steps to the host, at most `most_rows` of them."""
        leaves, episode = self._get(env, t)
        values = (_head(leaf, len(t)) for leaf in leaves)
        numbers = np.zeros(len(t), np.int32) if episode is None else _head(episode, len(t))
        return ShardSteps(env, t, numbers, dict(zip(self._paths, values, strict=True)))


def places(start: np.ndarray, stop: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Lists `(env, t)` for each env's steps from `start` up to `stop`, with envs interleaved."""
    counts = np.maximum(stop - start, 0)
    env = np.repeat(np.arange(len(counts)), counts)
    offset = np.arange(len(env)) - (np.cumsum(counts) - counts)[env]
    order = np.argsort(offset, kind="stable")
    return env[order], (start[env] + offset)[order]
