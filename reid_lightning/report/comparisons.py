"""The report's tables."""

import json
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from typing import Any

from reid_lightning.report import bootstrap
from reid_lightning.report.bootstrap import Estimate
from reid_lightning.report.study import SEED, Run, Study, group_by, select_plotted_runs
from reid_lightning.report.table import Column, Table

VIEWS = {  # of a run's breakdown
    "both": "points in the sparser crop",
    "either": "points in the denser crop",
    "range_m": "range of the farther view (m)",
    "time_gap_s": "time between the views (s)",
    "visibility": "visibility of the poorer view",
}
_FRACTIONS = {
    "accuracy": "Accuracy",
    "auroc": "AUROC",
    "f1_positive": "F1 same",
    "f1_negative": "F1 different",
    "calibration_error": "Calibration error",
    "false_positive_rejection": "False positives rejected",
    "accuracy_without_false_positives": "Accuracy without false positives",
    "recall_at_1": "Rank-1",
    "recall_at_5": "Rank-5",
    "map": "mAP",
    "map_at_r": "MAP@R",
}
_BOX_METRICS = {"iou_before": "IoU before", "iou_after": "IoU after", "iou_gain": "IoU gain"}
_TRIAL, _DATA, _SETTINGS = Column("trial", "Trial"), Column("data", "Data"), Column("settings", "Settings")


def metric_column(key: str, label: str = "") -> Column:
    name = key.rpartition("/")[2]
    if name in _FRACTIONS or name.startswith("recall_at_"):
        plain = _FRACTIONS.get(name, key) if key.count("/") == 1 else key
        return Column(key, f"{label or plain} (%)", "percent")
    return Column(key, label or _BOX_METRICS.get(name, key), "decimal")


def describe(parameters: dict[str, Any], ignoring: Iterable[str] = ()) -> str:
    """Settings in short: the preset and the variant's label by value, the rest as name=value."""

    def text(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.4g}"
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)

    kept = {name: value for name, value in parameters.items() if name not in ignoring}
    labels = [text(kept.pop(name)) for name in ("base", "variant") if name in kept]
    return ", ".join(labels + [f"{name}={text(value)}" for name, value in kept.items()])


def _row(run: Run) -> dict[str, Any]:
    return {"trial": run.name, "data": run.simulated, **run.figures}


def _seeds_overlap(first: dict[str, Any], second: dict[str, Any]) -> bool:
    return max(first["lowest"], second["lowest"]) <= min(first["highest"], second["highest"])


def _differences(metric: str, rows: Sequence[dict[str, Any]], sign: int) -> list[Column]:
    """Compare each of the ranked rows with the best one on the same pairs. Returns the new columns."""
    leaders: dict[str, dict[str, Any]] = {}
    for row in rows:
        if (score := row.get(metric)) is None or score.resampled is None:
            continue
        leader = leaders.setdefault(score.pairs, row)
        if leader is row:
            row["verdict"] = "best" if len(leaders) == 1 else "best on other pairs"
            continue
        row["difference"], row["against"] = score.minus(leader[metric]), leader["rank"]
        behind = max(sign * end for end in row["difference"].interval) < 0
        row["verdict"] = "worse" if behind else "within noise"
        if behind and "seeds" in row and _seeds_overlap(row, leader):
            row["verdict"] = "seeds overlap"  # the interval leaves out the luck of training
    columns = [Column("difference", "Paired difference", metric_column(metric).style, signed=True)]
    columns += [Column("against", "Against", "count")] * (len(leaders) > 1)
    return [*columns, Column("verdict", "Verdict")] if len(rows) > 1 else []


def ranking(study: Study) -> Table:
    several = len(study.runs) > 1
    rows = [
        _row(run)
        | {"rank": rank if run.score else None, "settings": describe(run.parameters)}
        | {name: run.facts.get(name) for name in ("parameters", "steps", "seconds")}
        for rank, run in enumerate(study.runs, 1)
    ]
    columns = [Column("rank", "#", "count")] * several
    columns += [_TRIAL, _DATA, _SETTINGS, metric_column(study.metric)]
    columns += _differences(study.metric, rows, study.sign)
    columns += [Column("parameters", "Parameters", "count"), Column("steps", "Steps", "count")]
    columns += [Column("seconds", "Training (s)", "count")]
    return Table("ranking", f"Ranked by {study.metric}." if several else "The run.", columns, rows)


