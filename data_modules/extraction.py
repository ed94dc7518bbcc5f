"""From the frames of a scene to its observations: match, crop, and cut the image. One way for all sources."""

import logging
import math
import zlib
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
from scipy.optimize import linear_sum_assignment

from data_modules import geometry
from data_modules.camera_crops import crop_images
from data_modules.errors import InputError, unknown_name
from data_modules.frames import Boxes, Frame
from data_modules.shapes import GROUND_M, SHAPE_POINTS, dense_shape, thin

logger = logging.getLogger(__name__)

OVERLAPS = {"snapped": geometry.snapped_bev_iou, "bev": geometry.bev_iou, "3d": geometry.iou_3d}
_BASE_COLUMNS = ("category", "track_id", "frame", "timestamp_s", "box", "score", "range_m", "visibility")


@dataclass(frozen=True)
class ExtractionSettings:
    """What becomes an observation, and what is stored with it.

    Args:
        min_score: Keep detections that score above this.
        overlap: `snapped` is the paper's bird's-eye IoU of boxes turned to the nearest axis; `bev` and `3d`
            are true rotated IoUs.
        min_iou: A true positive overlaps its object by more than this.
        min_points: Drop observations with fewer points. Waymo eval 2 is 2.
        require_image: Drop observations that no camera sees. With `min_points` 2 this is Waymo eval 1.
        max_points: Keep at most this many points of a crop, drawn at random. By default all are kept.
        images: Store a camera crop, where the source has cameras.
        shapes: Store a dense shape for each identity, for the shape loss.
        context: Store the points around each box and its true box, and keep poor detections too, for
            training a box refiner.
        context_points: Keep at most this many of the points around a box.
    """

    min_score: float = 0.01
    overlap: str = "snapped"
    min_iou: float = 0.01
    min_points: int = 0
    require_image: bool = False
    max_points: int | None = None
    images: bool = True
    shapes: bool = False
    context: bool = False
    context_points: int = 512

    def __post_init__(self) -> None:
        if self.overlap not in OVERLAPS:
            raise unknown_name("overlap rule", self.overlap, OVERLAPS)
        if not math.isfinite(self.min_score):
            raise InputError(f"min_score is {self.min_score}. Give a finite number, such as 0.1.")
        if not 0 <= self.min_iou < 1:
            raise InputError(f"min_iou is {self.min_iou}. Give a fraction from 0 to below 1.")
        for name, least in (
            ("min_points", 0),
            ("max_points", max(self.min_points, 1)),
            ("context_points", 1),
        ):
            if (value := getattr(self, name)) is not None and value < least:
                raise InputError(f"{name} is {value}. Give at least {least}.")
        if self.require_image and not self.images:
            raise InputError("require_image needs images. Turn images on, or require_image off.")


class Refiner(Protocol):
    """Improves detected boxes before they are matched and cropped. It is pickled for worker processes."""

    def __call__(self, points: np.ndarray, boxes: np.ndarray) -> np.ndarray:
        """Better (K, 7) boxes, from an (N, 3) or (N, 4) scan and (K, 7) boxes in the ego frame."""

    def describe(self) -> dict[str, Any]:
        """JSON that tells this refiner from any other."""


@dataclass(frozen=True)
class Matches:
    """What each of K detections is. One that is neither matched nor false is a poor detection."""

    matched: np.ndarray  # (K,) bool: a true positive
    false: np.ndarray  # (K,) bool: it touches no true box of any class
    target: np.ndarray  # (K,) the row of its true box: the assigned one, else the best of its class, else -1


def match(detections: Boxes, truth: Boxes, settings: ExtractionSettings) -> Matches:
    """Assign detections to true boxes of their class, one to one, for the largest total overlap."""
    overlaps = OVERLAPS[settings.overlap](detections.boxes, truth.boxes)
    same_class = np.array(detections.categories, str)[:, None] == np.array(truth.categories, str)
    gains = overlaps * same_class
    target = np.pad(gains, ((0, 0), (1, 0))).argmax(axis=1) - 1
    rows, columns = linear_sum_assignment(gains, maximize=True)
    good = gains[rows, columns] > settings.min_iou
    target[rows[good]] = columns[good]
    return Matches(np.isin(np.arange(len(detections)), rows[good]), ~overlaps.any(axis=1), target)


