"""The three things that `reid sweep` does with a plan: preview it, hand it to W&B, or run it."""

import logging
import os
from pathlib import Path

from data_modules.errors import InputError
from data_modules.files import NO_ROOM
from reid_lightning.sweep import checks, cost, hosted, results
from reid_lightning.sweep.folder import RESULTS, SweepFolder
from reid_lightning.sweep.plan import Plan
from reid_lightning.sweep.runner import Worker
from reid_lightning.sweep.search import Search
from reid_lightning.sweep.slots import machine_slots

logger = logging.getLogger(__name__)


def preview(plan: Plan, out: Path, parallel: int | None, gpus_per_trial: int | None) -> None:
    """List the trials and their cost. Writes nothing."""
    trials = SweepFolder(out, plan).plan_trials(Search(plan.sweep))
    checks.check(plan, trials)
    left = sum(trial.state not in ("finished", "stopped") for trial in trials)
    print(cost.estimate(plan, trials, machine_slots(left, parallel, gpus_per_trial)))
    print(f"Nothing was trained. The sweep's folder is {out}.")


def hand_over(plan: Plan, out: Path, parallel: int | None, gpus_per_trial: int | None) -> None:
    trials = Search(plan.sweep).draw_all([])
    slots = machine_slots(len(trials), parallel, gpus_per_trial)
    checks.check(plan, trials)
    hosted.run(plan, out, slots)


def run(plan: Plan, out: Path, parallel: int | None, gpus_per_trial: int | None) -> None:
    folder = SweepFolder(out, plan)
    trials = folder.plan_trials(Search(plan.sweep))
    if off_grid := [trial for trial in folder.find_off_grid_trials() if folder.run(trial).exists()]:
        logger.info(
            f"{len(off_grid)} stored trial(s), such as {off_grid[0].name}, are not on the current grid. "
            "They are kept, and ranked under their own settings."
        )
    left = 0 if folder.has_reached_target() else len(trials) - folder.count("finished", "stopped")
    slots = machine_slots(left, parallel, gpus_per_trial)
    if left > 0:
        checks.check(plan, trials)
        logger.info(
            f"{left} of {len(trials)} trials to run in {out}, {len(slots)} at a time ({slots[0]} each)."
        )
    Worker(folder, slots).run()
    conclude(folder)


def conclude(folder: SweepFolder) -> None:
    print(f"\n{results.summary(folder.rows(), folder.sweep)}\n")
    if folder.plan.smoke:
        print(
            "This was a smoke run: a few steps on simulated data. Its figures say nothing about the models."
        )
    for trial in folder.trials:
        if trial.state == "failed":
            print(f"{trial.name} failed: {trial.error} See {folder.log(trial)}")
    if failed := folder.count("failed"):
        print(f"{failed} of {len(folder.trials)} trials failed. The same command tries them again.")
    folder.refresh()
    print(f"Results: {folder.path / RESULTS}", flush=True)
    if any(os.strerror(code) in (trial.error or "") for trial in folder.trials for code in NO_ROOM):
        raise InputError("The disk was full, so results are missing. Make room, and run it again.")
    if reached_target := folder.has_reached_target():
        print(f"A trial reached `metric.target` ({folder.sweep.target}), so no further trial starts.")
    if left := folder.count("running") if reached_target else folder.count("running", "waiting"):
        print(f"Other workers still have {left} of the trials. The last to end writes the report.")
    elif not folder.count("finished"):
        raise InputError("No trial finished. Remove the causes above, and run it again.")
    else:
        from reid_lightning import report  # slow to import

        print(f"Report: {report.write_report(folder.path)}")
