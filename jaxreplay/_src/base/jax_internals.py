"""All that we know about JAX beyond its API: versions and private names.

When a new JAX breaks something, look here first.
"""

import contextlib
import importlib
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxreplay._src.base.types import DType

VERSION = jax.__version_info__
# Keyword arguments of `.at[]` that skip its check for negative indices.
NO_WRAPPING: dict[str, Any] = {"wrap_negative_indices": False} if VERSION >= (0, 7) else {}
# Explicit mesh axes, `jax.shard_map` and layout constraints all work from here on.
_FIRST_WITH_MESHES = (0, 8, 2)
HAS_MESHES = VERSION >= _FIRST_WITH_MESHES
# From here on, `jax.ffi` and the rules of a primitive are as the native kernel needs them.
HAS_FFI = VERSION >= (0, 6)
_TRACE_ATTRIBUTE, _GENERATOR_ATTRIBUTE = "_trace", "_impl"

on_one_device = (
    getattr(jax.sharding, "make_single_device_sharding", None) or jax.sharding.SingleDeviceSharding
)
_find_top_trace = (jax.extend.core if VERSION >= (0, 10) else jax.core).find_top_trace
with jax.core.eval_context():
    _NO_TRANSFORM = _find_top_trace(())

if VERSION < (0, 5, 3):
    # The barrier changes no value, but these versions can't differentiate it, nor all `vmap` it.
    _barrier = importlib.import_module("jax._src.lax.lax").optimization_barrier_p
    for _rules in (ad.primitive_jvps, batching.primitive_batchers):
        _rules[_barrier] = lambda values, unchanged: (_barrier.bind(*values), unchanged)


def with_derivative(rule: Callable[..., tuple[Any, Any]]) -> Callable[..., jax.Array]:
    """Makes a function that returns the first of some like arrays, and has `rule` as its JVP."""
    if VERSION >= (0, 12, 1):
        function = jax.custom_jvp(lambda first, *_: first)
        function.defjvp(rule)
        return function

    # Older versions drop a custom derivative when they take the gradient of a gradient of a `scan`.
    # They can't drop that of a primitive.
    def batched(arrays: Sequence[Any], axes: Sequence[int | None]) -> tuple[jax.Array, int]:
        pairs = list(zip(arrays, axes, strict=True))
        like = next(jnp.moveaxis(x, axis, 0) for x, axis in pairs if axis is not None)
        moved = (jnp.full_like(like, x) if i is None else jnp.moveaxis(x, i, 0) for x, i in pairs)
        return primitive.bind(*moved), 0

    primitive = jax.extend.core.Primitive(rule.__name__)
    primitive.def_impl(lambda first, *_: first)
    primitive.def_abstract_eval(lambda first, *_: first)
    mlir.register_lowering(primitive, lambda context, first, *_: [first])
    ad.primitive_jvps[primitive], batching.primitive_batchers[primitive] = rule, batched
    if VERSION < (0, 6):
        shard_map = importlib.import_module("jax.experimental.shard_map")
        shard_map.register_standard_check(primitive)
        shard_map.register_standard_rewrite(primitive)
    return primitive.bind


def values_behind(array: Any) -> Any:
    """Returns all the values of an array that only `vmap` traces. Otherwise it is still traced."""
    return values_behind(array.val) if hasattr(array, "batch_dim") else array


def is_mapped(array: object) -> bool:
    """Inside `vmap`, whether an array has its axis."""
    return is_of_innermost_transform(array) and getattr(array, "batch_dim", None) is not None


def has_tangent(array: Any) -> bool:
    """Inside `jax.jvp`, whether an array's tangent may be other than zero."""
    return is_of_innermost_transform(array) and type(array.tangent) is not ad.Zero


def zero_tangent(array: jax.Array) -> ad.Zero:
    return ad.Zero(jax.typeof(array).to_tangent_aval())


