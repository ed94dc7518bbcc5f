"""Training with the matching loss, and the thesis' auxiliary losses."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data_modules.batches import Batch
from data_modules.errors import InputError
from data_modules.records import DatasetMetadata, InputSpec
from reid_lightning.losses import auxiliary
from reid_lightning.models.blocks import classifier, mlp
from reid_lightning.models.interface import Encoder, Features, Head
from reid_lightning.models.network import Network
from reid_lightning.models.pooling import Pooling
from reid_lightning.tasks.pairs import PairTask
from reid_lightning.tasks.restorable import resolve_module

_SHAPE_POINTS, _DECODED_POINTS = 2048, 256


class MatchingTask(PairTask):
    """Binary cross-entropy on each pair's logit, plus any auxiliary loss whose weight is above 0.

    Args:
        encoder: Turns crops into tokens.
        head: Compares two observations. It is called with the encoder's `dim`.
        contrastive_weight: Contrastive loss on the tokens, over the whole batch.
        triplet_weight: Triplet loss on the flattened tokens.
        class_weight: Cross-entropy over classes, each split into true and false positives.
        false_positive_weight: Binary cross-entropy for being a false positive.
        kl_weight: KL divergence between the softmaxes of a pair's flattened tokens.
        shape_weight: Chamfer distance from a decoded shape to the identity's dense one.
    """

    def __init__(
        self,
        encoder: Encoder,
        head: Callable[[int], Head],
        contrastive_weight: float = 0.0,
        triplet_weight: float = 0.0,
        class_weight: float = 0.0,
        false_positive_weight: float = 0.0,
        kl_weight: float = 0.0,
        shape_weight: float = 0.0,
        **kwargs: Any,
    ) -> None:
        encoder, built_head = resolve_module(encoder), resolve_module(head)
        if not isinstance(built_head, Head):
            built_head = head(encoder.dim)
        super().__init__(Network(encoder, built_head), **kwargs)
        weights = {
            "match": 1.0,
            "contrastive": contrastive_weight,
            "triplet": triplet_weight,
            "class": class_weight,
            "false_positive": false_positive_weight,
            "kl": kl_weight,
            "shape": shape_weight,
        }
        if min(weights.values()) < 0:
            raise InputError("A loss weight is negative. Give 0 to turn a loss off.")
        self.loss_weights = {name: weight for name, weight in weights.items() if weight}
        self.pool = Pooling(encoder.dim, "max_mean")
        self.decoders = nn.ModuleDict()

    @classmethod
    def get_network_arguments(cls, description: dict[str, Any]) -> dict[str, Any]:
        return description["arguments"]

    @property
    def input_spec(self) -> InputSpec:
        return replace(super().input_spec, shape_points=_SHAPE_POINTS if "shape" in self.loss_weights else 0)

    def _build_decoders(self, class_count: int) -> None:
        width = self.pool.outputs
        groups = width // 8 if width % 8 == 0 else 1
        builders = {
            "class": lambda: classifier(width, groups, 2 * class_count),
            "false_positive": lambda: classifier(width, groups),
            "shape": lambda: mlp(width, 256, 3 * _DECODED_POINTS),
        }
        self.decoders.update({name: build() for name, build in builders.items() if name in self.loss_weights})
        self.decoders.to(self.network.calibration)
        self._class_count = class_count

    def prepare_training(self, metadata: DatasetMetadata) -> None:
        super().prepare_training(metadata)
        if not self.decoders or ("class" in self.decoders and self._class_count != metadata.class_count):
            self._build_decoders(metadata.class_count)

    def build_layers_for(self, state: dict[str, Tensor]) -> None:
        if not self.decoders and any(name.startswith("decoders.") for name in state):
            self._build_decoders(len(state.get("decoders.class.1.bias", (0, 0))) // 2)

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        own = self.network.encoder(batch.crops)
        every = Features(*(self.gathered(part, len(batch.group)) for part in own))
        used = Features(*(part.index_select(0, batch.used) for part in every))
        state, (first, second) = self.network.head.prepare(used), batch.pairs.T
        votes = self.network.head.votes(state.take(first), state.take(second)).float()
        errors = F.binary_cross_entropy_with_logits(
            votes, batch.same[:, None].expand_as(votes), reduction="none"
        )
        losses = {"match": (errors.mean(1) * batch.weights).sum()}
        if "contrastive" in self.loss_weights:
            losses["contrastive"] = auxiliary.contrastive(every.tokens, batch.group)
        # Each label holds half of the weight, so doubling makes these two means over their own pairs.
        if "triplet" in self.loss_weights:
            weights = 2 * batch.weights * batch.same
            losses["triplet"] = auxiliary.triplet(
                every.tokens.flatten(1), batch.group, batch.used[batch.pairs], weights
            )
        if "kl" in self.loss_weights:
            losses["kl"] = auxiliary.kl(used.tokens.flatten(1), batch.pairs, batch.same, 2 * batch.weights)
        return losses | (self._decoded_losses(own, batch) if self.decoders else {})

    def _decoded_losses(self, own: Features, batch: Batch) -> dict[str, Tensor]:
        pooled, is_false = self.pool(own.tokens, own.weights), batch.identity < 0
        decoded = {name: decoder(pooled).float() for name, decoder in self.decoders.items()}
        losses, total = {}, len(batch.group)
        if "class" in decoded:
            losses["class"] = F.cross_entropy(
                self.gathered(decoded["class"], total), 2 * batch.category + is_false
            )
        if "false_positive" in decoded:
            logits = self.gathered(decoded["false_positive"], total).squeeze(1)
            losses["false_positive"] = F.binary_cross_entropy_with_logits(logits, is_false.float())
        if "shape" in decoded:
            distances = auxiliary.chamfer(decoded["shape"].unflatten(1, (-1, 3)), batch.shapes_m)
            losses["shape"] = auxiliary.weighted_mean(
                self.gathered(distances, total), self.gathered(batch.has_shape, total)
            )
        return losses

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        losses = self.losses(self.prepare_batch(batch))
        loss = torch.stack([self.loss_weights[name] * value for name, value in losses.items()]).sum()
        self.log_training({"loss": loss} | (losses if len(losses) > 1 else {}))
        return loss
