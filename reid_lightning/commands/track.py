"""`reid track`: follow the objects of a table, or of a data set with detections."""

import argparse
import copy
import importlib
import math
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_modules.delimited import write_sheet
from data_modules.errors import InputError, unknown_name
from data_modules.files import write_json
from data_modules.validation.scores import add_score_scale_argument
from reid_lightning.commands import Parser
from reid_lightning.commands.track_options import (
    MOTION_OPTIONS,
    add_motion_arguments,
    add_table_arguments,
    parse_motion_options,
    reject_options,
)
from reid_lightning.tracking.outputs import check_outputs, mark_replaceable, stage_directory, stage_files
from reid_lightning.tracking.settings import TrackerSettings

if TYPE_CHECKING:
    from data_modules.frames import Source
    from reid_lightning.matcher import Matcher
    from reid_lightning.tracking.sensor_motion import SensorMotion
    from reid_lightning.tracking.steps import Step

_HEADER = "observation_id,track"
_SUFFIXES = {"nuscenes": ".json", "waymo": ".bin", "kitti": "", "frames": ".csv"}  # of each one's results
_APPEARANCE_SETTINGS, _EGO_SETTINGS = ("view", "appearance_"), ("ego_",)  # prefixes
_SCAN_OPTIONS = ("bin_columns", "bin_dtype", "intensity_field", "intensity_max")


def main(argv: list[str]) -> None:
    if argv and argv[0] in _SUFFIXES:
        _track_source(argv[0], argv[1:])
    else:
        _track_table(argv)


def _add_shared_arguments(parser: argparse.ArgumentParser, out: str) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, help=out)
    add("--checkpoint", type=Path, help="a ReID model; without one, motion alone decides")
    add("--device", help="for the model, such as cuda (default: cpu)")
    add("--scenes", nargs="+", metavar="NAME", help="track only these")
    add("--animation", type=Path, metavar="GIF", help="draw the first scene from above")
    add("--metrics", type=Path, metavar="JSON", help="save the scores, where there are true identities")
    add("--set", action="append", default=[], metavar="NAME=VALUE", help="change one of TrackerSettings")


def _settings(changes: list[str]) -> TrackerSettings:
    types: dict[str, Any] = {field.name: field.type for field in fields(TrackerSettings)}
    values = {}
    for name, _, text in (change.partition("=") for change in changes):
        if name not in types:
            raise unknown_name("setting", name, types)
        try:
            values[name] = types[name](text)
        except ValueError:
            raise InputError(f"{name} is '{text}'. Give a number, as in --set {name}=2.") from None
    return TrackerSettings(**values)


def _reject_settings(changes: Iterable[str], prefixes: tuple[str, ...], condition: str) -> None:
    if names := [change.partition("=")[0] for change in changes if change.startswith(prefixes)]:
        raise InputError(f"`--set {names[0]}` has no effect {condition}. Omit it.")


def _check_shared_options(options: argparse.Namespace) -> None:
    if options.animation and options.animation.suffix.lower() != ".gif":
        raise InputError(f"--animation is {options.animation}. Give a name that ends in .gif.")
    if options.checkpoint is None:
        reject_options(options, ["device"], "without `--checkpoint`")
        _reject_settings(options.set, _APPEARANCE_SETTINGS, "without `--checkpoint`")


def _check_ego_settings(options: argparse.Namespace, motions: Mapping[str, "SensorMotion"]) -> None:
    if not any(motion.is_moving for motion in motions.values()):
        _reject_settings(
            options.set, _EGO_SETTINGS, "unless the boxes are in a moving sensor's frame, with no poses"
        )


def _load(options: argparse.Namespace) -> "Matcher | None":
    if options.checkpoint is None:
        return None
    from reid_lightning.matcher import Matcher  # torch is slow to import

    return Matcher.load(options.checkpoint, options.device or "cpu")


def _report(groups: Mapping[str, Mapping[str, float]], simulated: bool, path: Path | None) -> None:
    """Print each group of scores, and save them under flat keys such as `car/hota`."""
    flat: dict[str, Any] = {}
    for group, scores in groups.items():
        shown = [
            f"{value:,.0f} switches" if name in ("switches", "ids") else f"{name.upper()} {value:.3f}"
            for name, value in scores.items()
        ]
        print(f"{group or 'Against track_id'}{' (simulated)' * simulated}: {', '.join(shown)}")
        flat |= {f"{group}/{name}".lstrip("/"): v if math.isfinite(v) else None for name, v in scores.items()}
    if path is not None:
        write_json(path, flat | {"simulated": simulated})


