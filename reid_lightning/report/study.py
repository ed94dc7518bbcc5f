"""A sweep folder, or a run folder taken as a sweep of one, with its finished runs ranked."""

import json
import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tqdm import tqdm

from data_modules.errors import InputError
from data_modules.files import read_json
from reid_lightning import run_folder
from reid_lightning.confinement import refuse_links_out, trial_folder
from reid_lightning.report import results
from reid_lightning.report.bootstrap import Bootstrap, Estimate
from reid_lightning.run_folder import SWEEP_FORMAT_VERSION, SWEEP_INDEX

SEED = "seed_everything"
MAX_PLOTTED_RUNS = 6
_CAUSES = {
    "stopped": "Stopped early.",
    "running": "Still running, or interrupted.",
    "waiting": "Not started.",
}
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError)


@dataclass(eq=False)
class Run:
    name: str
    folder: Path
    parameters: dict[str, Any]
    facts: dict[str, Any]
    history: results.Columns
    figures: dict[str, Estimate]  # by metric name
    score: Estimate | None = None  # what it is ranked by
    variant: dict[str, Any] = field(default_factory=dict)  # the settings behind that parameter's label
    lists: list[str] = field(default_factory=list)
    pair_list: str = ""  # the one that the details describe; a refiner has none
    breakdown: results.Breakdown = field(default_factory=dict)
    pairs: int = 0
    identities: int = 0

    @property
    def simulated(self) -> str:
        """The label that its results must carry; empty if all data was real."""
        if self.facts.get("simulated"):
            return "simulated"
        return "trained on simulated" if self.facts.get("trained_on_simulated") else ""


@dataclass(frozen=True)
class Unfinished:
    name: str
    state: str
    parameters: dict[str, Any]
    cause: str


@dataclass(frozen=True)
class Study:
    name: str
    description: str
    metric: str
    sign: int  # 1 if higher is better, else -1
    runs: list[Run]  # the best first
    unfinished: list[Unfinished]


def group_by(runs: Iterable[Run], ignoring: set[str]) -> list[list[Run]]:
    """Runs whose parameters agree apart from `ignoring`, in order of first appearance."""
    groups: dict[str, list[Run]] = {}
    for run in runs:
        kept = {name: value for name, value in run.parameters.items() if name not in ignoring}
        groups.setdefault(json.dumps(kept, sort_keys=True), []).append(run)
    return list(groups.values())


def select_plotted_runs(study: Study) -> list[Run]:
    """Every run of a small study; otherwise the best seed of each of the best settings."""
    if len(study.runs) <= MAX_PLOTTED_RUNS:
        return study.runs
    return [group[0] for group in group_by(study.runs, {SEED})][:MAX_PLOTTED_RUNS]


def read_run(folder: Path, name: str, parameters: dict[str, Any], metric: str = "") -> Run:
    """A finished run. Its pairs are summarised and dropped, so memory does not grow with the sweep."""
    try:
        history = results.read_history(folder)
        last = {key: values[-1] for key, values in history.items() if key.startswith("train/")}
        metrics = last | read_json(folder / run_folder.METRICS)
        figures = {key: Estimate(float(value)) for key, value in metrics.items() if math.isfinite(value)}
        run = Run(name, folder, parameters, run_folder.read_facts(folder), history, figures)
        run.lists = results.pair_lists(folder)
        if run.lists:
            named = [each for each in run.lists if metric.startswith(f"{each}/")]
            run.pair_list = max(named, key=len, default=run.lists[0])
            run.breakdown = results.read_breakdown(folder, run.pair_list)
            pairs = results.read_pairs(folder, run.pair_list)
            bootstrap = Bootstrap(pairs)
            run.pairs, run.identities = len(pairs["same"]), bootstrap.identities
            figures |= {f"{run.pair_list}/{key}": each for key, each in bootstrap.estimates().items()}
    except InputError:
        raise
    except (*_MALFORMED, IndexError) as error:
        raise InputError(f"The results in {folder} are damaged ({error!r}). Copy them again.") from None
    run.score = figures.get(metric)
    return run


def _single_run(folder: Path) -> Study:
    name = folder.resolve().name
    if not run_folder.is_finished(folder):
        raise InputError(f"The run in {folder} is not finished. Give its command again to resume it.")
    run = read_run(folder, name, {})
    gains = (key for key in run.figures if key.endswith("/iou_gain"))
    metric = f"{run.pair_list}/accuracy" if run.lists else next(gains, next(iter(run.figures), ""))
    run.score = run.figures.get(metric)
    return Study(name, "", metric, 1, [run], [])


def _sweep(folder: Path) -> Study:
    sweep = read_json(folder / SWEEP_INDEX)
    try:
        if (version := int(sweep["format_version"])) <= SWEEP_FORMAT_VERSION:
            title, description = sweep["name"], sweep["description"]
            metric, sign = str(sweep["metric"]["name"]), -1 if sweep["metric"]["goal"] == "minimize" else 1
            trials = [
                (str(each["name"]), str(each["state"]), dict(each["parameters"]), each["error"])
                for each in sweep["trials"]
            ]
            variants = {each["name"]: dict(each["settings"].get("variant", {})) for each in sweep["trials"]}
    except _MALFORMED as error:
        raise InputError(f"{folder / SWEEP_INDEX} is damaged ({error!r}). Copy it again.") from None
    if version > SWEEP_FORMAT_VERSION:
        raise InputError(f"{folder} has the newer sweep format {version}. Upgrade reid-lightning.")
    runs, unfinished = [], []
    for name, state, parameters, error_text in tqdm(trials, "Reading", unit="trial", delay=2):
        if state != "finished":
            unfinished.append(Unfinished(name, state, parameters, error_text or _CAUSES.get(state, "")))
            continue
        try:
            runs.append(read_run(trial_folder(folder, name), name, parameters, metric))
            runs[-1].variant = variants[name]
        except InputError as error:
            unfinished.append(Unfinished(name, "unreadable", parameters, str(error)))
    runs.sort(key=lambda run: -sign * run.score.value if run.score else math.inf)
    return Study(str(title), description or "", metric, sign, runs, unfinished)


def read_study(folder: Path) -> Study:
    if not any((folder / name).is_file() for name in (SWEEP_INDEX, run_folder.CONFIG, run_folder.METRICS)):
        raise InputError(
            f"{folder} is no run or sweep folder. Give the --out of `reid fit`, `test` or `sweep`."
        )
    refuse_links_out(folder)
    return _sweep(folder) if (folder / SWEEP_INDEX).is_file() else _single_run(folder)
