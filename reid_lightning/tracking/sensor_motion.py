"""Deciding for scenes without poses whether the sensor moves, and in which direction of its own frame.

Displacements propose an answer from all scenes together, since those usually share one sensor. An answer
other than "forward along +x" must also make the tracker explain a sample of frames better.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from data_modules.errors import InputError
from data_modules.sources.splitting import listing
from reid_lightning.tracking.displacements import (
    MIN_VOTE_COUNT,
    Detections,
    Displacements,
    find_dominant_yaw,
    measure_displacements,
)
from reid_lightning.tracking.settings import TrackerSettings
from reid_lightning.tracking.tracker import Tracker

if TYPE_CHECKING:
    from reid_lightning.matcher import Matcher

logger = logging.getLogger(__name__)

_SENSOR_RANGE_M = 300.0
# Shares of the moving boxes that vote for one direction of travel.
_MAX_FIXED_SHARE, _MIN_MOVING_SHARE = 0.04, 0.15
_MAX_PASSING_SHARE = 0.25  # of the moving boxes, for a sensor to count as fixed
_MIN_ONE_WAY_SHARE = 0.95
_MIN_COUNT_TO_DIFFER = 50  # moving boxes, for a scene to be fixed among scenes of a moving sensor
_SNAP_RAD, _MAX_SHARED_YAW_ERROR_RAD = 0.04, 0.2
_MAX_DEFAULT_YAW_ERROR_RAD = 0.5  # a few frames of a turn can be this far off
_SAMPLE_SCENES, _SAMPLE_FRAMES = 3, 40
_MIN_GAIN, _MIN_RELATIVE_GAIN = 5.0, 0.02  # of the summed log odds
_MIN_MOVING_LOG_ODDS_RATIO = 1.2  # a moving sensor also explains a fixed one's frames, a few percent better
_AMBIGUOUS_MOTION_MESSAGE = (
    "The boxes do not show whether the sensor moves, and the velocities depend on it. Set "
    "`--frame world` for a fixed sensor or world coordinates, or `--frame sensor` for a moving one."
)


@dataclass(frozen=True)
class SensorMotion:
    """`Tracker`'s arguments `moving_sensor` and `forward_yaw_rad`."""

    is_moving: bool
    forward_yaw_rad: float = 0.0

    def make_tracker(
        self, matcher: "Matcher | None" = None, settings: TrackerSettings | None = None
    ) -> Tracker:
        return Tracker(
            matcher, moving_sensor=self.is_moving, forward_yaw_rad=self.forward_yaw_rad, settings=settings
        )

    def describe(self) -> str:
        if not self.is_moving:
            return "in the world frame or a fixed sensor's"
        return f"in a moving sensor's frame, with forward at a yaw of {self.forward_yaw_rad:.2f} rad"


FIXED, ALONG_X = SensorMotion(False), SensorMotion(True)


def is_near_origin(boxes: np.ndarray) -> bool:
    """Whether most of (N, 7) boxes are within a sensor's range of the origin."""
    return not len(boxes) or bool(np.median(np.hypot(boxes[:, 0], boxes[:, 1])) < _SENSOR_RANGE_M)


def infer_sensor_motion(
    scenes: Mapping[str, Sequence[Detections]],
    moving_sensor: bool | None = None,
    forward_yaw_rad: float | None = None,
    *,
    needs_velocities: bool = False,
) -> dict[str, SensorMotion]:
    """Each scene's sensor motion. What is inferred is logged.

    Args:
        scenes: Frames in time order. A scene with none is known to be in the world frame.
        moving_sensor: From `--frame`; None infers it.
        forward_yaw_rad: From `--forward-yaw-rad`; None infers it.
        needs_velocities: Raise `InputError` where it is ambiguous whether the sensor moves. Otherwise it is
            taken to move, which gives the right ids in both cases.
    """
    if forward_yaw_rad is not None or moving_sensor is False:
        given = FIXED if forward_yaw_rad is None else SensorMotion(True, forward_yaw_rad)
        return dict.fromkeys(scenes, given)
    measured = {
        name: measure_displacements(frames)
        for name, frames in scenes.items()
        if frames and (moving_sensor or is_near_origin(np.concatenate([frame.boxes for frame in frames])))
    }
    motions = dict.fromkeys(scenes, FIXED)
    if measured:
        shared = _infer_shared_motion(scenes, measured, moving_sensor is None, needs_velocities)
        for name, displacements in measured.items():
            may_be_fixed = moving_sensor is None and needs_velocities
            motions[name] = _infer_scene_motion(scenes[name], displacements, shared, may_be_fixed)
    for motion in dict.fromkeys(motions.values()):
        names = [name for name in motions if motions[name] == motion]
        option = "`--frame` and `--forward-yaw-rad` override" if motion.is_moving else "`--frame` overrides"
        subset = f" ({listing(names)})" if len(names) < len(motions) / 2 else ""
        logger.info(f"{len(names)} scene(s){subset} are taken to be {motion.describe()}. {option} this.")
    return motions


def confirm_forward_is_x(frames: Sequence[Detections]) -> bool:
    """Whether a moving sensor's frames show that it travels along +x. False if they are inconclusive.

    Raises:
        InputError: They show another direction.
    """
    measured = measure_displacements(frames)
    yaw_rad, vote_count = find_dominant_yaw(measured.vote_yaws_rad)
    if abs(yaw_rad) < _MAX_DEFAULT_YAW_ERROR_RAD:
        return vote_count >= MIN_VOTE_COUNT
    if _infer_scene_motion(frames, measured, ALONG_X, may_be_fixed=False) != ALONG_X:
        raise InputError(
            "The boxes show that the sensor does not travel along its +x axis. Give `Tracker` the direction "
            "of travel as `forward_yaw_rad`: 0 for +x, 1.571 for +y, 3.142 for -x."
        )
    return False


