"""nuScenes' tables and detection results, regrouped as one small file per scene in the user's cache.

The tables are joined once, in one process; workers, other ranks and later runs open only the scene that they
need.
"""

import hashlib
import json
import logging
from collections.abc import Callable, Iterable
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock
from tqdm import tqdm

from data_modules.errors import InputError
from data_modules.files import cache_dir, digest, read_json, write_text
from data_modules.sources.nuscenes_official import NON_DETECTION_CATEGORIES, get_official_splits
from data_modules.sources.nuscenes_tables import BOX_REQUIREMENT, KeyframeTables, parse_boxes
from data_modules.validation.arrays import is_fault_systematic

logger = logging.getLogger(__name__)

_INDEX_VERSION = 1
_SUMMARY = "summary.json"


class Index:
    """A cached folder with a summary and a record per scene. It is built again when an input changes.

    Args:
        inputs: The files that it is made from.
        options: Whatever else shapes it, as JSON.
        build: Stores each scene through the function that it is given, and returns the summary.
            Its optional `warnings` are logged whenever the index is opened.
    """

    def __init__(self, inputs: Iterable[Path], options: Any, build: Callable[[Callable], dict]) -> None:
        stamps = [(path.resolve(), path.stat().st_size, path.stat().st_mtime_ns) for path in inputs]
        self.folder = cache_dir() / "nuscenes" / digest([_INDEX_VERSION, stamps, options])
        self.folder.mkdir(parents=True, exist_ok=True)
        content = hashlib.sha256()

        def store(scene: str, record: Any) -> None:
            text = json.dumps(record)
            content.update(text.encode())
            write_text(self._path(scene), text)

        with FileLock(self.folder / ".lock"):
            if not (self.folder / _SUMMARY).exists():
                summary = build(store)
                summary["content"] = content.hexdigest()[:16]
                write_text(self.folder / _SUMMARY, json.dumps(summary))
        for warning in self.summary().get("warnings", ()):  # also when the index comes from the cache
            logger.warning(warning)

    def summary(self) -> dict[str, Any]:
        return read_json(self.folder / _SUMMARY)

    def scene(self, name: str) -> Any:
        return read_json(self._path(name))

    def _path(self, scene: str) -> Path:
        return self.folder / f"{digest(scene)}.json"


def index_tables(tables: Path, lidar: str) -> Index:
    """Per scene, its keyframes in time order, each with its scan, cameras and annotations."""

    def build(store: Callable) -> dict[str, Any]:
        try:
            return _regroup_tables(tables, lidar, store)
        except (KeyError, TypeError, IndexError, AttributeError) as error:
            raise InputError(
                f"The tables in {tables} do not follow the nuScenes schema, or come from different versions "
                f"({error!r}). Unpack the metadata again."
            ) from None

    return Index(sorted(tables.glob("*.json")), lidar, build)


def _regroup_tables(directory: Path, lidar: str, store: Callable) -> dict[str, Any]:
    logger.info(f"Reading the tables in {directory}. Later runs skip this step.")
    tables = KeyframeTables(directory, lidar)
    warnings = _check_invalid_rows(
        directory / "sample_annotation.json",
        tables.invalid_annotation_samples,
        tables.annotation_count,
        "a bad box",
        BOX_REQUIREMENT,
    )
    scans = {}
    for name, tokens in tqdm(
        tables.samples_by_scene.items(), "Indexing", unit="scene", disable=None, leave=False
    ):
        keyframes = [tables.build_keyframe(token) for token in tokens]
        store(name, keyframes)
        scans[name] = {record["token"]: record["scan"]["filename"] for record in keyframes}
    classes = tables.class_by_category
    official = any(classes.values())  # Lyft and others name their own classes
    return {
        "scans": scans,
        "classes": sorted({short or name for name, short in classes.items()}),
        "unofficial_classes": [name for name in classes if official and name in NON_DETECTION_CATEGORIES],
        "official_splits": get_official_splits(),
        "labelled": tables.annotation_count > 0,
        "simulated": tables.is_simulated,
        "warnings": warnings,
    }


