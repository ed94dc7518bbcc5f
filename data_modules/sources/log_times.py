"""The times of a user's scans: from CSV columns, else from the scans' names, else from a constant rate."""

import re
import statistics
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np

from data_modules.errors import InputError
from data_modules.validation.timestamps import check_timestamp_precision

DEFAULT_RATE_HZ = 10.0
UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_UNIX_RANGE_S = (9e8, 4.2e9)  # the years 1998 to 2103
_STEP_RANGE_S = (0.005, 15.0)  # between scans
_MAX_CLOCK_SPAN_S = 1e8  # a value this far from a scene's others is a placeholder, such as 0
_MAX_REPEATED_FRACTION = 0.1


class FractionalNames(NamedTuple):
    times_s: list[Decimal]
    is_unpadded: bool  # whether 500.72345678 means 500 s and 72,345,678 ns


def parse_fractional_names(names: Sequence[str]) -> FractionalNames | None:
    """The values of names of the form SECONDS.FRACTION with a common prefix; None for other names."""
    matches = [match for name in names if (match := re.fullmatch(r"(.*?)(\d+)\.(\d+)(\D*)", name))]
    if len(matches) < len(names) or len({(match[1], match[4]) for match in matches}) != 1:
        return None
    seconds, fractions = [match[2] for match in matches], [match[3] for match in matches]
    width = max(map(len, fractions))
    unit_width = 3 * -(-width // 3)  # milliseconds, microseconds or nanoseconds
    decimal = [Decimal(f"{whole}.{part}") for whole, part in zip(seconds, fractions, strict=True)]
    unpadded = [
        Decimal(f"{whole}.{part:0>{unit_width}}") for whole, part in zip(seconds, fractions, strict=True)
    ]
    significant = [part for part in fractions if part != "0"]
    if len(set(map(len, significant))) <= 1 or width > 9 or any(part[0] == "0" for part in significant):
        is_unpadded = False
    elif any(part[-1] == "0" for part in significant):  # a decimal of varying width has no trailing zero
        is_unpadded = True
    else:
        unpadded_spread, decimal_spread = (
            np.diff(np.array(sorted(t), float)).std() for t in (unpadded, decimal)
        )
        is_unpadded = width == unit_width and bool(
            unpadded_spread < decimal_spread if len(names) > 2 else width == 9
        )
    return FractionalNames(unpadded if is_unpadded else decimal, is_unpadded)


def parse_name_times_s(names: Sequence[str]) -> np.ndarray | None:
    """The (N,) times that a scene's ordered scan names give; None if they are not clearly times."""
    if parsed := parse_fractional_names(names):
        times_s = np.array(parsed.times_s, float)
        if not (times_s % 1).any() and not infer_unix_unit(times_s):  # frame numbers such as 12.0
            return None
    else:
        matches = [
            re.search(r"(?<!\d)(\d{10})[_-](\d{1,9})\D*$|(?<!\d)(\d{10,19})\D*$", name) for name in names
        ]
        numbers = [m[3] or f"{m[1]}{m[2]:0>9}" for m in matches if m]
        values = np.array(numbers, float)
        if len(numbers) < len(names) or (unit := infer_unix_unit(values)) is None:
            return None
        times_s = values / UNITS_PER_SECOND[unit]
    steps_s = np.diff(times_s)
    return times_s if (steps_s > 0).all() and are_plausible_steps(steps_s) else None


def infer_unix_unit(values: np.ndarray) -> str | None:
    """The key of `UNITS_PER_SECOND` in which the (N,) `values` are Unix times, if there is one."""
    median = np.median(values) if len(values) else 0.0
    low_s, high_s = _UNIX_RANGE_S
    return next((unit for unit, scale in UNITS_PER_SECOND.items() if low_s < median / scale < high_s), None)


def are_plausible_steps(steps_s: np.ndarray) -> bool:
    """Whether the (N,) differences between consecutive scans' values are those of a clock in seconds."""
    low_s, high_s = _STEP_RANGE_S
    return len(steps_s) > 0 and bool(low_s < np.median(steps_s) < high_s and (steps_s > 0).mean() >= 0.75)


def combine_row_times_s(row_times_s: Mapping[int, np.ndarray], source: object) -> dict[int, float]:
    """Each scan's time, by index: the median of its rows' times, which a spinning sensor spreads."""
    scene_time_s = np.median(np.concatenate(list(row_times_s.values())))
    times_s = {}
    for index, values_s in row_times_s.items():
        if inliers_s := [
            time_s for time_s in values_s.tolist() if abs(time_s - scene_time_s) < _MAX_CLOCK_SPAN_S
        ]:
            times_s[index] = statistics.median(inliers_s)
    check_timestamp_precision(list(times_s.values()), str(source))
    distinct_count = len(set(times_s.values()))
    if len(times_s) - distinct_count > _MAX_REPEATED_FRACTION * len(times_s):
        raise InputError(
            f"{source}: {len(times_s):,} scans have only {distinct_count:,} distinct timestamps, "
            "as after rounding. Export the original times as float64, or remove them and set `--rate-hz`."
        )
    return times_s


def merge_scan_times_s(
    clocks: Sequence[Mapping[int, float]], nominal_times_s: np.ndarray, *, is_nominal_rate_known: bool
) -> np.ndarray:
    """The (N,) times of all of a scene's scans, on the first of `clocks`.

    Args:
        clocks: Times by scan index, in order of preference. Each may lack scans.
        nominal_times_s: (N,) increasing times, along which the remaining scans are interpolated.
        is_nominal_rate_known: If not, the rate at which to extrapolate comes from `clocks`.
    """
    known_s: dict[int, float] = {}
    for clock in clocks:
        offsets_s = [known_s[index] - clock[index] for index in clock.keys() & known_s.keys()]
        offset_s = statistics.median(offsets_s or [0.0])
        known_s = {index: time_s + offset_s for index, time_s in clock.items()} | known_s
    if not known_s:
        return nominal_times_s
    indices = np.array(sorted(known_s))
    values_s, all_indices = np.array([known_s[index] for index in indices]), np.arange(len(nominal_times_s))
    if len(indices) > 1 and not is_nominal_rate_known:
        nominal_times_s = all_indices * np.median(np.diff(values_s) / np.diff(indices))
    times_s = nominal_times_s + np.interp(all_indices, indices, values_s - nominal_times_s[indices])
    times_s[indices] = values_s
    return times_s
