"""Checks on the arguments of a buffer's methods that go beyond one array's shape and dtype."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import inputs
from jaxreplay._src.base.arrays import INT32_MAX, nbytes
from jaxreplay._src.base.schema import Fields, Schema, show
from jaxreplay._src.base.settings import real_number, whole_number
from jaxreplay._src.base.types import PyTree
from jaxreplay._src.buffer.state import Config, Signature, State
from jaxreplay._src.rings.ring import MAX_LENGTH
from jaxreplay._src.views.base import View

_LARGE_STATE = 32 * 2**20
_has_warned_of_copy = False


def state(value: Any, signature: Signature, lead: tuple[int, ...] = ()) -> None:
    """Checks that `value` is one state of a buffer with `signature`, its arrays led by `lead`."""
    if not isinstance(value, State):
        raise ValueError(
            f"`state` must come from `buffer.init(example)`, got {type(value).__name__}. It is "
            "the first argument, and every write returns the next one."
        )
    if value.signature != signature:
        theirs, ours = dict(value.signature), dict(signature)
        differences = [
            f"{name}={theirs.get(name)} where this one has {name}={ours.get(name)}"
            for name in theirs | ours
            if theirs.get(name) != ours.get(name)
        ]
        raise ValueError(
            f"This state is from a buffer with {'; '.join(differences)}. Use it with the buffer "
            "whose `init` made it."
        )
    if value.is_donated:
        raise ValueError(
            "This state was donated to a jitted function or a `Stateful`, which has reused its "
            "memory. Go on with the state that the function returned, or with `Stateful.state`."
        )
    if value.small_array.shape[:-1] != lead:
        raise ValueError(
            f"This is a stack of states, led by the axes {value.small_array.shape[:-1]}. Call the "
            "method under `jax.vmap`, or pick one with `jax.tree.map(lambda x: x[0], state)`."
        )


def warn_if_copied(value: State) -> None:
    """A write outside `jit` can't reuse the state's memory, since its input must stay usable."""
    global _has_warned_of_copy
    if _has_warned_of_copy or isinstance(value.small_array, jax.core.Tracer):
        return
    if (size := nbytes(value)) >= _LARGE_STATE:
        _has_warned_of_copy = True
        warnings.warn(
            f"This `add` copies the whole state, {size / 1e6:.0f} MB, as will each one outside "
            "`jit`. Donate the state, as in `jax.jit(buffer.add, donate_argnums=0)`, or use "
            "`jaxreplay.Stateful`.",
            stacklevel=3,
        )


def schema_of(example: PyTree, fields: Fields, view: View) -> Schema:
    schema = Schema.of(example, fields)
    for doubt in (*schema.doubts(), *view.doubts(schema)):
        warnings.warn(doubt, stacklevel=3)
    return schema


def device(value: Any) -> Any:
    if not (value is None or isinstance(value, jax.Device)):
        raise ValueError(
            f"`device` must be one device, such as `jax.devices('cpu')[0]`, got {value!r:.80}. To "
            "split a buffer over several, use `Sharded`."
        )
    return value


def batch_size(value: Any) -> int:
    return whole_number("batch_size", value, most=INT32_MAX)


def key(value: Any) -> jax.Array:
    """One typed key, from either kind."""
    dtype = getattr(value, "dtype", None)
    if dtype is not None and dtype == np.uint32 and value.ndim == 1:
        return jax.random.wrap_key_data(value)
    if dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"`key` must be a key such as `jax.random.key(0)`, got {value!r:.80}.")
    if value.shape:
        raise ValueError(f"`key` must be one key, got shape {value.shape}. Pick one, or `vmap`.")
    return value


def beta(value: Any) -> Any:
    return None if value is None else inputs.scalar("beta", real_number("beta", value), jnp.float32)


def is_view(value: Any) -> None:
    if not isinstance(value, View):
        raise ValueError(f"`view` must be a view, such as `Transitions(3)`, got {value!r}.")


def optional_view(value: Any) -> View | None:
    if value is not None:
        is_view(value)
    return value


def ring_holds(view: View, steps: int, length: int, num_envs: int) -> None:
    if steps > length:
        raise ValueError(
            f"{view} needs {steps} steps of one env, but each env's ring holds {length} (the "
            f"capacity over {num_envs} envs). Raise `capacity` to at least {steps * num_envs}."
        )


def other_view(view: Any, config: Config, value: State, *, to_sample: bool) -> None:
    """Checks a `view=` argument."""
    is_view(view)
    view.check(value.schema)
    for doubt in view.doubts(value.schema):
        warnings.warn(doubt, stacklevel=3)
    starts = view.starts
    ring_holds(view, starts.shortest, config.length, config.num_envs)
    for name, stride in config.view.sparse_fields.items():
        is_off_stride = to_sample and starts.stride % stride and name in view.start_names
        if name in view.step_names(value.schema) or is_off_stride:
            raise ValueError(
                f"{view} reads `{name}` at steps that don't hold it: it is one of the buffer's "
                f"`start_fields`, stored every {stride} steps. Remove it from one of the views."
            )
    if to_sample and not starts.evenly_spaced:
        raise ValueError(
            f"`sample` can't draw through {view}, whose starts only a buffer built with it keeps "
            "track of. Build the buffer with it, or draw through `Steps`, `Transitions`, or "
            '`Sequences` with `boundary="cross"` or, at stride 1, `"pad"`.'
        )


def written_back(
    config: Config, value: State, values: Any, mask: Any, size: int
) -> tuple[dict[str, dict[int, Any]], Any]:
    """Each field's leaves by position, led by `[B, L]`, and a `[B, 1]` or `[B, L]` mask."""
    if not isinstance(values, Mapping):
        raise ValueError(
            f"`values` must be a dict of top-level fields, got {type(values).__name__}."
        )
    schema, storage = value.schema, config.storage(value)
    fields, widths = {}, set[int]()
    for name, field in values.items():
        positions, treedef = jax.tree.flatten(schema.find((name,), "`write_back`"))
        if name in schema.flags:
            raise ValueError(f"`{name}` can't be written back. To end an episode, use `truncate`.")
        if any(storage.columns[i].holder.is_shared for i, _ in storage.parts(name)):
            raise ValueError(
                f"`{name}` can't be written back, since its codec shares it between steps. Remove "
                "that codec, or keep the new values in a field of their own."
            )
        leaves, lead = {}, None
        for i, leaf in zip(positions, inputs.flatten_like(treedef, field, (name,)), strict=True):
            path, spec = schema.paths[i], schema.leaves[i]
            lead = lead or (size, *inputs.leading_axes(path, leaf, spec)[1:2])
            array = inputs.array_like(show(path), leaf, spec, lead)
            leaves[i] = array if len(lead) == 2 else array[:, None]
            widths.update(lead[1:])
        if leaves and 0 not in widths:
            fields[name] = leaves
    if mask is None:
        return fields, None
    if inputs.ndim("mask", mask) == 2 and len(widths) == 1:
        return fields, inputs.flag("mask", mask, (size, *widths))
    rows = jnp.broadcast_to(inputs.flag("mask", mask, (size,), or_scalar=True), size)
    return fields, rows[:, None]


def min_items(value: Any, most: int, name: str = "min_items") -> Any:
    if isinstance(value, jax.core.Tracer):
        return inputs.scalar(name, value, jnp.int32)
    if whole_number(name, value, minimum=0) > most:
        raise ValueError(
            f"`{name}` is {value}, but this buffer can never hold more than {most} items. "
            "Lower it, or raise `capacity`."
        )
    return int(value)


def last_steps(value: Any) -> Any:
    if value is None:
        return None
    if not isinstance(value, jax.core.Tracer):
        value = min(whole_number("last", value, minimum=0), MAX_LENGTH)
    return inputs.scalar("last", value, jnp.int32)
