"""Joins tables into a log: its fields have standard names, and its markers are masks over rows."""

import dataclasses

import numpy as np

from jaxreplay._src.datasets.common import following, is_binary, is_numeric
from jaxreplay._src.datasets.loader import names
from jaxreplay._src.datasets.loader.formats import Format
from jaxreplay._src.datasets.loader.names import FIELDS, FLAGS, is_standard
from jaxreplay._src.datasets.loader.options import Options
from jaxreplay._src.datasets.loader.tables import Table, join

ENDS = (*FLAGS, "boundary", "jump", "limit", "cut")
_OFFSETS = ("episode_ends", "episode_lengths", "episode_starts", "indices")
_KINDS = {"not_done": "terminated", "valids": "is_last", "filled": "padding", "episode": "boundary"}


@dataclasses.dataclass
class Log:
    """`log["done", "cut"]` is the union of those masks, and `"done" in log` if it has that one."""

    table: Table
    format: Format
    options: Options
    # A bool `[N]` array for each flag that the data has, and for what else it shows of a row:
    # another marker ends an episode (`boundary`), its table stops (`cut`), it reaches the time
    # limit (`limit`), its `next_obs` isn't the following `obs` (`jump`), its `discount` is 0, it
    # holds a final observation (`is_last`) or `padding`, or its table begins `midway`.
    masks: dict[str, np.ndarray]
    names: dict[str, str]  # The source's name for each field and mask.
    surplus: np.ndarray  # For each table, how many more observations than rows it has.
    lagged: set[str]
    table_names: list[str | None]

    def __contains__(self, kind: str) -> bool:
        return kind in self.masks

    def __getitem__(self, kinds: str | tuple[str, ...]) -> np.ndarray:
        kinds, never = (kinds,) if isinstance(kinds, str) else kinds, self.masks["cut"] & False
        return np.logical_or.reduce([self.masks.get(kind, never) for kind in kinds])

    def add(self, kind: str, mask: np.ndarray, name: str | None = None) -> None:
        self.masks[kind] = self[kind] | mask
        self.names = {kind: name, **self.names} if name else self.names

    def lengths(self) -> np.ndarray:
        """Returns, for each row, how many rows its episode has up to and including it."""
        rows = np.arange(len(self["cut"]))
        return rows + 1 - np.maximum.accumulate(rows * np.roll(self[ENDS], 1))

    def is_zero(self, role: str) -> np.ndarray:
        """Returns a `[N]` mask of the rows in which a field is all zeros, or missing."""
        leaves = [x for x in self.table.under(role).values() if len(x) == len(self["cut"])]
        return ~np.any([self["cut"] & False, *(x.any((*range(1, x.ndim),)) for x in leaves)], 0)

    def ask_for_ends(self, doubt: str) -> ValueError:
        fix = "Pass `ends='terminated'` if none hit a time limit, `ends='truncated'` if all did, or"
        fix += f" `time_limit=N` if those of N steps did. The longest has {self.lengths().max()}."
        return ValueError(f"{doubt} {fix}")

    def renaming(self, role: str, new: str | None) -> str:
        return self.options.renaming({self.names.get(role, role): new})

    def doubt(self, role: str, evidence: str, name: str | None = None) -> None:
        """Refuses the data, unless its format or the caller vouches for the field."""
        name = name or self.names.get(role, role)
        if role in ("episode", *self.format.doubts) and not self.options.confirms(name):
            raise ValueError(f"`{name}` {evidence} If it is right, add `rename={ {name: name} }`.")


