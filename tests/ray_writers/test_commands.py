"""The example and the benchmark, each of which starts a Ray of its own."""

import subprocess
import sys

import isolated_ray
import pytest

pytestmark = [
    pytest.mark.ray,
    pytest.mark.skipif(not isolated_ray.is_isolated(), reason=isolated_ray.HOW),
]


def output_of(*arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    assert "Traceback" not in done.stderr
    return done.stdout.splitlines()


def example_return(*address):
    lines = output_of("-m", "jaxreplay.examples.actors", "--ray", *address)
    return float(lines[-1].removeprefix("mean return: "))


def test_the_example_learns_on_a_local_ray():
    assert example_return() >= 475


def test_the_benchmark_prints_its_table():
    lines = output_of(isolated_ray.__file__.replace("isolated_ray", "ray_actors"), "--turns", "1")
    assert sum(line.startswith(("| vectors", "| pixels")) for line in lines) == 4
