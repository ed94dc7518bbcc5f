"""Loading from a table of 1,000,000 observations, against one of 100,000. Linux only; needs 4 GB of disk.

The tables hold random points, 92 an observation on average.

- First open: validating the table and filling the cache, in a fresh process, with its peak resident memory.
- Time per batch: 1,000 Algorithm 1 pairs of 128 points, on one core, from a warm page cache. It is the best
  of 20 passes of 20 new batches, and the tables take turns. Flat means at most a quarter slower.
- Private memory: the anonymous pages that a DataLoader worker alone holds, after two workers have loaded
  400 batches. The mapped table is the page cache's, and all processes share it.
"""

import multiprocessing
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import chain, islice, repeat
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.synthetic import scratch_folder, write_random_table
from benchmarks.timing import best_seconds, megabytes, show_ratio
from data_modules.store import open_table

SMALL, LARGE = 100_000, 1_000_000
PAIRS, BATCHES = 1000, 20
MAX_PRIVATE_MB = 500


def first_open(table: Path) -> tuple[float, float]:
    """Seconds, and the process's peak memory in MB."""
    start = time.perf_counter()
    open_table(table)
    return time.perf_counter() - start, megabytes("self", "status", "VmHWM")[0]


def batches_of(table: Path, workers: int) -> Iterator[Any]:
    # Imported here, so that torch's memory does not count towards the first open.
    from data_modules.batches import Shard, TrainingBatches
    from data_modules.crops import Inputs
    from data_modules.loader import BatchLoader
    from data_modules.records import DatasetMetadata, InputSpec
    from data_modules.sampling import ListedPairs

    rows = open_table(table)
    sampler = ListedPairs(rows, np.arange(len(rows)), min_observations=3, match_density=True)
    batches = TrainingBatches(sampler, Inputs(128), PAIRS, seed=0, shard=Shard())
    metadata = DatasetMetadata("train", rows, batches.inputs)
    loader = BatchLoader(lambda *_: (batches, metadata), InputSpec(batches.inputs), True, workers)
    return chain.from_iterable(repeat(loader))


def seconds_per_batch(batches: Iterator[Any]) -> float:
    return best_seconds(lambda: sum(len(batch.pairs) for batch in islice(batches, BATCHES)), 4) / BATCHES


def private_mb_per_worker(table: Path) -> float:
    others, batches = set(multiprocessing.active_children()), batches_of(table, workers=2)
    for _ in islice(batches, 400):
        pass
    return max(
        np.minimum(*(megabytes(worker.pid, "smaps", field) for field in ("Anonymous", "Private_Dirty"))).sum()
        for worker in set(multiprocessing.active_children()) - others
    )


def main() -> None:
    if sys.platform != "linux":
        print("Table scale: skipped, since it reads memory use from Linux's /proc.")
        return
    with scratch_folder() as folder:
        tables = {rows: write_random_table(folder / str(rows), rows) for rows in (SMALL, LARGE)}
        for rows, table in tables.items():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds, peak_mb = fresh.submit(first_open, table).result()
            print(
                f"First open of {rows:,} observations: {seconds:.1f} s, {peak_mb:.0f} MB at most", flush=True
            )
        loaders = [batches_of(table, workers=0) for table in tables.values()]
        small_s, large_s = np.min([list(map(seconds_per_batch, loaders)) for _ in range(5)], axis=0)
        show_ratio(f"A batch from {LARGE:,} observations", large_s, small_s, f"{SMALL:,}", 0.8)
        for rows, table in tables.items():
            private_mb = private_mb_per_worker(table)
            target = f"target under {MAX_PRIVATE_MB} MB {'met' if private_mb < MAX_PRIVATE_MB else 'MISSED'}"
            print(f"Private memory of a worker, {rows:,} observations: {private_mb:.0f} MB ({target})")


if __name__ == "__main__":
    main()
