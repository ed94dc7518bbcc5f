"""A track's views as one shape, and its motion from view to view."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from data_modules.errors import InputError
from reid_lightning.tracking.alignment import Alignment, align_clouds, as_cloud
from reid_lightning.tracking.rigid import RigidMotion, as_numbers

_HALF_TURN = RigidMotion.from_yaw(math.pi)


class Shape:
    """The latest `views` views of one object, aligned to each other as they arrive.

    Its frame is the mean of their box frames, so the detector's errors average out, and it faces the way
    that most of the boxes do.
    """

    def __init__(self, views: int = 6) -> None:
        if views < 1:
            raise InputError(f"views is {views}. Give at least 1.")
        self._most = views
        self.views: list[np.ndarray] = []  # oldest first, in the shape's frame
        self._yaw_rad, self._lead, self._added = 0.0, 0, 0

    @property
    def points(self) -> np.ndarray:
        """(N, 3), or (N, 4) with intensity."""
        return np.concatenate(self.views) if self.views else np.empty((0, 4))

    def add(self, cloud: ArrayLike, box: ArrayLike) -> None:
        """Take a crop, (N, 3) or (N, 4) in its box frame, and its box (7,) in a frame that turns slowly."""
        cloud, (box,) = as_cloud(cloud, "view's"), as_boxes([box], 1)
        if self.views and len(cloud) and cloud.shape[1] != self.views[0].shape[1]:
            raise InputError("Some views have intensity and some do not. Give it for all or for none.")
        flipped = bool(self._added) and _is_flipped(box[6], self._yaw_rad)
        self._yaw_rad = box[6] + math.pi * flipped
        self._lead += -1 if flipped else 1
        self._added += 1
        if len(cloud):
            self._join(_moved(_HALF_TURN, cloud) if flipped else cloud, box[3:6])
        if self._lead < 0:
            self.views = [_moved(_HALF_TURN, view) for view in self.views]
            self._yaw_rad, self._lead = self._yaw_rad + math.pi, -self._lead

    def _join(self, cloud: np.ndarray, size_m: np.ndarray) -> None:
        # Newest first, since thinning keeps the first point of each cell.
        motion = align_clouds(cloud, self.points[::-1], size_m).motion
        views = [*self.views, _moved(motion, cloud)][-self._most :]
        share = RigidMotion.from_yaw(float(motion.yaw_rad) / len(views), motion.translation_m / len(views))
        back = share.inverse()
        self.views = [_moved(back, view) for view in views]


@dataclass(frozen=True, eq=False)
class AlignedTrack:
    steps: list[Alignment]  # the object's motion from each view to the next, in the frame of the boxes
    shape: np.ndarray  # (N, 3) or (N, 4): the points of all views, in the mean box frame


def align_track(clouds: Sequence[ArrayLike], boxes: ArrayLike) -> AlignedTrack:
    """Align K crops of one object, in time order and each in its box frame, given their (K, 7) boxes.

    A heading that jumps by more than 90 degrees counts as flipped by the detector. A step whose views
    share too few points is the motion of the boxes, with their uncertainty and with `matches` None.
    """
    if not len(clouds):
        raise InputError("There are no views to align. Give at least one.")
    checked, shape = as_boxes(boxes, len(clouds)), Shape(len(clouds))
    views = [as_cloud(cloud, f"view {k}") for k, cloud in enumerate(clouds)]
    for view, box in zip(views, checked, strict=True):
        shape.add(view, box)
    poses, steps = [RigidMotion.from_yaw(box[6], box[:3]) for box in checked], []
    for k in range(1, len(views)):
        turn = _HALF_TURN if _is_flipped(checked[k, 6], checked[k - 1, 6]) else RigidMotion.from_yaw()
        found = align_clouds(views[k - 1], _moved(turn, views[k]), checked[k, 3:6])
        steps.append(found.between(poses[k - 1], poses[k] @ turn))
    return AlignedTrack(steps, shape.points)


def as_boxes(values: Any, count: int) -> np.ndarray:
    boxes = as_numbers(values, "boxes")
    if boxes.shape != (count, 7) or (boxes[:, 3:6] <= 0).any():
        raise InputError(
            "Give one box for each view: x, y, z, a length, a width and a height above 0, and yaw."
        )
    return boxes


def _is_flipped(yaw_rad: float, before_rad: float) -> bool:
    return math.cos(yaw_rad - before_rad) < 0


def _moved(motion: RigidMotion, cloud: np.ndarray) -> np.ndarray:
    return np.hstack([motion.apply(cloud[:, :3]), cloud[:, 3:]])
