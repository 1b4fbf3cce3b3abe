"""How to get fast programs from XLA: platforms, in-place writes and random draws."""

from jaxreplay._src.compute.compiling import compiled
from jaxreplay._src.compute.ordering import after
from jaxreplay._src.compute.platforms import Platform
