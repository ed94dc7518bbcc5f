"""Plain versions of HEIV and its bootstrap, a general solver, and simulated matches with a known motion."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from scipy.linalg import eigh
from scipy.optimize import least_squares
from scipy.spatial.transform import Rotation

from reid_lightning.tracking.rigid import Matches, RigidMotion
from reid_lightning.tracking.rigid_noise import lidar_covariances, stereo_covariances

SETUPS = ("stereo", "LiDAR scene", "LiDAR object")
FOCAL_PX, BASELINE_M = 600.0, 0.3


@dataclass(frozen=True)
class Setup:
    truth: RigidMotion
    exact: Matches

    def draw(self, rng, freedom=None):
        """Matches with Gaussian noise, or Student's t of the same covariance."""
        shape = (2, len(self.exact), 3, 1)
        noise = rng.standard_normal(shape)
        if freedom:
            noise = rng.standard_t(freedom, shape) * np.sqrt(1 - 2 / freedom)
        source, target, *covariances = self.exact.arrays
        noise = (np.linalg.cholesky(covariances) @ noise)[..., 0]
        return Matches(source + noise[0], target + noise[1], *covariances)


def setup(name, count=50, yaw_only=False):
    rng = np.random.default_rng(0)
    model: Callable = lidar_covariances
    if name == "stereo":
        points = rng.uniform([-2, -1.5, 3], [2, 1.5, 8], (count, 3))
        turn_deg, shift, centre = [5, 15, -5], [-1, 0.2, 0.5], np.zeros(3)
        model = partial(stereo_covariances, focal_px=FOCAL_PX, baseline_m=BASELINE_M)
    elif name == "LiDAR scene":
        distance, azimuth, elevation = rng.uniform([5, -np.pi, -0.17], [60, np.pi, 0.05], (count, 3)).T
        flat = np.cos(elevation)
        points = (distance * [flat * np.cos(azimuth), flat * np.sin(azimuth), np.sin(elevation)]).T
        turn_deg, shift, centre = [1, -1, 10], [2, 0.5, 0.1], np.zeros(3)
    else:
        turn_deg, shift, centre = [0, 0, 10], [2, 0.5, 0], np.array([30, 10, -1])
        points = centre + rng.uniform(-0.5, 0.5, (count, 3)) * [4.5, 1.8, 1.5]
    rotation = Rotation.from_rotvec([0, 0, turn_deg[2]] if yaw_only else turn_deg, degrees=True).as_matrix()
    truth = RigidMotion(rotation, shift + centre - rotation @ centre)
    moved = points @ rotation.T + truth.translation_m
    return Setup(truth, Matches(points, moved, model(points), model(moved)))


def cross(vectors):
    matrices = np.zeros((*vectors.shape, 3))
    matrices[..., [2, 0, 1], [1, 2, 0]] = vectors
    return matrices - matrices.swapaxes(-1, -2)


def eigenproblem(u, v, cu, cv, q):
    """The scatter S, the weighted covariance C and the motion, at a quaternion with its scalar first."""
    a = q[0] * np.eye(3) - cross(q[1:])
    carriers = np.concatenate([(v - u)[:, :, None], cross(v + u)], 2)
    weights = np.linalg.inv(a @ cv @ a.T + a.T @ cu @ a)
    centroid = np.linalg.solve(weights.sum(0), (weights @ carriers).sum(0))
    weighted = weights @ (carriers - centroid)
    multipliers = weighted @ q
    plus, minus = (np.concatenate([s * multipliers[:, None], cross(multipliers)], 1) for s in (1, -1))
    scatter = (carriers - centroid).reshape(-1, 4).T @ weighted.reshape(-1, 4)
    covariance = (plus @ cv @ plus.swapaxes(1, 2) + minus @ cu @ minus.swapaxes(1, 2)).sum(0)
    return scatter, covariance, RigidMotion(np.linalg.solve(a, a.T), np.linalg.solve(a, centroid @ q))


