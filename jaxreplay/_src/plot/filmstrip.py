"""Shows the frames of one sampled item."""

from typing import TYPE_CHECKING

import jax
import numpy as np

from jaxreplay._src.base import AnyArray
from jaxreplay._src.base.settings import whole_number
from jaxreplay._src.plot.axes import BLACK, RED, axes_or_new
from jaxreplay._src.plot.data import check_batch
from jaxreplay._src.steps import Batch, path_of, show
from jaxreplay._src.steps.batch import history_of

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_COLUMNS, _MAX_LABELS = 8, 80


def filmstrip(
    batch: Batch,
    row: int = 0,
    *,
    field: str | tuple[str, ...] = "obs",
    stack_axis: int | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Shows one row of a batch as frames side by side: a frame stack, a sequence or an episode.

    The steps of a sequence are labelled with their `t`, in red where an episode begins, and padding
    is left out. If each step is a frame stack, its frames are arranged vertically. uint8 frames are
    shown unchanged, and other dtypes are scaled from their lowest value to their highest.

    Args:
      batch: a `Batch`, as `sample` or `get` returns it.
      row: a valid row of the batch.
      field: the name of the image field, or a path such as `("obs", "pixels")`. In one step it
        must be a frame, of shape `[H, W]`, `[H, W, 1]` or `[H, W, 3]`, or a stack of such frames.
      stack_axis: the axis of one step's value along which frames are stacked. By default it is the
        shorter of the first and last axes, and a last axis of size 1 or 3 is read as colour.

    Examples:
      >>> from matplotlib.figure import Figure
      >>> from jaxreplay import plot
      >>> buffer, step = jaxreplay.Buffer(8), {"obs": np.zeros((4, 84, 84), np.uint8)}
      >>> batch = buffer.sample(buffer.add(buffer.init(step), step), jax.random.key(0), 1)
      >>> plot.filmstrip(batch, ax=Figure().add_subplot()).get_title()
      'obs of env 0, t = 0'
    """
    check_batch(batch)
    row, path = _valid_row(batch, row), field if isinstance(field, tuple) else (field,)
    name, t = show(tuple(map(str, path))), int(np.asarray(batch.index.t)[row])
    value = np.asarray(_leaf(batch, name))[row]
    title = f"{name} of env {np.asarray(batch.index.env)[row]}, t = "
    if batch.mask is None:
        title += str(t)
        cells = _frames(value[None], name, stack_axis).swapaxes(0, 1)
        labels = [(f"frame {i}", BLACK) for i in range(len(cells))]
    else:
        mask = np.asarray(batch.mask)[row]
        first = np.zeros_like(mask) if batch.first is None else np.asarray(batch.first)[row]
        cells, real = _frames(value[mask], name, stack_axis), np.flatnonzero(mask)
        times = t - (history_of(batch.index) or (0,))[0] + real
        labels = [
            (f"{time}, first", RED) if is_first else (str(time), BLACK)
            for time, is_first in zip(times, first[real], strict=True)
        ]
        title += f"{times[0]} to {times[-1]}"
        if real[0]:
            title += f", after {real[0]} padded"
        if num_after := len(mask) - 1 - real[-1]:
            title += f", then {num_after} padded"

    sheet, corners = _tile(_to_uint8(cells))
    aspect = sheet.shape[0] / sheet.shape[1]
    width = min(1.2 * len(cells) + 1.5, 9.0)
    ax = axes_or_new(ax, (width, min(width * aspect + 0.5, 9.0)))
    ax.imshow(sheet, interpolation="nearest" if max(sheet.shape) < 500 else "antialiased")
    if len(cells) <= _MAX_LABELS:
        for (x, y), (label, colour) in zip(corners, labels, strict=True):
            ax.text(x - 0.5, y - 0.5, label, color=colour, size="small", va="bottom")
    ax.set_title(title)
    ax.set_axis_off()
    return ax


def _valid_row(batch: Batch, row: int) -> int:
    valid, row = np.asarray(batch.valid), whole_number("row", row, minimum=0)
    if valid.ndim != 1:
        raise ValueError(
            f"`batch` is a stack of batches, with leading shape {valid.shape}. Pick one with "
            "`jax.tree.map(lambda x: x[0], batch)`."
        )
    if row >= len(valid):
        raise ValueError(f"`row` must be below the batch's size, {len(valid)}, got {row}.")
    if not valid[row]:
        raise ValueError(f"Row {row} holds no item. Pass a `row` where `batch.valid` is true.")
    return row


def _leaf(batch: Batch, name: str) -> AnyArray:
    leaves = {
        show(path_of(keys)): leaf for keys, leaf in jax.tree_util.tree_leaves_with_path(batch.data)
    }
    if show(()) in leaves:  # The step is a single array.
        return batch.data
    if name not in leaves:
        raise ValueError(
            f"`field` must name one array of `batch.data`, which has {', '.join(leaves)}, got "
            f"`{name}`. For a nested field, pass its path: `field=('obs', 'pixels')`."
        )
    return leaves[name]


def _frames(steps: np.ndarray, name: str, stack_axis: int | None) -> np.ndarray:
    """Returns `L` steps of `K` frames each as an array of shape `[L, K, H, W, 1 or 3]`."""
    shape = steps.shape[1:]
    if stack_axis is not None:
        axis = whole_number("stack_axis", stack_axis, minimum=-32)
        if not -len(shape) <= axis < len(shape):
            raise ValueError(f"`stack_axis` must be an axis of `{name}`, {shape}, got {axis}.")
        frames = np.moveaxis(steps, axis % len(shape) + 1, 1)
    elif len(shape) <= 2 or (len(shape) == 3 and shape[-1] in (1, 3)):
        frames = steps[:, None]
    else:
        is_last = shape[-1] < shape[0] and shape[-1] not in (1, 3)
        frames = np.moveaxis(steps, -1, 1) if is_last else steps
    frames = frames[..., None] if frames.ndim == 4 else frames
    if frames.ndim != 5 or frames.shape[-1] not in (1, 3) or not frames.size:
        raise ValueError(
            f"One step's `{name}` must be a frame, [H, W] or [H, W, 1 or 3], or a stack of such "
            f"frames, got shape {shape}. Pass the `field` and `stack_axis` of the images."
        )
    return frames


def _to_uint8(frames: np.ndarray) -> np.ndarray:
    """Converts to uint8, with one scale for all the frames. NaN and infinity become black."""
    if frames.dtype == np.uint8:
        return frames
    frames = frames.astype(float)
    finite = np.isfinite(frames)
    low, high = (frames[finite].min(), frames[finite].max()) if finite.any() else (0, 0)
    return np.round((np.where(finite, frames, low) - low) * 255 / (high - low or 1)).astype("uint8")


def _tile(cells: np.ndarray) -> tuple[np.ndarray, list[tuple[int, int]]]:
    """Tiles `[N, K, H, W, 1 or 3]` cells into an RGBA image, and lists their top left corners."""
    number, depth, height, width = cells.shape[:4]
    columns = min(number, max(_COLUMNS, int((1.5 * number) ** 0.5)))
    gap, headroom = max(width // 20, 1), max(width // 5, 1)
    across, down = width + gap, headroom + depth * (height + gap)
    sheet = np.zeros((-(-number // columns) * down, columns * across - gap, 4), np.uint8)
    corners = [(i % columns * across, i // columns * down + headroom) for i in range(number)]
    for (x, top), cell in zip(corners, cells, strict=True):
        for y, frame in zip(range(top, top + down, height + gap), cell, strict=False):
            place = sheet[y : y + height, x : x + width]
            place[..., :3], place[..., 3] = frame, 255
    return sheet, corners
