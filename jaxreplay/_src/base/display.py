"""Readable summaries, for terminals and notebooks. They never show an array's contents."""

import html
import math
from collections.abc import Iterable
from typing import Any

import jax
import numpy as np

Row = tuple[str, ...]


def form(leaf: Any, skip: int = 0) -> str:
    """Such as `float32[4, 2]`, without the first `skip` axes."""
    if not hasattr(leaf, "dtype"):
        return type(leaf).__name__
    return f"{leaf.dtype}{list(leaf.shape[skip:])}"


def size_in_words(nbytes: int) -> str:
    power = min(int(math.log10(max(nbytes, 1))) // 3, 4)
    return f"{nbytes / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def known(array: Any) -> np.ndarray | None:
    """The values of a small array, unless it is traced, abstract, donated or on other hosts."""
    if isinstance(array, np.ndarray):
        return array
    is_concrete = isinstance(array, jax.Array) and not isinstance(array, jax.core.Tracer)
    is_here = is_concrete and not array.is_deleted() and array.is_fully_addressable
    return np.asarray(array) if is_here else None


class Summarized:
    """Shows as a title over a table."""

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
