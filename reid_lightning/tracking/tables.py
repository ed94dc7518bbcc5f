"""Tracking an observation table, scoring that against its identities, and keeping the confident tracks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from tqdm import tqdm

from data_modules.errors import InputError
from data_modules.store import Observations
from data_modules.table import write_table
from data_modules.validation.scores import probabilities, score_scale
from reid_lightning.tracking.displacements import Detections
from reid_lightning.tracking.metrics import Overlaps, TrackScores, score_tracks
from reid_lightning.tracking.sensor_motion import SensorMotion, infer_sensor_motion, is_near_origin
from reid_lightning.tracking.settings import TrackerSettings
from reid_lightning.tracking.steps import Step
from reid_lightning.tracking.table_frames import Scenes, find_scan_times
from reid_lightning.tracking.table_frames import frames_of as frames_of

if TYPE_CHECKING:
    from reid_lightning.matcher import Encodings, Matcher

_MIN_ROWS_TO_REJECT = 10
_ROWS_AT_ONCE = 512
_SURE_MARGIN, _SURE_LENGTH, _SURE_SCORE = 1.0, 3, 0.4


@dataclass(frozen=True)
class TableTracks:
    """For each row of a table."""

    ids: np.ndarray  # unique over all scenes; -1 for a row that was not tracked
    margins: np.ndarray  # see `Tracker.margins`


@dataclass(frozen=True)
class TableDetections:
    """A table with the time of each row's scan, and its score as a probability."""

    table: Observations
    scan_times_s: np.ndarray  # (N,) from `find_scan_times`
    scores: np.ndarray  # (N,) from `read_scores`

    def get_frame(self, rows: np.ndarray) -> Detections:
        categories = np.array(self.table.category_names)[self.table.category[rows]]
        return Detections(
            self.scan_times_s[rows[0]], self.table.numbers("box")[rows], categories, self.scores[rows]
        )


def read_scores(table: Observations, scale_option: str | None = None) -> np.ndarray:
    """(N,) probabilities, 1 where a row has no score. `scale_option` is the value of `--score-scale`."""
    scores = table.numbers("score")
    return np.nan_to_num(probabilities(scores, score_scale(scores, scale_option)), nan=1)


def read_detections(
    table: Observations,
    scenes: Sequence[str] | None = None,
    scan_duration_s: float | None = None,
    scale_option: str | None = None,
) -> TableDetections:
    """The last two arguments are the values of `--scan-duration-s` and `--score-scale`."""
    if scale_option and np.isnan(table.numbers("score")).all():
        raise InputError(f"`--score-scale` has no effect, since {table.table} has no `score`. Omit it.")
    return TableDetections(
        table, find_scan_times(table, scenes, scan_duration_s), read_scores(table, scale_option)
    )


def in_sensor_frame(table: Observations, rows: np.ndarray) -> bool:
    """Whether boxes may move with the sensor: `range_m` is their distance from 0, or most lie near 0."""
    boxes, ranges_m = table.numbers("box")[rows], table.numbers("range_m")[rows]
    if np.isfinite(ranges_m).mean() > 0.5:
        return bool(np.nanmedian(np.abs(np.hypot(boxes[:, 0], boxes[:, 1]) - ranges_m)) < 1)
    return is_near_origin(boxes)


def infer_table_motion(
    detections: TableDetections,
    scenes: Scenes,
    moving_sensor: bool | None = None,
    forward_yaw_rad: float | None = None,
) -> dict[str, SensorMotion]:
    """`infer_sensor_motion` for the frames from `frames_of`."""
    frames_by_scene = {
        name: [detections.get_frame(rows) for rows in frames]
        if moving_sensor or in_sensor_frame(detections.table, np.concatenate(frames))
        else []
        for name, frames in scenes.items()
    }
    return infer_sensor_motion(frames_by_scene, moving_sensor, forward_yaw_rad)


