"""Training and evaluating a box refiner."""

from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from data_modules.errors import InputError
from data_modules.geometry import wrap_angle
from data_modules.proposals import ProposalBlock, Proposals
from data_modules.records import DatasetMetadata
from reid_lightning.losses import boxes as box_losses
from reid_lightning.models import box_coding
from reid_lightning.models.ct3d import CT3D, Offsets, Refinement
from reid_lightning.models.pooling import DecoderKind
from reid_lightning.refinement_results import RefinementResults
from reid_lightning.tasks.base import Task
from reid_lightning.tasks.evaluation import RefinementMetric


class RefinerEvaluation(Task):
    """Measures how a refiner changes each detection's 3D IoU with its true box."""

    kind = "refiner"
    metric_class = RefinementMetric
    network: CT3D

    def __init__(self, network: CT3D, **kwargs: Any) -> None:
        super().__init__(network, **kwargs)

    def forward(self, points: Tensor, proposals: Tensor) -> Refinement:
        """From (B, N, 4) points and (B, 7) proposals in the same frames."""
        return self.network(points, proposals)

    def evaluate_batch(self, batch: ProposalBlock) -> Tensor:
        """(b, 8) codes and confidence."""
        points, has_points, boxes = batch.proposals[:3]
        if points.shape[1] != self.network.inputs.points:
            self.reject_foreign_batch()
        if not len(boxes):
            return boxes.new_empty(0, 8)
        return torch.column_stack(self.network.predict(points, has_points, boxes))

    def predict_step(
        self, batch: ProposalBlock, batch_idx: int, dataloader_idx: int = 0
    ) -> dict[str, Tensor]:
        """Each detection's `observation_id`, refined `box` (b, 7) in the table's frame, and `confidence`."""
        outputs = self.evaluate_batch(batch).cpu()
        boxes = box_coding.decode(outputs[:, :7].double(), torch.from_numpy(batch.table_boxes)).numpy()
        boxes[:, 6] = wrap_angle(boxes[:, 6])
        return {"observation_id": batch.ids, "box": torch.from_numpy(boxes), "confidence": outputs[:, 7]}

    def write_results(
        self, directory: Path, metadata: DatasetMetadata, indices: np.ndarray, outputs: np.ndarray
    ) -> dict[str, float]:
        results = RefinementResults(metadata.split, metadata.table, indices, outputs)
        if not len(results.rows):
            raise InputError("No evaluated detection has a true box. Raise `limit_test_batches`.")
        return results.save(directory)


class RefinementTask(RefinerEvaluation):
    """CT3D, trained on a confidence loss and box losses. The defaults are the release's.

    Args:
        points: Points drawn from the cylinder around each proposal.
        dim: Channels.
        layers: Self-attention layers of the encoder.
        heads: Attention heads.
        decoder: How the learned query weighs the points. "extended" is CT3D proper.
        offsets: How a point's offsets from the box are coded: "cartesian" as in the paper, "spherical" as in
            the release, or "compressed" to signed logarithms, which resolve the box's faces finely.
        intensity: Read intensity. It ties the refiner to one kind of sensor.
        dropout: In the encoder and the decoder.
        passes: Outside training, refine each box this many times over.
        foreground_iou: The box losses apply to proposals with a higher IoU than this.
        box_loss: "release" sums the residual and corner losses. "faces" follows the IoU more closely.
        confidence_weight: The weight of the confidence loss.
    """

    def __init__(
        self,
        points: int = 256,
        dim: int = 256,
        layers: int = 3,
        heads: int = 4,
        decoder: DecoderKind = "extended",
        offsets: Offsets = "spherical",
        intensity: bool = True,
        dropout: float = 0.1,
        passes: int = 1,
        foreground_iou: float = 0.55,
        box_loss: Literal["release", "faces"] = "release",
        confidence_weight: float = 1.0,
        **kwargs: Any,
    ) -> None:
        network = CT3D(points, dim, layers, heads, decoder, offsets, intensity, dropout, passes)
        super().__init__(network, **kwargs)
        if not (0 <= foreground_iou < 1 and confidence_weight >= 0):
            raise InputError(
                "Give a foreground_iou from 0 to below 1, and a confidence_weight of at least 0."
            )
        self.foreground_iou, self.box_loss = foreground_iou, box_loss
        self.confidence_weight = confidence_weight

    @classmethod
    def get_network_arguments(cls, description: dict[str, Any]) -> dict[str, Any]:
        return description["arguments"]

    def losses(self, batch: Proposals) -> dict[str, Tensor]:
        """Each loss, scaled so that its mean over the ranks is that of the whole step."""
        codes, logits = self.network(batch.points, batch.boxes)
        ranks = 1 if self._trainer is None else self.trainer.world_size
        counted, foreground = ranks * (batch.real & batch.has_points), batch.iou > self.foreground_iou
        box_weights = counted * foreground[batch.own] / foreground.sum().clamp(min=1)
        refined = box_coding.decode(codes, batch.boxes)
        if self.box_loss == "faces":
            each = {"faces": box_losses.faces(refined, batch.truth)}
        else:
            each = {
                "residual": box_losses.residual(codes, box_coding.encode(batch.truth, batch.boxes)),
                "corner": box_losses.corner(refined, batch.truth),
            }
        losses = {name: (values * box_weights).sum() for name, values in each.items()}
        confidence = box_losses.confidence(logits, batch.iou[batch.own])
        return losses | {"confidence": (confidence * counted).sum() / len(batch.iou)}

    def training_step(self, batch: Proposals, batch_idx: int) -> Tensor:
        losses = self.losses(batch)
        weighted = losses | {"confidence": self.confidence_weight * losses["confidence"]}
        loss = torch.stack(list(weighted.values())).sum()
        self.log_training({"loss": loss} | losses)
        return loss
