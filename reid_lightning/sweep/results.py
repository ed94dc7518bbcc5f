"""What the trials found: results.csv and the ranked table."""

import csv
import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from data_modules.delimited import read_sheet, write_sheet
from data_modules.files import read_json
from reid_lightning import run_folder
from reid_lightning.sweep.definition import Sweep
from reid_lightning.sweep.search import Trial, cell

_SEED = "seed_everything"
_ALSO_SHOWN = ("val/accuracy", "val/auroc")


def _history(run: Path) -> dict[str, list[float]]:
    if not (run / run_folder.HISTORY).is_file():
        return {}
    columns = read_sheet(run / run_folder.HISTORY, ["epoch"]).columns
    return {name: [float(text) for text in texts if text] for name, texts in columns.items()}


def curve(run: Path, metric: str) -> list[float]:
    """The metric each time that the run has recorded it."""
    return _history(run).get(metric.lower(), [])


@dataclass(frozen=True)
class Row:
    trial: Trial
    simulated: bool | None = None
    seconds: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)

    @classmethod
    def read(cls, trial: Trial, run: Path) -> "Row":
        """A finished trial, with the metrics of the whole evaluation and its last training losses."""
        facts = run_folder.read_facts(run)
        losses = {name: values[-1] for name, values in _history(run).items() if name.startswith("train/")}
        return cls(
            trial,
            facts["simulated"],
            round(facts["seconds"], 1),
            read_json(run / run_folder.METRICS) | losses,
        )


def ranked(rows: list[Row], sweep: Sweep) -> list[Row]:
    """Best first, and those without the metric last."""
    return sorted(rows, key=lambda row: -sweep.sign * row.metrics.get(sweep.metric, -sweep.sign * math.inf))


def write_csv(path: Path, rows: list[Row]) -> None:
    parameters = list({name: None for row in rows for name in row.trial.parameters})
    metrics = list({name: None for row in rows for name in row.metrics})
    lines = (
        [
            row.trial.name,
            row.trial.state,
            *("null" if value is None else value for value in map(row.trial.parameters.get, parameters)),
            row.simulated,
            row.seconds,
            *map(row.metrics.get, metrics),
            row.trial.error,
        ]
        for row in rows
    )
    write_sheet(path, ["name", "state", *parameters, "simulated", "seconds", *metrics, "error"], lines)


def matches_csv(path: Path, rows: list[Row]) -> bool:
    """Whether `write_csv` wrote `path` for these trials, at their current states or at earlier ones."""

    def read_rows(file_path: Path) -> dict[str | None, dict[str, str]]:
        with file_path.open(encoding="utf-8", errors="replace", newline="") as file:
            return {
                row.get("name"): {key: text for key, text in row.items() if text}
                for row in csv.DictReader(file)
            }

    header = path.read_bytes().partition(b"\n")[0]
    if not (header.startswith(b"name,state,") and header.endswith(b",error")):
        return False
    with TemporaryDirectory() as directory:
        write_csv(expected_path := Path(directory, path.name), rows)
        expected = read_rows(expected_path)
    actual = read_rows(path)
    return actual.keys() >= {name for name, row in expected.items() if row["state"] == "finished"} and all(
        row == expected.get(name)
        for name, row in actual.items()
        if row.get("state") == expected.get(name, row).get("state") == "finished"
    )


def table(header: Sequence[str], lines: Sequence[Sequence[Any]]) -> str:
    """Aligned text that is never wrapped or cut, so that it can be pasted and searched."""
    cells = [list(header), *([" ".join(str(value).split()) for value in line] for line in lines)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in cells)


def _over_seeds(rows: list[Row], sweep: Sweep) -> str | None:
    groups: dict[tuple[str, ...], list[float]] = {}
    names = list({name: None for row in rows for name in row.trial.parameters if name != _SEED})
    for row in rows:
        if sweep.metric in row.metrics:
            key = tuple(repr(row.trial.parameters.get(name)) for name in names)
            groups.setdefault(key, []).append(row.metrics[sweep.metric])
    if all(len(values) < 2 for values in groups.values()):
        return None
    shown = {
        tuple(repr(row.trial.parameters.get(name)) for name in names): row.trial.parameters for row in rows
    }
    lines = [
        [
            *(cell(shown[key].get(name, "")) for name in names),
            f"{statistics.mean(values):.4f}",
            f"{statistics.stdev(values):.4f}" if len(values) > 1 else "",
            len(values),
        ]
        for key, values in sorted(groups.items(), key=lambda item: -sweep.sign * statistics.mean(item[1]))
    ]
    return table([*names, "mean", "std", "seeds"], lines)


def summary(rows: list[Row], sweep: Sweep) -> str:
    """The ranked table, and the mean over seeds where trials differ in nothing else."""
    metrics = [
        name
        for name in dict.fromkeys((sweep.metric, *_ALSO_SHOWN))
        if any(name in row.metrics for row in rows)
    ]
    kinds = {row.simulated for row in rows} - {None}
    lines = [
        [
            rank if sweep.metric in row.metrics else row.trial.state,
            row.trial.name + (" (simulated)" if row.simulated and len(kinds) > 1 else ""),
            *(f"{row.metrics[name]:.4f}" if name in row.metrics else "" for name in metrics),
            "" if row.seconds is None else f"{row.seconds:.0f}",
        ]
        for rank, row in enumerate(rows, 1)
    ]
    data = ", on simulated data" if kinds == {True} else ", partly on simulated data" if True in kinds else ""
    text = f"{sweep.name}, ranked by {sweep.metric}{data}:\n"
    text += table(["rank", "trial", *metrics, "training s"], lines)
    if seeds := _over_seeds(rows, sweep):
        text += f"\n\n{sweep.metric} over seeds{data}:\n{seeds}"
    return text
