"""Does a track's accumulated shape recognise the object better than its separate views do?

    python -m benchmarks.heiv_shapes DATA CHECKPOINT...            each checkpoint on DATA's val
    python -m benchmarks.heiv_shapes DATA CHECKPOINT... --folds    checkpoint F on fold F of train

Frames are thinned to 2 Hz. A true track's latest two to six views must score its next view above a rival:
each of the three views of other objects, from the same drive and class, that are nearest in point count.
Then the tracker runs with and without the shapes.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from data_modules import ReIDDataModule, open_table
from data_modules.store import Observations
from data_modules.table import find_split
from reid_lightning import Matcher
from reid_lightning.tracking import Shape, ShapeMemory, Tracker
from reid_lightning.tracking.tables import Scenes, frames_of, in_sensor_frame, score_table

VIEWS, RIVALS = 6, 3
CASES_PER_TRACK = 15  # so that a few long tracks do not decide


class Case(NamedTuple):
    history: np.ndarray  # rows
    shape: np.ndarray
    queries: np.ndarray  # the next view's row, then those of the rivals


def cases_of(table: Observations, rows: np.ndarray) -> list[Case]:
    cases, density = [], np.log1p(table.point_counts)
    for identity in tqdm(np.setdiff1d(table.identity[rows], [-1]), "Aligning", leave=False, disable=None):
        track, others = rows[table.identity[rows] == identity], rows[table.identity[rows] != identity]
        alike = (table.scene[others] == table.scene[track[0]]) & (
            table.category[others] == table.category[track[0]]
        )
        others, shape = others[alike], Shape(VIEWS)
        for k, row in enumerate(track[:-1][: CASES_PER_TRACK + 1] if len(others) >= RIVALS else []):
            shape.add(table.clouds["points"][row], table.numbers("box")[row])
            nearest = np.argsort(np.abs(density[others] - density[track[k + 1]]), kind="stable")[:RIVALS]
            if k:
                cases.append(
                    Case(track[: k + 1][-VIEWS:], shape.points, np.append(track[k + 1], others[nearest]))
                )
    return cases


def wins(table: Observations, cases: list[Case], matcher: Matcher) -> dict[str, np.ndarray]:
    """By method, the share of its rivals that each case beats."""
    views = matcher.encode_rows(table, np.arange(len(table)))
    queries, counts = np.array([case.queries for case in cases]), [len(case.history) for case in cases]

    def logits(encodings, rows: np.ndarray, against: np.ndarray) -> np.ndarray:
        pairs = np.column_stack([np.repeat(rows, 1 + RIVALS), against.ravel()])
        return matcher.score_pairs(encodings, views, pairs).reshape(against.shape)

    def as_one(clouds: list[np.ndarray]) -> np.ndarray:
        return logits(matcher.encode(clouds), np.arange(len(cases)), queries)

    history = np.concatenate([case.history for case in cases])
    each = np.split(logits(views, history, np.repeat(queries, counts, 0)), np.cumsum(counts)[:-1])
    pooled, shape = np.array([part.mean(0) for part in each]), as_one([case.shape for case in cases])
    points = table.clouds["points"]
    methods = {
        "latest view": np.array([part[-1] for part in each]),
        "mean logit": pooled,
        "stacked": as_one([np.concatenate([points[row] for row in case.history]) for case in cases]),
        "shape": shape,
        "shape and mean logit": (shape + pooled) / 2,
    }
    return {name: (scores[:, :1] > scores[:, 1:]).mean(1) for name, scores in methods.items()}


def track(table: Observations, scenes: Scenes, matcher: Matcher, share: float) -> dict[str, float]:
    ids = np.full(len(table), -1)
    for frames in scenes.values():
        tracker = Tracker(matcher, moving_sensor=in_sensor_frame(table, np.concatenate(frames)))
        memory = ShapeMemory(matcher, tracker.settings, share)
        if share:
            tracker.memory = memory
        for rows in frames:
            time_s, boxes = table.numbers("timestamp_s")[rows[0]], table.numbers("box")[rows]
            encodings = matcher.encode_rows(table, rows)
            ids[rows] = tracker.update(time_s, boxes, table.category[rows].tolist(), encodings=encodings)
            if share:
                memory.add_clouds([table.clouds["points"][row] for row in rows], boxes)
    return score_table(table, scenes, ids).summary()


def compare(root: Path, matchers: Sequence[Matcher], folds: bool) -> None:
    table = open_table(find_split(root, "train" if folds else "val"))
    everything = frames_of(table, min_step_s=0.5)
    cases = cases_of(table, np.concatenate([rows for frames in everything.values() for rows in frames]))
    results, identities = [], []
    for number, matcher in enumerate(matchers):
        judged = np.ones(len(table), bool)
        if folds:
            judged = ReIDDataModule(root, fold=number, folds=len(matchers))._in_fold(table)
        own = [case for case in cases if judged[case.history[0]]]
        results.append(wins(table, own, matcher))
        identities += [table.identity[case.history[0]] for case in own]
        scenes = {name: frames for name, frames in everything.items() if judged[frames[0][0]]}
        for share in (0, 0.5, 1):
            figures = ", ".join(f"{k} {v:.4g}" for k, v in track(table, scenes, matcher, share).items())
            print(f"Tracking with model {number} and a shape share of {share}: {figures}", flush=True)

    groups = np.unique(identities, return_inverse=True)[1]
    draws = np.random.default_rng(0).integers(groups.max() + 1, size=(2000, groups.max() + 1))
    print(f"{len(cases)} cases of {groups.max() + 1} {'simulated ' * table.simulated}identities, % right:")
    joined = {name: 100 * np.concatenate([result[name] for result in results]) for name in results[0]}
    for name, right in joined.items():
        gains = np.bincount(groups, right - joined["mean logit"])[draws].sum(1) / np.bincount(groups)[
            draws
        ].sum(1)
        by_model = np.round([100 * result[name].mean() for result in results], 1)
        print(
            f"  {name}: {right.mean():.1f} {by_model}; 95% interval of its gain over the mean logit, "
            f"resampling identities: {np.quantile(gains, [0.025, 0.975]).round(1)}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("checkpoints", type=Path, nargs="+")
    parser.add_argument("--folds", action="store_true")
    arguments = parser.parse_args()
    threadpool_limits(1)
    compare(arguments.data, [Matcher.load(path) for path in arguments.checkpoints], arguments.folds)


if __name__ == "__main__":
    main()
