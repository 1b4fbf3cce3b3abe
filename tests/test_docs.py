"""The manual's programs run and type-check, and its site builds, with its links checked."""

import inspect
import os
import pydoc
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jaxreplay
from jaxreplay._src.steps import field_names

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PROGRAMS = sorted((ROOT / "docs/programs").glob("*.py"))
TUTORIAL = ROOT / "docs/tutorial.md"
PYTHON_BLOCK = re.compile(r"^```python\n(.*?)^```$", re.MULTILINE | re.DOTALL)

# The manual's programs are mostly unannotated, so this one checks what mypy accepts and rejects.
TYPED_PROGRAM = """\
import jaxreplay

def f(state: jaxreplay.State) -> jaxreplay.State:
    buffer, step = jaxreplay.Buffer(8), {"x": 0}
    buffer.get(state, jaxreplay.Index(env=0, t=[0, 1]))
    buffer.add(state, step, mask="yes")
    return buffer.add(state, step, mask=True)
"""


def blocks(page):
    return [page.read_text()] if page in PROGRAMS else PYTHON_BLOCK.findall(page.read_text())


def name_of(page):
    return re.sub(r"\W", "_", str(page.relative_to(ROOT).with_suffix("")))


WITH_CODE = [page for page in PAGES + PROGRAMS if blocks(page)]


def setup_of(page):
    setup = ROOT / "docs/recipes/index.md"
    return "".join(blocks(setup)) if page.parent == setup.parent and page != setup else ""


def run_page(page):
    """Returns the names that the page's blocks share. They hold their own assertions."""
    names = {"__name__": "__main__"}
    for number, block in enumerate([setup_of(page), *blocks(page)]):
        exec(compile(block, f"{page.name}, block {number}", "exec"), names)
    return names


@pytest.mark.ci
@pytest.mark.slow_after_first
@pytest.mark.parametrize("page", [page for page in WITH_CODE if page != TUTORIAL], ids=name_of)
def test_the_code_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    run_page(page)


@pytest.mark.slow
@pytest.mark.usefixtures("optimizing_compiler")
def test_the_tutorials_agent_learns():
    assert run_page(TUTORIAL)["returns"].mean() > 100  # A random policy scores about 22.


@pytest.mark.ci
@pytest.mark.slow
def test_the_script_that_starts_actors_runs(tmp_path):
    """Its block is marked `py`, since it can run only as a file."""
    (script,) = re.findall(
        r"^```py\n(.*?)^```$", (ROOT / "docs/guides/actors.md").read_text(), re.M | re.S
    )
    (tmp_path / "script.py").write_text(script)
    done = run_module("script", cwd=tmp_path)
    assert (done.returncode, done.stderr) == (0, "")


def run_module(*arguments, cwd, **environment):
    command = [sys.executable, "-m", *map(str, arguments)]
    options = {"capture_output": True, "text": True, "timeout": 600}
    return subprocess.run(command, cwd=cwd, env=os.environ | environment, **options)


def program(page):
    """The page with all but its Python blocks blanked. Only a setup shifts the line numbers."""
    if page in PROGRAMS:
        return page.read_text()
    parts = PYTHON_BLOCK.split(page.read_text())
    code = [f"\n{part}" if i % 2 else "\n" * part.count("\n") for i, part in enumerate(parts)]
    return setup_of(page) + "".join(code)


@pytest.mark.slow
def test_the_code_passes_mypy(tmp_path):
    programs = {f"{name_of(page)}.py": program(page) for page in WITH_CODE}
    programs["typed.py"] = TYPED_PROGRAM
    for name, text in programs.items():
        (tmp_path / name).write_text(text)

    # With NumPy 2.6, mypy 2.5 doesn't finish on Gymnasium's wrappers. The manual uses none.
    config = "[mypy]\n[mypy-gymnasium.wrappers.*]\nfollow_imports = skip\n"
    (tmp_path / "mypy.ini").write_text(config)
    # Errors inside the library are for its own mypy run, which has other settings.
    flags = ["--ignore-missing-imports", "--check-untyped-defs", "--follow-imports=silent"]
    done = run_module("mypy", *flags, *programs, cwd=tmp_path, MYPYPATH=str(ROOT))

    errors = [line for line in done.stdout.splitlines() if ": error: " in line]
    assert len(errors) == 1, done.stdout + done.stderr
    assert errors[0].startswith('typed.py:6: error: Argument "mask"')


