"""An archive that nobody closes still writes its steps, once."""

import subprocess
import sys

import pytest

import jaxreplay
from jaxreplay import Archive, datasets

BUFFER = jaxreplay.Buffer(8)


def holding(*values):
    return BUFFER.extend(BUFFER.init({"x": 0}), {"x": list(values)})


def archived(directory):
    return datasets.load_archive(directory)["x"].tolist()


def test_garbage_collection_flushes(tmp_path):
    Archive(tmp_path).write(BUFFER, holding(1, 2, 3))
    assert archived(tmp_path) == [1, 2, 3]


@pytest.mark.parametrize("writes_first", [False, True])
def test_an_archive_that_is_opened_before_the_last_one_is_collected(tmp_path, writes_first):
    old = Archive(tmp_path)
    old.write(BUFFER, holding(1, 2, 3))
    with Archive(tmp_path) as new:
        if writes_first:
            new.write(BUFFER, BUFFER.init({"x": 0}))
        del old
        new.write(BUFFER, holding(7, 8))
    assert archived(tmp_path) == [1, 2, 3, 7, 8]


SCRIPT = """
import atexit, os, sys

directory, ending = sys.argv[1:]
if ending == "late write":  # Registered before the archive's own handler, so it runs after that.
    atexit.register(lambda: archive.write(buffer, buffer.add(state, {"x": 4})))

import multiprocessing
import jaxreplay

buffer, archive = jaxreplay.Buffer(8), jaxreplay.Archive(directory)

def collect():
    global state
    state = buffer.extend(buffer.init({"x": 0}), {"x": [1, 2, 3]})
    archive.write(buffer, state)

if __name__ == "__main__" and ending in ("fork", "spawn"):
    child = multiprocessing.get_context(ending).Process(target=collect)
    child.start()
    child.join()
elif __name__ == "__main__":
    collect()
    if ending == "exception":
        raise KeyError
    if ending == "forked copy":
        if not os.fork():
            archive.close()
            del archive
            os._exit(0)
        os.wait()
        assert not os.listdir(directory)
"""


@pytest.mark.slow
@pytest.mark.parametrize(
    "ending", ["normal", "exception", "fork", "spawn", "forked copy", "late write"]
)
def test_the_end_of_a_process_flushes(tmp_path, ending):
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", tmp_path / "run", ending]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert done.returncode == done.stderr.count("Traceback") == (ending == "exception"), done.stderr
    assert archived(tmp_path / "run") == [1, 2, 3] + [4] * (ending == "late write")
