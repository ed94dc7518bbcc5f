"""Rigid transforms, boxes, overlaps and cropping.

A box is `(x, y, z, length, width, height, yaw)`, with its geometric centre and yaw anticlockwise from +x.
Its **box frame** has the origin at that centre, +x forward and +z up. A transform `a_from_b` is a (4, 4)
matrix that takes coordinates in frame b to frame a.
"""

import itertools
import math

import numpy as np

from data_modules.compiling import compiled

# Corner i is at these multiples of (length, width, height); two corners share an edge if one sign differs.
CORNER_SIGNS = np.array(list(itertools.product((0.5, -0.5), repeat=3)))
BOX_EDGES = np.array([(i, i | bit) for i in range(8) for bit in (1, 2, 4) if not i & bit])
CYLINDER_SCALE = 1.2  # CT3D's radius, as a multiple of half the footprint's diagonal

_CELL_M = 1.0
_GRID = 128  # cells a side; the grid wraps around, so it covers any extent
_FAR_M = 1e9


def wrap_angle(angle_rad: np.ndarray) -> np.ndarray:
    """The same angles in [-pi, pi)."""
    return (angle_rad + np.pi) % (2 * np.pi) - np.pi


def rigid(rotation: np.ndarray, translation_m: np.ndarray) -> np.ndarray:
    """The (4, 4) transform that turns by a (3, 3) matrix and then shifts."""
    transform = np.eye(4)
    transform[:3, :3] = rotation
    transform[:3, 3] = translation_m
    return transform


def yaw_pose(position_m: np.ndarray, yaw_rad: float) -> np.ndarray:
    """The (4, 4) pose of something upright. `yaw_pose(box[:3], box[6])` leads out of the box frame."""
    cos, sin = math.cos(yaw_rad), math.sin(yaw_rad)
    return rigid(np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]]), position_m)


def invert(a_from_b: np.ndarray) -> np.ndarray:
    """The inverse of a rigid (4, 4) transform."""
    rotation = a_from_b[:3, :3].T
    return rigid(rotation, -rotation @ a_from_b[:3, 3])


def transform_points(a_from_b: np.ndarray, points: np.ndarray) -> np.ndarray:
    """Move (..., 3 or more) points. Further columns are kept, and float32 stays float32."""
    moved = points.astype(np.result_type(points, np.float32))
    moved[..., :3] = points[..., :3] @ a_from_b[:3, :3].T + a_from_b[:3, 3]
    return moved


def transform_boxes(a_from_b: np.ndarray, boxes: np.ndarray) -> np.ndarray:
    """Move (K, 7) boxes. They stay upright: the new yaw is the heading seen from above."""
    moved = transform_points(a_from_b, _as_boxes(boxes))
    heading = a_from_b[:2, :2] @ np.stack([np.cos(moved[:, 6]), np.sin(moved[:, 6])])
    moved[:, 6] = np.arctan2(heading[1], heading[0])
    return moved


def box_corners(boxes: np.ndarray) -> np.ndarray:
    """The (K, 8, 3) corners of (K, 7) boxes, in the order of `CORNER_SIGNS`."""
    boxes = _as_boxes(boxes)[:, None]
    x, y, z = np.moveaxis(CORNER_SIGNS * boxes[..., 3:6], -1, 0)
    cos, sin = np.cos(boxes[..., 6]), np.sin(boxes[..., 6])
    return np.stack([cos * x - sin * y, sin * x + cos * y, z], axis=-1) + boxes[..., :3]


def snapped_bev_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The paper's (A, B) overlap: bird's-eye IoU after snapping each yaw to a multiple of 90 degrees."""
    a, b = _as_boxes(a), _as_boxes(b)

    def sides(boxes: np.ndarray) -> np.ndarray:
        across = np.abs(np.sin(boxes[:, 6:])) > np.abs(np.cos(boxes[:, 6:]))
        return np.where(across, boxes[:, [4, 3]], boxes[:, [3, 4]])

    shared = _shared_length(a[:, :2], sides(a), b[:, :2], sides(b)).prod(axis=-1)
    return _iou(shared, a[:, 3:5], b[:, 3:5])


def bev_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The (A, B) IoU of the rotated footprints of (A, 7) and (B, 7) boxes."""
    a, b = _as_boxes(a), _as_boxes(b)
    return _iou(_shared_area(a, b), a[:, 3:5], b[:, 3:5])


