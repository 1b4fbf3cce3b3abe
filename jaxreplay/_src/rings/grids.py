"""One device array that holds a record of `width` entries for each env and slot."""

import abc
import dataclasses
import itertools
from typing import NamedTuple, TypeVar

import jax.numpy as jnp
from jax import lax

from jaxreplay._src.base import Array
from jaxreplay._src.base.arrays import INT32_MAX, arange, loop, put_distinct, take
from jaxreplay._src.compute.platforms import Platform

T = TypeVar("T")

_MOST_PADDING = 0.22
# A TPU splits a gather of much longer rows in two, and copies the array to do so.
_LONGEST_ROW = 8192


def _put_records(array: Array, index: tuple[Array, ...], start: int, values: Array) -> Array:
    """As `put`, in the form that XLA's CPU compiler wants. For any other, it copies `values`."""
    axes = [*index, jnp.full_like(index[0], start)] if start else index
    places = jnp.stack([axis.ravel() for axis in axes], -1)
    numbers = lax.ScatterDimensionNumbers((1, 2, 3), (), tuple(range(len(axes))))
    records = values.reshape(len(places), 1, 1, values.shape[-1])
    return lax.scatter(array, places, records, numbers, mode="drop") if records.size else array


class GridSize(NamedTuple):
    """How many records there are, and the platform that they are laid out for."""

    num_envs: int
    length: int
    platform: Platform


@dataclasses.dataclass(frozen=True)
class Grid(abc.ABC):
    """The layout of such an array. The array itself is passed in and out."""

    num_envs: int
    length: int
    width: int

    @property
    @abc.abstractmethod
    def shape(self) -> tuple[int, ...]:
        """The shape of the array."""

    @property
    def strides(self) -> tuple[int, int]:
        """Without tiles: how many entries lie between the records of two envs, and of two slots."""
        raise NotImplementedError

    @abc.abstractmethod
    def read(self, array: Array, env: Array, slot: Array, start: int, size: int) -> Array:
        """Returns `[..., size]`: each record's entries from `start` on."""

    @abc.abstractmethod
    def write(
        self, array: Array, env: Array, slot: Array, mask: Array, start: int, values: Array
    ) -> Array:
        """Sets `[..., size]` entries from `start` on, where `mask` is true. No record repeats."""

    def write_with_first(
        self, array: Array, env: Array, slot: Array, mask: Array, first: Array, values: Array
    ) -> Array:
        """As `write` from entry 0. Where only `first` is true, it sets that entry alone."""
        array = self.write(array, env, slot, mask, 0, values)
        return self.write(array, env, slot, first, 0, values[..., :1])


@dataclasses.dataclass(frozen=True)
class _Plain(Grid):
    """An array of shape `[num_envs, length, width]`, or with the first two axes swapped."""

    time_major: bool
    whole_records: bool

    def _axes(self, env: T, slot: T) -> tuple[T, T]:
        return (slot, env) if self.time_major else (env, slot)

    @property
    def shape(self) -> tuple[int, ...]:
        return *self._axes(self.num_envs, self.length), self.width

    @property
    def strides(self) -> tuple[int, int]:
        return self._axes(self.shape[1] * self.width, self.width)

    def read(self, array: Array, env: Array, slot: Array, start: int, size: int) -> Array:
        if self.whole_records:  # Then the reads of several entries share one gather.
            return take(array, self._axes(env, slot))[..., start : start + size]
        return take(array, (*self._axes(env, slot), slice(start, start + size)))

    def write(
        self, array: Array, env: Array, slot: Array, mask: Array, start: int, values: Array
    ) -> Array:
        # A CPU uses no atomics anyway, and this way all arrays share their indices.
        if self.whole_records:
            index = self._axes(env, jnp.where(mask, slot, self.length))
            return _put_records(array, index, start, values)
        entries = slice(start, start + values.shape[-1])
        return put_distinct(array, (*self._axes(env, slot), entries), values, mask)

    def write_with_first(
        self, array: Array, env: Array, slot: Array, mask: Array, first: Array, values: Array
    ) -> Array:
        """Entry by entry, since a second scatter would be another kernel."""
        entry = jnp.broadcast_to(arange(values.shape[-1]), values.shape)
        env, slot = (jnp.broadcast_to(x[..., None], values.shape) for x in (env, slot))
        mask = mask[..., None] | (first[..., None] & (entry == 0))
        if self.whole_records:
            index = *self._axes(env, jnp.where(mask, slot, self.length)), entry
            return _put_records(array, index, 0, values[..., None])
        return put_distinct(array, (*self._axes(env, slot), entry), values, mask)


@dataclasses.dataclass(frozen=True)
class _Tiled(Grid):
    """An array whose rows are a whole number of a TPU's tiles wide.

    A TPU reads and writes in place only whole rows, or single entries of rows that are one tile
    wide. It would handle a part of a row with a loop over the records.
    """

    platform: Platform
    row_width: int

    def _number(self, env: Array, slot: Array) -> Array:
        return jnp.asarray(env * self.length + slot)

    def _shape(self, num_rows: int) -> tuple[int, int]:
        return self.platform.whole_tiles(num_rows), self.row_width

    def _placed(self, values: Array, start: int, width: int) -> tuple[Array, Array]:
        """Pads `values` to `[..., width]`, beginning at `start`, and flags where they are."""
        stop = start + values.shape[-1]
        padding = [(0, 0)] * (values.ndim - 1) + [(start, width - stop)]
        return jnp.pad(values, padding), (arange(width) >= start) & (arange(width) < stop)


