"""Writes a sample of every stored format: `python -m tests.formats.make tests/formats/vN`.

Run it once when a format version rises, and keep the earlier folders as they are. All of it is simulated.
"""

import json
import os
import shutil
import sys
from contextlib import chdir, suppress
from pathlib import Path

import pyarrow.parquet as pq
import yaml

from data_modules.extraction import ExtractionSettings
from data_modules.files import cache_dir
from data_modules.simulator import simulate
from reid_lightning import Matcher, checkpoint
from reid_lightning.cli import run
from reid_lightning.training import runs
from reid_lightning.training.settings import FitSettings
from tests.reference import mishaps
from tests.reference.training import observations

TINY = {
    "model.encoder": {
        "class_path": "FastEncoder",
        "init_args": {"points": 16, "training_points": 16, "width": 8, "hidden": 16, "dim": 8, "members": 1},
    },
    "model.head": {"class_path": "CommitteeHead", "init_args": {"hidden": 8}},
    "data.sampler": "in_batch",
    "data.batch_size": 8,
    "trainer.accelerator": "cpu",
    "wandb": False,
}
SWEEP = {
    "method": "random",
    "run_cap": 2,
    "parameters": {"model.lr": {"min": 0.001, "max": 0.01}} | {key: {"value": TINY[key]} for key in TINY},
}


def interrupted_run() -> None:
    options = ["--data.root=data", "--out=run", "--trainer.max_epochs=4", "--save_every_s=0"]
    cli = FitSettings([f"--config={json.dumps(TINY)}", "--trainer.limit_train_batches=2", *options])
    os.environ["MISHAP"] = "crash 4"
    cli.trainer.callbacks.append(mishaps.Mishap())
    with suppress(mishaps.CrashError):
        runs.fit(cli)


def expectations() -> dict:
    """What the release that wrote the samples reads from them, and how it ends the run."""
    (shard,) = Path("data/val").glob("*.parquet")
    matcher = Matcher.load("run/last.ckpt")
    encodings = matcher.encode(observations(shard, 4)[0])
    shutil.copytree("run", "ended")
    run(["fit", "--config=ended/config.yaml"])
    history = Path("ended/history.csv").read_text()
    shutil.rmtree("ended")
    return {
        "rows": pq.read_metadata(shard).num_rows,
        "logits": matcher.score(encodings, encodings).tolist(),
        "history": history,
    }


def main(folder: Path) -> None:
    folder.mkdir()
    with chdir(folder):
        settings = ExtractionSettings(max_points=24, min_points=8)
        simulate(
            Path("data"), settings, workers=1, train_scenes=1, val_scenes=1, frames_per_scene=4, crowding=0.4
        )
        interrupted_run()
        Path("sweep.yaml").write_text(yaml.safe_dump(SWEEP, sort_keys=False))
        run(["sweep", "sweep.yaml", "--smoke", "--out=sweep", "--parallel=1"])
        Path("expected.json").write_text(json.dumps(expectations(), indent=1) + "\n")

    for pattern in ("**/.*", "sweep/logs", "sweep/tables", "sweep/report.html", "sweep/trials/*/*.ckpt"):
        for path in list(folder.glob(pattern)):
            shutil.rmtree(path) if path.is_dir() else path.unlink()
    stored = checkpoint.read(folder / "run/last.ckpt")
    stored["datamodule_hyper_parameters"]["root"] = "data"  # so that the sample can be moved
    checkpoint.write(folder / "run/last.ckpt", stored)
    for path in (*folder.rglob("config.yaml"), *folder.rglob("run.json")):
        path.write_text(path.read_text().replace(f"{folder}/", "").replace(str(cache_dir()), "cache"))


if __name__ == "__main__":
    main(Path(sys.argv[1]).resolve())
