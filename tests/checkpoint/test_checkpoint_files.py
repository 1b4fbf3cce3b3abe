"""If `save` returns, that checkpoint restores, and until then the one before it does."""

import errno
import os
import shutil
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from helpers import everything

from jaxreplay import Archive, Buffer, Stateful, datasets, restore, save
from jaxreplay._src.checkpoint import groups

BUFFER = Buffer(4)


def put(path, x):
    save(path, BUFFER, BUFFER.extend(BUFFER.init(0), [x, x]))


def saved(path):
    first, second = everything(BUFFER, restore(path, BUFFER, 0)).data.tolist()
    assert first == second
    return first


def generations(path):
    return sorted(path.glob("jaxreplay-generation-*"))


@pytest.mark.parametrize("name", ["hidden=[256,256]/ckpt", "a\\b", "50% é?#*", "12:30/run"])
def test_any_local_path(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for x in (1, 2):
        put(name, x)
        assert saved(name) == x


@pytest.mark.parametrize("code", [errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP])
def test_a_file_system_without_locks(code, tmp_path, monkeypatch):
    def refuse(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr("fcntl.flock", refuse)
    for x in (1, 2):
        put(tmp_path, x)
        assert (saved(tmp_path), len(generations(tmp_path))) == (x, 1)


@pytest.mark.parametrize("url", ["gs://bucket/run", Path("s3://bucket/run")])
def test_a_url_is_refused_and_nothing_is_made(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for call in (lambda: put(url, 1), lambda: saved(url), lambda: Archive(url)):
        with pytest.raises(ValueError, match=r"is a URL.*local path.*mount"):
            call()
    with pytest.raises((ValueError, FileNotFoundError)):
        datasets.load_archive(url)
    assert not os.listdir()


def test_the_programs_orbax_settings_have_no_effect(tmp_path):
    orbax = pytest.importorskip("orbax.checkpoint", minversion="0.12").v1
    context = orbax.Context()
    context.array.saving.storage_options.dtype = np.float16
    with context:
        put(tmp_path, 123_457)
        assert saved(tmp_path) == 123_457


@pytest.mark.parametrize("damage", ["flip", "cut", "empty", "remove", "swap"])
def test_damaged_arrays_are_never_restored(damage, tmp_path):
    put(tmp_path, 1)
    file = next(tmp_path.glob("*/chunk-0.*"))
    older = file.read_bytes()
    put(tmp_path, 2)
    file = next(tmp_path.glob("*/chunk-0.*"))
    data = file.read_bytes()
    flipped = data[:-6] + bytes([data[-6] ^ 1]) + data[-5:]
    file.unlink()
    if damage != "remove":
        file.write_bytes({"flip": flipped, "cut": data[:-5], "empty": b"", "swap": older}[damage])
    with pytest.raises(ValueError, match=r"damaged.*chunk-0"):
        saved(tmp_path)


def test_a_file_that_may_not_be_read_is_not_called_damaged(tmp_path, monkeypatch):
    put(tmp_path, 1)
    read_bytes = Path.read_bytes

    def refusing(path):
        if path.suffix == ".zst":
            raise PermissionError(errno.EACCES, "Permission denied")
        return read_bytes(path)

    monkeypatch.setattr(Path, "read_bytes", refusing)
    with pytest.raises(PermissionError):
        saved(tmp_path)


def test_a_full_disk_at_any_point_leaves_a_checkpoint_and_nothing_else(tmp_path, monkeypatch):
    put(tmp_path, 0)
    fsync, found = os.fsync, [0]
    for failing in range(1, 30):
        calls = []

        def filling(descriptor, calls=calls, failing=failing):
            calls.append(descriptor)
            if len(calls) == failing:
                raise OSError(errno.ENOSPC, "No space left on device")
            fsync(descriptor)

        monkeypatch.setattr(os, "fsync", filling)
        try:
            put(tmp_path, failing)
        except OSError:
            found.append(saved(tmp_path))
            assert found[-1] in (found[-2], failing)
            assert len(generations(tmp_path)) == 1 or found[-1] == failing
        else:
            break
    assert saved(tmp_path) == failing > len(calls) > 5


def test_a_file_that_the_disk_garbles_does_not_replace_the_checkpoint(tmp_path, monkeypatch):
    put(tmp_path, 1)
    fsync = os.fsync

    def garbling(descriptor):
        for file in generations(tmp_path)[-1].glob("chunk-0.*"):
            if "generation-2" in str(file):
                file.write_bytes(b"\0" * 40)
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", garbling)
    with pytest.raises(OSError, match="read back"):
        put(tmp_path, 2)
    assert saved(tmp_path) == 1


def test_all_is_on_the_disk_before_the_old_generation_goes(tmp_path, monkeypatch):
    put(tmp_path, 1)
    events, fsync, replace, remove = [], os.fsync, os.replace, shutil.rmtree
    monkeypatch.setattr(os, "fsync", lambda fd: (events.append(os.fstat(fd).st_ino), fsync(fd)))
    monkeypatch.setattr(os, "replace", lambda *a: (events.append("commit"), replace(*a)))
    monkeypatch.setattr(shutil, "rmtree", lambda p, **k: (events.append("remove"), remove(p, **k)))
    put(tmp_path, 2)
    (generation,) = generations(tmp_path)
    needed = [tmp_path, generation, tmp_path / "jaxreplay.json", *generation.iterdir()]
    commit, removal = events.index("commit"), events.index("remove")
    assert {path.stat().st_ino for path in needed} <= set(events[:commit])
    assert tmp_path.stat().st_ino in events[commit:removal]


def test_threads_save_and_restore_at_once(tmp_path):
    put(tmp_path / "shared", 0)

    def work(x):
        for _ in range(8):
            put(tmp_path / str(x), x)
            put(tmp_path / "shared", x)
            assert saved(tmp_path / str(x)) == x
            assert saved(tmp_path / "shared") in range(6)

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))
    assert len(generations(tmp_path / "shared")) == 1


def test_a_save_in_the_middle_of_a_restore_is_not_taken_for_damage(tmp_path, monkeypatch):
    put(tmp_path, 1)
    read, saver = groups.read, threading.Thread(target=put, args=(tmp_path, 2))

    def overtaken(group, *args):
        if group.name == "chunk-0" and saver.ident is None:
            saver.start()
            saver.join()
        return read(group, *args)

    monkeypatch.setattr(groups, "read", overtaken)
    assert saved(tmp_path) == 2


def test_ctrl_c_gives_up_a_save_and_keeps_the_one_before(tmp_path, monkeypatch):
    replay, write = Stateful(BUFFER, BUFFER.extend(BUFFER.init(0), [2, 2])), groups.write
    put(tmp_path, 1)
    with monkeypatch.context() as patch:
        patch.setattr(groups, "write", lambda *a: (signal.raise_signal(signal.SIGINT), write(*a)))
        with pytest.raises(KeyboardInterrupt):
            replay.save(tmp_path)
    assert (saved(tmp_path), len(generations(tmp_path))) == (1, 1)
    replay.save(tmp_path)
    assert saved(tmp_path) == 2


SAVER = """
import os, shutil, signal, sys
import jaxreplay
from jaxreplay._src.checkpoint import groups

path, moment = sys.argv[1:]
buffer = jaxreplay.Buffer(4)
die = lambda *_, **__: os.kill(os.getpid(), signal.SIGKILL)
if moment == "between groups":
    write = groups.write
    groups.write = lambda *args: (write(*args), die())
elif moment == "before the commit":
    os.replace = die
elif moment == "before the clean-up":
    shutil.rmtree = die
for _ in range(40):
    jaxreplay.save(path, buffer, buffer.extend(buffer.init(0), [2, 2]))
    assert buffer.num_items(jaxreplay.restore(path, buffer, 0)) == 2
"""


def saver(path, moment):
    return subprocess.run([sys.executable, "-c", SAVER, path, moment], timeout=300).returncode


@pytest.mark.slow
@pytest.mark.parametrize(
    ("moment", "expected"),
    [
        ("between groups", 1),
        pytest.param("before the commit", 1, marks=pytest.mark.ci),
        ("before the clean-up", 2),
    ],
)
def test_a_killed_save_leaves_a_checkpoint_and_blocks_no_other(
    moment, expected, tmp_path, monkeypatch
):
    put(tmp_path, 1)
    assert saver(tmp_path, moment) == -signal.SIGKILL
    assert (saved(tmp_path), len(generations(tmp_path))) == (expected, 2)

    (tmp_path / "notes.txt").write_text("mine")
    on_disk, write = [], groups.write
    monkeypatch.setattr(
        groups, "write", lambda *a: (on_disk.append(len(generations(tmp_path))), write(*a))
    )
    put(tmp_path, 3)
    assert (saved(tmp_path), max(on_disk), len(generations(tmp_path))) == (3, 2, 1)
    assert (tmp_path / "notes.txt").read_text() == "mine"


@pytest.mark.slow
def test_processes_take_turns(tmp_path):
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(saver, [tmp_path] * 3, ["never"] * 3)) == [0, 0, 0]
    assert [path.name for path in generations(tmp_path)] == ["jaxreplay-generation-120"]
    assert saved(tmp_path) == 2
