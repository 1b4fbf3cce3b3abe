"""Plots each env's ring."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jaxreplay._src.buffer import State
from jaxreplay._src.plot import data as plot_data
from jaxreplay._src.plot.axes import BLACK, BLUE, GREY, ORANGE, RED, axes_or_new
from jaxreplay._src.plot.data import Plottable, Slots

if TYPE_CHECKING:
    from matplotlib.artist import Artist
    from matplotlib.axes import Axes

_EMPTY = "#f7f7f7"
_MAX_COLUMNS = 300  # Few enough that each column gets a pixel, even in a small figure.
_MAX_SEPARATE_ROWS, _MAX_LABELLED_SLOTS, _MAX_ENDS_PER_RING = 32, 32, 150


def rings(
    buffer: Plottable,
    state: State | None = None,
    *,
    envs: Sequence[int] | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plots each env's ring as a row of slots, with its cursor, episode ends and drawable starts.

    A slot is blue if a drawable item starts there, grey if it holds any other step, and blank if it
    is empty. With `Prioritized`, a darker blue means a higher sampling probability. Short rings
    show each step's `t`. Long rings are pooled into 300 columns, and a column is blue if any item
    starts in it. Episode ends are not marked where they would hide the slots: with more than 32
    envs, or more than 150 ends in one ring.

    Args:
      envs: the envs to show, from top to bottom. By default all are shown.

    Examples:
      >>> from matplotlib.figure import Figure
      >>> from jaxreplay import plot
      >>> buffer = jaxreplay.Buffer(8, view=jaxreplay.Sequences(3))
      >>> state = buffer.extend(buffer.init(0), np.arange(5))
      >>> plot.rings(buffer, state, ax=Figure().add_subplot()).get_title()
      '5 of 8 slots filled, 3 items drawable'
    """
    slots = plot_data.read(plot_data.slots, buffer, state)
    rows = _check_envs(envs, len(slots.cursor))
    height, length = len(rows), slots.age.shape[1]
    ax = axes_or_new(ax, (9.0, min(1.6 + 0.36 * height, 6.0)))
    from matplotlib.patches import Patch
    from matplotlib.ticker import MaxNLocator

    colours = _colours(ax, slots, rows)
    extent = (-0.5, length - 0.5, height - 0.5, -0.5)
    image = _pooled(colours, slots.drawable[rows])
    ax.imshow(image, extent=extent, aspect="auto", interpolation="nearest")
    if height <= _MAX_SEPARATE_ROWS:
        for row in range(height + 1):
            ax.axhspan(row - 0.62, row - 0.38, color="white", linewidth=0)
        if length <= _MAX_LABELLED_SLOTS:
            _label_slots(ax, slots, rows, colours)
    handles = [
        Patch(facecolor=BLUE, label="drawable start"),
        Patch(facecolor=GREY, label="other step"),
        Patch(facecolor=_EMPTY, edgecolor=GREY, label="empty"),
        *_mark_ends(ax, slots, rows),
        _mark_cursors(ax, slots.cursor[rows]),
    ]
    ax.legend(
        handles=handles,
        loc="upper center",
        bbox_to_anchor=(0.5, 0),
        borderaxespad=3.6,
        ncols=len(handles),
        frameon=False,
        fontsize="small",
        handlelength=1.2,
        columnspacing=1.4,
    )
    ax.set(xlim=extent[:2], ylim=extent[2:], xlabel="slot", ylabel="env")
    ax.set_title(
        f"{slots.stored.sum():,} of {slots.stored.size:,} slots filled, "
        f"{slots.drawable.sum():,} items drawable"
    )
    ax.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1, steps=[1, 2, 5, 10]))
    ax.xaxis.set_major_formatter("{x:,.0f}")
    ax.yaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    ax.yaxis.set_major_formatter(lambda y, _: str(rows[int(y)]) if 0 <= y < height else "")
    ax.tick_params(axis="y", length=0)
    ax.spines[:].set_visible(False)
    return ax


def _check_envs(envs: Sequence[int] | None, num_envs: int) -> np.ndarray:
    rows = np.arange(num_envs) if envs is None else np.atleast_1d(envs)
    is_list = rows.ndim == 1 and rows.size and rows.dtype.kind in "iu"
    if not is_list or rows.min() < 0 or rows.max() >= num_envs:
        raise ValueError(
            f"`envs` must list one or more whole numbers from 0 to {num_envs - 1}, got {envs!r}."
        )
    return rows


