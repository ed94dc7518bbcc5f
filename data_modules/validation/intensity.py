"""Checks that a set of crops, or a scan, holds measured intensities in 0..1."""

import logging

import numpy as np

from data_modules.errors import InputError
from data_modules.ragged import Ragged
from data_modules.validation.crops import MAX_FAULTY_CROP_FRACTION, check_intensity, check_intensity_range

logger = logging.getLogger(__name__)

# Dark paint really returns 0: nearly half of KITTI's object points do, in crops of up to about 100 points.
_MIN_CONSTANT_ZERO_COUNT, _MIN_CONSTANT_NONZERO_COUNT = 500, 32
_DENSE_POINT_COUNT = 256
_MIN_CONSTANT_FRACTION = 0.95
_SCAN_SAMPLE_SHAPE = (32, 32)  # groups, and points per group


def find_intensity_fault(
    statistics: np.ndarray, source: str, max_fraction: float = MAX_FAULTY_CROP_FRACTION
) -> str | None:
    """Why (N,) `CROP_STATISTICS` show no measured intensity, as a clause for `require_intensity`, or None."""
    statistics = statistics[statistics["point_count"] > 0]
    counts, values = statistics["point_count"], statistics["low"][:, 3]
    if (is_missing := statistics["intensity_missing"]).sum() > max_fraction * len(counts):
        fraction = counts[is_missing].sum() / counts.sum()
        return f"intensity is absent, null or NaN for {fraction:.0%} of the points in {source}"
    is_constant = values == statistics["high"][:, 3]
    if not is_constant.any():
        return None
    required_counts = np.where(values == 0, _MIN_CONSTANT_ZERO_COUNT, _MIN_CONSTANT_NONZERO_COUNT)
    has_evidence = ((counts - 1) / required_counts)[is_constant].sum() >= 1
    all_constant = has_evidence and counts[is_constant].sum() >= _MIN_CONSTANT_FRACTION * counts.sum()
    dense_constant = is_constant[counts >= _DENSE_POINT_COUNT]  # detects a mix of two sources
    if all_constant or dense_constant.sum() > max(max_fraction * len(dense_constant), 1):
        value, fraction = values[(counts * is_constant).argmax()], counts[is_constant].sum() / counts.sum()
        return f"intensity is constant ({value:g}) for {fraction:.0%} of the points in {source}"
    return None


def require_intensity(fault: str | None, option: str = "--data.intensity") -> None:
    """Raise `InputError` for a fault, on behalf of a model whose `option` turns intensity off."""
    if fault:
        raise InputError(
            f"This model was trained with intensity, but {fault}. "
            f"Give the measured values, or train with {option}=false."
        )


def check_crop_intensity(statistics: np.ndarray, source: str, scan: np.ndarray | None = None) -> None:
    """All checks for a matcher that reads the intensity of crops in memory.

    Args:
        statistics: (N,) `CROP_STATISTICS`.
        source: The argument that holds the crops.
        scan: The scan that the crops were cut from, if known. It decides wherever they are doubtful.
    """
    if scan is not None:
        varies = statistics["low"][:, 3] < statistics["high"][:, 3]
        is_plausible = varies & (statistics["clipped_count"] == 0) & ~statistics["intensity_missing"]
        if 2 * statistics["point_count"][is_plausible].sum() <= statistics["point_count"].sum():
            check_scan_intensity(scan)
        messages = []
    else:
        messages = check_intensity_range(statistics, source)
        require_intensity(find_intensity_fault(statistics, source))
    for message in messages + describe_missing_intensity(statistics, source):
        logger.warning(message)


def describe_missing_intensity(statistics: np.ndarray, source: str) -> list[str]:
    """The warning for isolated crops of (N,) `CROP_STATISTICS` that have no intensity, if there are any."""
    count = statistics["intensity_missing"].sum()
    summary = f"{source}: {count:,} of {len(statistics):,} crops have no intensity"
    return [f"{summary}, and are empty for a model that reads it."] if count else []


def check_scan_intensity(scan: np.ndarray, option: str = "--data.intensity") -> None:
    """As `check_crop_intensity`, for an (N, 3 or 4) scan, which is never all dark as its crops may be."""
    if scan.shape[1] < 4:
        require_intensity(f"the scan has the shape {scan.shape}, with no intensity column", option)
    group_count, group_size = _SCAN_SAMPLE_SHAPE
    sample = scan[:: max(len(scan) // (group_count * group_size), 1)]
    intensities = sample[np.isfinite(sample[:, 0]) & sample[:, :3].any(1), 3]
    # Distinct placeholder coordinates, since those of a scan exceed the limit for a crop.
    points = np.zeros((len(intensities), 4), np.float32)
    points[:, 0], points[:, 3] = np.linspace(1, 2, len(points)), intensities
    counts = np.bincount(np.arange(len(points)) // group_size)
    statistics = check_intensity(Ragged.from_counts(points, counts), lambda _: "A sample of the scan")
    require_intensity(find_intensity_fault(statistics, "a sample of the scan"), option)
