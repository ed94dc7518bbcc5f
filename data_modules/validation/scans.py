"""Checks and inferences on whole scans: binary layout, intensity scale and coordinate frame."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from data_modules.errors import InputError

BIN_DTYPES = ("float32", "float64", "float16")
MAX_SENSOR_RANGE_M = 500.0
MAX_FLOAT32_COORDINATE_M = 1e5  # beyond it, float32 rounds to a centimetre
MAX_INTENSITY_OUTLIER_FRACTION = 0.01  # retroreflectors, not a wrong scale

_COLUMN_COUNTS = range(3, 17)
_SAMPLE_VALUE_COUNT = 24_000
_MIN_DISTINCT_VALUES = 50
_QUANTILE_COUNT = 8
_MIN_COLUMN_INFORMATION_NATS = 0.1
_MAX_MIXTURE_INFORMATION_NATS = 0.2
_MIN_SCAN_EXTENT_M = 0.1
MAX_MAP_COORDINATE_M = 1e8
_MAX_SENSOR_OFFSET_M = 50.0  # from a scan's median point


class BinLayout(NamedTuple):
    """The layout of a headerless little-endian scan file."""

    column_count: int
    dtype: str = "float32"

    def __str__(self) -> str:
        return f"{self.column_count} {self.dtype} values per point"

    @property
    def point_bytes(self) -> int:
        return self.column_count * np.dtype(self.dtype).itemsize

    def decode_points(self, content: bytes) -> np.ndarray:
        """The (N, column_count) whole points of `content`, as a read-only view."""
        value_count = len(content) // self.point_bytes * self.column_count
        values = np.frombuffer(content, np.dtype(self.dtype).newbyteorder("<"), value_count)
        return values.reshape(-1, self.column_count)


def infer_bin_layout(content: bytes, dtypes: Sequence[str] = BIN_DTYPES) -> BinLayout | None:
    """The layout under which `content` is a scan in metres, or None if the evidence is weak.

    The file size is no evidence: an organised scan's point count has many divisors.
    """
    for dtype in dtypes:
        with np.errstate(all="ignore"):  # a wrong dtype gives signalling NaNs and overflows
            column_count = _infer_column_count(BinLayout(1, dtype).decode_points(content).ravel())
            layout = BinLayout(column_count or 0, dtype)
            if column_count and _is_plausible_scan(layout.decode_points(content)):
                return layout
    return None


def _infer_column_count(values: np.ndarray) -> int | None:
    """The period with which the distribution of the flat `values` repeats."""
    indices = np.flatnonzero(np.isfinite(values) & (values != 0))  # a miss is NaN or 0
    if len(indices) > _SAMPLE_VALUE_COUNT:
        indices = np.random.default_rng(0).choice(indices, _SAMPLE_VALUE_COUNT)
    sample = values[indices].astype(np.float64)
    # With only zeros at even indices, the values are halves of a wider dtype.
    if len(np.unique(sample)) < _MIN_DISTINCT_VALUES or (indices % 2).all():
        return None
    bins = _assign_quantile_bins(sample)
    information = {count: _compute_mutual_information(bins, indices % count) for count in _COLUMN_COUNTS}
    period = max(information, key=information.__getitem__)
    if information[period] < _MIN_COLUMN_INFORMATION_NATS:
        return None
    # Any multiple of the column count is a period too.
    divisors = [
        count
        for count, nats in information.items()
        if period % count == 0 and nats >= _MIN_COLUMN_INFORMATION_NATS
    ]
    count = next(
        count for count in divisors if count == period or _do_rows_start_with_xy(values, count, period)
    )
    is_zero_padded = not (indices // count % 2).any()  # every second row would be 0
    return 2 * count if is_zero_padded else count


def _do_rows_start_with_xy(values: np.ndarray, column_count: int, period: int) -> bool:
    """Whether the first two columns are x and y in each row of a period of the flat `values`."""
    rows = values[: len(values) // column_count * column_count].reshape(-1, column_count)[:, :3]
    phases = np.arange(len(rows)) % (period // column_count)
    # A row is x, y and z, those of the previous row, and the row's index within its period.
    sample = sample_valid_points(np.column_stack([rows, np.roll(rows, 1, axis=0), phases]))
    if not len(sample):
        return False
    # Lasers that fire in a fixed order may differ in range, but then they share an azimuth.
    if len(pairs := sample[np.isfinite(sample).all(axis=1) & sample[:, 3:6].any(axis=1)]):
        azimuths_rad = np.arctan2(pairs[:, [1, 4]], pairs[:, [0, 3]])
        if np.median(np.abs(np.diff(azimuths_rad))) < azimuths_rad.std() / 10:
            return True
    return all(
        _compute_mutual_information(_assign_quantile_bins(axis), sample[:, -1].astype(int))
        < _MAX_MIXTURE_INFORMATION_NATS
        for axis in sample[:, :2].T
    )


def _assign_quantile_bins(values: np.ndarray) -> np.ndarray:
    edges = np.quantile(values, np.arange(1, _QUANTILE_COUNT) / _QUANTILE_COUNT, method="nearest")
    # A value that equals an edge has its own bin, so that a constant column differs from its neighbours.
    return np.searchsorted(edges, values, "left") + np.searchsorted(edges, values, "right")


def _compute_mutual_information(a: np.ndarray, b: np.ndarray) -> float:
    """Of two (N,) arrays of small integers >= 0, in nats, with the Miller-Madow bias correction."""

    def compute_entropy(labels: np.ndarray) -> float:
        counts = np.bincount(labels)
        shares = counts[counts > 0] / len(labels)
        return float(-shares @ np.log(shares) + (len(shares) - 1) / (2 * len(labels)))

    return compute_entropy(a) + compute_entropy(b) - compute_entropy(a * (b.max() + 1) + b)


def _is_plausible_scan(points: np.ndarray) -> bool:
    xyz_m = sample_valid_points(points)[:, :3]
    if not len(xyz_m):
        return False
    low_m, median_m, high_m = np.quantile(xyz_m, [0.05, 0.5, 0.95], axis=0, method="nearest")
    extent_m = high_m - low_m
    return bool(
        extent_m[:2].min() > _MIN_SCAN_EXTENT_M
        and extent_m.max() < 2 * MAX_SENSOR_RANGE_M
        and np.abs(median_m).max() < MAX_MAP_COORDINATE_M
    )


def sample_valid_points(points: np.ndarray, max_count: int = 2000) -> np.ndarray:
    """Up to `max_count` rows of (N, 3 or more) `points` as float64, without misses, which are NaN or 0."""
    if len(points) > max_count:
        points = points[np.random.default_rng(0).integers(len(points), size=max_count)]
    return points[np.isfinite(points[:, :3]).all(axis=1) & points[:, :3].any(axis=1)].astype(np.float64)


def estimate_scan_centre_m(points: np.ndarray) -> np.ndarray:
    """The (3,) median of (N, 3 or more) `points`. A spinning sensor is within metres of it."""
    sample = sample_valid_points(points)
    return np.median(sample[:, :3], axis=0) if len(sample) else np.zeros(3)


def are_scans_in_world_frame(centres_m: np.ndarray, pose_positions_m: np.ndarray | None) -> bool:
    """Whether scans with the (S, 3) `centres_m` lie around something other than their frame's origin."""
    offset_m = np.median(np.linalg.norm(centres_m, axis=1))
    return bool(
        offset_m > MAX_SENSOR_RANGE_M
        or (offset_m > _MAX_SENSOR_OFFSET_M and do_scans_follow_poses(centres_m, pose_positions_m))
    )