def seeds(study: Study) -> Table:
    groups = group_by([run for run in study.runs if run.score], {SEED})
    rows: list[dict[str, Any]] = []
    for group in groups if any(len(group) > 1 for group in groups) else []:
        scores = [run.score for run in group if run.score]
        values = [score.value for score in scores]
        rows.append(
            {"settings": describe(group[0].parameters, [SEED]) or "all trials", "data": group[0].simulated}
            | {"seeds": len(group), study.metric: bootstrap.mean(scores)}
            | {"deviation": statistics.stdev(values) if len(values) > 1 else None}
            | {"lowest": min(values), "highest": max(values)}
        )
    rows.sort(key=lambda row: -study.sign * row[study.metric].value)
    for rank, row in enumerate(rows, 1):
        row["rank"] = rank
    metric = metric_column(study.metric)
    columns = [Column("rank", "#", "count"), _SETTINGS, _DATA, Column("seeds", "Seeds", "count"), metric]
    spread = {"deviation": "Standard deviation", "lowest": "Lowest", "highest": "Highest"}
    columns += [Column(key, label, metric.style) for key, label in spread.items()]
    columns += _differences(study.metric, rows, study.sign)
    return Table("seeds", f"The mean of {study.metric} over seeds.", columns, rows)


def _of_runs(name: str, caption: str, runs: Sequence[Run], columns: list[Column]) -> Table:
    rows = [_row(run) for run in runs if any(column.key in run.figures for column in columns)]
    return Table(name, caption, [_TRIAL, _DATA, *dict.fromkeys(columns)], rows)


def figures(study: Study) -> Table:
    matchers = [run for run in study.runs if run.lists]
    names = ("accuracy", "f1_positive", "f1_negative", "auroc", "calibration_error")
    columns = [
        metric_column(f"{run.pair_list}/{name}", _FRACTIONS[name]) for run in matchers for name in names
    ]
    for run in matchers:
        others = [each for each in run.lists if each != run.pair_list]
        columns += [metric_column(f"{each}/accuracy", f"Accuracy on {each}") for each in others]
    for run in study.runs:
        if not run.lists:
            keys = [key for key in run.figures if key.count("/") == 1 and not key.startswith("train/")]
            columns += map(metric_column, keys)
    return _of_runs("figures", "All headline figures.", study.runs, columns)


def retrieval(study: Study) -> Table:
    splits = sorted({run.lists[0] for run in study.runs if run.lists})
    names = ("recall_at_1", "recall_at_5", "map", "map_at_r")
    columns = [metric_column(f"{split}/{name}") for split in splits for name in names]
    return _of_runs("retrieval", "Retrieval within a fixed sample gallery.", study.runs, columns)


def classes(study: Study) -> Table:
    columns = []
    for run in study.runs:
        pattern = (
            f"{re.escape(run.pair_list)}/class/(.*)/accuracy" if run.lists else r"\w+/class/(.*)/iou_gain"
        )
        for key in run.figures:
            if found := re.fullmatch(pattern, key, re.DOTALL):
                columns.append(metric_column(key, found[1] if run.lists else f"{found[1]}, IoU gain"))
    columns += [
        metric_column(f"{run.pair_list}/false_positive_rejection", "False positives rejected")
        for run in study.runs
    ]
    return _of_runs("classes", "Figures by class.", study.runs, columns)


def group_label(low: float, high: float) -> str:
    return f"≥{low:g}" if math.isinf(high) else f"{low:g} to {high:g}"


def by_view(study: Study, view: str) -> Table:
    runs = [run for run in study.runs if view in run.breakdown]
    ends = sorted({ends for run in runs for ends in run.breakdown[view]})
    columns = [Column(f"from_{low:g}", group_label(low, high), "percent") for low, high in ends]
    rows = [
        _row(run) | {f"from_{low:g}": group.accuracy for (low, _), group in run.breakdown[view].items()}
        for run in runs
    ]
    return Table(f"by_{view}", f"Accuracy (%) by {VIEWS[view]}.", [_TRIAL, _DATA, *columns], rows)


def grid(runs: Sequence[Run]) -> Table:
    rows = [
        {"trial": run.name, "data": run.simulated, "sparser": int(low), "denser": int(high)}
        | {"accuracy": Estimate(group.accuracy), "pairs": group.pairs}
        for run in runs
        for (low, high), group in run.breakdown.get("grid", {}).items()
    ]
    columns = [_TRIAL, _DATA, Column("sparser", "Sparser", "count"), Column("denser", "Denser", "count")]
    columns += [Column("accuracy", "Accuracy (%)", "percent"), Column("pairs", "Pairs", "count")]
    return Table("grid", "Accuracy by the point counts of both crops.", columns, rows)


def make_breakdown_tables(study: Study) -> list[Table]:
    return [*(by_view(study, view) for view in VIEWS), grid(select_plotted_runs(study))]


def unfinished(study: Study) -> Table:
    rows = [
        {"trial": each.name, "settings": describe(each.parameters), "state": each.state, "cause": each.cause}
        for each in study.unfinished
    ]
    columns = [_TRIAL, _SETTINGS, Column("state", "State"), Column("cause", "Cause")]
    return Table("unfinished", "Trials without a result.", columns, rows)
