"""A full disk, `kill -9` and two callers at once. test_prepare.py kills and races `prepare` itself."""

import multiprocessing
import os
import resource
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

from data_modules import store, unpacking
from data_modules.errors import InputError
from data_modules.manifest import require_finished
from data_modules.prepare import prepare_scenes
from data_modules.store import open_table
from tests.reference.toys import toy_rows, write_rows

ROWS = toy_rows()


@contextmanager
def room_for(size_bytes):
    """Writes past this size fail in the kernel, as on a full disk."""
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size_bytes, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def table(tmp_path, monkeypatch):
    monkeypatch.setenv("REID_CACHE", str(tmp_path / "cache"))
    return write_rows(tmp_path / "données [1]" / "a b.parquet", ROWS)


def check_whole(opened, tmp_path):
    assert [opened.clouds["points"][row][:, 0].tolist() for row in range(len(opened))] == [
        r["x"] for r in ROWS
    ]
    assert len(list(tmp_path.glob("cache/tables/*/*/points.bin"))) == 1
    assert list(opened.table.parent.iterdir()) == [opened.table]  # so the folder may be read-only


def test_a_full_cache_disk_leaves_nothing_behind(table, tmp_path):
    with pytest.raises(OSError, match="too large"), room_for(4096):
        open_table(table)
    assert not list(tmp_path.glob("cache/tables/*/*/"))
    check_whole(open_table(table), tmp_path)


def test_a_killed_reader_leaves_no_lock_and_no_half_table(table, tmp_path):
    def die_while_reading():
        unpacking.check_centred = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        open_table(table)

    process = multiprocessing.get_context("fork").Process(target=die_while_reading)
    process.start()
    process.join()
    assert process.exitcode == -signal.SIGKILL and list(tmp_path.glob("cache/tables/*/partial/points.bin"))
    check_whole(open_table(table), tmp_path)


def test_readers_at_once_unpack_once(table, tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(store, "unpack", lambda *paths: calls.append(unpacking.unpack(*paths)))
    with ThreadPoolExecutor(4) as pool:
        for opened in pool.map(open_table, [table] * 4):
            check_whole(opened, tmp_path)
    assert len(calls) == 1


def build(scene):
    return {"points": [np.random.default_rng(0).random((int(scene), 4))]}


@pytest.mark.parametrize("room_bytes", [10, 20_000])
def test_prepare_resumes_after_a_full_disk(room_bytes, tmp_path):
    arguments = build, {"train": ["5", "9000"]}, tmp_path, {}
    with pytest.raises(OSError, match="too large"), room_for(room_bytes):
        prepare_scenes(*arguments, workers=1)
    assert not list(tmp_path.rglob("*.partial"))
    if room_bytes > 10:
        with pytest.raises(InputError, match="'9000'"):
            require_finished(tmp_path)
    assert open_table(prepare_scenes(*arguments, workers=1) / "train").point_counts.tolist() == [5, 9000]
