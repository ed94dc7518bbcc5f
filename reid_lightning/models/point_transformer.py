"""The paper's main encoder: STNet's Siamese Point-Transformer."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from data_modules.crops import Crops, Inputs, Resampling
from data_modules.errors import InputError
from reid_lightning.models.attention import Attention
from reid_lightning.models.blocks import Dense
from reid_lightning.models.edges import Edges
from reid_lightning.models.interface import Encoder, Features
from reid_lightning.models.neighbours import first_occurrences, nearest
from reid_lightning.models.registry import register


class _Level(nn.Module):
    """Pools an edge MLP over each centre's neighbours, then lets the centres attend to each other."""

    def __init__(self, features: int, width: int, neighbours: int) -> None:
        super().__init__()
        self.neighbours = neighbours
        self.edges = nn.ModuleList([Dense(3 + 2 * features, width), Dense(width, width), Dense(width, width)])
        self.attention = Attention(width, width, width, width)

    def forward(self, xyz_m: Tensor, features: Tensor, first: Tensor, centres: int) -> Tensor:
        """(B, centres, width) for the first `centres` of the points (B, N, 3) with their features."""
        layers: list[Any] = list(self.edges)
        edges = Edges(nearest(xyz_m[:, :centres], xyz_m, self.neighbours), first)
        weight, bias = layers[0].affine()
        on_xyz, on_centre, on_feature = weight.split([3, features.shape[-1], features.shape[-1]], 1)
        points, on_offset = torch.cat([xyz_m, features], -1), torch.cat([on_xyz, on_feature], 1)
        hidden = edges.finish(layers[0], edges.linear(points, on_offset, F.pad(on_centre, (3, 0)), bias))
        for layer in layers[1:]:
            hidden = edges.dense(layer, hidden.relu_())
        pooled = edges.largest(hidden).relu()

        placed = pooled + self.attention.code(xyz_m[:, :centres])
        attention = self.attention
        return pooled + attention.answer(*attention.ask(pooled, placed), *attention.summarise(placed, placed))


@register
class PointTransformer(Encoder):
    """Three levels down, each keeping the first half of the points, and cross-attention back up.

    Args:
        width: Multiplies every layer's width. With RTMM, 1, 2 and 4 give 0.6M, 1.9M and 7.7M parameters.
        points: Points per crop after resampling.
        neighbours: Neighbours per centre at each level; a level with fewer points uses them all.
        resampling: "replace" is the paper's rule; "distinct" keeps more different points.
    """

    pointwise = True

    def __init__(
        self,
        width: int = 1,
        points: int = 128,
        neighbours: tuple[int, int, int] = (32, 48, 48),
        resampling: Resampling = "replace",
    ) -> None:
        super().__init__()
        if points < 4 or width < 1:
            raise InputError("The Point-Transformer needs points of at least 4 and a width of at least 1.")
        self.inputs, self.dim = Inputs(points, resampling), max(64, 32 * width)
        c = 32 * width
        self.down = nn.ModuleList(map(_Level, (0, c, 2 * c), (c, 2 * c, 4 * c), neighbours))
        self.up = nn.ModuleList(
            [
                Attention(3, 2 * c, 2 * c, c),
                Attention(c, 4 * c, 2 * c, 2 * c),
                Attention(2 * c, 4 * c, 2 * c, 4 * c),
            ]
        )
        self.output = nn.Linear(c, self.dim)

    def forward(self, crops: Crops) -> Features:
        xyz_m = crops.points[..., :3]
        levels, features, first = [xyz_m], xyz_m[..., :0], first_occurrences(xyz_m)
        for depth, level in enumerate(self.down):
            count = features.shape[1]
            features = level(xyz_m[:, :count], features, first[:, :count], xyz_m.shape[1] >> depth)
            levels.append(features)
        for finer, attention in zip(levels[2::-1], reversed(self.up), strict=True):
            features = attention(finer, features, xyz_m[:, : features.shape[1]])
        return Features.of(self.output(features), xyz_m)
