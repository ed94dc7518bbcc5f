"""Waymo range images to points, against the official package, on one core: `make bench-waymo`.

The frame is simulated and full-size: five lasers, both returns, and pixel poses for TOP.
"""

import json
import sys
import tempfile
from pathlib import Path

import numpy as np

from benchmarks.timing import best_seconds, show_ratio
from data_modules.sources.waymo import protos
from data_modules.sources.waymo.points import to_points
from data_modules.sources.waymo.v1 import read_frames, read_sweeps
from tests.waymo_oracle.launch import PYTHON, run_official


def main() -> None:
    if not PYTHON:
        sys.exit("This benchmark needs the official Waymo package. Run `make bench-waymo`.")
    with tempfile.TemporaryDirectory() as folder:
        official = json.loads(run_official("time", folder))
        (frame,) = read_frames(next(Path(folder).glob("training/*.tfrecord")))
    sweeps, pose = read_sweeps(frame), np.reshape(frame.pose.transform, (4, 4))
    assert len(to_points(sweeps, pose)[0]) == official["points"]

    ours_s = best_seconds(lambda: to_points(sweeps, pose), 20)
    way, official_s = min(official["convert"].items(), key=lambda item: item[1])
    show_ratio(
        "Waymo range images to points", ours_s, official_s, f"the official package at its best, {way}", 5
    )

    payload = frame.SerializeToString()
    ours_s = best_seconds(lambda: to_points(read_sweeps(protos.Frame.FromString(payload)), pose))
    show_ratio("Waymo v1 record to points", ours_s, official["record"], "the official frame_utils", 5)


if __name__ == "__main__":
    main()
