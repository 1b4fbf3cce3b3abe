"""A table is the named columns of one file, group or dict."""

import re
from typing import NamedTuple

import numpy as np

from jaxreplay._src.datasets.loader.names import FIELDS, find_roles, is_standard, role_of
from jaxreplay._src.datasets.loader.options import Options


class Table(NamedTuple):
    columns: dict[str, np.ndarray]
    name: str | None = None  # Only for a table that is stored apart from others.
    file: str = ""  # The file's name, without its folder and suffix.
    group: str = ""
    begins_midway: bool = False  # Whether the start of its first episode was overwritten.

    def under(self, name: str) -> dict[str, np.ndarray]:
        """Returns the column or the group `name`, by what follows `name` in the keys."""
        keys = (key for key in self.columns if f"{key}/".startswith(f"{name}/"))
        return {key[len(name) :]: self.columns[key] for key in keys}

    def leaves(self, *roles: str) -> list[np.ndarray]:
        found = find_roles((*self.columns,))
        return [x for role in roles if role in found for x in self.under(found[role][0]).values()]

    def renamed(self, keys: dict[str, str]) -> "Table":
        return self._replace(columns={keys.get(key, key): x for key, x in self.columns.items()})

    def without(self, pattern: str) -> "Table":
        kept = {key: x for key, x in self.columns.items() if not re.fullmatch(pattern, key)}
        return self._replace(columns=kept)

    def take(self, rows: np.ndarray, size: int) -> "Table":
        """Picks `rows` from the columns that have `size` rows."""
        columns = {k: x[rows] if x.shape[:1] == (size,) else x for k, x in self.columns.items()}
        return self._replace(columns=columns)


def join(tables: list[Table], options: Options) -> Table:
    """Concatenates the columns. It empties `tables` as it goes, so as to hold the data once."""
    if len(tables) == 1:
        return tables[0]
    columns = {}
    for key in dict.fromkeys(key for table in tables for key, x in table.columns.items() if x.ndim):
        arrays = [table.columns.pop(key, np.empty(())) for table in tables]
        shapes = [x.shape[1:] if x.ndim else "missing" for x in arrays]
        if (odd := next((i for i, x in enumerate(shapes) if x != shapes[0]), None)) is None:
            columns[key] = np.concatenate(arrays)
        elif is_standard(key.partition("/")[0]) or role_of(key) in FIELDS:
            found = f"`{key}` is {shapes[odd]} in each step, but {shapes[0]} in {tables[0].name}"
            raise ValueError(f"In {tables[odd].name}: {found}. Rename it to None, to leave it out.")
        elif not role_of(key):
            options.left_out[key] = "missing or of another shape in some episodes"
    return Table(columns, tables[0].name)
