"""Finer classes for Waymo's vehicles, from its point segmentation labels."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from data_modules.frames import Boxes
from data_modules.geometry import crop_boxes, snapped_bev_iou
from data_modules.sources.waymo.points import to_points
from data_modules.sources.waymo.records import Record

# Segmentation classes that may vote. 5 is the motorcyclist, whom Waymo boxes together with the motorcycle.
FINE_CLASSES = {1: "car", 2: "truck", 3: "bus", 4: "other_vehicle", 5: "motorcycle", 13: "motorcycle"}
VEHICLES = frozenset({"vehicle", *FINE_CLASSES.values()})


def vote(records: Iterable[Record]) -> dict[str, str]:
    """For each vehicle track with labelled points in its boxes, the class that most of those points have."""
    votes: dict[str, Counter[str]] = defaultdict(Counter)
    for record in records:
        (sweep,) = record.sweeps
        if not sweep.segmentation:
            continue
        sweep = replace(sweep, returns=sweep.returns[: len(sweep.segmentation)])
        points, _ = to_points([sweep], record.world_from_vehicle)
        pairs = zip(sweep.returns, sweep.segmentation, strict=True)
        points[:, 3] = np.concatenate([labels[image[..., 0] > 0, 1] for image, labels in pairs])
        truth = record.truth
        crops = crop_boxes(points, truth.boxes)
        for track, category, crop in zip(truth.track_ids or [], truth.categories, crops, strict=True):
            if category == "vehicle":
                for label, name in FINE_CLASSES.items():
                    votes[track][name] += int(np.count_nonzero(crop[:, 3] == label))
    return {track: counts.most_common(1)[0][0] for track, counts in votes.items() if counts.total()}


def refine_truth(truth: Boxes, classes: dict[str, str]) -> Boxes:
    labels = zip(truth.track_ids or [], truth.categories, strict=True)
    return replace(truth, categories=[classes.get(track, category) for track, category in labels])


def refine_detections(detections: Boxes, truth: Boxes) -> Boxes:
    """A detector says only "vehicle". To match at all, it takes the class of the vehicle it overlaps most."""
    overlaps = snapped_bev_iou(detections.boxes, truth.boxes) * [
        name in VEHICLES for name in truth.categories
    ]
    categories = [
        truth.categories[row.argmax()] if category == "vehicle" and row.any() else category
        for category, row in zip(detections.categories, overlaps, strict=True)
    ]
    return replace(detections, categories=categories)
