"""Grouping a scene's rows into scans, where each row may carry the time at which the LiDAR swept it.

The evidence is that a scan shows each object once, and that the next scan shows it again. A **repeat** is a
row together with the next row of its class whose box overlaps it. Identities play no part in the grouping.
"""

from dataclasses import dataclass

import numpy as np
from scipy.spatial import KDTree

from data_modules.errors import InputError
from data_modules.validation.scan_clock import fit_drifting_clock, fit_nominal_clocks
from data_modules.validation.timestamps import are_timestamps_coarse

MAX_SCAN_DURATION_S = 0.2  # one revolution at 5 Hz
_USUAL_SCAN_DURATION_S = 0.1
_MIN_SCAN_PERIOD_S = 0.02
_TOLERANCE_S = 1e-4
_REPEAT_WINDOW_S = 0.3
_REPEAT_RADIUS_M = 5.0
_VEHICLE_STEP_M = 4.5  # an oncoming car moves this far between scans, which may be more than its length
_SCAN_COST, _DUPLICATE_COST = 3.0, 3.5  # negative log odds; close, so overlapping neighbours split no scan
_STRICT_DUPLICATE_COST = 8.0  # splits at nearly every repeat, which exposes a clock of half the true rate
_MAX_BROKEN_SHARE = 0.3  # of repeats; a detector's misses break fewer
_MAX_DUPLICATE_SHARE = 0.15  # of rows
_MAX_AMBIGUOUS_COUNT, _MAX_AMBIGUOUS_SHARE = 2, 0.002  # of rows; each may cause a switch
_MIN_EVIDENCE_COUNT = 5


@dataclass(frozen=True)
class SceneRows:
    """The N valid rows of one scene, in order of time."""

    origin: str  # names the scene in messages
    times_s: np.ndarray  # (N,)
    boxes: np.ndarray  # (N, 7)
    categories: np.ndarray  # (N,) integers
    frames: np.ndarray | None = None  # (N,) integers for the `frame` column; -1 where it is null
    identities: np.ndarray | None = None  # (N,) integers, or -1; read only to reject coarse timestamps


def compute_scan_times(rows: SceneRows, duration_s: float | None = None) -> np.ndarray:
    """(N,) the time of each row's scan. Rows of one scan get equal values.

    Args:
        rows: One scene.
        duration_s: The value of `--scan-duration-s`: the longest time between two rows of a scan.

    Raises:
        InputError: The timestamps are too coarse to separate the scans, or the grouping is ambiguous.
    """
    times_s = rows.times_s
    if duration_s == 0:
        return times_s
    frames = _find_named_scans(rows)
    if are_timestamps_coarse(times_s):
        _reject_merged_scans(rows, frames)
    if frames is not None and duration_s is None:
        return _remove_jitter(times_s, _compute_medians(times_s, frames))
    gaps_s = np.diff(times_s)
    if duration_s is None and not ((gaps_s > 0) & (gaps_s < 0.9 * _USUAL_SCAN_DURATION_S)).any():
        return times_s
    repeats = _find_repeats(rows, _REPEAT_WINDOW_S, allow_steps=True)
    if duration_s is None and _has_scan_timestamps(times_s, repeats):
        return times_s
    scans = _segment(times_s, repeats, duration_s) if duration_s else _split_isolated_bursts(times_s, repeats)
    if scans is not None:
        return _remove_jitter(times_s, _compute_medians(times_s, scans))
    scans = _segment(times_s, repeats, _USUAL_SCAN_DURATION_S, _STRICT_DUPLICATE_COST)
    max_broken_count = 1.2 * _count_broken(scans, repeats) + 0.05 * len(repeats) + 2
    if clocks := [c for c in fit_nominal_clocks(times_s) if _count_broken(c, repeats) <= max_broken_count]:
        return min(clocks, key=lambda clock: len(np.unique(clock)) + _count_broken(clock, repeats))
    estimate_s = _compute_medians(times_s, _segment(times_s, repeats, _USUAL_SCAN_DURATION_S))
    refined_s = fit_drifting_clock(times_s, estimate_s)
    estimate_s = min(refined_s, estimate_s, key=lambda scan_times_s: _count_broken(scan_times_s, repeats))
    max_broken_count = max(2 * _MIN_EVIDENCE_COUNT, _MAX_BROKEN_SHARE * len(repeats))
    max_ambiguous_count = max(_MAX_AMBIGUOUS_COUNT, _MAX_AMBIGUOUS_SHARE * len(times_s))
    if (
        _count_broken(estimate_s, repeats) > max_broken_count
        or _count_ambiguous(times_s, estimate_s, repeats) > max_ambiguous_count
    ):
        raise InputError(
            f"{rows.origin}: the rows have their own `timestamp_s`, and neither a regular clock nor pauses "
            "separate the scans. Add a `frame` column, or give a scan's rows one timestamp. If the pauses "
            "between scans are longer than a scan, set `--scan-duration-s` to the duration of a scan."
        )
    return estimate_s


