"""Small layers that the paper's networks share. Channels are always the last axis."""

from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class Dense(nn.Module):
    """A linear map, then batch norm, which evaluation folds into the map."""

    def __init__(self, inputs: int, outputs: int, bias: bool = True) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias)
        self.norm = nn.BatchNorm1d(outputs)

    def affine(self) -> tuple[Tensor, Tensor | None]:
        """The weight and bias to apply before `finish`."""
        weight, bias, norm = self.linear.weight, self.linear.bias, self.norm
        if self.training:
            return weight, bias
        assert norm.running_mean is not None and norm.running_var is not None
        scale = norm.weight * torch.rsqrt(norm.running_var + norm.eps)
        centre = norm.running_mean if bias is None else norm.running_mean - bias
        return weight * scale[:, None], norm.bias - centre * scale

    def finish(self, x: Tensor) -> Tensor:
        if not self.training:
            return x
        # Flattened here and not in a subclass, which Lightning's `sync_batchnorm` would replace.
        return self.norm(x) if x.ndim == 2 else self.norm(x.flatten(0, -2)).view_as(x)

    def forward(self, x: Tensor) -> Tensor:
        return self.finish(F.linear(x, *self.affine()))


class Residual(nn.Module):
    """Two linear maps with a shortcut. Each group norm sees one row at a time."""

    def __init__(self, inputs: int, outputs: int, groups: int) -> None:
        super().__init__()

        def stage(width: int) -> nn.Module:
            return nn.Sequential(nn.Linear(width, outputs, bias=False), nn.GroupNorm(groups, outputs))

        self.first, self.second = stage(inputs), stage(outputs)
        self.shortcut = nn.Identity() if inputs == outputs else stage(inputs)

    def forward(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, -2)
        return F.relu(self.second(F.relu(self.first(rows))) + self.shortcut(rows)).unflatten(0, x.shape[:-1])


def neck(inputs: int, hidden: int, outputs: int) -> nn.Module:
    """Narrows each token of a wide backbone."""
    return nn.Sequential(
        Residual(inputs, hidden, hidden // 8), Residual(hidden, 128, 16), nn.Linear(128, outputs)
    )


def classifier(width: int, groups: int, outputs: int = 1) -> nn.Module:
    return nn.Sequential(Residual(width, width, groups), nn.Linear(width, outputs))


def mlp(*widths: int) -> nn.Sequential:
    """Linear maps with a ReLU between each two."""
    layers: list[nn.Module] = []
    for inputs, outputs in pairwise(widths):
        layers += [nn.Linear(inputs, outputs), nn.ReLU(inplace=True)]
    return nn.Sequential(*layers[:-1])
