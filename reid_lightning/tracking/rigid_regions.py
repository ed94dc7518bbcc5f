"""Confidence regions for a rigid motion."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy.special import fdtri

from data_modules.errors import InputError, unknown_name
from reid_lightning.tracking.rigid import RigidMotion, mahalanobis2

Part = Literal["motion", "rotation", "translation"]
_PARTS = {"motion": range(6), "rotation": range(3), "translation": range(3, 6)}


@dataclass(frozen=True, eq=False)
class Region:
    """An ellipsoid of motions around an estimate, in some of the six values of `RigidMotion.minus`."""

    estimate: RigidMotion
    pivot_m: np.ndarray  # (3,) the source point whose shift is the translation part
    axes: np.ndarray  # (K,) which of the six
    shape: np.ndarray  # (K, K): a difference x is inside if x @ inv(shape) @ x <= 1

    def contains(self, motion: RigidMotion) -> bool:
        return bool(mahalanobis2(self.estimate.minus(motion, self.pivot_m)[self.axes], self.shape) <= 1)

    @property
    def half_widths(self) -> np.ndarray:
        """(K,) how far it reaches along each of `axes`, in radians and metres."""
        return np.sqrt(np.diag(self.shape))


def student_region(
    estimate: RigidMotion,
    pivot_m: np.ndarray,
    scale: np.ndarray,
    freedom: int,
    level: float,
    axes: np.ndarray,
) -> Region:
    """For errors that follow Student's t with the (6, 6) `scale` matrix."""
    check_level(level)
    return Region(estimate, pivot_m, axes, len(axes) * fdtri(len(axes), freedom, level) * block(scale, axes))


def free_axes(yaw_only: bool, part: Part = "motion") -> np.ndarray:
    """Those of the six values that belong to `part` and were estimated."""
    if part not in _PARTS:
        raise unknown_name("part", str(part), _PARTS)
    return np.array([axis for axis in _PARTS[part] if axis >= 2 or not yaw_only])


def block(matrices: np.ndarray, axes: np.ndarray) -> np.ndarray:
    return matrices[..., axes[:, None], axes]


def invert_free(information: np.ndarray, yaw_only: bool) -> np.ndarray:
    """(..., 6, 6) covariances, with zeros for a roll and a pitch that were held."""
    axes, covariances = free_axes(yaw_only), np.zeros_like(information)
    covariances[..., axes[:, None], axes] = np.linalg.inv(block(information, axes))
    return covariances


def check_level(level: float) -> None:
    if not 0 < level < 1:
        raise InputError(f"The level is {level}. Give a fraction between 0 and 1, such as 0.95.")
