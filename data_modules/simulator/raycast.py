"""One ray caster for the LiDAR and the cameras."""

import math
from dataclasses import dataclass

import numpy as np

from data_modules.compiling import compiled
from data_modules.geometry import wrap_angle
from data_modules.simulator.parts import posed
from data_modules.simulator.street import Snapshot

GROUND, SKY = -1, -2


@dataclass(frozen=True)
class Rays:
    """Ray (column, row) runs along (cos azimuth, sin azimuth, slope * scale), in the ego frame."""

    azimuths_rad: np.ndarray  # (W,) ascending, within one turn
    scales: np.ndarray  # (W,) 1 for a spinning sensor; a pinhole's rays flatten towards its edges
    slopes: np.ndarray  # (H,) ascending


@dataclass(frozen=True)
class Hits:
    distance_m: np.ndarray  # (W, H), measured along the ground
    part: np.ndarray  # (W, H) index into the snapshot's parts, or `GROUND` or `SKY`
    facing: np.ndarray  # (W, H) cosine of the angle of incidence
    exposed: np.ndarray  # (K,) rays that would hit each thing if nothing hid it


class Stage:
    """A snapshot as seen from one height above the ego frame's origin."""

    def __init__(self, snapshot: Snapshot, height_m: float) -> None:
        self._snapshot, self._height_m = snapshot, height_m
        parts, boxes = snapshot.parts, snapshot.boxes[snapshot.owners]
        centres, reaches, pitch = posed(parts, snapshot.strides[snapshot.owners])
        turn = np.exp(-1j * boxes[:, 6])  # from the ego's axes to the owner's, as a complex factor
        flat = (boxes[:, 0] + 1j * boxes[:, 1]) * turn + centres[:, 0] + 1j * centres[:, 1]
        offsets = np.stack([flat.real, flat.imag, centres[:, 2] - height_m], axis=1)

        cos, sin, zero = np.cos(pitch), np.sin(pitch), np.zeros(len(parts))
        unpitch = np.array([[cos, zero, -sin], [zero, zero + 1, zero], [sin, zero, cos]])
        unturn = np.array(
            [[turn.real, -turn.imag, zero], [turn.imag, turn.real, zero], [zero, zero, zero + 1]]
        )
        cube_from_owner = np.moveaxis(unpitch, 2, 0) / parts["half_m"][:, :, None]
        self._cube_from_ego = np.ascontiguousarray(cube_from_owner @ np.moveaxis(unturn, 2, 0))
        self._eyes = np.ascontiguousarray(-np.einsum("pij,pj->pi", cube_from_owner, offsets))
        self._forms = np.column_stack([parts["taper"], parts["rounding"], parts["transparency"]])

        # Each part is tested only against the rays within its bounds of azimuth and slope.
        corners = flat[:, None] + reaches[:, :1] * [1, 1, -1, -1] + 1j * reaches[:, 1:2] * [1, -1, 1, -1]
        spread = np.angle(corners * flat.conj()[:, None])
        self._azimuths = np.angle(flat / turn)[:, None] + np.stack([spread.min(1), spread.max(1)], axis=1)
        nearest = np.hypot(*np.maximum(abs(offsets[:, :2]) - reaches[:, :2], 1e-3).T)
        heights = offsets[:, 2:] + reaches[:, 2:] * [-1, 1]
        slopes = np.hstack([heights / nearest[:, None], heights / abs(corners).max(axis=1)[:, None]])
        self._slopes = np.stack([slopes.min(axis=1), slopes.max(axis=1)], axis=1)

    def cast(self, rays: Rays, luck: np.ndarray) -> Hits:
        """A ray passes through parts whose transparency is above its (W, H) float32 `luck`."""
        middle = rays.azimuths_rad[[0, -1]].mean()
        centred = self._azimuths.mean(axis=1, keepdims=True)
        spans = self._azimuths - centred + middle + wrap_angle(centred - middle)
        turns = np.array([-2 * np.pi, 0, 2 * np.pi])[:, None]  # a part may straddle the seam of a full turn
        columns = np.searchsorted(rays.azimuths_rad, spans[:, None] + turns)
        steepest = self._slopes / rays.scales.min()
        bounds = np.minimum(self._slopes, steepest)[:, 0], np.maximum(self._slopes, steepest)[:, 1]
        rows = np.searchsorted(rays.slopes, np.stack(bounds, axis=1))

        shape = luck.shape
        hits = Hits(
            np.empty(shape, np.float32),
            np.empty(shape, np.int32),
            np.empty(shape, np.float32),
            np.zeros(len(self._snapshot.boxes), np.int64),
        )
        headings = np.stack([np.cos(rays.azimuths_rad), np.sin(rays.azimuths_rad), rays.scales], axis=1)
        _cast(
            (headings, rays.slopes, luck, self._height_m),
            (self._cube_from_ego, self._eyes, self._forms, self._snapshot.owners, columns, rows),
            (hits.distance_m, hits.part, hits.facing, hits.exposed, np.full(shape, -1, np.int32)),
        )
        return hits


