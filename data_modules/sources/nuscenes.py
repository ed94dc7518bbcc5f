"""nuScenes, and other data in its schema, such as Lyft's.

The ego frame follows the vehicle's position and heading but stays level, because annotations are upright
in the world: on a slope, a yaw alone could not describe them in the vehicle's own frame.
"""

import argparse
import logging
from collections.abc import Iterator
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
from scipy.spatial.transform import Rotation

from data_modules.errors import InputError, unknown_name
from data_modules.files import digest
from data_modules.frames import Boxes, Camera, Frame
from data_modules.geometry import invert, rigid, transform_boxes, transform_points, yaw_pose
from data_modules.sources.coverage import keep_detected, rise_over_truth
from data_modules.sources.nuscenes_index import Index, index_detections, index_tables
from data_modules.sources.sensor_files import read_image, read_sweep
from data_modules.sources.splitting import listing, split_scenes

logger = logging.getLogger(__name__)

# What each official set of classes leaves out of the ten detection classes.
_LEFT_OUT = {"detection": (), "tracking": ("barrier", "construction_vehicle", "traffic_cone")}
_MAX_INTENSITY = 255
_NO_DETECTIONS: dict[str, list] = {"boxes": [], "categories": [], "scores": []}


class NuScenesSource:
    """The keyframes of a nuScenes download, one sweep each, with their cameras if the images are there.

    Args:
        root: The folder that holds `samples/` and the folder of tables. Scenes with no scans are left out.
        detections: A file in the official detection results format, or a folder of them.
        version: The folder of tables, such as `v1.0-mini`. By default trainval, or the only one there is.
        classes: `detection` for the ten official classes, `tracking` for the seven that the paper uses.
        lidar: The channel to read scans from.
        val_scenes: The scenes of `val`, separated by commas, in place of the official splits.
        read_scans: False yields frames without points, for tracking by motion alone. No scan need exist.
    """

    def __init__(
        self,
        root: Path,
        detections: Path | None = None,
        *,
        version: str | None = None,
        classes: str = "detection",
        lidar: str = "LIDAR_TOP",
        val_scenes: str | None = None,
        read_scans: bool = True,
    ) -> None:
        if classes not in _LEFT_OUT:
            raise unknown_name("set of classes", classes, _LEFT_OUT)
        self._tables = _find_tables(root, version)
        self._index = index_tables(self._tables, lidar)
        summary = self._index.summary()
        self._labelled = summary["labelled"]
        self._ignored = frozenset([*summary["unofficial_classes"], *_LEFT_OUT[classes]])
        self._classes = frozenset(summary["classes"]) - self._ignored
        self._read_scans = read_scans
        names = self._scenes_with_scans(summary["scans"]) if read_scans else list(summary["scans"])
        official = _official_splits(summary["official_splits"], set(summary["scans"]), self._tables.name)
        self._splits = split_scenes(names, val_scenes, official)
        self._bottom_centred = False
        self._detections = None if detections is None else index_detections(detections, self._index)
        if detections is not None and self._detections is not None:
            self._check_detections(detections, self._detections)
        elif not self._labelled:
            raise InputError(f"{self._tables} has no annotations. Give --detections, or another --version.")
        self._description = {
            "source": "nuscenes",
            "simulated": summary["simulated"],
            "version": self._tables.name,
            "tables": summary["content"],
            "splits": digest(self._splits),
            "classes": classes,
            "lidar": lidar,
            "cameras": sorted(path.name for path in root.glob("samples/CAM*")),
            "detections": self._detections and self._detections.summary()["content"],
            "bottom_centred": self._bottom_centred,
            "intensity": f"divided by {_MAX_INTENSITY}",
        }

    def scenes(self) -> dict[str, list[str]]:
        return self._splits

    def describe(self) -> dict[str, Any]:
        return self._description

    def frames(self, scene: str) -> Iterator[Frame]:
        keyframes = self._index.scene(scene)
        detected = self._detections.scene(scene) if self._detections else None
        # A camera with no image in the whole scene was not downloaded. A single missing image is damage.
        channels = {
            camera["channel"]
            for keyframe in keyframes
            for camera in keyframe["cameras"]
            if self._file(camera["filename"]).exists()
        }
        for keyframe in keyframes:
            scan = keyframe["scan"]
            vehicle = _transform(scan["pose"])
            world_from_ego = yaw_pose(vehicle[:3, 3], np.arctan2(vehicle[1, 0], vehicle[0, 0]))
            ego_from_world = invert(world_from_ego)
            path = self._file(scan["filename"])
            points = read_sweep(path, columns=5) if self._read_scans else np.empty((0, 4), np.float32)
            points = transform_points(ego_from_world @ _world_from_sensor(scan), points)
            points[:, 3] = (points[:, 3] / _MAX_INTENSITY).clip(0, 1)
            truth = Boxes(
                transform_boxes(ego_from_world, world_boxes(keyframe["boxes"])),
                keyframe["categories"],
                keyframe["track_ids"],
                visibility=None if None in keyframe["visibility"] else np.array(keyframe["visibility"]),
            )
            detections = None
            if detected is not None:
                record = detected.get(keyframe["token"], _NO_DETECTIONS)
                detections = self._detected_boxes(record, ego_from_world)
            yield Frame(
                key=keyframe["token"],
                timestamp_s=scan["timestamp"] / 1e6,
                points=points,
                truth=truth if self._labelled else None,
                detections=detections,
                world_from_ego=world_from_ego,
                cameras=tuple(
                    self._camera(camera, world_from_ego)
                    for camera in keyframe["cameras"]
                    if camera["channel"] in channels
                ),
                ignored_categories=self._ignored,
            )

    def _file(self, filename: str) -> Path:
        """Lyft's Kaggle download has `train_lidar/` beside `train_data/`, where its tables say `lidar/`."""
        root, name = self._tables.parent, self._tables.name
        if name.endswith("_data") and not (root / filename).parent.exists():
            return root / f"{name.removesuffix('data')}{filename}"
        return root / filename

    def _scenes_with_scans(self, scans: dict[str, dict[str, str]]) -> list[str]:
        names = [name for name in scans if any(self._file(file).exists() for file in scans[name].values())]
        if not names:
            example = next((file for files in scans.values() for file in files.values()), "samples/")
            raise InputError(
                f"The tables' scans, such as {self._file(example)}, are missing. Unpack them there."
            )
        if absent := sorted(scans.keys() - names):
            logger.warning(f"{len(absent)} scenes have no scans and are left out: {listing(absent)}.")
        return names

    def _check_detections(self, path: Path, detections: Index) -> None:
        summary = detections.summary()
        self._splits = keep_detected(self._splits, set(summary["scenes"]), path)
        # The official evaluation ignores z, so published results with this fault go unnoticed.
        if self._labelled and rise_over_truth(self._boxes_of_all_frames(detections), path) == -0.5:
            logger.warning(
                f"{path} gives boxes by their bottom centre. They are raised by half their height."
            )
            self._bottom_centred = True
        unknown = set(summary["classes"]) - self._classes - self._ignored
        for problem, names in (
            ("lacks these samples, which give no observations", summary["missing"]),
            ("has these samples from another download, which are left out", summary["extra"]),
            ("has these unknown classes, which are left out", unknown),
        ):
            if names:
                logger.warning(f"{path} {problem}: {listing(sorted(names))}.")

    def _boxes_of_all_frames(self, detections: Index) -> Iterator[tuple[Boxes, Boxes]]:
        for scene in chain(*self._splits.values()):
            detected = detections.scene(scene)
            for keyframe in self._index.scene(scene):
                record = detected.get(keyframe["token"], _NO_DETECTIONS)
                yield (
                    Boxes(world_boxes(record["boxes"]), record["categories"]),
                    Boxes(world_boxes(keyframe["boxes"]), keyframe["categories"]),
                )

    def _detected_boxes(self, record: dict[str, list], ego_from_world: np.ndarray) -> Boxes:
        kept = [index for index, name in enumerate(record["categories"]) if name in self._classes]
        boxes = world_boxes(record["boxes"])[kept]
        if self._bottom_centred:
            boxes[:, 2] += boxes[:, 5] / 2
        return Boxes(
            transform_boxes(ego_from_world, boxes),
            [record["categories"][index] for index in kept],
            scores=np.array(record["scores"])[kept],
        )

    def _camera(self, record: dict[str, Any], world_from_ego: np.ndarray) -> Camera:
        # Through the world, with the image's own pose: the vehicle moves between scan and exposure.
        camera_from_ego = invert(_world_from_sensor(record)) @ world_from_ego
        width_px, height_px = record["size_px"]
        load = partial(read_image, self._file(record["filename"]))
        return Camera(
            record["channel"], width_px, height_px, np.array(record["intrinsics"]), camera_from_ego, load
        )


