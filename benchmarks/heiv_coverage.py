"""Errors of HEIV and SVD, and coverage of their 95% regions, on simulated points with known matches.

python -m benchmarks.heiv_coverage [--trials 1000] [--picture docs/alignment.png]
"""

import argparse
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits
from tqdm import trange

from data_modules.files import atomic_path
from reid_lightning.tracking import Matches, bootstrap, find_inliers, fit_heiv, fit_svd
from tests.reference.heiv import SETUPS, setup

# The set-up, its matches, the freedom of Student's t noise, and how many of the matches are wrong.
CASES = [
    *((name, 50, None, 0) for name in SETUPS),
    ("LiDAR object", 10, None, 0),
    ("LiDAR scene", 50, 5, 0),
    ("stereo", 50, None, 15),
]


def measure(name: str, count: int, freedom: int | None, wrong: int, trials: int) -> None:
    problem, rng = setup(name, count), np.random.default_rng(7)
    errors, covered = [], []
    for _ in trange(trials, desc=name, leave=False, disable=None):
        matches = problem.draw(rng, freedom)
        if wrong:
            source_m, target_m, *covariances = matches.arrays
            target_m[:wrong] += rng.normal(size=(wrong, 3))
            matches = Matches(source_m, target_m, *covariances)
            matches = matches[find_inliers(matches, rng, trials=30)]
        fit = fit_heiv(matches)
        resampled = bootstrap(fit, rng)
        regions = resampled.region(), resampled.region(kind="percentile"), fit.region()
        covered.append([region.contains(problem.truth) for region in regions])
        errors.append([motion.minus(problem.truth, fit.pivot_m) for motion in (fit_svd(matches), fit.motion)])
    turns_rad, shifts_m = np.sqrt(np.square(errors).mean(0).reshape(2, 2, 3).sum(2)).T
    cells = [
        f"{name}, {count} matches" + ", heavy tails" * bool(freedom) + f", {wrong} wrong" * bool(wrong),
        " / ".join(f"{value:.3f}" for value in np.degrees(turns_rad)),
        " / ".join(f"{value:.1f}" for value in 1e3 * shifts_m),
        *(f"{share:.1%}" for share in np.mean(covered, 0)),
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def draw(path: Path) -> None:
    problem = setup("stereo")
    fit = fit_heiv(problem.draw(np.random.default_rng(0)))
    figure = Figure((7.6, 7), layout="constrained")
    grid = figure.subplots(2, 2, sharex="row", sharey="row")
    rows = (
        ("rotation", [0, 1], 180 / np.pi, "Turn about {} (degrees)"),
        ("translation", [0, 2], 1e3, "Shift along {} (mm)"),
    )
    angles = np.linspace(0, 2 * np.pi, 200)
    for column, (estimator, colour) in zip(grid.T, (("svd", "#d55e00"), ("heiv", "#0072b2")), strict=True):
        found = bootstrap(fit, 0, estimator=estimator)
        column[0].set_title(estimator.upper())
        for axes, (part, shown, unit, label) in zip(column, rows, strict=True):
            region = found.region(part=part)
            centre = unit * found.motion.minus(problem.truth, fit.pivot_m)[region.axes[shown]]
            root = unit * np.linalg.cholesky(region.shape[np.ix_(shown, shown)])
            outline = centre[:, None] + root @ [np.cos(angles), np.sin(angles)]
            dots = centre + unit * found.errors[:, region.axes[shown]]
            axes.scatter(*dots.T, 4, colour, alpha=0.5, linewidths=0, label="Replicates")
            axes.plot(*outline, color=colour, linewidth=1.2, label="95% region")
            axes.plot(0, 0, "k+", markersize=8, label="Truth")
            axes.set(xlabel=label.format("xyz"[shown[0]]), ylabel=label.format("xyz"[shown[1]]))
            axes.spines[["top", "right"]].set_visible(False)
    grid[0, 1].legend(frameon=False, markerscale=1.5)
    figure.suptitle("The same 50 simulated stereo matches, on the same scales")
    with atomic_path(path) as partial:
        figure.savefig(partial, format="png", dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=1000)
    parser.add_argument("--picture", type=Path, help="draw the regions there, and measure nothing")
    arguments = parser.parse_args()
    threadpool_limits(1)
    if arguments.picture:
        return draw(arguments.picture)
    print("| Case | Degrees, SVD / HEIV | Millimetres, SVD / HEIV | Studentised | Percentile | First order |")
    for case in CASES:
        measure(*case, arguments.trials)


if __name__ == "__main__":
    main()
