"""Sweep folders that are damaged, a stranger's, or on a disk that fills."""

import errno
import json
import os
from itertools import count
from pathlib import Path

import pytest

from data_modules.errors import InputError
from reid_lightning.report.study import read_study
from reid_lightning.sweep.definition import read_sweep
from reid_lightning.sweep.folder import SweepFolder
from reid_lightning.sweep.plan import Plan
from reid_lightning.sweep.results import Row
from reid_lightning.sweep.search import Search
from tests.reference.toys import toy_folder, toy_rows, write_rows
from tests.sweep.harness import result_rows, states, sweep, variants, write_sweep

pytestmark = pytest.mark.usefixtures("unchecked")


def test_labels_in_any_script_name_their_trials(tmp_path, starts):
    sweep(write_sweep(tmp_path, variants(**{"café crème": 0.1, "基线" * 60: 0.2})), "--out", "à voir")
    assert list(states(Path("à voir"))) == ["01-café-crème", "02-" + "基线" * 12 + "基"]


def test_nothing_in_a_folder_leads_outside_it(tmp_path, starts):
    sweep(file := write_sweep(tmp_path, variants(a=0.1, b=0.2)), "--out", "out")
    (link := Path("out/trials/01-a/picture.png")).symlink_to(file)
    for command in (lambda: sweep(file, "--out", "out"), lambda: read_study(Path("out"))):
        with pytest.raises(InputError, match="leads out of"):
            command()
    link.unlink()

    Path("out/trials/01-a").rename("private")
    index = Path("out/sweep.json")
    index.write_text(index.read_text().replace('"01-a"', '"../../private"'))
    with pytest.raises(InputError, match="name is a path"):
        sweep(file, "--out", "out")
    assert "name is a path" in read_study(Path("out")).unfinished[0].cause

    index.write_text(json.dumps(json.loads(index.read_text()) | {"trials": [{"name": 3}]}))
    with pytest.raises(InputError, match="damaged"):
        sweep(file, "--out", "out")


def test_files_that_a_preset_or_an_option_names_may_not_change(tmp_path, starts):
    toy_folder(tmp_path / "data")
    Path("mine.yaml").write_text("base: fast\ndata: {root: data}")
    Path("first.ckpt").write_text("weights")
    command = write_sweep(tmp_path, {"base": {"value": "mine.yaml"}}), "--init-from=first.ckpt"
    sweep(*command)
    (out,) = Path("runs").iterdir()
    assert "simulated" not in out.name
    Path("first.ckpt").write_text("WEIGHTS")
    with pytest.raises(InputError, match="the first weights changed"):
        sweep(*command, "--out", out)
    write_rows(tmp_path / "data/train.parquet", toy_rows(identities=13))
    with pytest.raises(InputError, match="the data's files changed"):
        sweep(*command, "--out", out)


def test_a_pair_list_that_changes_but_keeps_its_size_is_noticed(tmp_path, starts):
    (pairs := toy_folder(tmp_path / "data") / "val_pairs.csv").write_text("a,b,same\n1,2,1\n")
    command = write_sweep(tmp_path, variants(a=0.1)), "--data.root=data", "--out=out"
    sweep(*command)
    pairs.write_text("a,b,same\n1,3,1\n")
    with pytest.raises(InputError, match="the data's files changed"):
        sweep(*command)


def test_each_finished_trial_is_read_once_however_many_follow(tmp_path, starts, monkeypatch):
    read, names = Row.read, []
    monkeypatch.setattr(Row, "read", lambda trial, run: names.append(trial.name) or read(trial, run))
    sweep(write_sweep(tmp_path, variants(a=0.1, b=0.2, c=0.3, d=0.4)), "--out=out")
    assert sorted(names) == ["01-a", "02-b", "03-c", "04-d"]


def test_half_a_line_from_another_worker_does_not_spoil_the_journal(tmp_path):
    plan = Plan(read_sweep(write_sweep(tmp_path, {"model.lr": {"min": 0.0, "max": 1.0}}, method="bayes")))
    (living := SweepFolder(Path("out"), plan)).join()
    with Path("out/search.journal").open("a") as journal:
        journal.write('{"op_code": 4, "work')
    for folder in (living, SweepFolder(Path("out"), plan)):
        folder.take()[1].close()


def test_the_disk_may_fill_at_every_write_in_turn(tmp_path, starts, monkeypatch):
    file, room = write_sweep(tmp_path, variants(a=0.1, b=0.2)), iter(())

    def sync(_):
        if next(room, None) is None:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    for writes in count():
        out, room = Path(f"out{writes}"), iter(range(writes))
        try:
            sweep(file, "--out", out, "--parallel", 2)
            break
        except OSError:
            room = count()
        sweep(file, "--out", out)
        assert [(row["name"], row["state"]) for row in result_rows(out)] == [
            ("02-b", "finished"),
            ("01-a", "finished"),
        ]
    assert writes > 5


def test_a_trial_that_runs_out_of_disk_fails_the_command(tmp_path, starts):
    with pytest.raises(InputError, match="disk was full"):
        sweep(write_sweep(tmp_path, variants(a=0.1, fills=0.2)), "--out=out")


def test_draws_that_a_crash_left_in_the_journal_change_no_trial(tmp_path):
    plan = Plan(read_sweep(write_sweep(tmp_path, {"model.lr": {"min": 0.0, "max": 1.0}}, method="random")))
    Search(plan.sweep, tmp_path / "journal").draw_all([])
    again, fresh = Search(plan.sweep, tmp_path / "journal").draw_all([]), Search(plan.sweep).draw_all([])
    assert [trial.settings for trial in again] == [trial.settings for trial in fresh]


@pytest.mark.parametrize("name", ["sweep.json", "results.csv", "config.yaml", "logs/01-a.log"])
def test_sweep_rejects_a_directory_with_user_files(tmp_path, starts, name):
    (path := Path("out", name)).parent.mkdir(parents=True)
    path.write_text("{}")
    with pytest.raises(InputError, match="holds other files"):
        sweep(write_sweep(tmp_path, variants(a=0.1)), "--out=out")
    assert [each for each in Path("out").rglob("*") if each.is_file()] == [path] and path.read_text() == "{}"


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.parametrize(
    "edit",
    [
        lambda text: text.replace("finished,0.1,", "finished,0.1 (best),"),
        lambda text: text.replace("error\n", "error,notes\n"),
        lambda text: text.splitlines(keepends=True)[0],
    ],
)
def test_edited_results_are_kept_and_trials_still_run(tmp_path, starts, has_checksums, edit):
    parameters = {"model.lr": {"values": [0.1, 0.2]}}
    sweep(write_sweep(tmp_path, parameters, run_cap=1), "--out=out")
    if not has_checksums:
        Path("out/.reid-sweep.sha256").unlink()
    (path := Path("out/results.csv")).write_text(edited := edit(path.read_text()))
    Path("out/.lock").write_text("mine")
    with pytest.raises(InputError, match=r"results\.csv contains something else"):
        sweep(write_sweep(tmp_path, parameters), "--out=out")
    assert path.read_text() == edited and Path("out/.lock").read_text() == "mine"
    path.rename("out/notes.csv")
    sweep(write_sweep(tmp_path, parameters), "--out=out")
    assert len(starts()) == len(result_rows(Path("out"))) == 2


def test_group_option_replaces_the_sweep_name(tmp_path):
    plan = Plan(read_sweep(write_sweep(tmp_path, variants(a=0.1))), [("--group", "mine")])
    (trial,) = Search(plan.sweep).draw_all([])
    assert [each for each in plan.arguments(trial) if each.startswith("--group")] == ["--group=mine"]
