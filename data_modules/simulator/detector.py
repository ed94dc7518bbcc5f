"""The mistakes of a LiDAR detector, which grow as an object's points get fewer."""

import numpy as np
from numpy.random import Generator

from data_modules.frames import Boxes
from data_modules.geometry import wrap_angle
from data_modules.simulator.street import Snapshot

_USUAL_SIZES_M = {
    "car": (4.4, 1.83, 1.62),
    "truck": (7.5, 2.4, 3.0),
    "bus": (10.5, 2.55, 3.4),
    "pedestrian": (0.8, 0.68, 1.76),
    "bicycle": (1.8, 0.68, 1.75),
    "motorcycle": (2.1, 0.75, 1.72),
}
_MISTAKEN_FOR = {
    "car": ("truck",),
    "truck": ("car", "bus"),
    "bus": ("truck",),
    "pedestrian": ("bicycle",),
    "bicycle": ("motorcycle", "pedestrian"),
    "motorcycle": ("bicycle",),
    "pole": ("pedestrian", "pedestrian", "pedestrian", "bicycle"),
    "hedge": ("car", "car", "pedestrian", "bicycle", "motorcycle"),
    "cabinet": ("car", "car", "truck", "pedestrian", "motorcycle"),
    "building": ("truck", "bus", "car"),
}


def detect(snapshot: Snapshot, returns: np.ndarray, near: np.ndarray, rng: Generator) -> Boxes:
    """Detections of the snapshot's `near` things, given how many points fell on each."""
    boxes, categories, scores = [], [], []
    for thing in np.flatnonzero(near):
        kind, box, points = snapshot.kinds[thing], snapshot.boxes[thing], returns[thing]
        noticed = 1 - np.exp(-(points + 0.2) / 4)
        real = kind in _USUAL_SIZES_M
        if rng.random() > noticed * (0.97 if real else 0.12):
            continue
        doubt = 1 / np.sqrt(1 + points / 12) if real else 1.0
        category = kind if real and rng.random() > 0.06 * doubt else str(rng.choice(_MISTAKEN_FOR[kind]))
        if not real:
            box = _false_box(box, np.array(_USUAL_SIZES_M[category]), rng)
        for extra in range(1 + (rng.random() < 0.03)):  # now and then a second, poorer box survives NMS
            boxes.append(_disturb(box, category, doubt + 2 * extra, rng))
            categories.append(category)
            scores.append(rng.normal(2.5 - 3 * doubt - 2 * extra - (not real), 0.7))
    return Boxes(np.reshape(boxes, (-1, 7)), categories, scores=1 / (1 + np.exp(-np.array(scores))))


def _false_box(clutter: np.ndarray, size_m: np.ndarray, rng: Generator) -> np.ndarray:
    """A box of the usual size, on the side of the clutter that faces the sensor."""
    left = np.array([-np.sin(clutter[6]), np.cos(clutter[6])])
    centre = clutter[:2] - np.sign(left @ clutter[:2]) * left * (clutter[4] / 2 if clutter[3] > 7 else 0)
    return np.array([*centre, size_m[2] / 2, *size_m, clutter[6] + rng.normal(0, 0.3)])


def _disturb(box: np.ndarray, category: str, doubt: float, rng: Generator) -> np.ndarray:
    noise = rng.standard_t(5, 7).clip(-4, 4) * (0.35 + doubt)
    on_foot = category == "pedestrian"
    guessed = 0.15 + 0.6 * min(doubt, 1)  # what cannot be seen is filled in from the class
    size_m = box[3:6] ** (1 - guessed) * np.array(_USUAL_SIZES_M[category]) ** guessed
    size_m *= np.exp(noise[3:6] * ([0.08, 0.07, 0.03] if on_foot else [0.04, 0.03, 0.035]))
    shift = complex(noise[0] * (0.04 + 0.025 * box[3]), noise[1] * (0.04 + 0.015 * box[4])) * np.exp(
        1j * box[6]
    )
    flipped = rng.random() < (0.2 if on_foot else 0.1) * doubt
    yaw_rad = (
        box[6] + noise[6] * (0.25 if on_foot else 0.12 / np.sqrt(box[3]) / box[4] ** 0.5) + np.pi * flipped
    )
    return np.array(
        [box[0] + shift.real, box[1] + shift.imag, box[2] + 0.05 * noise[2], *size_m, wrap_angle(yaw_rad)]
    )
