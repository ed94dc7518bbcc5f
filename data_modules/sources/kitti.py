"""The KITTI tracking benchmark. A scene is a sequence, and the ego frame is the Velodyne's."""

import argparse
import logging
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.errors import InputError
from data_modules.files import digest, read_text
from data_modules.frames import Boxes, Camera, Frame
from data_modules.geometry import box_corners, iou_3d, snapped_bev_iou, transform_points
from data_modules.sources.coverage import keep_detected, require_agreement
from data_modules.sources.kitti_files import (
    DONT_CARE,
    Calibration,
    Label,
    read_calibration,
    read_label_files,
    read_labels,
    read_poses,
)
from data_modules.sources.sensor_files import image_size_px, read_image, read_sweep
from data_modules.sources.splitting import listing, split_scenes
from data_modules.validation.scores import Scale, add_score_scale_argument, probabilities
from data_modules.validation.scores import score_scale as infer_score_scale

logger = logging.getLogger(__name__)

# KITTI has no official validation split. This is AB3DMOT's, which 3D trackers report on.
VAL_SEQUENCES = frozenset(f"{number:04d}" for number in (1, 6, 8, 10, 12, 13, 14, 15, 16, 18, 19))
FRAME_RATE_HZ = 10
USUAL_IMAGE_SIZE_PX = (1242, 375)
_MIN_LABELLED_HEIGHT_PX = 25  # the benchmark does not count smaller detections as false


