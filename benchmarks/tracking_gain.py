"""What appearance adds to motion, and what a model loses by training on tracks instead of labels.

    python -m benchmarks.tracking_gain rates TABLE CHECKPOINT...    all frames, 2 Hz and 1 Hz
    python -m benchmarks.tracking_gain simulated FOLDER             crowded streets; trains its own models
    python -m benchmarks.tracking_gain unlabelled DATA FOLDER       DATA/train.parquet without its ids

FOLDER keeps the data and the runs, which a second call resumes.
"""

import json
import shutil
import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from data_modules.extraction import ExtractionSettings
from data_modules.simulator import simulate
from data_modules.store import Observations, open_table
from reid_lightning.cli import run
from reid_lightning.matcher import Matcher
from reid_lightning.tracking.table_frames import Scenes, frames_of
from reid_lightning.tracking.tables import score_table, track_table
from tests.reference.training import fit

SEEDS = (0, 1, 2)


def compare(table: Observations, checkpoints: Sequence[Path], cases: dict[str, Scenes]) -> None:
    matchers = {"motion alone": None} | {path.parent.name: Matcher.load(path) for path in checkpoints}
    for case, scenes in cases.items():
        for name, matcher in matchers.items():
            scores = score_table(table, scenes, track_table(table, scenes, matcher).ids)
            figures = ", ".join(f"{key} {value:.4g}" for key, value in scores.summary().items())
            label = "simulated rows" if table.simulated else "rows"
            print(f"{case}, {scores.tracked_boxes} {label}, {name}: {figures}", flush=True)


def train(data: Path, out: Path, seed: int, steps: int) -> Path:
    if not (out / "metrics.json").exists():
        fit("fast", data, out, f"--seed_everything={seed}", f"--trainer.max_steps={steps}")
    return out / "last.ckpt"


def rates(path: Path, *checkpoints: Path) -> None:
    table, steps_s = open_table(path), {"All frames": 0, "2 Hz": 0.5, "1 Hz": 1}
    compare(table, checkpoints, {name: frames_of(table, None, step_s) for name, step_s in steps_s.items()})


def simulated(folder: Path) -> None:
    make = partial(simulate, settings=ExtractionSettings(images=False), cameras=False, crowding=3.0)
    streets = make(folder / "streets", train_scenes=30, val_scenes=1)
    table = open_table(
        make(folder / "long", train_scenes=0, val_scenes=8, frames_per_scene=40, seed=1) / "val"
    )
    # On top of the street's own occlusions, each object vanishes for 2 to 5 s in every 10.
    phase_s, length_s = np.random.default_rng(0).uniform([0, 2], [10, 5], (len(table), 2))[table.identity].T
    shown = (table.identity < 0) | ((table.numbers("timestamp_s") + phase_s) % 10 >= length_s)
    dense, scenes = table.point_counts >= 5, frames_of(table)
    kept = {
        "As simulated": dense | True,
        "Hidden": shown,
        "5+ points": dense,
        "Hidden, 5+ points": shown & dense,
    }
    cases = {
        case: {
            scene: [rows[keep[rows]] for rows in frames if keep[rows].any()]
            for scene, frames in scenes.items()
        }
        for case, keep in kept.items()
    }
    compare(table, [train(streets, folder / f"run{seed}", seed, 1500) for seed in SEEDS], cases)


def unlabelled(data: Path, folder: Path) -> None:
    tracked = folder / "data"
    if not tracked.exists():
        tracked.mkdir(parents=True)
        pq.write_table(
            pq.read_table(data / "train.parquet").drop_columns("track_id"), folder / "bare.parquet"
        )
        outputs = f"--out={folder / 'tracks.csv'}", f"--training-table={tracked / 'train.parquet'}"
        run(["track", str(folder / "bare.parquet"), *outputs])
        for path in data.glob("val*"):
            shutil.copyfile(path, tracked / path.name)
    for name, root in ("labels", data), ("tracks", tracked):
        runs = [train(root, folder / f"{name}{seed}", seed, 700).with_name("metrics.json") for seed in SEEDS]
        scores = 100 * np.array([json.loads(path.read_text())["val/accuracy"] for path in runs])
        print(f"Trained on {name}: {scores.mean():.2f} ± {scores.std(ddof=1):.2f} ({scores.round(2)})")


if __name__ == "__main__":
    {"rates": rates, "simulated": simulated, "unlabelled": unlabelled}[sys.argv[1]](*map(Path, sys.argv[2:]))
