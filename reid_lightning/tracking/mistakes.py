"""A tracker's splits and merges as a pair list, and how many of them a ReID model gets right."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import matplotlib
import numpy as np
from matplotlib.figure import Figure
from scipy.optimize import linear_sum_assignment

from data_modules.delimited import read_sheet
from data_modules.errors import InputError
from data_modules.files import atomic_path
from data_modules.frames import Boxes, Source
from data_modules.geometry import bev_iou, transform_boxes
from data_modules.pairs import PairList, find_pair_rows, same_identity
from data_modules.sources import kitti
from data_modules.sources.nuscenes import NuScenesSource
from data_modules.sources.waymo import WaymoSource
from data_modules.store import Observations
from reid_lightning.tracking.datasets import MATCH_IOU, KittiSequences, choose_scenes
from reid_lightning.tracking.results import read_nuscenes, read_waymo
from reid_lightning.tracking.tables import Scenes


def read_tracks(path: Path, table: Observations, scenes: Scenes, root: Path | None) -> np.ndarray:
    """Each row's track in a results file, or -1. Benchmarks' formats need the download for its poses."""
    if path.suffix.lower() == ".csv":
        sheet = read_sheet(path, ("track",))
        if "observation_id" not in sheet.columns:
            raise InputError(
                f"{path} has no column observation_id. Run the tracker on the rows of {table.table}, and "
                "write observation_id,track."
            )
        sheet.columns["a"] = sheet.columns["b"] = sheet.columns["observation_id"]
        sheet.integers("observation_id")  # so that an error names the user's column
        pairs, kept = find_pair_rows(sheet, table)
        rows, names = pairs[:, 0], np.array(sheet.columns["track"], str)[kept]
        if len(set(rows)) < len(rows):
            raise InputError(f"{path} lists an observation twice. Give each one track.")
        rows, names = (values[~np.isin(names, ["", "-1", "-1.0"])] for values in (rows, names))
    elif root is None:
        raise InputError(f"{path} is in a benchmark's format. Give that data set's top folder as --root.")
    else:
        found = list(_matched(_boxes_in_table_frame(path, root, table), table, scenes))
        rows, names = np.array([row for row, _ in found], int), np.array([name for _, name in found], str)
    if not len(rows):
        raise InputError(f"No track of {path} meets an observation of {table.table}. Give the same scenes.")
    ids = np.full(len(table), -1)
    ids[rows] = np.unique(names, return_inverse=True)[1] * len(table.scene_names) + table.scene[rows]
    in_frames = np.concatenate([frame for frames in scenes.values() for frame in frames])
    ids[np.setdiff1d(rows, in_frames)] = -1  # a row without a valid time or box has no position in a track
    for frame in (frame for frames in scenes.values() for frame in frames):
        if len(set(tracked := ids[frame][ids[frame] >= 0])) < len(tracked):
            raise InputError(f"{path} has one track twice in the frame of {table.ids[frame[0]]}. Keep one.")
    return ids


def _boxes_in_table_frame(path: Path, root: Path, table: Observations) -> Iterator[tuple[str, float, Boxes]]:
    source: Source
    by_token, by_frame = {}, {}
    if path.suffix.lower() == ".json":
        source, by_token = (
            NuScenesSource(root, version=table.made_by.get("version"), read_scans=False),
            read_nuscenes(path),
        )
    elif path.suffix.lower() == ".bin":
        source, by_frame = WaymoSource(root, cameras=False, read_scans=False), read_waymo(path)
    else:
        source = KittiSequences(root, path, scale_option="logit")  # unused, and any value is a valid logit
        source.check_scenes(scenes := sorted(source.labels.keys() & table.scene_names))
        for scene in scenes:
            calibration = source.calibration(scene)
            for number, labels in kitti.by_frame(source.labels[scene]).items():
                by_frame[scene, f"{number:06d}"] = kitti.labelled_boxes(labels, calibration)
    for scene in sorted(set(choose_scenes(source, None, None)) & set(table.scene_names)):
        for frame in source.frames(scene):
            if found := by_frame.get((scene, frame.key)):
                pose = np.eye(4) if frame.world_from_ego is None else frame.world_from_ego
                found = Boxes(transform_boxes(pose, found.boxes), found.categories, found.track_ids)
            if found := found or by_token.get(frame.key):
                yield scene, frame.timestamp_s, found


def _matched(
    results: Iterator[tuple[str, float, Boxes]], table: Observations, scenes: Scenes
) -> Iterator[tuple[int, str]]:
    times_s = table.numbers("timestamp_s")
    frames = {(scene, times_s[rows[0]]): rows for scene in scenes for rows in scenes[scene]}
    for scene, time_s, found in results:
        if (rows := frames.get((scene, time_s))) is not None and found.track_ids:
            overlaps = bev_iou(table.numbers("box")[rows], found.boxes)
            for row, column in zip(*linear_sum_assignment(overlaps, maximize=True), strict=True):
                if overlaps[row, column] >= MATCH_IOU:
                    yield rows[row], found.track_ids[column]


def mistakes(table: Observations, ids: np.ndarray) -> PairList:
    """Splits (same): successive views of one object in two tracks. Merges: of two objects in one track.

    Rows with no identity are passed over: many show a real object just before or after it was labelled.
    """

    def successive(labels: np.ndarray) -> np.ndarray:
        order = np.lexsort((table.numbers("timestamp_s"), labels))
        order = order[(table.identity[order] >= 0) & (ids[order] >= 0)]
        pairs = np.column_stack([order[:-1], order[1:]])
        return pairs[labels[pairs[:, 0]] == labels[pairs[:, 1]]]

    of_object, of_track = successive(table.identity), successive(ids)
    splits = of_object[ids[of_object[:, 0]] != ids[of_object[:, 1]]]
    merges = of_track[table.identity[of_track[:, 0]] != table.identity[of_track[:, 1]]]
    rows = np.concatenate([splits, merges])
    return PairList(rows, same_identity(table, rows))


def draw(path: Path, results: Sequence[Mapping[str, Any]], simulated: bool) -> None:
    """Accuracy on each tracker's splits and merges, in order of its IDF1, with 95% Wilson intervals."""
    results = sorted(results, key=lambda result: result["idf1"])
    kinds = ("split", "called the same", "#0072b2", -0.08), ("merge", "told apart", "#d55e00", 0.08)
    with matplotlib.rc_context({"text.parse_math": False, "font.size": 9}):
        figure = Figure((max(7, 1.7 * len(results)), 4.5), layout="constrained")
        axes = figure.subplots()
        for kind, label, colour, shift in kinds:
            rows = [(i + shift, r[f"{kind}_accuracy"], r[f"{kind}s"]) for i, r in enumerate(results)]
            place, share, count = np.array(rows, float).T  # NaN where there are none
            middle = (share * count + 1.92) / (count + 3.84)
            half = 1.96 * np.sqrt(count * share * (1 - share) + 0.96) / (count + 3.84)
            axes.vlines(place, middle - half, middle + half, colour, alpha=0.35, linewidth=4)
            axes.plot(place, share, "o", color=colour, label=f"{kind}s {label}")
        names = [
            f"IDF1 {r['idf1']:.3f}\n{r['tracker'][:22]}\n{r['splits']} splits, {r['merges']} merges"
            for r in results
        ]
        axes.axhline(0.5, color="grey", linestyle=":", label="chance")
        axes.set_xticks(range(len(results)), names)
        axes.set(xlim=(-0.5, len(results) - 0.5), ylim=(-0.03, 1.03), ylabel="Accuracy, with 95% intervals")
        axes.set_title(f"ReID on trackers' mistakes{' (simulated)' * simulated}")
        figure.legend(loc="outside lower center", ncols=3)
        with atomic_path(path) as partial:
            figure.savefig(partial, format="png", dpi=110)