def extract_scene(
    scene: str, frames: Iterable[Frame], settings: ExtractionSettings, refine: Refiner | None = None
) -> dict[str, list[Any]]:
    """The columns of `table.write_table` for one scene, but for `observation_id`.

    A scene with no labelled frame has no `track_id` column, as a null there would mean "false positive".
    For the same reason, unlabelled frames of a labelled scene are left out.
    """
    rng = np.random.default_rng(zlib.crc32(scene.encode()))
    by_labelling: dict[bool, list[dict[str, Any]]] = defaultdict(list)
    views: dict[str, list[np.ndarray]] = defaultdict(list)
    for frame in frames:
        _check_boxes(frame.key, frame.truth, frame.detections)
        by_labelling[_is_labelled(frame)] += _extract_frame(frame, settings, refine, rng)
        if settings.shapes and frame.truth is not None and frame.truth.track_ids is not None:
            crops = geometry.crop_boxes(frame.points, frame.truth.boxes)
            for track_id, box, crop in zip(frame.truth.track_ids, frame.truth.boxes, crops, strict=True):
                views[track_id].append(thin(crop[crop[:, 2] > GROUND_M - box[5] / 2, :3], SHAPE_POINTS, rng))

    labelled = True in by_labelling or not by_labelling
    if labelled and by_labelling[False]:
        logger.warning("Scene %s: left out %d boxes of unlabelled frames.", scene, len(by_labelling[False]))
    rows = by_labelling[labelled]
    names = [name for name in _BASE_COLUMNS if labelled or name != "track_id"] + ["points"]
    names += ["image"] * settings.images + ["context", "true_box"] * settings.context
    columns = {"scene": [scene] * len(rows)} | {name: [row.get(name) for row in rows] for name in names}
    if settings.shapes and labelled:
        ids = columns["track_id"]
        columns["shape"] = [dense_shape(views.pop(i), rng) if i in views else None for i in ids]
    return columns


def _is_labelled(frame: Frame) -> bool:
    return frame.truth is not None and (frame.truth.track_ids is not None or not len(frame.truth))


def _check_boxes(key: str, *groups: Boxes | None) -> None:
    for group in groups:
        if group and not (np.isfinite(group.boxes).all() and (group.boxes[:, 3:6] > 0).all()):
            raise InputError(
                f"Frame {key} has a box with a NaN or a size of 0 or less. Correct or remove it."
            )


def _subset(group: Boxes, keep: np.ndarray) -> Boxes:
    rows = np.flatnonzero(keep)
    scores = None if group.scores is None else group.scores[rows]
    return Boxes(group.boxes[rows], [group.categories[row] for row in rows], scores=scores)


def _candidates(frame: Frame, settings: ExtractionSettings, refine: Refiner | None) -> tuple[Boxes, Matches]:
    """The boxes to crop: the detections, or the true boxes where there is no detector."""
    truth = frame.truth or Boxes(np.empty((0, 7)), [])
    detections = frame.detections
    if detections is None:
        if refine is not None:
            raise InputError("A refiner improves detected boxes, and there are none. Give --detections.")
        return truth, Matches(np.ones(len(truth), bool), np.zeros(len(truth), bool), np.arange(len(truth)))
    if detections.scores is not None:
        detections = _subset(detections, detections.scores > settings.min_score)
    if refine is not None and len(detections):
        detections = replace(detections, boxes=np.asarray(refine(frame.points, detections.boxes), np.float64))
        _check_boxes(f"{frame.key}, once refined,", detections)
    return detections, match(detections, truth, settings)


def _extract_frame(
    frame: Frame, settings: ExtractionSettings, refine: Refiner | None, rng: np.random.Generator
) -> list[dict[str, Any]]:
    found, matches = _candidates(frame, settings, refine)
    keep = matches.matched | matches.false | (settings.context & (matches.target >= 0))
    if not _is_labelled(frame):
        keep[:] = True
    keep &= np.array([category not in frame.ignored_categories for category in found.categories], bool)
    found, matched, targets = _subset(found, keep), matches.matched[keep], matches.target[keep]

    def stored(boxes: np.ndarray) -> list[list[float]]:
        pose = frame.world_from_ego
        return (boxes if pose is None else geometry.transform_boxes(pose, boxes)).tolist()

    crops = geometry.crop_boxes(frame.points, found.boxes)
    images = crop_images(frame.cameras if settings.images else (), found.boxes)
    surroundings = geometry.crop_cylinders(frame.points, found.boxes) if settings.context else []
    truth = frame.truth
    true_boxes = stored(truth.boxes) if truth else []
    rows = []
    for i, box in enumerate(stored(found.boxes)):
        if len(crops[i]) < settings.min_points or (settings.require_image and images[i] is None):
            continue
        row: dict[str, Any] = {
            "category": found.categories[i],
            "frame": frame.key,
            "timestamp_s": float(frame.timestamp_s),
            "box": box,
            "true_box": true_boxes[targets[i]] if targets[i] >= 0 else None,
            "score": None if found.scores is None else float(found.scores[i]),
            "range_m": math.dist(found.boxes[i, :2], frame.sensor_position_m),
            "points": thin(crops[i], settings.max_points, rng),
            "image": images[i],
        }
        if matched[i] and truth is not None:
            row["track_id"] = None if truth.track_ids is None else truth.track_ids[targets[i]]
            row["visibility"] = None if truth.visibility is None else float(truth.visibility[targets[i]])
        if settings.context:
            row["context"] = thin(surroundings[i], settings.context_points, rng)
        rows.append(row)
    return rows
