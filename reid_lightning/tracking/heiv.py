"""The maximum-likelihood rigid motion when every point has its own covariance, on both sides."""

import warnings
from dataclasses import dataclass

import numpy as np

from reid_lightning.tracking.heiv_solver import MAX_ITERATIONS, Solutions, solve
from reid_lightning.tracking.rigid import Matches, RigidMotion, fit_svd, times
from reid_lightning.tracking.rigid_regions import Part, Region, free_axes, invert_free, student_region

_LEAST_VARIANCE = 1e-40  # exact data get a vanishing region, not a singular one


@dataclass(frozen=True, eq=False)
class Fit:
    """A motion with its first-order uncertainty. That of `bootstrap` does not assume Gaussian noise."""

    matches: Matches
    motion: RigidMotion
    pivot_m: np.ndarray  # (3,) the source's centroid, whose shift is free of the lever arm to the origin
    variance: float  # the residuals' variance over the given one: about 1 if that was right
    covariance: np.ndarray  # (6, 6) of `motion.minus(truth, pivot_m)`, with that factor in it
    yaw_only: bool
    iterations: int
    converged: bool

    def corrected(self) -> tuple[np.ndarray, np.ndarray]:
        """The likeliest true source and target points, each (N, 3). The motion takes one to the other."""
        residuals_m, covariances = self.matches.residuals(self.motion)
        multipliers = times(np.linalg.inv(covariances), residuals_m)
        return (
            self.matches.source_m
            + times(self.matches.source_covariances, multipliers @ self.motion.rotation),
            self.matches.target_m - times(self.matches.target_covariances, multipliers),
        )

    def region(self, level: float = 0.95, part: Part = "motion") -> Region:
        freedom, axes = _freedom(len(self.matches), self.yaw_only), free_axes(self.yaw_only, part)
        return student_region(self.motion, self.pivot_m, self.covariance, freedom, level, axes)


def _freedom(count: int, yaw_only: bool) -> int:
    return 3 * count - len(free_axes(yaw_only))


def uncertainties(solutions: Solutions, count: int, yaw_only: bool) -> tuple[np.ndarray, np.ndarray]:
    """(B,) variance factors and (B, 6, 6) covariances for solutions from `count` matches each."""
    variances = np.maximum(solutions.costs / _freedom(count, yaw_only), _LEAST_VARIANCE)
    return variances, variances[:, None, None] * invert_free(solutions.information, yaw_only)


def fit_heiv(matches: Matches, *, yaw_only: bool = False) -> Fit:
    """Heteroscedastic errors-in-variables regression. One wrong match can spoil it: see `find_inliers`.

    Args:
        matches: Their covariances need be right only up to one common factor.
        yaw_only: Allow a turn about z alone, as for an object on the road.
    """
    pivot_m, start = matches.source_m.mean(0), fit_svd(matches, yaw_only=yaw_only)
    found = solve(*matches.arrays, start.rotation, pivot_m, yaw_only)
    iterations = min(int(found.iterations[0]), MAX_ITERATIONS)
    if not (converged := bool(iterations == found.iterations[0])):
        warnings.warn(
            f"HEIV did not settle in {MAX_ITERATIONS} iterations. Remove wrong matches with `find_inliers`.",
            RuntimeWarning,
            stacklevel=2,
        )
    (variance,), (covariance,) = uncertainties(found, len(matches), yaw_only)
    return Fit(
        matches, found.motions[0], pivot_m, float(variance), covariance, yaw_only, iterations, converged
    )
