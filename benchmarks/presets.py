"""Each matcher preset's size, and its encoding and matching rates through `Matcher` on one core."""

import numpy as np
import torch

from benchmarks.crops import sample_clouds
from benchmarks.timing import best_seconds
from reid_lightning import Matcher, presets
from reid_lightning.sweep.shrink import overriding, resolve
from reid_lightning.training.settings import FitSettings


def rate(work, most):
    """Items a second, for a `work(size)` that returns its item count. The size doubles until it is slow."""
    size = 2
    while (seconds := best_seconds(lambda n=size: work(n), 1)) < 0.15 and size < most:
        size *= 2
    return work(size) / seconds


def measure(network, clouds):
    matcher = Matcher(network)
    images = list(np.random.default_rng(0).integers(256, size=(len(clouds), 64, 96, 3), dtype=np.uint8))
    crops_per_s = rate(lambda n: len(matcher.encode(clouds[:n], images[:n])), len(clouds))
    some = matcher.encode(clouds[: 4 if crops_per_s < 50 else 32], images[: 4 if crops_per_s < 50 else 32])
    pairs_per_s = rate(lambda n: matcher.score(*[some[np.arange(n) % len(some)]] * 2).size, len(clouds))
    return crops_per_s, pairs_per_s


def main():
    torch.set_num_threads(1)
    clouds, name = sample_clouds(256)
    print(f"{'preset':24}{'parameters':>12}{'crops/s':>10}{'pairs/s':>12}   ({name} crops, random weights)")
    for preset in presets.shipped("preset"):
        arguments = [f"--config={preset}"]
        task = FitSettings([*arguments, *overriding(resolve(arguments), {"pretrained": False})]).model
        if task.kind == "matcher":
            crops_per_s, pairs_per_s = measure(task.network, clouds)
            size = sum(parameter.numel() for parameter in task.network.parameters())
            print(f"{preset:24}{size:12,}{crops_per_s:10,.0f}{pairs_per_s:12,.0f}", flush=True)


if __name__ == "__main__":
    main()
