"""DGCNN (Wang et al., 2019) as the paper uses it: per-point features, with no global pooling."""

import torch
import torch.nn.functional as F
from torch import nn

from data_modules.crops import Crops, Inputs, Resampling
from reid_lightning.models.blocks import Dense, neck
from reid_lightning.models.edges import Edges
from reid_lightning.models.interface import Encoder, Features
from reid_lightning.models.neighbours import first_occurrences, nearest
from reid_lightning.models.registry import register

_SLOPE = 0.2


@register
class DGCNN(Encoder):
    """Four edge layers, each finding neighbours afresh in its own input space.

    Args:
        points: Points per crop after resampling.
        neighbours: Neighbours per point.
        resampling: "replace" is the paper's rule; "distinct" keeps more different points.
    """

    pointwise = True

    def __init__(self, points: int = 128, neighbours: int = 20, resampling: Resampling = "replace") -> None:
        super().__init__()
        self.inputs, self.dim, self.neighbours = Inputs(points, resampling), 64, neighbours
        widths = [(3, 64), (64, 64), (64, 128), (128, 256)]
        self.edges = nn.ModuleList(Dense(2 * inputs, outputs, bias=False) for inputs, outputs in widths)
        self.joined = Dense(512, 1024, bias=False)
        self.neck = neck(1024, 512, self.dim)

    def forward(self, crops: Crops) -> Features:
        features = xyz_m = crops.points[..., :3]
        outputs, first = [], first_occurrences(xyz_m)
        for layer in self.edges:
            assert isinstance(layer, Dense)
            weight, bias = layer.affine()
            on_offset, on_centre = weight.chunk(2, 1)
            edges = Edges(nearest(features, features, self.neighbours), first)
            hidden = edges.finish(layer, edges.linear(features, on_offset, on_centre, bias))
            features = F.leaky_relu(edges.largest(hidden), _SLOPE)
            outputs.append(features)
        return Features.of(self.neck(F.leaky_relu(self.joined(torch.cat(outputs, -1)), _SLOPE)), xyz_m)
