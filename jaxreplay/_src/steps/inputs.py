"""Converts users' inputs to arrays of the exact shape and dtype, or explains why it can't.

This runs before `jit` sees the values, since `jit` silently narrows a NumPy int64. NumPy arrays are
copied, since a compiled program may read them after the call that started it has returned.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxreplay._src.base import AnyArray, Array, DType, PyTree, Shape
from jaxreplay._src.base.arrays import INT32_MAX, native, value_range
from jaxreplay._src.base.display import known
from jaxreplay._src.base.types import PyTreeDef
from jaxreplay._src.steps.batch import Index, with_notes_of
from jaxreplay._src.steps.fields import functions_of
from jaxreplay._src.steps.rows import Rows
from jaxreplay._src.steps.schema import Path, Schema, children, show

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_INT32 = jax.ShapeDtypeStruct((), np.int32)


def detached(value: PyTree) -> PyTree:
    """Copies a NumPy array or the like, so that its owner may go on to change it in place."""
    is_mutable = hasattr(value, "__array__") and not isinstance(value, Array | np.generic)
    return np.asarray(value).copy() if is_mutable else value


def _as_array(name: str, value: object) -> AnyArray:
    if type(value) is np.ndarray and value.dtype.kind in "biuf" and value.dtype.isnative:
        return value
    if isinstance(value, Array):
        return value
    try:
        if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value)):
            return jnp.asarray(value)
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise ValueError(f"`{name}` is not an array: {error}") from None
    if not (jnp.issubdtype(array.dtype, jnp.number) or array.dtype == np.bool_):
        raise TypeError(
            f"`{name}` must hold numbers of at most 64 bits, or bools, got {value!r:.80}. "
            "Convert it to a numeric array."
        )
    return native(array)


def _shape_fix(found: Shape, lead: Shape, shape: Shape) -> str:
    """Suggests a fix. It suggests reshaping only where that can't scramble the values."""
    given, wanted = ([n for n in axes if n != 1] for axes in (found, lead + shape))
    if given == wanted:
        return "Add or remove the axes of size 1 with `reshape`."
    if len(lead) == 2 and len(found) > 1 and found[0] == lead[1] != found[1] and found[2:] == shape:
        return (
            "If its leading shape is `[envs, T]`, use `swapaxes(0, 1)` on every field and option."
        )
    if sorted(given) == sorted(wanted):
        return "Put its axes in that order with `transpose`. `reshape` would scramble it."
    return "Nothing is broadcast: use `jnp.broadcast_to` if that is what you mean."


def _shape_error(name: str, array: AnyArray, lead: Shape, shape: Shape = ()) -> ValueError:
    parts = f" (leading axes {lead}, then the example's {shape})" if lead and shape else ""
    fix = _shape_fix(array.shape, lead, shape)
    return ValueError(f"`{name}` must have shape {lead + shape}{parts}, got {array.shape}. {fix}")


@functools.cache
def _kind(dtype: np.dtype) -> int:
    """Numbers the kinds of dtype from narrow to wide: bools, integers, floats and complex."""
    kinds = (jnp.bool_, jnp.integer, jnp.floating, jnp.complexfloating)
    return next((i for i, kind in enumerate(kinds) if jnp.issubdtype(dtype, kind)), -1)


def _check_fits(name: str, array: AnyArray, dtype: np.dtype) -> None:
    if isinstance(array, jax.core.Tracer) or not array.size:
        return
    low, high = value_range(dtype)
    given = np.asarray(array)  # Inside `jit`, any operation on a JAX array would return a tracer.
    for value in (int(given.min()), int(given.max())):
        if not low <= value <= high:
            raise ValueError(
                f"`{name}` holds {value}, which does not fit its dtype {dtype}. Give it a wider "
                "dtype in the example (64 bits need `jax_enable_x64`), or store it in parts."
            )


