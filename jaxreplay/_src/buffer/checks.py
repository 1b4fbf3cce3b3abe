"""Checks on the arguments of a buffer's methods that go beyond one array's shape and dtype."""

import warnings
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import AnyArray, Array, PyTree, Scalar
from jaxreplay._src.base.arrays import INT32_MAX, nbytes
from jaxreplay._src.base.display import differences, known
from jaxreplay._src.base.jax_internals import values_behind
from jaxreplay._src.base.settings import boolean, real_number, whole_number
from jaxreplay._src.buffer.engine import Engine, Pool, Request
from jaxreplay._src.buffer.state import State
from jaxreplay._src.rings.ring import MAX_LENGTH
from jaxreplay._src.steps import Index, inputs, show
from jaxreplay._src.steps.batch import Lookback, history_of
from jaxreplay._src.storage import BaseCodec, Codecs, FrameStream
from jaxreplay._src.views.base import View
from jaxreplay._src.views.transitions import NStepView

_LARGE_STATE = 32 * 2**20


def state(engine: Engine, value: object, *, may_be_stacked: bool = False) -> None:
    """Checks that `value` is one usable state of this engine's buffer."""
    if not isinstance(value, State):
        raise ValueError(
            f"`state` must come from `buffer.init(example)`, got {type(value).__name__}. It is "
            "the first argument, and every write returns the next one."
        )
    if value.signature != engine.signature:
        template = "{0}={1} where this one has {0}={2}"
        found = differences(dict(value.signature), dict(engine.signature), template)
        raise ValueError(
            f"This state is from a buffer with {found}. Use the buffer whose `init` made it."
        )
    if value.is_donated:
        raise ValueError(
            "This state was donated to a jitted function or a `Stateful`, which has reused its "
            "memory. Go on with the state that the function returned, or with `Stateful.state`."
        )
    lead, own = value.small_array.shape[:-1], () if engine.mesh is None else (engine.num_shards,)
    if lead != own and not (may_be_stacked and lead[len(lead) - len(own) :] == own):
        raise ValueError(
            f"This is a stack of states, with leading shape {lead}. Call the method under "
            "`jax.vmap`, or pick one with `jax.tree.map(lambda x: x[0], state)`."
        )


def sampler_settings(engine: Engine, value: State) -> None:
    """Refuses an `alpha` or `eps` that the state can't take on, if their values can be seen."""
    if value.has_priorities and (on_host := value.on_host()):
        engine.sampler.check(engine.view.window, state=on_host.sampler_state)


def warn_if_copied(value: State, method: str) -> None:
    """A write outside `jit` can't reuse the state's memory, since its input must stay usable."""
    is_compiled = isinstance(values_behind(value.small_array), jax.core.Tracer)
    if not is_compiled and (size := nbytes(value)) >= _LARGE_STATE:
        warnings.warn(
            f"Outside `jit`, each `{method}` copies the whole state, {size / 1e6:.0f} MB. Donate "
            f"the state, as in `jax.jit(buffer.{method}, donate_argnums=0)`, or use "
            "`jaxreplay.Stateful`.",
            stacklevel=3,
        )


def device(engine: Engine, value: object) -> None:
    if value is not None and engine.mesh is not None:
        raise ValueError(
            "A `Sharded` buffer's state is on the devices of its mesh. Remove `device`."
        )
    if not (value is None or isinstance(value, jax.Device)):
        raise ValueError(
            f"`device` must be one device, such as `jax.devices('cpu')[0]`, got {value!r:.80}. To "
            "split a buffer over several, use `Sharded`."
        )


def key(value: Any) -> Array:
    """Checks for a single key, and returns it as a typed one."""
    dtype = getattr(value, "dtype", None)
    if dtype is not None and dtype == np.uint32 and value.ndim == 1:
        return jax.random.wrap_key_data(inputs.detached(value))
    if dtype is None or not jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        raise TypeError(f"`key` must be a key such as `jax.random.key(0)`, got {value!r:.80}.")
    if value.shape:
        raise ValueError(f"`key` must be one key, got shape {value.shape}. Pick one, or `vmap`.")
    return value