class KittiSource:
    """KITTI tracking sequences, with or without poses and images.

    Args:
        root: The folder that holds `training/`. Sequences with no scans there are left out.
        detections: A sequence's file such as `0000.txt`, or a folder with such files at any depth.
        val_scenes: The sequences of `val`, separated by commas, in place of AB3DMOT's.
        score_scale: `probability`, `percent` or `logit`. By default it is inferred.
    """

    def __init__(
        self,
        root: Path,
        detections: Path | None = None,
        *,
        val_scenes: str | None = None,
        score_scale: str | None = None,
    ) -> None:
        if score_scale is not None and detections is None:
            raise InputError("`--score-scale` has no effect without `--detections`. Omit it.")
        self._folder = root / "training" if (root / "training").is_dir() else root
        self._scans = self._find_scans()
        in_val = self._scans.keys() & VAL_SEQUENCES
        usual = {"train": self._scans.keys() - in_val, "val": in_val}
        usable = all(usual.values()) or len(self._scans) == 1
        self._splits = split_scenes(self._scans, val_scenes, usual if usable else None)
        if val_scenes is None and not usable:
            logger.info(f"The usual split would leave one side empty: val is {listing(self._splits['val'])}.")
        self._detection_files: dict[str, list[Path]] | None = None
        self._scale: Scale = "as given"
        if detections is not None:
            self._detection_files = find_detections(detections)
            self._splits = keep_detected(self._splits, self._detection_files, detections)
        self._names = sorted(name for names in self._splits.values() for name in names)
        # Each file is parsed once, so that its invalid lines are reported once.
        self._labels = {name: read_labels(self._text_file("label_02", name)) for name in self._names}
        self._detections: dict[str, list[Label]] = {}
        for name in self._names:
            self._check(name)
        if detections is not None and self._detection_files is not None:
            self._detections = {name: read_detections(self._detection_files[name]) for name in self._names}
            scores = [label.score for labels in self._detections.values() for label in labels]
            self._scale = infer_score_scale(scores, score_scale)
            require_agreement(self._boxes_of_all_frames(), detections)

    def scenes(self) -> dict[str, list[str]]:
        return self._splits

    def describe(self) -> dict[str, Any]:
        files = self._detection_files
        return {
            "source": "kitti",
            "simulated": False,
            "splits": digest(self._splits),
            "labels": _content(self._text_file("label_02", name) for name in self._names),
            "scans": sum(len(self._scans[name]) for name in self._names),
            "poses": [name for name in self._names if self._text_file("oxts", name).exists()],
            "images": [name for name in self._names if (self._folder / "image_02" / name).is_dir()],
            "detections": files and _content(path for name in self._names for path in files[name]),
            "scores": self._scale,
            "intensity": "as given",
        }

    def frames(self, scene: str) -> Iterator[Frame]:
        calibration = read_calibration(self._text_file("calib", scene))
        labels = by_frame(self._labels[scene])
        detected = None if self._detection_files is None else by_frame(self._detections[scene])
        poses = sequence_poses(self._folder, scene, calibration, max(self._scans[scene]))
        images = self._folder / "image_02" / scene
        has_images = images.is_dir()
        for number, scan in self._scans[scene].items():
            image = images / f"{scan.stem}.png"
            size_px = image_size_px(image) if has_images else USUAL_IMAGE_SIZE_PX
            load = partial(read_image, image)
            camera = Camera("image_02", *size_px, calibration.intrinsics, calibration.camera_from_lidar, load)
            truth = labelled_boxes(labels[number], calibration)
            detections = None
            if detected is not None:
                boxes = calibration.lidar_boxes(detected[number])
                regions_px = [label.rectangle_px for label in labels[number] if label.category == DONT_CARE]
                kept = np.flatnonzero(_can_be_judged(boxes, truth.boxes, camera, regions_px))
                scores = np.array([label.score for label in detected[number]])[kept]
                detections = Boxes(
                    boxes[kept],
                    [detected[number][index].category for index in kept],
                    scores=probabilities(scores, self._scale),
                )
            yield Frame(
                key=scan.stem,
                timestamp_s=number / FRAME_RATE_HZ,
                points=read_sweep(scan, columns=4),
                truth=truth,
                detections=detections,
                world_from_ego=poses[number] if poses else None,
                cameras=(camera,) if has_images else (),
            )

    def _text_file(self, kind: str, scene: str) -> Path:
        return self._folder / kind / f"{scene}.txt"

    def _find_scans(self) -> dict[str, dict[int, Path]]:
        scans: dict[str, dict[int, Path]] = defaultdict(dict)
        for path in sorted(self._folder.glob("velodyne/*/*.bin")):
            if path.stem.isdecimal():
                scans[path.parent.name][int(path.stem)] = path
        if not scans:
            raise InputError(
                f"{self._folder} has no scans like velodyne/0000/000000.bin. Give the folder that holds "
                "training/ of KITTI's tracking benchmark, with its Velodyne download unpacked."
            )
        if absent := sorted({path.stem for path in self._folder.glob("label_02/[!.]*.txt")} - scans.keys()):
            logger.warning(f"{len(absent)} sequences have no scans and are left out: {listing(absent)}.")
        return dict(scans)

    def _check(self, scene: str) -> None:
        read_calibration(self._text_file("calib", scene))
        path = self._text_file("label_02", scene)
        if not (labelled := {label.frame for label in self._labels[scene]}):
            raise InputError(f"{path} is empty, so every detection would count as false. Download it again.")
        if any(label.track_id < 0 and label.category != DONT_CARE for label in self._labels[scene]):
            raise InputError(f"{path} has objects without a track id. Give KITTI's tracking labels.")
        # Not an error, since KITTI's own download lacks a few scans.
        if absent := sorted(labelled - self._scans[scene].keys()):
            logger.warning(f"Sequence {scene} has no scans for these labelled frames: {listing(absent)}.")

    def _boxes_of_all_frames(self) -> Iterator[tuple[Boxes, Boxes]]:
        for scene in self._names:
            calibration = read_calibration(self._text_file("calib", scene))
            labels = by_frame(self._labels[scene])
            detected = by_frame(self._detections[scene])
            for number in self._scans[scene]:
                yield (
                    labelled_boxes(detected[number], calibration),
                    labelled_boxes(labels[number], calibration),
                )


def sequence_poses(folder: Path, scene: str, calibration: Calibration, last_frame: int) -> list[np.ndarray]:
    """Each frame's `world_from_lidar`, or none if the download has no poses."""
    path = folder / "oxts" / f"{scene}.txt"
    if not path.exists():
        return []
    if calibration.lidar_from_imu is None:
        raise InputError(f"{folder / 'calib' / path.name} has no Tr_imu_velo, which oxts/ needs. Add it.")
    poses = read_poses(path, calibration.lidar_from_imu)
    if len(poses) <= last_frame:
        raise InputError(f"{path} has only {len(poses)} poses, too few for the scans. Download it again.")
    return poses


