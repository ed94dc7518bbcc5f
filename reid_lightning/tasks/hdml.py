"""Hardness-aware deep metric learning (Zheng et al., CVPR 2019) over any encoder."""

import math
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.func import functional_call

from data_modules.batches import Batch
from data_modules.errors import InputError
from data_modules.records import DatasetMetadata
from reid_lightning.losses import tuples
from reid_lightning.models.interface import Encoder
from reid_lightning.models.network import Network
from reid_lightning.models.vector_heads import MetricHead
from reid_lightning.tasks.pairs import PairTask
from reid_lightning.tasks.restorable import resolve_module

_BLOCK_STEPS = 64  # the schedule reads means over the last whole block
_RADIUS = {"triplet": 1.5, "n_pair": 8.0}  # to suit the triplets' margin, and the softmax's sharpness
_ALPHA_PER_LOSS, _BETA_PER_LOSS = 0.1, 0.7


def _frozen(module: nn.Module, x: Tensor) -> Tensor:
    """Gradients pass through `module` but leave its parameters alone."""
    return functional_call(module, {name: value.detach() for name, value in module.named_parameters()}, x)


class _BatchStatisticsNorm(nn.Module):
    """Batch norm with no running statistics. Lightning's weight averaging fails on torch's own."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight, self.bias = nn.Parameter(torch.ones(width)), nn.Parameter(torch.zeros(width))

    def forward(self, x: Tensor) -> Tensor:
        return F.batch_norm(x, None, None, self.weight, self.bias, training=True)


class HDMLTask(PairTask):
    """A tuple loss on embeddings, also on synthetic tuples whose negatives grow harder as the loss falls.

    Each loss is cut off from all but its own parameters, so one backward pass and one optimiser serve all
    three, and DDP and mixed precision need nothing special.

    Args:
        encoder: Its tokens are averaged into the feature that the generator reconstructs.
        embedding: Size of the embedding.
        sphere: Give all embeddings one length. The HDML paper leaves their length free.
        loss: "triplet" takes one negative per anchor, "n_pair" several.
        n_pair_negatives: Negatives per anchor for "n_pair". Null takes one per other identity of the batch.
        mining: "random" draws negatives of like class and density; "hard" takes the class's nearest.
        synthesis: False trains with the plain loss, as the baseline.
        alpha: Sets the hardness factor exp(-alpha / J_avg). By default a tenth of the first J_avg.
        beta: Sets the real tuples' weight exp(-beta / J_gen). By default 0.7 of J_gen after the warm-up.
        warm_up: Share of the steps before a default beta is set and synthetic tuples count.
        reconstruction_weight: Weight of J_recon.
        softmax_weight: Weight of J_soft.
    """

    block_sums: Tensor  # J_m and J_gen
    block_means: Tensor
    scales: Tensor  # alpha and beta; 0 until they are calibrated

    def __init__(
        self,
        encoder: Encoder,
        embedding: int = 64,
        sphere: bool = False,
        loss: Literal["triplet", "n_pair"] = "n_pair",
        n_pair_negatives: int | None = None,
        mining: Literal["random", "hard"] = "random",
        synthesis: bool = True,
        alpha: float | None = None,
        beta: float | None = None,
        warm_up: float = 0.2,
        reconstruction_weight: float = 0.5,
        softmax_weight: float = 0.5,
        **kwargs: Any,
    ) -> None:
        encoder, radius = resolve_module(encoder), _RADIUS[loss] if sphere else None
        super().__init__(Network(encoder, MetricHead(encoder.dim, embedding, radius)), **kwargs)
        if min(alpha or 0, beta or 0, reconstruction_weight, softmax_weight) < 0 or not 0 <= warm_up <= 1:
            raise InputError("Give an alpha, a beta and weights of at least 0, and a warm_up from 0 to 1.")
        if embedding < 1 or (n_pair_negatives is not None and n_pair_negatives < 1):
            raise InputError("Give an embedding and n_pair_negatives of at least 1.")
        self.tuple_loss = {"triplet": tuples.triplet, "n_pair": tuples.n_pair}[loss]
        self.negatives = 1 if loss == "triplet" else n_pair_negatives
        self.mining, self.synthesis, self.warm_up = mining, synthesis, warm_up
        self.alpha, self.beta = alpha, beta
        self.reconstruction_weight, self.softmax_weight = reconstruction_weight, softmax_weight
        self.helpers = nn.ModuleDict()
        if synthesis:
            hidden, norm = 4 * embedding, _BatchStatisticsNorm(4 * embedding)
            layers = nn.Linear(embedding, hidden), nn.ReLU(), norm, nn.Linear(hidden, encoder.dim)
            self.helpers["generator"] = nn.Sequential(*layers)
        self.register_buffer("block_sums", torch.zeros(2))
        self.register_buffer("block_means", torch.full((2,), torch.inf))
        self.register_buffer("scales", torch.tensor([alpha or 0.0, beta or 0.0]))
        self.steps_seen = 0

    @classmethod
    def get_network_arguments(cls, description: dict[str, Any]) -> dict[str, Any]:
        encoder, head = description["arguments"]["encoder"], description["arguments"]["head"]["arguments"]
        arguments = {"encoder": encoder, "embedding": head["embedding"], "sphere": head["radius"] is not None}
        return arguments | ({"loss": "triplet"} if head["radius"] == _RADIUS["triplet"] else {})

    def _build_classifier(self, label_count: int) -> None:
        classifier = nn.Linear(self.network.encoder.dim, label_count)
        self.helpers["classifier"] = classifier.to(self.network.calibration)

    def prepare_training(self, metadata: DatasetMetadata) -> None:
        super().prepare_training(metadata)
        if not metadata.views or metadata.pairs is None:
            raise InputError(
                "HDML needs several views of each identity, and held-out identities to calibrate on. Give "
                'the DataModule `sampler="in_batch"` and a `calibration_share` above 0, such as 0.1.'
            )
        label_count = metadata.identity_count + 1  # false positives share one
        is_built = "classifier" in self.helpers and self.helpers["classifier"].out_features == label_count
        if self.synthesis and not is_built:
            self._build_classifier(label_count)

    def build_layers_for(self, state: dict[str, Tensor]) -> None:
        if self.synthesis and "classifier" not in self.helpers and "helpers.classifier.bias" in state:
            self._build_classifier(len(state["helpers.classifier.bias"]))

    def parameter_groups(self) -> list[dict[str, Any]]:
        return [{"params": list(part.parameters())} for part in (self.network, *self.helpers.values())]

    def configure_gradient_clipping(
        self,
        optimizer: Any,
        gradient_clip_val: float | None = None,
        gradient_clip_algorithm: str | None = None,
    ) -> None:
        if gradient_clip_algorithm == "value":
            super().configure_gradient_clipping(optimizer, gradient_clip_val, gradient_clip_algorithm)
        elif gradient_clip_val:
            for group in optimizer.param_groups:  # a joint norm would let one loss scale the others' steps
                nn.utils.clip_grad_norm_(group["params"], gradient_clip_val)

    def get_extra_state(self) -> Tensor:
        return torch.tensor(self.steps_seen)

    def set_extra_state(self, state: Tensor) -> None:
        self.steps_seen = int(state)

    def choose_tuples(self, embeddings: Tensor, batch: Batch) -> tuple[Tensor, Tensor, Tensor]:
        """Indices of anchors (N,), positives (N,) and negatives (N, K). Every view is an anchor once."""
        views = batch.views
        anchors = torch.arange(batch.anchored, device=self.device)
        positives = anchors - anchors % views + (anchors + 1) % views
        if self.mining == "hard":
            merit = -torch.cdist(embeddings[anchors], embeddings).detach()
        else:
            generator = torch.Generator(self.device).manual_seed(batch.seed)
            noise = torch.empty(len(anchors), len(embeddings), device=self.device).exponential_(
                generator=generator
            )
            density = self.gathered(batch.crops.counts, len(embeddings)).clamp(min=1).log2()
            merit = -(density[positives, None] - density).abs() - noise.log()
        # Other classes fill in where the anchor's own has too few crops.
        merit = merit - 1e3 * (batch.category[anchors, None] != batch.category)
        merit = merit.masked_fill(batch.group[anchors, None] == batch.group, -torch.inf)
        others = len(anchors) // views - 1
        count = min(self.negatives or others, others * views)  # no more than every anchor is sure to have
        return anchors, positives, merit.topk(max(count, 1)).indices

    def _embed_synthetic(self, features: Tensor) -> Tensor:
        """The head's projection on this batch's own statistics, leaving the running ones untouched."""
        head: Any = self.network.head
        return head.project(
            F.batch_norm(features, None, None, head.norm.weight, head.norm.bias, training=True)
        )

    def losses(self, batch: Batch) -> dict[str, Tensor]:
        """`metric`, `generator` and `classifier`, whose sum is trained, and the values behind them."""
        head: Any = self.network.head
        tokens, _, weights = self.network.encoder(batch.crops)
        features = self.gathered(head.pool(tokens, weights), len(batch.group))
        embeddings = head.project(head.norm(features)).float()
        anchors, positives, negatives = self.choose_tuples(embeddings, batch)
        real = self.tuple_loss(embeddings[anchors], embeddings[positives], embeddings[negatives])
        if not self.synthesis:
            return {"metric": real}

        generator, classifier = self.helpers["generator"], self.helpers["classifier"]
        hardness, real_weight = tuples.loss_factor(self.scales, self.block_means)
        pulled = tuples.pull_negatives(
            embeddings[anchors], embeddings[positives], embeddings[negatives], hardness
        )
        members, count = torch.cat([embeddings, pulled.flatten(0, 1)]).to(self.dtype), len(embeddings)
        again = self._embed_synthetic(_frozen(generator, members)).float()
        synthetic = self.tuple_loss(again[anchors], again[positives], again[count:].view_as(pulled))

        labels, generated = batch.identity + 1, generator(members.detach())
        reconstruction = (generated[:count] - features.detach()).float().square().sum(1).mean()
        softmax = F.cross_entropy(
            _frozen(classifier, generated), torch.cat([labels, labels[negatives].flatten()])
        )
        return {
            "metric": real_weight * real + (1 - real_weight) * synthetic,
            "generator": self.reconstruction_weight * reconstruction + self.softmax_weight * softmax,
            "classifier": F.cross_entropy(classifier(features.detach()), labels),
            "real": real,
            "synthetic": synthetic,
            "hardness_factor": hardness,
            "real_weight": real_weight,
            "synthesis_error": tuples.distance(again, members).mean(),
        }

    def _follow(self, real: Tensor, generator: Tensor) -> None:
        """Keep the block means, and calibrate alpha and beta. All ranks see the same losses."""
        self.block_sums += torch.stack([real, generator]).detach()
        self.steps_seen += 1
        if self.steps_seen % _BLOCK_STEPS == 0:
            self.block_means.copy_(self.block_sums / _BLOCK_STEPS)
            self.block_sums.zero_()
            warm = self.get_progress() >= self.warm_up or self._step_count == math.inf
            shares = [_ALPHA_PER_LOSS * (self.alpha is None), _BETA_PER_LOSS * (self.beta is None and warm)]
            calibrated = self.block_means * self.scales.new_tensor(shares)
            self.scales.copy_(torch.where(self.scales > 0, self.scales, calibrated))

    def training_step(self, batch: Batch, batch_idx: int) -> Tensor:
        losses = self.losses(self.prepare_batch(batch))
        if not self.synthesis:
            self.log_training({"loss": losses["metric"]})
            return losses["metric"]
        self._follow(losses["real"], losses["generator"])
        loss = losses["metric"] + losses["generator"] + losses["classifier"]
        self.log_training({"loss": loss} | losses)
        return loss