def _find_named_scans(rows: SceneRows) -> np.ndarray | None:
    """(N,) scan indices from the `frame` column, or None if it names something else, such as `base_link`."""
    if rows.frames is None or (is_named := rows.frames >= 0).mean() < 0.9:
        return None
    # A row without a name joins the scan that is nearest in time.
    named = np.flatnonzero(is_named)
    nearest = named[KDTree(rows.times_s[named, None]).query(rows.times_s[:, None])[1]]
    scans = np.unique(np.where(is_named, rows.frames, rows.frames[nearest]), return_inverse=True)[1]
    is_near = np.abs(rows.times_s - _compute_medians(rows.times_s, scans)) <= MAX_SCAN_DURATION_S
    return scans if is_near.mean() >= 0.9 and scans.any() else None


def _remove_jitter(times_s: np.ndarray, scan_times_s: np.ndarray) -> np.ndarray:
    """For a known grouping, the (N,) times of a regular clock that groups the rows alike, if there is one."""
    if (scan_times_s == times_s).mean() > 0.9 or (np.diff(scan_times_s) < 0).any():
        return scan_times_s
    is_start = np.diff(scan_times_s) > 0
    for clock in fit_nominal_clocks(times_s):
        if np.array_equal(np.diff(clock) > 0, is_start):
            return clock
    clock = fit_drifting_clock(times_s, scan_times_s)
    if np.array_equal(np.diff(clock) > 0, is_start):
        return clock
    return scan_times_s


def _reject_merged_scans(rows: SceneRows, named_scans: np.ndarray | None) -> None:
    """Raise `InputError` if one of the coarse timestamps often covers several scans."""

    def count_distinct(*columns: np.ndarray) -> int:
        return len(np.unique(np.column_stack([rows.times_s, *columns]), axis=0))

    if named_scans is not None:
        count, total, evidence = count_distinct(named_scans), count_distinct(), "values of `frame`"
        count, min_count = count - total, 1
    else:
        total, min_count = len(rows.times_s), _MIN_EVIDENCE_COUNT
        count, evidence = len(_find_repeats(rows, _TOLERANCE_S)), "overlapping boxes"
        if rows.identities is not None:
            distinct = np.where(rows.identities < 0, -1 - np.arange(total), rows.identities)
            count, evidence = max(
                (count, evidence), (total - count_distinct(distinct), "rows of one `track_id`")
            )
    if count >= max(min_count, _MAX_DUPLICATE_SHARE * total):
        raise InputError(
            f"{rows.origin}: `timestamp_s` is rounded to whole seconds or to float32, and the scans are "
            f"faster than that: {count:,} {evidence} share a timestamp. Export the original times as "
            "float64. If each timestamp really is one scan, set `--scan-duration-s 0`."
        )


def _find_repeats(rows: SceneRows, window_s: float, allow_steps: bool = False) -> np.ndarray:
    """(R, 2) the earlier and the later row of each repeat within `window_s`."""
    boxes, elapsed = rows.boxes, (rows.times_s - rows.times_s[0]) / window_s
    points = np.column_stack([boxes[:, :2] / _REPEAT_RADIUS_M, elapsed, 2 * rows.categories])
    pairs = KDTree(points).query_pairs(1, np.inf, output_type="ndarray")
    offsets_m = (boxes[pairs[:, 1], :2] - boxes[pairs[:, 0], :2]) @ [1, 1j]
    local_m = offsets_m[:, None] * np.exp(-1j * boxes[pairs, 6])
    is_in_line = (np.abs(local_m.imag) < 0.7 * boxes[pairs, 4]).all(1)
    overlaps = is_in_line & (np.abs(local_m.real) < 0.9 * boxes[pairs, 3]).all(1)
    is_vehicle_step = is_in_line & ((np.abs(local_m.real) < _VEHICLE_STEP_M) & (boxes[pairs, 3] > 3)).all(1)
    # Only for a box that overlaps no other: tightly parked cars must not count as repeats of each other.
    pairs = pairs[overlaps | (is_vehicle_step & ~np.isin(pairs, pairs[overlaps]).all(1) & allow_steps)]
    pairs = pairs[np.lexsort(pairs.T[::-1])]
    return pairs[np.unique(pairs[:, 0], return_index=True)[1]]


