"""Stores observations as a stream of frames, in which consecutive stacks overlap.

A stack that follows on from the stream adds one frame, or none if it repeats the previous
`next_obs`. Every other stack is appended in full. A step's record is the position where its stack
begins, so a read is one slice, and nothing here needs to know how an env pads stacks at a reset.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxreplay._src.base import Array, Function, PyTree, pytree
from jaxreplay._src.base.arrays import arange, delayed, select, take, to_bits, with_axes, wrap
from jaxreplay._src.rings import GridSize, Position, WritePlan
from jaxreplay._src.steps import show
from jaxreplay._src.storage.columns import Column, Transform
from jaxreplay._src.storage.holders import RingArrays, RingHolder, Usage, Written
from jaxreplay._src.storage.part import Saved

_MOST_SLICES, _VECTOR = 32, 256


@pytree
class Frames(RingArrays):
    end: Array  # [E], the next frame's position in the stream, modulo 2^32.
    # The newest stack, as [E, num_frames, n] bits. New stacks are compared with this and not with
    # `values`, which later codecs may have changed, and which XLA would then copy.
    newest: PyTree
    has_newest: Array  # [E]


@dataclasses.dataclass(frozen=True)
class Stacking:
    """How one value splits into frames. With no `axis`, the whole value is one frame."""

    num_frames: int = 1
    axis: int | None = None
    newest_first: bool = False

    def split(self, value: Array, num_axes: int) -> Array:
        """Returns `[..., num_frames, *frame]`, oldest first. Each frame keeps the stack's axis."""
        if self.axis is None:
            return jnp.expand_dims(value, num_axes)
        axis = num_axes + self.axis % (value.ndim - num_axes)
        parts = (self.num_frames, value.shape[axis] // self.num_frames)
        value = value.reshape(*value.shape[:axis], *parts, *value.shape[axis + 1 :])
        return jnp.moveaxis(jnp.flip(value, axis) if self.newest_first else value, axis, num_axes)

    def join(self, frames: Array, num_axes: int) -> Array:
        if self.axis is None:
            return jnp.squeeze(frames, num_axes)
        axis = num_axes + self.axis % (frames.ndim - num_axes - 1)
        return jax.lax.collapse(jnp.moveaxis(frames, num_axes, axis), axis, axis + 2)


class Appends(NamedTuple):
    """The frames that a write appends to the stream."""

    stacks: list[PyTree]  # [T, E, num_frames, ...] for `obs`, and for `next_obs` if there is one.
    fresh: list[Array]  # [T, E], how many of each stack's frames are appended.
    ends: list[Array]  # [T, E], the frames appended up to and including that stack.
    newest: PyTree


# The arrays, what the stream holds for each frame of the stacks, and any other ring's usage.
Entries = tuple[Frames, list[PyTree], tuple[Usage, ...]]


def _frame_bits(stack: Array) -> Array:
    """Flattens each frame to bits, for an array of shape `[T, E, num_frames, n]`."""
    bits = to_bits(stack)
    return bits.reshape(*bits.shape[:3], math.prod(bits.shape[3:]))


def _differs(earlier: Array, later: Array, shift: int) -> Array:
    """Returns `[T, E]`, true unless `later` begins with the frames of `earlier` from `shift` on.

    XLA vectorizes an OR of slices but not a reduction, so large stacks are first folded by OR. The
    last slice may overlap the one before, which lets each be a whole number of vectors.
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


def _continues(earlier: PyTree, later: PyTree, shift: int) -> Array:
    differs = jax.tree.map(lambda a, b: _differs(a, b, shift), earlier, later)
    return ~functools.reduce(jnp.logical_or, jax.tree.leaves(differs))


class FrameStream(RingHolder):
    """A holder whose steps share entries, so the room that they need depends on their values.

    A value can't be rewritten, and old steps are evicted early when the entries run out.
    """

    def __init__(
        self,
        added: PyTree,
        stacking: Stacking,
        after: Transform,
        num_stacks: int,
        size: GridSize,
        entry: PyTree = None,
    ):
        super().__init__(after.spec, size, entry)
        self.added, self.stacking, self.after, self.num_stacks = added, stacking, after, num_stacks
        self.num_frames = stacking.num_frames

    @classmethod
    def on(cls, column: Column, stacking: Stacking, episode_length: int) -> Column:
        """Moves `column` into a stream with room for a full ring of episodes of this length."""
        if isinstance(column.holder, FrameStream):
            column.holder.check_takes_codecs()
            raise ValueError(
                f"`{show(column.paths[0])}` has two codecs that share frames. Keep one: "
                "`FrameStack` shares `next_obs` too."
            )
        spec, steps, frames = column.holder.spec, column.holder.length, stacking.num_frames
        split = jax.eval_shape(lambda value: _each(stacking.split, value, 0), spec)
        frame = jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), split)
        # Each episode in the ring, even a partial one at either end, begins with a full stack. Room
        # for two more stacks lets `has_room` assume that the next step shares nothing.
        length = steps + frames * (-(-steps // episode_length) + 1) + 2 * frames
        size = column.holder.size._replace(length=length)
        holder = cls(spec, stacking, Transform(frame), len(column.paths), size)
        return dataclasses.replace(column, holder=holder)

    def check_takes_codecs(self) -> None:
        """Raises if no codec may follow."""

    def then(self, encode: Function, decode: Function) -> "FrameStream":
        self.check_takes_codecs()
        after = self.after.then(encode, decode)
        return FrameStream(self.added, self.stacking, after, self.num_stacks, self.size)

    def encode(self, value: PyTree) -> PyTree:
        """Applies the codecs that follow this one to a single value."""
        return self.after.encode(_each(self.stacking.split, value, 0), 1)

    def decode(self, encoded: PyTree) -> PyTree:
        return _each(self.stacking.join, self.after.decode(encoded, 1), 0)

    def age(self, arrays: Frames, record: Array, env: Array) -> Array:
        return take(arrays.end, env) - record

    def init(self) -> Frames:
        stacks = jax.tree.map(jnp.zeros_like, with_axes((1, self.num_envs), self.added))
        newest = jax.tree.map(lambda x: _frame_bits(self.stacking.split(x, 2))[0], stacks)
        end, cursor = (jnp.zeros(self.num_envs, jnp.int32) for _ in range(2))
        return Frames(self.table.init(), cursor, end, newest, jnp.zeros(self.num_envs, bool))

    @property
    def frames_per_step(self) -> int:
        """The most frames that one step appends."""
        return self.num_stacks * self.num_frames

    @property
    def always_held(self) -> int:
        """How many of an env's newest steps are sure to be kept, whatever their values."""
        return self.length // self.frames_per_step

    def most_evicted(self, num_rows: int) -> int:
        """The most steps of an env that a write evicts. No two begin at the same frame."""
        return num_rows * self.frames_per_step

    def _appends(self, arrays: Frames, values: list[PyTree], plan: WritePlan) -> Appends:
        stacks = [_each(self.stacking.split, value, 2) for value in values]
        bits = [jax.tree.map(_frame_bits, stack) for stack in stacks]

        if plan.num_rows == 1:
            previous = jax.tree.map(lambda stack: stack[None], arrays.newest)
        else:
            kept_row = jnp.where(plan.keep, arange(plan.num_rows)[:, None], -1)
            latest = self.size.platform.running_max(kept_row)

            def stacks_of(row: Array) -> PyTree:
                place = (jnp.maximum(row, 0), arange(self.num_envs)[None])
                old = jax.tree.map(lambda stack: stack[None], arrays.newest)
                return select(row >= 0, jax.tree.map(lambda x: take(x, place), bits[-1]), old)

            previous = stacks_of(delayed(latest, jnp.full_like(latest[0], -1)))
            newest = jax.tree.map(lambda stack: stack[0], stacks_of(latest[-1:]))

        has_previous = arrays.has_newest[None] | (plan.offset > 0)
        whole = jnp.int32(self.num_frames)
        if self.num_stacks == 1:
            fresh = [jnp.where(has_previous & _continues(previous, bits[0], 1), 1, whole)]
        else:
            fresh = [
                jnp.where(has_previous & _continues(previous, bits[0], 0), 0, whole),
                jnp.where(_continues(bits[0], bits[1], 1), 1, whole),
            ]
        fresh = [jnp.where(plan.keep, number, 0) for number in fresh]
        end = self.size.platform.running_sum(sum(fresh[1:], fresh[0]))
        if plan.num_rows == 1:
            # The newest stack changes where frames are appended. That follows from the comparison
            # with it, so XLA can overwrite it in place.
            newest = select(end[0] > 0, jax.tree.map(lambda x: x[0], bits[-1]), arrays.newest)
        return Appends(stacks, fresh, [end - number for number in fresh[1:]] + [end], newest)

    def _to_entries(self, arrays: Frames, appends: Appends) -> Entries:
        return arrays, [self.after.encode(stack, 3) for stack in appends.stacks], ()

    def _to_frames(self, arrays: Frames, entries: PyTree, env: Array) -> PyTree:
        """Returns the encoded frames that entries of the stream stand for."""
        return entries

    def write(self, arrays: Frames, values: list[PyTree], plan: WritePlan) -> Written:
        appends = self._appends(arrays, values, plan)
        arrays, entries, other_usage = self._to_entries(arrays, appends)
        total = appends.ends[-1][-1]
        back = arange(-self.num_frames, 0)[None, None]
        env = jnp.broadcast_to(arange(self.num_envs)[None, :, None], (*plan.keep.shape, back.size))
        frames = arrays.values
        for stack, fresh, end in zip(entries, appends.fresh, appends.ends, strict=True):
            offset = end[..., None] + back
            mask = (-back <= fresh[..., None]) & (total[None, :, None] - offset <= self.length)
            slot = wrap(arrays.cursor[None, :, None] + offset, self.length)
            frames = self.table.write_tree(frames, stack, env, slot, mask)

        records = [arrays.end[None] + end - self.num_frames for end in appends.ends]
        usage = Usage(records[0], records[-1] + self.num_frames, self.length), *other_usage
        # An episode's first observation has nothing to follow on from, so it isn't counted.
        usual = [0, 1] if self.num_stacks == 2 else [1]
        unshared = (appends.fresh[0] > usual[0]) & (plan.episode_length > 1)
        unshared |= (appends.fresh[-1] > 1) & (self.num_stacks == 2)
        cursor, end = wrap(arrays.cursor + total, self.length), arrays.end + total
        arrays = dataclasses.replace(arrays, values=frames, cursor=cursor, end=end)
        has_newest = arrays.has_newest | (total > 0)
        arrays = dataclasses.replace(arrays, newest=appends.newest, has_newest=has_newest)
        return Written(arrays, records, unshared, usage)

    def _first_slot(self, arrays: Frames, record: Array, env: Array) -> Array:
        """The slot of each stack's first frame, not yet wrapped around."""
        return take(arrays.cursor, env) - jnp.clip(self.age(arrays, record, env), 0, self.length)

    def read(self, arrays: Frames, record: Array, env: Array) -> PyTree:
        order = arange(self.num_frames)[:: -1 if self.stacking.newest_first else 1]
        start = self._first_slot(arrays, record, env)[..., None]
        slot = wrap(start + jnp.broadcast_to(order, (*env.shape, self.num_frames)), self.length)
        envs = jnp.broadcast_to(env[..., None], slot.shape)
        frames = self._to_frames(arrays, self._entries_at(arrays, envs, slot), envs)
        return _each(self.stacking.join, self.after.decode(frames, slot.ndim), env.ndim)

    def usage(self, arrays: Frames, record: Array, env: Array) -> list[Usage]:
        """Locates the entries that records point to, in each of the rings that a write reports."""
        return [Usage(record, take(arrays.end, env), self.length)]

    def _oldest_after(
        self, arrays: Frames, appends: Appends, plan: WritePlan, oldest: Array
    ) -> Array:
        """Returns `[E]`: where the oldest stack will begin, counted from the stream's end."""
        # In an empty ring, the oldest step will be the first one of this write.
        is_first = plan.keep & (plan.added == 1)
        first = jnp.where(is_first, appends.ends[0] - self.num_frames, 0).sum(0, dtype=jnp.int32)
        return jnp.where(plan.before.size > 0, oldest - arrays.end, first)

    def has_room(
        self, arrays: Frames, values: list[PyTree], plan: WritePlan, oldest: Array
    ) -> Array:
        """`[T, E]`, true for the rows that fit without evicting the step with record `oldest`."""
        appends = self._appends(arrays, values, plan)
        base = self._oldest_after(arrays, appends, plan, oldest)
        in_use = delayed(appends.ends[-1], jnp.zeros_like(base)) - base[None]
        # Assuming that no step shares anything means that a full stream refuses all later steps.
        return in_use + self.frames_per_step <= self.length

    def save_head(self, arrays: Frames, oldest: Array, num_steps: Array) -> Saved:
        # Even with no step stored, the next step may continue the newest stack.
        needed = jnp.where(num_steps > 0, arrays.end - oldest, self.num_frames)
        return {"num_entries": needed, "newest": arrays.newest, "has_newest": arrays.has_newest}

    def load_head(self, arrays: Frames, saved: Saved) -> Frames:
        return dataclasses.replace(arrays, newest=saved["newest"], has_newest=saved["has_newest"])

    def save_record(self, arrays: Frames, record: Array, at: Position) -> Saved:
        return {"entry_age": self.age(arrays, record, at.env)}

    def load_record(self, saved: Saved, at: Position) -> Array:
        return -saved["entry_age"]


def _each(function: Callable[[Array, int], Array], tree: PyTree, num_axes: int) -> PyTree:
    return jax.tree.map(lambda leaf: function(leaf, num_axes), tree)