def _narrowed(name: str, array: AnyArray, dtype: np.dtype) -> AnyArray:
    """Converts to floats with a smaller range, and raises if a value would stop being finite."""
    fix = "Give it a wider dtype in the example. To store it in fewer bits, saturating, use `Cast`."
    if isinstance(array, jax.core.Tracer):
        if jnp.finfo(dtype).maxexp < np.finfo(np.float32).maxexp:
            raise TypeError(
                f"`{name}` is {array.dtype}, and inside `jit` it can't be checked that it fits its "
                f"dtype {dtype}. Convert it with `.astype` if it does. {fix}"
            )
        return array.astype(dtype)
    given = np.asarray(array)
    with np.errstate(over="ignore", invalid="ignore"):
        narrowed = given.astype(dtype)
    if not np.isfinite(narrowed).all():
        lost = (np.isinf(narrowed) != np.isinf(given)) | (np.isnan(narrowed) != np.isnan(given))
        if lost.any():
            value = given[lost][0]
            raise ValueError(f"`{name}` holds {value}, which does not fit its dtype {dtype}. {fix}")
    return array.astype(dtype) if isinstance(array, Array) else narrowed


def _convert(name: str, value: object, array: AnyArray, dtype: np.dtype) -> AnyArray:
    source = array.dtype
    if source == dtype:
        return detached(array)
    given, wanted = _kind(source), _kind(dtype)
    # Python numbers have no dtype of their own, so only their values matter.
    is_untyped = not hasattr(value, "dtype") or getattr(value, "weak_type", False)
    if min(given, wanted) < 0:
        accepted = False
    elif given == 1 and wanted <= 1:
        is_checkable = is_untyped and not isinstance(array, jax.core.Tracer)
        is_narrowed = source.itemsize == 8 and dtype.itemsize >= 4
        accepted = is_checkable or is_narrowed or np.can_cast(source, dtype)
        if accepted:
            _check_fits(name, array, dtype)
    elif given == wanted:
        widens = dtype.itemsize > source.itemsize
        accepted = is_untyped or widens or dtype in (np.float32, np.complex64)
    else:
        accepted = given < wanted or not array.size
    if not accepted:
        raise TypeError(
            f"`{name}` must have dtype {dtype}, as in the example, got {source}, which could "
            f"lose information. Convert it with `.astype`, or give the example that dtype."
        )
    if wanted >= 2 and value_range(source)[1] > value_range(dtype)[1]:
        return _narrowed(name, array, dtype)
    return array.astype(dtype)


def array_like(name: str, value: object, spec: jax.ShapeDtypeStruct, lead: Shape) -> AnyArray:
    """Converts `value` to an array of shape `lead + spec.shape` and dtype `spec.dtype`."""
    array = _as_array(name, value)
    if array.shape != lead + spec.shape:
        raise _shape_error(name, array, lead, spec.shape)
    return _convert(name, value, array, spec.dtype)


def flag(name: str, value: object, shape: Shape, *, or_scalar: bool = False) -> AnyArray:
    """Converts `value` to bools of the given shape. Nonzero is true."""
    array = _as_array(name, value)
    if array.shape != shape and not (or_scalar and array.ndim == 0):
        raise _shape_error(name, array, shape)
    return array if isinstance(array, Array) and array.dtype == bool else array.astype(bool)


def any_mask(value: object, shape: Shape) -> AnyArray | None:
    """Checks a `mask` that may also be one flag for all, or None."""
    return None if value is None else flag("mask", value, shape, or_scalar=True)


def priorities(value: object, shape: Shape) -> AnyArray:
    """Converts `value` to float32 of the given shape."""
    array = _as_array("priority", value)
    if array.shape != shape:
        raise _shape_error("priority", array, shape)
    if array.dtype == np.float32:
        return array if isinstance(array, Array) else array.copy()
    if _kind(array.dtype) not in (0, 1, 2):
        raise TypeError(f"`priority` must be real, got {array.dtype}. Pass its absolute value.")
    if array.dtype == np.float64:
        # A huge priority must not round to infinity, since infinite ones are skipped.
        xp = jnp if isinstance(array, Array) else np
        array = xp.where(xp.isfinite(array), array.clip(-_FLOAT32_MAX, _FLOAT32_MAX), array)
    return array.astype(np.float32)


