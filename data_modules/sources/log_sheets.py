"""The CSV files of a user's own logs: boxes and poses."""

import logging
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
from scipy.spatial.transform import Rotation

from data_modules.delimited import MISSING_CELLS, Sheet, read_sheet
from data_modules.errors import InputError
from data_modules.files import read_text
from data_modules.sources.geodetic import convert_geodetic_to_local
from data_modules.sources.log_layout import get_natural_sort_key
from data_modules.sources.log_times import UNITS_PER_SECOND, are_plausible_steps, infer_unix_unit
from data_modules.validation.arrays import MAX_INVALID_FRACTION, report_invalid
from data_modules.validation.boxes import MAX_BOX_SIZE_M, find_valid_boxes
from data_modules.validation.columns import COLUMN_ALIASES, find_columns
from data_modules.validation.timestamps import find_valid_timestamps

logger = logging.getLogger(__name__)

_BOX_COLUMNS = ("x", "y", "z", "length", "width", "height", "yaw")
_QUATERNION = ("qx", "qy", "qz", "qw")
_GEODETIC_COLUMNS = (("latitude", "lat"), ("longitude", "lon", "lng"), ("altitude", "alt", "z"))
_TIME_COLUMN = re.compile(r"(?:header[._])?(?:time_?stamp|time|stamp)(?:_(s|ms|us|ns))?")
_MAX_ANGLE_RAD = 4 * np.pi  # tighter than for tables, since a drive's heading may span only a few degrees
_MAX_DEGREE_FRACTION = 0.001  # on a straight road, few angles in degrees exceed `_MAX_ANGLE_RAD`
_MIN_ROWS_FOR_OUTLIER = 5
_MAX_HEADER_CHARACTERS = 2**14
_MAX_STEP_DEGREES = 0.01  # about 1 km


@dataclass
class Rows:
    """A sheet, its values by name with one entry per row, and the (R,) mask of the rows to use."""

    sheet: Sheet
    is_valid: np.ndarray
    values: dict[str, np.ndarray] = field(default_factory=dict)

    def error(self, row: int, problem: str) -> InputError:
        return InputError(f"{self.sheet.path}, line {self.sheet.lines[row]}: {problem}")

    def skip_invalid(self, is_invalid: np.ndarray, problem: str, remedy: str) -> None:
        """Skip the rows of the (R,) mask and log their count. `problem` completes "3 of 900 rows ..."."""
        if (is_invalid := is_invalid & self.is_valid).any():
            problem = f"rows {problem} (first: line {self.sheet.lines[is_invalid.argmax()]})"
            report_invalid(int(is_invalid.sum()), int(self.is_valid.sum()), self.sheet.path, problem, remedy)
            self.is_valid &= ~is_invalid

    def skip_inconsistent(self, is_inconsistent: np.ndarray, problem: str, remedy: str) -> None:
        """As `skip_invalid`, for faults that indicate a wrong convention unless they are rare."""
        rows = np.flatnonzero(is_inconsistent & self.is_valid)
        row_count = int(self.is_valid.sum())
        if len(rows) > max(MAX_INVALID_FRACTION * row_count, row_count >= _MIN_ROWS_FOR_OUTLIER):
            raise self.error(rows[0], f"{len(rows):,} of {row_count:,} rows {problem}. {remedy}")
        self.skip_invalid(is_inconsistent, problem, remedy)

    def parse_numbers(self, name: str) -> np.ndarray:
        """The column's (R,) values. Rows without a finite number are skipped, and hold 0."""
        values, is_text = self.sheet.parse_floats(name)
        example = self.sheet.columns[name][(is_text & self.is_valid).argmax()][:40]
        remedy = "Write a finite number, such as 1234.5."
        self.skip_inconsistent(is_text, f"have text in `{name}`, such as {example!r}", remedy)
        self.skip_invalid(~np.isfinite(values), f"have an empty, NaN or infinite `{name}`", remedy)
        return np.where(np.isfinite(values), values, 0)

    def parse_angles_rad(self, name: str) -> np.ndarray:
        angles_rad = self.parse_numbers(name)
        is_too_large = (np.abs(angles_rad) > _MAX_ANGLE_RAD) & self.is_valid
        remedy = "Write radians, within two turns of 0."
        degree_rows = np.flatnonzero(is_too_large & (np.abs(angles_rad) <= 360))
        if len(degree_rows) > max(1, _MAX_DEGREE_FRACTION * len(angles_rad)):
            raise self.error(degree_rows[0], f"`{name}` seems to be in degrees. {remedy}")
        self.skip_inconsistent(is_too_large, f"have a `{name}` in degrees or out of range", remedy)
        return angles_rad

    def list_scene_rows(self) -> list[np.ndarray]:
        """For each value of `scene`, the index of one valid row per frame, in the order of the frames."""
        columns = self.sheet.columns
        row_by_frame_by_scene: dict[str, dict[str, int]] = defaultdict(dict)
        for row in np.flatnonzero(self.is_valid).tolist():
            row_by_frame_by_scene[columns["scene"][row] if "scene" in columns else ""][
                columns["frame"][row]
            ] = row
        return [
            np.array([row_by_frame[frame] for frame in sorted(row_by_frame, key=get_natural_sort_key)])
            for row_by_frame in row_by_frame_by_scene.values()
        ]


