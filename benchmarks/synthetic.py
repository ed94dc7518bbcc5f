"""Tables of random points, as large as the loading benchmarks need. Their content means nothing."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import numpy as np

from data_modules.table import write_table

_SCENE_ROWS, _TRACK_ROWS, _FALSE_SHARE = 5000, 20, 0.2


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """A temporary folder, which serves as the cache too."""
    with tempfile.TemporaryDirectory() as folder, patch.dict(os.environ, REID_CACHE=f"{folder}/cache"):
        yield Path(folder)


def write_random_table(folder: Path, rows: int) -> Path:
    """A shard for each 5,000 rows: 200 identities of 20 observations, and 1,000 false positives.

    Point counts are log-uniform from 2 to 512, which is 92 on average.
    """
    rng = np.random.default_rng(0)
    counts = np.exp2(rng.uniform(1, 9, _SCENE_ROWS)).astype(int)
    tracks = np.arange(_SCENE_ROWS) // _TRACK_ROWS
    columns = {
        "points": np.split(rng.random((counts.sum(), 4), np.float32), np.cumsum(counts)[:-1]),
        "track_id": [str(track) if track >= _FALSE_SHARE * (tracks[-1] + 1) else None for track in tracks],
        "category": [f"class-{track % 3}" for track in tracks],
    }
    for first in range(0, rows, _SCENE_ROWS):
        own = {"observation_id": range(first, first + _SCENE_ROWS), "scene": [f"s{first}"] * _SCENE_ROWS}
        write_table(folder / f"{first:07d}.parquet", columns | own, {"simulated": True})
    return folder
