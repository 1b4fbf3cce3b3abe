"""Which steps and items exist."""

from jaxreplay._src.rings.grids import GridSize, grid_for
from jaxreplay._src.rings.items import Items, StartList, items_of
from jaxreplay._src.rings.ring import Position, Ring, WritePlan
from jaxreplay._src.rings.starts import CompletedStarts, Starts
