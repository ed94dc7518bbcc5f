"""The report's charts, as SVG. Their legends are part of the page."""

import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullLocator

from reid_lightning.report import bootstrap, curves, results
from reid_lightning.report.comparisons import VIEWS, describe, group_label, metric_column
from reid_lightning.report.study import SEED, Run, Study, group_by
from reid_lightning.report.table import printable

COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9")  # Okabe and Ito's
GREY = "#98a2b3"
_STYLE: dict[Any, Any] = {
    "text.parse_math": False,  # a name may hold dollar signs
    "text.usetex": False,
    "svg.fonttype": "none",
    "svg.hashsalt": "report",
    "font.size": 9,
    "font.sans-serif": ["Helvetica", "Arial", "Liberation Sans", "DejaVu Sans"],
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": GREY,
    "axes.grid": True,
    "axes.axisbelow": True,
    "grid.color": "#eaecf0",
    "lines.linewidth": 1.5,
    "lines.markersize": 3.5,
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
    "xtick.major.size": 0,
    "ytick.major.size": 0,
}
_MAX_TICKS, _HISTORY_POINTS = 8, 300
Shown = Mapping[Run, str]  # the runs to draw, with their colours


@dataclass
class Chart:
    title: str
    svg: bytes = b""
    legend: list[tuple[str, str]] = field(default_factory=list)  # (colour, label), if not the runs' own


@contextmanager
def _drawing(chart: Chart, runs: Sequence[Run], x_label: str, y_label: str) -> Iterator[Axes]:
    with matplotlib.rc_context(_STYLE), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph")  # the browser draws the text, with its own fonts
        figure = Figure((4.6, 3.2))
        axes = figure.add_axes((0.125, 0.19, 0.85, 0.75))
        axes.set(xlabel=printable(x_label), ylabel=printable(y_label))
        yield axes
        if labels := sorted({run.simulated for run in runs} - {""}):
            figure.text(0.975, 0.955, ", ".join(labels), ha="right", color="#b54708", fontsize=8)
        figure.savefig(
            file := io.BytesIO(), format="svg", metadata={"Date": None, "Creator": None, "Type": None}
        )
        chart.svg = file.getvalue()


def _short(number: float) -> str:
    for start, unit, suffix in ((1e6, 1e6, "M"), (1e4, 1e3, "k")):
        if abs(number) >= start:
            return f"{number / unit:.3g}{suffix}"
    return f"{number:.4g}"


def by_view(shown: Shown, view: str, title: str) -> Iterator[Chart]:
    large = {run: results.large_groups(run.breakdown, view) for run in shown}
    runs = [run for run in shown if large[run]]
    ends = sorted({ends for run in runs for ends in large[run]})
    if len(ends) < 2:
        return
    with _drawing(chart := Chart(title), runs, VIEWS[view], "Accuracy (%)") as axes:
        for run in reversed(runs):
            groups = large[run].items()
            places = [ends.index(each) for each, _ in groups]
            axes.plot(places, [100 * group.accuracy for _, group in groups], "o-", color=shown[run])
        counted = runs[0].breakdown[view]
        labels = [
            group_label(*each).replace(" to ", "-")
            + (f"\n{_short(counted[each].pairs)}" if each in counted else "")
            for each in ends
        ]
        axes.set_xticks(range(len(ends)), labels, fontsize=min(8, 80 / len(ends)))
    yield chart


def decisions(shown: Shown) -> Iterator[Chart]:
    """ROC and calibration."""
    drawn = {}
    for run in filter(lambda run: run.lists, shown):
        pairs = results.read_pairs(run.folder, run.pair_list)
        if 0 < pairs["same"].sum() < len(pairs["same"]):
            drawn[run] = [curve(pairs["logit"], pairs["same"]) for curve in (curves.roc, curves.calibration)]
    kinds = (
        ("ROC", "different pairs accepted", "same pairs accepted", "-"),
        ("Calibration", "predicted probability of same", "share that are the same", "o-"),
    )
    for index, (title, x_label, y_label, line) in enumerate(kinds if drawn else ()):
        with _drawing(chart := Chart(title), list(drawn), x_label, y_label) as axes:
            axes.plot([0, 1], [0, 1], "--", color=GREY, linewidth=1)
            for run in reversed(drawn):
                axes.plot(*drawn[run][index], line, color=shown[run])
        yield chart


