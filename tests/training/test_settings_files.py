"""Settings as people write them, and settings and run folders from strangers."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from data_modules.errors import InputError
from reid_lightning import run_folder
from reid_lightning.cli import run
from reid_lightning.sweep.shrink import resolve
from tests.reference.toys import toy_folder, toy_rows, write_rows
from tests.reference.training import QUIET, assert_same_weights, fit

SHORT = ["--trainer.max_steps=2", "--data.evaluation_pairs=20", "--data.gallery_identities=0"]
BOMB = "a0: &a0 {x: 1}\n" + "".join(f"a{i + 1}: &a{i + 1} {{<<: [{f'*a{i},' * 9}]}}\n" for i in range(9))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def settings_of(text, *options):
    Path("mine.yaml").write_text(f"base: fast_small\n{text}")
    return resolve(["--config=mine.yaml", *options])


REFUSED = {
    "repeated": ("model: {lr: 0.5}\nmodel: {rise: 0.2}", "Line 3 gives `model` a second time"),
    "misspelt group": ("modle: {lr: 1}", "Did you mean 'model'"),
    "misplaced": ("data: {lr: 1}", "in that place, though Task has one"),
    "wrong tag": ("group: !!int many", "not valid YAML"),
    "aliases": (BOMB, "over the limit"),
    "long aliases": (f"a: &a {'x' * 20_000}\nb: [{'*a,' * 100}]", "over the limit"),
    "aliases in a value": (f"model: {json.dumps(BOMB)}", "limit"),
    "nesting": ("a: " + "[" * 40 + "]" * 40, "over the limit"),
    "deep nesting": ("a: " + "{a: " * 600, "over the limit"),
    "size": ("#" * 2**20, "over the limit"),
    "hosted logger": ("trainer: {logger: WandbLogger}", "stay on this machine"),
    "remote folder": ("trainer: {default_root_dir: 'memory://runs'}", "beyond this machine"),
    "no trainer": ("variant: {trainer: null}", "is null"),
}


@pytest.mark.parametrize("fault", REFUSED)
def test_a_bad_file_gets_one_message(fault):
    text, message = REFUSED[fault]
    with pytest.raises(InputError, match=message):
        settings_of(text)


@pytest.mark.parametrize(
    "text",
    [
        "model: {head: planted.Thing}",
        "model: {encoder: {class_path: planted.Thing}}",
        "trainer: {callbacks: [planted.Thing]}",
        "trainer: {callbacks: [{class_path: LambdaCallback, init_args: {setup: planted.Thing}}]}",
        "model: inner.yaml",
    ],
)
def test_a_file_imports_nothing(tmp_path, monkeypatch, text):
    Path("planted.py").write_text("class Thing: pass")
    Path("inner.yaml").write_text("class_path: planted.Thing\n")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(InputError, match="REID_PLUGINS"):
        settings_of(text)
    assert "planted" not in sys.modules


def test_ordinary_spellings_are_read_as_meant(monkeypatch):
    monkeypatch.setenv("HOME", "/users/zoé")
    text = "model:\ngroup: 2024-13-45\ninit_from: 🚗.ckpt\n"
    text += "trainer: {max_epochs: 0100, callbacks: [LearningRateMonitor]}"
    settings = settings_of(text, "--data.root=~/dé jà: [x] #1", "--out=run #2")
    expected = {"trainer.max_epochs": 100, "group": "2024-13-45", "model.encoder.members": 1}
    expected |= {"data.root": "/users/zoé/dé jà: [x] #1", "out": "run #2", "init_from": "🚗.ckpt"}
    assert {name: settings[name] for name in expected} == expected


def test_only_the_command_line_goes_online():
    assert not settings_of("online: true")["online"]
    assert settings_of("", "--online")["online"]


def test_a_run_notices_changed_files_and_follows_moved_ones(tmp_path):
    root, out = toy_folder(tmp_path / "data"), tmp_path / "run"
    (root / "val_pairs.csv").write_text("a,b,same\n1000,1003,1\n1000,1015,0\n")
    metrics = fit("fast_small", root, out, *SHORT)
    root = root.rename("déplacé")
    assert fit("fast_small", root, out, *SHORT) == metrics
    testing = ["test", "run/last.ckpt", f"--data.root={root}", "--out=tested", *SHORT[1:]]
    run(testing)
    tuning = "fast_small", root, tmp_path / "tuned", *SHORT, "--init-from=first.ckpt"
    shutil.copy(out / "last.ckpt", "first.ckpt")
    fit(*tuning)
    shutil.copy("tuned/last.ckpt", "first.ckpt")
    with pytest.raises(InputError, match="--init-from checkpoint differs"):
        fit(*tuning)
    write_rows(root / "train.parquet", toy_rows(seed=5))
    with pytest.raises(InputError, match="training data differs"):
        fit("fast_small", root, out, *SHORT)
    (root / "val_pairs.csv").write_text("a,b,same\n1000,1006,1\n1000,1015,0\n")
    with pytest.raises(InputError, match="evaluation data differs"):
        run(testing)


def test_a_runs_own_file_resumes_that_run_and_a_base_does_not(tmp_path):
    run(["fit", "--config=fast_small", f"--data.root={toy_folder(tmp_path / 'data')}", *QUIET, *SHORT])
    (out,) = Path("runs").iterdir()
    (out / "metrics.json").unlink()
    run(["fit", f"--config={out}/config.yaml"])
    assert list(Path("runs").iterdir()) == [out] and run_folder.is_finished(out)
    assert run_folder.read_facts(out)["preset"] == "fast_small"
    Path("next.yaml").write_text(f"base: {out}/config.yaml")
    assert resolve(["--config=next.yaml"])["out"] is None

    (out / "wandb").symlink_to(tmp_path / "data")
    with pytest.raises(InputError, match="leads out of"):
        run(["fit", f"--config={out}/config.yaml"])


def test_a_run_cut_short_by_the_clock_says_so(tmp_path):
    fit(
        "fast_small",
        toy_folder(tmp_path / "data"),
        tmp_path / "run",
        *SHORT,
        "--trainer.max_time=00:00:00:00",
    )
    assert "before its schedule's end" in run_folder.read_facts(tmp_path / "run")["notes"][-1]


def test_the_disk_may_fill_at_every_write_in_turn(tmp_path, monkeypatch):
    root, out, failed = toy_folder(tmp_path / "data"), tmp_path / "run", set()
    expected = fit("fast_small", root, tmp_path / "whole", *SHORT)

    def sync(descriptor):
        name = Path(f"/proc/self/fd/{descriptor}").readlink().name.rsplit(".", 2)[0][1:]
        if (write := (name, (out / name).exists() and name == "run.json")) not in failed:
            failed.add(write)
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", sync)
    while not run_folder.is_finished(out):
        try:
            assert fit("fast_small", root, out, *SHORT) == expected
        except OSError as error:
            assert error.errno == errno.ENOSPC and not run_folder.is_finished(out)
    assert {name for name, _ in failed} == {path.name for path in (tmp_path / "whole").glob("[!.]*")}
    assert_same_weights(out, tmp_path / "whole")


def test_help_and_mistakes_do_not_wait_for_torch():
    code = """