def has_mesh(arrays: Iterable[Any]) -> bool:
    """Whether a mesh is set, as in `shard_map`, or any of `arrays` is known to be on one."""
    meshes = jax.sharding.get_abstract_mesh(), *(jax.typeof(x).sharding.mesh for x in arrays)
    return not all(mesh.empty for mesh in meshes)


def stays_on_one_device(context: mlir.LoweringRuleContext) -> bool:
    """Whether the program being lowered is for one device, in this process and not for export."""
    module = context.module_context
    is_split = getattr(module.axis_context, "num_devices", None) != 1
    return not (is_split or module.lowering_parameters.for_export)


def register_dce_rule(primitive: Any, rule: Callable[[list[bool], Any], Any]) -> None:
    """`rule` takes which outputs are used, and the equation. Newer versions pass more between."""
    partial_eval.dce_rules[primitive] = lambda is_used, *rest: rule(is_used, rest[-1])


def is_inside_transform() -> bool:
    """Whether `jit`, `scan`, `vmap` or another transform is tracing the calling code."""
    if VERSION < (0, 4, 36):
        return not importlib.import_module("jax._src.core").trace_state_clean()
    return _find_top_trace(()) is not _NO_TRANSFORM


def is_of_innermost_transform(array: object) -> bool:
    """Whether `array` is a tracer of the innermost transform, and not of one further out."""
    if isinstance(array, jax.core.Tracer) and not hasattr(array, _TRACE_ATTRIBUTE):
        warnings.warn(
            f"On JAX {jax.__version__}, jaxreplay can't order a write after a read, so a training "
            "step may copy the whole buffer. Upgrade jaxreplay, or check with `find_copies`.",
            stacklevel=2,
        )
    trace = getattr(array, _TRACE_ATTRIBUTE, None)
    if VERSION < (0, 4, 36):  # These keep a stack of transforms, and make a new trace for each use.
        stack = importlib.import_module("jax._src.core").thread_local_state.trace_state.trace_stack
        return getattr(trace, "main", None) is stack.stack[-1]
    return trace is _find_top_trace(())


def require_meshes(wanted_by: str) -> None:
    if not HAS_MESHES:
        raise RuntimeError(
            f"{wanted_by} needs JAX {'.'.join(map(str, _FIRST_WITH_MESHES))} or newer, and this is "
            f"{jax.__version__}. Upgrade JAX, or keep a `Buffer` on each device with `jax.pmap`."
        )


def explicit_mesh(arrays: Iterable[jax.Array] | None = None) -> Any:
    """Returns the mesh of `arrays`, or else the current one, if it has explicit axes, or None."""
    if not HAS_MESHES:
        return None
    meshes = (
        [jax.sharding.get_abstract_mesh()]
        if arrays is None
        else [jax.typeof(array).sharding.mesh for array in arrays]
    )
    return next(
        (mesh for mesh in meshes if jax.sharding.AxisType.Explicit in mesh.axis_types), None
    )


def without_mesh() -> contextlib.AbstractContextManager[None]:
    """Suspends `jax.set_mesh`, under which no program may run on other devices than the mesh's."""
    if not HAS_MESHES or jax.sharding.get_abstract_mesh().empty or is_inside_transform():
        return contextlib.nullcontext()
    return jax.set_mesh(None)


def with_current_x64(function: Callable[..., None]) -> Callable[..., None]:
    """For a new thread, which would not see a `with jax.enable_x64()` around the calling code."""
    module: Any = jax if hasattr(jax, "enable_x64") else importlib.import_module("jax.experimental")
    is_enabled = jax.dtypes.canonicalize_dtype(float).itemsize == 8

    def run(*args: object) -> None:
        is_same = is_enabled == (jax.dtypes.canonicalize_dtype(float).itemsize == 8)
        with contextlib.nullcontext() if is_same else module.enable_x64(is_enabled):
            function(*args)

    return run


