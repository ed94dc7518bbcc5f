"""Kalman filters for all tracks at once, in a frame that is fixed to the ground.

A track mixes three modes (interacting multiple models): it stands still, drives along its heading, or moves
freely. Each has the state (x, y, yaw, vx, vy). Where the sensor's motion is estimated, a state is Gaussian
*given* that motion, and `coupling` is how its mean shifts with an error in it. That keeps the work linear in
the number of tracks. Elevation and size have scalar filters of their own.
"""

import numpy as np

from reid_lightning.tracking.settings import TrackerSettings

STILL, DRIVING, FREE = range(3)
POSE = [0, 1, 6]  # the columns of a box that the filters measure
TRACK = np.dtype(
    [
        ("id", np.int64),
        ("category", np.int64),
        ("hits", np.int64),
        ("seen_s", float),
        ("score", float),  # the mean of its detections' scores
        ("facing", float),  # from -1 to 1: how its detections' headings agreed with the yaw of the state
        ("modes", float, 3),
        ("mean", float, (3, 5)),
        ("covariance", float, (3, 5, 5)),
        ("coupling", float, (3, 5, 3)),
        ("shape", float, 4),  # z, and the logarithms of length, width and height
        ("shape_variance", float, 4),
    ]
)
_RATE = np.zeros((3, 5, 5))  # the derivative of each mode's state
_RATE[1:, [0, 1], [3, 4]] = 1
_KEPT = np.stack([np.diag([1.0, 1, 1, 0, 0]), np.eye(5), np.eye(5)])
_SHAPE_SPREAD = np.array([1.0, 0.5, 0.5, 0.3])  # between different objects of a class
_SIZE_DRIFT = 0.02
_RUNNING_MPS = 2.0
_LANE_M = 2.5
_LANE_SPREAD = 0.3  # of the speeds within a lane, as a share of the usual speed
_TURNS_LESS_ABOVE_MPS = 8.0


