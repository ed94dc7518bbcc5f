"""Disks that are full, places that may not be written to, and the install."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from data_modules import open_table
from data_modules.files import explain_os_error, write_text
from reid_lightning.cli import run
from reid_lightning.training import runs, wandb_results
from tests.reference.toys import toy_folder, toy_rows, write_rows
from tests.reference.training import fit

SHORT = ["--trainer.max_steps=3", "--data.evaluation_pairs=20", "--data.gallery_identities=0"]


def no_room(*_):
    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))


def test_a_full_disk_is_named(tmp_path, monkeypatch):
    table = write_rows(tmp_path / "val.parquet", toy_rows())
    monkeypatch.setattr(os, "fsync", no_room)
    monkeypatch.setattr("numpy.save", no_room)
    for write, place in (
        (lambda: write_text(tmp_path / "out.csv", ""), "out.csv: No space"),
        (lambda: open_table(table), "set REID_CACHE"),
    ):
        with pytest.raises(OSError, match="No space") as caught:
            write()
        assert place in explain_os_error(caught.value)


def test_compiled_code_runs_where_it_cannot_be_cached():
    program = """
from numba.core import caching
caching._CacheLocator.ensure_cache_path = lambda self: open("/dev/null/nowhere")
from data_modules.geometry import bev_iou
print(bev_iou([[0, 0, 0, 2, 2, 2, 0]], [[0, 0, 0, 2, 1, 2, 0]])[0, 0])
"""
    assert float(subprocess.check_output([sys.executable, "-c", program])) == 0.5


def test_a_finished_run_is_only_read(tmp_path, monkeypatch):
    command = "fast_small", toy_folder(tmp_path / "data"), tmp_path / "run", *SHORT
    metrics, files = fit(*command), sorted((tmp_path / "run").iterdir())
    monkeypatch.setattr(runs, "exclusive", no_room)
    assert fit(*command) == metrics
    run(["report", str(tmp_path / "run"), f"--out={tmp_path / 'elsewhere'}"])
    assert sorted((tmp_path / "run").iterdir()) == files
    assert (tmp_path / "elsewhere/report.html").is_file()


def test_a_wandb_record_that_was_cut_off_is_written_again(tmp_path, monkeypatch):
    """The first record gets no results, and the line that W&B logs when its disk was full."""
    log_results, out = wandb_results.log_results, tmp_path / "run"

    def lose_results(*_):
        monkeypatch.setattr(wandb_results, "log_results", log_results)
        with next(out.glob("wandb/offline-run-*/logs/debug-internal.log")).open("a") as log:
            log.write("writer: failed to save record\n" * 1000)

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr(wandb_results, "log_results", lose_results)
    fit("fast_small", toy_folder(tmp_path / "data"), out, *SHORT, "--wandb=true", "--group=study")
    (record,) = (path.read_bytes() for path in out.glob("wandb/offline-run-*/*.wandb"))
    assert record.count(b"train/loss") >= 3 and b"val/f1_positive" in record and b"study" in record


def test_the_version_is_the_one_that_the_changelog_starts_with(capsys):
    run(["--version"])
    changelog = (Path(__file__).parents[1] / "CHANGELOG.md").read_text()
    assert capsys.readouterr().out.split() == ["reid-lightning", changelog.split("## ")[1].split()[0]]
