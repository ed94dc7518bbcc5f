"""The worst errors of a run, and pictures of their crops."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw
from scipy.special import expit

from data_modules.errors import InputError
from data_modules.images import decode_image
from data_modules.table import CLOUD_COLUMNS
from reid_lightning import run_folder
from reid_lightning.report import results

_PER_LABEL = 6
_WIDTH_PX, _VIEW_PX, _DOT_PX = 300, 170, 2.2
_BACKGROUND = "#f6f7f9"


@dataclass(frozen=True)
class Crop:
    observation_id: int
    point_count: int  # before thinning
    points: np.ndarray  # (N, 4) in the box frame, with intensity
    image: Image.Image | None


@dataclass(frozen=True)
class Mistake:
    same: bool
    probability: float
    category: str
    crops: tuple[Crop, Crop]

    def pictures(self) -> list[Image.Image]:
        """Each crop from the side and from above, on one scale; none if neither has points."""
        both = np.concatenate([crop.points for crop in self.crops])
        if not len(both):
            return []
        reach_m = np.abs(both[:, :3]).max(0).clip(min=0.5)
        px_per_m = 0.46 * min(_WIDTH_PX / reach_m[0], _VIEW_PX / reach_m[1:].max())
        return [_draw(crop.points, px_per_m) for crop in self.crops]


def colours(points: np.ndarray) -> np.ndarray:
    """(N, 3) uint8 by intensity. The map's palest end is left out, to show on a light ground."""
    return matplotlib.colormaps["plasma"](0.85 * points[:, 3].clip(0, 1), bytes=True)[:, :3]


def _draw(points: np.ndarray, px_per_m: float) -> Image.Image:
    picture = Image.new("RGB", (_WIDTH_PX, 2 * _VIEW_PX), _BACKGROUND)
    pen, fills = ImageDraw.Draw(picture), colours(points).tolist()
    for view, up in enumerate((2, 1)):
        middle = (view + 0.5) * _VIEW_PX
        for (x, y), fill in zip((points[:, [0, up]] * px_per_m).tolist(), fills, strict=True):
            x, y = _WIDTH_PX / 2 + x, middle - y
            pen.ellipse((x - _DOT_PX, y - _DOT_PX, x + _DOT_PX, y + _DOT_PX), tuple(fill))
    pen.line((0, _VIEW_PX, _WIDTH_PX, _VIEW_PX), "white", 3)
    pen.line((8, 2 * _VIEW_PX - 8, 8 + px_per_m, 2 * _VIEW_PX - 8), "#98a2b3", 2)  # one metre
    return picture


def _crop(row: dict, point_count: int) -> Crop:
    points = np.zeros((len(row.get("x") or []), 4), np.float32)
    for axis, name in enumerate(CLOUD_COLUMNS["points"]):
        points[:, axis] = row.get(name) or 0
    image = None
    with suppress(InputError):  # absent or damaged: show the points
        image = decode_image(row.get("image") or b"", "an example")
        image.thumbnail((_WIDTH_PX, _WIDTH_PX))
    return Crop(row["observation_id"], point_count, points, image)


def worst_errors(folder: Path, pair_list: str) -> Sequence[Mistake]:
    """The most confident misses, then false matches, of a run's main list; one of each for an identity."""
    if not (path := folder / run_folder.EXAMPLES).is_file():
        return []
    saved = {row["observation_id"]: row for row in results.read_table(path).to_pylist()}
    pairs, found = results.read_pairs(folder, pair_list), []
    wrong = (pairs["logit"] > 0) != pairs["same"]
    wrong &= np.isin(pairs["a"], list(saved)) & np.isin(pairs["b"], list(saved))
    for same in (True, False):
        rows = np.flatnonzero(wrong & (pairs["same"] == same))
        rows = rows[np.argsort(-np.abs(pairs["logit"][rows]), kind="stable")]
        for row in rows[np.sort(np.unique(pairs["identity"][rows], return_index=True)[1])][:_PER_LABEL]:
            a, b = (_crop(saved[pairs[side][row]], int(pairs[f"points_{side}"][row])) for side in "ab")
            found.append(Mistake(same, float(expit(pairs["logit"][row])), pairs["category"][row], (a, b)))
    return found
