"""Holds observations as a stream of frames, in which neighbouring stacks overlap.

A stack that continues the stream adds one frame, or none if it is the previous `next_obs` again.
Any other stack is appended whole. A step's record is where its stack begins, so reading is one
slice, and nothing here knows how an env pads its stacks at a reset.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._src.base.arrays import arange, delayed, select, take, wrap
from jaxreplay._src.base.schema import show
from jaxreplay._src.base.settings import pytree
from jaxreplay._src.base.types import PyTree
from jaxreplay._src.rings.grids import GridSize
from jaxreplay._src.rings.ring import WritePlan
from jaxreplay._src.storage.columns import Column, SharedHolder, Transform, Written, led_by
from jaxreplay._src.storage.table import Table, to_bits

_MOST_SLICES, _VECTOR = 32, 256


@pytree
class Frames:
    values: list[jax.Array]
    end: jax.Array  # [E], the next frame's position in the stream, modulo 2^32.
    cursor: jax.Array  # [E], its slot.
    # The newest stack, as [E, num_frames, n] bits. Adding compares with it, and not with
    # `values`, which later codecs may have changed, and which XLA would copy.
    newest: PyTree
    has_newest: jax.Array  # [E]


@dataclasses.dataclass(frozen=True)
class Stacking:
    """How one value splits into frames. With no `axis`, the whole value is one frame."""

    num_frames: int = 1
    axis: int | None = None
    newest_first: bool = False

    def split(self, value: jax.Array, num_axes: int) -> jax.Array:
        """`[..., num_frames, *frame]`, oldest first. A frame keeps its part of the stack's axis."""
        if self.axis is None:
            return jnp.expand_dims(value, num_axes)
        axis = num_axes + self.axis % (value.ndim - num_axes)
        parts = (self.num_frames, value.shape[axis] // self.num_frames)
        value = value.reshape(*value.shape[:axis], *parts, *value.shape[axis + 1 :])
        return jnp.moveaxis(jnp.flip(value, axis) if self.newest_first else value, axis, num_axes)

    def join(self, frames: jax.Array, num_axes: int) -> jax.Array:
        if self.axis is None:
            return jnp.squeeze(frames, num_axes)
        axis = num_axes + self.axis % (frames.ndim - num_axes - 1)
        return jax.lax.collapse(jnp.moveaxis(frames, num_axes, axis), axis, axis + 2)


class _Plan(NamedTuple):
    stacks: list[PyTree]  # [T, E, num_frames, ...] for `obs`, and for `next_obs` if there is one.
    fresh: list[jax.Array]  # [T, E], how many of each stack's frames are appended.
    ends: list[jax.Array]  # [T, E], the frames appended up to and including that stack.
    newest: PyTree


def _frame_bits(stack: jax.Array) -> jax.Array:
    """`[T, E, num_frames, n]`, from stacks led by those three axes."""
    bits = to_bits(stack)
    return bits.reshape(*bits.shape[:3], math.prod(bits.shape[3:]))


def _differs(earlier: jax.Array, later: jax.Array, shift: int) -> jax.Array:
    """`[T, E]`, whether `later` does not begin with the frames of `earlier` from `shift` on.

    XLA vectorizes an OR of slices but not a reduction, so large stacks are folded first. The last
    slice may overlap the one before, which lets each be a whole number of vectors.
    """
    *lead, num_frames, frame = earlier.shape
    skip, size = shift * frame, (num_frames - shift) * frame
    earlier, later = (x.reshape(*lead, num_frames * frame) for x in (earlier, later))
    width = min(size, -(-size // (_MOST_SLICES * _VECTOR)) * _VECTOR)
    changes = (
        earlier[..., skip + i : skip + i + width] ^ later[..., i : i + width]
        for i in (*range(0, size - width, width or 1), size - width)
    )
    return functools.reduce(jnp.bitwise_or, changes).any(2)


def _continues(earlier: PyTree, later: PyTree, shift: int) -> jax.Array:
    differs = jax.tree.map(lambda a, b: _differs(a, b, shift), earlier, later)
    return ~functools.reduce(jnp.logical_or, jax.tree.leaves(differs))


class FrameStream(SharedHolder):
    def __init__(
        self,
        added: PyTree,
        stacking: Stacking,
        after: Transform,
        num_stacks: int,
        size: GridSize,
    ):
        super().__init__(after.spec, size)
        self.added, self.stacking, self.after, self.num_stacks = added, stacking, after, num_stacks
        self.num_frames = stacking.num_frames
        self.table = Table.of_tree(after.spec, size)

    @classmethod
    def on(cls, column: Column, stacking: Stacking, episode_length: int) -> Column:
        """`column`, held in a stream with room for a full ring of such episodes."""
        if column.holder.is_shared:
            raise ValueError(
                f"`{show(column.paths[0])}` has two codecs that share frames. Keep one: "
                "`FrameStack` shares `next_obs` too."
            )
        spec, steps, frames = column.holder.spec, column.holder.length, stacking.num_frames
        split = jax.eval_shape(lambda value: _each(stacking.split, value, 0), spec)
        frame = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), split)
        # Each episode in the ring, the two partial ones too, begins with a whole stack. Room for
        # two more lets `has_room` assume the worst of the next step.
        length = steps + frames * (-(-steps // episode_length) + 1) + 2 * frames
        size = column.holder.size._replace(length=length)
        holder = cls(spec, stacking, Transform(frame), len(column.paths), size)
        return dataclasses.replace(column, holder=holder)

    def then(
        self, encode: Callable[[PyTree], PyTree], decode: Callable[[PyTree], PyTree]
    ) -> "FrameStream":
        after = self.after.then(encode, decode)
        return FrameStream(self.added, self.stacking, after, self.num_stacks, self.size)

    def age(self, arrays: Frames, record: jax.Array, env: jax.Array) -> jax.Array:
        return take(arrays.end, env) - record

    def pointing_to(self, age: jax.Array) -> jax.Array:
        return -age

    def num_needed(self, arrays: Frames, oldest: jax.Array, size: jax.Array) -> jax.Array:
        # With no step stored, the next one may still continue the newest stack.
        return jnp.where(size > 0, arrays.end - oldest, self.num_frames)

    def summary(self, arrays: Frames) -> dict[str, PyTree]:
        return {"newest": arrays.newest, "has_newest": arrays.has_newest}

    def with_summary(self, arrays: Frames, summary: dict[str, PyTree]) -> Frames:
        return dataclasses.replace(
            arrays, newest=summary["newest"], has_newest=summary["has_newest"]
        )

    def init(self) -> Frames:
        stacks = jax.tree.map(jnp.zeros_like, led_by((1, self.num_envs), self.added))
        newest = jax.tree.map(lambda x: _frame_bits(self.stacking.split(x, 2))[0], stacks)
        end, cursor = (jnp.zeros(self.num_envs, jnp.int32) for _ in range(2))
        return Frames(self.table.init(), end, cursor, newest, jnp.zeros(self.num_envs, bool))

    def most_evicted(self, num_rows: int) -> int:
        # No two steps begin at one frame, so each frame written pushes out at most one step.
        return num_rows * self.num_stacks * self.num_frames

    def _plan(self, arrays: Frames, values: list[PyTree], write: WritePlan) -> _Plan:
        stacks = [_each(self.stacking.split, value, 2) for value in values]
        bits = [jax.tree.map(_frame_bits, stack) for stack in stacks]

        if write.num_rows == 1:
            previous = jax.tree.map(lambda stack: stack[None], arrays.newest)
        else:
            latest = self.size.platform.running_max(
                jnp.where(write.keep, arange(write.num_rows)[:, None], -1)
            )

            def stacks_of(row: jax.Array) -> PyTree:
                place = (jnp.maximum(row, 0), arange(self.num_envs)[None])
                old = jax.tree.map(lambda stack: stack[None], arrays.newest)
                return select(row >= 0, jax.tree.map(lambda x: take(x, place), bits[-1]), old)

            previous = stacks_of(delayed(latest, jnp.full_like(latest[0], -1)))
            newest = jax.tree.map(lambda stack: stack[0], stacks_of(latest[-1:]))

        has_previous = arrays.has_newest[None] | (write.offset > 0)
        whole = jnp.int32(self.num_frames)
        if self.num_stacks == 1:
            fresh = [jnp.where(has_previous & _continues(previous, bits[0], 1), 1, whole)]
        else:
            fresh = [
                jnp.where(has_previous & _continues(previous, bits[0], 0), 0, whole),
                jnp.where(_continues(bits[0], bits[1], 1), 1, whole),
            ]
        fresh = [jnp.where(write.keep, number, 0) for number in fresh]
        end = self.size.platform.running_sum(sum(fresh[1:], fresh[0]))
        if write.num_rows == 1:
            # The same as `write.keep`, but it waits for the comparison, so this is done in place.
            newest = select(end[0] > 0, jax.tree.map(lambda x: x[0], bits[-1]), arrays.newest)
        return _Plan(stacks, fresh, [end - number for number in fresh[1:]] + [end], newest)

    def write(self, arrays: Frames, values: list[PyTree], write: WritePlan) -> Written:
        plan = self._plan(arrays, values, write)
        total = plan.ends[-1][-1]
        back = arange(-self.num_frames, 0)[None, None]
        env = jnp.broadcast_to(arange(self.num_envs)[None, :, None], (*write.keep.shape, back.size))
        frames = arrays.values
        for stack, fresh, end in zip(plan.stacks, plan.fresh, plan.ends, strict=True):
            offset = end[..., None] + back
            mask = (-back <= fresh[..., None]) & (total[None, :, None] - offset <= self.length)
            slot = wrap(arrays.cursor[None, :, None] + offset, self.length)
            frames = self.table.write_tree(frames, self.after.encode(stack, 3), env, slot, mask)

        records = [arrays.end[None] + end - self.num_frames for end in plan.ends]
        # An episode's first observation has nothing to continue, so it is no sign of misuse.
        usual = [0, 1] if self.num_stacks == 2 else [1]
        unshared = (plan.fresh[0] > usual[0]) & (write.episode_length > 1)
        unshared |= (plan.fresh[-1] > 1) & (self.num_stacks == 2)
        cursor = wrap(arrays.cursor + total, self.length)
        has_newest = arrays.has_newest | (total > 0)
        return Written(
            Frames(frames, arrays.end + total, cursor, plan.newest, has_newest), records, unshared
        )

    def read(self, arrays: Frames, record: jax.Array, env: jax.Array) -> PyTree:
        age = jnp.clip(self.age(arrays, record, env), 0, self.length)
        order = arange(self.num_frames)[:: -1 if self.stacking.newest_first else 1]
        start = (take(arrays.cursor, env) - age)[..., None]
        slot = wrap(start + jnp.broadcast_to(order, (*env.shape, self.num_frames)), self.length)
        envs = jnp.broadcast_to(env[..., None], slot.shape)
        frames = self.table.read_tree(arrays.values, self.spec, envs, slot)
        return _each(self.stacking.join, self.after.decode(frames, slot.ndim), env.ndim)

    def retains(self, arrays: Frames, record: jax.Array, env: jax.Array) -> jax.Array:
        return self.age(arrays, record, env) <= self.length

    def has_room(
        self, arrays: Frames, values: list[PyTree], write: WritePlan, oldest: jax.Array
    ) -> jax.Array:
        plan = self._plan(arrays, values, write)
        # In an empty ring, the oldest step will be the first one of this write.
        is_first = write.keep & (write.added == 1)
        first = jnp.where(is_first, plan.ends[0] - self.num_frames, 0).sum(0, dtype=jnp.int32)
        base = jnp.where(write.before.size > 0, oldest - arrays.end, first)
        in_use = delayed(plan.ends[-1], jnp.zeros_like(base)) - base[None]
        # Assuming the worst of each step means that a full stream stays full.
        return in_use + self.most_evicted(1) <= self.length


def _each(function: Callable[[jax.Array, int], jax.Array], tree: PyTree, num_axes: int) -> PyTree:
    return jax.tree.map(lambda leaf: function(leaf, num_axes), tree)
