"""Precision and speed on the OTB sequences in `REID_REAL_DATA/otb`, against OpenCV: `make bench-kcf`.

All trackers get the same decoded frames. Times are CPU seconds on one thread.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image
from threadpoolctl import threadpool_limits

from benchmarks.kcf_protocol import Start, score
from benchmarks.timing import show_ratio
from reid_lightning.tracking import DCF, KCF, MOSSE, KCFBatch

_TARGETS = 64


def starter(kind: type[KCF], **settings: object) -> Start:
    return lambda frame, box: kind(frame, box, **settings).update


TRACKERS = {
    "KCF": starter(KCF),
    "KCF, no recovery": starter(KCF, recover=False),
    "KCF, no loss test": starter(KCF, min_psr=0),
    "KCF, with colour": starter(KCF, colour_weight=2),
    "KCF, fixed size": starter(KCF, scale_step=1),
    "KCF, polynomial": starter(KCF, kernel="polynomial"),
    "KCF, raw": starter(KCF, features="raw"),
    "DCF": starter(DCF),
    "MOSSE": starter(MOSSE),
}


def read_sequence(folder: Path) -> tuple[np.ndarray, np.ndarray]:
    """(T, H, W, 3) RGB frames and their (T, 4) true boxes."""
    frames = np.stack([Image.open(path).convert("RGB") for path in sorted(folder.glob("img/*.jpg"))])
    lines = (folder / "groundtruth_rect.txt").read_text().replace(",", " ").splitlines()
    return frames, np.loadtxt(lines) - [1, 1, 0, 0]  # OTB counts pixels from 1


def opencv_scores(python: str, frames: np.ndarray, truth: np.ndarray) -> dict[str, dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        np.savez(path := Path(folder, "sequence.npz"), frames=frames, truth=truth)
        return json.loads(subprocess.check_output([python, "-m", "benchmarks.kcf_opencv", path]))


def time_batch(frames: np.ndarray) -> None:
    corners = np.random.default_rng(0).uniform(0, np.array(frames.shape[2:0:-1]) - 40, (_TARGETS, 2))
    boxes = np.hstack([corners, np.full_like(corners, 40)])

    def frame_s(updates: list[Callable]) -> float:
        began = time.process_time()
        for frame in frames[1:11]:
            for update in updates:
                update(frame)
        return (time.process_time() - began) / 10

    batch_s = frame_s([KCFBatch(frames[0], boxes).update])
    loop_s = frame_s(list(map(partial(TRACKERS["KCF"], frames[0]), boxes)))
    show_ratio(f"KCFBatch, a frame of {_TARGETS} targets", batch_s, loop_s, "a loop over KCF", 1)


def main() -> None:
    python, real = os.environ.get("REID_OPENCV_PYTHON"), os.environ.get("REID_REAL_DATA")
    folders = sorted(path.parent for path in Path(real).glob("otb/*/groundtruth_rect.txt")) if real else []
    if not python or not folders:
        sys.exit("This benchmark needs OpenCV and FOLDER/otb. Run `make bench-kcf REID_REAL_DATA=FOLDER`.")
    threadpool_limits(1)
    for folder in folders:
        frames, truth = read_sequence(folder)
        scores = {name: score(start, frames, truth) for name, start in TRACKERS.items()}
        scores |= opencv_scores(python, frames, truth)
        print(f"{folder.name:26}", *(f"{column:>12}" for column in scores["KCF"]))
        for name, figures in scores.items():
            print(f"{name:26}", *(f"{figure:12.3g}" for figure in figures.values()))
        ours_s, theirs_s = scores["KCF"]["frame_s"], scores["OpenCV CSRT"]["frame_s"]
        show_ratio(f"KCF on {folder.name}, a frame", ours_s, theirs_s, "OpenCV's CSRT", 3)
    time_batch(frames)


if __name__ == "__main__":
    main()
