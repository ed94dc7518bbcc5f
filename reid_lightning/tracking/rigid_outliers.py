"""Telling right matches from wrong ones, by RANSAC with each match's own covariance."""

import numpy as np

from data_modules.errors import InputError
from reid_lightning.tracking.heiv import fit_heiv
from reid_lightning.tracking.heiv_solver import solve
from reid_lightning.tracking.rigid import MIN_MATCHES, Matches, RigidMotion, mahalanobis2, svd_motions

GATE = 11.34  # 99% of a chi-squared variable with 3 degrees of freedom
_REFITS = 10


def find_inliers(
    matches: Matches, rng: np.random.Generator | int = 0, *, trials: int = 200, yaw_only: bool = False
) -> np.ndarray:
    """(N,) bool: the matches that agree on one motion. Here the covariances must have the right scale.

    With half of the matches wrong, 200 trials all miss less than once in a billion calls.
    """
    if trials < 1:
        raise InputError(f"trials is {trials}. Give at least 1.")
    rng = np.random.default_rng(rng)
    triples = np.array([rng.choice(len(matches), MIN_MATCHES, replace=False) for _ in range(trials)])
    source_m, target_m, source_covariances, target_covariances = (part[triples] for part in matches.arrays)
    # HEIV for the guesses too: under stereo noise, the SVD of three right matches fails the gate.
    start, pivot_m = svd_motions(source_m, target_m, yaw_only).rotation, matches.source_m.mean(0)
    found = solve(source_m, target_m, source_covariances, target_covariances, start, pivot_m, yaw_only)

    def distances(motion: RigidMotion) -> np.ndarray:
        return mahalanobis2(*matches.residuals(motion))

    plausible = np.flatnonzero(found.costs < MIN_MATCHES * GATE)  # also drops the NaN of a collinear triple
    guesses = (distances(found.motions[trial]) for trial in plausible)
    inliers = min(guesses, key=lambda d: d.clip(max=GATE).sum(), default=np.full(len(matches), np.inf)) < GATE
    for _ in range(_REFITS):
        if inliers.sum() < min(MIN_MATCHES + 1, len(matches)):
            raise InputError(
                "The matches agree on no motion. Check their order, and the scale of the covariances."
            )
        before, inliers = inliers, distances(fit_heiv(matches[inliers], yaw_only=yaw_only).motion) < GATE
        if (before == inliers).all():
            break
    return inliers
