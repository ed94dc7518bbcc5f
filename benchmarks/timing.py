"""Timing, memory and printing shared by the benchmarks."""

import re
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np


def best_seconds(work: Callable[[], object], repeats: int = 3) -> float:
    """The shortest of `repeats` runs, after one that warms caches and compiles."""
    work()
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return min(times)


def megabytes(process: int | str, file: str, field: str) -> np.ndarray:
    text = Path(f"/proc/{process}/{file}").read_text()
    return np.array(re.findall(rf"^{field}:\s+(\d+) kB", text, re.MULTILINE), float) * 1024 / 1e6


def show_ratio(name: str, ours_s: float, baseline_s: float, baseline: str, target: float) -> None:
    ratio = baseline_s / ours_s
    verdict = "met" if ratio >= target else "MISSED"
    times = f"{ours_s * 1e3:.4g} ms against {baseline_s * 1e3:.4g} ms for {baseline}"
    print(f"{name}: {ratio:.2f}x ({times}; target {target:g}x {verdict})", flush=True)