def public_names():
    """The full name of every public class and function."""
    return [
        f"{module.__name__}.{name}"
        for module in (
            jaxreplay,
            *(getattr(jaxreplay, x) for x in ("datasets", "plot", "orbax", "ray")),
        )
        for name in module.__all__
        if name != "__version__" and not inspect.ismodule(getattr(module, name))
    ]


def public_methods():
    return [
        f"jaxreplay.{owner.__name__}.{name}"
        for owner in (jaxreplay.Buffer, jaxreplay.Stateful, jaxreplay.Mixture, jaxreplay.Archive)
        for name, _ in inspect.getmembers(owner, inspect.isroutine)
        if name[0] != "_"
    ]


def test_the_manual_is_short():
    pages = [page for page in PAGES if not page.is_relative_to(ROOT / "docs/internals")]
    assert sum(len(page.read_text().split()) for page in pages) < 15_000


def test_the_reference_has_an_entry_for_everything_public():
    reference = (ROOT / "docs/reference.md").read_text()
    assert sorted(re.findall(r"^::: (.*)", reference, re.MULTILINE)) == sorted(public_names())


@pytest.mark.slow
def test_the_site_builds_with_the_public_api_and_no_more(tmp_path):
    pytest.importorskip("mkdocs", reason="needs the `docs` extra")
    done = run_module("mkdocs", "build", "--strict", "--site-dir", tmp_path, cwd=ROOT)
    assert done.returncode == 0, done.stderr

    reference = (tmp_path / "reference.html").read_text()
    documented = set(re.findall(r'<h\d id="(jaxreplay\.[\w.]+)"', reference))
    assert documented == {*public_names(), *public_methods(), "jaxreplay.Stateful.state"}


@pytest.mark.slow
def test_broken_links_fail_the_site_build(tmp_path):
    pytest.importorskip("mkdocs", reason="needs the `docs` extra")
    shutil.copytree(ROOT / "docs", tmp_path / "docs")
    shutil.copy(ROOT / "mkdocs.yml", tmp_path)
    (tmp_path / "jaxreplay").mkdir()
    (tmp_path / "CONTRIBUTING.md").touch()
    (tmp_path / "CHANGELOG.md").touch()
    (tmp_path / "docs/reference.md").write_text("")
    (tmp_path / "README.md").write_text("[file](missing.py), [anchor](docs/limits.md#missing)")

    done = run_module("mkdocs", "build", "--strict", cwd=tmp_path)
    assert done.returncode != 0
    assert re.search(r"WARNING.*'missing\.py'", done.stderr), done.stderr
    assert re.search(r"WARNING.*'limits\.md#missing'", done.stderr), done.stderr


def test_the_table_of_fields_has_every_name_that_the_code_looks_for():
    def plain(name):
        return re.sub("[^a-z]", "", name.lower()).removesuffix("s")

    section = (ROOT / "docs/guides/steps.md").read_text().split("\n## ")[1]
    named = re.findall("`(.*?)`", "".join(re.findall(r"^\|.*", section, re.MULTILINE)))
    looked_for = *field_names.ACTIONS, *field_names._FLAG_LIKE, *vars(jaxreplay.Fields()), "next"
    assert set(map(plain, looked_for)) - set(map(plain, named)) == set()


def test_signatures_name_their_types_and_do_not_spell_them_out():
    for name in public_names() + public_methods():
        signature = str(inspect.signature(pydoc.locate(name)))
        assert len(signature) < 450, name
        assert "numpy.number" not in signature, name
