"""Keeps the compiled functions working with explicit mesh axes and under JAX's debug flags."""

import functools
from collections.abc import Callable
from typing import TypeVar, cast

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jaxreplay._src.base import Array, PyTree
from jaxreplay._src.base.arrays import structure
from jaxreplay._src.base.jax_internals import explicit_mesh

F = TypeVar("F", bound=Callable[..., PyTree])

REPLICATED = PartitionSpec()


def _with_automatic_axes(function: F, out_specs: Callable[..., PyTree], *args: PyTree) -> PyTree:
    """Explicit axes need a sharding for each gather's result. This lets the compiler choose."""
    leaves, treedef = jax.tree.leaves(args), structure(args)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, Array)}
    if (mesh := explicit_mesh(arrays.values())) is None:
        return function(*args)

    def of_arrays(arrays: dict[int, Array]) -> PyTree:
        return function(*treedef.unflatten(arrays.get(i, leaf) for i, leaf in enumerate(leaves)))

    specs = treedef.unflatten(
        jax.typeof(leaf).sharding.spec if i in arrays else leaf for i, leaf in enumerate(leaves)
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(of_arrays, out_sharding=out_specs(*specs))(arrays)


def compiled(
    *static: int, out_specs: Callable[..., PyTree] = lambda *_: REPLICATED
) -> Callable[[F], F]:
    """Like `jax.jit`, where `static` gives the positions of the static arguments.

    On explicit mesh axes, `out_specs` maps the arguments' `PartitionSpec`s to those of the result.
    """

    def decorate(function: F) -> F:
        @functools.wraps(function)
        def in_any_mode(*args: PyTree) -> PyTree:
            if not jax.config.values["jax_disable_jit"]:
                return _with_automatic_axes(function, out_specs, *args)
            # Without `jit`, every operation would be checked, and some use infinities on purpose.
            with jax.debug_nans(False), jax.debug_infs(False):
                return _with_automatic_axes(function, out_specs, *args)

        return cast(F, jax.jit(in_any_mode, static_argnums=static))

    return decorate


def with_nans_unchecked(compute: Callable[[], dict[str, PyTree]]) -> dict[str, PyTree]:
    """Computes statistics that are NaN while their `count` is 0, without tripping `debug_nans`."""
    with jax.debug_nans(False), jax.debug_infs(False):
        found = compute()
    if jax.debug_nans.value and isinstance(found["count"], jax.core.Tracer):
        # The caller's own `jit` would raise if it returned NaNs.
        return dict(jax.tree.map(lambda x: jnp.where(found["count"] > 0, x, 0), found))
    return found
