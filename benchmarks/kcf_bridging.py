"""Bridging missed detections in the camera images, against coasting, on simulated scenes with three seeds.

A gap is the frames, up to 3 s, in which an object with three or more detections has none. Its error is the
distance on the ground between the object and the track of its last detection. Both arms meet the same gaps.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache
from itertools import product

import numpy as np
from scipy.optimize import linear_sum_assignment
from threadpoolctl import threadpool_limits

from data_modules.frames import Frame
from data_modules.geometry import bev_iou
from data_modules.simulator import SimulatorSource
from reid_lightning.tracking import CameraBridge, Tracker

_SCENES, _SCENE_S, _GAP_S = 3, 10, 3.0
_OUTAGE_S, _OUTAGE_EVERY_S = 2.0, 5.0


def scenes(seed: int, rate_hz: int) -> Iterator[list[Frame]]:
    source = SimulatorSource(0, _SCENES, _SCENE_S * rate_hz, rate_hz, seed=seed)
    for scene in source.scenes()["val"]:
        yield [
            replace(frame, cameras=tuple(replace(c, load_image=cache(c.load_image)) for c in frame.cameras))
            for frame in source.frames(scene)
        ]


def follow(frames: list[Frame], outages: bool, make_bridge: Callable | None) -> tuple[list[tuple], int]:
    """A row for each frame of a gap, and how many gaps ended under another id.

    A row is the error in metres, its part across the line of sight, and whether a camera measured the track.
    """
    tracker, rng = Tracker(), np.random.default_rng(list(frames[0].key.encode()))
    bridge = make_bridge(tracker) if make_bridge else None
    phases_s: dict[str, float] = {}
    latest: dict[str, tuple[int, float]] = {}  # the track and the time of each object's last detection
    in_gap: set[str] = set()
    gaps, switches, hits = [], 0, Counter[str]()
    for frame in frames:
        found, truth, now_s = frame.detections, frame.truth, frame.timestamp_s
        overlaps = bev_iou(found.boxes, truth.boxes)
        matches = zip(*linear_sum_assignment(overlaps, maximize=True), strict=True)
        names = {row: truth.track_ids[column] for row, column in matches if overlaps[row, column] > 0.1}
        for name in truth.track_ids:
            phases_s.setdefault(name, rng.uniform(0, _OUTAGE_EVERY_S))
        out = [outages and (now_s + phases_s[name]) % _OUTAGE_EVERY_S < _OUTAGE_S for name in truth.track_ids]
        rows = np.flatnonzero(~(overlaps[:, out] > 0.1).any(1))
        ids = tracker.update(
            now_s,
            found.boxes[rows],
            [found.categories[row] for row in rows],
            scores=found.scores[rows],
            world_from_sensor=frame.world_from_ego,
        )
        carried = bridge.update(frame.cameras) if bridge else ()
        for row, track in zip(rows, ids, strict=True):
            if name := names.get(row):
                switches += name in in_gap and latest[name][0] != track
                in_gap.discard(name)
                latest[name] = track, now_s
                hits[name] += 1
        tracks = tracker.tracks()
        for name, box in zip(truth.track_ids, truth.boxes, strict=True):
            if hits[name] >= 3 and 0 < now_s - latest[name][1] <= _GAP_S:
                in_gap.add(name)
                track, place = latest[name][0], complex(*box[:2])
                error = (complex(*tracks.boxes[tracks.ids == track][0, :2]) - place) * abs(place) / place
                gaps.append((abs(error), abs(error.imag), track in carried))
    return gaps, switches


def main() -> None:
    threadpool_limits(1)
    print("Simulated gaps, coasting -> bridged. Sideways errors are over the frames that a camera measured.")
    arms = list(product((False, True), (None, CameraBridge)))
    for rate_hz, seed in product((10, 2), range(3)):
        results = [[follow(frames, *arm) for arm in arms] for frames in scenes(seed, rate_hz)]
        gaps = [np.array([row for each in results for row in each[arm][0]]) for arm in range(len(arms))]
        switches = [sum(each[arm][1] for each in results) for arm in range(len(arms))]
        for name, arm in (("own misses", 0), ("outages", 2)):
            coasting, bridged = gaps[arm : arm + 2]
            seen = bridged[:, 2] > 0
            print(
                f"{rate_hz:2} Hz, seed {seed}, {name:10}: {seen.sum()} of {len(seen)} frames measured; "
                f"error {coasting[:, 0].mean():.3f} -> {bridged[:, 0].mean():.3f} m; "
                f"sideways {coasting[seen, 1].mean():.3f} -> {bridged[seen, 1].mean():.3f} m; "
                f"switches {switches[arm]} -> {switches[arm + 1]}",
                flush=True,
            )


if __name__ == "__main__":
    main()
