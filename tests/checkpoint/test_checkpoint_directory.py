"""Saves on a file system without locks, and manifests that point outside their directory."""

import errno
import json
import os
import shutil
import zlib

import pytest
from helpers import everything

from jaxreplay import Buffer, Mixture, restore, save
from jaxreplay._src.checkpoint import directory, groups

BUFFER = Buffer(4)


def put(path, x):
    save(path, BUFFER, BUFFER.extend(BUFFER.init(0), [x, x]))


def saved(path):
    return everything(BUFFER, restore(path, BUFFER, 0)).data.tolist()


def generations(path):
    return sorted(int(each.name.rpartition("-")[2]) for each in path.glob("*-generation-*"))


@pytest.fixture
def no_locks(monkeypatch):
    def refuse(*_):
        raise OSError(errno.ENOSYS, os.strerror(errno.ENOSYS))

    def give_up():
        raise AssertionError("It waits for a lock that nobody will release.")

    monkeypatch.setattr("fcntl.flock", refuse)
    monkeypatch.setattr(directory.interrupts, "deliver_if_outermost", give_up)


def test_a_job_that_was_killed_on_another_node_blocks_no_save(tmp_path, no_locks):
    put(tmp_path, 1)
    (tmp_path / "jaxreplay.lock").write_text("1\nanother-node\n")
    (
        tmp_path / "jaxreplay-generation-2"
    ).mkdir()  # For all that we know, it is still being written.
    put(tmp_path, 2)
    assert (saved(tmp_path), generations(tmp_path)) == ([2, 2], [2, 3])


def test_overlapping_saves_delete_only_what_they_replace(tmp_path, no_locks, monkeypatch):
    put(tmp_path, 1)
    write, meanwhile = groups.write, []

    def overtaken(*args):
        write(*args)
        monkeypatch.setattr(groups, "write", write)
        put(tmp_path, 3)
        meanwhile.append((saved(tmp_path), generations(tmp_path)))

    monkeypatch.setattr(groups, "write", overtaken)
    put(tmp_path, 2)
    assert meanwhile == [([3, 3], [2, 3])]
    assert (saved(tmp_path), generations(tmp_path)) == ([2, 2], [2])


def test_two_saves_that_pick_one_number(tmp_path, no_locks, monkeypatch):
    put(tmp_path, 1)
    monkeypatch.setattr(directory, "_generations", lambda _: {})  # A listing that is out of date.
    put(tmp_path, 2)
    assert (saved(tmp_path), generations(tmp_path)) == ([2, 2], [2])


def test_a_failed_save_removes_its_own_generation(tmp_path, no_locks, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    put(tmp_path, 1)
    monkeypatch.setattr(groups, "write", full)
    with pytest.raises(OSError, match="No space"):
        put(tmp_path, 2)
    assert (saved(tmp_path), generations(tmp_path)) == ([1, 1], [1])


def test_a_mixtures_buffer_cannot_name_another_directory(tmp_path):
    mixture, path = Mixture({"a": BUFFER}), tmp_path / "run"
    save(path, mixture, {"a": BUFFER.extend(BUFFER.init(0), [1, 1])})
    shutil.copytree(path, tmp_path / "other")
    manifest = json.loads((path / "jaxreplay.json").read_text())
    del manifest["checksum"]
    manifest["sources"][0]["generation"] = "../other/jaxreplay-generation-1"
    manifest["checksum"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    (path / "jaxreplay.json").write_text(json.dumps(manifest))
    with pytest.raises(ValueError, match="names no generation inside"):
        restore(path, mixture, 0)
