"""Scheduling, failures and resuming. All but the last test use a stand-in for `reid fit`."""

import json
import os
import shutil
import signal
import statistics
import sys
from collections import Counter
from pathlib import Path

import pytest

from data_modules.errors import InputError
from tests.reference.toys import toy_folder
from tests.sweep.harness import (
    is_alive,
    is_unlocked,
    result_rows,
    states,
    sweep,
    variants,
    wait_for,
    worker,
    write_sweep,
)

pytestmark = pytest.mark.usefixtures("unchecked")
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="only there do trials die with their runner")
OUT = Path("out")


def names(starts):
    return [start["name"] for start in starts()]


@pytest.mark.parametrize("goal", ["maximize", "minimize"])
def test_a_grid_runs_each_trial_once_and_ranks_them(tmp_path, starts, capsys, goal):
    parameters = {"model.lr": {"values": [0.1, 0.3, 0.8]}, "seed_everything": {"values": [1, 3]}}
    file = write_sweep(tmp_path, parameters, metric={"name": "val/accuracy", "goal": goal})
    for _ in range(2):
        sweep(file, "--out", OUT, "--parallel", 2)
    assert len(starts()) == len(set(names(starts))) == 6
    best_first = [(lr, seed) for lr in ("0.3", "0.1", "0.8") for seed in "31"]
    rows = result_rows(OUT)
    assert [(row["model.lr"], row["seed_everything"]) for row in rows] == (
        best_first if goal == "maximize" else best_first[::-1]
    )
    assert {row["name"] for row in rows} == {path.name for path in (OUT / "trials").iterdir()}
    assert {row["train/loss"] for row in rows} == {"0.5"}
    printed = capsys.readouterr().out
    lines = [line.split() for line in printed.splitlines()]
    assert ["1", rows[0]["name"], f"{float(rows[0]['val/accuracy']):.4f}", "1"] in lines
    assert ["0.1", "0.9620", f"{statistics.stdev([0.961, 0.963]):.4f}", "2"] in lines
    assert "on simulated data" in printed and (OUT / "report.html").exists()


def test_failed_trials_are_reported_and_tried_again(tmp_path, starts, capsys):
    file = write_sweep(tmp_path, variants(refuses=0.1, crashes=0.2, killed=0.3, good=0.4))
    sweep(file, "--out", OUT, "--parallel", 1)
    errors = {row["variant"]: row["error"] for row in result_rows(OUT)}
    assert "signal 9" in errors.pop("killed")
    assert errors == {"good": "", "refuses": "The disk is full.", "crashes": "RuntimeError: shapes differ"}
    printed = capsys.readouterr().out
    assert "3 of 4 trials failed" in printed and "out/logs/02-crashes.log" in printed
    Path("go").touch()
    sweep(file, "--out", OUT)
    assert set(states(OUT).values()) == {"finished"} and not any(row["error"] for row in result_rows(OUT))
    assert Counter(names(starts)) == {"01-refuses": 2, "02-crashes": 2, "03-killed": 2, "04-good": 1}


def test_a_sweep_with_no_result_is_an_error(tmp_path, starts):
    with pytest.raises(InputError, match="No trial finished"):
        sweep(write_sweep(tmp_path, variants(refuses=0.1)), "--out", OUT)


def test_a_misspelt_metric_costs_one_trial_which_is_kept(tmp_path, starts):
    file = write_sweep(tmp_path, variants(a=0.1, b=0.2), metric={"name": "val/acuracy", "goal": "maximize"})
    with pytest.raises(InputError, match="Did you mean 'val/accuracy'"):
        sweep(file, "--out", OUT, "--parallel", 1)
    assert names(starts) == ["01-a"]
    sweep(write_sweep(tmp_path, variants(a=0.1, b=0.2)), "--out", OUT)
    assert names(starts) == ["01-a", "02-b"]


@on_linux
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_an_interrupted_sweep_goes_on_where_it_was(tmp_path, starts, number):
    arguments = write_sweep(tmp_path, variants(a=0.1, waits=0.2, c=0.3)), "--out", OUT, "--parallel", 1
    with worker(*arguments) as process:
        wait_for(lambda: len(starts()) == 2)
        os.kill(process.pid, number)
        process.join(120)
        assert process.exitcode == (-number if number == signal.SIGKILL else 130)
    wait_for(lambda: not is_alive(starts()[1]["pid"]))
    with (OUT / "search.journal").open("a") as journal:
        journal.write('{"op_code": 4, "wor')  # as a kill during a write leaves it
    Path("go").touch()
    sweep(*arguments)
    assert names(starts) == ["01-a", "02-waits", "02-waits", "03-c"]
    assert set(states(OUT).values()) == {"finished"}


@pytest.mark.parametrize("method", ["grid", "random", "bayes"])
def test_workers_share_a_folder_and_run_no_trial_twice(tmp_path, starts, method):
    parameters = {"variant": {"value": {"label": "waits"}}, "seed_everything": {"min": 1, "max": 100}}
    arguments = write_sweep(tmp_path, parameters, method=method, run_cap=12), "--out", OUT, "--parallel", 2
    with worker(*arguments) as first, worker(*arguments) as second, worker(*arguments) as third:
        wait_for(lambda: len(starts()) >= 6)
        assert Counter(start["worker"] for start in starts()) == {first.pid: 2, second.pid: 2, third.pid: 2}
        Path("go").touch()
        for process in (first, second, third):
            process.join(120)
            assert process.exitcode == 0
    assert len(starts()) == len({row["seed_everything"] for row in result_rows(OUT)}) == 12
    assert set(states(OUT).values()) == {"finished"} and (OUT / "report.html").exists()


