"""Joins the nuScenes JSON tables into keyframe records.

The three large tables have millions of rows in trainval, so they are streamed, and only the fields that
keyframes use are kept.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.errors import InputError
from data_modules.files import read_json
from data_modules.sources.nuscenes_official import DETECTION_CLASS_BY_CATEGORY
from data_modules.validation.boxes import MAX_BOX_SIZE_M, find_valid_boxes

type Row = dict[str, Any]

BOX_REQUIREMENT = (
    f"Each box needs 3 finite coordinates, 3 sizes > 0 and <= {MAX_BOX_SIZE_M:g} m, and a nonzero quaternion."
)
_BOX_COLUMN_COUNT = 10
_VISIBILITY = {"v0-40": 0.2, "v40-60": 0.5, "v60-80": 0.7, "v80-100": 0.9}


def read_row_batches(path: Path, chunk_size: int = 2**18) -> Iterator[list[Row]]:
    """The objects of a JSON array, decoded about `chunk_size` characters at a time."""
    # After the first batch, a placeholder element stands for the rows that were already decoded.
    buffer, placeholder_count = "", 0
    try:
        with path.open(encoding="utf-8-sig") as file:
            # The read size doubles while no row boundary is found, which keeps the total time linear.
            while chunk := file.read(max(chunk_size, len(buffer))):
                buffer += chunk
                end = buffer.rfind("}") + 1
                try:
                    rows = json.loads(buffer[:end] + "]")
                except json.JSONDecodeError:  # the brace is in a string or closes a nested object
                    continue
                yield rows[placeholder_count:]
                buffer, placeholder_count = "[null" + buffer[end:], 1
        yield json.loads(buffer)[placeholder_count:]
    except (OSError, ValueError, RecursionError):
        read_json(path)  # raises the usual InputError, with the position in the whole file
        raise


def parse_boxes(records: list[Row]) -> tuple[np.ndarray, np.ndarray]:
    """(N, 10) rows of centre, size (width, length, height) and quaternion (w, x, y, z), and (N,) validity."""
    try:
        rows = [[*record["translation"], *record["size"], *record["rotation"]] for record in records]
        boxes = np.array(rows, np.float64).reshape(len(rows), _BOX_COLUMN_COUNT)
    except (TypeError, ValueError, OverflowError):
        if len(records) == 1:
            boxes = np.full((1, _BOX_COLUMN_COUNT), np.nan)
        else:
            boxes = np.concatenate([parse_boxes([record])[0] for record in records])
    return boxes, find_valid_boxes(boxes) & boxes[:, 6:].any(axis=1)


class KeyframeTables:
    """The tables in `directory`, joined by sample. A dangling token or a missing field raises KeyError.

    Attributes:
        class_by_category: The detection class of each category name, or None if it has none.
        samples_by_scene: The sample tokens of each scene name, in time order.
        annotation_count: The number of annotations, valid or not.
        invalid_annotation_samples: The sample token of each annotation that is skipped for an invalid box.
    """

    def __init__(self, directory: Path, lidar: str) -> None:
        self._directory, self._lidar = directory, lidar
        categories = {row["token"]: row["name"] for row in self._read_rows("category")}
        self.class_by_category = {name: DETECTION_CLASS_BY_CATEGORY.get(name) for name in categories.values()}
        self.is_simulated = all(log.get("location") == "simulated" for log in self._read_rows("log"))
        self.samples_by_scene = self._group_samples()
        sample_tokens = list(chain.from_iterable(self.samples_by_scene.values()))
        self._captures: dict[str, dict[str, Row | None]] = {token: {} for token in sample_tokens}
        self._join_captures()
        # By sample: row indices into `_boxes`, with (class, instance token) and visibility.
        self._annotations: dict[str, list[tuple]] = {token: [] for token in sample_tokens}
        self.annotation_count = 0
        self.invalid_annotation_samples: list[str] = []
        self._boxes = self._join_annotations(categories)

    def build_keyframe(self, sample_token: str) -> Row:
        """The sample's scan, cameras and annotations. Manifests hash its JSON, so the key order is fixed."""
        captures = self._captures[sample_token]
        if self._lidar not in captures:
            raise InputError(
                f"Sample {sample_token} has no {self._lidar} scan, only {', '.join(sorted(captures))}. "
                "Choose the channel with --lidar."
            )
        annotations = self._annotations[sample_token]
        return {
            "token": sample_token,
            "scan": captures[self._lidar],
            "cameras": [
                record for _, record in sorted(captures.items()) if record and "intrinsics" in record
            ],
            "boxes": self._boxes[[index for index, _, _ in annotations]].tolist(),
            "categories": [category for _, (category, _), _ in annotations],
            "track_ids": [instance_token for _, (_, instance_token), _ in annotations],
            "visibility": [visibility for _, _, visibility in annotations],
        }

    def _read_rows(self, table: str) -> Iterator[Row]:
        return chain.from_iterable(read_row_batches(self._directory / f"{table}.json"))

    def _group_samples(self) -> dict[str, list[str]]:
        scenes = list(self._read_rows("scene"))
        if len({scene["name"] for scene in scenes}) < len(scenes):
            raise InputError(
                f"Two scenes in {self._directory / 'scene.json'} have one name. Give each its own."
            )
        scene_names = {scene["token"]: scene["name"] for scene in scenes}
        samples_by_scene = defaultdict(list)
        for sample in sorted(self._read_rows("sample"), key=lambda sample: sample["timestamp"]):
            samples_by_scene[scene_names[sample["scene_token"]]].append(sample["token"])
        return dict(sorted(samples_by_scene.items()))

    def _join_captures(self) -> None:
        """Fill `_captures` by sample and channel. Channels that are never read, such as radars, get None."""
        sensors = {row["token"]: row for row in self._read_rows("sensor")}
        calibrations = {row["token"]: row for row in self._read_rows("calibrated_sensor")}
        captures_by_pose = defaultdict(list)
        for row in self._read_rows("sample_data"):
            if not row["is_key_frame"]:
                continue
            calibration = calibrations[row["calibrated_sensor_token"]]
            sensor = sensors[calibration["sensor_token"]]
            is_camera, capture = sensor["modality"] == "camera", None
            if is_camera or sensor["channel"] == self._lidar:
                capture = {
                    "channel": sensor["channel"],
                    "filename": row["filename"],
                    "timestamp": row["timestamp"],
                    "mount": calibration["translation"] + calibration["rotation"],
                    "pose": None,
                }
                if is_camera:
                    capture["size_px"] = [row["width"], row["height"]]
                    capture["intrinsics"] = calibration["camera_intrinsic"]
                captures_by_pose[row["ego_pose_token"]].append(capture)
            self._captures[row["sample_token"]][sensor["channel"]] = capture
        for pose in self._read_rows("ego_pose"):
            for posed_capture in captures_by_pose.get(pose["token"], ()):
                posed_capture["pose"] = pose["translation"] + pose["rotation"]
        for pose_token, captures in captures_by_pose.items():
            if captures[0]["pose"] is None:
                raise KeyError(pose_token)

    def _join_annotations(self, categories: dict[str, str]) -> np.ndarray:
        """Fill `_annotations` with the valid annotations, and return the (N, 10) boxes of all."""
        visibility = {row["token"]: _VISIBILITY.get(row["level"]) for row in self._read_rows("visibility")}
        class_names = {token: self.class_by_category[name] or name for token, name in categories.items()}
        instances = {
            row["token"]: (class_names[row["category_token"]], row["token"])
            for row in self._read_rows("instance")
        }
        box_batches = []
        for rows in read_row_batches(self._directory / "sample_annotation.json"):
            boxes, valid_mask = parse_boxes(rows)
            box_batches.append(boxes)
            for index, (row, is_valid) in enumerate(
                zip(rows, valid_mask, strict=True), self.annotation_count
            ):
                if is_valid:
                    annotation = (
                        index,
                        instances[row["instance_token"]],
                        visibility.get(row["visibility_token"]),
                    )
                    self._annotations[row["sample_token"]].append(annotation)
                else:
                    self.invalid_annotation_samples.append(row["sample_token"])
            self.annotation_count += len(rows)
        return np.concatenate(box_batches)
