"""The labels, poses and detections of a user's own logs, grouped by scan."""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from data_modules.errors import InputError, unknown_name
from data_modules.files import digest
from data_modules.sources.log_layout import SCAN_FOLDERS, file_named
from data_modules.sources.log_rows import RowsByScan, assign_rows, skip_duplicate_rows
from data_modules.sources.log_sheets import Rows, read_boxes, read_poses
from data_modules.sources.log_track_ids import TRACK_ID_SCOPES, infer_track_id_scope, qualify_track_ids

logger = logging.getLogger(__name__)

type Values = dict[str, np.ndarray]  # one scan's rows, by column
type Placed = dict[str, dict[int, Values]]  # by scene, and by the scan's index in it
type _File = tuple[Rows, RowsByScan]


@dataclass(frozen=True)
class LogTables:
    truth: Placed
    poses: Placed
    detections: Placed | None  # also the boxes of a boxes.csv without track ids
    track_id_scope: str | None
    checksum: str  # of the files' cells


def read_log_tables(
    root: Path,
    scans: Mapping[str, list[Path]],
    detections: Path | None,
    track_id_scope: str | None,
    *,
    infer_times: bool,
) -> LogTables:
    """See `LogSource` for the arguments, and `read_boxes` for `infer_times`."""
    box_files = _read_files(root, scans, "boxes.csv", partial(read_boxes, infer_times=infer_times))
    pose_files = _read_files(root, scans, "poses.csv", partial(read_poses, infer_times=infer_times))
    if not box_files and detections is None:
        if astray := next(root.rglob("boxes.csv"), None):
            raise InputError(f"No scans go with {astray}. Put them beside it, or in a folder scans/ there.")
        raise InputError(f"{root} has no boxes.csv. Write one: frame,x,y,z,length,width,height,yaw,track_id")
    identified = {"track_id" in rows.values for rows, _ in box_files}
    if len(identified) > 1 or (detections is not None and identified == {False}):
        raise InputError(
            f"A boxes.csv in {root} has no track_id, so its boxes cannot serve as labels. Add the column."
        )
    if identified == {True}:
        track_id_scope = _make_track_ids_unique(box_files, track_id_scope)
    elif track_id_scope is not None:
        raise InputError("`--track-id-scope` has no effect, since no boxes.csv has a `track_id`. Omit it.")
    for rows, rows_by_scan in pose_files:
        skip_duplicate_rows(rows, rows_by_scan, None, "pose", "Keep one pose per frame.")
    files, truth, detected = box_files + pose_files, _group_values(box_files), None
    if detections is not None:
        rows = read_boxes(detections, are_detections=True, infer_times=infer_times)
        files.append((rows, assign_rows(rows, scans, None)))
        detected = _group_values(files[-1:])
    elif identified == {False}:
        logger.warning("The boxes have no track_id: the result serves scoring and tracking, not training.")
        truth, detected = {}, truth
    checksum = digest([digest(rows.sheet.columns) for rows, _ in files])
    return LogTables(truth, _group_values(pose_files), detected, track_id_scope, checksum)


def _read_files(
    root: Path, scans: Mapping[str, list[Path]], name: str, read: Callable[[Path], Rows]
) -> list[_File]:
    """The file of that name in the root, or else those in the scenes' own folders."""
    if path := file_named(root, name):
        return [(rows := read(path), assign_rows(rows, scans, None))]
    files = []
    for scene, paths in scans.items():
        directory = paths[0].parent
        path = file_named(directory, name)
        if path is None and directory.name.lower() in SCAN_FOLDERS and directory != root:
            path = file_named(directory.parent, name)
        if path:
            files.append((rows := read(path), assign_rows(rows, scans, scene)))
    return files


def _make_track_ids_unique(files: list[_File], scope: str | None) -> str:
    """Make each id name one object of its scene. Returns the given or inferred scope."""
    if scope is not None and scope not in TRACK_ID_SCOPES:
        raise unknown_name("track id scope", scope, TRACK_ID_SCOPES)
    scope = scope or infer_track_id_scope(files)
    remedy = "Give each object its own id. If ids restart in each class, set `--track-id-scope class`."
    for rows, rows_by_scan in files:
        if scope == "class":
            qualify_track_ids(rows)
        skip_duplicate_rows(rows, rows_by_scan, "track_id", "box", remedy)
    return scope


def _group_values(files: list[_File]) -> Placed:
    placed: Placed = defaultdict(dict)
    for rows, rows_by_scan in files:
        for (scene, index), members in rows_by_scan.items():
            if valid_rows := [row for row in members if rows.is_valid[row]]:
                placed[scene][index] = {name: values[valid_rows] for name, values in rows.values.items()}
    return dict(placed)
