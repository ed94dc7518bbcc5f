"""The one solid that everything is built from: a tapered box, rounded off by an ellipsoid."""

from dataclasses import dataclass

import numpy as np

Triple = tuple[float, float, float]

PART = np.dtype(
    [
        ("anchor_m", float, 3),  # in the object's frame: x forward, z up from the ground
        ("half_m", float, 3),
        ("taper", float, 3),  # how far the front, the back and each side lean in, as shares of the size
        ("rounding", float, 3),  # w, where w . p^2 <= 1 in the part's cube from -1 to 1
        ("pitch_rad", float),  # about the anchor; positive lowers the front
        ("hang_m", float),  # the centre lies this far along the part's own -z from the anchor
        ("swing_rad", float),  # amplitude of the pitch while walking
        ("reflectance", float),
        ("transparency", float),  # the share of laser rays that pass through
        ("rgb", float, 3),
    ]
)
SHARP, BALL, POST, WHEEL = (0.0, 0.0, 0.0), (1.0, 1.0, 1.0), (1.0, 1.0, 0.0), (1.0, 0.0, 1.0)


@dataclass(frozen=True)
class Material:
    reflectance: float
    rgb: Triple
    transparency: float = 0.0


class Model:
    """An object under construction."""

    def __init__(self) -> None:
        self._rows: list[tuple] = []

    def add(
        self,
        material: Material,
        anchor_m: Triple,
        size_m: Triple,
        rounding: Triple = SHARP,
        taper: Triple = (0, 0, 0),
        pitch_rad: float = 0,
        swing_rad: float | None = None,
        paired: bool = False,
    ) -> None:
        """Add a part around its anchor or, given `swing_rad`, hanging from it. `paired` adds its mirror."""
        x, y, z = anchor_m
        hang_m = 0 if swing_rad is None else size_m[2] / 2
        surface = (material.reflectance, material.transparency, material.rgb)
        for side in (1, -1) if paired else (1,):
            form = ((x, side * y, z), [length / 2 for length in size_m], taper, rounding)
            self._rows.append((*form, pitch_rad, hang_m, side * (swing_rad or 0), *surface))

    def finish(self) -> tuple[np.ndarray, np.ndarray]:
        """The parts, centred over the origin, and the (3,) size that holds them at any point of a stride."""
        parts: np.ndarray = np.array(self._rows, PART)
        centres, reaches = np.stack([posed(parts, stride)[:2] for stride in (-1, 0, 1)], axis=1)
        low, high = (centres - reaches).min(axis=(0, 1)), (centres + reaches).max(axis=(0, 1))
        low[2] = 0
        parts["anchor_m"][:, :2] -= (low + high)[:2] / 2
        return parts, high - low


def posed(parts: np.ndarray, stride: np.ndarray | float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """(P, 3) centres, (P, 3) half extents along the object's axes and (P,) pitches, for strides in -1..1."""
    pitch = parts["pitch_rad"] + parts["swing_rad"] * stride
    cos, sin = np.cos(pitch), np.sin(pitch)
    centres = parts["anchor_m"] - parts["hang_m"][:, None] * np.stack([sin, 0 * sin, cos], axis=1)
    x, y, z = parts["half_m"].T
    return centres, np.stack([abs(cos) * x + abs(sin) * z, y, abs(sin) * x + abs(cos) * z], axis=1), pitch
