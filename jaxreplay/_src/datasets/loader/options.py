"""The checked arguments of one load, and the advice that refers to them."""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxreplay._src.archive.npy import MAX_BYTES, Budget
from jaxreplay._src.base.settings import boolean, field_names, one_of, whole_number
from jaxreplay._src.datasets.loader.names import FLAGS, role_of


@dataclasses.dataclass
class Options:
    format: str | None = None
    rename: Mapping[str, str | None] | None = None
    ends: str | None = None
    time_limit: int | None = None
    lagged: str | Sequence[str] = ()
    next_obs: bool = True
    autoreset: bool = False
    max_bytes: float = MAX_BYTES

    def __post_init__(self) -> None:
        self.new_names = rename = {} if self.rename is None else self.rename
        pairs = rename.items() if isinstance(rename, Mapping) else [(None, None)]
        if not all(isinstance(old, str) and isinstance(new, str | None) for old, new in pairs):
            raise ValueError(f"`rename` must map names to new names or to None, got {rename!r}.")
        one_of("ends", self.ends, ("terminated", "truncated", None))
        self.limit = 0 if self.time_limit is None else whole_number("time_limit", self.time_limit)
        if self.ends and self.limit:
            raise ValueError("`ends` and `time_limit` both say how episodes end. Pass only one.")
        self.ending = "ends" if self.ends else "time_limit" if self.limit else None
        self.lagged, self.budget = field_names("lagged", self.lagged), Budget(self.max_bytes)
        self.next_obs = boolean("next_obs", self.next_obs)
        self.autoreset = boolean("autoreset", self.autoreset)
        self.left_out: dict[str, str] = {}  # What each field that is left out holds.

    def renaming(self, changes: Mapping[str, str | None]) -> str:
        """Spells out a `rename`, whose keys must be the names from before any renaming."""
        olds = {new: old for old, new in self.new_names.items()}
        return f"`rename={ {olds.get(name, name): new for name, new in changes.items()} }`"

    def confirms(self, name: str) -> bool:
        """Whether `name` was renamed to itself, from a flag's name, or to one without a role."""
        olds = [old for old, new in self.new_names.items() if f"/{new}".endswith(f"/{name}")]
        return any(old == name or role_of(old) in FLAGS or not role_of(name) for old in olds)
