"""Plots of what a buffer holds. They need Matplotlib, which the `plot` extra installs.

Each draws on `ax`, by default in a new figure, and returns the axes. `buffer` is a `Buffer` or a
`Sharded` with its `state`, or a `Stateful` without one.
"""

from jaxreplay._src.plot.charts import ages, priorities, returns
from jaxreplay._src.plot.filmstrip import filmstrip
from jaxreplay._src.plot.rings import rings

__all__ = ["ages", "filmstrip", "priorities", "returns", "rings"]
