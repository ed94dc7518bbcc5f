"""Waymo v1: a segment is one TFRecord file of `Frame` messages."""

import itertools
import re
import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import google_crc32c
import numpy as np

from data_modules.frames import Boxes, Camera
from data_modules.sources.waymo import protos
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

MAX_RECORD_BYTES = 2**28  # also the limit of an inflated range image; a frame takes a few MB
_OFFICIAL_NAME = re.compile(r"segment-(\d+(?:_\d+){4})(?:_with_camera_labels)?")


def _checksum(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return struct.pack("<I", (((crc >> 15) | (crc << 17)) + 0xA282EAD8) & 0xFFFFFFFF)


def read_frames(path: Path) -> Iterator[Any]:
    """The file's `Frame` messages, one at a time, with both checksums of each record verified."""
    with reading(path), path.open("rb") as file:
        for number in itertools.count(1):
            header = file.read(8)
            if not header and number > 1:
                return
            if file.read(4) != _checksum(header):
                raise ValueError(f"record {number} has no valid TFRecord header")
            size = int.from_bytes(header, "little")
            if size > MAX_RECORD_BYTES:
                raise ValueError(f"record {number} is over the limit of {MAX_RECORD_BYTES >> 20} MB")
            payload, checksum = file.read(size), file.read(4)
            if len(checksum) < 4:
                raise ValueError(f"record {number} is cut off")
            if checksum != _checksum(payload):
                raise ValueError(f"record {number} fails its checksum")
            yield protos.Frame.FromString(payload)


def _inflate(compressed: bytes) -> bytes:
    inflater = zlib.decompressobj()
    data = inflater.decompress(compressed, MAX_RECORD_BYTES)
    if not inflater.eof:
        raise ValueError(f"a range image is cut off or over the limit of {MAX_RECORD_BYTES >> 20} MB")
    return data


def _float_image(compressed: bytes) -> np.ndarray:
    matrix = protos.MatrixFloat.FromString(_inflate(compressed))
    return np.frombuffer(matrix.data, "<f4").reshape(matrix.shape.dims)


def _int_image(compressed: bytes) -> np.ndarray:
    matrix = protos.MatrixInt32.FromString(_inflate(compressed))
    return np.fromiter(matrix.data, np.int32).reshape(matrix.shape.dims)


def read_sweeps(frame: Any, *, segmentation: bool = False) -> list[Sweep]:
    """Every calibrated laser of a `Frame` message; with `segmentation`, the TOP laser and its labels."""
    if not frame.context.laser_calibrations:
        raise ValueError("a record is not a Waymo perception frame")
    returns = {laser.name: (laser.ri_return1, laser.ri_return2) for laser in frame.lasers}
    sweeps = []
    for laser in sorted(frame.context.laser_calibrations, key=attrgetter("name")):
        if segmentation and laser.name != TOP:
            continue
        images = [image for image in returns.get(laser.name, ()) if image.range_image_compressed]
        poses = images[0].range_image_pose_compressed if images and laser.name == TOP else None
        labels = [image.segmentation_label_compressed for image in images] if segmentation else []
        calibration = LaserCalibration(
            as_transform(laser.extrinsic.transform),
            np.array(laser.beam_inclinations),
            (laser.beam_inclination_min, laser.beam_inclination_max),
        )
        sweeps.append(
            Sweep(
                laser.name,
                calibration,
                [_float_image(image.range_image_compressed) for image in images],
                _float_image(poses) if poses else None,
                [_int_image(image) for image in labels if image],
            )
        )
    return sweeps


def read_truth(frame: Any) -> Boxes:
    labels = frame.laser_labels
    return Boxes(
        as_boxes([attrgetter(*protos.BOX_FIELDS)(label.box) for label in labels]),
        [CATEGORIES[label.type] for label in labels],
        [label.id for label in labels],
    )


def read_cameras(path: Path, frame: Any) -> tuple[Camera, ...]:
    calibrations = {camera.name: camera for camera in frame.context.camera_calibrations}
    cameras = []
    for image in sorted(frame.images, key=attrgetter("name")):
        calibration = calibrations[image.name]
        cameras.append(
            make_camera(
                path,
                image.name,
                (calibration.width, calibration.height),
                calibration.intrinsic,
                as_transform(calibration.extrinsic.transform),
                np.linalg.solve(as_transform(image.pose.transform), as_transform(frame.pose.transform)),
                image.image,
            )
        )
    return tuple(cameras)


def segment_name(path: Path) -> str:
    """The context name, which Waymo's file names give without a read of every file."""
    match = _OFFICIAL_NAME.fullmatch(path.stem)
    if match:
        return match[1]
    name = next(read_frames(path)).context.name
    with reading(path):
        if not re.fullmatch(r"\w[\w.-]*", name):  # it becomes a file name
            raise ValueError("its first record is not a Waymo frame with a plain segment name")
    return name


@dataclass(frozen=True)
class TFRecordSegment:
    name: str
    path: Path

    def has_cameras(self) -> bool:
        return True

    def check(self, *, cameras: bool, segmentation: bool) -> None:
        """One file holds everything, so nothing can be missing."""

    def records(self, *, cameras: bool, scans: bool = True) -> Iterator[Record]:
        previous_us = -1
        with reading(self.path):
            for frame in read_frames(self.path):
                sweeps = read_sweeps(frame) if scans else []
                if frame.context.name != self.name:
                    raise ValueError(f"it holds frames of the segment {frame.context.name!r}")
                if frame.timestamp_micros <= previous_us:
                    raise ValueError("its frames are not in time order")
                previous_us = frame.timestamp_micros
                yield _record(frame, sweeps, read_cameras(self.path, frame) if cameras else ())

    def segmented_records(self) -> Iterator[Record]:
        with reading(self.path):
            for frame in read_frames(self.path):
                if any(laser.ri_return1.segmentation_label_compressed for laser in frame.lasers):
                    yield _record(frame, read_sweeps(frame, segmentation=True), ())


def _record(frame: Any, sweeps: list[Sweep], cameras: tuple[Camera, ...]) -> Record:
    pose = as_transform(frame.pose.transform)
    return Record(frame.timestamp_micros, pose, sweeps, read_truth(frame), cameras)