def transposed(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(-1, -2)


def half_turns(angle_rad: np.ndarray) -> np.ndarray:
    """The same axes in [-pi/2, pi/2), since detectors confuse front and back."""
    return angle_rad - np.pi * np.rint(angle_rad / np.pi)


def state_of(tracks: np.ndarray) -> np.ndarray:
    """(T, 5): the mean over the modes."""
    return (tracks["modes"][:, None] @ tracks["mean"])[:, 0]


def boxes_of(tracks: np.ndarray) -> np.ndarray:
    state = state_of(tracks)
    yaw_rad = state[:, 2] + np.pi * (tracks["facing"] < 0)
    return np.column_stack([state[:, :2], tracks["shape"][:, 0], np.exp(tracks["shape"][:, 1:]), yaw_rad])


def _shapes(boxes: np.ndarray) -> np.ndarray:
    return np.concatenate([boxes[:, 2:3], np.log(boxes[:, 3:6])], axis=1)


def _axes(yaw_rad: np.ndarray) -> np.ndarray:
    """(..., 2, 2), whose columns point along and across."""
    axes = np.empty((*yaw_rad.shape, 2, 2))
    axes[..., 0, 0] = axes[..., 1, 1] = np.cos(yaw_rad)
    axes[..., 1, 0] = np.sin(yaw_rad)
    axes[..., 0, 1] = -axes[..., 1, 0]
    return axes


def _blend(length_m: np.ndarray, walker: float, vehicle: float) -> np.ndarray:
    return np.interp(length_m, (1.0, 2.5), (walker, vehicle))


def _in_lane(boxes: np.ndarray, axes: np.ndarray, tracks: np.ndarray) -> np.ndarray:
    """(N, T) from 0 to 1: how well each track lines up with each box, and is of its kind."""
    state = state_of(tracks)
    across_m = axes[..., 1] @ state[:, :2].T - (axes[..., 1] * boxes[:, :2]).sum(1, keepdims=True)
    turned_rad = half_turns(boxes[:, 6:] - state[:, 2])
    longer = np.log(boxes[:, 3:4]) - tracks["shape"][:, 1]
    return np.exp(-((across_m / _LANE_M) ** 2) - (turned_rad / 0.4) ** 2 - (longer / 0.6) ** 2)


class Motion:
    """The filters' equations, for arrays of `TRACK` records."""

    def __init__(self, settings: TrackerSettings) -> None:
        self.settings = s = settings
        self._shares = np.array([s.still_share, 1 - s.still_share - s.free_share, s.free_share])

    def start(self, boxes: np.ndarray, scores: np.ndarray, others: np.ndarray) -> np.ndarray:
        """A new track for each of the (N, 7) boxes. It probably moves as the `others` in its lane do."""
        s, tracks = self.settings, np.zeros(len(boxes), TRACK)
        tracks["modes"], tracks["facing"], tracks["shape"] = self._shares, 1, _shapes(boxes)
        tracks["score"] = scores
        tracks["shape_variance"] = self._shape_noise(tracks)
        tracks["mean"][..., :3] = boxes[:, None, POSE]
        noise, covariance = self.noise(tracks), tracks["covariance"]
        covariance[..., :3, :3] = noise[:, None]

        axes, speed = _axes(boxes[:, 6]), _blend(boxes[:, 3], s.walker_speed_mps, s.vehicle_speed_mps)
        others = others[others["hits"] > 1]
        votes = s.lane_weight * _in_lane(boxes, axes, others)[..., None] * others["modes"]  # (N, T, 3)
        modes = self._shares + votes.sum(1)
        tracks["modes"] = modes / modes.sum(1, keepdims=True)
        speeds = axes[..., 0] @ others["mean"][:, DRIVING, 3:].T
        own, shares = self._shares[DRIVING] / modes[:, DRIVING], votes[..., DRIVING] / modes[:, DRIVING, None]
        expected = own * s.forward_bias * speed + (shares * speeds).sum(1)
        variance = speed**2 * (own + _LANE_SPREAD**2) + (shares * (speeds - expected[:, None]) ** 2).sum(1)
        tracks["mean"][:, DRIVING, 3:] = expected[:, None] * axes[..., 0]
        tracks["coupling"][:, DRIVING, 3:] = np.tensordot(shares, others["coupling"][:, DRIVING, 3:], 1)
        across = s.heading_doubt * np.sqrt(noise[:, 2, 2] * (variance + expected**2))
        free = np.hypot([s.free_speed * speed, speed], _RUNNING_MPS)
        for mode, spread in (DRIVING, [np.sqrt(variance), across]), (FREE, free):
            scaled = axes * np.transpose(spread)[:, None]
            covariance[:, mode, 3:, 3:] = scaled @ transposed(scaled)
        return tracks

    def predict(self, tracks: np.ndarray, step_s: float) -> None:
        changed = -np.expm1(-self.settings.mode_changes_hz * step_s)
        flows = ((1 - changed) * np.eye(3) + changed * self._shares[:, None]) * tracks["modes"][:, None]
        tracks["modes"] = flows.sum(2)
        flows /= tracks["modes"][..., None]  # (T, to, from)
        mean = flows @ tracks["mean"]
        apart = tracks["mean"][:, None] - mean[:, :, None]
        covariance = (flows @ tracks["covariance"].reshape(-1, 3, 25)).reshape(-1, 3, 5, 5)
        covariance += transposed(apart * flows[..., None]) @ apart
        coupling = (flows @ tracks["coupling"].reshape(-1, 3, 15)).reshape(-1, 3, 5, 3)

        step, half_step = _KEPT + _RATE * step_s, _KEPT + _RATE * step_s / 2
        pushes = self._pushes(tracks, mean)
        # White noise integrated over the step: its effect from mid-step, plus the spread about that.
        noise = np.concatenate([half_step @ pushes, _RATE @ pushes * (step_s / 12**0.5)], axis=-1)
        tracks["mean"] = (step @ mean[..., None])[..., 0]
        tracks["covariance"] = step @ covariance @ transposed(step) + step_s * noise @ transposed(noise)
        tracks["coupling"] = step @ coupling
        tracks["shape_variance"] += step_s * np.square([self.settings.climb_m, *[_SIZE_DRIFT] * 3])

    def _pushes(self, tracks: np.ndarray, mean: np.ndarray) -> np.ndarray:
        """(T, 3, 5, 5): each column is an independent disturbance of a mode's state."""
        s, length_m = self.settings, np.exp(tracks["shape"][:, 1])
        acceleration = _blend(length_m, s.walker_acceleration_mps2, s.vehicle_acceleration_mps2)
        turn_rad = _blend(length_m, s.walker_turn_rad, s.vehicle_turn_rad)
        pushes = np.zeros((len(tracks), 3, 5, 5))
        pushes[..., 0, 0] = pushes[..., 1, 1] = s.drift_m
        pushes[:, STILL, 2, 2] = _blend(length_m, s.walker_turn_rad, 0.01)
        pushes[:, FREE, 2, 2] = 2 * turn_rad
        pushes[:, FREE, 3, 3] = pushes[:, FREE, 4, 4] = s.free_acceleration * acceleration
        _, _, yaw_rad, vx, vy = mean[:, DRIVING].T
        turn_rad /= np.sqrt(1 + (vx**2 + vy**2) / _TURNS_LESS_ABOVE_MPS**2)
        driving = pushes[:, DRIVING]
        driving[:, 2, 2], driving[:, 3, 2], driving[:, 4, 2] = turn_rad, -vy * turn_rad, vx * turn_rad
        driving[:, 3:, 3:] = _axes(yaw_rad) * acceleration[:, None, None]
        driving[:, 3:, 4] *= _blend(length_m, 0.7, 0.15)[:, None]
        return pushes

    def noise(self, tracks: np.ndarray) -> np.ndarray:
        """(T, 3, 3): the covariance of a detection's x, y and yaw."""
        s, footprint_m = self.settings, np.exp(tracks["shape"][:, 1:3])
        axes = _axes(state_of(tracks)[:, 2])
        axes *= (s.position_noise_m + s.position_noise_per_m * footprint_m)[:, None]
        noise = np.zeros((len(tracks), 3, 3))
        noise[:, :2, :2] = axes @ transposed(axes)
        noise[:, 2, 2] = _blend(footprint_m[:, 0], s.walker_yaw_noise_rad, s.vehicle_yaw_noise_rad) ** 2
        return noise * (1 + s.low_score_noise * (1 - tracks["score"][:, None, None])) ** 2

    def _shape_noise(self, tracks: np.ndarray) -> np.ndarray:
        s, noise, length_m = self.settings, np.empty((len(tracks), 4)), np.exp(tracks["shape"][:, 1])
        noise[:, 0], noise[:, 3] = s.elevation_noise_m, s.height_noise
        noise[:, 1] = noise[:, 2] = _blend(length_m, s.walker_footprint_noise, s.vehicle_footprint_noise)
        return noise**2

    def density(self, squared: np.ndarray, determinant: np.ndarray) -> np.ndarray:
        """Student's density in three dimensions, up to a constant, at a squared Mahalanobis distance."""
        tails = self.settings.tails
        return (1 + squared / tails) ** (-(tails + 3) / 2) / np.sqrt(determinant)

    def box_evidence(self, tracks: np.ndarray, boxes: np.ndarray, pairs: np.ndarray) -> np.ndarray:
        """(P,) evidence from elevation, size and facing for (P, 2) pairs of a track and a box."""
        s, (rows, columns) = self.settings, pairs.T
        variance = self._shape_noise(tracks) + tracks["shape_variance"]
        squared = (_shapes(boxes)[columns] - tracks["shape"][rows]) ** 2 / variance[rows]
        sharpness = np.log(_SHAPE_SPREAD**2 / variance).sum(1) / 2
        fit = sharpness[rows] - (s.tails + 1) / 2 * np.log1p(squared / s.tails).sum(1)
        facing = np.cos(boxes[columns, 6] - state_of(tracks)[rows, 2]) * tracks["facing"][rows]
        bonus = _blend(np.exp(tracks["shape"][rows, 1]), s.walker_bonus, 0)
        return bonus + s.size_weight * fit + s.flip_cost * np.minimum(facing, 0)

    def correct(self, tracks: np.ndarray, poses: np.ndarray, noise: np.ndarray) -> None:
        """Measure (T, 3) x, y and yaw, whose errors have the covariance (T, 3, 3)."""
        poses, yaw_rad = poses.copy(), state_of(tracks)[:, 2]
        poses[:, 2] = yaw_rad + half_turns(poses[:, 2] - yaw_rad)
        covariance = tracks["covariance"]
        surprise = (poses[:, None] - tracks["mean"][..., :3])[..., None]
        spread = covariance[..., :3, :3] + noise[:, None]
        precision = np.linalg.inv(spread)
        squared = (transposed(surprise) @ precision @ surprise)[..., 0, 0]
        modes = tracks["modes"] * self.density(squared, np.linalg.det(spread)) + 1e-300
        tracks["modes"] = modes / modes.sum(1, keepdims=True)
        gain = covariance[..., :3] @ precision
        tracks["mean"] += (gain @ surprise)[..., 0]
        tracks["coupling"] -= gain @ tracks["coupling"][..., :3, :]
        covariance = covariance - gain @ covariance[..., :3, :]
        tracks["covariance"] = (covariance + transposed(covariance)) / 2

    def correct_shape(self, tracks: np.ndarray, boxes: np.ndarray) -> None:
        variance = tracks["shape_variance"]
        gain = variance / (variance + self._shape_noise(tracks))
        tracks["shape"] += gain * (_shapes(boxes) - tracks["shape"])
        tracks["shape_variance"] *= 1 - gain
        agrees = np.sign(np.cos(boxes[:, 6] - state_of(tracks)[:, 2]))
        tracks["facing"] += (agrees - tracks["facing"]) / np.minimum(tracks["hits"] + 1, 5)
