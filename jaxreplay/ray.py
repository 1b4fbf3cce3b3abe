"""Writers for actors on other machines, in a Ray cluster."""

from jaxreplay._src.ray.writer import writer

__all__ = ["writer"]
