"""Compiles the kernel. The installer runs this file, so it uses only the standard library."""

import functools
import hashlib
import os
import platform
import shlex
import subprocess
from pathlib import Path

FOLDER = Path(__file__).parent
SOURCES = sorted((FOLDER / "c").glob("*.[ch]"))

# The flags for each instruction set, from the one that every processor has to the fastest.
INSTRUCTIONS: dict[str, list[str]] = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    INSTRUCTIONS["AVX2"] = ["-mavx2"]

_FLAGS = [
    *("-std=gnu11", "-O2", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread"),
    *("-D_GNU_SOURCE", "-fno-math-errno"),
    "-fwrapv",  # Integers overflow as they do in XLA.
    "-ffp-contract=off",  # Every instruction set rounds alike.
    "-fno-strict-aliasing",  # One array may hold words of several types.
]


@functools.cache
def name_of(instructions: str) -> str:
    """Names a build after its source, so that an editable install never runs an outdated one."""
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, [Path(__file__), *SOURCES]))).hexdigest()
    return f"jaxreplay-{instructions}-{digest[:12]}"


def compile_into(folder: Path, instructions: str, *flags: str) -> Path:
    """Returns the library. Raises `OSError` or `CalledProcessError` without a fitting compiler."""
    library = folder / f"{name_of(instructions)}.so"
    unfinished = library.with_suffix(f".{os.getpid()}.so")  # Another process may be loading it.
    sources = [str(path) for path in SOURCES if path.suffix == ".c"]
    command = [*shlex.split(os.environ.get("CC") or "cc"), *_FLAGS, *INSTRUCTIONS[instructions]]
    subprocess.run([*command, *flags, *sources, "-o", str(unfinished), "-lm"], check=True)
    return unfinished.replace(library)
