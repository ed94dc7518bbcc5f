"""Finding the scans of a user's own logs, and the names that they go by."""

import logging
import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from data_modules.errors import InputError
from data_modules.sources.log_times import parse_fractional_names
from data_modules.sources.sensor_files import SCAN_SUFFIXES

logger = logging.getLogger(__name__)

SCAN_FOLDERS = ("scans", "lidar", "velodyne", "points", "pointclouds", "pcd")  # these name no scene


def file_named(folder: Path, name: str) -> Path | None:
    return next((path for path in sorted(folder.iterdir()) if path.name.lower() == name), None)


def frame_name(path: Path) -> str:
    while path.suffix.lower() in SCAN_SUFFIXES:
        path = path.with_suffix("")
    return path.name


def frame_number(path: Path) -> float:
    """The last number in a scan's name, which counts frames or time; NaN if it has none."""
    return float(["nan", *re.findall(r"\d+(?:\.\d+)?", frame_name(path))][-1])


def name_key(name: str) -> str:
    """Spreadsheets turn 000012 into 12, and pandas turns that into 12.0."""
    number = re.fullmatch(r"0*(\d+)(?:[.,]0)?", name)
    return number[1] if number else name


def get_natural_sort_key(name: str) -> list[Any]:
    """Orders the numbers within names by value."""
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"(\d+)", name))]


def _sort_scans(paths: set[Path]) -> list[Path]:
    ordered = sorted(paths, key=lambda path: (get_natural_sort_key(frame_name(path)), path))
    parsed = parse_fractional_names([frame_name(path) for path in ordered])
    if parsed is None:
        return ordered
    if parsed.is_unpadded:
        logger.info(
            f"The fractions in the scan names of {ordered[0].parent} differ in width, and are read as "
            "integers without leading zeros, as ROS 2 writes them. `timestamp_s` overrides this."
        )
    return [path for _, path in sorted(zip(parsed.times_s, ordered, strict=True))]


def find_scans(root: Path) -> dict[str, list[Path]]:
    """Each scene's scans in order. Its name is its folder's path, less any of `SCAN_FOLDERS`."""
    folders, unreadable = defaultdict(list), set()
    for pattern in ("**/*", "*/**/*", "*/*/**/*"):  # `*` follows linked folders, which `**` does not
        for path in root.glob(pattern):
            parts = path.relative_to(root).parts
            if any(part.startswith(".") for part in parts):
                continue
            if path.suffix.lower() in SCAN_SUFFIXES:
                folders[parts[:-1]].append(path)
            elif len(parts) <= 2 and os.path.isdir(path) and not os.access(path, os.R_OK | os.X_OK):  # noqa: PTH112 (Path's can raise)
                unreadable.add(path)
    for path in sorted(unreadable):
        logger.warning(f"You may not read {path}, so any scans in it are left out.")
    if not folders:
        raise InputError(f"There are no scans in {root}. Give a folder with .bin, .npy, .pcd or .ply files.")
    scans: dict[str, list[Path]] = {}
    for parts, paths in sorted(folders.items()):
        name = "-".join(part for part in parts if part.lower() not in SCAN_FOLDERS) or root.resolve().name
        if name in scans:
            raise InputError(
                f"Both {scans[name][0].parent} and {paths[0].parent} hold scene {name}. Move one."
            )
        scans[name] = _sort_scans(set(paths))
        seen: dict[str, Path] = {}
        for path in scans[name]:
            if (other := seen.setdefault(name_key(frame_name(path)), path)) != path:
                raise InputError(f"{other} and {path} are the same frame. Keep one.")
    return scans


class FrameIndex:
    """Looks up a scene's scans by the `frame` cells of a CSV file."""

    def __init__(self, paths: list[Path]) -> None:
        names = [frame_name(path) for path in paths]
        self._index_by_key = {name_key(name): index for index, name in enumerate(names)}
        self._indices_by_number = defaultdict(list)
        for index, name in enumerate(names):
            self._indices_by_number[_parse_decimal(name)].append(index)
        self._index_by_cell: dict[str, int | None] = {}

    def find_scan(self, cell: str) -> int | None:
        if cell not in self._index_by_cell:
            name = frame_name(Path(cell))
            index, number = self._index_by_key.get(name_key(name)), _parse_decimal(name)
            # pandas and spreadsheets drop the trailing zeros of a name such as 500.100000.
            if index is None and number is not None and len(self._indices_by_number[number]) == 1:
                (index,) = self._indices_by_number[number]
            self._index_by_cell[cell] = index
        return self._index_by_cell[cell]


def _parse_decimal(name: str) -> float | None:
    return float(name.replace(",", ".")) if re.fullmatch(r"\d+([.,]\d+)?", name) else None
