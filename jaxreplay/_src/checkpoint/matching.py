"""Describes a buffer in a manifest, and checks whether another buffer can take over its state."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from jaxreplay._src.base import Json
from jaxreplay._src.base.display import as_data, describe, differences
from jaxreplay._src.buffer import Buffer
from jaxreplay._src.checkpoint.groups import array_types
from jaxreplay._src.checkpoint.logical import Arrays
from jaxreplay._src.samplers.base import Sampler
from jaxreplay._src.steps import Schema, show

_MISMATCH = "`{}` is {} in the file and {} here"
_SAME_SETTINGS = (
    "Build the buffer with the saved settings. Only `capacity` may be larger, or smaller with "
    "`keep_newest=True`, and the ratio of `Compressed` lower."
)
# A chunk's other arrays default to zeros if a file lacks them, but these hold the fields.
_OF_FIELDS = ("values", "entries", "entry_age")


def _fields(schema: Schema) -> dict[str, str]:
    return array_types(dict(zip(map(show, schema.paths), schema.leaves, strict=True)))


def _as_written(setting: object) -> float | list[float]:
    """Through `str`, so that a float32 0.6 is written as 0.6. A sweep has one for each state."""
    numbers = [float(str(number)) for number in np.asarray(setting, np.float32).ravel()]
    return numbers if len(set(numbers)) > 1 else numbers[0]


def _fixed_by_init(sampler: Sampler, head: Arrays) -> Json:
    names = (name for name in vars(sampler) if name in head)
    return {name: _as_written(np.asarray(head[name].addressable_data(0))[0]) for name in names}


def description(buffer: Buffer, schema: Schema, head: Arrays) -> Json:
    fixed = _fixed_by_init(buffer.sampler, head)
    return {
        "settings": as_data(buffer),
        "fixed_by_init": fixed,
        # After `refresh_priorities` by another buffer, these differ from the state's.
        "of_buffer": {name: _as_written(getattr(buffer.sampler, name)) for name in fixed},
        "fields": _fields(schema),
    }


def _gives_more_room(name: str, saved: Any, found: Any) -> bool:
    return bool(saved < found if name == "capacity" else name == "codecs.ratio" and saved > found)


def _differences(saved: Any, value: Any, name: str) -> Iterator[str]:
    found = as_data(value)
    if isinstance(saved, dict) and isinstance(found, dict) and saved["kind"] == found["kind"]:
        # If the file predates a setting, that setting had its default value.
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
        for key in saved | found:
            setting = f"{name}.{key}" if name else key
            if key not in found:
                yield _MISMATCH.format(setting, describe(saved[key]), "a number")
            elif key != "kind" and (key in saved or key != "initial"):
                part = saved[key] if key in saved else as_data(defaults[key])
                yield from _differences(part, getattr(value, key), setting)
    elif isinstance(saved, list) and isinstance(found, list) and len(saved) == len(found):
        for part, other in zip(saved, value, strict=True):
            yield from _differences(part, other, name)
    elif saved != found and not _gives_more_room(name, saved, found):
        yield _MISMATCH.format(name, describe(saved), describe(found))


def _require_none(problems: str, path: Path, manifest: Json, fix: str) -> None:
    if problems:
        which = f" `{manifest['name']}`" if "name" in manifest else ""
        raise ValueError(f"The checkpoint in {path} does not match{which}: {problems}. {fix}")


def check_sources(path: Path, saved: set[str], wanted: set[str]) -> None:
    """Compares the keys of mixtures. A single buffer has none."""
    if saved != wanted:
        theirs, ours = (
            f"a `Mixture` of {sorted(x)}" if x else "one buffer" for x in (saved, wanted)
        )
        raise ValueError(
            f"The checkpoint in {path} holds {theirs}, not {ours}. Pass what it holds."
        )


def check_unstacked(path: Path, manifest: Json) -> None:
    if any("stack" in source for source in manifest.get("sources", [manifest])):
        raise ValueError(
            f"The checkpoint in {path} holds a stack of states, and a `Stateful` owns one. Read it "
            "with `jaxreplay.restore`, and pick one with `jax.tree.map(lambda x: x[0], states)`."
        )


def check_buffer(
    path: Path, manifest: Json, buffer: Buffer, schema: Schema, keep_newest: bool
) -> None:
    """Checks what can be checked before any memory is allocated."""
    settings = manifest["settings"] | ({"capacity": buffer.capacity} if keep_newest else {})
    _require_none("; ".join(_differences(settings, buffer, "")), path, manifest, _SAME_SETTINGS)
    fix = "Pass the example that was saved, with `jax_enable_x64` as it was."
    _require_none(differences(manifest["fields"], _fields(schema), _MISMATCH), path, manifest, fix)


def check_state(path: Path, manifest: Json, sampler: Sampler, head: Arrays, chunk: Arrays) -> None:
    if (here := _fixed_by_init(sampler, head)) != manifest.get("of_buffer"):
        fixed = differences(manifest["fixed_by_init"], here, _MISMATCH)
        fix = "Restore with the saved values. To change them, then call `refresh_priorities`."
        _require_none(fixed, path, manifest, fix)
    saved, found = (
        {name: text for name, text in types.items() if name.split("/")[0] in _OF_FIELDS}
        for types in (manifest["chunk"], array_types(chunk))
    )
    fix = "Use the codecs that it was saved with."
    _require_none(differences(saved, found, _MISMATCH), path, manifest, fix)


def check_functions(path: Path, manifest: Json, changes: list[str]) -> None:
    fix = (
        "Restore with the functions that it was saved with. To change one on purpose, then use "
        "the restored state with the new buffer."
    )
    _require_none("; ".join(changes), path, manifest, fix)
