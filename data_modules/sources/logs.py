"""A user's own logs: folders of scans, with boxes and poses in CSV files. The ego frame is the scan's."""

import argparse
import logging
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.errors import InputError, unknown_name
from data_modules.files import digest
from data_modules.frames import Boxes, Frame
from data_modules.geometry import crop_boxes
from data_modules.sources.coverage import keep_detected, require_agreement
from data_modules.sources.log_drives import Ends, find_drives, split_drives
from data_modules.sources.log_layout import find_scans, frame_name, frame_number
from data_modules.sources.log_scans import ScanReader, read_sample
from data_modules.sources.log_tables import Placed, Values, read_log_tables
from data_modules.sources.log_times import (
    DEFAULT_RATE_HZ,
    combine_row_times_s,
    merge_scan_times_s,
    parse_name_times_s,
)
from data_modules.sources.log_track_ids import TRACK_ID_SCOPES
from data_modules.sources.splitting import listing
from data_modules.validation.arrays import report_invalid
from data_modules.validation.boxes import check_same_frame
from data_modules.validation.scans import (
    BIN_DTYPES,
    MAX_FLOAT32_COORDINATE_M,
    are_scans_in_world_frame,
    do_scans_follow_poses,
    estimate_scan_centre_m,
)
from data_modules.validation.scores import add_score_scale_argument, probabilities
from data_modules.validation.scores import score_scale as infer_score_scale

logger = logging.getLogger(__name__)

_SAMPLE_SCAN_COUNT = 5
_SCAN_FRAMES = ("sensor", "world")

_NO_BOXES: Values = {"box": np.empty((0, 7)), "category": np.empty(0)}


