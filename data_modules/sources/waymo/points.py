"""Range images to points in the vehicle frame."""

from collections.abc import Sequence

import numpy as np

from data_modules.compiling import compiled
from data_modules.sources.waymo.records import Sweep


def to_points(sweeps: Sequence[Sweep], world_from_vehicle: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Every pixel with a range above 0, ordered by sweep, return, row and column.

    Returns:
        (N, 4) float32 x, y, z and the tanh of Waymo's unbounded intensity; and (N,) bool, which is true for
        the points in a no-label zone.
    """
    pixels = sum(image.size // 4 for sweep in sweeps for image in sweep.returns)
    points = np.empty((pixels, 4), np.float32)  # pages that are never written cost nothing
    unlabelled = np.empty(pixels, np.bool_)
    vehicle_from_world = np.linalg.inv(world_from_vehicle)
    count = 0
    for sweep in sweeps:
        beams, columns = _directions(sweep)
        origin = sweep.calibration.vehicle_from_laser[:3, 3].copy()
        motion = None
        if sweep.pixel_poses is not None:
            # NumPy's float32 sine is vectorised, and several times faster than a call for each pixel.
            angles = np.ascontiguousarray(sweep.pixel_poses.transpose(2, 0, 1)[:3])
            motion = (np.sin(angles), np.cos(angles), sweep.pixel_poses, vehicle_from_world)
        for image in sweep.returns:
            start, count = count, _unproject(image, beams, columns, origin, motion, points, unlabelled, count)
            _squash_intensity(points[start:count].reshape(-1))
    return points[:count], unlabelled[:count]


def _directions(sweep: Sweep) -> tuple[np.ndarray, np.ndarray]:
    """A pixel's ray in the vehicle frame is `beams[row, 3] * columns[column] + beams[row, :3]`."""
    height, width = sweep.returns[0].shape[:2]
    rotation = sweep.calibration.vehicle_from_laser[:3, :3]
    inclinations = sweep.calibration.inclinations_rad
    if not len(inclinations):
        low, high = sweep.calibration.inclination_range_rad
        inclinations = low + (np.arange(height) + 0.5) * (high - low) / height
    inclinations = inclinations[::-1]  # row 0 is the highest beam
    # The middle column looks along the vehicle's +x, however the laser is mounted.
    azimuths = np.pi * (1 - (2 * np.arange(width) + 1) / width) - np.arctan2(rotation[1, 0], rotation[0, 0])
    beams = np.column_stack([np.outer(np.sin(inclinations), rotation[:, 2]), np.cos(inclinations)])
    return beams, np.column_stack([np.cos(azimuths), np.sin(azimuths)]) @ rotation[:, :2].T


@compiled(fastmath={"contract"})
def _unproject(
    image: np.ndarray,
    beams: np.ndarray,
    columns: np.ndarray,
    origin: np.ndarray,
    motion: tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray] | None,
    points: np.ndarray,
    unlabelled: np.ndarray,
    count: int,
) -> int:
    """Append one image's points at `count`, and return the new count."""
    if motion is not None:
        sin, cos, poses, back = motion
    for row in range(image.shape[0]):
        up_x, up_y, up_z, level = beams[row, 0], beams[row, 1], beams[row, 2], beams[row, 3]
        for column in range(image.shape[1]):
            range_m = image[row, column, 0]
            if not range_m > 0:
                continue
            x = origin[0] + range_m * (level * columns[column, 0] + up_x)
            y = origin[1] + range_m * (level * columns[column, 1] + up_y)
            z = origin[2] + range_m * (level * columns[column, 2] + up_z)
            if motion is not None:
                # To the world by the pose of this pixel's moment, in float64, and back by the frame's pose.
                s, c = sin[0, row, column], cos[0, row, column]
                y, z = c * y - s * z, s * y + c * z
                s, c = sin[1, row, column], cos[1, row, column]
                z, x = c * z - s * x, s * z + c * x
                s, c = sin[2, row, column], cos[2, row, column]
                x, y = c * x - s * y, s * x + c * y
                x, y, z = x + poses[row, column, 3], y + poses[row, column, 4], z + poses[row, column, 5]
                x, y, z = (
                    back[0, 0] * x + back[0, 1] * y + back[0, 2] * z + back[0, 3],
                    back[1, 0] * x + back[1, 1] * y + back[1, 2] * z + back[1, 3],
                    back[2, 0] * x + back[2, 1] * y + back[2, 2] * z + back[2, 3],
                )
            at = np.uint64(count)  # unsigned, so that no index is checked for wrapping around
            points[at, 0], points[at, 1], points[at, 2] = x, y, z
            points[at, 3], unlabelled[at] = image[row, column, 1], image[row, column, 3] > 0
            count += 1
    return count


@compiled(fastmath={"contract"}, error_model="numpy")
def _squash_intensity(values: np.ndarray) -> None:
    """Replace every fourth value with its tanh, within 1e-6. `np.tanh` would take as long as the geometry."""
    for index in range(len(values) // 4):
        x = min(max(values[4 * index + 3], np.float32(0)), np.float32(10)) * np.float32(0.25)
        square = x * x
        # Lambert's continued fraction gives tanh of a quarter as a / b; the angle is then doubled twice.
        a = x * (np.float32(945) + square * (np.float32(105) + square))
        b = np.float32(945) + square * (np.float32(420) + square * np.float32(15))
        a, b = a * (b + b), a * a + b * b
        values[4 * index + 3] = min(a * (b + b) / (a * a + b * b), np.float32(1))