def _count_broken(scan_times_s: np.ndarray, repeats: np.ndarray) -> int:
    """How many repeats are not in consecutive scans."""
    scans = np.unique(scan_times_s, return_inverse=True)[1]
    return int(np.count_nonzero(np.diff(scans[repeats]) != 1))


def _count_ambiguous(times_s: np.ndarray, scan_times_s: np.ndarray, repeats: np.ndarray) -> int:
    """How many scan boundaries could move by one row, or may be missing between the rows of a repeat."""
    _, first, scans = np.unique(scan_times_s, return_index=True, return_inverse=True)
    last = np.append(first[1:], len(scans)) - 1
    duration_s = np.quantile(times_s[last] - times_s[first], 0.95)
    scan_steps, steps_s = np.diff(scans[repeats])[:, 0], np.diff(times_s[repeats])[:, 0]
    earlier, later = repeats[scan_steps == 1].T
    fits_next = (np.diff(times_s[last]) <= duration_s) & ~np.isin(last[:-1], earlier)
    fits_previous = (np.diff(times_s[first]) <= duration_s) & ~np.isin(first[1:], later)
    may_be_merged = (scan_steps == 0) & (steps_s > _USUAL_SCAN_DURATION_S / 2)
    return int(np.count_nonzero(fits_next | fits_previous) + np.count_nonzero(may_be_merged))


def _has_scan_timestamps(times_s: np.ndarray, repeats: np.ndarray) -> bool:
    """Whether each distinct timestamp is a whole scan, though some are closer than a usual scan lasts."""
    distinct_s, counts = np.unique(times_s, return_counts=True)
    repeats = repeats[times_s[repeats[:, 0]] < times_s[repeats[:, 1]]]
    short_gap_s, median_gap_s = np.quantile(np.diff(distinct_s), [0.1, 0.5])
    is_shared, is_regular = counts[counts > 1].sum() > len(times_s) / 2, short_gap_s > 0.8 * median_gap_s
    broken_share = _count_broken(times_s, repeats) / max(len(repeats), 1)
    if (is_shared or is_regular) and median_gap_s >= _MIN_SCAN_PERIOD_S - _TOLERANCE_S:
        return broken_share < 0.5
    return len(repeats) > len(times_s) / 2 and broken_share < 0.02


def _split_isolated_bursts(times_s: np.ndarray, repeats: np.ndarray) -> np.ndarray | None:
    """(N,) scan indices, if long pauses separate the rows into bursts that are single scans."""
    is_start = np.diff(times_s, prepend=-np.inf) > MAX_SCAN_DURATION_S
    bursts = is_start.cumsum() - 1
    is_long = times_s - times_s[is_start][bursts] > MAX_SCAN_DURATION_S
    duplicate_count = np.count_nonzero(np.diff(bursts[repeats]) == 0)
    is_multiple = duplicate_count > _MAX_DUPLICATE_SHARE * len(times_s) and len(np.unique(bursts)) < 3
    return None if is_long.any() or is_multiple else bursts


def _segment(
    times_s: np.ndarray, repeats: np.ndarray, duration_s: float, duplicate_cost: float = _DUPLICATE_COST
) -> np.ndarray:
    """(N,) scan indices by dynamic programming: few scans, split at wide gaps, with few repeats inside."""
    count = len(times_s)
    previous = np.full(count, -1)
    np.maximum.at(previous, repeats[:, 1], repeats[:, 0])
    earliest = np.searchsorted(times_s, times_s - duration_s - _TOLERANCE_S)
    gaps = np.diff(times_s, prepend=-np.inf) / duration_s
    # costs[i]: the cheapest segmentation of the rows so far whose last scan starts at row i.
    costs = _SCAN_COST - np.log(gaps.clip(1e-30, 1))
    best_starts, best_cost = np.zeros(count, int), 0.0
    for row in range(count):
        costs[row] += best_cost
        costs[earliest[row] : previous[row] + 1] += duplicate_cost
        best_starts[row] = earliest[row] + costs[earliest[row] : row + 1].argmin()
        best_cost = costs[best_starts[row]]
    is_start, end = np.zeros(count, bool), count
    while end:
        end = best_starts[end - 1]
        is_start[end] = True
    return is_start.cumsum() - 1


def _compute_medians(times_s: np.ndarray, scans: np.ndarray) -> np.ndarray:
    """(N,) the median time of each row's scan. `scans` count up from 0."""
    ordered_s, counts = times_s[np.lexsort((times_s, scans))], np.bincount(scans)
    starts = counts.cumsum() - counts
    return ((ordered_s[starts + (counts - 1) // 2] + ordered_s[starts + counts // 2]) / 2)[scans]
