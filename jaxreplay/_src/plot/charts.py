"""Charts of a buffer's priorities, ages and returns."""

from typing import TYPE_CHECKING

import numpy as np

from jaxreplay._src.buffer import State
from jaxreplay._src.plot import data as plot_data
from jaxreplay._src.plot.axes import BLUE, GREY, ORANGE, axes_or_new, show_message
from jaxreplay._src.plot.data import Plottable
from jaxreplay._src.steps import Batch

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_BINS, _MAX_DOTS, _MAX_LEGEND_ENTRIES = 50, 3000, 10


def _shares(values: np.ndarray, edges: np.ndarray, weights: np.ndarray | None = None) -> np.ndarray:
    """Returns a histogram that sums to 1."""
    counts = np.histogram(values, edges, weights=weights)[0]
    return counts / counts.sum()


def _histograms(ax: "Axes", values: np.ndarray, chance: np.ndarray, edges: np.ndarray) -> None:
    """Plots two histograms of the items' `values`: unweighted, and weighted by probability."""
    ax.stairs(_shares(values, edges), edges, fill=True, color=GREY, label="items")
    ax.stairs(_shares(values, edges, chance), edges, color=BLUE, linewidth=2, label="draws")
    ax.yaxis.set_major_formatter(lambda share, _: f"{100 * share:g}%")


