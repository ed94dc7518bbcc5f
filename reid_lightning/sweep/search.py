"""Which trial comes next, and which is stopped early. Optuna keeps both in a journal file."""

import math
import os
import re
from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import optuna
from optuna.storages.journal import JournalFileBackend, JournalStorage
from optuna.trial import TrialState

from reid_lightning.sweep.definition import MAX_TRIALS, Sweep

State = Literal["finished", "failed", "stopped", "running", "waiting"]
_REDRAWS = 50  # so many repeats in a row mean that a small space is used up
_RANDOM_TRIALS = 8  # before a Bayesian search trusts its model


@dataclass
class Trial:
    name: str  # of its run folder
    parameters: dict[str, Any]  # those that vary, as table cells
    settings: dict[str, Any]  # for `reid fit --config`
    number: int  # in the journal
    state: State = "waiting"
    error: str | None = None


def safe_name(text: str) -> str:
    return re.sub(r"[^\w.]+", "-", text).encode()[:80].decode(errors="ignore").strip("-.")


def cell(value: Any) -> str:
    """A parameter's value as YAML spells it, with floats kept short."""
    if isinstance(value, float):
        return f"{value:.4g}"
    return {"None": "null", "True": "true", "False": "false"}.get(str(value), str(value))


def _trial_name(earlier: list[Trial], parameters: dict[str, Any]) -> str:
    # Numbers have gaps where trials were dropped from a grid.
    last_number = earlier[-1].name.partition("-")[0] if earlier else ""
    parts = [f"{max(len(earlier), int(last_number) if last_number.isdecimal() else 0) + 1:02}"]
    for name, value in parameters.items():
        short = "seed" if name == "seed_everything" else name.rpartition(".")[2]
        parts.append(cell(value) if isinstance(value, str) else f"{short}_{cell(value)}")
    return safe_name("-".join(parts))


class _HeldLock:
    """The sweep folder's lock covers the journal. Optuna's own would outlive a killed process."""

    def acquire(self) -> bool:
        return True

    def release(self) -> None:
        pass


def mend_journal(journal: Path) -> None:
    """Drop the half line that any worker's kill or full disk can leave, before another is added to it."""
    if journal.exists() and not (content := journal.read_bytes()).endswith(b"\n"):
        os.truncate(journal, content.rfind(b"\n") + 1)


class Search:
    """Use it under the sweep folder's lock. Without a `journal`, nothing is kept."""

    def __init__(self, sweep: Sweep, journal: Path | None = None) -> None:
        optuna.logging.set_verbosity(optuna.logging.WARNING)
        self.sweep, self.used_up = sweep, False
        self._remaining_grid = deque(sweep.grid() if sweep.method == "grid" else ())
        self._storage: optuna.storages.BaseStorage = optuna.storages.InMemoryStorage()
        if journal is not None:
            self._storage = JournalStorage(JournalFileBackend(str(journal), _HeldLock()))  # type: ignore[arg-type]
        self._study = optuna.create_study(
            storage=self._storage,
            study_name="sweep",
            direction="maximize",
            load_if_exists=True,
        )

    def draw(self, earlier: list[Trial]) -> Trial | None:
        """A trial unlike the `earlier` ones, or None when there are no more."""
        if self.sweep.method == "grid":
            return self._draw_grid_point(earlier)
        if len(earlier) >= self.sweep.size or self.used_up:
            return None
        for attempt in range(_REDRAWS):
            self._study.sampler = self._sampler(attempt == 0, len(earlier) + attempt * MAX_TRIALS)
            asked = self._study.ask()
            values = {parameter.name: parameter.draw(asked) for parameter in self.sweep.parameters}
            if self._is_new(values, earlier):
                return self._make_trial(values, earlier, asked.number)
            self._study.tell(asked, state=TrialState.FAIL)
        self.used_up = True
        return None

    def _draw_grid_point(self, earlier: list[Trial]) -> Trial | None:
        """Trials are matched by settings, not by index: `earlier` may come from another grid or `run_cap`."""
        while self._remaining_grid:
            if self._is_new(self._remaining_grid[0], earlier):
                return self._make_trial(self._remaining_grid[0], earlier, self._study.ask().number)
            self._remaining_grid.popleft()
        return None

    def _is_new(self, values: dict[str, Any], earlier: list[Trial]) -> bool:
        settings = self.sweep.settings(values)
        return all(settings != trial.settings for trial in reversed(earlier))

    def _make_trial(self, values: dict[str, Any], earlier: list[Trial], number: int) -> Trial:
        shown = self.sweep.shown(values)
        return Trial(_trial_name(earlier, shown), shown, self.sweep.settings(values), number)

    def draw_all(self, earlier: list[Trial]) -> list[Trial]:
        trials = list(earlier)
        while (trial := self.draw(trials)) is not None:
            trials.append(trial)
        return trials

    def _sampler(self, informed: bool, seed: int) -> optuna.samplers.BaseSampler:
        """The seed must not depend on the journal, which may hold draws that a crash kept from being used."""
        if self.sweep.method == "bayes" and informed:
            return optuna.samplers.TPESampler(seed=seed, n_startup_trials=_RANDOM_TRIALS)
        return optuna.samplers.RandomSampler(seed)

    def should_stop(self, trial: Trial, curve: list[float]) -> bool:
        """Whether Hyperband stops a trial whose validations have given `curve` so far."""
        hyperband, frozen = self.sweep.hyperband, self._study.get_trials(deepcopy=False)[trial.number]
        if hyperband is None or frozen.state.is_finished():
            return False
        study_id = self._storage.get_study_id_from_name(self._study.study_name)
        trial_id = self._storage.get_trial_id_from_study_id_trial_number(study_id, trial.number)
        for step in range((frozen.last_step or 0) + 1, len(curve) + 1):
            self._storage.set_trial_intermediate_value(trial_id, step, self.sweep.sign * curve[step - 1])
        curves = [
            [value for _, value in sorted(each.intermediate_values.items()) if math.isfinite(value)]
            for each in self._study.get_trials(deepcopy=False)
        ]
        return hyperband.should_stop(curves[trial.number], curves)

    def tell(self, trial: Trial, value: float | None) -> None:
        """Record how a trial ended. A failed one stays open, since a rerun retries it."""
        if trial.state == "stopped":
            self._study.tell(trial.number, state=TrialState.PRUNED, skip_if_finished=True)
        elif trial.state == "finished" and value is not None:
            self._study.tell(trial.number, self.sweep.sign * value, skip_if_finished=True)
