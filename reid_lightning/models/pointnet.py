"""PointNet (Qi et al., 2017) as the paper uses it: per-point features, with no global pooling."""

import torch
from torch import Tensor, nn

from data_modules.crops import Crops, Inputs, Resampling
from reid_lightning.models.blocks import Dense, neck
from reid_lightning.models.interface import Encoder, Features
from reid_lightning.models.registry import register


class _Align(nn.Module):
    """Multiplies a cloud's features by a matrix predicted from them."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(map(Dense, (width, 64, 128, 1024, 512), (64, 128, 1024, 512, 256)))
        self.matrix = nn.Linear(256, width * width)

    def forward(self, x: Tensor) -> Tensor:
        hidden = x
        for index, layer in enumerate(self.layers):
            hidden = (layer(hidden).amax(1) if index == 2 else layer(hidden)).relu()
        return x + x @ self.matrix(hidden).unflatten(-1, (x.shape[-1], -1))


@register
class PointNet(Encoder):
    """PointNet with both alignment networks.

    Args:
        points: Points per crop after resampling.
        resampling: "replace" is the paper's rule; "distinct" keeps more different points.
    """

    pointwise = True

    def __init__(self, points: int = 128, resampling: Resampling = "replace") -> None:
        super().__init__()
        self.inputs, self.dim = Inputs(points, resampling), 64
        self.align_points, self.align_features = _Align(3), _Align(64)
        self.layers = nn.ModuleList(map(Dense, (3, 64, 128), (64, 128, 1024)))
        self.neck = neck(1024, 512, self.dim)

    def forward(self, crops: Crops) -> Features:
        xyz_m = crops.points[..., :3]
        first, second, third = self.layers
        features = self.align_features(torch.relu(first(self.align_points(xyz_m))))
        return Features.of(self.neck(third(torch.relu(second(features)))), xyz_m)
