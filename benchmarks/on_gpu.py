"""Tests jaxreplay on this machine's GPU, and times it beside its peers, in three parts.

python benchmarks/on_gpu.py [tests] [headline] [others] [--out FOLDER]

Each part ends within 8 minutes, and prints and saves its results as they come. A failure or a
missing package is reported, marks the timings, and stops nothing else.
"""

import argparse
import functools
import hashlib
import importlib.metadata
import importlib.util
import os
import platform
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
sys.path.insert(1, str(ROOT))  # This checkout is measured, whether or not it is installed.
# Several processes share the GPU, so none may take most of its memory as it starts.
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"

import gpu_plan  # noqa: E402
import jax  # noqa: E402
from timing import hardware  # noqa: E402
from workers import Failure, measure_in_turn  # noqa: E402

PARTS = ["tests", *gpu_plan.TIMINGS]
# Beside JAX and Chex, without which nothing runs.
PACKAGES = [
    *("filelock", "flashbax", "flax", "gymnasium", "hypothesis"),
    *("matplotlib", "optax", "pytest", "tqdm", "zstandard"),
]


def what_is_measured():
    """The card, JAX and the source. The tests' verdict holds only while all three stay the same."""
    source = b"".join(path.read_bytes() for path in sorted(ROOT.glob("jaxreplay/**/*.py")))
    return (
        f"{hardware()}; Python {platform.python_version()}, jax {jax.__version__}; "
        f"source {hashlib.sha256(source).hexdigest()[:8]}"
    )


class Report:
    """A Markdown table, printed and saved line by line, and a log with the text of each failure."""

    def __init__(self, folder, part, *columns):
        self.table, self.log = folder / f"{part}.md", folder / f"{part}.log"
        self.has_failed = False
        self.table.write_bytes(b"")
        self.log.unlink(missing_ok=True)
        peers = [f"flashbax {x.version}" for x in importlib.metadata.distributions(name="flashbax")]
        self.write(f"# {part}\n\n{'; '.join([what_is_measured(), *peers[:1]])}\n")
        if missing := [name for name in PACKAGES if not importlib.util.find_spec(name)]:
            self.write(f"MISSING PACKAGES: {', '.join(missing)}\n")
        self.row(*columns)
        self.write("|---" * len(columns) + "|")

    def write(self, text):
        print(text, flush=True)
        with self.table.open("a", encoding="utf-8") as file:
            print(text, file=file)

    def row(self, *cells):
        self.write(f"| {' | '.join(cells)} |")

    def failure(self, name, text):
        """Logs `text`, and returns its gist: pytest's first error, or else its last line."""
        self.has_failed = True
        with self.log.open("a", encoding="utf-8") as file:
            print(f"=== {name}\n{text}\n", file=file)
        lines = text.strip().splitlines() or ["no output"]
        gist = next((line[1:] for line in lines if line.startswith("E  ")), lines[-1])
        return gist.strip().replace("|", "/")[:160]


def run_pytest(selection, deadline):
    """Whether the tests passed in time, and what they printed."""
    command = [sys.executable, "-m", "pytest", "-v", "--tb=short", "--color=no", "-o", "addopts="]
    command += [f"--device={jax.default_backend()}", "--layout=gpu", "--optimize", *selection]
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")])),
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",  # The machine's other plugins have no say.
    }
    options = {"cwd": ROOT, "env": environment, "stdout": subprocess.PIPE}
    try:
        done = subprocess.run(
            command, timeout=deadline - time.monotonic(), stderr=subprocess.STDOUT, **options
        )
    except subprocess.TimeoutExpired as expired:
        return False, (expired.output or b"").decode(errors="replace") + "\nout of time"
    return done.returncode == 0, done.stdout.decode(errors="replace")


def run_tests(folder, deadline, jobs):
    report = Report(folder, "tests", "test", "result", "note")
    with ThreadPoolExecutor(jobs) as pool:
        names = {pool.submit(run_pytest, x, deadline): name for name, x in gpu_plan.TESTS.items()}
        for future in as_completed(names):
            name, (passed, output) = names[future], future.result()
            if passed:
                report.row(name, "passed", output.rpartition("\n=")[2].splitlines()[0].strip("= "))
            else:
                report.row(name, "FAILED", report.failure(name, output))
    return report


def doubt_from_tests(folder):
    """The mark for every timing, or "" if all the tests in `folder` passed on what is measured."""
    table = folder / "tests.md"
    text = table.read_text(encoding="utf-8") if table.exists() else ""
    if what_is_measured() not in text:
        return "UNTESTED"
    others = len(gpu_plan.TESTS) - text.count("| passed |")
    return f"{others} OF {len(gpu_plan.TESTS)} TESTS DID NOT PASS" if others else ""


def cells_of(timings):
    """jaxreplay's time, and if there is a peer, its time and the ratio."""
    (_, ours), *peers = timings.items()
    if not peers:
        return ours.text(), "", ""
    ((peer, theirs),) = peers
    return ours.text(), f"{peer}: {theirs.text()}", f"**{theirs.median / ours.median:.2f}**"


def run_timings(part, folder, deadline, jobs):
    report = Report(folder, part, "workload", "jaxreplay, µs", "peer, µs", "times faster", "note")
    doubt, backend = doubt_from_tests(folder), jax.default_backend()
    groups = gpu_plan.TIMINGS[part]
    for names in (group[i : i + jobs] for group in groups for i in range(0, len(group), jobs)):
        rows = {name: functools.partial(gpu_plan.prepare, name, backend) for name in names}
        for name, result in measure_in_turn(rows, deadline):
            if isinstance(result, Failure):
                report.row(name, "", "", "", f"FAILED: {report.failure(name, str(result))}")
                continue
            timings, trouble = result
            notes = [doubt, trouble and f"NO PEER: {report.failure(name, trouble)}"]
            report.row(name, *cells_of(timings), "; ".join(filter(None, notes)))
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=f"any of {', '.join(PARTS)} (default: all)")
    parser.add_argument("--out", type=Path, default=ROOT / "gpu-results", help="where results go")
    parser.add_argument("--minutes", type=float, default=7.5, help="the time limit for each part")
    parser.add_argument(
        "--jobs",
        type=int,
        default=min(os.cpu_count() or 1, 13),
        help="processes that compile at once. Lower it if memory runs out",
    )
    parser.add_argument("--any-device", action="store_true", help="go on even without a GPU")
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}. Choose from {', '.join(PARTS)}")
    if args.jobs < 1:
        parser.error("--jobs must be 1 or more")
    if jax.default_backend() != "gpu" and not args.any_device:
        sys.exit("JAX finds no GPU. Install its build for yours, such as `jax[cuda13]`.")

    args.out.mkdir(parents=True, exist_ok=True)
    logs = []
    for part in args.parts or PARTS:
        start = time.monotonic()
        run = run_tests if part == "tests" else functools.partial(run_timings, part)
        report = run(args.out, start + 60 * args.minutes, args.jobs)
        report.write(f"\nThis took {time.monotonic() - start:.0f} s.\n")
        logs += [str(report.log)] * report.has_failed
    if logs:
        sys.exit(f"There were failures: see {' and '.join(logs)}.")


if __name__ == "__main__":
    main()
