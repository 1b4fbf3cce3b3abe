"""Joins the NumPy arrays of pending writes into one, since each takes time to pass to a program."""

import itertools
import operator
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import AnyArray, Array, PyTree, Shape
from jaxreplay._src.compute.packing import Embedded, pack
from jaxreplay._src.steps import Picked, Rows

_LARGEST_JOINED = 2**16  # Bytes. Copying a larger array takes longer than passing it does.
_HOST_TYPES, _ONLY_ROWS = {np.ndarray, type(None)}, {Rows}


class Update(NamedTuple):
    """The checked arguments of `update_priorities`."""

    env: AnyArray
    t: AnyArray
    priority: AnyArray
    mask: AnyArray | None = None


class CopiedUpdate(NamedTuple):
    """An `Update` in an array of its own, so that the learner may donate those that it gave."""

    words: Array  # int32 `[3 * B]`.

    @classmethod
    def of(cls, update: Update) -> "CopiedUpdate":
        """It doesn't wait for the priorities, which may still be being computed."""
        return cls(_as_words(*update))

    def update(self) -> Update:
        size, dtypes = len(self.words) // 3, map(np.dtype, (np.int32, np.int32, np.float32))
        parts: list[PyTree] = [
            Embedded(self.words, i * size, (size,), dtype) for i, dtype in enumerate(dtypes)
        ]
        return Update(*parts)


@jax.jit
def _as_words(env: Array, t: Array, priority: Array, mask: Array | None) -> Array:
    env = env if mask is None else jnp.where(mask, env, -1)  # Rows of that env are skipped.
    return pack((env, t, priority))[1]


# A priority update or an add, for each of some buffers.
Writes = dict[str, Update | CopiedUpdate | Rows | Picked]


@jax.tree_util.register_static
class Staging:
    """Where the arrays of one kind of `Writes` go. It is compared by identity, which is quick."""

    def __init__(self, writes: Writes, arrays: list[np.ndarray | None]):
        self.treedefs = {name: jax.tree.structure(write) for name, write in writes.items()}
        self.places: dict[int, tuple[int, Shape, np.dtype]] = {}
        self.apart: list[int] = []
        self.paddings: list[bytes] = []  # So that the next array begins at a word.
        self.num_words = 0
        for i, x in enumerate(arrays):
            if x is None:
                continue
            is_plain = isinstance(x, np.ndarray) and x.dtype.kind in "biuf" and x.itemsize <= 4
            if is_plain and x.nbytes <= _LARGEST_JOINED:
                self.places[i] = self.num_words, x.shape, x.dtype
                self.paddings.append(bytes(-x.nbytes % 4))
                self.num_words += -(-x.nbytes // 4)
            else:
                self.apart.append(i)

    def rebuilt(self, words: AnyArray, first: int, apart: list[AnyArray]) -> Writes:
        """Inside a program, returns the writes. An `Embedded` stands for each joined array."""
        arrays: dict[int, PyTree] = dict(zip(self.apart, apart, strict=True))
        for i, (start, shape, dtype) in self.places.items():
            arrays[i] = Embedded(words, first + start, shape, dtype)
        leaves = (arrays[i] for i in sorted(arrays))
        treedefs: dict[str, PyTree] = self.treedefs
        return {n: x.unflatten(itertools.islice(leaves, x.num_leaves)) for n, x in treedefs.items()}


class Pending:
    """Writes that haven't run yet. A program gets one int32 vector, and any large arrays."""

    def __init__(self) -> None:
        self._known: dict[object, Staging] = {}
        self.clear()

    def clear(self) -> None:
        self._bytes: list[bytes] = []
        self.writes: list[tuple[Staging, list[AnyArray]]] = []
        self._has_rows = self.has_copies = False

    def can_precede(self, writes: Writes) -> bool:
        """Only an add may follow, and only an update, so that few programs are compiled."""
        return not self._has_rows and _ONLY_ROWS.issuperset(map(type, writes.values()))

    def append(self, writes: Writes) -> bool:
        """Takes one `add` or `update_priorities`, unless it holds a user's JAX array."""
        arrays: list[PyTree] = []
        kind: list[object] = [*writes]
        for write in writes.values():
            if isinstance(write, Rows):  # The schema fixes its shapes and dtypes.
                leaves, *options = write
                arrays += *leaves, *options
            elif isinstance(write, Update):
                arrays += write
                kind += write.t.shape, None if write.mask is None else write.mask.shape
            else:
                arrays += write
        types, is_copied = tuple(map(type, arrays)), isinstance(write, CopiedUpdate)
        if not (is_copied or _HOST_TYPES.issuperset(types)):
            return False
        if (staging := self._known.get(key := (*kind, types))) is None:
            staging = self._known[key] = Staging(writes, arrays)
        joined = map(np.ndarray.tobytes, map(arrays.__getitem__, staging.places))
        self._bytes += [*map(operator.add, joined, staging.paddings)]
        self.writes.append((staging, [*map(arrays.__getitem__, staging.apart)]))
        self.has_copies |= is_copied
        self._has_rows = isinstance(write, Rows)
        return True

    @property
    def argument(self) -> "Staged":
        return np.frombuffer(b"".join(self._bytes), np.int32), self.writes


Staged = tuple[AnyArray, list[tuple[Staging, list[AnyArray]]]]


def unstaged(staged: Staged) -> list[Writes]:
    words, writes = staged
    starts = itertools.accumulate((staging.num_words for staging, _ in writes), initial=0)
    return [
        x.rebuilt(words, start, apart) for (x, apart), start in zip(writes, starts, strict=False)
    ]
