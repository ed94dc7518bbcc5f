"""The cores that a process may use, and limits on what reading a stranger's file may take."""

import faulthandler
import math
import multiprocessing
import os
import resource
import sys
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

# Python's default, forkserver, runs an unguarded script again and imports torch in each worker.
WORKER_START_METHOD = "fork" if sys.platform == "linux" else "spawn"


def usable_cores(quota: Path = Path("/sys/fs/cgroup/cpu.max")) -> int:
    """A container may see every core of its host, yet be allowed the time of only a few."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with suppress(OSError, ValueError):
        allowed_us, period_us = map(int, quota.read_text().split())
        return min(cores, math.ceil(allowed_us / period_us))
    return cores


@contextmanager
def suppress_fork_warning() -> Iterator[None]:
    """For forking workers that use none of the parent's threads, such as tqdm's monitor or a BLAS pool."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".* is multi-threaded, use of fork\(\)", DeprecationWarning)
        yield


class OverLimitError(Exception):
    """The work ran out of its memory, its time or its stack."""


def _limit(memory_bytes: int, cpu_s: int) -> None:
    faulthandler.disable()  # a crash here is reported as bad input
    limits = {resource.RLIMIT_CPU: cpu_s, resource.RLIMIT_CORE: 0}
    if sys.platform == "linux":
        held_pages = int(Path("/proc/self/statm").read_text().split()[0])
        limits[resource.RLIMIT_AS] = held_pages * resource.getpagesize() + memory_bytes
    for kind, most in limits.items():
        with suppress(ValueError):  # a lower limit is in force already
            resource.setrlimit(kind, (most, most))


def run_limited[Result](
    work: Callable[..., Result], *arguments: Any, memory_bytes: int, cpu_s: int
) -> Result:
    """`work(*arguments)` in a process of its own, which may take only so much more memory, and time."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), _limit, (memory_bytes, cpu_s)) as pool:
        try:
            with suppress_fork_warning():
                future = pool.submit(work, *arguments)
            return future.result()
        except (MemoryError, RecursionError, BrokenProcessPool):
            raise OverLimitError from None
