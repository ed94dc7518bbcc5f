"""OpenCV's side of `benchmarks.kcf`, run in its own environment: scores of a saved sequence, as JSON."""

import json
import sys
from collections.abc import Callable
from functools import partial

import numpy as np

from benchmarks.kcf_protocol import score


def start(create: Callable, frame: np.ndarray, box: np.ndarray) -> Callable:
    tracker, last = create(), tuple(int(value) for value in box)
    tracker.init(frame, last)

    def update(frame: np.ndarray) -> tuple:
        nonlocal last
        found, box = tracker.update(frame)
        last = box if found else last  # like ours, a lost tracker answers with its last box
        return last

    return update


if __name__ == "__main__":
    import cv2

    cv2.setNumThreads(1)
    saved = np.load(sys.argv[1])
    bgr, truth = np.ascontiguousarray(saved["frames"][..., ::-1]), saved["truth"]
    never_lost = cv2.TrackerKCF.Params()
    never_lost.detect_thresh = 0
    trackers = {
        "OpenCV KCF": cv2.TrackerKCF.create,
        "OpenCV KCF, no loss test": partial(cv2.TrackerKCF.create, never_lost),
        "OpenCV CSRT": cv2.TrackerCSRT.create,
    }
    print(json.dumps({name: score(partial(start, each), bgr, truth) for name, each in trackers.items()}))