def do_scans_follow_poses(centres_m: np.ndarray, pose_positions_m: np.ndarray | None) -> bool:
    """Whether scans with the (S, 3) `centres_m` lie nearer to their (S, 3) poses than to the origin."""
    if pose_positions_m is None:
        return False
    distances_m = np.linalg.norm([centres_m - pose_positions_m, centres_m], axis=2)
    return bool(np.median(distances_m[0]) < np.median(distances_m[1]) / 2)


def check_coordinate_precision(points: np.ndarray, source: object) -> None:
    """Reject (N, 3 or more) map coordinates that float32 has rounded, even if they are now float64."""
    xyz_m = sample_valid_points(points, 100)[:, :3]
    if not len(xyz_m) or (magnitudes_m := np.median(np.abs(xyz_m), axis=0)).max() <= MAX_FLOAT32_COORDINATE_M:
        return
    if magnitudes_m.max() > MAX_MAP_COORDINATE_M:
        raise InputError(f"{source} has coordinates of about {magnitudes_m.max():.3g}. Give metres.")
    values_m, step_m = xyz_m[:, magnitudes_m.argmax()], np.spacing(np.float32(magnitudes_m.max()))
    is_on_grid = np.quantile(np.abs(values_m - np.round(values_m / step_m) * step_m), 0.9) < step_m / 4
    if points.dtype.itemsize < 8 or (len(values_m) >= 30 and is_on_grid):
        raise InputError(
            f"{source} has coordinates of about {magnitudes_m.max():.3g} m that float32 has rounded to "
            f"{step_m:.2g} m. Export the originals as float64, or in the sensor's frame."
        )


def find_intensity_scale_fault(
    intensities: np.ndarray, intensity_max: float, *, is_pooled: bool = False
) -> str | None:
    """Why the (N,) `intensities` do not run from 0 to `intensity_max`, with the remedy; None if they do.

    `is_pooled` means that they come from several scans: one dark scan of a 16-bit sensor may stay below 256.
    """

    def is_within(maximum: float, outlier_fraction: float = MAX_INTENSITY_OUTLIER_FRACTION) -> bool:
        inlier_count = int(np.count_nonzero((intensities >= 0) & (intensities <= maximum)))
        return inlier_count >= (1 - outlier_fraction) * len(intensities)

    def is_unit_scale() -> bool:
        return is_within(1) and bool(((intensities > 0) & (intensities < 1)).any())

    is_too_small = (intensity_max > 2 and is_unit_scale()) or (
        is_pooled and intensity_max > 2 * 255 and is_within(255, 0.001) and not is_within(1)
    )
    if is_within(intensity_max) and not is_too_small:
        return None
    if not is_within(np.inf):
        return "negative or NaN intensities. Select another `--intensity-field`, or use `--no-intensity`."
    if is_unit_scale():
        remedy = "Omit `--intensity-max`"
    else:
        remedy = f"Set `--intensity-max` to the sensor's maximum{' (often 255)' * is_within(255)}"
    return (
        f"intensities from {np.nanmin(intensities):g} to {np.nanmax(intensities):g}, not 0 to "
        f"{intensity_max:g}. {remedy}, or use `--no-intensity`."
    )
