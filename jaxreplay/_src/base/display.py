"""Text that describes arrays and settings, for terminals, notebooks and error messages."""

import html
import math
from collections.abc import Iterable, Mapping
from dataclasses import fields, is_dataclass
from typing import Any

import jax
import numpy as np

from jaxreplay._src.base.types import Array

Row = tuple[str, ...]


def array_type(leaf: Any, skip: int = 0) -> str:
    """Returns text such as `float32[4, 2]`, without the first `skip` axes."""
    if not hasattr(leaf, "dtype"):
        return type(leaf).__name__
    return f"{leaf.dtype}{list(leaf.shape[skip:])}"


def size_in_words(nbytes: int) -> str:
    power = min(int(math.log10(max(nbytes, 1))) // 3, 4)
    return f"{nbytes / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def known(array: Any) -> np.ndarray | None:
    """Returns a small array's values, or None if it is traced, abstract, donated or remote."""
    if isinstance(array, np.ndarray):
        return array
    is_concrete = isinstance(array, Array) and not isinstance(array, jax.core.Tracer)
    is_here = is_concrete and not array.is_deleted() and array.is_fully_addressable
    return np.asarray(array) if is_here else None


class Summarized:
    """Prints as a title over a table, and never shows an array's contents."""

    def _summary(self) -> tuple[str, Iterable[Row]]:
        raise NotImplementedError

    def __repr__(self) -> str:
        title, table = self._summary()
        rows = list(table)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
        return "\n  ".join([title, *lines])

    def _repr_html_(self) -> str:
        title, rows = self._summary()
        cell = '<td style="text-align: left"><code>{}</code></td>'
        body = ("".join(cell.format(html.escape(text)) for text in row) for row in rows)
        table = "".join(f"<tr>{row}</tr>" for row in body)
        return f"<div><b>{html.escape(title)}</b><table>{table}</table></div>"

    def _repr_pretty_(self, printer: Any, is_cycle: bool) -> None:
        printer.text(repr(self))


def nested(label: str, part: Summarized) -> list[Row]:
    """Returns the summary of `part` as rows of another's."""
    title, rows = part._summary()
    return [(label, title), *((f"  {name}", text) for name, text in rows)]


def differences(one: Mapping[str, object], other: Mapping[str, object], template: str) -> str:
    """Fills in `template` with the name and both values of each entry that differs."""
    pairs = {
        name: (one.get(name, "absent"), other.get(name, "absent")) for name in {**one, **other}
    }
    return "; ".join(template.format(name, a, b) for name, (a, b) in pairs.items() if a != b)


def as_data(value: Any) -> Any:
    """Returns settings as JSON data, without the floats that can be traced, which may change.

    This is part of the checkpoint format. A class lists its name there and its arguments in
    `_saved_as`, and none of those may ever change.
    """
    if isinstance(value, tuple):
        return [as_data(part) for part in value]
    if callable(value):
        return "<function>"
    if not is_dataclass(value):
        return value if isinstance(value, int | float | str | None) else str(value)
    own = vars(type(value)).get("_saved_as")
    kind, *names = own.split() if own else (type(value).__name__, *(x.name for x in fields(value)))
    static = {field.name for field in fields(value) if field.metadata.get("static")}
    return {"kind": kind} | {
        name: as_data(part)
        for name in names
        if isinstance(part := getattr(value, name), str) or name in static or is_dataclass(part)
    }


def describe(data: object) -> str:
    """Formats the result of `as_data` much as a user would have typed it."""
    if isinstance(data, list):
        return f"({', '.join(map(describe, data))})"
    if not isinstance(data, dict):
        return repr(data)
    arguments = (f"{name}={describe(part)}" for name, part in data.items() if name != "kind")
    return f"{data['kind']}({', '.join(arguments)})"
