"""The checks of `gpu_check`. Each raises, or returns what it found."""

import json
import shutil

import numpy as np
import torch

from benchmarks import paper_model
from benchmarks.timing import best_seconds
from data_modules.simulator import smoke_data
from data_modules.store import open_table
from data_modules.table import find_split
from reid_lightning import Matcher, checkpoint, presets
from reid_lightning.cli import run
from tests.reference.paper import Plain, stored_tensors
from tests.reference.training import history, shrunk

AUXILIARY = [f"--model.{name}_weight=0.1" for name in ("triplet", "class", "false_positive", "kl", "shape")]


class Checks:
    def __init__(self, device, scratch):
        self.device, self.scratch, self.small = device, scratch, device == "cpu"
        self.root = smoke_data()
        self.table = open_table(find_split(self.root, "val"))
        self.options = [
            f"--data.root={self.root}",
            "--trainer.devices=1",
            "--trainer.enable_progress_bar=false",
        ]
        torch.backends.cudnn.allow_tf32 = False  # float32 must mean float32

    def listed(self, chosen):
        for preset in chosen or presets.shipped("preset"):
            yield f"{preset}, float32", self.training, preset, "32-true"
            yield f"{preset}, against the CPU", self.agreement
            yield f"{preset}, bf16", self.training, preset, "bf16-mixed"
        yield "auxiliary losses, bf16", self.training, "point_transformer", "bf16-mixed", *AUXILIARY
        yield "matching throughput", self.matching
        for precision in ("float32", "bf16"):
            yield f"training throughput, {precision}", self.stepping, precision == "bf16"

    def training(self, preset, precision, *options):
        """A few steps of `reid fit`, with validation, saving and evaluation."""
        out = self.scratch / "run"
        shutil.rmtree(out, ignore_errors=True)
        sizes = {"pretrained": False, "batch_size": 16, "evaluation_pairs": 64, "gallery_identities": 4}
        sizes |= {"max_epochs": 2, "limit_train_batches": 4, "check_val_every_n_epoch": 2, "num_workers": 0}
        if self.small:
            sizes |= {
                "batch_size": 4,
                "evaluation_pairs": 8,
                "points": 32,
                "image_px": 32,
                "limit_train_batches": 1,
            }
        elif preset == "fusion":
            sizes["num_workers"] = 2
        options += f"--trainer.precision={precision}", f"--trainer.accelerator={self.device}", "--wandb=false"
        run(["fit", f"--config={preset}", *shrunk(preset, **sizes), *self.options, *options, f"--out={out}"])
        last = history(out)[-1]
        return f"loss {last['train/loss']:.3f} after {last['step']:.0f} steps"

    def agreement(self):
        """The last run's checkpoint on both devices."""
        path = self.scratch / "run/last.ckpt"
        if checkpoint.read(path)[checkpoint.HEADER]["kind"] != "matcher":
            return self._refiner_agreement(path)
        rows, found = np.flatnonzero(self.table.has_image & (self.table.point_counts > 8))[:8], []
        for device in ("cpu", self.device):
            matcher = Matcher.load(path, device)
            encodings = matcher.encode_rows(self.table, rows)
            found.append(matcher.score(encodings, encodings))
        error, spread = np.abs(found[0] - found[1]).max(), np.ptp(found[0])
        detail = f"logits within {error:.0e}, over a range of {spread:.0e}"
        assert error <= 1e-5 + 0.02 * spread, detail  # rounding can swap two nearly equal neighbours
        return detail

    def _refiner_agreement(self, path):
        out = path.parent / "cpu"
        run(["test", str(path), *self.options, "--trainer.accelerator=cpu", f"--out={out}"])
        here, there = (json.loads((folder / "metrics.json").read_text()) for folder in (out, path.parent))
        error = max(abs(value - there[name]) for name, value in here.items() if "iou" in name)
        assert error < 0.01, f"IoU figures differ by {error:.0e}"
        return f"IoU figures within {error:.0e}"

    def _seconds(self, work):
        def finished():
            work()
            if self.device == "cuda":
                torch.cuda.synchronize()

        return best_seconds(finished, 1 if self.small else 3)

    def _clouds(self, count):
        rows = np.random.default_rng(0).choice(np.flatnonzero(self.table.point_counts >= 2), count)
        return [np.array(self.table.clouds["points"][row]) for row in rows]

    @torch.no_grad()
    def matching(self):
        """All pairs of two sets with RTMM, against the plain head at its best batch size."""
        side, sizes = (4, [16]) if self.small else (128, [256, 1024, 4096])
        network, clouds = paper_model.paper_network().to(self.device), self._clouds(2 * side)
        plain, xyz = Plain(stored_tensors(network)), paper_model.resampled(clouds, self.device)
        features = torch.cat([plain.point_transformer(part) for part in xyz.split(32)])
        pairs = torch.cartesian_prod(torch.arange(side), side + torch.arange(side)).to(self.device)
        plain_s = min(
            self._seconds(lambda n=size: paper_model.plain_logits(plain, features, xyz, pairs, n))
            for size in sizes
        )
        expected = (
            paper_model.plain_logits(plain, features, xyz, pairs, sizes[0]).view(side, side).cpu().numpy()
        )
        matcher = Matcher(network)
        a, b = matcher.encode(clouds[:side]), matcher.encode(clouds[side:])
        error = np.abs(matcher.score(a, b) - expected)
        assert np.median(error) < 1e-4, (
            f"logits typically differ from the plain head's by {np.median(error):.0e}"
        )
        rates = _rates(len(pairs), self._seconds(lambda: matcher.score(a, b)), plain_s)
        return f"{rates}; logits within {error.max():.0e}"

    def stepping(self, bf16):
        """Forward and backward through the paper's model, at its batch per GPU."""
        pairs = 2 if self.small else 256
        network = paper_model.paper_network().to(self.device)
        xyz = paper_model.resampled(self._clouds(2 * pairs), self.device)

        def work(step):
            with torch.autocast(self.device, torch.bfloat16, enabled=bf16):
                step(network, xyz)

        steps = paper_model.our_step, paper_model.plain_step
        return _rates(pairs, *(self._seconds(lambda step=step: work(step)) for step in steps))


def _rates(pairs, ours_s, plain_s):
    return (
        f"{pairs / ours_s:,.0f} pairs/s, {plain_s / ours_s:.2f}x the plain version's {pairs / plain_s:,.0f}"
    )
