"""A tracker's memory that also matches detections against each track's accumulated shape."""

from collections.abc import Sequence
from copy import deepcopy
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import ArrayLike

from data_modules.errors import InputError
from data_modules.validation.arrays import as_rows
from reid_lightning.tracking.alignment import as_cloud
from reid_lightning.tracking.alignment_shape import Shape, as_boxes
from reid_lightning.tracking.memory import Memory
from reid_lightning.tracking.settings import TrackerSettings

if TYPE_CHECKING:
    from reid_lightning.matcher import Encodings, Matcher


class ShapeMemory(Memory):
    """Assign it to `tracker.memory` before the first frame, and call `add_clouds` after each `update`.

    Args:
        matcher, settings: The tracker's.
        share: The shape's part in the evidence. The rest comes from the separate views, as usual.
    """

    def __init__(self, matcher: "Matcher", settings: TrackerSettings, share: float = 0.5) -> None:
        if not matcher.inputs.points:
            raise InputError("This model reads images only, so it cannot match a shape. Give a point model.")
        if not 0 <= share <= 1:
            raise InputError(f"share is {share}. Give a value from 0 to 1.")
        super().__init__(matcher, settings)
        self.shapes: dict[int, Shape] = {}  # by track id
        self._share, self._encoded = share, Memory(matcher, replace(settings, views=1))
        self._grown_s: dict[int, float] = {}
        self._latest, self._alive, self._now_s = np.empty(0, np.int64), np.empty(0, np.int64), 0.0

    def add(self, ids: np.ndarray, encodings: "Encodings", time_s: float, alive: np.ndarray) -> None:
        super().add(ids, encodings, time_s, alive)
        self._latest, self._alive, self._now_s = ids.copy(), alive.copy(), time_s
        for track in self.shapes.keys() - set(alive.tolist()):
            del self.shapes[track], self._grown_s[track]

    def add_clouds(self, clouds: Sequence[ArrayLike], boxes: ArrayLike) -> None:
        """Give the latest frame's crops and (N, 7) boxes. A shape takes a view every `view_spacing_s`."""
        if not len(clouds):
            return
        if len(clouds) != len(self._latest):
            raise InputError(
                f"The latest frame had {len(self._latest)} boxes, not {len(clouds)}. Call `update` first."
            )
        indices = np.flatnonzero(self._latest >= 0)  # an invalid box has no track
        views = [as_cloud(clouds[index], f"cloud {index}") for index in indices.tolist()]
        if len(indices) < len(clouds) == len(boxes := as_rows(boxes, "boxes", (7,), float)):
            boxes = boxes[indices]
        grown = {}  # copies, since encoding can still raise
        for track, view, box in zip(
            self._latest[indices].tolist(), views, as_boxes(boxes, len(views)), strict=True
        ):
            waited_s = self._now_s - self._grown_s.get(track, -np.inf)
            if len(view) and waited_s >= self._settings.view_spacing_s - 1e-6:
                grown[track] = deepcopy(self.shapes.get(track, Shape(self._settings.views)))
                grown[track].add(view, box)
        encodings = self._matcher.encode([shape.points for shape in grown.values()])
        self._encoded.add(np.array(list(grown), np.int64), encodings, self._now_s, self._alive)
        self.shapes |= grown
        self._grown_s |= dict.fromkeys(grown, self._now_s)

    def evidence(self, ids: np.ndarray, encodings: "Encodings", columns: np.ndarray) -> np.ndarray:
        share = self._share * np.isin(ids, list(self.shapes))
        views = super().evidence(ids, encodings, columns)
        return (1 - share) * views + share * self._encoded.evidence(ids, encodings, columns)
