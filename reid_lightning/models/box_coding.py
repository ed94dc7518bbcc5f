"""Boxes (..., 7) as residuals of proposals, as CT3D codes them. A box is as in `data_modules.geometry`."""

import math

import torch
from torch import Tensor

from data_modules.geometry import CORNER_SIGNS

_SMALLEST_M = 1e-5


def turn(vectors: Tensor, yaw_rad: Tensor) -> Tensor:
    """Turn (..., 3) vectors anticlockwise about z by (...) angles."""
    x, y, z = vectors.unbind(-1)
    cos, sin = yaw_rad.cos(), yaw_rad.sin()
    return torch.stack([cos * x - sin * y, sin * x + cos * y, z], -1)


def corner_offsets(boxes: Tensor) -> Tensor:
    """The (..., 8, 3) corners in the box frame."""
    return boxes.new_tensor(CORNER_SIGNS) * boxes[..., None, 3:6]


def corners(boxes: Tensor) -> Tensor:
    """The (..., 8, 3) corners in the frame of `boxes`."""
    return turn(corner_offsets(boxes), boxes[..., 6:]) + boxes[..., None, :3]


def _sizes_and_units(proposals: Tensor) -> tuple[Tensor, Tensor]:
    sizes = proposals[..., 3:6].clamp(min=_SMALLEST_M)
    diagonal = sizes[..., :2].norm(dim=-1)
    return sizes, torch.stack([diagonal, diagonal, sizes[..., 2]], -1)


def encode(boxes: Tensor, proposals: Tensor) -> Tensor:
    """Shift in the proposal's frame over its diagonal or height, log size ratios, and turn modulo pi."""
    sizes, units = _sizes_and_units(proposals)
    shift = turn(boxes[..., :3] - proposals[..., :3], -proposals[..., 6]) / units
    yaw_rad = (boxes[..., 6:] - proposals[..., 6:] + math.pi / 2) % math.pi - math.pi / 2
    return torch.cat([shift, (boxes[..., 3:6].clamp(min=_SMALLEST_M) / sizes).log(), yaw_rad], -1)


def decode(codes: Tensor, proposals: Tensor) -> Tensor:
    """The boxes that `encode` gave these codes for, with the heading nearest the proposal's."""
    sizes, units = _sizes_and_units(proposals)
    centres = proposals[..., :3] + turn(codes[..., :3] * units, proposals[..., 6])
    return torch.cat([centres, sizes * codes[..., 3:6].exp(), proposals[..., 6:] + codes[..., 6:]], -1)
