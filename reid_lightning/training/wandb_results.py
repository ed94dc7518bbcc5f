"""What a finished run adds to its W&B run: figures, density plots, hard pairs and the checkpoint."""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import wandb

from reid_lightning import run_folder
from reid_lightning.report import examples, results
from reid_lightning.training.wandb_project import HARD_PAIRS, POINTS, STEP

_COSTS = ("parameters", "epochs", "steps", "seconds")
_GAP_M = 1.0


def _log_density(run: Any, breakdown: results.Breakdown) -> None:
    """As series over the point count, so that one panel overlays many runs."""
    views = {view: results.large_groups(breakdown, view) for view in ("both", "either")}
    for view in views:
        run.define_metric(f"density/{view}", step_metric=POINTS, summary="none")
    for count in sorted({low for groups in views.values() for low, _ in groups} - {0}):
        key = (count, math.inf)
        run.log(
            {POINTS: count}
            | {f"density/{view}": each[key].accuracy for view, each in views.items() if key in each}
        )


def _scene(mistake: examples.Mistake) -> wandb.Object3D | None:
    """Both crops side by side, coloured by intensity."""
    first, second = (crop.points for crop in mistake.crops)
    if not len(points := np.concatenate([first, second])):
        return None
    points[len(first) :, 1] -= np.ptp(points[:, 1]) + _GAP_M
    return wandb.Object3D(np.hstack([points[:, :3].astype(float).round(3), examples.colours(points)]))


def _hard_pairs(folder: Path, pair_list: str) -> wandb.Table:
    names = ["same", "probability", "category", "a", "b", "points_a", "points_b"]
    table = wandb.Table([*names, "points_3d", "crop_a", "crop_b", "camera_a", "camera_b"])
    for mistake in examples.worst_errors(folder, pair_list):
        a, b = mistake.crops
        facts = [mistake.same, mistake.probability, mistake.category, a.observation_id, b.observation_id]
        drawn: Sequence[Any] = mistake.pictures() or (None, None)
        media = [_scene(mistake), *(each and wandb.Image(each) for each in (*drawn, a.image, b.image))]
        table.add_data(*facts, a.point_count, b.point_count, *media)
    return table


@contextmanager
def _staging_in(folder: Path) -> Iterator[None]:
    """W&B would keep a table's media in a hidden folder of the user's until it is synced, if ever."""
    if "WANDB_DATA_DIR" in os.environ:
        yield
        return
    os.environ["WANDB_DATA_DIR"] = str(folder)
    try:
        yield
    finally:
        del os.environ["WANDB_DATA_DIR"]


def log_history(run: Any, folder: Path) -> None:
    """The training curves once more, from the run folder."""
    history = results.read_history(folder)
    for row, step in enumerate(history["step"]):
        logged = {name: values[row] for name, values in history.items() if "/" in name}
        run.log({STEP: int(step)} | {name: value for name, value in logged.items() if math.isfinite(value)})


def log_results(run: Any, folder: Path, metrics: dict[str, float], step: int) -> None:
    folder, facts = folder.resolve(), run_folder.read_facts(folder)
    final: dict[str, Any] = {name: value for name, value in metrics.items() if name.count("/") == 1}
    final |= {f"pictures/{path.stem}": wandb.Image(str(path)) for path in sorted(folder.glob("*.png"))}
    if lists := results.pair_lists(folder):
        final[HARD_PAIRS] = _hard_pairs(folder, lists[0])
    with _staging_in(folder / "wandb"):
        run.log({STEP: step} | final)
    if lists:
        _log_density(run, results.read_breakdown(folder, lists[0]))
    run.summary.update(metrics | {f"cost/{name}": facts[name] for name in _COSTS})
    described = {name: facts.get(name) for name in ("kind", "preset", "trained_on_simulated")}
    model = wandb.Artifact(f"model-{run.id}", "model", metadata=described)
    # A finished run's checkpoint never changes, so W&B needs no copy of it.
    model.add_file(str(folder / run_folder.CHECKPOINT), policy="immutable", skip_cache=True)
    run.log_artifact(model)
