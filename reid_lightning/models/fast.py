"""A small encoder that gives one embedding per crop, and learns within a minute on a CPU."""

import torch
from torch import Tensor, nn

from data_modules.crops import Crops, Inputs
from data_modules.errors import InputError
from reid_lightning.models.blocks import Dense, mlp
from reid_lightning.models.interface import Encoder, Features
from reid_lightning.models.pooling import Pooling, PoolingKind
from reid_lightning.models.registry import register

_QUANTILES = (0, 0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95, 1)
_CHANNEL_PAIRS = [(i, j) for i in range(4) for j in range(i)]
_STATISTICS = 55


def describe_clouds(points: Tensor, counts: Tensor) -> tuple[Tensor, Tensor]:
    """Statistics (B, 55) of clouds (B, N, 4), and an origin (B, 4) for each.

    The box is only a detector's guess, so the origin comes from the points: the middle of their footprint,
    their top, and their mean intensity.
    """
    channels = points.mT.contiguous()
    ordered = channels.sort(-1).values
    quantiles = torch.stack([ordered[..., round(share * (points.shape[1] - 1))] for share in _QUANTILES], -1)
    low, high, mean = quantiles[..., 0], quantiles[..., -1], channels.mean(2)
    origin = torch.cat([(low[:, :2] + high[:, :2]) / 2, high[:, 2:3], mean[:, 3:]], 1)
    centred = channels - mean[..., None]
    spread = (centred.square().mean(2) + 1e-5).sqrt()
    standard = centred / spread[..., None]
    correlations = (standard @ standard.mT).to(points.dtype) / points.shape[1]
    statistics = [
        low[:, :3],
        high[:, :3],
        mean,
        spread.log(),
        *(correlations[:, i, j, None] for i, j in _CHANNEL_PAIRS),
        (high - low + 0.05).log(),
        (quantiles[:, :3, 1:-1] - origin[:, :3, None]).flatten(1),
        quantiles[:, 3].clamp(min=0).sqrt(),
        counts.clamp(min=1).log()[:, None],
    ]
    return torch.cat(statistics, 1), origin


class _Member(nn.Module):
    def __init__(self, width: int, depth: int, hidden: int, dim: int, pooling: PoolingKind) -> None:
        super().__init__()
        self.per_point = mlp(8, *[width] * depth, 2 * width)
        self.pool = Pooling(2 * width, pooling)
        pooled = self.pool.outputs + _STATISTICS
        self.output = nn.Sequential(
            nn.BatchNorm1d(pooled), Dense(pooled, hidden), nn.ReLU(), Dense(hidden, dim)
        )

    def forward(self, placed: Tensor, statistics: Tensor) -> Tensor:
        pooled = self.pool(self.per_point(placed), torch.ones_like(placed[..., 0]))
        return self.output(torch.cat([pooled, statistics], 1))


@register
class FastEncoder(Encoder):
    """A one-stage PointNet beside the crop's quantiles, moments and point count.

    Args:
        points: Distinct points kept per crop when matching.
        training_points: Those kept in training, where fewer do as well. The statistics see them all, and
            each PointNet a third.
        width: Channels per point.
        depth: Hidden layers per point.
        hidden: Width of the layer after pooling.
        dim: Size of the embedding.
        members: Independent networks, each giving one token. `CommitteeHead` makes an ensemble of them.
        pooling: How the points' features become one vector.
    """

    crops_per_chunk = 32
    channel_scale: Tensor

    def __init__(
        self,
        points: int = 256,
        training_points: int = 96,
        width: int = 48,
        depth: int = 1,
        hidden: int = 128,
        dim: int = 64,
        members: int = 1,
        pooling: PoolingKind = "max",
    ) -> None:
        super().__init__()
        if min(points, training_points) < 3 or min(width, depth, hidden, dim, members) < 1:
            raise InputError("FastEncoder needs at least 3 points, and sizes of at least 1.")
        self.inputs = Inputs(points, "distinct", intensity=True, training_points=min(points, training_points))
        self.dim = dim
        self.register_buffer("channel_scale", torch.tensor([1.0, 1.5, 2.5, 5.0]).repeat(2))
        self.members = nn.ModuleList(_Member(width, depth, hidden, dim, pooling) for _ in range(members))

    def forward(self, crops: Crops) -> Features:
        statistics, origin = describe_clouds(crops.points, crops.counts)
        placed = torch.cat([crops.points, crops.points - origin[:, None]], -1) * self.channel_scale
        seen = placed.tensor_split(3, 1) if self.training else (placed,)
        tokens = [member(seen[i % len(seen)], statistics) for i, member in enumerate(self.members)]
        return Features.of(torch.stack(tokens, 1))
