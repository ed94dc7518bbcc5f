"""How uncertain each point of a LiDAR or a stereo rig is."""

import math

import numpy as np
from numpy.typing import ArrayLike

from data_modules.errors import InputError
from reid_lightning.tracking.rigid import as_points


def check_positive(**values: float) -> None:
    for name, value in values.items():
        if not 0 < value < math.inf:
            raise InputError(f"{name} is {value}. Give a finite value above 0.")


def lidar_covariances(
    points_m: ArrayLike,
    range_noise_m: float = 0.02,
    azimuth_noise_rad: float = math.radians(0.1),
    elevation_noise_rad: float = math.radians(0.1),
    floor_m: float = 0.001,
) -> np.ndarray:
    """(N, 3, 3) covariances of (N, 3) points in the sensor's frame, with z along its spin axis.

    The noises are standard deviations; `floor_m` is added in every direction. If you turn the points by R,
    turn these too: `R @ covariances @ R.T`.
    """
    check_positive(
        range_noise_m=range_noise_m,
        azimuth_noise_rad=azimuth_noise_rad,
        elevation_noise_rad=elevation_noise_rad,
        floor_m=floor_m,
    )
    points = as_points(points_m, "LiDAR")
    range_m = np.linalg.norm(points, axis=1, keepdims=True)
    if not range_m.all():
        raise InputError(f"Point {range_m.argmin()} lies at the sensor itself. Drop empty returns.")
    azimuth_rad = np.arctan2(points[:, 1], points[:, 0])
    left = np.stack([-np.sin(azimuth_rad), np.cos(azimuth_rad), np.zeros(len(points))], 1)
    along_m = range_noise_m * points / range_m
    across_m = azimuth_noise_rad * np.hypot(points[:, :1], points[:, 1:2]) * left
    upward_m = elevation_noise_rad * np.cross(points, left)
    shifts_m = np.stack([along_m, across_m, upward_m], 1)
    return shifts_m.swapaxes(1, 2) @ shifts_m + floor_m**2 * np.eye(3)


def stereo_covariances(
    points_m: ArrayLike, focal_px: float, baseline_m: float, noise_px: float = 0.5
) -> np.ndarray:
    """(N, 3, 3) covariances of (N, 3) points triangulated by a rectified pair of cameras.

    The frame lies midway between them: x right, y down, z forward. `noise_px` is the standard deviation of
    each of the four image coordinates.
    """
    check_positive(focal_px=focal_px, baseline_m=baseline_m, noise_px=noise_px)
    points = as_points(points_m, "stereo")
    if (behind := np.flatnonzero(points[:, 2] <= 0)).size:
        raise InputError(f"Point {behind[0]} is not in front of the cameras. Give points with z above 0.")
    right_camera_m = np.array([baseline_m / 2, 0, 0])
    both_rows_m = np.broadcast_to([0, baseline_m / math.sqrt(2), 0], points.shape)
    disparity_px = focal_px * baseline_m / points[:, 2, None, None]
    # An error in one image's column slides the point along the other camera's ray.
    rays_m = np.stack([points - right_camera_m, points + right_camera_m, both_rows_m], 1)
    shifts_m = noise_px / disparity_px * rays_m
    return shifts_m.swapaxes(1, 2) @ shifts_m
