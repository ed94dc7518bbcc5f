"""Training and evaluating into a run folder, which is resumed or refused, never overwritten."""

import atexit
import logging
import math
import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import yaml
from lightning import Trainer
from lightning.fabric.utilities.exceptions import MisconfigurationException
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.utilities.exceptions import SIGTERMException

from data_modules.errors import InputError
from data_modules.files import (
    exclusive,
    read_json,
    remove_partial_files,
    require_unused,
    write_json,
    write_text,
)
from data_modules.folder_module import FolderDataModule
from data_modules.pairs import find_pairs
from data_modules.table import table_files
from reid_lightning import checkpoint, presets, run_folder
from reid_lightning.confinement import refuse_links_out
from reid_lightning.tasks import Task
from reid_lightning.training import wandb_logging
from reid_lightning.training.callbacks import Progress, Recorder, WholeCheckpoints
from reid_lightning.training.preflight import connect_and_check
from reid_lightning.training.settings import FitSettings, absolute, recipe

logger = logging.getLogger(__name__)

_VALIDATIONS, _STEPS_BETWEEN_VALIDATIONS = 10, 300


def _fingerprints(data: FolderDataModule, first_weights: Path | None = None) -> dict[str, str]:
    """Of the files that the settings only name."""
    summary = data.summary()
    lists = find_pairs(data.val_root or data.folder(), data.val_split).values()
    files = {"evaluation data": [*table_files(Path(summary["evaluated_on"])), *lists]}
    if "trained_on" in summary:
        files["training data"] = table_files(Path(summary["trained_on"]))
    if first_weights is not None and first_weights.is_file():  # resuming does not need them
        files["--init-from checkpoint"] = [first_weights]
    return {name: run_folder.fingerprint(paths) for name, paths in files.items()}


def _check_same_run(folder: Path, settings: dict[str, Any], facts: dict[str, Any]) -> dict[str, Any]:
    """Returns `facts` as they were when the run in `folder` began."""
    before, now = recipe(presets.read_yaml(folder / run_folder.CONFIG)), recipe(settings)
    began = run_folder.read_facts(folder) if (folder / run_folder.FACTS).is_file() else {}
    files = began["fingerprints"] if isinstance(began.get("fingerprints"), dict) else {}
    movable = ("data.root", "data.val_root") if files else ()
    # A setting that a later release adds does not count.
    changes = [
        f"{name} was {value}, not {now.get(name)}"
        for name, value in before.items()
        if value != now.get(name) and name not in movable
    ]
    changes += [
        f"its {name} differs" for name, mark in facts["fingerprints"].items() if files.get(name, mark) != mark
    ]
    if changes:
        raise InputError(f"{folder} holds a different run ({changes[0]}). Choose another --out.")
    return {name: began.get(name, value) for name, value in facts.items()}


def _reject_user_config(directory: Path, config_text: str) -> None:
    """A config.yaml marks a run only beside our run.json, or alone if the process died before that."""
    config, facts = directory / run_folder.CONFIG, directory / run_folder.FACTS
    if not config.is_file() or (facts.is_file() and "format_version" in run_folder.read_facts(directory)):
        return
    if list(directory.glob("[!.]*")) != [config] or config.read_bytes() != config_text.encode():
        require_unused(directory)  # raises, since the config.yaml is the user's


@contextmanager
def _claimed(
    folder: Path, settings: dict[str, Any], facts: dict[str, Any], trainer: Trainer
) -> Iterator[dict[str, Any]]:
    """Hold `folder` for these settings and files. Yields the facts that the run began with."""
    config = folder / run_folder.CONFIG
    require_unused(folder, run_folder.CONFIG)
    refuse_links_out(folder)
    config_text = yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)
    if trainer.is_global_zero:
        _reject_user_config(folder, config_text)
    writes = trainer.is_global_zero and not run_folder.is_finished(folder)  # a finished run may be read-only
    with exclusive(folder) if writes else nullcontext():
        if config.is_file():
            facts = _check_same_run(folder, settings, facts)
        elif writes:
            write_text(config, config_text)
        if writes:
            if not (folder / run_folder.FACTS).is_file():
                run_folder.write_facts(folder, facts)
            remove_partial_files(folder, run_folder.FILE_NAMES)
        yield facts


@contextmanager
def _ending_clearly(trainer: Trainer) -> Iterator[None]:
    """By itself, Lightning ends with status 0 on SIGTERM, and leaves other ranks waiting after an error."""
    try:
        yield
    except SIGTERMException:
        print("Terminated. Run the same command to go on.", file=sys.stderr)
        raise SystemExit(128 + signal.SIGTERM) from None
    except SystemExit as error:
        if isinstance(error.__context__, KeyboardInterrupt):
            raise error.__context__ from None
        raise
    except MisconfigurationException as error:
        raise InputError(" ".join(str(error).split())) from None
    except Exception:
        if getattr(trainer.strategy.launcher, "procs", None):
            atexit.register(trainer.strategy.launcher.kill, signal.SIGKILL)  # type: ignore[union-attr]
        raise


def _equip(trainer: Trainer) -> None:
    if (bar := trainer.progress_bar_callback) is not None:
        trainer.callbacks[trainer.callbacks.index(bar)] = Progress()  # type: ignore[attr-defined]
    trainer.strategy.checkpoint_io = WholeCheckpoints()