def plain_heiv(u, v, cu, cv, start):
    """The textbook iteration, which turns the source only once, by `start`."""
    u, cu, q = u @ start.T, start @ cu @ start.T, np.array([1.0, 0, 0, 0])
    for _ in range(30):
        scatter, covariance, _ = eigenproblem(u, v, cu, cv, q)
        old, q = q, eigh(covariance, scatter, check_finite=False)[1][:, -1]
        q *= np.sign(q @ old) / np.linalg.norm(q)
        if np.linalg.norm(q - old) < 1e-6:
            break
    motion = eigenproblem(u, v, cu, cv, q)[2]
    return RigidMotion(motion.rotation @ start, motion.translation_m)


def _power(matrices, exponent):
    values, vectors = np.linalg.eigh(matrices)
    return vectors @ (values[..., None] ** exponent * vectors.swapaxes(-1, -2))


def looped_bootstrap(matches, motion, rng, replicates=200, refit=plain_heiv):
    """(replicates, 6) errors around HEIV's `motion`, from one fit at a time."""
    (u, v, cu, cv), rotation, count = matches.arrays, motion.rotation, len(matches)
    residuals = (v - u @ rotation.T - motion.translation_m)[..., None]
    omega = cv + rotation @ cu @ rotation.T
    multipliers = np.linalg.solve(omega, residuals)
    true_u, true_v = u + (cu @ rotation.T @ multipliers)[..., 0], v - (cv @ multipliers)[..., 0]
    h = np.concatenate([-cross(true_u @ rotation.T), np.tile(np.eye(3), (count, 1, 1))], 2)
    p = np.linalg.inv((h.swapaxes(1, 2) @ np.linalg.solve(omega, h)).sum(0))
    pool = (_power(omega - h @ p @ h.swapaxes(1, 2), -0.5) @ residuals)[..., 0]
    pool -= pool.mean(0)
    pool = (
        pool
        @ _power(pool.T @ pool / count, -0.5)
        * np.sqrt((residuals * multipliers).sum() / (3 * count - 6))
    )
    roots, rotations, translations = _power(np.stack([cu, cv]), 0.5), [], []
    for _ in range(replicates):
        noise = (roots @ pool[rng.integers(count, size=(2, count)), :, None])[..., 0]
        again = refit(true_u + noise[0], true_v + noise[1], cu, cv, rotation)
        rotations.append(again.rotation)
        translations.append(again.translation_m)
    turns = Rotation.from_matrix(np.array(rotations) @ rotation.T).as_rotvec()
    return np.hstack([turns, (rotations - rotation) @ u.mean(0) + translations - motion.translation_m])


def maximum_likelihood(matches, start, yaw_only=False):
    """The motion and the true source points, by Levenberg-Marquardt over all of them at once."""
    u, v, cu, cv = matches.arrays
    whiten = np.linalg.inv(np.linalg.cholesky([cu, cv]))

    def unpack(x):
        turn = Rotation.from_rotvec([0, 0, x[0]] if yaw_only else x[:3]).as_matrix()
        shift = x[-u.size - 3 : -u.size]
        return RigidMotion(turn @ start.rotation, start.translation_m + shift), u + x[-u.size :].reshape(
            -1, 3
        )

    def residuals(x):
        motion, points = unpack(x)
        moved = points @ motion.rotation.T + motion.translation_m
        return (whiten @ np.stack([u - points, v - moved])[..., None]).ravel()

    def slopes(x):
        return (
            np.stack([residuals(x + step) - residuals(x - step) for step in 1e-5 * np.eye(len(x))], 1) / 2e-5
        )

    zeros = np.zeros((4 if yaw_only else 6) + u.size)
    return unpack(least_squares(residuals, zeros, slopes, method="lm", xtol=1e-14, ftol=1e-14, gtol=1e-14).x)
