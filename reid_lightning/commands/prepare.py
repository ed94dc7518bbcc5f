"""`reid prepare`: turn a download, or your own logs, into a data folder."""

import argparse
import importlib
import logging
import re
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from data_modules.errors import InputError, unknown_name
from data_modules.extraction import OVERLAPS, ExtractionSettings
from data_modules.manifest import read_manifest
from data_modules.prepare import prepare
from data_modules.table import open_file
from reid_lightning.commands import Parser

if TYPE_CHECKING:
    from reid_lightning.refiner import BoxRefiner

logger = logging.getLogger(__name__)

# Each source's module under `data_modules.sources`, its class, and its line of help.
_SOURCES = {
    "nuscenes": ("nuscenes", "NuScenesSource", "nuScenes, or other data in its schema"),
    "waymo": ("waymo", "WaymoSource", "the Waymo Open Dataset, as v2 Parquet or v1 TFRecords"),
    "kitti": ("kitti", "KittiSource", "KITTI tracking"),
    "frames": ("logs", "LogSource", "your own scans, with a CSV of boxes"),
    "release": ("release", None, "the ReID data sets released with the paper"),
}


def main(argv: list[str]) -> None:
    listing = "\n".join(f"  {name:10}{summary}" for name, (*_, summary) in _SOURCES.items())
    chooser = Parser(
        "prepare",
        "Turn a download, or your own logs, into a data folder.",
        usage="reid prepare SOURCE ROOT --out DIR [options]",
        epilog=f"sources:\n{listing}\n\n`reid prepare SOURCE --help` gives a source's options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    chooser.add_argument("source", help=argparse.SUPPRESS)
    name = chooser.parse_args(argv[:1] or ["--help"]).source
    if name not in _SOURCES:
        raise unknown_name("source", name, _SOURCES)
    module_name, class_name, summary = _SOURCES[name]
    module = importlib.import_module(f"data_modules.sources.{module_name}")

    parser = Parser(f"prepare {name}", f"Make a data folder from {summary}.")
    parser.add_argument("root", type=Path, metavar="ROOT", help="the top folder of the download or logs")
    add_output_arguments(parser)
    parser.add_argument("--scenes", nargs="+", metavar="NAME", help="prepare only these scenes")
    parser.add_argument("--exclude-scenes", nargs="+", default=[], metavar="NAME", help="leave these out")
    if class_name is not None:
        parser.add_argument("--detections", type=Path, metavar="PATH", help="crop these, not the true boxes")
        module.add_arguments(parser)
        add_extraction_arguments(parser, ExtractionSettings())
    options = vars(parser.parse_args(argv[1:]))
    out = options.pop("out")
    if class_name is None:
        module.import_release(out=out, **options)
    else:
        run = {key: options.pop(key) for key in ("scenes", "exclude_scenes", "workers", "shard")}
        settings, refine = pop_settings(options), pop_refiner(options, options["detections"] is not None)
        if refine is not None and refine.trained_on_simulated:
            logger.warning(
                "This refiner was trained on simulated data, and may make real boxes worse. "
                "Measure it with `reid test` first; see docs/refinement.md."
            )
        source = getattr(module, class_name)(**options)
        has_detections = options["detections"] is not None
        _reject_unused_settings(settings, has_detections, getattr(source, "has_scores", has_detections))
        prepare(source, out, settings, refine=refine, **run)
    summarise(out)


def _reject_unused_settings(settings: ExtractionSettings, has_detections: bool, has_scores: bool) -> None:
    for name, is_used, requirement in (
        ("min_score", has_scores, "detections that have scores"),
        ("overlap", has_detections, "`--detections`"),
        ("min_iou", has_detections, "`--detections`"),
        ("context_points", settings.context, "`--context`"),
    ):
        if not is_used and getattr(settings, name) != getattr(ExtractionSettings(), name):
            raise InputError(f"`--{name.replace('_', '-')}` has no effect without {requirement}. Omit it.")


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder, or an unfinished one to resume")
    add("--workers", type=int, metavar="N", help="processes (default: one a core)")
    add("--shard", type=_shard, metavar="I/N", help="do part I of N, for a job array that shares --out")


def _shard(text: str) -> tuple[int, int]:
    if not (parts := re.fullmatch(r"(\d{1,9})/(\d{1,9})", text)):
        raise argparse.ArgumentTypeError(f"'{text}' is not of the form I/N, such as 3/8")
    return int(parts[1]), int(parts[2])


def add_extraction_arguments(parser: argparse.ArgumentParser, defaults: ExtractionSettings) -> None:
    group = parser.add_argument_group("extraction")

    def add(name: str, text: str, **kind: Any) -> None:
        default = getattr(defaults, name.replace("-", "_"))
        shown = "all" if default is None else default
        group.add_argument(f"--{name}", default=default, help=f"{text} (default: {shown})", **kind)

    switch = argparse.BooleanOptionalAction
    add("min-score", "keep detections that score above this", type=float, metavar="S")
    add("overlap", "the paper's axis-snapped IoU, or a rotated one", choices=list(OVERLAPS))
    add("min-iou", "a true positive overlaps its object by more than this", type=float, metavar="IOU")
    add("min-points", "drop observations with fewer points", type=int, metavar="N")
    add("require-image", "drop observations that no camera sees", action=switch)
    add("max-points", "the most points to keep of a crop", type=int, metavar="N")
    add("images", "store camera crops", action=switch)
    add("shapes", "store a dense shape for each identity", action=switch)
    add("context", "store surrounding points, true boxes and poor detections", action=switch)
    add("context-points", "the most surrounding points to keep", type=int, metavar="N")
    group.add_argument("--refiner", type=Path, metavar="CHECKPOINT", help="refine detections before cropping")


def pop_settings(options: dict[str, Any]) -> ExtractionSettings:
    return ExtractionSettings(**{field.name: options.pop(field.name) for field in fields(ExtractionSettings)})


def pop_refiner(options: dict[str, Any], has_detections: bool) -> "BoxRefiner | None":
    if (path := options.pop("refiner")) is None:
        return None
    if not has_detections:
        raise InputError(
            "--refiner improves detected boxes, not true ones. Add --detections (to simulate, --detector)."
        )
    from reid_lightning.refiner import BoxRefiner  # torch is slow to import

    return BoxRefiner.load(path)


def summarise(out: Path) -> None:
    manifest = read_manifest(out)
    assert manifest is not None
    files = manifest.files(out)
    if missing := manifest.missing(out):
        print(f"This shard is done. {len(missing)} of the {len(files)} scenes of {out} await other shards.")
        return
    rows = {scene: open_file(path)[0].metadata.num_rows for scene, path in files.items()}
    if not any(rows.values()):
        raise InputError(
            f"{out} got no observations. Check that the detections belong to these scenes and that "
            "--min-score, --min-points and --require-image let some through, then use a new --out."
        )
    label = "simulated observations" if manifest.made_by.get("simulated") else "observations"
    for split, scenes in manifest.scenes.items():
        empty = [scene for scene in scenes if not rows[scene]]
        note = f" ({len(empty)} gave none, such as {empty[0]})" if empty else ""
        print(f"{split}: {sum(rows[scene] for scene in scenes):,} {label} from {len(scenes)} scene(s){note}")
    if list(manifest.scenes) == ["train"]:
        print("There is no val split. To train without one, see docs/training.md.")
    print(f"{out} is ready. Check it with `reid inspect`, or train with `reid fit`.")
