"""Tracking straight from a data set's download and a detector's results."""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from data_modules.camera_crops import crop_images
from data_modules.errors import InputError, unknown_name
from data_modules.frames import Boxes, Camera, Frame, Source
from data_modules.geometry import bev_iou, iou_3d
from data_modules.sources import kitti
from data_modules.sources.kitti_files import Calibration, read_calibration, read_labels
from data_modules.sources.sensor_files import image_size_px, read_image, read_sweep
from data_modules.sources.splitting import listing
from data_modules.validation.arrays import report_invalid
from data_modules.validation.scores import probabilities, score_scale
from reid_lightning.tracking.displacements import Detections
from reid_lightning.tracking.frame_checks import find_trackable_boxes
from reid_lightning.tracking.metrics import Overlaps, TrackScores, score_tracks
from reid_lightning.tracking.sensor_motion import ALONG_X, FIXED, SensorMotion
from reid_lightning.tracking.settings import TrackerSettings
from reid_lightning.tracking.steps import Step

if TYPE_CHECKING:
    from reid_lightning.matcher import Matcher

logger = logging.getLogger(__name__)

MIN_SCORE = 0.1
MATCH_IOU = 0.25
_DUPLICATE_IOU = 0.25


class KittiSequences:
    """KITTI's sequences with every detection, where `KittiSource` keeps those that labels can judge.

    Labels, poses and images are optional, and so are scans unless `sensors` asks for them. A sequence
    with no detections file has no frames. `scale_option` is the value of `--score-scale`.
    """

    def __init__(
        self, root: Path, detections: Path, *, sensors: bool = False, scale_option: str | None = None
    ) -> None:
        self._folder = root / "training" if (root / "training").is_dir() else root
        files, self._sensors = kitti.find_detections(detections), sensors
        self._calibrated = {path.stem for path in self._folder.glob("calib/[!.]*.txt")}
        detected = {name for name in files if name.isdecimal() or name in self._calibrated}
        if not detected or not self._calibrated:
            raise InputError(
                f"No sequence has both detections in {detections} and a file in {self._folder / 'calib'}. "
                "Give the folder that holds training/, or testing/ itself, and files such as 0000.txt."
            )
        is_one_sequence = detections.is_file() or detections.name in detected
        self._names = sorted(detected if is_one_sequence else detected | self._calibrated)
        self.labels = {name: kitti.read_detections(files[name]) for name in sorted(detected)}
        scores = [label.score for part in self.labels.values() for label in part]
        self._scale = score_scale(scores, scale_option)

    def check_scenes(self, scenes: Sequence[str]) -> None:
        """Reject the `scenes` that have no calibration, and log those that have no detections file."""
        if missing := sorted(set(scenes) - self._calibrated):
            raise InputError(
                f"{self._folder / 'calib'} has no calibration for these sequences with detections: "
                f"{listing(missing)}. Add their files, or choose the others with --scenes."
            )
        if missing := sorted(set(scenes) - self.labels.keys()):
            logger.warning(
                f"These sequences have no detections file, so their results are empty and are not scored: "
                f"{listing(missing)}."
            )

    def scenes(self) -> dict[str, list[str]]:
        val = [name for name in self._names if name in kitti.VAL_SEQUENCES]
        return {"train": [name for name in self._names if name not in val], "val": val}

    def describe(self) -> dict[str, Any]:
        return {"source": "kitti", "simulated": False}

    def calibration(self, scene: str) -> Calibration:
        return read_calibration(self._folder / "calib" / f"{scene}.txt")

    def camera(self, scene: str, calibration: Calibration, key: str) -> Camera:
        image = self._folder / "image_02" / scene / f"{key}.png"
        size_px = image_size_px(image) if image.exists() else kitti.USUAL_IMAGE_SIZE_PX
        lens = calibration.intrinsics, calibration.camera_from_lidar
        return Camera("image_02", *size_px, *lens, lambda: read_image(image))

    def frames(self, scene: str) -> Iterator[Frame]:
        if scene not in self.labels:
            return
        calibration, scans = self.calibration(scene), self._folder / "velodyne" / scene
        if self._sensors and self.labels[scene] and not scans.is_dir():
            raise InputError(f"{scans} is missing. Choose sequences with --scenes, or track by motion alone.")
        labels = self._folder / "label_02" / f"{scene}.txt"
        truth = kitti.by_frame(read_labels(labels)) if labels.exists() else None
        detected = kitti.by_frame(self.labels[scene])
        numbers = sorted({*detected, *(truth or ())})
        poses = kitti.sequence_poses(self._folder, scene, calibration, max(numbers, default=0))
        has_images = self._sensors and (self._folder / "image_02" / scene).is_dir()
        for number in numbers:
            key, boxes = f"{number:06d}", kitti.labelled_boxes(detected[number], calibration)
            scan, scores = scans / f"{key}.bin", np.array([label.score for label in detected[number]])
            yield Frame(
                key,
                number / kitti.FRAME_RATE_HZ,
                read_sweep(scan, columns=4) if self._sensors and scan.exists() else np.empty((0, 4)),
                None if truth is None else kitti.labelled_boxes(truth[number], calibration),
                Boxes(boxes.boxes, boxes.categories, scores=probabilities(scores, self._scale)),
                poses[number] if poses else None,
                (self.camera(scene, calibration, key),) if has_images else (),
            )


