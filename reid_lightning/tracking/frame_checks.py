"""What the tracker is given, as checked arrays. Each check runs before the tracker changes."""

import logging
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from data_modules.errors import InputError
from data_modules.geometry import invert
from data_modules.validation.arrays import as_array, is_fault_systematic
from data_modules.validation.boxes import check_boxes, check_yaw_unit, find_valid_boxes
from data_modules.validation.scans import MAX_MAP_COORDINATE_M
from data_modules.validation.scores import clip_probabilities
from data_modules.validation.timestamps import MAX_TIMESTAMP_S, check_timestamp_precision

logger = logging.getLogger(__name__)


def checked_time(timestamp_s: float, previous_s: float) -> float:
    given = np.asarray(timestamp_s)
    if given.shape or given.dtype.kind not in "iuf":
        raise InputError(f"The time is {timestamp_s!r}. Give seconds, as one number.")
    if MAX_TIMESTAMP_S < abs(float(given)) < np.inf:
        raise InputError(f"The time {timestamp_s} is too large. Give seconds, not a finer unit.")
    if given.dtype.itemsize < 8:
        check_timestamp_precision(given, "Tracker.update")
    if float(given) == previous_s:
        raise InputError(
            f"The time {timestamp_s} does not follow {previous_s}: two frames have the same `timestamp_s`. "
            "Give each scan once, with its time as float64, not rounded to float32 or to whole seconds."
        )
    if not previous_s < float(given) < np.inf:
        raise InputError(
            f"The time {timestamp_s} does not follow {previous_s}. "
            "Give frames in order, and use a new Tracker for each scene."
        )
    return float(given)


def find_trackable_boxes(boxes: np.ndarray) -> np.ndarray:
    """(N,) mask of the (N, 7) boxes that are valid and within `MAX_MAP_COORDINATE_M`."""
    return find_valid_boxes(boxes) & (np.abs(boxes[:, :3]) <= MAX_MAP_COORDINATE_M).all(1)


def select_trackable_boxes(boxes: np.ndarray, earlier_invalid_count: int, earlier_count: int) -> np.ndarray:
    """`find_trackable_boxes`. Too many invalid boxes, counting those of earlier frames, are an error."""
    is_valid = find_trackable_boxes(boxes)
    check_yaw_unit(boxes[is_valid, 6])
    if invalid_count := int(np.count_nonzero(~is_valid)):
        if is_fault_systematic(earlier_invalid_count + invalid_count, earlier_count + len(boxes)):
            check_boxes(boxes)
            raise InputError(
                f"Box {is_valid.argmin()} lies over {MAX_MAP_COORDINATE_M:g} m from the origin. Give metres."
            )
        logger.warning(f"{invalid_count:,} of {len(boxes):,} boxes are invalid, and get the track id -1.")
    return is_valid


def checked_scores(values: ArrayLike | None, count: int) -> np.ndarray:
    scores = np.ones(count) if values is None else as_array(values, "scores", float)
    if scores.shape != (count,):
        raise InputError(f"`scores` has the shape {scores.shape}. Give one score for each of {count} boxes.")
    return np.nan_to_num(clip_probabilities(scores), nan=1)  # an unknown score is as if none were given


def checked_categories(values: Sequence[Hashable] | None, count: int) -> list[Hashable]:
    if values is None:
        return [None] * count
    # Tensors hash by address and NaN equals nothing, so either would start a new track in every frame.
    names = [values] if isinstance(values, str) else list(values)
    names = [name.tolist() if hasattr(name, "tolist") else name for name in names]
    if len(names) != count:
        raise InputError(f"There are {count} boxes and {len(names)} categories. Give one for each box.")
    if bad := [name for name in names if not isinstance(name, Hashable) or name != name]:
        raise InputError(f"A category is {bad[0]}. Give a name or a number for each box.")
    return names


def checked_pose(values: ArrayLike) -> np.ndarray:
    pose = as_array(values, "world_from_sensor", float).copy()  # the tracker keeps it
    rigid = pose.shape == (4, 4) and np.allclose(pose @ invert(pose), np.eye(4), atol=1e-2)
    if not rigid or np.linalg.det(pose) < 0:
        raise InputError("world_from_sensor is not a rigid transform. Give a (4, 4) rotation and shift.")
    return pose


def checked_measurements(
    places_m: ArrayLike, covariances_m2: ArrayLike, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """(K, 2) places and their (K, 2, 2) covariances."""
    places = as_array(places_m, "places_m", float)
    covariances = as_array(covariances_m2, "covariances_m2", float)
    if (places.size, covariances.size) != (2 * count, 4 * count):
        raise InputError(f"There are {count} ids. Give an x and y, and a (2, 2) covariance, for each.")
    places, covariances = places.reshape(-1, 2), covariances.reshape(-1, 2, 2)
    if not (np.isfinite(places).all() and np.isfinite(covariances).all()):
        raise InputError("A measurement holds a NaN or an infinite value. Leave it out.")
    if (np.linalg.eigvalsh(covariances) <= 0).any():
        raise InputError("A covariance is not positive definite. Add a small variance to its diagonal.")
    return places, covariances
