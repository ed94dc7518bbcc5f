"""Every release must open what the earlier ones wrote. make.py wrote the samples."""

import csv
import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest

from data_modules import ReIDDataModule, open_table
from data_modules.errors import InputError
from reid_lightning import Matcher
from reid_lightning.cli import run
from reid_lightning.sweep import runner
from reid_lightning.tasks import MatchingTask
from tests.reference.training import history, observations
from tests.sweep.harness import states


@pytest.fixture(params=sorted(Path(__file__).parent.glob("v*")), ids=lambda folder: folder.name)
def expected(request, tmp_path, monkeypatch):
    """Works in a copy of one version's samples."""
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "mes données: 1"))
    return json.loads(Path("expected.json").read_text())


def test_the_table_opens_whole(expected):
    table, rows = open_table("data/val"), pq.read_table("data/val").sort_by("observation_id").to_pylist()
    assert len(table) == expected["rows"] and table.simulated and table.has_image.any()
    for index, row in enumerate(rows):
        points = np.array([row[name] for name in ("x", "y", "z", "intensity")]).T
        np.testing.assert_array_equal(table.clouds["points"][index], points)
        assert table.images[index].tobytes() == (row["image"] or b"")
        assert table.category_names[table.category[index]] == row["category"]
        assert (table.identity[index] < 0) == (row["track_id"] is None)


def test_the_checkpoint_gives_the_same_logits(expected):
    matcher = Matcher.load("run/last.ckpt")
    encodings = matcher.encode(observations("data/val", 4)[0])
    np.testing.assert_allclose(matcher.score(encodings, encodings), expected["logits"], atol=1e-5)


def test_the_checkpoint_rebuilds_its_task_and_data_module(expected):
    task, data = (cls.load_from_checkpoint("run/last.ckpt") for cls in (MatchingTask, ReIDDataModule))
    assert len(data.evaluation.table) == expected["rows"]
    assert (task.hparams.lr, data.batch_size, data.sampler_name, data.seed) == (3e-4, 8, "in_batch", 66)
    encodings = (matcher := Matcher(task.network)).encode(observations("data/val", 4)[0])
    np.testing.assert_allclose(matcher.score(encodings, encodings), expected["logits"], atol=1e-5)


def test_a_format_1_checkpoint_alone_gives_its_task_but_no_data_module(tmp_path):
    path = shutil.copy(Path(__file__).parent / "v1/run/last.ckpt", tmp_path)
    assert MatchingTask.load_from_checkpoint(path).network.inputs.points == 16
    with pytest.raises(InputError, match="holds no DataModule arguments"):
        ReIDDataModule.load_from_checkpoint(path)


def test_the_run_resumes_where_it_now_lies(expected):
    began = history(Path("run"))
    run(["fit", "--config=run/config.yaml"])
    ended = history(Path("run"))
    assert len(began) == 2 and ended[:2] == began  # with their seconds, so they were not trained again
    for row, then in zip(ended, csv.DictReader(expected["history"].splitlines()), strict=True):
        assert row["train/loss"] == pytest.approx(float(then["train/loss"]), rel=1e-3)
    assert Path("run/metrics.json").is_file()


def test_the_sweep_goes_on_and_is_reported(expected, monkeypatch):
    before = {row["name"]: row for row in csv.DictReader(Path("sweep/results.csv").read_text().splitlines())}
    pretend = Path(__file__).parents[1] / "sweep/pretend_fit.py"
    monkeypatch.setattr(runner, "FIT", [sys.executable, "-S", str(pretend)])
    monkeypatch.setattr("reid_lightning.sweep.plan.smoke_overrides", lambda _: [])
    monkeypatch.setattr("reid_lightning.sweep.checks.check", lambda *_: None)
    monkeypatch.setenv("STARTS", str(Path("starts").resolve()))
    Path("sweep.yaml").write_text(Path("sweep.yaml").read_text().replace("run_cap: 2", "run_cap: 3"))
    run(["sweep", "sweep.yaml", "--smoke", "--out=sweep"])
    assert len(Path("starts").read_text().splitlines()) == 1
    assert list(states(Path("sweep")).values()) == ["finished"] * 3
    ranking = csv.DictReader(Path("sweep/tables/ranking.csv").read_text().splitlines())
    reported = {row["trial"]: float(row["val/accuracy"]) for row in ranking if row["trial"] in before}
    assert reported == pytest.approx({name: float(row["val/accuracy"]) for name, row in before.items()})


@pytest.mark.parametrize(
    ("file", "command"),
    [
        ("run/run.json", "fit --config=run/config.yaml"),
        ("sweep/sweep.json", "sweep sweep.yaml --smoke --out=sweep"),
    ],
)
def test_a_newer_format_is_refused(expected, file, command):
    Path(file).write_text(json.dumps(json.loads(Path(file).read_text()) | {"format_version": 99}))
    with pytest.raises(InputError, match="Upgrade"):
        run(command.split())
