"""A W&B run for each training run: offline, with no error reports, unless the user asks otherwise."""

import glob
import os
import shutil
import uuid
from pathlib import Path
from typing import Any, Literal

from lightning import Trainer
from lightning.pytorch.loggers import WandbLogger

from data_modules.errors import InputError
from data_modules.files import read_text, write_text
from reid_lightning.training.wandb_project import STEP, project

_ID_FILE = "wandb-id.txt"  # a resumed run keeps its id


class _RunLogger(WandbLogger):
    """Ours, as opposed to one that the user gave the Trainer."""

    def log_hyperparams(self, *_: Any, **__: Any) -> None:
        """The run's config already holds every setting, under its command-line name."""


def _mode(online: bool) -> Literal["online", "offline", "disabled"]:
    asked = os.environ.get("WANDB_MODE", "online" if "WANDB_SWEEP_ID" in os.environ else "offline")
    return "online" if online or asked == "online" else "disabled" if asked == "disabled" else "offline"


def _start(folder: Path, config: dict[str, Any], group: str | None, online: bool) -> Any:
    if not online:
        os.environ["WANDB_ERROR_REPORTING"] = "false"  # read at import, and by W&B's helper process
    import wandb

    if not (folder / _ID_FILE).exists():
        write_text(folder / _ID_FILE, uuid.uuid4().hex[:12])
    simulated = bool(config.get("simulated") or config.get("trained_on_simulated"))
    try:
        run = wandb.init(
            project=project(),
            dir=folder.resolve(),
            id=read_text(folder / _ID_FILE).strip(),
            name=folder.resolve().name + " (simulated)" * simulated,
            tags=["simulated"] * simulated,
            group=group,
            config=config,
            mode="online" if online else "offline",
            resume="allow" if online else None,
            reinit="finish_previous",
            settings=wandb.Settings(silent=not online, console="off"),
        )
    except wandb.Error as error:
        raise InputError(
            f"W&B did not start ({error}). Check `wandb login`, or give --wandb false."
        ) from None
    run.define_metric("*", step_metric=STEP)  # W&B's own step starts again when an offline run is resumed
    return run


def attach(trainer: Trainer, folder: Path, preset: str, config: dict[str, Any], options: Any) -> None:
    """Start the run on the first rank, and add the logger. `options` has `online` and `group`."""
    if (mode := _mode(options.online)) == "disabled":
        return
    run = None
    if trainer.is_global_zero:
        run = _start(folder, {"preset": preset, **config}, options.group, mode == "online")
    trainer.loggers = [*trainer.loggers, _RunLogger(save_dir=folder, experiment=run)]


def _is_cut_off(record: Path) -> bool:
    """After one failed write, as on a disk that was full for a moment, W&B drops the rest without a word."""
    log = record / "logs" / "debug-internal.log"
    return log.is_file() and b"failed to save record" in log.read_bytes()


def _offline_records(folder: Path) -> list[Path]:
    run_id = glob.escape(read_text(folder / _ID_FILE).strip())
    return sorted(folder.glob(f"wandb/offline-run-*-{run_id}"))


def finish(trainer: Trainer, folder: Path, metrics: dict[str, float]) -> None:
    """Log the final results and close the run. Runs on the first rank."""
    for logger in trainer.loggers:
        if isinstance(logger, _RunLogger):
            from reid_lightning.training import wandb_results

            run = logger.experiment
            config, group, offline = dict(run.config), run.group, run.offline
            wandb_results.log_results(run, folder, metrics, trainer.global_step)
            run.finish()
            if offline and any(map(_is_cut_off, records := _offline_records(folder))):
                for record in records:  # the run folder holds all that they did
                    shutil.rmtree(record)
                run = _start(folder, config, group, online=False)
                wandb_results.log_history(run, folder)
                wandb_results.log_results(run, folder, metrics, trainer.global_step)
                run.finish()
                if any(map(_is_cut_off, _offline_records(folder))):
                    raise InputError(f"W&B cannot write to {folder}. Make room there, and run it again.")
