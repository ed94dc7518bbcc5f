"""A sweep's folder, which is all that its workers share. Every lock dies with its holder."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from data_modules.errors import InputError
from data_modules.files import LOCK_NAME, read_json, require_unused, write_json
from data_modules.outputs import OutputConflictError, OutputSet
from reid_lightning import run_folder
from reid_lightning.confinement import refuse_links_out, trial_folder
from reid_lightning.run_folder import SWEEP_FORMAT_VERSION, SWEEP_INDEX
from reid_lightning.sweep import results
from reid_lightning.sweep.plan import Plan
from reid_lightning.sweep.search import Search, Trial, mend_journal
from reid_lightning.sweep.space import drop_unused_keys

RESULTS = "results.csv"
_JOURNAL = "search.journal"


def _migrate_identity(identity: dict[str, Any]) -> dict[str, Any]:
    """Drop the keys that version 1 accepted and W&B rejects, so that a corrected sweep file matches."""
    migrated = {**identity}
    method, early_terminate = identity["the method"], identity["early_terminate"]
    migrated["the parameters"] = [
        [name, drop_unused_keys(spec, method)] for name, spec in identity["the parameters"]
    ]
    if early_terminate and "s" not in early_terminate:
        migrated["early_terminate"] = {
            key: value for key, value in early_terminate.items() if key != "max_iter"
        }
    return migrated


class SweepFolder:
    def __init__(self, path: Path, plan: Plan) -> None:
        """Refuses a folder that holds anything but this sweep. Writes nothing."""
        self.path, self.plan, self.sweep = path, plan, plan.sweep
        self._identity = plan.identity
        self._search: Search | None = None
        self._finished: dict[str, tuple[int, results.Row]] = {}  # by trial, with the time that it finished
        require_unused(path, SWEEP_INDEX)
        refuse_links_out(path)
        self.trials = self._read()

    def run(self, trial: Trial) -> Path:
        return trial_folder(self.path, trial.name)

    def log(self, trial: Trial) -> Path:
        return self.path / "logs" / f"{trial.name}.log"

    def _read(self) -> list[Trial]:
        if not (self.path / SWEEP_INDEX).is_file():
            return []
        index = read_json(self.path / SWEEP_INDEX)
        if not (isinstance(index, dict) and "identity" in index):
            raise InputError(f"{self.path} holds other files. Choose a new or empty folder as --out.")
        try:
            if index["format_version"] > SWEEP_FORMAT_VERSION:
                raise InputError(f"{self.path} has a newer sweep format. Upgrade reid-lightning.")
            before, now = _migrate_identity(index["identity"]), self._identity
            trials = [Trial(**entry) for entry in index["trials"]]
            runs = [self.run(trial) for trial in trials]
        except (AttributeError, KeyError, TypeError) as error:
            raise InputError(f"{self.path / SWEEP_INDEX} is damaged ({error!r}). Copy it again.") from None
        if changed := [name for name in before | now if before.get(name) != now.get(name)]:
            raise InputError(
                f"{self.path} holds a different sweep: {changed[0]} changed. Choose another --out."
            )
        for trial, run in zip(trials, runs, strict=True):
            if trial.state == "finished" and not run_folder.is_finished(run):
                trial.state = "waiting"  # the user deleted it, to have it run again
        return trials

    def _index(self) -> dict[str, Any]:
        return {
            "format_version": SWEEP_FORMAT_VERSION,
            "name": self.sweep.name,
            "description": self.sweep.description,
            "metric": {"name": self.sweep.metric, "goal": self.sweep.goal},
            "identity": self._identity,
            "trials": [dict(vars(trial)) for trial in self.trials],
        }

    @contextmanager
    def _locked(self) -> Iterator[Search]:
        """Read the trials afresh, let the caller change them, and save them."""
        self.path.mkdir(parents=True, exist_ok=True)
        with (self.path / LOCK_NAME).open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            self.trials = self._read()
            if not (self.path / SWEEP_INDEX).is_file():
                write_json(self.path / SWEEP_INDEX, self._index())
            mend_journal(self.path / _JOURNAL)
            self._search = search = self._search or Search(self.sweep, self.path / _JOURNAL)
            for trial in self.trials:
                if trial.state == "running" and (abandoned := self._claim(trial)):
                    abandoned.close()
                    self._settle(search, trial)
            yield search
            if (index := self._index()) != read_json(self.path / SWEEP_INDEX):
                write_json(self.path / SWEEP_INDEX, index)
                with suppress(OutputConflictError):  # training continues; `refresh` reports it at the end
                    self._write_results()

    def _write_results(self) -> None:
        rows = self.rows()
        outputs = OutputSet(self.path, "sweep", lambda path: results.matches_csv(path, rows))
        with outputs.stage_files() as staging_directory:
            results.write_csv(staging_directory / RESULTS, rows)

    def _claim(self, trial: Trial) -> IO[bytes] | None:
        """The trial's log, open and locked, unless a living process holds it."""
        self.log(trial).parent.mkdir(exist_ok=True)
        log = self.log(trial).open("ab")
        try:
            fcntl.flock(log, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            log.close()
            return None
        return log

    def _settle(self, search: Search, trial: Trial, error: str | None = None, stopped: bool = False) -> None:
        if run_folder.is_finished(self.run(trial)):
            trial.state = "finished"
            if self.sweep.hyperband:  # record the rest of the curve, which others must beat
                search.should_stop(trial, results.curve(self.run(trial), self.sweep.metric))
        else:
            trial.state, trial.error = "stopped" if stopped else "failed" if error else "waiting", error
        search.tell(trial, self.row(trial).metrics.get(self.sweep.metric))

    def find_off_grid_trials(self) -> list[Trial]:
        """Stored trials that the grid lacks: from a higher `run_cap`, or from version 1's q_uniform grid."""
        if self.sweep.method != "grid":
            return []
        grid = [self.sweep.settings(values) for values in self.sweep.grid()]
        return [trial for trial in self.trials if trial.settings not in grid]

    def plan_trials(self, search: Search) -> list[Trial]:
        """The stored trials, then those still to be drawn. An off-grid trial stays only if it has started."""
        dropped_names = {
            trial.name
            for trial in self.find_off_grid_trials()
            if trial.state in ("waiting", "failed") and not self.run(trial).exists()
        }
        return search.draw_all([trial for trial in self.trials if trial.name not in dropped_names])

    def has_reached_target(self) -> bool:
        if (target := self.sweep.target) is None:
            return False
        values = (self.row(trial).metrics.get(self.sweep.metric) for trial in self.trials)
        return any(value is not None and self.sweep.sign * (value - target) >= 0 for value in values)

    def join(self) -> None:
        """Start as a worker. Failed trials get another try, unless they failed in a sweep still at work."""
        with self._locked() as search:
            if self.sweep.method != "bayes":
                self.trials = self.plan_trials(search)
            if not (self.count("running") or self.has_reached_target()):
                for trial in self.trials:
                    if trial.state == "failed":
                        trial.state, trial.error = "waiting", None

    def take(self) -> tuple[Trial, IO[bytes]] | None:
        """A trial to run, and its log. The trial is the caller's for as long as any process has that open."""
        with self._locked() as search:
            if self.has_reached_target():
                return None
            if not self.count("waiting") and (drawn := search.draw(self.trials)):
                self.trials.append(drawn)
            for trial in self.trials:
                if trial.state == "waiting" and (log := self._claim(trial)):
                    trial.state = "running"
                    return trial, log
        return None

    def release(self, taken: Trial, log: IO[bytes], error: str | None = None, stopped: bool = False) -> Trial:
        """Record how a trial ended. With no result, error or stop, it waits to be resumed."""
        with self._locked() as search, log:
            trial = next(trial for trial in self.trials if trial.name == taken.name)
            self._settle(search, trial, error, stopped)
        return trial

    def should_stop(self, trial: Trial, curve: list[float]) -> bool:
        with self._locked() as search:
            return search.should_stop(trial, curve)

    def refresh(self) -> None:
        """Update results.csv. Raises `OutputConflictError` if the user has modified it."""
        with self._locked():
            self._write_results()

    def count(self, *states: str) -> int:
        return sum(trial.state in states for trial in self.trials)

    def row(self, trial: Trial) -> results.Row:
        """A finished trial is read once, since results.csv is written again whenever any trial changes."""
        if trial.state != "finished":
            return results.Row(trial)
        ended_ns = (self.run(trial) / run_folder.METRICS).stat().st_mtime_ns
        if self._finished.get(trial.name, (None,))[0] != ended_ns:
            self._finished[trial.name] = ended_ns, results.Row.read(trial, self.run(trial))
        return self._finished[trial.name][1]

    def rows(self) -> list[results.Row]:
        return results.ranked([self.row(trial) for trial in self.trials], self.sweep)