def scalar(name: str, value: object, dtype: DType) -> AnyArray:
    if type(value) is float and dtype is jnp.float32 and abs(value) <= _FLOAT32_MAX:
        return np.array(value, np.float32)  # An annealed `beta` comes here at every step.
    return array_like(name, value, jax.ShapeDtypeStruct((), np.dtype(dtype)), ())


def whole_numbers(name: str, value: object) -> AnyArray:
    """Converts `value`, of any shape, to int32. Floats will do if they are seen to be whole."""
    array = _as_array(name, value)
    kind, given = _kind(array.dtype), known(array)
    if given is None and kind == 1:
        if not np.can_cast(array.dtype, np.int32):  # What doesn't fit must stay out of range.
            array = array.clip(max(value_range(array.dtype)[0], -1), INT32_MAX)
        return array.astype(np.int32)
    if given is None or kind not in (1, 2) or (given != given.round()).any():
        raise TypeError(
            f"`{name}` must hold whole numbers, got {array.dtype}. Round them, and use "
            f"`{name}.astype(jnp.int32)`."
        )
    return np.asarray(given.astype(np.float64).clip(-INT32_MAX, INT32_MAX), np.int32)


def index(value: object, *, of_mixture: bool = False) -> Index:
    """Returns an `Index` of int32 `[B]` arrays. A scalar `env` stands for every row."""
    if not isinstance(value, Index):
        raise TypeError(
            f"`index` must be an `Index`, got {type(value).__name__}. Pass `batch.index`, or "
            "build one with `Index(env, t)`."
        )
    if of_mixture and value.source is None:
        raise ValueError(
            "A mixture's index needs `source`. Pass the index of a batch from this mixture, or "
            "build one with `Index(env, t, source)`. A `Stateful` also takes `source=`, a key."
        )
    if value.source is not None and not of_mixture:
        raise ValueError(
            "This index has a `source`, so its rows are from several buffers. Pass it to the "
            "`Mixture`, or use `Index(jnp.where(index.source == i, index.env, -1), index.t)`."
        )
    env: PyTree = value.env
    t: PyTree = value.t
    is_on_device = isinstance(env, Array) and isinstance(t, Array) and not of_mixture
    if is_on_device and env.dtype == t.dtype == np.int32 and env.shape == t.shape == (t.size or 1,):
        return value
    t = _as_array("index.t", t)
    if t.ndim != 1 or not t.size:
        raise ValueError(
            f"`index.t` must have shape [B], one or more rows, got {t.shape}. Reshape it."
        )
    if t.dtype.kind not in "iu":
        raise TypeError(f"`index.t` must hold integers, got {t.dtype}. Convert it with `.astype`.")

    def per_row(name: str, part: object) -> AnyArray:
        lead = () if _as_array(name, part).ndim == 0 else t.shape
        array = array_like(name, part, _INT32, lead)
        return array if lead else jnp.full(t.shape, array)

    source = None if value.source is None else per_row("index.source", value.source)
    # `t` counts modulo 2^32, so overflow is the right conversion here.
    t = detached(t) if t.dtype == np.int32 else t.astype(np.int32)
    return with_notes_of(value, Index(per_row("index.env", env), t, source))


def _structure_error(path: Path, expected: PyTree, given: PyTree) -> str | None:
    """Describes the first place where the structure of `given` differs from `expected`."""
    if jax.tree_util.all_leaves([expected]):
        return None
    (wanted, wanted_node), (found, found_node) = children(expected), children(given)
    if "" not in found:
        missing = [f"`{show((*path, name))}`" for name in wanted if name not in found]
        extra = [f"`{show((*path, name))}`" for name in found if name not in wanted]
        if missing or extra:
            problems = [f"lacks {', '.join(missing)}"] if missing else []
            problems += [f"has the extra {', '.join(extra)}"] if extra else []
            return f"it {' and '.join(problems)}"
    if wanted_node != found_node:
        return f"`{show(path)}` must be a {type(expected).__name__}, got {type(given).__name__}"
    errors = (_structure_error((*path, name), wanted[name], found[name]) for name in wanted)
    return next(filter(None, errors), None)