def choose_scenes(source: Source, split: str | None, names: Sequence[str] | None) -> list[str]:
    splits = {split: scenes for split, scenes in source.scenes().items() if scenes}
    if split is not None and split not in splits:
        raise unknown_name("split", split, splits)
    scenes = splits[split] if split else [scene for part in splits.values() for scene in part]
    if unknown := sorted(set(names or ()) - set(scenes)):
        raise unknown_name("scene", unknown[0], scenes)
    return [scene for scene in scenes if not names or scene in names]


def _get_detected(frame: Frame) -> Boxes:
    return frame.detections if frame.detections is not None else frame.truth or Boxes(np.empty((0, 7)), [])


def _iterate_frames(source: Source, scenes: Sequence[str]) -> Iterator[Frame]:
    return (frame for scene in scenes for frame in source.frames(scene))


def has_scores(source: Source, scenes: Sequence[str]) -> bool:
    """Readers give detections without a score the score 1."""
    found = (_get_detected(frame).scores for frame in _iterate_frames(source, scenes))
    return any(scores is not None and (scores != 1).any() for scores in found)


def has_identities(source: Source, scenes: Sequence[str]) -> bool:
    return any(frame.truth is not None and frame.truth.track_ids for frame in _iterate_frames(source, scenes))


def has_poses(source: Source, scene: str) -> bool:
    return (frame := next(source.frames(scene), None)) is None or frame.world_from_ego is not None


def list_detections(source: Source, scene: str, min_score: float) -> list[Detections]:
    """A scene's frames as the tracker gets them."""
    frames = ((frame.timestamp_s, *_worth_tracking(frame, min_score)) for frame in source.frames(scene))
    return [
        Detections(time_s, boxes, np.array(names, str), scores) for time_s, boxes, names, scores in frames
    ]


def _worth_tracking(frame: Frame, min_score: float) -> tuple[np.ndarray, list[str], np.ndarray]:
    """Boxes, classes and scores of the valid, confident detections that overlap no better one."""
    found = _get_detected(frame)
    scores = np.ones(len(found)) if found.scores is None else found.scores
    names = np.array(found.categories, str)
    rows = np.argsort(-scores, kind="stable")  # a NaN score comes last, so its box suppresses no other
    rows = rows[~(scores[rows] < min_score) & find_trackable_boxes(found.boxes[rows])]
    rows = rows[~np.isin(names[rows], list(frame.ignored_categories))]
    covers = (bev_iou(found.boxes[rows], found.boxes[rows]) > _DUPLICATE_IOU) & (
        names[rows, None] == names[rows]
    )
    kept = np.ones(len(rows), bool)
    for better, worse in np.argwhere(np.triu(covers, 1)):
        kept[worse] &= ~kept[better]
    return found.boxes[rows[kept]], names[rows[kept]].tolist(), scores[rows[kept]]


def track_source(
    source: Source,
    scenes: Sequence[str],
    matcher: "Matcher | None" = None,
    *,
    min_score: float = MIN_SCORE,
    motions: Mapping[str, SensorMotion] | None = None,
    settings: TrackerSettings | None = None,
) -> Iterator[tuple[Step, Boxes | None]]:
    """Each frame as tracked, with its true boxes.

    A scene without poses has its entry of `motions`, or by default a sensor that moves along +x.
    """
    first_id = next_id = box_count = invalid_count = 0
    for scene in tqdm(scenes, "Tracking", unit="scene", delay=2):
        tracker, first_id = None, next_id
        for frame in source.frames(scene):
            pose, is_valid = frame.world_from_ego, find_trackable_boxes(_get_detected(frame).boxes)
            box_count, invalid_count = box_count + len(is_valid), invalid_count + int((~is_valid).sum())
            motion = (motions or {}).get(scene, ALONG_X) if pose is None else FIXED
            tracker = tracker or motion.make_tracker(matcher, settings)
            boxes, names, scores = _worth_tracking(frame, min_score)
            encodings = None
            if matcher is not None:
                images = crop_images(frame.cameras, boxes) if matcher.inputs.image_px else None
                encodings = matcher.encode_frame(frame.points, boxes, images)
            ids = tracker.update(
                frame.timestamp_s, boxes, names, scores=scores, encodings=encodings, world_from_sensor=pose
            )
            next_id = max(next_id, first_id + int(ids.max(initial=-1)) + 1)
            yield Step.of(scene, frame.key, frame.timestamp_s, boxes, ids, tracker, first_id), frame.truth
    problem, remedy = "boxes are not finite or have an invalid size", "Give sizes above 0, in metres."
    report_invalid(invalid_count, box_count, "The detections", problem, remedy)


def score_steps(tracked: Iterable[tuple[Step, Boxes | None]]) -> dict[str, TrackScores]:
    """Scores by 3D IoU for each class that was tracked, over the frames that have true identities."""
    scenes: dict[str, list[tuple[Step, Boxes]]] = {}
    for step, truth in tracked:
        if truth is not None and truth.track_ids is not None:
            scenes.setdefault(step.scene, []).append((step, truth))

    def overlaps(step: Step, truth: Boxes, name: str) -> Overlaps:
        true, found = (np.array(group.categories, str) == name for group in (truth, step))
        similarity = iou_3d(truth.boxes[true], step.boxes[found])
        return Overlaps(np.array(truth.track_ids, str)[true], step.ids[found], similarity)

    names = {name for frames in scenes.values() for step, _ in frames for name in step.categories}
    return {
        name: sum(
            (score_tracks((overlaps(*f, name) for f in frames), MATCH_IOU) for frames in scenes.values()),
            TrackScores(),
        )
        for name in sorted(names)
    }
