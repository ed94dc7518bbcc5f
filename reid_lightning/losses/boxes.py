"""CT3D's losses, each with one value per proposal."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from reid_lightning.models.box_coding import corners, encode, turn


def confidence_target(iou: Tensor) -> Tensor:
    """0 up to an IoU of 0.25, rising to 1 at 0.75."""
    return (2 * iou - 0.5).clamp(0, 1)


def confidence(logits: Tensor, iou: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(logits, confidence_target(iou), reduction="none")


def residual(codes: Tensor, targets: Tensor) -> Tensor:
    """Smooth L1, summed over the 7 codes."""
    return F.smooth_l1_loss(codes, targets, reduction="none", beta=1 / 9).sum(-1)


def corner(boxes: Tensor, truth: Tensor) -> Tensor:
    """Smooth L1 of each corner's distance in metres from the true one, whichever way the true box faces."""
    turned = torch.cat([truth[..., :6], truth[..., 6:] + math.pi], -1)
    distances_m = (corners(boxes) - corners(torch.stack([truth, turned]))).norm(dim=-1).amin(0)
    return F.smooth_l1_loss(distances_m, torch.zeros_like(distances_m), reduction="none").mean(-1)


def faces(boxes: Tensor, truth: Tensor) -> Tensor:
    """Ours: how far the six faces lie from the true ones, as shares of the true size. Near 1 - IoU.

    Each face counts alone, so one that the sensor sees is placed well even if its opposite is a guess.
    A turn counts half of what it would cost alone, as it adds nothing at a face that is already well off.
    """
    codes, size_m = encode(boxes, truth), truth[..., 3:6]
    shift, growth = turn(boxes[..., :3] - truth[..., :3], -truth[..., 6]) / size_m, codes[..., 3:6] / 2
    aspect = size_m[..., 0] / size_m[..., 1]
    moved = ((growth + shift).abs() + (growth - shift).abs()).sum(-1)
    return moved + codes[..., 6].abs() * (aspect + 1 / aspect) / 4