class _SharedRows(_Tiled):
    """Several records in each row."""

    @property
    def _per_row(self) -> int:
        return self.row_width // self.width

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape(-(-self.num_envs * self.length // self._per_row))

    def _locate(self, env: Array, slot: Array) -> tuple[Array, Array]:
        """Returns the row of each record, and its position within that row."""
        return jnp.divmod(self._number(env, slot), self._per_row)

    def read(self, array: Array, env: Array, slot: Array, start: int, size: int) -> Array:
        row, position = self._locate(env, slot)
        # Flattened, since a TPU might pad a short window's axis to a whole tile in each row.
        rows, position = take(array, row.ravel()), position.reshape(-1, 1)
        found = rows[:, start : start + size]
        for i in range(1, self._per_row):
            first = i * self.width + start
            found = jnp.where(position == i, rows[:, first : first + size], found)
        return found.reshape(*row.shape, size)

    def write(
        self, array: Array, env: Array, slot: Array, mask: Array, start: int, values: Array
    ) -> Array:
        row, position = self._locate(env, slot)
        record, is_given = self._placed(values, start, self.width)
        repeated, _ = self._placed(jnp.tile(record, self._per_row), 0, self.row_width)
        owner, entry = jnp.divmod(arange(self.row_width), self.width)

        def write_position(i: Array, array: Array) -> Array:
            # One position at a time, since writes to two records of one row would undo each other.
            changes = jnp.broadcast_to((owner == i) & take(is_given, entry), repeated.shape)
            rows = jnp.where(changes, repeated, take(array, row))
            return put_distinct(array, (row,), rows, mask & (position == i))

        return loop(self._per_row, write_position, array, (row, mask, values))


class _NarrowRecords(_SharedRows):
    """So many records in each row that it is cheaper to handle their entries one by one."""

    def _entries(self, env: Array, slot: Array, start: int, size: int) -> tuple[Array, ...]:
        row, position = self._locate(env, slot)
        shape = (*row.shape, size)
        column = position[..., None] * self.width + jnp.broadcast_to(start + arange(size), shape)
        return jnp.broadcast_to(row[..., None], shape), column

    def read(self, array: Array, env: Array, slot: Array, start: int, size: int) -> Array:
        return take(array, self._entries(env, slot, start, size))

    def write(
        self, array: Array, env: Array, slot: Array, mask: Array, start: int, values: Array
    ) -> Array:
        entries = self._entries(env, slot, start, values.shape[-1])
        return put_distinct(array, entries, values, mask[..., None])


class _OwnRows(_Tiled):
    """One or more rows for each record."""

    @property
    def _per_record(self) -> int:
        return -(-self.width // self.row_width)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape(self.num_envs * self.length * self._per_record)

    def _rows(self, env: Array, slot: Array, start: int, size: int) -> Array:
        """Returns `[..., n]`, the rows that hold the `size` entries from `start` on."""
        first = self._number(env, slot)[..., None] * self._per_record
        rows = arange(start // self.row_width, -(-(start + size) // self.row_width))
        return first + jnp.broadcast_to(rows, (*first.shape[:-1], len(rows)))

    def read(self, array: Array, env: Array, slot: Array, start: int, size: int) -> Array:
        row, skipped = self._rows(env, slot, start, size), start % self.row_width
        joined = take(array, row).reshape(*row.shape[:-1], -1)
        return joined[..., skipped : skipped + size]

    def write(
        self, array: Array, env: Array, slot: Array, mask: Array, start: int, values: Array
    ) -> Array:
        row = self._rows(env, slot, start, values.shape[-1])
        width = row.shape[-1] * self.row_width
        joined, is_given = self._placed(values, start % self.row_width, width)
        if values.shape[-1] < self.width:
            old = take(array, row).reshape(joined.shape)
            joined = jnp.where(jnp.broadcast_to(is_given, joined.shape), joined, old)
        return put_distinct(array, (row,), joined.reshape(*row.shape, -1), mask[..., None])


def grid_for(size: GridSize, width: int, *, time_major: bool = False) -> Grid:
    """Chooses a layout. On a CPU, `time_major` speeds up adding and slows reads of long windows."""
    num_envs, length, platform = size
    tile, sizes = platform.tile_width, (num_envs, length, width)
    if tile is None or not width:
        whole_records = platform.indexes_whole_records
        return _Plain(*sizes, time_major and whole_records, whole_records)
    if num_envs * length > INT32_MAX:
        raise ValueError(
            f"One array on a TPU holds under 2^31 frames, and this needs {num_envs * length:,}. "
            "Lower `capacity`, or raise the codec's `episode_length`."
        )
    if width > _LONGEST_ROW:
        num_rows = -(-width // _LONGEST_ROW)
        return _OwnRows(*sizes, platform, -(-width // (num_rows * tile)) * tile)
    widths = itertools.count(tile, tile)
    row_width = next(n for n in widths if n <= n // width * width * (1 + _MOST_PADDING))
    per_row = row_width // width
    if per_row == 1:
        return _OwnRows(*sizes, platform, row_width)
    is_narrow = row_width == tile and width < per_row
    return (_NarrowRecords if is_narrow else _SharedRows)(*sizes, platform, row_width)
