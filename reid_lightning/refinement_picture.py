"""The picture of a refiner's run: IoU before and after, and some boxes from above."""

from pathlib import Path
from typing import TYPE_CHECKING

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from data_modules.files import atomic_path
from data_modules.geometry import box_corners
from data_modules.negatives import density_bucket

if TYPE_CHECKING:
    from reid_lightning.refinement_results import RefinementResults

_DETECTED, _REFINED, _TRUE = "tab:orange", "tab:blue", "black"
_MAX_CATEGORIES = 10
_PERCENTILES = (2, 20, 40, 60, 80, 98)
_OUTLINE = [0, 2, 6, 4, 0]  # the top corners, in turn


def draw(results: "RefinementResults", path: Path) -> None:
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):  # a name may hold dollar signs
        figure = Figure((13, 7), layout="constrained")
        top, bottom = figure.subfigures(2, squeeze=False, height_ratios=(4, 3))[:, 0]
        _summaries(results, *top.subplots(1, 3))
        order = np.argsort(results.after - results.before, kind="stable")
        for axes, percentile in zip(bottom.subplots(1, len(_PERCENTILES)), _PERCENTILES, strict=True):
            _example(results, axes, order[len(order) * percentile // 100], percentile)
        bottom.suptitle("From above, in metres: detections at set percentiles of the gain")
        bottom.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=3)
        figure.suptitle(
            f"{results.split}{' (simulated)' * results.table.simulated}: mean 3D IoU "
            f"{results.before.mean():.3f} → {results.after.mean():.3f} over {len(order):,} detections",
            fontweight="bold",
        )
        with atomic_path(path) as partial:
            figure.savefig(partial, format="png", dpi=100)


def _summaries(results: "RefinementResults", spread: Axes, classes: Axes, density: Axes) -> None:
    groups = dict(list(results.by_category().items())[:_MAX_CATEGORIES])
    places = np.arange(len(groups))
    buckets = density_bucket(results.table.point_counts[results.rows])
    used = np.unique(buckets)
    for iou, label, colour, shift in (
        (results.before, "detected", _DETECTED, -0.2),
        (results.after, "refined", _REFINED, 0.2),
    ):
        spread.hist(iou, 40, range=(0, 1), histtype="step", color=colour, label=label)
        classes.barh(places + shift, [iou[chosen].mean() for chosen in groups.values()], 0.4, color=colour)
        density.plot(used, [iou[buckets == bucket].mean() for bucket in used], "o-", color=colour)
    spread.set(xlabel="3D IoU", ylabel="detections")
    spread.legend(loc="upper left")
    classes.set_yticks(places, [f"{name[:24]} ({chosen.sum():,})" for name, chosen in groups.items()])
    classes.set(xlabel="mean 3D IoU", xlim=(0, 1))
    classes.invert_yaxis()
    density.set_xticks(used[::2], [str(2 ** int(bucket) // 2) for bucket in used[::2]])
    density.set(xlabel="points in the detected box, at least", ylabel="mean 3D IoU", ylim=(0, 1))


def _example(results: "RefinementResults", axes: Axes, index: int, percentile: int) -> None:
    table, row = results.table, results.rows[index]
    points = table.clouds["context"][row]
    axes.scatter(points[:, 0], points[:, 1], s=3, c="grey", linewidths=0)
    for boxes, label, colour, style in (
        (results.boxes, "detected", _DETECTED, "-"),
        (results.refined, "refined", _REFINED, "-"),
        (results.truth, "true", _TRUE, ":"),
    ):
        axes.plot(*box_corners(boxes[[index]])[0, _OUTLINE, :2].T, style, color=colour, label=label)
    name = table.category_names[table.category[row]][:16]
    axes.set_title(f"{percentile}%: {name}\n{results.before[index]:.2f} → {results.after[index]:.2f}")
    axes.set_aspect("equal", "datalim")
