"""Which steps and items exist.

The layers above import these names from here, and anything else from its own module.
"""

from jaxreplay._src.rings.grids import GridSize
from jaxreplay._src.rings.items import Items, StartList
from jaxreplay._src.rings.ring import Position, Ring, WritePlan
from jaxreplay._src.rings.starts import CompletedStarts, Starts