def iou_3d(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """The (A, B) IoU of the volumes of (A, 7) and (B, 7) rotated boxes."""
    a, b = _as_boxes(a), _as_boxes(b)
    shared = _shared_area(a, b) * _shared_length(a[:, 2], a[:, 5], b[:, 2], b[:, 5])
    return _iou(shared, a[:, 3:6], b[:, 3:6])


def crop_boxes(points: np.ndarray, boxes: np.ndarray) -> list[np.ndarray]:
    """The points strictly inside each box, in its box frame and in the scan's order.

    Args:
        points: (N, 3) or (N, 4); further columns are kept. A point with a NaN coordinate is in no box.
        boxes: (K, 7), in the frame of `points`. They may overlap.

    Returns:
        K float32 arrays, each with the columns of `points`.
    """
    points, boxes = np.asarray(points), _as_boxes(boxes)
    if points.ndim != 2 or points.shape[1] < 3:
        raise ValueError(f"Points must have the shape (N, 3) or (N, 4), not {points.shape}.")
    # float64 scans stay so, since world coordinates can be too large for float32.
    points = np.ascontiguousarray(points, np.float64 if points.dtype == np.float64 else np.float32)
    rotations = np.stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])], axis=1)
    starts, members = _boxes_by_cell(boxes, rotations)
    ends = np.zeros(len(boxes), np.int64)
    hits = np.empty((len(points), 2), np.int32)
    while (count := _find_hits(points, boxes, rotations, starts, members, hits)) > len(hits):
        hits = np.empty((count, 2), np.int32)
    sizes = np.bincount(hits[:count, 1], minlength=len(boxes))
    ends[1:] = np.cumsum(sizes)[:-1]
    crops = np.empty((count, points.shape[1]), np.float32)
    _gather(points, boxes, rotations, hits[:count], ends, crops)
    return [crops[end - size : end] for size, end in zip(sizes.tolist(), ends.tolist(), strict=True)]


def crop_cylinders(points: np.ndarray, boxes: np.ndarray, scale: float = CYLINDER_SCALE) -> list[np.ndarray]:
    """As `crop_boxes`, for upright cylinders of any height and `scale` times half the footprint diagonal."""
    around = _as_boxes(boxes).copy()
    diameters_m = scale * np.hypot(around[:, 3], around[:, 4])
    around[:, 3:5], around[:, 5] = diameters_m[:, None], np.inf
    crops = zip(crop_boxes(points, around), diameters_m, strict=True)
    return [crop[np.hypot(crop[:, 0], crop[:, 1]) <= diameter_m / 2] for crop, diameter_m in crops]


def _as_boxes(boxes: np.ndarray) -> np.ndarray:
    boxes = np.ascontiguousarray(boxes, np.float64)
    if boxes.size and (boxes.ndim != 2 or boxes.shape[1] != 7):
        raise ValueError(f"Boxes must have the shape (K, 7), not {boxes.shape}.")
    return boxes.reshape(-1, 7)


def _shared_length(a: np.ndarray, a_size: np.ndarray, b: np.ndarray, b_size: np.ndarray) -> np.ndarray:
    high = np.minimum((a + a_size / 2)[:, None], b + b_size / 2)
    return np.maximum(high - np.maximum((a - a_size / 2)[:, None], b - b_size / 2), 0)


def _iou(shared: np.ndarray, a_sides: np.ndarray, b_sides: np.ndarray) -> np.ndarray:
    union = a_sides.prod(axis=1)[:, None] + b_sides.prod(axis=1) - shared
    return np.divide(shared, union, out=np.zeros_like(shared), where=union > 0).clip(0, 1)