def _open(path: Path, required: tuple[str, ...], *, infer_times: bool) -> Rows:
    sheet = read_sheet(path, ("frame", *required), allow_overlong_rows=True)
    if not sheet.lines:
        raise InputError(f"{path} has a header but no rows. Fill it in.")
    rows = Rows(sheet, np.ones(len(sheet.lines), bool))
    is_overlong = np.isin(np.arange(len(sheet.lines)), sheet.overlong_rows)
    rows.skip_inconsistent(is_overlong, "have more cells than the header", "Remove the extra ones.")
    filled_names = [name for name, cells in sheet.columns.items() if any(cells)]
    for name in COLUMN_ALIASES:
        if (given := find_columns(name, filled_names)) and given[0] != name:
            sheet.columns[name] = sheet.columns[given[0]]
            logger.info(f"{path}: `{given[0]}` is read as `{name}`. A `{name}` column overrides this.")
    if "timestamp_s" in filled_names:
        times_s = rows.parse_numbers("timestamp_s")
    elif infer_times and (names := [name for name in filled_names if _TIME_COLUMN.fullmatch(name)]):
        times_s = _convert_times_s(rows, names[0])
        sheet.columns["timestamp_s"] = list(map(repr, times_s.tolist()))
    else:
        if infer_times and (names := [name for name in filled_names if re.match(r"time|stamp", name)]):
            logger.warning(
                f"{path}: `{names[0]}` is not read. For real times, give seconds as `timestamp_s`."
            )
        return rows
    rows.values["timestamp_s"] = times_s
    is_too_large = ~find_valid_timestamps(np.where(rows.is_valid, times_s, np.nan), str(path))
    rows.skip_invalid(is_too_large, "have a `timestamp_s` that is too large", "Write seconds.")
    return rows


def _convert_times_s(rows: Rows, name: str) -> np.ndarray:
    """The (R,) seconds of a column such as `timestamp` or `time_ms`, which holds numbers or ISO 8601 text."""
    sheet, remedy = rows.sheet, "Give seconds as `timestamp_s`, or set `--rate-hz` to ignore the column."
    values, is_text = sheet.parse_floats(name)
    for row in np.flatnonzero(is_text):
        with suppress(ValueError, OverflowError):
            time = datetime.fromisoformat(sheet.columns[name][row])
            values[row] = time.replace(tzinfo=time.tzinfo or UTC).timestamp()
    rows.skip_invalid(~np.isfinite(values), f"have no number or ISO 8601 time in `{name}`", remedy)
    if (unit := infer_unix_unit(values[rows.is_valid])) is None:
        suffix = name.rpartition("_")[2]
        unit = suffix if suffix in UNITS_PER_SECOND else "s"
        steps = np.concatenate([np.diff(values[scene_rows]) for scene_rows in rows.list_scene_rows()])
        may_be_counter = unit != suffix and not (values[rows.is_valid] % 1).any()
        if len(steps) and (may_be_counter or not are_plausible_steps(steps / UNITS_PER_SECOND[unit])):
            raise InputError(f"{sheet.path}: `{name}` is not clearly a scan time in a known unit. {remedy}")
    logger.info(f"{sheet.path}: `{name}` is read as the time in {unit}. `--rate-hz` overrides this.")
    return values / UNITS_PER_SECOND[unit]


def read_boxes(path: Path, *, are_detections: bool = False, infer_times: bool = True) -> Rows:
    """`box` (R, 7), `category`, and `track_id`, `score` and `timestamp_s` where the file has them.

    Labels, which have a `track_id`, have no `score`; with `are_detections` it is the reverse.
    `infer_times` allows a time column with a name other than `timestamp_s`.
    """
    rows = _open(path, _BOX_COLUMNS, infer_times=infer_times)
    sheet, values = rows.sheet, rows.values
    values["box"] = np.column_stack(
        [*map(rows.parse_numbers, _BOX_COLUMNS[:6]), rows.parse_angles_rad("yaw")]
    )
    rows.skip_invalid(
        ~find_valid_boxes(values["box"]),
        f"have a length, width or height <= 0 or > {MAX_BOX_SIZE_M:g}",
        "Write metres.",
    )
    values["category"] = np.full(len(sheet.lines), "object")
    if any(sheet.columns.get("category", ())):
        values["category"] = np.array([name.lower() for name in sheet.columns["category"]])
        rows.skip_inconsistent(values["category"] == "", "have no `category`", "Name the class of every box.")
    track_ids = [re.sub(r"^(-?\d+)[.,]0$", r"\1", cell) for cell in sheet.columns.get("track_id", ())]
    lacks_id = np.array([track_id.lower() in ("-1", *MISSING_CELLS) for track_id in track_ids], bool)
    if not are_detections and not lacks_id.all():
        values["track_id"] = np.array(track_ids)
        rows.skip_inconsistent(lacks_id, "have no `track_id`", "Give every box one, or remove those rows.")
    elif any(sheet.columns.get("score", ())):
        values["score"] = rows.parse_numbers("score")
    return rows