def key_name(key: object) -> str:
    """Returns one entry of a pytree's key path as a plain name, without brackets or a dot."""
    names = (
        getattr(key, attribute) for attribute in ("key", "name", "idx") if hasattr(key, attribute)
    )
    return str(next(names, key))


def bits_of(dtype: DType) -> int:
    """Returns how many bits a value takes. For int4 and the like, `itemsize` rounds that up."""
    if jnp.issubdtype(dtype, jnp.integer):
        return int(jnp.iinfo(dtype).bits)
    is_float = jnp.issubdtype(dtype, jnp.floating)
    return int(jnp.finfo(dtype).bits) if is_float else 8 * jnp.dtype(dtype).itemsize


def generator_of(key: jax.Array) -> str:
    """Returns the name by which every version knows a key's generator, such as `threefry2x32`."""
    if VERSION < (0, 4, 38):  # Here `key_impl` prints only an abbreviation.
        return str(getattr(key.dtype, _GENERATOR_ATTRIBUTE).name)
    return str(jax.random.key_impl(key))


def is_plain_threefry(key: jax.Array) -> bool:
    """Whether a key's splits and bits are Threefry's blocks for the counters 0, 1 and so on."""
    is_counted = jax.config.values.get("jax_threefry_partitionable", True)
    return is_counted and generator_of(key) == "threefry2x32"


def wrap_key_data(bits: jax.Array, key_dtype: Any) -> jax.Array:
    if VERSION < (0, 10):
        return jax.random.wrap_key_data(bits, impl=getattr(key_dtype, _GENERATOR_ATTRIBUTE).name)
    return jax.random.wrap_key_data(bits, dtype=key_dtype)


def inputs_used(
    function: Callable[..., jax.Array], specs: Sequence[jax.ShapeDtypeStruct]
) -> set[int]:
    """Returns the positions of the arrays in `specs` that the result of `function(specs)` needs."""
    _, is_used = partial_eval.dce_jaxpr(jax.make_jaxpr(function)(specs).jaxpr, [True])
    return {i for i, used in enumerate(is_used) if used}


def inverts_integers(
    function: Callable[..., jax.Array], specs: Sequence[jax.ShapeDtypeStruct]
) -> bool:
    """Whether the high bits that `~` sets in an integer reach the result of `function(specs)`."""

    def with_high_bits(jaxpr: Any, inputs: list[bool]) -> list[bool]:
        known = dict(zip(map(id, jaxpr.invars), inputs, strict=True))
        for equation in jaxpr.eqns:
            name = equation.primitive.name
            given = [known.get(id(x), False) for x in equation.invars]
            if name in ("jit", "pjit"):
                results = with_high_bits(equation.params["jaxpr"].jaxpr, given)
            elif name in ("not", "and") and equation.outvars[0].aval.dtype != bool:
                results = [not given[0] if name == "not" else all(given)]
            else:
                results = [any(given)] * len(equation.outvars)
            known.update(zip(map(id, equation.outvars), results, strict=True))
        return [known.get(id(x), False) for x in jaxpr.outvars]

    return any(with_high_bits(jax.make_jaxpr(function)(specs).jaxpr, [False] * len(specs)))


def has_host_callback(lowered: jax.stages.Lowered) -> bool:
    """Whether a program may call back into Python. Any name with that word in it counts too."""
    return "callback" in lowered.as_text()


def input_sizes(compiled: jax.stages.Compiled) -> list[int | None]:
    """For each leaf of `args_info`, its number of elements on one device, or None if unused."""
    infos = jax.tree.leaves(compiled.args_info)
    treedef: Any = jax.tree.structure(compiled.args_info)
    try:
        shardings = treedef.flatten_up_to(compiled.input_shardings)
    except (NotImplementedError, AttributeError):  # The older `pmap`, which keeps every argument.
        return [math.prod(info.shape[1:]) for info in infos]
    pairs = zip(infos, shardings, strict=True)
    return [None if each is None else math.prod(each.shard_shape(x.shape)) for x, each in pairs]
