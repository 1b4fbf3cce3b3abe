"""One primitive with two bodies: code that calls the kernel, and the JAX code that defines it.

Only when a program is lowered is it known whether it runs on one CPU device. Any other program, and
any derivative, gets the definition, which isn't even traced otherwise.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.extend.core
import jax.numpy as jnp
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxreplay._src.base import Array, PyTree, jax_internals
from jaxreplay._src.base.arrays import structure

FlatFunction = Callable[..., Sequence[Array]]

_primitive = jax.extend.core.Primitive("jaxreplay_either")
_primitive.multiple_results = True


def either(native: Callable[..., PyTree], definition: Callable[..., PyTree], *args: PyTree) -> Any:
    """Calls one of two functions that give the same result."""
    inputs, treedef = jax.tree.leaves(args), structure(args)
    is_symbolic = any(not isinstance(size, int) for x in inputs for size in jnp.shape(x))
    if is_symbolic or jax_internals.has_mesh(inputs) or jax.config.values["jax_disable_jit"]:
        return definition(*args)

    def flat_native(*flat: Array) -> PyTree:
        return native(*treedef.unflatten(flat))

    traced, shapes = jax.make_jaxpr(flat_native, return_shape=True)(*inputs)
    # A flag's function may print, or close over a traced value.
    if traced.effects or any(isinstance(x, jax.core.Tracer) for x in traced.consts):
        return definition(*args)
    # Arrays that stay as they are go around the primitive, so that no transform touches them.
    given = dict(zip(map(id, traced.jaxpr.invars), inputs, strict=True))
    changes = tuple(id(output) not in given for output in traced.jaxpr.outvars)

    def flat_definition(*flat: Array) -> list[Array]:
        return jax.tree.leaves(definition(*treedef.unflatten(flat)))

    new = iter(_primitive.bind(*inputs, traced=traced, definition=flat_definition, used=changes))
    outputs = [given[id(x)] if id(x) in given else next(new) for x in traced.jaxpr.outvars]
    return jax.tree.unflatten(jax.tree.structure(shapes), outputs)


def _bodies(traced: Any, definition: FlatFunction, used: tuple[bool, ...]) -> list[FlatFunction]:
    """Returns the native function and the definition, each with only the `used` outputs."""

    def native(*inputs: Array) -> Sequence[Array]:
        jaxpr, _ = partial_eval.dce_jaxpr(traced.jaxpr, used, instantiate=True)
        return jax.core.eval_jaxpr(jaxpr, traced.consts, *inputs)

    return [native, lambda *inputs: list(itertools.compress(definition(*inputs), used))]


@_primitive.def_abstract_eval
def _output_types(*_: Any, traced: Any, definition: FlatFunction, used: tuple[bool, ...]) -> Any:
    return list(itertools.compress(traced.out_avals, used))


@_primitive.def_impl
def _by_definition(*inputs: Array, **params: Any) -> Sequence[Array]:
    return _bodies(**params)[1](*inputs)


def _lowered_for_cpu(context: Any, *inputs: Any, **params: Any) -> Any:
    native, definition = _bodies(**params)
    body = native if jax_internals.stays_on_one_device(context) else definition
    return mlir.lower_fun(body)(context, *inputs)


def _differentiated(
    inputs: Sequence[Array], tangents: Sequence[Any], **params: Any
) -> tuple[Sequence[Array], list[Any]]:
    """Tangents that are known to be zero stay so, since a field stored as bits refuses others."""
    varied = {i: inputs[i] for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero}
    has_tangent: list[bool] = []

    def of_varied(varied: dict[int, Array]) -> Sequence[Array]:
        outputs = _by_definition(*(varied.get(i, x) for i, x in enumerate(inputs)), **params)
        has_tangent.extend(map(jax_internals.has_tangent, outputs))
        return outputs

    outputs, found = jax.jvp(of_varied, (varied,), ({i: tangents[i] for i in varied},))
    rows = zip(outputs, found, has_tangent, strict=True)
    return outputs, [d if keep else jax_internals.zero_tangent(x) for x, d, keep in rows]


def _batched(
    inputs: Sequence[Array], axes: Sequence[int | None], **params: Any
) -> tuple[Sequence[Array], list[int | None]]:
    """Gives the axis to the same outputs as the definition does.

    If the cursors gained it needlessly, so would `can_sample`, and a `cond` would run both sides.
    """
    (native, definition), in_axes = _bodies(**params), tuple(axes)
    out_axes: list[int | None] = []

    def noting_axes(*inputs: Array) -> Sequence[Array]:
        outputs = definition(*inputs)
        out_axes.extend(0 if jax_internals.is_mapped(x) else None for x in outputs)
        return outputs

    def mapped_native(*inputs: Array) -> list[Array]:
        outputs = jax.vmap(native, in_axes)(*inputs)
        return [x[0] if i is None else x for x, i in zip(outputs, out_axes, strict=True)]

    stacked = jax.eval_shape(jax.vmap(noting_axes, in_axes), *inputs)
    mapped_definition = jax.vmap(definition, in_axes, out_axes)
    # The kernel would write a copy of a shared array for each element.
    shared = [x.shape for x, i in zip(inputs, axes, strict=True) if i is None and x.ndim > 1]
    unmapped = (x.shape[1:] for x, i in zip(stacked, out_axes, strict=True) if i is None)
    if stacked[0].shape[0] == 0 or any(x in shared for x in unmapped):
        return mapped_definition(*inputs), out_axes
    return either(mapped_native, mapped_definition, *inputs), out_axes


def _without_unused(is_used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    """It keeps every input, since the definition may need any."""
    if not any(is_used):
        return [False] * len(equation.invars), None
    still = iter(is_used)
    params = {**equation.params, "used": tuple(x and next(still) for x in equation.params["used"])}
    outputs = list(itertools.compress(equation.outvars, is_used))
    return [True] * len(equation.invars), equation.replace(outvars=outputs, params=params)


def register_rules() -> None:
    mlir.register_lowering(_primitive, mlir.lower_fun(_by_definition))
    mlir.register_lowering(_primitive, _lowered_for_cpu, platform="cpu")
    ad.primitive_jvps[_primitive] = _differentiated
    batching.primitive_batchers[_primitive] = _batched
    jax_internals.register_dce_rule(_primitive, _without_unused)
