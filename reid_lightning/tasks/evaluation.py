"""Evaluation state, as torchmetrics objects. Metrics cover exactly the items that were evaluated."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torchmetrics import Metric
from torchmetrics.utilities import dim_zero_cat

from data_modules.batches import EvaluationBatch
from data_modules.proposals import ProposalBlock, paired_iou
from reid_lightning import metrics
from reid_lightning.models import box_coding
from reid_lightning.refinement_results import compute_iou_metrics


class EvaluationResult:
    """The N items that any rank evaluated, each once. `compute` would take a dataclass apart."""

    def __init__(self, indices: np.ndarray, outputs: np.ndarray, metrics: dict[str, float]) -> None:
        self.indices, self.outputs = indices, outputs  # (N,) ascending, and (N, ...)
        self.is_finite = all(map(math.isfinite, metrics.values())) and bool(np.isfinite(outputs).all())
        self.metrics = metrics if self.is_finite else dict.fromkeys(metrics, math.nan)


class EvaluationMetric(Metric):
    """Accumulates an index, outputs and labels for each item. A rank's batches may all be empty."""

    full_state_update = False
    indices: list[Tensor]
    outputs: list[Tensor]
    labels: list[Tensor]

    def __init__(self, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        for name in ("indices", "outputs", "labels"):
            self.add_state(name, [], "cat")

    def _append(self, indices: Tensor, outputs: Tensor, labels: Tensor) -> None:
        self.indices.append(indices)
        self.outputs.append(outputs.float())
        self.labels.append(labels.float())

    def _compute_metrics(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        raise NotImplementedError

    def compute(self) -> EvaluationResult:
        indices, outputs, labels = (
            dim_zero_cat(state).cpu().numpy() for state in (self.indices, self.outputs, self.labels)
        )
        indices, first = np.unique(indices, return_index=True)  # ranks may have been given the same batches
        return EvaluationResult(indices, outputs[first], self._compute_metrics(outputs[first], labels[first]))


class PairMetric(EvaluationMetric):
    """The classification metrics of each pair list, from (m,) logits."""

    def update(self, batch: EvaluationBatch, logits: Tensor) -> None:
        self.list_prefixes = batch.list_prefixes
        self._append(batch.block.slots, logits, torch.column_stack([batch.same, batch.list_counts]))

    def _compute_metrics(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        found: dict[str, float] = {}
        for prefix, counts in zip(self.list_prefixes, labels[:, 1:].T.astype(np.int64), strict=True):
            if counts.any():
                figures = metrics.headline(
                    np.nan_to_num(outputs.repeat(counts)), labels[:, 0].repeat(counts) > 0
                )
                found |= {f"{prefix}/{name}": value for name, value in figures.items()}
        return found


class RefinementMetric(EvaluationMetric):
    """The mean 3D IoU with the true boxes before and after refinement, from (b, 8) codes and confidences."""

    def update(self, batch: ProposalBlock, outputs: Tensor) -> None:
        self.split, proposals = batch.split, batch.proposals
        labels = torch.column_stack([proposals.boxes, proposals.truth, proposals.iou, batch.has_truth])
        self._append(proposals.own, outputs, labels)

    def _compute_metrics(self, outputs: np.ndarray, labels: np.ndarray) -> dict[str, float]:
        if not (has_truth := labels[:, 15] > 0).any():
            return {}
        codes, labels = outputs[has_truth, :7].astype(np.float64), labels[has_truth].astype(np.float64)
        refined = box_coding.decode(torch.from_numpy(codes), torch.from_numpy(labels[:, :7])).numpy()
        is_finite = np.isfinite(refined.astype(np.float32)).all()
        after = paired_iou(refined, labels[:, 7:14]) if is_finite else np.array([math.nan])
        return compute_iou_metrics(self.split, labels[:, 14], after)