def priorities(
    buffer: Plottable, state: State | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Plots the distribution of the items' sampling probabilities, and the effective sample size.

    The x axis is `num_items * probability`, so 1 is the probability under uniform sampling. The
    effective sample size is `1 / sum(probability**2)`. Uniform sampling from that many items would
    draw the same item twice just as often. The `items` histogram counts each drawable item once,
    and `draws` weights it by its probability, so that is exact and has no sampling noise.

    Examples:
      >>> from matplotlib.figure import Figure
      >>> from jaxreplay import plot
      >>> buffer = jaxreplay.Buffer(8, sampler=jaxreplay.Prioritized(alpha=1.0))
      >>> state = buffer.extend(buffer.init(0), [7, 8, 9], priority=[1.0, 1.0, 4.0])
      >>> plot.priorities(buffer, state, ax=Figure().add_subplot()).get_title()
      'effective sample size 2 of 3 items (67%)'
    """
    slots = plot_data.read(plot_data.slots, buffer, state)
    ax = axes_or_new(ax)
    ax.set(xlabel="chance of being drawn / uniform", ylabel="share")
    chance, number = slots.probability[slots.probability > 0].astype(float), slots.drawable.sum()
    if not chance.size:
        return show_message(ax, "nothing to draw")
    relative = chance * number
    # With an odd number of bins, uniform probabilities fall in the middle of a bin.
    edges = np.geomspace(relative.min() / 1.5, relative.max() * 1.5, _BINS + 2)
    _histograms(ax, relative, chance, edges)
    effective, never = 1 / np.square(chance).sum(), number - chance.size
    ax.set(xscale="log", xlim=(min(edges[0], 0.09), max(edges[-1], 11)))
    ax.set_title(
        f"effective sample size {effective:,.0f} of {number:,} items ({effective / number:.0%})"
    )
    ax.legend(frameon=False, title=f"not shown: {never:,} of mass 0" if never else None)
    return ax


def ages(
    buffer: Plottable,
    state: State | None = None,
    *,
    batch: Batch | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Plots the age distribution of the drawable items, and of the items that get sampled.

    The second distribution is exact, since it is computed from the sampling probabilities. Ages are
    counted in steps of the item's env, from the item's first step.

    Args:
      batch: a sampled batch, or many that `scan` has stacked. The current ages of its valid rows
        are plotted as a third histogram. It can't be from a `Mixture`, or newer than `state`.

    Examples:
      >>> from matplotlib.figure import Figure
      >>> from jaxreplay import plot
      >>> buffer = jaxreplay.Buffer(8, sampler=jaxreplay.Prioritized(alpha=1.0))
      >>> state = buffer.extend(buffer.init(0), [7, 8, 9], priority=[1.0, 1.0, 4.0])
      >>> plot.ages(buffer, state, ax=Figure().add_subplot()).get_title()
      'mean age: items 1.0, draws 0.5'
    """
    slots = plot_data.read(plot_data.slots, buffer, state)
    sampled = np.zeros(0, int) if batch is None else _ages_of(batch, slots.end)
    ax = axes_or_new(ax)
    ax.set(xlabel="age (steps of the item's env)", ylabel="share")
    age, chance = slots.age[slots.drawable] - 1, slots.probability[slots.drawable].astype(float)
    if not chance.any():
        return show_message(ax, "nothing to draw")
    youngest = sampled.min(initial=age.min())
    span = int(sampled.max(initial=age.max())) - youngest + 1
    # The bin width is a multiple of the spacing of starts, so each bin spans equally many of them.
    spacing = max(np.gcd.reduce(age - age.min()), 1)
    width = -(-span // (_BINS * spacing)) * spacing
    edges = youngest - 0.5 + width * np.arange(-(-span // width) + 1)
    _histograms(ax, age, chance, edges)
    title = f"mean age: items {age.mean():,.1f}, draws {np.average(age, weights=chance):,.1f}"
    if sampled.size:
        ax.stairs(_shares(sampled, edges), edges, color=ORANGE, linewidth=1.5, label="batch")
        title += f", batch {sampled.mean():,.1f}"
    ax.set_title(title)
    ax.legend(frameon=False)
    return ax


def _ages_of(batch: Batch, end: np.ndarray) -> np.ndarray:
    """Returns the ages of the batch's valid rows, given each env's next `t` in `end`."""
    plot_data.check_batch(batch)
    valid = np.asarray(batch.valid)
    env, t = np.asarray(batch.index.env)[valid], np.asarray(batch.index.t)[valid]
    if batch.index.source is not None:
        raise ValueError("`batch` mixes several buffers. Pass one drawn from this buffer alone.")
    if np.any(env >= len(end)) or np.any((age := end[env] - t - 1) < 0):
        raise ValueError(
            "`batch` holds steps that were never added to this state. Pass the state that it was "
            "sampled from, or a later one."
        )
    return age.astype(int)


def returns(buffer: Plottable, state: State | None = None, *, ax: "Axes | None" = None) -> "Axes":
    """Plots the undiscounted return of each fully stored episode against the time it ended.

    The line shows the mean return in each of up to 50 groups of consecutive episodes. It includes
    every episode, while at most 3,000 are shown as dots. A vector reward gets one line for each
    component. The steps must have a reward and episode flags.

    Examples:
      >>> from matplotlib.figure import Figure
      >>> from jaxreplay import plot
      >>> buffer = jaxreplay.Buffer(8, fields=jaxreplay.Fields(truncated=None))
      >>> state = buffer.init({"reward": 0.0, "terminated": False})
      >>> state = buffer.extend(state, {"reward": [1, 2, 4], "terminated": [0, 1, 1]})
      >>> plot.returns(buffer, state, ax=Figure().add_subplot()).get_title()
      '2 episodes, mean return 3.5'
    """
    t, series = plot_data.read(plot_data.episode_returns, buffer, state)
    ax = axes_or_new(ax)
    ax.set(xlabel="t of the episode's last step", ylabel="return")
    if not t.size:
        return show_message(ax, "no whole episode")
    dots = np.linspace(0, t.size - 1, min(t.size, _MAX_DOTS)).astype(int)
    edges = np.linspace(0, t.size, min(int(t.size**0.5), _BINS) + 1).astype(int)

    def means(values: np.ndarray) -> np.ndarray:
        return np.add.reduceat(values, edges[:-1], dtype=float) / np.diff(edges)

    size, alpha = (7, 0.7) if t.size < 100 else (3, 0.25)
    for name, values in series.items():
        (line,) = ax.plot(means(t), means(values), linewidth=2, label=name, zorder=3)
        ax.plot(t[dots], values[dots], ".", color=line.get_color(), markersize=size, alpha=alpha)
    title = f"{t.size:,} episodes" if t.size > 1 else "1 episode"
    if len(series) == 1:
        title += f", mean return {values.mean(dtype=float):.4g}"
    elif len(series) <= _MAX_LEGEND_ENTRIES:
        ax.legend(frameon=False)
    ax.set_title(title)
    return ax
