from functools import cache

import numpy as np
import pytest
from scipy.linalg import eigh
from scipy.spatial.transform import Rotation

from data_modules.errors import InputError
from reid_lightning.tracking import heiv_bootstrap
from reid_lightning.tracking.heiv import fit_heiv
from reid_lightning.tracking.heiv_bootstrap import bootstrap, jacobians, whitened_residuals
from reid_lightning.tracking.heiv_solver import solve
from reid_lightning.tracking.rigid import Matches, RigidMotion, fit_quaternion, fit_svd
from reid_lightning.tracking.rigid_noise import lidar_covariances, stereo_covariances
from reid_lightning.tracking.rigid_outliers import find_inliers
from tests.reference import heiv as plain

CLOUD = np.random.default_rng(0).normal(size=(12, 3))
LINE = np.outer(np.arange(12.0), [0.1, 0.2, 0.3]) + 30


def noisy(name="stereo", count=50, yaw_only=False, seed=1):
    return plain.setup(name, count, yaw_only).draw(np.random.default_rng(seed))


def assert_same(a, b, tolerance):
    np.testing.assert_allclose(a.rotation, b.rotation, rtol=0, atol=tolerance)
    np.testing.assert_allclose(a.translation_m, b.translation_m, rtol=0, atol=tolerance)


@cache
def monte_carlo(name):
    """The set-up, 500 fits, and the (500, 6) errors of HEIV and of SVD."""
    setup, rng = plain.setup(name), np.random.default_rng(2)
    fits = [fit_heiv(setup.draw(rng)) for _ in range(500)]
    heiv = np.array([fit.motion.minus(setup.truth, fit.pivot_m) for fit in fits])
    svd = np.array([fit_svd(fit.matches).minus(setup.truth, fit.pivot_m) for fit in fits])
    return setup, fits, {"heiv": heiv, "svd": svd}


@pytest.mark.parametrize("angle_deg", [0, 1, 90, 179.999, 180])
@pytest.mark.parametrize("points", [CLOUD, CLOUD[:3], CLOUD * [1, 1, 0]], ids=["cloud", "three", "flat"])
def test_exact_data_give_the_exact_motion(angle_deg, points):
    for axis, yaw_only in (([0.6, 0, 0.8], False), ([0, 0, 1], True)):
        rotation = Rotation.from_rotvec(np.multiply(axis, angle_deg), degrees=True).as_matrix()
        truth = RigidMotion(rotation, np.array([3.0, -2, 1]))
        matches = Matches(points, points @ rotation.T + truth.translation_m, lidar_covariances(points), 1e-4)
        fit = fit_heiv(matches, yaw_only=yaw_only)
        for motion in (fit.motion, fit_svd(matches, yaw_only=yaw_only), fit_quaternion(matches)):
            assert_same(motion, truth, 1e-9)
        assert fit.converged
        assert not fit.region().contains(RigidMotion(rotation, truth.translation_m + 1e-6))


def test_closed_forms_agree_with_scipy_and_never_mirror():
    matches = Matches(CLOUD - CLOUD.mean(0), (CLOUD - CLOUD.mean(0)) * [1, 1, -1])
    expected = RigidMotion(
        Rotation.align_vectors(matches.target_m, matches.source_m)[0].as_matrix(), np.zeros(3)
    )
    assert_same(fit_svd(matches), expected, 1e-12)
    assert_same(fit_quaternion(matches), expected, 1e-12)


def test_equal_isotropic_noise_gives_svd_and_the_scale_of_the_noise_does_not_matter():
    u, v, cu, cv = noisy().arrays
    assert_same(fit_heiv(Matches(u, v, 0.3, 0.3)).motion, fit_svd(Matches(u, v)), 1e-12)
    fit = fit_heiv(Matches(u, v, cu, cv))
    for scale in (1e-8, 1e8):
        scaled = fit_heiv(Matches(u, v, scale * cu, scale * cv))
        assert_same(scaled.motion, fit.motion, 1e-12)
        np.testing.assert_allclose(scaled.covariance, fit.covariance, rtol=1e-7)


@pytest.mark.parametrize("name", plain.SETUPS)
@pytest.mark.parametrize("yaw_only", [False, True])
def test_it_finds_the_maximum_likelihood_motion_and_points(name, yaw_only):
    matches = noisy(name, 15, yaw_only)
    fit = fit_heiv(matches, yaw_only=yaw_only)
    motion, points_m = plain.maximum_likelihood(matches, fit_svd(matches, yaw_only=yaw_only), yaw_only)
    assert_same(fit.motion, motion, 1e-6)
    source_m, target_m = fit.corrected()
    np.testing.assert_allclose(source_m, points_m, rtol=0, atol=1e-6)
    np.testing.assert_allclose(fit.motion.apply(source_m), target_m, rtol=0, atol=1e-10)
    slopes, weights = jacobians(fit), np.linalg.inv(matches.residuals(fit.motion)[1])
    leverage = np.einsum("nij,njk,kl,nil", weights, slopes, fit.covariance / fit.variance, slopes)
    assert leverage == pytest.approx(4 if yaw_only else 6)


