"""The package as a user gets it: what importing loads, and the main job outside the checkout."""

import importlib.metadata
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxreplay

ROOT = Path(__file__).parent.parent


def run(*command, cwd, **variables):
    options = {"capture_output": True, "text": True, "timeout": 600, "check": True}
    return subprocess.run(command, cwd=cwd, env=os.environ | variables, **options)


@pytest.mark.slow
def test_importing_loads_nothing_optional_and_starts_no_backend(tmp_path):
    script = (
        "import sys, jax, jaxreplay; jax.config.update('jax_num_cpu_devices', 2);"
        "print({'gymnasium', 'h5py', 'matplotlib', 'minari', 'orbax', 'ray'} & set(sys.modules))"
    )
    assert run(sys.executable, "-c", script, cwd=tmp_path).stdout == "set()\n"


@pytest.mark.slow
def test_the_library_needs_neither_flax_nor_optax(tmp_path):
    script = (
        "import sys; sys.modules.update(flax=None, optax=None); import jaxreplay;"
        "buffer = jaxreplay.Buffer(4); print(buffer.num_items(buffer.add(buffer.init(0), 7)))"
    )
    assert run(sys.executable, "-c", script, cwd=tmp_path).stdout == "1\n"


def test_the_version_is_the_installed_one():
    assert jaxreplay.__version__ == importlib.metadata.version("jaxreplay")


def path_of_a_cycle(directory):
    """Checks a cycle's result with the package in `directory`, and returns what it ran on."""
    script = (
        "import jax, jaxreplay; buffer = jaxreplay.Buffer(4, sampler=jaxreplay.Prioritized());"
        "state = buffer.add(buffer.init(0), 7); print(state);"
        "print(buffer.sample(state, jax.random.key(0), 2).data)"
    )
    *_, path, data = run(
        sys.executable, "-c", script, cwd=directory, JAXREPLAY_NATIVE="1"
    ).stdout.splitlines()
    assert data == "[7 7]"
    return path.removeprefix("  runs on").strip()


def install(source, directory, **variables):
    """Into `directory`, which Python searches first when it is run from there."""
    pip = sys.executable, "-m", "pip", "install", "--no-deps", "--target", "."
    run(*pip, source, cwd=directory, **variables)
    where = run(sys.executable, "-c", "import jaxreplay; print(jaxreplay.__file__)", cwd=directory)
    assert Path(where.stdout.strip()).parent == directory.resolve() / "jaxreplay"
    assert (directory / "jaxreplay/py.typed").exists()


def assert_dqn_learns(directory, *arguments):
    result = run(sys.executable, "-m", "jaxreplay.examples.dqn", *arguments, cwd=directory)
    label, score = result.stdout.splitlines()[-1].split(": ")
    assert label == "mean return"
    assert float(score) >= 475
    assert "100%" in result.stderr


@pytest.mark.ci
@pytest.mark.slow
def test_dqn_learns_when_installed_from_a_wheel(tmp_path):
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", ROOT, cwd=tmp_path)
    install(next(tmp_path.glob("*.whl")), tmp_path)
    assert path_of_a_cycle(tmp_path).startswith("native kernel")
    assert_dqn_learns(tmp_path, "--plot", "curve.png")
    assert (tmp_path / "curve.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
@pytest.mark.parametrize(
    "compiler", [pytest.param("no-such-compiler", marks=pytest.mark.ci), "false"]
)
def test_it_installs_and_works_without_a_compiler(compiler, tmp_path):
    install(ROOT, tmp_path, CC=compiler)
    assert not list(tmp_path.rglob("*.so"))
    assert "install a C compiler" in path_of_a_cycle(tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(not ((ROOT / ".git").exists() and shutil.which("git")), reason="needs git")
def test_dqn_learns_when_installed_from_a_git_url(tmp_path):
    install(f"git+{ROOT.as_uri()}", tmp_path)
    assert path_of_a_cycle(tmp_path).startswith("native kernel")
    assert_dqn_learns(tmp_path, "--seed", "1")
