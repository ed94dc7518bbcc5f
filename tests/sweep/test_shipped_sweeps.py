"""Every file in sweeps/, and the cost estimate."""

import json
import socket
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml

import sweeps
from reid_lightning import cli, presets
from reid_lightning.sweep import cost
from reid_lightning.sweep.definition import read_sweep
from reid_lightning.sweep.plan import Plan
from reid_lightning.sweep.search import Search
from reid_lightning.sweep.shrink import overriding, resolve
from reid_lightning.training.settings import FitSettings
from tests.reference.toys import toy_folder
from tests.sweep.harness import sweep, write_sweep

each_sweep = pytest.mark.parametrize("name", presets.shipped("sweep"))


@pytest.fixture(autouse=True)
def no_network(monkeypatch):
    def refuse(*arguments, **_):
        pytest.fail(f"It tried to reach the network: {arguments}")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)


@each_sweep
def test_wandb_accepts_the_file_and_would_run_the_same_grid(name):
    content = yaml.safe_load(presets.shipped("sweep")[name].read_text())
    assert sweeps.config.schema_violations_from_proposed_config(content) == []
    if content["method"] == "grid":
        theirs = [run for run in sweeps.next_runs(content, [], n=2000) if run is not None]
        theirs = [{key: each["value"] for key, each in run.config.items()} for run in theirs]
        ours = [trial.settings for trial in Search(read_sweep(name)).draw_all([])]
        assert len(ours) == len(theirs) and all(settings in ours for settings in theirs)


@each_sweep
def test_every_trial_resolves_to_its_own_settings(name, monkeypatch):
    monkeypatch.setenv("VAL_DATA", "other")
    plan = Plan(read_sweep(name))
    trials = Search(plan.sweep).draw_all([])
    # Parsing takes a while, so trials that differ in nothing but the seed are parsed once.
    recipes = {json.dumps(trial.settings | {"seed_everything": 0}): trial for trial in trials}.values()
    resolved = [resolve(plan.arguments(trial)) for trial in recipes]
    assert len({repr(settings | {"seed_everything": 0}) for settings in resolved}) == len(resolved)
    if plan.sweep.method == "grid":
        for trial, settings in zip(recipes, resolved, strict=True):
            parsed = FitSettings(plan.arguments(trial) + overriding(settings, {"pretrained": False}), False)
            with torch.device("meta"):  # constructors check ranges, and need no weights for that
                parsed.parser.instantiate(parsed.config)


@each_sweep
def test_a_smoke_trial_gives_the_sweeps_metric(name):
    plan = Plan(replace(read_sweep(name), size=1), smoke=True)
    [trial] = Search(plan.sweep).draw_all([])
    cli.run(["fit", *plan.arguments(trial), "--wandb=false", "--out=run"])
    assert plan.sweep.metric in json.loads(Path("run/metrics.json").read_text())
    facts = json.loads(Path("run/run.json").read_text())
    assert facts["simulated"] and facts["steps"] == 2
    Path("run/last.ckpt").unlink()  # some are large


@pytest.mark.parametrize(
    ("name", "epochs"),
    [("scaling_epochs_waymo", [400, 800, 1600, 3200]), ("scaling_epochs_nuscenes", [500, 1000, 2000, 4000])],
)
def test_scaling_has_the_papers_lengths(name, epochs):
    assert [values["trainer.max_epochs"] for values in read_sweep(name).grid()] == epochs


@pytest.mark.parametrize(
    "limit", ["--trainer.min_epochs=1", "--trainer.max_steps=4", "--trainer.accumulate_grad_batches=2"]
)
def test_a_dry_run_counts_the_steps_of_the_real_run_and_writes_nothing(tmp_path, capsys, monkeypatch, limit):
    timed = cost._batch_seconds
    monkeypatch.setattr(cost, "_batch_seconds", lambda *arguments: 10.0 * (timed(*arguments) > 0))
    options = [f"--data.root={toy_folder(tmp_path / 'data')}", "--data.batch_size=4", limit]
    file = write_sweep(tmp_path, {"trainer.max_epochs": {"values": [2, 20]}})
    sweep(file, *options, "--dry-run")
    assert {path.name for path in tmp_path.iterdir()} == {"data", "study.yaml"}
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    cli.run(["fit", "--config=fast", *options, "--trainer.max_epochs=2", "--wandb=false", "--out=run"])
    steps = json.loads(Path("run/run.json").read_text())["steps"]
    batches = 4 if "max_steps" in limit else 2 * 12 // 4
    assert ["01-max_epochs_2", str(steps), str(10 * batches), "s"] in lines