def per_row(name: str, value: object, size: int) -> AnyArray:
    """Checks for one whole number or `size` of them, which may be traced, and returns int32."""
    array = inputs.whole_numbers(name, value)
    if array.shape not in ((), (size,)):
        raise ValueError(
            f"`{name}` must be one number, or one for each of the {size} rows, got shape "
            f"{array.shape}. To repeat each number, use `jnp.repeat`."
        )
    return array


def _check_range(name: str, values: AnyArray, low: int, high: int, meaning: str) -> None:
    if (given := known(values)) is not None and (
        wrong := given[(given < low) | (given > high)]
    ).size:
        raise ValueError(f"`{name}` must be from {low} to {high}, got {wrong[0]}. {meaning}")


def n_step(view: View, value: AnyArray | None) -> None:
    """Checks the result of `per_row` against the view that will be read."""
    if value is None:
        return
    if not isinstance(view, NStepView):
        raise ValueError(
            f"`n_step` shortens the windows of `Transitions` or `Hindsight`, but the view is "
            f"{view}. Pass one of those as `view`, or remove `n_step`."
        )
    fix = "It can only shorten the view's windows, so give the view the largest `n_step`."
    _check_range("n_step", value, 1, view.n_step, fix)


def request(
    size: object,
    replace: object,
    beta: Scalar | None,
    view: View | None,
    last: object,
    env: object = None,
    n_step: object = None,
) -> Request:
    """Checks the arguments of `sample`. `other_view` and `rows_of` check them against a buffer."""
    if beta is not None:
        beta = inputs.scalar("beta", real_number("beta", beta), jnp.float32)
    size = whole_number("batch_size", size, most=INT32_MAX)
    envs = None if env is None else per_row("env", env, size)
    if envs is not None and not envs.ndim:
        envs = np.full(size, envs) if isinstance(envs, np.ndarray) else jnp.full(size, envs)
    pool = Pool(view, None if last is None else last_steps(last), envs)
    lengths = None if n_step is None else per_row("n_step", n_step, size)
    return Request(size, replace is True or boolean("replace", replace), beta, pool, lengths)


def rows_of(engine: Engine, request: Request) -> None:
    """Checks the `env` and `n_step` of each row, as far as they can be seen."""
    n_step(request.pool.view or engine.view, request.n_step)
    if request.pool.env is not None:
        meaning = "Each row names the env that it is drawn from, counted from 0."
        _check_range("env", request.pool.env, 0, engine.num_envs - 1, meaning)


def is_view(value: object) -> None:
    if not isinstance(value, View):
        raise ValueError(f"`view` must be a view, such as `Transitions(3)`, got {value!r}.")


def ring_holds(view: View, steps: int, length: int, num_envs: int) -> None:
    if steps > length:
        raise ValueError(
            f"{view} needs {steps} steps of one env, but each env's ring holds {length} (the "
            f"capacity over {num_envs} envs). Raise `capacity` to at least {steps * num_envs}."
        )


def other_view(engine: Engine, value: State, view: View | None, *, to_sample: bool) -> None:
    """Checks a `view=` argument."""
    if view is None:
        return
    is_view(view)
    schema = engine.storage(value).schema
    view.check(schema)
    if engine.has_items_of(view):
        return
    view.check_intent(schema)
    starts = view.starts(schema.fields)
    ring_holds(view, starts.shortest, engine.length, engine.num_envs)
    for name, stride in engine.view.sparse_fields.items():
        is_off_stride = to_sample and starts.stride % stride and name in view.start_fields
        if name in view.step_names(schema) or is_off_stride:
            raise ValueError(
                f"{view} reads `{name}` at steps that don't hold it: it is one of the buffer's "
                f"`start_fields`, stored every {stride} steps. Remove it from one of the views."
            )
    if to_sample and not starts.evenly_spaced:
        raise ValueError(
            f"`sample` can't draw through {view}, whose starts only a buffer built with it keeps "
            "track of. Build the buffer with it, or draw through `Steps`, `Transitions` if the "
            'steps have a `next_obs`, or `Sequences` with `boundary="cross"` or, at stride 1, '
            '`"pad"`.'
        )


