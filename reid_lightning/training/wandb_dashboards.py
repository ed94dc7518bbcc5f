"""`make dashboard`: the W&B views of the main table, of scaling and of the ablations."""

import argparse
import sys
from typing import Any

import wandb

from data_modules.errors import missing_extra
from reid_lightning.training.wandb_project import HARD_PAIRS, POINTS, STEP, project

try:
    import wandb_workspaces.reports.v2 as panels
    import wandb_workspaces.workspaces as views
except ModuleNotFoundError:
    sys.exit(f"error: {missing_extra('Saving dashboards', 'dashboard')}")

_ACCURACY = "val/accuracy"
_HEADLINE = {
    _ACCURACY: "Accuracy",
    "val/f1_positive": "F1, same",
    "val/f1_negative": "F1, different",
    "val/auroc": "AUROC",
    "val/recall_at_1": "Rank-1",
    "val/map": "mAP",
}
_COSTS = {"epochs": "epochs", "steps": "steps", "parameters": "model size", "seconds": "training time"}
_ABLATED = {
    "preset": "preset",
    "model.encoder.points": "input points",
    "model.head.class_path": "head",
    "model.head.pooling": "pooling",
    "data.sampler": "sampler",
    "model.class_path": "training method",
    "model.triplet_weight": "triplet loss",
}


def _section(name: str, contents: list[Any]) -> views.Section:
    return views.Section(name=name, panels=contents, is_open=True)


def _bars(title: str, metric: str, setting: str) -> panels.BarPlot:
    # The suffix tells W&B that the dots are part of the key, not steps into a nested config.
    return panels.BarPlot(
        title=title,
        metrics=[metric],
        groupby=f"{setting}.value",
        groupby_aggfunc="mean",
        groupby_rangefunc="minmax",
    )


def _scatter(label: str, x: Any) -> panels.ScatterPlot:
    return panels.ScatterPlot(
        title=f"Accuracy by {label}", x=x, y=panels.SummaryMetric(_ACCURACY), log_x=True
    )


def _shared() -> list[views.Section]:
    density = [
        panels.LinePlot(
            title=f"Accuracy when {which} so many points", x=POINTS, y=[f"density/{view}"], log_x=True
        )
        for view, which in (("both", "both crops have"), ("either", "one crop has"))
    ]
    training = [panels.LinePlot(title=name, x=STEP, y=[name]) for name in ("train/loss", _ACCURACY)]
    return [_section("Point count", density), _section("Training", training)]


def dashboards(entity: str) -> list[views.Workspace]:
    """The views, not yet saved. Simulated runs get their own, since a bar averages the runs in its view."""
    scaling = [_scatter(label, panels.SummaryMetric(f"cost/{name}")) for name, label in _COSTS.items()]
    scaling.append(_scatter("training identities", panels.Config("training_identities")))
    ablations = [_bars(f"Accuracy by {label}", _ACCURACY, setting) for setting, label in _ABLATED.items()]
    ablations.append(panels.BarPlot(title="Accuracy by trial", metrics=[_ACCURACY]))
    sections = {
        "Main table": [
            _section("Results", [_bars(title, metric, "preset") for metric, title in _HEADLINE.items()]),
            _section("Hard pairs", [panels.WeavePanelSummaryTable(table_name=HARD_PAIRS)]),
        ],
        "Scaling": [_section("Scaling", scaling)],
        "Ablations": [_section("Ablations", [*ablations, panels.RunComparer(diff_only=True)])],
    }
    filters = {"": views.Tags().notin(["simulated"]), " (simulated)": views.Tags().isin(["simulated"])}
    return [
        views.Workspace(
            entity=entity,
            project=project(),
            name=name + suffix,
            sections=[*own, *_shared()],
            runset_settings=views.RunsetSettings(
                filters=views.And(tag_filter),
                order=[views.Ordering(views.Summary(_ACCURACY), ascending=False)],
            ),
        )
        for suffix, tag_filter in filters.items()
        for name, own in sections.items()
    ]


def main(argv: list[str]) -> None:
    parser = argparse.ArgumentParser("make dashboard", description="Save the dashboards to the W&B service.")
    parser.add_argument("entity", help="A W&B user or team.")
    if not (entity := parser.parse_args(argv).entity):
        sys.exit("error: Name your W&B user or team: make dashboard ENTITY=name")
    try:
        for dashboard in dashboards(entity):
            dashboard.save()
    except wandb.Error as error:
        sys.exit(
            f"error: W&B did not save the dashboards ({error}). Run `wandb login` and `make sync` first."
        )


if __name__ == "__main__":
    main(sys.argv[1:])
