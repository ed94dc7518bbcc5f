"""Road users and street furniture, each drawn with a shape, reflectance and colours of its own."""

import colorsys
from collections.abc import Callable

import numpy as np
from numpy.random import Generator

from data_modules.simulator.parts import BALL, POST, WHEEL, Material, Model

_TYRE = Material(0.03, (0.06, 0.06, 0.06))
_SEAT = Material(0.15, (0.15, 0.14, 0.13))
_PLATE = Material(0.97, (0.92, 0.92, 0.85))
_LIMB = (0.85, 0.85, 0.25)

# Ranges of length and height in metres; then bonnet, boot and waistline as shares of those, and rear slope.
_CAR_STYLES = (
    ((2.7, 3.7), (1.42, 1.58), 0.17, 0.02, 0.60, 0.10),  # city car
    ((3.7, 4.4), (1.40, 1.55), 0.22, 0.02, 0.62, 0.19),  # hatchback
    ((4.2, 5.0), (1.36, 1.50), 0.25, 0.13, 0.64, 0.25),  # saloon
    ((4.3, 4.9), (1.42, 1.55), 0.25, 0.02, 0.62, 0.13),  # estate
    ((4.2, 5.1), (1.60, 1.90), 0.24, 0.02, 0.62, 0.09),  # SUV
    ((4.4, 5.6), (1.80, 2.40), 0.13, 0.00, 0.54, 0.02),  # van
    ((5.0, 5.8), (1.72, 1.95), 0.25, 0.33, 0.62, 0.04),  # pickup
)


def _paint(rng: Generator, grey_share: float = 0.5) -> Material:
    """Brighter surfaces tend to reflect more of the laser, too."""
    value = rng.uniform(0.08, 0.95)
    saturation = rng.uniform(0, 0.08) if rng.random() < grey_share else rng.uniform(0.35, 0.95)
    reflectance = 0.55 * value * rng.uniform(0.1, 1) + 0.12 * rng.random() ** 2
    return Material(reflectance, colorsys.hsv_to_rgb(rng.random(), saturation, value))


def _glass(rng: Generator) -> Material:
    tint = rng.uniform(0.08, 0.3)
    return Material(rng.uniform(0, 0.06), (tint, 1.15 * tint, 1.3 * tint), rng.uniform(0.55, 0.95))


def _wheels(model: Model, rng: Generator, axles_m: list[float], width_m: float, diameter_m: float) -> None:
    hub, hub_m = _paint(rng, 1), diameter_m * rng.uniform(0.5, 0.72)
    for x in axles_m:
        z = diameter_m / 2
        model.add(_TYRE, (x, width_m / 2 - 0.11, z), (diameter_m, 0.24, diameter_m), WHEEL, paired=True)
        model.add(hub, (x, width_m / 2, z), (hub_m, 0.04, hub_m), WHEEL, paired=True)


def _lamps(model: Model, rng: Generator, length_m: float, width_m: float, height_m: float) -> None:
    """Lamps and number plates: the brightest returns of a vehicle."""
    u = rng.uniform
    for end, rgb in ((1, (0.95, 0.95, 0.8)), (-1, (0.75, 0.05, 0.05))):
        place = (end * (length_m / 2 - 0.16), width_m * u(0.3, 0.36), height_m * u(0.72, 0.88))
        model.add(Material(u(0.35, 0.95), rgb), place, (0.3, u(0.2, 0.42), u(0.08, 0.24)), paired=True)
        if end < 0 or rng.random() < 0.8:
            plate = (end * (length_m / 2 - 0.04), 0, height_m * u(0.42, 0.8 if end < 0 else 0.55))
            model.add(_PLATE, plate, (0.1, float(rng.choice([0.31, 0.52])), 0.13))