def _finish(
    trainer: Trainer, task: Task, data: FolderDataModule, folder: Path, facts: dict
) -> dict[str, float]:
    trainer.test(task, datamodule=data, verbose=False)
    evaluated_count = sum(trainer.num_test_batches) * trainer.world_size
    if evaluated_count < (batch_count := len(data.test_dataloader().dataset)):
        data.note(f"The Trainer's limit left only {evaluated_count} of {batch_count} batches to evaluate on.")
    metrics: dict[str, float] = {}
    if trainer.is_global_zero:
        metrics = task.save_results(folder) if evaluated_count else {}
        parameters = sum(parameter.numel() for parameter in task.network.parameters())
        described = {"kind": task.kind, **data.summary(), "notes": data.notes, "parameters": parameters}
        run_folder.write_facts(folder, described | facts)
        wandb_logging.finish(trainer, folder, metrics)
        write_json(folder / run_folder.METRICS, metrics)
    return metrics


def _already_done(folder: Path, trainer: Trainer) -> dict[str, float]:
    if not trainer.is_global_zero:
        return {}
    logger.info(f"{folder} is already finished.")
    return read_json(folder / run_folder.METRICS)


def _epochs(trainer: Trainer, steps_per_epoch: int) -> int:
    limits = [] if trainer.max_epochs in (None, -1) else [trainer.max_epochs or 0]
    if trainer.max_steps != -1:
        limits.append(math.ceil(trainer.max_steps / steps_per_epoch))
    if min(limits, default=0) < 1:
        raise InputError(
            "The schedule needs an end. Give --trainer.max_epochs or --trainer.max_steps above 0."
        )
    return min(limits)


def validation_interval(epochs: int, steps_per_epoch: int) -> int:
    """Epochs between validations: ten in a run, but not so many that they outweigh a short one."""
    return max(epochs // _VALIDATIONS, math.ceil(_STEPS_BETWEEN_VALIDATIONS / steps_per_epoch))


def _start_from(path: Path, task: Task) -> None:
    weights = checkpoint.network_weights(checkpoint.read(path, task.kind))
    if "calibration" in weights:  # it was fitted to the old weights
        weights["calibration"] = task.network.calibration
    checkpoint.load_weights(task.network, weights, path)


def _get_model_checkpoints(trainer: Trainer) -> list[ModelCheckpoint]:
    return [callback for callback in trainer.checkpoint_callbacks if isinstance(callback, ModelCheckpoint)]


def fit(cli: FitSettings) -> tuple[Path, dict[str, float]]:
    """Train and evaluate. Returns the run folder and, on the first rank, the metrics."""
    task, data, trainer, options = cli.model, cli.datamodule, cli.trainer, cli.config
    settings, folder = cli.settings, cli.folder
    last = folder / run_folder.CHECKPOINT
    if options.init_from is not None and not last.exists():
        _start_from(options.init_from, task)
    connect_and_check(task, data, "fit")
    steps_per_epoch = len(data.train_dataloader())
    epochs = _epochs(trainer, steps_per_epoch)
    interval = options.trainer.val_check_interval
    counts_across_epochs = isinstance(interval, int) and interval > steps_per_epoch
    if options.trainer.check_val_every_n_epoch is None and not counts_across_epochs:
        # A ModelCheckpoint chooses among the validated epochs, so with one every epoch is validated.
        is_every_epoch = options.trainer.fast_dev_run or _get_model_checkpoints(trainer)
        trainer.check_val_every_n_epoch = (
            1 if is_every_epoch else validation_interval(epochs, steps_per_epoch)
        )
    is_distributed = trainer.strategy.launcher is not None
    if options.trainer.sync_batchnorm and is_distributed and trainer.strategy.root_device.type != "cuda":
        raise InputError(
            "Batch norm cannot be synchronised without GPUs. Leave out --trainer.sync_batchnorm."
        )
    for callback in _get_model_checkpoints(trainer):
        callback.dirpath = callback.dirpath or str(folder.resolve() / run_folder.CHECKPOINT_DIRECTORY)

    asked = {"preset": cli.name, "fingerprints": _fingerprints(data, options.init_from)}
    with _claimed(folder, settings, asked, trainer) as facts, _ending_clearly(trainer):
        if run_folder.is_finished(folder):
            return folder, _already_done(folder, trainer)
        _equip(trainer)
        recorder = Recorder(folder, options.save_every_s)
        trainer.callbacks.append(recorder)  # type: ignore[attr-defined]
        if options.wandb and not options.trainer.fast_dev_run:
            wandb_logging.attach(trainer, folder, facts["preset"], recipe(settings) | data.summary(), options)
        if last.exists() and trainer.is_global_zero:
            logger.info(f"Resuming from {last}.")
        trainer.fit(task, datamodule=data, ckpt_path=last if last.exists() else None)
        if not last.exists():  # there was no batch to train on
            trainer.save_checkpoint(last)
        if trainer.should_stop:
            data.note(f"{folder.name} was stopped at step {trainer.global_step}, before its schedule's end.")
        for callback in _get_model_checkpoints(trainer):
            if callback.monitor and callback.best_model_path:
                best = os.path.relpath(callback.best_model_path, folder)
                data.note(
                    f"The best `{callback.monitor}` is in {best}. The results are those of {last.name}."
                )
        budget = {"epochs": trainer.current_epoch, "steps": trainer.global_step, "seconds": recorder.seconds}
        return folder, _finish(trainer, task, data, folder, facts | budget)


def evaluate(
    task: Task, data: FolderDataModule, trainer: Trainer, folder: Path, settings: dict[str, Any], facts: dict
) -> dict[str, float]:
    """Evaluate into `folder`. Returns the metrics on the first rank."""
    connect_and_check(task, data, "test")
    facts = facts | {"fingerprints": _fingerprints(data)}
    with _claimed(folder, absolute(settings), facts, trainer), _ending_clearly(trainer):
        if run_folder.is_finished(folder):
            return _already_done(folder, trainer)
        _equip(trainer)
        return _finish(trainer, task, data, folder, facts)