def _track_table(argv: list[str]) -> None:
    epilog = f"For a data set with detections, see `reid track {{{','.join(_SUFFIXES)}}} --help`."
    parser = Parser("track", "Give each observation of a table a track.", epilog=epilog)
    add = parser.add_argument
    add("table", type=Path, help="a Parquet file, or a folder of shards")
    _add_shared_arguments(parser, f"the CSV file to write: {_HEADER}")
    add_table_arguments(parser)
    add("--min-step-s", type=float, default=0.0, metavar="S", help="skip frames that come sooner than this")
    add("--training-table", type=Path, metavar="PARQUET", help="write the confident tracks, to train on")
    options = parser.parse_args(argv)
    settings, motion_options = _settings(options.set), parse_motion_options(options)
    _check_shared_options(options)
    if not options.min_step_s >= 0:
        raise InputError(f"--min-step-s is {options.min_step_s}. Give seconds, from 0.")
    check_outputs(options.out, [options.animation, options.metrics, options.training_table])
    if options.out.suffix.lower() in (".json", ".bin", ".parquet"):
        raise InputError(f"A table's tracks are written as CSV. {epilog}")

    from data_modules.store import open_table  # a mistake above need not wait for these
    from reid_lightning.tracking import tables
    from reid_lightning.tracking.animation import Animation

    table, animation = open_table(options.table), Animation()
    detections = tables.read_detections(table, options.scenes, options.scan_duration_s, options.score_scale)
    scenes = tables.frames_of(table, options.scenes, options.min_step_s, detections.scan_times_s)
    labelled = any((table.identity[rows] >= 0).any() for frames in scenes.values() for rows in frames)
    if options.metrics and not labelled:
        raise InputError(f"{options.table} has no track_id to score against. Leave out --metrics.")
    motions = tables.infer_table_motion(detections, scenes, *motion_options)
    _check_ego_settings(options, motions)
    watch = animation.add if options.animation else None
    tracks = tables.track_table(
        table, scenes, _load(options), detections=detections, motions=motions, settings=settings, watch=watch
    )
    tables.require_continued_tracks(table, tracks.ids)
    tracked, track_count = tracks.ids >= 0, tracks.ids.max() + 1
    scores = {"": tables.score_table(table, scenes, tracks.ids).summary()} if labelled else {}
    if labelled and track_count == tracked.sum():
        del scores[""]["mota"]  # it would be 1 for a tracker that never associates
    with stage_files(options.training_table, options.animation, options.metrics) as (training, gif, metrics):
        rows = zip(table.ids[tracked].tolist(), tracks.ids[tracked].tolist(), strict=True)
        write_sheet(options.out, _HEADER.split(","), rows)
        mark_replaceable(options.out)
        label = "simulated observations" if table.simulated else "observations"
        print(f"{tracked.sum():,} {label} make {track_count:,} tracks: {options.out}")
        if training:
            identities = tables.confident_tracks(table, tracks, detections.scores)
            tables.write_training_table(training, table, identities)
            print(f"{(identities >= 0).sum():,} of them lie on confident tracks: {options.training_table}")
        if gif:
            animation.save(gif, table.simulated)
        _report(scores, table.simulated, metrics)


def _parse_source_options(name: str, argv: list[str]) -> tuple[argparse.Namespace, dict[str, Any]]:
    """All the options, and those among them that go to the source's constructor."""
    from reid_lightning.tracking.datasets import MIN_SCORE

    suffix = _SUFFIXES[name]
    wanted = {"": "a new folder, or a .csv file", ".csv": "a .csv file"}.get(
        suffix, f"a {suffix} or .csv file"
    )
    parser = Parser(f"track {name}", "Track a detector's boxes through a data set.")
    add = parser.add_argument
    add("root", type=Path, metavar="ROOT", help="the top folder of the download or logs")
    add("--detections", type=Path, required=name != "frames", metavar="PATH", help="as for `reid prepare`")
    _add_shared_arguments(parser, f"the results: {wanted}")
    add("--split", help="track only this split, such as val")
    add("--min-score", type=float, metavar="S", help=f"drop detections below it (default: {MIN_SCORE})")
    if name == "frames":
        add_motion_arguments(parser)
    if name == "kitti":
        add_score_scale_argument(parser)
    shared = set(vars(parser.parse_args([".", "--out=.", "--detections=."])))
    if name in ("nuscenes", "frames"):
        importlib.import_module(f"data_modules.sources.{name.replace('frames', 'logs')}").add_arguments(
            parser
        )
    if name == "nuscenes":
        add("--amota", action="store_true", help="score the results with the devkit")
        parser.set_defaults(classes="tracking")
    options = parser.parse_args(argv)
    own = {key: value for key, value in vars(options).items() if key not in shared}
    options.amota, as_csv = own.pop("amota", False), options.out.suffix.lower() == ".csv"
    if not (as_csv or options.out.suffix.lower() == suffix) or (options.amota and as_csv):
        expected = "a .json file for --amota" if options.amota else wanted
        raise InputError(f"--out is {options.out}. Give {expected}.")
    if not 0 <= (options.min_score or 0) <= 1:
        raise InputError(f"--min-score is {options.min_score}. Give a value from 0 to 1.")
    if options.split is None:
        reject_options(options, ["val_scenes"], "without `--split`")
    _check_shared_options(options)
    return options, own


