"""Recovering a sensor's regular scan period from rows whose timestamps spread over each scan.

Modulo the period, such timestamps leave an empty band between the end of one scan and the start of the next.
The band separates scans that nearly touch, and the period gives each scan a time without the rows' jitter.
"""

from collections.abc import Iterator

import numpy as np

_NOMINAL_RATES_HZ = (10.0, 20.0)
_RATE_RANGE_HZ = (
    7.0,
    21.0,
)  # no lower: half of the true rate fits frequent dropped scans, and merges the rest
_RATE_FACTORS = np.linspace(0.98, 1.02, 401)
_MIN_BAND = 0.09  # of the period: enough at a nominal rate, even with too few rows to be significant
_MAX_P_VALUE = 0.01
_BLOCK_S = 8.0  # a real clock drifts by less than the band in this time, and `_RATE_FACTORS` resolve the band
_MIN_SCANS_TO_SPLIT = 40
_MAX_SCANS_FOR_RATE = 500


def fit_nominal_clocks(times_s: np.ndarray) -> Iterator[np.ndarray]:
    """Each (N,) assignment of scan times that a 10 Hz or 20 Hz clock allows. `times_s` ascends.

    There can be several, since a direction without objects leaves an empty band too.
    """
    for rate_hz in _NOMINAL_RATES_HZ:
        (bands,), (boundaries,) = _find_bands(times_s, np.array([rate_hz]))
        for index in np.argsort(-bands, kind="stable")[: int(1 / _MIN_BAND)]:
            if bands[index] >= _MIN_BAND or _is_significant(bands[index], len(times_s), 1):
                yield from _snap_to_clock(times_s, rate_hz, boundaries[index], bands.max())


def fit_drifting_clock(times_s: np.ndarray, scan_times_s: np.ndarray) -> np.ndarray:
    """Refine the (N,) ascending estimate `scan_times_s` in each block that a clock of any rate fits."""
    estimates_s, starts, counts = np.unique(scan_times_s, return_index=True, return_counts=True)
    rates_hz, refined_s = _estimate_rate_hz(estimates_s, counts) * _RATE_FACTORS, scan_times_s.copy()
    gaps_s, bounds = times_s[starts] - times_s[starts - 1], np.append(starts, len(times_s))
    blocks = [(0, len(starts))]
    while blocks:
        first, end = blocks.pop()
        rows = slice(bounds[first], bounds[end])
        is_short = np.ptp(times_s[rows]) <= _BLOCK_S
        if is_short and (fitted_s := _fit_best_rate(times_s[rows], rates_hz)) is not None:
            refined_s[rows] = fitted_s
        elif (count := end - first) >= (_MIN_SCANS_TO_SPLIT if is_short else 3):
            middle = first + count // 3 + int(gaps_s[first + count // 3 : end - count // 3].argmax())
            blocks += [(first, middle), (middle, end)]
    return np.maximum.accumulate(refined_s)


def _estimate_rate_hz(scan_times_s: np.ndarray, row_counts: np.ndarray) -> float:
    """The peak of the summed periodograms of blocks of `_BLOCK_S`."""
    rates_hz = np.arange(*_RATE_RANGE_HZ, 0.25 / _BLOCK_S)
    elapsed_s = scan_times_s[:_MAX_SCANS_FOR_RATE] - scan_times_s[0]
    starts = np.unique(elapsed_s // _BLOCK_S, return_index=True)[1]
    sums = np.add.reduceat(
        row_counts[: len(elapsed_s), None] * np.exp(2j * np.pi * np.outer(elapsed_s, rates_hz)), starts
    )
    return float(rates_hz[(np.abs(sums) ** 2).sum(0).argmax()])


def _fit_best_rate(times_s: np.ndarray, rates_hz: np.ndarray) -> np.ndarray | None:
    bands, boundaries = _find_bands(times_s, rates_hz)
    best = np.unravel_index(bands.argmax(), bands.shape)
    if not _is_significant(bands[best], len(times_s), len(rates_hz)):
        return None
    return next(_snap_to_clock(times_s, rates_hz[best[0]], boundaries[best], bands[best]), None)


def _find_bands(times_s: np.ndarray, rates_hz: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For (R,) rates, the (R, N) widths and centres of the gaps between the rows' phases, in periods."""
    phases = np.sort(rates_hz[:, None] * (times_s - times_s[0]) % 1)
    bands = np.diff(phases, append=phases[:, :1] + 1)
    return bands, phases + bands / 2


def _is_significant(band: float, row_count: int, trial_count: int) -> bool:
    """Whether uniformly random phases would rarely leave so wide a gap."""
    return trial_count * row_count * (1 - band) ** (row_count - 1) < _MAX_P_VALUE


def _snap_to_clock(times_s: np.ndarray, rate_hz: float, boundary: float, band: float) -> Iterator[np.ndarray]:
    """Yield (N,) scan times, unless narrow scans wander within the period, which is then not theirs."""
    elapsed_s = times_s - times_s[0]
    ticks = np.floor(rate_hz * elapsed_s - boundary)
    _, scans, counts = np.unique(ticks, return_inverse=True, return_counts=True)
    deviations_s = elapsed_s - (np.bincount(scans, elapsed_s) / counts)[scans]
    degrees_of_freedom = max(len(times_s) - len(counts), 1)
    spread_s = np.sqrt(12 * np.square(deviations_s).sum() / degrees_of_freedom)  # if uniform
    if (1 - band) / rate_hz <= (1.3 + 2 / np.sqrt(degrees_of_freedom)) * spread_s:
        yield times_s[0] + (ticks + boundary + 0.5) / rate_hz
