"""Checks on the unit and the precision of timestamps."""

import numpy as np
from numpy.typing import ArrayLike

from data_modules.errors import InputError

MAX_TIMESTAMP_S = 1e11  # Unix time stays below it in seconds, and is above it in any finer unit
_MAX_RESOLUTION_S = 0.02  # a fifth of a 10 Hz scan; float32 is coarser from 2**18 s, or three days
_MIN_DETECTABLE_RESOLUTION_S = 8.0  # an exact clock's values can all be multiples of a smaller power of 2


def find_valid_timestamps(timestamps_s: np.ndarray, origin: str) -> np.ndarray:
    """(N,) mask of the values that are finite and within `MAX_TIMESTAMP_S`. The caller skips the others.

    Raises:
        InputError: Most values are too large for seconds. `origin`, such as a file, starts the message.
    """
    magnitudes = np.abs(timestamps_s[np.isfinite(timestamps_s)])
    if len(magnitudes) and (median := np.median(magnitudes)) > MAX_TIMESTAMP_S:
        raise InputError(
            f"{origin}: `timestamp_s` is too large, at about {median:g}. Give seconds, not a finer unit."
        )
    return np.abs(timestamps_s) <= MAX_TIMESTAMP_S


def are_timestamps_coarse(timestamps_s: np.ndarray) -> bool:
    """Whether nearly all of (N,) values are whole seconds, or on a float32 grid that could merge scans."""
    narrow = timestamps_s.astype(np.float32)
    is_on_grid = (narrow == timestamps_s) & (np.spacing(np.abs(narrow)) > _MAX_RESOLUTION_S)
    return bool((is_on_grid | (timestamps_s % 1 == 0)).mean() > 0.95)


def check_timestamp_precision(timestamps_s: ArrayLike, origin: str) -> None:
    """Reject timestamps that float32 has rounded, even if they were converted to float64 afterwards."""
    values = np.asarray(timestamps_s)
    values = np.unique(values[np.abs(values.astype(float)) <= MAX_TIMESTAMP_S])
    if not len(values):
        return
    is_narrow = values.dtype.kind == "f" and values.dtype.itemsize < 8
    narrow = values if is_narrow else values.astype(np.float32)
    resolution_s = float(np.spacing(np.abs(narrow[len(narrow) // 2])))
    if is_narrow:
        is_rounded = resolution_s > _MAX_RESOLUTION_S
    else:  # one value is no evidence: 1,700,000,000 is exact in float32
        is_rounded = (
            resolution_s >= _MIN_DETECTABLE_RESOLUTION_S and len(values) > 1 and (narrow == values).all()
        )
    if is_rounded:
        raise InputError(
            f"{origin}: `timestamp_s` was stored as {narrow.dtype}, which rounds it to multiples of "
            f"{resolution_s:g} s. Export the original times as float64."
        )
