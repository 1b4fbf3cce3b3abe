"""Streams over shards: their orders, and how many shards they hold."""

import os
import pathlib
import shutil
import threading
import weakref

import numpy as np
import pytest
from scipy import stats

import jaxreplay
from jaxreplay import datasets
from jaxreplay._src.archive.archive import Archive
from jaxreplay._src.datasets import streaming

LOGS = pathlib.Path(__file__).parents[1] / "data" / "dopamine_logs"


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """Twelve shards, each of one step that holds the shard's number."""
    directory, buffer = tmp_path_factory.mktemp("archive"), jaxreplay.Buffer(12)
    with Archive(directory, shard_size=1) as archive:
        archive.write(buffer, buffer.extend(buffer.init({"x": 0}), {"x": np.arange(12)}))
    return directory


def visited(directory, **options):
    return [steps["x"].item() for steps in datasets.stream(directory, progress=False, **options)]


def test_in_order_and_chosen_shards(archive):
    assert visited(archive) == visited(archive, read_ahead=0) == list(range(12))
    assert visited(archive, shards=7) == [7]
    assert visited(archive, shards=[9, 2], count=5, read_ahead=9) == [9, 2, 9, 2, 9]


def test_random_passes_follow_the_seed(archive):
    order = visited(archive, order="random", count=24, seed=1)
    assert sorted(order[:12]) == sorted(order[12:]) == list(range(12))
    assert order[:12] != order[12:]
    assert order == visited(archive, order="random", count=24, seed=1)
    assert order != visited(archive, order="random", count=24, seed=2)


def test_stratified_draws_one_from_each_part_of_the_run(archive):
    draws = [visited(archive, order="stratified", count=4, seed=seed) for seed in range(20)]
    assert all(sorted(shard // 3 for shard in draw) == [0, 1, 2, 3] for draw in draws)
    assert set(np.ravel(draws)) == set(range(12))
    counts = np.bincount(visited(archive, order="stratified", count=14))
    assert (counts.min(), counts[:6].sum(), counts[6:].sum()) == (1, 7, 7)


def test_early_shards_are_favoured(archive):
    counts = np.bincount(visited(archive, shards=range(4), order="early", count=500))
    assert stats.chisquare(counts, [240, 120, 80, 60]).pvalue > 0.001


def test_dopamines_suffixes_take_the_loaders_options():
    shards = list(datasets.stream(LOGS, stack_size=2, progress=False))
    np.testing.assert_equal(shards, [datasets.load_dopamine(LOGS, i, stack_size=2) for i in (0, 1)])


def test_it_reads_ahead_and_holds_no_more(archive, monkeypatch):
    loaded, finished = [], [threading.Event() for _ in range(12)]

    def spy(directory, number):
        steps = datasets.load_archive(directory, number)
        loaded.append(weakref.ref(steps["x"]))
        finished[number].set()
        return steps

    monkeypatch.setattr(streaming, "load_archive", spy)
    shards = datasets.stream(archive, read_ahead=2, progress=False)
    for i in range(6):
        next(shards)
        assert finished[i + 2].wait(10)
        assert not finished[i + 3].wait(0.02)
        assert [n for n, ref in enumerate(loaded) if ref() is not None] == [i + 1, i + 2]
    shards.close()
    assert not finished[8].wait(0.02)


def test_the_directory_is_not_listed_again_for_each_shard(archive, monkeypatch):
    listings, listdir = [], os.listdir
    monkeypatch.setattr(os, "listdir", lambda path: (listings.append(path), listdir(path))[1])
    for directory in (archive, LOGS):
        shards = datasets.stream(directory, read_ahead=0, count=12, progress=False)
        listings.clear()
        assert (len(list(shards)), listings.count(directory)) == (12, 0)


def test_the_progress_bar_counts_shards(archive, capsys):
    assert len(visited(archive)) == 12
    assert capsys.readouterr().err == ""
    assert len(list(datasets.stream(archive))) == 12
    assert "12/12" in capsys.readouterr().err


def test_a_damaged_shard_raises_in_its_turn(archive, tmp_path):
    copy = shutil.copytree(archive, tmp_path / "copy")
    (copy / "shard-000001.npz").write_bytes(b"PK")
    shards = datasets.stream(copy, progress=False)
    assert next(shards)["x"] == 0
    with pytest.raises(ValueError, match=r"shard-000001\.npz is cut off"):
        next(shards)


def test_bad_arguments_raise_before_iterating(archive, tmp_path):
    with pytest.raises(FileNotFoundError, match="neither an archive's shards nor"):
        datasets.stream(tmp_path)
    with pytest.raises(ValueError, match=r"12 from 0 to 11\), got \[12\]"):
        datasets.stream(archive, shards=12)
    with pytest.raises(ValueError, match="`order` must be"):
        datasets.stream(archive, order="late")
    with pytest.raises(TypeError, match=r"`stack_size` is an option of neither.*`load_archive`"):
        datasets.stream(archive, stack_size=4)