def read_detections(files: Iterable[Path]) -> list[Label]:
    """One sequence's detections, from its files as `find_detections` lists them."""
    found: list[Label] = []
    owners: dict[str, Path] = {}
    frame_by_path = {path: _parse_frame_number(path) for path in files}
    owner_by_path = {path: path if frame is None else path.parent for path, frame in frame_by_path.items()}
    for path, label in read_label_files(frame_by_path):
        if label.category == DONT_CARE:
            continue
        owner = owner_by_path[path]
        if owners.setdefault(label.category, owner) != owner:
            raise InputError(
                f"Both {owners[label.category]} and {owner} detect the class {label.category}. "
                "Give a folder with one detector's results."
            )
        found.append(label)
    return found


def _parse_frame_number(path: Path) -> int | None:
    """The frame of a per-frame file such as `000012.txt`; None for a sequence's file."""
    return int(path.stem) if len(path.stem) == 6 and path.stem.isdecimal() else None


def by_frame(labels: Iterable[Label]) -> dict[int, list[Label]]:
    frames = defaultdict(list)
    for label in labels:
        frames[label.frame].append(label)
    return frames


def labelled_boxes(labels: list[Label], calibration: Calibration) -> Boxes:
    objects = [label for label in labels if label.category != DONT_CARE]
    categories, track_ids = [label.category for label in objects], [str(label.track_id) for label in objects]
    return Boxes(calibration.lidar_boxes(objects), categories, track_ids)


def _content(paths: Iterable[Path]) -> str:
    return digest([read_text(path) for path in paths])


def find_detections(path: Path) -> dict[str, list[Path]]:
    """Files by sequence: `0000.txt`, or `0000/000000.txt` for each frame."""
    if not path.exists():
        raise InputError(f"There are no detections at {path}. Check the path.")
    files = defaultdict(list)
    for file in sorted(path.rglob("*.txt")) if path.is_dir() else [path]:
        # The test sequences reuse the names of the training ones.
        if not any(part.endswith(("_test", "testing")) for part in file.relative_to(path).parts):
            files[file.stem if _parse_frame_number(file) is None else file.parent.name].append(file)
    return dict(files)


def _can_be_judged(boxes: np.ndarray, true_boxes: np.ndarray, camera: Camera, regions_px: list) -> np.ndarray:
    """Which (K,) detections overlap a true box, or lie where an object would have been labelled."""
    points = np.concatenate([boxes[:, None, :3], box_corners(boxes)], axis=1)
    projected = transform_points(camera.camera_from_ego, points) @ camera.intrinsics.T
    pixels = projected[..., :2] / np.maximum(projected[..., 2:], 1e-3)
    size_px = np.array([camera.width_px, camera.height_px])
    centres, low, high = (
        pixels[:, 0],
        pixels.min(axis=1).clip(0, size_px),
        pixels.max(axis=1).clip(0, size_px),
    )
    labelled = (projected[:, 0, 2] > 0) & ((centres >= 0) & (centres < size_px)).all(axis=1)
    labelled &= (high - low)[:, 1] > _MIN_LABELLED_HEIGHT_PX
    for region_low, region_high in np.reshape(regions_px, (-1, 2, 2)):
        shared = (np.minimum(high, region_high) - np.maximum(low, region_low)).clip(0).prod(axis=1)
        labelled &= shared <= (high - low).prod(axis=1) / 2
        labelled &= ~((centres >= region_low) & (centres <= region_high)).all(axis=1)
    # By both measures, so that neither of extraction's rules can call a kept detection false.
    overlaps = (snapped_bev_iou(boxes, true_boxes) > 0) & (iou_3d(boxes, true_boxes) > 0)
    return labelled | overlaps.any(axis=1)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--val-scenes", metavar="A,B", help="the sequences of val (default: AB3DMOT's)")
    add_score_scale_argument(parser)