def read_poses(path: Path, *, infer_times: bool = True) -> Rows:
    """`pose` (R, 4, 4), which takes scan coordinates to the world, and `timestamp_s` if the file has it."""
    header_words = set(re.findall(r"\w+", read_text(path)[:_MAX_HEADER_CHARACTERS].lower()))
    geodetic_names = [
        name for aliases in _GEODETIC_COLUMNS for name in [a for a in aliases if a in header_words][:1]
    ]
    is_geodetic = len(geodetic_names) == 3 and not header_words >= set("xyz")
    rows = _open(path, tuple(geodetic_names if is_geodetic else "xyz"), infer_times=infer_times)
    sheet = rows.sheet
    poses = np.tile(np.eye(4), (len(sheet.lines), 1, 1))
    poses[:, :3, 3] = _convert_geodetic_columns(rows, geodetic_names) if is_geodetic else _parse_xyz_m(rows)
    if all(name in sheet.columns for name in _QUATERNION):
        quaternions = np.column_stack([rows.parse_numbers(name) for name in _QUATERNION])
        is_unit = np.abs(np.linalg.norm(quaternions, axis=1) - 1) < 0.02
        rows.skip_invalid(~is_unit, "have no unit quaternion in qw, qx, qy and qz", "Correct them.")
        rotations = Rotation.from_quat(quaternions[rows.is_valid])
    elif "yaw" in sheet.columns:
        level = np.zeros(len(sheet.lines))
        angles_rad = [
            rows.parse_angles_rad(name) if name in sheet.columns else level
            for name in ("roll", "pitch", "yaw")
        ]
        rotations = Rotation.from_euler("xyz", np.column_stack(angles_rad)[rows.is_valid])
    else:
        raise InputError(f"{path} has no rotation. Add the column yaw, or the columns qw, qx, qy and qz.")
    poses[rows.is_valid, :3, :3] = rotations.as_matrix()
    rows.values["pose"] = poses
    return rows


def _parse_xyz_m(rows: Rows) -> np.ndarray:
    positions_m = np.column_stack([rows.parse_numbers(axis) for axis in "xyz"])
    if any(_is_geodetic_path(positions_m[scene_rows, :2]) for scene_rows in rows.list_scene_rows()):
        raise InputError(
            f"{rows.sheet.path}: `x` and `y` seem to be degrees, not metres. Name the columns "
            "`latitude` and `longitude`; or, for a fixed sensor, give every row the same position."
        )
    return positions_m


def _convert_geodetic_columns(rows: Rows, names: list[str]) -> np.ndarray:
    """(R, 3) metres east, north and up of each scene's median position."""
    coordinates = np.column_stack([rows.parse_numbers(name) for name in names])
    is_position = (np.abs(coordinates[:, :2]) <= [89.9, 360]).all(axis=1) & coordinates[:, :2].any(axis=1)
    rows.skip_invalid(~is_position, "have no valid latitude and longitude", "Write degrees.")
    positions_m = np.zeros_like(coordinates)
    scenes = np.array(rows.sheet.columns.get("scene", [""] * len(coordinates)))
    for scene in set(scenes[rows.is_valid]):
        is_member = rows.is_valid & (scenes == scene)
        origin = np.median(coordinates[is_member], axis=0)
        positions_m[is_member] = convert_geodetic_to_local(coordinates[is_member], origin)
    return positions_m


def _is_geodetic_path(xy: np.ndarray) -> bool:
    """Whether the (N, 2) ordered positions are in range for degrees, and advance by tiny but steady steps."""
    steps = np.diff(xy, axis=0)
    steps = steps[steps.any(axis=1)]  # a receiver may repeat its fix
    is_tiny = np.abs(steps).max(axis=1) < _MAX_STEP_DEGREES
    if not len(steps) or is_tiny.mean() < 0.9 or not 1 < np.abs(np.median(xy, axis=0)).max() <= 180:
        return False
    # Consecutive steps of a drive point the same way; those of a fixed sensor's noise do not.
    steps = steps[is_tiny]
    if len(steps) == 1:
        return True
    return bool((steps[1:] * steps[:-1]).sum(axis=1).mean() > (steps**2).sum(axis=1).mean() / 2)
