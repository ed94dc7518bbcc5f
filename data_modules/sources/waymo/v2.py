"""Waymo v2: a segment is one Parquet file in each component's folder, and the files join on their keys."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from data_modules.errors import InputError
from data_modules.frames import Boxes, Camera
from data_modules.sources.waymo.records import (
    CATEGORIES,
    TOP,
    LaserCalibration,
    Record,
    Sweep,
    as_boxes,
    as_transform,
    make_camera,
    reading,
)
from data_modules.sources.waymo.rows import TIMESTAMP, read_columns, read_timestamps, rows_by_frame

POINT_COMPONENTS = ("lidar", "lidar_pose", "lidar_calibration", "lidar_box", "vehicle_pose")
CAMERA_COMPONENTS = ("camera_image", "camera_calibration")
_LASER, _CAMERA = "key.laser_name", "key.camera_name"


def _columns(component: str, *fields: str) -> list[str]:
    return [f"[{component}Component].{field}" for field in fields]


def read_poses(path: Path) -> dict[int, np.ndarray]:
    """`world_from_vehicle` by timestamp, in time order."""
    rows = read_columns(path, [TIMESTAMP, *_columns("VehiclePose", "world_from_vehicle.transform")])
    with reading(path):
        if not rows:
            raise ValueError("it has no frames")
        return {timestamp: as_transform(pose) for timestamp, pose in sorted(rows)}


def _read_truth(path: Path, timestamps_us: Sequence[int]) -> Iterator[Boxes]:
    box = [f"box.{part}.{axis}" for part in ("center", "size") for axis in "xyz"]
    columns = [TIMESTAMP, "key.laser_object_id", *_columns("LiDARBox", "type", *box, "box.heading")]
    by_frame = defaultdict(list)
    with reading(path):
        for row in sorted(read_columns(path, columns)):
            by_frame[row[0]].append(row)
        for timestamp in timestamps_us:
            rows = by_frame[timestamp]
            boxes = as_boxes([row[3:] for row in rows])
            yield Boxes(boxes, [CATEGORIES[row[2]] for row in rows], [row[1] for row in rows])


def _read_laser_calibrations(path: Path) -> dict[int, LaserCalibration]:
    beams = [f"beam_inclination.{field}" for field in ("values", "min", "max")]
    rows = read_columns(path, [_LASER, *_columns("LiDARCalibration", "extrinsic.transform", *beams)])
    with reading(path):
        if TOP not in [row[0] for row in rows]:
            raise ValueError("it lacks the TOP laser")
        return {
            laser: LaserCalibration(as_transform(extrinsic), np.array(angles or []), (low, high))
            for laser, extrinsic, angles, low, high in sorted(rows)
        }


def _read_images(
    path: Path, component: str, returns: int, dtype: type, timestamps_us: Sequence[int]
) -> Iterator[dict[int, list[np.ndarray]]]:
    """For each frame, each laser's images: one for each return that is present."""
    pairs = [
        _columns(component, f"range_image_return{number}.values", f"range_image_return{number}.shape")
        for number in range(1, returns + 1)
    ]
    with reading(path):
        for rows in rows_by_frame(path, [_LASER, *itertools.chain(*pairs)], timestamps_us):
            yield {
                row[_LASER][0].as_py(): [
                    np.asarray(row[values][0].values.to_numpy(), dtype).reshape(row[shape][0].as_py())
                    for values, shape in pairs
                    if row[values][0].is_valid
                ]
                for row in rows
            }


