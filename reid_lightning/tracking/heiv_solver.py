"""The HEIV iteration for rigid motion (Matei and Meer, 1999), compiled, for a batch of problems.

Each step first turns the source by the rotation so far. The unknown quaternion is then always near
(1, 0, 0, 0), which keeps it clear of the singularity at 180 degrees and simplifies the weights.
Vectors and matrices are tuples, which stay in registers.
"""

import math
from typing import Any, NamedTuple

import numba
import numpy as np

from data_modules.compiling import compiled
from reid_lightning.tracking.rigid import RigidMotion

MAX_ITERATIONS = 30
_TOLERANCE = 1e-6  # on the change of the unit quaternion
_EXACT = 1e-24  # the cost over the scatter's trace, below which only rounding is left
_SHIFT = 1e-3  # S + shift C has the eigenvectors of S against C, and an inverse even when S has none
_IDENTITY = ((1.0, 0.0, 0.0), (0.0, 1.0, 0.0), (0.0, 0.0, 1.0))

Vector = tuple[float, float, float]
Matrix = tuple[Vector, Vector, Vector]
_compiled = compiled(error_model="numpy", fastmath={"contract"})
_inlined = numba.njit(error_model="numpy", fastmath={"contract"}, forceinline=True)


class Solutions(NamedTuple):
    motions: RigidMotion  # a batch of B
    costs: np.ndarray  # (B,) sums of squared Mahalanobis residuals
    information: np.ndarray  # (B, 6, 6) of `RigidMotion.minus` at the pivot, if the covariances are right
    iterations: np.ndarray  # (B,) above MAX_ITERATIONS where it did not settle


def solve(
    source_m: np.ndarray,
    target_m: np.ndarray,
    source_covariances: np.ndarray,
    target_covariances: np.ndarray,
    start: np.ndarray,
    pivot_m: np.ndarray,
    yaw_only: bool,
) -> Solutions:
    """Fit B motions. Nothing is checked, and a degenerate problem may give NaN.

    Args:
        source_m, target_m: (B, N, 3), or (N, 3) for one problem.
        source_covariances, target_covariances: (B, N, 3, 3), or (N, 3, 3) for all problems.
        start: (B, 3, 3) rotations, or (3, 3) for all problems. Yaws, if `yaw_only`.
        pivot_m: (3,) a point amid the source.
    """
    count = source_m.shape[-2]
    middle_m = target_m.reshape(-1, 3)[:count].mean(0)  # centring keeps the precision in world coordinates
    source, target = [
        np.ascontiguousarray(p).reshape(-1, count, 3) for p in (source_m - pivot_m, target_m - middle_m)
    ]
    cu, cv = [
        np.ascontiguousarray(c).reshape(-1, count, 3, 3) for c in (source_covariances, target_covariances)
    ]
    size = len(source)
    rotations, shifts_m, costs = np.empty((size, 3, 3)), np.empty((size, 3)), np.empty(size)
    information, iterations = np.zeros((size, 6, 6)), np.zeros(size, np.int64)
    rotations[:] = start
    _solve_all(source, target, cu, cv, bool(yaw_only), rotations, shifts_m, costs, information, iterations)
    motions = RigidMotion(rotations, shifts_m + middle_m - rotations @ pivot_m)
    return Solutions(motions, costs, information, iterations)


@_compiled
def _solve_all(
    source: np.ndarray,
    target: np.ndarray,
    source_noise: np.ndarray,
    target_noise: np.ndarray,
    yaw_only: bool,
    rotations: np.ndarray,
    shifts: np.ndarray,
    costs: np.ndarray,
    information: np.ndarray,
    iterations: np.ndarray,
) -> None:
    turned_noise, weights = np.empty(source_noise.shape[1:]), np.empty(source_noise.shape[1:])
    for b in range(len(source)):
        cu, cv = source_noise[b % len(source_noise)], target_noise[b % len(target_noise)]
        problem = source[b], target[b], turned_noise, cv, weights
        rotation, change = _matrix(rotations, b), 1.0
        while True:
            _weigh(cu, cv, rotation, turned_noise, weights)
            shift, scatter = _scatter(problem, rotation)
            if change < _TOLERANCE:
                break
            covariance = _weighted_covariance(problem, rotation, shift)
            scatter[0, 0] = covariance[0, 0]  # both are the cost, but this one has lost no digits
            if scatter[0, 0] <= _EXACT * (scatter[1, 1] + scatter[2, 2] + scatter[3, 3]):
                break
            iterations[b] += 1
            if iterations[b] > MAX_ITERATIONS:
                break
            w, axis = _smallest_eigenvector(scatter, covariance, yaw_only)
            rotation, change = _product(_rotation(w, axis), rotation), math.sqrt(_dot(axis, axis))
        costs[b] = _add_information(information[b], problem, rotation, shift)
        shifts[b, 0], shifts[b, 1], shifts[b, 2] = shift
        _store(rotations, b, rotation)