def _track_source(name: str, argv: list[str]) -> None:
    from reid_lightning.tracking import datasets, results

    options, own = _parse_source_options(name, argv)
    settings = _settings(options.set)
    check_outputs(options.out, [options.animation, options.metrics], [options.detections])
    matcher = _load(options)
    source = _open_source(name, options, matcher, own)
    scenes, facts = datasets.choose_scenes(source, options.split, options.scenes), source.describe()
    if isinstance(source, datasets.KittiSequences):
        source.check_scenes(scenes)
    split = results.official_split(facts["version"], scenes) if options.amota else None
    if options.metrics and not datasets.has_identities(source, scenes):
        raise InputError("There are no true identities to score against, so leave out --metrics.")
    uses_scores = options.min_score is not None or getattr(options, "score_scale", None)
    if uses_scores and not datasets.has_scores(source, scenes):
        reject_options(options, ["min_score", "score_scale"], "on boxes without scores")
    min_score = datasets.MIN_SCORE if options.min_score is None else options.min_score
    motions = _find_source_motion(name, options, source, scenes, min_score)
    _check_ego_settings(options, motions)
    tracked = list(
        datasets.track_source(
            source, scenes, matcher, min_score=min_score, motions=motions, settings=settings
        )
    )
    steps = [step for step, _ in tracked]
    scores = {category: counts.summary() for category, counts in datasets.score_steps(tracked).items()}
    for figures in scores.values():
        del figures["mota"]  # without a score threshold and the unlabelled regions, it means little

    with ExitStack() as stack:
        out, extras = options.out, [options.animation, options.metrics]
        if not out.suffix:  # KITTI's directory, which may also hold the other outputs
            out, inside = stack.enter_context(stage_directory(out)), out.resolve()
            extras = [
                out / p.resolve().relative_to(inside) if p and inside in p.resolve().parents else p
                for p in extras
            ]
        gif, metrics = stack.enter_context(stage_files(*extras))
        if gif:
            _save_animation(gif, steps, facts["simulated"])
        if out.suffix.lower() == ".csv":
            results.write_csv(out, steps)
        elif isinstance(source, datasets.KittiSequences):
            results.write_kitti(out, steps, source, scenes)
        elif name == "nuscenes":
            results.write_nuscenes(out, steps, use_camera=bool(matcher and matcher.inputs.image_px))
        else:
            results.write_waymo(out, steps)
        if out.is_file():
            mark_replaceable(out)  # also for the rerun after an error of the devkit
        print(f"Tracked {len(steps):,} frames of {len(scenes)} scene(s): {options.out}")
        if scores:
            print("Scores by class count every box, at a 3D IoU of 0.25. They are not the benchmark's own.")
        if split is not None:
            scores["devkit"] = results.devkit_scores(options.out, options.root, facts["version"], split)
        _report(scores, facts["simulated"], metrics)


def _save_animation(path: Path, steps: Iterable["Step"], simulated: bool) -> None:
    from reid_lightning.tracking.animation import Animation

    animation = Animation()
    for step in steps:
        animation.add(step)
    animation.save(path, simulated)


def _find_source_motion(
    name: str, options: argparse.Namespace, source: "Source", scenes: list[str], min_score: float
) -> dict[str, "SensorMotion"]:
    """The sensor's motion in each scene without poses. KITTI's is known; in users' logs it is inferred."""
    from data_modules.sources.logs import LogSource
    from reid_lightning.tracking import datasets
    from reid_lightning.tracking.sensor_motion import ALONG_X, infer_sensor_motion

    if name == "kitti":
        return {scene: ALONG_X for scene in scenes if not datasets.has_poses(source, scene)}
    if not isinstance(source, LogSource):
        return {}
    source = copy.copy(source)
    source.read_scans = False
    if not (scenes := [scene for scene in scenes if not datasets.has_poses(source, scene)]):
        reject_options(options, MOTION_OPTIONS, "on logs with poses or in map coordinates")
    frames = {scene: datasets.list_detections(source, scene, min_score) for scene in scenes}
    return infer_sensor_motion(frames, *parse_motion_options(options), needs_velocities=True)


def _open_source(name: str, options: argparse.Namespace, matcher: "Matcher | None", own: dict) -> "Source":
    from data_modules.sources.logs import LogSource
    from data_modules.sources.nuscenes import NuScenesSource
    from data_modules.sources.waymo import WaymoSource
    from reid_lightning.tracking.datasets import KittiSequences

    paths, read_scans = (options.root, options.detections), matcher is not None
    if name == "kitti":
        return KittiSequences(*paths, sensors=read_scans, scale_option=options.score_scale)
    if name == "waymo":
        return WaymoSource(*paths, cameras=bool(matcher and matcher.inputs.image_px), read_scans=read_scans)
    if name == "nuscenes":
        return NuScenesSource(*paths, read_scans=read_scans, **own)
    # An option about the scans asks for them to be checked, even without a model.
    read_scans |= not own["intensity"] or any(own[option] is not None for option in _SCAN_OPTIONS)
    own = own | {"intensity": own["intensity"] and read_scans}
    return LogSource(*paths, include_unlabelled=True, read_scans=read_scans, **own)