@pytest.mark.parametrize("name", plain.SETUPS)
def test_it_reaches_the_textbook_fixed_point_from_any_start(name):
    fits = monte_carlo(name)[1]
    assert max(fit.iterations for fit in fits) <= 5
    fit, (u, v, cu, cv) = fits[0], fits[0].matches.arrays
    assert_same(fit.motion, plain.plain_heiv(u, v, cu, cv, np.eye(3)), 1e-6)
    quaternion = np.roll(Rotation.from_matrix(fit.motion.rotation).as_quat(), 1)
    scatter, covariance, _ = plain.eigenproblem(u, v, cu, cv, quaternion)
    assert eigh(covariance, scatter)[0][-1] == pytest.approx(1, abs=1e-6)
    for start in Rotation.from_quat(np.random.default_rng(0).normal(size=(20, 4))).as_matrix():
        assert_same(solve(u, v, cu, cv, start, fit.pivot_m, False).motions[0], fit.motion, 1e-6)


def test_world_coordinates_and_half_turns_cost_no_precision():
    u, v, cu, cv = noisy().arrays
    fit, far_m, half = fit_heiv(Matches(u, v, cu, cv)), np.array([4e5, 5e6, 0]), np.diag([-1.0, -1, 1])
    moved = fit_heiv(Matches(u @ half + far_m, v + far_m, half @ cu @ half, cv))
    np.testing.assert_allclose(moved.motion.apply(u @ half + far_m) - far_m, fit.motion.apply(u), atol=1e-7)
    np.testing.assert_allclose(moved.region().half_widths, fit.region().half_widths, rtol=1e-5)


@pytest.mark.parametrize("name", plain.SETUPS)
def test_whitened_residuals_have_unit_covariance(name):
    fits = monte_carlo(name)[1]
    assert np.mean([fit.variance for fit in fits]) == pytest.approx(1, abs=0.02)
    pooled = np.concatenate([whitened_residuals(fit) for fit in fits])
    np.testing.assert_allclose(np.cov(pooled.T), np.eye(3), atol=0.03)


def test_under_stereo_noise_it_reaches_the_bound_and_svd_does_not():
    _, fits, errors = monte_carlo("stereo")
    heiv, svd = (np.sqrt(np.square(errors[name][:, :3]).sum(1).mean()) for name in ("heiv", "svd"))
    assert heiv == pytest.approx(np.sqrt(np.trace(fits[0].covariance[:3, :3]) / fits[0].variance), rel=0.1)
    assert svd > 4 * heiv


def test_the_batch_equals_a_loop_however_it_is_cut(monkeypatch):
    fit = fit_heiv(noisy())
    looped = plain.looped_bootstrap(fit.matches, fit.motion, np.random.default_rng(5), 30)
    np.testing.assert_allclose(bootstrap(fit, 5, replicates=30).errors, looped, atol=1e-7)
    monkeypatch.setattr(heiv_bootstrap, "_POINTS_AT_ONCE", 7 * 50)
    np.testing.assert_allclose(bootstrap(fit, 5, replicates=30).errors, looped, atol=1e-7)


@pytest.mark.parametrize("estimator", ["heiv", "svd"])
def test_bootstrap_deviations_match_monte_carlo(estimator):
    _, fits, errors = monte_carlo("stereo")
    found = [bootstrap(fit, seed, estimator=estimator) for seed, fit in enumerate(fits[:15])]
    for covariances in ([each.covariance for each in found], [each.first_order for each in found]):
        deviations = np.sqrt(np.diagonal(covariances, axis1=1, axis2=2)).mean(0)
        np.testing.assert_allclose(deviations, errors[estimator].std(0), rtol=0.1)


@pytest.mark.parametrize("name", plain.SETUPS)
def test_regions_cover(name):
    setup, fits, _ = monte_carlo(name)
    for part in ("motion", "rotation", "translation"):
        assert 0.92 <= np.mean([fit.region(part=part).contains(setup.truth) for fit in fits]) <= 0.98
    found = [bootstrap(fit, seed) for seed, fit in enumerate(fits)]
    assert 0.92 <= np.mean([each.region().contains(setup.truth) for each in found]) <= 0.98
    assert 0.85 <= np.mean([each.region(kind="percentile").contains(setup.truth) for each in found]) <= 0.94


def test_studentising_keeps_the_coverage_with_ten_matches_and_yaw_only():
    setup, rng = plain.setup("LiDAR object", 10), np.random.default_rng(3)
    found = [bootstrap(fit_heiv(setup.draw(rng), yaw_only=True), rng, replicates=99) for _ in range(400)]
    assert 0.92 <= np.mean([each.region().contains(setup.truth) for each in found]) <= 0.98


