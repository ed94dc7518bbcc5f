"""Tracking results in the benchmarks' own formats, written and read."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError

from data_modules.camera_crops import project_boxes
from data_modules.delimited import write_sheet
from data_modules.errors import InputError, missing_extra
from data_modules.files import atomic_path, read_json
from data_modules.frames import Boxes
from data_modules.geometry import transform_boxes, transform_points, wrap_angle
from data_modules.sources.nuscenes import world_boxes
from data_modules.sources.nuscenes_index import box_rows
from data_modules.sources.nuscenes_official import get_official_splits
from data_modules.sources.splitting import listing
from data_modules.sources.waymo import protos
from data_modules.sources.waymo.records import CATEGORIES
from reid_lightning.tracking.datasets import KittiSequences
from reid_lightning.tracking.steps import Step

BOX_HEADER = "scene,frame,timestamp_s,track,category,score,x,y,z,length,width,height,yaw,vx,vy"
_NUSCENES_CLASSES = ("bicycle", "bus", "car", "motorcycle", "pedestrian", "trailer", "truck")
_NUSCENES_MOST_BOXES = 500


def write_csv(path: Path, steps: Iterable[Step]) -> None:
    """A row for each box, in its frame's ego coordinates."""
    rows = (
        [step.scene, step.key, step.timestamp_s, track, name, *numbers]
        for step in steps
        for track, name, numbers in zip(
            step.ids.tolist(),
            step.categories,
            np.column_stack([step.scores, step.boxes, step.velocities_mps]).round(5).tolist(),
            strict=True,
        )
    )
    write_sheet(path, BOX_HEADER.split(","), rows)


def write_kitti(
    directory: Path, steps: Iterable[Step], source: KittiSequences, scenes: Iterable[str]
) -> None:
    """A file for each of `scenes`, even an empty one. Boxes that the camera does not see are left out."""
    steps_by_scene = {scene: list(frames) for scene, frames in groupby(steps, attrgetter("scene"))}
    for scene in scenes:
        lines = _kitti_lines(scene, steps_by_scene.get(scene, []), source)
        (directory / f"{scene}.txt").write_text("".join(lines), encoding="utf-8")


def _kitti_lines(scene: str, steps: Iterable[Step], source: KittiSequences) -> Iterable[str]:
    calibration, camera = source.calibration(scene), None
    to_heading = np.linalg.inv(calibration.rect_from_lidar)[:2, [0, 2]]
    for step in steps:
        camera, boxes = camera or source.camera(scene, calibration, step.key), step.boxes
        x, y, z = transform_points(calibration.rect_from_lidar, boxes[:, :3]).T
        right, ahead = np.linalg.solve(to_heading, np.stack([np.cos(boxes[:, 6]), np.sin(boxes[:, 6])]))
        turn, rectangles_px = np.arctan2(-ahead, right), project_boxes(camera, boxes)
        alpha, bottom = wrap_angle(turn - np.arctan2(x, z)), y + boxes[:, 5] / 2
        values = np.column_stack([alpha, rectangles_px, boxes[:, [5, 4, 3]], x, bottom, z, turn, step.scores])
        for row in np.flatnonzero((rectangles_px[:, 2:] > rectangles_px[:, :2]).all(1)):
            numbers = " ".join(f"{value:.6f}" for value in values[row])
            yield f"{int(step.key)} {step.ids[row]} {step.categories[row].capitalize()} 0 0 {numbers}\n"


def write_nuscenes(path: Path, steps: Iterable[Step], use_camera: bool = False) -> None:
    """Every sample, with its 500 best boxes of the seven tracking classes in the global frame."""
    meta = {"use_lidar": True, "use_camera": use_camera} | dict.fromkeys(
        ("use_radar", "use_map", "use_external"), False
    )
    with atomic_path(path) as partial, partial.open("w", encoding="utf-8") as file:
        file.write(f'{{"meta": {json.dumps(meta)}, "results": {{')
        for number, step in enumerate(steps):  # one at a time, as a split's boxes take gigabytes as objects
            file.write(
                f"{',' if number else ''}\n{json.dumps(step.key)}: {json.dumps(_nuscenes_boxes(step))}"
            )
        file.write("\n}}\n")


def _nuscenes_boxes(step: Step) -> list[dict[str, Any]]:
    boxes = transform_boxes(step.world_from_ego, step.boxes)
    velocities_mps = step.velocities_mps @ step.world_from_ego[:2, :2].T
    rows = [
        row for row in np.argsort(-step.scores, kind="stable") if step.categories[row] in _NUSCENES_CLASSES
    ]
    return [
        {
            "sample_token": step.key,
            "translation": boxes[row, :3].tolist(),
            "size": boxes[row, [4, 3, 5]].tolist(),
            "rotation": [np.cos(boxes[row, 6] / 2), 0.0, 0.0, np.sin(boxes[row, 6] / 2)],
            "velocity": velocities_mps[row].tolist(),
            "tracking_id": str(step.ids[row]),
            "tracking_name": step.categories[row],
            "tracking_score": float(step.scores[row]),
        }
        for row in rows[:_NUSCENES_MOST_BOXES]
    ]


