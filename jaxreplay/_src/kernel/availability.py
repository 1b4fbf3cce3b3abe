"""Finds out whether this process can use the kernel, and connects it to JAX."""

import functools
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future

import jax
import numpy as np

from jaxreplay._src.base import Array, jax_internals
from jaxreplay._src.kernel import either, plans
from jaxreplay._src.kernel.calls import Call
from jaxreplay._src.kernel.library import Library


def _try_every_rule(target: str) -> None:
    """Traces and lowers a small program. JAX makes no promise about how primitives are defined."""

    def native(values: Array) -> Array:
        call = Call(target)
        array = call.address(values, 1, np.float32, is_written=True)
        call.run("Zeros", {"array": array, "size": 4})
        return call.updated(values)

    def cleared(values: Array) -> Array:
        return either.either(native, lambda values: values * 0, values)

    def program(values: Array) -> object:
        return jax.vmap(cleared)(values), jax.jvp(cleared, (values[0],), (values[1],))

    traced = jax.jit(program).trace(jax.ShapeDtypeStruct((2,), np.float32))
    traced.lower(lowering_platforms=("cpu",))


def _in_a_new_thread(function: Callable[[str], None], target: str) -> None:
    """The caller may be inside a transform or a mesh. A pool refuses work once `main` has ended."""
    outcome = Future[None]()

    def run() -> None:
        try:
            function(target)
            outcome.set_result(None)
        except Exception as error:
            outcome.set_exception(error)

    threading.Thread(target=run).start()
    outcome.result()


@functools.cache
def connect(instructions: str | None = None) -> Library | str:
    """Returns a build, by default the fastest that runs here, or says why it can't be used."""
    if not jax_internals.HAS_FFI:
        return f"JAX {jax.__version__} is too old for the native kernel"
    try:
        library = Library.open(instructions)
    except OSError:
        return "the native kernel isn't built: install a C compiler, and then jaxreplay again"
    try:
        jax.devices("cpu")  # Or XLA would refuse a handler only later, by failing to start.
        handler = jax.ffi.pycapsule(library.functions.jaxreplay_handler)
        jax.ffi.register_ffi_target(library.target, handler, platform="cpu")
        plans.register_rules()
        either.register_rules()
        _in_a_new_thread(_try_every_rule, library.target)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}".partition("\n")[0]
        return f"the native kernel doesn't know JAX {jax.__version__}: {reason:.200}"
    return library


def current() -> Library | str:
    """Returns the build that programs traced from now on call, or says why they call none."""
    switch = os.environ.get("JAXREPLAY_NATIVE") or "1"
    if switch not in ("0", "1"):
        raise ValueError(
            f"JAXREPLAY_NATIVE must be 0 to turn the native kernel off, or 1, got {switch!r}."
        )
    return connect() if switch == "1" else "JAXREPLAY_NATIVE=0"
