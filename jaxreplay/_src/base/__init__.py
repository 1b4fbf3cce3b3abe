"""Helpers that every other layer uses.

The layers above import these names from here, and anything else from its own module.
"""

from jaxreplay._src.base.batch import Batch, Index
from jaxreplay._src.base.fields import Fields
from jaxreplay._src.base.inputs import Rows
from jaxreplay._src.base.part import Part, Saved
from jaxreplay._src.base.platforms import Platform
from jaxreplay._src.base.schema import Path, Schema
from jaxreplay._src.base.settings import pytree
from jaxreplay._src.base.types import (
    AnyArray,
    Array,
    ArrayLike,
    DType,
    Function,
    Json,
    MeshAxes,
    PathLike,
    PyTree,
    Scalar,
    Shape,
)
