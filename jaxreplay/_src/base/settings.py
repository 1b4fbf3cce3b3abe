"""Frozen settings that are pytrees, and the checks on their values."""

import dataclasses
import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

from jaxreplay._src.base import serialization
from jaxreplay._src.base.display import Summarized

T = TypeVar("T")


def static(**options: Any) -> Any:
    """A dataclass field that is part of the pytree's structure, not one of its leaves."""
    return dataclasses.field(metadata={"static": True}, **options)


def _frozen(cls: type[T]) -> type[T]:
    serialization.register(cls)
    return dataclasses.dataclass(frozen=True, repr=not issubclass(cls, Summarized))(cls)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """A frozen dataclass of arrays."""
    return jax.tree_util.register_dataclass(_frozen(cls))


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def settings(cls: type[T]) -> type[T]:
    """A frozen dataclass that checks its values when a user builds it.

    JAX's own registration rebuilds through `__init__`, which would run those checks on the
    placeholders that transforms put in place of leaves. A string is always static.
    """
    cls = _frozen(cls)

    def flatten(self: Any) -> tuple[list[Any], Any]:
        children, fixed = [], []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.metadata.get("static") or isinstance(value, str):
                fixed.append((field.name, value))
            else:
                children.append((jax.tree_util.GetAttrKey(field.name), value))
        return children, (tuple(key.name for key, _ in children), tuple(fixed))

    def unflatten(structure: Any, children: Iterable[Any]) -> T:
        self = object.__new__(cls)
        names, fixed = structure
        vars(self).update(zip(names, children, strict=True))
        vars(self).update(fixed)
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


def normalize(owner: object, **values: Any) -> None:
    """Sets fields of a frozen dataclass from its `__post_init__`."""
    vars(owner).update(values)


def as_data(value: Any) -> Any:
    """The static settings as JSON would hold them. A state outlives its floats and functions."""
    if isinstance(value, tuple):
        return [as_data(part) for part in value]
    if not dataclasses.is_dataclass(value):
        return value if isinstance(value, int | str | None) else str(value)
    data = {"kind": type(value).__name__}
    for field in dataclasses.fields(value):
        part = getattr(value, field.name)
        is_leaf = not isinstance(part, str) and not dataclasses.is_dataclass(part)
        if not callable(part) and (field.metadata.get("static") or not is_leaf):
            data[field.name] = as_data(part)
    return data


def describe(data: Any) -> str:
    """What `as_data` gave, much as it was typed."""
    if isinstance(data, list):
        return f"({', '.join(map(describe, data))})"
    if not isinstance(data, dict):
        return repr(data)
    arguments = (f"{name}={describe(part)}" for name, part in data.items() if name != "kind")
    return f"{data['kind']}({', '.join(arguments)})"


def whole_number(name: str, value: Any, minimum: int = 1, *, most: int | None = None) -> int:
    """`value` as a Python int, which may be written `1e6`."""
    if type(value) is int and value >= minimum and (most is None or value <= most):
        return value
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"`{name}` decides shapes, so it can't be traced. Pass a Python int, and mark it "
            "static if it is an argument of a jitted function."
        )
    if isinstance(value, np.ndarray | jax.Array) and value.ndim == 0:
        value = value.item() if jax.dtypes.issubdtype(value.dtype, np.number) else value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and value == int(value) and value >= minimum):
        raise ValueError(f"`{name}` must be a whole number of at least {minimum}, got {value!r}.")
    if most is not None and value > most:
        raise ValueError(f"`{name}` can be at most {most:,}, got {value!r}. Lower it.")
    return int(value)


def real_number(name: str, value: Any, maximum: float = math.inf) -> Any:
    """Checks a float setting, as far as its value is known: it is in [0, `maximum`]."""
    if isinstance(value, jax.core.Tracer):
        return value
    known = np.asarray(value)
    is_real = known.dtype.kind in "iuf" or jax.dtypes.issubdtype(known.dtype, np.floating)
    if not (is_real and np.all(np.isfinite(known) & (known >= 0) & (known <= maximum))):
        bounds = "a finite number, 0 or more" if maximum == math.inf else f"from 0 to {maximum:g}"
        raise ValueError(f"`{name}` must be {bounds}, got {value!r}.")
    if isinstance(value, jax.Array):
        return value
    return known if known.ndim else float(known)


def one_of(name: str, value: Any, choices: Sequence[Any]) -> Any:
    """Checks a setting that has a few possible values."""
    if isinstance(value, jax.core.Tracer) or np.ndim(value) or value not in choices:
        raise ValueError(f"`{name}` must be {' or '.join(map(repr, choices))}, got {value!r}.")
    return choices[choices.index(value)]


def boolean(name: str, value: Any) -> bool:
    """Checks a static switch."""
    return value if type(value) is bool else bool(one_of(name, value, (True, False)))


def field_names(name: str, value: Any) -> tuple[str, ...]:
    """One top-level field's name, or several, as a tuple."""
    names = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(item, str) for item in names):
        raise ValueError(f"`{name}` must be names of top-level fields, got {value!r}.")
    return tuple(dict.fromkeys(names))
