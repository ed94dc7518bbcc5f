"""The rows of an observation table as the frames of its scenes."""

import logging
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from data_modules.errors import InputError, unknown_name
from data_modules.ragged import Ragged
from data_modules.store import Observations
from data_modules.table import open_file, table_files
from data_modules.validation.arrays import report_invalid
from data_modules.validation.boxes import check_yaw_unit
from data_modules.validation.scan_grouping import SceneRows, compute_scan_times
from data_modules.validation.timestamps import check_timestamp_precision, find_valid_timestamps
from reid_lightning.tracking.frame_checks import find_trackable_boxes

logger = logging.getLogger(__name__)

Scenes = dict[str, list[np.ndarray]]  # by scene, the table rows of each frame in time order


def find_scan_times(
    table: Observations, scenes: Sequence[str] | None = None, scan_duration_s: float | None = None
) -> np.ndarray:
    """(N,) the time of each row's scan. NaN for an invalid row, and outside `scenes`."""
    if scan_duration_s is not None and not 0 <= scan_duration_s <= 1:
        raise InputError(f"`--scan-duration-s` must be from 0 to 1, got {scan_duration_s}.")
    table.require(("scene", "category", "timestamp_s", "box"), "tracking")
    if unknown := sorted(set(scenes or ()) - set(table.scene_names)):
        raise unknown_name("scene", unknown[0], table.scene_names)
    times_s, boxes = table.numbers("timestamp_s"), table.numbers("box")
    is_chosen = np.array([not scenes or name in scenes for name in table.scene_names])[table.scene]
    is_valid = is_chosen & find_valid_timestamps(times_s, str(table.table)) & find_trackable_boxes(boxes)
    report_invalid(
        int((is_chosen & ~is_valid).sum()),
        int(is_chosen.sum()),
        table.table,
        "rows have no valid `timestamp_s` or `box` to track",
        "Give seconds, and finite boxes in metres with sizes above 0.",
    )
    check_yaw_unit(boxes[is_valid, 6])
    frames, scan_times_s, grouped_count = _read_frame_column(table), np.full(len(table), np.nan), 0
    for name, rows in _iterate_scenes(table, np.where(is_valid, times_s, np.nan)):
        origin = f"Scene {name} of {table.table}"
        check_timestamp_precision(times_s[rows], origin)
        names = None if frames is None else frames[rows]
        scene = SceneRows(
            origin, times_s[rows], boxes[rows], table.category[rows], names, table.identity[rows]
        )
        scan_times_s[rows] = compute_scan_times(scene, scan_duration_s)
        grouped_count += len(np.unique(scan_times_s[rows])) < len(np.unique(times_s[rows]))
    if grouped_count and scan_duration_s is None:
        logger.info(
            f"In {grouped_count} scene(s) the rows of a scan differ in `timestamp_s`, and are grouped "
            "into scans. `--scan-duration-s` overrides this."
        )
    return scan_times_s


def frames_of(
    table: Observations,
    scenes: Sequence[str] | None = None,
    min_step_s: float = 0,
    scan_times_s: np.ndarray | None = None,
) -> Scenes:
    """Rows of one scene and scan make a frame. One is kept if it is `min_step_s` after the last one kept.

    `scan_times_s` is the result of `find_scan_times` for these `scenes`, if the caller has it already.
    """
    times_s = find_scan_times(table, scenes) if scan_times_s is None else scan_times_s
    found: Scenes = {}
    for name, rows in _iterate_scenes(table, times_s):
        kept = found[name] = []
        for frame in np.split(rows, np.flatnonzero(np.diff(times_s[rows])) + 1):
            if not kept or times_s[frame[0]] - times_s[kept[-1][0]] >= min_step_s - 1e-6:
                kept.append(frame)
    return found


def _iterate_scenes(table: Observations, times_s: np.ndarray) -> Iterator[tuple[str, np.ndarray]]:
    """Each scene's name and its rows in order of `times_s`, without those whose time is NaN."""
    order = np.argsort(times_s, kind="stable")
    by_scene = Ragged.group(order, table.scene[order])
    for index, name in enumerate(table.scene_names):
        if len(rows := by_scene[index][~np.isnan(times_s[by_scene[index]])]):
            yield name, rows


def _read_frame_column(table: Observations) -> np.ndarray | None:
    """(N,) an integer for each value of `frame`, -1 for null. The table's cache does not hold it."""
    if "frame" not in table.columns:
        return None
    ids, names = [], []
    for path in table_files(table.table):
        file = open_file(path)[0]
        stored = {name.strip().lower(): name for name in file.schema_arrow.names}
        if "frame" in stored and not pa.types.is_nested(file.schema_arrow.field(stored["frame"]).type):
            columns = file.read([stored["observation_id"], stored["frame"]])
            ids.append(columns[stored["observation_id"]].cast(pa.int64()).to_numpy())
            names += columns[stored["frame"]].cast(pa.string()).chunks
    if not ids:
        return None
    column, stored_ids = pa.chunked_array(names, pa.string()), np.concatenate(ids)
    known = pa.array(sorted(set(column.unique().to_pylist()) - {None, "", "nan"}), pa.string())
    frames, is_kept = np.full(len(table), -1), np.isin(stored_ids, table.ids)
    frames[np.searchsorted(table.ids, stored_ids[is_kept])] = (
        pc.index_in(column, known).fill_null(-1).to_numpy()[is_kept]
    )
    return frames