def _check_invalid_rows(
    path: Path, sample_tokens: list[str], row_count: int, problem: str, remedy: str
) -> list[str]:
    """The warning for skipped rows, if any, given the sample token of each. Raises if they are too many."""
    if not sample_tokens:
        return []
    message = (
        f"{path} has {problem} in {len(sample_tokens):,} of {row_count:,} rows "
        f"(the first in sample {sample_tokens[0]})"
    )
    if is_fault_systematic(len(sample_tokens), row_count):
        raise InputError(f"{message}. {remedy}")
    return [f"{message}. These rows are skipped."]


def index_detections(path: Path, tables: Index) -> Index:
    """Per scene that a results file covers, the detections of each sample token."""
    if not path.exists():
        raise InputError(f"There are no detections at {path}. Check the path.")
    files = sorted(path.glob("[!.]*.json")) if path.is_dir() else [path]

    def build(store: Callable) -> dict[str, Any]:
        results: dict[str, Any] = {}
        warnings = []
        for file in files:
            found, file_warnings = _read_results(file)
            warnings += file_warnings
            if shared := results.keys() & found.keys():
                raise InputError(f"Two files in {path} cover sample {min(shared)}. Keep one detector's.")
            results |= found
        summary: dict[str, Any] = {"scenes": [], "missing": [], "classes": set(), "warnings": warnings}
        for scene, tokens in tables.summary()["scans"].items():
            if covered := {token: results.pop(token) for token in tokens if token in results}:
                store(scene, covered)
                summary["scenes"].append(scene)
                summary["missing"] += [token for token in tokens if token not in covered]
                summary["classes"].update(*(record["categories"] for record in covered.values()))
        return summary | {"classes": sorted(summary["classes"]), "extra": sorted(results)}

    return Index(files, tables.folder.name, build)


def _read_results(path: Path) -> tuple[dict[str, Any], list[str]]:
    """The valid detections by sample token, and the warnings about the others."""
    logger.info(f"Reading the detections in {path}.")
    document = read_json(path)
    row_count, invalid_box_samples, invalid_score_samples = 0, [], []
    try:
        results = document["results"]
        for token, records in results.items():  # in place, so that the file is never held twice
            boxes, valid_box_mask = parse_boxes(records)
            scores = np.array([record["detection_score"] for record in records], np.float64)  # null is NaN
            valid_score_mask = (scores >= 0) & (scores <= 1)
            valid_mask = valid_box_mask & valid_score_mask
            results[token] = {
                "boxes": boxes[valid_mask].tolist(),
                "categories": [str(record["detection_name"]) for record in compress(records, valid_mask)],
                "scores": scores[valid_mask].tolist(),
            }
            row_count += len(records)
            invalid_box_samples += [token] * int((~valid_box_mask).sum())
            invalid_score_samples += [token] * int((~valid_score_mask).sum())
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        raise InputError(
            f"{path} is not in nuScenes' results format ({error!r}). It needs `results`: for each sample "
            "token, boxes with translation, size, rotation, detection_name and detection_score."
        ) from None
    return results, [
        *_check_invalid_rows(path, invalid_box_samples, row_count, "a bad box", BOX_REQUIREMENT),
        *_check_invalid_rows(
            path, invalid_score_samples, row_count, "a score outside 0..1", "Write probabilities."
        ),
    ]


def box_rows(boxes: list[dict], path: Path) -> list[list[float]]:
    """Rows of centre (3), size (width, length, height) and quaternion (w, x, y, z), in the world frame."""
    rows, valid_mask = parse_boxes(boxes)
    if not valid_mask.all():
        raise InputError(
            f"{path} has a bad box in sample {boxes[0].get('sample_token', '')}. {BOX_REQUIREMENT}"
        )
    return rows.tolist()
