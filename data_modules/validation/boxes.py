"""Checks on boxes."""

import numpy as np

from data_modules.errors import InputError
from data_modules.validation.arrays import report_invalid
from data_modules.validation.crops import MIN_VOTING_POINT_COUNT, ORIGIN_TOLERANCE_M, is_conclusive
from data_modules.validation.points import MAX_COORDINATE_M
from data_modules.validation.scans import MAX_SENSOR_RANGE_M

MAX_ANGLE_RAD = 8 * np.pi  # leaves room for angles that were not wrapped
MAX_BOX_SIZE_M = 2 * MAX_COORDINATE_M
INVALID_BOX_PROBLEM = f"are not 7 finite numbers, or have a size <= 0 or > {MAX_BOX_SIZE_M:g} m"
INVALID_BOX_REMEDY = "Give finite x, y, z, length, width, height, yaw, in metres and with sizes above 0."
_MAX_ANGLE_DEG = 720.0  # a larger value is no evidence of degrees
_MAX_LARGE_ANGLE_FRACTION = 0.05  # low, since most headings on a straight road are within 25 degrees of 0
_MIN_UPPER_HALF_RATIO = 0.1  # of the points in the box
_GROUND_MARGIN_M = 2.0


def find_valid_boxes(boxes: np.ndarray) -> np.ndarray:
    """(K,) mask of the (K, 7 or more) boxes with finite values, and sizes > 0 and <= `MAX_BOX_SIZE_M`.

    A reader skips the others, and passes the count to `arrays.report_invalid`.
    """
    sizes_m = boxes[:, 3:6]
    return np.isfinite(boxes).all(1) & ((sizes_m > 0) & (sizes_m <= MAX_BOX_SIZE_M)).all(1)


def select_valid_boxes(boxes: np.ndarray, source: str) -> np.ndarray:
    """`find_valid_boxes`, logging how many are invalid. Too many of those, or degrees, is an error."""
    valid = find_valid_boxes(boxes)
    report_invalid(
        int((~valid).sum()), len(boxes), source, f"boxes {INVALID_BOX_PROBLEM}", INVALID_BOX_REMEDY
    )
    check_yaw_unit(boxes[valid, 6])
    return valid


def check_boxes(boxes: np.ndarray) -> None:
    """Raise `InputError` for any invalid one of (K, 7) boxes, on behalf of a caller that cannot skip it."""
    if not (valid := find_valid_boxes(boxes)).all():
        index = valid.argmin()
        remedy = f"Give finite values and sizes above 0, in metres, up to {MAX_BOX_SIZE_M:g}."
        raise InputError(f"Box {index} is {boxes[index].round(2).tolist()}. {remedy}")
    check_yaw_unit(boxes[:, 6])


def check_yaw_unit(yaws_rad: np.ndarray) -> None:
    """Raise `InputError` if (K,) yaws are in degrees. An isolated large yaw is still a valid angle."""
    magnitudes = np.abs(yaws_rad)
    large = magnitudes[(magnitudes > MAX_ANGLE_RAD) & (magnitudes <= _MAX_ANGLE_DEG)]
    if len(large) > _MAX_LARGE_ANGLE_FRACTION * len(magnitudes):
        raise InputError(
            f"{len(large):,} of {len(magnitudes):,} boxes have a yaw of {large.min():.0f} or more. "
            "Give the yaw in radians, not degrees."
        )


def count_origin_votes(scan: np.ndarray, boxes: np.ndarray, crops: list[np.ndarray]) -> np.ndarray:
    """(2,) how many (K, 7) boxes have z at their bottom, and at their centre, given their `crops` of `scan`.

    A box with z at its bottom lies half underground: its lower half and the space beside that are empty,
    and the object continues above it. Occlusion also empties the lower half, but leaves no points above.
    """
    from data_modules.geometry import crop_boxes  # loads numba

    voters = [i for i, crop in enumerate(crops) if len(crop) >= MIN_VOTING_POINT_COUNT]
    voters = [i for i in voters if boxes[i, 5] > 4 * ORIGIN_TOLERANCE_M]
    suspects = [i for i in voters if crops[i][:, 2].min() >= -ORIGIN_TOLERANCE_M]
    centre_count, bottom_count = len(voters) - len(suspects), 0
    if len(suspects) > centre_count:
        above, below = boxes[suspects], boxes[suspects]
        heights_m = boxes[suspects, 5]
        above[:, 2], above[:, 5] = above[:, 2] + 0.8 * heights_m, 0.4 * heights_m
        below[:, 2], below[:, 5] = below[:, 2] - 0.55 * heights_m, 0.6 * heights_m
        below[:, 3:5] += 2 * _GROUND_MARGIN_M
        above_counts, below_counts = np.reshape(
            [*map(len, crop_boxes(scan, np.vstack([above, below])))], (2, -1)
        )
        min_counts = _MIN_UPPER_HALF_RATIO * np.array([len(crops[i]) for i in suspects])
        bottom_count = int(((above_counts >= min_counts) & (below_counts < min_counts)).sum())
    return np.array([bottom_count, centre_count])


def check_box_origin(votes: np.ndarray, source: str) -> None:
    """Raise `InputError` if `count_origin_votes`, summed over any frames, shows z at the box bottom."""
    if is_conclusive(*votes):
        raise InputError(
            f"{source}: z is measured at the box bottom, not at its centre ({votes[0]:,} boxes hold only "
            "the lower half of an object). Add half the height to each z."
        )


def check_same_frame(scan: np.ndarray, boxes: np.ndarray) -> None:
    """Refuse (K, 7) boxes that all lie beyond the reach of the sensor that took `scan`, (N, 3 or 4)."""
    xyz_m = scan[np.isfinite(scan[:, :3]).all(1) & scan[:, :3].any(1), :3]  # a miss is NaN or 0
    if len(xyz_m) and len(boxes):
        nearest = boxes[np.linalg.norm(boxes[:, :3] - np.median(xyz_m, axis=0), axis=1).argmin()]
        if (distance_m := np.median(np.linalg.norm(xyz_m - nearest[:3], axis=1))) > MAX_SENSOR_RANGE_M:
            raise InputError(
                f"No box holds a point, and most of the scan is {distance_m:,.0f} m from the boxes. "
                "Give both in metres, and in one frame."
            )