def training(shown: Shown, metric: str) -> Iterator[Chart]:
    names = ["train/loss", metric.lower(), *(f"{run.lists[0]}/accuracy" for run in shown if run.lists)]
    for name in dict.fromkeys(names):
        runs = [run for run in shown if name in run.history]
        if not any(np.isfinite(run.history[name]).sum() > 1 for run in runs):
            continue
        column = metric_column(name)
        with _drawing(chart := Chart(name), runs, "step", column.label) as axes:
            for run in reversed(runs):
                rows = np.flatnonzero(np.isfinite(run.history[name]))
                rows = rows[:: -(len(rows) // _HISTORY_POINTS + 1)]
                values = run.history[name][rows] * (100 if column.style == "percent" else 1)
                axes.plot(
                    run.history["step"][rows], values, "o-" if len(rows) < 20 else "-", color=shown[run]
                )
        yield chart


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and np.isfinite(float(value))


def _scale_x(axes: Axes, values: Sequence[float]) -> None:
    distinct = np.unique(values)
    if distinct[0] > 0 and distinct[-1] >= 4 * distinct[0]:
        axes.set_xscale("log")
        axes.xaxis.set_minor_locator(NullLocator())
        if len(distinct) > _MAX_TICKS:
            distinct = np.array([float(f"{tick:.2g}") for tick in np.geomspace(distinct[0], distinct[-1], 5)])
    if len(distinct) <= _MAX_TICKS:
        axes.set_xticks(distinct, [_short(value) for value in distinct])


def _plot_scores(
    axes: Axes, study: Study, points: Sequence[tuple[float, list[Run]]], colour: str, line: str
) -> None:
    """The mean score of each x's runs, with its interval."""
    factor = 100 if metric_column(study.metric).style == "percent" else 1
    means = [bootstrap.mean([run.score for run in runs if run.score]) for _, runs in points]
    places = [x for x, _ in points]
    low, high = factor * np.array([each.interval or (each.value, each.value) for each in means]).T
    axes.vlines(places, low, high, colour, alpha=0.35, linewidth=1.5)
    axes.plot(places, [factor * each.value for each in means], line, color=colour, markersize=5)


def _numeric_settings(study: Study) -> Iterator[tuple[str, str, dict[Run, float]]]:
    """(setting, the parameter that sets it, its value in each run)."""
    runs = [run for run in study.runs if run.score]
    for name in dict.fromkeys(name for run in runs for name in run.parameters if name != SEED):
        yield name, name, {run: run.parameters[name] for run in runs if _is_number(run.parameters.get(name))}
    if runs and not any("base" in run.variant for run in runs):  # a line must not join different models
        for name in runs[0].variant:
            if all(_is_number(run.variant.get(name)) for run in runs):
                yield name, "variant", {run: run.variant[name] for run in runs}


def scaling(study: Study) -> Iterator[Chart]:
    """The metric against each numeric setting that varies, with a line for runs otherwise alike."""
    for name, parameter, places in _numeric_settings(study):
        if len(values := sorted(set(places.values()))) < 2:
            continue
        with _drawing(
            chart := Chart(f"By {name}"), list(places), name, metric_column(study.metric).label
        ) as axes:
            ignored, loose = {parameter, SEED}, []
            for series in group_by(places, ignored):
                groups = sorted(group_by(series, {SEED}), key=lambda group: places[group[0]])
                points = [(places[group[0]], group) for group in groups]
                if len(points) == 1 or len(chart.legend) == len(COLOURS):
                    loose += points
                    continue
                chart.legend.append((COLOURS[len(chart.legend)], describe(series[0].parameters, ignored)))
                _plot_scores(axes, study, points, chart.legend[-1][0], "o-")
            if loose:
                _plot_scores(axes, study, loose, GREY if chart.legend else COLOURS[0], "o")
                chart.legend += [(GREY, "other settings")] * bool(chart.legend)
            _scale_x(axes, values)
        chart.legend = [(colour, label) for colour, label in chart.legend if label]
        yield chart


def costs(study: Study, shown: Shown) -> Iterator[Chart]:
    for fact, title, label in (
        ("parameters", "By model size", "parameters"),
        ("seconds", "By training time", "seconds"),
    ):
        runs = [run for run in study.runs if run.score and run.facts.get(fact)]
        if len(values := sorted({run.facts[fact] for run in runs})) < 2:
            continue
        with _drawing(chart := Chart(title), runs, label, metric_column(study.metric).label) as axes:
            for colour in (GREY, *COLOURS):
                if points := [(run.facts[fact], [run]) for run in runs if shown.get(run, GREY) == colour]:
                    _plot_scores(axes, study, points, colour, "o")
            if values[-1] >= 10 * values[0]:
                _scale_x(axes, np.geomspace(values[0], values[-1], _MAX_TICKS + 1).tolist())
            axes.xaxis.set_major_formatter(lambda value, _: _short(value))
        chart.legend = [(colour, run.name) for run, colour in shown.items()]
        yield chart