def _find_tables(root: Path, version: str | None) -> Path:
    found = {path.parent.name: path.parent for path in sorted(root.glob("*/sample_data.json"))}
    if not found:
        raise InputError(
            f"{root} holds no folder of nuScenes tables, such as v1.0-mini/sample_data.json. "
            "Give the download's top folder, with the metadata unpacked."
        )
    if version is not None:
        if version not in found:
            raise unknown_name("version", version, found)
        return found[version]
    for wanted in ("train", "mini", ""):
        match [name for name in found if wanted in name]:
            case [name]:
                if len(found) > 1:
                    logger.info(f"Using {name}. Choose another of {listing(found)} with --version.")
                return found[name]
    raise InputError(f"{root} holds the versions {listing(found)}. Choose one with --version.")


def _official_splits(lists: dict[str, list[str]], names: set[str], version: str) -> dict[str, Any] | None:
    """The official splits, unless the scenes are not nuScenes' own."""
    mini = {"train": lists["mini_train"], "val": lists["mini_val"]}
    full = {split: lists[split] for split in ("train", "val", "test")}
    for splits in (mini, full) if "mini" in version else (full,):
        if names <= set().union(*splits.values()):
            return splits
    return None


def _rotations(quaternions_wxyz: np.ndarray) -> np.ndarray:
    return Rotation.from_quat(np.roll(quaternions_wxyz, -1, axis=-1)).as_matrix()


def _transform(pose: list[float]) -> np.ndarray:
    return rigid(_rotations(np.array(pose[3:])), np.array(pose[:3]))


def _world_from_sensor(record: dict[str, Any]) -> np.ndarray:
    return _transform(record["pose"]) @ _transform(record["mount"])


def world_boxes(rows: list[list[float]]) -> np.ndarray:
    """Our (K, 7) boxes from the index's rows, which keep nuScenes' order of width before length."""
    if not rows:
        return np.empty((0, 7))
    values = np.array(rows)
    rotations = _rotations(values[:, 6:])
    yaw_rad = np.arctan2(rotations[:, 1, 0], rotations[:, 0, 0])
    return np.column_stack([values[:, [0, 1, 2, 4, 3, 5]], yaw_rad])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--version", help="the folder of tables (default: trainval, or the only one)")
    parser.add_argument(
        "--classes",
        choices=list(_LEFT_OUT),
        default="detection",
        help="the ten detection classes (default), or the seven tracking classes that the paper uses",
    )
    parser.add_argument("--lidar", default="LIDAR_TOP", help="the scans' channel (default: %(default)s)")
    parser.add_argument("--val-scenes", metavar="A,B", help="the scenes of val (default: the official split)")
