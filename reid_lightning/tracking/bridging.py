"""Carrying 3D tracks through missed detections, by following them in the camera images."""

from collections.abc import Sequence

import numpy as np

from data_modules.camera_crops import project_boxes
from data_modules.errors import InputError
from data_modules.frames import Camera
from data_modules.geometry import invert
from reid_lightning.tracking.kcf import KCFBatch
from reid_lightning.tracking.kcf_patches import as_rgb, centres
from reid_lightning.tracking.kcf_settings import KCFSettings
from reid_lightning.tracking.tracker import Tracker, Tracks

# The 3D prediction supplies the size and the place to search.
DEFAULT_SETTINGS = KCFSettings(colour_weight=2, patch_px=64, scale_step=1, recover=False)
_MIN_HITS = 3  # younger tracks are often false
_MIN_SIDE_PX = 4
_MAX_HIDDEN = 0.3  # beyond this share, a filter follows what is in front
_NOISE_PX, _NOISE_WIDTHS = 1.0, 0.05
_RANGE_NOISE_M = 100.0  # one camera says nothing about range
_NUDGE_M = 0.05


class CameraBridge:
    """Corrects the bearing of a tracker's undetected tracks. Make a new one with each tracker.

    Args:
        tracker: Its tracks are corrected through `Tracker.measure`.
        max_gap_s: Follow a track for this long after its last detection.
        settings: Those of the correlation filters.
    """

    def __init__(
        self, tracker: Tracker, max_gap_s: float = 3.0, settings: KCFSettings = DEFAULT_SETTINGS
    ) -> None:
        if not max_gap_s > 0:
            raise InputError(f"max_gap_s is {max_gap_s}. Give a time above 0.")
        self.tracker, self.max_gap_s, self.settings = tracker, max_gap_s, settings
        self._views: dict[str, _View] = {}

    def update(self, cameras: Sequence[Camera]) -> np.ndarray:
        """Call once after each `Tracker.update`. Returns the ids of the tracks that were corrected.

        A camera's `camera_from_ego` starts from the frame of the boxes that the tracker was given, and its
        name stays the same from frame to frame.
        """
        if len({camera.name for camera in cameras}) < len(cameras):
            raise InputError("Two cameras have the same name. Give each its own.")
        images, tracks = [_load(camera) for camera in cameras], self.tracker.tracks()
        wanted = (tracks.hits >= _MIN_HITS) & (tracks.unseen_s <= self.max_gap_s)
        missed, corrected = wanted & (tracks.unseen_s > 0), np.zeros(len(wanted), bool)
        views = {}
        for camera, image in zip(cameras, images, strict=True):
            boxes_px, clear = _in_view(camera, tracks, wanted)
            view = self._views.get(camera.name) or _View(image, self.settings)
            view.follow(tracks.ids[missed])
            rows, found_px = view.find(image, tracks.ids, boxes_px, clear & ~corrected)
            if len(rows):
                shifts_px = centres(found_px) - centres(boxes_px[rows])
                self.tracker.measure(tracks.ids[rows], *_bearings(camera, tracks.boxes[rows], shifts_px))
                corrected[rows] = True
            seen = clear & (tracks.unseen_s == 0)
            view.image, view.seen_ids, view.seen_px = image, tracks.ids[seen], boxes_px[seen]
            views[camera.name] = view
        self._views = views
        return tracks.ids[corrected]


class _View:
    """One camera's filters, and the detected tracks of its latest image. A detected track costs no filter."""

    def __init__(self, image: np.ndarray, settings: KCFSettings) -> None:
        self.image, self.seen_ids, self.seen_px = image, np.zeros(0, np.int64), np.zeros((0, 4))
        self._filters, self._ids = KCFBatch(image, [], settings), self.seen_ids

    def follow(self, missed_ids: np.ndarray) -> None:
        """Hold filters for these tracks alone. A newly missed one is learnt from the last image."""
        kept, new = np.isin(self._ids, missed_ids), np.isin(self.seen_ids, missed_ids)
        self._filters.keep(kept)
        if new.any():
            self._filters.add(self.image, self.seen_px[new])
        self._ids = np.concatenate([self._ids[kept], self.seen_ids[new]])

    def find(
        self, image: np.ndarray, ids: np.ndarray, boxes_px: np.ndarray, usable: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Which rows of the ascending `ids` are found near their expected boxes, and the boxes found."""
        rows = np.searchsorted(ids, self._ids)
        self._filters.keep(usable[rows])
        self._ids, rows = self._ids[usable[rows]], rows[usable[rows]]
        found_px = self._filters.update(image, boxes_px[rows])
        return rows[~self._filters.lost], found_px[~self._filters.lost]


def _load(camera: Camera) -> np.ndarray:
    image = as_rgb(np.array(camera.load_image()))  # a copy, as it is needed again after the next frame came
    if image.shape[:2] != (camera.height_px, camera.width_px):
        raise InputError(
            f"Camera '{camera.name}' is calibrated for {camera.width_px} x {camera.height_px} px, but its "
            f"image has {image.shape[1]} x {image.shape[0]}. Give the image as it was taken."
        )
    return image


def _sight_lines_m(camera: Camera, boxes: np.ndarray) -> np.ndarray:
    return boxes[:, :2] - invert(camera.camera_from_ego)[:2, 3]


def _in_view(camera: Camera, tracks: Tracks, wanted: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The tracks' (T, 4) 2D boxes, and which wanted ones are wholly in the image with little in front."""
    low, high = np.hsplit(project_boxes(camera, tracks.boxes), 2)
    sizes = high - low
    inside = (low > 0) & (high < [camera.width_px, camera.height_px]) & (sizes >= _MIN_SIDE_PX)
    clear, ranges_m = wanted & inside.all(1), np.hypot(*_sight_lines_m(camera, tracks.boxes).T)
    shared = (np.minimum(high[clear, None], high) - np.maximum(low[clear, None], low)).clip(0).prod(2)
    in_front = wanted & (ranges_m < ranges_m[clear, None])
    clear[clear] = (shared * in_front).sum(1) <= _MAX_HIDDEN * sizes[clear].prod(1)
    return np.hstack([low, sizes]), clear


def _bearings(camera: Camera, boxes: np.ndarray, shifts_px: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The (K, 2) places and (K, 2, 2) covariances of 3D boxes that appear shifted by (K, 2) pixels."""
    along = _sight_lines_m(camera, boxes)
    along /= np.linalg.norm(along, axis=1, keepdims=True)
    across, nudged = along[:, ::-1] * [-1, 1], boxes.copy()
    nudged[:, :2] += _NUDGE_M * across
    # A finite difference serves any lens and any mounting.
    before, after = project_boxes(camera, boxes), project_boxes(camera, nudged)
    px_per_m = (after - before).reshape(-1, 2, 2).mean(1) / _NUDGE_M
    squared = (px_per_m**2).sum(1)
    places_m = boxes[:, :2] + across * ((shifts_px * px_per_m).sum(1) / squared)[:, None]
    variances_m2 = (_NOISE_PX**2 + (_NOISE_WIDTHS * (before[:, 2] - before[:, 0])) ** 2) / squared
    axes = np.stack([_RANGE_NOISE_M * along, np.sqrt(variances_m2)[:, None] * across], axis=2)
    return places_m, axes @ axes.swapaxes(1, 2)
