"""What `--online` hands to W&B, and what the SLURM scripts hand to SLURM. Stand-ins take their place."""

import inspect
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from wandb import wandb_agent
from wandb.sdk.launch.sweeps.utils import create_sweep_command, create_sweep_command_args

import sweeps
from data_modules.errors import InputError
from reid_lightning import presets
from reid_lightning.sweep import hosted
from reid_lightning.sweep.definition import read_sweep
from reid_lightning.sweep.plan import Plan
from reid_lightning.sweep.shrink import resolve
from tests.sweep.harness import sweep, variants, wait_for, write_sweep

pytestmark = pytest.mark.usefixtures("unchecked")
SLURM = Path(__file__).parents[2] / "slurm"
PRETEND_WANDB = r"""
import json, os, sys
with open("calls", "a") as file:
    file.write(json.dumps([*sys.argv[1:], os.environ["WANDB_MODE"], os.environ["PATH"].split(":")[0]]) + "\n")
if os.environ.get("FAILS") == sys.argv[1]:
    sys.exit(1)
if sys.argv[1] == "agent":
    print(os.environ.get("AGENT_OUTPUT", ""), file=sys.stderr)
print("wandb: Run sweep agent with: \x1b[33mwandb agent 'team/my project/abc123'\x1b[0m", file=sys.stderr)
"""


@pytest.fixture
def calls(monkeypatch):
    monkeypatch.setattr(hosted, "WANDB", [sys.executable, "-S", "-c", PRETEND_WANDB])
    Path("calls").touch()
    return lambda: [json.loads(line) for line in Path("calls").read_text().splitlines()]


def test_the_sweep_is_created_once_and_each_slot_gets_an_agent(tmp_path, calls):
    file = write_sweep(tmp_path, variants(a=0.1, b=0.2))
    for _ in range(2):
        sweep(file, "--online", "--out", "out", "--parallel", 2)
    created, *agents = calls()
    assert created[:3] == ["sweep", str(tmp_path / "out" / hosted.FILE), "online"]
    assert agents == [["agent", "team/my project/abc123", "online", str(Path(sys.executable).parent)]] * 4
    with pytest.raises(InputError, match="holds a different sweep"):
        sweep(write_sweep(tmp_path, variants(a=0.3)), "--online", "--out", "out")


@pytest.mark.parametrize("command", ["sweep", "agent"])
def test_a_failure_of_wandb_is_an_error(tmp_path, calls, monkeypatch, command):
    monkeypatch.setenv("FAILS", command)
    with pytest.raises(InputError, match=f"`wandb {command}`"):
        sweep(write_sweep(tmp_path, variants(a=0.1)), "--online")


TRIAL_START = "Agent starting run with config:"


@pytest.mark.parametrize(
    ("template", "counts"),
    [
        ("Detected %i failed runs in the first %i seconds, shutting down.", (3, 60)),
        ("Detected %i failed runs in a row, shutting down.", (5,)),
    ],
)
def test_agent_shutdown_with_status_zero_is_an_error(tmp_path, calls, monkeypatch, capsys, template, counts):
    assert template in inspect.getsource(wandb_agent)
    monkeypatch.setenv("AGENT_OUTPUT", f"Training: 5%\r2025-01-01 - wandb - ERROR - {template % counts}")
    with pytest.raises(InputError, match=f"`wandb agent` failed: {template % counts}"):
        sweep(write_sweep(tmp_path, variants(a=0.1)), "--online")
    assert "Training: 5%\r2025" in capsys.readouterr().err


def test_hosted_sweep_fails_if_every_trial_fails(tmp_path, calls, monkeypatch):
    assert TRIAL_START in inspect.getsource(wandb_agent)
    arguments = write_sweep(tmp_path, variants(a=0.1)), "--online"
    monkeypatch.setenv("AGENT_OUTPUT", f"{TRIAL_START}\nerror: No data.\n{TRIAL_START}\nResults:")
    sweep(*arguments)
    monkeypatch.setenv("AGENT_OUTPUT", f"{TRIAL_START}\nerror: No data.\n" * 2)
    with pytest.raises(InputError, match=r"All 2 trial.*No data"):
        sweep(*arguments)


def test_hosted_file_keeps_metric_keys_and_group(tmp_path, calls):
    metric = {"name": "val/accuracy", "goal": "maximize", "target": 0.9, "impute": "latest"}
    arguments = write_sweep(tmp_path, variants(a=0.1), metric=metric), "--online", "--out=out"
    with pytest.raises(InputError, match="Remove --wandb false"):
        sweep(*arguments, "--wandb=false")
    sweep(*arguments, "--group=mine")
    content = yaml.safe_load(Path("out", hosted.FILE).read_text())
    assert content["metric"] == metric
    assert [part for part in content["command"] if part.startswith("--group")] == ["--group=mine"]


