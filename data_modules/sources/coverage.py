"""Whether a detector's results belong to the data at hand."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from pathlib import Path

import numpy as np

from data_modules.errors import InputError
from data_modules.frames import Boxes
from data_modules.geometry import snapped_bev_iou
from data_modules.sources.splitting import listing

logger = logging.getLogger(__name__)

_ENOUGH_MATCHES = 200
_FEWEST_MATCHES = 10  # for a median that one poor box cannot sway


def keep_detected(
    splits: Mapping[str, Sequence[str]], detected: Collection[str], detections: Path
) -> dict[str, list[str]]:
    """Leave out the scenes that the detections do not cover, and say so."""
    kept = {split: [name for name in names if name in detected] for split, names in splits.items()}
    if not any(kept.values()):
        raise InputError(
            f"{detections} has no detections for any scene here "
            f"({listing(name for names in splits.values() for name in names)}). "
            "Give the detector's results for this download, or leave out --detections to use true boxes."
        )
    for split, names in splits.items():
        if absent := [name for name in names if name not in detected]:
            logger.warning(
                f"{detections} does not cover {len(absent)} of the {len(names)} {split} scenes, "
                f"so these are left out: {listing(absent)}."
            )
    return {split: names for split, names in kept.items() if names}


def rise_over_truth(frames: Iterable[tuple[Boxes, Boxes]], detections: Path) -> float:
    """Compare the first (detected, true) boxes that match, and refuse detections that never do.

    Returns:
        How far detections lie above their objects, in heights, to the nearest half. -0.5 means that they
        are given by their bottom centre.
    """
    detected_names: set[str] = set()
    true_names: set[str] = set()
    rises: list[float] = []
    for detected, truth in frames:
        for i, j in zip(*np.nonzero(snapped_bev_iou(detected.boxes, truth.boxes)), strict=True):
            if detected.categories[i] == truth.categories[j]:
                rises.append((detected.boxes[i, 2] - truth.boxes[j, 2]) / detected.boxes[i, 5])
        detected_names.update(detected.categories)
        true_names.update(truth.categories)
        if len(rises) >= _ENOUGH_MATCHES:
            break
    if not rises:
        raise InputError(
            f"No detection in {detections} ({listing(sorted(detected_names)) or 'there are none'}) overlaps "
            f"a true box of its class ({listing(sorted(true_names), 12)}). "
            "Check their class names, frame numbers and coordinate frame."
        )
    return round(2 * float(np.median(rises))) / 2 if len(rises) >= _FEWEST_MATCHES else 0.0


def require_agreement(frames: Iterable[tuple[Boxes, Boxes]], detections: Path) -> None:
    """Refuse detections that match no true box, or that float above or below their objects."""
    if rise := rise_over_truth(frames, detections):
        raise InputError(
            f"The boxes in {detections} lie about {abs(rise):g} of their height "
            f"{'above' if rise > 0 else 'below'} the true ones. Check whether each file gives a box's middle "
            "or its bottom."
        )