class LogSource:
    """Scans in `.bin`, `.npy`, `.pcd` or `.ply` files, with `boxes.csv` and perhaps `poses.csv`.

    An option that is None is inferred from the data. One that would have no effect is an error.

    Args:
        root: Holds the CSV files. Each folder with scans, at any depth, is a scene.
        detections: A CSV file of detected boxes. `boxes.csv` then gives only their identities.
        bin_columns: The number of values per point in `.bin` files.
        bin_dtype: Their type: `float32`, `float64` or `float16`.
        intensity: Whether to read intensity, where the scans have it.
        intensity_field: The name of the field that holds it, or the index of its column.
        intensity_max: The intensity that becomes 1; by default 1. Scans that do not fit it are rejected.
        rate_hz: Scans per second, for logs with no `timestamp_s` column.
        scan_frame: `sensor`, or `world` if scans and boxes are in map coordinates.
        score_scale: `probability`, `percent` or `logit`.
        track_id_scope: `scene`, or `class` if objects of different classes may share an id.
        val_scenes: The scenes of `val`, separated by commas. By default, every fifth.
        include_unlabelled: Also yield the scans that have detections but no labels, as tracking needs.
        read_scans: False yields frames without points, for tracking by motion alone.
    """

    def __init__(
        self,
        root: Path,
        detections: Path | None = None,
        *,
        bin_columns: int | None = None,
        bin_dtype: str | None = None,
        intensity: bool = True,
        intensity_field: str | None = None,
        intensity_max: float | None = None,
        rate_hz: float | None = None,
        scan_frame: str | None = None,
        score_scale: str | None = None,
        track_id_scope: str | None = None,
        val_scenes: str | None = None,
        include_unlabelled: bool = False,
        read_scans: bool = True,
    ) -> None:
        if rate_hz is not None and not 0 < rate_hz < np.inf:
            raise InputError(f"`--rate-hz` must be > 0, got {rate_hz}.")
        if scan_frame is not None and scan_frame not in _SCAN_FRAMES:
            raise unknown_name("scan frame", scan_frame, _SCAN_FRAMES)
        self._scans = find_scans(root)
        tables = read_log_tables(root, self._scans, detections, track_id_scope, infer_times=rate_hz is None)
        self._truth, self._poses, self._detections = tables.truth, tables.poses, tables.detections
        scan_indices = self._select_scans(include_unlabelled)
        time_sources = self._compute_times(scan_indices, rate_hz)
        drives = find_drives(
            {
                scene: self._ends(scene)
                for scene in self._truth
                if self._truth[scene].keys() & scan_indices[scene]
            }
        )
        self._splits = split_drives(scan_indices, drives, val_scenes)
        if detections is not None:
            self._splits = keep_detected(self._splits, self._detections or {}, detections)
            if self._truth:
                require_agreement(self._boxes_of_all_frames(self._detections or {}), detections)
        scores = [values["score"] for values in _each(self._detections or {}) if "score" in values]
        self.has_scores = bool(scores)
        if score_scale is not None and not scores:
            raise InputError("`--score-scale` has no effect, since no detections have a `score`. Omit it.")
        self._scale = infer_score_scale(np.concatenate([[], *scores]), score_scale)
        self.read_scans = read_scans
        if not (read_scans or self._poses or scan_frame):  # only scans show whether poses are already applied
            self._is_world_frame, self._description = False, {"source": "frames", "simulated": False}
            return

        boxed = self._truth or self._detections or {}
        keys = [(s, index) for s in sorted(boxed) for index in sorted(boxed[s]) if index in scan_indices[s]]
        positions = np.linspace(0, len(keys) - 1, _SAMPLE_SCAN_COUNT).astype(int)
        sample = {self._scans[scene][index]: (scene, index) for scene, index in (keys[i] for i in positions)}
        self._reader = ScanReader(
            [path for scene in scan_indices for path in self._scans[scene]],
            list(sample),
            bin_columns=bin_columns,
            bin_dtype=bin_dtype,
            intensity=intensity,
            intensity_field=intensity_field,
            intensity_max=intensity_max,
        )
        scans = {
            sample[path]: points
            for path, points in read_sample(list(sample), self._reader.read_points).items()
        }
        self._infer_scan_frame(scans, scan_frame)
        pairs = [(points, boxed[scene][index]["box"]) for (scene, index), points in scans.items()]
        if not any(len(crop) for pair in pairs for crop in crop_boxes(*pair)):
            check_same_frame(*pairs[len(pairs) // 2])
        # An entry that is None equals an absent one, so folders whose content is unaffected still resume.
        self._description = {
            "source": "frames",
            "simulated": False,
            "splits_checksum": digest(self._splits),
            "csv_files_checksum": tables.checksum,
            # Not their sizes: a folder must resume once a cut-off scan has been copied again.
            "scan_names_checksum": digest([[path.name for path in paths] for paths in self._scans.values()]),
            "drives": drives or None,
            **self._reader.describe(),
            "rate_hz": float(rate_hz or DEFAULT_RATE_HZ),
            "scan_times": sorted(time_sources) or None,
            "scan_frame": "world" if self._is_world_frame else None,
            "scores": self._scale,
            "track_id_scope": "class" if tables.track_id_scope == "class" else None,
        }

    def scenes(self) -> dict[str, list[str]]:
        return self._splits

    def describe(self) -> dict[str, Any]:
        return self._description

    def frames(self, scene: str) -> Iterator[Frame]:
        ordered = sorted(self._times_s[scene].items(), key=lambda item: item[::-1])
        if self.read_scans:
            self._reader.check_layout(self._scans[scene][ordered[0][0]])
        for index, time_s in ordered:
            path = self._scans[scene][index]
            points = self._reader.read_points(path) if self.read_scans else np.empty((0, 3), np.float32)
            pose, sensor_m = self._get_pose(scene, index), np.zeros(3)
            if self._is_world_frame:
                sensor_m = estimate_scan_centre_m(points) if self.read_scans else sensor_m
                if pose is not None and self._are_poses_applied:
                    sensor_m = pose[:3, 3]
                if pose is None or self._are_poses_applied:
                    pose = np.eye(4)
            elif points.dtype != np.float32:
                if np.abs(estimate_scan_centre_m(points)).max() > MAX_FLOAT32_COORDINATE_M:
                    raise InputError(f"{path} is over 100 km from its origin. Set `--scan-frame world`.")
                points = points.astype(np.float32)
            # A scan with no row in boxes.csv may not have been labelled, so nothing in it counts as false.
            labels = self._truth.get(scene, {}).get(index)
            yield Frame(
                key=frame_name(path),
                timestamp_s=time_s,
                points=points,
                truth=None if labels is None else _boxes(labels),
                detections=self._detected_boxes(scene, index),
                world_from_ego=pose,
                sensor_position_m=(sensor_m[0], sensor_m[1]),
            )

    def _get_pose(self, scene: str, index: int) -> np.ndarray | None:
        return self._poses[scene][index]["pose"][0] if self._poses else None

    def _infer_scan_frame(self, scans: dict[tuple[str, int], np.ndarray], scan_frame: str | None) -> None:
        """From a sample of scans, by scene and index."""
        centres_m = np.array([estimate_scan_centre_m(points) for points in scans.values()])
        poses = [pose for key in scans if (pose := self._get_pose(*key)) is not None]
        positions_m = np.array(poses)[:, :3, 3] if poses else None
        self._is_world_frame = scan_frame == "world"
        if scan_frame is None and are_scans_in_world_frame(centres_m, positions_m):
            self._is_world_frame = True
            logger.info(
                "The scans and boxes are read as map coordinates. `--scan-frame sensor` overrides this."
            )
        # Then the poses give only the sensor's position: to apply them again would move the boxes twice.
        self._are_poses_applied = scan_frame == "world" or do_scans_follow_poses(centres_m, positions_m)

    def _boxes_of_all_frames(self, detections: Placed) -> Iterator[tuple[Boxes, Boxes]]:
        for scene, frames in self._truth.items():
            for index, values in frames.items():
                yield _boxes(detections.get(scene, {}).get(index, _NO_BOXES)), _boxes(values)

    def _detected_boxes(self, scene: str, index: int) -> Boxes | None:
        if self._detections is None:
            return None
        values = self._detections[scene].get(index, _NO_BOXES)
        scores = (
            probabilities(values["score"], self._scale) if "score" in values else np.ones(len(values["box"]))
        )
        return Boxes(values["box"], values["category"].tolist(), scores=scores)

    def _select_scans(self, include_unlabelled: bool) -> dict[str, set[int]]:
        """The indices of the scans to yield, by scene."""
        detections = self._detections or {}
        selected = {scene: set(frames) for scene, frames in (self._truth or detections).items()}
        unlabelled = {scene: frames.keys() - selected.get(scene, ()) for scene, frames in detections.items()}
        if include_unlabelled:
            selected |= {scene: selected.get(scene, set()) | indices for scene, indices in unlabelled.items()}
        elif scan_count := sum(map(len, unlabelled.values())):
            box_count = sum(len(detections[s][index]["box"]) for s in unlabelled for index in unlabelled[s])
            logger.warning(
                f"{scan_count:,} scans have no labels in boxes.csv, "
                f"so their {box_count:,} detections are left out."
            )
        if absent := sorted(self._scans.keys() - selected.keys()):
            logger.warning(f"{len(absent)} scenes have no boxes and are left out: {listing(absent)}.")
        if not self._poses:
            return selected
        for scene, indices in selected.items():
            if absent_indices := indices - self._poses.get(scene, {}).keys():
                problem = f"scans of {scene} have no row (first: {self._scans[scene][min(absent_indices)]})"
                report_invalid(len(absent_indices), len(indices), "poses.csv", problem, "Add their poses.")
                indices -= absent_indices
        return selected

    def _compute_times(self, scan_indices: dict[str, set[int]], rate_hz: float | None) -> set[str]:
        """Set the time of each selected scan. Returns the methods used besides a column or a rate as such."""
        tables = {"poses.csv": self._poses, "boxes.csv": self._truth, "detections": self._detections or {}}
        self._times_s: dict[str, dict[int, float]] = {}
        self._timed_scenes: set[str] = set()
        methods = set()
        for scene, indices in scan_indices.items():
            clocks: list[dict[int, float]] = []
            for name, table in tables.items():
                row_times_s = {
                    i: v["timestamp_s"] for i, v in table.get(scene, {}).items() if "timestamp_s" in v
                }
                if not row_times_s or any(clock.keys() >= indices for clock in clocks):
                    continue
                clocks.append(combine_row_times_s(row_times_s, f"{name} of scene {scene}"))
                if any(clocks[-1].get(index) != values[0] for index, values in row_times_s.items()):
                    methods.add("median of rows")
                if name == "detections" and self._truth:
                    methods.add("detections")
            names = [frame_name(path) for path in self._scans[scene]]
            nominal_times_s = parse_name_times_s(names) if rate_hz is None else None
            has_name_times = nominal_times_s is not None
            if nominal_times_s is None:
                nominal_times_s = np.arange(len(names)) / (rate_hz or DEFAULT_RATE_HZ)
            elif not clocks:
                methods.add("scan names")
            times_s = merge_scan_times_s(clocks, nominal_times_s, is_nominal_rate_known=has_name_times)
            self._times_s[scene] = {index: float(times_s[index]) for index in indices}
            if clocks or has_name_times:
                self._timed_scenes.add(scene)
        if "scan names" in methods:
            logger.info("The scans' times are read from their names. `--rate-hz` overrides this.")
        if self._timed_scenes == scan_indices.keys():
            if rate_hz is not None:
                raise InputError("`--rate-hz` has no effect, since `timestamp_s` gives the times. Omit it.")
        elif rate_hz is None:
            logger.info(
                f"Scans without times are taken to be at {DEFAULT_RATE_HZ:g} Hz. `--rate-hz` overrides this."
            )
        return methods

    def _ends(self, scene: str) -> Ends:
        truth = self._truth[scene]
        times_s = {index: time_s for index, time_s in self._times_s[scene].items() if index in truth}
        first, last = min(times_s, key=times_s.__getitem__), max(times_s, key=times_s.__getitem__)
        clock = times_s[first], times_s[last]
        if scene not in self._timed_scenes:
            clock = frame_number(self._scans[scene][first]), frame_number(self._scans[scene][last])

        def places_m(index: int) -> dict[str, np.ndarray]:
            return dict(zip(truth[index]["track_id"].tolist(), truth[index]["box"][:, :2], strict=True))

        return Ends(
            clock, times_s[last] - times_s[first], len(times_s) - 1, (places_m(first), places_m(last))
        )


def _each(placed: Placed) -> Iterator[Values]:
    return (values for frames in placed.values() for values in frames.values())


def _boxes(values: Values) -> Boxes:
    track_ids = values["track_id"].tolist() if "track_id" in values else None
    return Boxes(values["box"], values["category"].tolist(), track_ids)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add, inferred = parser.add_argument, "(default: inferred)"
    add("--bin-columns", type=int, metavar="N", help=f"values per point in .bin files {inferred}")
    add("--bin-dtype", choices=BIN_DTYPES, help=f"their type {inferred}")
    add("--no-intensity", dest="intensity", action="store_false", help="keep only x, y and z")
    add("--intensity-field", metavar="NAME", help=f"a field's name, or a column's index {inferred}")
    add("--intensity-max", type=float, help="the sensor's highest intensity (default: 1)")
    add("--rate-hz", type=float, help="scans per second, for logs without times (default: 10)")
    add("--scan-frame", choices=_SCAN_FRAMES, help=f"the frame of the scans and boxes {inferred}")
    add_score_scale_argument(parser)
    add("--track-id-scope", choices=TRACK_ID_SCOPES, help=f"within what a track_id is unique {inferred}")
    add("--val-scenes", metavar="A,B", help="the scenes of val (default: every fifth)")