@compiled(error_model="numpy")
def _cast(sensor: tuple, solids: tuple, results: tuple) -> None:
    headings, slopes, luck, height_m = sensor
    cube_from_ego, eyes, forms, owners, columns, rows = solids
    distance, hit_part, facing, exposed, last_owner = results
    for column in range(len(headings)):
        for row in range(len(slopes)):
            rise = slopes[row] * headings[column, 2]
            distance[column, row] = -height_m / rise if rise < 0 else np.inf
            hit_part[column, row] = GROUND if rise < 0 else SKY
            facing[column, row] = abs(rise) / math.sqrt(1 + rise * rise)
    for part in range(len(eyes)):
        m, form = cube_from_ego[part], forms[part]
        eye = (eyes[part, 0], eyes[part, 1], eyes[part, 2])
        taper, rounding = (form[0], form[1], form[2]), (form[3], form[4], form[5])
        for turn in range(3):
            for column in range(columns[part, turn, 0], columns[part, turn, 1]):
                x, y = headings[column, 0], headings[column, 1]
                for row in range(rows[part, 0], rows[part, 1]):
                    if luck[column, row] < form[6]:
                        continue
                    z = slopes[row] * headings[column, 2]
                    ray = (
                        m[0, 0] * x + m[0, 1] * y + m[0, 2] * z,
                        m[1, 0] * x + m[1, 1] * y + m[1, 2] * z,
                        m[2, 0] * x + m[2, 1] * y + m[2, 2] * z,
                    )
                    t, (a, b, c) = _enter(eye, ray, taper, rounding)
                    if t <= 0:
                        continue
                    if last_owner[column, row] != owners[part]:
                        last_owner[column, row] = owners[part]
                        exposed[owners[part]] += 1
                    if t < distance[column, row]:
                        norm = 0.0
                        for axis in range(3):
                            norm += (a * m[0, axis] + b * m[1, axis] + c * m[2, axis]) ** 2
                        along = a * ray[0] + b * ray[1] + c * ray[2]
                        distance[column, row], hit_part[column, row] = t, part
                        facing[column, row] = abs(along) / math.sqrt(norm * (1 + z * z))


@compiled(error_model="numpy")
def _enter(eye: tuple, ray: tuple, taper: tuple, rounding: tuple) -> tuple:
    """Where `eye + t * ray` enters a part, in its cube: t (0 for a miss) and the normal there."""
    near, far, normal = 0.0, np.inf, (0.0, 0.0, 1.0)
    front, back, side = taper
    for a, b, c, limit in (
        (1.0, 0.0, front, 1 - front),
        (-1.0, 0.0, back, 1 - back),
        (0.0, 1.0, side, 1 - side),
        (0.0, -1.0, side, 1 - side),
        (0.0, 0.0, 1.0, 1.0),
        (0.0, 0.0, -1.0, 1.0),
    ):
        approach = a * ray[0] + b * ray[1] + c * ray[2]
        t = (limit - a * eye[0] - b * eye[1] - c * eye[2]) / approach
        if math.copysign(1.0, approach) > 0:
            far = min(far, t)
        elif t > near:
            near, normal = t, (a, b, c)
    u, v, w = rounding
    square = u * ray[0] ** 2 + v * ray[1] ** 2 + w * ray[2] ** 2
    if near < far and square > 0:
        middle = -(u * eye[0] * ray[0] + v * eye[1] * ray[1] + w * eye[2] * ray[2]) / square
        inside = middle**2 - (u * eye[0] ** 2 + v * eye[1] ** 2 + w * eye[2] ** 2 - 1) / square
        half = math.sqrt(max(inside, 0.0))
        far = min(far, middle + half)
        if middle - half > near:
            near = middle - half
            normal = (
                u * (eye[0] + near * ray[0]),
                v * (eye[1] + near * ray[1]),
                w * (eye[2] + near * ray[2]),
            )
    return (near if near < far else 0.0), normal
