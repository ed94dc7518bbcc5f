"""Removal of padding and invalid points. The result for a crop depends on that crop alone."""

from dataclasses import replace
from enum import IntEnum

import numpy as np
from numpy.typing import ArrayLike

from data_modules.errors import InputError
from data_modules.ragged import Ragged
from data_modules.validation.arrays import as_array

MAX_COORDINATE_M = 50.0  # half of a 100 m object
_MAX_OUTLIER_FRACTION = 0.1  # of a crop's values; more is a systematic fault, such as another unit
_INTENSITY_TOLERANCE = 1e-3
_FILL_MARGIN_M = np.array(
    [3.0, 1.5, 2.0]
)  # over half of a car, so no point of one lies this far beyond the others


class CropFault(IntEnum):
    """Why all points of a crop were discarded."""

    NONE = 0
    NOT_FINITE = 1
    TOO_FAR = 2
    UNEQUAL_LENGTHS = 3


# One record per crop. Checks on a whole call or table read these, so a table need not fit in memory.
CROP_STATISTICS = np.dtype(
    [
        ("point_count", np.int32),  # points kept
        ("padding_count", np.int32),
        ("invalid_count", np.int32),
        ("fault", np.int8),  # a `CropFault`
        ("clipped_count", np.int32),  # intensities outside 0..1
        ("intensity_missing", bool),
        ("low", np.float32, 4),  # minimum of x, y, z and intensity over the points kept; 0 for an empty crop
        ("high", np.float32, 4),
    ]
)


def clean_crops(crops: Ragged) -> tuple[Ragged, np.ndarray]:
    """Crops without padding and invalid points, and their (N,) `CROP_STATISTICS`. Nothing is raised.

    Args:
        crops: Contiguous float32 clouds of x, y, z and intensity, (total, 4). In the result,
            intensities are clipped to 0..1, and are 0 where a crop has none.
    """
    statistics = np.zeros(len(crops), CROP_STATISTICS)
    given_counts = crops.counts
    low, high = compute_bounds(crops)
    cleaned = _remove_points(crops, _find_fill_points(crops.values, bool(np.isfinite(low).all())))
    cleaned = _remove_points(cleaned, _find_repeated_points(cleaned))
    statistics["padding_count"] = given_counts - cleaned.counts
    if cleaned is not crops:
        low, high = compute_bounds(cleaned)
    in_range = (np.maximum(-low, high)[:, :3] <= MAX_COORDINATE_M).all()  # false for NaN
    if not (in_range and _is_valid_intensity(low[:, 3]).all() and _is_valid_intensity(high[:, 3]).all()):
        cleaned = _remove_invalid_points(cleaned, statistics)
        low, high = compute_bounds(cleaned)
    statistics["point_count"], statistics["low"], statistics["high"] = cleaned.counts, low, high
    return cleaned, statistics


def is_systematic(invalid_counts: np.ndarray, point_counts: np.ndarray) -> np.ndarray:
    """(N,) whether a crop has too many invalid values for them to be isolated outliers."""
    return invalid_counts > np.maximum(_MAX_OUTLIER_FRACTION * point_counts, 1)


def remove_zero_points(scan: np.ndarray) -> np.ndarray:
    """An (N, 3 or more) scan without points at exactly the origin, which are missing returns or padding."""
    indices = np.flatnonzero(scan[:, 0] == 0)
    indices = indices[~scan[indices, 1:3].any(1)]
    return np.delete(scan, indices, axis=0) if len(indices) else scan


def remove_padding(cloud: np.ndarray) -> np.ndarray:
    """One (N, 3 or 4) box-frame cloud without its padding, in its own data type."""
    cloud = np.delete(cloud, _find_fill_points(cloud, all_finite=False), axis=0)
    values = np.pad(cloud.astype(np.float32), ((0, 0), (0, 4 - cloud.shape[1])))
    return np.delete(cloud, _find_repeated_points(Ragged.from_counts(values, [len(values)])), axis=0)


def apply_point_counts(clouds: list[np.ndarray], point_counts: ArrayLike) -> list[np.ndarray]:
    """The first `point_counts[i]` rows of each padded (N, C) cloud, or the last where padding precedes."""
    counts = as_array(point_counts, "`point_counts`", float)
    if counts.shape != (len(clouds),):
        raise InputError(f"`point_counts` must have the shape ({len(clouds)},), got {counts.shape}.")
    unpadded = []
    for index, (cloud, count) in enumerate(zip(clouds, counts.tolist(), strict=True)):
        if not (count.is_integer() and 0 <= count <= len(cloud)):
            raise InputError(
                f"`point_counts[{index}]` must be an integer from 0 to {len(cloud)}, got {count:g}."
            )
        padding_count = len(cloud) - int(count)
        padding_first = padding_count and all(
            len(_find_fill_points(rows, False)) == len(rows) for rows in (cloud[:1], cloud[:padding_count])
        )
        unpadded.append(cloud[padding_count:] if padding_first else cloud[: int(count)])
    return unpadded


def _is_valid_intensity(values: np.ndarray) -> np.ndarray:
    return np.abs(values - 0.5) <= 0.5 + _INTENSITY_TOLERANCE


def compute_bounds(crops: Ragged) -> np.ndarray:
    """(2, N, 4) minimum and maximum of each column of each crop. NaN propagates."""
    bounds, nonempty = np.zeros((2, len(crops), 4), np.float32), crops.counts > 0
    if nonempty.any():
        starts = crops.starts[nonempty]
        for axis, column in enumerate(map(np.ascontiguousarray, crops.values.T)):
            bounds[0, nonempty, axis] = np.minimum.reduceat(column, starts)
            bounds[1, nonempty, axis] = np.maximum.reduceat(column, starts)
    return bounds