def _encoded(
    table: Observations, frames: list[np.ndarray], matcher: "Matcher | None"
) -> Iterator["Encodings | None"]:
    """Each frame's encodings, worked out several frames at a time."""
    size = max(1, _ROWS_AT_ONCE * len(frames) // sum(map(len, frames)))
    for start in range(0, len(frames), size):
        batch, end = frames[start : start + size], 0
        encodings = matcher.encode_rows(table, np.concatenate(batch)) if matcher else None
        for rows in batch:
            end += len(rows)
            yield None if encodings is None else encodings[end - len(rows) : end]


def track_table(
    table: Observations,
    scenes: Scenes,
    matcher: "Matcher | None" = None,
    *,
    detections: TableDetections | None = None,
    motions: Mapping[str, SensorMotion] | None = None,
    settings: TrackerSettings | None = None,
    watch: Callable[[Step], None] | None = None,
) -> TableTracks:
    """Track the frames from `frames_of`. Identities play no part.

    `detections` and each scene's `motions` are inferred unless given. `watch` is shown each frame.
    """
    detections = detections or read_detections(table, list(scenes))
    motions = motions or infer_table_motion(detections, scenes)
    tracks, first_id = TableTracks(np.full(len(table), -1), np.zeros(len(table))), 0
    with tqdm(desc="Tracking", total=sum(map(len, scenes.values())), unit="frame", delay=2) as progress:
        for scene, frames in scenes.items():
            tracker = motions[scene].make_tracker(matcher, settings)
            for rows, encodings in zip(frames, _encoded(table, frames, matcher), strict=True):
                time_s, boxes, names, scores = detections.get_frame(rows)
                ids = tracker.update(time_s, boxes, names.tolist(), scores=scores, encodings=encodings)
                tracks.ids[rows], tracks.margins[rows] = ids + first_id, tracker.margins
                if watch:
                    watch(Step.of(scene, "", time_s, boxes, ids, tracker, first_id))
                progress.update()
            first_id = int(tracks.ids[np.concatenate(frames)].max()) + 1
    return tracks


def require_continued_tracks(table: Observations, ids: np.ndarray) -> None:
    """Raise `InputError` if many rows were tracked, and each is a track of its own."""
    if ids.max() + 1 == np.count_nonzero(ids >= 0) >= _MIN_ROWS_TO_REJECT:
        raise InputError(
            f"No observation of {table.table} continues a track. Check that boxes are in metres, that "
            "`timestamp_s` is in seconds, and that a `scene` spans several scans less than `max_gap_s` apart."
        )


def score_table(table: Observations, scenes: Scenes, ids: np.ndarray) -> TrackScores:
    """Score each row's track (-1: none) against its identity. A row with no identity is a false positive."""

    def overlaps(rows: np.ndarray) -> Overlaps:
        true, tracked = rows[table.identity[rows] >= 0], rows[ids[rows] >= 0]
        return Overlaps(table.identity[true], ids[tracked], 1.0 * (true[:, None] == tracked))

    return sum((score_tracks(map(overlaps, frames)) for frames in scenes.values()), TrackScores())


def confident_tracks(
    table: Observations, tracks: TableTracks, scores: np.ndarray | None = None
) -> np.ndarray:
    """For each row, the number of its piece of track, or -1 if that piece is short or has low scores.

    Tracks are cut wherever another assignment came close, since a wrong join teaches a model that two
    objects are one, while a needless cut costs only a few pairs.
    """
    scores = read_scores(table) if scores is None else scores
    order = np.lexsort((table.numbers("timestamp_s"), tracks.ids))
    pieces = np.empty(len(table), np.int64)
    pieces[order] = np.cumsum(tracks.margins[order] < _SURE_MARGIN) - 1
    lengths = np.bincount(pieces)
    sure = (lengths >= _SURE_LENGTH) & (np.bincount(pieces, scores) >= _SURE_SCORE * lengths)
    return np.where(sure[pieces] & (tracks.ids >= 0), pieces, -1)


def write_training_table(path: Path, table: Observations, identities: np.ndarray) -> None:
    """The rows whose new identity is not -1. The rest are left out, as a null would mean "false positive"."""
    if not (rows := np.flatnonzero(identities >= 0)).size:
        raise InputError(f"No track of {table.table} is confident enough to train on. Give longer scenes.")
    columns: dict[str, Any] = {
        "observation_id": table.ids[rows],
        "track_id": identities[rows].astype(str).tolist(),
        "scene": [table.scene_names[i] for i in table.scene[rows]],
        "category": [table.category_names[i] for i in table.category[rows]],
    }
    for name in ("timestamp_s", "box", "score", "range_m"):
        if name in table.columns:
            columns[name] = table.numbers(name)[rows].tolist()
    if "points" in table.clouds:
        width = 4 if "intensity" in table.columns else 3
        columns["points"] = [table.clouds["points"][row][:, :width] for row in rows]
    if table.images is not None:
        columns["image"] = [table.images[row].tobytes() or None for row in rows]
    write_table(path, columns, table.made_by | {"identities": "tracker"})
