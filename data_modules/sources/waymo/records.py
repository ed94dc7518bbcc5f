"""One frame in Waymo's own terms, the same whether it came from v1 or v2 files."""

import io
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import pyarrow as pa
from google.protobuf.message import DecodeError
from PIL import Image

from data_modules.errors import InputError
from data_modules.frames import Boxes, Camera

TOP = 1
LASERS = {TOP: "TOP", 2: "FRONT", 3: "SIDE_LEFT", 4: "SIDE_RIGHT", 5: "REAR"}
CAMERAS = {1: "FRONT", 2: "FRONT_LEFT", 3: "FRONT_RIGHT", 4: "SIDE_LEFT", 5: "SIDE_RIGHT"}
CATEGORIES = {0: "unknown", 1: "vehicle", 2: "pedestrian", 3: "sign", 4: "cyclist"}

# Waymo's cameras look along +x, with y left and z up.
_OPENCV_FROM_WAYMO = np.array([[0.0, -1, 0, 0], [0, 0, -1, 0], [1, 0, 0, 0], [0, 0, 0, 1]])


@dataclass(frozen=True)
class LaserCalibration:
    vehicle_from_laser: np.ndarray  # (4, 4)
    inclinations_rad: np.ndarray  # (H,) lowest beam first; empty where the beams are evenly spaced
    inclination_range_rad: tuple[float, float]


@dataclass(frozen=True)
class Sweep:
    """One laser's range images. The sizes are checked here, since compiled code indexes them unchecked."""

    laser: int
    calibration: LaserCalibration
    returns: Sequence[np.ndarray]  # each (H, W, 4) float32: range, intensity, elongation, no-label-zone flag
    pixel_poses: np.ndarray | None = None  # TOP: (H, W, 6) float32 roll, pitch, yaw, x, y, z in the world
    segmentation: Sequence[np.ndarray] = ()  # for each return, (H, W, 2): instance and class

    def __post_init__(self) -> None:
        name = LASERS[self.laser]
        if not self.returns:
            raise ValueError(f"a frame has no range image from the {name} laser")
        if self.laser == TOP and self.pixel_poses is None:
            raise ValueError("a frame has no pixel poses for the TOP laser")
        size = self.returns[0].shape[:2]
        if (
            any(image.shape != (*size, 4) for image in self.returns)
            or any(image.shape != (*size, 2) for image in self.segmentation)
            or (self.pixel_poses is not None and self.pixel_poses.shape != (*size, 6))
            or len(self.calibration.inclinations_rad) not in (0, size[0])
        ):
            raise ValueError(f"the images and beams of the {name} laser differ in size")


@dataclass(frozen=True)
class Record:
    timestamp_us: int
    world_from_vehicle: np.ndarray  # (4, 4)
    sweeps: list[Sweep]
    truth: Boxes
    cameras: tuple[Camera, ...] = ()


class Segment(Protocol):
    @property
    def name(self) -> str:
        """Waymo's context name."""

    def has_cameras(self) -> bool: ...

    def check(self, *, cameras: bool, segmentation: bool) -> None:
        """Raise an `InputError` if a file that will be needed is missing."""

    def records(self, *, cameras: bool, scans: bool = True) -> Iterator[Record]:
        """Every frame, in time order."""

    def segmented_records(self) -> Iterator[Record]:
        """The frames that have point segmentation labels, with the TOP laser alone."""


@contextmanager
def reading(path: Path) -> Iterator[None]:
    """Turn whatever malformed content raises into an `InputError` that names its file."""
    try:
        yield
    except InputError:
        raise
    except (OSError, ValueError, TypeError, LookupError, DecodeError, zlib.error, pa.ArrowException) as error:
        if isinstance(error, OSError) and error.errno:
            raise InputError(
                f"Cannot read {path}: {error.strerror}. Check the file, and the free space under TMPDIR."
            ) from None
        reason = f"nothing is known as {error}" if isinstance(error, KeyError) else str(error)
        reason = reason.strip().partition("\n")[0][:120]
        raise InputError(f"{path} is damaged or incomplete ({reason}). Download it again.") from None


def as_transform(values: Any) -> np.ndarray:
    """16 numbers in row-major order as a (4, 4) float64 matrix. Some v2 files store float32."""
    matrix = np.array(values, np.float64).reshape(4, 4)
    if not (np.isfinite(matrix).all() and abs(np.linalg.det(matrix) - 1) < 0.01):
        raise ValueError("a pose or calibration is not a rigid transform")
    return matrix


def as_boxes(values: Any) -> np.ndarray:
    boxes = np.array(values, np.float64).reshape(-1, 7)
    if not np.isfinite(boxes).all():
        raise ValueError("a box is not finite")
    return boxes


def make_camera(
    path: Path,
    camera: int,
    size_px: tuple[int, int],
    intrinsic: Sequence[float],
    vehicle_from_camera: np.ndarray,
    exposed_from_vehicle: np.ndarray,
    jpeg: bytes,
) -> Camera:
    """A camera for one frame.

    Args:
        path: The file that the image came from, for messages.
        camera: A key of `CAMERAS`.
        size_px: Width and height.
        intrinsic: f_u, f_v, c_u, c_v, k1, k2, p1, p2, k3.
        vehicle_from_camera: (4, 4) Waymo's extrinsic.
        exposed_from_vehicle: (4, 4) from the frame's vehicle pose to the one at the exposure.
        jpeg: The image, which is decoded only on demand.
    """
    f_u, f_v, c_u, c_v, k1, k2, p1, p2, k3 = intrinsic
    return Camera(
        CAMERAS[camera],
        *size_px,
        intrinsics=np.array([[f_u, 0, c_u], [0, f_v, c_v], [0, 0, 1]], np.float64),
        camera_from_ego=_OPENCV_FROM_WAYMO @ np.linalg.inv(vehicle_from_camera) @ exposed_from_vehicle,
        load_image=partial(_decode, path, jpeg, size_px),
        distortion=np.array([k1, k2, p1, p2, k3], np.float64),
    )


def _decode(path: Path, jpeg: bytes, size_px: tuple[int, int]) -> np.ndarray:
    with reading(path), Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
        if image.size != size_px:
            raise ValueError(f"an image has the size {image.size}, but its calibration says {size_px}")
        return np.asarray(image.convert("RGB"))
