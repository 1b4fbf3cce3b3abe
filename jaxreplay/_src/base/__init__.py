"""Arrays, pytrees and JAX's versions. Nothing here knows about replay."""

from jaxreplay._src.base.settings import pytree, static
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
