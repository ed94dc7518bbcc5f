"""A winding street: who is on it, and where everyone is at a given time.

Things are placed by their distance along the centre line and their offset to its left. Each of the two is
a steady drift plus a sine wave, so a pose at any time needs no stepping.
"""

from dataclasses import dataclass

import numpy as np
from numpy.random import Generator

from data_modules.geometry import invert, transform_boxes, wrap_angle, yaw_pose
from data_modules.simulator.objects import DESIGNS
from data_modules.simulator.parts import PART, Model

SIGHT_M = 60.0
_LANE_M = 3.4
_TRAFFIC = {"car": 0.76, "truck": 0.1, "bus": 0.06, "motorcycle": 0.08}
_PARKED = {"car": 0.94, "truck": 0.06}
_FURNITURE = {"pole": 0.5, "hedge": 0.3, "cabinet": 0.2}
_STILL = (0.0, 0.0, 0.0)
_STRIDE_M = 1.4

Wave = tuple[float, float, float]  # amplitude in metres, radians a second, phase


@dataclass(frozen=True)
class Snapshot:
    """The K things in sight at one moment, in the ego frame, whose origin is on the ground."""

    world_from_ego: np.ndarray
    things: np.ndarray  # (K,) the street's numbers for them
    kinds: list[str]
    boxes: np.ndarray  # (K, 7)
    strides: np.ndarray  # (K,) from -1 to 1
    parts: np.ndarray  # (P,) `PART`, grouped by owner
    owners: np.ndarray  # (P,) index into K


