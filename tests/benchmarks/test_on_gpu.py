"""Time on a GPU is scarce, so whatever goes wrong in `on_gpu.py` must cost only itself."""

import functools
import os
import re
import sys
import time
from pathlib import Path

import gpu_plan
import on_gpu
import pytest
from timing import Timing
from workers import Failure, measure_in_turn

pytestmark = pytest.mark.slow

PATIENCE = 300  # Only ever reached by a failing test.
TIMINGS = {"jaxreplay": Timing([2.0, 2.0], 0, 0), "Flashbax": Timing([7.0, 7.0], 0, 0)}


def table(path):
    """Each row's other cells, by its name."""
    lines = [line for line in path.read_text().splitlines() if line.startswith("| ")][1:]
    cells = ([cell.strip() for cell in line.split("|")[1:-1]] for line in lines)
    return {name: rest for name, *rest in cells}


@pytest.fixture
def run(monkeypatch, tmp_path):
    """Runs the command line, and returns whether it reported success."""

    def main(*arguments):
        monkeypatch.setattr(sys, "argv", ["", *arguments, "--any-device", f"--out={tmp_path}"])
        try:
            on_gpu.main()
        except SystemExit:
            return False
        return True

    return main


@pytest.mark.ci
def test_every_selection_names_tests_and_every_row_is_in_one_part():
    tests = [test for selection in gpu_plan.TESTS.values() for test in selection]
    passed, output = on_gpu.run_pytest(["--collect-only", *tests], time.monotonic() + PATIENCE)
    assert passed, output
    rows = [name for groups in gpu_plan.TIMINGS.values() for group in groups for name in group]
    assert sorted(rows) == sorted(gpu_plan.ROWS)


def test_a_failed_test_stops_nothing_and_marks_the_timings(run, monkeypatch, tmp_path, capsys):
    (carried := tmp_path / "carried").mkdir()
    (carried / "only_on_the_path.py").touch()
    monkeypatch.setenv("PYTHONPATH", str(carried))
    tests = {}
    for module in ("nowhere", "only_on_the_path"):
        (file := tmp_path / f"test_{module}.py").write_text(f"def test():\n    import {module}")
        tests[module] = ["-p", "conftest", str(file)]
    monkeypatch.setattr(gpu_plan, "TESTS", tests)
    monkeypatch.setitem(gpu_plan.TIMINGS, "headline", [["a", "b"]])
    monkeypatch.setattr(
        on_gpu, "measure_in_turn", lambda rows, _: ((name, (TIMINGS, "")) for name in rows)
    )

    def marks():
        rows = table(tmp_path / "headline.md")
        assert [cells[2] for cells in rows.values()] == ["**3.50**"] * 2
        return {cells[-1] for cells in rows.values()}

    assert run("headline")
    assert marks() == {"UNTESTED"}
    assert not run("tests", "headline", "--jobs=1")
    results = table(tmp_path / "tests.md")
    assert results["nowhere"] == ["FAILED", "ModuleNotFoundError: No module named 'nowhere'"]
    assert results["only_on_the_path"][0] == "passed"
    assert "import nowhere" in (tmp_path / "tests.log").read_text()
    assert marks() == {"1 OF 2 TESTS DID NOT PASS"}
    assert (tmp_path / "tests.md").read_text() in capsys.readouterr().out

    del tests["nowhere"]
    assert run("tests")
    assert run("headline")
    assert marks() == {""}
    monkeypatch.setattr(on_gpu, "hardware", lambda: "another card")
    assert run("headline")
    assert marks() == {"UNTESTED"}


@pytest.mark.ci
def test_without_flashbax_jaxreplay_is_timed_alone(run, monkeypatch, tmp_path):
    (tmp_path / "flashbax.py").write_text("raise ImportError('it is broken')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(on_gpu, "PACKAGES", ["pytest", "nowhere"])
    monkeypatch.setitem(gpu_plan.TIMINGS, "others", [["no such row", "1 env, batch 32, uniform"]])
    assert not run("others")
    failed, (ours, peer, ratio, note) = table(tmp_path / "others.md").values()
    assert failed == ["", "", "", "FAILED: KeyError: 'no such row'"]
    assert re.fullmatch(r"[\d.,]+ ± [\d.,]+", ours)
    assert (peer, ratio, note) == ("", "", "UNTESTED; NO PEER: ImportError: it is broken")
    assert "MISSING PACKAGES: nowhere\n" in (tmp_path / "others.md").read_text()


def test_with_no_time_left_every_test_and_row_says_so(run, tmp_path):
    assert not run("--minutes=0")
    for part in on_gpu.PARTS:
        notes = {cells[-1] for cells in table(tmp_path / f"{part}.md").values()}
        assert notes == {"out of time" if part == "tests" else "FAILED: out of time"}


def test_a_process_that_dies_raises_or_hangs_costs_only_its_own_result():
    def later(function, *arguments):
        return functools.partial(functools.partial, function, *arguments)

    preparations = {
        "dies at first": functools.partial(os._exit, 3),
        "hangs at first": functools.partial(time.sleep, PATIENCE),
        "dies": later(os._exit, 4),
        "raises": later(Path("nowhere").read_text),
        "works": later(abs, -7),
        "hangs": later(time.sleep, PATIENCE),
        "works too": later(abs, -8),
    }
    results = dict(measure_in_turn(preparations, time.monotonic() + 45))
    assert list(results) == list(preparations)
    assert (results.pop("works"), results.pop("works too")) == (7, 8)
    assert all(isinstance(result, Failure) for result in results.values())
    words = ["exit code 3", "out of time", "exit code 4", "FileNotFoundError", "out of time"]
    assert all(word in str(x) for word, x in zip(words, results.values(), strict=True)), results


def test_without_a_gpu_it_refuses(monkeypatch):
    monkeypatch.setattr(sys, "argv", [""])
    with pytest.raises(SystemExit, match="finds no GPU"):
        on_gpu.main()
