"""The share of a 3200-epoch run that is not training steps. Arguments are passed to `reid fit`.

A short real run, with W&B and the progress bar on, is timed from each step's start to the next one's. What a
gap across an epoch's end takes beyond an ordinary one is turnover, or a validation or a save where one fell.
These are scaled to the long run's default counts. Saves are timed with a history of full length.
"""

import math
import sys
import tempfile
import time
from collections import defaultdict
from statistics import mean

import torch
from lightning import Callback

from benchmarks.crops import data_folder
from reid_lightning.training import runs
from reid_lightning.training.settings import FitSettings

EPOCHS, TIMED_EPOCHS, TARGET = 3200, 18, 0.05
VALIDATE_EVERY, SAVE_EVERY = 6, 3  # saves come one epoch later, so the two never coincide


class Stopwatch(Callback):
    def __init__(self):
        self.seconds, self.kind, self.ended_at = defaultdict(list), None, None

    def on_train_batch_start(self, trainer, *_):
        self.started_at = time.perf_counter()
        if trainer.current_epoch:  # the first one warms caches
            self.seconds[self.kind].append(self.started_at - self.ended_at)

    def on_train_batch_end(self, trainer, *_):
        self.kind, self.ended_at = "loading", time.perf_counter()
        if trainer.current_epoch:
            self.seconds["step"].append(self.ended_at - self.started_at)

    def on_train_epoch_end(self, trainer, _):
        recorder, epoch = trainer.checkpoint_callback, trainer.current_epoch + 1
        saving = epoch % SAVE_EVERY == 1
        self.kind = "save" if saving else "turnover" if epoch % VALIDATE_EVERY else "validation"
        recorder.every_s = 0 if saving else math.inf
        if len(recorder.history) == 1:
            recorder.history += [dict(recorder.history[0]) for _ in range(EPOCHS)]


def main(arguments=()):
    torch.set_num_threads(1)
    (root, name), watch = data_folder(), Stopwatch()
    with tempfile.TemporaryDirectory() as out:
        options = [
            f"--data.root={root}",
            f"--out={out}",
            "--trainer.accelerator=cpu",
            "--config=fast",
            *arguments,
        ]
        options += [
            f"--trainer.max_epochs={TIMED_EPOCHS}",
            f"--trainer.check_val_every_n_epoch={VALIDATE_EVERY}",
        ]
        cli = FitSettings(options)
        cli.trainer.callbacks.append(watch)
        runs.fit(cli)
        closing_s = time.perf_counter() - watch.ended_at

    each_s = defaultdict(float, {kind: mean(times) for kind, times in watch.seconds.items()})
    steps = cli.trainer.global_step // TIMED_EPOCHS
    training_s = EPOCHS * steps * (each_s["step"] + each_s["loading"])
    parts = {
        "turnover": (EPOCHS, each_s["turnover"] - each_s["loading"]),
        "validation": (
            EPOCHS // runs.validation_interval(EPOCHS, steps),
            each_s["validation"] - each_s["turnover"],
        ),
        "saving": (int(training_s / cli.config.save_every_s), each_s["save"] - each_s["turnover"]),
        "final evaluation": (1, closing_s),
    }
    overhead_s = sum(count * seconds for count, seconds in parts.values())
    share = overhead_s / (overhead_s + training_s)
    verdict = "met" if share < TARGET else "MISSED"
    details = ", ".join(
        f"{part} {count} x {seconds * 1e3:.0f} ms" for part, (count, seconds) in parts.items()
    )
    print(
        f"Overhead of {EPOCHS} epochs of {cli.name} on {name} crops: {share:.1%} ({details}; against "
        f"{training_s:.0f} s of steps, {steps} an epoch; target {TARGET:.0%} {verdict})"
    )


if __name__ == "__main__":
    main(sys.argv[1:])
