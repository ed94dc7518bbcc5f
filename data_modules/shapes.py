"""Dense shapes, the targets of the shape loss: all views of one identity, pooled and mirrored."""

import numpy as np
from scipy.spatial import KDTree

SHAPE_POINTS = 2048
GROUND_M = 0.05  # the slice at the bottom of a box that is mostly road
_VOXEL_M = 0.02
_NEIGHBOURS = 8
_MIN_POINTS_TO_CLEAN = 100


def thin(points: np.ndarray, limit: int | None, rng: np.random.Generator) -> np.ndarray:
    """At most `limit` of the points, drawn without replacement and in their old order."""
    if limit is None or len(points) <= limit:
        return points
    return points[np.sort(rng.choice(len(points), limit, replace=False))]


def dense_shape(views: list[np.ndarray], rng: np.random.Generator) -> np.ndarray | None:
    """Up to (`SHAPE_POINTS`, 3) points from (N, 3) crops of true boxes, or None if they are all empty."""
    half = np.concatenate(views)
    if not len(half):
        return None
    half[:, 1] = np.abs(half[:, 1])  # work on the left side alone, and mirror it at the end
    cells = np.floor((half - half.min(axis=0)) / _VOXEL_M).astype(np.int64)
    _, first = np.unique(np.ravel_multi_index(tuple(cells.T), cells.max(axis=0) + 1), return_index=True)
    half = thin(half[first], SHAPE_POINTS // 2, rng)
    if len(half) > _MIN_POINTS_TO_CLEAN:
        spacing_m = KDTree(half).query(half, _NEIGHBOURS + 1)[0].mean(axis=1)
        half = half[spacing_m <= spacing_m.mean() + 2 * spacing_m.std()]
    return np.concatenate([half, half * np.array([1, -1, 1], np.float32)])