@_compiled
def _weigh(cu: np.ndarray, cv: np.ndarray, rotation: Matrix, turned: np.ndarray, weights: np.ndarray) -> None:
    """Fill in the source's turned covariances, and the inverse covariances of the residuals."""
    for i in range(len(cu)):
        own, other = _product(_product(rotation, _matrix(cu, i)), _transposed(rotation)), _matrix(cv, i)
        a, b, c = _plus(own[0], 1.0, other[0]), _plus(own[1], 1.0, other[1]), _plus(own[2], 1.0, other[2])
        x, y, z = _cross(b, c), _cross(c, a), _cross(a, b)
        scale = 1 / _dot(a, x)
        _store(turned, i, own)
        _store(weights, i, (_scaled(scale, x), _scaled(scale, y), _scaled(scale, z)))


@_inlined
def _match(problem: Any, i: int, rotation: Matrix) -> tuple[Vector, Vector, Matrix, Matrix, Matrix]:
    """Match i with its source turned: both points, both covariances, and the weight of their difference."""
    source, target, cu, cv, weights = problem
    u = _times(rotation, (source[i, 0], source[i, 1], source[i, 2]))
    return u, (target[i, 0], target[i, 1], target[i, 2]), _matrix(cu, i), _matrix(cv, i), _matrix(weights, i)


@_compiled
def _scatter(problem: Any, rotation: Matrix) -> tuple[Vector, np.ndarray]:
    """The best shift, and the (4, 4) scatter S of the carriers about their weighted centroid."""
    moments = np.zeros((7, 7))
    for i in range(len(problem[0])):
        u, v, _, _, weight = _match(problem, i, rotation)
        x, y, z = _cross_rows(_plus(v, 1.0, u), -1.0)
        _add_quadratic(
            moments, (_IDENTITY[0], _IDENTITY[1], _IDENTITY[2], _plus(v, -1.0, u), x, y, z), weight
        )
    _mirror(moments)
    _eliminate(moments, len(_IDENTITY))  # taking out the intercept is the same as centring
    return (moments[0, 3], moments[1, 3], moments[2, 3]), moments[3:, 3:]


@_compiled
def _weighted_covariance(problem: Any, rotation: Matrix, shift: Vector) -> np.ndarray:
    """(4, 4) C: the carriers' covariances, weighted by their Lagrange multipliers."""
    total = np.zeros((4, 4))
    for i in range(len(problem[0])):
        u, v, cu, cv, weight = _match(problem, i, rotation)
        multiplier = _times(weight, _plus(_plus(v, -1.0, u), -1.0, shift))
        x, y, z = _cross_rows(multiplier, 1.0)
        _add_quadratic(total, (multiplier, x, y, z), cv)
        _add_quadratic(total, (_scaled(-1.0, multiplier), x, y, z), cu)
    _mirror(total)
    return total


@_compiled
def _add_information(total: np.ndarray, problem: Any, rotation: Matrix, shift: Vector) -> float:
    """Add the (6, 6) information at the corrected points, and return the cost."""
    cost = 0.0
    for i in range(len(problem[0])):
        u, v, cu, _, weight = _match(problem, i, rotation)
        residual = _plus(_plus(v, -1.0, u), -1.0, shift)
        multiplier = _times(weight, residual)
        x, y, z = _cross_rows(_plus(u, 1.0, _times(cu, multiplier)), 1.0)
        _add_quadratic(total, (x, y, z, _IDENTITY[0], _IDENTITY[1], _IDENTITY[2]), weight)
        cost += _dot(residual, multiplier)
    _mirror(total)
    return cost