def car(model: Model, rng: Generator) -> None:
    u = rng.uniform
    style = rng.choice(len(_CAR_STYLES), p=[0.08, 0.24, 0.24, 0.14, 0.16, 0.09, 0.05])
    lengths, heights, bonnet, boot, waistline, rear_slope = _CAR_STYLES[style]
    length, height = u(*lengths), u(*heights)
    width, waist, floor = (
        1.05 + 0.14 * length + u(-0.18, 0.14),
        height * waistline * u(0.93, 1.07),
        u(0.16, 0.3),
    )
    paint, glass, trim = _paint(rng), _glass(rng), _paint(rng, 1)
    soft, sill = u(0.36, 0.46), floor + (waist - floor) * u(0.35, 0.55)
    lower = paint if rng.random() < 0.65 else trim
    model.add(
        lower, (0, 0, (floor + sill) / 2), (length, width, sill - floor), (u(0.7, 0.9), u(0.25, 0.45), 0)
    )
    nose = (u(0.02, 0.12), u(0.005, 0.04), u(0.01, 0.05))
    model.add(
        paint, (0, 0, (sill + waist) / 2), (length, width, waist - sill), (2 * soft - 0.1, soft, 0.05), nose
    )

    front, back = length * (0.5 - bonnet * u(0.85, 1.15)), length * (boot * u(0.8, 1.2) - 0.48)
    span, rise, beam = front - back, height - waist, width * 0.9
    lean = (min(u(0.55, 0.95) / span, 0.38), rear_slope * u(0.7, 1.3), u(0.06, 0.13))
    middle = (front + back) / 2
    model.add(glass, (middle, 0, waist + rise / 2 - 0.03), (span, beam, rise - 0.06), (0.55, 0.4, 0.1), lean)
    roof_x, roof_length = middle + span * (lean[1] - lean[0]) / 2, span * (1 - lean[0] - lean[1])
    roof_width = beam * (1 - 2 * lean[2])
    roof = paint if rng.random() < 0.85 else trim
    model.add(roof, (roof_x, 0, height - 0.07), (roof_length + 0.2, roof_width + 0.1, 0.14), (0.5, 0.5, 0.45))
    for foot, shift in ((front - 0.08, -span * lean[0]), (middle - 0.1, 0), (back + 0.1, span * lean[1])):
        size = (u(0.07, 0.12 if shift < 0 else 0.3), 0.12, float(np.hypot(rise, shift)) - 0.12)
        place = (foot + shift / 2, (beam + roof_width) / 4 - 0.03, waist + rise / 2 - 0.04)
        model.add(paint, place, size, pitch_rad=np.arctan2(shift, rise), paired=True)
    if height > 1.8 and boot == 0 and rng.random() < 0.6:  # panelled load space
        model.add(
            paint,
            (back + 0.3 * span, 0, waist + rise / 2),
            (0.62 * span, width * 0.96, rise),
            taper=(0, 0, 0.06),
        )
    model.add(_SEAT, (roof_x, width * 0.2, waist + 0.1), (0.2, 0.42, 0.6), _LIMB, paired=True)
    model.add(paint, (front - 0.35, width / 2 - 0.02, waist + 0.07), (0.1, 0.18, 0.12), paired=True)
    if rng.random() < 0.12:  # roof box, rack or sign
        size = (u(0.25, 0.9) * roof_length, u(0.4, 0.9), u(0.1, 0.35))
        model.add(_paint(rng), (roof_x, 0, height + size[2] / 2), size, (0.5, 0.5, 0.5))
    _wheels(
        model,
        rng,
        [length * u(0.28, 0.33), -length * u(0.26, 0.33)],
        width,
        u(0.56, 0.64) + 0.2 * (height - 1.4),
    )
    _lamps(model, rng, length, width, waist)


def truck(model: Model, rng: Generator) -> None:
    u = rng.uniform
    length, width, cab, cab_height, deck = u(5.5, 10), u(2.05, 2.55), u(1.6, 2.3), u(2.2, 3.1), u(0.85, 1.2)
    paint, cab_x = _paint(rng), (length - cab) / 2
    cab_size = (cab, width * u(0.9, 1), cab_height - 0.4)
    model.add(paint, (cab_x, 0, cab_height / 2 + 0.2), cab_size, (0.45, 0.45, 0.25), (u(0.02, 0.2), 0, 0.03))
    model.add(_glass(rng), (cab_x + 0.2 * cab, 0, cab_height * 0.75), (0.56 * cab, cab_size[1] * 0.97, 0.6))
    model.add(_TYRE, (0, 0, deck - 0.25), (length - 0.3, width * 0.6, 0.5))
    load, load_height = length - cab - u(0.1, 0.5), u(1.3, 2.6) if rng.random() < 0.75 else u(0.4, 0.9)
    load_x, tank = (load - length) / 2, rng.random() < 0.15
    model.add(_paint(rng), (load_x, 0, deck + load_height / 2), (load, width, load_height), (0, tank, tank))
    logo = (load * u(0.3, 0.9), width + 0.02, load_height * u(0.15, 0.5))
    model.add(_paint(rng, 0), (load_x, 0, deck + load_height / 2), logo)
    axles = [cab_x, -length * u(0.18, 0.26)]
    _wheels(model, rng, axles + [axles[1] - 1.15] * (length > 8), width, u(0.78, 1.02))
    _lamps(model, rng, length, width, deck)


