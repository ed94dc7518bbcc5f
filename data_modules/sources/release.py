"""The ReID data sets that the paper's authors released, which are crops already.

Written from a description of their layout, and untested against the archives themselves.
"""

import logging
import operator
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from data_modules.camera_crops import encode_jpeg
from data_modules.errors import InputError
from data_modules.files import digest
from data_modules.prepare import prepare_scenes
from data_modules.resources import OverLimitError, run_limited
from data_modules.sources.plain_pickle import read_pickle
from data_modules.sources.sensor_files import read_float_rows
from data_modules.sources.splitting import listing

logger = logging.getLogger(__name__)

_SPLIT_FILE = "ds_name_to_scene_token.pkl"
_CROP_SIDE_PX = 224
_OBJECTS_PER_PART = 1000
_VISIBILITY = {"1": 0.2, "2": 0.5, "3": 0.7, "4": 0.9}  # the middle of each of nuScenes' levels
_SHORT_NAMES = {"construction": "construction_vehicle", "trafficcone": "traffic_cone"}
_COLUMNS = ("scene", "category", "track_id", "frame", "timestamp_s", "visibility", "points", "image")


@dataclass(frozen=True)
class _Object:
    folder: str  # relative to its scene's root
    category: str
    track_id: str | None
    point_counts: dict[int, int]  # by frame
    pictured: dict[int, float | None]  # the frames that have an image, and their visibility
    crop_size_px: tuple[int, ...]  # height, width


@dataclass(frozen=True)
class _Scene:
    root: Path
    split: str
    times_s: list[float]  # by frame; empty where the metadata has none
    objects: list[_Object]


def import_release(
    root: Path,
    out: Path,
    *,
    scenes: Sequence[str] | None = None,
    exclude_scenes: Sequence[str] = (),
    workers: int | None = None,
    shard: tuple[int, int] | None = None,
) -> Path:
    """Write the release as a data folder, and return `out`.

    Args:
        root: An unpacked data set, which holds `metadata/`, or a folder up to two levels above one.
            Either of Waymo's two folders brings the other, if it lies beside it.
        out: The data folder. See `prepare_scenes` for the other options.
    """
    dataset, folders = _find_folders(root)
    found: dict[str, _Scene] = {}
    for folder in folders:
        more = _read_within_limits(folder, dataset)
        if twice := found.keys() & more.keys():
            raise InputError(f"{root} holds the scene {min(twice)} twice. Remove one copy.")
        found |= more
    available = defaultdict(list)
    for name in sorted(found):
        available[found[name].split].append(name)
    counts = {name: [list(item.point_counts.values()) for item in found[name].objects] for name in found}
    made_by = {"source": "release", "dataset": dataset, "simulated": False, "objects": digest(counts)}
    build = partial(_scene_columns, found, dataset)
    return prepare_scenes(
        build,
        available,
        out,
        made_by,
        scenes=scenes,
        exclude_scenes=exclude_scenes,
        workers=workers,
        shard=shard,
    )


def _find_folders(root: Path) -> tuple[str, list[Path]]:
    """Which data set `root` leads to, and its folders."""
    for depth in range(3):
        if folders := [path.parent.absolute() for path in sorted(root.glob("*/" * depth + "metadata"))]:
            break
    else:
        raise InputError(
            f"{root} holds no metadata/ folder. Give the folder that the release was unpacked in."
        )
    waymo = [folder for folder in folders if "waymo" in folder.name]
    if not waymo:
        return "nuscenes", folders
    if waymo != folders:
        raise InputError(f"{root} holds both nuScenes and Waymo. Give one of: {listing(folders)}.")
    beside = {path.parent for path in waymo[0].parent.glob("*waymo*/metadata")}
    return "waymo", sorted(beside.union(waymo))


def _read_within_limits(folder: Path, dataset: str) -> dict[str, _Scene]:
    """A few bytes of pickle can ask for any amount of memory, time or stack."""
    size = sum(path.stat().st_size for path in _metadata_files(folder))
    memory_bytes, cpu_s = 2**28 + 50 * size, 5 + (size >> 20)
    try:
        return run_limited(_read_scenes, folder, dataset, memory_bytes=memory_bytes, cpu_s=cpu_s)
    except InputError:
        raise
    except OverLimitError:
        raise InputError(
            f"Reading the pickles of {folder} goes over the limit of {memory_bytes >> 20} MB or {cpu_s} s. "
            "They may be damaged: download them again."
        ) from None
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise InputError(
            f"The metadata of {folder} is not laid out as we expect ({error!r:.150}). See docs/sources.md."
        ) from None


def _metadata_files(folder: Path) -> list[Path]:
    whole = folder / "metadata" / "metadata.pkl"
    return [whole] if whole.exists() else sorted(whole.parent.glob("[!.]*.pkl"))


def _read_metadata(folder: Path) -> dict[str, dict]:
    merged: dict[str, dict] = {"scene_infos": {}, "frame_infos": {}, "obj_infos": {}}
    for path in _metadata_files(folder):
        shard = read_pickle(path)
        for key, records in merged.items():
            records.update(shard[key])
    if not merged["obj_infos"]:
        raise InputError(f"{folder / 'metadata'} lists no objects. Unpack the release again.")
    return merged


