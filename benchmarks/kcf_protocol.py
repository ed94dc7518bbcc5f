"""How a 2D tracker is scored on a sequence. It needs only NumPy, since OpenCV's environment runs it too."""

import time
from collections.abc import Callable

import numpy as np

WINDOW = 30
_NUDGES_PX = np.array([(1, 1, 0, 0), (1, -1, 0, 0), (-1, 1, 0, 0), (-1, -1, 0, 0)])

# From the first frame and box, a function that takes each later frame and returns a box.
Start = Callable[[np.ndarray, np.ndarray], Callable]


def centre_errors_px(
    start: Start, frames: np.ndarray, truth: np.ndarray, nudge_px: np.ndarray | int = 0
) -> np.ndarray:
    """The error in each frame. As in OTB, the given first box counts."""
    update = start(frames[0], truth[0] + nudge_px)
    offsets = np.array([truth[0], *map(update, frames[1:])]) - truth
    return np.linalg.norm(offsets[:, :2] + offsets[:, 2:] / 2, axis=1)


def score(start: Start, frames: np.ndarray, truth: np.ndarray) -> dict[str, float]:
    """Precisions, and the CPU seconds a frame over the windows, where trackers are mostly on target."""
    whole = centre_errors_px(start, frames, truth)  # also warms up
    # One run on a hard sequence is partly luck, so the first box is also moved a little.
    nudged = [centre_errors_px(start, frames, truth, nudge_px) for nudge_px in _NUDGES_PX]
    began = time.process_time()
    windows = [
        centre_errors_px(start, frames[first : first + WINDOW], truth[first : first + WINDOW])
        for first in range(0, len(frames), WINDOW)
    ]
    return {
        "frame_s": (time.process_time() - began) / len(frames),
        "whole_20px": float(np.mean(whole <= 20)),
        "nudged_20px": float(np.mean(np.array(nudged) <= 20)),
        "windows_5px": float(np.mean(np.concatenate(windows) <= 5)),
    }
