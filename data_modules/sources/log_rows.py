"""Assignment of the rows of a user's CSV files to scans."""

from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from data_modules.errors import InputError
from data_modules.sources.log_layout import FrameIndex, frame_name, name_key
from data_modules.sources.log_sheets import Rows
from data_modules.sources.splitting import listing

type RowsByScan = dict[tuple[str, int], list[int]]  # row indices, by scene and scan index


def assign_rows(rows: Rows, scans: Mapping[str, list[Path]], only_scene: str | None) -> RowsByScan:
    """Group the valid rows by the scan that their `scene` and `frame` name, and skip those that name none.

    Args:
        rows: One file's rows.
        scans: Each scene's scans in order.
        only_scene: The scene in whose directory the file lies, if any.
    """
    columns = rows.sheet.columns
    valid_rows = np.flatnonzero(rows.is_valid).tolist()
    if len(scans) == 1 and (
        "scene" not in columns or len({columns["scene"][row] for row in valid_rows}) == 1
    ):
        (only_scene,) = scans
    indexes = {scene: FrameIndex(scans[scene]) for scene in ([only_scene] if only_scene else scans)}
    if only_scene is None and "scene" not in columns:
        only_scene = _find_only_scene(rows, indexes)
    scene_by_cell = {name_key(name): name for name in indexes} | {name: name for name in indexes}
    rows_by_scan: RowsByScan = defaultdict(list)
    lacks_scene, lacks_scan = np.zeros((2, len(rows.is_valid)), bool)
    remedy = ""
    for row in valid_rows:
        cell = only_scene or columns["scene"][row]
        if (scene := scene_by_cell.get(cell) or scene_by_cell.get(name_key(cell))) is None:
            lacks_scene[row] = True
        elif (index := indexes[scene].find_scan(columns["frame"][row])) is None:
            lacks_scan[row] = True
            remedy = remedy or f"Name its file, as {frame_name(scans[scene][0])} names {scans[scene][0]}."
        else:
            rows_by_scan[scene, index].append(row)
    if lacks_scene.any():
        problem = f"name no scene, such as {columns['scene'][lacks_scene.argmax()][:60]!r}"
        rows.skip_inconsistent(lacks_scene, problem, f"Use one of: {listing(scans)}.")
    problem = f"name no scan, such as {columns['frame'][lacks_scan.argmax()][:60]!r}"
    rows.skip_inconsistent(lacks_scan, problem, remedy)
    return dict(rows_by_scan)


def _find_only_scene(rows: Rows, indexes: Mapping[str, FrameIndex]) -> str:
    """The one scene that has any of a file's frames. Others may be stray files, as of calibration."""
    frames = set(rows.sheet.columns["frame"])
    scenes = [
        s for s, index in indexes.items() if any(index.find_scan(frame) is not None for frame in frames)
    ]
    if len(scenes) != 1:
        raise InputError(f"{rows.sheet.path} needs a column scene, with one of: {listing(indexes)}.")
    return scenes[0]


def skip_duplicate_rows(
    rows: Rows, rows_by_scan: RowsByScan, key_name: str | None, value_name: str, remedy: str
) -> None:
    """Of a scan's rows with one `key_name`, keep one if their `value_name` is equal, and otherwise none.

    With `key_name` None, all of a scan's rows are duplicates of each other.
    """
    values = rows.values[value_name]
    keys = rows.values[key_name].tolist() if key_name else [None] * len(values)
    is_copy, is_conflict = np.zeros((2, len(values)), bool)
    for members in rows_by_scan.values():
        rows_by_key = defaultdict(list)
        for row in members:
            rows_by_key[keys[row]].append(row)
        for first, *others in rows_by_key.values():
            if others and (values[others] == values[first]).all():
                is_copy[others] = True
            elif others:
                is_conflict[[first, *others]] = True
    rows.skip_invalid(is_copy, "repeat an earlier row", "Remove the copies.")
    rows.skip_inconsistent(
        is_conflict, f"have a `{key_name or value_name}` that is twice in one frame", remedy
    )
