"""Saving, history and progress for runs of thousands of short epochs."""

import math
import sys
import time
from pathlib import Path
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.plugins.io import TorchCheckpointIO
from tqdm import tqdm

from data_modules.delimited import write_sheet
from data_modules.errors import InputError
from reid_lightning import checkpoint, run_folder


class WholeCheckpoints(TorchCheckpointIO):
    """A kill or a full disk during a save leaves the previous checkpoint as it was."""

    def save_checkpoint(self, state: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        checkpoint.write(Path(path), state)

    def load_checkpoint(self, path: Any, *args: Any, **kwargs: Any) -> dict[str, Any]:
        return checkpoint.read(Path(path))


class Recorder(Checkpoint):
    """Keeps the history, stops on a non-finite loss, and saves by the clock, always between epochs.

    Batches depend on the epoch alone, so a run resumed from such a save ends as if it had never stopped.
    """

    def __init__(self, folder: Path, every_s: float) -> None:
        self.folder, self.every_s = folder, every_s
        self.history: list[dict[str, float]] = []
        self.seconds = 0.0  # spent training, over all restarts
        self._validation: dict[str, float] = {}
        self._random_states: list[dict[str, torch.Tensor]] = []

    def state_dict(self) -> dict[str, Any]:
        return {"history": self.history, "seconds": self.seconds, "random_states": self._random_states}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.history, self.seconds, self._random_states = (
            state["history"],
            state["seconds"],
            state["random_states"],
        )

    def on_save_checkpoint(self, trainer: Trainer, task: LightningModule, state: dict[str, Any]) -> None:
        for counts in state["loops"]["fit_loop"]["epoch_progress"].values():
            counts["completed"] = counts["processed"]  # Lightning counts the epoch only after the save

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        trainer.fit_loop.epoch_loop.restarting = False  # under max_steps it would re-enter the finished epoch
        self._saved_at = self._ticked_at = time.monotonic()
        if len(self._random_states) == trainer.world_size:  # dropout draws from the global generators
            states = self._random_states[trainer.global_rank]
            torch.set_rng_state(states["cpu"])
            if "cuda" in states and task.device.type == "cuda":
                torch.cuda.set_rng_state(states["cuda"])

    def on_validation_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._check_weights(trainer, task)  # an epoch's losses are only known after its validation

    def on_validation_end(self, trainer: Trainer, task: LightningModule) -> None:
        logged = () if trainer.sanity_checking else trainer.callback_metrics.items()  # that scores few pairs
        self._validation = {name: float(value) for name, value in logged if not name.startswith("train/")}
        if bad := [name for name, value in self._validation.items() if math.isnan(value)]:
            self._stop(trainer, f"{bad[0]} is nan")

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        logged = trainer.callback_metrics.items()
        losses = {name: float(value) for name, value in logged if name.startswith("train/")}
        if bad := [f"{name} is {value}" for name, value in losses.items() if not math.isfinite(value)]:
            self._stop(trainer, ", ".join(bad))
        now = time.monotonic()
        self.seconds, self._ticked_at = self.seconds + now - self._ticked_at, now
        place = {
            "epoch": trainer.current_epoch + 1,
            "step": trainer.global_step,
            "seconds": round(self.seconds, 2),
        }
        self.history.append(place | losses | self._validation)
        # A run resumed after its last epoch would skip `on_train_end`, so only that hook saves then.
        is_last = trainer.current_epoch + 1 == trainer.max_epochs or trainer.global_step == trainer.max_steps
        if not is_last and trainer.strategy.broadcast(now - self._saved_at >= self.every_s):
            self._save(trainer, task)
        elif self._validation:
            self._write_history(trainer)  # a sweep watches it, to stop poor trials early
        self._validation = {}

    def on_train_end(self, trainer: Trainer, task: Any) -> None:
        task.finish_training()
        self._save(trainer, task)

    def _stop(self, trainer: Trainer, fault: str) -> None:
        raise InputError(
            f"Training diverged in epoch {trainer.current_epoch + 1}: {fault}. The last checkpoint was not "
            "replaced. Start a new run with a lower --model.lr, or without 16-bit precision."
        )

    def _write_history(self, trainer: Trainer) -> None:
        if trainer.is_global_zero:
            names = list({name: None for row in self.history for name in row})
            rows = ([row.get(name, "") for name in names] for row in self.history)
            write_sheet(self.folder / run_folder.HISTORY, names, rows)

    def _check_weights(self, trainer: Trainer, task: LightningModule) -> None:
        if bad := [name for name, value in task.named_parameters() if not value.isfinite().all()]:
            self._stop(trainer, f"{bad[0]} is not finite")

    def _save(self, trainer: Trainer, task: LightningModule) -> None:
        self._check_weights(trainer, task)
        states = {"cpu": torch.get_rng_state()}
        if task.device.type == "cuda":
            states["cuda"] = torch.cuda.get_rng_state()
        self._random_states = [states] * trainer.world_size
        if trainer.world_size > 1:
            torch.distributed.all_gather_object(self._random_states, states)
        trainer.save_checkpoint(self.folder / run_folder.CHECKPOINT)
        self._write_history(trainer)
        self._saved_at = time.monotonic()


class Progress(ProgressBar):
    """One bar for the whole run."""

    def __init__(self) -> None:
        super().__init__()
        self._shown = True

    def disable(self) -> None:
        self._shown = False

    def _open(self, name: str, total: float, unit: str, initial: int = 0) -> None:
        interval_s = 0.2 if sys.stderr.isatty() else 10  # a log file keeps every line
        self._bar = tqdm(
            desc=name,
            total=total,
            unit=unit,
            initial=initial,
            mininterval=interval_s,
            disable=not self._shown,
        )

    def on_train_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._open("Training", trainer.estimated_stepping_batches, "step", trainer.global_step)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        self._bar.update(trainer.global_step - self._bar.n)

    def on_train_epoch_end(self, trainer: Trainer, task: LightningModule) -> None:
        shown = ("train/loss", "val/accuracy")
        figures = {name: float(value) for name, value in trainer.callback_metrics.items() if name in shown}
        self._bar.set_postfix(figures, refresh=False)

    def on_test_start(self, trainer: Trainer, task: LightningModule) -> None:
        self._open("Evaluating", sum(trainer.num_test_batches), "block")

    def on_test_batch_end(self, *_: Any) -> None:
        self._bar.update()

    def _close(self, *_: Any) -> None:
        if hasattr(self, "_bar"):
            self._bar.close()

    on_train_end = on_test_end = on_exception = _close  # type: ignore[assignment]
