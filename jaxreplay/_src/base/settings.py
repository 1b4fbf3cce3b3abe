"""Frozen settings that are pytrees, and the checks on their values."""

import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import MISSING
from typing import Any, TypeVar, dataclass_transform

import jax
import numpy as np

from jaxreplay._src.base import serialization
from jaxreplay._src.base.display import Summarized
from jaxreplay._src.base.types import Array, PyTree

T = TypeVar("T")
Check = Callable[..., object]


def static(
    check: Check | None = None, *, default: object = MISSING, init: bool = True, **limits: object
) -> Any:
    """A dataclass field that is part of the pytree's structure, so it can't be traced.

    In `settings`, it is set to `check(name, value, **limits)`, which raises for a bad value.
    """
    metadata = {"static": True, "check": check and functools.partial(check, **limits)}
    return dataclasses.field(default=default, init=init, repr=init, metadata=metadata)


def traceable(*, default: object = MISSING, maximum: float = math.inf) -> Any:
    """A float setting, from 0 to `maximum`. It is a leaf of the pytree, so it may be traced."""
    check = functools.partial(real_number, maximum=maximum)
    return dataclasses.field(default=default, metadata={"check": check})


def _frozen(cls: type[T]) -> type[T]:
    serialization.register(cls)
    return dataclasses.dataclass(frozen=True, repr=not issubclass(cls, Summarized))(cls)


@dataclass_transform(frozen_default=True, field_specifiers=(static,))
def pytree(cls: type[T]) -> type[T]:
    """Makes a frozen dataclass of arrays that is a pytree."""
    frozen: Any = _frozen(cls)
    fixed = [field.name for field in dataclasses.fields(frozen) if field.metadata.get("static")]
    leaves = [field.name for field in dataclasses.fields(frozen) if field.name not in fixed]
    jax.tree_util.register_dataclass(frozen, data_fields=leaves, meta_fields=fixed)
    return cls


@dataclass_transform(frozen_default=True, field_specifiers=(static, traceable))
def settings(cls: type[T]) -> type[T]:
    """Makes a frozen dataclass that is a pytree, and that checks its values when a user builds it.

    JAX's own registration rebuilds through `__init__`, which would run those checks on the
    placeholders that transforms put in place of leaves. A string is always static.
    """
    further_checks = getattr(cls, "__post_init__", lambda self: None)

    def check(self: Any) -> None:
        for field in dataclasses.fields(self):
            checked, value = field.metadata.get("check"), vars(self).get(field.name)
            if checked and not (value is None and field.default is None):
                vars(self)[field.name] = checked(field.name, value)
        further_checks(self)

    setattr(cls, "__post_init__", check)  # noqa: B010
    cls = _frozen(cls)

    def flatten(self: Any) -> tuple[list[PyTree], Hashable]:
        children, fixed = [], []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.metadata.get("static") or isinstance(value, str):
                fixed.append((field.name, value))
            else:
                children.append((jax.tree_util.GetAttrKey(field.name), value))
        return children, (tuple(key.name for key, _ in children), tuple(fixed))

    def unflatten(structure: Any, children: Iterable[PyTree]) -> T:
        self = object.__new__(cls)
        names, fixed = structure
        vars(self).update(zip(names, children, strict=True))
        vars(self).update(fixed)
        return self

    jax.tree_util.register_pytree_with_keys(cls, flatten, unflatten)
    return cls


def normalize(owner: object, **values: object) -> None:
    """Sets fields of a frozen dataclass from its `__post_init__`."""
    vars(owner).update(values)


def whole_number(name: str, value: Any, minimum: int = 1, *, most: int | None = None) -> int:
    """Checks an integer setting, which may be written `1e6`, and returns it as a Python int."""
    if type(value) is int and value >= minimum and (most is None or value <= most):
        return value
    if isinstance(value, jax.core.Tracer):
        raise ValueError(
            f"`{name}` decides shapes, so it can't be traced. Pass a Python int, and mark it "
            "static if it is an argument of a jitted function."
        )
    if isinstance(value, np.ndarray | Array) and value.ndim == 0:
        value = value.item() if jax.dtypes.issubdtype(value.dtype, np.number) else value
    is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (is_number and math.isfinite(value) and value == int(value) and value >= minimum):
        raise ValueError(f"`{name}` must be a whole number of at least {minimum}, got {value!r}.")
    if most is not None and value > most:
        raise ValueError(f"`{name}` can be at most {most:,}, got {value!r}. Lower it.")
    return int(value)


def real_number(name: str, value: object, maximum: float = math.inf) -> Any:
    """Checks that a float setting is from 0 to `maximum`, unless it is traced."""
    is_usual = type(value) is float and 0 <= value <= maximum and value != math.inf
    if is_usual or isinstance(value, jax.core.Tracer):
        return value
    known = np.asarray(value)
    is_real = known.dtype.kind in "iuf" or jax.dtypes.issubdtype(known.dtype, np.floating)
    if not (is_real and np.all(np.isfinite(known) & (known >= 0) & (known <= maximum))):
        bounds = "a finite number, 0 or more" if maximum == math.inf else f"from 0 to {maximum:g}"
        raise ValueError(f"`{name}` must be {bounds}, got {value!r}.")
    if isinstance(value, Array):
        return value
    return known.copy() if known.ndim else float(known)


def one_of(name: str, value: Any, choices: Sequence[T]) -> T:
    """Checks a setting that has a few possible values."""
    if isinstance(value, jax.core.Tracer) or np.ndim(value) or value not in choices:
        raise ValueError(f"`{name}` must be {' or '.join(map(repr, choices))}, got {value!r}.")
    return choices[choices.index(value)]


def boolean(name: str, value: object) -> bool:
    """Checks a setting that is true or false."""
    return value if type(value) is bool else bool(one_of(name, value, (True, False)))


def field_names(name: str, value: object) -> tuple[str, ...]:
    """Checks the name of one top-level field, or several names, and returns a tuple."""
    names = (value,) if isinstance(value, str) or not isinstance(value, Iterable) else tuple(value)
    if not all(isinstance(item, str) for item in names):
        raise ValueError(f"`{name}` must be names of top-level fields, got {value!r}.")
    return tuple(dict.fromkeys(names))


def function(name: str, value: T) -> T:
    if not callable(value):
        raise ValueError(f"`{name}` must be a function, got {value!r}.")
    return value
