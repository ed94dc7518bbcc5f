"""A frame of 200 objects with `fast`, in CPU seconds on one thread, against the 100 ms that 10 Hz allows.

    python -m benchmarks.tracking [CHECKPOINT]

It covers cropping the scan, encoding, scoring and tracking, on a crowded simulated street. Without a
checkpoint the weights are random, which costs the same. Then memory is followed over 10,000 frames.
"""

import pickle
import sys
import time
from unittest.mock import patch

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from benchmarks.timing import show_ratio
from data_modules.simulator import SimulatorSource
from reid_lightning.matcher import Matcher
from reid_lightning.tracking import Tracker
from tests.reference.tracking import passing_traffic, untrained_fast

OBJECTS, FRAMES, WARM_FRAMES = 200, 50, 10


def time_frames(matcher: Matcher) -> None:
    source = SimulatorSource(
        frames_per_scene=FRAMES, rate_hz=10, beams=64, crowding=10, cameras=False, seed=5
    )
    with patch("data_modules.simulator.source.LABELLED_RANGE_M", 60):  # the usual range holds too few
        frames = list(source.frames(source.scenes()["train"][1]))
    for poses in True, False:
        tracker, times_s = Tracker(matcher, moving_sensor=not poses), []
        for frame in frames:
            assert frame.truth is not None and len(frame.truth) >= OBJECTS
            rows = np.argsort(np.hypot(*frame.truth.boxes[:, :2].T))[:OBJECTS]
            boxes, names = frame.truth.boxes[rows], [frame.truth.categories[row] for row in rows]
            boxes[:, :2] += np.random.default_rng(len(times_s)).normal(0, 0.1, (len(boxes), 2))
            start = time.process_time()
            encodings, pose = (
                matcher.encode_frame(frame.points, boxes),
                frame.world_from_ego if poses else None,
            )
            tracker.update(frame.timestamp_s, boxes, names, encodings=encodings, world_from_sensor=pose)
            times_s.append(time.process_time() - start)
        name = (
            f"Tracking {OBJECTS} objects in {len(frame.points):,} points, {'with' if poses else 'no'} poses"
        )
        name += f" (slowest frame after the first {1e3 * max(times_s[1:]):.0f} ms)"
        show_ratio(name, float(np.median(times_s[WARM_FRAMES:])), 0.1, "real time at 10 Hz", 1)


def follow_memory(matcher: Matcher) -> None:
    rng, tracker, sizes = np.random.default_rng(0), Tracker(matcher), []
    encodings = matcher.encode(list(rng.random((8, 30, 4))))
    for number, (time_s, boxes) in enumerate(passing_traffic(10_000), start=1):
        tracker.update(time_s, boxes, encodings=encodings)
        if number in (1000, 10_000):
            sizes.append(len(pickle.dumps(tracker)))
    print(f"The tracker's whole state: {sizes[0]:,} bytes at frame 1,000, {sizes[1]:,} at frame 10,000")


def main(checkpoint: str | None = None) -> None:
    threadpool_limits(1)
    torch.set_num_threads(1)
    matcher = Matcher.load(checkpoint) if checkpoint else untrained_fast()
    time_frames(matcher)
    follow_memory(matcher)


if __name__ == "__main__":
    main(*sys.argv[1:])
