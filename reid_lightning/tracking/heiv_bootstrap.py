"""The whiten-colour bootstrap (Matei and Meer, 1999): resampling residuals that differ in distribution."""

import math
from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np

from data_modules.errors import InputError, unknown_name
from reid_lightning.tracking.heiv import Fit, uncertainties
from reid_lightning.tracking.heiv_solver import solve
from reid_lightning.tracking.rigid import (
    RigidMotion,
    cross_matrices,
    fit_svd,
    mahalanobis2,
    svd_motions,
    times,
)
from reid_lightning.tracking.rigid_regions import Part, Region, block, check_level, free_axes, invert_free

Estimator = Literal["heiv", "svd"]
Kind = Literal["studentised", "percentile"]
_MIN_MATCHES, _MIN_REPLICATES = 10, 20
_POINTS_AT_ONCE = 2**20


@dataclass(frozen=True, eq=False)
class Bootstrap:
    """How an estimate scatters over B resampled data sets."""

    fit: Fit
    motion: RigidMotion  # the estimate that is assessed
    errors: np.ndarray  # (B, 6) each replicate's `RigidMotion.minus` the motion that its data were made with
    first_order: np.ndarray  # (6, 6) the estimate's own first-order covariance
    replicate_first_order: np.ndarray  # (B, 6, 6) and each replicate's

    @property
    def covariance(self) -> np.ndarray:
        return np.cov(self.errors.T)

    def region(self, level: float = 0.95, part: Part = "motion", kind: Kind = "studentised") -> Region:
        """The `percentile` kind is the authors'. It is too small, since it takes the noise level as known."""
        check_level(level)
        axes = free_axes(self.fit.yaw_only, part)
        errors = self.errors[:, axes]
        if (rank := math.ceil(round(level * (len(errors) + 1), 9))) > len(errors):
            raise InputError(
                f"{len(errors)} replicates are too few for the level {level}. "
                f"Give at least {math.ceil(round(level / (1 - level), 6))}."
            )
        if kind == "studentised":
            shape = block(self.first_order, axes)
            limit = np.sort(mahalanobis2(errors, block(self.replicate_first_order, axes)))[rank - 1]
        elif kind == "percentile":
            shape = block(self.covariance, axes)
            limit = np.quantile(mahalanobis2(errors - errors.mean(0), shape), level)
        else:
            raise unknown_name("kind of region", str(kind), get_args(Kind))
        return Region(self.motion, self.fit.pivot_m, axes, limit * shape)


def bootstrap(
    fit: Fit, rng: np.random.Generator | int = 0, *, replicates: int = 200, estimator: Estimator = "heiv"
) -> Bootstrap:
    """Assess `estimator` on the fit's matches. The resampled data always come from the HEIV fit."""
    if estimator not in get_args(Estimator):
        raise unknown_name("estimator", str(estimator), get_args(Estimator))
    if replicates < _MIN_REPLICATES:
        raise InputError(f"{replicates} replicates are too few. Give at least {_MIN_REPLICATES}.")
    matches, count = fit.matches, len(fit.matches)
    if count < _MIN_MATCHES:
        raise InputError(
            f"{count} matches are too few to resample. Give {_MIN_MATCHES}, or use `fit.region()`."
        )
    rng, pool, corrected_m = np.random.default_rng(rng), _pool(fit), fit.corrected()
    noise = matches.source_covariances, matches.target_covariances
    roots = [_power(covariances, 0.5) for covariances in noise]
    motion, first_order = fit.motion, fit.covariance
    if estimator == "svd":
        motion, first_order = fit_svd(matches, yaw_only=fit.yaw_only), _svd_covariance(fit)

    errors, spreads = [], []
    size = max(1, _POINTS_AT_ONCE // count)
    for done in range(0, replicates, size):
        draws = rng.integers(count, size=(min(size, replicates - done), 2, count))
        # Coloured with the covariances of the measurements. Those of the residuals are far too small.
        source_m, target_m = (
            np.add(
                (pool.take(draws[:, side].T, 0) @ roots[side]).swapaxes(0, 1), corrected_m[side], order="C"
            )
            for side in (0, 1)
        )
        found = solve(source_m, target_m, *noise, fit.motion.rotation, fit.pivot_m, fit.yaw_only)
        motions, (variances, covariances) = found.motions, uncertainties(found, count, fit.yaw_only)
        if estimator == "svd":
            motions = svd_motions(source_m, target_m, fit.yaw_only)
            covariances = variances[:, None, None] / fit.variance * first_order
        errors.append(motions.minus(fit.motion, fit.pivot_m))
        spreads.append(covariances)
    return Bootstrap(fit, motion, np.concatenate(errors), first_order, np.concatenate(spreads))


def jacobians(fit: Fit) -> np.ndarray:
    """(N, 3, 6): how each moved point follows the six values of `RigidMotion.minus`."""
    turning = -cross_matrices((fit.corrected()[0] - fit.pivot_m) @ fit.motion.rotation.T)
    return np.concatenate([turning, np.broadcast_to(np.eye(3), turning.shape)], 2)


def whitened_residuals(fit: Fit) -> np.ndarray:
    """(N, 3) residuals that all have the covariance `fit.variance` times the identity."""
    residuals_m, covariances = fit.matches.residuals(fit.motion)
    slopes = jacobians(fit)
    absorbed = slopes @ (fit.covariance / fit.variance) @ slopes.swapaxes(1, 2)  # by the fit itself
    return times(_power(covariances - absorbed, -0.5), residuals_m)


def _pool(fit: Fit) -> np.ndarray:
    """Whitened residuals with exactly zero mean and exactly that covariance."""
    pool = whitened_residuals(fit)
    pool -= pool.mean(0)
    spread = pool.T @ pool / len(pool)
    smallest, _, largest = np.linalg.eigvalsh(spread)
    rounding_m = 1e-13 * max(np.abs(fit.matches.source_m).max(), np.abs(fit.matches.target_m).max())
    if smallest <= 1e-12 * largest or np.abs(fit.matches.residuals(fit.motion)[0]).max() <= rounding_m:
        raise InputError(
            "The matches fit exactly in at least one direction, so there is no noise to resample. "
            "Use `fit.region()`."
        )
    return math.sqrt(fit.variance) * pool @ _power(spread, -0.5)


def _svd_covariance(fit: Fit) -> np.ndarray:
    """(6, 6) to first order: the sandwich form for least squares that ignores the weights."""
    slopes, covariances = jacobians(fit), fit.matches.residuals(fit.motion)[1]
    bread = invert_free((slopes.swapaxes(1, 2) @ slopes).sum(0), fit.yaw_only)
    return fit.variance * bread @ (slopes.swapaxes(1, 2) @ covariances @ slopes).sum(0) @ bread


def _power(matrices: np.ndarray, exponent: float) -> np.ndarray:
    """The symmetric power. Eigenvalues are floored, for a match that alone fixes some direction."""
    values, vectors = np.linalg.eigh(matrices)
    values = np.maximum(values, 1e-12 * values[..., -1:])
    return vectors * values[..., None, :] ** exponent @ vectors.swapaxes(-1, -2)
