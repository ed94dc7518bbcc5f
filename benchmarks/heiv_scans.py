"""Accuracy and coverage of `align_track` on scans, whose points are not matched.

    python -m benchmarks.heiv_scans [--split train]

Scores steps between successive detections of one object, against the motion of its true box: on simulated
scenes, and with `REID_REAL_DATA` on KITTI's sequence 0000 with PointRCNN's boxes. Both run at 2 Hz.
"""

import argparse
import os
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from threadpoolctl import threadpool_limits
from tqdm import tqdm

from data_modules.frames import Frame
from data_modules.geometry import bev_iou, crop_boxes
from data_modules.simulator import SimulatorSource
from data_modules.sources.kitti import KittiSource
from reid_lightning.tracking import RigidMotion, align_track, bootstrap, fit_heiv

MIN_POINTS, MIN_IOU, VEHICLE_M = 10, 0.25, 2.5
BOOTSTRAP_EVERY = 4


def steps(frames: list[Frame], stride: int) -> Iterator[tuple[list[np.ndarray], np.ndarray, np.ndarray]]:
    """Two crops, their detected boxes and their true boxes, for each object seen `stride` frames apart."""
    seen = []
    for frame in frames:
        assert frame.truth and frame.truth.track_ids and frame.detections is not None
        boxes, views = frame.detections.boxes, {}
        crops, overlaps = crop_boxes(frame.points, boxes), bev_iou(frame.truth.boxes, boxes)
        for name, true_box, overlap in zip(frame.truth.track_ids, frame.truth.boxes, overlaps, strict=True):
            if overlap.max(initial=0) >= MIN_IOU and len(crops[best := overlap.argmax()]) >= MIN_POINTS:
                views[name] = crops[best], boxes[best], true_box
        seen.append(views)
    for before, after in zip(seen, seen[stride:], strict=False):
        for name in sorted(before.keys() & after.keys()):
            crops, boxes, true_boxes = zip(before[name], after[name], strict=True)
            yield list(crops), np.array(boxes), np.array(true_boxes)


def pose(box: np.ndarray) -> RigidMotion:
    return RigidMotion.from_yaw(box[6], box[:3])


def report(title: str, scenes: list[list[Frame]], stride: int) -> None:
    rows, resampled, spent_s = [], [], 0.0
    pairs = [pair for frames in scenes for pair in steps(frames, stride)]
    for number, (crops, boxes, true_boxes) in enumerate(tqdm(pairs, title, disable=None)):
        spent_s -= time.process_time()
        (step,) = align_track(crops, boxes).steps
        spent_s += time.process_time()
        boxes[1, 6] += np.pi * (np.cos(boxes[1, 6] - boxes[0, 6]) < 0)  # flips count against neither
        first, second = map(pose, boxes)
        truth = pose(true_boxes[1]) @ pose(true_boxes[0]).inverse()
        errors = [motion.minus(truth, step.pivot_m) for motion in (second @ first.inverse(), step.motion)]
        sizes = [size for e in errors for size in (np.degrees(abs(e[2])), 100 * np.linalg.norm(e[3:]))]
        rows.append([true_boxes[0, 3] > VEHICLE_M, step.region().contains(truth), *sizes])
        if number % BOOTSTRAP_EVERY == 0 and step.matches and len(step.matches) >= MIN_POINTS:
            region = bootstrap(fit_heiv(step.matches, yaw_only=True), number).region()
            resampled.append(region.contains(second.inverse() @ truth @ first))
    table = np.array(rows)
    print(f"{title}: median and mean errors; {1e3 * spent_s / len(rows):.1f} ms of CPU a step")
    for name, chosen in (("vehicles", table[:, 0] == 1), ("others", table[:, 0] == 0), ("all", slice(None))):
        part = table[chosen]
        cells = [f"{np.median(column):.2f} / {column.mean():.2f}" for column in part[:, 2:].T]
        print(
            f"  {name}, {len(part)} steps: boxes {cells[0]} deg, {cells[1]} cm; "
            f"aligned {cells[2]} deg, {cells[3]} cm; the 95% region covers {part[:, 1].mean():.1%}"
        )
    print(f"  the bootstrap of the closest points covers {np.mean(resampled):.1%} of {len(resampled)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--split", choices=("train", "val"), default="val", help="train served the tuning")
    split = parser.parse_args().split
    threadpool_limits(1)
    source = SimulatorSource(train_scenes=6, cameras=False)
    report(f"Simulated, {split}", [list(source.frames(scene)) for scene in source.scenes()[split]], 1)
    if split == "val" and (real := os.environ.get("REID_REAL_DATA")):
        root = Path(real) / "kitti-tracking"
        report("KITTI 0000", [list(KittiSource(root, root / "detections").frames("0000"))], 5)


if __name__ == "__main__":
    main()