def _check_no_history(engine: Engine, index: Index, fields: dict[str, dict[int, AnyArray]]) -> None:
    starts, is_stack = engine.starts, not engine.view.reads_runs
    own = Lookback(starts.before, starts.before + 1 if is_stack else starts.longest, is_stack)
    before, width, is_stack = history_of(index) or own  # It may be from another view.
    for name, leaves in fields.items():
        if not (before and next(iter(leaves.values())).shape[1] == width):
            continue
        if not is_stack:
            raise ValueError(
                f"`write_back` writes from each item's start, which is at position {before} of "
                f"`batch.data`, but `values` have {width} steps, as if they began with the "
                f"history. Pass `values[:, {before}:]`."
            )
        if name in (engine.fields.obs, engine.fields.next_obs):
            raise ValueError(
                f"`{name}` looks like stacks of {width} frames, but `write_back` would write them "
                f"to {width} steps from each item's start. Pass each step's own frame, as "
                "`get(state, index, view=Steps())` returns it."
            )


def written_back(
    engine: Engine, value: State, index: Index, values: object, mask: object
) -> tuple[dict[str, dict[int, AnyArray]], AnyArray | None]:
    """Returns each field's `[B, L, ...]` leaves by number, and a `[B, 1]` or `[B, L]` mask."""
    if not isinstance(values, Mapping):
        raise ValueError(
            f"`values` must be a dict of top-level fields, got {type(values).__name__}."
        )
    schema, storage, size = value.schema, engine.storage(value), len(index.t)
    fields, widths = {}, set[int]()
    for name, field in values.items():
        positions, treedef = jax.tree.flatten(schema.find((name,), "`write_back`"))
        if name in schema.flags:
            raise ValueError(f"`{name}` can't be written back. To end an episode, use `truncate`.")
        holders = (storage.columns[i].holder for i, _ in storage.columns_of_field(name))
        if any(isinstance(holder, FrameStream) for holder in holders):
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
    _check_no_history(engine, index, fields)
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


def last_steps(value: object) -> AnyArray:
    if not isinstance(value, jax.core.Tracer):
        value = min(whole_number("last", value, minimum=0), MAX_LENGTH)
    elif jnp.issubdtype(value.dtype, jnp.floating):
        raise TypeError(
            f"`last` must be a whole number, got {value.dtype}. Use `last.astype(jnp.int32)`."
        )
    return inputs.scalar("last", value, jnp.int32)


def parse_codecs(codecs: PyTree) -> Codecs:
    """Checks the `codecs` argument, and returns it as hashable pairs, which it accepts too."""
    is_parsed = isinstance(codecs, tuple) and all(isinstance(pair, tuple) for pair in codecs)
    if not (codecs is None or is_parsed or isinstance(codecs, Mapping)):
        raise ValueError(
            f"`codecs` must map fields to codecs, as in {{'obs': FrameStack(4)}}, got {codecs!r}."
        )
    parsed = []
    for key, value in dict(codecs or {}).items():
        path = tuple(map(str, key)) if isinstance(key, tuple) else (str(key),)
        chain = tuple(value) if isinstance(value, tuple | list) else (value,)
        if not path or not all(isinstance(codec, BaseCodec) for codec in chain):
            raise ValueError(
                f"`codecs[{key!r}]` must be a codec, such as `Cast(jnp.float16)`, or a tuple of "
                f"codecs, under a field's name or path. Got {value!r}."
            )
        parsed.append((path, chain))
    return tuple(sorted(parsed, key=lambda pair: pair[0]))
