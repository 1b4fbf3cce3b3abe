"""Finds the frames that several steps have in common, so that a shard stores each only once.

Compression alone can't do this. Deflate looks back only 32 KB, so it would store a frame again for
most of the stacks that contain it.
"""

from typing import NamedTuple

import numpy as np

_MIN_FRAME_BYTES = 32  # Replacing a smaller frame with an index saves too little.
_MAX_STACK_DEPTH = 32
_SAMPLE_STEPS = 32


class Deduplicated(NamedTuple):
    """Arrays of steps, as their distinct frames and indices into those frames."""

    frames: np.ndarray  # [K, ...], all distinct.
    indices: list[np.ndarray]  # One for each array: [T], or [T, depth] if `axis` is set.
    axis: int | None  # The stack axis in one step's value. None if the value is a single frame.

    @property
    def nbytes(self) -> int:
        return self.frames.nbytes + sum(index.nbytes for index in self.indices)


def _split(arrays: list[np.ndarray], axis: int | None) -> Deduplicated:
    numbers: dict[bytes, int] = {}
    indices = []
    for array in arrays:
        stacks = array[:, None] if axis is None else np.moveaxis(array, axis + 1, 1)
        found = [numbers.setdefault(f.tobytes(), len(numbers)) for stack in stacks for f in stack]
        index = np.array(found, np.int32)
        indices.append(index if axis is None else index.reshape(stacks.shape[:2]))
    frames = np.frombuffer(b"".join(numbers), stacks.dtype).reshape(-1, *stacks.shape[2:])
    return Deduplicated(frames, indices, axis)


def deduplicate(arrays: list[np.ndarray]) -> Deduplicated | None:
    """Deduplicates `[T, ...]` arrays of one shape and dtype. Returns None if that saves little.

    The stack axis is found by trying each axis on a sample, so no codec has to declare it.
    """
    sample = [array[:_SAMPLE_STEPS] for array in arrays]
    value = sample[0][:1]
    if value.nbytes < _MIN_FRAME_BYTES:
        return None
    max_depth = min(_MAX_STACK_DEPTH, value.nbytes // _MIN_FRAME_BYTES)
    axes = [axis for axis, size in enumerate(value.shape[1:]) if 1 < size <= max_depth]
    best = min((_split(sample, axis) for axis in (None, *axes)), key=lambda trial: trial.nbytes)
    saves = best.nbytes < 0.8 * sum(array.nbytes for array in sample)
    return _split(arrays, best.axis) if saves else None


def rebuild(frames: np.ndarray, index: np.ndarray, axis: int | None) -> np.ndarray:
    """Rebuilds a `[T, ...]` array from the distinct frames and its index into them."""
    return frames[index] if axis is None else np.moveaxis(frames[index], 1, axis + 1)
