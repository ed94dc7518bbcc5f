"""KITTI's text files: calibration, poses, labels and detections."""

import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from data_modules.errors import InputError
from data_modules.files import read_text
from data_modules.geometry import invert, rigid, transform_points
from data_modules.sources.geodetic import convert_geodetic_to_local
from data_modules.validation.arrays import report_invalid
from data_modules.validation.boxes import MAX_BOX_SIZE_M

DONT_CARE = "dontcare"
_LINE_REMEDY = ". Correct the line, or remove it."
_AB3DMOT_CLASSES = {1: "pedestrian", 2: "car", 3: "cyclist"}
# The tracking download's spelling of each key, and the object benchmark's.
_OTHER_SPELLINGS = {"R0_rect": "R_rect", "Tr_velo_to_cam": "Tr_velo_cam", "Tr_imu_to_velo": "Tr_imu_velo"}


@dataclass(frozen=True)
class Calibration:
    """`rect` is the rectified reference camera that labels are in; `camera` is the left colour camera."""

    rect_from_lidar: np.ndarray  # (4, 4)
    camera_from_lidar: np.ndarray  # (4, 4)
    intrinsics: np.ndarray  # (3, 3)
    lidar_from_imu: np.ndarray | None  # (4, 4)

    def lidar_boxes(self, labels: Sequence["Label"]) -> np.ndarray:
        """Our (K, 7) boxes in the LiDAR's frame. KITTI gives the bottom centre, with y pointing down."""
        height, width, length, x, y, z, turn = np.reshape([label.box for label in labels], (-1, 7)).T
        lidar_from_rect = np.linalg.inv(self.rect_from_lidar)
        centres = transform_points(lidar_from_rect, np.column_stack([x, y - height / 2, z]))
        heading = lidar_from_rect[:2, [0, 2]] @ np.stack([np.cos(turn), -np.sin(turn)])
        return np.column_stack([centres, length, width, height, np.arctan2(heading[1], heading[0])])


@dataclass(frozen=True)
class Label:
    """One line of a label or detection file."""

    frame: int
    track_id: int
    category: str
    rectangle_px: Sequence[float]  # left, top, right, bottom
    box: Sequence[float]  # height, width, length, x, y, z, rotation_y
    score: float


def _lines(path: Path) -> Iterator[tuple[str, list[str]]]:
    """Each line's place, for messages, and its words."""
    for number, line in enumerate(read_text(path).splitlines(), start=1):
        if words := re.findall(r'[^\s,;"]+', line):
            yield f"{path}, line {number}", words


def _numbers(place: str, words: Sequence[str]) -> list[float]:
    try:
        values = list(map(float, words))
        if all(map(math.isfinite, values)):
            return values
    except ValueError:
        pass
    raise InputError(f"{place} has something other than a finite number{_LINE_REMEDY}")


def read_calibration(path: Path) -> Calibration:
    entries = {words[0].rstrip(":"): (place, words[1:]) for place, words in _lines(path)}
    entries = {_OTHER_SPELLINGS.get(key, key): entry for key, entry in entries.items()}

    def matrix(key: str, columns: int) -> np.ndarray:
        values = _numbers(*entries[key]) if key in entries else []
        result = np.eye(4)
        if len(values) == 3 * columns:
            result[:3, :columns] = np.reshape(values, (3, columns))
        if len(values) != 3 * columns or abs(np.linalg.det(result)) < 1e-6:
            raise InputError(
                f"{path} has no valid 3 x {columns} matrix {key}. Give KITTI's calibration file."
            )
        return result

    projection = matrix("P2", 4)
    intrinsics = projection[:3, :3]
    rect_from_lidar = matrix("R_rect", 3) @ matrix("Tr_velo_cam", 4)
    camera_from_rect = rigid(np.eye(3), np.linalg.solve(intrinsics, projection[:3, 3]))
    lidar_from_imu = matrix("Tr_imu_velo", 4) if "Tr_imu_velo" in entries else None
    return Calibration(rect_from_lidar, camera_from_rect @ rect_from_lidar, intrinsics, lidar_from_imu)


def read_poses(path: Path, lidar_from_imu: np.ndarray) -> list[np.ndarray]:
    """Each frame's `world_from_lidar`. The world's axes are east, north and up, from the first position."""
    rows = [_numbers(place, words) for place, words in _lines(path)]
    if not rows or any(len(row) < 6 or abs(row[0]) >= 90 for row in rows):
        raise InputError(f"{path} needs latitude, longitude, altitude, roll, pitch and yaw on every line.")
    values = np.array([row[:6] for row in rows])
    positions_m = convert_geodetic_to_local(values[:, :3], values[0, :3])
    rotations = Rotation.from_euler("xyz", values[:, 3:]).as_matrix()
    return [
        rigid(rotation, position_m) @ invert(lidar_from_imu)
        for rotation, position_m in zip(rotations, positions_m, strict=True)
    ]


def read_labels(path: Path, frame: int | None = None) -> list[Label]:
    """The valid lines of one label or detection file. `frame` is for a file whose lines do not give it."""
    return [label for _, label in read_label_files({path: frame})]


def read_label_files(frame_by_path: Mapping[Path, int | None]) -> list[tuple[Path, Label]]:
    """As `read_labels`, with each label's file. Invalid lines are counted over all the files together."""
    labels, problems = [], []
    for path, frame in frame_by_path.items():
        for location, words in _lines(path):
            try:
                labels.append(
                    (path, _parse_label(location, words if frame is None else [str(frame), *words]))
                )
            except InputError as error:
                problems.append(str(error).removesuffix(_LINE_REMEDY))
    if problems:
        source = os.path.commonpath(list(frame_by_path))
        problem = f"lines are invalid (first: {problems[0]})"
        report_invalid(len(problems), len(problems) + len(labels), source, problem, "Correct or remove them.")
    return labels


def _parse_label(location: str, words: list[str]) -> Label:
    """A tracking line, an object line after its frame number (VirConv), or an AB3DMOT detection."""
    if len(words) in (16, 17) and words[1][0].isalpha():
        words = [words[0], "-1", *words[1:]]
    if len(words) == 15 and words[2].lstrip("-")[:1].isdigit():
        frame, class_id, *values = _numbers(location, words)
        if class_id not in _AB3DMOT_CLASSES:
            raise InputError(f"{location} has class {class_id:g}, not 1 (pedestrian), 2 (car) or 3 (cyclist)")
        label = Label(int(frame), -1, _AB3DMOT_CLASSES[int(class_id)], values[:4], values[5:12], values[4])
    elif len(words) in (17, 18) and words[2][0].isalpha():
        frame, track_id, *values = _numbers(location, [*words[:2], *words[6:], "1"])
        label = Label(int(frame), int(track_id), words[2].lower(), values[:4], values[4:11], values[11])
    else:
        raise InputError(
            f"{location} is neither a KITTI line (frame, optional id, class, 14 numbers, optional score) "
            "nor an AB3DMOT detection (15 numbers)"
        )
    if frame < 0 or frame != label.frame:
        raise InputError(f"{location}: the frame number must be an integer >= 0, got {frame:g}")
    if label.category != DONT_CARE and not 0 < min(label.box[:3]) <= max(label.box[:3]) <= MAX_BOX_SIZE_M:
        raise InputError(f"{location} has no 3D box: a size is <= 0 or > {MAX_BOX_SIZE_M:g} m")
    return label
