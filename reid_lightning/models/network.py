"""An encoder with a head: the whole of what a checkpoint holds."""

import torch
from torch import Tensor, nn

from data_modules.crops import Crops
from reid_lightning.models.interface import Encoder, Features, Head, State
from reid_lightning.models.neighbours import first_occurrences, gather
from reid_lightning.models.registry import register


def fold_repeats(features: Features, points: Tensor) -> Features:
    """Move the tokens of distinct `points` (B, L, 4) to the front, weighted by how often each occurs."""
    first = first_occurrences(points)
    weights = torch.zeros_like(features.weights).scatter_add_(1, first, features.weights)
    order = (weights == 0).argsort(dim=1, stable=True)
    return Features(
        gather(features.tokens, order), gather(features.positions_m, order), weights.gather(1, order)
    )


@register
class Network(nn.Module):
    """Scores pairs of crops. `inputs` starts as the encoder's wish and ends as what training supplied."""

    calibration: Tensor  # scale and shift from the head's score to a logit

    def __init__(self, encoder: Encoder, head: Head) -> None:
        super().__init__()
        self.encoder, self.head, self.inputs = encoder, head, encoder.inputs
        self.register_buffer("calibration", torch.tensor([1.0, 0.0]))

    def encode(self, crops: Crops) -> State:
        """Everything that does not depend on the partner."""
        features = self.encoder(crops)
        if self.encoder.pointwise and self.head.weighs_tokens and not torch.compiler.is_exporting():
            features = fold_repeats(features, crops.points)
        state = self.head.prepare(features)
        known = crops.has_image | ((crops.counts > 0) & (self.inputs.points > 0))
        return State(state.per_token, state.per_crop | {"known": known})

    def compare(self, a: State, b: State) -> Tensor:
        """Calibrated logits. An empty observation is evidence of nothing, so its logits are 0."""
        scale, shift = self.calibration
        return torch.where(a["known"] & b["known"], self.head(a, b).to(scale.dtype) * scale + shift, 0)

    def forward(self, a: Crops, b: Crops) -> Tensor:
        """(B,) logits for the pairs (a[i], b[i])."""
        return self.compare(self.encode(a), self.encode(b))