@pytest.mark.parametrize("name", plain.SETUPS)
def test_outliers_are_rejected(name):
    u, v, cu, cv = noisy(name).arrays
    wrong = np.arange(50) % 5 < 2
    matches = Matches(u, v + wrong[:, None] * np.random.default_rng(0).choice([-1, 1], (50, 3)), cu, cv)
    inliers, truth = find_inliers(matches), plain.setup(name).truth
    assert not inliers[wrong].any() and inliers[~wrong].sum() >= 28
    assert fit_heiv(matches[inliers]).region(0.999).contains(truth)
    with pytest.raises(InputError, match="agree on no motion"):
        find_inliers(Matches(u, v[::-1], cu / 1e4, cv / 1e4))


def test_a_fit_that_does_not_settle_says_so():
    rng = np.random.default_rng(0)
    roots = rng.normal(size=(40, 2, 12, 3, 3)) * [1, 0.01, 0.01]
    with pytest.warns(RuntimeWarning, match="did not settle"):
        fits = [fit_heiv(Matches(CLOUD, rng.permutation(CLOUD), *(r @ r.swapaxes(2, 3)))) for r in roots]
    assert not all(fit.converged for fit in fits)


def test_noise_models_match_simulated_sensors():
    rng = np.random.default_rng(0)
    distance, azimuth, elevation = rng.normal([20, 2, -0.4], [0.05, 0.001, 0.004], (100_000, 3)).T
    flat = np.cos(elevation)
    lidar = (distance * [flat * np.cos(azimuth), flat * np.sin(azimuth), np.sin(elevation)]).T
    left, right, left_row, right_row = rng.normal([200, 160, -90, -90], 0.25, (100_000, 4)).T
    stereo = (0.3 / (left - right) * [(left + right) / 2, (left_row + right_row) / 2, 600 + 0 * left]).T
    for points, (covariance,) in (
        (lidar, lidar_covariances([lidar.mean(0)], 0.05, 0.001, 0.004)),
        (stereo, stereo_covariances([stereo.mean(0)], 600, 0.3, 0.25)),
    ):
        np.testing.assert_allclose(eigh(np.cov(points.T), covariance)[0], 1, atol=0.03)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Matches(CLOUD[:2], CLOUD[:2]), "Too few source points: 2"),
        (lambda: Matches([], []), "Too few source points: 0"),
        (lambda: Matches(LINE.astype(np.float32), CLOUD), "source points are collinear"),
        (lambda: Matches(CLOUD, np.full((12, 3), 0.1)), "target points are collinear"),
        (lambda: Matches(CLOUD, CLOUD[:5]), "12 source points and 5 target"),
        (lambda: Matches(CLOUD.T, CLOUD.T), r"shape \(3, 12\)"),
        (lambda: Matches(CLOUD * np.nan, CLOUD), "NaN"),
        (lambda: Matches(CLOUD * 1e200, CLOUD), "reach beyond"),
        (lambda: Matches("points", CLOUD), "not an array of numbers"),
        (lambda: Matches(CLOUD, CLOUD, 0), "positive definite"),
        (lambda: Matches(CLOUD, CLOUD, 1, np.diag([1, 1, -1])), "target point 0 is not"),
        (lambda: Matches(CLOUD, CLOUD, np.eye(3) * (np.arange(12) != 7)[:, None, None]), "source point 7"),
        (lambda: Matches(CLOUD, CLOUD, np.triu(np.ones((3, 3)))), "symmetric"),
        (lambda: Matches(CLOUD, CLOUD, np.ones(12)), r"Give \(12, 3, 3\)"),
        (lambda: lidar_covariances([[0, 0, 0]]), "at the sensor"),
        (lambda: lidar_covariances(CLOUD, range_noise_m=-1), "range_noise_m is -1"),
        (lambda: stereo_covariances([[0, 0, -1]], 600, 0.3), "not in front"),
        (lambda: bootstrap(fit_heiv(Matches(CLOUD, CLOUD + 1))), "no noise to resample"),
        (lambda: bootstrap(fit_heiv(noisy(count=9))), "9 matches are too few"),
        (lambda: bootstrap(fit_heiv(noisy()), replicates=5), "at least 20"),
        (lambda: bootstrap(fit_heiv(noisy()), estimator="icp"), "Unknown estimator"),
        (lambda: bootstrap(fit_heiv(noisy())).region(0.999), "at least 999"),
        (lambda: bootstrap(fit_heiv(noisy())).region(kind="studentized"), "Did you mean 'studentised'"),
        (lambda: fit_heiv(noisy()).region(95), "such as 0.95"),
        (lambda: fit_heiv(noisy()).region(part="yaw"), "Unknown part"),
    ],
)
def test_degenerate_input_is_refused(call, message):
    with pytest.raises(InputError, match=message):
        call()
