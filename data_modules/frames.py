"""What every source yields, so that extraction is written once.

The **ego frame** is right-handed, z up, in metres, and fixed to the vehicle or its sensor at the frame's
time. A box is `(x, y, z, length, width, height, yaw)`, with its geometric centre and yaw anticlockwise
from +x. Scans that were recorded in a map's frame stay in it, as float64, with `sensor_position_m` set.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np


@dataclass(frozen=True)
class Boxes:
    """The true or the detected boxes of one frame."""

    boxes: np.ndarray  # (K, 7) float64, ego frame
    categories: list[str]
    track_ids: list[str] | None = None  # true boxes: unique within the scene
    scores: np.ndarray | None = None  # (K,) detections: higher is surer
    visibility: np.ndarray | None = None  # (K,) true boxes: the visible share, 0..1

    def __len__(self) -> int:
        return len(self.boxes)


@dataclass(frozen=True)
class Camera:
    """A pinhole camera with OpenCV's axes: x right, y down, z forward."""

    name: str
    width_px: int
    height_px: int
    intrinsics: np.ndarray  # (3, 3)
    camera_from_ego: np.ndarray  # (4, 4), including the vehicle's motion between scan and exposure
    load_image: Callable[[], np.ndarray]  # (H, W, 3) uint8 RGB; called only if a crop needs it
    distortion: np.ndarray | None = None  # (5,) k1, k2, p1, p2, k3


@dataclass(frozen=True)
class Frame:
    """One LiDAR scan with what is known at that moment."""

    key: str  # the source's own name for the frame, such as a nuScenes sample token
    timestamp_s: float
    points: np.ndarray  # (N, 4) float32: ego-frame x, y, z and intensity in 0..1; (N, 3) without intensity
    truth: Boxes | None  # None: the frame is not labelled, so its detections have unknown identity
    detections: Boxes | None = None  # None: there is no detector, so true boxes are cropped
    world_from_ego: np.ndarray | None = None  # (4, 4) float64; None without poses
    cameras: tuple[Camera, ...] = ()
    # Categories of `truth` that give no observation, but keep what overlaps them from counting as false.
    ignored_categories: frozenset[str] = frozenset()
    sensor_position_m: tuple[float, float] = (0.0, 0.0)  # ego-frame x and y, from which ranges are measured


class Source(Protocol):
    """A data set as scenes of frames. Its constructor checks the input; worker processes share it."""

    def scenes(self) -> dict[str, list[str]]:
        """Scene names by split, in a fixed order."""

    def frames(self, scene: str) -> Iterator[Frame]:
        """The scene's frames in time order. A damaged file raises an `InputError` that names it."""

    def describe(self) -> dict[str, Any]:
        """JSON for the table's metadata: `source`, `simulated`, and each setting that shapes the frames."""
