"""One worker: takes trials from the sweep's folder and runs them side by side."""

import signal
import sys
import time
from contextlib import suppress
from dataclasses import dataclass

from data_modules.errors import InputError, unknown_name
from reid_lightning.sweep import results
from reid_lightning.sweep.folder import SweepFolder
from reid_lightning.sweep.process import TrialProcess
from reid_lightning.sweep.search import Trial
from reid_lightning.sweep.slots import Slot
from reid_lightning.sweep.status import Status

FIT = [sys.executable, "-m", "reid_lightning", "fit"]
_POLL_S = 0.2
_ENDED = ("finished", "failed", "stopped")


@dataclass
class _Job:
    trial: Trial
    process: TrialProcess
    validations: int = 0  # those that Hyperband has seen


class Worker:
    def __init__(self, folder: SweepFolder, slots: list[Slot]) -> None:
        self.folder, self.sweep, self._status = folder, folder.sweep, Status()
        self._free, self._jobs = list(slots), list[_Job]()

    def run(self) -> None:
        """Returns when no trial is left to take. Other workers may still be running theirs."""
        self.folder.join()
        previous = signal.signal(signal.SIGTERM, signal.default_int_handler)  # how schedulers pre-empt
        try:
            self._fill()
            while self._jobs:
                time.sleep(_POLL_S)
                if [job for job in list(self._jobs) if self._tend(job)]:
                    self._fill()
                self._show()
        finally:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a second one must not cut this short
            self._status.clear()
            for job in self._jobs:
                job.process.signal(signal.SIGTERM)
            for job in self._jobs:
                job.process.end()
                # On a full disk, the next worker finds the trial abandoned and does this.
                with job.process.log, suppress(OSError):
                    self.folder.release(job.trial, job.process.log)
            signal.signal(signal.SIGTERM, previous)

    def _fill(self) -> None:
        while self._free and (taken := self.folder.take()):
            trial, log = taken
            try:
                command = [*FIT, *self.folder.plan.arguments(trial), f"--out={self.folder.run(trial)}"]
            except InputError as error:
                self._announce(self.folder.release(trial, log, str(error)))
                continue
            self._jobs.append(_Job(trial, TrialProcess(command, self._free.pop(0), log)))

    def _tend(self, job: _Job) -> bool:
        """Whether the job has ended, by itself or by Hyperband."""
        ended = job.process.has_ended()
        if not (ended or self._lags(job)):
            return False
        job.process.end()
        error = job.process.cause() if ended else None
        self._jobs.remove(job)
        with job.process.log:
            trial = self.folder.release(job.trial, job.process.log, error, stopped=not ended)
        self._free.append(job.process.slot)
        self._announce(trial)
        return True

    def _lags(self, job: _Job) -> bool:
        if self.sweep.hyperband is None:
            return False
        curve = results.curve(self.folder.run(job.trial), self.sweep.metric)
        if len(curve) <= job.validations:
            return False
        job.validations = len(curve)
        stage, percent = job.process.progress()
        # One that has done all its training has nothing left to save.
        return self.folder.should_stop(job.trial, curve) and stage != "evaluating" and percent < 100

    def _announce(self, trial: Trial) -> None:
        row, metric = self.folder.row(trial), self.sweep.metric
        if trial.state == "failed":
            news = f"failed: {trial.error} See {self.folder.log(trial)}"
        elif trial.state == "stopped":
            news = "was stopped early by Hyperband"
        elif metric in row.metrics:
            news = f"finished: {metric} {row.metrics[metric]:.4f}{' (simulated)' if row.simulated else ''}"
        else:
            news = f"finished without {metric}"
        if (
            self.sweep.hyperband
            and metric in row.metrics
            and not results.curve(self.folder.run(trial), metric)
        ):
            news += f"; its history.csv has no {metric}, so Hyperband could not compare it"
        self._status.say(f"{trial.name} {news}")
        if trial.state == "finished" and not any(metric in each.metrics for each in self.folder.rows()):
            raise unknown_name("metric", metric, row.metrics)

    def _show(self) -> None:
        stages = ("{} {} {}%".format(job.trial.name[:30], *job.process.progress()) for job in self._jobs)
        total = max(self.sweep.size, len(self.folder.trials))
        self._status.show("; ".join([f"{self.folder.count(*_ENDED)}/{total} trials ended", *stages]))