def _mask(role: str, values: np.ndarray, size: int) -> np.ndarray | None:
    """Returns the `[size]` mask that a marker's vector gives, or None if it doesn't fit."""
    if len(values) == size and role == "episode":
        return np.append(values[1:] != values[:-1], False)[:size]
    if values.dtype.kind not in "biuf" or not np.isfinite(values).all():
        return None
    # A constant discount such as 0.99 is the agent's, and says nothing about terminations.
    fits = is_binary(values) or (role == "discount" and 0 in values and (values <= 1).all())
    if len(values) == size and fits and role not in ("indices", "episode_lengths"):
        mask = values == 0 if role in (*_KINDS, "discount") else values != 0
        return following(mask) if role == "episode_starts" else mask
    stops = np.cumsum(values, dtype=float) if role == "episode_lengths" else values.astype(float)
    stops += role == "episode_ends" and size - 1 in stops[-1:]  # At last rows, or just past them.
    fits = size in stops[-1:] if role in _OFFSETS[:2] else role in _OFFSETS and len(stops) < size
    stops = np.append(stops, size) if role == "indices" else stops
    fits = fits and (np.diff(stops, prepend=0, append=size) >= 0).all() and not (stops % 1).any()
    return np.isin(np.arange(1, size + 1), stops) if fits else None


def _add_marker(log: Log, role: str, name: str) -> bool:
    """Returns whether the column fits the role. A standard name and a list of offsets must."""
    values, last = log.table.columns.get(name, np.empty((0, 1, 2))), log["boundary", "cut"]
    if role in FLAGS and is_numeric(values) and np.isfinite(values).all():
        values = values != 0 if is_standard(name) else values
        is_per_episode = "boundary" in log and values.shape == (last.sum(),)
        if is_binary(values) and (is_per_episode or (log.table.name and not values.ndim)):
            values = np.isin(np.arange(len(last)), np.flatnonzero(last)[values != 0])
    is_vector, nan = values.ndim > 0 and {*values.shape[1:]} <= {1}, np.asarray(values != values)
    has_gaps = (nan.any() and not nan.all()) or (values.dtype == object and None in values)
    mask = _mask(role, values.ravel(), len(last)) if is_vector and not has_gaps else None
    if mask is None:
        is_broken = is_vector and (has_gaps or (role != "discount" and len(values) != len(last)))
        if is_broken or (is_standard(name) and (values.ndim or role in FLAGS)):
            rule = "a flag has shape [T] or [T, 1] and no NaN, and lengths add up"
            fix = f"Pass a list of dicts for an axis of envs, or else {log.renaming(name, None)}."
            raise ValueError(f"`{name}` doesn't fit {len(last)} rows: {rule}. {fix}")
        return False
    kind = "boundary" if role in _OFFSETS else _KINDS.get(role, role)
    if kind == "terminated" and names.may_mark_every_end(log.names.get(kind, "")):
        log.add("done", log.masks.pop(kind), log.names.pop(kind))
    is_spare = kind in ("terminated", "discount") and kind in log
    if not (is_spare or (role == "valids" and values.all())):
        log.add("boundary" if kind == "done" and kind in log else kind, mask, name)
    return True


def _roles(table: Table, options: Options) -> dict[str, str]:
    """Returns the role of each name that has one. Of two aliases, the caller must choose one."""
    if "obs" not in (found := names.find_roles((*table.columns,))):
        fix = "Name them with `rename={'your_name': 'obs'}`, or pass the data's `format`."
        raise ValueError(f"The data has no observations: it has {[*table.columns]!s:.400}. {fix}")
    roles: dict[str, str] = {}
    # The flags come last, since they may have an entry for each episode that the others mark.
    for role in sorted(found, key=lambda role: (role == "not_done", role in FLAGS)):
        best, *others = found[role]
        markers = [name for name in others if not (role in FIELDS or is_standard(name))]
        roles |= dict.fromkeys([best, *markers], role)
        for name in filter(is_standard, others if best != role else ()):
            ours, theirs = table.columns.get(best, ()), table.columns.get(name, 1)
            is_stale = not np.any(theirs) or np.array_equal(np.ravel(ours), np.ravel(theirs))
            if not (ours is theirs or (best.startswith(names.NEXT) and is_stale)):
                fixes = " or ".join(options.renaming({each: None}) for each in (best, name))
                raise ValueError(f"`{best}` and `{name}` could both be `{role}`. Pass {fixes}.")
    return roles


