"""Plots of what a buffer holds. They need Matplotlib, which the `plot` extra installs."""

from jaxreplay._src.plot.charts import ages, priorities, returns
from jaxreplay._src.plot.filmstrip import filmstrip
from jaxreplay._src.plot.rings import rings

__all__ = ["ages", "filmstrip", "priorities", "returns", "rings"]