@on_linux
def test_a_living_workers_trial_is_left_alone_and_a_dead_ones_is_taken_over(tmp_path, starts, capsys):
    arguments = write_sweep(tmp_path, variants(waits=0.1, b=0.2)), "--out", OUT, "--parallel", 1
    with worker(*arguments):
        wait_for(starts)
        sweep(*arguments)
        assert states(OUT) == {"01-waits": "running", "02-b": "finished"}
        assert "Other workers still have 1" in capsys.readouterr().out and not (OUT / "report.html").exists()
    wait_for(lambda: not is_alive(starts()[0]["pid"]))
    Path("go").touch()
    sweep(*arguments)
    assert names(starts) == ["01-waits", "02-b", "01-waits"]


def test_hyperband_ends_a_lagging_trial_for_good(tmp_path, starts):
    band = {"type": "hyperband", "min_iter": 2, "eta": 3}
    file = write_sweep(tmp_path, variants(good=0.3, waits=0.9), early_terminate=band)
    with worker(file, "--out", OUT, "--parallel", 1) as process:
        process.join(120)
    assert states(OUT) == {"01-good": "finished", "02-waits": "stopped"}
    Path("go").touch()
    sweep(file, "--out", OUT)
    assert len(starts()) == 2 and not is_alive(starts()[1]["pid"])


def test_a_higher_run_cap_adds_trials_and_a_deleted_trial_runs_again(tmp_path, starts):
    parameters = {"model.lr": {"min": 0.0, "max": 1.0}}
    sweep(write_sweep(tmp_path, parameters, method="random", run_cap=2), "--out", OUT, "--parallel", 1)
    shutil.rmtree(OUT / "trials" / names(starts)[0])
    sweep(write_sweep(tmp_path, parameters, method="random", run_cap=4), "--out", OUT, "--parallel", 1)
    assert [name[:2] for name in names(starts)] == ["01", "02", "01", "03", "04"]
    assert len({row["model.lr"] for row in result_rows(OUT)}) == 4


def test_default_folders_differ_by_data_and_settings(tmp_path, starts):
    file = write_sweep(tmp_path, variants(a=0.1))
    here, there = toy_folder(tmp_path / "a" / "data"), toy_folder(tmp_path / "b" / "data")
    for options in ([], ["--data.root", here], ["--data.root", there], ["--trainer.max_epochs", 1]):
        sweep(file, *options)
    for options in ([], ["--data.root=a/data/"], ["--wandb", "false"]):
        sweep(file, *options)
    assert len(starts()) == 4
    assert Counter(path.name[:-7] for path in Path("runs").iterdir()) == {
        "study-simulated": 2,
        "study-data": 2,
    }


def test_another_sweeps_folder_is_refused_and_left_as_it_was(tmp_path, starts):
    file, data = write_sweep(tmp_path, variants(a=0.1)), toy_folder(tmp_path / "data")
    sweep(file, "--data.root", data, "--out", OUT)
    before = {path: path.read_bytes() for path in OUT.rglob("*") if path.is_file()}
    other = write_sweep(tmp_path, variants(a=0.2), name="other")
    for arguments, message in (
        ([file, "--out", OUT], "--data.root changed"),
        ([other, "--data.root", data, "--out", OUT], "the parameters changed"),
        ([file, "--out", data], "holds other files"),
        ([file, "--out", file], "is a file"),
    ):
        with pytest.raises(InputError, match=message):
            sweep(*arguments)
    toy_folder(data, identities=14)
    with pytest.raises(InputError, match="the data's files changed"):
        sweep(file, "--data.root", data, "--out", OUT)
    assert before == {path: path.read_bytes() for path in OUT.rglob("*") if path.is_file()}


def test_labels_stay_text_in_paths_and_spreadsheets(tmp_path, starts):
    sweep(write_sweep(tmp_path, variants(**{"=../$(touch x) é": 0.3, "b": 0.1})), "--out", OUT)
    row = result_rows(OUT)[0]
    assert row["variant"] == "'=../$(touch x) é"
    assert {path.name for path in (OUT / "trials").iterdir()} == {row["name"], "02-b"} and not Path(
        "x"
    ).exists()


@on_linux
def test_real_training_is_resumed_after_a_kill_and_reported(tmp_path, capsys):
    Path("data_modules").mkdir()
    Path("data_modules/__init__.py").write_text("raise SystemExit('a package of the user, not ours')")
    file = write_sweep(tmp_path, {"trainer.max_epochs": {"value": 40}, "data.batch_size": {"value": 6}})
    arguments = file, "--data.root", toy_folder(tmp_path / "data"), "--out", OUT
    run, log = OUT / "trials" / "01", OUT / "logs" / "01.log"
    with worker(*arguments, "--save_every_s", 0) as process:
        wait_for(lambda: (run / "last.ckpt").exists() or not process.is_alive())
    assert not (run / "metrics.json").exists()
    wait_for(lambda: is_unlocked(log))  # W&B's helper process must let go by itself
    sweep(*arguments, "--wandb", "false")
    assert "Resuming from" in log.read_text()
    assert json.loads((run / "run.json").read_text())["epochs"] == 40
    accuracy = json.loads((run / "metrics.json").read_text())["val/accuracy"]
    assert float(result_rows(OUT)[0]["val/accuracy"]) == accuracy
    assert f"{accuracy:.4f}" in capsys.readouterr().out and "<table" in (OUT / "report.html").read_text()
