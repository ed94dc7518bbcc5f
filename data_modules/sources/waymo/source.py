"""A Waymo download as scenes of frames."""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.errors import InputError, unknown_name
from data_modules.frames import Boxes, Frame
from data_modules.geometry import crop_boxes
from data_modules.sources.waymo.fine_classes import refine_detections, refine_truth, vote
from data_modules.sources.waymo.layout import find_segments
from data_modules.sources.waymo.objects import NO_DETECTIONS, Detections, ObjectsIndex
from data_modules.sources.waymo.points import to_points
from data_modules.validation.arrays import report_invalid

logger = logging.getLogger(__name__)

NO_LABEL_ZONE = "no_label_zone"


class WaymoSource:
    """The Waymo Open Dataset's perception data, v1 or v2. A scene is a segment.

    Args:
        root: The folder that holds `training/` and `validation/`, or one of those two.
        detections: An `Objects` file, or a folder of them. Segments that it lacks are left out.
        cameras: Read the camera images, if the download has them.
        fine_classes: Split vehicles into car, truck, bus, motorcycle and other_vehicle, by a majority vote of
            each track's point segmentation labels.
        signs: Give observations of signs too.
        read_scans: False yields frames without points, for tracking by motion alone.
    """

    def __init__(
        self,
        root: Path,
        detections: Path | None = None,
        *,
        cameras: bool = True,
        fine_classes: bool = False,
        signs: bool = False,
        read_scans: bool = True,
    ) -> None:
        self._read_scans = read_scans
        self.cameras, self.fine_classes, self.signs = cameras, fine_classes, signs
        self.version, splits = find_segments(Path(root))
        self._segments = {name: segment for split in splits.values() for name, segment in split.items()}
        self._objects = None if detections is None else ObjectsIndex(Path(detections))
        if self._objects is not None:
            lacking = [name for name in self._segments if name not in self._objects.segments]
            if len(lacking) == len(self._segments):
                raise InputError(
                    f"{detections} has detections for none of the segments in {root}, such as {lacking[0]}. "
                    "Give the detections of this split."
                )
            if lacking:
                logger.warning(
                    f"Leaving out {len(lacking)} of {len(self._segments)} segments, such as {lacking[0]}: "
                    f"{detections} has no detections for them."
                )
            for name in lacking:
                del self._segments[name]
        for segment in self._segments.values():
            segment.check(cameras=cameras, segmentation=fine_classes)
        self._splits = {split: [n for n in names if n in self._segments] for split, names in splits.items()}

    def scenes(self) -> dict[str, list[str]]:
        return {split: list(names) for split, names in self._splits.items() if names}

    def describe(self) -> dict[str, Any]:
        return {
            "source": "waymo",
            "simulated": False,
            "version": self.version,
            "intensity": "tanh",
            "detections_sha256": None if self._objects is None else self._objects.sha256,
            "segments_with_cameras": self.cameras * sum(s.has_cameras() for s in self._segments.values()),
            "fine_classes": self.fine_classes,
            "signs": self.signs,
        }

    def frames(self, scene: str) -> Iterator[Frame]:
        if scene not in self._segments:
            raise unknown_name("segment", scene, self._segments)
        segment = self._segments[scene]
        ignored = frozenset({"unknown", NO_LABEL_ZONE} | (set() if self.signs else {"sign"}))
        unused = {} if self._objects is None else self._objects.read(scene)
        detection_count = sum(len(found.boxes) for found in unused.values())
        classes = vote(segment.segmented_records()) if self.fine_classes else {}
        if self.fine_classes and not classes:
            logger.warning(
                f"{scene} has no segmentation labels on vehicles, so they keep the class 'vehicle'."
            )
        for record in segment.records(cameras=self.cameras, scans=self._read_scans):
            points, unlabelled = to_points(record.sweeps, record.world_from_vehicle)
            truth, detections = refine_truth(record.truth, classes), None
            if self._objects is not None:
                found = unused.pop(record.timestamp_us, NO_DETECTIONS)
                detections = refine_detections(found.boxes, truth) if classes else found.boxes
                truth = _with_no_label_zones(truth, found, points[unlabelled])
            yield Frame(
                key=str(record.timestamp_us),
                timestamp_s=record.timestamp_us / 1e6,
                points=points,
                truth=truth,
                detections=detections,
                world_from_ego=record.world_from_vehicle,
                cameras=record.cameras,
                ignored_categories=ignored,
            )
        if self._objects is not None and unused:
            report_invalid(
                sum(len(found.boxes) for found in unused.values()),
                detection_count,
                self._objects.segments[scene][0],
                f"detections match no frame of {scene} (first: at the time {min(unused)})",
                "Write each frame's own timestamp_micros.",
            )


def _with_no_label_zones(truth: Boxes, detections: Detections, zone_points: np.ndarray) -> Boxes:
    """Cover each detection that reaches into a no-label zone with an ignored true box.

    It may well be a real object that nobody labelled. It can still match a labelled one, but is never false.
    """
    boxes = detections.boxes.boxes
    has_zone_points = np.array([len(crop) > 0 for crop in crop_boxes(zone_points, boxes)], np.bool_)
    covers = boxes[detections.in_no_label_zone | has_zone_points]
    return Boxes(
        np.concatenate([truth.boxes, covers]),
        truth.categories + [NO_LABEL_ZONE] * len(covers),
        (truth.track_ids or []) + [f"{NO_LABEL_ZONE}_{index}" for index in range(len(covers))],
    )


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-cameras", dest="cameras", action="store_false", help="do not read camera images"
    )
    parser.add_argument(
        "--fine-classes",
        action="store_true",
        help="split vehicles into car, truck, bus, motorcycle and other_vehicle, by segmentation labels",
    )
    parser.add_argument("--signs", action="store_true", help="give observations of signs too")
