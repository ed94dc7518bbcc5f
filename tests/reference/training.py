"""Tiny training runs, in this process."""

import csv
import json
import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import torch

from reid_lightning import checkpoint
from reid_lightning.cli import run
from reid_lightning.sweep.shrink import overriding, resolve
from reid_lightning.training.preflight import connect_and_check
from reid_lightning.training.settings import FitSettings

QUIET = ["--wandb=false", "--trainer.enable_progress_bar=false", "--trainer.accelerator=cpu"]
RANDOM_FUSION = ["--model.encoder.image.pretrained=false", "--model.encoder.image.backbone=test_resnet"]


def fit(preset, root, out, *options):
    """`reid fit`. Returns the metrics."""
    run(["fit", "--config", str(preset), f"--data.root={root}", f"--out={out}", *QUIET, *options])
    return json.loads((out / "metrics.json").read_text())


def launch(commands, folder):
    """Run the commands side by side, and return all that they print. No process outlives this."""
    with (folder / "log").open("w") as log:
        options = {"stdout": log, "stderr": log, "cwd": Path(__file__).parents[2], "start_new_session": True}
        processes = [subprocess.Popen([sys.executable, *command], **options) for command in commands]
    try:
        statuses = [process.wait(600) for process in processes]
    finally:
        for process in processes:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
    text = (folder / "log").read_text()
    assert not any(statuses), text[-4000:]
    return text


def shrunk(preset, **changes):
    """Options that give each of the preset's settings with one of these last names that value."""
    return overriding(resolve(["--config", str(preset)]), changes)


def ready(preset, root, *options):
    """A task as it is just before its first step, and its training batches."""
    cli = FitSettings(["--config", str(preset), f"--data.root={root}", *QUIET, *options])
    connect_and_check(cli.model, cli.datamodule, "fit")
    return cli.model, cli.datamodule.train_dataloader().dataset


def history(out):
    with (out / "history.csv").open() as file:
        return [{name: float(value) for name, value in row.items() if value} for row in csv.DictReader(file)]


def weights(out):
    return checkpoint.read(out / "last.ckpt")["state_dict"]


def assert_same_weights(first, second):
    torch.testing.assert_close(weights(first), weights(second), rtol=0, atol=0)


def observations(table, count=None):
    """The clouds and images of a table's first rows, as `Matcher.encode` takes them."""
    rows = pq.read_table(table).to_pylist()[:count]
    clouds = [np.array([row[name] for name in ("x", "y", "z", "intensity")]).T for row in rows]
    return clouds, [row.get("image") for row in rows]


def documented_example(folder):
    """Write the files of docs/adding-a-model.md. Returns the Python file and the YAML file."""
    page = (Path(__file__).parents[2] / "docs/adding-a-model.md").read_text()
    files = re.findall(r"(?s)`(\S+)`:\n\n```\w+\n(.*?)```", page)
    for name, text in files:
        (folder / name).write_text(text)
    return [folder / name for name, _ in files]
