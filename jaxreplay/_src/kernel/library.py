"""Loads a build of the kernel."""

import ctypes
from typing import NamedTuple

from jaxreplay._src.kernel import build

OPERATIONS = ("Extend", "Sample", "Update", "Zeros")  # In the order of `c/entry.c`.


class Library(NamedTuple):
    instructions: str
    functions: ctypes.CDLL

    @classmethod
    def open(cls, instructions: str | None = None) -> "Library":
        """By default, the fastest build that runs here. Raises `OSError` if it isn't there."""
        if instructions is None:
            has_avx2 = cls.open("baseline").functions.jaxreplay_has_avx2()
            instructions = "AVX2" if has_avx2 else "baseline"
        path = build.FOLDER / f"{build.name_of(instructions)}.so"
        return cls(instructions, ctypes.CDLL(str(path)))

    @property
    def target(self) -> str:
        """The name by which XLA calls it."""
        return build.name_of(self.instructions)

    def calls(self) -> dict[str, int]:
        """How often each operation has run in this process."""
        counts = (ctypes.c_int64 * len(OPERATIONS)).in_dll(self.functions, "jaxreplay_calls")
        return dict(zip(OPERATIONS, counts, strict=True))