@_compiled
def _smallest_eigenvector(
    scatter: np.ndarray, covariance: np.ndarray, yaw_only: bool
) -> tuple[float, Vector]:
    """The unit q of the smallest eigenvalue in S q = eigenvalue C q, by inverse iteration."""
    system = np.zeros((4, 8))
    for j in range(4):
        for k in range(4):
            if yaw_only and (0 < j < 3 or 0 < k < 3):
                system[j, k] = j == k
            else:
                system[j, k], system[j, 4 + k] = scatter[j, k] + _SHIFT * covariance[j, k], covariance[j, k]
    _eliminate(system, len(system))
    w, axis, new = 1.0, (0.0, 0.0, 0.0), np.empty(4)
    for _ in range(100):
        for j in range(4):
            new[j] = system[j, 4] * w + _dot((system[j, 5], system[j, 6], system[j, 7]), axis)
        old, axis = axis, (new[1], new[2], new[3])
        scale = 1 / math.sqrt(new[0] ** 2 + _dot(axis, axis))
        w, axis = scale * new[0], _scaled(scale, axis)
        step = _plus(axis, -1.0, old)
        if _dot(step, step) < _TOLERANCE**4:
            break
    return w, axis


@_compiled
def _eliminate(system: np.ndarray, pivots: int) -> None:
    """Gauss-Jordan elimination, in place, of the leading columns. Their block is positive definite."""
    for pivot in range(pivots):
        for k in range(pivot + 1, system.shape[1]):
            system[pivot, k] /= system[pivot, pivot]
            for j in range(len(system)):
                if j != pivot:
                    system[j, k] -= system[j, pivot] * system[pivot, k]


@_inlined
def _add_quadratic(total: np.ndarray, rows: tuple[Vector, ...], middle: Matrix) -> None:
    """Add the lower triangle of rows @ middle @ rows.T. `_mirror` fills in the rest."""
    for j in range(len(rows)):
        weighted = _times(middle, rows[j])
        for k in range(j + 1):
            total[j, k] += _dot(weighted, rows[k])


@_compiled
def _mirror(total: np.ndarray) -> None:
    for j in range(len(total)):
        for k in range(j):
            total[k, j] = total[j, k]


@_compiled
def _rotation(w: float, axis: Vector) -> Matrix:
    x, y, z = axis
    return (
        (1 - 2 * (y * y + z * z), 2 * (x * y - w * z), 2 * (x * z + w * y)),
        (2 * (x * y + w * z), 1 - 2 * (x * x + z * z), 2 * (y * z - w * x)),
        (2 * (x * z - w * y), 2 * (y * z + w * x), 1 - 2 * (x * x + y * y)),
    )


@_inlined
def _matrix(stack: np.ndarray, i: int) -> Matrix:
    return (
        (stack[i, 0, 0], stack[i, 0, 1], stack[i, 0, 2]),
        (stack[i, 1, 0], stack[i, 1, 1], stack[i, 1, 2]),
        (stack[i, 2, 0], stack[i, 2, 1], stack[i, 2, 2]),
    )


@_inlined
def _store(stack: np.ndarray, i: int, m: Matrix) -> None:
    for j in range(3):
        stack[i, j, 0], stack[i, j, 1], stack[i, j, 2] = m[j]


@_inlined
def _transposed(m: Matrix) -> Matrix:
    return (m[0][0], m[1][0], m[2][0]), (m[0][1], m[1][1], m[2][1]), (m[0][2], m[1][2], m[2][2])


@_inlined
def _product(a: Matrix, b: Matrix) -> Matrix:
    columns = _transposed(b)
    return _times(columns, a[0]), _times(columns, a[1]), _times(columns, a[2])


@_inlined
def _times(m: Matrix, a: Vector) -> Vector:
    return _dot(m[0], a), _dot(m[1], a), _dot(m[2], a)


@_inlined
def _cross_rows(a: Vector, sign: float) -> Matrix:
    """The cross-product matrix of `a`, or with a sign of -1 its transpose."""
    x, y, z = _scaled(sign, a)
    return (0.0, -z, y), (z, 0.0, -x), (-y, x, 0.0)


@_inlined
def _cross(a: Vector, b: Vector) -> Vector:
    return a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]


@_inlined
def _dot(a: Vector, b: Vector) -> float:
    return a[0] * b[0] + a[1] * b[1] + a[2] * b[2]


@_inlined
def _plus(a: Vector, factor: float, b: Vector) -> Vector:
    return a[0] + factor * b[0], a[1] + factor * b[1], a[2] + factor * b[2]


@_inlined
def _scaled(factor: float, a: Vector) -> Vector:
    return factor * a[0], factor * a[1], factor * a[2]