import contextlib, sys
from reid_lightning import cli
for line in ("--help", "help", "", "fti", "sweep --help", "report --help"):
    with contextlib.suppress(SystemExit, cli.InputError):
        cli.run(line.split())
sys.exit("torch" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.count("usage: reid COMMAND") == 3


def test_the_dashboards_name_their_extra(monkeypatch):
    name = "reid_lightning.training.wandb_dashboards"
    for loaded in [each for each in sys.modules if each.startswith((name, "wandb_workspaces"))]:
        monkeypatch.delitem(sys.modules, loaded)
    monkeypatch.setitem(sys.modules, "wandb_workspaces", None)
    with pytest.raises(SystemExit, match=r"pip install 'reid-lightning\[dashboard\]'"):
        __import__(name)


@pytest.mark.parametrize(
    ("text", "options", "length"),
    [
        ("", [], (50, -1)),
        ("", ["--trainer.max_steps", "2000"], (-1, 2000)),
        ("", ["--trainer.max_steps=2000", "--trainer.max_epochs=3"], (3, 2000)),
        ("", ["--trainer.max_steps=-1"], (50, -1)),
        ("trainer: {max_steps: 9}", [], (-1, 9)),
        ("trainer: {max_steps: 9}", ["--trainer.max_epochs=70"], (70, -1)),
        ("", ['--config={"trainer.max_epochs": 7}', "--trainer.max_steps=9"], (7, 9)),  # as in a sweep
        ("", ['--config={"trainer.max_epochs": 7}', "--config=cap.yaml"], (7, 9)),
    ],
)
def test_a_length_replaces_that_of_the_preset(text, options, length):
    Path("cap.yaml").write_text("trainer: {max_steps: 9}")
    settings = settings_of(text, *options)
    assert (settings["trainer.max_epochs"], settings["trainer.max_steps"]) == length


WAYMO_WITH_FAST = {"data.class_path": "data_modules.WaymoDataModule", "data.batch_size": 32}
WAYMO_WITH_FAST |= {"data.sampler": "in_batch", "data.augmentation.mirror": True}


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("", ["--data", "WaymoDataModule"], WAYMO_WITH_FAST),
        ("", ["--data.class_path=data_modules.WaymoDataModule"], WAYMO_WITH_FAST),
        ("", ["--data={class_path: WaymoDataModule}"], WAYMO_WITH_FAST),
        ("", ["--data=waymo.yaml"], WAYMO_WITH_FAST | {"data.signs": True}),
        ("data: WaymoDataModule", [], WAYMO_WITH_FAST),
        ("data: {class_path: WaymoDataModule, init_args: {signs: true}}", [], WAYMO_WITH_FAST),
        ("variant: {data.class_path: WaymoDataModule}", [], WAYMO_WITH_FAST),
        ("", ["--model=HDMLTask"], {"model.optimiser": "muon", "model.encoder.members": 1}),
        ("model.encoder.points: 48", ["--model.encoder=PointNet"], {"model.encoder.points": 48}),
        ("model.head.hidden: 24", ["--model.head", "SymmetricMLP"], {"model.head.hidden": 24}),
        ("", ["--config=fusion", "--model.encoder=FastEncoder"], {"model.encoder.points": 256}),
        ("", ["--data.root=FastEncoder"], {"data.root": "FastEncoder"}),
    ],
)
def test_changing_a_class_keeps_the_settings_that_it_accepts(text, options, expected):
    Path("waymo.yaml").write_text("{class_path: WaymoDataModule, init_args: {signs: true}}")
    settings = settings_of(text, *options)
    assert {name: settings[name] for name in expected} == expected
