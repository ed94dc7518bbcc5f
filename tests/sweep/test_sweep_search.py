"""Draws, early stopping and the sharing out of a machine."""

import os

import numpy as np
import pytest
from lightning.fabric.plugins.environments import SLURMEnvironment
from scipy import stats

import sweeps
from reid_lightning.sweep import slots
from reid_lightning.sweep.definition import read_sweep
from reid_lightning.sweep.search import Search
from reid_lightning.sweep.slots import Slot, share_out
from tests.sweep.harness import write_sweep

DISTRIBUTIONS = {
    "whole": {"min": 2, "max": 5},
    "real": {"min": -1.0, "max": 3.0},
    "listed": {"values": [1, 2, 7]},
    "weighted": {"values": [1, 2, 7], "probabilities": [0.1, 0.7, 0.2]},
    "log": {"distribution": "log_uniform", "min": -6, "max": -1},
    "log_values": {"distribution": "log_uniform_values", "min": 1e-4, "max": 0.1},
    "inverse": {"distribution": "inv_log_uniform", "min": 1, "max": 4},
    "inverse_values": {"distribution": "inv_log_uniform_values", "min": 0.01, "max": 0.5},
    "steps": {"distribution": "q_uniform", "min": 8, "max": 64, "q": 8},
    "log_steps": {"distribution": "q_log_uniform_values", "min": 8, "max": 256, "q": 8},
    "normal": {"distribution": "normal", "mu": 3, "sigma": 2},
    "log_normal": {"distribution": "log_normal", "mu": 1, "sigma": 0.5},
    "normal_steps": {"distribution": "q_normal", "mu": 3, "sigma": 2, "q": 0.5},
    "beta": {"distribution": "beta", "a": 2, "b": 5},
}


def test_random_draws_follow_the_same_distributions_as_wandbs(tmp_path):
    sweep = read_sweep(write_sweep(tmp_path, DISTRIBUTIONS, method="random", run_cap=400))
    ours = [trial.settings for trial in Search(sweep).draw_all([])]
    np.random.seed(0)  # noqa: NPY002 (W&B draws from the global generator)
    theirs = sweeps.next_runs(sweep.content, [], n=400)
    for name in DISTRIBUTIONS:
        samples = [each[name] for each in ours], [run.config[name]["value"] for run in theirs]
        assert stats.ks_2samp(*samples, method="asymp").pvalue > 1e-3, name
    assert all(type(each["steps"]) is int for each in ours)


def test_a_small_space_ends_without_repeats(tmp_path):
    sweep = read_sweep(write_sweep(tmp_path, {"x": {"values": [1, 2, 3]}}, method="random", run_cap=10))
    assert sorted(trial.settings["x"] for trial in Search(sweep).draw_all([])) == [1, 2, 3]


@pytest.mark.parametrize(("goal", "sign"), [("maximize", -1), ("minimize", 1)])
def test_a_bayesian_search_closes_in_across_restarts(tmp_path, goal, sign):
    keys = {"method": "bayes", "run_cap": 30, "metric": {"name": "score", "goal": goal}}
    sweep, trials = read_sweep(write_sweep(tmp_path, {"x": {"min": 0.0, "max": 1.0}}, **keys)), []
    while trial := (search := Search(sweep, tmp_path / "journal")).draw(trials):
        trial.state = "finished"
        search.tell(trial, sign * abs(trial.settings["x"] - 0.3))
        trials.append(trial)
    assert len(trials) == 30
    assert np.median([abs(trial.settings["x"] - 0.3) for trial in trials[15:]]) < 0.1  # 0.25 by chance


@pytest.mark.parametrize(
    ("gpus", "trials", "parallel", "each", "expected"),
    [
        ("", 9, None, None, [Slot(1)] * 8),
        ("", 2, None, None, [Slot(4)] * 2),
        ("", 9, 3, None, [Slot(2)] * 3),
        ("46", 9, None, None, [Slot(4, ("4",)), Slot(4, ("6",))]),
        ("46", 9, 3, None, [Slot(2, ("4",)), Slot(2, ("6",)), Slot(2, ("4",))]),
        ("01234", 9, None, 2, [Slot(2, ("0", "1")), Slot(2, ("2", "3"))]),
        ("01", 1, None, 0, [Slot(8)]),
    ],
)
def test_eight_cores_and_the_gpus_are_shared_out(gpus, trials, parallel, each, expected):
    assert share_out(8, list(gpus), trials, parallel, each) == expected


@pytest.mark.parametrize(("quota", "cores"), [("150000 100000", 2), ("max 100000", 64), (None, 64)])
def test_a_containers_quota_limits_the_cores(tmp_path, monkeypatch, quota, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    if quota:
        (tmp_path / "cpu.max").write_text(quota)
    assert slots.usable_cores(tmp_path / "cpu.max") == cores


def test_the_users_thread_limit_holds(monkeypatch):
    monkeypatch.setattr(slots, "usable_cores", lambda: 16)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert slots.machine_slots(2, None, 0) == [Slot(3)] * 2


def test_a_trial_inside_a_slurm_job_starts_its_own_ranks_on_its_own_gpus(monkeypatch):
    monkeypatch.setattr(os, "environ", {"SLURM_NTASKS": "1", "SLURM_JOB_NAME": "reid-sweep"})
    assert SLURMEnvironment.detect()
    monkeypatch.setattr(os, "environ", Slot(2, ("4", "6")).environment())
    assert not SLURMEnvironment.detect()
    assert (os.environ["CUDA_VISIBLE_DEVICES"], os.environ["OMP_NUM_THREADS"]) == ("4,6", "2")