def bus(model: Model, rng: Generator) -> None:
    u = rng.uniform
    length, width, height, waist = u(7.5, 12.5), u(2.3, 2.55), u(2.7, 3.6), u(1.2, 1.8)
    paint, eaves, corners = _paint(rng, 0.3), height - u(0.3, 0.6), (0.85, u(0.16, 0.3), 0)
    model.add(paint, (0, 0, waist / 2 + 0.15), (length, width, waist - 0.3), corners)
    model.add(_paint(rng, 0), (0, 0, waist * u(0.5, 0.9)), (length * u(0.4, 0.9), width + 0.02, u(0.1, 0.4)))
    model.add(_glass(rng), (0, 0, (waist + eaves) / 2), (length - 0.1, width - 0.06, eaves - waist), corners)
    model.add(
        paint, (0, 0, (eaves + height) / 2), (length, width, height - eaves), corners, (0.02, 0.01, 0.06)
    )
    for x in np.linspace(-0.46, 0.42, rng.integers(4, 8)) * length:
        model.add(paint, (x, width / 2 - 0.06, (waist + eaves) / 2), (0.16, 0.1, eaves - waist), paired=True)
    model.add(_paint(rng, 1), (length * u(-0.3, 0.3), 0, height + 0.1), (u(1, 3), u(1.2, 1.9), u(0.2, 0.5)))
    _wheels(model, rng, [length * u(0.26, 0.34), -length * u(0.2, 0.28)], width, u(0.85, 1.04))
    _lamps(model, rng, length, width, 1.1)


def _person(model: Model, rng: Generator, height: float, hip: float, lean_rad: float, riding: bool) -> None:
    u = rng.uniform
    top, trousers, tone = _paint(rng, 0.3), _paint(rng), u(0.3, 0.95)
    skin = Material(u(0.25, 0.45), (tone, 0.76 * tone, 0.62 * tone))
    if rng.random() < 0.05:  # a high-visibility jacket
        top = Material(u(0.8, 1), (0.9, u(0.45, 0.95), 0.1))
    shoulders, depth, trunk = height * u(0.2, 0.28), height * u(0.12, 0.2), 0.34 * height
    x, z = trunk * np.sin(lean_rad), hip + trunk * np.cos(lean_rad)
    coat = trunk * (u(1.3, 1.7) if not riding and rng.random() < 0.25 else 1.1)
    model.add(top, (x, 0, z), (depth, shoulders, coat), (0.8, 0.8, 0.3), pitch_rad=lean_rad, swing_rad=0)
    head = 0.135 * height
    model.add(skin, (1.2 * x + 0.01, 0, z + head / 2), (0.19, 0.16, head), BALL)
    hair = u(0.6, 1.4) * head
    model.add(
        _paint(rng, 0.7), (1.2 * x - 0.03, 0, z + 1.05 * head - hair / 2), (0.21, u(0.18, 0.25), hair), BALL
    )
    stride, thigh = u(0.2, 0.36), height * u(0.075, 0.11)
    leg = (thigh, thigh, min(hip, 0.47 * height))
    model.add(
        trousers,
        (0, shoulders * 0.22, hip),
        leg,
        _LIMB,
        pitch_rad=-0.3 * riding,
        swing_rad=stride,
        paired=True,
    )
    sleeves, arm = top if rng.random() < 0.7 else skin, (0.1, 0.09, 0.38 * height)
    pitch, swing = (-0.85, 0) if riding else (u(-0.2, 0.05), -stride * u(0.3, 1.1))
    model.add(
        sleeves,
        (x, shoulders / 2 + 0.03, z - 0.04),
        arm,
        _LIMB,
        pitch_rad=pitch,
        swing_rad=swing,
        paired=True,
    )
    if rng.random() < 0.3:  # backpack
        size = (u(0.14, 0.28), u(0.26, 0.36), u(0.3, 0.55))
        place = (0.6 * x - (depth + size[0]) / 2 + 0.03, 0, z - 0.4 * trunk)
        model.add(_paint(rng, 0.3), place, size, (0.5, 0.5, 0.5), pitch_rad=lean_rad)


def pedestrian(model: Model, rng: Generator) -> None:
    u = rng.uniform
    height = u(1.05, 1.5) if rng.random() < 0.08 else rng.normal(1.72, 0.1)
    _person(model, rng, height, 0.52 * height, u(-0.03, 0.14), riding=False)
    if rng.random() < 0.25:  # bag
        place = (u(-0.1, 0.1), rng.choice([-0.19, 0.19]) * height, height * u(0.28, 0.52))
        model.add(_paint(rng, 0.3), place, (u(0.25, 0.45), u(0.1, 0.18), u(0.22, 0.42)), (0.4, 0.4, 0.4))


