"""What every task shares: connecting to its data, the optimiser and its schedule, and collectives."""

import math
from pathlib import Path
from typing import Any, Literal, NoReturn

import numpy as np
import torch
from lightning import LightningDataModule, LightningModule
from lightning.pytorch.callbacks import LearningRateFinder, StochasticWeightAveraging, WeightAveraging
from lightning.pytorch.utilities import CombinedLoader
from torch import Tensor, nn

from data_modules.errors import InputError
from data_modules.folder_module import FolderDataModule
from data_modules.lightning_internals import get_data_source
from data_modules.loader import BatchLoader
from data_modules.records import DatasetMetadata, InputSpec
from reid_lightning.models.registry import describe
from reid_lightning.tasks.evaluation import EvaluationMetric, EvaluationResult
from reid_lightning.tasks.optimisation import OPTIMISERS, PEAK_FACTOR, OneCycle
from reid_lightning.tasks.restorable import RestorableModule


def _count_fused_norms(module: nn.Module) -> int:
    """timm puts an activation inside some of its batch norms."""
    return sum(isinstance(part, nn.BatchNorm2d) and hasattr(part, "act") for part in module.modules())


class Task(RestorableModule):
    """Base of the LightningModules.

    Args:
        lr: The starting rate. The peak is ten times this.
        weight_decay: Applies to all parameters.
        rise: Share of the steps before the peak.
        optimiser: "adamw" is the paper's. "muon" gains more per step on small networks.
    """

    metric_class: type[EvaluationMetric]

    def __init__(
        self,
        network: nn.Module,
        lr: float = 3e-4,
        weight_decay: float = 0.01,
        rise: float = 0.4,
        optimiser: Literal["adamw", "muon"] = "adamw",
    ) -> None:
        super().__init__(network)
        for name, value in (("lr", lr), ("weight_decay", weight_decay)):
            if not value >= 0:
                raise InputError(f"`{name}` must be >= 0, got {value}.")
        if not 0 <= rise <= 1:
            raise InputError(f"`rise` must be from 0 to 1, got {rise}.")
        if optimiser not in OPTIMISERS:
            raise InputError(f"`optimiser` must be one of {', '.join(OPTIMISERS)}, got {optimiser!r}.")
        self.lr, self.weight_decay, self.rise, self.optimiser = lr, weight_decay, rise, optimiser
        self._lr_finder: LearningRateFinder | None = None
        self._step_count: float = math.inf  # of the whole schedule
        self._step_offset = 0  # from `global_step` to the schedule's step
        self._epoch_losses: list[dict[str, Tensor]] = []
        self._metrics: dict[int | None, EvaluationMetric] = {}  # by `dataloader_idx`
        self._tested: tuple[DatasetMetadata, EvaluationResult] | None = None

    @property
    def input_spec(self) -> InputSpec:
        """What this task's batches must hold."""
        return InputSpec(self.network.inputs, self.kind)

    def prepare_training(self, metadata: DatasetMetadata) -> None:
        """Adapt to the training data, and reject what would only fail later.

        `reid fit` calls this before DDP reseeds, so the first weights do not depend on the rank count.
        """
        describe(self.network)
        self.network.inputs, self.trained_on_simulated = metadata.inputs, metadata.table.simulated

    def _connect(self, source: Any) -> list[BatchLoader]:
        """Tell a DataModule, or any collection of loaders, what to load. Returns our loaders among them."""
        if isinstance(source, FolderDataModule):
            source.set_input_spec(self.input_spec)
        loaders = [each for each in CombinedLoader(source).flattened if isinstance(each, BatchLoader)]
        for loader in loaders:
            loader.connect(self.input_spec, self.trainer)
        return loaders

    def _connect_sources(self, stage: str) -> None:
        for name in ("train", "fit") if stage == "fit" else (stage,):
            self._connect(get_data_source(self.trainer, name))

    def _set_up_training(self) -> None:
        source = get_data_source(self.trainer, "train")
        if isinstance(source, LightningDataModule | LightningModule):
            source = source.train_dataloader()
        if not (loaders := self._connect(source)):
            raise InputError(
                f"{type(self).__name__} cannot tell a {type(source).__name__} what to load. Give the Trainer "
                "one of our DataModules, or its `train_dataloader()` with no wrapper around it."
            )
        self.prepare_training(loaders[0].metadata)
        self._step_count, self._fused_norm_count = math.inf, _count_fused_norms(self)
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if isinstance(callback, LearningRateFinder):
                self._lr_finder = callback
            elif isinstance(callback, WeightAveraging | StochasticWeightAveraging):
                callback.setup(self.trainer, self, "fit")  # its first copy predates `prepare_training`

    def setup(self, stage: str) -> None:
        if stage == "fit":
            self._set_up_training()
        self._connect_sources(stage)

    def on_load_checkpoint(self, state: dict[str, Any]) -> None:
        trained_on_simulated = self.trained_on_simulated
        super().on_load_checkpoint(state)
        if self._trainer is not None and self.trainer.state.fn is not None:
            self._connect_sources(self.trainer.state.fn.value)  # the checkpoint may read other inputs
            self.trained_on_simulated |= trained_on_simulated and self.trainer.state.fn == "fit"

    def teardown(self, stage: str) -> None:
        for loader in self._connect(self.trainer.train_dataloader) if stage == "fit" else ():
            loader.close()

    def _update_lr(self) -> None:
        """Follow a change of `hparams.lr`, and take a rate from Lightning's range test as the peak."""
        if self.hparams.get("lr") != self.hparams_initial.get("lr"):
            self.lr = self.hparams["lr"]
        range_test = self._lr_finder and self._lr_finder.optimal_lr
        if range_test and self.lr in range_test.results.get("lr", ()):
            self.lr, self._lr_finder = self.lr / PEAK_FACTOR, None
        if self.lr != self.hparams_initial.get("lr"):
            self.save_hyperparameters({"lr": self.lr})

    def on_save_checkpoint(self, state: dict[str, Any]) -> None:
        self._update_lr()
        super().on_save_checkpoint(state)

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(self.parameters())}]

    def configure_optimizers(self) -> Any:
        self._update_lr()
        self._configured_lr = self.lr
        optimiser = OPTIMISERS[self.optimiser](
            self.parameter_groups(), lr=self.lr, weight_decay=self.weight_decay
        )
        schedule = OneCycle(optimiser, self._count_steps(), self.rise)
        return {"optimizer": optimiser, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}

    def _count_steps(self) -> float:
        """Infinite if only the clock or a callback ends the run."""
        step_count = self.trainer.estimated_stepping_batches
        return math.inf if step_count < 0 else step_count

    def _get_schedules(self) -> list[OneCycle]:
        schedulers = (config.scheduler for config in self.trainer.lr_scheduler_configs)
        return [scheduler for scheduler in schedulers if isinstance(scheduler, OneCycle)]

    def on_fit_start(self) -> None:
        # Lightning's finders have run by now, and its batch norm conversion.
        if _count_fused_norms(self) < self._fused_norm_count:
            raise InputError(
                "`sync_batchnorm` would drop the activations inside this backbone's norms. Leave it out."
            )
        self._step_count = self._count_steps()
        self._update_lr()
        for schedule in self._get_schedules():
            if self.lr != self._configured_lr:
                schedule.base_lrs = [self.lr] * len(schedule.base_lrs)

    def on_train_start(self) -> None:
        """Put the schedule at the restored step of this Trainer's length, which may not be the saved one."""
        trainer, step = self.trainer, self.global_step
        self._connect(trainer.train_dataloader)
        self._epoch_losses = []
        if self._step_count not in (math.inf, trainer.max_steps):  # epochs may have had another length
            epoch_steps = math.ceil(trainer.num_training_batches / trainer.accumulate_grad_batches)
            step = min(max(step, self.current_epoch * epoch_steps), (self.current_epoch + 1) * epoch_steps)
        self._step_offset = step - self.global_step
        for schedule in self._get_schedules():
            schedule.seek(step, self._step_count, self.rise)

    def on_train_epoch_start(self) -> None:
        self._connect(self.trainer.train_dataloader)  # Lightning may have reloaded it

    def reject_foreign_batch(self) -> NoReturn:
        raise InputError(
            f"These batches were loaded for another model's inputs, not for {self.network.inputs}. "
            "Give the Trainer the loader itself, or first call `data.set_input_spec(task.input_spec)`."
        )

    def get_progress(self) -> float:
        """The share of the schedule that is done; 0 if it has no end."""
        return (self.global_step + self._step_offset) / max(self._step_count, 1)

    def log_training(self, values: dict[str, Tensor]) -> None:
        """Log each value's mean over the epoch and the ranks, under `train/`. One must be `loss`."""
        self._epoch_losses.append({name: value.detach().float() for name, value in values.items()})

    def on_train_epoch_end(self) -> None:
        # Lightning's own averaging costs as much per step as a small model does.
        steps, self._epoch_losses = self._epoch_losses, []
        for name in steps[0] if steps else ():
            mean = torch.stack([step[name] for step in steps]).mean()
            self.log(f"train/{name}", mean, prog_bar=name == "loss", sync_dist=True)

    def on_validation_start(self) -> None:
        self._connect(self.trainer.val_dataloaders)
        self._metrics = {}

    def on_test_start(self) -> None:
        self._connect(self.trainer.test_dataloaders)
        self._metrics, self._tested = {}, None

    def on_predict_start(self) -> None:
        self._connect(self.trainer.predict_dataloaders)

    def evaluate_batch(self, batch: Any) -> Tensor:
        """The network's outputs for an evaluation batch, which `metric_class` accumulates."""
        raise NotImplementedError

    def validation_step(self, batch: Any, batch_idx: int, dataloader_idx: int | None = None) -> Tensor:
        if dataloader_idx not in self._metrics:
            metric = self.metric_class(sync_on_compute=self.trainer.world_size > 1)
            self._metrics[dataloader_idx] = metric.to(self.device)
        outputs = self.evaluate_batch(batch)
        self._metrics[dataloader_idx].update(batch, outputs)
        return outputs

    def test_step(self, batch: Any, batch_idx: int, dataloader_idx: int | None = None) -> Tensor:
        return Task.validation_step(self, batch, batch_idx, dataloader_idx)

    def on_validation_epoch_end(self) -> None:
        for index, metric in self._metrics.items():
            suffix = "" if index is None else f"/dataloader_idx_{index}"  # as Lightning names a step's logs
            for name, value in metric.compute().metrics.items():
                is_headline = name.count("/") == 1 and name.endswith(("/accuracy", "/iou_gain"))
                self.log(name + suffix, value, prog_bar=is_headline, sync_dist=True, add_dataloader_idx=False)

    def on_test_epoch_end(self) -> None:
        Task.on_validation_epoch_end(self)
        if self._metrics and (loaders := self._connect(self.trainer.test_dataloaders)):
            self._tested = loaders[0].metadata, next(iter(self._metrics.values())).compute()

    def save_results(self, folder: str | Path) -> dict[str, float]:
        """Write what `Trainer.test` found on its first loader into `folder`, and return all metrics.

        Call it on the first rank.
        """
        if self._tested is None:
            raise InputError("There are no results to save. Call `Trainer.test` first, in this process.")
        metadata, result = self._tested
        if not result.is_finite:
            raise InputError("The model gives non-finite outputs. Train it again with a lower `model.lr`.")
        return self.write_results(Path(folder), metadata, result.indices, result.outputs)

    def write_results(
        self, directory: Path, metadata: DatasetMetadata, indices: np.ndarray, outputs: np.ndarray
    ) -> dict[str, float]:
        """`outputs` are those of `evaluate_batch`, for the ascending `indices` of the items evaluated."""
        raise NotImplementedError

    def gathered(self, own: Tensor, total: int) -> Tensor:
        """The `total` rows of all ranks from this rank's share. Gradients flow back to their owners."""
        if self._trainer is None or self.trainer.world_size == 1:
            return own
        every = self.trainer.strategy.all_gather(own.contiguous(), sync_grads=own.requires_grad)
        return every.flatten(0, 1)[:total]

    def finish_training(self) -> None:
        """Runs on every rank after the last step."""

    def on_train_end(self) -> None:
        self.finish_training()
