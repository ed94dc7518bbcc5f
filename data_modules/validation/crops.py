"""Checks on a set of box-frame crops: one call, one shard or one table. Each is a vote over the crops."""

import logging
from collections.abc import Callable

import numpy as np

from data_modules.errors import InputError
from data_modules.ragged import Ragged
from data_modules.validation.arrays import check_invalid_count
from data_modules.validation.points import (
    MAX_COORDINATE_M,
    CropFault,
    clean_crops,
    compute_bounds,
    is_systematic,
)

logger = logging.getLogger(__name__)

MAX_FAULTY_CROP_FRACTION = 0.05  # discarding more would visibly lower an accuracy
ORIGIN_TOLERANCE_M = 0.25  # covers a detector's error in z, and a margin around the box
MIN_VOTING_POINT_COUNT = 20  # fewer may be a fragment of a much larger object
_MAX_OFFSET_M = 8.0  # of a crop's midpoint, in any direction
_MAX_VEHICLE_HALF_SIZE_M = np.array([22.0, 2.5, 2.4])  # a tram, with a margin
_MAX_CAR_HALF_FOOTPRINT_M = np.array([2.6, 1.05])
# How far such a crop may reach from z = 0. More downwards, where a narrow field of view often shows a
# small truck's lower half alone.
_MAX_CAR_REACH_UP_M, _MAX_CAR_REACH_DOWN_M = 1.3, 1.55
_MIN_VERTICAL_EXTENT_M = 0.5  # less may be a single beam
_NOT_BOX_FRAME = "Crops must be in metres and in the box frame: subtract the box centre and rotate by -yaw."
_FAULT_MESSAGES = {
    CropFault.NOT_FINITE: "NaN, null or infinite coordinates. Remove those points.",
    CropFault.TOO_FAR: f"points over {MAX_COORDINATE_M:g} m from its centre. {_NOT_BOX_FRAME}",
    CropFault.UNEQUAL_LENGTHS: "columns of unequal length. Give one value per point in each column.",
}


def check_crops(crops: Ragged, name: Callable[[int], str]) -> tuple[Ragged, np.ndarray]:
    """`clean_crops` and then `check_point_validity`, for crops in memory. The counts are logged.

    Args:
        crops: Contiguous clouds of x, y, z and intensity, (total, 4).
        name: Describes crop i to the user.
    """
    crops, statistics = clean_crops(crops)
    for message in check_point_validity(statistics, "The crops", name):
        logger.warning(message)
    return crops, statistics


def check_point_validity(
    statistics: np.ndarray,
    source: str,
    name: Callable[[int], str],
    max_fraction: float = MAX_FAULTY_CROP_FRACTION,
) -> list[str]:
    """Raise `InputError` if too many crops or points were discarded. Otherwise return warnings to log.

    Args:
        statistics: (N,) `CROP_STATISTICS`.
        source: The file or argument that holds the crops.
        name: Describes crop i to the user.
        max_fraction: The tolerated fraction of discarded crops.
    """
    faulty, warnings = np.flatnonzero(statistics["fault"]), []
    if len(faulty):
        example = f"{name(int(faulty[0]))} has {_FAULT_MESSAGES[statistics['fault'][faulty[0]]]}"
        summary = f"{len(faulty):,} of {len(statistics):,} crops are invalid"
        if len(faulty) > max_fraction * len(statistics):
            raise InputError(f"{example} ({summary}.)")
        warnings.append(f"{source}: {summary}, and are read as empty. {example}")
    if invalid_count := int(statistics["invalid_count"][statistics["fault"] == CropFault.NONE].sum()):
        problem = f"points are NaN, infinite or over {MAX_COORDINATE_M:g} m from their crop's centre"
        total_count = invalid_count + int(statistics["point_count"].sum())
        summary = check_invalid_count(invalid_count, total_count, source, problem, _NOT_BOX_FRAME)
        warnings.append(f"{summary}, and are skipped.")
    return warnings


def check_intensity(crops: Ragged, name: Callable[[int], str]) -> np.ndarray:
    """`check_intensity_range` for crops in memory, whose (N,) `CROP_STATISTICS` are returned."""
    statistics = clean_crops(crops)[1]
    if statistics["clipped_count"].any():
        check_intensity_range(statistics, name(int(statistics["clipped_count"].argmax())))
    return statistics


def check_intensity_range(
    statistics: np.ndarray, source: str, max_fraction: float = MAX_FAULTY_CROP_FRACTION
) -> list[str]:
    """Raise `InputError` if the intensities of (N,) `CROP_STATISTICS` have another scale than 0..1.

    Returns:
        Warnings to log, for isolated values that were clipped.
    """
    clipped_counts, point_counts = statistics["clipped_count"], statistics["point_count"]
    if not clipped_counts.any():
        return []
    summary = f"{source}: {clipped_counts.sum():,} of {point_counts.sum():,} intensities are outside 0..1"
    misscaled_fraction = is_systematic(clipped_counts, point_counts)[point_counts > 0].mean()
    if misscaled_fraction > max_fraction or 2 * clipped_counts.sum() > point_counts.sum():
        raise InputError(f"{summary}. If intensity runs to 255, divide by 255.")
    return [f"{summary}, and are clipped."]


