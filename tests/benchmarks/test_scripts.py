"""The benchmarks still run. Their times are not looked at."""

import subprocess
import sys
from pathlib import Path

import pytest

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "num_rows"), [("host_replay.py --turns 1", 4), ("training_step.py", 4)]
)
def test_it_prints_its_table(command, num_rows):
    done = subprocess.run(
        [sys.executable, *command.split()], cwd=BENCHMARKS, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert sum(line.startswith("| ") for line in done.stdout.splitlines()[3:]) == num_rows
