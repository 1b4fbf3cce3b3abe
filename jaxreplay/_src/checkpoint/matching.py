"""What a manifest says of a buffer, and whether another buffer can take over its state."""

import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxreplay._src.base.schema import Fields, Schema, show
from jaxreplay._src.base.settings import as_data, describe
from jaxreplay._src.buffer.buffer import Buffer
from jaxreplay._src.buffer.state import State
from jaxreplay._src.checkpoint.groups import forms_of
from jaxreplay._src.codecs.cast import Cast
from jaxreplay._src.codecs.frame_stack import FrameStack
from jaxreplay._src.codecs.general import Codec
from jaxreplay._src.codecs.shared_next import SharedNext
from jaxreplay._src.samplers.prioritized import Prioritized
from jaxreplay._src.samplers.return_priority import ReturnPriority
from jaxreplay._src.samplers.uniform import Uniform
from jaxreplay._src.views.episodes import Episodes
from jaxreplay._src.views.hindsight import Hindsight
from jaxreplay._src.views.sequences import Sequences
from jaxreplay._src.views.steps import Steps
from jaxreplay._src.views.transitions import Transitions

# Each class's name in files, and then the arguments that a state depends on. None may change.
KINDS: dict[type, tuple[str, ...]] = {
    Buffer: ("Buffer", "capacity", "num_envs", "view", "sampler", "codecs", "fields", "overwrite"),
    Fields: ("Fields", "obs", "reward", "next_obs", "terminated", "truncated"),
    Steps: ("Steps",),
    Transitions: ("Transitions", "n_step", "last_fields", "next_fields"),
    Sequences: ("Sequences", "length", "stride", "boundary", "start_fields"),
    Episodes: ("Episodes", "max_length"),
    Hindsight: ("Hindsight", "horizon", "strategy", "n_step", "last_fields", "next_fields"),
    Uniform: ("Uniform",),
    Prioritized: ("Prioritized", "initial", "stratified"),
    ReturnPriority: ("ReturnPriority", "n_step"),
    Cast: ("Cast", "dtype"),
    Codec: ("Codec",),
    FrameStack: ("FrameStack", "num_frames", "axis", "newest_first", "episode_length"),
    SharedNext: ("SharedNext", "episode_length"),
}
_SAME_SETTINGS = "Build the buffer with the saved settings. Only `capacity` may be larger."
# A file may lack other arrays of a chunk, which are then zeros, but not those of the fields.
_OF_FIELDS = ("values", "entries", "entry_age")


def _settings(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_settings(part) for part in value]
    if type(value) not in KINDS:
        return as_data(value)
    kind, *names = KINDS[type(value)]
    if isinstance(value, Prioritized) and not isinstance(value.initial, str | ReturnPriority):
        names.remove("initial")  # A number, which may change as the other floats may.
    return {"kind": kind} | {name: _settings(getattr(value, name)) for name in names}


def _fields(schema: Schema) -> dict[str, str]:
    return forms_of(dict(zip(map(show, schema.paths), schema.leaves, strict=True)))


def _fixed_by_init(state: State) -> dict[str, float]:
    if not state.masses:
        return {}
    here = jax.tree.map(lambda leaf: leaf.addressable_data(0), state).unpacked().masses
    numbers = {"alpha": here.alpha, "eps": here.eps}
    return {name: float(str(np.ravel(number)[0])) for name, number in numbers.items()}


def description(buffer: Buffer, state: State) -> dict[str, Any]:
    return {
        "settings": _settings(buffer),
        "fixed_by_init": _fixed_by_init(state),
        "fields": _fields(state.schema),
    }


def _differences(saved: Any, value: Any, name: str) -> Iterator[str]:
    found = _settings(value)
    if isinstance(saved, dict) and isinstance(found, dict) and saved["kind"] == found["kind"]:
        # A setting that is newer than the file had its default then.
        defaults = {field.name: field.default for field in dataclasses.fields(value)}
        for key in saved | found:
            setting = f"{name}.{key}" if name else key
            if key not in found:
                yield f"`{setting}` is {describe(saved[key])} in the file and a number here"
            elif key != "kind" and (key in saved or key != "initial"):
                part = saved[key] if key in saved else _settings(defaults[key])
                yield from _differences(part, getattr(value, key), setting)
    elif isinstance(saved, list) and isinstance(found, list) and len(saved) == len(found):
        for part, other in zip(saved, value, strict=True):
            yield from _differences(part, other, name)
    elif saved != found and not (name == "capacity" and saved < found):
        yield f"`{name}` is {describe(saved)} in the file and {describe(found)} here"


def _mismatches(saved: dict[str, Any], found: dict[str, Any]) -> Iterator[str]:
    for name in saved | found:
        if saved.get(name) != found.get(name):
            theirs, ours = saved.get(name, "absent"), found.get(name, "absent")
            yield f"`{name}` is {theirs} in the file and {ours} here"


def _require_none(problems: Iterator[str], path: Path, fix: str) -> None:
    if listed := "; ".join(problems):
        raise ValueError(f"The checkpoint in {path} does not match: {listed}. {fix}")


def check_buffer(path: Path, manifest: dict[str, Any], buffer: Buffer, schema: Schema) -> None:
    """What can be checked before any memory is taken."""
    _require_none(_differences(manifest["settings"], buffer, ""), path, _SAME_SETTINGS)
    fix = "Pass the example that was saved, with `jax_enable_x64` as it was."
    _require_none(_mismatches(manifest["fields"], _fields(schema)), path, fix)


def check_state(path: Path, manifest: dict[str, Any], state: State, chunk: dict[str, Any]) -> None:
    fixed = _mismatches(manifest["fixed_by_init"], _fixed_by_init(state))
    _require_none(fixed, path, _SAME_SETTINGS)
    saved, found = (
        {name: form for name, form in forms.items() if name.split("/")[0] in _OF_FIELDS}
        for forms in (manifest["chunk"], forms_of(chunk))
    )
    _require_none(_mismatches(saved, found), path, "Use the codecs that it was saved with.")