def _nuscenes_scenes(folder: Path) -> dict[str, tuple[str, str]]:
    """Split and name by scene token."""
    for place in (folder, *folder.parents[:2]):
        if (place / _SPLIT_FILE).exists():
            splits = read_pickle(place / _SPLIT_FILE)["v1.0-trainval"]
            return {
                token: (split, name) for split in ("train", "val") for name, token in splits[split].items()
            }
    raise InputError(
        f"The splits of nuScenes need {_SPLIT_FILE}: download it into {folder.parent}. "
        "If this is Waymo data, give the folder its original name."
    )


def _read_scenes(folder: Path, dataset: str) -> dict[str, _Scene]:
    if dataset == "nuscenes":
        split, named = "", _nuscenes_scenes(folder)
    elif (split := folder.name.rpartition("-")[2]) not in ("train", "val"):
        raise InputError(f"The name of {folder} does not end in -train or -val. Give it its original name.")
    metadata = _read_metadata(folder)
    objects = {key: _read_object(key, record) for key, record in sorted(metadata["obj_infos"].items())}
    scenes = {}
    for token, record in metadata["scene_infos"].items():
        if dataset == "nuscenes" and token not in named:
            continue
        frames = [metadata["frame_infos"].get(key, {}) for key in record.get("frame_ids", ())]
        members = sorted({key for frame in frames for key in frame.get("obj_poses", ()) if key in objects})
        timed = all("timestamp" in frame for frame in frames)
        scene_split, name = named[token] if dataset == "nuscenes" else (split, token)
        if members:
            times_s = [float(frame["timestamp"]) for frame in frames if timed]
            scenes[str(name)] = _Scene(folder, scene_split, times_s, [objects.pop(key) for key in members])
    if objects and dataset == "nuscenes":
        logger.warning(
            f"{len(objects)} objects are in no scene of a split, and left out: {listing(objects)}."
        )
    elif objects:
        logger.warning(f"{len(objects)} objects name no scene. They are grouped as {split}-part-N.")
        rest = list(objects.values())
        for part, start in enumerate(range(0, len(rest), _OBJECTS_PER_PART)):
            scenes[f"{split}-part-{part:04d}"] = _Scene(
                folder, split, [], rest[start : start + _OBJECTS_PER_PART]
            )
    return scenes


def _read_object(key: str, record: dict[str, Any]) -> _Object:
    name = record["class_name"].split(".")[:2][-1]  # vehicle.bus.rigid is a bus
    # Waymo's `box2d` is a list for an object with no image.
    pictured = dict.fromkeys(record["box2d"]) if isinstance(record.get("box2d"), dict) else {}
    pictured |= {
        frame: _VISIBILITY.get(str(level)) for frame, level in dict(record.get("visibility", {})).items()
    }
    size_px = record.get("crop_size")
    return _Object(
        folder=str(record["path"]),
        category=_SHORT_NAMES.get(name, name),
        track_id=None if key.startswith("FP_") else key,
        point_counts={operator.index(frame): int(count) for frame, count in record["num_pts"].items()},
        pictured=pictured,
        crop_size_px=tuple(map(int, size_px)) if isinstance(size_px, tuple | list) else (_CROP_SIDE_PX,) * 2,
    )


def _scene_columns(scenes: dict[str, _Scene], dataset: str, name: str) -> dict[str, list]:
    scene, rows = scenes[name], []
    for item in scene.objects:
        for frame, count in sorted(item.point_counts.items()):
            folder = Path(item.folder, str(frame))
            points = _read_values(scene.root, folder / "pts_xyz.bin", (count, 3))
            if dataset == "nuscenes":  # its crops face -y
                points = np.column_stack([-points[:, 1], points[:, 0], points[:, 2]])
            image = None
            if frame in item.pictured:
                rgb = _read_values(scene.root, folder / "img_crop.bin", (3, *item.crop_size_px))
                rgb = rgb[:, :_CROP_SIDE_PX, :_CROP_SIDE_PX].transpose(1, 2, 0)
                if rgb.max() > 2:
                    raise InputError(f"{scene.root / folder} has an image outside 0..1. Unpack it again.")
                image = encode_jpeg(np.rint(rgb.clip(0, 1) * 255).astype(np.uint8))
            time_s = scene.times_s[frame] if 0 <= frame < len(scene.times_s) else None
            visibility = item.pictured.get(frame)
            rows.append((name, item.category, item.track_id, str(frame), time_s, visibility, points, image))
    return {column: [row[index] for row in rows] for index, column in enumerate(_COLUMNS)}


def _read_values(root: Path, relative: Path, shape: tuple[int, ...]) -> np.ndarray:
    path = (root / relative).resolve()
    if not path.is_relative_to(root.resolve()):
        raise InputError(
            f"The metadata leads to {relative}, which is outside {root}. Unpack the release again."
        )
    values = read_float_rows(path, 1)
    if values.size != np.prod(shape) or not np.isfinite(values).all():
        raise InputError(f"{path} does not hold the {shape} finite values that it should. Unpack it again.")
    return values.reshape(shape)