def _count_rows(fields: Table, flags: list[np.ndarray], lagged: set[str]) -> tuple[int, int]:
    """Checks the standard fields, and returns the numbers of rows and of observations."""
    shapes = {key: x.shape for key, x in fields.columns.items()}
    for key in (key for key, x in fields.columns.items() if not is_numeric(x)):
        raise TypeError(f"`{key}` must hold numbers of one shape, and no text or gaps.")
    obs, after = ({k: x.shape for k, x in fields.under(role).items()} for role in FIELDS[:2])
    is_long = {key: bool(after) or key.partition("/")[0] in ("obs", *lagged) for key in shapes}
    sizes, counts = ({x[:1] for k, x in shapes.items() if is_long[k] == b} for b in (False, True))
    if len(counts) > 1 or len(sizes) > 1 or () in shapes.values() or (after and after != obs):
        rule = "Each field needs a row for each step, or if lagged for each observation, and `obs`"
        raise ValueError(f"{rule} and `next_obs` need one shape, but they are {shapes}. Trim them.")
    (num_obs,), flag_shapes = min(counts), [x.shape for x in flags if x.ndim and not after]
    return [*sizes, *flag_shapes, (num_obs,)][0][0], num_obs


def _read(table: Table, format: Format, options: Options) -> Log:
    for wrapper in () if table.leaves("obs") else names.WRAPPERS:
        moved = table.renamed({key: key.removeprefix(wrapper) for key in table.columns})
        table = moved if moved.leaves("obs") and len(moved.columns) == len(table.columns) else table
    roles = {name: format.roles.get(role, role) for name, role in _roles(table, options).items()}
    fields = {role: name for name, role in roles.items() if role in FIELDS}
    columns = {role + end: x for role in fields for end, x in table.under(fields[role]).items()}
    lagged = {roles[x] if x in fields.values() else x for x in (*options.lagged, *format.lagged)}
    size, num_obs = _count_rows(Table(columns), table.leaves(*FLAGS), lagged)
    masks = {"cut": np.arange(size) == size - 1, "midway": np.arange(size) < table.begins_midway}
    log = Log(table, format, options, masks, fields, np.array([num_obs - size]), lagged, [])
    markers = {x for x, role in roles.items() if role not in FIELDS and _add_marker(log, role, x)}
    taken = {x for x in roles if is_standard(x) or (roles[x] in FIELDS and "." not in x)}
    for key, values in table.columns.items():
        if key in markers and roles[key] == "episode":
            columns.setdefault("episode", values.ravel())
        if values.ndim and key.partition("/")[0] not in {*FIELDS, *FLAGS, *taken}:
            if is_numeric(values) and len(values) in (size, num_obs):
                columns[key] = values
            elif size and key not in markers:
                options.left_out[key] = f"{values.dtype}{list(values.shape)}"
    log.table = table._replace(columns=columns)
    return log


def read_log(tables: list[Table], format: Format, options: Options) -> Log:
    logs = []
    for table in tables:
        try:
            logs.append(_read(table, format, options))
        except (ValueError, TypeError) as error:
            raise type(error)(f"In {table.name}: {error}" if table.name else str(error)) from None
        table.columns.clear()
    # An episode of empty lists has neither the shapes nor the dtypes of the others.
    logs = [log for log in logs if len(log["cut"])] or logs[:1]
    named = {kind: name for log in reversed(logs) for kind, name in log.names.items()}
    for log in logs:
        for kind in (x for x in FLAGS if x not in log and is_standard(named.get(x, ""))):
            raise ValueError(f"{log.table.name} lacks `{named[kind]}`. Load it separately.")
    kinds, labels = {kind for log in logs for kind in log.masks}, [x.table.name for x in logs]
    masks = {kind: np.concatenate([log[kind] for log in logs]) for kind in kinds}
    table, surplus = join([x.table for x in logs], options), np.hstack([x.surplus for x in logs])
    return Log(table, format, options, masks, named, surplus, logs[0].lagged, labels)
