"""`reid track-errors`: how many of a tracker's mistakes would a ReID model have caught?"""

from pathlib import Path

from data_modules.delimited import write_sheet
from data_modules.errors import InputError
from data_modules.files import require_unused
from reid_lightning.commands import Parser
from reid_lightning.commands.track_options import (
    MOTION_OPTIONS,
    add_table_arguments,
    parse_motion_options,
    reject_options,
)
from reid_lightning.tracking.outputs import stage_directory

_STEPS_S = (0, 0.5, 1, 2)


def main(argv: list[str]) -> None:
    parser = Parser("track-errors", "List trackers' splits and merges as pairs, and score a model on them.")
    add = parser.add_argument
    add("table", type=Path, help="a Parquet file or a folder of shards, with true identities")
    add(
        "--results",
        type=Path,
        nargs="+",
        metavar="PATH",
        help="CSV (observation_id,track), nuScenes .json, Waymo .bin or a folder of KITTI files; "
        "by default our motion-only tracker at four rates",
    )
    add("--root", type=Path, help="the data set's top folder, for results that are not CSV")
    add("--checkpoint", type=Path, required=True, help="such as RUN/last.ckpt")
    add("--device", default="cpu", help="such as cuda")
    add("--out", type=Path, required=True, metavar="DIR", help="a new folder")
    add_table_arguments(parser)
    options = parser.parse_args(argv)
    if options.results:
        reject_options(options, [*MOTION_OPTIONS, "score_scale"], "with `--results`")
    if all(path.suffix.lower() == ".csv" for path in options.results or ()):
        reject_options(options, ["root"], "without `--results` in a benchmark's format")
    motion_options = parse_motion_options(options)
    require_unused(options.out)
    names = [path.resolve().stem.replace("-", "_") for path in options.results or ()]
    if len(set(names)) < len(names):
        names = [f"{number}_{name}" for number, name in enumerate(names, start=1)]

    from data_modules.pairs import write_pairs  # a mistake above need not wait for these
    from data_modules.store import open_table
    from reid_lightning.matcher import Matcher
    from reid_lightning.tracking import mistakes, tables

    table = open_table(options.table)
    table.require(["track_id"], "finding mistakes")
    if not (table.identity >= 0).any():
        raise InputError(f"Every track_id of {options.table} is null. Give a table with true identities.")
    detections = tables.read_detections(table, None, options.scan_duration_s, options.score_scale)
    scenes = tables.frames_of(table, None, 0, detections.scan_times_s)
    matcher = Matcher.load(options.checkpoint, options.device)
    trackers = {
        name: mistakes.read_tracks(path, table, scenes, options.root)
        for name, path in zip(names, options.results or (), strict=True)
    }
    if not trackers:
        motions = tables.infer_table_motion(detections, scenes, *motion_options)
        for step_s in _STEPS_S:
            frames = tables.frames_of(table, None, step_s, detections.scan_times_s)
            name = f"motion_{1000 * step_s:g}ms" if step_s else "motion"
            trackers[name] = tables.track_table(table, frames, detections=detections, motions=motions).ids
        tables.require_continued_tracks(table, trackers["motion"])
    lists, results = {}, []
    for name, ids in trackers.items():
        covered = {scene: [rows for rows in scenes[scene] if (ids[rows] >= 0).any()] for scene in scenes}
        result = {"tracker": name, **tables.score_table(table, covered, ids).summary()}
        pairs = mistakes.mistakes(table, ids)
        right = pairs.same
        if len(pairs.same):
            lists[name], right = pairs, (matcher.score_rows(table, pairs.rows) > 0) == pairs.same
        for kind, chosen in ("split", right[pairs.same]), ("merge", right[~pairs.same]):
            result |= {
                f"{kind}s": len(chosen),
                f"{kind}_accuracy": float(chosen.mean()) if len(chosen) else None,
            }
        results.append(result | {"simulated": table.simulated})
        print(
            f"{name}: IDF1 {result['idf1']:.3f}; ReID gets {right[pairs.same].sum()} of {result['splits']} "
            f"splits and {right[~pairs.same].sum()} of {result['merges']} merges right"
        )
    with stage_directory(options.out) as directory:
        write_pairs(directory, options.table.resolve().stem, lists, table)
        mistakes.draw(directory / "accuracy.png", results, table.simulated)
        write_sheet(directory / "results.csv", list(results[0]), [list(row.values()) for row in results])
    print(f"Pair lists, results.csv and accuracy.png{' (simulated)' * table.simulated} are in {options.out}.")
