"""Matched points, the rigid motion between them, and the two closed forms that ignore their noise."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial.transform import Rotation

from data_modules.errors import InputError
from data_modules.validation.arrays import as_array

MIN_MATCHES = 3
_FARTHEST_M = 1e12  # only a placeholder for a missing value is this large
_THINNEST = 1e-4  # width over length, below which points count as a line; float32 rounding stays under it
_FLATTEST = 1e-12  # a covariance's smallest eigenvalue over its largest


@dataclass(frozen=True, eq=False)
class RigidMotion:
    """Takes a point p to `rotation @ p + translation_m`. Leading axes make it a batch of motions."""

    rotation: np.ndarray  # (..., 3, 3)
    translation_m: np.ndarray  # (..., 3)

    @classmethod
    def from_yaw(cls, yaw_rad: float = 0.0, translation_m: ArrayLike = (0, 0, 0)) -> "RigidMotion":
        return cls(_about_z(np.asarray(yaw_rad)), np.array(translation_m, np.float64))

    @property
    def yaw_rad(self) -> np.ndarray:
        return np.arctan2(self.rotation[..., 1, 0], self.rotation[..., 0, 0])

    def apply(self, points_m: np.ndarray) -> np.ndarray:
        """Move (N, 3) points, or one point (3,) by each motion of a batch."""
        return points_m @ _transposed(self.rotation) + self.translation_m

    def inverse(self) -> "RigidMotion":
        return RigidMotion(_transposed(self.rotation), -times(_transposed(self.rotation), self.translation_m))

    def __matmul__(self, first: "RigidMotion") -> "RigidMotion":
        """`first`, and then this motion."""
        shift_m = times(self.rotation, first.translation_m) + self.translation_m
        return RigidMotion(self.rotation @ first.rotation, shift_m)

    def __getitem__(self, index: Any) -> "RigidMotion":
        return RigidMotion(self.rotation[index], self.translation_m[index])

    def minus(self, other: "RigidMotion", pivot_m: np.ndarray) -> np.ndarray:
        """(..., 6): the extra turn as a rotation vector in radians, then the extra shift of `pivot_m`."""
        turn_rad = Rotation.from_matrix(self.rotation @ _transposed(other.rotation)).as_rotvec()
        return np.concatenate([turn_rad, self.apply(pivot_m) - other.apply(pivot_m)], -1)


class Matches:
    """Point i of the source is the same physical point as point i of the target.

    Args:
        source_m, target_m: (N, 3), before and after the motion: at least 3 points, not on one line.
        source_covariances, target_covariances: In square metres, each in the frame of its points:
            (N, 3, 3), one (3, 3) for all, or one variance. Positive definite.
    """

    def __init__(
        self,
        source_m: ArrayLike,
        target_m: ArrayLike,
        source_covariances: ArrayLike = 1.0,
        target_covariances: ArrayLike = 1.0,
    ) -> None:
        self.source_m, self.target_m = as_points(source_m, "source"), as_points(target_m, "target")
        if len(self.source_m) != len(self.target_m):
            raise InputError(
                f"There are {len(self.source_m)} source points and {len(self.target_m)} target points. "
                "Give them in matched pairs, or let `align_views` match them."
            )
        check_spread(self.source_m, "source")
        check_spread(self.target_m, "target")
        self.source_covariances = _as_covariances(source_covariances, len(self), "source")
        self.target_covariances = _as_covariances(target_covariances, len(self), "target")

    def __len__(self) -> int:
        return len(self.source_m)

    def __getitem__(self, index: np.ndarray | slice) -> "Matches":
        return Matches(*(values[index] for values in self.arrays))

    @property
    def arrays(self) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        return self.source_m, self.target_m, self.source_covariances, self.target_covariances

    def residuals(self, motion: RigidMotion) -> tuple[np.ndarray, np.ndarray]:
        """The (N, 3) gaps that `motion` leaves, and their (N, 3, 3) covariances if it is the true one."""
        turned = motion.rotation @ self.source_covariances @ motion.rotation.T
        return self.target_m - motion.apply(self.source_m), self.target_covariances + turned


def as_numbers(values: ArrayLike, name: str) -> np.ndarray:
    """A finite float64 copy."""
    array = as_array(values, f"The list of {name}", np.float64).copy()
    if not np.isfinite(array).all():
        raise InputError(f"The {name} hold a NaN or an infinite value. Drop those rows.")
    return array


def as_points(values: ArrayLike, name: str, widths: tuple[int, ...] = (3,)) -> np.ndarray:
    points = as_numbers(values, f"{name} points")
    if points.shape == (0,):
        return np.empty((0, widths[-1]))
    if points.ndim != 2 or points.shape[1] not in widths:
        wanted = " or ".join(f"(N, {width})" for width in widths)
        raise InputError(f"The {name} points have the shape {points.shape}. Give {wanted}.")
    if np.abs(points).max(initial=0) > _FARTHEST_M:
        raise InputError(f"The {name} points reach beyond {_FARTHEST_M:g} m. Drop such rows, or give metres.")
    return points


def check_spread(points_m: np.ndarray, name: str) -> None:
    """Refuse (N, 3) points that leave a rotation open."""
    if len(points_m) < MIN_MATCHES:
        raise InputError(f"Too few {name} points: {len(points_m)}. Give at least {MIN_MATCHES}.")
    length, width, _ = np.linalg.svd(points_m - points_m.mean(0), compute_uv=False)
    if width <= _THINNEST * length:
        raise InputError(
            f"The {name} points are collinear, so the turn about their line is unknown. Add a point off it."
        )


def _as_covariances(values: ArrayLike, count: int, name: str) -> np.ndarray:
    given = as_numbers(values, f"{name} covariances")
    if given.shape not in ((), (3, 3), (count, 3, 3)):
        raise InputError(
            f"The {name} covariances have the shape {given.shape}. "
            f"Give ({count}, 3, 3), one (3, 3) for all points, or one variance."
        )
    matrices = (given if given.ndim else given * np.eye(3)).reshape(-1, 3, 3)
    smallest, _, largest = np.linalg.eigvalsh(matrices).T
    lopsided = np.abs(matrices - _transposed(matrices)).max((1, 2)) > 1e-5 * np.abs(largest)
    if (bad := np.flatnonzero(lopsided | (smallest <= _FLATTEST * np.abs(largest)))).size:
        raise InputError(
            f"The covariance of {name} point {bad[0]} is not symmetric and positive definite. "
            "Check it, or add a small variance to its diagonal."
        )
    return np.broadcast_to((matrices + _transposed(matrices)) / 2, (count, 3, 3)).copy()


def times(matrices: np.ndarray, vectors: np.ndarray) -> np.ndarray:
    """Each matrix (..., K, K) times its vector (..., K)."""
    return (matrices @ vectors[..., None])[..., 0]


def mahalanobis2(errors: np.ndarray, covariances: np.ndarray) -> np.ndarray:
    """Squared Mahalanobis lengths of (..., K) errors under (..., K, K) covariances."""
    return (errors * np.linalg.solve(covariances, errors[..., None])[..., 0]).sum(-1)


def cross_matrices(vectors: np.ndarray) -> np.ndarray:
    """(..., 3, 3) matrices that take x to the cross product of each vector with x."""
    return np.cross(np.eye(3), vectors[..., None, :])


def _transposed(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(-1, -2)


def _about_z(yaw_rad: np.ndarray) -> np.ndarray:
    rotation = np.zeros((*yaw_rad.shape, 3, 3))
    rotation[..., 0, 0] = rotation[..., 1, 1] = np.cos(yaw_rad)
    rotation[..., 1, 0], rotation[..., 0, 1], rotation[..., 2, 2] = np.sin(yaw_rad), -np.sin(yaw_rad), 1
    return rotation


def svd_motions(source_m: np.ndarray, target_m: np.ndarray, yaw_only: bool) -> RigidMotion:
    """`fit_svd` for unchecked points (..., N, 3)."""
    before_m, after_m = source_m.mean(-2), target_m.mean(-2)
    moments = _transposed(target_m - after_m[..., None, :]) @ (source_m - before_m[..., None, :])
    if yaw_only:
        sine, cosine = moments[..., 1, 0] - moments[..., 0, 1], moments[..., 0, 0] + moments[..., 1, 1]
        rotation = _about_z(np.arctan2(sine, cosine))
    else:
        left, _, right = np.linalg.svd(moments)
        left[..., 2] *= np.sign(np.linalg.det(left @ right))[..., None]  # never a mirror image
        rotation = left @ right
    return RigidMotion(rotation, after_m - times(rotation, before_m))


def fit_svd(matches: Matches, *, yaw_only: bool = False) -> RigidMotion:
    """Least squares by SVD (Arun, Huang and Blostein, 1987). Optimal only for equal, isotropic noise."""
    return svd_motions(matches.source_m, matches.target_m, yaw_only)


def fit_quaternion(matches: Matches) -> RigidMotion:
    """Least squares by a quaternion eigenvector (Horn, 1987). The same answer as `fit_svd`."""
    before_m, after_m = matches.source_m.mean(0), matches.target_m.mean(0)
    source_m, target_m = matches.source_m - before_m, matches.target_m - after_m
    # The quaternion product target * q - q * source as a matrix that acts on q, scalar last as in SciPy.
    products = np.zeros((len(matches), 4, 4))
    products[:, :3, :3] = cross_matrices(target_m + source_m)
    products[:, :3, 3], products[:, 3, :3] = target_m - source_m, source_m - target_m
    stacked = products.reshape(-1, 4)
    rotation = Rotation.from_quat(np.linalg.eigh(stacked.T @ stacked)[1][:, 0]).as_matrix()
    return RigidMotion(rotation, after_m - rotation @ before_m)