def flatten_like(treedef: PyTreeDef, value: PyTree, path: Path = ()) -> list[PyTree]:
    """Returns the parts of `value` at the places where `treedef` has leaves."""
    try:
        return list(treedef.flatten_up_to(value))
    except (TypeError, ValueError) as error:
        expected = treedef.unflatten(range(treedef.num_leaves))
        names = children(expected)[0].keys()
        if isinstance(value, list | tuple) and value and children(value[0])[0].keys() == names:
            raise ValueError(
                f"Got a {type(value).__name__} of {len(value)}, each like the example. Stack them "
                "into one, with `jax.tree.map(lambda _, *x: np.stack(x), example, *steps)`."
            ) from None
        reason = _structure_error(path, expected, value) or error
        raise ValueError(
            f"The step does not match the example: {reason}. "
            "Pass the same fields, in the same containers, as the example given to `init`."
        ) from None


def _step_leaf(schema: Schema, number: int, value: object, lead: Shape) -> AnyArray:
    """Checks one leaf of steps with leading shape `lead`.

    Flags become bools, unless they are numbers that the other flag's function may need.
    """
    path, spec = schema.paths[number], schema.leaves[number]
    is_flag = path and path[0] in schema.flags
    if is_flag and (spec.dtype == np.bool_ or not functions_of(schema.fields)):
        return flag(show(path), value, lead)
    return array_like(show(path), value, spec, lead)


def leading_axes(path: Path, value: object, spec: jax.ShapeDtypeStruct) -> Shape:
    """Returns the axes of `value` that come before those of the example."""
    shape = _as_array(show(path), value).shape
    return tuple(shape[: max(len(shape) - len(spec.shape), 0)])


def num_steps(schema: Schema, value: PyTree) -> int:
    """Returns the length of the time axis of the steps given to `extend`."""
    first = _as_array(show(schema.paths[0]), flatten_like(schema.treedef, value)[0])
    if first.ndim == 0:
        raise ValueError(
            f"`{show(schema.paths[0])}` must have a leading time axis, got a scalar. Use `add` "
            "for a single step."
        )
    return int(first.shape[0])


def ndim(name: str, value: object) -> int:
    return int(_as_array(name, value).ndim)


def rows(
    schema: Schema,
    steps: PyTree,
    lead: Shape,
    mask: object,
    truncate: object,
    priority: object,
    *,
    copies: bool = True,
) -> Rows:
    """Checks the arguments of `add` or `extend`, whose leading shape is `lead`.

    Without `copies`, they are for NumPy, and one that is right stays as it is, even a number.
    """
    leaves = flatten_like(schema.treedef, steps)
    # A Python loop comes here at every step, and most values are quickly seen to be right.
    for i, shape, dtype, scalars in schema.accepted_as_is:
        if type(value := leaves[i]) is np.ndarray:
            bounds = None
            is_right = dtype is not None and value.dtype == dtype and value.shape == lead + shape
        else:
            bounds = None if lead else scalars.get(type(value))
            is_right = bounds is not None and bounds[0] <= value <= bounds[1]
        if not is_right:
            leaf = _step_leaf(schema, i, value, lead)
            leaves[i] = leaf if copies else np.asarray(leaf)
        elif copies:
            leaves[i] = value.copy() if bounds is None else np.array(value, dtype)
    return Rows(
        leaves,
        None if mask is None else flag("mask", mask, lead),
        None if truncate is None else flag("truncate", truncate, lead),
        None if priority is None else priorities(priority, lead),
    )


def update(index: Index, priority: object, mask: object) -> tuple[AnyArray, AnyArray | None]:
    """Checks the `priority` and `mask` of `update_priorities` against a checked index."""
    shape = index.t.shape
    return priorities(priority, shape), None if mask is None else any_mask(mask, shape)
