"""Colours and axes that all the plots share. Matplotlib is imported only when one is drawn."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from matplotlib.axes import Axes

BLUE, ORANGE, RED, GREY, BLACK = "#3b7fc4", "#f0a030", "#d62728", "#b8b8b8", "#1a1a1a"


def axes_or_new(ax: object, size: tuple[float, float] = (6.0, 3.4)) -> "Axes":
    """Returns `ax`, or if it is None the axes of a new figure of `size` inches."""
    try:
        from matplotlib.axes import Axes
    except ImportError as error:
        raise ImportError(
            "`jaxreplay.plot` needs Matplotlib. Run `pip install matplotlib`."
        ) from error
    if ax is None:
        from matplotlib import pyplot

        return pyplot.subplots(figsize=size, layout="constrained")[1]
    if not isinstance(ax, Axes):
        raise TypeError(
            f"`ax` must be one Matplotlib `Axes`, got {type(ax).__name__}. Pass one of the axes "
            "that `pyplot.subplots` returns, or leave `ax` out."
        )
    return ax


def show_message(ax: "Axes", text: str) -> "Axes":
    """Shows `text` in place of an empty plot. An error would stop a run that logs plots."""
    ax.text(0.5, 0.5, text, transform=ax.transAxes, ha="center", va="center", color="grey")
    return ax
