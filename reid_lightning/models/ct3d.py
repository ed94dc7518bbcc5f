"""CT3D's channel-wise transformer: refines a box from the points around it (Sheng et al., ICCV 2021)."""

from typing import Literal, NamedTuple, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data_modules.crops import Inputs
from data_modules.errors import InputError, unknown_name
from reid_lightning.models import box_coding
from reid_lightning.models.blocks import mlp
from reid_lightning.models.pooling import DecoderKind, QueryAttention
from reid_lightning.models.registry import register

Offsets = Literal["cartesian", "spherical", "compressed"]

_EPSILON = 1e-5
_FINE_M = 0.1  # compressed offsets are linear within about this distance, and logarithmic beyond
_CODE_UNIT = 0.1  # residuals are small, so an optimiser's step on them must be too


class Refinement(NamedTuple):
    codes: Tensor  # (B, 7) for `box_coding.decode`
    logits: Tensor  # (B,) of the confidence, which rates the proposal and not the refined box


def keypoint_offsets(points_m: Tensor, proposals: Tensor, kind: Offsets) -> Tensor:
    """(B, N, 27): (B, N, 3) points as seen from their proposal's corners and centre, in the box's axes."""
    local = box_coding.turn(points_m - proposals[:, None, :3], -proposals[:, 6:])
    keypoints = F.pad(box_coding.corner_offsets(proposals), (0, 0, 0, 1))
    offsets = local.repeat(1, 1, 9) - keypoints.flatten(1)[:, None]
    if kind == "cartesian":
        return offsets
    if kind == "compressed":
        return (1 + offsets.abs() / _FINE_M).log().copysign(offsets) / 2
    x, y, z = offsets.unflatten(-1, (9, 3)).unbind(-1)
    distance = (x * x + y * y + z * z).sqrt()
    azimuth = (y / (x + _EPSILON)).atan().nan_to_num()
    polar = (z / (distance + _EPSILON)).clamp(-1, 1).acos()
    return torch.cat([distance / proposals[:, None, 3:6].norm(dim=-1, keepdim=True), azimuth, polar], -1)


class Decoder(nn.Module):
    """One transformer layer, in which a learned query reads (B, N, D) tokens into (B, D)."""

    def __init__(self, dim: int, heads: int, kind: DecoderKind, dropout: float) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.zeros(dim))  # the release's self-attention over one zero token
        self.query = None if kind == "channel_wise" else nn.Parameter(torch.randn(dim))
        self.attention = QueryAttention(dim, heads, kind)
        self.drop = nn.Dropout(dropout)
        self.feed = nn.Sequential(nn.Linear(dim, 2 * dim), nn.ReLU(), self.drop, nn.Linear(2 * dim, dim))
        self.norms = nn.ModuleList(nn.LayerNorm(dim) for _ in range(3))

    def forward(self, tokens: Tensor) -> Tensor:
        query = self.start if self.query is None else self.start + self.query
        x = self.norms[0](self.start + self.drop(self.attention(query, tokens)))
        return self.norms[2](self.norms[1](x + self.drop(self.feed(x))))


@register
class CT3D(nn.Module):
    """Embeds points by their offsets from a proposal, encodes them, and decodes one box and a confidence.

    `RefinementTask` describes the arguments. The defaults are those of the authors' release.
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
    ) -> None:
        super().__init__()
        for name, value, known in (("decoder", decoder, DecoderKind), ("offsets", offsets, Offsets)):
            if value not in get_args(known):
                raise unknown_name(name, value, get_args(known))
        for valid, remedy in (
            (min(points, dim, heads, passes) >= 1, "points, dim, heads and passes above 0"),
            (layers >= 0, "layers from 0"),
            (dim % max(heads, 1) == 0, "a dim that is a multiple of heads"),
            (0 <= dropout < 1, "a dropout from 0 to below 1"),
        ):
            if not valid:
                raise InputError(f"A refiner setting is out of range. Give {remedy}.")
        self.inputs, self.offsets, self.passes = Inputs(points, "distinct", intensity), offsets, passes
        self.embedding = mlp(27 + intensity, 64, 64, dim)
        self.encoder = nn.Sequential(
            *(
                nn.TransformerEncoderLayer(dim, heads, 2 * dim, dropout, batch_first=True)
                for _ in range(layers)
            )
        )
        self.decoder = Decoder(dim, heads, decoder, dropout)
        self.confidence, self.box = nn.Linear(dim, 1), mlp(dim, dim, dim, dim, 7)
        for parameter in (*self.encoder.parameters(), *self.decoder.parameters()):
            if parameter.ndim == 2:
                nn.init.xavier_uniform_(parameter)
        weight, bias = self.box[-1].parameters()
        nn.init.normal_(weight, std=0.001 / _CODE_UNIT)
        nn.init.zeros_(bias)  # so that training starts from "no change"

    def forward(self, points: Tensor, proposals: Tensor) -> Refinement:
        """From (B, N, 4) points and (B, 7) proposals. A proposal and its points share a frame."""
        features = keypoint_offsets(points[..., :3], proposals, self.offsets)
        if self.inputs.intensity:
            features = torch.cat([features, points[..., 3:]], -1)
        summary = self.decoder(self.encoder(self.embedding(features)))
        return Refinement(_CODE_UNIT * self.box(summary).float(), self.confidence(summary).squeeze(1).float())

    def predict(self, points: Tensor, has_points: Tensor, proposals: Tensor) -> tuple[Tensor, Tensor]:
        """(B, 7) codes and (B,) confidences. A proposal with no points stays as it is, with confidence 0."""
        codes, logits = self(points, proposals)
        for _ in range(self.passes - 1):
            boxes = box_coding.decode(codes, proposals)
            codes = box_coding.encode(box_coding.decode(self(points, boxes).codes, boxes), proposals)
        return codes * has_points[:, None], logits.sigmoid() * has_points