@dataclass(frozen=True)
class ParquetSegment:
    name: str
    folder: Path  # the split's folder

    def _file(self, component: str) -> Path:
        return self.folder / component / f"{self.name}.parquet"

    def has_cameras(self) -> bool:
        return (self.folder / "camera_image").is_dir()

    def check(self, *, cameras: bool, segmentation: bool) -> None:
        needed = dict.fromkeys(POINT_COMPONENTS, "")
        if cameras and self.has_cameras():
            needed |= dict.fromkeys(CAMERA_COMPONENTS, ", or pass --no-cameras")
        if segmentation:
            needed["lidar_segmentation"] = ", or leave out --fine-classes"
        for component, alternative in needed.items():
            if not self._file(component).is_file():
                raise InputError(f"{self._file(component)} is missing. Download it{alternative}.")

    def records(self, *, cameras: bool, scans: bool = True) -> Iterator[Record]:
        return self._records(cameras=cameras and self.has_cameras(), segmentation=False, scans=scans)

    def segmented_records(self) -> Iterator[Record]:
        return self._records(cameras=False, segmentation=True)

    def _records(self, *, cameras: bool, segmentation: bool, scans: bool = True) -> Iterator[Record]:
        poses = read_poses(self._file("vehicle_pose"))
        for component in ("lidar", "lidar_box"):
            if not poses.keys() >= set(read_timestamps(self._file(component))):
                raise InputError(
                    f"{self._file(component)} has frames that {self._file('vehicle_pose')} lacks. "
                    "Download both again."
                )
        if segmentation:
            labelled = set(read_timestamps(self._file("lidar_segmentation")))
            poses = {timestamp: pose for timestamp, pose in poses.items() if timestamp in labelled}
        times = list(poses)
        yield from map(
            Record,
            times,
            poses.values(),
            self._sweeps(times, segmentation) if scans else itertools.repeat([]),
            _read_truth(self._file("lidar_box"), times),
            self._cameras(poses) if cameras else itertools.repeat(()),
        )

    def _sweeps(self, times: Sequence[int], segmentation: bool) -> Iterator[list[Sweep]]:
        calibrations = _read_laser_calibrations(self._file("lidar_calibration"))
        labels: Iterator[dict[int, list[np.ndarray]]] = itertools.repeat({})
        if segmentation:
            calibrations = {TOP: calibrations[TOP]}
            labels = _read_images(
                self._file("lidar_segmentation"), "LiDARSegmentationLabel", 2, np.int32, times
            )
        for returns, poses, classes in zip(
            _read_images(self._file("lidar"), "LiDAR", 2, np.float32, times),
            _read_images(self._file("lidar_pose"), "LiDARPose", 1, np.float32, times),
            labels,
            strict=False,
        ):
            with reading(self._file("lidar_pose")):
                if not poses.get(TOP):
                    raise ValueError("a frame has no pixel poses for the TOP laser")
            with reading(self._file("lidar")):
                yield [
                    Sweep(
                        laser,
                        calibration,
                        returns.get(laser, []),
                        poses[TOP][0] if laser == TOP else None,
                        classes.get(laser, []),
                    )
                    for laser, calibration in calibrations.items()
                ]

    def _cameras(self, poses: dict[int, np.ndarray]) -> Iterator[tuple[Camera, ...]]:
        intrinsic = [
            f"intrinsic.{name}" for name in ("f_u", "f_v", "c_u", "c_v", "k1", "k2", "p1", "p2", "k3")
        ]
        columns = [
            _CAMERA,
            *_columns("CameraCalibration", "width", "height", "extrinsic.transform", *intrinsic),
        ]
        path = self._file("camera_calibration")
        with reading(path):
            calibrations = {
                camera: ((width, height), numbers, as_transform(extrinsic))
                for camera, width, height, extrinsic, *numbers in read_columns(path, columns)
            }
        path, columns = (
            self._file("camera_image"),
            [_CAMERA, *_columns("CameraImage", "pose.transform", "image")],
        )
        with reading(path):
            for pose, rows in zip(poses.values(), rows_by_frame(path, columns, list(poses)), strict=True):
                images = sorted([row[name][0].as_py() for name in columns] for row in rows)
                yield tuple(
                    make_camera(
                        path,
                        camera,
                        *calibrations[camera],
                        np.linalg.solve(as_transform(exposed), pose),
                        jpeg,
                    )
                    for camera, exposed, jpeg in images
                )
