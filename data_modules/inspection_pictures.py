"""The pictures of `reid inspect`: histograms of a table, and a contact sheet of its crops."""

from contextlib import suppress
from pathlib import Path

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from data_modules.errors import InputError
from data_modules.files import atomic_path
from data_modules.images import read_image
from data_modules.inspection import by_category, is_real, spread
from data_modules.negatives import density_bucket
from data_modules.store import Observations

_MAX_CATEGORIES = 10
_SHEET_ROWS, _SHEET_VIEWS = 8, 4


def draw(table: Observations, name: str, out: Path) -> list[Path]:
    """Write `<name>_statistics.png` and `<name>_crops.png` into `out`."""
    paths = [out / f"{name}_statistics.png", out / f"{name}_crops.png"]
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):  # a name may hold dollar signs
        for path, figure in zip(paths, (_statistics(table), _contact_sheet(table)), strict=True):
            figure.suptitle(name + " (simulated)" * table.simulated, y=0.995, fontweight="bold")
            with atomic_path(path) as partial:
                figure.savefig(partial, format="png", dpi=100)
    return paths


def _largest_categories(table: Observations) -> dict[str, np.ndarray]:
    real = is_real(table)
    masks = [(name[:24], rows & real) for name, rows in by_category(table).items() if (rows & real).any()]
    return dict(sorted(masks, key=lambda item: -item[1].sum())[:_MAX_CATEGORIES])


def _statistics(table: Observations) -> Figure:
    figure = Figure((13, 7.5))
    figure.subplots_adjust(0.06, 0.08, 0.98, 0.93, 0.22, 0.28)
    density, views, heights, sizes, ranges, scores = figure.subplots(2, 3).flat
    groups = {name: (rows, f"C{i}") for i, (name, rows) in enumerate(_largest_categories(table).items())}
    if (false := table.is_false).any():
        groups["false positives"] = (false, "black")
    buckets = density_bucket(table.point_counts)
    boxes = table.numbers("box")
    width = 1 + np.bincount(table.identity + 1)[1:].max(initial=0) // 30
    for rows, colour in groups.values():
        style = {"histtype": "step", "color": colour}
        density.hist(buckets[rows], np.arange(buckets.max() + 2), **style)
        if len(seen := np.unique(table.identity[rows & (table.identity >= 0)], return_counts=True)[1]):
            views.hist(seen, np.arange(0.5, seen.max() + width + 1, width), **style)
        sample = spread(np.flatnonzero(rows), 300)
        sizes.scatter(boxes[sample, 3], boxes[sample, 4], 5, colour, alpha=0.5, linewidths=0)
        if table.point_counts[sample].any():
            z_m = np.concatenate([table.clouds["points"][row][:, 2] for row in sample])
            heights.hist(z_m, 40, density=True, **style)
        for axes, column in ((ranges, "range_m"), (scores, "score")):
            values = table.numbers(column)[rows]
            if np.isfinite(values).any():
                axes.hist(values[np.isfinite(values)], 20, **style)
    ticks = np.arange(0, buckets.max() + 2, 3)
    density.set_xticks(ticks, [str(2**tick // 2) for tick in ticks])
    density.set(xlabel="points in the crop", ylabel="observations")
    keys = [Rectangle((0, 0), 1, 1, color=colour) for _, colour in groups.values()]
    density.legend(keys, list(groups), fontsize=8, frameon=False)
    views.set(xlabel="observations of one identity", ylabel="identities")
    heights.set(xlabel="z in the box frame (m): should straddle 0", ylabel="density of points")
    sizes.set(xlabel="box length (m)", ylabel="box width (m)")
    ranges.set(xlabel="range (m)", ylabel="observations")
    scores.set(xlabel="detection score", ylabel="observations")
    for axes in (views, heights, sizes, ranges, scores):
        if not np.isfinite(axes.dataLim.get_points()).all():
            axes.text(0.5, 0.5, "not in this table", ha="center", transform=axes.transAxes, color="grey")
    return figure


def _sheet_rows(table: Observations) -> list[tuple[str, np.ndarray]]:
    """Random identities of each category in turn, then some false positives."""
    rng, lines = np.random.default_rng(0), []
    categories = _largest_categories(table)
    for name, rows in categories.items():
        each = max(_SHEET_ROWS // len(categories), 1)
        if "track_id" not in table.columns:
            lines.append((name, np.flatnonzero(rows)))
            continue
        identities, seen = np.unique(table.identity[rows], return_counts=True)
        for identity in rng.permutation(identities[seen >= min(_SHEET_VIEWS, int(seen.max()))])[:each]:
            lines.append(
                (f"{name}\n{table.track_ids[identity][:14]}", np.flatnonzero(table.identity == identity))
            )
    if (unknown := ~is_real(table)).any():
        lines.append(("no identity", np.flatnonzero(unknown)))
    return [(label, spread(rows, _SHEET_VIEWS)) for label, rows in lines]


def _contact_sheet(table: Observations) -> Figure:
    panels = ["side", "top"] * ("points" in table.clouds) + ["camera"] * bool(table.has_image.any())
    lines = _sheet_rows(table)
    width, height = 1.3 + 1.35 * _SHEET_VIEWS * max(len(panels), 1), 0.6 + 1.2 * len(lines)
    figure = Figure((width, height))
    grid = figure.add_gridspec(
        len(lines),
        _SHEET_VIEWS * max(len(panels), 1),
        left=1.2 / width,
        right=0.995,
        bottom=0.01,
        top=1 - 0.55 / height,
        wspace=0.06,
        hspace=0.3,
    )
    for line, (label, rows) in enumerate(lines):
        place = grid[line, 0].get_position(figure)
        figure.text(0.005, (place.y0 + place.y1) / 2, label, va="center")
        for view, row in enumerate(rows):
            for offset, panel in enumerate(panels):
                axes = figure.add_subplot(grid[line, view * len(panels) + offset])
                axes.set_axis_off()
                if panel != "camera":
                    _draw_crop(axes, table, row, panel)
                elif table.has_image[row]:
                    with suppress(InputError):  # the checks report a damaged image
                        axes.imshow(np.asarray(read_image(table, row)))
    return figure


def _draw_crop(axes: Axes, table: Observations, row: int, panel: str) -> None:
    """+x points right; the colour is intensity."""
    points, up = table.clouds["points"][row], 2 if panel == "side" else 1
    shown, size_m = spread(points, 1500), table.numbers("box")[row, 3:6]
    axes.scatter(shown[:, 0], shown[:, up], 2, shown[:, 3], cmap="plasma", vmin=0, vmax=1, linewidths=0)
    if np.isfinite(size_m).all():
        corner = (-size_m[0] / 2, -size_m[up] / 2)
        axes.add_patch(Rectangle(corner, size_m[0], size_m[up], fill=False, color="grey", linewidth=0.6))
    axes.plot(0, 0, "+", color="grey")
    axes.set_aspect("equal", "datalim")
    axes.set_title(f"side, {len(points)} points" if panel == "side" else "top", fontsize=7, pad=2)
