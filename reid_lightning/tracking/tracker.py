"""An online 3D tracker: one frame of boxes in, one track id for each box out."""

import copy
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike
from scipy.optimize import linear_sum_assignment

from data_modules.errors import InputError
from data_modules.geometry import invert, transform_boxes, wrap_angle
from data_modules.validation.arrays import as_rows
from reid_lightning.tracking import frame_checks as checks
from reid_lightning.tracking.common_motion import CommonMotion
from reid_lightning.tracking.displacements import Detections
from reid_lightning.tracking.memory import Memory
from reid_lightning.tracking.motion import POSE, TRACK, Motion, boxes_of, half_turns, state_of, transposed
from reid_lightning.tracking.settings import TrackerSettings

if TYPE_CHECKING:
    from reid_lightning.matcher import Encodings, Matcher

_GATE = 6.0  # standard deviations
_LOWEST_SCORE = 0.05
_SHORT_S = 0.5
_STEADY_HITS = 5
_MAX_LONG_STEPS = 10
_YAW_CHECK_INTERVAL, _MAX_YAW_CHECK_FRAMES = 10, 30


@dataclass(frozen=True)
class Tracks:
    """The T living tracks at the latest frame, in order of id, and in the frame of that frame's boxes."""

    ids: np.ndarray  # (T,)
    categories: list[Hashable]
    boxes: np.ndarray  # (T, 7) filtered, or predicted for a track that was not seen
    velocities_mps: np.ndarray  # (T, 2) over the ground
    scores: np.ndarray  # (T,) the mean score of its detections
    hits: np.ndarray  # (T,) how many detections it has had
    unseen_s: np.ndarray  # (T,) since its latest detection


