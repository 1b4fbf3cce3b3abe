"""Compares a buffer's functions with those of a checkpoint, by what they return for a probe.

A checkpoint holds what `encode` and the flags' functions returned, and not the functions. So its
manifest records some encoded values with what they decode to, and the flags of some made-up steps.
"""

import base64
import contextlib
import functools
import operator
import zlib
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Sharding

from jaxreplay._src.base import Array, Json, PyTree
from jaxreplay._src.base.arrays import from_bits, is_key, to_bits, with_axes
from jaxreplay._src.base.jax_internals import without_mesh
from jaxreplay._src.buffer import Engine, State
from jaxreplay._src.codecs.general import Codec
from jaxreplay._src.steps import Schema, functions_of, path_of, show
from jaxreplay._src.storage import Column, FrameStream
from jaxreplay._src.storage.columns import numbered

# Part of the format, as is the way in which values are picked and steps are made up.
_MOST_VALUES, _NUM_STEPS = 512, 64
_PERIOD = 4099  # A large probe repeats, so that it compresses.


@contextlib.contextmanager
def _beside(sharding: Sharding) -> Iterator[None]:
    """Computes on one of the state's devices, as precisely as any other kind of device would."""
    device = min(sharding.addressable_devices, key=operator.attrgetter("id"))
    with (
        without_mesh(),
        jax.default_device(device),
        jax.default_matmul_precision("highest"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def _name(keys: PyTree) -> str:
    return ".".join(path_of(keys))


def _columns(engine: Engine, state: State) -> dict[str, Column]:
    """The columns that have a `Codec`. A `next_obs` has the same one as its `obs`."""
    paths = {path for path, chain in engine.codecs if any(isinstance(x, Codec) for x in chain)}
    return {show(x.paths[0]): x for x in engine.storage(state).columns if x.paths[0] in paths}


def _made_up(spec: jax.ShapeDtypeStruct) -> Array:
    """Values of both signs and many sizes, so that some are in the range that a codec is for."""
    if is_key(spec):
        return from_bits(_made_up(jax.eval_shape(to_bits, spec)), spec.dtype)
    random = np.random.RandomState(0)
    values = random.choice([1, 1, -1], _PERIOD) * 10 ** random.uniform(-2, 3, _PERIOD)
    if not jnp.issubdtype(spec.dtype, jnp.inexact):
        values = values.astype(np.int32)
    return jnp.asarray(np.resize(values.astype(spec.dtype), spec.shape))


def _probe(column: Column) -> PyTree:
    """Returns made-up values as they would be stored. `decode` may not accept just any bits."""
    spec = column.schema.spec(numbered(column.schema, column.paths[0]))
    rows = max(_MOST_VALUES // max(1, *(leaf.size for leaf in jax.tree.leaves(spec))), 1)
    values = column.transform.encode(jax.tree.map(_made_up, with_axes((rows,), spec)), 1)
    return (
        jax.vmap(column.holder.encode)(values) if isinstance(column.holder, FrameStream) else values
    )


def _decoded(column: Column, probe: PyTree) -> dict[str, np.ndarray]:
    """Returns some values of each decoded leaf.

    There is no `jit`, since what a compiler fuses, and so how it rounds, differs between versions.
    """
    if isinstance(column.holder, FrameStream):
        probe = jax.vmap(column.holder.decode)(probe)
    values, found = jax.vmap(lambda x: column.transform.decode(x, 0))(probe), {}
    for keys, leaf in jax.tree_util.tree_leaves_with_path(values):
        flat = np.asarray(to_bits(leaf) if is_key(leaf) else leaf).ravel()
        flat = np.concatenate([flat.real, flat.imag]) if np.iscomplexobj(flat) else flat
        if flat.size > _MOST_VALUES:
            flat = flat[np.random.RandomState(0).randint(0, flat.size, _MOST_VALUES, np.int64)]
        found[_name(keys)] = flat
    return found


def _to_text(array: Array | np.ndarray) -> str:
    return base64.b64encode(zlib.compress(np.asarray(array).tobytes())).decode()


def _from_text(text: str, dtype: PyTree) -> np.ndarray:
    return np.frombuffer(zlib.decompress(base64.b64decode(text)), dtype)


def _flags(schema: Schema, role: str) -> str:
    """Returns a flag of steps that hold only 0 and 1, on which no two devices disagree."""
    leaves, axes = [], []
    for i, (path, spec) in enumerate(zip(schema.paths, schema.leaves, strict=True)):
        varies = i in schema.read_for_flags and not is_key(spec)
        axes.append(0 if varies else None)
        if varies:
            random = np.random.RandomState(zlib.crc32(show(path).encode()))
            # Some steps have all of an array set or none of it, as `all` and `any` look for.
            chance = random.choice([0, 0.5, 1], (_NUM_STEPS, *[1] * spec.ndim))
            leaves.append(jnp.asarray(random.rand(_NUM_STEPS, *spec.shape) < chance, spec.dtype))
        else:
            leaves.append(jnp.zeros_like(spec))
    flag = jax.vmap(functools.partial(schema.computed_flag, role), (axes,), axis_size=_NUM_STEPS)
    return np.packbits(np.asarray(flag(leaves))).tobytes().hex()


def taken(engine: Engine, state: State, sharding: Sharding) -> Json:
    """Returns the manifest's `probes`."""
    codecs, schema = {}, engine.storage(state).schema
    with _beside(sharding):
        for name, column in _columns(engine, state).items():
            probe = _probe(column)
            stored, decoded = jax.tree_util.tree_leaves_with_path(probe), _decoded(column, probe)
            codecs[name] = {
                "stored": {_name(keys): _to_text(to_bits(leaf)) for keys, leaf in stored},
                "decoded": {key: _to_text(x.astype(np.float64)) for key, x in decoded.items()},
            }
        flags = {role: _flags(schema, role) for role in functions_of(schema.fields)}
    return {"codecs": codecs, "flags": flags}


def _difference(saved: np.ndarray, found: np.ndarray) -> str | None:
    """Describes a difference that is more than rounding: any large one, or many small ones."""
    if saved.shape != found.shape:
        return "decodes to another shape here"
    sizes = np.abs(saved[np.isfinite(saved)])
    typical = max(np.median(sizes) if sizes.size else 0, 1e-30)  # Some devices have no subnormals.

    def differs(rtol: float, atol: float) -> np.ndarray:
        return ~np.isclose(found.astype(np.float64), saved, rtol, atol, equal_nan=True)

    if jnp.issubdtype(found.dtype, jnp.integer):  # Rounding may push a float across a whole number.
        large, small = differs(1e-6, 1), differs(1e-6, 0)
    else:  # One rounding of a bfloat16 is 0.8%.
        large, small = differs(0.02, 0.02 * typical), differs(1e-4, 1e-5 * typical)
    # Each value counts once, since a codec that saturates makes many of the probe's equal.
    if not large.any() and 4 * np.unique(saved[small]).size <= np.unique(saved).size:
        return None
    i = (large if large.any() else small).argmax()
    return f"decodes a stored value to {saved[i]:g} in the file and {float(found[i]):g} here"


def _codec_change(column: Column, saved: Json) -> str | None:
    def stored(keys: PyTree, spec: jax.ShapeDtypeStruct) -> Array:
        bits = jax.eval_shape(to_bits, spec)
        array = _from_text(saved["stored"][_name(keys)], bits.dtype).reshape(bits.shape)
        return from_bits(jnp.asarray(array), spec.dtype)

    probe = jax.tree_util.tree_map_with_path(stored, jax.eval_shape(lambda: _probe(column)))
    found = _decoded(column, probe)
    each = (_difference(_from_text(x, np.float64), found[k]) for k, x in saved["decoded"].items())
    return next(filter(None, each), None)


def changes(manifest: Json, engine: Engine, state: State, sharding: Sharding) -> list[str]:
    """Describes each function that differs from the saved one. All else must already match."""
    saved, schema, found = manifest.get("probes", {}), engine.storage(state).schema, []
    with _beside(sharding):
        for name, probe in saved.get("codecs", {}).items():
            if change := _codec_change(_columns(engine, state)[name], probe):
                found.append(f"the `Codec` of `{name}` {change}")
        for role, flags in saved.get("flags", {}).items():
            if flags != _flags(schema, role):
                found.append(f"`fields.{role}` is true of other steps here than in the file")
    return found
