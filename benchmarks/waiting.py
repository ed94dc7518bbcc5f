"""How long users wait, with start-up, at one size and at ten times that, on freshly simulated streets."""

import ctypes
import itertools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.timing import best_seconds, megabytes

SWEEP = """
method: grid
parameters: {{base: {{value: fast}}, seed_everything: {{values: {seeds}}}}}
"""
DOWNLOADS = """
import sys, torch
from data_modules.simulator import SimulatorSource
from reid_lightning.models import RTMM, Network, PointTransformer
from tests.reference.nuscenes_writer import write_nuscenes
from tests.reference.paper import stored_tensors

folder, scale = sys.argv[1], int(sys.argv[2])
source = SimulatorSource(train_scenes=4 * scale, val_scenes=2 * scale, seed=8)
write_nuscenes(f"{folder}/nuscenes", source, version="v1.0-trainval")
encoder = PointTransformer(width=1 if scale == 1 else 4)
network = Network(encoder, RTMM(encoder.dim, 8 if scale == 1 else 16))
torch.save({"state_dict": stored_tensors(network)}, f"{folder}/released.pth")
"""


def commands(folder, scale):
    data, run, download = folder / "data", folder / "run", folder / "nuscenes"
    checkpoint, table = run / "last.ckpt", data / "val"
    scenes = ["--train-scenes", 4 * scale, "--val-scenes", 2 * scale, "--seed", 7]
    training = ["--data.root", data, "--trainer.max_steps", 50]
    detections = ["--detections", download / "detections.json"]
    released = ["--config", "point_transformer" + "_7m" * (scale > 1), "--trained-on", "nuscenes"]
    subprocess.run([sys.executable, "-c", DOWNLOADS, folder, str(scale)], check=True)
    (folder / "sweep.yaml").write_text(SWEEP.format(seeds=list(range(2 * scale))))
    yield ["--help"]
    yield ["simulate", "--out", data, *scenes]
    yield ["prepare", "nuscenes", download, *detections, "--out", folder / "prepared"]
    yield ["inspect", data, "--out", folder / "inspection"]
    yield ["fit", "--config", "fast", *training, "--out", run]
    yield ["test", checkpoint, "--data.root", data, "--out", folder / "test"]
    yield ["sweep", folder / "sweep.yaml", *training, "--out", folder / "sweep"]
    yield ["report", folder / "sweep"]
    yield ["score", checkpoint, table, "--pairs", run / "val_pairs.csv", "--out", folder / "scores.csv"]
    yield ["track", table, "--checkpoint", checkpoint, "--out", folder / "tracks.csv"]
    yield ["track", "nuscenes", download, *detections, "--out", folder / "tracks.json"]
    yield ["track-errors", table, "--checkpoint", checkpoint, "--out", folder / "errors"]
    yield ["export", checkpoint, "--out", folder / "onnx"]
    yield ["convert-checkpoint", folder / "released.pth", *released, "--out", folder / "released.ckpt"]


