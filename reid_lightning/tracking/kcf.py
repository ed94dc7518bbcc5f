"""KCF, DCF and MOSSE: following boxes from image to image with correlation filters."""

from dataclasses import fields, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from data_modules.errors import InputError, unknown_name
from reid_lightning.tracking.correlation import peak_shifts
from reid_lightning.tracking.kcf_patches import as_boxes, as_rgb, scaled, trackable
from reid_lightning.tracking.kcf_settings import KCFSettings

_RESIZE_HANDICAP = 0.05  # another size must win by this share
_RECOVERY_MARGIN = 1.6  # a wider search meets more chance peaks
_NEIGHBOURS = 0.4 * np.array([(x, y, 0, 0) for x in (-1, 0, 1) for y in (-1, 0, 1) if x or y])  # in patches
_CHUNK = 8  # targets whose maps stay in the cache together


class KCFBatch:
    """Any number of targets in one camera. A target's result does not depend on the others.

    Args:
        image: (H, W, 3) uint8 RGB, or (H, W) grey.
        boxes: (B, 4) x, y, width and height in pixels, from the top left corner.

    Attributes:
        boxes: (B, 4) where the targets are now.
        psr: (B,) the peak-to-sidelobe ratios of the last update; infinite before the first.
        lost: (B,) which targets the last update did not find.
    """

    def __init__(
        self,
        image: ArrayLike,
        boxes: ArrayLike,
        settings: KCFSettings = KCFSettings(),  # noqa: B008 (frozen)
    ) -> None:
        pixels = as_rgb(image)
        self.settings, self._image_shape = settings, pixels.shape
        self.boxes = as_boxes(boxes, pixels)
        self.psr, self.lost = np.full(len(self), np.inf), np.zeros(len(self), bool)
        self._templates = settings.spectra(pixels, self.boxes)
        self._weights = settings.correlator.train(self._templates)

    def __len__(self) -> int:
        return len(self.boxes)

    def add(self, image: ArrayLike, boxes: ArrayLike) -> None:
        """Start more targets, after the present ones."""
        new = KCFBatch(self._same_camera(image), boxes, self.settings)
        for name in _PER_TARGET:
            setattr(self, name, np.concatenate([getattr(self, name), getattr(new, name)]))

    def keep(self, which: ArrayLike) -> None:
        """Drop all targets but those that a mask or a list of indices picks."""
        rows = np.arange(len(self))[np.asarray(which) if np.size(which) else []]
        for name in _PER_TARGET:
            setattr(self, name, getattr(self, name)[rows])

    def update(self, image: ArrayLike, expected: ArrayLike | None = None) -> np.ndarray:
        """Find the targets in the next image, and return their (B, 4) boxes.

        The search is around the `expected` (B, 4) boxes, which by default are the last ones. A lost target
        stays there, and its model learns nothing.
        """
        pixels = self._same_camera(image)
        boxes = self.boxes.copy() if expected is None else as_boxes(expected, pixels)
        if len(boxes) != len(self):
            raise InputError(f"There are {len(boxes)} expected boxes for {len(self)} targets. Give one each.")
        psr, lost = np.empty(len(self)), np.empty(len(self), bool)
        for start in range(0, len(self), _CHUNK):
            rows = np.arange(start, min(start + _CHUNK, len(self)))
            moved, psr[rows] = self._search(pixels, self._sizes(boxes[rows]), rows, _RESIZE_HANDICAP)
            if self.settings.recover:
                for i in np.flatnonzero(psr[rows] < self.settings.lost_below):
                    box, sureness = self._look_around(pixels, boxes[rows[i]], rows[i, None])
                    if sureness >= _RECOVERY_MARGIN * self.settings.lost_below:
                        moved[i], psr[rows[i]] = box, sureness
            found = (psr[rows] >= self.settings.lost_below) & trackable(moved, pixels)
            boxes[rows[found]], lost[rows] = moved[found], ~found
            if self.settings.rate and found.any():
                self._learn(pixels, moved[found], rows[found])
        self.boxes, self.psr, self.lost = boxes, psr, lost
        return boxes.copy()

    def _same_camera(self, image: ArrayLike) -> np.ndarray:
        pixels = as_rgb(image)
        if pixels.shape != self._image_shape:
            now, first = (f"{shape[1]} x {shape[0]} px" for shape in (pixels.shape, self._image_shape))
            raise InputError(f"The image has {now}, but the first had {first}. Use one tracker per camera.")
        return pixels

    def _sizes(self, boxes: np.ndarray) -> np.ndarray:
        """(tries, b, 4) the boxes as they are, then smaller and larger."""
        step = self.settings.scale_step
        return scaled(boxes, np.array([1, 1 / step, step] if step > 1 else [1])[:, None, None])

    def _look_around(self, pixels: np.ndarray, box: np.ndarray, row: np.ndarray) -> tuple[np.ndarray, float]:
        """Search the eight neighbouring places, then again with the best find in the middle."""
        around = box + _NEIGHBOURS * np.tile(box[2:], 2) * self.settings.context
        best, _ = self._search(pixels, around[:, None], row)
        moved, psr = self._search(pixels, best[None], row)
        return moved[0], psr[0]

    def _search(
        self, pixels: np.ndarray, tried: np.ndarray, rows: np.ndarray, handicap: float = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        """The (b, 4) boxes and (b,) PSRs at the highest peak among each target's (tries, b, 4) boxes."""
        settings, correlator = self.settings, self.settings.correlator
        spectra = settings.spectra(pixels, tried)
        responses = correlator.respond(self._weights[rows], self._templates[rows], spectra)
        heights = responses.max((2, 3))
        heights[1:] -= handicap * np.abs(heights[1:])
        best = heights.argmax(0), np.arange(len(rows))
        moved, responses = tried[best], responses[best]
        cell_px = moved[:, 2:] * settings.context / settings.cells
        moved[:, :2] += peak_shifts(responses, settings.subcell)[:, ::-1] * cell_px
        return moved, correlator.peak_to_sidelobe(responses)

    def _learn(self, pixels: np.ndarray, boxes: np.ndarray, rows: np.ndarray) -> None:
        rate, templates = self.settings.rate, self.settings.spectra(pixels, boxes)
        weights = self.settings.correlator.train(templates)
        self._templates[rows] = (1 - rate) * self._templates[rows] + rate * templates
        self._weights[rows] = (1 - rate) * self._weights[rows] + rate * weights


_PER_TARGET = ("boxes", "psr", "lost", "_templates", "_weights")


def _one(box: Any) -> ArrayLike:
    return [box]


class KCF:
    """Follows one box with a Gaussian kernel on FHOG features.

    Args:
        image: (H, W, 3) uint8 RGB, or (H, W) grey.
        box: x, y, width and height in pixels, from the top left corner.
        settings: Any fields of `KCFSettings`.
    """

    defaults = KCFSettings()

    def __init__(self, image: ArrayLike, box: ArrayLike, **settings: Any) -> None:
        known = [field.name for field in fields(KCFSettings)]
        if unknown := [name for name in settings if name not in known]:
            raise unknown_name("setting", unknown[0], known)
        self._batch = KCFBatch(image, _one(box), replace(self.defaults, **settings))

    def update(self, image: ArrayLike, expected: ArrayLike | None = None) -> tuple[float, ...]:
        """The box in the next image. While the target is `lost`, that is the `expected` box, or the last."""
        return tuple(self._batch.update(image, None if expected is None else _one(expected))[0].tolist())

    @property
    def lost(self) -> bool:
        """Whether the last update did not find the target."""
        return bool(self._batch.lost[0])

    @property
    def psr(self) -> float:
        """The last update's peak-to-sidelobe ratio: higher is surer."""
        return float(self._batch.psr[0])


class DCF(KCF):
    """Follows one box with a linear kernel on FHOG features."""

    defaults = KCFSettings(kernel="linear")


class MOSSE(KCF):
    """Follows one box with a linear kernel on grey levels."""

    defaults = KCFSettings(kernel="linear", features="raw", regularisation=1e-2)