def test_hosted_sweep_keeps_an_input_file_named_like_its_output(tmp_path, calls):
    path = Path(write_sweep(tmp_path, variants(a=0.1), name=Path(hosted.FILE).stem))
    original = path.read_bytes()
    with pytest.raises(InputError, match="not overwritten"):
        sweep(path, "--online", "--out", tmp_path)
    assert path.read_bytes() == original and not calls()


def test_hosted_sweep_creation_can_be_retried_with_other_settings(tmp_path, calls, monkeypatch):
    monkeypatch.setenv("FAILS", "sweep")
    with pytest.raises(InputError, match="made no sweep"):
        sweep(write_sweep(tmp_path, variants(a=0.1)), "--online", "--out=out")
    monkeypatch.delenv("FAILS")
    sweep(write_sweep(tmp_path, variants(a=0.2)), "--online", "--out=out")
    assert calls()[-1][0] == "agent"


def test_nothing_goes_online_unless_the_command_line_asks(tmp_path, calls, starts):
    file = write_sweep(tmp_path, variants(a=0.1), command=["reid", "fit", "--online", "${args}"])
    sweep(file)
    assert starts() and not calls()
    assert [option for option, _ in read_sweep(file).options] == ["--config"]


@pytest.mark.parametrize("name", presets.shipped("sweep"))
def test_wandb_accepts_what_it_is_handed(name, monkeypatch):
    monkeypatch.setenv("VAL_DATA", "other")
    content = hosted.hosted_file(Plan(read_sweep(name)))
    assert sweeps.config.schema_violations_from_proposed_config(content) == []
    assert content["parameters"] == yaml.safe_load(presets.shipped("sweep")[name].read_text())["parameters"]


def test_an_agents_command_carries_the_trial_and_the_overrides(tmp_path, calls):
    parameters = variants(a=1e-5) | {"data.negatives": {"value": None}, "data.intensity": {"value": False}}
    sweep(write_sweep(tmp_path, parameters), "--online", "--out", "out", "--data.root", "my data")
    content = yaml.safe_load(Path(calls()[0][1]).read_text())
    macros = create_sweep_command_args({"args": sweeps.next_run(content, []).config})
    macros |= {"env": ["env"], "interpreter": ["python"], "program": [content["program"]]}
    command = []
    for part in create_sweep_command(content["command"]):  # as the agent fills it in
        command += macros[part[2:-1]] if part.startswith("${") else [part]
    assert command[:5] == ["env", "python", "-m", "reid_lightning", "fit"]
    expected = {"model.lr": 1e-5, "data.negatives": None, "data.intensity": False, "data.sampler": "in_batch"}
    expected |= {"data.root": str(tmp_path / "my data"), "online": True, "group": "study"}
    settings = resolve(command[5:])
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("script", "job", "start"),
    [
        ("sweep", "70_3", ["sweep"]),
        ("fit", "70", ["fit", "--trainer.num_nodes=2", "--trainer.devices=4"]),
    ],
)
def test_a_slurm_job_passes_its_arguments_on_and_requeues_itself(tmp_path, script, job, start):
    for name, text in {
        "reid": 'printf "%s\\n" "$@" > .arguments; mv .arguments arguments\n'
        "until [ -e go ]; do sleep 0.05; done; exit 3",
        "srun": 'while [ "${1#--}" != "$1" ]; do shift; done; exec "$@"',
        "scontrol": 'echo "$@" > requeued',
    }.items():
        Path(name).write_text(f"#!/bin/sh\n{text}\n")
        Path(name).chmod(0o755)
    numbers = {"JOB_ID": 70, "CPUS_PER_TASK": 4, "JOB_NUM_NODES": 2, "NTASKS_PER_NODE": 4}
    numbers |= {"ARRAY_JOB_ID": 70, "ARRAY_TASK_ID": 3} if script == "sweep" else {}
    environment = {f"SLURM_{name}": str(number) for name, number in numbers.items()}
    environment |= {"PATH": f"{tmp_path}:{os.environ['PATH']}", "REID": "reid"}
    command = [shutil.which("bash"), SLURM / f"{script}.sbatch", "--data.root", "my data"]
    try:
        shell = subprocess.Popen(command, env=environment)
        wait_for(Path("arguments").exists)
        shell.send_signal(signal.SIGUSR1)
        shell.wait(300)
    finally:
        Path("go").touch()
    assert Path("arguments").read_text().splitlines() == [*start, "--data.root", "my data"]
    assert Path("requeued").read_text() == f"requeue {job}\n"
    assert subprocess.run(command, env=environment, check=False).returncode == 3