def wait_for(arguments, folder):
    """Seconds, and the peak memory of the largest process in MB."""
    start = time.perf_counter()
    with (folder / "log").open("w") as log:
        command = [sys.executable, "-m", "reid_lightning", *map(str, arguments)]
        process = subprocess.Popen(
            command, stdout=log, stderr=log, env=os.environ | {"REID_CACHE": str(folder)}
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit((folder / "log").read_text())
    return f"{time.perf_counter() - start:.1f} s, {usage.ru_maxrss / 1024:.0f} MB"


def measure(call):
    """The best time, and the most memory that one call adds."""
    seconds = best_seconds(call)
    ctypes.CDLL(None).malloc_trim(0)  # or the call would reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    (before_mb,) = megabytes("self", "status", "VmRSS")
    call()
    return f"{seconds * 1e3:.1f} ms, {megabytes('self', 'status', 'VmHWM')[0] - before_mb:.0f} MB"


def calls(checkpoint, table, scale):
    # Imported only now, since a child's peak memory starts at its parent's.
    from data_modules import open_table
    from data_modules.simulator import SimulatorSource
    from reid_lightning import Matcher, tracking
    from reid_lightning.models import CT3D
    from reid_lightning.refiner import BoxRefiner

    rng, count, matcher = np.random.default_rng(0), 200 * scale, Matcher.load(checkpoint)
    clouds = [rng.uniform([-2, -1, -1, 0], 1, (size, 4)) for size in rng.integers(2, 400, count)]
    reach_m = 50 * scale**0.5  # so that the objects are as densely packed at both sizes
    scan = (rng.uniform([-1, -1, -1, 0], 1, (600 * count, 4)) * [reach_m, reach_m, 1, 1]).astype(np.float32)
    places_m = rng.uniform(-reach_m, reach_m, (count, 2))
    boxes = np.column_stack([places_m, np.tile([0, 4, 2, 1.6, 0.5], (count, 1))])
    encodings = matcher.encode(clouds)
    tracks, pairs = encodings[:200], rng.integers(count, size=(10 * count, 2))
    tracker, times_s = tracking.Tracker(matcher), itertools.count(step=0.1)
    refiner = BoxRefiner(CT3D(points=64, dim=64, layers=1))
    image = rng.integers(256, size=(720, 1280, 3), dtype=np.uint8)
    filters = tracking.KCFBatch(
        image, np.hstack([rng.uniform(0, 600, (count // 20, 2)), np.full((count // 20, 2), 60)])
    )
    points_m = rng.uniform(-2, 2, (count, 3))
    matches = tracking.Matches(points_m, points_m + rng.normal(1, 0.01, points_m.shape), 1e-4, 1e-4)
    views = [rng.uniform(-1, 1, (200, 3)) for _ in range(count // 20)]
    observations = open_table(table)
    pictured = rng.choice(np.flatnonzero(observations.has_image), (count, 2))
    source = SimulatorSource(frames_per_scene=count // 20, rate_hz=10, seed=9)
    frames = list(source.frames("sim9-val-0000"))

    def bridge():
        bridged = tracking.CameraBridge(tracking.Tracker())
        for frame in frames:
            found, pose = frame.detections, frame.world_from_ego
            bridged.tracker.update(frame.timestamp_s, found.boxes, found.categories, world_from_sensor=pose)
            bridged.update(frame.cameras)

    def shapes():
        shaped = tracking.Tracker(matcher)
        shaped.memory = memory = tracking.ShapeMemory(matcher, shaped.settings)
        for time_s in (0, 1):
            shaped.update(time_s, boxes, encodings=encodings)
            memory.add_clouds(clouds, boxes)

    work = {
        "Matcher.load": lambda: Matcher.load(checkpoint),
        "encode": lambda: matcher.encode(clouds),
        "encode_frame": lambda: matcher.encode_frame(scan, boxes),
        "score": lambda: matcher.score(tracks, encodings),
        "score_pairs": lambda: matcher.score_pairs(encodings, encodings, pairs),
        "top_k": lambda: matcher.top_k(tracks, encodings, 5),
        "Tracker.update": lambda: tracker.update(next(times_s), boxes, encodings=encodings),
        "BoxRefiner.refine": lambda: refiner.refine(scan, boxes),
        "KCFBatch.update": lambda: filters.update(image),
        "find_inliers": lambda: tracking.find_inliers(matches),
        "fit_heiv, bootstrap": lambda: tracking.bootstrap(tracking.fit_heiv(matches)),
        "align_track": lambda: tracking.align_track(views, boxes[[0] * len(views)]),
        "ShapeMemory": shapes,
        "CameraBridge": bridge,
        "kcf_similarity": lambda: tracking.kcf_similarity(observations, pictured),
    }
    return {name: measure(call) for name, call in work.items()}


def main():
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        folders = {1: Path(small), 10: Path(large)}
        print(f"{'':24}{'1x':>20}{'10x':>20}")
        for both in zip(*(commands(folder, scale) for scale, folder in folders.items()), strict=True):
            name = both[0][0] + " nuscenes" * ("nuscenes" in both[0][:2])
            waits = map(wait_for, both, folders.values())
            print(f"{'reid ' + name:24}", *(f"{wait:>19}" for wait in waits), flush=True)
        os.environ["REID_CACHE"] = small
        checkpoint = folders[1] / "run" / "last.ckpt"
        one, ten = (calls(checkpoint, folder / "data" / "val", scale) for scale, folder in folders.items())
        for name in one:
            print(f"{name:24}{one[name]:>20}{ten[name]:>20}")


if __name__ == "__main__":
    main()