def read_nuscenes(path: Path) -> dict[str, Boxes]:
    """Boxes in the global frame, by sample token."""
    document = read_json(path)
    try:
        return {
            token: Boxes(
                world_boxes(box_rows(boxes, path)),
                [box["tracking_name"] for box in boxes],
                [str(box["tracking_id"]) for box in boxes],
            )
            for token, boxes in document["results"].items()
        }
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} lacks {error}. Give a file in nuScenes' tracking format.") from None


def write_waymo(path: Path, steps: Iterable[Step]) -> None:
    """One `Objects` message, in each frame's vehicle coordinates."""
    types = {name: number for number, name in CATEGORIES.items()}
    with atomic_path(path) as partial, partial.open("wb") as file:
        for step in steps:
            message = protos.Objects()
            for track, name, box, score in zip(
                step.ids, step.categories, step.boxes, step.scores, strict=True
            ):
                fields = dict(zip(protos.BOX_FIELDS, [*box[:6], wrap_angle(box[6])], strict=True))
                label = {"box": fields, "type": types[name], "id": str(track)}
                message.objects.add(
                    object=label, score=score, context_name=step.scene, frame_timestamp_micros=int(step.key)
                )
            file.write(message.SerializeToString())  # joined messages are one message


def read_waymo(path: Path) -> dict[tuple[str, str], Boxes]:
    """Boxes in vehicle coordinates, by segment and timestamp."""
    try:
        objects = protos.Objects.FromString(path.read_bytes()).objects
    except DecodeError:
        objects = []
    if not objects or not all(item.object.id for item in objects):
        raise InputError(f"{path} holds no tracks. Give a Waymo Objects file whose objects have ids.")
    frames, box_of = defaultdict(list), attrgetter(*protos.BOX_FIELDS)
    for item in objects:
        frames[item.context_name, str(item.frame_timestamp_micros)].append(item.object)
    return {
        key: Boxes(
            np.array([box_of(label.box) for label in labels]),
            [CATEGORIES.get(label.type, "unknown") for label in labels],
            [label.id for label in labels],
        )
        for key, labels in frames.items()
    }


def _import_devkit() -> tuple[Any, Any]:
    """The devkit's `config_factory` and `TrackingEval`."""
    try:
        import motmetrics  # noqa: F401 (without it or its pandas, the devkit raises unittest.SkipTest)
        from nuscenes.eval.common.config import config_factory
        from nuscenes.eval.tracking.evaluate import TrackingEval
    except ImportError:
        # The devkit declares numpy<2, so no extra can require it.
        raise InputError(
            f"{missing_extra('--amota', 'nuscenes')} && pip install --no-deps nuscenes-devkit==1.2.0"
        ) from None
    return config_factory, TrackingEval


def official_split(version: str, scenes: Sequence[str]) -> str:
    """The nuScenes split that `scenes` cover exactly, as the devkit's evaluation demands.

    It also checks that the devkit is installed, so that `--amota` fails before any tracking is done.
    """
    _import_devkit()
    splits = get_official_splits()
    names = ("mini_val", "mini_train") if "mini" in version else ("val", "train")
    name = next((name for name in names if set(scenes) & set(splits[name])), names[0])
    missing, extra = sorted(set(splits[name]) - set(scenes)), sorted(set(scenes) - set(splits[name]))
    if missing or extra:
        raise InputError(
            f"AMOTA needs exactly the scenes of {name}. Missing: {listing(missing) or 'none'}. "
            f"Extra: {listing(extra) or 'none'}. Choose with --split, and give scans and detections for all."
        )
    return name


def devkit_scores(path: Path, root: Path, version: str, split: str) -> dict[str, float]:
    """The official figures of a nuScenes tracking file."""
    config_factory, evaluation_class = _import_devkit()
    with tempfile.TemporaryDirectory() as folder:
        config = config_factory("tracking_nips_2019")
        try:
            evaluation = evaluation_class(config, str(path), split, folder, version, str(root), verbose=False)
        except AssertionError as error:  # how the devkit reports a missing map or table
            raise InputError(f"{path} is written, but the devkit cannot score it: {error}") from None
        metrics = evaluation.evaluate()[0].serialize()
    return {name: float(metrics[name]) for name in ("amota", "amotp", "mota", "ids")}
