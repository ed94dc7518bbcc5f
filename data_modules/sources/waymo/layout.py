"""Finding the segments of a download, and telling v1 from v2."""

import logging
import re
from collections.abc import Iterator
from pathlib import Path

from data_modules.errors import InputError
from data_modules.sources.waymo.records import Segment
from data_modules.sources.waymo.v1 import TFRecordSegment, segment_name
from data_modules.sources.waymo.v2 import ParquetSegment

logger = logging.getLogger(__name__)

# v1's archives unpack to numbered folders, such as training_0003.
_SPLIT_FOLDER = re.compile(r"(?:(?P<train>train(?:ing)?)|(?P<val>val(?:idation)?))(?:_\d+)?", re.IGNORECASE)


def _files(folder: Path, suffix: str) -> list[Path]:
    return sorted(folder.glob(f"[!.]*{suffix}"))


def _split_folders(root: Path) -> Iterator[tuple[str, Path]]:
    for folder in [root.absolute(), *sorted(root.iterdir()), *sorted(root.glob("individual_files/*"))]:
        match = _SPLIT_FOLDER.fullmatch(folder.name)
        if match and folder.is_dir():
            yield str(match.lastgroup), folder


def find_segments(root: Path) -> tuple[str, dict[str, dict[str, Segment]]]:
    """The format, `v1` or `v2`, and the segments by split and name."""
    if not root.is_dir():
        raise InputError(f"There is no folder {root}. Give the one that holds training/ and validation/.")
    found: dict[str, list[tuple[str, Path, Segment]]] = {"v1": [], "v2": []}
    for split, folder in _split_folders(root):
        for path in _files(folder, ".tfrecord"):
            found["v1"].append((split, path, TFRecordSegment(segment_name(path), path)))
        for path in _files(folder / "lidar", ".parquet"):
            found["v2"].append((split, path, ParquetSegment(path.stem, folder)))
        scans = [folder / "lidar" / path.name for path in _files(folder / "lidar_box", ".parquet")]
        if absent := [path for path in scans if not path.exists()]:
            logger.warning(
                f"Leaving out {len(absent)} segment(s) with boxes but no scans, such as {absent[0]}."
            )
    if found["v1"] and found["v2"]:
        raise InputError(f"{root} holds both v1 TFRecords and v2 Parquet. Move them to separate folders.")
    version = "v1" if found["v1"] else "v2"
    if not found[version]:
        raise InputError(
            f"{root} has no Waymo segments. Put them in training/ or validation/ there, "
            "as *.tfrecord (v1) or as lidar/*.parquet beside the other components (v2)."
        )
    splits: dict[str, dict[str, Segment]] = {}
    paths: dict[str, Path] = {}
    for split, path, segment in sorted(found[version], key=lambda item: (item[0], item[2].name)):
        if paths.setdefault(segment.name, path) != path:
            raise InputError(f"{paths[segment.name]} and {path} are the same segment. Remove one.")
        splits.setdefault(split, {})[segment.name] = segment
    return version, splits
