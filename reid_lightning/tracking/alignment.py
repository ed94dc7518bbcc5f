"""Aligning two views of one object, whose points are not matched: closest points, weighted by HEIV."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike
from scipy.spatial import KDTree

from data_modules.errors import InputError
from data_modules.validation.arrays import as_rows
from data_modules.validation.crops import MAX_COORDINATE_M
from data_modules.validation.points import remove_padding
from reid_lightning.tracking.heiv_solver import solve
from reid_lightning.tracking.rigid import (
    Matches,
    RigidMotion,
    as_numbers,
    as_points,
    check_spread,
    mahalanobis2,
)
from reid_lightning.tracking.rigid_regions import Part, Region, block, free_axes, student_region

_CELL_M = 0.12  # one point is kept in each, so that neighbours reach across scan lines
_MOST_POINTS, _NEIGHBOURS = 256, 8
_NOISE_M = 0.02
_ROUNDS, _SETTLED = 10, 2e-3  # in radians and metres
_ROBUST_SCALE = 2.0  # the squared Mahalanobis gap at which a match counts half
# Neighbouring matches err together, and a wrong pairing errs by a lot. These two make the regions
# cover on the simulator's training scenes.
_MATCHES_PER_INDEPENDENT_ONE, _FREEDOM = 4.0, 7
_AXES = free_axes(yaw_only=True)


@dataclass(frozen=True, eq=False)
class Alignment:
    """A yaw and a shift that take an object from one view to another."""

    motion: RigidMotion
    pivot_m: np.ndarray  # (3,) the centre of the first view's box
    spread: np.ndarray  # (6, 6) the scale matrix of `motion.minus(truth, pivot_m)`, which follows Student's t
    matches: Matches | None  # in the two box frames; None if there were too few, so only the boxes speak

    def region(self, level: float = 0.95, part: Part = "motion") -> Region:
        return student_region(self.motion, self.pivot_m, self.spread, _FREEDOM, level, free_axes(True, part))

    def between(self, first_pose: RigidMotion, second_pose: RigidMotion) -> "Alignment":
        """The object's motion in an outer frame, given the poses of the two boxes in it."""
        turn = np.kron(np.eye(2), second_pose.rotation)
        motion = second_pose @ self.motion @ first_pose.inverse()
        pivot_m = first_pose.apply(self.pivot_m)
        return replace(self, motion=motion, pivot_m=pivot_m, spread=turn @ self.spread @ turn.T)


def as_cloud(values: ArrayLike, name: str) -> np.ndarray:
    cloud = as_points(remove_padding(as_rows(values, f"The {name} points", (3, 4), np.float64)), name, (3, 4))
    if np.abs(cloud[:, :3]).max(initial=0) > MAX_COORDINATE_M:
        raise InputError(
            f"The {name} points reach beyond {MAX_COORDINATE_M:g} m. Give them in the box frame."
        )
    return cloud


def align_views(source: ArrayLike, target: ArrayLike, size_m: ArrayLike) -> Alignment:
    """The motion from the source's box frame to the target's, which undoes the errors of both boxes.

    Args:
        source, target: (N, 3) or (N, 4) crops, each in its box frame. The boxes must face the same way.
        size_m: Length, width and height of the box, from which its likely errors follow.
    """
    clouds, size = (as_cloud(source, "source"), as_cloud(target, "target")), as_numbers(size_m, "sizes")
    if size.shape != (3,) or size.min() <= 0:
        raise InputError(f"The size is {size.tolist()}. Give a length, a width and a height above 0.")
    check_spread(clouds[0][:, :3], "source")
    check_spread(clouds[1][:, :3], "target")
    return align_clouds(*clouds, size)


def align_clouds(source: np.ndarray, target: np.ndarray, size_m: np.ndarray) -> Alignment:
    """`align_views` for checked crops. Where the points say nothing, it leaves the boxes as they are."""
    length_m, width_m, _ = size_m
    # A detector's usual errors in yaw, x, y and z, for both boxes.
    prior = 2 * np.diag(np.square([0.2 / length_m, 0.05 + 0.03 * length_m, 0.05 + 0.03 * width_m, 0.06]))
    if len(source) and len(target):
        with suppress(InputError):
            return _closest_points(_Surface(source[:, :3]), _Surface(target[:, :3]), prior)
    return _alignment(np.zeros(4), prior, None)


def evenly(points: np.ndarray, count: int) -> np.ndarray:
    """At most `count` of the points, at even steps."""
    return points if len(points) <= count else points[np.arange(count) * len(points) // count]


class _Surface:
    """Thinned points, each with the covariance of the patch around it.

    Two scans hit different spots, so a point's partner may lie anywhere along that patch but not off it.
    """

    def __init__(self, points_m: np.ndarray) -> None:
        cells = np.floor(points_m / _CELL_M).astype(np.int64) @ [1, 2**20, 2**40]
        self.points_m = evenly(points_m[np.sort(np.unique(cells, return_index=True)[1])], _MOST_POINTS)
        self.tree, count = KDTree(self.points_m), min(_NEIGHBOURS, len(self.points_m))
        patches_m = self.points_m[self.tree.query(self.points_m, count)[1].reshape(-1, count)]
        patches_m -= patches_m.mean(1, keepdims=True)
        self.covariances = patches_m.swapaxes(1, 2) @ patches_m / count + _NOISE_M**2 * np.eye(3)


def _closest_points(source: _Surface, target: _Surface, prior: np.ndarray) -> Alignment:
    state = np.zeros(4)  # yaw, x, y, z
    for _ in range(_ROUNDS):
        motion = RigidMotion.from_yaw(state[0], state[1:])
        # Only points that are each other's nearest: that leaves out the sides that one view alone sees.
        ahead = target.tree.query(motion.apply(source.points_m))[1]
        back = source.tree.query(motion.inverse().apply(target.points_m))[1]
        i = np.flatnonzero(back[ahead] == np.arange(len(ahead)))
        u_m, v_m = source.points_m[i], target.points_m[ahead[i]]
        cu, cv = source.covariances[i], target.covariances[ahead[i]]
        check_spread(u_m, "matched")
        gaps = mahalanobis2(v_m - motion.apply(u_m), cv + motion.rotation @ cu @ motion.rotation.T)
        doubts = 1 + gaps[:, None, None] / _ROBUST_SCALE
        matched = u_m, v_m, doubts * cu, doubts * cv
        found = solve(*matched, motion.rotation, np.zeros(3), yaw_only=True)
        # The boxes hold whatever the points leave open, such as a slide along a flat side.
        information = block(found.information[0], _AXES) / _MATCHES_PER_INDEPENDENT_ONE
        spread = np.linalg.inv(information + np.linalg.inv(prior))
        measured = np.append(found.motions.yaw_rad, found.motions.translation_m)
        old, state = state, spread @ information @ measured
        if np.abs(state - old).max() < _SETTLED:
            break
    return _alignment(state, spread, Matches(*matched))


def _alignment(state: np.ndarray, spread: np.ndarray, matches: Matches | None) -> Alignment:
    return Alignment(RigidMotion.from_yaw(state[0], state[1:]), np.zeros(3), np.pad(spread, (2, 0)), matches)