def _colours(ax: "Axes", slots: Slots, rows: np.ndarray) -> np.ndarray:
    """Returns uint8 `[envs, slots, 3]` colours, and adds a colour bar if probabilities differ."""
    from matplotlib import cm, colors

    palette = np.round(colors.to_rgba_array([_EMPTY, GREY, BLUE])[:, :3] * 255).astype(np.uint8)
    colours = palette[slots.stored[rows].astype(np.uint8) + slots.drawable[rows]]
    relative = slots.probability * slots.drawable.sum()
    possible = relative[relative > 0]
    if possible.size and possible.max() > 1.001 * possible.min():
        # A few priorities near zero must not use up the range of colours.
        norm = colors.LogNorm(max(possible.min(), possible.max() / 1e4), possible.max())
        blues = colors.LinearSegmentedColormap.from_list("chance", ["#cfe5fa", BLUE, "#0a2458"])
        scale, drawable = cm.ScalarMappable(norm, blues), slots.drawable[rows]
        shown = np.maximum(relative[rows][drawable], norm.vmin or 0)
        colours[drawable] = blues(norm(shown), bytes=True)[:, :3]
        bar = ax.figure.colorbar(scale, cax=ax.inset_axes((1.015, 0, 0.015, 1)))
        bar.set_label("chance / uniform", fontsize="small")
        bar.ax.tick_params(which="both", labelsize="small")
    return colours


def _pooled(colours: np.ndarray, drawable: np.ndarray) -> np.ndarray:
    """Pools slots into columns, each in the mean colour of its drawable slots if it has any.

    Matplotlib's own downsampling picks one slot for each pixel, and would miss sparse starts.
    """
    length = colours.shape[1]
    edges = np.linspace(0, length, min(length, _MAX_COLUMNS) + 1).astype(int)

    def sums(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, edges[:-1], axis=1, dtype=np.uint32)

    counted = (drawable | np.repeat(sums(drawable) == 0, np.diff(edges), axis=1))[..., None]
    return (sums(colours * counted) // sums(counted)).astype(np.uint8)


def _label_slots(ax: "Axes", slots: Slots, rows: np.ndarray, colours: np.ndarray) -> None:
    """Draws lines between the slots, and labels each stored step with its `t`."""
    ax.vlines(np.arange(colours.shape[1]) - 0.5, -0.5, len(rows) - 0.5, color="white")
    t = (slots.end[:, None] - slots.age)[rows]
    if len(str(t.max())) * t.shape[1] > 100 or t[slots.stored[rows]].min(initial=0) < 0:
        return  # The labels would overlap.
    for row, slot in np.argwhere(slots.stored[rows]):
        ink = "white" if colours[row, slot].mean() < 140 else BLACK
        ax.text(slot, row, str(t[row, slot]), ha="center", va="center", color=ink, size="small")


def _mark_ends(ax: "Axes", slots: Slots, rows: np.ndarray) -> list["Artist"]:
    """Draws a bar after each episode's last step, and returns the legend's entries."""
    from matplotlib.patches import Patch

    kinds = {"terminated": slots.terminated[rows], "truncated": slots.truncated[rows]}
    most = (kinds["terminated"] | kinds["truncated"]).sum(1).max()
    if most and (most > _MAX_ENDS_PER_RING or len(rows) > _MAX_SEPARATE_ROWS):
        return [Patch(visible=False, label="(too many episode ends to show)")]
    handles: list[Artist] = []
    width = 3 if most <= 20 else 1
    for (label, ends), colour in zip(kinds.items(), (RED, ORANGE), strict=True):
        row, slot = np.nonzero(ends)
        if row.size:
            span = slot + 0.5, row - 0.38, row + 0.38
            # Red is lost on dark blue, so each bar has a white outline, drawn below all the bars.
            ax.vlines(*span, "white", linewidth=2.2 * width, zorder=1.9)
            handles.append(ax.vlines(*span, colour, label=label, linewidth=width, clip_on=False))
    return handles


def _mark_cursors(ax: "Axes", cursor: np.ndarray) -> "Artist":
    """Draws a marker between each ring's newest step and the slot that is written next."""
    has_gaps = len(cursor) <= _MAX_SEPARATE_ROWS
    x, y = cursor - 0.5, np.arange(len(cursor)) - (0.42 if has_gaps else 0.0)
    size = 8 if len(cursor) <= 16 else 5 if has_gaps else 2
    return ax.plot(x, y, "v", label="cursor", color=BLACK, ms=size, clip_on=False, zorder=4)[0]
