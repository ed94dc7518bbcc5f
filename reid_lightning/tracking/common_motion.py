"""The sensor's own motion, estimated from the objects where no poses are given.

Its velocity (forward, leftward, turning) is a Kalman state, and its pose is dead reckoning. Each likely pair
of a track and a detection proposes a velocity; the proposal that best explains the whole frame wins.
"""

import numpy as np

from data_modules.geometry import yaw_pose
from reid_lightning.tracking.motion import STILL, Motion, half_turns, state_of, transposed

_PROPOSALS = 16
_MOST_PAIRS = 300
_MOST_EVIDENCE = 100.0  # keeps the odds finite under any settings
_ROUNDS = 3
_REVERSING_MPS = 1.5  # any faster backwards is unlikely
_TURN_LASTS_S = 3.0
_SLIP_LASTS_S = 2.0


class CommonMotion:
    """Call `predict`, then `estimate` if there are pairs, then `settle`, once a frame."""

    def __init__(self, motion: Motion, forward_yaw_rad: float = 0.0) -> None:
        self._motion, s = motion, motion.settings
        self.forward_yaw_rad = forward_yaw_rad  # the direction of travel in the sensor's frame
        self.velocity = np.array([s.ego_speed_mps, 0, 0])
        self.covariance = np.diag([s.ego_speed_mps, s.ego_slip_mps, s.ego_turn_rad_s]) ** 2
        self._expected = self.velocity
        self._position, self._yaw_rad, self._step_s = 0j, 0.0, 0.0

    def predict(self, tracks: np.ndarray, step_s: float) -> None:
        s, self._step_s = self._motion.settings, step_s
        kept = np.exp(-step_s / np.array([np.inf, _SLIP_LASTS_S, _TURN_LASTS_S]))
        noise = np.square([s.ego_acceleration_mps2, s.ego_slip_mps, s.ego_turn_rad_s])
        noise *= [step_s, *(1 - kept[1:] ** 2)]
        before = self.covariance
        self.velocity = self._expected = kept * self.velocity
        self.covariance = kept[:, None] * before * kept + np.diag(noise)
        # What the new velocity does not tell of the old one becomes each track's own uncertainty.
        back = before * kept @ np.linalg.inv(self.covariance)
        coupling = tracks["coupling"]
        tracks["covariance"] += coupling @ (before - back @ self.covariance @ back.T) @ transposed(coupling)
        tracks["coupling"] = coupling @ back

    def _pose(self, velocity: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The position, as a complex number, and the yaw that (..., 3) velocities lead to."""
        moved = velocity * self._step_s
        heading_rad = self._yaw_rad + self.forward_yaw_rad + moved[..., 2] / 2
        shift = (moved[..., 0] + 1j * moved[..., 1]) * np.exp(1j * heading_rad)
        return self._position + shift, self._yaw_rad + moved[..., 2]

    def world_from_sensor(self) -> np.ndarray:
        position, yaw_rad = self._pose(self.velocity)
        return yaw_pose(np.array([position.real, position.imag, 0]), float(yaw_rad))

    def _slopes(self, places_m: np.ndarray) -> np.ndarray:
        """(..., 3, 3): how the world x, y and yaw of something seen at (..., 2) change with the velocity."""
        position, yaw_rad = self._pose(self.velocity)
        middle, heading = (
            (position + self._position) / 2,
            (yaw_rad + self._yaw_rad) / 2 + self.forward_yaw_rad,
        )
        slopes = np.zeros((*places_m.shape[:-1], 3, 3))
        cos, sin = np.cos(heading), np.sin(heading)
        slopes[...] = [[cos, -sin, middle.imag], [sin, cos, -middle.real], [0, 0, 1]]
        slopes[..., 0, 2] -= places_m[..., 1]
        slopes[..., 1, 2] += places_m[..., 0]
        return slopes * self._step_s

    def doubt(self, tracks: np.ndarray) -> np.ndarray:
        """(T, 3, 3, 3): the covariance that the unknown velocity adds to each mode's predicted detection."""
        slopes = self._slopes(tracks["mean"][..., :2]) - tracks["coupling"][..., :3, :]
        return slopes @ self.covariance @ transposed(slopes)

    def estimate(
        self, tracks: np.ndarray, spread: np.ndarray, poses: np.ndarray, pairs: np.ndarray, bias: np.ndarray
    ) -> bool:
        """Fit the velocity. Returns False, with nothing changed, if none explains the frame.

        Args:
            tracks: (T,) as predicted.
            spread: (T, 3, 3, 3) covariance of each mode's predicted detection, given the velocity.
            poses: (N, 3) x, y and yaw of the detections in the sensor's frame.
            pairs: (P, 2) a track and a detection, likeliest first.
            bias: (P,) each pair's evidence from all but its pose.
        """
        (rows, columns), tails = pairs[:_MOST_PAIRS].T, self._motion.settings.tails
        mean, coupling = tracks["mean"][rows, :, :3], tracks["coupling"][rows, :, :3]
        weight = tracks["modes"][rows] * np.exp(np.minimum(bias[:_MOST_PAIRS, None], _MOST_EVIDENCE))
        precision, determinant = np.linalg.inv(spread)[rows], np.linalg.det(spread)[rows]
        places, yaws_rad = poses[columns, 0] + 1j * poses[columns, 1], poses[columns, 2]
        by_track, by_detection = (1.0 * (side[:, None] == np.unique(side)) for side in (rows, columns))
        slopes = self._slopes(mean[..., :2]) - coupling
        pull = transposed(slopes) @ precision
        information, prior = pull @ slopes, np.linalg.inv(self.covariance)

        def surprise(velocities: np.ndarray) -> np.ndarray:
            """(P, 3, 3, H) for (H, 3) velocities."""
            position, yaw_rad = self._pose(velocities)
            seen = position + places[:, None] * np.exp(1j * yaw_rad)
            apart = np.stack([seen.real, seen.imag, yaws_rad[:, None] + yaw_rad], axis=1)[:, None]
            apart = apart - mean[..., None] - coupling @ (velocities - self._expected).T
            apart[:, :, 2] = half_turns(apart[:, :, 2])
            return apart

        first = np.arange(min(len(rows), _PROPOSALS))
        which = np.concatenate([first, first]), np.concatenate([0 * first + STILL, 0 * first + STILL + 1])
        alone = (pull @ surprise(self._expected[None]))[which]
        steps = np.linalg.solve(prior + information[which], alone)[..., 0]
        velocities = self._expected - np.concatenate([np.zeros((1, 3)), steps])
        for _ in range(_ROUNDS):
            apart, change = surprise(velocities), velocities - self._expected
            squared = (apart * (precision @ apart)).sum(2)
            odds = weight[..., None] * self._motion.density(squared, determinant[..., None])
            of_pair = odds.sum(1)
            of_track, of_detection = by_track.T @ of_pair, by_detection.T @ of_pair
            rivals = 1 + by_track @ of_track + by_detection @ of_detection - of_pair
            shares = odds / rivals[:, None] * (tails + 3) / (tails + squared)
            # A Student prior, so that a sharp turn or a wrong start can be overruled.
            strain = ((change @ prior) * change).sum(1)
            hold = np.minimum((tails + 3) / (tails + strain), 1)
            curvature = np.tensordot(shares, information, ((0, 1), (0, 1))) + hold[:, None, None] * prior
            slope = (shares[:, :, None] * (pull @ apart)).sum((0, 1)).T + hold[:, None] * (change @ prior)
            velocities = velocities - np.linalg.solve(curvature, slope[..., None])[..., 0]
        evidence = (np.log1p(of_track).sum(0) + np.log1p(of_detection).sum(0)) / 2
        evidence -= (tails + 3) / 2 * np.log1p(strain / tails)
        evidence += np.minimum(velocities[:, 0] + _REVERSING_MPS, 0)
        evidence -= np.log(np.linalg.det(curvature @ self.covariance) / hold**3) / 2
        if evidence[best := evidence.argmax()] <= 0:
            return False
        self.velocity, self.covariance = velocities[best], np.linalg.inv(curvature[best])
        tracks["mean"] += tracks["coupling"] @ (self.velocity - self._expected)
        return True

    def settle(self, tracks: np.ndarray) -> None:
        """Take the new pose as exact, so that its error passes to the tracks."""
        tracks["coupling"][..., :3, :] -= self._slopes(state_of(tracks)[:, None, :2])
        position, yaw_rad = self._pose(self.velocity)
        self._position, self._yaw_rad, self._step_s = complex(position), float(yaw_rad), 0.0
