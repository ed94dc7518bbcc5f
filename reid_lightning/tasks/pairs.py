"""Evaluation on pair lists and calibration, shared by every task that trains a matcher."""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import astuple
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from data_modules.batches import Batch, EvaluationBatch
from data_modules.crops import Crops
from data_modules.evaluation_set import EvaluationSet
from data_modules.pairs import MAIN_LIST
from data_modules.records import DatasetMetadata
from reid_lightning import checkpoint, inference, metrics
from reid_lightning.matcher import Matcher
from reid_lightning.models.network import Network
from reid_lightning.predictions import save_predictions
from reid_lightning.tasks.base import Task
from reid_lightning.tasks.evaluation import PairMetric

_UNCALIBRATED = (1.0, 0.0)  # scale and shift


class PairTask(Task):
    """Evaluates a network. Subclasses train it."""

    kind = "matcher"
    metric_class = PairMetric
    network: Network

    def __init__(self, network: Network, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)
        self._calibration_pairs: EvaluationSet | None = None
        self._calibrated_step: int | None = None

    def forward(self, a: Crops, b: Crops) -> Tensor:
        """(B,) logits for the pairs (a[i], b[i])."""
        return self.network(a, b)

    @contextmanager
    def evaluation_mode(self) -> Iterator[None]:
        """No gradients, dropout or batch statistics. Each module's own mode is restored afterwards."""
        modes = {module: module.training for module in self.network.modules()}
        self.network.eval()
        with torch.no_grad():
            yield
        for module, mode in modes.items():
            module.training = mode

    def prepare_training(self, metadata: DatasetMetadata) -> None:
        super().prepare_training(metadata)
        self._calibration_pairs = metadata.pairs

    def prepare_batch(self, batch: Batch) -> Batch:
        """Augment a training batch. Call this first in `training_step`."""
        if batch.augment is None:
            return batch
        with torch.autocast(self.device.type, enabled=False):  # 16 bits would round the coordinates
            return batch.augment(batch, self.get_progress())

    def on_train_start(self) -> None:
        super().on_train_start()
        self._calibrated_step = None
        if self._calibration_pairs is None:  # an earlier fit's would not suit the new weights
            self.network.calibration.copy_(torch.tensor(_UNCALIBRATED))

    def _calibrate(self, network: Network, held_out: EvaluationSet) -> None:
        """Fit the logit's scale and shift on held-out training identities."""
        network.calibration.copy_(torch.tensor(_UNCALIBRATED))
        pairs = held_out.lists[MAIN_LIST]
        with self.evaluation_mode():
            scores = Matcher(network).score_rows(held_out.table, pairs.rows)
        if np.isfinite(scores).all():
            network.calibration.copy_(torch.tensor(metrics.fit_logistic(scores, pairs.same)))

    def _broadcast_buffers(self) -> None:
        """Give every rank the first one's batch statistics, which are those that get saved."""
        if self.trainer.world_size > 1:
            for buffer in self.network.buffers():
                torch.distributed.broadcast(buffer, 0)

    def finish_training(self) -> None:
        self._broadcast_buffers()
        if self._calibration_pairs is not None:
            self._calibrate(self.network, self._calibration_pairs)
            self._calibrated_step = self.global_step
            self._broadcast_buffers()

    def on_validation_epoch_start(self) -> None:
        if self.trainer.state.fn == "fit":  # weight averaging has swapped its weights in by now
            self.finish_training()

    def on_save_checkpoint(self, state: dict[str, Any]) -> None:
        """Calibrate the weights that are saved: Lightning may save after any step, or averaged weights."""
        if self._calibration_pairs is not None:
            weights = checkpoint.network_weights(state)
            is_current = weights["calibration"].data_ptr() == self.network.calibration.data_ptr()
            if not (is_current and self._calibrated_step == self.global_step):
                (network := copy.deepcopy(self.network)).load_state_dict(weights)
                self._calibrate(network, self._calibration_pairs)
                state["state_dict"]["network.calibration"] = network.calibration
        super().on_save_checkpoint(state)

    def evaluate_batch(self, batch: EvaluationBatch) -> Tensor:
        """(m,) logits."""
        if tuple(batch.inputs) != astuple(self.network.inputs):
            self.reject_foreign_batch()
        return inference.score_block(self.network, batch.block)

    def predict_step(
        self, batch: EvaluationBatch, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        """For m pairs, each (m,): the observation ids `a` and `b`, the `logit`, and the label `same`."""
        return {
            "a": batch.ids[:, 0],
            "b": batch.ids[:, 1],
            "logit": self.evaluate_batch(batch),
            "same": batch.same,
        }

    def write_results(
        self, directory: Path, metadata: DatasetMetadata, indices: np.ndarray, outputs: np.ndarray
    ) -> dict[str, float]:
        assert metadata.pairs is not None
        evaluation = metadata.pairs.select_pairs(np.isin(np.arange(len(metadata.pairs.rows)), indices))
        found = save_predictions(directory, evaluation, evaluation.by_list(outputs))
        if MAIN_LIST in evaluation.lists and (rows := evaluation.gallery(metadata.gallery_identities)).size:
            self.network.to(self.trainer.strategy.root_device)  # the Trainer has moved it to the CPU
            with self.evaluation_mode():
                matcher = Matcher(self.network)
                gallery = matcher.encode_rows(evaluation.table, rows)
                ranking = metrics.ranking(matcher.score(gallery, gallery), evaluation.table.identity[rows])
            self.network.to(self.device)
            found |= {f"{evaluation.split}/{name}": value for name, value in ranking.items()}
        return found
