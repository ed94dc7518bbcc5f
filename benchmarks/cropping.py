"""Cropping every box of a simulated scan, against a loop over the nuScenes devkit's `points_in_box`.

Both return each box's points in its box frame, and must agree to 0.1 mm. The devkit's boxes are built
beforehand. Times are the best of 20 runs and of 10, on one core.
"""

from functools import partial

import numpy as np
from threadpoolctl import threadpool_limits

from benchmarks.timing import best_seconds, show_ratio
from data_modules.geometry import crop_boxes
from data_modules.simulator import SimulatorSource
from tests.reference.cropping import crop_with_devkit, devkit_boxes


def main() -> None:
    threadpool_limits(1)
    for beams, crowding in ((32, 1), (64, 1), (64, 10)):
        source = SimulatorSource(beams=beams, crowding=crowding, cameras=False)
        frame = next(source.frames(source.scenes()["train"][0]))
        assert frame.truth is not None
        points, boxes = frame.points, frame.truth.boxes[:200]
        ours = partial(crop_boxes, points, boxes)
        theirs = partial(crop_with_devkit, points, devkit_boxes(boxes))
        np.testing.assert_allclose(np.concatenate(ours()), np.concatenate(theirs()), atol=1e-4)
        name = f"Cropping {len(boxes)} boxes from {len(points):,} points"
        show_ratio(name, best_seconds(ours, 20), best_seconds(theirs, 10), "a loop over points_in_box", 10)


if __name__ == "__main__":
    main()
