"""Loads the build of the kernel that suits this processor, and registers it with XLA."""

import ctypes
import functools
import os
from typing import NamedTuple

import jax

from jaxreplay._src.base import jax_internals
from jaxreplay._src.kernel import build

OPERATIONS = ("Extend", "Sample", "Update", "Zeros")  # In the order of `c/entry.c`.


class Library(NamedTuple):
    instructions: str
    functions: ctypes.CDLL

    @property
    def target(self) -> str:
        """The name by which XLA calls it."""
        return build.name_of(self.instructions)

    def calls(self) -> dict[str, int]:
        """How often each operation has run in this process."""
        counts = (ctypes.c_int64 * len(OPERATIONS)).in_dll(self.functions, "jaxreplay_calls")
        return dict(zip(OPERATIONS, counts, strict=True))


@functools.cache
def load(instructions: str | None = None) -> Library | str:
    """Returns a build, by default the fastest that runs here, or says why it can't be used."""
    if not jax_internals.HAS_FFI:
        return f"JAX {jax.__version__} is too old for the native kernel"
    try:
        if instructions is None:
            instructions = "AVX2" if _open("baseline").jaxreplay_has_avx2() else "baseline"
        library = Library(instructions, _open(instructions))
    except OSError:
        return "the native kernel isn't built: install a C compiler, and then jaxreplay again"
    try:
        handler = jax.ffi.pycapsule(library.functions.jaxreplay_handler)
        jax.ffi.register_ffi_target(library.target, handler, platform="cpu")
    except RuntimeError:
        return f"the native kernel doesn't know the interface of JAX {jax.__version__}"
    return library


def _open(instructions: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(build.FOLDER / f"{build.name_of(instructions)}.so"))


def current() -> Library | str:
    """Returns the build that programs traced from now on call, or says why they call none."""
    switch = os.environ.get("JAXREPLAY_NATIVE") or "1"
    if switch not in ("0", "1"):
        raise ValueError(
            f"JAXREPLAY_NATIVE must be 0 to turn the native kernel off, or 1, got {switch!r}."
        )
    return load() if switch == "1" else "JAXREPLAY_NATIVE=0"