def _get_crop_indices(crops: Ragged, point_indices: np.ndarray) -> np.ndarray:
    return np.searchsorted(crops.starts, point_indices, side="right") - 1


def _count_by_crop(crops: Ragged, point_indices: np.ndarray) -> np.ndarray:
    """(N,) how many of the ascending `point_indices` lie in each crop."""
    return np.diff(np.searchsorted(point_indices, np.append(crops.starts, len(crops.values))))


def _remove_points(crops: Ragged, point_indices: np.ndarray) -> Ragged:
    if not len(point_indices):
        return crops
    keep = np.ones(len(crops.values), bool)
    keep[point_indices] = False
    counts = crops.counts - _count_by_crop(crops, point_indices)
    return Ragged.from_counts(crops.values.compress(keep, axis=0), counts)


def _find_fill_points(points: np.ndarray, all_finite: bool) -> np.ndarray:
    """Indices of the points whose x, y and z are one fill value.

    That is 0, -1, NaN, a value beyond `MAX_COORDINATE_M`, or any value in consecutive points.
    """
    x, y, z = points.T[:3]
    uniform = (x == y) & (y == z)
    if not all_finite:
        uniform |= np.isnan(x) & np.isnan(y) & np.isnan(z)
    indices = np.flatnonzero(uniform)
    if not len(indices):
        return indices
    values = x[indices]
    is_fill = (values == 0) | (values == -1) | ~(np.abs(values) <= MAX_COORDINATE_M)
    equals_next = (np.diff(indices) == 1) & (values[1:] == values[:-1])
    is_fill[1:] |= equals_next
    is_fill[:-1] |= equals_next
    return indices[is_fill]


def _find_repeated_points(crops: Ragged) -> np.ndarray:
    """Indices of the copies in crops that were padded by repeating their own points.

    Only crops whose last point has a copy, or whose first two points are equal, are searched.
    """
    points, indices = crops.values, [np.empty(0, np.int64)]
    if not len(points):
        return indices[0]
    last = crops.starts + crops.counts - 1
    matches = np.flatnonzero(points[:, 0] == np.repeat(points[last, 0], crops.counts))
    owners = _get_crop_indices(crops, matches)
    is_copy = (points[matches, :3] == points[last[owners], :3]).all(1)
    is_padded = np.bincount(owners[is_copy], minlength=len(crops)) > 1
    first = crops.starts[crops.counts > 1]
    is_padded[crops.counts > 1] |= (points[first, :3] == points[first + 1, :3]).all(1)
    is_padded &= crops.counts > 2  # two equal points may be one dual return
    indices += [crops.starts[i] + _find_copies(crops[i]) for i in np.flatnonzero(is_padded)]
    return np.concatenate(indices)


def _find_copies(crop: np.ndarray) -> np.ndarray:
    """Indices of the copies at either end of a crop, or of all copies if they are the majority.

    A minority of interior copies is kept, since a dual-return sensor may report each point twice.
    """
    first_indices = np.unique(np.ascontiguousarray(crop[:, :3]).view("V12").ravel(), return_index=True)[1]
    first_indices.sort()
    is_copy = np.ones(len(crop), bool)
    is_copy[first_indices] = False
    interior = is_copy[first_indices[:2][-1] : first_indices[-1]]
    if interior.sum() <= len(first_indices):
        interior[:] = False
    return np.flatnonzero(is_copy | _find_transformed_fill(crop[:, :3]))


def _find_transformed_fill(xyz_m: np.ndarray) -> np.ndarray:
    """(N,) mask of zeros that were appended in another frame, and then moved into the box frame.

    They are one point repeated at the end: on the z axis, or at the sensor, far beyond the other points.
    """
    is_last = (xyz_m == xyz_m[-1]).all(1)
    if is_last.sum() <= 2:  # may be one dual return
        return np.zeros_like(is_last)
    reach_m = np.abs(xyz_m[~is_last]).max(0, initial=0) + _FILL_MARGIN_M
    return is_last & ((np.abs(xyz_m[-1]) > reach_m).any() or not xyz_m[-1, :2].any())


def _remove_invalid_points(crops: Ragged, statistics: np.ndarray) -> Ragged:
    """Remove outliers, empty the crops with a systematic fault, and record both in `statistics`."""

    def count_points(mask: np.ndarray) -> np.ndarray:
        return _count_by_crop(crops, np.flatnonzero(mask))

    crops = replace(crops, values=crops.values.copy())
    x, y, z, intensity = crops.values.T
    extent_m = np.maximum(np.maximum(np.abs(x), np.abs(y)), np.abs(z))
    invalid = ~(extent_m <= MAX_COORDINATE_M)
    is_faulty = is_systematic(count_points(invalid), crops.counts)
    has_nan = count_points(~np.isfinite(extent_m)) > 0
    statistics["fault"] = is_faulty * np.where(has_nan, CropFault.NOT_FINITE, CropFault.TOO_FAR)

    unknown = ~np.isfinite(intensity)
    unknown_counts = count_points(unknown)
    is_missing = is_systematic(unknown_counts, crops.counts) | (unknown_counts == np.maximum(crops.counts, 1))
    invalid |= np.repeat(is_faulty, crops.counts) | (unknown & ~np.repeat(is_missing, crops.counts))
    intensity[unknown] = 0
    outside = ~_is_valid_intensity(intensity)
    intensity[outside] = intensity[outside].clip(0, 1)
    statistics["intensity_missing"] = is_missing
    statistics["clipped_count"] = count_points(outside & ~invalid)
    statistics["invalid_count"] = count_points(invalid)
    return _remove_points(crops, np.flatnonzero(invalid))
