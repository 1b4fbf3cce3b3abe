"""Tests the core on this machine's GPU, then times it beside Flashbax, within 8 minutes.

python benchmarks/on_gpu.py
"""

import argparse
import os
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).parent.parent
CONTRACT = "tests/buffer/test_contract.py::test_buffer_agrees_with_the_list_model"
# Compiling takes most of the time, so each of these gets a process of its own.
TESTS = [
    [f"{CONTRACT}[3-step-max-plain-3x7]"],
    [f"{CONTRACT}[3-step-uniform-frames-3x7-queue]"],
    [f"{CONTRACT}[pad-stride-uniform-plain-2x7-queue]"],
    ["tests/base/test_platforms.py", "-k", "gpu and (deep_tree or every_dtype)"],
    ["tests/samplers/test_distributions.py", "-k", "gpu and (follows or drift or unevenly)"],
    [f"{CONTRACT}[3-step-max-squeezed-2x7]"],
    ["tests/buffer/test_reference.py"],
    ["tests/stateful/test_host_replay.py"],
]


def python(arguments, deadline, **options):
    """Whether it succeeded in time, and its output if that was captured."""
    # Several processes share the GPU, so none may take most of its memory as it starts.
    settings = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "PYTHONPATH": str(ROOT)}
    try:
        done = subprocess.run(
            [sys.executable, *arguments],
            cwd=ROOT,
            env=os.environ | settings,
            timeout=deadline - time.monotonic(),
            text=True,
            **options,
        )
    except subprocess.TimeoutExpired:
        return False, "Out of time. Pass a larger `--minutes`."
    return done.returncode == 0, done.stdout or ""


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--minutes", type=float, default=7.9, help="the time limit for it all")
    parser.add_argument("--any-device", action="store_true", help="go on even without a GPU")
    args = parser.parse_args()
    deadline, captured = time.monotonic() + 60 * args.minutes, {"stdout": subprocess.PIPE}

    backend = python(["-c", "import jax; print(jax.default_backend())"], deadline, **captured)[1]
    if backend.strip() != "gpu" and not args.any_device:
        sys.exit("JAX finds no GPU. Install its build for yours, such as `jax[cuda13]`.")

    def test(selection):
        pytest = ["-m", "pytest", "-q", "-o", "addopts=", "--form=gpu", "--optimize", *selection]
        passed, output = python(pytest, deadline, stderr=subprocess.STDOUT, **captured)
        print(*selection, "\n ", output.splitlines()[-1] if passed else output, flush=True)
        return passed

    with ThreadPoolExecutor() as pool:
        if not all(list(pool.map(test, TESTS))):
            sys.exit("A test did not pass, so nothing was timed.")
    finished, reason = python(["benchmarks/run.py", "--flashbax", "--turns", "7"], deadline)
    if not finished:
        sys.exit(f"The benchmark did not finish. {reason}")


if __name__ == "__main__":
    main()
