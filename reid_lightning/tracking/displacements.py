"""How boxes shift between nearby frames, without tracking them, as evidence of the sensor's own motion.

A fixed sensor sees objects stand, walk, or drive forward along their heading. Any other displacement is
**induced** by the sensor's motion, and points against its direction of travel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from data_modules.geometry import wrap_angle
from reid_lightning.tracking.motion import half_turns

MIN_VOTE_COUNT = 8
_SHORT_STEP_S, _LONG_STEP_S, _MAX_STEP_S = 0.19, 0.95, 2.5
_MAX_FRAME_PAIRS, _MAX_BOXES = 100, 60
_CONFIDENT_SCORE = 0.5
_MIN_DISPLACEMENT_M, _MAX_WALKING_MPS, _MAX_WALKER_LENGTH_M = 0.8, 3.0, 1.5
_USUAL_SPEED_MPS = 15.0
_MAX_OVERTAKING_MPS, _MIN_ONCOMING_MPS = 6.0, 20.0  # relative to a sensor in traffic
_SIZE_NOISE, _YAW_NOISE_RAD, _NO_MATCH_LIKELIHOOD = 0.12, 0.2, 1e-3
_MAX_COURSE_ERROR_RAD = 0.6
_KERNEL_RAD, _AGREEMENT_RAD = 0.08, 0.25


class Detections(NamedTuple):
    """The N boxes of one frame, in the order of `Tracker.update`'s arguments."""

    timestamp_s: float
    boxes: np.ndarray  # (N, 7)
    categories: np.ndarray  # (N,)
    scores: np.ndarray  # (N,) from 0 to 1


@dataclass(frozen=True)
class Displacements:
    """The boxes of a scene that could be matched between frames. Each of the K induced shifts is a vote."""

    match_count: int
    moving_count: int
    passing_count: int  # vehicles that move as overtaking or oncoming ones do past a sensor driving along +x
    one_way_count: int  # vehicles that move along their length, forward or backward, in the modal direction
    vote_yaws_rad: np.ndarray  # (K,) the direction of travel that each implies
    vote_times_s: np.ndarray  # (K,)


def measure_displacements(frames: Sequence[Detections]) -> Displacements:
    """Short steps match more reliably. Slow motion shows only over long ones."""
    measured = _measure_at_step(frames, _SHORT_STEP_S)
    if measured.moving_count < MIN_VOTE_COUNT:
        return max(measured, _measure_at_step(frames, _LONG_STEP_S), key=lambda item: item.moving_count)
    return measured


def find_dominant_yaw(yaws_rad: np.ndarray) -> tuple[float, int]:
    """The mode of (K,) angles, by mean shift, and how many agree with it."""
    if not len(yaws_rad):
        return 0.0, 0

    def compute_weights(centres_rad: np.ndarray) -> np.ndarray:
        return np.exp((np.cos(yaws_rad - centres_rad) - 1) / _KERNEL_RAD**2)

    candidates_rad = yaws_rad[:: 1 + len(yaws_rad) // 100]
    mode_rad = candidates_rad[compute_weights(candidates_rad[:, None]).sum(1).argmax()]
    for _ in range(10):
        mode_rad = np.angle(compute_weights(mode_rad) @ np.exp(1j * yaws_rad))
    return float(mode_rad), int(np.count_nonzero(np.abs(wrap_angle(yaws_rad - mode_rad)) < _AGREEMENT_RAD))


def _measure_at_step(frames: Sequence[Detections], min_step_s: float) -> Displacements:
    times_s = np.array([frame.timestamp_s for frame in frames])
    later = np.searchsorted(times_s, times_s + min_step_s)
    steps_s = np.append(times_s, np.inf)[later] - times_s
    earlier = np.flatnonzero(steps_s <= _MAX_STEP_S)
    earlier = earlier[:: 1 + len(earlier) // _MAX_FRAME_PAIRS]
    matches = [_match_boxes(frames[index], frames[later[index]]) for index in earlier.tolist()]
    before, after = np.concatenate([np.empty((2, 0, 7)), *matches], axis=1)
    indices = np.repeat(earlier, np.array([match.shape[1] for match in matches], int))
    shifts_m = (after[:, :2] - before[:, :2]) @ np.array([1, 1j])
    is_moving = np.abs(shifts_m) > _MIN_DISPLACEMENT_M
    is_walking = np.abs(shifts_m) < _MAX_WALKING_MPS * steps_s[indices] + _MIN_DISPLACEMENT_M / 2
    is_walking &= before[:, 3] < _MAX_WALKER_LENGTH_M  # whose heading detectors often miss
    course_errors_rad = np.abs(wrap_angle(np.angle(shifts_m) - np.stack([before[:, 6], after[:, 6]])))
    is_forward = course_errors_rad.min(0) < _MAX_COURSE_ERROR_RAD  # by either box, since detectors flip some
    is_moving &= is_forward | ~is_walking
    is_induced = is_moving & ~is_forward
    vx_mps = shifts_m.real / steps_s[indices]
    is_driving = is_moving & (before[:, 3] >= _MAX_WALKER_LENGTH_M)
    is_driving &= np.abs(half_turns(course_errors_rad[0])) < _MAX_COURSE_ERROR_RAD
    is_passing = is_driving & is_forward & (np.abs(half_turns(np.angle(shifts_m))) < _MAX_COURSE_ERROR_RAD)
    is_passing &= np.where(vx_mps > 0, vx_mps < _MAX_OVERTAKING_MPS, -vx_mps > _MIN_ONCOMING_MPS)
    return Displacements(
        len(shifts_m),
        int(is_moving.sum()),
        int(is_passing.sum()),
        find_dominant_yaw(np.angle(shifts_m[is_driving]))[1],
        np.angle(-shifts_m[is_induced]),
        times_s[indices[is_induced]],
    )


def _select_confident(frame: Detections) -> tuple[np.ndarray, np.ndarray]:
    """Boxes and categories without likely false positives, which match each other at random."""
    rows = np.argsort(-frame.scores, kind="stable")[:_MAX_BOXES]
    rows = rows[frame.scores[rows] >= _CONFIDENT_SCORE * np.nanmax(frame.scores, initial=0)]
    return frame.boxes[rows], frame.categories[rows]


def _match_boxes(earlier: Detections, later: Detections) -> np.ndarray:
    """(2, K, 7) the pairs of boxes that are more alike than all their rival pairs together."""
    (a, a_categories), (b, b_categories) = _select_confident(earlier), _select_confident(later)
    distances_m = np.linalg.norm(a[:, None, :2] - b[:, :2], axis=2)
    squared = np.square(distances_m / (_USUAL_SPEED_MPS * (later.timestamp_s - earlier.timestamp_s)))
    squared += np.square(np.log(a[:, None, 3:6] / b[:, 3:6]) / _SIZE_NOISE).sum(2)
    squared += np.square(half_turns(a[:, None, 6] - b[:, 6]) / _YAW_NOISE_RAD)
    likelihoods = np.exp(-squared / 2) / (1 + distances_m) * (a_categories[:, None] == b_categories)
    rivals = likelihoods.sum(0) + likelihoods.sum(1, keepdims=True) - 2 * likelihoods + _NO_MATCH_LIKELIHOOD
    rows, columns = np.nonzero(likelihoods > rivals)
    return np.stack([a[rows], b[columns]])