class Street:
    """Traffic, parked cars, cyclists, pedestrians and clutter along all that the ego vehicle will pass."""

    def __init__(self, rng: Generator, duration_s: float, crowding: float) -> None:
        self._rng, self._duration_s = rng, duration_s
        self._ego_speed = rng.uniform(2, 9)
        self._kinds: list[str] = []
        self._models: list[np.ndarray] = []
        self._rows: list[list[float]] = []  # each thing's motion, as `_locate` reads it, then its size

        surge = self._surge(self._ego_speed)
        self._ego_motion = np.array([[0, self._ego_speed, *surge, -_LANE_M / 2, *self._wave(0.3, 0.5), 0]])
        self._fill(_TRAFFIC, -_LANE_M / 2, 32 / crowding, self._ego_speed, surge, clear_m=5)
        for side in (-1, 1):  # the right, where traffic runs with the ego vehicle, then the left
            self._fill_side(side, crowding)
        self._motions, self._sizes = np.hsplit(np.array(self._rows), [self._ego_motion.shape[1]])

        reach_m = 2 * SIGHT_M + 25 * duration_s
        self._along_m = np.arange(-reach_m, reach_m, 0.25)
        bends = rng.uniform(0.1, 0.5) * np.sin(self._along_m / rng.uniform(35, 70) + rng.uniform(0, 7))
        self._headings = rng.uniform(-np.pi, np.pi) + bends
        self._line = np.cumsum(0.25 * np.exp(1j * self._headings)) + complex(*rng.uniform(-500, 500, 2))

    def _wave(self, most_m: float, fastest: float) -> Wave:
        u = self._rng.uniform
        return u(0, most_m), u(fastest / 3, fastest), u(0, 2 * np.pi)

    def _surge(self, speed: float) -> Wave:
        """Speeding up and slowing down, but never reversing."""
        return self._wave(abs(speed), 0.6)

    def _fill_side(self, side: int, crowding: float) -> None:
        u = self._rng.uniform
        edge_m = _LANE_M * (side < 0)
        for _ in range(self._rng.integers(2) + (side > 0)):
            speed = -side * u(2, 11)
            self._fill(_TRAFFIC, side * (edge_m + _LANE_M / 2), 38 / crowding, speed, self._surge(speed))
            edge_m += _LANE_M
        speed = -side * u(2.5, 6)
        self._fill({"bicycle": 1}, side * (edge_m + 0.7), 45 / crowding, speed, self._surge(speed))
        turn_rad = float(self._rng.choice([0, 0.9, np.pi / 2], p=[0.6, 0.2, 0.2]))
        bay_m = 5.6 if turn_rad else 2.6
        parked = {"car": 1.0} if turn_rad else _PARKED
        self._fill(parked, side * (edge_m + 1.4 + bay_m / 2), u(6, 22) / crowding, turn_rad=turn_rad)
        edge_m += 1.4 + bay_m
        self._fill({"pole": 1}, side * (edge_m + 0.3), 20)
        for offset_m, speed in ((1.4, 1.3), (2.4, -1.3), (3.6, 0)):
            self._fill({"pedestrian": 1}, side * (edge_m + offset_m), (32 if speed else 70) / crowding, speed)
        self._fill(_FURNITURE, side * (edge_m + 5.2), 7)
        self._fill({"building": 1}, side * (edge_m + u(9, 14)), 6)

    def _fill(
        self,
        mix: dict[str, float],
        offset_m: float,
        gap_m: float,
        speed: float = 0,
        surge: Wave = _STILL,
        turn_rad: float = 0,
        clear_m: float = 0,
    ) -> None:
        """Line things up with random gaps of about `gap_m`, none within `clear_m` of the ego vehicle."""
        rng = self._rng
        gain_m = (self._ego_speed - speed) * self._duration_s
        along_m = min(gain_m, 0) - SIGHT_M
        while (along_m := along_m + rng.exponential(gap_m) + 0.8) < max(gain_m, 0) + SIGHT_M:
            kind = str(rng.choice(list(mix), p=list(mix.values())))
            DESIGNS[kind](model := Model(), rng)
            parts, size_m = model.finish()
            room_m = min(size_m[0], size_m[1] / np.sin(turn_rad)) if turn_rad else size_m[0]
            room_m += 0.3 * abs(speed)
            centre_m, along_m = along_m + room_m / 2, along_m + room_m
            if abs(centre_m) < clear_m + room_m / 2 and clear_m:
                continue
            if kind == "pedestrian":
                own_speed = speed * rng.uniform(0.6, 1.3)
                along = (centre_m, own_speed, *self._surge(own_speed))
                across = (offset_m, *(self._wave(0.7, 0.9) if speed else _STILL))
                facing_rad = rng.uniform(-np.pi, np.pi)
            else:  # a lane shares one speed, so that nobody drives into anybody
                along = (centre_m, speed, *surge)
                across = (offset_m + rng.uniform(-0.2, 0.2), *(self._wave(0.2, 0.6) if speed else _STILL))
                facing_rad = turn_rad + rng.normal(0, 0.03) + np.pi * rng.integers(2)
            margin_m = rng.uniform(0.02, 0.14, 3) * [1, 1, 0.5]  # labelled boxes are a little loose
            self._rows.append([*along, *across, facing_rad, *(size_m + margin_m)])
            self._kinds.append(kind)
            self._models.append(parts)

    def _locate(self, motions: np.ndarray, time_s: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """World positions as complex numbers, yaws, and distances travelled."""
        start, speed, surge, rate, phase, offset, sway, sway_rate, sway_phase, facing = motions.T
        travelled = speed * time_s + surge * np.sin(rate * time_s + phase)
        across = offset + sway * np.sin(sway_rate * time_s + sway_phase)
        forward = speed + surge * rate * np.cos(rate * time_s + phase)
        sideways = sway * sway_rate * np.cos(sway_rate * time_s + sway_phase)
        road = np.interp(start + travelled, self._along_m, self._headings)
        position = np.interp(start + travelled, self._along_m, self._line) + 1j * across * np.exp(1j * road)
        return position, wrap_angle(road + np.where(speed, np.arctan2(sideways, forward), facing)), travelled

    def at(self, time_s: float) -> Snapshot:
        (ego,), (ego_yaw,), _ = self._locate(self._ego_motion, time_s)
        world_from_ego = yaw_pose(np.array([ego.real, ego.imag, 0]), ego_yaw)
        position, yaw, travelled = self._locate(self._motions, time_s)
        near = np.flatnonzero(abs(position - ego) < SIGHT_M)
        boxes = np.column_stack([position.real, position.imag, self._sizes[:, 2] / 2, self._sizes, yaw])
        models = [self._models[thing] for thing in near]
        return Snapshot(
            world_from_ego,
            near,
            [self._kinds[thing] for thing in near],
            transform_boxes(invert(world_from_ego), boxes[near]),
            np.sin(2 * np.pi * travelled[near] / _STRIDE_M),
            np.frombuffer(b"".join(model.tobytes() for model in models), PART),  # quicker than concatenate
            np.repeat(np.arange(len(near)), [len(model) for model in models]),
        )