def get_corners(statistics: np.ndarray) -> Ragged:
    """Each crop of (N,) `CROP_STATISTICS` as its two extreme corners, which suffice for `check_centred`."""
    nonempty = statistics["point_count"] > 0
    corners = np.stack([statistics["low"], statistics["high"]], axis=1)[nonempty]
    return Ragged.from_counts(corners.reshape(-1, 4), 2 * nonempty)


def check_centred(
    crops: Ragged, name: str, point_counts: np.ndarray | None = None, boxes: np.ndarray | None = None
) -> None:
    """Raise `InputError` if the origin of the crops is not the centre of their boxes.

    Args:
        crops: N contiguous clouds without padding, (total, 4), or their `get_corners`.
        name: The call or file that holds the crops.
        point_counts: (N,) the sizes of the crops, if only their corners are given.
        boxes: (N, 7), NaN where unknown. A known size replaces the limits for road vehicles.
    """
    counts = crops.counts if point_counts is None else point_counts
    low_m, high_m = compute_bounds(crops)[..., :3]
    sizes_m = np.full(low_m.shape, np.nan) if boxes is None else boxes[:, 3:6]
    nonempty, dense = counts > 0, counts >= MIN_VOTING_POINT_COUNT
    _check_horizontal_origin(low_m[nonempty], high_m[nonempty], sizes_m[nonempty], name)
    _check_vertical_origin(low_m[dense], high_m[dense], sizes_m[dense, 2], name)


def is_conclusive(votes_for: int, votes_against: int) -> bool:
    """Whether the crops that show a wrong z origin decide. One crop never does: it may be half occluded."""
    return votes_for >= 2 and votes_for > 2 * votes_against


def _check_horizontal_origin(low_m: np.ndarray, high_m: np.ndarray, sizes_m: np.ndarray, name: str) -> None:
    """Detect crops left in a sensor's frame. One far along x alone abstains: it may be the end of a tram."""
    midpoints_m = np.abs(low_m + high_m)[:, :2] / 2
    offsets_m, has_box = np.hypot(*midpoints_m.T), np.isfinite(sizes_m[:, 0])
    inside = offsets_m <= np.where(has_box, np.hypot(*sizes_m.T[:2]) / 2 + 2, _MAX_OFFSET_M)
    if inside.all():
        return
    below_sensor = (high_m[:, 2] < 0) & (high_m[:, 2] - low_m[:, 2] > _MIN_VERTICAL_EXTENT_M)
    outside = ~inside & (has_box | below_sensor | (midpoints_m > _MAX_VEHICLE_HALF_SIZE_M[:2]).any(1))
    if outside.sum() > max(inside.sum(), len(inside) / 4):
        offset_m = np.median(offsets_m[~inside])
        raise InputError(f"Most crops of {name} lie {offset_m:.0f} m from the origin. {_NOT_BOX_FRAME}")


def _check_vertical_origin(low_m: np.ndarray, high_m: np.ndarray, heights_m: np.ndarray, name: str) -> None:
    """Detect z measured from the bottom or the top of the box.

    Occlusion also leaves points on one side of z = 0 only. So a crop votes only if it reaches further
    from 0 than half of the height of its box, or of the tallest vehicle with its footprint.
    """
    fits_car = (np.maximum(-low_m, high_m)[:, :2] <= _MAX_CAR_HALF_FOOTPRINT_M).all(1)
    has_extent = high_m[:, 2] - low_m[:, 2] > _MIN_VERTICAL_EXTENT_M
    for near_m, far_m, car_limit_m, origin in (
        (low_m[:, 2], high_m[:, 2], _MAX_CAR_REACH_UP_M, "the box bottom"),
        (-high_m[:, 2], -low_m[:, 2], _MAX_CAR_REACH_DOWN_M, "the box top or the sensor"),
    ):
        limits_m = np.where(fits_car, car_limit_m, _MAX_VEHICLE_HALF_SIZE_M[2])
        limits_m = np.where(np.isfinite(heights_m), heights_m / 2 + ORIGIN_TOLERANCE_M, limits_m)
        crosses_zero = near_m < -ORIGIN_TOLERANCE_M
        votes = has_extent & ~crosses_zero & (far_m > limits_m)
        if is_conclusive(int(votes.sum()), int(crosses_zero.sum())):
            raise InputError(
                f"Crops of {name} span z = {np.median(low_m[votes, 2]):.2f} to "
                f"{np.median(high_m[votes, 2]):.2f} m, so z is measured from {origin}. "
                "Subtract the z of the box centre, which is half the height above the bottom."
            )