@compiled()
def _shared_area(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Cut each footprint of b by the four sides of each of a, in a's box frame."""
    areas = np.zeros((len(a), len(b)))
    polygon, cut = np.empty((20, 2)), np.empty((20, 2))
    for i in range(len(a)):
        cos_a, sin_a = math.cos(a[i, 6]), math.sin(a[i, 6])
        for j in range(len(b)):
            dx, dy = b[j, 0] - a[i, 0], b[j, 1] - a[i, 1]
            if not 2 * (dx * dx + dy * dy) < a[i, 3] ** 2 + a[i, 4] ** 2 + b[j, 3] ** 2 + b[j, 4] ** 2:
                continue
            cos, sin = math.cos(b[j, 6] - a[i, 6]), math.sin(b[j, 6] - a[i, 6])
            for k in range(4):
                x = b[j, 3] * (0.5 if k == 0 or k == 3 else -0.5)
                y = b[j, 4] * (0.5 if k < 2 else -0.5)
                polygon[k, 0] = cos_a * dx + sin_a * dy + cos * x - sin * y
                polygon[k, 1] = cos_a * dy - sin_a * dx + sin * x + cos * y
            count = 4
            for side in range(4):
                axis, sign, kept = side // 2, 1 - 2 * (side % 2), 0
                for k in range(count):
                    following = (k + 1) % count
                    here = a[i, 3 + axis] / 2 - sign * polygon[k, axis]
                    there = a[i, 3 + axis] / 2 - sign * polygon[following, axis]
                    if here >= 0:
                        cut[kept, 0], cut[kept, 1] = polygon[k, 0], polygon[k, 1]
                        kept += 1
                    if here * there < 0:
                        share = here / (here - there)
                        for c in range(2):
                            cut[kept, c] = polygon[k, c] + share * (polygon[following, c] - polygon[k, c])
                        kept += 1
                polygon, cut, count = cut, polygon, kept
            for k in range(count):
                following = (k + 1) % count
                cross = polygon[k, 0] * polygon[following, 1] - polygon[k, 1] * polygon[following, 0]
                areas[i, j] += cross / 2
    return areas


def _boxes_by_cell(boxes: np.ndarray, rotations: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The boxes that may reach into cell c are `members[starts[c] : starts[c + 1]]`."""
    usable = np.flatnonzero((np.abs(boxes[:, [0, 1, 3, 4, 6]]) < _FAR_M).all(axis=1))
    centres, sides, turns = boxes[usable, :2], np.abs(boxes[usable, 3:5]), np.abs(rotations[usable])
    reach = (sides[:, :1] * turns + sides[:, 1:] * turns[:, ::-1]) / 2
    low = np.floor((centres - reach) / _CELL_M).astype(np.int64)
    spans = np.minimum(np.floor((centres + reach) / _CELL_M).astype(np.int64) - low + 1, _GRID)
    counts = spans.prod(axis=1)
    owner = np.repeat(np.arange(len(usable)), counts)
    row, column = np.divmod(np.arange(len(owner)) - (np.cumsum(counts) - counts)[owner], spans[owner, 1])
    cells = ((low[owner, 0] + row) % _GRID * _GRID + (low[owner, 1] + column) % _GRID).astype(np.int16)
    starts = np.cumsum(np.bincount(cells + 1, minlength=_GRID**2 + 1), dtype=np.int32)
    return starts, usable[owner[np.argsort(cells, kind="stable")]]


@compiled()
def _find_hits(
    points: np.ndarray,
    boxes: np.ndarray,
    rotations: np.ndarray,
    starts: np.ndarray,
    members: np.ndarray,
    hits: np.ndarray,
) -> int:
    """Count the (point, box) hits, and store as many as `hits` holds."""
    count = 0
    for i in range(len(points)):
        x, y = points[i, 0], points[i, 1]
        if not (abs(x) < _FAR_M and abs(y) < _FAR_M):
            continue
        cell = (math.floor(x / _CELL_M) & (_GRID - 1)) * _GRID + (math.floor(y / _CELL_M) & (_GRID - 1))
        for member in range(starts[cell], starts[cell + 1]):
            k = members[member]
            dx, dy, cos, sin = x - boxes[k, 0], y - boxes[k, 1], rotations[k, 0], rotations[k, 1]
            if (
                2 * abs(points[i, 2] - boxes[k, 2]) < boxes[k, 5]
                and 2 * abs(cos * dx + sin * dy) < boxes[k, 3]
                and 2 * abs(cos * dy - sin * dx) < boxes[k, 4]
            ):
                if count < len(hits):
                    hits[count, 0], hits[count, 1] = i, k
                count += 1
    return count


@compiled()
def _gather(
    points: np.ndarray,
    boxes: np.ndarray,
    rotations: np.ndarray,
    hits: np.ndarray,
    cursors: np.ndarray,
    crops: np.ndarray,
) -> None:
    """Write each hit at its box's cursor, which moves from the crop's start to its end."""
    for hit in range(len(hits)):
        i, k = hits[hit, 0], hits[hit, 1]
        row = cursors[k]
        cursors[k] += 1
        dx, dy = points[i, 0] - boxes[k, 0], points[i, 1] - boxes[k, 1]
        crops[row, 0] = rotations[k, 0] * dx + rotations[k, 1] * dy
        crops[row, 1] = rotations[k, 0] * dy - rotations[k, 1] * dx
        crops[row, 2] = points[i, 2] - boxes[k, 2]
        for column in range(3, points.shape[1]):
            crops[row, column] = points[i, column]