class Tracker:
    """Follows the objects of one scene. Make a new one for each scene.

    Args:
        matcher: Adds appearance to motion. Without one, the tracker goes by the boxes alone.
        moving_sensor: The boxes are in the frame of a sensor that moves, and there are no poses, so its
            motion is estimated. Otherwise boxes are in the world frame or a fixed sensor's, or have a pose.
        forward_yaw_rad: A moving sensor's direction of travel in its own frame: 0 for +x, pi / 2 for +y.
            By default +x, and `update` raises `InputError` once the boxes contradict that.
        settings: Noises and costs.
    """

    def __init__(
        self,
        matcher: "Matcher | None" = None,
        *,
        moving_sensor: bool = False,
        forward_yaw_rad: float | None = None,
        settings: TrackerSettings | None = None,
    ) -> None:
        if not (matcher is None or hasattr(matcher, "score_pairs")):
            raise InputError(f"The matcher is a {type(matcher).__name__}. Give `Matcher.load(checkpoint)`.")
        if not abs(forward_yaw_rad or 0) <= 2 * math.pi:
            raise InputError(f"`forward_yaw_rad` must be from -2 pi to 2 pi, got {forward_yaw_rad}.")
        if forward_yaw_rad and not moving_sensor:
            raise InputError("`forward_yaw_rad` has no effect without `moving_sensor=True`.")
        self.settings = settings or TrackerSettings()
        self.memory = None if matcher is None else Memory(matcher, self.settings)
        self.world_from_sensor = np.eye(4)  # of the latest frame, as given or estimated
        self.margins = np.empty(0)  # for each latest box, its track's lead in log odds; 0 for a new track
        self._motion = Motion(self.settings)
        self._common = CommonMotion(self._motion, forward_yaw_rad or 0.0) if moving_sensor else None
        self._checks_yaw = moving_sensor and forward_yaw_rad is None
        self._yaw_check_frames: list[Detections] = []
        self._box_count = self._invalid_box_count = 0
        self._tracks: np.ndarray = np.zeros(0, TRACK)
        self._categories: dict[Hashable, int] = {}
        self._time_s, self._started, self._has_poses = -math.inf, 0, False
        self._step_s, self._long_steps_left = math.inf, float(_MAX_LONG_STEPS)

    def update(
        self,
        timestamp_s: float,
        boxes: ArrayLike,
        categories: Sequence[Hashable] | None = None,
        *,
        scores: ArrayLike | None = None,
        encodings: "Encodings | None" = None,
        world_from_sensor: ArrayLike | None = None,
    ) -> np.ndarray:
        """Take one frame, and return (N,) track ids, which count up from 0. An error changes no state.

        Args:
            timestamp_s: Later than the previous frame's. Steps may be irregular.
            boxes: (N, 7) x, y, z of the centre, length, width, height and yaw. N may be 0. An isolated
                invalid box gets the id -1.
            categories: (N,) a track keeps to one. By default all boxes are of one class.
            scores: (N,) the detector's confidence, from 0 to 1.
            encodings: With a matcher: its `encode_frame(scan, boxes)`, or `encode(crops)`.
            world_from_sensor: (4, 4) pose, if `boxes` are not in the world frame already.
        """
        timestamp_s, boxes = (
            checks.checked_time(timestamp_s, self._time_s),
            as_rows(boxes, "boxes", (7,), float),
        )
        is_valid = checks.select_trackable_boxes(boxes, self._invalid_box_count, self._box_count)
        scores = checks.checked_scores(scores, len(boxes))
        names = checks.checked_categories(categories, len(boxes))
        pose = self._check_frame(len(boxes), encodings, world_from_sensor)
        # An update rebinds attributes, and mutates only these two objects, so shallow copies restore all.
        state = vars(self) | {"_common": copy.copy(self._common), "_categories": dict(self._categories)}
        try:
            self._check_clock(timestamp_s)
            if not self._started:
                self._has_poses = world_from_sensor is not None
            self._box_count += len(boxes)
            self._invalid_box_count += int(np.count_nonzero(~is_valid))
            kinds = np.array(
                [self._categories.setdefault(name, len(self._categories)) for name in names], int
            )
            frame = Detections(timestamp_s, boxes[is_valid], kinds[is_valid], scores[is_valid])
            if self._checks_yaw:
                self._check_forward_yaw(frame)
            valid_encodings = encodings if encodings is None or is_valid.all() else encodings[is_valid]
            ids, margins = np.full(len(boxes), -1), np.zeros(len(boxes))
            ids[is_valid] = self._advance(frame, valid_encodings, pose)
            margins[is_valid], self.margins = self.margins, margins
            if self.memory and encodings is not None:
                self.memory.add(ids, encodings, timestamp_s, self._tracks["id"])
            return ids
        except BaseException:
            vars(self).update(state)
            raise

    def _advance(self, frame: Detections, encodings: "Encodings | None", pose: np.ndarray) -> np.ndarray:
        timestamp_s, boxes, kinds, scores = frame
        tracks = self._tracks[timestamp_s - self._tracks["seen_s"] <= self.settings.max_gap_s]
        if self._started:
            step_s = min(timestamp_s - self._time_s, self.settings.max_gap_s)
            if self._common:
                self._common.predict(tracks, step_s)
            self._motion.predict(tracks, step_s)
        self.world_from_sensor = self._common.world_from_sensor() if self._common else pose
        rows, columns = self._assign(tracks, timestamp_s, boxes, kinds, encodings)
        if self._common:
            self._common.settle(tracks)

        boxes = transform_boxes(self.world_from_sensor, boxes)
        seen = tracks[rows]
        self._motion.correct(seen, boxes[columns][:, POSE], self._motion.noise(seen))
        self._motion.correct_shape(seen, boxes[columns])
        tracks[rows] = seen
        places = np.full(len(boxes), -1)
        places[columns] = rows
        if (new := np.flatnonzero(places < 0)).size:
            born = self._motion.start(boxes[new], scores[new], tracks)
            born["id"], born["category"] = self._started + np.arange(len(new)), kinds[new]
            places[new] = len(tracks) + np.arange(len(new))
            tracks = np.concatenate([tracks, born], dtype=TRACK)
        tracks["hits"][places] += 1
        tracks["score"][places] += (scores - tracks["score"][places]) / tracks["hits"][places]
        tracks["seen_s"][places] = timestamp_s
        self._tracks, self._time_s, self._started = tracks, timestamp_s, self._started + len(new)
        return tracks["id"][places]

    def tracks(self) -> Tracks:
        tracks, sensor_from_world = self._tracks, invert(self.world_from_sensor)
        names, boxes = list(self._categories), transform_boxes(sensor_from_world, boxes_of(tracks))
        boxes[:, 6] = wrap_angle(boxes[:, 6])
        return Tracks(
            tracks["id"].copy(),
            [names[kind] for kind in tracks["category"]],
            boxes,
            state_of(tracks)[:, 3:] @ sensor_from_world[:2, :2].T,
            tracks["score"].copy(),
            tracks["hits"].copy(),
            self._time_s - tracks["seen_s"],
        )

    def measure(self, ids: ArrayLike, places_m: ArrayLike, covariances_m2: ArrayLike) -> None:
        """Correct tracks that the latest frame did not detect, from another sensor. They still age.

        Args:
            ids: (K,) living tracks.
            places_m: (K, 2) x and y, in the frame of the latest boxes.
            covariances_m2: (K, 2, 2) of their errors. A camera's is long along the line of sight.
        """
        ids = np.ravel(ids)
        places_m, covariances_m2 = checks.checked_measurements(places_m, covariances_m2, len(ids))
        if not np.isin(ids, self._tracks["id"]).all():
            raise InputError("A measured track is not alive. Take the ids from `tracks()`.")
        if len(np.unique(ids)) < len(ids):
            raise InputError("`ids` lists a track twice. Call `measure` once for each measurement of it.")
        rows, rotation = np.searchsorted(self._tracks["id"], ids), self.world_from_sensor[:2, :2]
        tracks = self._tracks[rows]
        poses, noise = state_of(tracks)[:, :3], np.tile(np.eye(3) * 1e6, (len(ids), 1, 1))  # yaw is unknown
        poses[:, :2] = places_m @ rotation.T + self.world_from_sensor[:2, 3]
        noise[:, :2, :2] = rotation @ covariances_m2 @ rotation.T
        self._motion.correct(tracks, poses, noise)
        self._tracks[rows] = tracks

    def _assign(
        self,
        tracks: np.ndarray,
        time_s: float,
        boxes: np.ndarray,
        kinds: np.ndarray,
        encodings: "Encodings | None",
    ) -> tuple[np.ndarray, np.ndarray]:
        """Matched rows of `tracks` and of `boxes`. Evidence is the log odds against a new object."""
        s, world_boxes = self.settings, transform_boxes(self.world_from_sensor, boxes)
        spread = tracks["covariance"][..., :3, :3] + self._motion.noise(tracks)[:, None]
        wide = spread + self._common.doubt(tracks) if self._common else spread
        pairs = _nearby(tracks, wide, world_boxes, kinds)
        unseen_s = self._time_s - tracks["seen_s"]
        standing = s.match_bonus - s.miss_cost * (unseen_s > 0) - s.gap_cost * np.log1p(unseen_s)
        standing += s.score_weight * np.log(np.maximum(tracks["score"], _LOWEST_SCORE))
        # The shorter the time, the fewer new objects can have come where this one was.
        standing += np.log(np.clip(_SHORT_S / (time_s - tracks["seen_s"]), 1, 10))
        standing -= s.newcomer_cost / tracks["hits"]
        bias = standing[pairs[:, 0]] + self._motion.box_evidence(tracks, world_boxes, pairs)
        evidence = bias + self._pose_evidence(tracks, wide, world_boxes, pairs)

        possible = evidence > -s.appearance_limit
        pairs, bias, evidence = pairs[possible], bias[possible], evidence[possible]
        if self.memory and encodings is not None and len(pairs):
            open_ = np.flatnonzero(~self._settled(tracks, pairs, evidence))
            looks = self.memory.evidence(tracks["id"][pairs[open_, 0]], encodings, pairs[open_, 1])
            bias[open_] += looks
            evidence[open_] += looks
        if self._common and len(pairs):
            order = np.argsort(-evidence, kind="stable")
            if self._common.estimate(tracks, spread, boxes[:, POSE], pairs[order], bias[order]):
                self.world_from_sensor = self._common.world_from_sensor()
                world_boxes = transform_boxes(self.world_from_sensor, boxes)
                wide = spread + self._common.doubt(tracks)
                evidence = bias + self._pose_evidence(tracks, wide, world_boxes, pairs)

        gains = np.zeros((len(tracks), len(boxes)))
        gains[pairs[:, 0], pairs[:, 1]] = np.maximum(evidence, 0)
        rows, columns = linear_sum_assignment(gains, maximize=True)
        chosen = gains[rows, columns]
        rows, columns, chosen = rows[chosen > 0], columns[chosen > 0], chosen[chosen > 0]
        gains[rows, columns] = 0
        self.margins = np.zeros(len(boxes))
        self.margins[columns] = chosen - np.maximum(
            gains.max(1, initial=0)[rows], gains.max(0, initial=0)[columns]
        )
        return rows, columns

    def _settled(self, tracks: np.ndarray, pairs: np.ndarray, evidence: np.ndarray) -> np.ndarray:
        """(P,) where motion leaves no doubt: a pair with no rival that is clear or extends a steady track."""
        rows, columns = pairs.T
        alone = (np.bincount(rows)[rows] == 1) & (np.bincount(columns)[columns] == 1)
        steady = (tracks["hits"][rows] >= _STEADY_HITS) & (tracks["seen_s"][rows] == self._time_s)
        return alone & (evidence > np.where(steady, 0, self.settings.appearance_limit))

    def _pose_evidence(
        self, tracks: np.ndarray, spread: np.ndarray, boxes: np.ndarray, pairs: np.ndarray
    ) -> np.ndarray:
        rows, columns = pairs.T
        apart = (boxes[:, None, POSE][columns] - tracks["mean"][rows, :, :3])[..., None]
        apart[:, :, 2] = half_turns(apart[:, :, 2])
        squared = (transposed(apart) @ np.linalg.inv(spread)[rows] @ apart)[..., 0, 0]
        density = self._motion.density(squared, np.linalg.det(spread)[rows])
        return np.log((tracks["modes"][rows] * density).sum(1) + 1e-300)

    def _check_clock(self, timestamp_s: float) -> None:
        """Refuse a clock under which every box would start a track, as one that counts milliseconds does."""
        previous_step_s, self._step_s = self._step_s, timestamp_s - self._time_s
        if self._step_s <= self.settings.max_gap_s:
            self._long_steps_left = math.inf
        elif len(self._tracks):
            self._long_steps_left -= 1
        # A rejected frame makes the next step longer. That one passes, so the tracker never locks.
        if self._long_steps_left <= 0 and self._step_s <= previous_step_s:
            raise InputError(
                f"Every step so far is over max_gap_s ({self.settings.max_gap_s:g}), so no track can go on. "
                "Give times in seconds, or raise max_gap_s."
            )

    def _check_forward_yaw(self, frame: Detections) -> None:
        """Compare the default of +x with the latest frames, until they confirm it."""
        from reid_lightning.tracking.sensor_motion import confirm_forward_is_x  # it imports this module

        frames = [*self._yaw_check_frames, frame]
        if len(frames) % _YAW_CHECK_INTERVAL == 0:
            self._checks_yaw = not confirm_forward_is_x(frames)
        self._yaw_check_frames = frames if self._checks_yaw and len(frames) < _MAX_YAW_CHECK_FRAMES else []

    def _check_frame(
        self, count: int, encodings: "Encodings | None", world_from_sensor: ArrayLike | None
    ) -> np.ndarray:
        """Refuse a frame that does not suit this tracker. Returns its pose."""
        if count and (encodings is None) != (self.memory is None):
            raise InputError("Give both a matcher to the Tracker and `encodings` to each frame, or neither.")
        if encodings is not None and len(encodings) != count:
            raise InputError(
                f"There are {count} boxes and {len(encodings)} encodings. Give one for each box."
            )
        if count and self._started and self._has_poses != (world_from_sensor is not None):
            raise InputError("Some frames have world_from_sensor and some do not. Give it for all or none.")
        if world_from_sensor is None:
            return np.eye(4)
        if self._common:
            raise InputError("With poses there is no motion to estimate. Leave out `moving_sensor`.")
        return checks.checked_pose(world_from_sensor)


def _nearby(tracks: np.ndarray, spread: np.ndarray, boxes: np.ndarray, kinds: np.ndarray) -> np.ndarray:
    """(P, 2) tracks and boxes of one class within a circle that holds the gate of each likely mode."""
    centres_m = state_of(tracks)[:, None, :2]
    reach_m = _GATE * np.sqrt(spread[..., 0, 0] + spread[..., 1, 1])
    reach_m += np.linalg.norm(tracks["mean"][..., :2] - centres_m, axis=2)
    squared_m2 = (boxes[:, 0] - centres_m[..., 0]) ** 2 + (boxes[:, 1] - centres_m[..., 1]) ** 2
    return np.argwhere((squared_m2 < reach_m.max(1)[:, None] ** 2) & (tracks["category"][:, None] == kinds))
