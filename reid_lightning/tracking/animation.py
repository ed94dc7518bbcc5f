"""A scene's tracks from above, as a GIF."""

import colorsys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from scipy.ndimage import gaussian_filter1d

from data_modules.errors import InputError
from data_modules.files import atomic_path
from data_modules.geometry import box_corners, invert, transform_points
from reid_lightning.tracking.steps import Step

MOST_FRAMES = 400
_SIDE_PX, _GRID_M, _TRAIL_S = 720, 10, 3.0
_OUTLINE = [0, 2, 6, 4]
_PAPER, _GRID, _INK, _COLOURS = 0, 1, 2, 60


class Animation:
    """Keeps the first `MOST_FRAMES` steps of the first scene that it is shown."""

    def __init__(self) -> None:
        self._steps: list[Step] = []

    def add(self, step: Step) -> None:
        if not self._steps or (step.scene == self._steps[0].scene and len(self._steps) < MOST_FRAMES):
            self._steps.append(step)

    def save(self, path: Path, simulated: bool = False) -> None:
        """Plays in real time, with +x up. A track keeps one colour, and trails where it has been."""
        steps = [step for step in self._steps if len(step.ids)]
        if not steps:
            raise InputError("The first scene has no tracks to draw. Choose another with --scenes.")
        gaps_ms = 1000 * np.diff([step.timestamp_s for step in steps], append=np.inf).clip(0.02, 1)
        first, *rest = _pictures(steps, " (simulated)" * simulated)
        with atomic_path(path) as partial:
            first.save(partial, "GIF", save_all=True, append_images=rest, duration=gaps_ms.tolist(), loop=0)


def _palette() -> list[int]:
    hues = [colorsys.hsv_to_rgb(i * 0.618 % 1, 0.9, 0.55 + 0.15 * (i % 3)) for i in range(_COLOURS)]
    return [255, 255, 255, 228, 231, 236, 30, 30, 30, *(round(255 * part) for hue in hues for part in hue)]


def _pictures(steps: list[Step], note: str) -> Iterator[Image.Image]:
    # The view follows the middle of the boxes, since they may be in a world frame with no known sensor.
    middles = np.array([(step.boxes[:, :2].min(0) + step.boxes[:, :2].max(0)) / 2 for step in steps])
    middles = gaussian_filter1d(middles, max(len(steps) / 20, 1), axis=0, mode="nearest")
    offsets = np.concatenate(
        [step.boxes[:, :2] - middle for step, middle in zip(steps, middles, strict=True)]
    )
    reach_m = min(np.percentile(np.abs(offsets).max(1), 98) + 6, 300)
    font = ImageFont.load_default(12)
    trails: dict[int, list[tuple[float, np.ndarray]]] = defaultdict(list)
    for step, middle in zip(steps, middles, strict=True):

        def pixels(points_m: np.ndarray, middle: np.ndarray = middle) -> list[float]:
            return (_SIDE_PX / 2 * (1 - (points_m[:, :2] - middle)[:, ::-1] / reach_m)).ravel().tolist()

        picture = Image.new("P", (_SIDE_PX, _SIDE_PX), _PAPER)
        picture.putpalette(_palette())
        draw = ImageDraw.Draw(picture)
        for shift_m in np.arange(-reach_m // _GRID_M, reach_m // _GRID_M + 2) * _GRID_M:
            left, top = pixels((middle // _GRID_M * _GRID_M + shift_m)[None])
            draw.line([left, 0, left, _SIDE_PX], _GRID)
            draw.line([0, top, _SIDE_PX, top], _GRID)
        places = transform_points(step.world_from_ego, step.boxes[:, :3])
        for track, place, corners in zip(step.ids, places, box_corners(step.boxes)[:, _OUTLINE], strict=True):
            colour = _INK + 1 + int(track) % _COLOURS
            trails[track] = [item for item in trails[track] if item[0] >= step.timestamp_s - _TRAIL_S]
            trails[track].append((step.timestamp_s, place))
            trail = transform_points(invert(step.world_from_ego), np.array([at for _, at in trails[track]]))
            draw.line(pixels(trail), colour)
            draw.line(pixels(corners[[0, 1, 2, 3, 0]]), colour, 2)
            left, top = np.reshape(pixels(corners), (4, 2)).max(0)
            draw.text((left + 2, top - 10), str(track), colour, font)
        elapsed_s = step.timestamp_s - steps[0].timestamp_s
        title = f"{step.scene}{note}   {elapsed_s:.1f} s   {len(step.ids)} tracks   {_GRID_M} m grid, +x up"
        draw.rectangle([0, 0, _SIDE_PX, 22], _PAPER)
        draw.text((8, 4), title, _INK, font)
        yield picture
