"""Car MOTA of motion-only tracking on KITTI's PointRCNN detections, under AB3DMOT's rules.

    python -m benchmarks.tracking_kitti KITTI_ROOT DETECTIONS

Matches need a 3D IoU of 0.25. Vans and truncated or heavily hidden cars count neither way, nor do unmatched
boxes under 25 px or on a DontCare region. AB3DMOT drops whole tracks by their mean score, at the threshold
that is best on the validation sequences; we also give the figures at a threshold from the other sequences.
"""

import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
from scipy.optimize import linear_sum_assignment

from benchmarks.synthetic import scratch_folder
from data_modules.geometry import iou_3d
from data_modules.sources.kitti import VAL_SEQUENCES, by_frame
from data_modules.sources.kitti_files import DONT_CARE, read_calibration, read_labels
from reid_lightning.cli import run
from reid_lightning.tracking.datasets import MATCH_IOU
from reid_lightning.tracking.metrics import Overlaps, TrackScores, score_tracks

THRESHOLDS = (0.6, 0.7, 0.75, 0.8, 0.85, 0.9)


def judged_frames(folder: Path, results: Path) -> list[tuple[Overlaps, np.ndarray, np.ndarray]]:
    """Each frame without what the rules ignore, with its boxes' own scores and their tracks' mean scores."""
    calibration, path = read_calibration(folder / "calib" / results.name), folder / "label_02" / results.name
    lines = [line.split() for line in path.read_text().splitlines()]
    counted = {(int(w[0]), int(w[1])) for w in lines if w[2] == "Car" and float(w[3]) == 0 and int(w[4]) <= 2}
    cars = [label for label in read_labels(results) if label.category == "car"]
    truth, found, scores = by_frame(read_labels(path)), by_frame(cars), defaultdict(list)
    for label in cars:
        scores[label.track_id].append(label.score)
    frames = []
    for number in sorted({*truth, *found}):
        true, ours = [label for label in truth[number] if label.category in ("car", "van")], found[number]
        overlap = iou_3d(calibration.lidar_boxes(true), calibration.lidar_boxes(ours))
        counts = np.array([(number, label.track_id) in counted for label in true], bool)
        low, high = np.reshape([label.rectangle_px for label in ours], (-1, 2, 2)).swapaxes(0, 1)
        kept = (high - low)[:, 1] > 25
        for region in (
            np.array(label.rectangle_px) for label in truth[number] if label.category == DONT_CARE
        ):
            shared = (np.minimum(high, region[2:]) - np.maximum(low, region[:2])).clip(0).prod(1)
            kept &= shared <= (high - low).prod(1) / 2
        rows, columns = linear_sum_assignment(overlap * (overlap >= MATCH_IOU), maximize=True)
        matched = overlap[rows, columns] >= MATCH_IOU
        kept[columns[matched]] = counts[rows[matched]]
        ours = [label for label, keep in zip(ours, kept, strict=True) if keep]
        true_ids, ids = (np.array([label.track_id for label in part], int) for part in (true, ours))
        own, mean = np.array([label.score for label in ours]), np.array([np.mean(scores[i]) for i in ids])
        frames.append((Overlaps(true_ids[counts], ids, overlap[counts][:, kept]), own, mean))
    return frames


def summary(sequences: list, threshold: float, online: bool) -> dict[str, float]:
    def above(frame: Overlaps, own: np.ndarray, mean: np.ndarray) -> Overlaps:
        kept = (own if online else mean) >= threshold
        return Overlaps(frame.true_ids, frame.track_ids[kept], frame.similarity[:, kept])

    scores = (score_tracks((above(*frame) for frame in frames), MATCH_IOU) for frames in sequences)
    return sum(scores, TrackScores()).summary()


def main(root: str, detections: str) -> None:
    with scratch_folder() as scratch:
        run(["track", "kitti", root, "--detections", detections, "--out", str(scratch / "results")])
        judged = {p.stem: judged_frames(Path(root) / "training", p) for p in (scratch / "results").iterdir()}
    val = [frames for name, frames in judged.items() if name in VAL_SEQUENCES]
    train = [frames for name, frames in judged.items() if name not in VAL_SEQUENCES]
    for online, rule in (False, "tracks by mean score"), (True, "boxes by score so far"):
        on_val = {threshold: summary(val, threshold, online) for threshold in THRESHOLDS}
        chosen = {"train": max(THRESHOLDS, key=lambda threshold: summary(train, threshold, online)["mota"])}
        chosen["val"] = max(THRESHOLDS, key=lambda threshold: on_val[threshold]["mota"])
        for split, threshold in chosen.items():
            figures = ", ".join(f"{name} {value:.4g}" for name, value in on_val[threshold].items())
            print(f"Dropping {rule}, threshold {threshold} from {split}: {figures}")


if __name__ == "__main__":
    main(*sys.argv[1:])
