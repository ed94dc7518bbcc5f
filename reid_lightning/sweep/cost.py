"""`--dry-run`: each trial's steps on the real data, times a step's time measured on this machine."""

import math
import time
from dataclasses import dataclass
from typing import Any

import torch
from lightning import Callback, Trainer
from tqdm import tqdm

from data_modules.folder_module import FolderDataModule
from reid_lightning.sweep import checks, results
from reid_lightning.sweep.plan import Plan
from reid_lightning.sweep.search import Trial
from reid_lightning.sweep.shrink import overriding, resolve
from reid_lightning.sweep.slots import Slot
from reid_lightning.tasks import Task

_TIMED = 2  # batches, after one to warm up
_FIRST_BATCH, _GROWTH, _LONG_ENOUGH_S = 4, 4, 0.1
_NO_EFFECT_ON_COST = ("seed_everything", "model.lr", "model.weight_decay", "model.rise", "trainer.max_")
_METHOD = """\
Steps are counted on the data. Their time comes from {timed} training batches of each model
on {device}, with the batch grown until it is full or takes {long} s, then scaled up
in proportion. Start-up, validation, evaluation and traffic between GPUs are left out."""


@dataclass(frozen=True)
class _Pace:
    batches_per_epoch: int
    batch_s: float


class _Clock(Callback):
    def __init__(self) -> None:
        self.times_s: list[float] = []

    def on_train_batch_end(self, trainer: Trainer, task: Any, *_: Any) -> None:
        if task.device.type == "cuda":
            torch.cuda.synchronize()
        self.times_s.append(time.perf_counter())


def _batch_seconds(task: Task, data: FolderDataModule, precision: Any, on_gpu: bool) -> float:
    clock = _Clock()
    Trainer(
        accelerator="cuda" if on_gpu else "cpu",
        devices=1,
        precision=precision,
        max_steps=_TIMED + 1,
        limit_val_batches=0,
        callbacks=clock,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(task, datamodule=data)
    return (clock.times_s[-1] - clock.times_s[0]) / _TIMED


def _pace(arguments: list[str], settings: dict[str, Any], slot: Slot) -> _Pace:
    task, data = checks.build([*arguments, *overriding(settings, {"pretrained": False})])
    full, batches_per_epoch = data.batch_size, len(data.train_dataloader())
    data.num_workers, data.batch_size = 0, min(_FIRST_BATCH, full)
    while True:
        seconds = _batch_seconds(task, data, settings["trainer.precision"], bool(slot.gpus))
        # With few identities in the data, a batch is smaller than its setting.
        covered = batches_per_epoch / len(data.train_dataloader())
        if seconds >= _LONG_ENOUGH_S or data.batch_size == full:
            return _Pace(batches_per_epoch, seconds / covered / max(len(slot.gpus), 1))
        data.batch_size = min(data.batch_size * _GROWTH, full)


def count_batches(settings: dict[str, Any], per_epoch: int) -> tuple[int, int]:
    """The batches and the optimiser steps of a whole run."""
    if (limit := settings["trainer.limit_train_batches"]) is not None:
        per_epoch = min(limit, per_epoch) if isinstance(limit, int) else int(limit * per_epoch)
    steps_per_epoch = math.ceil(per_epoch / settings["trainer.accumulate_grad_batches"])
    epochs, steps = settings["trainer.max_epochs"], settings["trainer.max_steps"]
    ends = [steps, -1 if epochs is None or epochs < 0 else epochs * steps_per_epoch]
    steps = min((end for end in ends if end >= 0), default=1000 * steps_per_epoch)  # Lightning's default
    return round(steps * per_epoch / max(steps_per_epoch, 1)), steps


def duration(seconds: float) -> str:
    for unit, length_s in (("days", 86400), ("h", 3600), ("min", 60)):
        if seconds >= 2 * length_s:
            return f"{seconds / length_s:.0f} {unit}"
    return f"{math.ceil(seconds)} s"


def estimate(plan: Plan, trials: list[Trial], slots: list[Slot]) -> str:
    """The trials, with the cost of those that have yet to end."""
    torch.set_num_threads(slots[0].threads)
    paces: dict[str, _Pace] = {}
    lines: list[list[Any]] = []
    busy_s = [0.0] * len(slots)
    for trial in tqdm(trials, "Timing", unit="trial", delay=2, leave=False):
        if trial.state in ("finished", "stopped"):
            lines.append([trial.name, "", trial.state])
            continue
        try:
            settings = resolve(arguments := plan.arguments(trial))
            key = repr([item for item in settings.items() if not item[0].startswith(_NO_EFFECT_ON_COST)])
            if key not in paces:
                with checks.without_notes():
                    paces[key] = _pace(arguments, settings, slots[0])
        except ValueError as error:
            lines.append([trial.name, "", f"would fail: {error}"])
            continue
        batches, steps = count_batches(settings, paces[key].batches_per_epoch)
        seconds = batches * paces[key].batch_s
        busy_s[busy_s.index(min(busy_s))] += seconds
        lines.append([trial.name, steps, duration(seconds)])
    device = torch.cuda.get_device_name() if slots[0].gpus else f"this CPU ({slots[0]})"
    text = [
        results.table(["trial", "steps", "estimated training time"], lines),
        f"\n{len(trials)} trials: about {duration(sum(busy_s))} of training in all, "
        f"or {duration(max(busy_s))} with {len(slots)} at a time.",
        _METHOD.format(timed=_TIMED, device=device, long=_LONG_ENOUGH_S),
    ]
    if plan.sweep.method == "bayes":
        text.append("The search picks its later trials from results, so those listed are only examples.")
    if plan.sweep.hyperband:
        text.append("Hyperband will stop some trials early. Here each counts in full.")
    return "\n".join(text)
