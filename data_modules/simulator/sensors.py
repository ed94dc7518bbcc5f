"""A spinning LiDAR and a ring of cameras, on one mast."""

from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from data_modules.frames import Camera
from data_modules.geometry import invert, rigid, yaw_pose
from data_modules.simulator.raycast import Rays, Stage
from data_modules.simulator.street import SIGHT_M, Snapshot

# Beams: lowest and highest elevation in degrees, and firings a turn.
LIDARS = {32: (-30.7, 10.7, 1088), 64: (-24.0, 2.5, 2048)}
_CAMERA_YAWS_RAD = {"front": 0, "left": np.pi / 2, "back": np.pi, "right": -np.pi / 2}
_WIDTH_PX, _HEIGHT_PX, _FOCAL_PX, _HORIZON_PX = 576, 192, 270.0, 72.0
_SHADES = 16
_SKY_AND_GROUND_RGB = [(0.62, 0.75, 0.92), (0.5, 0.5, 0.52)]


@dataclass(frozen=True)
class Scan:
    points: np.ndarray  # (N, 4) float32, ego frame
    returns: np.ndarray  # (K,) points on each thing of the snapshot
    visibility: np.ndarray  # (K,) the share of each that nothing hides


class Lidar:
    """Its height, noise and gain differ from one vehicle to the next."""

    def __init__(self, beams: int, rng: Generator) -> None:
        low_deg, high_deg, self._firings = LIDARS[beams]
        self.height_m = rng.uniform(1.7, 2.0)
        self._slopes = np.tan(np.radians(np.linspace(low_deg, high_deg, beams)))
        self._noise_m = rng.uniform(0.01, 0.025)
        self._gains = (rng.uniform(0.85, 1.15) * rng.normal(1, 0.08, beams)).astype(np.float32)
        self._floor = rng.uniform(0, 0.06)  # weaker echoes read as 0
        self._road_reflectance = rng.uniform(0.15, 0.4)

    def scan(self, snapshot: Snapshot, stage: Stage, rng: Generator) -> Scan:
        azimuths = (np.arange(self._firings) + rng.random()) * (2 * np.pi / self._firings) - np.pi
        luck = rng.random((self._firings, len(self._slopes)), np.float32)
        hits = stage.cast(Rays(azimuths, np.ones(self._firings), self._slopes), luck)
        owners = np.append(snapshot.owners + 1, [0, 0])[hits.part]  # 0 for sky and ground
        bins = len(snapshot.boxes) + 1
        unhidden = np.bincount(owners.ravel(), minlength=bins)[1:]

        surfaces = np.append(snapshot.parts["reflectance"], [0, self._road_reflectance]).astype(np.float32)
        echo = surfaces[hits.part] * (0.55 + 0.45 * hits.facing) * self._gains
        # Dark, far and glancing surfaces often send nothing back.
        lost = 0.03 + hits.distance_m / SIGHT_M * 0.03 / (np.abs(echo) + 0.03)
        kept = (hits.distance_m < SIGHT_M) & (rng.random(luck.shape, np.float32) > lost)
        column, row = np.nonzero(kept)
        range_noise, echo_noise = rng.standard_normal((2, len(row)), np.float32)
        distance_m = hits.distance_m[kept] + self._noise_m * range_noise
        points = np.empty((len(row), 4), np.float32)
        points[:, 0] = distance_m * np.cos(azimuths)[column]
        points[:, 1] = distance_m * np.sin(azimuths)[column]
        points[:, 2] = distance_m * self._slopes[row] + self.height_m
        points[:, 3] = np.rint(100 * (echo[kept] - self._floor + 0.05 * echo_noise).clip(0, 1)) / 100
        return Scan(points, np.bincount(owners[kept], minlength=bins)[1:], unhidden / hits.exposed.clip(1))


def cameras(snapshot: Snapshot, stage: Stage, height_m: float, rng: Generator) -> tuple[Camera, ...]:
    """Four level cameras that see all round. Exposure and white balance differ in every picture."""
    intrinsics = np.array([[_FOCAL_PX, 0, _WIDTH_PX / 2], [0, _FOCAL_PX, _HORIZON_PX], [0, 0, 1]])
    camera_from_mount = rigid(np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]]), np.zeros(3))
    return tuple(
        Camera(
            name,
            _WIDTH_PX,
            _HEIGHT_PX,
            intrinsics,
            camera_from_mount @ invert(yaw_pose(np.array([0, 0, height_m]), yaw_rad)),
            partial(_render, snapshot, stage, yaw_rad, rng.uniform(0.75, 1.2) * rng.normal(1, 0.04, 3)),
        )
        for name, yaw_rad in _CAMERA_YAWS_RAD.items()
    )


def _render(snapshot: Snapshot, stage: Stage, yaw_rad: float, gains: np.ndarray) -> np.ndarray:
    # Rays ascend to the left and upwards, so the picture is turned round at the end.
    angles = np.arctan((np.arange(_WIDTH_PX) + 0.5 - _WIDTH_PX / 2) / _FOCAL_PX)
    slopes = (np.arange(_HEIGHT_PX) + 0.5 + _HORIZON_PX - _HEIGHT_PX) / _FOCAL_PX
    hits = stage.cast(
        Rays(yaw_rad + angles, np.cos(angles), slopes), np.ones((_WIDTH_PX, _HEIGHT_PX), np.float32)
    )
    colours = np.vstack([snapshot.parts["rgb"], _SKY_AND_GROUND_RGB]) * gains
    palette = (255 * colours[:, None] * np.linspace(0.6, 1, _SHADES)[:, None]).clip(0, 255).astype(np.uint8)
    entries = hits.part * _SHADES + (hits.facing * (_SHADES - 0.5)).astype(np.int32)
    return palette.reshape(-1, 3).take(entries[::-1, ::-1].T, axis=0)
