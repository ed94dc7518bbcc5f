"""`reid prepare nuscenes` on one core, and the size of its image crops.

The download holds four simulated scenes of 20 keyframes: 32 beams, four cameras of 576 x 192 pixels, and a
detector. Times are the best of three runs from a warm page cache, with the tables already loaded or indexed.

- The ratio is for points and true boxes, against a loop over the devkit that writes one file per observation.
- The rate is for all of extraction: matching detections, cropping points, and cutting images. Real cameras
  have many more pixels to decode, so expect less from them.
- Crop sizes are for the simulated download and, if `REID_REAL_DATA` has it, for the true boxes of one real
  nuScenes keyframe. The authors store each crop as 3 x 224 x 224 float32 values.
"""

import io
import json
import os
from collections.abc import Iterable
from contextlib import redirect_stderr, redirect_stdout
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from nuscenes import NuScenes
from nuscenes.utils.data_classes import LidarPointCloud
from threadpoolctl import threadpool_limits

from benchmarks.synthetic import scratch_folder
from benchmarks.timing import best_seconds, show_ratio
from data_modules.camera_crops import crop_images
from data_modules.frames import Camera
from data_modules.simulator import SimulatorSource
from data_modules.sources.sensor_files import read_image
from reid_lightning.cli import run
from tests.reference.cropping import crop_with_devkit
from tests.reference.nuscenes_writer import write_nuscenes

SOURCE = SimulatorSource(train_scenes=3, val_scenes=1, frames_per_scene=20, beams=32)
AUTHORS_KB, MAX_CROP_KB = 3 * 224 * 224 * 4 / 1000, 15


def prepare_with_devkit(devkit: NuScenes, out: Path) -> None:
    for sample in devkit.sample:
        path, boxes, _ = devkit.get_sample_data(sample["data"]["LIDAR_TOP"])
        crops = crop_with_devkit(LidarPointCloud.from_file(path).points.T, boxes)
        for box, crop in zip(boxes, crops, strict=True):
            folder = out / devkit.get("sample_annotation", box.token)["instance_token"] / sample["token"]
            folder.mkdir(parents=True)
            crop.tofile(folder / "points.bin")


def reid_prepare(root: Path, out: Path, *options: str) -> Path:
    with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        run(["prepare", "nuscenes", str(root), "--out", str(out), "--workers", "1", *options])
    return out


def real_crops(folder: Path) -> list[bytes | None]:
    (info,) = json.loads((folder / "keyframe_info.json").read_text())["data_list"]
    cameras = []
    for name, image in info["images"].items():
        load = partial(read_image, folder / "samples" / name / image["img_path"])
        cameras.append(Camera(name, 1600, 900, *map(np.array, (image["cam2img"], image["lidar2cam"])), load))
    return crop_images(cameras, np.array([label["bbox_3d"] for label in info["instances"]]))


def show_size(name: str, crops: Iterable[bytes | None]) -> None:
    sizes_kb = [len(crop) / 1000 for crop in crops if crop]
    mean_kb = np.mean(sizes_kb)
    target = f"target under {MAX_CROP_KB} KB {'met' if mean_kb < MAX_CROP_KB else 'MISSED'}"
    sizes = f"{mean_kb:.1f} KB on average against the authors' {AUTHORS_KB:.0f} KB"
    print(f"{len(sizes_kb):,} {name} image crops: {AUTHORS_KB / mean_kb:.0f}x smaller ({sizes}; {target})")


def main() -> None:
    threadpool_limits(1)
    with scratch_folder() as folder:
        root, outs = folder / "nuscenes", (folder / str(number) for number in count())
        write_nuscenes(root, SOURCE)
        devkit = NuScenes("v1.0-mini", str(root), verbose=False)
        frames = len(devkit.sample)
        ours_s = best_seconds(lambda: reid_prepare(root, next(outs), "--no-images"))
        theirs_s = best_seconds(lambda: prepare_with_devkit(devkit, next(outs)))
        show_ratio("Preparing a frame's points", ours_s / frames, theirs_s / frames, "a devkit loop", 1)

        detections = f"--detections={root / 'detections.json'}"
        seconds = best_seconds(lambda: reid_prepare(root, next(outs), detections))
        shards = reid_prepare(root, next(outs), detections).glob("*/*.parquet")
        images = [image for shard in shards for image in pq.read_table(shard)["image"].to_pylist()]
        rates = f"{frames / seconds:.0f} frames and {len(images) / seconds:,.0f} observations a second"
        print(f"Preparing with detections and images: {rates} on one core (simulated)")
        show_size("simulated", images)
    if real := os.environ.get("REID_REAL_DATA"):
        show_size("real nuScenes", real_crops(Path(real) / "nuscenes"))


if __name__ == "__main__":
    main()
