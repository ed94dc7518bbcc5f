"""`fast` against the paper's plain model: matching a frame, searching a gallery, and time to learn."""

import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import torch

from benchmarks.crops import data_folder, sample_clouds
from benchmarks.paper_model import paper_network, plain_head_seconds, plain_training_seconds, resampled
from benchmarks.timing import best_seconds, megabytes, show_ratio
from reid_lightning import Encodings, Matcher, run_folder
from reid_lightning.training import runs
from reid_lightning.training.settings import FitSettings

OBJECTS, GALLERY = 200, 100_000
PAPER_EPOCHS, FAST_EPOCHS, WANTED_ACCURACY = 176, 50, 0.78


def untrained_matcher():
    return Matcher(FitSettings(["--config=fast"]).model.network)


def frame(clouds, name):
    matcher = untrained_matcher()
    tracks = matcher.encode(clouds[OBJECTS:])

    def work():
        return matcher.score(tracks, matcher.encode(clouds[:OBJECTS]))

    plain_s = plain_head_seconds(paper_network(), resampled(clouds[:32]))[0] * OBJECTS**2 / 16**2
    label = f"fast, encoding {OBJECTS} {name} crops and scoring them against {OBJECTS} tracks"
    show_ratio(label, best_seconds(work, 10), plain_s, "the plain head alone, scaled from 256 pairs", 200)
    torch.set_num_threads(2)
    print(f"The same on two cores: {best_seconds(work, 10) * 1e3:.0f} ms (target 100 ms)", flush=True)
    torch.set_num_threads(1)


def gallery(clouds):
    torch.set_num_threads(1)
    matcher = untrained_matcher()
    some = matcher.encode(clouds)
    for size in (GALLERY // 10, GALLERY):
        stored = Encodings.join([some] * (size // len(some)))
        before_mb, start = megabytes("self", "status", "VmRSS")[0], time.perf_counter()
        matcher.top_k(some[:20], stored, 10)
        seconds, extra_mb = time.perf_counter() - start, megabytes("self", "status", "VmHWM")[0] - before_mb
        print(f"Top 10 of {size:,} for 20 queries: {seconds:.2f} s, {extra_mb:.0f} MB beyond the gallery")


def learning(clouds, name):
    with tempfile.TemporaryDirectory() as out:
        options = [f"--data.root={data_folder()[0]}", f"--out={out}", "--config=fast_small", "--wandb=false"]
        options += [
            "--data.intensity=false",
            "--trainer.accelerator=cpu",
            "--trainer.enable_progress_bar=false",
        ]
        accuracy = runs.fit(FitSettings([*options, f"--trainer.max_epochs={FAST_EPOCHS}"]))[1]["val/accuracy"]
        facts = run_folder.read_facts(Path(out))
    pair_s = plain_training_seconds(paper_network(), resampled(clouds[:64])) / 32
    verdict = "met" if accuracy >= WANTED_ACCURACY else "MISSED"
    show_ratio(
        f"fast_small on {name} xyz, training to {accuracy:.1%} (target {WANTED_ACCURACY:.0%} {verdict})",
        facts["seconds"],
        pair_s * PAPER_EPOCHS * facts["training_identities"],
        f"{PAPER_EPOCHS} epochs of the plain paper model, scaled from 32 pairs",
        200,
    )


def main():
    torch.set_num_threads(1)
    clouds, name = sample_clouds(2 * OBJECTS)
    frame(clouds, name)
    with ProcessPoolExecutor(1, get_context("spawn")) as fresh:  # so that the peak memory is its own
        fresh.submit(gallery, [np.array(cloud) for cloud in clouds]).result()
    learning(clouds, name)


if __name__ == "__main__":
    main()
