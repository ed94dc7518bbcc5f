"""Synthetic logs: three cars over a ground plane, with a known number of points in each box."""

import numpy as np
import pandas as pd

BOX_COLUMNS = ["x", "y", "z", "length", "width", "height", "yaw"]
POINTS_PER_BOX = 60


def make_drive(names=6):
    """(N, 4) scans by name, with intensity from 0 to 1, and a DataFrame of labels. `names` may be a count.

    Every value is exact in float16, so that all dtypes and file formats hold the same points.
    """
    names = [f"{index:04d}" for index in range(names)] if isinstance(names, int) else names
    rng, scans, rows = np.random.default_rng(0), {}, []
    for index, name in enumerate(names):
        parts = [rng.uniform([-25, -25, -2], [25, 25, -1.9], (300, 3))]
        for lane in range(3):
            centre, size = np.array([8 + index / 2, 6 * lane - 6, -1]), np.array([4.5, 2, 1.5])
            parts.append(centre + rng.uniform(-0.45, 0.45, (POINTS_PER_BOX, 3)) * size)
            rows.append((name, lane, "car", *centre, *size, 0.0))
        xyz = np.round(np.concatenate(parts) * 32) / 32
        scans[name] = np.column_stack([xyz, rng.integers(0, 65, len(xyz)) / 64])
    return scans, pd.DataFrame(rows, columns=["frame", "track_id", "category", *BOX_COLUMNS])


def write_npy(stem, points):
    np.save(f"{stem}.npy", points)


def make_bin_writer(column_count, dtype):
    def write_bin(stem, points):
        indices = np.arange(len(points))
        extra_columns = [
            indices % 32,
            indices / 4096,
            indices % 7 * 30,
            np.linalg.norm(points[:, :3], axis=1),
        ]
        np.column_stack([points, *extra_columns])[:, :column_count].astype(dtype).tofile(f"{stem}.bin")

    return write_bin


def write_drive(root, scans, boxes, write_scan=write_npy):
    (root / "drive").mkdir(parents=True, exist_ok=True)
    for name, points in scans.items():
        write_scan(root / "drive" / name, points)
    boxes.to_csv(root / "boxes.csv", index=False)
    return root
