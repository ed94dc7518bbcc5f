"""The crops that the model benchmarks run on."""

import os
from pathlib import Path

import numpy as np

from data_modules.simulator import default_data
from data_modules.store import open_table
from data_modules.table import find_split


def data_folder() -> tuple[Path, str]:
    """KITTI crops if `REID_REAL_DATA` has them, otherwise simulated ones; and a word for which."""
    if real := os.environ.get("REID_REAL_DATA"):
        return Path(real) / "kitti-reid", "KITTI"
    return default_data(), "simulated"


def sample_clouds(count: int, seed: int = 0) -> tuple[list[np.ndarray], str]:
    folder, name = data_folder()
    table = open_table(find_split(folder, "val"))
    rows = np.random.default_rng(seed).choice(np.flatnonzero(table.point_counts >= 2), count, replace=False)
    return [np.array(table.clouds["points"][row]) for row in rows], name