def _two_wheeler(
    model: Model, rng: Generator, wheel_m: float, base_m: float, girth_m: float, solid: float
) -> None:
    u = rng.uniform
    paint, height = _paint(rng, 0.3), rng.normal(1.73, 0.09)
    spokes = Material(_TYRE.reflectance, _TYRE.rgb, 1 - solid)
    for x in (0.25 - base_m / 2, 0.25 + base_m / 2):
        model.add(spokes, (x, 0, wheel_m / 2), (wheel_m, girth_m / 4 + 0.04, wheel_m), WHEEL)
    body = (base_m * u(0.8, 1.15), girth_m, girth_m * u(1, 1.4))
    model.add(paint, (0.25, 0, u(0.55, 0.65)), body, (0.6, 0.6, 0.5), pitch_rad=u(-0.4, 0))
    model.add(
        paint, (base_m / 2 + 0.12, 0, 0.75), (girth_m * 0.7, girth_m, u(0.6, 0.9)), POST, pitch_rad=-0.3
    )
    model.add(_TYRE, (base_m / 2, 0, u(1, 1.15)), (0.05, u(0.45, 0.75), 0.05))
    model.add(Material(0.9, (0.8, 0.1, 0.1)), (0.15 - base_m / 2, 0, wheel_m + 0.06), (0.3, girth_m, 0.1))
    if rng.random() < 0.35:  # luggage
        model.add(_paint(rng), (0.2 - base_m / 2, 0, u(0.7, 1)), (u(0.25, 0.45), u(0.3, 0.6), u(0.2, 0.4)))
    _person(model, rng, height, u(0.8, 1), u(0.1, 0.75), riding=True)


def bicycle(model: Model, rng: Generator) -> None:
    _two_wheeler(model, rng, rng.uniform(0.55, 0.72), rng.uniform(0.98, 1.18), 0.07, solid=0.4)


def motorcycle(model: Model, rng: Generator) -> None:
    _two_wheeler(model, rng, rng.uniform(0.45, 0.66), rng.uniform(1.25, 1.65), rng.uniform(0.3, 0.5), solid=1)


def _leaves(rng: Generator) -> Material:
    rgb = colorsys.hsv_to_rgb(rng.uniform(0.15, 0.38), rng.uniform(0.4, 0.8), rng.uniform(0.25, 0.55))
    return Material(rng.uniform(0.2, 0.5), rgb, rng.uniform(0.3, 0.7))


def pole(model: Model, rng: Generator) -> None:
    """A bare post, a sign or a tree."""
    u = rng.uniform
    height, girth, kind = u(1, 4), u(0.08, 0.4), rng.integers(3)
    model.add(_paint(rng, 0.9), (0, 0, height / 2), (girth, girth, height), POST)
    if kind == 1:
        model.add(
            Material(0.95, _paint(rng, 0).rgb), (0, 0, height), (girth + 0.02, u(0.4, 0.8), u(0.4, 0.8))
        )
    elif kind == 2 and height > 2:
        model.add(_leaves(rng), (0, 0, height + 1), (u(2, 4), u(2, 4), u(2, 3)), BALL)


def hedge(model: Model, rng: Generator) -> None:
    u, leaves = rng.uniform, _leaves(rng)
    for x in np.arange(rng.integers(1, 5)) * 0.9:
        height = u(0.7, 2)
        model.add(
            leaves, (x, u(-0.2, 0.2), 0.45 * height), (u(0.9, 1.8), u(0.8, 1.6), height), (0.7, 0.7, 0.7)
        )


def cabinet(model: Model, rng: Generator) -> None:
    """A bin, a skip or a kiosk."""
    size = (rng.uniform(0.5, 3.5), rng.uniform(0.5, 1.6), rng.uniform(0.8, 2.2))
    model.add(_paint(rng), (0, 0, size[2] / 2), size, (0.4, 0.4, rng.uniform(0, 0.4)))


def building(model: Model, rng: Generator) -> None:
    size = (rng.uniform(8, 20), 4.0, rng.uniform(3, 9))
    model.add(_paint(rng, 0.7), (0, 0, size[2] / 2), size)


Design = Callable[[Model, Generator], None]
ROAD_USERS: dict[str, Design] = {f.__name__: f for f in (car, truck, bus, pedestrian, bicycle, motorcycle)}
DESIGNS: dict[str, Design] = ROAD_USERS | {f.__name__: f for f in (pole, hedge, cabinet, building)}