def _infer_shared_motion(
    scenes: Mapping[str, Sequence[Detections]],
    measured: Mapping[str, Displacements],
    may_be_fixed: bool,
    needs_velocities: bool,
) -> SensorMotion:
    vote_counts = {name: find_dominant_yaw(item.vote_yaws_rad)[1] for name, item in measured.items()}
    vote_count = sum(vote_counts.values())
    moving_count = sum(item.moving_count for item in measured.values())
    match_count = sum(item.match_count for item in measured.values())
    one_way_count = sum(item.one_way_count for item in measured.values())
    # A moving sensor is the safe guess for ids, but it would add its expected speed to the velocities.
    has_matches = match_count >= (1 if needs_velocities else MIN_VOTE_COUNT)
    if may_be_fixed and has_matches and vote_count <= _MAX_FIXED_SHARE * moving_count:
        passing_count = sum(item.passing_count for item in measured.values())
        is_in_traffic = passing_count > max(MIN_VOTE_COUNT, _MAX_PASSING_SHARE * moving_count)
        if needs_velocities and is_in_traffic and one_way_count < _MIN_ONE_WAY_SHARE * moving_count:
            raise InputError(_AMBIGUOUS_MOTION_MESSAGE)
        return FIXED
    # Parked cars alone, or one-way traffic whose yaws do not distinguish front from rear.
    is_one_way = one_way_count > max(MIN_VOTE_COUNT, _MIN_ONE_WAY_SHARE * match_count)
    if may_be_fixed and needs_velocities and is_one_way:
        raise InputError(_AMBIGUOUS_MOTION_MESSAGE)
    is_weak = may_be_fixed and vote_count < max(
        _MIN_MOVING_SHARE * moving_count, min(MIN_VOTE_COUNT, moving_count / 2)
    )
    if moving_count < MIN_VOTE_COUNT and not (is_weak and needs_velocities):
        return ALONG_X  # too little evidence to depart from the convention
    proposed = _propose_motion(np.concatenate([item.vote_yaws_rad for item in measured.values()]))
    if proposed == ALONG_X and not is_weak:
        return ALONG_X
    names = sorted(measured, key=vote_counts.__getitem__, reverse=True)[:_SAMPLE_SCENES]
    samples = [_select_sample(scenes[name], measured[name]) for name in names]
    motion = _select_best([ALONG_X, proposed, *[FIXED] * may_be_fixed], samples)
    if is_weak and needs_velocities and motion.is_moving:
        moving, fixed = (sum(_sum_log_odds(item, sample) for sample in samples) for item in (motion, FIXED))
        if moving < _MIN_MOVING_LOG_ODDS_RATIO * fixed + _MIN_GAIN:
            raise InputError(_AMBIGUOUS_MOTION_MESSAGE)
    return motion


def _infer_scene_motion(
    frames: Sequence[Detections], measured: Displacements, shared: SensorMotion, may_be_fixed: bool
) -> SensorMotion:
    """`shared`, unless this scene clearly has another sensor."""
    yaw_rad, vote_count = find_dominant_yaw(measured.vote_yaws_rad)
    if (
        may_be_fixed
        and vote_count == 0
        and measured.moving_count - measured.passing_count >= _MIN_COUNT_TO_DIFFER
    ):
        return FIXED
    agrees = (
        shared.is_moving
        and abs(math.remainder(yaw_rad - shared.forward_yaw_rad, math.tau)) < _MAX_SHARED_YAW_ERROR_RAD
    )
    if agrees or vote_count < max(MIN_VOTE_COUNT, _MIN_MOVING_SHARE * measured.moving_count):
        return shared
    return _select_best([shared, _propose_motion(measured.vote_yaws_rad)], [_select_sample(frames, measured)])


def _propose_motion(vote_yaws_rad: np.ndarray) -> SensorMotion:
    """Along the dominant vote, or the nearest axis if that is within the estimate's error."""
    yaw_rad, vote_count = find_dominant_yaw(vote_yaws_rad)
    axis_rad = round(yaw_rad / (np.pi / 2)) * np.pi / 2
    is_on_axis = abs(yaw_rad - axis_rad) < _SNAP_RAD + 0.3 / np.sqrt(max(vote_count, 1))
    return SensorMotion(True, axis_rad if is_on_axis else yaw_rad)


def _select_sample(frames: Sequence[Detections], measured: Displacements) -> Sequence[Detections]:
    """Consecutive frames around the middle vote, where the sensor is likeliest to be moving."""
    if not len(measured.vote_times_s):
        return frames[:_SAMPLE_FRAMES]
    time_s = measured.vote_times_s[len(measured.vote_times_s) // 2]
    start = max(sum(frame.timestamp_s < time_s for frame in frames) - _SAMPLE_FRAMES // 2, 0)
    return frames[start : start + _SAMPLE_FRAMES]


def _select_best(candidates: list[SensorMotion], samples: list[Sequence[Detections]]) -> SensorMotion:
    """The first candidate, unless another gives the tracker's assignments clearly higher log odds."""
    candidates = list(dict.fromkeys(candidates))
    log_odds = np.array([sum(_sum_log_odds(motion, sample) for sample in samples) for motion in candidates])
    log_odds[0] += _MIN_GAIN + _MIN_RELATIVE_GAIN * log_odds[0]
    return candidates[log_odds.argmax()]


def _sum_log_odds(motion: SensorMotion, frames: Sequence[Detections]) -> float:
    tracker, total = motion.make_tracker(), 0.0
    for frame in frames:
        tracker.update(frame.timestamp_s, frame.boxes, frame.categories.tolist(), scores=frame.scores)
        total += tracker.margins.sum()
    return total
